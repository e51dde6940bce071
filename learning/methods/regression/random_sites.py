"""`site = "random"`: each silo has a normal intercept, which it integrates out by itself.

So the marginal log-likelihood is a sum over silos, as in Pinheiro and Bates, "Mixed-Effects Models
in S and S-PLUS" (2000): section 2.2 for the linear model, and 7.2 for adaptive quadrature.
"""

import numpy as np

from ....core.errors import CosiloError
from ...features.products import gram, symmetric, upper
from ...method import Array, Arrays, Total
from .degrees_of_freedom import of_sites
from .objective import Solution
from .site_effect import SiteEffect
from .variance import Profile, WithVariance, contribution, solved

FEWEST_SITES = 3  # of two, the mean and the deviation would give both effects
_NODES = 21


def integrated(site: SiteEffect) -> Arrays:
    """At a silo: the marginal loss and its derivatives, by Gauss-Hermite quadrature.

    They are the posterior mean of the derivatives given the effect, less the gradient's posterior
    covariance (Louis, 1982). The effect is taken at `center`, so that no large numbers cancel.
    """
    rows, center, precision = site.rows, site.center, site.precision
    nodes, shares = np.polynomial.hermite_e.hermegauss(_NODES)
    effects, x = site.value + np.sqrt(site.variance) * nodes, rows.x - center
    least = site.pieces.loss + precision * site.value**2 / 2
    shares *= np.exp(nodes**2 / 2)
    slopes, curvatures = np.empty((_NODES, len(center))), np.zeros(len(x))
    for node, effect in enumerate(effects):
        loss, slope, curvature = rows.pieces(site.eta + effect)
        shares[node] *= np.exp(min(least - loss - precision * effect**2 / 2, 0))
        slopes[node] = slope @ x
        curvatures += shares[node] * curvature
    area, scaled = shares.sum(), precision * effects
    shares /= area
    gradients = np.column_stack([slopes - np.outer(scaled, center), (precision - scaled**2) / 2])
    gradient = shares @ gradients
    hessian = -gram(gradients - gradient, shares)
    hessian[:-1, :-1] += gram(x, curvatures / area) + precision * np.outer(center, center)
    hessian[-1, :-1] += (cross := precision * (shares @ scaled) * center)
    hessian[:-1, -1] += cross
    hessian[-1, -1] += precision * (shares @ scaled**2 - precision / 2)
    loss = least - np.log(area * np.sqrt(site.variance * precision / (2 * np.pi)))
    own = site.pieces.curvature.sum() * site.variance * precision
    between = np.outer([1, own], upper(np.outer(center, center))) * precision**2
    return contribution(loss, gradient, hessian, np.array([own])) | {"between": between}


def products(site: SiteEffect) -> Arrays:
    """At a silo: Z'V⁻¹Z for its terms and target Z, and log det V, each with two derivatives."""
    z, size = np.column_stack([site.rows.x, site.rows.y]), len(site.rows.y)
    mean = z.sum(axis=0) / max(size, 1)
    own, between = size * site.variance * site.precision, upper(np.outer(mean, mean))
    within = upper(gram(z - mean, np.ones(size)))
    return {
        "products": np.array([within + own * between, -(own**2) * between, 2 * own**3 * between]),
        "determinant": np.array(np.log1p(size / site.precision)),
        "precisions": np.array([own, own**2]),
    }


class Marginal(WithVariance):
    """Maximum likelihood from `integrated`, whose totals also count the `sites` with rows."""

    def check(self, first: Profile, point: Profile) -> None:
        _check_sites(first.total)
        super().check(first, point)

    def solution(self, last: Profile, weights: Array, is_zero: bool) -> Solution:
        once, twice = map(symmetric, last.total["between"])
        sites = of_sites(last.hessian, once, twice, last.total["precisions"][1], not is_zero)
        return super().solution(last, weights, is_zero)._replace(more=sites)


class Reml(WithVariance):
    """Restricted maximum likelihood from `products`. The variance is a share of the errors'."""

    def _progress(self, model: Arrays, total: Total) -> dict[str, float]:
        return {}

    def check(self, first: Profile, point: Profile) -> None:
        _check_sites(first.total)

    def profile(self, weights: Array, variance: float, total: Total) -> Profile:
        whole, first, second = map(symmetric, total["products"])
        hessian, freedom = whole[:-1, :-1], self._objective.rows - len(weights)
        best = solved(hessian, whole[:-1, -1])
        errors = np.append(-best, 1)
        drift = solved(hessian, turn := (first @ errors)[:-1])
        squares = max(errors @ whole @ errors, 1e-14 * whole[-1, -1], 1e-300)
        rate, bend = errors @ first @ errors / squares, errors @ second @ errors - 2 * turn @ drift
        once, twice = (solved(hessian, matrix[:-1, :-1]) for matrix in (first, second))
        precision, squared = total["precisions"]
        loss = freedom * np.log(squares) + total["determinant"] + np.linalg.slogdet(hessian)[1]
        slope = freedom * rate + precision + np.trace(once)
        curvature = freedom * (bend / squares - rate**2) - squared + np.trace(twice - once @ once)
        changes = best - weights, drift, slope / 2, curvature / 2
        return Profile(weights, variance, loss / 2, hessian, *changes, total, squares / freedom)

    def solution(self, last: Profile, weights: Array, is_zero: bool) -> Solution:
        if not is_zero and abs(last.curvature) < 1e-7 * last.total["precisions"][1]:
            raise CosiloError(
                "Columns that are constant within each silo explain all that differs between the "
                "sites, so their deviation has no estimate. Leave one out, or remove site."
            )
        freedom = int(self._objective.rows) - len(weights)
        _, first, second = (symmetric(half)[:-1, :-1] for half in last.total["products"])
        sites = of_sites(last.hessian, -first, second / 2, last.total["precisions"][1], False)
        return Solution(weights, np.linalg.inv(last.hessian), last.dispersion, freedom, more=sites)


def _check_sites(total: Arrays) -> None:
    if total["sites"] < FEWEST_SITES:
        raise CosiloError(
            f'site = "random" needs rows from {FEWEST_SITES} silos. Add silos, or use "fixed".'
        )
