"""Step sizes for a regression trained by FedAvg or its kin, so that none needs tuning.

Silos multiply their gradients by one public matrix, `pace`. It starts as the inverse of the terms'
pooled covariance, which is the same as training on whitened terms. The coordinator then corrects
it from the rounds' own gradients by the BFGS formula, and takes back a round that made the loss
worse.
"""

from typing import TYPE_CHECKING

import numpy as np

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...method.sums import Phase, Rows
from ...training.learner import Problem
from ...training.stopping import stopped
from ...training.strategies import strategy_for
from .bfgs import bfgs
from .checks import collinearity, involved, listed
from .likelihood import gram, symmetric, upper

if TYPE_CHECKING:
    from .regression import Regression

_NEAR = 0.01  # of the linear predictor, for one deviation of a term
# A round that is taken back takes the momentum with it: O'Donoghue and Candès, "Adaptive Restart
# for Accelerated Gradient Schemes" (2015).
_MOMENTUM = ("_velocity", "_first_moment")


class Descent(Problem):
    """A silo's mean loss, with its penalty."""

    def __init__(self, method: "Regression", state: Arrays, rows: Rows) -> None:
        self.likelihood = method.likelihood_of(state, rows)
        self.size = rows.train.height
        self.penalty = method.penalty(state)
        self.pace = state.get("pace")
        self.factor = method.loss_factor
        self.rate = min(1.0, method.learning_rate(state)) if method.many_steps else None

    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        x = self.likelihood.x[batch]
        pieces = self.likelihood.pieces(x @ weights, batch)
        gradient: Array = pieces.slope @ x / len(x) + self.penalty * weights
        if self.pace is None:
            return self.factor * gradient
        direction: Array = self.pace @ gradient
        if self.rate is not None:
            # A pace that suits the pooled rows may be far too fast for an unusual silo or batch,
            # so no step passes the least loss along its line. A lone step needs no such limit.
            moves = x @ direction
            bend = pieces.curvature @ moves**2 / len(x) + self.penalty @ direction**2
            excess = self.rate * max(
                bend / max(gradient @ direction, 1e-300), np.abs(moves).max() / 2
            )
            direction /= max(1.0, excess)
        return direction


class Whiten(Phase):
    """Leaves `pace`."""

    name = "whiten"
    reveals = "the summed products of each pair of terms"

    def __init__(self, method: "Regression") -> None:
        self.method = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        likelihood = self.method.likelihood_of(state, rows)
        products = gram(likelihood.x, self.method.first_curvatures(state, rows.train))
        return {"products": upper(products), "rows": np.array(rows.train.height)}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        hessian = symmetric(total["products"]) / total["rows"] + np.diag(self.method.penalty(state))
        return state | {"pace": np.linalg.pinv(hessian, 1e-11, hermitian=True), "_start": hessian}


class Paced(Phase):
    """The study's strategy, with the pooled loss and gradient added to each round's sum."""

    name = "fit"
    trains = True

    def __init__(self, method: "Regression") -> None:
        self.method, self.strategy = method, strategy_for(method)
        self.steps, self.sample = self.strategy.steps, self.strategy.sample
        self.reveals = f"{self.strategy.reveals} and gradient"

    def begin(self, state: Arrays) -> Arrays:
        return self.strategy.begin(state)

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        given, local = self.strategy.contribute(state, rows, local)
        loss, slope = self.method.likelihood_of(state, rows).descent(state["weights"])
        return given | {"loss": np.array(loss), "slope": slope}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        size, weights = max(int(total["size"]), 1), state["weights"]
        penalty = self.method.penalty(state)
        loss = np.asarray(total["loss"] / size + penalty @ weights**2 / 2)
        gradient = total["slope"] / size + penalty * weights
        after = {"_first_loss": loss} | self.strategy.advance(state, total) | {"_last_loss": loss}
        after["_partial"] = np.array(size != state["rows"])
        if "pace" not in state or after["_partial"]:  # other silos' losses do not compare
            return after
        here = {"_weights": weights, "_gradient": gradient, "_loss": loss}
        if "_loss" not in state or self.method.training.learning_rate is not None:
            return after | here
        if (back := _taken_back(state, loss)) is not None:
            after = {name: array for name, array in after.items() if name not in _MOMENTUM}
            return after | {
                "weights": back,
                "pace": state["pace"] / 2,
                "_last_loss": state["_loss"],
            }
        pace = bfgs(state["pace"], weights - state["_weights"], gradient - state["_gradient"])
        return after | here | {"pace": pace}

    def finished(self, state: Arrays) -> bool:
        return self.strategy.finished(state)

    def end(self, state: Arrays) -> Arrays:
        if state["_last_loss"] > 10 * state["_first_loss"] and self.method.training.learning_rate:
            raise CosiloError(
                "Training diverged: the loss grew more than tenfold, so no model was saved. "
                "Lower learning_rate, or remove it."
            )
        return self.strategy.end(state)

    def progress(self, state: Arrays) -> dict[str, float]:
        return self.strategy.progress(state)


class Settle(Phase):
    """Checks the last round's step as the next round would have, and shortens it if need be."""

    name = "settle"
    steps = steps_per_round = 8
    reveals = "the model's summed loss"

    def __init__(self, method: "Regression") -> None:
        self.method = method

    def finished(self, state: Arrays) -> bool:
        method = self.method
        everyone = method.agreed.fewest(method.training.sample) == method.agreed.silos
        steered = everyone and method.training.learning_rate is None and not stopped(state)
        return not steered or "_settled" in state

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        likelihood = self.method.likelihood_of(state, rows)
        return {"loss": np.array(likelihood.pieces(likelihood.x @ state["weights"]).loss)}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        penalty = self.method.penalty(state) @ state["weights"] ** 2 / 2
        back = _taken_back(state, total["loss"] / state["rows"] + penalty)
        return state | ({"_settled": np.array(True)} if back is None else {"weights": back})


def _taken_back(state: Arrays, loss: Array) -> Array | None:
    """Weights nearer to the last good ones, if the state's own have a greater loss."""
    step, rise = state["weights"] - state["_weights"], loss - state["_loss"]
    if rise <= 1e-12 * abs(loss):
        return None
    # The least of the parabola through both losses, within the usual safeguards.
    fall = max(-float(state["_gradient"] @ step), 0.0)
    back: Array = state["_weights"] + np.clip(fall / (2 * (rise + fall)), 0.1, 0.5) * step
    return back


def cautions(method: "Regression", state: Arrays) -> list[str]:
    """Why the coefficients may differ from those of the exact fit, though the model predicts."""
    notes = []
    if "_start" in state and (fault := collinearity(method, state, state["_start"])):
        notes.append(fault)
    if method.training.learning_rate and state["_last_loss"] > 1.01 * state["_first_loss"]:
        notes.append("The training loss rose. Lower learning_rate, or remove it.")
    if state["_partial"]:
        notes.append("The last round lacked some silos, so the fit only approaches the pooled one.")
    elif "_gradient" in state and np.abs(way := state["pace"] @ state["_gradient"]).max() > _NEAR:
        notes.append(
            f"The coefficients of {listed(involved(method, way))} had not converged to the pooled "
            'fit. Raise rounds, or set strategy = "newton", which also detects separation.'
        )
    return notes
