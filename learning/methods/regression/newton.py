"""The exact fit: Newton's method on the summed gradients and Hessians, with step halving.

The sums are those of the pooled rows, so the estimates and standard errors are too.
"""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from ....core.arrays import Array, Arrays, nested, under
from ....core.errors import CosiloError
from ...method.sums import Phase, Rows
from .bfgs import bfgs
from .checks import collinearity, involved, listed
from .likelihood import symmetric, upper

if TYPE_CHECKING:
    from .regression import Regression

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


class Newton(Phase):
    """Leaves `weights`, and `_covariance` unless there is a penalty."""

    name = "fit"
    trains = exact = True
    reveals = "the model's summed log-likelihood, gradient and Hessian"

    def __init__(self, method: "Regression") -> None:
        self.method = method
        self.steps = method.training.rounds or ROUNDS

    def begin(self, state: Arrays) -> Arrays:
        # Any other start is tried as the first step, so that a bad one can be halved away.
        return {"weights": self.method.empty_model(state)} | state

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        parts = self.method.parts(state, rows)
        loss, gradient, hessian = _added(part.derivatives(state["weights"]) for part in parts)
        return {"loss": np.array(loss), "gradient": gradient, "hessian": upper(hessian)}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        method, weights, rows = self.method, state["weights"], int(state["rows"])
        penalty = method.penalty(state)
        shown = total["loss"] / rows * method.loss_factor * state.get("target_scale", 1.0) ** 2
        state = state | {"_train_loss": np.asarray(shown)}
        loss = total["loss"] / rows + penalty @ weights**2 / 2
        gradient = total["gradient"] / rows + penalty * weights
        hessian = symmetric(total["hessian"]) / rows + np.diag(penalty)
        if "_loss" not in state:
            if fault := collinearity(method, state, hessian):
                raise CosiloError(fault)
            state |= {"_first_hessian": hessian}
        elif self._overshot(state, loss, hessian):
            share = 1 / state["_divisor"]  # a half, then a quarter for as long as that fails
            back = state["_weights"] + share * (weights - state["_weights"])
            return state | {"weights": back, "_divisor": np.array(4)}
        step = -np.linalg.solve(hessian, gradient)
        if not method.shared.ridge:
            self._check_separation(state["_first_hessian"], hessian, step)
        distance = np.sqrt(abs(rows * float(gradient @ step)))  # in standard errors
        length = float(np.linalg.norm(step))
        stalled = distance < 1e-6 and distance > state.get("_distance", np.inf) * 0.9
        settled = bool(length < _LAST_STEP or distance < _NOISE or stalled)
        if "_loss" not in state and not settled and ("_warm" in state or method.shared.initial):
            step = method.initial(state)["weights"] - weights
        state = state | {
            "weights": weights + step,
            "_hessian": hessian,
            "_divisor": np.array(2),
            "_weights": weights,
            "_loss": np.asarray(loss),
            "_distance": np.asarray(distance),
            "_converged": np.array(settled),
        }
        if not settled or method.shared.ridge:
            return state
        inverse = np.linalg.inv(hessian) / rows
        state |= {"_inverse": inverse, "_covariance": inverse}
        if method.has_dispersion:
            freedom = rows - len(weights)
            variance = max(2 * float(total["loss"]) - distance**2, 0.0) / freedom
            state |= {"_covariance": inverse * variance, "_freedom": np.array(freedom)}
        return state

    def _overshot(self, state: Arrays, loss: float, hessian: Array) -> bool:
        if loss > state["_loss"] + 1e-11 * (1 + abs(state["_loss"])):
            return True
        return _information_kept(state["_hessian"], hessian) < _OVERSHOT

    def _check_separation(self, first: Array, hessian: Array, step: Array) -> None:
        """Under separation no maximum exists, and each step loses information on its direction.

        Albert and Anderson, "On the existence of maximum likelihood estimates in logistic
        regression models" (Biometrika, 1984).
        """
        if _information_kept(first, hessian) < _SEPARATED:
            names = involved(self.method, step)
            raise CosiloError(
                f"Separation: the outcome is predicted perfectly in some rows by {listed(names)}, "
                "so the estimate is infinite and the fit cannot converge. Merge levels, leave "
                "the column out, or set ridge in [model]."
            )

    def finished(self, state: Arrays) -> bool:
        return bool(state.get("_converged", False))

    def end(self, state: Arrays) -> Arrays:
        if not self.finished(state):
            names = involved(self.method, state["weights"] - state["_weights"])
            raise CosiloError(
                f"The fit did not converge in {self.steps} rounds: the estimates for "
                f"{listed(names)} were still moving. Raise or remove rounds in [training]; if "
                "they keep growing the cause is separation, so merge levels or set ridge."
            )
        return state

    def progress(self, state: Arrays) -> dict[str, float]:
        return {"train_loss": float(state["_train_loss"])}


