"""Cancelling a run from another process, as the button in Prefect does."""

import time
from collections.abc import Iterator
from contextlib import suppress

from filelock import Timeout

from ..core.errors import CosiloError
from ..flows.prefect.api import ENDED, Prefect, PrefectServer
from ..flows.state.home import Home
from ..flows.state.runs import Run, all_runs, find_run
from . import servers

_SECONDS = 120  # in which a run stops


def is_under_way(run: Run) -> bool:
    """Whether it is running, or may go on without being asked to."""
    return run.status in ("running", "paused") or (run.status == "interrupted" and run.resumable)


def _stop(home: Home, id: str) -> Run:
    give_up = time.monotonic() + _SECONDS
    while True:
        with suppress(Timeout), home.lock(find_run(home, id).lock_name).acquire(timeout=0.5):
            if is_under_way(run := find_run(home, id)):  # it has no process
                run.stop("cancelled")
                run.save(home)  # whoever next speaks to Prefect and MLflow tells them
            return run
        if not (servers.is_up(home) or PrefectServer.outside()) or time.monotonic() > give_up:
            raise CosiloError(f"Run {id} has not stopped. Press Ctrl-C where it was started.")
        if (run := find_run(home, id)).flow_run and run.status == "running":
            with servers.prefect_server(home) as server:
                if (prefect := Prefect(server)).state(run.flow_run) not in ("CANCELLING", *ENDED):
                    prefect.set_state(run.flow_run, "CANCELLING")


def cancel(home: Home, id: str) -> str:
    """Returns once the run has stopped."""
    if (
        not is_under_way(run := find_run(home, id))
        or (run := _stop(home, id)).status != "cancelled"
    ):
        raise CosiloError(f"Run {id} has already ended: {run.status}.")
    return id


def cancel_all_of(home: Home, analyst: str) -> Iterator[str]:
    for run in all_runs(home):
        ours = run.analyst == analyst and is_under_way(run)
        if ours and _stop(home, run.id).status == "cancelled":
            yield run.id
