"""The journal of an analysis: all that its method was told, from which it is replayed.

Each entry is a length and a file of arrays. The first is the warm start's model, if any. A
checkpoint says how much of the journal is valid, so a crash in mid-entry does no harm.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

from ...core.arrays import pieces, unpack
from ...core.atomic import sync, write_atomically
from ...core.errors import CosiloError
from ...learning.method import Total

_LENGTH = struct.Struct(">Q")


class TotalsJournal:
    def __init__(self, folder: Path, analysis: int) -> None:
        self._file = folder / f"totals-{analysis}"

    def append(self, end: int, phase: int, total: Total) -> int:
        """Writes an entry after the first `end` bytes, and gives the new end."""
        if end == 0:
            write_atomically(self._file)
        self._require(end)  # or the gap would be filled with zeros
        parts = pieces(total, {"format": 1, "phase": phase, "silos": total.silos})
        with self._file.open("r+b") as stream:
            stream.seek(end)
            stream.writelines([_LENGTH.pack(sum(map(len, parts))), *parts])
            stream.flush()
            sync(stream.fileno())
            return stream.tell()

    def _require(self, end: int) -> None:
        if not self._file.exists() or self._file.stat().st_size < end:
            raise CosiloError(f"{self._file} is damaged or missing. Start the run afresh.")

    def read(self, end: int) -> Iterator[tuple[int, Total]]:
        self._require(end)
        with self._file.open("rb") as stream:
            while stream.tell() < end:
                arrays, about = unpack(stream.read(_LENGTH.unpack(stream.read(_LENGTH.size))[0]))
                yield about["phase"], Total(arrays, about["silos"])
