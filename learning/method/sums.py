"""A masked sum as a method uses it: `total = yield from some_sum(shown)`.

Each silo is sent `shown`, computes `measure(shown, rows)`, and masks the result. The method gets
back the total. Names in `shown` that start with "_" stay at the coordinator.

A contribution's names, shapes and types must not depend on the rows. Its type picks the ring:
float64 is summed to full accuracy (40 bytes a value), int64 and int32 exactly, and float32 at
4 bytes a value, on a scale that one more small sum finds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...core.arrays import NO_ARRAYS, Array, Arrays
from ...core.errors import CosiloError
from ...privacy.accounting import Release
from .rows import Rows

T = TypeVar("T")
Measure = Callable[[Arrays, Rows], Mapping[str, Any]]


class Total(dict[str, Array]):
    """The silos' contributions, added up. `silos` counts them, and is 0 if the sum was void."""

    def __init__(self, arrays: Arrays, silos: int) -> None:
        super().__init__(arrays)
        self.silos = silos


class Call(NamedTuple):
    sum: "Sum"
    given: Arrays
    loop: "Loop | None" = None


# Code at the coordinator that asks for sums. After a restart it is run again on the totals that it
# had, so it must depend on nothing else, such as the clock or unseeded randomness.
Sums = Generator[Call, Total, T]


@dataclass(eq=False)
class Sum:
    measure: Measure  # must leave `shown` as it is, since a sum may be made again
    reveals: str  # what it holds, in words for a silo's operator
    _: KW_ONLY
    name: str = "sum"  # as Prefect shows it; neighbours of one name share their tasks
    times: int = 1  # the most that a silo will answer it
    per_round: int = 0  # if it trains the model, how many times make one round of the run
    exact: bool = True  # needs every silo, whatever the quorum
    sample: float | None = None  # the share of the silos that is asked each time
    opening: bool = False  # one of the opening counts, so a silo that misses it sits the run out
    optional: bool = False  # in a clearance, it is no check, and so may be skipped
    release: Release | None = None  # its privacy cost, each time
    # A round's metrics, from its last total and what was shown for it, or a loop's new state.
    progress: Callable[[Arrays, Total], dict[str, float]] = lambda shown, total: {}

    def __call__(self, shown: Arrays = NO_ARRAYS) -> Sums[Total]:
        return (yield Call(self, shown))

    def contribute(self, shown: Arrays, rows: Rows) -> Arrays:
        with np.errstate(all="ignore"):  # the sum reports what is not finite
            given = self.measure(shown, rows)
        if not isinstance(given, Mapping):
            raise CosiloError(f"The sum of {self.reveals} must give a dictionary of arrays.")
        return {name: np.asarray(value) for name, value in given.items()}

    def set_aside(self, name: str, purpose: str) -> None:
        """Makes it a sum of a side fit, such as a fold's, which is no round of the run.

        The sum is changed in place, since the fit that made it holds on to it.
        """
        self.name, self.per_round, self.opening, self.progress = name, 0, False, Sum.progress
        self.reveals = f"{purpose}, {self.reveals}"

    def costs(self, times: int) -> list[Release]:
        if self.release is None or times == 0:
            return []
        return [replace(self.release, count=self.release.count * times)]


class Loop(ABC):
    """A long repetition of one sum over a large state, which is what each time shows.

    The state is checkpointed after every sum, so a restart replays only the loop's result.
    """

    sum: Sum

    def __call__(self, given: Arrays) -> Sums[Arrays]:
        return dict((yield Call(self.sum, given, self)))

    def begin(self, given: Arrays) -> Arrays:
        """The first state. A large one is made here, so that no caller holds on to it."""
        return given

    @abstractmethod
    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        """The next state. It may reuse the memory of `total`, never that of `state`."""

    def finished(self, state: Arrays) -> bool:
        """Whether to end before the sum has been made all its `times`."""
        return False

    @abstractmethod
    def end(self, state: Arrays) -> Arrays:
        """The result, from the last state."""


def broadcast(state: Arrays) -> Arrays:
    return {name: array for name, array in state.items() if not name.startswith("_")}
