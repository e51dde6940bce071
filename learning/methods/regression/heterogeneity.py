"""How much a treatment's effect differs between silos, from sums of their weighted estimates.

A silo's estimate is one Newton step from the pooled one, which is finite even where an arm has no
events: Whitehead and Whitehead (Statistics in Medicine, 1991). Tau squared is DerSimonian and
Laird's (1986), and I squared is Higgins and Thompson's (2002).
"""

import numpy as np

from ....core.results import Cell
from ...method import Array
from .likelihood import Likelihood

FEWEST_SILOS = 3  # of two, the pooled effect and Q would give both estimates
_NONE = 1e-8


def own_estimates(likelihood: Likelihood, weights: Array, places: Array) -> tuple[Array, Array]:
    """At a silo, for each of the treatment's terms: how far its own estimate is from the pooled
    one, and its information. The terms of other features keep their pooled coefficients."""
    _, gradient, hessian = likelihood.derivatives(weights)
    shifts, information = np.zeros(len(places)), np.zeros(len(places))
    for i, place in enumerate(places):
        others = np.delete(places, i)
        block = hessian[np.ix_(others, others)] + _NONE**2 * np.eye(len(others))
        net = np.linalg.lstsq(block, hessian[others, place], rcond=1e-10)[0]
        if (left := hessian[place, place] - net @ hessian[others, place]) > _NONE:
            shifts[i], information[i] = (net @ gradient[others] - gradient[place]) / left, left
    return shifts, information


def moments(shifts: Array, information: Array) -> Array:
    """A row for each term, of what `heterogeneity` needs summed."""
    return np.transpose(
        [information, information * shifts, information * shifts**2, information**2]
    )


def heterogeneity(sums: Array, silos: int, dispersion: float, unit: float) -> dict[str, Cell]:
    """Tau squared, I squared and Cochran's Q, from the silos' summed `moments`.

    An estimate's variance is `dispersion` over its information. `unit` is that of a weight.
    """
    from scipy import special

    weight, first, second, squares = sums
    q, df = max(second - first**2 / weight, 0) / dispersion, silos - 1
    excess = max(q - df, 0.0)
    return {
        "tau2": float(excess * dispersion / (weight - squares / weight) * unit**2),
        "i2": float(excess / max(q, df)),
        "chi2": float(q),
        "df": df,
        "p_value": float(special.chdtrc(df, q)),
    }
