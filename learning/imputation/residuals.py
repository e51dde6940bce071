"""A number's errors, drawn from those of like rows in the same silo, which keeps their skew.

These are the local residual draws of Schenker and Taylor (Computational Statistics and Data
Analysis, 1996).
"""

import numpy as np

from ..method import Array

FEWEST_DONORS = 30  # in a group of like rows
_MOST_GROUPS = 20


def local_residuals(
    fitted: Array, residuals: Array, weights: Array, wanted: Array, shares: Array
) -> Array:
    """For each `wanted` prediction, that quantile of the residuals of rows with a like one."""
    size = max(FEWEST_DONORS, len(fitted) // _MOST_GROUPS)
    edges = np.unique(np.sort(fitted)[: len(fitted) - size + 1 : size])
    groups, own = (edges[1:].searchsorted(values, "right") for values in (fitted, wanted))
    order = np.argsort(residuals + groups * (np.ptp(residuals) + 1))
    masses = np.bincount(groups, weights)
    places = masses.cumsum()[own] - masses[own] * (1 - shares)
    return np.asarray(residuals[order[weights[order].cumsum()[:-1].searchsorted(places)]])
