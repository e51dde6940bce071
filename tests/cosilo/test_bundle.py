import re
import subprocess
import sys

import pytest

from cosilo.bundle import silo_requirements
from cosilo.core.errors import CosiloError

# All that a silo's commands and its agent can load, with the coordinator's packages out of reach.
LOADS = """
import pkgutil, sys
from importlib import import_module
from cosilo.bundle import _COORDINATORS
OPTIONAL = "numba", "pyarrow", "fastexcel", "xlrd"
sys.modules.update(dict.fromkeys(name.replace("-", "_") for name in {*_COORDINATORS, *OPTIONAL}))
import cosilo.cli.output, cosilo.studies, cosilo.registry.text
for package in map(import_module, ("cosilo.silos", "cosilo.learning", "cosilo.privacy")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        try:
            import_module(module.name)
        except ModuleNotFoundError as error:
            print(module.name)
"""


def test_a_silo_needs_none_of_the_coordinators_packages():
    missing = subprocess.check_output([sys.executable, "-Pc", LOADS], text=True).split()
    assert "cosilo.silos.tables.parquet" in missing
    assert all(
        re.search(r"\.(parquet|excel|spreadsheets|trees|neural)\b", name) for name in missing
    )


def test_a_bundle_has_an_extra_only_if_it_is_asked_for():
    plain, more = (" ".join(silo_requirements(extras)) for extras in ((), ("trees", "chem")))
    assert "polars" in plain and "numba" in more and "rdkit" in more
    assert not any(
        name in plain for name in ("prefect", "mlflow", "matplotlib", "arrow", "numba", "rdkit")
    )
    with pytest.raises(CosiloError, match="did you mean 'trees'"):
        silo_requirements(["tree"])
