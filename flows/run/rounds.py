"""A run, round by round: the sums of each, the checkpoint after each sum, and their metrics."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ...core.arrays import Arrays
from ...learning.disclosure.counts import Count
from ...learning.driver import Course
from ...learning.plan import Plan, costs
from ...privacy.accounting import epsilon
from ...silos import messages as m
from ..state.checkpoint import Checkpoints, Progress, Tally
from .masked_sum import MaskedSum, Uploads
from .sessions import Sessions


def spent(plan: Plan, progress: Progress, whole_run: bool = False) -> float:
    """The epsilon of all sums so far, in a study with `[privacy]`.

    A whole run also counts the sums that it skipped, since that choice drew on the data.
    """
    assert plan.study.privacy is not None
    releases = [
        release
        for phases, tally in zip(plan.phases, progress.tallies, strict=False)
        for index, phase in enumerate(phases)
        for sums in [phase.steps if whole_run else tally.sums.get(index, 0)]
        for release in costs(phase, sums + tally.repeats.get(index, 0))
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
    scores: dict[str, float] = field(default_factory=dict)  # of the model that it started from
    facts: dict[str, float] = field(default_factory=dict)


class Rounds:
    """One analysis, from its start or its checkpoint."""

    def __init__(
        self,
        sessions: Sessions,
        plan: Plan,
        folder: Path,
        progress: Progress,
        start: Callable[[], Arrays],
        tell: Callable[[str], None],
    ) -> None:
        self._sessions, self._plan, self._folder, self._tell = sessions, plan, folder, tell
        phases = plan.phases[progress.analysis]
        self._checkpoints = Checkpoints(folder, progress.analysis)
        self._history = folder / f"history-{progress.analysis}.jsonl"
        if self._checkpoints.exist:
            self.progress, state, self._payload = self._checkpoints.load()
            self.course = Course(phases, self.progress.phase, state)
        else:
            tallies = [*progress.tallies, Tally()]
            self.progress = progress.model_copy(update={"kept": {}, "tallies": tallies}, deep=True)
            self._save(Course.start(phases, start()))

    def _save(self, course: Course) -> None:
        if course.position != self.progress.phase or course.done:
            self.progress.exponents = None
        self.course, self.progress.phase = course, course.position
        self._payload = self._checkpoints.save(self.progress, course.state)

    def next(self) -> Round:
        phase, done = self.course.phase, self.progress.tallies[-1].rounds
        left = -(-phase.steps // phase.steps_per_round) - self.course.step // phase.steps_per_round
        number = done + 1 if phase.trains else None
        title = f"round {number}" if phase.trains else phase.name
        if len(self._plan.names) > 1:
            title = f"{self._plan.names[self.progress.analysis].partition('.')[2]} {title}"
        return Round(title, number, done + left)

    async def train(self, round: Round) -> None:
        """Every sum of the round, up to the uploads of the last."""
        phase = self.course.phase
        while round.last is None:
            position = m.Position(
                analysis=self.progress.analysis, phase=self.course.position, step=self.course.step
            )
            sum = MaskedSum(
                self._sessions,
                self._plan,
                position,
                self._payload,
                self.progress,
                self._folder / "pins.json",
                self._tell,
            )
            round.last = sum, (uploads := await sum.gather())
            round.silos = list(uploads.answers)
            is_last = (position.step + 1) % phase.steps_per_round == 0
            if not is_last and await self._advance(round):
                return

    async def aggregate(self, round: Round) -> None:
        if round.last is not None:
            await self._advance(round)

    async def _advance(self, round: Round) -> bool:
        """Unmask a sum and move the state on. Tells whether that ends the round."""
        assert round.last is not None
        (sum, uploads), round.last = round.last, None
        total, round.silos = await sum.total(uploads)
        round.bytes += sum.bytes
        phase, progress, tally = self.course.phase, self.progress, self.progress.tallies[-1]
        self.course = course = self.course.advanced(total, len(round.silos))
        progress.exponents = sum.next_exponents
        del total
        progress.kept |= dict.fromkeys(round.silos, uploads.sum.position)
        tally.sums[course.position] = tally.sums.get(course.position, 0) + 1
        tally.repeats[course.position] = tally.repeats.get(course.position, 0) + sum.repeats
        if isinstance(phase, Count):
            progress.silos = round.silos
        ends = course.spent or course.step % phase.steps_per_round == 0
        if ends and round.number is not None:
            tally.rounds = round.number
            self._record(round, phase.progress(course.state) if round.silos else {})
        if not round.silos:
            self._tell(f"The sum of {round.title} was void and a silo has left, so it is skipped.")
        self._save(course.settled())
        return ends

    def _record(self, round: Round, scores: dict[str, float]) -> None:
        assert round.number is not None
        round.scores = scores
        round.facts = {
            "silos": len(round.silos),
            "round_seconds": time.monotonic() - round.began,
            "upload_bytes": round.bytes,
        }
        if self._plan.study.privacy:
            round.facts["epsilon"] = spent(self._plan, self.progress)
        with self._history.open("a") as history:
            entries = [[round.number - 1, round.scores], [round.number, round.facts]]
            history.write(f"\n{json.dumps(entries)}")

    def history(self) -> dict[int, dict[str, float]]:
        """Metrics by round, those from before a resume included."""
        rounds: dict[int, dict[str, float]] = {}
        for line in self._history.read_text().split("\n") if self._history.exists() else ():
            if line.endswith("]]"):  # a crash may have cut it short
                for number, metrics in json.loads(line):
                    if metrics:
                        rounds.setdefault(number, {}).update(metrics)
        return dict(sorted(rounds.items()))
