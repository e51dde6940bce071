"""A model as an MLflow pyfunc that runs where cosilo is not installed."""

import io
import json
import platform
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, packages_distributions
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import ZipFile, ZipInfo

import polars as pl

from ... import core, learning, privacy
from ...core.images import blank_picture
from ...learning.cells.columns import Column
from ...learning.model import FORMAT, Model
from ...learning.predict import inputs, predict
from .lookup import MODEL_FILE

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

_CORE = ("mlflow", "numpy", "pandas", "polars", "pyarrow", "pydantic", "scipy")


@cache
def _pinned(requirement: str) -> str:
    try:
        installed = distribution(requirement)
    except PackageNotFoundError:  # it states its own version, or only the silos have it
        return requirement
    # A local label, such as torch's "+cpu", is on no index.
    return f"{installed.name}=={installed.version.partition('+')[0]}"


def _located(name: str) -> str:
    """A package that came from a folder or URL (PEP 610). On an index, its name may be anyone's."""
    origin = json.loads(distribution(name).read_text("direct_url.json") or "null")
    if origin is None:
        return _pinned(name)
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    within = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    return f"{name} @ {url}{within}"


def _is_ours(model: Model) -> bool:
    is_built_in = type(model.method).__module__.startswith(f"{learning.__name__}.")
    return is_built_in and model.analysis.model.kind != "recipe"


def _requirements(model: Model) -> list[str]:
    own = [] if _is_ours(model) else ["cosilo"]
    if (code := model.analysis.model.code()) is not None:
        own += packages_distributions().get(code, [])
    public = {*_CORE, *model.method.requirements} - {*own}
    return sorted({*map(_pinned, public), *map(_located, own)})


def _example(column: Column) -> float | str:
    if column.kind == "level":
        return column.levels[0]
    if column.image:
        return blank_picture()
    return "some text " if column.kind == "text" else 1.0


def _signature(model: Model, example: pl.DataFrame) -> "ModelSignature":
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    # MLflow refuses 64-bit integers for "double" and level codes for "string". The model reads
    # cells as a silo does, so the signature asks for the names and leaves the types to it.
    anything = AnyType()  # type: ignore[no-untyped-call]
    given = [ColSpec(anything, column.name, not column.may_be_absent) for column in inputs(model)]
    try:
        answers = [
            ColSpec("double" if kind.is_numeric() else "string", name)
            for name, kind in predict(model, example).schema.items()
        ]
    except Exception:  # a user's code may refuse the made-up row, which must not cost the model
        answers = [ColSpec(anything, "prediction")]
    return ModelSignature(Schema([*given]) if given else None, Schema([*answers]))


@cache
def _source() -> bytes:
    """As one archive, which Python can import from, since a store takes its time over each file."""
    with ZipFile(content := io.BytesIO(), "w") as archive:
        for folder in (Path(package.__path__[0]) for package in (core, learning, privacy)):
            for file in sorted(folder.rglob("*.py")):
                name = file.relative_to(folder.parent).as_posix()
                archive.writestr(ZipInfo(name), file.read_bytes())
    return content.getvalue()


def warm_up() -> None:
    """Reads what is the same for every model."""
    _source()
    for requirement in _CORE:
        _pinned(requirement)


def save(model: Model, folder: Path) -> None:
    import mlflow.pyfunc
    import pandas as pd

    example = {column.name: [_example(column)] for column in inputs(model)}
    example |= {
        term.value: ["2024-12-31"] for term in model.derivation.leaves if term.kind == "date"
    }
    # Given as a whole environment, which spares MLflow a scan of every installed package.
    needs = [f"python={platform.python_version()}", "pip", {"pip": _requirements(model)}]
    mlflow.pyfunc.save_model(
        folder,
        python_model=str(Path(__file__).with_name("pyfunc.py")),
        signature=_signature(model, pl.DataFrame(example)),
        input_example=pd.DataFrame(example) if example else None,
        conda_env={"name": "cosilo-model", "channels": ["conda-forge"], "dependencies": needs},
        metadata={"cosilo_format": FORMAT, "kind": model.analysis.model.kind},
        uv_project_path=folder,  # or MLflow adds the working folder's uv project to the model
    )
    (folder / MODEL_FILE).write_bytes(model.to_bytes())
    if _is_ours(model):  # any other builds on the installed cosilo, which no copy can replace
        (folder / "source").mkdir()
        (folder / "source" / "cosilo.zip").write_bytes(_source())
