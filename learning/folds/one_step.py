"""A regression without one silo, which that silo works out for itself.

A sum over all the other silos would give that one's figures, by subtraction from the whole. So
every sum here is over all of them. From the pooled fit, a silo takes its own part out of the
pooled derivatives and steps to the others' optimum: Pregibon, "Logistic Regression Diagnostics"
(Annals of Statistics, 1981). The step is exact for a linear model. For the others it is corrected
by the third and fourth derivatives, as far as those are along the intercept or the linear
predictor. The whole of them would tell of single patients.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Protocol, cast

import numpy as np

from ...core.arrays import nested, under
from ..method import Array, Arrays, Predictor, Rows, Sum, Sums
from .refits import NAME, unscored

_NUDGE = 1e-3  # of the weights, for central differences of Hessians
_STENCIL = np.array([[0, 0], [1, 0], [0, 1], [1, 1], [-1, 0], [0, -1], [-1, -1]])
_ITERATIONS = 30


class _Differentiable(Protocol):
    def derivatives(self, weights: Array) -> tuple[float, Array, Array]: ...


class _Smooth(Protocol):
    """What this needs of a regression."""

    intercepts: int

    def likelihoods(self, model: Arrays, rows: Rows) -> Iterable[_Differentiable]: ...

    def penalty(self, state: Arrays) -> Array: ...


def step_to_optimum(
    gradient: Array, hessian: Array, directions: Array, bends: Array, twists: Array
) -> Array:
    """A Newton step, corrected by the Hessian's derivatives along `directions`.

    `bends` are the first of those derivatives, and `twists` the second.
    """
    inverse = np.linalg.pinv(hessian, 1e-12, hermitian=True)
    shares = np.linalg.pinv(directions @ hessian @ directions.T, 1e-12) @ directions @ hessian
    step = first = -inverse @ gradient
    for _ in range(_ITERATIONS):
        rest = step - (along := shares @ step) @ directions
        third = along @ (bends @ (step + rest)) + (bends @ rest @ rest) @ shares
        turned = np.tensordot(along, twists[[[0, 2], [2, 1]], ...], 1)
        fourth = along @ (turned @ (step + 2 * rest)) + 3 * (turned @ rest @ rest) @ shares
        step = first - (change := inverse @ (third / 2 + fourth / 6))
        if change @ hessian @ change >= first @ hessian @ first:
            return np.asarray(first)  # with so long a correction, the series is no guide
    return np.asarray(step)


class OneStep:
    exact = True

    def __init__(self, method: Predictor) -> None:
        self._method, self._fit = cast(_Smooth, method), unscored(method)
        reveals = (
            "the fitted model's summed gradient and Hessian, and how that changes with its "
            "intercept and its slopes, all of which the other members see too"
        )
        self._pooled = Sum(self._derivatives, reveals, name=NAME)
        for sum in self._fit.sums:
            sum.set_aside(NAME, "for [validation]")
        self.sums = [*self._fit.sums, self._pooled]

    def _directions(self, weights: Array) -> Array:
        is_intercept = np.arange(len(weights)) < self._method.intercepts
        return np.array([is_intercept, weights * ~is_intercept])

    def _derivatives(self, model: Arrays, rows: Rows) -> Arrays:
        weights = model["weights"]
        points = weights + _NUDGE * _STENCIL @ self._directions(weights)
        gradient, hessians = np.zeros(len(weights)), np.zeros((*points.shape, len(weights)))
        for part in self._method.likelihoods(model, rows):
            found = [part.derivatives(point) for point in points]
            gradient += found[0][1]
            hessians += [hessian for *_, hessian in found]
        ahead, behind = hessians[1:4], hessians[4:]
        twists = (ahead + behind - 2 * hessians[0]) / _NUDGE**2
        twists[2] = (twists[2] - twists[0] - twists[1]) / 2  # across the two directions
        return {
            "gradient": gradient,
            "hessian": hessians[0],
            "bends": (ahead - behind)[:2] / (2 * _NUDGE),
            "twists": twists,
            "rows": np.array(rows.train.height),
        }

    def folds(self, rows: Rows) -> Array:
        return np.zeros(rows.train.height, np.int64)

    def _without_own(self, model: Arrays, pooled: Arrays, rows: Rows) -> Array:
        """The weights that the other silos would fit, by one step from the pooled ones.

        At the pooled optimum the gradient is that of any penalty, which goes by the rows.
        """
        own, weights = self._derivatives(model, replace(rows, memo={})), model["weights"]
        gradient = own["rows"] / pooled["rows"] * pooled["gradient"] - own["gradient"]
        penalty = (pooled["rows"] - own["rows"]) * self._method.penalty(model | pooled)
        hessian = pooled["hessian"] - own["hessian"] + np.diag(penalty)
        higher = (pooled[name] - own[name] for name in ("bends", "twists"))
        step = step_to_optimum(gradient, hessian, self._directions(weights), *higher)
        return np.asarray(weights + step)

    def models(self, shown: Arrays, rows: Rows) -> Arrays:
        """At a silo: its own fold's model, which never leaves it."""
        model, pooled = under("0", shown), under("pooled", shown)
        key = self, *(array.tobytes() for _, array in sorted((model | pooled).items()))
        return shown | {
            "0.weights": rows.remember(key, lambda: self._without_own(model, pooled, rows))
        }

    def run(self) -> Sums[Arrays]:
        model = (yield from self._fit.run()).model
        return nested("0", model) | nested("pooled", (yield from self._pooled(model)))
