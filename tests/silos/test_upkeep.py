"""A silo's backup, its restore, and the archive of its log."""

import os
import shutil

import numpy as np
import pytest
from deployment import wait_for
from operators import Operator
from sites import study_text
from typer.testing import CliRunner

from cosilo.cli import app
from cosilo.core import logs
from cosilo.core.errors import CosiloError
from cosilo.learning.method import Agreement
from cosilo.learning.model import Model
from cosilo.learning.plan import Plan
from cosilo.silos import notices
from cosilo.silos.approval.approvals import study_of
from cosilo.silos.diagnosis import vital_signs
from cosilo.silos.records.audit import AuditLog
from cosilo.silos.records.ledger import Ledger
from cosilo.silos.run import models
from cosilo.silos.tables.trained import Trained

PRIVATE = "[privacy]\nepsilon = 1.0\ndelta = 1e-6\nbounds = { age = [0, 110], dose = [0, 20] }"
STUDY = study_text("s", more=PRIVATE)


@pytest.fixture
def operator(tmp_path):
    """Of a silo with a budget, which has paid for one run that is still open."""
    operator = Operator(tmp_path / "silo", "budget = { epsilon = 8, delta = 1e-5 }")
    operator.hears(STUDY)
    operator.types("approve", "s", "--yes")
    operator.is_asked(STUDY, "r1", end=False)
    spend(operator, "r1")
    return operator


def spend(operator, run):
    releases = Plan(study_of(operator.proposal(STUDY)), Agreement(3, 3)).releases()
    Ledger(operator.config, "patients").charge(run, "s", releases)


def test_a_backup_is_restored_in_another_folder_once_the_older_ledger_is_accepted(
    operator, tmp_path
):
    backup, before = str(tmp_path / "b.tar.gz"), operator.types("budget")
    operator.types("backup", backup)
    (new := tmp_path / "elsewhere").mkdir()
    shutil.copy(operator.file.with_suffix(".csv"), new)
    operator.file = new / "s0.toml"
    assert "could be spent again" in operator.types("restore", backup)
    assert not operator.file.exists() and not list(new.glob(".cosilo/*"))
    assert "Restored" in operator.types("restore", backup, "--accept-risk")
    assert operator.types("budget") == before and "Error" not in operator.types("check")
    operator.agent = type(operator.agent)(type(operator.config).load(operator.file), print)
    assert operator.hears(STUDY) is True
    assert "already ended" in operator.is_asked(STUDY, "r1")
    assert all(path.stat().st_mode & 0o077 == 0 for path in new.glob(".cosilo/**/*.json*"))


def test_a_restore_brings_back_what_is_lost_and_rolls_nothing_back(operator, tmp_path):
    operator.types("backup", backup := str(tmp_path / "b.tar.gz"))
    spend(operator, "r2")
    operator.types("reject", "s")
    keys, spent = (file := operator.config.home / "keys.json").read_text(), operator.types("budget")
    file.unlink()
    assert "Restored 1 file(s)" in operator.types("restore", backup)
    assert (file.read_text(), operator.types("budget")) == (keys, spent)
    assert "rejected" in operator.hears(STUDY) and "intact" in operator.types("log")
    wrong = CliRunner(env={"COSILO_HOME": str(tmp_path / "home")}).invoke(app, ["restore", backup])
    assert "Use `cosilo silo restore`" in str(wrong.exception)


def test_an_archived_log_is_verified_and_the_silo_forgets_nothing_that_it_needs(operator, tmp_path):
    log, files = AuditLog(operator.config.home), [tmp_path / f"{n}.jsonl" for n in (1, 2)]
    sent = {"run": "r1", "position": [0, 0, 1, 0], "state": "x"}
    log.append("sent masked words", **sent)
    spent, events = operator.types("budget"), [entry["event"] for entry in log.verified()]
    for file in files:
        assert "Archived" in operator.types("archive", str(file))
        log.append("more")
    assert len(log.file.read_text().splitlines()) == 2 and "intact" in operator.types("log")
    assert [e["event"] for e in log.verified(files)] == events + ["archived the log", "more"] * 2

    (operator.config.home / "ledger.json").unlink()
    assert operator.types("budget") == spent
    operator.agent._runs.clear()
    assert operator.is_asked(STUDY, "r1", end=False) is None
    assert operator.agent._runs["r1"].journal._last == (0, 0, 1, 0)
    offset = log.append("last but one")
    log.append("last")
    assert [entry["event"] for entry in log.since(offset)] == ["last"]

    assert "was changed or cut" in operator.types(
        "log", "--archive", str(files[0])
    )  # one is missing
    files[1].write_text(files[1].read_text().replace("more", "less"))
    assert "was changed or cut" in operator.types("log", "--archive", str(files[1]))


