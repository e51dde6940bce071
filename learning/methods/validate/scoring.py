"""What the scores of every kind of outcome have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from ...leverage.published import Role
from ...method import Array, Arrays, Outcome, Sum, Sums
from ...method.rules import Rule

Weights = Iterator[tuple[str, Role, Array]]
OfRows = Callable[[pl.DataFrame], Array]
NAME = "evaluate"  # of its sums


def on_grid(values: Array, step: float) -> Array:
    return np.asarray(np.rint(values / step) * step)


class Scoring(ABC):
    sums: list[Sum]

    def census(self, frame: pl.DataFrame) -> Array:
        """At a silo: sums of the predictions alone, on which `weights` may depend."""
        return np.zeros(0)

    def found(self, census: Array) -> Arrays:
        """What silos are shown of their total."""
        return {}

    @abstractmethod
    def weights(self, found: Arrays, frame: pl.DataFrame) -> Weights:
        """At a silo: the outcomes, and every column with which they are summed."""

    def rules(self) -> list[Rule]:
        return []

    @abstractmethod
    def run(self, found: Arrays) -> Sums[Outcome]: ...
