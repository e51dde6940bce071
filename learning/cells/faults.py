"""What can be wrong with a table's cells, in words that are safe to send to the coordinator."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce

import polars as pl

from ...core.errors import DataError
from .spelling import positions

MAP = (
    "list the values to keep or leave out in a [where] filter on this same column, or map it "
    "with `recode` or list it under `missing` in the silo's file"
)
NOT_A_NUMBER = (
    "a cell that is not a number. If it holds categories, list its levels in the study. "
    f"Otherwise correct the cell, {MAP}."
)
TWO_WAYS = (
    "a number whose comma or point could mark either decimals or thousands. "
    "Set `decimal`, and `thousands` if there is such a mark, in the silo's file."
)
INFINITE = f"an infinite value. Correct it, {MAP}."
UNDECLARED = f"a level that the study does not declare. Add it to the study's levels, {MAP}."
EITHER = f"a cell that could be either of two levels, or a level or missing. Correct it, {MAP}."
LOOKALIKES = (
    "cells that are one number but may be two codes, such as 1.5 and 1.50. Name each in the "
    "study, in quotes, or map one to the other with `recode` in the silo's file."
)
MISSPELT = f"a cell that is a value of the filter but for a mark at its end. Correct it, {MAP}."
NOT_BINARY = (
    "a cell that is not 0 or 1, yes or no, true or false. Name the positive level in the study, "
    f"{MAP}."
)
UNLISTED = (
    "a value that is neither the study's positive one nor among its negative ones. Add it to "
    f"`negative` in the study, {MAP}."
)
SEVERAL = (
    "more than one value besides the study's positive one, so this silo may code it otherwise. "
    f"List the values that count as 0 as `negative` in the study, {MAP}."
)
UNLIKE = f"a cell that is not coded like the study's positive level. Correct it, {MAP}."

# Takes a fault that one row can cause, and what is done instead if it is not raised.
OnFault = Callable[[DataError, str], None]
AS_MISSING = "Such cells count as missing."
LEFT_OUT = "Such rows are left out."
# These are found by comparing cells. Were they missing, one patient would change many rows.
STILL_READ = {LOOKALIKES: "They count as one code.", SEVERAL: "They all count as 0."}


def refuse(fault: DataError, instead: str) -> None:
    raise fault


def ignore(fault: DataError, instead: str) -> None:
    """Lets a fault pass, as under `[privacy]` once the operator has been told of it."""


@dataclass(frozen=True)
class Reading:
    """A typed column, and for each kind of fault the rows that have it."""

    values: pl.Series
    faults: dict[str, pl.Series] = field(default_factory=dict)

    @classmethod
    def of(cls, values: pl.Series, faults: dict[str, pl.Series]) -> "Reading":
        return cls(values, {why: at.fill_null(False) for why, at in faults.items() if at.any()})

    def gaps(self) -> pl.Series:
        """The rows that are missing. A cell that is at fault is not."""
        return ~reduce(operator.or_, self.faults.values(), self.values.is_not_null())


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
