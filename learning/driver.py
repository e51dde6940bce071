"""Running a method sum by sum, with the checks that it cannot leave out."""

import itertools
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

import numpy as np

from ..core.arrays import NO_ARRAYS, Arrays
from ..core.errors import CosiloError
from ..privacy import fixed_point
from .disclosure.counts import Counting
from .method import Fit, Method, Outcome, Rows, Sum, Sums, Total
from .method.outcome import FLOW
from .method.study import Training
from .method.sums import Call, broadcast
from .training.learner import Learner
from .training.stopping import stops_early
from .training.supervised import Supervised
from .training.validation import Validation

_ALWAYS_READ = ("seed", "quorum", "deadline", "all_rows")


class Procedure:
    """A method's sums, after the opening counts. Under `[privacy]`, noise takes their place."""

    def __init__(self, method: Method) -> None:
        for key, setting in Training.model_fields.items():
            is_set = getattr(method.analysis.training, key) != setting.default
            if is_set and key not in (*_ALWAYS_READ, *method.settings()):
                raise CosiloError(f"[training] {key} {method.why_unused}")
        self.method, self.sums, self._counting = method, method.listed, None
        self._run = method.run
        if isinstance(method, Learner | Supervised) and stops_early(method):
            validation = Validation(method)
            self.sums, self._run = validation.sums, validation.run
        self.counts = self.fits = True
        if method.analysis.privacy is None:
            self._counting = Counting(method, exact=any(sum.exact for sum in self.sums))
            self.sums = [*self._counting.sums, *self.sums]
        elif any(sum.release is None for sum in self.sums):
            raise CosiloError("This model has a sum without noise, so it cannot use [privacy].")
        self.flags = self.sums[0] if self._counting else None  # the one sum that holds no count

    def halves(self) -> tuple["Procedure", "Procedure"]:
        """The counts and the rest, so that other analyses can be counted in between."""
        assert self._counting is not None
        first, second = copy(self), copy(self)
        first.sums, first.fits = self._counting.sums, False
        second.sums, second.counts = self.sums[len(first.sums) :], False
        return first, second

    def run(self) -> Sums[Fit]:
        if self._counting is not None and self.counts:
            yield from self._counting.run()
        result = (yield from self._run()) if self.fits else Outcome()
        fit = result if isinstance(result, Fit) else Fit(result)
        if not isinstance(fit.outcome, Outcome) or any(map(np.ndim, fit.outcome.metrics.values())):
            raise CosiloError("The method's `run` must return an Outcome, with numbers as metrics.")
        if self._counting is None:
            return fit
        return fit | Outcome(tables={FLOW: self._counting.flow + fit.outcome.tables.get(FLOW, [])})


class Driver:
    """Where a procedure stands: at its sum numbered `phase`, which was made `step` times before."""

    def __init__(self, procedure: Procedure, start: Arrays = NO_ARRAYS) -> None:
        procedure.method.start = start
        self.method, self.sums, self._calls = procedure.method, procedure.sums, procedure.run()
        self.procedure, self.phase, self.step = procedure, -1, 0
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
        if self.fit is not None or self.sum is self.procedure.flags:
            return True
        method = self.method
        return bool(self.sum.release) or method.counts.has_test(method.agreed, self.sum.sample)

    def advance(self, total: Total) -> Total | None:
        """Move on by one sum. Gives what the method was told, which `replay` will need."""
        (sum, _, loop), state = self._call, self.state
        if loop and total.silos:
            state = loop.advance(state, total, self.step)
        self.scores = sum.progress(state, total) if total.silos else {}
        if loop and self.step + 1 < sum.times and not loop.finished(state):
            self._state, self.step = state, self.step + 1
            return None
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

    def _answer(self, total: Total | None) -> None:
        for array in (total or {}).values():
            np.asarray(array).flags.writeable = False  # so that it is replayed as it was told
        try:
            told: Any = None if total is None else Total(total, total.silos)
            self._call, self._state = self._calls.send(told), None
        except StopIteration as stop:
            self.fit, self.phase, self.step, self._state = stop.value, len(self.sums), 0, {}
            return
        if not isinstance(self._call, Call):
            raise CosiloError("The method must ask for each sum with `yield from`. Correct it.")
        sum, _, loop = self._call
        phase = self.sums.index(sum) if sum in self.sums else -1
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
