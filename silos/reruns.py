"""Telling how many rows have changed since a study's last run, from keyed hashes of them."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..learning.columns import UNIT
from ..learning.model import pack, unpack
from ..learning.phase import Rows
from ..storage.atomic import write_atomically
from .tables.hashes import row_hashes


def changed_rows(new: NDArray[np.uint64], old: NDArray[np.uint64]) -> int:
    """Of two sorted lists with repeats. An edited row counts once, not as one gone and one new."""
    rank = np.arange(len(new)) - np.searchsorted(new, new)
    copies = np.searchsorted(old, new, side="right") - np.searchsorted(old, new)
    return max(len(new), len(old)) - int((rank < copies).sum())


class Snapshot:
    """The rows of one analysis, as hashes."""

    def __init__(self, home: Path, name: str, rows: Rows, key: bytes) -> None:
        self._file = home / "last_rows" / f"{name}.safetensors"
        frames = (rows.train, rows.test)
        self._hashes = np.concatenate([row_hashes(frame, key) for frame in frames])
        whole = hashlib.sha256(self._hashes.data)
        for frame in frames:
            whole.update(b"%d " % frame.height + frame[UNIT].to_numpy().tobytes())
        self.digest = whole.hexdigest()

    def changed(self) -> int:
        if not self._file.exists():
            return 0
        return changed_rows(np.sort(self._hashes), unpack(self._file.read_bytes())[0]["hashes"])

    def save(self) -> None:
        write_atomically(self._file, pack({"hashes": np.sort(self._hashes)}, {"format": 1}))