def test_a_damaged_log_is_put_aside_with_its_damage(operator, tmp_path):
    log, file = AuditLog(operator.config.home), tmp_path / "old.jsonl"
    log.file.write_bytes(log.file.read_bytes()[:-40])
    assert "cut off at its end" in operator.types("archive", str(file))
    assert "intact" in operator.types("log")
    assert "was changed or cut" in operator.types("log", "--archive", str(file))


def test_a_pruned_or_damaged_model_is_never_taken_for_one_that_was_not_trained_here(tmp_path):
    operator = Operator(tmp_path, "[policy]\nkeep_runs = 2")
    operator.hears(text := study_text("s", top="holdout = 0.3"))
    operator.types("approve", "s", "--yes")
    config, folder = operator.config, operator.config.home / "models" / "s"
    analysis = study_of(operator.proposal(text)).parts()["s"]

    def past(number):
        return models._training_of(config, "s", {"weights": np.full(3, number)}, False)

    for number in range(4):
        operator.is_asked(text, f"r{number}", end=False)
        record = operator.agent._runs[f"r{number}"].journal.record
        assert number == 0 or isinstance(past(0), Trained)  # the champion, at each run's start
        models.keep(config, record, "s", Model(analysis, {"weights": np.full(3, number)}), {})
    assert sorted(file.stem for file in folder.glob("*.safetensors")) == ["r0", "r3"]
    assert len([*config.home.glob("runs/*/trained-*")]) == 2
    assert past(1).share == 0.3 and past(9) is None
    os.truncate(folder / "r3.safetensors", 30)
    assert isinstance(past(0), Trained)
    with pytest.raises(CosiloError, match=r"models/s/r3\.safetensors is damaged"):
        past(3)


def test_a_notice_that_could_not_be_sent_is_tried_again(monkeypatch):
    answers, told = ["The server is away.", None], []
    monkeypatch.setattr(notices, "notify", lambda *_: answers.pop(0))
    monkeypatch.setattr(notices, "_RETRY_SECONDS", 0)
    sender = notices.Notices("s0", told.append)
    wait_for(lambda: sender.awaits("s", "id") or not answers)
    assert told == ["The server is away."]


def test_a_monitor_is_told_what_awaits_the_operator(operator):
    operator.hears(study_text("new", more=PRIVATE))
    shown = CliRunner().invoke(app, ["silo", "status", str(operator.file)])
    assert shown.exit_code == 2 and "FAULT  `cosilo silo serve` is not running" in shown.output
    assert "WAITS  study new" in shown.output and "study s:" not in shown.output


def test_a_monitor_is_told_of_a_shrunken_table_until_it_is_whole_again(operator):
    whole = (table := operator.file.with_suffix(".csv")).read_text()
    table.write_text("".join(whole.splitlines(keepends=True)[:20]))
    assert "shrunk sharply" in operator.types("check")
    assert (1, "study s: its table has shrunk") in signs(operator)
    table.write_text(whole)
    assert "Error" not in operator.types("check")
    assert [text for level, text in signs(operator) if level == 1] == []


def signs(operator):
    return [(level, text.partition(".")[0]) for level, text in vital_signs(operator.config)]


def test_entries_of_a_policy_that_can_match_nothing_are_named(operator):
    right = "9343-976a-67c9-d99c-93a2-20a7-7cdb-d30b"
    with operator.file.open("a") as file:
        file.write('\n[policy]\nkinds = ["logistic", "descibe"]\n[policy.auto_approve]\n')
        file.write(f'members = {{ right = "{right}", cut = "{right[:-1]}" }}\n')
    faults = [line for line in operator.types("check").splitlines() if "FAULT" in line]
    assert len(faults) == 2
    assert "did you mean 'describe'" in faults[0] and "no fingerprint for cut" in faults[1]


def test_logs_have_times_and_stay_small(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 1000)
    stream = logs.LogStream(tmp_path / "a.log")
    for number in range(500):
        print("line", number, file=stream)
    assert sorted(f.name for f in tmp_path.iterdir()) == ["a.log", "a.log.1", "a.log.2", "a.log.3"]
    assert all(file.stat().st_size < 1100 for file in tmp_path.iterdir())
    assert logs.last_line(tmp_path / "a.log") == "line 499"
    assert (tmp_path / "a.log").read_text()[:4].isdecimal()
