"""What can be wrong with a table's cells, in words that are safe to send to the coordinator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import polars as pl

from ...core.errors import DataError
from .spelling import positions

MAP = "map it with `recode` or list it under `missing` in the silo's file"
NOT_A_NUMBER = f"a cell that is not a number. Correct it, or {MAP}."
TWO_WAYS = (
    "a number whose comma or point could mark either decimals or thousands. "
    "Set `decimal`, and `thousands` if there is such a mark, in the silo's file."
)
INFINITE = f"an infinite value. Correct it, or {MAP}."
UNDECLARED = f"a level that the study does not declare. Add it to the study's levels, or {MAP}."
EITHER = f"a cell that could be either of two levels, or a level or missing. Correct it, or {MAP}."
LOOKALIKES = (
    "cells that are one number but may be two codes, such as 1.5 and 1.50. Name each in the "
    "study, in quotes, or map one to the other with `recode` in the silo's file."
)
MISSPELT = f"a cell that is a value of the filter but for a mark at its end. Correct it, or {MAP}."
NOT_BINARY = (
    "a cell that is not 0 or 1, yes or no, true or false. Name the positive level in the study, "
    f"or {MAP}."
)
UNLISTED = (
    "a value that is neither the study's positive one nor among its negative ones. Add it to "
    f"`negative` in the study, or {MAP}."
)
SEVERAL = (
    "more than one value besides the study's positive one, so this silo may code it otherwise. "
    f"List the values that count as 0 as `negative` in the study, or {MAP}."
)
UNLIKE = f"a cell that is not coded like the study's positive level. Correct it, or {MAP}."


@dataclass(frozen=True)
class Reading:
    """A typed column, and for each kind of fault the rows that have it."""

    values: pl.Series
    faults: dict[str, pl.Series] = field(default_factory=dict)

    @classmethod
    def of(cls, values: pl.Series, faults: dict[str, pl.Series]) -> "Reading":
        return cls(values, {why: at.fill_null(False) for why, at in faults.items() if at.any()})


@contextmanager
def own_errors() -> Iterator[None]:
    """Polars quotes cells in its messages, so none of them may go further than the operator."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(
            "The table holds something that cannot be read. Export it again, with plain numbers "
            "and text.",
            f"{type(error).__name__}: {error}",
        ) from None


def find_column(name: str, header: list[str], where: str, label: str = "") -> int | None:
    """The position of a column, if there is one. `label` stands for a name that is not public."""
    found = positions(name, header)
    if len(found) > 1:
        raise DataError(
            f"{label or f'Column {name!r}'} is in the table more than once. "
            "Remove or rename all but one.",
            f"{where}: columns {found[0] + 1} and {found[1] + 1} are both {name!r}.",
        )
    return found[0] if found else None
