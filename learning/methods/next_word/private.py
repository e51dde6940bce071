"""The phases around a language model's fit: counting, fine-tuning, and their private forms."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ....core.arrays import Array, Arrays, nested, under
from ...disclosure.counts import Count, has_test
from ...method.outcome import ForestPlot, Outcome
from ...method.sums import Phase, Rows
from ...noisy.silo_level import SiloFit, SiloSums
from .network import WordProblem
from .vocabulary import with_pairs

if TYPE_CHECKING:
    from .next_word import NextWord

_TUNING_RATE = 0.05
_TUNING_BATCH = 64
_TUNING_WORDS = 200_000
_FIT_SHARE = 0.8  # of a private run's cost; the rest pays for its metrics
_CLIP = 1.0
_PRIVATE_STEP = 2.0  # the server learning rate, where the noise allows
_MOST_NOISE = 0.1  # in each weight by the end of a run, about the size of a first embedding


class WordCount(Count):
    """A row without two words has nothing to score, so it does not make its silo a holder."""

    def __init__(self, method: "NextWord") -> None:
        super().__init__(method)
        self.column = method.options.target

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        rows = replace(rows, test=with_pairs(rows.test, self.column))
        if state["step"] == 0:
            rows = replace(rows, train=with_pairs(rows.train, self.column))
        return super().contribute(state, rows, local)


def fine_tuned(method: "NextWord", weights: Array, rows: Rows) -> Array:
    """One gentle pass over the silo's own text: Wang et al., "Federated Evaluation of On-device
    Personalization" (2019)."""
    rng = rows.rng(method.training.seed, 0)
    problem = WordProblem(method.network, method.examples(rows.train), rng)
    order, weights = rng.permutation(problem.size)[:_TUNING_WORDS], weights.copy()
    for start in range(0, len(order), _TUNING_BATCH):
        batch = order[start : start + _TUNING_BATCH]
        weights -= _TUNING_RATE * len(batch) / _TUNING_BATCH * problem.gradient(weights, batch)
    return weights


class Personalise(Phase):
    """Keeps each silo's fine-tuned weights there. Leaves their pooled scores under "_personal"."""

    name = "personalise"
    reveals = "the summed errors, on held-out rows, of the models that silos fine-tune and keep"

    def __init__(self, method: "NextWord") -> None:
        self.method = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        method = self.method
        weights = fine_tuned(method, state["weights"], rows)
        given = {"tuned": np.array(1)}
        if has_test(state, method.agreed):
            given |= nested("_personal", method.score({"weights": weights}, rows.test))
        return given, local | {"personal": weights}

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        return state | nested("_personal", under("_personal", total))


class _PrivateScores(SiloSums):
    """Each silo's own accuracies and a 1, so that the noisy totals give means over silos."""

    def __init__(self, method: "NextWord") -> None:
        self.method = method
        self.names = ["accuracy", "personal_accuracy"] if method.options.personal else ["accuracy"]
        bounds = {"holders": 1.0} | dict.fromkeys(self.names, 1.0)
        super().__init__(method, 1 - _FIT_SHARE, bounds, self._values)

    def blocks(self, state: Arrays) -> dict[str, float]:
        # Noise in the divisor matters less, as accuracies are far below 1.
        return super().blocks(state) | {"holders": 0.3}

    def _values(self, state: Arrays, rows: Rows, local: Arrays) -> Arrays:
        values = dict.fromkeys(self.bounds, np.array(0.0))
        for name in self.names:
            weights = state["weights"] if name == "accuracy" else local["personal"]
            if metrics := self.method.metrics(self.method.score({"weights": weights}, rows.test)):
                values |= {name: np.array(metrics["accuracy"]), "holders": np.array(1.0)}
        return values

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        if self.method.options.personal:
            local = local | {"personal": fine_tuned(self.method, state["weights"], rows)}
        return super().measure(state, rows, local)


def private_phases(method: "NextWord") -> list[Phase]:
    fit = SiloFit(method, _FIT_SHARE, _CLIP)
    if method.training.server_learning_rate is None and method.training.strategy is None:
        # With few silos or a small epsilon, full steps would drown the weights in noise.
        noise = fit.error * fit.clip / method.agreed.invited(fit.sample) * math.sqrt(fit.steps)
        fit.strategy.server_learning_rate = min(_PRIVATE_STEP, _MOST_NOISE / noise)
    return [fit, _PrivateScores(method)]


def private_outcome(state: Arrays) -> Outcome:
    sums = under("_sums", state)
    holders = float(sums["holders"])
    if holders < 4 * sums["error.holders"]:
        note = "Held-out metrics are left out: too few silos hold rows out to show through noise."
        return Outcome(notes=[note])
    names: list[str] = [name for name in ("accuracy", "personal_accuracy") if name in sums]
    means = np.array([sums[name] for name in names]) / holders
    margin = (
        1.96 * math.hypot(sums["error.accuracy"], means.max() * sums["error.holders"]) / holders
    )
    values, low, high = ((means + shift).clip(0, 1).tolist() for shift in (0, -margin, margin))
    return Outcome(
        metrics={
            f"test_{name}_silo_mean": value for name, value in zip(names, values, strict=True)
        },
        plots={
            "accuracy": ForestPlot(
                "Mean over silos, with noise", "Top-1 accuracy", names, values, low, high
            )
        },
        notes=[f"Accuracies carry privacy noise: 19 times in 20 it is within {margin:.3f}."],
    )
