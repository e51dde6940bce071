"""`[where]`: which rows take part. A filter is data, never code."""

import operator
from collections.abc import Iterable, Mapping

import polars as pl

from .columns import Column, Condition
from .levels import Levels
from .reader import Cells
from .spelling import MISSING_FOLDED, fold, loose_key

_LIMITS = {"min": operator.ge, "max": operator.le, "above": operator.gt, "below": operator.lt}


def has_limits(condition: Condition) -> bool:
    return any(getattr(condition, limit) is not None for limit in _LIMITS)


def _is_among(cells: Cells, column: Column, values: tuple[str, ...]) -> pl.Series:
    """A value is a cell as written, or a declared level with all that is merged into it."""
    mark = cells.mark(column.name)
    levels = Levels(column, mark)
    wanted = {loose_key(value) for value in values if not levels.spellings.find(value)}
    # Declared levels are matched apart, since they may differ by case alone.
    declared = {word for value in values for word in levels.spellings.find(value)}
    codes = {code for code, level in enumerate(column.levels) if level in declared}

    def is_wanted(cell: str) -> bool:
        if levels.meaning(cell) in codes or declared.intersection(levels.spellings.find(cell)):
            return True
        if fold(cell) in MISSING_FOLDED:
            return cell.strip() in values
        return loose_key(cell, mark) in wanted

    return cells.each(column.name, is_wanted, pl.Boolean).fill_null(False)


def passing(cells: Cells, where: Mapping[str, Condition], columns: Iterable[Column]) -> pl.Series:
    """The rows that meet every condition."""
    declared = {column.name: column for column in columns}
    rows = cells.all_rows()
    for name, condition in where.items():
        column = declared.get(name, Column(name, "text"))
        if condition.one_of is not None:
            rows &= _is_among(cells, column, condition.one_of)
        if condition.none_of:
            rows &= ~_is_among(cells, column, condition.none_of)
    # A cell that cannot be read is a fault unless another condition leaves its row out anyway.
    limited = [name for name, condition in where.items() if has_limits(condition)]
    readings = {name: cells.numbers(name, as_printed=True) for name in limited}
    for name, reading in readings.items():
        within = reading.values.is_not_null()
        for limit, holds in _LIMITS.items():
            if (bound := getattr(where[name], limit)) is not None:
                within &= holds(reading.values, bound)
        for unreadable in reading.faults.values():
            within |= unreadable
        rows &= within
    for name, reading in readings.items():
        cells.checked(name, reading, rows)
    return rows
