"""Inside `cosilo up`: starting the runs that are due, and carrying on those that died."""

import threading
from collections.abc import Callable
from pathlib import Path

from ..core.errors import CosiloError
from ..flows.prefect.api import Prefect
from ..flows.prefect.schedules import Scheduled, Schedules
from ..flows.run.reconcile import close_dead_runs
from ..flows.state.home import Home
from ..flows.state.runs import Run, all_runs
from ..learning.method.study import Study
from ..registry.store import Store
from .launch import launch

MAX_RESUMES = 3  # of a run that gets no further each time


class Scheduler:
    def __init__(self, home: Home, prefect: Prefect, tell: Callable[[str], None]) -> None:
        self._home, self._prefect, self._tell = home, prefect, tell
        self._schedules, self._store = Schedules(home, prefect), Store(home.path)
        self._running: dict[str, threading.Thread] = {}  # by study

    def _busy(self, name: str) -> bool:
        ours = name in self._running and self._running[name].is_alive()
        return ours or self._home.is_locked(f"study-{name}")

    def tick(self) -> None:
        close_dead_runs(self._home, self._prefect, self._store)
        for run in {run.name: run for run in all_runs(self._home)}.values():  # each study's latest
            ours = run.scheduled or run.silos_folder is None
            if run.status == "interrupted" and ours and run.resumable and run.resumes < MAX_RESUMES:
                self._resume(run)
        for scheduled in self._schedules.all():
            self._serve(scheduled)

    def _resume(self, run: Run) -> None:
        if not self._busy(run.name):
            run.resumes += 1
            run.save(self._home)
            self._start(run.name, run.study, run.silos_folder, resume=run.id)

    def _serve(self, scheduled: Scheduled) -> None:
        due = self._schedules.due(scheduled)
        timed = [flow_run for flow_run in due if flow_run["auto_scheduled"]]
        for overtaken in timed[:-1]:
            reason = "Skipped: a later run of this study was due before this one could start."
            self._prefect.set_state(overtaken["id"], "CANCELLED", reason)
            due.remove(overtaken)
        if self._busy(scheduled.name):
            return
        for orphan in self._schedules.flow_runs(scheduled, "PENDING", "RUNNING", "CANCELLING"):
            self._prefect.close_run(orphan["id"], "CRASHED", "Its process died as it started.")
        if due and self._prefect.set_state(due[0]["id"], "PENDING", force=False):
            self._start(scheduled.name, scheduled.study, scheduled.silos_folder, due[0]["id"])

    def _start(
        self,
        name: str,
        study: str,
        silos: str | None,
        flow_run: str | None = None,
        resume: str | None = None,
    ) -> None:
        def run() -> None:
            self._tell(f"{name}: resuming run {resume}." if resume else f"{name}: starting a run.")
            try:
                result = launch(
                    self._home,
                    lambda: Study.model_validate_json(study),
                    Path(silos) if silos else None,
                    lambda _: None,
                    resume=resume,
                    flow_run=flow_run,
                    prefect=self._prefect.server,
                )
                self._tell(f"{name}: run {result.run_id} finished. {result.promotion or ''}")
            except CosiloError as error:
                self._tell(f"{name}: {error}")
                if flow_run and self._prefect.state(flow_run) == "PENDING":
                    self._prefect.set_state(flow_run, "FAILED", str(error))

        self._running[name] = threading.Thread(target=run, daemon=True)
        self._running[name].start()
