"""Running a procedure sum by sum."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..core.arrays import NO_ARRAYS, Arrays
from ..core.errors import CosiloError
from ..privacy import fixed_point
from .disclosure.rounding import blurred, rounded, rounded_scores
from .method import Fit, Method, Rows, Sum, Total
from .method.sums import Call, broadcast
from .procedure import Procedure


class Driver:
    """Where a procedure stands: at its sum numbered `phase`, which was made `step` times before."""

    def __init__(self, procedure: Procedure, start: Arrays = NO_ARRAYS, restart: int = 0) -> None:
        procedure.method.start = start
        self.method, self.sums, self._calls = procedure.method, procedure.sums, procedure.run()
        self.procedure, self.phase, self.step = procedure, -1, 0
        self.restart, self._partial = restart, False  # whether a final sum lacked a member
        self.fit: Fit | None = None  # once it has ended
        self.scores: dict[str, float] = {}  # the last sum's `progress`
        self._state: Arrays | None = None
        self._answer(None)

    @property
    def sum(self) -> Sum:
        return self._call.sum

    @property
    def state(self) -> Arrays:
        """What the sum shows, with anything else that its loop keeps."""
        if self._state is None:
            _, given, loop = self._call
            self._state = loop.begin(given) if loop else given
        return self._state

    @property
    def tested(self) -> bool:
        """Whether the sum may draw on held-out rows."""
        return self.fit is not None or self.procedure.sees_test(self.sum)

    @property
    def _members(self) -> int:
        """How many silos a published score must be of."""
        return self.method.counts.silos * self.method.agreed.checks

    def advance(self, total: Total) -> Total | None:
        """Move on by one sum. Gives what the method was told, which `replay` will need."""
        (sum, _, loop), state = self._call, self.state
        if loop and total.silos:
            state = loop.advance(state, total, self.step)
        # Scores of some of the members could be set against those of others.
        complete = total.silos >= max(self._members, 1)
        scores = sum.progress(state, total) if complete else {}
        self.scores = rounded_scores(scores, self.method.counts)
        if loop and self.step + 1 < sum.times and not loop.finished(state):
            self._state, self.step = state, self.step + 1
            return None
        self._state = None  # so that the last model but one is not held while the method goes on
        self._answer(told := Total(loop.end(state), total.silos) if loop else total)
        return told

    def replay(
        self, told: Iterable[tuple[int, Total]], phase: int, step: int, state: Arrays
    ) -> None:
        """Catch up with an earlier process, given what `advance` gave it in each phase.

        Its state is taken as it was. Another machine's arithmetic may differ in the last bits, and
        silos refuse to be shown two states for one sum.
        """
        for then, total in itertools.chain(told, [(phase, None)]):
            if then != self.phase:
                raise CosiloError(
                    "The run cannot be resumed here, since its method now asks for other sums. "
                    "Resume it with the packages and machine that began it, or run the study again."
                )
            if total is not None:
                self._answer(total)
        self.step, self._state = step, state

    def end(self, fit: Fit) -> None:
        self.fit, self.phase, self.step, self._state = fit, len(self.sums), 0, {}

    def _answer(self, total: Total | None) -> None:
        for array in (total or {}).values():
            np.asarray(array).flags.writeable = False  # so that it is replayed as it was told
        if total is not None and not self.sum.per_round:
            self._partial |= total.silos < self._members
        try:
            told: Any = None if total is None else Total(total, total.silos)
            self._call, self._state = self._calls.send(told), None
        except StopIteration as stop:
            fit = rounded(stop.value, self.method.counts)
            self.end(blurred(fit) if self._partial else fit)
            return
        if not isinstance(self._call, Call):
            raise CosiloError("The method must ask for each sum with `yield from`. Correct it.")
        sum, _, loop = self._call
        phase = self.sums.index(sum) if sum in self.sums else -1
        if phase == 0 < self.phase and self.restart < self.procedure.restarts:
            self.restart, self.phase = self.restart + 1, -1
        step = self.step + 1 if phase == self.phase else 0
        if phase < max(self.phase, 0) or step >= sum.times or (loop and step):
            raise CosiloError(
                f"The method asks for {sum.reveals!r} out of turn. It must list each sum in "
                "`sums`, in order, and with the most `times` that it is made."
            )
        self.phase, self.step = phase, step


def fit_here(
    method: Method, silos: Sequence[Rows], start: Arrays = NO_ARRAYS
) -> tuple[Fit, list[Arrays]]:
    """Run a method on rows that are all in this process, as a silo does to train alone.

    It accepts only contributions that could be masked. Gives each silo's `local` too.
    """
    driver, kept = Driver(Procedure(method), start), [rows.local for rows in silos]
    rng = np.random.default_rng(method.training.seed)
    while driver.fit is None:
        invited = rng.permutation(len(silos))[: method.agreed.invited(driver.sum.sample)]
        total, layouts = Total({}, len(invited)), set()
        for i in sorted(invited):
            rows = silos[i].in_sum(driver.step, driver.tested, kept[i])
            given, kept[i] = driver.sum.contribute(broadcast(driver.state), rows), rows.local
            layouts.add(fixed_point.checked_layout(given, len(invited)))
            if len(layouts) > 1:
                raise CosiloError("The silos' contributions differ in shape. Correct the method.")
            total.update({name: np.asarray(total.get(name, 0) + given[name]) for name in given})
        driver.advance(total)
    return driver.fit, kept
