"""The exact fit of coefficients together with one variance, which may be zero.

Newton's method on the profile of the variance v. Where groups are alike that profile is
a log t + b / t, with t = v + c, and the step here lands on its minimum at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ....core.errors import CosiloError
from ...features.products import symmetric, upper
from ...method import Array, Arrays, Rows, Sum, Sums, Total
from .newton import ROUNDS, check_separation, not_converged, overshot
from .objective import Objective, Solution

VARIANCE = "variance"
_START = 0.2
_SETTLED = 1e-4  # a step this small, in standard errors, is the last


class Profile(NamedTuple):
    """The summed loss at some weights and variance, and how it changes from there."""

    weights: Array
    variance: float
    loss: float
    hessian: Array  # in the weights
    step: Array  # to the best weights for this variance
    drift: Array  # of the best weights, as the variance rises
    slope: float  # of the profile
    curvature: float
    total: Arrays
    dispersion: float = 1.0


def contribution(loss: float, gradient: Array, hessian: Array, precisions: Array) -> Arrays:
    """A silo's sums, with the variance as the last parameter. `precisions` is 1 / t by group."""
    return {
        "loss": np.array(loss),
        "gradient": gradient,
        "hessian": upper(hessian),
        "precisions": np.array([precisions.sum(), precisions @ precisions]),
    }


@dataclass
class WithVariance:
    measure: Callable[[Arrays, Rows], Arrays]  # gives a `contribution`
    rounds: int | None

    def __post_init__(self) -> None:
        reveals = "the model's summed log-likelihood, gradient and Hessian, with one variance"
        self.fit = Sum(self.measure, reveals, name="fit", times=self.rounds or ROUNDS, per_round=1)
        self.fit.progress = self._progress
        self.sums = [self.fit]

    def _progress(self, model: Arrays, total: Total) -> dict[str, float]:
        return {"train_loss": float(total["loss"] / self._objective.rows)}

    def least(self, objective: Objective) -> float:
        """A variance that stands for zero: it moves no standard error by a part in 10,000."""
        return 1e-4 / (objective.rows * objective.curvature)

    def profile(self, weights: Array, variance: float, total: Total) -> Profile:
        whole, gradient = symmetric(total["hessian"]), total["gradient"]
        hessian, cross = whole[:-1, :-1], whole[-1, :-1]
        step, drift = -solved(hessian, np.column_stack([gradient[:-1], cross])).T
        slope, curvature = gradient[-1] + cross @ step, whole[-1, -1] + cross @ drift
        loss = float(total["loss"])
        return Profile(weights, variance, loss, hessian, step, drift, slope, curvature, total)

    def solution(self, last: Profile, weights: Array, is_zero: bool) -> Solution:
        """The covariance allows for the variance's being estimated."""
        inverse = np.linalg.inv(last.hessian)
        if not is_zero and last.curvature > 0:
            inverse += np.outer(last.drift, last.drift) / last.curvature
        return Solution(weights, inverse)

    def check(self, first: Profile, point: Profile) -> None:
        check_separation(self._objective, first.hessian, point.hessian, point.step)

    def _at(self, weights: Array, variance: float) -> Sums[Profile]:
        total = yield from self.fit(self._objective.at(weights) | {VARIANCE: np.array(variance)})
        return self.profile(weights, variance, total)

    def run(self, objective: Objective) -> Sums[Solution]:
        self._objective, least, left = objective, self.least(objective), self.fit.times - 1
        point = first = yield from self._at(objective.empty, _START)
        if fault := objective.collinearity(first.hessian / objective.rows):
            raise CosiloError(fault)
        while True:
            self.check(first, point)
            rise, step = _steps(point, least)
            gain = point.step @ point.hessian @ point.step / point.dispersion - point.slope * rise
            if gain < _SETTLED**2 and np.linalg.norm(point.step) < 100 * _SETTLED:
                break
            while True:
                if (left := left - 1) < 0:
                    raise not_converged(objective, self.fit.times, step)
                trial = yield from self._at(point.weights + step, max(point.variance + rise, least))
                rose = trial.loss > point.loss + 1e-6 + 1e-9 * abs(point.loss)
                # A greater variance rightly takes information from the intercept.
                kept = trial.hessian * max(trial.variance / point.variance, 1)
                if not (rose or overshot(point.hessian, kept)):
                    break
                step, rise = step / 3, rise / 3
            point = trial
        is_zero = (variance := max(point.variance + rise, least)) < 2 * least
        found = {VARIANCE: np.array(variance), "is_zero": np.array(is_zero)}
        solution = self.solution(point, point.weights + step, is_zero)
        return solution._replace(
            more=solution.more | found | {"dispersion": np.array(solution.dispersion)}
        )


def solved(hessian: Array, right: Array) -> Array:
    """Solves the system, or gives zeros, so that collinear terms reach their own message."""
    try:
        return np.linalg.solve(hessian, right)
    except np.linalg.LinAlgError:
        return np.zeros_like(right)


def _steps(point: Profile, least: float) -> tuple[float, Array]:
    """The steps of the variance and the weights: Newton's, or Fisher's on a flat profile."""
    precision, squares = point.total["precisions"]
    t, expected = precision / squares, squares / 2
    bend = point.curvature + 2 * point.slope / t
    rise = -point.slope / (bend if bend > 0.02 * expected else expected)
    rise = max(rise, -0.97 * t, least - point.variance)
    return float(rise), point.step + point.drift * rise * min(t / (t + rise), 1)
