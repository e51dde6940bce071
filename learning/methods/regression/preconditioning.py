"""Step sizes for a regression trained by FedAvg or its kin, so that none needs tuning.

Silos multiply their gradients by one public matrix. It starts as the inverse of the terms' pooled
covariance, which is the same as training on whitened terms. The coordinator then corrects it from
the rounds' own gradients by the BFGS formula, and takes back a round that made the loss worse.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ....core.settings import listed
from ...features.products import gram, symmetric, upper
from ...method import Array, Arrays, Loop, Rows, Sum, Sums, Total
from ...training.learner import Learner
from ...training.stopping import stopped, went_back
from ...training.strategies import strategy_for
from ...training.trainer import Problem
from .likelihood import Likelihood
from .objective import Objective, Solution, bfgs

_NEAR = 0.01  # of the linear predictor, for one deviation of a term
# A round that is taken back takes the momentum with it: O'Donoghue and Candès, "Adaptive Restart
# for Accelerated Gradient Schemes" (2015).
_MOMENTUM = ("_velocity", "_first_moment")


@dataclass
class Descent(Problem):
    """A silo's mean loss, with its penalty."""

    likelihood: Likelihood
    size: int
    penalty: Array
    preconditioner: Array | None
    factor: float  # of the gradient, without a `preconditioner`
    rate: float | None  # if a round has many steps

    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        x = self.likelihood.x[batch]
        pieces = self.likelihood.pieces(x @ weights, batch)
        gradient: Array = pieces.slope @ x / len(x) + self.penalty * weights
        if self.preconditioner is None:
            return self.factor * gradient
        direction: Array = self.preconditioner @ gradient
        if self.rate is not None:
            # Steps that suit the pooled rows may be far too long for an unusual silo or batch,
            # so no step passes the least loss along its line. A lone step needs no such limit.
            moves = x @ direction
            bend = pieces.curvature @ moves**2 / len(x) + self.penalty @ direction**2
            excess = self.rate * max(
                bend / max(gradient @ direction, 1e-300), np.abs(moves).max() / 2
            )
            direction /= max(1.0, excess)
        return direction


