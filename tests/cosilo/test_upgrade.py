"""What each release stored opens and works. The release itself writes it, from git's history."""

import io
import json
import subprocess
import tarfile
from pathlib import Path

import polars as pl
import pytest
from deployment import Federation, Shell, wait_for
from sites import patients, study_text, write_silo

RELEASE = "92ff880"
PRIVATE = "[privacy]\nepsilon = 1.0\ndelta = 1e-6\nbounds = { age = [0, 110], dose = [0, 20] }"
FEATURES = '[features]\nage = "number"\ndose = "number"\n'
TOGETHER = f"""name = "both"\ntable = "patients"\nholdout = 0.3\n{FEATURES}
[analyses.fit.model]\nkind = "logistic"\ntarget = "died"
[analyses.forest]\nmodel = {{ kind = "trees", target = "died" }}\ntraining.rounds = 3
[schedule]\ncron = "0 2 29 2 *"
"""
MODELS = ("both.fit", "both.forest", "noisy")


def released_source(folder):
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this checkout lacks git's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tree:
        tree.extractall(folder, filter="data")
    for name in ("flows", "learning", "privacy", "registry", "silos", "storage"):
        (folder / name).rename(folder / "cosilo" / name)
    return str(folder)


def seen(federation):
    """What users read from the stored state, and no upgrade may change."""
    silo = federation.file("north")
    commands = [("predict", model, "new.csv") for model in MODELS]
    commands += [("silo", "predict", silo, "both.fit", "new.csv"), ("silo", "budget", silo)]
    return [
        *(federation(*words) for words in commands),
        federation("schedule", "list").split()[:14],
    ]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A federation that the release ran and was killed in, started again by today's code."""
    folder = tmp_path_factory.mktemp("upgrade")
    federation = Federation(folder, {"PYTHONPATH": released_source(folder / "release")}, consent=())
    try:
        patients(9, 20).write_csv(folder / "new.csv")
        endless = study_text("cut", 'strategy = "fedavg"\nrounds = 50000')
        for text in (TOGETHER, study_text("noisy", features=FEATURES, more=PRIVATE)):
            federation("run", federation.propose(text))
        federation("schedule", "add", "both.toml")
        federation.before = seen(federation)
        federation.token = federation("invite", "late").strip()
        run = federation.start("run", federation.propose(endless))
        next(line for line in run.stderr if line.startswith("round"))
        assert '"format":1' in str(
            next(folder.glob("home/runs/*/checkpoint-0a")).read_bytes()
        ).replace("\\", "")
        federation.close()

        federation.env = Shell(folder).env
        federation.started.clear()
        federation.start_up()
        for name in federation.NAMES:
            federation.serve(name)
        federation.wait_until_up()
        federation.wait_for_silos()
        yield federation
    finally:
        federation.close()


def test_models_budgets_and_schedules_read_as_before(upgraded):
    assert seen(upgraded) == upgraded.before
    assert "epsilon 0.8" in upgraded.before[-2] and "both" in upgraded.before[-1]


def test_a_packaged_model_still_serves(upgraded):
    import mlflow.pyfunc

    folder = upgraded.mlflow().get_model_version_download_uri("both.fit", "1")
    served = mlflow.pyfunc.load_model(folder, suppress_warnings=True).predict(
        patients(9, 20).to_pandas()
    )
    expected = pl.read_csv(upgraded.before[0].encode())["prediction"]
    assert served["prediction"].tolist() == pytest.approx(expected.to_list())


def test_an_interrupted_run_says_why_it_cannot_go_on(upgraded):
    wait_for(lambda: upgraded.runs("cut")[-1]["status"] == "failed")
    runs = {run["study"]: run for run in upgraded.json("status")["runs"]}
    assert "began under an earlier release" in runs["cut"]["reason"]
    assert (runs["both"]["status"], runs["noisy"]["status"]) == ("finished", "finished")


def test_approvals_hold_and_the_old_champion_is_met(upgraded):
    first = upgraded.runs("both")[0]["id"]
    assert "report.html" in upgraded("report", first, "--out", "report")
    assert upgraded.json("resume", first)["analyses"]["fit"]["model_uri"] == "models:/both.fit/1"
    run = upgraded.start("run", "both.toml", "--json")  # its trees wait for consent
    assert "--accept-risk" in next(line for line in run.stderr if "to approve" in line)
    words = "both", "--yes", "--accept-risk"
    for name in upgraded.NAMES:
        assert "did not accept the risk" in upgraded("silo", "approve", upgraded.file(name), *words)
    result = json.loads(upgraded.finish(run))
    assert "on the same held-out rows" in result["analyses"]["fit"]["promotion"]
    assert result["analyses"]["forest"]["model_uri"] == "models:/both.forest/2"


def test_the_log_goes_on_and_an_invitation_is_still_good(upgraded):
    entries = json.loads(upgraded("silo", "log", upgraded.file("north"), "--json"))["entries"]
    assert {"joined", "approved", "charged the budget"} <= {entry["event"] for entry in entries}
    late = write_silo(upgraded.folder / "late", "late", patients(5))
    assert "Joined as late" in upgraded("silo", "join", late, upgraded.token)
