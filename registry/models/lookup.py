"""Finding a registered model, and reading it without running any of its code."""

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.errors import CosiloError
from ...core.settings import suggestion
from ...learning.model import Model
from ..store import Store
from .promotion import CHAMPION, LATEST_REAL

if TYPE_CHECKING:
    from mlflow.entities.model_registry import RegisteredModel

MODEL_FILE = "model.safetensors"
_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>[^/@]+)|@(?P<alias>[^/@]+))?/?")


def model_uri(name: str, version: int | str) -> str:
    return f"models:/{name}/{version}"


def load(store: Store, reference: str) -> tuple[Model, str]:
    """A model and its versioned URI. A plain name means the champion, or else the latest that
    is no rehearsal's, if there is one."""
    parts = _URI.fullmatch(f"models:/{reference.removeprefix('models:/')}")
    if parts is None:
        raise CosiloError(
            f"{reference!r} names no model. Give a study's name, models:/NAME/3 or "
            f"models:/NAME@{CHAMPION}."
        )
    name = parts["name"]
    entry = registered(store, name)
    if entry is None:
        known = [] if store.empty else store.client().search_registered_models(max_results=1000)
        names = [other.name for other in known]
        parts_of_study = [other for other in names if other.startswith(f"{name}.")]
        hint = suggestion(name, names) if names else "run a study first, with `cosilo run`"
        if parts_of_study:
            hint = f"choose one of the study's analyses: {', '.join(parts_of_study)}"
        raise CosiloError(f"No model is named {name!r}; {hint}")
    version = _version(entry, parts["version"], parts["alias"])
    return _read(store, name, version), model_uri(name, version)


def champion(store: Store, name: str) -> tuple[Model, int] | None:
    entry = registered(store, name)
    if entry is None or CHAMPION not in entry.aliases:
        return None
    version = int(entry.aliases[CHAMPION])
    return _read(store, name, version), version


def registered(store: Store, name: str) -> "RegisteredModel | None":
    if store.empty:
        return None
    client = store.client()
    from mlflow.exceptions import MlflowException

    try:
        return client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise


def _version(entry: "RegisteredModel", version: str | None, alias: str | None) -> int:
    name, aliases = entry.name, entry.aliases
    if alias is not None and alias != "latest":
        if alias not in aliases:
            hint = suggestion(alias, aliases) if aliases else f"use {model_uri(name, 'latest')}"
            raise CosiloError(f"Model {name!r} has no alias {alias!r}; {hint}")
        return int(aliases[alias])
    if version is None and alias is None and CHAMPION in aliases:
        return int(aliases[CHAMPION])
    if version is None and alias is None and LATEST_REAL in entry.tags:
        return int(entry.tags[LATEST_REAL])
    stages = {v.current_stage.lower(): int(v.version) for v in entry.latest_versions or []}
    if not stages:
        raise CosiloError(f"Model {name!r} has no versions; run its study again.")
    latest = max(stages.values())
    if version is None or version.lower() == "latest":
        return latest
    if version.lower() in stages:
        return stages[version.lower()]
    if not (re.fullmatch("[0-9]{1,9}", version) and 1 <= int(version) <= latest):
        hint = f"its latest is {latest}"
        if version in aliases:
            hint = f"did you mean models:/{name}@{version}?"
        raise CosiloError(f"Model {name!r} has no version {version!r}; {hint}")
    return int(version)


def _read(store: Store, name: str, version: int) -> Model:
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    uri = model_uri(name, version)
    try:
        source = store.client().get_model_version_download_uri(name, str(version))
        with tempfile.TemporaryDirectory() as folder:
            file = download_artifacts(
                f"{source}/{MODEL_FILE}",
                dst_path=folder,
                tracking_uri=store.uri,
                registry_uri=store.uri,
            )
            return Model.from_bytes(Path(file).read_bytes())
    except (MlflowException, OSError) as error:
        raise CosiloError(
            f"{uri} cannot be read: it was deleted, its files are missing, or cosilo did not make "
            f"it. Choose another version, or restore the files. ({error})"
        ) from None
