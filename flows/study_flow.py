"""The Prefect flow of a study: each round is one task a silo and one aggregate task."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed

from .conduct import Conductor
from .prefect_api import FLOW_NAME
from .rounds import Round, Rounds

# Prefect stores a flow's parameters, so the run itself is handed over beside them.
CONDUCTOR: ContextVar[Conductor] = ContextVar("conductor")


@task(name="train", cache_policy=NO_CACHE, persist_result=False, task_run_name="{title} · {silo}")
async def train(title: str, silo: str, upload: Callable[[str], Awaitable[str | None]]) -> Any:
    """Have a silo's agent train, and return a handle to its masked update."""
    handle = await upload(silo)
    return handle or Completed(name="Absent", message="Away, or not sampled in this round.")


@task(name="aggregate", cache_policy=NO_CACHE, persist_result=False, task_run_name="{title} · sum")
async def aggregate(title: str, handles: list[Any], average: Callable[[], Awaitable[None]]) -> None:
    """Unmask the total, advance the model, checkpoint it and log its metrics."""
    await average()


async def _round(conductor: Conductor, name: str, rounds: Rounds, round: Round) -> None:
    # Each step of a masked sum waits for all of its silos, so their tasks share one exchange.
    exchange = asyncio.create_task(rounds.train(round))

    async def upload(silo: str) -> str | None:
        await asyncio.shield(exchange)
        return f"{round.title} of {silo}" if silo in round.silos else None

    async def average() -> None:
        await rounds.aggregate(round)
        conductor.log(name, round)

    try:
        conductor.tasks += len(rounds.progress.silos)
        tasks = (train(round.title, silo, upload) for silo in rounds.progress.silos)
        handles = await asyncio.gather(*tasks, return_exceptions=True)
        await exchange
    finally:
        exchange.cancel()
    conductor.tasks += 1
    await aggregate(round.title, handles, average)


@flow(name=FLOW_NAME, persist_result=False, validate_parameters=False)
async def study_flow(study: str) -> None:
    conductor = CONDUCTOR.get()
    await conductor.begin()
    for name in conductor.plan.names:
        rounds = conductor.rounds(name)
        while not rounds.course.done:
            await _round(conductor, name, rounds, rounds.next())
        await conductor.conclude(name, rounds)
    await conductor.register()
