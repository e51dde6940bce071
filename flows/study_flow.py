"""The Prefect flow of a study.

The coordinator initialises a model. In each round it broadcasts it, silos train and upload their
masked updates (one task a silo), and the coordinator averages them (one aggregate task).
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed

from ..core.errors import CosiloError
from .prefect.api import FLOW_NAME
from .run.coordinator import Coordinator
from .run.rounds import Round, Rounds

# Prefect stores a flow's parameters, so the run itself is handed over beside them.
COORDINATOR: ContextVar[Coordinator] = ContextVar("coordinator")


@task(name="train", cache_policy=NO_CACHE, persist_result=False, task_run_name="{title} · {silo}")
async def train(title: str, silo: str, upload: Callable[[str], Awaitable[str | None]]) -> Any:
    """Have a silo's agent train, and return a handle to its masked update."""
    handle = await upload(silo)
    return handle or Completed(name="Absent", message="Away, or not sampled in this round.")


@task(name="aggregate", cache_policy=NO_CACHE, persist_result=False, task_run_name="{title} · sum")
async def aggregate(title: str, handles: list[Any], average: Callable[[], Awaitable[bool]]) -> None:
    """Unmask the total, advance the model, checkpoint it and log its metrics."""
    await average()


async def _round(coordinator: Coordinator, rounds: Rounds, round: Round) -> None:
    # Each step of a masked sum waits for all of its silos, so their tasks share one exchange.
    exchange = asyncio.create_task(rounds.train(round))

    async def upload(silo: str) -> str | None:
        await asyncio.shield(exchange)
        return f"{round.title} of {silo}" if silo in round.silos else None

    try:
        coordinator.tasks += len(rounds.progress.silos)
        tasks = (train(round.title, silo, upload) for silo in rounds.progress.silos)
        handles = await asyncio.gather(*tasks, return_exceptions=True)
        await exchange
    finally:
        exchange.cancel()
    coordinator.tasks += 1
    await aggregate(round.title, handles, lambda: rounds.aggregate(round))


@flow(name=FLOW_NAME, persist_result=False, validate_parameters=False)
async def study_flow(study: str) -> Any:
    coordinator = COORDINATOR.get()
    await coordinator.begin()
    for place in range(len(coordinator.plan.procedures)):
        rounds = coordinator.rounds(place)
        try:
            async with coordinator.turn(place):
                rounds.begin()
                while rounds.driver.fit is None:
                    await _round(coordinator, rounds, rounds.next())
        except CosiloError as error:
            coordinator.give_up(rounds, error)
        else:
            await coordinator.conclude(rounds)
        if coordinator.skipped:
            return Completed(name="Skipped", message=coordinator.skipped)
    await coordinator.register()
    return None
