"""`cosilo run --silos`, as a user types it."""

import asyncio
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys

import numpy as np
import polars as pl
import psutil
import pytest
from deployment import child_of, wait_for
from sites import patients, study_text, write_silo

import cosilo

GOOD, BAD = "73.1946285", "MARKER-8812"
# Run by every Python that starts, to record what it opens and what the hub is sent.
SPY = """
import os, sys
words = " ".join(sys.orig_argv)
role = next((role for role in ("network.worker", "hub.server") if role in words), "coordinator")
log = os.open(os.path.join(os.path.dirname(__file__), role), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def hook(event, args):
    if event == "open" and str(args[0]).endswith(".csv") and "marked" in str(args[0]):
        os.write(log, b"opened a table")
sys.addaudithook(hook)
if role == "hub.server":
    from aiohttp import StreamReader
    feed = StreamReader.feed_data
    StreamReader.feed_data = lambda self, data, *a: (os.write(log, data), feed(self, data, *a))[1]
"""


def on_path(folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def test_the_demo_works_from_an_empty_home_beside_a_users_own_packages(shell):
    for name in ("flows", "silos", "privacy", "registry", "learning", "core"):
        (shell.folder / name).mkdir()
        shell.write(f"{name}/__init__.py", "raise SystemExit('the wrong package')")
    demo = shell.start("demo", "--json")
    children = wait_for(lambda: len(found := family(demo)) >= 4 and found)
    assert '"model_uri": "models:/admissions/1"' in shell.finish(demo)
    assert not any(child.is_running() for child in children)

    (run,) = shell.runs("admissions")
    logged = shell.mlflow().get_run(run["id"])
    assert logged.info.status == "FINISHED" and logged.data.metrics["test_auroc"] > 0.7
    assert len(shell.mlflow().get_metric_history(run["id"], "silos")) == 10
    with sqlite3.connect(shell.home / "prefect" / "prefect.db") as prefect:
        tasks = dict(prefect.execute("select name, state_type from task_run"))
    assert set(tasks.values()) == {"COMPLETED"}
    assert sum(name.startswith("round 10 ") for name in tasks) == 7
    assert {"round 1 · dayton", "round 1 · sum"} <= tasks.keys()

    shell.write(
        "new.csv", "health,age,female,coinsurance,diseases,visits\npoor,60,1,0,20,9\n,1,0,0,1,1\n"
    )
    shell("predict", "admissions", "new.csv", "--out", "out.csv")
    first, second = pl.read_csv(shell.folder / "out.csv")["prediction"]
    assert 0.2 < first < 0.6 and second is None


def test_the_textbook_case_through_the_masks(federation):
    federation("init", "textbook", "--example", "textbook")
    result = federation.json("run", "textbook/study.toml", "--silos", "textbook/silos")
    assert result["coefficients"] == {"x": {"estimate": pytest.approx(103.944234, abs=1e-6)}}
    assert (result["rounds"], result["rows"]) == (3, 8)
    assert "already exists" in federation("init", "textbook", fails=True)


def test_no_cell_reaches_the_coordinator(federation, tmp_path, monkeypatch):
    folder = tmp_path / "marked"
    for i in range(3):
        frame = patients(i).with_columns(pl.col("age").cast(pl.String))
        write_silo(folder, f"m{i}", frame.with_columns(frame["age"].clone().scatter(3, GOOD)))
    (spy := tmp_path / "spy").mkdir()
    (spy / "sitecustomize.py").write_text(SPY)
    monkeypatch.setitem(federation.env, "PYTHONPATH", on_path(spy))
    study = federation.write("marked.toml", study_text("marked", top="holdout = 0.2"))
    said = federation("run", study, "--silos", folder)
    (folder / "m1.csv").write_text((folder / "m1.csv").read_text().replace(GOOD, BAD))
    said += (error := federation("run", study, "--silos", folder, fails=True))
    assert "m1" in error and "'age'" in error
    assert BAD in federation("silo", "check", folder / "m1.toml", study, fails=True)
    assert (spy / "network.worker").read_text()  # so the spy does see tables being opened

    seen = [(spy / "hub.server").read_bytes(), said.encode()]
    assert b'"uploaded"' in seen[0]
    seen += [file.read_bytes() for file in federation.home.rglob("*") if file.is_file()]
    for marker in (GOOD.encode(), BAD.encode(), np.float64(GOOD).tobytes()):
        assert not any(marker in content for content in seen)


def test_the_coordinator_opens_no_table(federation, tmp_path, monkeypatch):
    for i in range(3):
        write_silo(tmp_path / "marked", f"m{i}", patients(i))
    (tmp_path / "sitecustomize.py").write_text(SPY)
    monkeypatch.setitem(federation.env, "PYTHONPATH", on_path(tmp_path))
    training = 'strategy = "fedavg"\nlearning_rate = 1e30\nlocal_epochs = 50'
    study = federation.write("nan.toml", study_text("nan", training, 'kind = "linear"'))
    assert "not finite" in federation("run", study, "--silos", tmp_path / "marked", fails=True)
    assert (tmp_path / "network.worker").read_text()
    assert not (tmp_path / "coordinator").read_text()
    assert b"opened a table" not in (tmp_path / "hub.server").read_bytes()
    assert not federation.mlflow().search_model_versions("name = 'nan'")
    assert federation.mlflow().get_run(federation.runs("nan")[0]["id"]).info.status == "FAILED"
    (flow_run,) = federation.flow_runs("nan")
    assert (flow_run["state_type"], flow_run["run_count"]) == ("FAILED", 1)
    query = {"flow_runs": {"id": {"any_": [flow_run["id"]]}}}  # whatever prefect.toml says
    assert {t["run_count"] for t in federation.prefect("/task_runs/filter", query).json()} == {1}


def test_ctrl_c_leaves_no_process_and_the_run_resumes(federation, tmp_path):
    for i in range(3):
        write_silo(tmp_path, f"c{i}", patients(i))
    text = study_text("stopped", 'strategy = "fedavg"\nrounds = 150')
    run = federation.start("run", federation.write("stopped.toml", text), "--silos", tmp_path)
    next(line for line in run.stderr if line.startswith("round"))
    worker = child_of(federation.up, "cosilo.services.worker")
    job, _spare = sorted(family(worker), key=lambda process: process.create_time())
    children = [job, *family(run)]
    events = max(federation.home.glob("runs/*/events.jsonl"), key=os.path.getmtime)
    wait_for(lambda: '"round 16"' in events.read_text(), pause=0.005)  # amid shared tasks
    run.send_signal(signal.SIGINT)
    assert "cosilo resume" in federation.finish(run, fails=True)
    assert children and not any(child.is_running() for child in children)
    (stopped,) = federation.runs("stopped")
    assert federation.mlflow().get_run(stopped["id"]).info.status == "KILLED"
    assert federation.flow_runs("stopped")[0]["state_type"] == "CANCELLED"

    patients(9).write_csv(tmp_path / "c0.csv")
    assert "table has changed" in federation("resume", stopped["id"], fails=True)
    patients(0).write_csv(tmp_path / "c0.csv")
    result = federation.json("resume", stopped["id"][:8])
    assert (result["run_id"], result["rounds"]) == (stopped["id"], 150)
    steps = [m.step for m in federation.mlflow().get_metric_history(stopped["id"], "silos")]
    assert sorted(steps) == list(range(1, 151))

    def rounds_in_tasks():
        attempts = {"id": {"any_": [each["id"] for each in federation.flow_runs("stopped")]}}
        query = {"flow_runs": attempts, "task_runs": {"name": {"like_": "round%c0"}}}
        names = (task["name"] for task in federation.prefect("/task_runs/filter", query).json())
        return [re.findall(r"\d+", name[:-2]) for name in names]

    spans = wait_for(
        lambda: (found := rounds_in_tasks()) and any("150" in span for span in found) and found
    )
    covered = {n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)}
    assert covered == set(range(1, 151)) and len(spans) < 100 and ["10"] in spans


