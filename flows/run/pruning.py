"""Deleting old runs: from the home, from MLflow and from Prefect."""

import shutil
import time
from collections import defaultdict
from datetime import UTC, datetime

from ...learning.method.study import Study
from ...registry.deletion import delete_runs, in_use
from ...registry.store import Store
from ..prefect.api import FLOW_NAME, Prefect
from ..prefect.schedules import Scheduled
from ..state.home import Home
from ..state.runs import KEPT_DAYS, Run, all_runs


def _warm_starts(home: Home) -> set[str]:
    """The versions that scheduled studies begin from, as NAME/VERSION."""
    found = set()
    for scheduled in Scheduled.survey(home.folder("schedules"))[0]:
        for name, analysis in Study.model_validate_json(scheduled.study).parts().items():
            source = str(analysis.training.warm_start)
            found.add(f"{name}/{source}" if source.isdigit() else source.removeprefix("models:/"))
    return found


def old_runs(home: Home, store: Store, keep: int) -> list[Run]:
    """All but each study's latest, its latest result, and those that are still of use."""
    by_study = defaultdict(list)
    for run in all_runs(home):
        by_study[run.name, run.is_rehearsal].append(run)
    old = []
    for runs in by_study.values():
        result = [run for run in runs if run.status == "finished"][-1:]
        old += [run for run in runs[:-keep] if run.closed and run not in result]
    used = in_use(store, _warm_starts(home)) if old else set()
    recent = time.time() - KEPT_DAYS * 86400

    def may_go_on(run: Run) -> bool:
        stopped = run.status != "finished" and run.resumable
        return run.status == "paused" or (stopped and run.started > recent)

    return [run for run in old if run.id not in used and not may_go_on(run)]


def _delete_flow_runs(prefect: Prefect, which: object) -> None:
    query = {"flows": {"name": {"any_": [FLOW_NAME]}}, "flow_runs": which}
    while ids := [each["id"] for each in prefect.call("POST", "/flow_runs/filter", query)]:
        for id in ids:
            links = {"artifacts": {"flow_run_id": {"any_": [id]}}}
            for link in prefect.call("POST", "/artifacts/filter", links):
                prefect.call("DELETE", f"/artifacts/{link['id']}")
            prefect.call("DELETE", f"/flow_runs/{id}")


def prune(home: Home, prefect: Prefect, store: Store, runs: list[Run]) -> None:
    """The home's record goes last, so that a prune that was cut short can be made again."""
    delete_runs(store, [run.id for run in runs])
    for run in runs:
        _delete_flow_runs(prefect, {"name": {"any_": [run.title]}})
        # And those that were skipped before it, which never became runs.
        before = {"before_": datetime.fromtimestamp(run.started, UTC).isoformat()}
        skipped = {
            "tags": {"all_": [run.name, "auto-scheduled"]},
            "state": {"type": {"any_": ["CANCELLED"]}},
            "start_time": {"is_null_": True},
            "expected_start_time": before,
        }
        _delete_flow_runs(prefect, skipped)
        shutil.rmtree(run.folder(home))
        (home.folder("locks") / run.lock_name).unlink(missing_ok=True)
