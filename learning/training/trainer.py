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

    def batches(self, size: int) -> Iterator[Array | slice]:
        for _ in range(self.epochs if size else 0):
            if self.batch_size == "all" or self.batch_size >= size:
                yield slice(None)
            else:
                yield from np.array_split(self.rng.permutation(size), -(-size // self.batch_size))


class Update(NamedTuple):
    change: Array  # to the weights; the caller may overwrite it
    size: int  # the silo's examples, and so its weight in the average
    steps: int
    buffers: Arrays = {}  # averaged as they are, and kept under "buffer"
    local: Arrays = {}  # stays in the silo


def shortened(gradient: Array, longest: float) -> Array:
    """In place, if it is so long that one batch could undo training."""
    if (norm := float(np.sqrt(gradient @ gradient))) > longest:
        gradient *= longest / norm
    return gradient


class Trainer(ABC):
    @abstractmethod
    def train(self, weights: Array, steps: LocalSteps) -> Update:
        """Must leave `weights` as they are."""


class Problem(Trainer):
    """One silo's objective in one round, which is trained by plain gradient steps."""

    size: int

    @abstractmethod
    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        """Of the mean loss over a batch of examples. The caller may overwrite the result."""

    def train(self, weights: Array, steps: LocalSteps) -> Update:
        moved, taken = weights.copy(), 0
        for batch in steps.batches(self.size):
            gradient = self.gradient(moved, batch)
            steps.correct(gradient, moved)
            gradient *= steps.rate
            moved -= gradient
            taken += 1
        moved -= weights
        return Update(moved, self.size, taken)
