"""A packaged model's entry point. MLflow copies this file into the model, and runs it there."""

import base64
import sys
import uuid
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import pandas as pd
import polars as pl
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


def _text(cell: Any) -> str:
    return base64.b64encode(cell).decode() if isinstance(cell, bytes) else str(cell)


def _raw(name: str, cells: Any) -> pl.Series:
    if cells.dtype.kind in "biuf":
        return pl.Series(name, cells, nan_to_null=True)
    return pl.Series(name, [None if pd.isna(cell) else _text(cell) for cell in cells], pl.String)


def _imported(source: Path) -> str:
    """A package name of its own, so that no installed cosilo or other model's copy stands in."""
    spec = ModuleSpec(f"cosilo_model_{uuid.uuid4().hex}", None, is_package=True)
    spec.submodule_search_locations = [str(source)]
    sys.modules[spec.name] = module_from_spec(spec)
    return spec.name


class CosiloModel(PythonModel):
    _skip_type_hint_validation = True  # the signature is given, not derived from hints

    def load_context(self, context: Any) -> None:
        folder = Path(__file__).parent
        source = folder / "source" / "cosilo.zip"
        package = _imported(source) if source.exists() else "cosilo"
        content = (folder / "model.safetensors").read_bytes()
        self.model = import_module(f"{package}.learning.model").Model.from_bytes(content)
        self.apply = import_module(f"{package}.learning.predict").predict

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        raw = pl.DataFrame([_raw(str(name), cells) for name, cells in model_input.items()])
        predicted = self.apply(self.model, raw)
        answer = predicted.to_pandas().set_axis(model_input.index)
        # JSON has no NaN, so a row without a prediction must be null.
        gaps = [c.name for c in predicted if c.dtype.is_float() and c.has_nulls()]
        return answer.astype(dict.fromkeys(gaps, "Float64"))


set_model(CosiloModel())