class Approach(Newton):
    """On a large table, Newton's first step and then quasi-Newton ones, which need no Hessian.

    It ends once they arrive or slow down. `Newton` treats the weights as one step to be checked.
    """

    name = "approach"
    trains = False

    def __init__(self, method: "Regression") -> None:
        self.method = method
        self.steps = self.steps_per_round = 15

    def finished(self, state: Arrays) -> bool:
        cheap = int(state["rows"]) * len(self.method.names) ** 2 < _COSTLY
        return cheap or self.method.has_dispersion or "_arrived" in state

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        if state["step"] == 0:
            return super().contribute(state, rows, local)
        parts = self.method.parts(state, rows)
        loss, gradient = _added(part.descent(state["weights"]) for part in parts)
        return {"loss": np.array(loss), "gradient": gradient}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        weights, penalty = state["weights"], self.method.penalty(state)
        loss = np.asarray(total["loss"] / state["rows"] + penalty @ weights**2 / 2)
        gradient = total["gradient"] / state["rows"] + penalty * weights
        here = nested("_last", {"weights": weights, "loss": loss, "gradient": gradient})
        if state["step"] == 0:
            state = super().advance(state, total)
            return state | here | {"_pace": np.linalg.inv(state["_hessian"])}
        last, arrived = under("_last", state), {"_arrived": np.array(True)}
        if loss > last["loss"] + 1e-11 * (1 + abs(loss)):
            return state | arrived | {"weights": (weights + last["weights"]) / 2}
        taken = weights - last["weights"]
        pace = bfgs(state["_pace"], taken, gradient - last["gradient"])
        step = -pace @ gradient
        length = np.linalg.norm(step)
        done = length < 2 * _LAST_STEP or (state["step"] > 3 and length > np.linalg.norm(taken))
        return state | here | {"weights": weights + step, "_pace": pace} | (arrived if done else {})

    def end(self, state: Arrays) -> Arrays:
        return state


class Sandwich(Phase):
    """Replaces `_covariance` by one that allows for related rows within each unit.

    Liang and Zeger, "Longitudinal data analysis using generalized linear models" (Biometrika,
    1986); for Cox models, Lin and Wei (JASA, 1989).
    """

    name = "robust"
    exact = True
    steps = steps_per_round = 2
    reveals = "the number of units, and the summed products of each unit's gradient"

    def __init__(self, method: "Regression") -> None:
        self.method = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        likelihood = self.method.likelihood_of(state, rows)
        units, places = np.unique(likelihood.units, return_inverse=True)
        if state["step"] == 0:
            return {"units": np.array(len(units))}, local
        scores = likelihood.scores(state["weights"])
        if len(units) < len(scores):
            scores = np.column_stack([np.bincount(places, column) for column in scores.T])
        return {"products": upper(scores.T @ scores)}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        if state["step"] == 0:
            fewest = max(len(self.method.names) + 1, self.method.agreed.min_cell)
            if total["units"] < fewest:
                raise CosiloError(
                    f"Robust errors for this model need at least {fewest} units over all silos. "
                    "Check each table's unit, or remove robust."
                )
            return state | {"_units": total["units"]}
        covariance = state["_inverse"] @ symmetric(total["products"]) @ state["_inverse"]
        covariance *= self.method.small_sample(int(state["rows"]), int(state["_units"]))
        normal = {name: array for name, array in state.items() if name != "_freedom"}
        return normal | {"_covariance": covariance}