def test_the_python_api_works_inside_an_event_loop(federation, tmp_path, monkeypatch):
    monkeypatch.setenv("COSILO_HOME", str(federation.home))
    federation("init", tmp_path / "s", "--example", "survival")

    async def cell():
        assert cosilo.check(tmp_path / "s/study.toml", tmp_path / "s/silos").ready
        return cosilo.run(tmp_path / "s/study.toml", tmp_path / "s/silos", quiet=True)

    result = asyncio.run(cell())
    (model,) = [part for part in result.analyses.values() if part.model_uri]
    assert len(result.analyses) == 3 and all(part.tables for part in result.analyses.values())
    rows = pl.read_csv(next((tmp_path / "s/silos").glob("*.csv")))
    assert cosilo.predict(model.model_uri, rows.to_pandas()).height == rows.height


def test_help_and_silo_commands_load_neither_prefect_nor_mlflow():
    code = "import sys, cosilo.cli, cosilo.silos.network.serve, cosilo.silos.diagnosis; "
    code += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"prefect", "mlflow"} & set(loaded)


def test_starting_a_run_and_printing_its_result_load_neither_polars_nor_numpy():
    code = "import sys, cosilo.cli, cosilo.services.launch, cosilo.registry.report.results; "
    code += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"polars", "numpy"} & set(loaded)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (study_text("s", "round = 3"), "unknown key 'round'; did you mean 'rounds'?"),
        (study_text("s", model='kind = "logistics"'), "did you mean 'logistic'?"),
        (study_text("../s"), "not a valid name"),
        (study_text("s", features='[features]\nph.ecog = "number"\n'), "goes in quotes"),
        (study_text("s", more='[schedule]\ncron = "often"'), "five fields"),
        (study_text("s", top='silos = ["a", "b", "cc"]'), "no silo 'cc'; did you mean 'c'?"),
        ("name = ", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_study_is_named_before_anything_starts(shell, text, words):
    for name in "abc":
        write_silo(shell.folder / "silos", name, patients(0, 9))
    assert words in shell("run", shell.write("s.toml", text), "--silos", "silos", fails=True)


def test_of_two_private_runs_at_once_the_budget_allows_one(federation, tmp_path):
    for i in range(3):
        write_silo(tmp_path, f"b{i}", patients(i, 1000), "budget = { epsilon = 1.2, delta = 1e-5 }")
    private = "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { age = [0, 110], dose = [0, 20] }"
    files = [federation.write(f"{name}.toml", study_text(name, more=private)) for name in "pq"]
    runs = [federation.start("run", file, "--silos", tmp_path, "--json") for file in files]
    (_, refusal), (result, _) = sorted(run.communicate() for run in runs)
    assert "privacy budget" in refusal
    assert json.loads(result)["privacy"] == {"epsilon": pytest.approx(1, abs=1e-4), "delta": 1e-6}
    assert "std_error" not in result
