import os

import numpy as np
import pytest

from cosilo.core.errors import CosiloError
from cosilo.flows.state.checkpoint import Checkpoints, Progress
from cosilo.flows.state.totals import TotalsJournal
from cosilo.learning.method import Total


def saved(folder, size):
    checkpoints = Checkpoints(folder, 0)
    for step in range(3):
        payload = checkpoints.save(Progress(silos=[], step=step), {"w": np.full(size, step)}, True)
    checkpoints.wait()
    return payload.path


def flip(file):
    with open(file, "r+b") as stream:  # noqa: PTH123
        stream.seek(200)
        stream.write(b"!")


@pytest.mark.parametrize("size", [100, 1_000_000])
@pytest.mark.parametrize("damage", [0, 10, 500, flip, os.unlink])
def test_a_damaged_checkpoint_gives_way_to_the_other(tmp_path, size, damage):
    newest = saved(tmp_path, size)
    damage(newest) if callable(damage) else os.truncate(newest, damage)
    checkpoints = Checkpoints(tmp_path, 0)
    progress, state, _ = checkpoints.load()
    assert progress.step == 2 and (state["w"] == 2).all()
    assert [*map(str, checkpoints.damaged)] == [newest] * (damage is not os.unlink)
    assert checkpoints.save(Progress(silos=[], step=9), state, True).path == newest
    checkpoints.wait()
    assert Checkpoints(tmp_path, 0).load()[0].step == 9


def test_a_resume_mends_the_damaged_one_so_that_the_other_may_go_next(tmp_path):
    os.truncate(saved(tmp_path, 1_000_000), 10)
    os.truncate(Checkpoints(tmp_path, 0).load(mends=True)[2].path, 10)
    assert Checkpoints(tmp_path, 0).load()[0].step == 2


def test_with_both_damaged_the_run_does_not_start_over_unnoticed(tmp_path):
    saved(tmp_path, 100)
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert Checkpoints(tmp_path, 0).exist
    with pytest.raises(CosiloError, match="checkpoint-0a is damaged"):
        Checkpoints(tmp_path, 0).load()


def test_a_journal_that_was_cut_is_not_padded_with_zeros(tmp_path):
    journal, total = TotalsJournal(tmp_path, 0), Total({"x": np.ones(100)}, 3)
    end = journal.append(0, 0, total)
    os.truncate(tmp_path / "totals-0", end - 200)
    with pytest.raises(CosiloError, match="totals-0 is damaged"):
        journal.append(end, 1, total)
