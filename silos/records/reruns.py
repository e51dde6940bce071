"""Telling how many rows have changed since a study's last run, from keyed hashes of them."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...core.arrays import pack, unpack
from ...core.atomic import write_atomically
from ...learning.cells.columns import UNIT
from ...learning.method import Rows
from ...learning.method.rows import Changed
from ..tables.hashes import row_hashes


def changed_rows(new: NDArray[np.uint64], old: NDArray[np.uint64]) -> int:
    """Of two sorted lists with repeats. An edited row counts once, not as one gone and one new."""
    rank = np.arange(len(new)) - np.searchsorted(new, new)
    copies = np.searchsorted(old, new, side="right") - np.searchsorted(old, new)
    return max(len(new), len(old)) - int((rank < copies).sum())


class Snapshot:
    """The rows of one analysis as hashes, and those that earlier releases were computed from."""

    def __init__(self, home: Path, name: str, id: str, rows: Rows, key: bytes) -> None:
        train, test = row_hashes(rows.train, key), row_hashes(rows.test, key)
        whole = hashlib.sha256()
        for hashes, frame in ((train, rows.train), (test, rows.test)):
            whole.update(
                b"%d " % frame.height + hashes.tobytes() + frame[UNIT].to_numpy().tobytes()
            )
        self.digest = whole.hexdigest()
        folder = home / "last_rows" / name
        # Counts are kept by proposal, so that filtering out a refused level is not itself refused.
        self._unsaved = {
            "train": (folder / "train.safetensors", train),
            "test": (folder / "test.safetensors", test),
            "counted": (folder / f"counted-{id}.safetensors", train),
        }

    def changed(self) -> Changed:
        return Changed(
            **{
                part: changed_rows(np.sort(hashes), unpack(file.read_bytes())[0]["hashes"])
                for part, (file, hashes) in self._unsaved.items()
                if file.exists()
            }
        )

    def note(self, opening: bool, tested: bool) -> None:
        """Before a sum: remember the rows that it draws on."""
        parts = ["counted"] if opening else ["counted", "train", *["test"] * tested]
        for part in self._unsaved.keys() & parts:
            file, hashes = self._unsaved.pop(part)
            write_atomically(file, pack({"hashes": np.sort(hashes)}, {"format": 1}))
