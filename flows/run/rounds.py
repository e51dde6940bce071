"""A run, round by round: the sums of each, the checkpoint after each sum, and their metrics."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ...learning.driver import Driver
from ...learning.method import Sum, Total
from ...learning.plan import Plan
from ...privacy.accounting import epsilon
from ..state.checkpoint import Checkpoints, Progress, SumsMade
from ..state.events import RoundEnded
from ..state.totals import TotalsJournal
from .masked_sum import MaskedSum, Uploads
from .sessions import Interrupted, Sessions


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
        tallies = [*progress.tallies, SumsMade()]
        self.progress = progress.model_copy(update={"kept": {}, "tallies": tallies}, deep=True)

    def begin(self) -> None:
        if not self._checkpoints.exist:
            self.progress.journalled = self._totals.append(0, 0, warm := Total(self._start(), 0))
            self.driver = Driver(self._procedure, warm)
            self._save()
            return
        try:
            self.progress, state, self._payload = self._checkpoints.load()
            if (failure := self.progress.tallies[-1].failure) is None:
                told = self._totals.read(self.progress.journalled)
                self.driver = Driver(self._procedure, next(told)[1])
                self.driver.replay(told, self.progress.phase, self.progress.step, state)
        except CosiloError as error:  # the files' fault or this machine's, and not the analysis's
            raise Interrupted(error) from None
        if failure is not None:
            raise CosiloError(failure)

    def give_up(self, reason: str) -> None:
        """For good, since silos answer no sum once they have gone on to a later one."""
        self.progress.tallies[-1].failure = reason
        self._checkpoints.save(self.progress, {}, tested=False)

    def _save(self) -> None:
        driver, progress = self.driver, self.progress
        progress.phase, progress.step = driver.phase, driver.step
        self._payload = self._checkpoints.save(progress, driver.state, driver.tested)

    def next(self) -> Round:
        sum, done = self.driver.sum, self.progress.tallies[-1].rounds
        left = (sum.times - self.driver.step) // (sum.per_round or sum.times)
        title = f"round {done + 1}" if sum.per_round else sum.name
        if len(self._plan.names) > 1:
            title = f"{self._plan.names[self.progress.analysis].partition('.')[2]} {title}"
        return Round(title, done + 1 if sum.per_round else None, done + left)

    def _ends_round(self, sum: Sum, phase: int, step: int) -> bool:
        """Whether a round that is at `sum` is over once the driver stands here."""
        following = self.driver.sums[phase : phase + 1]
        if sum.per_round:
            return following != [sum] or step % sum.per_round == 0
        return not any(other.name == sum.name and not other.per_round for other in following)

    async def train(self, round: Round) -> None:
        """Every sum of the round, up to the uploads of the last."""
        while round.last is None:
            driver, pins = self.driver, self._folder / "pins.json"
            masked = MaskedSum(self._sessions, self._plan, self._payload, self.progress, pins)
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
        if (told := driver.advance(Total(total, len(round.silos)))) is not None:
            progress.journalled = self._totals.append(progress.journalled, phase, told)
            progress.exponents = None
        del total
        progress.kept |= dict.fromkeys(round.silos, uploads.attempt.position)
        expected = masked.absent.union(uploads.attempt.invited) if sum.sample else progress.silos
        for silo in set(expected).difference(round.silos) if round.silos else ():
            made.miss(silo, round.number, sum.name)
        if sum.opening:
            progress.silos = round.silos
        if not round.silos:
            self._sessions.tell(f"Skipping {round.title}: its sum was void, and a silo has left.")
        if ends := self._ends_round(sum, driver.phase, driver.step):
            made.rounds = round.number or made.rounds
            self._report(round)
        self._save()
        return ends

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
