"""Scheduled runs, promotion and warm starts."""

import json
import re
from datetime import datetime

import polars as pl
import pytest
from deployment import wait_for
from filelock import FileLock
from sites import EVERY_YEAR, patients, study_text, write_silo

ENDLESS = study_text(
    "long", 'strategy = "fedavg"\nrounds = 10000', top='waive = "A test."', more=EVERY_YEAR
)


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


def test_a_run_is_paused_resumed_and_cancelled_in_prefect(federation):
    def press(type, name, **details):
        state = {"type": type, "name": name, "state_details": details}
        federation.prefect(f"/flow_runs/{flow_run}/set_state", {"state": state}).raise_for_status()

    def goes_on():
        before = federation.rounds_of("long")
        wait_for(lambda: federation.rounds_of("long") > before + 1)

    federation("schedule", "add", federation.propose(ENDLESS))
    flow_run = federation.start_in_prefect("long")
    for pause, details in (("Suspended", {"pause_reschedule": True}), ("Paused", {})):
        goes_on()
        press("PAUSED", pause, **details)
        assert federation.verdicts("long") == ("paused", "PAUSED", "SCHEDULED")
        federation.prefect(f"/flow_runs/{flow_run}/resume").raise_for_status()
    goes_on()
    waiting = federation.start_in_prefect("long")  # beside fast rounds, it queues
    federation.prefect(f"/flow_runs/{waiting}", method="DELETE").raise_for_status()
    press("CANCELLING", "Cancelling")
    assert federation.verdicts("long") == ("cancelled", "CANCELLED", "KILLED")
    (run,) = federation.runs("long")
    steps = sorted(m.step for m in federation.mlflow().get_metric_history(run["id"], "silos"))
    assert steps == list(range(1, len(steps) + 1))
    assert set(federation.tasks_of(flow_run).values()) <= {"COMPLETED", "CANCELLED"}
    assert "round 1/10000  train_loss" in federation.log_of(flow_run)

    before = federation.rounds_of("long")
    press("SCHEDULED", "AwaitingRetry")  # Retry carries on, and one silo then withdraws
    wait_for(lambda: federation.rounds_of("long") > before + 1)
    federation("silo", "reject", federation.file("south"), "long")
    assert federation.verdicts("long") == ("failed", "FAILED", "FAILED")
    failed = [name for name, state in federation.tasks_of(flow_run).items() if state == "FAILED"]
    assert len(failed) == 1 and failed[0].endswith(" · south")
    assert len(federation.runs("long")) == 1
    federation("schedule", "remove", "long")


def test_a_cancel_holds_against_a_resume_that_was_already_on_its_way(federation):
    text = study_text("overtaken", 'strategy = "fedavg"\nrounds = 10000', top='waive = "A test."')
    log, run = federation.folder / "up.log", federation.start("run", federation.propose(text))
    wait_for(lambda: federation.rounds_of("overtaken"))
    with FileLock(federation.home / "mlflow.lock"):  # which keeps a resume from beginning
        run.kill()
        wait_for(lambda: "overtaken: resuming" in log.read_text())
        federation("cancel", "overtaken")
        made = federation.rounds_of("overtaken")
    wait_for(
        lambda: (
            "overtaken: The run was cancelled" in log.read_text()
            or federation.rounds_of("overtaken") > made
        )
    )
    assert federation.rounds_of("overtaken") == made
    assert federation.verdicts("overtaken") == ("cancelled", "CANCELLED", "KILLED")

    run = federation.start("resume", "overtaken")  # one that is asked for afterwards goes on
    wait_for(lambda: federation.rounds_of("overtaken") > made)
    second = federation.start("resume", "overtaken")
    assert "Waiting for another run" in second.stderr.readline()
    federation("cancel", "overtaken")
    for process in (run, second):
        assert "The run was cancelled" in federation.finish(process, fails=True)
    assert federation.verdicts("overtaken") == ("cancelled", "CANCELLED", "KILLED")

    made, home = federation.rounds_of("overtaken"), federation.home
    earlier = set(home.glob("orders/*"))
    with FileLock(home / "mlflow.lock"):  # so that both are asked for while it is cancelled
        both = [federation.start("resume", "overtaken") for _ in range(2)]
        wait_for(lambda: len(set(home.glob("orders/*")) - earlier) == 2)
    wait_for(lambda: federation.rounds_of("overtaken") > made)
    federation("cancel", "overtaken")
    for process in both:
        assert "The run was cancelled" in federation.finish(process, fails=True)
    assert federation.verdicts("overtaken") == ("cancelled", "CANCELLED", "KILLED")


def test_a_run_that_fails_as_it_starts_and_a_deleted_deployment_show(federation, tmp_path):
    for name in "abc":
        write_silo(tmp_path / "silos", name, patients(0))
    study = federation.write("gone.toml", study_text("gone", more=EVERY_YEAR))
    federation("schedule", "add", study, "--silos", tmp_path / "silos")
    (tmp_path / "silos").rename(tmp_path / "moved")
    federation.start_in_prefect("gone")
    assert federation.verdicts("gone") == ("failed", "FAILED", "FAILED")
    assert "There is no folder" in federation.runs("gone")[0]["reason"]
    code, shown, _ = federation.typed("status", "--check")
    assert code == 1 and "scheduled study gone did not finish" in shown

    federation.prefect(federation.deployment("gone"), method="DELETE").raise_for_status()
    (study,) = (each for each in federation.json("status")["studies"] if each["name"] == "gone")
    assert (study["latest"], study["scheduled"]) == ("failed", "deleted")
    assert "deleted in Prefect" in federation("schedule", "list")
    federation("schedule", "remove", "gone")


@pytest.mark.parametrize(
    "rule",
    ['cron = "0 2 1 * *"\ntimezone = "Asia/Tokyo"', "interval = 7200"],
    ids=["cron", "every"],
)
def test_a_schedule_shows_its_next_run_before_prefect_has_planned_it(federation, tmp_path, rule):
    def next_run():
        found = re.search(rf"{name} .* (\d+-\d+-\d+ [\d:]+)", federation("schedule", "list"))
        return found and datetime.fromisoformat(found[1])

    for i in range(3):
        write_silo(tmp_path, f"w{i}", patients(i, 30))
    text = study_text(name := f"soon-{rule[:4]}", more=f"[schedule]\n{rule}")
    federation("schedule", "add", federation.write("soon.toml", text), "--silos", tmp_path)
    shown = next_run()
    assert shown
    wait_for(lambda: federation.flow_runs(name))
    assert next_run() == shown
    federation("schedule", "pause", name)
    assert not next_run()
    federation("schedule", "remove", name)
