"""Numbers written as text, with either decimal mark and with or without groups of thousands.

Most numerals can be read only one way. `1,234` and `1.234` cannot, and are read only when the
silo's file or the numerals around them settle it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from .spelling import SPACES

_OTHER = {".": ",", ",": "."}
_GAPS = "[ \xa0\u2009\u202f'\u2019]"
# With a point and an exponent, a numeral is a program's and means the same everywhere.
_SCIENTIFIC = r"^[+-]?[0-9]+(\.[0-9]+)?[eE][+-]?[0-9]+$"


def _plain(mark: str) -> str:
    return rf"^[+-]?([0-9]+[{mark}][0-9]*|[{mark}][0-9]+)([eE][+-]?[0-9]+)?$"


def _grouped(gap: str, mark: str) -> str:
    return rf"^[+-]?[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+([{mark}][0-9]*)?$"


def _two_ways(mark: str) -> str:
    return rf"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"


def tidy(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars(SPACES).str.replace_all("\u2212", "-", literal=True)


@dataclass(frozen=True)
class MarkEvidence:
    """What the numerals that can be read only one way show of a column's decimal mark."""

    marks: frozenset[str]
    grouped: bool = False

    @classmethod
    def of(cls, text: pl.Series) -> "MarkEvidence":
        marks, grouped = set(), False
        for mark in _OTHER:
            clear = text.filter(text.str.contains(mark, literal=True))
            clear = clear.filter(~clear.str.contains(f"{_two_ways(mark)}|{_SCIENTIFIC}"))
            if clear.str.contains(f"{_plain(mark)}|{_grouped(_GAPS, mark)}").any():
                marks.add(mark)
            if clear.str.contains(_grouped(f"[{mark}]", _OTHER[mark])).any():
                marks.add(_OTHER[mark])
                grouped = True
        return cls(frozenset(marks), grouped)


def _read(text: pl.Series, mark: str, thousands: bool) -> pl.Series:
    """The numbers as read with this decimal mark, and null where that does not fit."""
    cell = pl.col("cell")
    gap = f"[{_GAPS}{_OTHER[mark]}]" if thousands else _GAPS
    bare = (
        pl.when(cell.str.contains(_grouped(gap, mark)))
        .then(cell.str.replace_all(gap, ""))
        .when(~cell.str.contains(_OTHER[mark], literal=True) | cell.str.contains(_SCIENTIFIC))
        .then(cell)
    )
    number = bare.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    return text.to_frame("cell").select(number).to_series()


def read_numerals(
    text: pl.Series, decimal: str | None, thousands: bool, around: Callable[[], frozenset[str]]
) -> tuple[pl.Series, pl.Series]:
    """The numbers of tidy text, and which of the null ones could be read two ways.

    `around` gives the decimal marks that the rest of the table suggests.
    """
    numbers = text.cast(pl.Float64, strict=False)
    two_ways = text.str.contains(_two_ways(".,")).fill_null(False)
    if decimal == ",":
        numbers = _read(text, decimal, thousands)
    elif numbers.null_count() > text.null_count():
        for mark in decimal or ",.":
            if numbers.null_count() > text.null_count():
                numbers = numbers.fill_null(_read(text, mark, thousands or not decimal))
    if not decimal and two_ways.any():
        own = MarkEvidence.of(text)
        marks = own.marks or around()
        settled = pl.Series([None], dtype=pl.Float64)
        if marks == {","}:
            settled = _read(text, ",", own.grouped)
        elif "," not in marks:
            settled = _read(text, ".", own.grouped)
        numbers = settled.zip_with(two_ways, numbers)
    return numbers, two_ways & numbers.is_null()


def unmistakable(numerals: pl.Series) -> pl.Series:
    """Stored numbers, written so that no decimal mark of the text around them changes them."""
    return numerals.str.replace(r"^(-?[0-9]+\.[0-9]+)$", "${1}e0")
