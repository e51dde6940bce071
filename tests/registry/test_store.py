import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from cosilo.core.errors import CosiloError
from cosilo.registry.store import Store

OPEN = """
import sys, pathlib
from cosilo.registry.store import Store
assert "mlflow" not in sys.modules
Store(pathlib.Path(sys.argv[1])).client().create_experiment(sys.argv[2])
"""


def test_two_processes_start_on_one_empty_home(tmp_path):
    home = tmp_path / "odd %41 #1?"
    both = [subprocess.Popen([sys.executable, "-c", OPEN, home, n], cwd=tmp_path) for n in "ab"]
    assert [process.wait() for process in both] == [0, 0]
    with closing(sqlite3.connect(home / "mlflow.db")) as database:
        names = {name for (name,) in database.execute("select name from experiments")}
    assert names == {"Default", "a", "b"}
    assert [path.name for path in tmp_path.iterdir()] == [home.name]
    assert (home / "mlflow.db").stat().st_mode & 0o077 == 0


def test_an_outside_database_keeps_files_out_of_the_working_folder(
    store, finished, trial, name, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    monkeypatch.chdir(tmp_path)
    outside = Store(tmp_path / "home")
    trial.start(outside, name).stop("enough")
    assert outside.outside and not outside.database.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert list(outside.artifacts.rglob("study.json"))


def test_an_unusable_uri_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://here")
    with pytest.raises(CosiloError, match="MLFLOW_TRACKING_URI"):
        Store(tmp_path).client()


def test_a_damaged_store_is_named_and_left_alone(tmp_path):
    (tmp_path / "mlflow.db").write_bytes(b"not a database" * 100)
    with pytest.raises(CosiloError, match="from a backup"):
        Store(tmp_path).client()
    assert (tmp_path / "mlflow.db").read_bytes() == b"not a database" * 100
