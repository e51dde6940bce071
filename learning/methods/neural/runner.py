"""What runs a recipe on a model's arrays, whatever its framework."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ....core.settings import suggestion
from ...training.trainer import LocalSteps, Update
from .examples import SiloExamples
from .recipe import LocalRound

KEPT = "local.kept"  # where a silo's own copy of a model has the weights that stay there


@dataclass(frozen=True)
class Blueprint:
    """What a study settles about a recipe's network."""

    inputs: int
    outputs: int
    seed: int
    tabular: bool  # its only input is the vector of features
    private: bool
    side: int = 0  # to which kind `image` scales its images


@dataclass(frozen=True)
class Corrections:
    """What the strategy and the recipe's options add to plain training."""

    pull: float = 0.0  # FedProx's, towards the shared weights
    drift: Array | None = None  # SCAFFOLD's, to each gradient
    logits: Array | None = None  # to the outputs


def matching(patterns: Sequence[str], names: Collection[str], key: str) -> set[str]:
    """A pattern names weights, or a part of the network with all its weights."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        own = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not own:
            hint = suggestion(pattern, [*names][:40])
            raise CosiloError(f"The recipe's `{key}` has {pattern!r}, which names nothing; {hint}")
        found |= own
    return found


def layout_of(parts: object) -> Array:
    return np.frombuffer(hashlib.sha256(repr(parts).encode()).digest(), np.uint8)


def check_layout(state: Arrays, layout: Array) -> None:
    if not np.array_equal(state["layout"], layout):
        raise CosiloError(
            "The installed package builds another network than the one in this model. Install "
            "everywhere the version that made the model, or train again without warm_start."
        )


def check_outputs(shape: Sequence[int], rows: int, width: int) -> None:
    if tuple(shape) != (rows, width) and (tuple(shape), width) != ((rows,), 1):
        raise CosiloError(
            f"The network gives each row outputs of shape {tuple(shape[1:])}, and the target needs "
            f"{width}. For 2 rows, make that (2, {width})."
        )


class Runner(ABC):
    """A recipe's network. It is built once a run, and loads the model anew for each use."""

    @abstractmethod
    def first(self, base_rates: Array | None) -> Arrays:
        """The arrays of the untrained model."""

    @abstractmethod
    def load(self, state: Arrays) -> None: ...

    @abstractmethod
    def train(
        self, state: Arrays, round: LocalRound, steps: LocalSteps, more: Corrections
    ) -> Update:
        """Trains for one round. It is the runner that gives `round` its batches."""

    @abstractmethod
    def each_batch(
        self, model: Arrays, examples: SiloExamples, size: int, read: Callable[[Any, Any], None]
    ) -> None:
        """Calls `read` with the outputs and targets of the examples, in order."""

    def array(self, values: Any) -> Array:
        """Converts the framework's own type of array to NumPy's."""
        return np.asarray(values)

    def followed(self, before: Arrays, after: Arrays) -> Arrays:
        """Any buffers that must follow the coordinator's step."""
        return {}


def shuffled(steps: LocalSteps, size: int) -> Iterator[Array]:
    return (np.arange(size) if isinstance(b, slice) else b for b in steps.batches(size))
