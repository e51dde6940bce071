"""A multilayer perceptron with differential privacy for each patient.

Abadi et al., "Deep Learning with Differential Privacy" (CCS 2016), on all rows at each step, with
the gradients normalised and the weights averaged as in De et al., "Unlocking High-Accuracy
Differentially Private Image Classification through Scale" (2022).
"""

import math

import numpy as np
import polars as pl

from ....core.arrays import NO_ARRAYS, Array, Arrays
from ...features.scaling import scaling_key
from ...method import Rows, Sums
from ...noisy.fit import GradientSteps, NoisyFit
from ...noisy.patients import finite, norms, row_weights
from ...noisy.predictor import PrivateSupervised
from ...noisy.scaling import Spread
from ...noisy.sums import Noisy
from .mlp import Mlp, MlpOptions
from .neural import CHUNK

# The limits of a weight and of a label. Within them, no network's gradient can overflow.
_LARGEST, _FARTHEST = 100.0, 1e6
_RATE = 0.15
_GRADIENT = 5.0  # about the norm of a row's gradient, over its error


class PrivateMlp(PrivateSupervised[MlpOptions], Mlp):
    also_reads = ("learning_rate", "momentum")

    def clipped_sum(self, state: Arrays, inputs: Array, labels: Array, clip: float) -> Array:
        """The sum of each row's gradient, without the penalty, shortened to at most `clip`."""
        network, weights = self.network(state), state["weights"].astype(np.float64)
        activations = network.activations(weights, inputs.astype(np.float64))
        deltas = network.deltas(weights, activations, self.errors(activations[-1], labels))
        # A row's gradient in a layer is an outer product, whose norm is that of its factors.
        layers = zip(activations, deltas, strict=False)
        squares = sum((norms(value) ** 2 + 1) * norms(delta) ** 2 for value, delta in layers)
        shares = clip / np.maximum(np.sqrt(squares), clip)
        return network.summed(activations, [delta * shares[:, None] for delta in deltas])

    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return super().outputs(model, self.as_trained(model, frame))

    def shifted(self, model: Arrays, shift: Array) -> Arrays:
        weights = model["weights"].copy()
        self.network(model).layers(weights)[-1][-1] += shift
        return model | {"weights": weights}

    def descent(self, share: float) -> NoisyFit:
        return NoisyBackprop(self, share)


class NoisyBackprop(GradientSteps):
    reveals = "the sum of the patients' clipped gradients"
    rounds, steps, burn_in = 20, 120, 0.7

    def __init__(self, method: PrivateMlp, share: float) -> None:
        super().__init__(method, share)
        assert method.analysis.privacy is not None
        self.method, self.given_clip = method, method.analysis.privacy.clip

    def run(self, model: Arrays, patients: float, spread: Spread) -> Sums[Arrays]:
        first = NO_ARRAYS if "weights" in model else self.method.initial(model)
        # Clipping biases against a rare class or a long tail, so it widens as the noise allows.
        whole = self.sum.error / math.sqrt(self.sum.times)
        clip = float(np.clip((patients / whole / 30) ** 0.4, 1, 15))
        if self.method.task == "regression":
            unit = float(model["target_scale"]) / _GRADIENT  # the error that gives a gradient of 1
            clip = spread.residual_bound(clip * unit, whole) / unit
        return self(model | first | {"rows": np.array(patients), "clip": np.array(clip)})

    def clip(self, state: Arrays) -> float:
        return self.given_clip or float(np.clip(finite(state["clip"]), 1, 1e6))

    def _batches(self, state: Arrays, rows: Rows) -> list[tuple[float, Array, Array]]:
        """Inputs and labels, in groups of rows that have the same weight."""
        frame = self.method.bounds.applied(rows.train, self.method.design.columns)
        weights = row_weights(frame)
        inputs, labels = finite(self.method.inputs(state, frame)), self.method.labels(state, frame)
        if self.method.task == "regression":
            labels = np.clip(finite(labels), -_FARTHEST, _FARTHEST)
        return [
            (weight, inputs[chunk], labels[chunk])
            for weight in np.unique(weights)
            for group in [np.flatnonzero(weights == weight)]
            for chunk in np.array_split(group, len(group) // CHUNK + 1)
        ]

    def measure(self, state: Arrays, rows: Rows) -> Arrays:
        batches = rows.remember(scaling_key(self, state), lambda: self._batches(state, rows))
        tame = {"weights": np.clip(finite(state["weights"]), -_LARGEST, _LARGEST)}
        gradient, clip = np.zeros(self.method.network(state).size), self.clip(state)
        for weight, inputs, labels in batches:
            gradient += weight * self.method.clipped_sum(tame, inputs, labels, clip)
        return {"gradient": gradient / clip}

    def moved(self, state: Arrays, noisy: Noisy, step: int) -> Arrays:
        training, unit = self.method.training, self.clip(state) / float(state["rows"])
        gradient = noisy.sums["gradient"] * unit + self.method.penalty(state) * state["weights"]
        noise = noisy.errors["gradient"] * unit * math.sqrt(self.sum.times)
        # The default rate limits how far the noise of all steps can move a weight.
        wander = 0.75 / len(gradient) ** 0.25
        rate = training.learning_rate or min(_RATE, wander * (1 - training.momentum) / noise)
        velocity = training.momentum * state.get("_velocity", 0) + gradient
        weights = state["weights"] - rate * (gradient + training.momentum * velocity)  # Nesterov
        return {"weights": weights, "_velocity": velocity}
