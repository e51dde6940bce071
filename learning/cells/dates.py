"""Dates as hospitals export them. Each cell is read alone, so none changes what another means."""

import re
from datetime import date

import polars as pl

from .faults import MAP
from .spelling import MISSING_FOLDED, fold

FIRST_YEAR, LAST_YEAR = 1850, 2200
# A cell means a number of days since 1970, None for missing, or one of these faults.
NO_DATE, TWO_DATES = -1e9, -2e9
FAULTS = {
    NO_DATE: f"a cell that is not a date from {FIRST_YEAR} to {LAST_YEAR}, with four digits for "
    f"its year. Write it as 2024-12-31, {MAP}.",
    TWO_DATES: "a date whose day could come before or after its month. Set `date_order` to "
    '"dmy" or "mdy" in the silo\'s file.',
}

_MONTHS = "january february march april may june july august september october november december"
_NAMED = {n: i for i, month in enumerate(_MONTHS.split(), 1) for n in (month, month[:3])}
_TIME = r"(?i)[ T:]+[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)? ?([AP]M|Z|UTC|[+-][0-9:]{2,5})?$"
_EITHER = re.compile(r"(?P<d>[0-9]{1,2})([-/.])(?P<m>[0-9]{1,2})\2(?P<y>[0-9]{4})")
_FORMS = [
    re.compile(r"(?P<y>[0-9]{4})([-/.])(?P<m>[0-9]{1,2})\2(?P<d>[0-9]{1,2})"),
    re.compile(r"(?P<y>[0-9]{4})(?P<m>[0-9]{2})(?P<d>[0-9]{2})"),
    re.compile(r"(?P<d>[0-9]{1,2})[- ]?(?P<m>[a-z]+)[- ]?(?P<y>[0-9]{4})"),
    re.compile(r"(?P<m>[a-z]+) (?P<d>[0-9]{1,2}),? (?P<y>[0-9]{4})"),
    _EITHER,
]
EPOCH = date(1970, 1, 1)


def without_time(text: pl.Series) -> pl.Series:
    return text.str.replace(_TIME, "")


def _days(year: str, month: str, day: str) -> float | None:
    try:
        found = date(int(year), _NAMED.get(month) or int(month), int(day))
    except ValueError:
        return None
    return float((found - EPOCH).days) if FIRST_YEAR <= found.year <= LAST_YEAR else None


def day_of(cell: str, order: str | None = None) -> float | None:
    """Days since 1970, None if missing, or one of `FAULTS`. `order` is the silo's `date_order`."""
    if (text := fold(cell)) in MISSING_FOLDED:
        return None
    found = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if found is None:
        return NO_DATE
    year, month, day = found.group("y", "m", "d")
    readings = {"dmy": _days(year, month, day)}
    if found.re is _EITHER:
        readings["mdy"] = _days(year, day, month)
        readings = {order: readings[order]} if order else readings
    days = {days for days in readings.values() if days is not None}
    return TWO_DATES if len(days) > 1 else min(days, default=NO_DATE)
