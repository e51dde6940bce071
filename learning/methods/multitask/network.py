"""One hidden layer that all silos share, and a linear head for each assay.

After Heyndrickx et al., "MELLODDY: Cross-pharma Federated Learning at Unprecedented Scale" (2024).
"""

import math
from dataclasses import dataclass

import numpy as np

from ....core.arrays import Array, Arrays
from ...training.trainer import LocalSteps, Problem, Update
from .fingerprints import Sparse
from .labels import slopes

DROPOUT = 0.5
LONGEST_GRADIENT = 1.0
DECAY = 1.5e-3  # of every weight but the intercepts


@dataclass(frozen=True)
class AssayNetwork:
    """Where each part lies in the flat weights. A head is its weights, then its intercept."""

    inputs: int
    hidden: int
    targets: int

    @property
    def size(self) -> int:
        return (self.inputs + 1) * self.hidden + self.targets * (self.hidden + 1)

    def parts(self, weights: Array) -> tuple[Array, Array, Array]:
        """Views of the trunk, its bias and the heads of the study's targets."""
        trunk, bias, heads = np.split(weights, np.cumsum([self.inputs, 1]) * self.hidden)
        return trunk.reshape(self.inputs, -1), bias, heads.reshape(self.targets, self.hidden + 1)

    def initial(self, seed: int) -> Array:
        """Heads start at zero. Related assays then pull the trunk the same way in every silo."""
        weights = np.zeros(self.size, np.float32)
        trunk, _, _ = self.parts(weights)
        trunk[:] = np.random.default_rng(seed).normal(0, 0.05, trunk.shape)
        return weights

    def embedded(self, weights: Array, molecules: Sparse) -> Array:
        """What the heads read: the hidden layer, and a column of ones."""
        trunk, bias, _ = self.parts(weights)
        layer = np.ones((molecules.shape[0], self.hidden + 1), np.float32)
        np.maximum(molecules @ trunk + bias, 0, out=layer[:, :-1])
        return layer


class AssayProblem(Problem):
    """The loss of the labels that a silo has.

    `labels` has a column for each shared head in `slots`, then one for each of the silo's `own`
    heads. It has the codes of labels.py, and `values` has any measurements. The gradient is that of
    the shared weights. The silo's own heads take their step in passing. With any measurements,
    steps shrink with the share of the rounds that is `left`.
    """

    def __init__(
        self,
        network: AssayNetwork,
        molecules: Sparse,
        labels: Sparse,
        values: Sparse,
        slots: list[int],
        own: Arrays,
        rate: float,
        rng: np.random.Generator,
        left: float = 1.0,
    ) -> None:
        self.network, self.molecules, self.labels = network, molecules, labels
        self.values, self.slots, self.rate, self.rng = values, slots, rate, rng
        self.names = list(own)
        self.own = np.array(list(own.values()), np.float32).reshape(-1, network.hidden + 1)
        self.size = labels.shape[0]
        # So that one learning rate suits both one label a molecule and hundreds.
        self.scale = (self.size / max(labels.nnz, 1)) ** 0.5
        # A squared error curves more than a logistic loss and never flattens, so it needs shorter
        # steps, and steps of one size would leave the fit bouncing.
        self.damping = left / (1 + 2 * values.nnz / labels.nnz) if values.nnz else 1.0

    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        molecules, codes = self.molecules[batch], self.labels[batch].toarray()
        values = self.values[batch].toarray() if self.values.nnz else np.zeros_like(codes)
        heads = np.vstack([self.network.parts(weights)[2][self.slots], self.own])
        layer = self.network.embedded(weights, molecules)
        kept = self.rng.random(layer[:, :-1].shape, np.float32) >= DROPOUT
        gate = (kept & (layer[:, :-1] > 0)) / np.float32(1 - DROPOUT)
        layer[:, :-1] *= gate
        errors = slopes(layer @ heads.T, codes, values) * (self.scale / len(codes))
        to_layer, to_heads = errors @ heads[:, :-1] * gate, errors.T @ layer
        to_heads[:, :-1] += DECAY * heads[:, :-1]

        gradient = np.zeros_like(weights)
        trunk, bias, shared = self.network.parts(gradient)
        np.multiply(self.network.parts(weights)[0], DECAY, out=trunk)
        trunk += molecules.T @ to_layer
        bias[:] = to_layer.sum(axis=0)
        shared[self.slots] = to_heads[: len(self.slots)]
        own = to_heads[len(self.slots) :]
        length = math.hypot(np.linalg.norm(gradient), np.linalg.norm(own))
        # One long step can switch every hidden unit off for good.
        if (factor := self.damping / max(length / LONGEST_GRADIENT, 1)) < 1:
            gradient *= factor
            own *= factor
        self.own -= self.rate * own
        return gradient

    def train(self, weights: Array, steps: LocalSteps) -> Update:
        update = super().train(weights, steps)
        return update._replace(local=dict(zip(self.names, self.own, strict=True)))
