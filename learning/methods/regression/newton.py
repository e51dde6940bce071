"""The exact fit: Newton's method on the summed gradients and Hessians, with step halving.

The sums are those of the pooled rows, so the estimates and standard errors are too.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ....core.errors import CosiloError
from ....core.settings import listed
from ...features.products import symmetric, upper
from ...method import Array, Arrays, Rows, Sum, Sums, Total
from .likelihood import Likelihood
from .objective import Objective, Solution, bfgs

ROUNDS = 50
# The last step is taken without a new Hessian. Steps are in units of the linear predictor for a
# deviation of a term, so this is also about the relative error of the standard errors.
_LAST_STEP = 2e-8
_NOISE = 1e-9  # steps this small, in standard errors, are rounding
# Once some direction has lost this much of its first information, the estimate is running off.
_SEPARATED = 1e-9
# A step that loses more information than this has overshot into a flat tail, even if its loss is
# lower. Under separation a step keeps about 1/e.
_OVERSHOT = 0.02
_COSTLY = 1e9  # rows times terms squared, from which a Hessian takes longer than a few more sums


def _added(parts: Iterable[Sequence[Any]]) -> Sequence[Any]:
    return reduce(lambda sums, part: [a + b for a, b in zip(sums, part, strict=True)], parts)


def _information_kept(before: Array, after: Array) -> float:
    """The least ratio of two Hessians, over all directions."""
    whitening = np.linalg.inv(np.linalg.cholesky(before))
    return float(np.linalg.eigvalsh(whitening @ after @ whitening.T)[0])


def overshot(before: Array, after: Array) -> bool:
    return _information_kept(before, after) < _OVERSHOT


def check_separation(objective: Objective, first: Array, hessian: Array, step: Array) -> None:
    """Under separation no maximum exists, and each step loses information on its direction.

    Albert and Anderson, "On the existence of maximum likelihood estimates" (1984).
    """
    if _information_kept(first, hessian) < _SEPARATED:
        raise CosiloError(
            "Separation: the outcome is predicted perfectly in some rows by "
            f"{listed(objective.involved(step))}, so the estimate is infinite and the fit "
            f"cannot converge. {objective.remedy}"
        )


def not_converged(objective: Objective, rounds: int, step: Array) -> CosiloError:
    return CosiloError(
        f"The fit did not converge in {rounds} rounds: the estimates for "
        f"{listed(objective.involved(step))} were still moving. Raise or remove rounds in "
        f"[training]. If they keep growing, the cause is separation. {objective.remedy}"
    )


class _Point(NamedTuple):
    weights: Array
    loss: float
    gradient: Array
    hessian: Array
    summed: float  # the loss of all rows, without the penalty


def _rose(loss: float, before: float) -> bool:
    return loss > before + 1e-11 * (1 + abs(before))


@dataclass
class Newton:
    parts: Callable[[Arrays, Rows], Iterable[Likelihood]]  # they add up to a silo's
    rounds: int | None
    dispersion: bool  # the loss is half a sum of squares, from which the errors' variance follows

    def __post_init__(self) -> None:
        reveals = "the model's summed log-likelihood, gradient and Hessian"
        self.opening = Sum(self._derivatives, reveals, name="approach")
        self.slope = Sum(self._slope, "the same without the Hessian", name="approach", times=14)
        self.fit = replace(self.opening, name="fit", times=self.rounds or ROUNDS, per_round=1)
        self.fit.progress = self._progress
        self.sums = [self.opening, self.slope, self.fit]

    def _derivatives(self, model: Arrays, rows: Rows) -> Arrays:
        parts = self.parts(model, rows)
        loss, gradient, hessian = _added(part.derivatives(model["weights"]) for part in parts)
        return {"loss": loss, "gradient": gradient, "hessian": upper(hessian)}

    def _slope(self, model: Arrays, rows: Rows) -> Arrays:
        loss, gradient = _added(part.descent(model["weights"]) for part in self.parts(model, rows))
        return {"loss": loss, "gradient": gradient}

    def _progress(self, model: Arrays, total: Total) -> dict[str, float]:
        if self._objective.start is not self._objective.empty:
            return {}  # the loss of coefficients that the analyst chose could tell of one patient
        loss = total["loss"] / self._objective.rows * (2 if self.dispersion else 1)
        return {"train_loss": float(loss * model.get("target_scale", 1.0) ** 2)}

    def _point(self, sum: Sum, weights: Array) -> Sums[_Point]:
        objective = self._objective
        total = yield from sum(objective.at(weights))
        hessian = symmetric(total["hessian"]) / objective.rows + np.diag(objective.penalty)
        loss, gradient = total["loss"], objective.gradient(total["gradient"], weights)
        return _Point(weights, objective.loss(loss, weights), gradient, hessian, float(loss))

    def run(self, objective: Objective) -> Sums[Solution]:
        penalised = bool(objective.penalty.any())
        self._objective, rows, size = objective, int(objective.rows), len(objective.names)
        costly = rows * size**2 >= _COSTLY and not self.dispersion
        left, before = self.fit.times - (not costly), np.inf
        opening = self.opening if costly else self.fit
        point = first = yield from self._point(opening, objective.empty)
        if fault := objective.collinearity(first.hessian):
            raise CosiloError(fault)
        while True:
            step = -np.linalg.solve(point.hessian, point.gradient)
            if not penalised:
                check_separation(objective, first.hessian, point.hessian, step)
            distance = np.sqrt(abs(rows * float(point.gradient @ step)))  # in standard errors
            stalled = 0.9 * before < distance < 1e-6
            if np.linalg.norm(step) < _LAST_STEP or distance < _NOISE or stalled:
                break
            weights, share, before = point.weights + step, 1 / 2, distance
            if point is first:  # any other start is tried as a step, so a bad one is halved away
                weights = weights if objective.start is objective.empty else objective.start
                weights = (yield from self._approach(first, weights)) if costly else weights
            while True:
                if (left := left - 1) < 0:
                    raise not_converged(objective, self.fit.times, weights - point.weights)
                trial = yield from self._point(self.fit, weights)
                if not (overshot(point.hessian, trial.hessian) or _rose(trial.loss, point.loss)):
                    break
                weights, share = point.weights + share * (weights - point.weights), 1 / 4
            point = trial
        inverse = None if penalised else np.linalg.inv(point.hessian) / rows
        if penalised or not self.dispersion:
            return Solution(point.weights + step, inverse)
        freedom = rows - size - objective.absorbed
        variance = max(2 * point.summed - distance**2, 0.0) / freedom
        return Solution(point.weights + step, inverse, variance, freedom)

    def _approach(self, last: _Point, weights: Array) -> Sums[Array]:
        """Quasi-Newton steps, which need no Hessian, until they arrive or slow down."""
        objective, inverse = self._objective, np.linalg.inv(last.hessian)
        for number in range(self.slope.times):
            total = yield from self.slope(objective.at(weights))
            loss = objective.loss(total["loss"], weights)
            if _rose(loss, last.loss):
                return np.asarray((weights + last.weights) / 2)
            gradient, taken = objective.gradient(total["gradient"], weights), weights - last.weights
            inverse = bfgs(inverse, taken, gradient - last.gradient)
            last = last._replace(weights=weights, loss=loss, gradient=gradient)
            length = np.linalg.norm(step := -inverse @ gradient)
            weights = weights + step
            if length < 2 * _LAST_STEP or (number > 2 and length > np.linalg.norm(taken)):
                break
        return weights
