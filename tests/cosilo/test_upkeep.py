"""Backups, pruning, notices and monitoring at the coordinator."""

import gzip
import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import time
from contextlib import closing
from urllib.parse import quote

import httpx
import pytest
from deployment import Shell, child_of, wait_for
from forked_hub import hub_in
from hub_members import member
from prometheus_client.parser import text_string_to_metric_families
from sites import patients, study_text, write_silo

from cosilo.flows.hub import control
from cosilo.flows.run import pruning
from cosilo.flows.state.home import Home
from cosilo.flows.state.runs import Run
from cosilo.registry.store import Store
from cosilo.services.status import who_is_online

TEXT = study_text("kept", top='holdout = 0.3\nwaive = "A test."\npurpose = "SECRET purpose"')


@pytest.fixture(scope="module")
def three_runs(federation, inbox):
    """The first holds an alias, and the last is the champion."""
    study = federation.propose(TEXT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(federation.env, "COSILO_NOTIFY", inbox.urls)
        results = [federation.json("run", study) for _ in range(3)]
    federation.mlflow().set_registered_model_alias("kept", "paper", "1")
    patients(9, 5).write_csv(federation.folder / "five.csv")
    return [result["run_id"] for result in results]


def test_operators_and_analysts_are_told_and_nothing_private_is_sent(federation, three_runs, inbox):
    for arrived in (inbox.mails, inbox.hooks):
        assert (
            len(ended := [text for text in arrived if "run of kept has ended: finished" in text])
            == 3
        )
        assert three_runs[0] in ended[0]
        wait_for(lambda: any("kept awaits approval at north" in text for text in arrived))  # noqa: B023
        assert sum("kept awaits" in text for text in arrived) == 1
        assert not any(word in text for text in arrived for word in ("SECRET", "auroc", "dose"))


def test_a_notice_can_be_tried_and_a_wrong_address_is_not_quoted(shell, inbox):
    assert "Set COSILO_NOTIFY" in shell("notify", fails=True)
    shell.env["COSILO_NOTIFY"] = inbox.urls
    assert shell("notify") == "Sent.\n" and "a test" in inbox.mails[-1]
    shell.env["COSILO_NOTIFY"] += " smoke://user:PASSWORD@signals"
    assert "Address 3" in (error := shell("up", fails=True)) and "PASSWORD" not in error


def test_a_backup_of_a_running_coordinator_works_at_another_path(federation, three_runs, tmp_path):
    federation("invite", "pending")
    federation("backup", file := tmp_path / "backup.tar.gz")
    assert file.stat().st_mode & 0o077 == 0
    assert "already exists" in federation("backup", file, fails=True)
    assert "is in use" in federation("restore", file, fails=True)
    moved = Shell(tmp_path, "new place %20")
    (cut := tmp_path / "cut.tar.gz").write_bytes(file.read_bytes()[:-5])
    (other := tmp_path / "other.gz").write_bytes(gzip.compress(b"not a tar file"))
    for bad in (cut, other):
        assert "is damaged, or no backup" in moved("restore", bad, fails=True)
    moved("restore", file)
    assert not list(moved.home.glob("hub/invitations/*"))
    rows = federation.folder / "five.csv"
    assert moved("predict", "kept", rows) == federation("predict", "kept", rows)
    assert "report.html" in moved("report", three_runs[0])
    client, here = moved.mlflow(), quote(str(moved.home))
    assert here in client.get_experiment_by_name("kept").artifact_location
    assert here in client.get_run(three_runs[0]).info.artifact_uri
    assert here in client.get_model_version_download_uri("kept", "1")
    found = [[s["fingerprint"] for s in x.json("status")["silos"]] for x in (moved, federation)]
    assert found[0] == found[1]


def test_a_silo_that_renewed_after_the_backup_needs_no_invitation(tmp_path):
    before, after = Shell(tmp_path, "before"), Shell(tmp_path, "after")
    with hub_in(before.home) as enrolment:
        renewed, revoked = member(enrolment, "a"), member(enrolment, "b")
        enrolment.revoke("b")
        before("backup", "backup.tar.gz")
        with closing(renewed.link()) as link:
            renewed.renew(link)
    after("restore", "backup.tar.gz")
    with hub_in(after.home) as enrolment:
        there = f"127.0.0.1:{enrolment.address().port}"
        assert "dials it from now on" in after("silo", "move", renewed.config.file, there)
        assert "revoked" in after("silo", "move", revoked.config.file, there, fails=True)


def test_a_finished_run_of_the_first_release_is_not_kept_to_be_resumed(tmp_path):
    home, stored = (
        Home(tmp_path),
        {"name": "s", "study": "{}", "silos_folder": None, "closed": True},
    )
    for id, status in enumerate(["finished", "failed", "finished"]):  # it stored no `resumable`
        Run(id=str(id), status=status, **stored).save(home)
    assert [run.id for run in pruning.old_runs(home, Store(tmp_path), 1)] == ["0"]


def test_pruning_deletes_old_runs_everywhere_but_those_in_use(federation, three_runs, monkeypatch):
    old_runs = pruning.old_runs  # other tests' runs stay
    monkeypatch.setattr(
        pruning, "old_runs", lambda *a: [r for r in old_runs(*a) if r.name == "kept"]
    )
    folder = federation.home / "artifacts" / "kept"
    assert len(list(folder.rglob("model.safetensors"))) == 3
    client = federation.mlflow()
    client.delete_experiment(binned := client.create_experiment("binned", folder.as_uri() + "-2"))
    own = client.get_experiment_by_name("kept").experiment_id
    nested = client.create_run(own, tags={"mlflow.parentRunId": three_runs[1]}).info.run_id
    assert "Deleted 1 run(s)" in federation("prune", "--keep", 1, "--yes")
    left = three_runs[::2]
    assert [e.experiment_id for e in client.search_experiments(view_type=2)] == [binned]
    assert nested not in [run.info.run_id for run in client.search_runs([own], run_view_type=3)]
    links = federation.prefect("/artifacts/filter").json()
    assert not any(three_runs[1] in link["data"] for link in links)
    assert [run["id"] for run in federation.runs("kept")] == left
    assert [run["name"] for run in federation.flow_runs("kept")] == [
        f"kept {id[:8]}" for id in left
    ]
    versions = federation.mlflow().search_model_versions("name = 'kept'")
    assert {version.run_id for version in versions} == set(left)
    with closing(sqlite3.connect(federation.home / "mlflow.db")) as store:
        rows = [line for line in store.iterdump() if line.startswith("INSERT")]
    assert not [row for row in rows if three_runs[1] in row or "'kept',2," in row]
    for name in ("model.safetensors", "report.html"):
        assert len(list(folder.rglob(name))) == 2
    assert federation("predict", "models:/kept@paper", "five.csv")


def test_a_damaged_record_is_named_and_the_rest_works(federation, three_runs):
    (folder := federation.home / "runs" / ("0" * 32)).mkdir()
    (folder / "run.json").write_text("")
    try:
        code, shown, _ = federation.typed("status", "--check")
        assert code == 1 and f"{folder.name}/run.json is damaged" in shown
        assert federation.json("resume", "kept")["run_id"] == three_runs[-1]
    finally:
        shutil.rmtree(folder)


def test_a_port_for_a_ui_that_is_already_served_is_refused(federation):
    assert "Leave out --port" in federation("ui", "--port", 9, fails=True)


def test_health_and_metrics(federation, three_runs):
    assert httpx.get(f"http://{federation.monitor}/health", trust_env=False).text == "ok\n"
    text = httpx.get(f"http://{federation.monitor}/metrics", trust_env=False).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    found = {(s.name, *sorted(s.labels.values())): s.value for s in samples}
    assert found["cosilo_hub_up",] == found["cosilo_silo_online", "north"] == 1
    assert found["cosilo_runs", "finished", "kept"] == len(federation.runs("kept"))
    days = (found["cosilo_silo_certificate_ends_timestamp_seconds", "north"] - time.time()) / 86400
    assert days == pytest.approx(90, abs=0.1)
    if promtool := shutil.which("promtool"):
        subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True)


