"""A run, round by round: the sums of each, the checkpoint after each sum, and their metrics."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ...learning.driver import Driver
from ...learning.method import Sum, Total
from ...learning.plan import Plan
from ...learning.training.compression import UNITS, has_increment
from ...privacy.accounting import epsilon
from ..hub.control import Payload
from ..state.checkpoint import Checkpoints, Progress, SumsMade, payload_of
from ..state.events import RoundEnded
from ..state.totals import TotalsJournal
from .masked_sum import Increment, MaskedSum, Uploads
from .members import Interrupted
from .sessions import Sessions

_RESULT = "_result"  # all that is stored of a procedure that restarts


def spent(plan: Plan, progress: Progress, whole_run: bool = False) -> float:
    """The epsilon of all sums so far, in a study with `[privacy]`.

    A whole run also counts the sums that it skipped, since that choice drew on the data.
    """
    assert plan.study.privacy is not None
    releases = [
        release
        for procedure, made in zip(plan.procedures, progress.tallies, strict=False)
        for phase, sum in enumerate(procedure.sums)
        for times in [sum.times if whole_run else made.sums.get(phase, 0)]
        for release in sum.costs(times + made.repeats.get(phase, 0))
    ]
    return epsilon(releases, plan.study.privacy.delta)


class Unanswerable(CosiloError):
    """An analysis has refused or failed on its totals, and would do so again if it were resumed."""


@dataclass
class Round:
    title: str
    number: int | None  # among the rounds that train
    most: int
    began: float = field(default_factory=time.monotonic)
    bytes: int = 0
    silos: list[str] = field(default_factory=list)
    last: tuple[MaskedSum, Uploads] | None = None  # uploaded, and not yet unmasked


class Rounds:
    """One procedure, from its start or its checkpoint. `ended` hears of each round."""

    def __init__(
        self,
        sessions: Sessions,
        plan: Plan,
        folder: Path,
        progress: Progress,
        start: Callable[[], Arrays],
        ended: Callable[[RoundEnded], None],
    ) -> None:
        self._sessions, self._plan, self._folder, self._ended = sessions, plan, folder, ended
        self._checkpoints = Checkpoints(folder, progress.analysis)
        self._totals = TotalsJournal(folder, progress.analysis)
        self._procedure, self._start = plan.procedures[progress.analysis], start
        self._payload: Payload | bytes
        self._increment: Increment | None = None
        tallies = [*progress.tallies, SumsMade()]
        self.progress = progress.model_copy(
            update={"kept": {}, "restart": 0, "tallies": tallies}, deep=True
        )
        if plan.clearing and self._procedure is plan.clearing:
            clearance, lists = plan.clearing.clearance, sessions.releases
            clearance.run_id = sessions.run.id
            clearance.recall = lambda: {silo: lists[silo] for silo in self.progress.silos}

    def begin(self) -> None:
        if not self._checkpoints.exist:
            warm = Total({} if self._procedure.restarts else self._start(), 0)
            self.progress.journalled = self._totals.append(0, 0, warm)
            self.driver = Driver(self._procedure, warm)
            self._save()
            return
        try:
            self.progress, state, self._payload = self._checkpoints.load(mends=True)
            for file in self._checkpoints.damaged:
                self._sessions.tell(f"{file} is damaged, so the run goes on from the other one.")
            if (failure := self.progress.tallies[-1].failure) is None and self._procedure.restarts:
                self._begin_again(state)
            elif failure is None:
                told = self._totals.read(self.progress.journalled)
                self.driver = Driver(self._procedure, next(told)[1])
                self.driver.replay(told, self.progress.phase, self.progress.step, state)
        except CosiloError as error:  # the files' fault or this machine's, and not the analysis's
            raise Interrupted(error) from None
        if failure is not None:
            raise CosiloError(failure)

    def _begin_again(self, state: Arrays) -> None:
        procedure, restart = self._procedure, self.progress.restart + 1
        self.driver = Driver(procedure, restart=restart)
        if _RESULT in state:
            self.driver.end(procedure.restored(state[_RESULT].tobytes().decode()))
        elif restart > procedure.restarts:
            raise CosiloError("The run has been interrupted too often. Run the study afresh.")
        else:
            self._save()

    def give_up(self, reason: str) -> None:
        """Records that this procedure has failed for good: silos never go back to a sum."""
        self.progress.tallies[-1].failure = reason
        self._checkpoints.save(self.progress, {}, tested=False)

    def _save(self) -> None:
        driver, progress = self.driver, self.progress
        progress.restart, progress.phase, progress.step = driver.restart, driver.phase, driver.step
        if not self._procedure.restarts:
            self._payload = self._checkpoints.save(progress, driver.state, driver.tested)
            return
        self._payload, state = b"".join(payload_of(driver.state, driver.tested)), {}
        if driver.fit is not None:
            state[_RESULT] = np.frombuffer(self._procedure.stored(driver.fit).encode(), np.uint8)
        self._checkpoints.save(progress, state, driver.tested)

    def next(self) -> Round:
        sum, done = self.driver.sum, self.progress.tallies[-1].rounds
        left = (sum.times - self.driver.step) // (sum.per_round or sum.times)
        title = f"round {done + 1}" if sum.per_round else sum.name
        if len(self._plan.methods) > 1 and self._procedure is not self._plan.clearing:
            title = f"{self._plan.names[self.progress.analysis].partition('.')[2]} {title}"
        return Round(title, done + 1 if sum.per_round else None, done + left)

    def _ends_round(self, sum: Sum, phase: int, step: int) -> bool:
        """Whether a round that is at `sum` is over once the driver stands here."""
        following = self.driver.sums[phase : phase + 1]
        if sum.per_round:
            return following != [sum] or step % sum.per_round == 0
        return not any(other.name == sum.name and not other.per_round for other in following)

    async def train(self, round: Round) -> None:
        """Makes each sum of the round, and stops once the silos have uploaded the last."""
        while round.last is None:
            driver, pins = self.driver, self._folder / "pins.json"
            masked = MaskedSum(self._sessions, self._plan, self._payload, self.progress, pins)
            masked.increment = self._increment
            round.last = masked, (uploads := await masked.gather())
            round.silos = list(uploads.answers)
            over, step = divmod(driver.step + 1, driver.sum.times)
            is_last = self._ends_round(driver.sum, driver.phase + over, step)
            if not is_last and await self.aggregate(round):
                return

    async def aggregate(self, round: Round) -> bool:
        """Unmask a sum and move the method on. Tells whether that ends the round."""
        if round.last is None:
            return True
        (masked, uploads), round.last = round.last, None
        total, round.silos = await masked.total(uploads)
        round.bytes += masked.bytes
        driver, progress, made = self.driver, self.progress, self.progress.tallies[-1]
        sum, phase, progress.exponents = driver.sum, driver.phase, masked.next_exponents
        made.sums[phase] = made.sums.get(phase, 0) + 1
        made.repeats[phase] = made.repeats.get(phase, 0) + masked.repeats
        expected = masked.absent.union(uploads.attempt.invited) if sum.sample else progress.silos
        if sum.opening:
            progress.silos = round.silos
        # The driver holds the old weights while it makes new ones, so their ids differ.
        before = id(driver.state.get("weights")), UNITS in driver.state
        try:
            told = driver.advance(Total(total, len(round.silos)))
        except CosiloError as error:
            raise Unanswerable(error) from None
        if told is not None and not self._procedure.restarts:
            progress.journalled = self._totals.append(progress.journalled, phase, told)
            progress.exponents = None
        del total
        self._increment = None
        if told is None:
            self._carry_on(*before, round.silos)
        if not self._procedure.restarts:
            progress.kept |= dict.fromkeys(round.silos, uploads.attempt.position)
        for silo in set(expected).difference(round.silos) if round.silos else ():
            made.miss(silo, round.number, sum.name)
        if not round.silos:
            self._sessions.tell(f"Skipping {round.title}: its sum was void, and a silo has left.")
        if ends := self._ends_round(sum, driver.phase, driver.step):
            made.rounds = round.number or made.rounds
            self._report(round)
        self._save()
        return ends

    def _carry_on(self, old_id: int, was_narrow: bool, silos: list[str]) -> None:
        """Prepares a loop's next sum: whether the scales still hold, and the increment to send."""
        state = self.driver.state
        if was_narrow != (UNITS in state):  # it has other float32 arrays
            self.progress.exponents = None
        if has_increment(state) and id(state["weights"]) != old_id:
            rest = {name: array for name, array in state.items() if name != "weights"}
            payload = b"".join(payload_of(rest, self.driver.tested))
            self._increment = Increment(self._sessions.id, silos, payload)

    def _report(self, round: Round) -> None:
        facts = {
            "silos": len(round.silos),
            "round_seconds": time.monotonic() - round.began,
            "upload_bytes": round.bytes,
        }
        if self._plan.study.privacy:
            facts["epsilon"] = spent(self._plan, self.progress)
        name, scores = self._plan.names[self.progress.analysis], self.driver.scores
        about: dict[str, Any] = {"title": round.title, "number": round.number, "most": round.most}
        self._ended(RoundEnded(analysis=name, scores=scores, facts=facts, **about))
