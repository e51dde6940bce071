"""Counting patients on a public grid, and reading the far cells through their noise."""

from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from .patients import finite

STANDS_OUT = 4.0  # standard deviations of noise, beyond which one of many cells is not empty
FALL = 0.8
_SLOWEST = 0.6  # the greatest share of a cell's patients that is left in the next


def too_few(count: Array | float, error: Array | float, min_cell: int) -> Array:
    """Whether a noisy count is under `min_cell`, or could be that of one or two patients."""
    return np.asarray((min_cell > 1) & (count < np.maximum(min_cell, 2 + STANDS_OUT * error)))


def linear_binning(
    values: Array, points: Array, weights: Array, groups: Array | int = 0, size: int = 1
) -> Array:
    """Patients at each point, for each of `size` groups, and last those whose value is NaN.

    A value divides its weight between the two nearest points, which keeps the mean: Wand, "Fast
    Computation of Multivariate Kernel Estimators" (JCGS 1994).
    """
    # On points that are out of order, where a search ends would depend on the row before.
    places = np.interp(values, np.sort(finite(points)), np.arange(len(points)))
    places = np.where(np.isnan(values), len(points), np.clip(finite(places), 0, len(points) - 1))
    lower, upper = np.floor(places).astype(np.int64), np.ceil(places).astype(np.int64)
    cells = (len(points) + 1) * size
    counts = np.bincount(upper * size + groups, weights * (places - lower), cells)
    counts += np.bincount(lower * size + groups, weights * (1 - places + lower), cells)
    return counts.reshape(-1, size)


class Tail(NamedTuple):
    """The estimated patients in each cell, with the variance of that estimate."""

    counts: Array
    variances: Array
    gains: Array  # the weight of the cell's own noisy count in its estimate


def thinning_out(counts: Array, errors: Array, last: int, fall: float = FALL) -> Tail:
    """Estimates for cells that each lie twice as far out as the one before.

    Past `last`, a noisy count taken as it is would swamp a mean, and taken as zero would bias it.
    So each is weighed against what the cells before it lead one to expect: that the tail thins out
    ever faster, as a lognormal's does, each share being `fall` times the last.
    """
    found, gains, variances = counts.astype(np.float64), np.ones(len(counts)), errors**2.0
    for cell in range(last + 1, len(counts)):
        before, earlier = np.maximum(found[[cell - 1, max(cell - 2, 0)]], (0, 1e-300))
        expected = before * fall * (_SLOWEST if before > _SLOWEST * earlier else before / earlier)
        doubt = expected + expected**2
        gains[cell] = doubt / (doubt + variances[cell])
        found[cell] = max(0.0, expected + gains[cell] * (counts[cell] - expected))
        variances[cell] *= gains[cell]
    return Tail(found, variances, gains)
