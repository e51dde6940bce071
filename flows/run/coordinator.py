"""A run from its beginning to its end, apart from the rounds themselves."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial

from filelock import Timeout

from ...core.arrays import read_arrays
from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ...learning.method import Outcome, Predictor
from ...learning.method.study import Study
from ...learning.model import Model
from ...learning.noisy.guarantee import guarantee
from ...learning.plan import Plan, agreement_for, pack_models, unpack_models
from ...privacy.identity import digest, fingerprint
from ...registry.models.promotion import Comparison
from ...registry.store import Store
from ...registry.summary import AnalysisSummary, RunSummary
from ...registry.tracking import Tracker
from ...silos import messages as m
from ..hub.control import Control, HubAway, Payload
from ..state.checkpoint import Checkpoints, Progress
from ..state.events import Events, Note, RoundEnded
from ..state.home import Home
from ..state.runs import Run
from .brake import Brake
from .champions import champions, rehearsed, warm_start
from .members import Interrupted, assemble, in_words, proposal_for
from .rounds import Rounds, Unanswerable, spent
from .sessions import Sessions
from .summary import summed_up

_FAREWELL_SECONDS = 2.0


class Coordinator:
    def __init__(
        self,
        home: Home,
        run: Run,
        control: Control,
        store: Store,
        tracker: Tracker,
        events: Events,
        brake: Brake,
    ) -> None:
        self.run, self.study = run, Study.model_validate_json(run.study)
        self._home, self._control, self._store, self._tracker = home, control, store, tracker
        self._events, self._folder = events, run.folder(home)
        self.prefect_url: str | None = None
        self.brake, self._place = brake, ExitStack()
        self.summary: RunSummary | None = None  # once it is registered
        self.skipped: str | None = None  # why, if so
        self.tasks = 0  # how many tasks its flow run has started
        self._analyses: dict[str, AnalysisSummary] = {}
        self._models: dict[str, Model] = {}
        self._compared: dict[str, Comparison] = {}
        self._gains: dict[str, dict[str, float]] = {}
        self._late: set[str] = set()  # silos that get their results when they next connect

    def tell(self, text: str) -> None:
        """Tells whoever started the run. `cosilo status` shows it until the next round ends."""
        self._events.send(Note(text=text))
        self.run.reason = text
        self.run.save(self._home)

    async def begin(self) -> None:
        """Gather the members and settle the terms, or read them back to resume."""
        run, study, file = self.run, self.study, self._folder / "champions"
        if (checkpoints := Checkpoints(self._folder, 0)).exist:
            assert run.proposal is not None
            agreed = agreement_for(study, len(run.proposal.members), run.min_silos, run.min_cell)
            if any(run.versions.get(kind, 1) != now for kind, now in study.versions().items()):
                raise Unanswerable("An upgrade has changed this run's method. Start it afresh.")
            silos = checkpoints.load()[0].silos
            await self._queue()
            await self._control.online_soon(set(silos), min(15, study.training.deadline))
        else:
            run.proposal = proposal_for(self._control.folder, study)
            agreed, silos = await assemble(
                self._control, study, run.proposal, self.tell, run.scheduled, run.analyst
            )
            await self._queue()
            comparable, run.champions = champions(
                self._home, self._store, Plan(study, agreed), run.is_rehearsal
            )
            write_atomically(file, pack_models(comparable))
            run.min_silos, run.min_cell = agreed.min_silos, agreed.min_cell
            run.versions = study.versions()
            run.save(self._home)
        read_arrays(file)  # which names it if it is damaged
        self.plan = Plan(study, agreed, unpack_models(file.read_bytes()))
        self._sessions = Sessions(
            self._control, run, Payload.whole(file), study.training.deadline, self.tell
        )
        self._progress = Progress(silos=silos)
        if self.plan.clearing:
            self.plan.clearing.clearance.may_skip = run.repeats(self._home)

    async def _queue(self) -> None:
        """Waits for a place among the few runs whose rows a silo holds in memory."""
        places = [self._home.lock(f"place-{number}") for number in range(m.MAX_OPEN_RUNS)]
        for tries in itertools.count() if not self.run.is_rehearsal else ():
            for place in places:
                with suppress(Timeout):
                    self._place.enter_context(place.acquire(timeout=0))
                    return
            if tries == 0:
                self.tell(f"Waiting for one of {len(places)} other runs to end.")
            await asyncio.sleep(0.2)

    def rounds(self, place: int) -> Rounds:
        name, method = self.plan.names[place], self.plan.procedures[place].method
        self._sessions.deadline, self._sessions.refusing = method.training.deadline, {}
        progress = self._progress.model_copy(update={"analysis": place})
        start = partial(warm_start, self._store, name, method, self.tell)
        rounds = Rounds(self._sessions, self.plan, self._folder, progress, start, self._ended)
        for number, metrics in self._events.history(name).items():  # a crash may have lost some
            self._log(name, number, metrics)
        return rounds

    @asynccontextmanager
    async def turn(self, place: int) -> AsyncIterator[None]:
        """A table's studies are cleared, and draw curves, in turn: each is tested against all."""
        with ExitStack() as locks:
            lock = self._home.lock(f"table-{digest('table', self.study.table)[:32]}")
            while self.plan.procedures[place].restarts and not self.run.is_rehearsal:
                with suppress(Timeout):
                    locks.enter_context(lock.acquire(timeout=0))
                    break
                await asyncio.sleep(0.05)
            yield

    def refusal_of(self, silo: str) -> str | None:
        """A silo's refusal in words, if the others are going on without it."""
        refusal = self._sessions.refusing.get(silo)
        return in_words({silo: refusal}) if refusal else None

    def _log(self, name: str, number: int, metrics: dict[str, float]) -> None:
        prefix = f"{name}/" if self.study.analyses else ""
        self._tracker.log(number, {prefix + key: value for key, value in metrics.items()})

    def _ended(self, round: RoundEnded) -> None:
        if round.number is not None:
            self._log(round.analysis, round.number, round.scores | round.facts)
        if self.run.resumes or self.run.reason:
            self.run.resumes, self.run.reason = 0, ""
            self.run.save(self._home)
        self._events.send(round)

    def _sum_up(self, rounds: Rounds, outcome: Outcome) -> str:
        assert self.run.proposal is not None
        name, members = self.plan.names[rounds.progress.analysis], self.run.proposal.members
        history = self._events.history(name)
        self._analyses[name] = summed_up(self.plan, rounds.progress, members, outcome, history)
        return name

    def give_up(self, rounds: Rounds, error: CosiloError) -> None:
        """Go on without one of several analyses, or else end the run."""
        self._progress, place = rounds.progress, rounds.progress.analysis
        is_clearing = self.plan.procedures[place] is self.plan.clearing
        if isinstance(error, Interrupted | HubAway) or is_clearing or not self.study.analyses:
            raise error
        reason = f"Analysis {self.plan.names[place].removeprefix(self.study.name)[1:]}: {error}"
        has_result = any(analysis.failure is None for analysis in self._analyses.values())
        is_last = place == len(self.plan.procedures) - 1
        if is_last and not has_result:
            raise type(error)(reason) from None
        rounds.give_up(str(error))
        self._sum_up(rounds, Outcome())
        self.tell(reason)

    async def conclude(self, rounds: Rounds) -> None:
        """Sum up an analysis, and give each member its model."""
        method, fit, self._progress = rounds.driver.method, rounds.driver.fit, rounds.progress
        assert fit is not None
        if self.plan.clearing:
            self.skipped = self.plan.clearing.clearance.skipped
        if not rounds.driver.procedure.concludes:
            return
        name = self._sum_up(rounds, fit.outcome)
        if isinstance(method, Predictor) and self.run.registers:
            self._models[name] = Model(method.analysis, fit.model)
            metric = method.compared_metric if fit.compared else method.metric
            rival = self.run.champions.get(name)
            theirs = rehearsed(self._home, self._store, name, rival) if rival else None
            rehearsals = self.run.is_rehearsal, theirs
            self._compared[name] = Comparison(metric, rival, fit.compared, fit.margin, rehearsals)
            await self._deliver(name)

    async def _deliver(self, name: str) -> None:
        progress, file = self._progress, self._folder / "model"
        write_atomically(file, content := self._models[name].to_bytes())

        place = list(self.plan.methods).index(name)
        requests = {
            silo: m.Deliver(run=self.run.id, analysis=place, kept=progress.kept.get(silo))
            for silo in progress.silos
        }
        answers: dict[str, m.Answer] = dict.fromkeys(requests, m.Absent())
        with suppress(HubAway):
            payloads = dict.fromkeys(requests, Payload.whole(file))
            answers = await self._control.ask(requests, self._sessions.deadline, payloads=payloads)
        for silo, answer in answers.items():
            if m.is_put_off(answer):
                self._late.add(silo)
                self._control.post_later(silo, requests[silo], content)
            if isinstance(answer, m.Refused):
                again = " It is offered again for seven days." * answer.passing
                self.tell(f"Silo {silo} did not take the model: {answer.reason}{again}")
            elif isinstance(answer, m.Done) and answer.gains:
                self._gains[f"{silo} ({name})" if self.study.analyses else silo] = answer.gains
        file.unlink()

    async def register(self) -> None:
        assert self.run.proposal is not None
        cost = words = None
        if privacy := self.study.privacy:
            epsilon = spent(self.plan, self._progress, whole_run=True)
            cost, words = {"epsilon": epsilon, "delta": privacy.delta}, guarantee(privacy, epsilon)
        summary = RunSummary(
            run_id=self.run.id,
            study=self.run.study,
            silos={
                name: fingerprint(self.run.proposal.members[name]) for name in self._progress.silos
            },
            analyses=self._analyses,
            min_silos=self.run.min_silos,
            min_cell=self.run.min_cell,
            privacy=cost,
            guarantee=words,
            prefect_url=self.prefect_url,
            gains=dict(sorted(self._gains.items())),
            rehearsal=self.run.is_rehearsal,
        )
        await self.brake.release()
        finish = self._tracker.finish
        self.summary = await asyncio.to_thread(finish, summary, self._models, self._compared)

    async def leave(self) -> None:
        """Let the silos free the run's rows. One that does not hear will drop them in time."""
        if not self.run.resumable:
            self.run.discard(self._home)
        close = m.Close(run=self.run.id, finished=not self.run.resumable)
        members = set(self.run.proposal.members if self.run.proposal else ())
        for silo in self._late:
            self._control.post_later(silo, close)
        with self._place, suppress(HubAway):
            await self._control.ask(dict.fromkeys(members - self._late, close), _FAREWELL_SECONDS)
