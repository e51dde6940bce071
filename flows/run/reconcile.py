"""Making Prefect and MLflow agree with each run's record, and deleting expired checkpoints."""

from contextlib import suppress

from filelock import Timeout

from ...learning.method.study import Study
from ...registry.store import Store
from ..prefect.api import FLOW_NAME, Prefect
from ..prefect.schedules import Scheduled
from ..state.home import Home
from ..state.runs import KEPT_DAYS, Run, Status, all_runs, find_run

# In Prefect, and in MLflow, which has no word for a pause.
STATES: dict[Status, tuple[str, str]] = {
    "finished": ("COMPLETED", "FINISHED"),
    "skipped": ("COMPLETED", "FINISHED"),
    "failed": ("FAILED", "FAILED"),
    "interrupted": ("CRASHED", "FAILED"),
    "cancelled": ("CANCELLED", "KILLED"),
    "paused": ("PAUSED", "SCHEDULED"),
}
_TOO_LATE = "The run had finished before it could be stopped."


def close_dead_runs(home: Home, prefect: Prefect, store: Store) -> None:
    for seen in all_runs(home):
        if not seen.closed or (seen.status != "finished" and seen.has_expired(home)):
            with suppress(Timeout), home.lock(seen.lock_name).acquire(timeout=0):
                if (run := find_run(home, seen.id)).has_expired(home) or not run.resumable:
                    run.resumable = False
                    run.discard(home)
                    if run.status == "paused":
                        run.stop("cancelled", f"It was paused for over {KEPT_DAYS} days.")
                close(home, run, prefect, store)


def close(home: Home, run: Run, prefect: Prefect, store: Store) -> None:
    """Tell Prefect and MLflow how a run ended. The caller holds its lock."""
    from mlflow.exceptions import MlflowException

    from ...registry.tracking import close_run

    if run.status == "running":  # a button may have been pressed since its process died
        pressed: dict[str | None, Status] = {"CANCELLING": "cancelled", "PAUSED": "paused"}
        run.stop(pressed.get(run.flow_run and prefect.state(run.flow_run), "interrupted"))
    in_prefect, in_mlflow = STATES[run.status]
    if run.flow_run and not run.closed:
        prefect.close_run(run.flow_run, in_prefect, run.reason or _TOO_LATE)
    try:
        if run.status != "finished" and not run.closed:
            close_run(store, run.id, run.reason, in_mlflow)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # it was in another store
            raise
    run.closed = True
    run.save(home)


def undo_late_buttons(prefect: Prefect, runs: list[Run]) -> None:
    """From a page that is out of date, Cancel and Pause reach even a run that has ended."""
    ended = {run.flow_run: run for run in runs}
    pressed = {"name": {"any_": ["Cancelling", "Paused", "Suspended", "Resuming"]}}
    query = {"flows": {"name": {"any_": [FLOW_NAME]}}, "flow_runs": {"state": pressed}}
    for flow_run in prefect.call("POST", "/flow_runs/filter", query):
        if (run := ended.get(flow_run["id"])) and run.closed and run.status != "paused":
            prefect.set_state(flow_run["id"], STATES[run.status][0], run.reason or _TOO_LATE)


def close_unborn(
    home: Home, prefect: Prefect, store: Store, scheduled: Scheduled, flow_run: str, reason: str
) -> None:
    """Put on record a scheduled run that ended before it had one."""
    from ...registry.tracking import Tracker

    study = Study.model_validate_json(scheduled.study)
    status: Status = "failed"
    if prefect.state(flow_run) in ("CANCELLING", "CANCELLED"):
        status, reason = "cancelled", "The run was cancelled before it began."
    prefect.close_run(flow_run, STATES[status][0], reason)
    tracker = Tracker.start(store, study, list(study.silos or ()))
    tracker.link(flow_run, prefect.server.run_url(flow_run))
    tracker.stop(reason, STATES[status][1])
    run = Run(
        id=tracker.run_id,
        name=study.name,
        study=scheduled.study,
        silos_folder=scheduled.silos_folder,
        scheduled=True,
        flow_run=flow_run,
        status=status,
        reason=reason,
        resumable=False,
        closed=True,
    )
    run.save(home)
    prefect.call("PATCH", f"/flow_runs/{flow_run}", {"name": run.title})
