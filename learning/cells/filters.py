"""`[where]`: which rows take part. A filter is data, never code."""

import operator
from collections.abc import Collection, Iterable, Mapping

import polars as pl

from ...core.errors import DataError
from .columns import Column, Condition
from .faults import MISSPELT, Reading
from .levels import Levels
from .reader import Cells
from .spelling import MISSING_FOLDED, fold, loose_key

_LIMITS = {"min": operator.ge, "max": operator.le, "above": operator.gt, "below": operator.lt}
FEW_VALUES = 50  # in a column of levels, for a range to excuse the undeclared ones


def has_limits(condition: Condition) -> bool:
    return any(getattr(condition, limit) is not None for limit in _LIMITS)


def both(first: Condition | None, second: Condition) -> Condition:
    """The condition that keeps the rows which meet the two."""
    own, joined = first.stated() if first else {}, second.stated()
    for key in own.keys() & joined.keys():
        if key == "one_of":
            joined[key] = [value for value in joined[key] if value in own[key]]
        elif key == "none_of":
            joined[key] = list(dict.fromkeys(own[key] + joined[key]))
        else:
            joined[key] = (max if key in ("min", "above") else min)(own[key], joined[key])
    return Condition(**own | joined)


def _is_among(
    cells: Cells, column: Column, values: tuple[str, ...], named: Collection[str]
) -> pl.Series:
    """A value is a cell as written, or a declared level with all that is merged into it."""
    mark = cells.mark(column.name)
    levels = Levels(column, mark)
    wanted = {loose_key(value) for value in values if not levels.spellings.find(value)}
    # Declared levels are matched apart, since they may differ by case alone.
    declared = {word for value in values for word in levels.spellings.find(value)}
    codes = {code for code, level in enumerate(column.levels) if level in declared}

    def is_wanted(cell: str) -> bool:
        if cell.strip() in named and not column.levels:
            return cell.strip() in values
        if levels.meaning(cell) in codes or declared.intersection(levels.spellings.find(cell)):
            return True
        if fold(cell) in MISSING_FOLDED:
            return cell.strip() in values
        return loose_key(cell, mark) in wanted

    return cells.each(column.name, is_wanted, pl.Boolean).fill_null(False)


def _listed(cells: Cells, column: Column, condition: Condition) -> Reading:
    listed, meets = (*(condition.one_of or ()), *condition.none_of), cells.all_rows()
    if condition.known:
        as_number = column.kind in ("text", "number")
        meets = ~(cells.numbers(column.name) if as_number else cells.read(column)).gaps()
    if condition.one_of is not None:
        meets &= _is_among(cells, column, condition.one_of, listed)
    if condition.none_of:
        meets &= ~_is_among(cells, column, condition.none_of, listed)
    if not listed or column.kind == "number":
        return Reading(meets)
    words = {fold(word) for word in listed}
    marked = {word + mark for word in words for mark in ".,;"} - words
    near = cells.each(column.name, lambda cell: fold(cell) in marked, pl.Boolean)
    faults = {MISSPELT: near & ~_is_among(cells, column, listed, listed)} if near.any() else {}
    return Reading.of(
        meets, faults | cells.lookalikes(column.name, listed, (*listed, *column.levels))
    )


def _within(numbers: pl.Series, condition: Condition) -> pl.Series:
    within = numbers.is_not_null()
    for limit, holds in _LIMITS.items():
        if (bound := getattr(condition, limit)) is not None:
            within &= holds(numbers, bound)
    return within


def _meeting(cells: Cells, column: Column, condition: Condition) -> pl.Series:
    name, listed = column.name, _listed(cells, column, condition)
    cells.checked(name, listed)
    meets = listed.values
    if has_limits(condition):
        numbers = cells.checked(name, cells.numbers(name, as_printed=True), meets)
        meets = meets & _within(numbers, condition)
    if not meets.any():
        cells.check_filled(cells.text(name).alias(name))
    return meets


def passing(
    cells: Cells, where: Mapping[str, Condition], columns: Iterable[Column]
) -> tuple[pl.Series, dict[str, pl.Series]]:
    """The rows that meet every condition, and those that each in turn leaves out."""
    declared = {column.name: column for column in columns}
    rows, removed = cells.all_rows(), {}
    for name, condition in where.items():
        meets = _meeting(cells.holding(name), declared.get(name, Column(name, "text")), condition)
        rows, removed[name] = rows & meets, rows & ~meets
    return rows, removed


def takes_any(cells: Cells, name: str, condition: Condition, columns: Iterable[Column]) -> bool:
    """Whether the condition alone would leave a row out."""
    return not passing(cells, {name: condition}, columns)[0].all()


def _can_hold(column: Column, values: tuple[str, ...]) -> bool:
    """Whether a table with just these values would have no fault."""
    declared = set(map(loose_key, column.levels))
    cells = pl.Series([v for v in values if loose_key(v) not in declared], dtype=pl.String)
    try:
        Cells({column.name: cells}, len(cells)).typed([column])
    except DataError:
        return False
    return True


def judged(cells: Cells, column: Column, condition: Condition | None) -> pl.Series:
    """The rows in which a fault of this column counts: all but those that its own filter excuses.

    Were other filters to count, a refusal would tell what one patient's cell holds. Nor does a
    filter excuse the rest of a column if it could be a search for one value: a list with a value
    that would be a fault, or a range over many values that are read as levels.
    """
    if condition is None or column.name not in cells.raw:
        return cells.all_rows()
    if condition.one_of and not _can_hold(column, condition.one_of):
        condition = condition.model_copy(update={"one_of": None})
    rows = _listed(cells, column, condition).values
    if has_limits(condition):
        numbers = (read := cells.numbers(column.name, as_printed=True)).values
        if column.kind == "number" or numbers.n_unique() <= FEW_VALUES:
            rows = rows & (_within(numbers, condition) | numbers.is_null())
        if column.kind == "number":
            rows = rows & ~read.gaps()
    return rows
