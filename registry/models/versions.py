"""Registering a run's model as a version that records where it came from."""

import json
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.errors import CosiloError
from ...learning.model import Model
from ..store import Store
from ..summary import AnalysisSummary, RunSummary, part
from ..text import markdown
from . import package
from .lookup import load, model_uri, registered
from .obstacles import obstacle
from .promotion import Comparison, promote

if TYPE_CHECKING:
    from mlflow.entities import LoggedModel, Run
    from mlflow.entities.model_registry import ModelVersion

_NO_GUARANTEE = "This run did not use differential privacy."


def spent(summary: RunSummary) -> str:
    return ", ".join(f"{name} {cost:g}" for name, cost in (summary.privacy or {}).items()) or "none"


def register(
    store: Store, summary: RunSummary, name: str, model: Model, compared: Comparison | None
) -> AnalysisSummary:
    """Registers and promotes `model`, or takes up a try that was cut short."""
    client, analysis = store.client(), summary.analyses[name]
    earlier = client.search_model_versions(f"run_id = '{summary.run_id}'")
    version = next((v for v in earlier if v.name == name), None)
    version = version or _new_version(store, summary, name, model)
    promotion = version.tags.get("promotion")
    if promotion is None:
        compared = compared or Comparison(model.method.metric, None, None)
        if compared.scores is None and compared.champion_version is not None:
            with suppress(CosiloError):  # it was deleted during the run
                champion, _ = load(store, model_uri(name, compared.champion_version))
                compared = replace(compared, obstacle=obstacle(champion, model))
        metrics = analysis.outcome.metrics
        with store.lock():
            promotion = promote(client, name, int(version.version), compared, metrics)
        client.set_model_version_tag(name, str(version.version), "promotion", promotion)
    return replace(analysis, model_uri=model_uri(name, version.version), promotion=promotion)


def _new_version(store: Store, summary: RunSummary, name: str, model: Model) -> "ModelVersion":
    client, study = store.client(), json.loads(summary.study)
    run = client.get_run(summary.run_id)
    logged = _logged(store, run, summary, name, model)
    with store.lock():
        if registered(store, name) is None:
            client.create_registered_model(name, description=markdown(study.get("purpose", "")))
    tags = {
        "study": study["name"],
        "silos": ", ".join(summary.silos),
        "privacy": spent(summary),
        "guarantee": summary.guarantee or _NO_GUARANTEE,
    } | {tag: value for tag, value in run.data.tags.items() if tag.startswith("prefect_")}
    words = markdown(f"Fitted by {tags['silos'][:1000]}. {tags['guarantee']}")
    version = client.create_model_version(
        name,
        logged.artifact_location,  # MLflow would look up a models:/ source in the global store
        summary.run_id,
        tags,
        description=words,
        model_id=logged.model_id,
    )
    link = json.dumps([{"name": name, "version": version.version}])
    client.set_logged_model_tags(logged.model_id, {"mlflow.modelVersions": link})
    return version


def _logged(
    store: Store, run: "Run", summary: RunSummary, name: str, model: Model
) -> "LoggedModel":
    from mlflow.entities import LoggedModelOutput

    client = store.client()
    logged = client.create_logged_model(
        run.info.experiment_id,
        part(summary, name).replace(".", "_") or "model",  # MLflow allows no dot here
        summary.run_id,
        params={"kind": summary.analyses[name].kind},
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        package.save(model, folder)
        (folder / "study.json").write_text(summary.study, "utf-8")
        client.log_model_artifacts(logged.model_id, str(folder))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(summary.run_id, [LoggedModelOutput(logged.model_id, 0)])
    return logged
