import os

import numpy as np
import pytest

from cosilo.core.errors import CosiloError
from cosilo.flows.state.checkpoint import Checkpoints, Progress


def saved(folder, size):
    checkpoints = Checkpoints(folder, 0)
    for step in range(3):
        payload = checkpoints.save(Progress(silos=[], step=step), {"w": np.full(size, step)}, True)
    return payload.path


def flip(file):
    with open(file, "r+b") as stream:  # noqa: PTH123
        stream.seek(200)
        stream.write(b"!")


@pytest.mark.parametrize(("size", "step"), [(100, 2), (1_000_000, 1)])
@pytest.mark.parametrize("damage", [0, 10, 500, flip, os.unlink])
def test_a_damaged_checkpoint_gives_way_to_the_other(tmp_path, size, step, damage):
    newest = saved(tmp_path, size)
    damage(newest) if callable(damage) else os.truncate(newest, damage)
    checkpoints = Checkpoints(tmp_path, 0)
    progress, state, _ = checkpoints.load()
    assert progress.step == step and (state["w"] == step).all()
    assert [*map(str, checkpoints.damaged)] == [newest] * (damage is not os.unlink)
    assert checkpoints.save(Progress(silos=[], step=9), state, True).path == newest
    assert Checkpoints(tmp_path, 0).load()[0].step == 9


def test_with_both_damaged_the_run_does_not_start_over_unnoticed(tmp_path):
    saved(tmp_path, 100)
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert Checkpoints(tmp_path, 0).exist
    with pytest.raises(CosiloError, match="checkpoint-0a is damaged"):
        Checkpoints(tmp_path, 0).load()
