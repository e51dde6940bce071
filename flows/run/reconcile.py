"""Closing runs whose process died, and deleting checkpoints that have expired."""

from contextlib import suppress

from filelock import Timeout

from ...registry.store import Store
from ..prefect.api import Prefect
from ..state.home import Home
from ..state.runs import Run, all_runs, find_run


def close_dead_runs(home: Home, prefect: Prefect, store: Store) -> None:
    for seen in all_runs(home):
        if not seen.closed or (seen.status != "finished" and seen.has_expired(home)):
            with suppress(Timeout), home.lock(seen.lock_name).acquire(timeout=0):
                if (run := find_run(home, seen.id)).has_expired(home) or not run.resumable:
                    run.resumable = False
                    run.discard(home)
                close(home, run, prefect, store)


def close(home: Home, run: Run, prefect: Prefect, store: Store) -> None:
    """Tell Prefect and MLflow how a run ended. The caller holds its lock."""
    from mlflow.exceptions import MlflowException

    from ...registry.tracking import close_run

    if run.status == "running":
        run.status, run.reason = "interrupted", f"Its process died. Run `cosilo resume {run.id}`."
    if run.status == "skipped":
        close_run(store, run.id, run.reason, "FINISHED")
    elif run.status != "finished" and not run.closed:
        state = {"interrupted": "CRASHED", "cancelled": "CANCELLED"}.get(run.status, "FAILED")
        if run.flow_run:
            if run.status == "cancelled":  # Prefect takes a cancelled coroutine for a crash
                prefect.set_state(run.flow_run, state, run.reason)
            prefect.close_run(run.flow_run, state, run.reason)
        try:
            close_run(store, run.id, run.reason, "KILLED" if state == "CANCELLED" else "FAILED")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # it was in another store
                raise
    run.closed = True
    run.save(home)
