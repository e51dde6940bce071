"""Where an analysis stands in its chain of phases, and how a total moves it on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.arrays import Arrays
from ..core.errors import NOT_FINITE, CosiloError
from .method.interface import Method
from .method.sums import Phase, Rows, broadcast


@dataclass(frozen=True)
class Course:
    phases: Sequence[Phase]
    position: int
    state: Arrays

    @classmethod
    def start(cls, phases: Sequence[Phase], state: Arrays) -> "Course":
        return cls(phases, -1, state).settled()

    @property
    def done(self) -> bool:
        return self.position == len(self.phases)

    @property
    def phase(self) -> Phase:
        return self.phases[self.position]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    @property
    def spent(self) -> bool:
        """Whether the current phase has no sum left to ask for."""
        return self.step >= self.phase.steps or self.phase.finished(self.state)

    def advanced(self, total: Arrays, silos: int) -> "Course":
        """After one sum, still in the same phase. A sum of no silos was void: its step is lost."""
        state = self.state
        if silos:
            state = self.phase.advance(state, total | {"silos": np.array(silos)})
        return Course(self.phases, self.position, state | {"step": np.array(self.step + 1)})

    def settled(self) -> "Course":
        """At the next sum to ask for, past any phase that is over."""
        course = self
        while course.position < 0 or (not course.done and course.spent):
            state = course.state if course.position < 0 else course.phase.end(course.state)
            state, position = state | {"step": np.array(0)}, course.position + 1
            if position < len(self.phases):
                state = self.phases[position].begin(state)
            course = Course(self.phases, position, state)
        return course


def fit_here(
    method: Method, silos: Sequence[Rows], start: Arrays | None = None
) -> tuple[Arrays, list[Arrays]]:
    """Run a method on rows that are all in this process, as a silo does to train alone.

    Returns the final state and each silo's `local`.
    """
    course = Course.start(method.phases(), start or {})
    locals_: list[Arrays] = [{} for _ in silos]
    rng = np.random.default_rng(method.training.seed)
    while not course.done:
        invited = rng.permutation(len(silos))[: method.agreed.invited(course.phase.sample)]
        shown = broadcast(course.state)
        total: Arrays = {}
        for i in sorted(invited):
            given, locals_[i] = course.phase.contribute(shown, silos[i], locals_[i])
            total = {name: np.asarray(total.get(name, 0) + given[name]) for name in given}
        if not all(np.isfinite(array).all() for array in total.values()):
            raise CosiloError(NOT_FINITE)
        course = course.advanced(total, len(invited)).settled()
    return course.state, locals_
