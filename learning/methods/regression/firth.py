"""Firth's correction of a logistic model, whose estimates are finite even under separation.

Firth, "Bias reduction of maximum likelihood estimates" (Biometrika, 1993). A row of leverage h
counts as h/2 more of each outcome: Heinze and Schemper (Statistics in Medicine, 2002). Leverages
need the summed Hessian, so each round uses those of the round before.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ....core.errors import CosiloError
from ...features.products import gram, symmetric, upper
from ...method import Arrays, Rows, Sum, Sums, Total
from .families import Independent
from .newton import not_converged, overshot
from .objective import Objective, Solution

ROUNDS = 200
_LAST_STEP = 1e-5


@dataclass
class Firth:
    likelihood: Callable[[Arrays, Rows], Independent]
    rounds: int | None

    def __post_init__(self) -> None:
        reveals = "the model's summed log-likelihood, and its corrected gradient and Hessian"
        times = self.rounds or ROUNDS
        self.fit = Sum(self._derivatives, reveals, name="fit", times=times, per_round=1)
        self.fit.progress = self._progress
        self.sums = [self.fit]

    def _derivatives(self, model: Arrays, rows: Rows) -> Arrays:
        own = self.likelihood(model, rows)
        x, eta = own.x, own.x @ model["weights"]
        earlier = own.pieces(x @ model["earlier"]).curvature
        leverage = np.maximum(earlier * (x @ symmetric(model["inverse"]) * x).sum(axis=1), 0)
        loss, slope, curvature = own.pieces(eta)
        risk = own.family.mean(eta + own.offset)
        return {
            "loss": np.array(loss),
            "gradient": (slope + leverage * (risk - 0.5)) @ x,
            "hessian": upper(gram(x, curvature)),
            "added": upper(gram(x, curvature * leverage)),
        }

    def _progress(self, model: Arrays, total: Total) -> dict[str, float]:
        return {"train_loss": float(total["loss"] / self._rows)}

    def run(self, objective: Objective) -> Sums[Solution]:
        self._rows, weights, size = objective.rows, objective.empty, len(objective.names)
        earlier, before, inverse, step = weights, None, np.zeros((size, size)), np.ones(size)
        for _ in range(self.fit.times):
            shown = objective.at(weights) | {"earlier": earlier, "inverse": upper(inverse)}
            total = yield from self.fit(shown)
            hessian = symmetric(total["hessian"])
            if before is None and (fault := objective.collinearity(hessian / objective.rows)):
                raise CosiloError(fault)
            if before is not None and overshot(before, hessian):
                weights = earlier + (step := step / 3)
                continue
            last, inverse = step, np.linalg.inv(hessian)
            step = -np.linalg.solve(hessian + symmetric(total["added"]), total["gradient"])
            earlier, before, weights = weights, hessian, weights + step
            if max(np.linalg.norm(step), np.linalg.norm(last) / 10) < _LAST_STEP:
                return Solution(weights, inverse, notes=["Estimates have Firth's correction."])
        raise not_converged(objective, self.fit.times, step)
