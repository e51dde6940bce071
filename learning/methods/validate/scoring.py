"""What the scores of every kind of outcome have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ...leverage.published import Role
from ...method import Array, Arrays, Outcome, Sum, Sums
from ...method.rules import Rule

Weights = Iterator[tuple[str, Role, Array]]
OfRows = Callable[[pl.DataFrame], Array]
NAME = "evaluate"  # of its sums


_WIDEST = 4.0  # standard deviation of log ratios
TOO_STEEP = (
    "The model's predictions are too extreme to be scored: they would rest on the few patients at "
    "which they turn. Check the coefficients against the columns' units."
)


def moments(values: Array) -> Array:
    return np.array([len(values), values.sum(), values @ values], np.float64)


def check_spread(log_ratios: Array) -> None:
    """Refuses log ratios whose pooled `moments` show that the model is a step, or one peak."""
    _, mean, square = log_ratios / log_ratios[0]
    if square - mean**2 > _WIDEST**2:
        raise CosiloError(TOO_STEEP)


def on_grid(values: Array, step: float) -> Array:
    return np.asarray(np.rint(values / step) * step)


class Scoring(ABC):
    sums: list[Sum]

    @abstractmethod
    def census(self, frame: pl.DataFrame) -> Array:
        """At a silo: sums of the predictions alone, on which `weights` may depend."""

    @abstractmethod
    def found(self, census: Array) -> Arrays:
        """What silos are shown of their total. It refuses a model that is too steep."""

    @abstractmethod
    def weights(self, found: Arrays, frame: pl.DataFrame) -> Weights:
        """At a silo: the outcomes, and every column with which they are summed."""

    def rules(self) -> list[Rule]:
        return []

    @abstractmethod
    def run(self, found: Arrays) -> Sums[Outcome]: ...
