"""A run's own process: it opens the run in MLflow and Prefect, runs the flow, and closes both."""

import asyncio
import dataclasses
import gc
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from uuid import UUID

import uvloop
from filelock import Timeout

from ..core.allocator import keep_freed_memory
from ..core.atomic import write_atomically
from ..core.disk import cannot_write, disk_fault, in_words
from ..core.errors import CosiloError
from ..learning.method.study import Study
from ..registry.store import LOADING, Store
from ..registry.tracking import Tracker, warm_up
from .hub.control import Control
from .prefect.api import ENDED, Prefect, PrefectServer
from .prefect.client import load_prefect
from .prefect.flow_run import FlowRun
from .run.brake import Brake
from .run.coordinator import Coordinator
from .run.members import proposal_for
from .run.order import Order
from .run.reconcile import STATES, close, close_dead_runs
from .run.rounds import Unanswerable
from .state.events import Events, Finished, Note, Started, Stopped
from .state.home import Home
from .state.runs import KEPT_DAYS, Run, find_run

# What a run would otherwise load only as it needs it.
_LATER = (
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "prefect.flow_engine",
    "prefect.task_engine",
    "prefect.events.worker",
)


def load(home: Home, server: PrefectServer) -> None:
    """Imports all that a run needs. The warm worker does it once, before it forks."""
    with LOADING:
        load_prefect(home, server)
        for module in ("mlflow", "cosilo.flows.study_flow", *_LATER):
            import_module(module)
    warm_up()
    gc.freeze()


class Job:
    def __init__(self, order: Order, events: Events) -> None:
        self._order, self._events = order, events
        self._home, self._study = Home(Path(order.home)), Study.model_validate_json(order.study)
        self._store, self._prefect = Store(self._home.path), Prefect(order.prefect)
        self._brake = Brake()
        self._shown: FlowRun | None = None

    def main(self) -> None:
        load(self._home, self._order.prefect)  # which overlaps the start of Prefect's server
        self._store.client()
        self._flow_id = self._prefect.flow_id()
        uvloop.run(self._await_rehearsal())
        close_dead_runs(self._home, self._prefect, self._store)
        with ExitStack() as locks:
            turn = self._home.lock(f"study-{self._study.name}")
            try:
                locks.enter_context(turn.acquire(timeout=0))
            except Timeout:
                text = f"Waiting for another run of {self._study.name} to end."
                self._events.send(Note(text=text))
                locks.enter_context(turn)
            signal.signal(signal.SIGINT, lambda *_: self._brake.pull())
            run, tracker = self._open(locks)
            if tracker is not None:
                self._events.keep_in(run.folder(self._home))
                uvloop.run(self._coordinate(run, tracker))
        self._events.send(Finished(run_id=run.id))

    async def _await_rehearsal(self) -> None:
        if self._order.silos:
            async with Control(Path(self._order.hub)) as control:
                await control.all_online(set(self._order.silos))

    def _open(self, locks: ExitStack) -> tuple[Run, Tracker | None]:
        order, home, study = self._order, self._home, self._study
        if order.resume:
            locks.enter_context(home.lock(find_run(home, order.resume.run).lock_name))
            run = find_run(home, order.resume.run)
            if run.status == "finished":
                return run, None
            if run.cancelled_since(order.resume.asked):
                raise CosiloError(run.reason)
            if not run.resumable or run.has_expired(home):
                raise CosiloError(
                    f"Run {run.id} cannot be resumed: it was refused or skipped, its analysis "
                    f"failed, or it stopped over {KEPT_DAYS} days ago. Run the study afresh."
                )
            by_button = order.flow_run is not None
            state = run.flow_run and self._prefect.state(run.flow_run)
            if run.flow_run and state and run.status == "paused":
                order.flow_run = run.flow_run
                if state in ("PAUSED", "SCHEDULED", "RUNNING") or not by_button:
                    self._prefect.set_state(run.flow_run, "PENDING")
            elif run.flow_run and state not in ENDED and not by_button:
                self._prefect.close_run(run.flow_run, "CRASHED", "Resumed in another flow run.")
            run.status, run.reason, run.closed = "running", "", False
            run.save(home)
            return run, Tracker.resume(self._store, run.id)
        silos = list(study.silos or ())
        with suppress(CosiloError):  # the flow will meet that again, and put it on record
            silos = list(proposal_for(Path(order.hub), study).members)
        tracker = Tracker.start(self._store, study, silos, order.analyst)
        run = Run(
            id=tracker.run_id,
            name=study.name,
            study=order.study,
            silos_folder=order.silos_folder,
            registers=order.registers,
            analyst=order.analyst,
            scheduled=order.flow_run is not None,
            flow_run=order.flow_run,
        )
        locks.enter_context(home.lock(run.lock_name))
        run.save(home)
        return run, tracker

    def _flow_run(self, run: Run) -> str:
        if given := self._order.flow_run:
            self._prefect.call("PATCH", f"/flow_runs/{given}", {"name": run.title})
            return given
        made = {
            "flow_id": self._flow_id,
            "name": run.title,
            "parameters": {"study": run.name},
            "tags": [run.name],
            "state": {"type": "PENDING", "name": "Pending"},
        }
        return str(self._prefect.call("POST", "/flow_runs/", made)["id"])

    def _link(self, run: Run, tracker: Tracker, flow_run: str) -> None:
        tracker.link(flow_run, self._order.prefect.run_url(flow_run))
        url = self._store.run_url(self._order.mlflow_url, tracker.experiment_id, run.id)
        link = {"type": "markdown", "flow_run_id": flow_run, "key": "mlflow-run"}
        text = f"[This run in MLflow]({url})"
        self._prefect.call("POST", "/artifacts/", link | {"data": text, "description": text})
        self._events.send(Started(run_id=run.id))

    async def _run_flow(self, run: Run, tracker: Tracker, coordinator: Coordinator) -> None:
        from prefect.client.orchestration import get_client
        from prefect.flow_engine import run_flow_async

        from .study_flow import COORDINATOR, study_flow

        run.flow_run = id = self._flow_run(run)
        run.save(self._home)
        self._shown = FlowRun(self._prefect, id)
        self._events.listener, self._brake.asked = self._shown.hear, self._shown.asked
        self._link(run, tracker, id)
        if self._order.flow_run:  # it may have those of earlier attempts
            coordinator.tasks = self._prefect.ended_tasks(id)
        coordinator.prefect_url = self._order.prefect.run_url(id)
        COORDINATOR.set(coordinator)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, self._brake.pull)
        await self._brake.look()
        if not self._brake.reason:
            async with get_client() as client:
                found = await client.read_flow_run(UUID(id))
            await run_flow_async(study_flow, found, {"study": run.name})

    async def _settle(
        self, run: Run, coordinator: Coordinator, error: BaseException | None
    ) -> None:
        """What the run did decides how it ended, whatever Prefect made of a button."""
        if not self._brake.has_begun:
            await self._brake.look()
        if summary := coordinator.summary:
            content = json.dumps(dataclasses.asdict(summary)).encode()
            write_atomically(self._home.result(run.id), content)
            failed = ", ".join(name for name, part in summary.analyses.items() if part.failure)
            run.status, run.reason = "finished", failed and f"Without a result: {failed}."
            run.resumable = False
        elif coordinator.skipped:
            run.status, run.reason, run.resumable = "skipped", coordinator.skipped, False
        elif isinstance(error, Exception) and (self._brake.has_begun or not self._brake.reason):
            run.stop("failed", _reason(error, self._home.path))
            run.resumable = not isinstance(error, Unanswerable)
        else:  # Prefect's own watch may have seen a pause first
            run.stop(self._brake.reason or "paused")

    async def _coordinate(self, run: Run, tracker: Tracker) -> None:
        from prefect.exceptions import PrefectSignal

        home, store, error = self._home, self._store, None
        async with Control(Path(self._order.hub)) as control:
            coordinator = Coordinator(home, run, control, store, tracker, self._events, self._brake)
            try:
                await self._run_flow(run, tracker, coordinator)
            except (Exception, PrefectSignal) as raised:
                error = raised
            await self._settle(run, coordinator, error)
            run.save(home)
            await coordinator.leave()
        with suppress(Exception):  # if a server is away, a later command closes the run there
            if run.status != "finished":
                tracker.stop(run.reason, STATES[run.status][1])
            if self._shown:
                done = f"Finished. {run.reason}".strip()
                ending = Note(text=done) if run.status == "finished" else Stopped(reason=run.reason)
                self._shown.hear(ending)
                self._shown.send_log()
            await asyncio.to_thread(_drain_events)
            if run.flow_run and (self._order.prefect.temporary or run.status != "finished"):
                self._prefect.wait_for_tasks(run.flow_run, coordinator.tasks)
            close(home, run, self._prefect, store)
        if run.status != "finished":
            raise CosiloError(run.reason)


