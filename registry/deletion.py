"""Deleting runs from MLflow, with their models and files."""

import shutil
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit
from uuid import uuid4

from ..core.errors import CosiloError
from .batches import chunks
from .candidates import candidates_of
from .models.promotion import LATEST_REAL
from .store import Store


def in_use(store: Store, started_from: Collection[str]) -> set[str]:
    """The runs whose model has an alias or a stage, is the latest, or is a listed NAME/VERSION."""
    client, runs, token = store.client(), set(), None
    while True:
        page = client.search_registered_models(page_token=token)
        for model in page:
            numbers = {*model.aliases.values(), *(v.version for v in model.latest_versions or ())}
            wanted = {*map(str, numbers), model.tags.get(LATEST_REAL)}
            runs |= {
                version.run_id or ""
                for version in client.search_model_versions(f"name = '{model.name}'")
                if str(version.version) in wanted
                or version.current_stage not in ("None", "Archived")
                or f"{model.name}/{version.version}" in started_from
            }
        if not (token := page.token):
            return runs


def delete_runs(store: Store, run_ids: list[str]) -> None:
    """An outside store's trash is left for its own `mlflow gc`, since others may share it."""
    from mlflow.exceptions import MlflowException

    client = store.client()
    for batch in chunks(run_ids, 200):
        runs, models, places = [], [], []
        for run_id in batch:
            try:
                run = client.get_run(run_id)
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                continue
            for version in client.search_model_versions(f"run_id = '{run_id}'"):
                client.delete_model_version(version.name, str(version.version))
            for output in run.outputs.model_outputs if run.outputs else ():
                with suppress(MlflowException):  # an earlier try deleted it
                    places.append(client.get_logged_model(output.model_id).artifact_location)
                    client.delete_logged_model(output.model_id)
                    models.append(output.model_id)
            for each in (*candidates_of(store, run.info.experiment_id, run_id), run):
                if each.info.lifecycle_stage == "active":
                    client.delete_run(each.info.run_id)
                runs.append(each.info.run_id)
                places.append(each.info.artifact_uri)
        if runs and not store.outside:
            # MLflow leaves their folders, and with a % in the path their files too.
            for folder in (Path(unquote(urlsplit(uri).path)).parent for uri in places):
                if store.artifacts in folder.parents[1:]:
                    shutil.rmtree(folder, ignore_errors=True)
            _purge(store, runs, models)
            store.drop_leftovers()


def _purge(store: Store, run_ids: list[str], model_ids: list[str]) -> None:
    """Given no experiment or no model, `mlflow gc` purges all that users have put in the trash.

    So it is given an empty one of each.
    """
    client = store.client()
    name = f"pruning-{uuid4().hex}"
    experiment = client.create_experiment(name, (store.artifacts / name).as_uri())
    client.delete_logged_model(model := client.create_logged_model(experiment).model_id)
    client.delete_experiment(experiment)
    options = {
        "backend-store-uri": store.uri,
        "tracking-uri": store.uri,
        "experiment-ids": experiment,
        "run-ids": ",".join(run_ids),
        "logged-model-ids": ",".join([model, *model_ids]),
    }
    command = [sys.executable, "-P", "-m", "mlflow", "gc"]
    command += [f"--{name}={value}" for name, value in options.items()]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise CosiloError(f"`mlflow gc` could not delete the runs' files: {cause}")
