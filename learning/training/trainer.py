"""Local training, one round wide: weights and a silo's rows go in, and an update comes out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ...core.arrays import Array, Arrays


@dataclass(frozen=True)
class LocalSteps:
    """How the study and its strategy ask a silo to train."""

    epochs: int
    batch_size: int | Literal["all"]
    rate: float
    rng: np.random.Generator
    correct: Callable[[Array, Array], None]  # changes a gradient in place, given its weights

    def is_one_batch(self, size: int) -> bool:
        return size > 0 and (self.batch_size == "all" or self.batch_size >= size)

    def batches(self, size: int) -> Iterator[Array | slice]:
        for _ in range(self.epochs if size else 0):
            if self.is_one_batch(size):
                yield slice(None)
            else:
                count = -(-size // int(self.batch_size))
                yield from np.array_split(self.rng.permutation(size), count)


class Update(NamedTuple):
    change: Array  # to the weights; the caller may overwrite it
    size: int  # the silo's examples, and so its weight in the average
    steps: int
    buffers: Arrays = {}  # averaged as they are, and kept under "buffer"
    local: Arrays = {}  # stays in the silo


def shortened(gradient: Array, longest: float) -> Array:
    """Cuts a gradient to that norm in place, so that one batch cannot undo training."""
    if (norm := float(np.sqrt(gradient @ gradient))) > longest:
        gradient *= longest / norm
    return gradient


class Trainer(ABC):
    @abstractmethod
    def train(self, weights: Array, steps: LocalSteps) -> Update:
        """Trains for one round from `weights`, which it must leave as they are."""


class Problem(Trainer):
    """One silo's objective in one round, which is trained by plain gradient steps."""

    size: int

    @abstractmethod
    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        """The gradient of a batch's mean loss. The caller may overwrite the result."""

    def train(self, weights: Array, steps: LocalSteps) -> Update:
        if steps.epochs == 1 and steps.is_one_batch(self.size):  # the step is the whole change
            steps.correct(change := self.gradient(weights, slice(None)), weights)
            change *= -steps.rate
            return Update(change.astype(weights.dtype, copy=False), self.size, 1)
        moved, taken = weights.copy(), 0
        for batch in steps.batches(self.size):
            gradient = self.gradient(moved, batch)
            steps.correct(gradient, moved)
            gradient *= steps.rate
            moved -= gradient
            taken += 1
        moved -= weights
        return Update(moved, self.size, taken)
