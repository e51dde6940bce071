"""A phase: two pure halves, joined by a masked sum.

    at each silo:        contribute(state, rows, local)  ->  named arrays, next local
    at the coordinator:  advance(state, total)           ->  next state

State is named arrays. Names that start with "_" stay at the coordinator; the rest is broadcast.
`state["step"]` counts the phase's finished sums, and `total["silos"]` the contributors.

A contribution's names, shapes and types must not depend on the rows. Its type picks the ring:
float64 is summed to full accuracy (40 bytes a value), int64 and int32 exactly, and float32 at
4 bytes a value, on a scale that one more small sum finds.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays
from ...privacy.release import Release

T = TypeVar("T")


def broadcast(state: Arrays) -> Arrays:
    return {name: array for name, array in state.items() if not name.startswith("_")}


@dataclass(frozen=True)
class Agreement:
    """What all members have agreed on. The limits are the strictest of their policies."""

    silos: int
    quorum: int
    min_silos: int = 3
    min_cell: int = 5

    def invited(self, sample: float | None) -> int:
        """How many silos a sum asks."""
        if sample is None:
            return self.silos
        return min(self.silos, max(self.min_silos, math.ceil(sample * self.silos - 1e-9)))

    def fewest(self, sample: float | None = None) -> int:
        """The fewest contributors with which a sum is unmasked."""
        invited = self.invited(sample)
        if self.quorum == self.silos:
            return invited
        return self.quorum if sample is None else max(self.min_silos, 2 * invited // 3 + 1)

    def small(self, count: Array | int) -> Array:
        """Whether a count is too small to go on with, or to show."""
        return np.asarray((count > 0) & (count < self.min_cell))


class Changed(NamedTuple):
    """How many rows differ from those that earlier runs of the study used."""

    train: int = 0
    test: int = 0
    counted: int = 0  # training rows, since a run that went no further than the counts


@dataclass(frozen=True)
class Rows:
    """One silo's rows for one analysis, typed as its `Column`s ask."""

    silo: str
    train: pl.DataFrame
    test: pl.DataFrame
    dropped: int = 0  # training rows that passed the filter but lack a required value
    changed: Changed = field(default_factory=Changed)
    private: tuple[str, ...] = ()  # binary columns whose very names stay in the silo
    champion: pl.DataFrame | None = None  # the test rows that the champion can score, typed for it
    memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def rng(self, seed: int, step: Array | int) -> np.random.Generator:
        """Reproducible randomness for batches. Never for noise."""
        return np.random.default_rng([seed, zlib.crc32(self.silo.encode()), int(step)])

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep what can be computed again, such as a design matrix. A restart loses it."""
        if key not in self.memo:
            self.memo[key] = compute()
        kept: T = self.memo[key]
        return kept


class Phase(ABC):
    name: str  # as the Prefect UI shows it: "count", "scale", "fit"
    reveals: str  # what its sums hold, in words for a silo's operator
    steps: int = 1  # the most sums that a silo will answer
    steps_per_round: int = 1
    trains: bool = False  # its rounds are the run's rounds
    exact: bool = False  # needs every silo, whatever the quorum
    sample: float | None = None  # the share of silos asked in each sum
    release: Release | None = None  # the privacy cost of each of its sums

    def begin(self, state: Arrays) -> Arrays:
        """At the coordinator, before the first sum."""
        return state

    @abstractmethod
    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        """At each silo. Must leave `state` and `local` as they are, since a sum may be redone."""

    @abstractmethod
    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        """At the coordinator. May reuse the memory of `total`, never that of `state`."""

    def finished(self, state: Arrays) -> bool:
        """Whether to end before `steps` sums. Asked before each sum, the first included."""
        return False

    def end(self, state: Arrays) -> Arrays:
        """At the coordinator, after the last sum."""
        return state

    def progress(self, state: Arrays) -> dict[str, float]:
        """After a round: the metrics of the model that the silos were sent in it."""
        return {}
