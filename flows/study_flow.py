"""The Prefect flow of a study.

The coordinator initialises a model. In each round it broadcasts it, silos train and upload their
masked updates (one task a silo), and the coordinator averages them (one aggregate task). Tasks cost
more than a fast round does, so after the first few such rounds share theirs.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.context import TaskRunContext
from prefect.exceptions import Abort, PrefectSignal
from prefect.states import Cancelled, Completed

from ..core.errors import CosiloError
from .prefect.api import FLOW_NAME
from .run.coordinator import Coordinator
from .run.members import SiloFault
from .run.rounds import Round, Rounds

# Prefect stores a flow's parameters, so the run itself is handed over beside them.
COORDINATOR: ContextVar[Coordinator] = ContextVar("coordinator")


_OWN_TASKS = 10  # the rounds that always have them
_SLOW_SECONDS = 0.5  # and so does any round after one that took as long
_MOST_SHARED = 30


@dataclass
class Stretch:
    """The rounds of one set of tasks: a single one, or several fast ones that are `shared`."""

    rounds: Rounds
    last: Round
    shared: bool
    silos: set[str] = field(default_factory=set)  # that were in any of them

    def __post_init__(self) -> None:
        self._first = self.last

    @property
    def title(self) -> str:
        if self.last is self._first:
            return self.last.title
        prefix = self.last.title.rpartition("round ")[0]
        return f"{prefix}rounds {self._first.number}-{self.last.number}"

    @property
    def is_slow(self) -> bool:
        return time.monotonic() - self.last.began > _SLOW_SECONDS

    async def train(self) -> None:
        """Makes its rounds. One that has its own tasks leaves the unmasking to `aggregate`."""
        for left in reversed(range(_MOST_SHARED)):
            await self.rounds.train(self.last)
            self.silos.update(self.last.silos)
            if not self.shared:
                return
            await self.rounds.aggregate(self.last)
            driver = self.rounds.driver
            if not left or self.is_slow or driver.fit is not None or not driver.sum.per_round:
                return
            self.last = self.rounds.next()


_once = partial(task, cache_policy=NO_CACHE, persist_result=False, retries=0)


@_once(name="train", task_run_name="{title} · {silo}")
async def train(title: str, silo: str, upload: Callable[[str], Awaitable[object]]) -> Any:
    """Have a silo's agent train, and return a handle to its masked update."""
    try:
        return await upload(silo)
    except asyncio.CancelledError:
        return Cancelled()


@_once(name="aggregate", task_run_name="{title} · sum")
async def aggregate(title: str, handles: list[Any], average: Callable[[], Awaitable[bool]]) -> None:
    """Unmask the total, advance the model, checkpoint it and log its metrics."""
    await average()


async def _in_tasks(coordinator: Coordinator, stretch: Stretch) -> None:
    # Each step of a masked sum waits for all of its silos, so their tasks share one exchange.
    exchange, rounds = asyncio.create_task(stretch.train()), stretch.rounds

    async def upload(silo: str) -> object:
        try:
            await asyncio.wait([exchange])
        finally:  # how many rounds it had is known only once it has ended, or is cancelled
            exchange.cancel()
            if context := TaskRunContext.get():
                context.task_run.name = f"{stretch.title} · {silo}"
        if isinstance(error := exchange.exception(), SiloFault) and silo in error.silos:
            raise error
        if refusal := coordinator.refusal_of(silo):
            raise CosiloError(refusal)
        if error:
            return Cancelled(name="Stopped", message="The round failed, through no fault here.")
        if silo not in stretch.silos:
            return Completed(name="Absent", message="Away, or not sampled in this round.")
        return f"{stretch.title} of {silo}"

    async def average() -> bool:
        await exchange
        return await rounds.aggregate(stretch.last)

    try:
        coordinator.tasks += len(rounds.progress.silos)
        tasks = (train(stretch.title, silo, upload) for silo in rounds.progress.silos)
        handles = await asyncio.gather(*tasks, return_exceptions=True)
        for signal in (each for each in handles if isinstance(each, PrefectSignal)):
            raise signal
        await asyncio.wait([exchange])
    finally:
        exchange.cancel()
    if isinstance(error := exchange.exception(), SiloFault) and error.silos:
        raise error
    coordinator.tasks += 1
    await aggregate(stretch.title, [h for h in handles if isinstance(h, str)], average)


async def _all_rounds(coordinator: Coordinator, rounds: Rounds) -> None:
    rounds.begin()
    was_slow = True
    while rounds.driver.fit is None:
        round = rounds.next()
        stretch = Stretch(rounds, round, not was_slow and (round.number or 0) > _OWN_TASKS)
        await _in_tasks(coordinator, stretch)
        was_slow = stretch.is_slow


async def _all_analyses(coordinator: Coordinator) -> Any:
    await coordinator.begin()
    for place in range(count := len(coordinator.plan.procedures)):
        rounds = coordinator.rounds(place)
        try:
            async with coordinator.turn(place):
                await _all_rounds(coordinator, rounds)
        except CosiloError as error:
            coordinator.give_up(rounds, error)
        else:
            if place == count - 1:  # silos are about to get the last model
                await coordinator.brake.release()
            await coordinator.conclude(rounds)
        if coordinator.skipped:
            return Completed(name="Skipped", message=coordinator.skipped)
    await coordinator.register()
    return None


@flow(name=FLOW_NAME, persist_result=False, validate_parameters=False, retries=0)
async def study_flow(study: str) -> Any:
    coordinator = COORDINATOR.get()
    try:
        return await coordinator.brake.guard(_all_analyses(coordinator))
    except asyncio.CancelledError:
        raise Abort from None  # which, unlike a cancellation, Prefect does not take for a crash
