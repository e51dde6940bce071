"""A model that is trained by gradient steps on one flat vector of weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from ...core.arrays import Array, Arrays
from ..method.interface import Predictor
from ..method.sums import Rows


@dataclass(frozen=True)
class Defaults:
    """A kind's choice for the `[training]` keys that a study leaves out."""

    strategy: str = "fedavg"
    rounds: int = 20
    local_epochs: int = 1
    batch_size: int | Literal["all"] = "all"
    learning_rate: float = 0.1
    server_learning_rate: float | None = None  # None leaves it to the strategy


class Problem(ABC):
    """One silo's objective in one round."""

    size: int  # its examples, and so its weight in the average

    @abstractmethod
    def gradient(self, weights: Array, batch: Array | slice) -> Array:
        """Of the mean loss over a batch of examples. The caller may overwrite the result."""

    def buffers(self) -> Arrays:
        """After training: arrays that are averaged as they are, and kept under "buffer"."""
        return {}

    def private(self) -> Arrays:
        """After training: what goes into the silo's `local`."""
        return {}


class Learner(Predictor):
    """Its state holds `weights`, which a warm start may have put there."""

    defaults = Defaults()

    @abstractmethod
    def initial(self, state: Arrays) -> Arrays:
        """At the coordinator: the first `weights`, and any buffers."""

    @abstractmethod
    def problem(self, state: Arrays, rows: Rows, local: Arrays) -> Problem: ...

    def learning_rate(self, state: Arrays) -> float:
        return self.training.learning_rate or self.defaults.learning_rate

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        """Each round's `score` on the training rows. A costly model may use fewer rows."""
        return self.score(model, rows.train)
