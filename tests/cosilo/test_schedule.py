"""Scheduled runs, promotion and warm starts."""

import json

import polars as pl
from deployment import wait_for
from sites import EVERY_YEAR, patients, study_text, write_silo


def ended(federation, study, count):
    def over():
        runs = federation.runs(study)
        return len(runs) >= count and runs[count - 1]["status"] != "running" and runs[count - 1]

    run = wait_for(over)
    assert run["status"] == "finished", run["reason"]
    stored = json.loads((federation.home / "runs" / run["id"] / "result.json").read_text())
    return stored["analyses"][study]


def champion(federation, name):
    return int(federation.mlflow().get_registered_model(name).aliases["champion"])


def test_a_schedule_runs_unattended_and_promotes_only_better_models(federation, tmp_path):
    def write(frames):
        for i, frame in enumerate(frames):
            write_silo(tmp_path, f"w{i}", frame, 'test_path = "test.csv"')

    def misled(seed, count):
        return patients(seed, count).with_columns(died=(pl.col("noise") > 0).cast(pl.Int64))

    patients(50, 1000).write_csv(tmp_path / "test.csv")
    frames = [pl.concat([patients(i, 30), misled(i, 60)]) for i in range(3)]
    write(frames)
    text = study_text("weekly", 'metric = "loss"', more="[schedule]\ninterval = 10")
    federation("schedule", "add", federation.write("weekly.toml", text), "--silos", tmp_path)
    wait_for(lambda: federation.runs("weekly"))
    federation("schedule", "pause", "weekly")
    assert ended(federation, "weekly", 1)["outcome"]["rows"] == 270
    wait_for(
        lambda: all(
            r["state_type"] in ("COMPLETED", "CANCELLED") for r in federation.flow_runs("weekly")
        )
    )
    assert "paused" in federation("schedule", "list")

    for more, wins in ((misled, False), (patients, True)):
        frames = [
            pl.concat([frame, more(10 + i, 2000 if wins else 300)])
            for i, frame in enumerate(frames)
        ]
        write(frames)
        before, count = champion(federation, "weekly"), len(federation.runs("weekly")) + 1
        federation.start_in_prefect("weekly")
        assert ended(federation, "weekly", count)["outcome"]["rows"] == sum(map(len, frames))
        assert champion(federation, "weekly") == (count if wins else before)

    federation("schedule", "remove", "weekly")
    assert "weekly" not in federation("schedule", "list")
    cold = ended(federation, "weekly", count)
    text = study_text("weekly", 'warm_start = "champion"')
    warm = federation.json("run", federation.write("weekly.toml", text), "--silos", tmp_path)
    assert warm["rounds"] < cold["rounds"]


def test_a_run_is_cancelled_in_prefect(federation, tmp_path):
    for i in range(3):
        write_silo(tmp_path, f"l{i}", patients(i))
    text = study_text("long", 'strategy = "fedavg"\nrounds = 10000', more=EVERY_YEAR)
    federation("schedule", "add", federation.write("long.toml", text), "--silos", tmp_path)
    flow_run = federation.start_in_prefect("long")
    wait_for(lambda: (runs := federation.runs("long")) and runs[0]["proposal"])
    federation.prefect(f"/flow_runs/{flow_run}/set_state", {"state": {"type": "CANCELLING"}})
    wait_for(lambda: federation.runs("long")[0]["closed"])
    assert federation.runs("long")[0]["status"] == "cancelled"
    assert federation.flow_runs("long")[0]["state_type"] == "CANCELLED"
    federation("schedule", "remove", "long")
