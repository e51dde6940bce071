"""The mean loss that a regression minimises, as the coordinator knows it."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ....core.arrays import Array, Arrays
from ....core.settings import listed
from ...method import Sum, Sums
from ...weighting.weighing import Weighed

# Below this ratio of eigenvalues, float64 no longer gives standard errors to about six digits.
_COLLINEAR = 1e-11


class NullModel(NamedTuple):
    """The best model that uses no feature."""

    intercept: float | Array
    curvature: float  # about the size of a row's second derivative


class Solution(NamedTuple):
    weights: Array
    covariance: Array | None = None  # once it is multiplied by the dispersion
    dispersion: float = 1.0
    freedom: int | None = None  # of Student's t, where intervals use it
    notes: list[str] = []
    more: Arrays = {}  # what was fitted besides the weights


@dataclass(frozen=True)
class Solved:
    """A fitted model, with the covariance of its weights if it has standard errors."""

    model: Arrays
    null: NullModel
    opening: Arrays  # the total of the first sum
    notes: list[str]
    inverse: Array | None = None  # of the summed Hessian
    covariance: Array | None = None
    freedom: int | None = None
    weighed: Weighed | None = None
    robust: float = 0.0  # the small-sample factor of a sandwich covariance; 0 for any other


@dataclass(frozen=True)
class Objective:
    """Weights are the coefficients of the scaled terms, the intercept's first."""

    names: list[str]
    intercepts: int
    stratified: bool
    scaling: Arrays
    rows: float
    penalty: Array  # for each weight w, the p in the penalty p w^2 / 2
    curvature: float
    empty: Array  # the null model's weights
    start: Array  # the same array, unless the study or a warm start says where to start
    remedy: str  # for separation
    absorbed: int = 0  # intercepts that stay in the silos

    def at(self, weights: Array) -> Arrays:
        return self.scaling | {"weights": weights}

    def loss(self, summed: Array, weights: Array, rows: int | None = None) -> float:
        return float(summed / (rows or self.rows) + self.penalty @ weights**2 / 2)

    def gradient(self, summed: Array, weights: Array, rows: int | None = None) -> Array:
        return np.asarray(summed / (rows or self.rows) + self.penalty * weights)

    def involved(self, directions: Array) -> list[str]:
        """The terms that take a real part in any of these columns of weights."""
        sizes = np.linalg.norm(directions.reshape(len(self.names), -1), axis=1)
        intercepts, slopes = np.split(sizes, [self.intercepts])
        if slopes.max(initial=0) > 1e-3 * intercepts.max(initial=0):
            intercepts[:] = 0
        return [name for name, s in zip(self.names, sizes, strict=True) if s > sizes.max() / 50]

    def collinearity(self, hessian: Array) -> str | None:
        """What is wrong, if the Hessian at the start is flat in some direction."""
        # Beside a large penalty, the free intercept would seem flat.
        sizes = np.sqrt(np.clip(np.diag(hessian), 1, 1 + self.penalty))
        values, vectors = np.linalg.eigh(hessian / np.outer(sizes, sizes))
        flat = values <= _COLLINEAR * max(values[-1], self.curvature)
        if not flat.any():
            return None
        names, within = self.involved(vectors[:, flat]), " within the silos" * self.stratified
        if len(names) == flat.sum():
            return (
                f"The values of {listed(names)} are constant{within}, and so collinear with the "
                "baseline: no effect can be estimated. Leave the column out."
            )
        return (
            f"The terms {listed(names)} are collinear{within}: one follows from the others, so "
            "their effects cannot be told apart. Leave one out, or set ridge in [model]."
        )


class Solver(Protocol):
    sums: list[Sum]

    def run(self, objective: Objective) -> Sums[Solution]: ...


def bfgs(inverse: Array, step: Array, turn: Array) -> Array:
    """The inverse Hessian under which the change of gradient `turn` would have called for `step`.

    Nocedal and Wright, "Numerical Optimization" (2nd ed., 2006), equation 6.17.
    """
    bend = float(step @ turn)
    if bend <= 1e-18:
        return inverse
    # BFGS is slow to lengthen steps.
    inverse = inverse * np.clip(bend / (turn @ inverse @ turn), 1, 2)
    turned = inverse @ turn
    cross = np.outer(step, turned)
    updated: Array = (
        inverse + ((1 + turn @ turned / bend) * np.outer(step, step) - cross - cross.T) / bend
    )
    return updated
