"""Registering a run's model as a version that records where it came from."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from ..learning.model import Model
from ..learning.summary import AnalysisSummary, RunSummary
from . import package
from .layout import part
from .models import model_uri, registered
from .promotion import Comparison, promote
from .store import Store
from .text import key, markdown

NO_GUARANTEE = "No differential privacy: the coordinator saw only sums over the silos."


def register(
    store: Store, summary: RunSummary, name: str, model: Model, compared: Comparison | None
) -> AnalysisSummary:
    """Registers and promotes `model`, or takes up a try that was cut short."""
    client, run_id = store.client(), summary.run_id
    run, analysis = client.get_run(run_id), summary.analyses[name]
    study = json.loads(summary.study)
    found = [v for v in client.search_model_versions(f"run_id = '{run_id}'") if v.name == name]
    if found:
        version = found[0]
    else:
        path = f"models/{part(summary, name)}" if part(summary, name) else "model"
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "model")
            package.save(model, folder)
            (folder / "study.json").write_text(summary.study, "utf-8")
            client.log_artifacts(run_id, str(folder), path)
        spent = summary.privacy or {}
        guarantee = summary.guarantee or NO_GUARANTEE
        tags = {
            "study": study["name"],
            "kind": analysis.kind,
            "silos": ", ".join(summary.silos),
            "privacy": ", ".join(f"{k} {v:g}" for k, v in spent.items()) or "none",
            "guarantee": guarantee,
        }
        tags |= {
            key(k): f"{v:.6g}" for k, v in analysis.outcome.metrics.items() if k == score(model)
        }
        tags |= {k: v for k, v in run.data.tags.items() if k.startswith("prefect")}
        words = f"Fitted by {len(summary.silos)} silos in {analysis.rounds} rounds. {guarantee}"
        with store.lock():
            if registered(store, name) is None:
                client.create_registered_model(name, description=markdown(study.get("purpose", "")))
        source = f"{run.info.artifact_uri}/{path}"
        version = client.create_model_version(name, source, run_id, tags, None, markdown(words))
    promotion = version.tags.get("promotion")
    if promotion is None:
        compared = compared or Comparison(model.method.metric, None, None)
        with store.lock():
            promotion = promote(
                client, name, int(version.version), compared, analysis.outcome.metrics
            )
        client.set_model_version_tag(name, str(version.version), "promotion", promotion)
    return replace(analysis, model_uri=model_uri(name, version.version), promotion=promotion)


def score(model: Model) -> str:
    return f"test_{model.method.metric}"