def _drain_events() -> None:
    from prefect.events.worker import EventsWorker

    EventsWorker.drain_all(timeout=30)


def _reason(error: BaseException, home: Path | None) -> str:
    if isinstance(error, CosiloError):
        return str(error)
    traceback.print_exception(error)
    if fault := (home and cannot_write(home)) or (disk_fault(error) and in_words(error)):
        return f"The coordinator cannot store the run. {fault}"
    first_line = str(error).partition("\n")[0]
    return (
        f"The run failed unexpectedly, with {type(error).__name__}: {first_line}. "
        "See logs/run.log in cosilo's home folder."
    )


def main(file: Path, read: Callable[[str], Study] | None = None) -> None:
    """Waits for an order in `file`, and carries it out. A warm worker can `read` a study's file."""
    events = Events(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # stray output goes to the log
    keep_freed_memory()
    home = None
    try:
        with LOADING:
            import_module("mlflow")
        while not file.exists():
            time.sleep(0.002)
        order = Order.model_validate_json(file.read_bytes())
        file.unlink()  # it holds a password, and its sender may be killed
        home = Path(order.home)
        if read and order.study_file:
            order.study = read(order.study_file).model_dump_json()
        Job(order, events).main()
    except KeyboardInterrupt:
        events.send(Stopped(reason="The run was cancelled before it began."))
    except Exception as error:
        events.send(Stopped(reason=_reason(error, home)))
    os._exit(0)  # all is flushed; unloading Prefect and MLflow would take a second


if __name__ == "__main__":
    main(Path(sys.argv[1]))
