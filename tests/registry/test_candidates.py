"""A search in MLflow."""

import json
from dataclasses import replace

from cosilo.learning.method import Outcome
from cosilo.registry.candidates import log_candidates


def test_each_candidate_is_one_nested_run_and_only_the_winner_a_version(store, trial, name):
    tracker, keys = trial.start(store, name), ("candidate", "model.ridge", "cv_auroc", "chosen")
    table = [dict(zip(keys, row, strict=True)) for row in [(1, 9, None, "no"), (2, 1, 0.7, "yes")]]
    summary = trial.summary(tracker, name, trial.outcome | Outcome(tables={"search": table}))
    study = json.loads(summary.study) | {"search": {"model": {"ridge": [9, 1]}}}
    summary = replace(summary, study=json.dumps(study))
    log_candidates(store, tracker.experiment_id, summary)  # as before a crash
    tracker.finish(summary, {name: trial.model}, {})
    client, parent = store.client(), f"tags.`mlflow.parentRunId` = '{tracker.run_id}'"
    nested = client.search_runs([tracker.experiment_id], parent, order_by=["run_name"])
    assert [
        (r.data.params, r.data.metrics, r.data.tags["chosen"], r.info.status) for r in nested
    ] == [
        ({"model.ridge": "9"}, {}, "no", "FINISHED"),
        ({"model.ridge": "1"}, {"cv_auroc": 0.7}, "yes", "FINISHED"),
    ]
    assert len(client.search_model_versions(f"name = '{name}'")) == 1
