"""Silos that joined a hub, and their operators."""

import json
from contextlib import ExitStack
from subprocess import PIPE

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from deployment import wait_for
from sites import EVERY_YEAR, LEVELS, patients, study_text

from cosilo.flows.state.home import Home
from cosilo.silos.messages import MAX_OPEN_RUNS


def pooled_fit(frames):
    rows = pl.concat(frames)
    terms = [rows["age"], rows["dose"], *(rows["health"] == level for level in LEVELS[1:])]
    design = sm.add_constant(np.column_stack(terms).astype(float))
    return sm.Logit(rows["died"].to_numpy(), design).fit(disp=0, tol=1e-12), design


def test_a_run_waits_for_approval_and_gives_the_pooled_fit(federation):
    text = study_text("exact", top='purpose = "Risk \\u001b[2J"', more=EVERY_YEAR)
    study = federation.write("exact.toml", text)
    run = federation.start("run", study, "--json")
    next(line for line in run.stderr if "to approve" in line)
    shown = federation("silo", "studies", federation.file("north"))
    assert "age, dose, health, died" in shown and "waiting" in shown and "\x1b" not in shown
    assert all(silo["fingerprint"] in shown for silo in federation.json("status")["silos"][-3:])
    with ExitStack() as others:  # as many runs as a silo holds the rows of
        for place in range(MAX_OPEN_RUNS):
            others.enter_context(Home(federation.home).lock(f"place-{place}"))
        for name in federation.NAMES:
            federation("silo", "approve", federation.file(name), "exact", "--yes")
        next(line for line in run.stderr if "other runs to end" in line)
        assert "Taking part in exact" not in (federation.folder / "north.log").read_text()
    result = json.loads(federation.finish(run))

    fit, design = pooled_fit(patients(i, 400) for i in range(3))
    found = list(result["coefficients"].values())
    assert [term["estimate"] for term in found] == pytest.approx(fit.params, rel=1e-7)
    assert [term["std_error"] for term in found] == pytest.approx(fit.bse, rel=1e-7)
    assert federation.proxy.tunnels > 0

    north = federation.file("north")
    at_silo = federation("silo", "predict", north, "exact", north.with_suffix(".csv"))
    predicted = pl.read_csv(at_silo.encode())["prediction"].to_numpy()
    assert predicted == pytest.approx(fit.predict(design[:400]), rel=1e-6)
    log = federation("silo", "log", north)
    assert "sent masked words" in log and "received a model" in log and "intact" in log

    table = north.with_suffix(".csv")
    header, first, *others = (before := table.read_text()).splitlines(keepends=True)
    table.write_text("".join([header, *others]))
    error = federation("run", study, fails=True)
    assert f"Set against run {result['run_id']} of exact" in error
    refused = federation.runs("exact")[-1]
    kept = {file.name for file in (federation.home / "runs" / refused["id"]).iterdir()}
    assert kept <= {"run.json", "events.jsonl"} and not refused["resumable"]

    table.write_text(before + first)
    federation("schedule", "add", study)
    flow_run = federation.start_in_prefect("exact")
    wait_for(lambda: len(runs := federation.runs("exact")) == 3 and runs[-1]["closed"])
    federation("schedule", "remove", "exact")
    table.write_text(before)
    skipped = federation.runs("exact")[-1]
    assert skipped["status"] == "skipped" and "Too few rows are new" in skipped["reason"]
    (state,) = (r["state"] for r in federation.flow_runs("exact") if r["id"] == flow_run)
    assert (state["type"], state["name"]) == ("COMPLETED", "Skipped")
    assert federation.mlflow().get_run(skipped["id"]).info.status == "FINISHED"

    federation("silo", "reject", north, "exact")
    assert "Silo north cannot take part" in federation("run", study, fails=True)


def test_a_silo_joins_and_is_revoked_without_a_restart(federation):
    federation.add_silo("east", patients(5, 400))
    federation.wait_for_silos()
    top = 'holdout = 0.25\nwaive = "A fourth silo has joined."'
    text = study_text("four", 'strategy = "fedavg"\nrounds = 40\nquorum = 3', top=top)
    run = federation.start("run", federation.propose(text), "--json")
    next(line for line in run.stderr if line.startswith("round 2/"))
    federation.silos["east"].kill()
    result = json.loads(federation.finish(run))
    assert result["silos"] == ["east", *federation.NAMES]
    history = federation.mlflow().get_metric_history(result["run_id"], "silos")
    assert {metric.value for metric in history} == {3, 4}
    first = min(metric.step for metric in history if metric.value == 3)
    (absence,) = result["tables"]["absences"]
    assert absence == {"silo": "east", "missed": f"rounds {first} to 40, the sum 'evaluate'"}

    federation.serve("east")  # it was away when the model was sent
    wait_for(lambda: "Received the model four" in (federation.folder / "east.log").read_text())
    gains = federation.json("silo", "compare", federation.file("east"), "four")
    assert 0.6 < gains["federated_auroc"] < 1 and 0.6 < gains["alone_auroc"] < 1

    federation("revoke", "east")
    assert "revoked" in federation("silo", "check", federation.file("east"), fails=True)
    statuses = {silo["name"]: silo["status"] for silo in federation.json("status")["silos"]}
    assert statuses == {"east": "revoked"} | dict.fromkeys(federation.NAMES, "online")
    federation.silos.pop("east").kill()


def test_prefect_needs_its_password(federation):
    assert federation.prefect("/flows/filter", password=False).status_code == 401
    assert federation.prefect("/flows/filter").status_code == 200


def test_the_coordinators_keys_are_for_its_owner_alone(federation):
    secrets = [*federation.home.glob("hub/*.*"), federation.home / "prefect" / "password"]
    assert len(secrets) > 3 and all(file.stat().st_mode & 0o077 == 0 for file in secrets)


def test_a_study_that_the_warm_worker_cannot_see_is_read_by_the_command(federation):
    """As under systemd, where the worker has its own /tmp and no home folders."""
    wait_for((federation.home / "worker.json").exists)
    run = federation.start("run", "/dev/stdin", stdin=PIPE)
    errors = run.communicate(study_text("piped", top="holdot = 0.3"), timeout=120)[1]
    assert "did you mean 'holdout'" in errors
