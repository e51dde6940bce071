"""Rows whose numbers are a statistic of other rows, more closely than chance would have it."""

import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from ...learning.cells.numerals import read_numerals, tidy
from ...learning.cells.spelling import SPACES, fold, is_word, key

_Statistic = Callable[[pl.Series], Any]


def _standard_error(numbers: Any) -> float:
    return math.sqrt(numbers.var() / numbers.count())


SUM = "(grand |sub[ -]?)?totals?|totale|totaal|sum|summe|summa|somme|suma|(ins)?gesamt(ergebnis)?"
MEAN = "mean|average|avg|ave|mittelwert|durchschnitt|moyenne|promedio|gemiddelde"
_PEOPLE = "(patient|subject|participant|case|row|record|observation)s"
OVERALL, HEADCOUNT = f"overall|all {_PEOPLE}", rf"(no\.?|n|number) of {_PEOPLE}"
_UNNAMED: list[_Statistic] = [pl.Series.mean, pl.Series.sum, pl.Series.std]
STATISTICS: dict[str, list[_Statistic]] = {
    f"{SUM}|{OVERALL}": [*_UNNAMED, pl.Series.median, pl.Series.count],
    f"{MEAN}|media": [pl.Series.mean],
    r"s\.?d(ev)?|st(an)?d(ard)?[. _]*(dev(iation)?|abw(eichung)?)?|stabw|[ée]cart.type": [
        pl.Series.std
    ],
    r"s\.?e\.?m?|st(an)?d(ard)?[. _]*err(or)?": [_standard_error],
    "var(iance|ianz)?": [pl.Series.var],
    "m[ée]dian[ae]?": [pl.Series.median],
    "m[ií]n(imum|imo)?|lowest": [pl.Series.min],
    "m[aá]x(imum|imo)?|highest": [pl.Series.max],
    f"n|count|anzahl|valid n|{HEADCOUNT}": [pl.Series.count],
}
_NAMED = STATISTICS | {"missing": [pl.Series.null_count]}
_MOST = 1000  # rows that are looked at for one sign

# The chance, of an ordinary row having such numbers, below which a row with each sign is refused.
_LABELLED, _SET_APART, _PLAIN = 0.02, 1e-3, 1e-6


def as_numbers(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String:
        return column
    return read_numerals(tidy(column), None, False, frozenset)[0]


def has_number(column: pl.Series, row: int) -> bool:
    cell = column[row]
    return cell is not None and not (isinstance(cell, str) and isinstance(key(cell), str))


def subtotals(cells: pl.DataFrame, lines: pl.Series) -> Iterator[int]:
    """Anywhere in `cells`, such as "A Average" under its group, or a bare mean under a gap."""
    first, end = cells.to_series(), cells.height
    numbers = cache(lambda name: as_numbers(cells[name]))
    labelled = _labelled(first)
    blank = first.str.strip_chars(SPACES) == "" if first.dtype == pl.String else first.is_null()
    after_gap = (lines.diff() > 1).arg_true().to_list()
    signs: list[tuple[float, Any]] = [
        (_LABELLED, labelled),
        (_SET_APART, blank.fill_null(True).arg_true()),
        (_SET_APART, range(max(after_gap, default=end), end)[-_MOST:]),
        (_PLAIN, [row - 1 for row in (*after_gap, end)]),
        (_PLAIN, [end - 2, end - 1]),
    ]
    for limit, rows in signs:
        if not 0 < len(rows) <= min(_MOST, end / 2):
            continue
        block = _Blocks(cells, numbers, sorted({*rows, *labelled}))
        for row in rows:
            is_identified = is_word(name := str(first[row])) and re.search("[0-9]", name)
            if is_identified and row not in labelled:
                continue
            if block.chance(row, labelled.get(row, _UNNAMED)) * len(rows) < limit:
                yield row


def _labelled(first: pl.Series) -> dict[int, list[_Statistic]]:
    """The rows whose first cell names a statistic, alone or among a few other words."""
    if first.dtype != pl.String:
        return {}
    rows = ((first.str.len_bytes() <= 50) & first.str.contains("[A-Za-z]{2}|^[Nn]$")).arg_true()
    if len(rows):
        words = rf"(?i)(?-u:\b)({'|'.join(_NAMED)})(?-u:\b)"
        rows = rows.filter(first.gather(rows).str.contains(words))
    if len(rows) > _MOST:
        return {}
    named = {row: _statistics_in(fold(first[row])) for row in rows}
    return {row: statistics for row, statistics in named.items() if statistics}


def _statistics_in(label: str) -> list[_Statistic]:
    """An "N" or "SD" among other words is more often a person's initials."""
    return [
        statistic
        for pattern, statistics in _NAMED.items()
        if re.fullmatch(pattern, label)
        or any(len(word[0]) > 2 for word in re.finditer(rf"\b({pattern})\b", label))
        for statistic in statistics
    ]


class _Blocks:
    """The runs of ordinary rows between some that may sum them up."""

    def __init__(
        self, cells: pl.DataFrame, numbers: Callable[[str], pl.Series], apart: list[int]
    ) -> None:
        self._cells, self._numbers, self._apart = cells, numbers, apart
        ordinary = pl.repeat(True, cells.height, eager=True).scatter(apart, False)
        self._column = cache(lambda name: numbers(name).filter(ordinary))
        self._exact = cache(self._statistic)
        # Where each row that is apart lies among the ordinary ones.
        self._places = np.array(apart) - np.arange(len(apart))
        self._bounds = np.unique([0, *self._places, cells.height - len(apart)]).tolist()

    def _statistic(self, name: str, statistic: _Statistic, start: int, stop: int) -> float:
        block = self._column(name)[start:stop]
        return float(statistic(block)) if block.count() > 2 else math.nan

    def chance(self, row: int, statistics: list[_Statistic]) -> float:
        """1, unless each of its numbers is such a statistic of the run above, below or of all."""
        names = [column.name for column in self._cells if has_number(column, row)]
        names.sort(key=lambda name: self._cells[name].dtype == pl.String)  # text is slow to read
        bounds = self._bounds
        at = bounds.index(self._places[self._apart.index(row)])
        for span in (bounds[max(0, at - 1) : at + 1], bounds[at : at + 2], bounds):
            if all(self._fits(row, name, statistics, span[0], span[-1]) for name in names):
                return math.prod(self._by_chance(row, name) for name in names)
        return 1

    def _fits(
        self, row: int, name: str, statistics: list[_Statistic], start: int, stop: int
    ) -> bool:
        if (shown := self._numbers(name)[row]) is None:
            return False
        exact = (self._exact(name, statistic, start, stop) for statistic in statistics)
        return any(abs(shown - value) <= _rounding(shown) for value in exact)

    def _by_chance(self, row: int, name: str) -> float:
        """The share of rows with that value or, if more, that at the peak of a normal curve."""
        shown, column = self._numbers(name)[row], self._column(name)
        width = 2 * _rounding(shown)
        peak = math.sqrt(2 * math.pi) * self._exact(name, pl.Series.std, 0, len(column))
        share = int(((column - shown).abs() <= width / 2).sum()) / column.count()
        return max(share, width / peak if peak > width else 1)


def _rounding(shown: float) -> float:
    decimals = len(np.format_float_positional(shown).partition(".")[2])
    return 0.51 * 10.0**-decimals + 1e-9 * abs(shown)