@pytest.mark.slow
def test_a_frozen_hub_is_reported_and_restarted(federation, monkeypatch):
    monkeypatch.setattr(control, "ANSWER_SECONDS", 1)
    (hub := child_of(federation.up, "cosilo.flows.hub.server")).send_signal(signal.SIGSTOP)
    code, shown, _ = federation.typed("status", "--check", "--json")
    assert (code, json.loads(shown)["hub"]) == (2, "frozen")
    wait_for(lambda: not hub.is_running())
    federation.wait_for_silos()
    assert "The hub does not answer" in (federation.home / "logs" / "up.log").read_text()


@pytest.mark.slow
def test_nobody_can_take_mlflows_port_while_it_restarts(federation):
    port = json.loads((federation.home / "ports.json").read_text())["mlflow"]
    (server := child_of(federation.up, "cosilo.registry.ui")).kill()
    wait_for(lambda: not server.is_running(), pause=0.001)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", port))
    assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=180).is_success


def test_a_full_disk_at_the_coordinator_is_named(federation):
    """The run's events go to a device that is always full."""
    run = federation.start(
        "run", federation.write("full.toml", study_text("full", top='waive = "A test."'))
    )
    next(line for line in run.stderr if "to approve" in line)
    events = federation.home / "runs" / federation.runs("full")[0]["id"] / "events.jsonl"
    events.unlink()
    events.symlink_to("/dev/full")
    # One approval is news to store. With all, the run would read that endless device first.
    federation("silo", "approve", federation.file("north"), "full", "--yes", "--accept-risk")
    assert "cannot store the run. The disk is full" in federation.finish(run, fails=True)
    events.unlink()
    assert federation.verdicts("full") == ("failed", "FAILED", "FAILED")


def test_a_monitor_is_told_that_nothing_runs(shell):
    code, shown, _ = shell.typed("status", "--check")
    assert code == 2 and "The hub is not running" in shown


@pytest.mark.slow
def test_servers_work_on_when_nobody_reads_their_output(shell):
    up = shell.start("up", "--port", 0, "--prefect-port", 0, "--mlflow-port", 0)
    next(line for line in up.stdout if "Ready." in line)
    file = write_silo(shell.folder / "north", "north", patients(0))
    shell("silo", "join", file, shell("invite", "north").strip())
    silo = shell.start("silo", "serve", file)
    assert "Connected" in silo.stdout.readline()
    for process in (up, silo):
        process.stdout.close()
    (hub := child_of(up, "cosilo.flows.hub.server")).kill()
    wait_for(lambda: child_of(up, "cosilo.flows.hub.server") not in (None, hub), 30)
    wait_for(lambda: who_is_online(Home(shell.home)) == {"north"}, 60)
    shell("check", shell.write("alone.toml", TEXT), fails=True)
    assert 'refused: request="propose"' in shell("silo", "log", file)  # which it prints first
    for process in (silo, up):
        process.terminate()
        assert (process.wait(60), process.stderr.read()) == (0, "")
