"""A silo's files are cut, emptied or lost, and its disk fills up."""

import errno
import os

import numpy as np
import pytest
from hub_members import member
from operators import Operator
from sites import study_text

from cosilo.core.errors import CosiloError
from cosilo.silos.messages import Position
from cosilo.silos.records import keys
from cosilo.silos.records.audit import AuditLog
from cosilo.silos.records.journal import Locals

STUDY, OTHER = study_text("s"), study_text("other")


@pytest.fixture
def operator(tmp_path):
    operator = Operator(tmp_path)
    operator.approve_in_advance()  # which a damaged rejection must not fall back on
    for name, text in (("other", OTHER), ("s", STUDY)):
        operator.hears(text)
        operator.types("approve", name, "--yes", "--runs", "2")
    return operator


def file_of(operator, name, kind):
    proposals = operator.config.home.glob("studies/*.proposal.json")
    (file,) = (file for file in proposals if f'\\"name\\":\\"{name}\\"' in file.read_text())
    return file.with_name(file.name.replace("proposal", kind))


@pytest.mark.parametrize("name", ["s", "other"])
@pytest.mark.parametrize("kind", ["proposal", "decision"])
@pytest.mark.parametrize("content", [b"", b'{"format": 1, "pro', b"\xff\0", b'{"format": 9}'])
def test_reject_works_whichever_file_is_damaged(operator, name, kind, content):
    (file := file_of(operator, name, kind)).write_bytes(content)
    assert file.name in operator.types("studies")
    assert operator.types("reject", "s") == "Rejected s.\n"
    assert "rejected" in operator.is_asked(STUDY, "r1")


def test_a_damaged_decision_stops_its_own_study_until_it_is_made_again(operator):
    (file := file_of(operator, "s", "decision")).write_text("")
    assert file.name in operator.hears(STUDY) and operator.hears(OTHER) is True
    assert "Approved" in operator.types("approve", "s", "--yes")
    assert operator.hears(STUDY) is True


def test_a_run_whose_record_is_empty_is_named_and_still_counts(operator):
    operator.is_asked(STUDY, "r1")
    (operator.config.home / "runs/r1/run.json").write_text("")
    assert "runs/r1/run.json is damaged" in operator.types("check")
    assert operator.is_asked(STUDY, "r2") is None
    assert "used up" in operator.is_asked(STUDY, "r3")


def test_a_log_cut_in_mid_entry_is_named_and_only_open_runs_end(operator):
    operator.is_asked(STUDY, "r1", end=False)
    log = AuditLog(operator.config.home).file
    os.truncate(log, log.stat().st_size - 30)
    operator.agent._runs.clear()
    assert "audit.jsonl) was cut during this run" in operator.is_asked(STUDY, "r1")
    assert operator.is_asked(STUDY, "r2", end=False) is None
    operator.agent._runs.clear()
    assert operator.is_asked(STUDY, "r2") is None
    shown = operator.types("log")
    assert 'left a run: run="r2"' in shown and f"line 5 of {log}" in shown


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_deleted_log_is_noticed_even_after_more_is_written(operator, goes_on):
    for file in operator.config.home.glob("audit.*"):
        file.unlink()
    assert not goes_on or operator.is_asked(STUDY, "r1") is None
    for command in ("log", "check"):
        assert "Error" in (shown := operator.types(command)) and "audit.jsonl" in shown


def test_lost_keys_are_not_replaced_until_the_silo_joins_again(enrolment):
    joined = member(enrolment, "a")
    before = keys.identity(joined.config).public
    (joined.config.home / "keys.json").unlink()
    for use in (keys.identity, keys.row_key):
        with pytest.raises(CosiloError, match=r"keys\.json\) are lost"):
            use(joined.config)
    joined.join(enrolment.invite("a"))
    assert keys.identity(joined.config).public != before


@pytest.mark.parametrize(("code", "words"), [(errno.ENOSPC, "full"), (errno.EROFS, "read-only")])
def test_a_disk_that_takes_nothing_is_named(operator, monkeypatch, code, words):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    for writer in ("os.fsync", "tempfile.TemporaryFile"):
        monkeypatch.setattr(writer, refuse)
    assert f"Its disk is {words}" in operator.is_asked(STUDY, "r1")
    assert f"FAULT  records: The disk of {operator.config.home} is {words}" in operator.types(
        "check"
    )
    assert not list(operator.config.home.rglob(".partial*"))
    assert "Rejected" in operator.types("reject", "s") and operator.hears(STUDY) is not True


@pytest.mark.parametrize("left", [0, 17, 21, 50])
def test_a_head_that_a_crash_has_cut_breaks_no_chain(tmp_path, left):
    (log := AuditLog(tmp_path)).append("first")
    os.truncate(tmp_path / "audit.head", left)
    log.append("second")
    assert [entry["event"] for entry in log.verified()] == ["first", "second"]


def test_private_state_that_is_cut_or_lost_is_not_taken_for_none(tmp_path):
    first, second = (Position(analysis=1, phase=0, step=step) for step in (9, 10))
    (kept := Locals(tmp_path)).save(first, {}, None)
    kept.save(second, {"variate": np.ones(9)}, first)
    assert Locals(tmp_path).load(first) == {}
    os.truncate(file := next(tmp_path.glob("*.safetensors")), 100)
    with pytest.raises(CosiloError, match=f"{file.name} is damaged"):
        Locals(tmp_path).load(second)
    file.unlink()
    with pytest.raises(CosiloError, match="is lost"):
        Locals(tmp_path).load(second)


def test_private_state_is_kept_for_the_last_two_sums_and_may_shrink(tmp_path):
    steps, kept = [Position(analysis=1, phase=0, step=step) for step in range(4)], Locals(tmp_path)
    for size, before, step in zip((900, 90, 9, 1), [None, *steps], steps, strict=False):
        kept.save(step, {"owed": np.arange(size)}, before)
    last = [Locals(tmp_path).load(step)["owed"].tolist() for step in steps[2:]]
    assert last == [[*range(9)], [0]]
    sizes = [file.stat().st_size for file in tmp_path.iterdir() if file.suffix != ".first"]
    assert len(sizes) == 2 and max(sizes) < 300


def test_private_state_that_a_crash_left_half_written_goes_with_the_rest(tmp_path):
    (kept := Locals(tmp_path)).save(Position(analysis=1, phase=0, step=0), {"x": np.ones(3)}, None)
    (tmp_path / ".partial-abc").write_bytes(b"half")
    kept.clear()
    assert not [*tmp_path.iterdir()]
