"""Inside `cosilo up`: starting the runs that are due, and carrying on those that stopped."""

import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from ..core import logs
from ..core.errors import CosiloError
from ..flows.prefect.api import Prefect
from ..flows.prefect.schedules import Scheduled, Schedules
from ..flows.run.order import Resume
from ..flows.run.reconcile import close, close_dead_runs, close_unborn, undo_late_buttons
from ..flows.state.events import Note
from ..flows.state.home import Home
from ..flows.state.runs import Run, all_runs, find_run
from ..learning.method.study import Study
from ..registry.store import Store
from .launch import launch

MAX_RESUMES = 3  # of a run that gets no further each time


class Scheduler:
    def __init__(self, home: Home, prefect: Prefect, tell: Callable[[str], None]) -> None:
        self._home, self._prefect, self._tell = home, prefect, tell
        self._schedules, self._store = Schedules(home, prefect), Store(home.path)
        self._running: dict[str, threading.Thread] = {}  # by study
        self._failures: dict[str, str] = {}  # by flow run: why it ended without a record
        self._looked = 0.0  # when the runs' records were last read

    def _busy(self, name: str) -> bool:
        ours = name in self._running and self._running[name].is_alive()
        return ours or self._home.is_locked(f"study-{name}")

    def tick(self) -> None:
        close_dead_runs(self._home, self._prefect, self._store)
        busy = {name for name in self._running if self._busy(name)}
        self._looked, runs = time.time(), all_runs(self._home)
        undo_late_buttons(self._prefect, [run for run in runs if run.name not in busy])
        for run in {run.name: run for run in runs}.values():  # each study's latest
            ours = run.scheduled or run.silos_folder is None
            if run.status == "interrupted" and ours and run.resumable and run.resumes < MAX_RESUMES:
                self._resume(run)
        for run in runs:
            if run.status == "paused" and not self._busy(run.name):
                self._follow_paused(run)
        for scheduled in self._schedules.all():
            self._serve(scheduled, [run for run in runs if run.name == scheduled.name])

    def _resume(self, seen: Run, flow_run: str | None = None) -> None:
        if self._busy(seen.name):
            return
        with suppress(Timeout), self._home.lock(seen.lock_name).acquire(timeout=0):
            if (run := find_run(self._home, seen.id)).status == seen.status:  # not cancelled since
                run.resumes += 1
                run.save(self._home)
                self._start(run, flow_run)

    def _follow_paused(self, run: Run) -> None:
        """Resume or cancel a paused run, once that button has been pressed in Prefect."""
        state = run.flow_run and self._prefect.state(run.flow_run)
        if state in ("SCHEDULED", "PENDING", "RUNNING") and run.resumes < MAX_RESUMES:
            self._resume(run, run.flow_run)
        elif state != "PAUSED":
            with suppress(Timeout), self._home.lock(run.lock_name).acquire(timeout=0):
                if (run := find_run(self._home, run.id)).status == "paused":
                    run.stop("cancelled")
                    close(self._home, run, self._prefect, self._store)

    def _serve(self, scheduled: Scheduled, runs: list[Run]) -> None:
        if self._schedules.status(scheduled) == "deleted":
            return
        begun = {run.flow_run: run for run in runs}
        due = self._schedules.due(scheduled)
        timed = [each for each in due if each["auto_scheduled"] and each["id"] not in begun]
        for overtaken in timed[:-1]:
            reason = "Skipped: a later run of this study was due before this one could start."
            self._prefect.set_state(overtaken["id"], "CANCELLED", reason)
            due.remove(overtaken)
        if self._busy(scheduled.name) or any(run.status in ("running", "paused") for run in runs):
            return
        orphans = self._schedules.flow_runs(scheduled, "PENDING", "RUNNING", "CANCELLING")
        for id in (orphan["id"] for orphan in orphans):
            if any(run.flow_run == id and not run.closed for run in all_runs(self._home)):
                return  # it began since `runs` were read, and the next tick closes it
            reason = self._failures.pop(id, "Its process died as it started.")
            close_unborn(self._home, self._prefect, self._store, scheduled, id, reason)
        earlier = begun.get(due[0]["id"]) if due else None  # if Retry was pressed
        if earlier and not earlier.closed:
            return  # it was Resume, and a cancel has followed, which the next tick tells Prefect
        if due and self._prefect.set_state(id := due[0]["id"], "PENDING", force=False):
            self._start(earlier if earlier and earlier.resumable else scheduled, id)

    def _start(self, what: Run | Scheduled, flow_run: str | None) -> None:
        name = what.name
        resume = Resume(run=what.id, asked=self._looked) if isinstance(what, Run) else None

        def run() -> None:
            step = f"resuming run {resume.run}" if resume else "starting a run"
            self._tell(f"{name}: {step}.")
            try:
                result = launch(
                    self._home,
                    lambda: Study.model_validate_json(what.study),
                    Path(what.silos_folder) if what.silos_folder else None,
                    lambda event: (
                        self._tell(f"{name}: {event.text}") if isinstance(event, Note) else None
                    ),
                    resume=resume,
                    flow_run=flow_run,
                    prefect=self._prefect.server,
                )
                self._tell(f"{name}: run {result.run_id} finished. {result.promotion or ''}")
            except Exception as error:
                if not isinstance(error, CosiloError):
                    logs.append(self._home.path / "logs" / "run.log", traceback.format_exc())
                self._tell(f"{name}: {error}")
                if flow_run and self._prefect.state(flow_run) == "PENDING":
                    self._failures[flow_run] = str(error)

        self._running[name] = threading.Thread(target=run, daemon=True)
        self._running[name].start()
