"""Starting a run with all that it needs, following it, and leaving no process behind."""

import json
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..core import notices
from ..core.atomic import write_atomically
from ..core.disk import cannot_write
from ..core.errors import CosiloError
from ..flows.prefect.api import PrefectServer
from ..flows.run.order import Order, Resume
from ..flows.state.events import EVENT, Event, Finished, Note, Started, Stopped
from ..flows.state.home import Home
from ..result import Result
from . import servers
from .processes import Child
from .warm import Forked

if TYPE_CHECKING:
    from ..learning.method.study import Study

_CLEAN_STOP_SECONDS = 15


def launch(
    home: Home,
    load: "Callable[[], Study]",
    silos: Path | None,
    on_event: Callable[[Event], None],
    *,
    resume: Resume | None = None,
    flow_run: str | None = None,
    prefect: PrefectServer | None = None,
    workers: int | None = None,
    registers: bool = True,
    analyst: str | None = None,
    study_file: Path | None = None,
) -> Result:
    """Run the study that `load` gives: on the hub, or as a rehearsal on the folder `silos`.

    A warm worker reads `study_file` itself, in less time than `load` takes to import.
    """
    with ExitStack() as stack:
        # The run's process takes longest to load, so it starts first and waits for its order.
        orders = None if silos else home.folder("orders")  # a service may have its own /tmp
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory("", "cosilo-", orders)))
        log = home.folder("logs") / "run.log"
        warm = Forked.ask(home, folder / "warm", log, study_file) if servers.is_up(home) else None
        file = folder / ("warm" if warm else "order")  # a worker that answers late must find none
        job = warm or Child("cosilo.flows.job", file, log=log, listens=True)
        stack.enter_context(job)
        study_file = study_file if warm and silos is None else None
        study = None if study_file else load()
        on_event = stack.enter_context(_announced(home, lambda: study or load(), resume, on_event))
        if silos is None:
            servers.require_hub(home)
        server = prefect or stack.enter_context(servers.prefect_server(home))
        staged = None
        if silos and study:
            from .rehearsal import rehearsal, silos_in, turn_to_spend

            configs = silos_in(silos, study)
            if study.privacy:
                stack.enter_context(turn_to_spend(configs))
            staged = stack.enter_context(rehearsal(configs, workers))
        order = Order(
            home=str(home.path),
            hub=str(staged.hub if staged else home.hub),
            prefect=server,
            mlflow_url=servers.mlflow_url(home),
            study=study.model_dump_json() if study else "",
            study_file=study_file and str(study_file),
            silos_folder=str(silos.absolute()) if silos else None,
            silos=sorted(staged.names) if staged else [],
            resume=resume,
            flow_run=flow_run,
            registers=registers,
            analyst=analyst,
        )
        write_atomically(file, order.model_dump_json().encode())
        stack.callback(job.kill)  # before the servers that it talks to
        run_id = _follow(home, job, on_event, staged.check if staged else lambda: None)
    return Result.from_summary(json.loads(home.result(run_id).read_bytes()))


@contextmanager
def _announced(
    home: Home,
    load: "Callable[[], Study]",
    resume: Resume | None,
    on_event: Callable[[Event], None],
) -> Iterator[Callable[[Event], None]]:
    """Sends a notice of how the run ended, even if its process died or never began."""
    ids: list[str] = []

    def hear(event: Event) -> None:
        ids.extend([event.run_id] if isinstance(event, Started) else [])
        on_event(event)

    wanted = notices.recipients()
    try:
        yield hear
    finally:
        if wanted and resume and not ids and _was_overtaken(home, resume):
            ids.append(resume.run)
        if wanted and (ids or sys.exception()) and (ending := _ending(home, load, ids)):
            body = f"See `cosilo status`{''.join(f' for run {id}' for id in ids)}."
            if fault := notices.notify("a run of {} has ended: {}".format(*ending), body):
                on_event(Note(text=fault))


def _was_overtaken(home: Home, resume: Resume) -> bool:
    from ..flows.state.runs import find_run

    with suppress(CosiloError):
        return find_run(home, resume.run).cancelled_since(resume.asked)
    return False


def _ending(home: Home, load: "Callable[[], Study]", ids: list[str]) -> tuple[str, str] | None:
    """The study's name and the run's status. A study that cannot be read has had no run."""
    from ..flows.state.runs import find_run

    with suppress(CosiloError, IndexError):
        run = find_run(home, ids[0])
        return run.name, run.status.replace("running", "interrupted")
    with suppress(CosiloError):
        return load().name, "failed"
    return None


def _events(job: Child | Forked, check: Callable[[], None]) -> Iterator[Event]:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        with suppress(OSError), job.output as stream:
            for line in stream:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            line = lines.get(timeout=0.5)
        except queue.Empty:
            check()
            continue
        if not line.endswith(b"\n"):
            return
        yield EVENT.validate_json(line)


def _follow(
    home: Home, job: Child | Forked, on_event: Callable[[Event], None], check: Callable[[], None]
) -> str:
    run_id = None
    try:
        for event in _events(job, check):
            if isinstance(event, Finished):
                return event.run_id
            if isinstance(event, Stopped):
                raise CosiloError(event.reason)
            if isinstance(event, Started):
                run_id = event.run_id
            on_event(event)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and run_id:
            on_event(Note(text=f"Stopping. To carry on, run `cosilo resume {run_id}`."))
        job.interrupt()  # so that it closes the run in Prefect and MLflow
        give_up = time.monotonic() + _CLEAN_STOP_SECONDS
        while job.alive and time.monotonic() < give_up:
            time.sleep(0.02)
        raise
    remedy = f"Carry on with `cosilo resume {run_id}`" if run_id else f"See {job.log}"
    cause = cannot_write(home.path) or ""
    raise CosiloError(" ".join(filter(None, ["The run's process died.", cause, f"{remedy}."])))
