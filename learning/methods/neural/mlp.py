"""`mlp`: a multilayer perceptron for binary, multiclass and numeric targets."""

from typing import Annotated

import numpy as np
import polars as pl
from pydantic import Field

from ....core.errors import CosiloError
from ...features.scaling import scaling_key
from ...method import Agreement, AnalysisSettings, Array, Arrays, Rows
from ...training.supervised import TargetOptions
from ...training.trainer import Problem, shortened
from .neural import CHUNK, LONGEST_GRADIENT, Neural
from .perceptron import Perceptron

MAX_WEIGHTS = 50_000_000


class MlpOptions(TargetOptions):
    hidden: tuple[Annotated[int, Field(ge=1, le=65_536)], ...] = Field(
        (64, 32), max_length=16, description="The units in each hidden layer."
    )
    l2: float | None = Field(
        None,
        ge=0,
        description="Adds l2/2 times the squared weights to the mean loss. "
        "Default: 0.6 for each input, at most 15, over the number of rows.",
    )


class Mlp(Neural[MlpOptions]):
    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        sizes = [len(self.design.names), *self.options.hidden, len(self.classes) or 1]
        if Perceptron(sizes).size > MAX_WEIGHTS:
            raise CosiloError(f"The network has over {MAX_WEIGHTS:,} weights; make hidden smaller.")

    def network(self, state: Arrays) -> Perceptron:
        return Perceptron([len(self.design.names), *self.options.hidden, self.width(state)])

    def initial(self, state: Arrays) -> Arrays:
        """At the base rates: momentum would overshoot them, and that looks like overfitting."""
        network = self.network(state)
        weights = network.initial(np.random.default_rng(self.training.seed))
        network.layers(weights)[-1][-1] = self.base_rates(state)
        return {"weights": weights}

    def examples(self, state: Arrays, rows: Rows) -> tuple[Array, Array]:
        """The inputs and labels of a silo's training rows."""
        key, train = scaling_key(self, state), rows.train
        return rows.remember(key, lambda: (self.inputs(state, train), self.labels(state, train)))

    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return self.forward(model, self.inputs(model, frame))

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        inputs, labels = self.examples(model, rows)
        return self.score_outputs(model, self.forward(model, inputs), labels)

    def forward(self, model: Arrays, inputs: Array) -> Array:
        network = self.network(model)
        chunks = np.array_split(inputs, len(inputs) // CHUNK + 1)
        return np.vstack([network.activations(model["weights"], chunk)[-1] for chunk in chunks])

    def penalty(self, state: Arrays) -> Array:
        """Each weight's l2; biases have none. Times the weights, it is the penalty's gradient."""
        network, l2 = self.network(state), self.options.l2
        if l2 is None:  # a fixed prior: more inputs can fit more noise, and more rows outweigh it
            l2 = min(0.6 * len(self.design.names), 15) / max(float(state["rows"]), 100)
        penalty = np.zeros(network.size, np.float32)
        for layer in network.layers(penalty):
            layer[:-1] = l2
        return penalty

    def trainer(self, state: Arrays, rows: Rows) -> Problem:
        return _Fit(self, state, *self.examples(state, rows))


class _Fit(Problem):
    def __init__(self, mlp: Mlp, state: Arrays, inputs: Array, labels: Array) -> None:
        self.errors, self.network, self.penalty = mlp.errors, mlp.network(state), mlp.penalty(state)
        self.inputs, self.labels, self.size = inputs, labels, len(labels)

    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        network, labels = self.network, self.labels[batch]
        activations = network.activations(weights, self.inputs[batch])
        errors = self.errors(activations[-1], labels) / len(labels)
        gradient = network.summed(activations, network.deltas(weights, activations, errors))
        gradient = shortened(gradient, LONGEST_GRADIENT)
        gradient += self.penalty * weights
        return gradient
