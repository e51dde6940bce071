"""A multilayer perceptron with differential privacy for each patient.

Abadi et al., "Deep Learning with Differential Privacy" (CCS 2016), on all rows at each step, with
the gradients normalised and the weights averaged as in De et al., "Unlocking High-Accuracy
Differentially Private Image Classification through Scale" (2022).
"""

import math
from typing import Any, Literal

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ...features.scaling import scaling
from ...method.outcome import Outcome
from ...method.study import AnalysisSettings
from ...method.sums import Agreement, Phase, Rows
from ...noisy.evaluation import evaluation
from ...noisy.patients import finite, row_weights
from ...noisy.predictor import PrivatePredictor, check_settings, paced
from ...noisy.sums import NoisyPhase
from .mlp import Mlp
from .neural import CHUNK

ROUNDS, STEPS = 20, 120
_LARGEST = 100.0  # of a weight or a label: with it, no network's gradient can overflow
_RATE = 0.15
_BURN_IN = 0.7  # the share of the steps that the final average leaves out


class PrivateMlp(PrivatePredictor, Mlp):
    task: Literal["binary", "multiclass", "regression"]
    design: Any  # the network's own subclass of Design

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        check_settings(analysis, read=("learning_rate", "momentum"))
        super().__init__(analysis, agreed)
        self.check()

    def actual(self, frame: pl.DataFrame) -> Array:
        return super().actual(frame) if self.task == "regression" else self.labels({}, frame)

    def outcome_columns(self, frame: pl.DataFrame) -> list[Array]:
        return super().outcome_columns(frame) if self.task == "regression" else []

    def fit(self, share: float) -> Phase:
        return NoisyBackprop(self, share)

    def outcome(self, state: Arrays) -> Outcome:
        return evaluation(state)


class NoisyBackprop(NoisyPhase):
    name = "fit"
    trains = True
    reveals = "the sum of the patients' clipped gradients, with noise"

    def __init__(self, method: PrivateMlp, share: float) -> None:
        steps, each = paced(method.training.rounds or ROUNDS, STEPS)
        super().__init__(method, share, steps, "train")
        assert method.analysis.privacy is not None
        self.method, self.steps_per_round = method, each
        self.given_clip = method.analysis.privacy.clip

    def clip(self, state: Arrays) -> float:
        """Clipping biases against a rare class, so the default widens as the noise allows."""
        signal = float(state["rows"]) * math.sqrt(self.steps) / self.error
        return self.given_clip or float(np.clip(finite(np.power(signal / 30, 0.4)), 1, 15))

    def begin(self, state: Arrays) -> Arrays:
        if "weights" in state:
            return state
        if self.method.task == "regression":
            keys = ("center", "scale")
            state = state | {f"target_{key}": np.array(state[f"outcome_{key}"][0]) for key in keys}
        return state | self.method.initial(state)

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {"gradient": 1}

    def _batches(self, state: Arrays, rows: Rows) -> list[tuple[float, Array, Array]]:
        """Inputs and labels, in groups of rows that have the same weight."""
        frame, weights = self.method.bounds.applied(rows.train), row_weights(rows.train)
        inputs, labels = finite(self.method.inputs(state, frame)), self.method.labels(state, frame)
        if self.method.task == "regression":
            labels = np.clip(finite(labels), -_LARGEST, _LARGEST)
        return [
            (weight, inputs[chunk], labels[chunk])
            for weight in np.unique(weights)
            for group in [np.flatnonzero(weights == weight)]
            for chunk in np.array_split(group, len(group) // CHUNK + 1)
        ]

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        key = (id(self.method), *(array.tobytes() for array in scaling(state).values()))
        batches = rows.remember(key, lambda: self._batches(state, rows))
        tame = {"weights": np.clip(finite(state["weights"]), -_LARGEST, _LARGEST)}
        gradient, clip = np.zeros(self.method.network(state).size), self.clip(state)
        for weight, inputs, labels in batches:
            alone = np.arange(len(labels))
            gradient += weight * self.method.clipped_sum(tame, inputs, labels, alone, clip)
        return {"gradient": gradient / clip}, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        training, unit = self.method.training, self.clip(state) / float(state["rows"])
        gradient = sums["gradient"] * unit + self.method.penalty(state) * state["weights"]
        noise = errors["gradient"] * unit * math.sqrt(self.steps)
        # The default rate limits how far the noise of all steps can move a weight.
        wander = 0.75 / len(gradient) ** 0.25
        rate = training.learning_rate or min(_RATE, wander * (1 - training.momentum) / noise)
        velocity = training.momentum * state.get("_velocity", 0) + gradient
        weights = state["weights"] - rate * (gradient + training.momentum * velocity)  # Nesterov
        news = 1 / max(1, int(state["step"]) + 1 - int(_BURN_IN * self.steps))
        average = (1 - news) * state.get("_average", 0) + news * weights
        moved = {"weights": weights.astype(np.float32), "_velocity": velocity, "_average": average}
        return state | moved

    def end(self, state: Arrays) -> Arrays:
        return state | {"weights": state["_average"].astype(np.float32)}
