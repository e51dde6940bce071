"""Whether the silos mean the same by the value that is not an outcome's `positive`."""

import zlib
from collections.abc import Sequence

import numpy as np

from ...core.errors import CosiloError
from ..cells.columns import Column
from ..method import Array, Arrays, Rows

_MARKS = 64  # a word is sent as one of so many, which is too few to spell it
_REMEDY = (
    "Map one coding to the other with `recode` in those silos' files or, if both count as 0, list "
    "them as `negative`."
)


def codings(columns: Sequence[Column], rows: Rows) -> dict[str, Array]:
    sides = [[rows.other_code.get(c.name) == side for side in (-1, 1)] for c in columns]
    marks = np.zeros((len(columns), 2, _MARKS), bool)
    for i, column in enumerate(columns):
        if column.name in rows.other_word:
            word, has_events = rows.other_word[column.name]
            marks[i, int(has_events), zlib.crc32(word.encode()) % _MARKS] = True
    return {"sides": np.array(sides), "marks": marks}


def check_codings(columns: Sequence[Column], total: Arrays) -> None:
    for column, sides, (without, beside) in zip(
        columns, total["sides"], total["marks"], strict=True
    ):
        differently = f"The silos code {column.name!r} differently:"
        if sides.all():
            raise CosiloError(
                f"{differently} besides {column.positive}, some have a lower code and others a "
                f"higher one. {_REMEDY}"
            )
        if beside.any() and ((without > 0) & (beside == 0)).any():
            raise CosiloError(
                f"{differently} one has no {column.positive!r} at all, and in its place a value "
                f"that the others do not use. {_REMEDY}"
            )
