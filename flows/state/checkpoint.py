"""What a run's next sum shows, kept so that a crash at any moment leaves the last or the next.

Two files take turns. Each is a header, the state that silos are sent, the rest, and a checksum; the
higher number wins. Overwriting in place takes a third of the time of a new file. A checkpoint is
then copied to the other file, as silos refuse to go back to the sum before; a large one while they
work. The hub sends the first part as it is, so after a resume the silos see the very same bytes.
"""

import shutil
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3
from pydantic import BaseModel

from ...core.arrays import Arrays, pieces, unpack
from ...core.atomic import private_opener, sync, write_atomically
from ...core.errors import CosiloError
from ...core.record import Record
from ...learning.method.sums import broadcast
from ...silos.messages import MAX_PAYLOAD_BYTES, WITHOUT_TEST, Position
from ..hub.control import Payload

_HEADER = struct.Struct(">QQQ")  # the checkpoint's number, and the lengths of its two parts
_COPIED_AT_ONCE = 1 << 20  # bytes


class SumsMade(BaseModel):
    """How far one procedure has come, and who has missed which of its sums."""

    rounds: int = 0
    sums: dict[int, int] = {}  # by their place in its list
    repeats: dict[int, int] = {}  # noisy sums that were drawn again, and so cost again
    missed: dict[str, list[tuple[int, int]]] = {}  # by silo: each first and last round in a row
    missed_sums: dict[str, list[str]] = {}  # by silo: the names of those that are of no round
    failure: str | None = None  # why it ended without a result

    def miss(self, silo: str, round: int | None, name: str) -> None:
        if round is None:
            self.missed_sums[silo] = [*dict.fromkeys([*self.missed_sums.get(silo, ()), name])]
            return
        spans = self.missed.setdefault(silo, [])
        first = spans.pop()[0] if spans and spans[-1][1] >= round - 1 else round
        spans.append((first, round))


class Progress(Record):
    format: int = 2
    analysis: int = 0
    restart: int = 0
    phase: int = 0
    step: int = 0
    journalled: int = 0  # the bytes of the analysis's journal that lead here
    silos: list[str]  # those that take part; a silo that misses the counts sits the run out
    kept: dict[str, Position] = {}  # the last sum that included each silo
    exponents: list[int] | None = None  # the scales to try in a loop's next sum
    tallies: list[SumsMade] = []

    @property
    def position(self) -> Position:
        return Position(
            analysis=self.analysis, restart=self.restart, phase=self.phase, step=self.step
        )


def payload_of(state: Arrays, tested: bool) -> list[memoryview]:
    """What silos are sent."""
    public = pieces(broadcast(state), None if tested else WITHOUT_TEST)
    if sum(map(len, public)) > MAX_PAYLOAD_BYTES:
        raise CosiloError(f"The model is over {MAX_PAYLOAD_BYTES:,} bytes. Make it smaller.")
    return public


class Checkpoints:
    """The two files of one procedure, which is numbered `analysis` in the run."""

    def __init__(self, folder: Path, analysis: int) -> None:
        self._files = [folder / f"checkpoint-{analysis}{turn}" for turn in "ab"]  # the next first
        self._number = 0
        self.damaged: list[Path] = []  # as `load` found
        self._copying: threading.Thread | None = None

    @property
    def exist(self) -> bool:
        return any(file.exists() for file in self._files)

    def save(self, progress: Progress, state: Arrays, tested: bool) -> Payload:
        shown, public = broadcast(state), payload_of(state, tested)
        size = sum(map(len, public))
        kept = {name: array for name, array in state.items() if name not in shown}
        more = sum(map(len, rest := pieces(kept, progress.model_dump_json())))
        self._number += 1
        parts = [memoryview(_HEADER.pack(self._number, size, more)), *public, *rest]
        parts.append(memoryview(_checksum(parts)))
        self.wait()
        _overwrite(file := self._files[0], parts)
        self._files.reverse()
        self._mirror(size + more)
        return Payload(str(file), _HEADER.size, size)

    def _mirror(self, size: int) -> None:
        """Both files are opened here, so that a copy never brings back one that was deleted."""
        other, latest = self._files
        with suppress(OSError):
            streams = open(other, "r+b", opener=private_opener), latest.open("rb")  # noqa: SIM115
            if size <= _COPIED_AT_ONCE:
                _copy(*streams)
            else:
                self._copying = threading.Thread(target=_copy, args=streams)
                self._copying.start()

    def wait(self) -> None:
        """Waits until the latest checkpoint is in both files."""
        if self._copying:
            self._copying.join()

    def load(self, mends: bool = False) -> tuple[Progress, Arrays, Payload]:
        """The latest checkpoint that is whole. With `mends`, it is copied over the other file."""
        present = [file for file in self._files if file.exists()]
        whole = {file: header for file in present if (header := _header_if_whole(file))}
        self.damaged = [file for file in present if file not in whole]
        if not whole:
            raise CosiloError(
                f"{self.damaged[0]} is damaged, or this run began under an earlier release of "
                "cosilo, so it cannot be resumed. Start it afresh with `cosilo run`."
            )
        self._number, *lengths = whole[file := max(whole, key=whole.__getitem__)]
        self._files.sort(key=lambda each: each == file)
        with file.open("r+b") as stream:
            sync(stream.fileno())  # it must last while the other is overwritten
            stream.seek(_HEADER.size)
            (shown, _), (rest, about) = (unpack(stream.read(length)) for length in lengths)
        progress = Progress.parse(str(about).encode(), file)
        if mends and [*whole.values()].count(whole[file]) == 1:
            self._mirror(0)
        return progress, shown | rest, Payload(str(file), _HEADER.size, lengths[0])


def _checksum(parts: Iterable[bytes | memoryview]) -> bytes:
    whole = blake3()
    for part in parts:
        whole.update(part)
    return whole.digest()


def _overwrite(file: Path, parts: list[memoryview]) -> None:
    if not file.exists():
        write_atomically(file, *parts)
        return
    with file.open("r+b") as stream:
        stream.writelines(parts)
        stream.flush()
        sync(stream.fileno())


def _copy(to: BinaryIO, source: BinaryIO) -> None:
    with suppress(OSError), to, source:  # the next checkpoint meets a full disk too, and says so
        shutil.copyfileobj(source, to, _COPIED_AT_ONCE)


def _header_if_whole(file: Path) -> tuple[int, ...] | None:
    content = memoryview(file.read_bytes())
    if len(content) < _HEADER.size:
        return None
    header = _HEADER.unpack(content[: _HEADER.size])
    end = _HEADER.size + sum(header[1:])
    return header if content[end : end + blake3.digest_size] == _checksum([content[:end]]) else None
