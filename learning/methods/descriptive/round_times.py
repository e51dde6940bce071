"""The times at which survival curves are reported where the study states none."""

from decimal import Decimal
from itertools import pairwise

import numpy as np

from ...method import Agreement, Array
from .life_table import LifeTable
from .product_limit import product_limit

_EVEN = 60  # the most evenly spaced times
_MOST = 1000
_STEEP = 0.05  # the fall of a curve between two times at which more are put in
_SHIFTS = ("0", "0.5", "0.05", "0.005")  # of the way to the next time


def _even(end: float) -> list[Decimal]:
    """From zero to just past the end."""
    unit = Decimal(10) ** (Decimal(end) / _EVEN).adjusted()
    step = next(unit * k for k in (1, 2, 5, 10) if unit * k * _EVEN >= end)
    return [step * k for k in range(int(Decimal(end) / step) + 2)]


def _between(start: Decimal, end: Decimal) -> list[Decimal]:
    pieces = 5 if (end - start).as_tuple().digits[0] == 5 else 2
    return [start + (end - start) * k / pieces for k in range(1, pieces)]


def round_times(table: LifeTable, agreed: Agreement) -> Array:
    """Evenly spaced over follow-up, and closer where a curve is steep.

    Each has a row, in which later times follow that may stand in for it.
    """
    followed = (table.at_risk >= max(agreed.min_cell, 1)).any(axis=0)
    end = table.start(int(followed.sum()) - 1)
    if not end:
        return np.zeros((1, 1))
    estimates = map(product_limit, table.events, table.at_risk)
    survival = np.array([np.append(1, estimate.survival) for estimate in estimates])
    events, times = table.before[1], _even(end)
    while True:
        places = table.interval(np.array(times, np.float64))
        after, before = np.minimum(places[:-1] + 1, places[1:]), places[1:]
        steep = survival[:, after] - survival[:, before] > _STEEP
        steep &= events[:, before] - events[:, after] >= 2 * max(agreed.min_cell, 1)
        more = [t for i in np.flatnonzero(steep.any(axis=0)) for t in _between(*times[i : i + 2])]
        if not more or len(times) + len(more) > _MOST:
            break
        times = sorted(times + more)
    spans = pairwise([*times[1:], 2 * times[-1] - times[-2]])
    return np.array([[a + (b - a) * Decimal(s) for s in _SHIFTS] for a, b in spans], np.float64)


def clear_of_small_ties(table: LifeTable, choices: Array, agreed: Agreement) -> Array:
    """Of each row, the first time at which no few patients leave, as a step can seldom end then."""
    before, after = table.around(choices)
    small = agreed.small(table.before[..., after] - table.before[..., before]).any(axis=(0, 1))
    return np.asarray(choices[np.arange(len(choices)), small.argmin(axis=1)])
