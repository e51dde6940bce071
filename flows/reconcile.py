"""Closing runs whose process died, so that none stays "running" in Prefect or MLflow."""

from filelock import Timeout

from ..registry.store import Store
from .home import Home
from .prefect_api import Prefect
from .runs import Run, all_runs, find_run


def close_dead_runs(home: Home, prefect: Prefect, store: Store) -> list[Run]:
    closed = []
    for run in all_runs(home):
        if run.status != "running":
            continue
        try:
            with home.lock(run.lock_name).acquire(timeout=0):
                run = find_run(home, run.id)
                if run.status == "running":
                    _close(home, run, prefect, store)
                    closed.append(run)
        except Timeout:
            continue
    return closed


def _close(home: Home, run: Run, prefect: Prefect, store: Store) -> None:
    from mlflow.exceptions import MlflowException

    from ..registry.tracking import close_run

    run.status, run.reason = "interrupted", f"Its process died. Run `cosilo resume {run.id}`."
    if run.flow_run:
        prefect.close_run(run.flow_run, "CRASHED", run.reason)
    try:
        close_run(store, run.id, run.reason)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # it was in another store
            raise
    run.save(home)
