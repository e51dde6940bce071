"""The candidates of a search, as runs that are nested in the study's."""

import time
from typing import TYPE_CHECKING

from ..core.results import SEARCH
from .store import Store
from .summary import RunSummary

if TYPE_CHECKING:
    from mlflow.entities import Run

_PARENT = "mlflow.parentRunId"


def candidates_of(store: Store, experiment_id: str, run_id: str) -> "list[Run]":
    from mlflow.entities import ViewType

    nested = f"tags.`{_PARENT}` = '{run_id}'"
    return store.client().search_runs([experiment_id], nested, ViewType.ALL)


def log_candidates(store: Store, experiment_id: str, summary: RunSummary) -> None:
    """Logs a nested run for each candidate. After a crash it can be called again."""
    from mlflow.entities import Metric, Param

    if not summary.searched:
        return
    client, (analysis,) = store.client(), summary.analyses.values()
    found = candidates_of(store, experiment_id, summary.run_id)
    earlier = {run.info.run_name: run for run in found}
    for row in analysis.outcome.tables[SEARCH]:
        name, tags = f"candidate {row['candidate']}", {_PARENT: summary.run_id}
        tags["chosen"] = str(row["chosen"])
        run = earlier.get(name) or client.create_run(experiment_id, tags=tags, run_name=name)
        if (run.info.status, run.info.lifecycle_stage) == ("RUNNING", "active"):
            now = int(1000 * time.time())
            params = [Param(key, str(value)) for key, value in row.items() if "." in key]
            scores = [
                Metric(k, v, now, 0)
                for k, v in row.items()
                if isinstance(v, float) and k[:3] == "cv_"
            ]
            client.log_batch(run.info.run_id, scores, params, synchronous=True)
            client.set_terminated(run.info.run_id)
