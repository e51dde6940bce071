"""The times at which a survival curve can be reported, and those that it is by default."""

from decimal import Decimal
from functools import cache
from itertools import product

import numpy as np

from ...method import Array

_EVEN = 60  # the most evenly spaced times
_MOST = 1000
_STEEP = 0.05  # the fall of a curve between two times at which more are put in
_YEARS = range(1, 21)
_LONG = [365 * k for k in _YEARS], [180]
_DAYS, _MONTHS = ([30, 90], [14, 28], [7, 60]), ([12, 24, 36, 60], [6, 48, 120], [18])
_MULTIPLES = range(30, 721, 30), range(6, 361, 6), [365.25 * k for k in _YEARS]
# Leading digits, and how many powers of ten from the typical time they are used for.
_ONE_DIGIT = ((100, 500), 12), (range(100, 1000, 100), 12)
_MORE_DIGITS = (range(150, 1000, 100), 4), (range(100, 1000, 10), 4), (range(100, 1000), 1)
FINE = len((*_LONG, *_DAYS, *_MONTHS, *_ONE_DIGIT, *_MULTIPLES))  # the first rank of more digits


@cache
def round_times(power: int) -> tuple[Array, Array]:
    """In rising order, with the rank of each. A time that people quote more often has a lower one.

    `power` is that of ten in the typical time, which tells whether days or months are likelier.
    """
    first, finer = (
        [
            [float(f"{d}e{power + p - 2}") for d, p in product(digits, range(-reach, reach + 1))]
            for digits, reach in kind
        ]
        for kind in (_ONE_DIGIT, _MORE_DIGITS)
    )
    calendar = (*_DAYS, *_MONTHS) if power >= 2 else (*_MONTHS, *_DAYS)
    ahead = len(calendar) if power >= 1 else 1  # short times may as well be years
    coarse = *calendar[:ahead], *first, *calendar[ahead:]
    tiers = [np.array(tier, np.float64) for tier in (*_LONG, *coarse, *_MULTIPLES, *finer, [0])]
    times, places = np.unique(np.concatenate(tiers), return_index=True)
    ranks = np.repeat(np.arange(len(tiers)), [len(tier) for tier in tiers])[places]
    near = (times == 0) | ((times >= 10.0 ** (power - 6)) & (times < 10.0 ** min(power + 13, 308)))
    return times[near], ranks[near]


def _even(end: float) -> list[Decimal]:
    """From zero to just past the end."""
    unit = Decimal(10) ** (Decimal(end) / _EVEN).adjusted()
    step = next(unit * k for k in (1, 2, 5, 10) if unit * k * _EVEN >= end)
    return [step * k for k in range(int(Decimal(end) / step) + 2)]


def _between(start: Decimal, end: Decimal) -> list[Decimal]:
    pieces = 5 if (end - start).as_tuple().digits[0] == 5 else 2
    return [start + (end - start) * k / pieces for k in range(1, pieces)]


def nearest(times: Array, wanted: Array) -> Array:
    """Of rising `times`, the nearest to each that is wanted."""
    places = np.searchsorted((times[:-1] + times[1:]) / 2, wanted)
    return np.asarray(times[np.unique(places)] if len(times) else times)


def spaced(times: Array, survival: Array) -> Array:
    """Some of a curve's times: evenly over all of it, and closer where it is steep."""
    if len(times) <= _EVEN // 2:
        return times
    wanted, after = _even(times[-1]), np.append(1, survival)
    while True:
        ends = np.array(wanted, np.float64)
        first, last = times.searchsorted(ends[:-1], "right"), times.searchsorted(ends[1:])
        steep = (first < last) & (-np.diff(after[times.searchsorted(ends, "right")]) > _STEEP)
        more = [t for i in np.flatnonzero(steep) for t in _between(*wanted[i : i + 2])]
        if not more or len(wanted) + len(more) > _MOST:
            return nearest(times, ends[1:])
        wanted = sorted(wanted + more)
