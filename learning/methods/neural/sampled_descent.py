"""DP-SGD for a recipe: Abadi et al., "Deep Learning with Differential Privacy" (CCS 2016).

At each step a silo draws each of its patients with the same chance, by the operating system's
randomness. The coordinator takes Adam's steps on the noisy total.
"""

import math
from os import urandom
from typing import TYPE_CHECKING, Any

import numpy as np

from ....core.arrays import NO_ARRAYS, Array, Arrays
from ....core.errors import CosiloError
from ....privacy.accounting import sampled
from ...cells.columns import UNIT
from ...method import Predictor, Rows, Sums
from ...noisy.fit import GradientSteps
from ...noisy.patients import finite, row_weights
from ...noisy.scaling import Spread
from ...noisy.sums import Noisy
from .recipe import Recipe
from .recipe_learner import RecipeLearner

if TYPE_CHECKING:
    from .per_example import PerExample

_BETAS = 0.9, 0.99
_SURE = 6  # standard deviations of noise, since every step looks


def per_example(method: RecipeLearner[Any], state: Arrays, examples: Any) -> "PerExample":
    runner: Any = method.runner(state)
    from .per_example import PerExample

    return PerExample(runner, state, examples)


def poisson_sample(patients: int, rate: float) -> Array:
    return np.frombuffer(urandom(8 * patients), np.uint64) < np.uint64(min(rate, 1 - 1e-16) * 2**64)


class SampledDescent(GradientSteps):
    reveals = "the sum of the clipped gradients of a secret sample of the patients"
    burn_in = 0.8

    def __init__(self, method: RecipeLearner[Any], recipe: Recipe, share: float) -> None:
        privacy = method.analysis.privacy
        assert privacy is not None
        self.method, self.recipe, self.clip = method, recipe, privacy.clip or 1.0
        super().__init__(method, share)
        rate = 1 / recipe.private_steps
        self.sum.release = sampled(privacy.epsilon, privacy.delta, share, self.sum.times, rate)

    def schedule(self, method: Predictor) -> tuple[int, int]:
        return self.method.planned_rounds, self.recipe.private_steps

    def run(self, model: Arrays, patients: float, spread: Spread | None = None) -> Sums[Arrays]:
        first = NO_ARRAYS if "weights" in model else self.method.initial(model)
        return self(model | first | {"rows": np.array(patients)})

    def measure(self, state: Arrays, rows: Rows) -> Arrays:
        """A row on which the recipe fails counts in one more coordinate, at no further cost."""
        frame = rows.train
        places, shares = rows.remember(
            self, lambda: (np.unique(frame[UNIT], return_inverse=True)[1], row_weights(frame))
        )
        drawn = np.flatnonzero(poisson_sample(len(places), self.sum.release.rate)[places])
        each = per_example(self.method, state, self.method.training_examples(state, rows))
        gradient, failed = each.clipped_sum(drawn.tolist(), shares, self.clip)
        return {"gradient": np.append(finite(gradient), failed)}

    def moved(self, state: Arrays, noisy: Noisy, step: int) -> Arrays:
        expected, steps = float(state["rows"]) * self.sum.release.rate, step + 1
        gradient = noisy.sums["gradient"][:-1] / expected
        failed = state.get("_failed", 0) + noisy.sums["gradient"][-1]
        if failed > expected * steps / 2 + _SURE * noisy.errors["gradient"] * math.sqrt(steps):
            raise CosiloError(
                "The recipe fails on most examples, or their loss is not finite, when each is a "
                "batch of its own. Rehearse without [privacy], with batch_size = 1, to see why."
            )
        first = _BETAS[0] * state.get("_first", 0) + (1 - _BETAS[0]) * gradient
        second = _BETAS[1] * state.get("_second", 0) + (1 - _BETAS[1]) * gradient**2
        mean, square = first / (1 - _BETAS[0] ** steps), second / (1 - _BETAS[1] ** steps)
        rate = self.method.training.learning_rate or self.recipe.private_learning_rate
        rate *= self.recipe.schedule(step / self.sum.times)
        weights = state["weights"] - rate * mean / (np.sqrt(square) + 1e-8)
        moments = {"_first": first.astype(np.float32), "_second": second.astype(np.float32)}
        return moments | {"weights": weights, "_failed": np.array(failed)}
