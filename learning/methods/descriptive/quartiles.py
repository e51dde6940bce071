"""Quartiles from counts below public cut points.

The cut points are round numbers about the pooled mean, and each further sum splits in ten the
interval that holds a quartile. An interval with fewer than `min_cell` rows is not split, so the
search never closes in on one patient's value.
"""

import numpy as np

from ....core.arrays import Array

SHARES = np.array([0.25, 0.5, 0.75])
SEARCHES = 6
CUTS = 11  # for a quartile in one sum
_TENTHS = np.arange(CUTS)
_REACH = 1.75  # by Cantelli's inequality, a quartile is within sqrt(3) deviations of the mean


def _tidy(values: Array) -> Array:
    """Round numbers as a file would give them: 0.3 and not 0.30000000000000004."""
    return np.array([float(f"{value:.15g}") for value in values.flat]).reshape(values.shape)


def first_cuts(means: Array, deviations: Array) -> Array:
    """Cut points by group and quartile."""
    reach = _REACH * np.where(deviations > 0, deviations, 1.0)
    width = 10 ** np.ceil(np.log10(2 * reach / 9))
    cuts = (np.floor((means - reach) / width)[:, None] + _TENTHS) * width[:, None]
    return np.repeat(_tidy(cuts)[:, None], len(SHARES), axis=1)


def bracket(cuts: Array, below: Array, known: Array) -> Array:
    """For each quartile: the cut points on either side, and the rows at or below each.

    A quartile beyond them all has NaN for its cut points.
    """
    high = (below < known[:, None, None] * SHARES[:, None]).sum(axis=2, keepdims=True)
    sides = np.concatenate([high - 1, high], axis=2)
    inside = (high > 0) & (high < cuts.shape[2])
    sides = np.clip(sides, 0, cuts.shape[2] - 1)
    ends = np.where(inside, np.take_along_axis(cuts, sides, 2), np.nan)
    return np.concatenate([ends, np.take_along_axis(below, sides, 2)], axis=2)


def next_cuts(brackets: Array, min_cell: int) -> Array:
    """Where an interval is not to be split, the cut points only repeat its ends."""
    low, high, before, through = np.moveaxis(np.nan_to_num(brackets)[..., None], 2, 0)
    width = 10 ** np.round(np.log10(np.where(high > low, high - low, 1) / 10))
    split = _tidy((np.round(low / width) + _TENTHS) * width)
    fine = (through - before >= min_cell) & (width > 1e-13 * np.abs(high)) & (high > low)
    return np.where(fine, split, np.where(_TENTHS > 0, high, low))


def read(brackets: Array, known: Array, min_cell: int, *, whole: bool) -> Array:
    """The quartiles, interpolated within their intervals. `whole` numbers give whole quartiles."""
    low, high, before, through = np.moveaxis(brackets, 2, 0)
    share = (known[:, None] * SHARES - before) / np.maximum(through - before, 1)
    values: Array = low + share * (high - low)
    # An interval that is still full after every split holds one value, many times.
    values = np.where(through - before >= min_cell, high, values)
    return np.ceil(values) + 0.0 if whole else values


def on_grid(values: Array, grid: tuple[float, ...]) -> Array:
    """To the nearest tenth of a step, and NaN beyond it.

    Rows are never counted at a study's own points: two close ones would differ by one patient.
    """
    steps = np.arange(len(grid))
    places = np.interp(values, grid, steps, np.nan, np.nan)
    return _tidy(np.interp(places.round(1), steps, grid))
