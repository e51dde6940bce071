"""One silo's file and table, read for a study."""

import tomllib

import polars as pl
import pytest

from cosilo.core.errors import DataError
from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.method.agreement import ALONE, Agreement
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.study import Study
from cosilo.silos.config import SiloConfig
from cosilo.silos.tables.rows import load_rows

KEY = bytes(range(32))
LOGISTIC = """
[features]
age = "number"
sex = ["m", "f"]
[model]
kind = "logistic"
target = "y"
"""


def linear(feature='"number"', more=""):
    return f'[features]\nx = {feature}\n[model]\nkind = "linear"\ntarget = "y"\n{more}'


def study_of(toml):
    return Study.model_validate({"name": "s", "table": "t"} | tomllib.loads(toml))


def methods_of(study, agreed=ALONE):
    return {name: method_for(analysis, agreed) for name, analysis in study.parts().items()}


class Site:
    def __init__(self, folder):
        self.folder = folder

    def config(self, table, keys="", name="t.csv"):
        """`table` is text, bytes, a frame, or None for one that is already there."""
        if isinstance(table, pl.DataFrame):
            kind = name.rpartition(".")[2].replace("xlsx", "excel")
            getattr(table, f"write_{kind}")(self.folder / name)
        elif table is not None:
            (self.folder / name).write_bytes(table.encode() if isinstance(table, str) else table)
        path = f'path = "{name}"' if name else ""
        (self.folder / "silo.toml").write_text(f'name = "a"\n[tables.t]\n{path}\n{keys}')
        return SiloConfig.load(self.folder / "silo.toml")

    def rows(self, table, keys="", study=LOGISTIC, name="t.csv", key=KEY, min_cell=5):
        study = study_of(study)
        methods = methods_of(study, Agreement(3, 3, min_cell=min_cell))
        rows = load_rows(self.config(table, keys, name), study, methods, key)
        return rows.get("s", rows)

    def train(self, *args, **kwargs):
        return self.rows(*args, **kwargs).train.drop(ROW, UNIT).rows()

    def fault(self, *args, **kwargs):
        with pytest.raises(DataError) as caught:
            self.rows(*args, **kwargs)
        assert str(self.folder) not in str(caught.value)
        return caught.value