class Preconditioned(Loop):
    """The study's strategy, with the pooled loss and gradient added to each round's sum.

    `curvatures(typical, frame)` gives the second derivatives by row that the matrix starts from.
    Without it, steps are plain ones on the raw terms.
    """

    def __init__(
        self,
        learner: Learner,
        likelihood: Callable[[Arrays, Rows], Likelihood],
        curvatures: Callable[[float, pl.DataFrame], Array] | None,
    ) -> None:
        self._likelihood, self._curvatures = likelihood, curvatures
        self._strategy, self._stated_rate = strategy_for(learner), learner.training.learning_rate
        self._everyone = learner.agreed.fewest(learner.training.sample) == learner.agreed.silos
        products = "the summed products of each pair of terms"
        self.whiten = Sum(self._products, products, name="whiten", exact=False)
        rounds = self._strategy.sum
        self.sum = replace(rounds, measure=self._round, reveals=f"{rounds.reveals} and gradient")
        loss = "the model's summed loss"
        self.settle = Sum(self._loss, loss, name="settle", times=8, exact=False)
        self.sums = [self.whiten, self.sum, self.settle] if curvatures else [self.sum]

    def _products(self, model: Arrays, rows: Rows) -> Arrays:
        assert self._curvatures is not None
        curvatures = self._curvatures(float(model["curvature"]), rows.train)
        products = gram(self._likelihood(model, rows).x, curvatures)
        return {"products": upper(products), "rows": np.array(rows.train.height)}

    def _round(self, state: Arrays, rows: Rows) -> Arrays:
        loss, slope = self._likelihood(state, rows).descent(state["weights"])
        return self._strategy.measure(state, rows) | {"loss": np.array(loss), "slope": slope}

    def _loss(self, model: Arrays, rows: Rows) -> dict[str, float]:
        likelihood = self._likelihood(model, rows)
        return {"loss": likelihood.pieces(likelihood.x @ model["weights"]).loss}

    def run(self, objective: Objective) -> Sums[Solution]:
        """Its notes say why the coefficients may differ from those of the exact fit."""
        self._objective, notes = objective, list[str]()
        state = objective.at(objective.start) | {"rows": np.array(objective.rows)}
        if self._curvatures:
            total = yield from self.whiten(state | {"curvature": np.array(objective.curvature)})
            hessian = symmetric(total["products"]) / total["rows"] + np.diag(objective.penalty)
            state["preconditioner"] = np.linalg.pinv(hessian, 1e-11, hermitian=True)
            notes += filter(None, [objective.collinearity(hessian)])
        state = yield from self(state)
        weights = state["weights"]
        if self._stated_rate and state["_last_loss"] > 10 * state["_first_loss"]:
            raise CosiloError(
                "Training diverged: the loss grew more than tenfold, so no model was saved. "
                "Lower learning_rate, or remove it."
            )
        if self._stated_rate and state["_last_loss"] > 1.01 * state["_first_loss"]:
            notes.append("The training loss rose. Lower learning_rate, or remove it.")
        # The last round's step is checked as the next round would have, and shortened if need be.
        steered = self._everyone and not self._stated_rate and not went_back(state)
        for _ in range(self.settle.times if steered else 0):
            total = yield from self.settle(objective.at(weights))
            if (
                back := _taken_back(state, weights, objective.loss(total["loss"], weights))
            ) is None:
                break
            weights = back
        if went_back(state):
            notes.append("These coefficients were stopped early, short of the exact fit.")
        elif state["_partial"]:
            notes.append(
                "The last round lacked some silos, so the fit only approaches the pooled one."
            )
        elif (
            "_gradient" in state
            and np.abs(way := state["preconditioner"] @ state["_gradient"]).max() > _NEAR
        ):
            notes.append(
                f"The coefficients of {listed(objective.involved(way))} had not converged to the "
                'pooled fit. Raise rounds, or set strategy = "newton", which also detects '
                "separation."
            )
        return Solution(weights, notes=notes)

    def begin(self, given: Arrays) -> Arrays:
        return self._strategy.begin(given)

    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        size, weights = max(int(total["size"]), 1), state["weights"]
        loss = np.array(self._objective.loss(total["loss"], weights, size))
        gradient = self._objective.gradient(total["slope"], weights, size)
        after = {"_first_loss": loss} | self._strategy.advance(state, total, step)
        after |= {"_last_loss": loss, "_partial": np.array(size != state["rows"])}
        if "preconditioner" not in state or after["_partial"]:  # other silos' losses do not compare
            return after
        here = {"_weights": weights, "_gradient": gradient, "_loss": loss}
        if "_loss" not in state or self._stated_rate:
            return after | here
        if (back := _taken_back(state, weights, float(loss))) is not None:
            after = {name: array for name, array in after.items() if name not in _MOMENTUM}
            halved = {"preconditioner": state["preconditioner"] / 2}
            return after | halved | {"weights": back, "_last_loss": state["_loss"]}
        step_taken, turn = weights - state["_weights"], gradient - state["_gradient"]
        return after | here | {"preconditioner": bfgs(state["preconditioner"], step_taken, turn)}

    def finished(self, state: Arrays) -> bool:
        return stopped(state)

    def end(self, state: Arrays) -> Arrays:
        return state | self._strategy.end(state)


def _taken_back(state: Arrays, weights: Array, loss: float) -> Array | None:
    """Weights nearer to the last good ones, if these have a greater loss."""
    step, rise = weights - state["_weights"], loss - state["_loss"]
    if rise <= 1e-12 * abs(loss):
        return None
    # The least of the parabola through both losses, within the usual safeguards.
    fall = max(-float(state["_gradient"] @ step), 0.0)
    return np.asarray(state["_weights"] + np.clip(fall / (2 * (rise + fall)), 0.1, 0.5) * step)
