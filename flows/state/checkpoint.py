"""What a run's next sum shows, kept so that a crash at any moment leaves the last or the next.

Two files take turns. Each is a header, the state that silos are sent, then the rest. The header is
written once the body is on disk, and the higher number wins. Overwriting in place takes a third of
the time of a new file. The hub sends the first part as it is, so after a resume the silos see the
very same bytes.
"""

import struct
from pathlib import Path

from pydantic import BaseModel

from ...core.arrays import Arrays, pack, pieces, unpack
from ...core.atomic import sync, write_atomically
from ...core.errors import CosiloError
from ...core.record import Record
from ...learning.method.sums import broadcast
from ...silos.messages import MAX_PAYLOAD_BYTES, WITHOUT_TEST, Position
from ..hub.control import Payload

_HEADER = struct.Struct(">QQQ")  # the checkpoint's number, and the lengths of its two parts


class SumsMade(BaseModel):
    """Of one procedure."""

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
    """Of one analysis."""

    def __init__(self, folder: Path, analysis: int) -> None:
        self._files = [folder / f"checkpoint-{analysis}{turn}" for turn in "ab"]
        self._number = max(self._header(file)[0] for file in self._files)

    @staticmethod
    def _header(file: Path) -> tuple[int, ...]:
        if not file.exists():
            return 0, 0, 0
        with file.open("rb") as stream:
            return _HEADER.unpack(stream.read(_HEADER.size).ljust(_HEADER.size, b"\0"))

    @property
    def exist(self) -> bool:
        return self._number > 0

    def save(self, progress: Progress, state: Arrays, tested: bool) -> Payload:
        shown, public = broadcast(state), payload_of(state, tested)
        size = sum(map(len, public))
        rest = pack({k: a for k, a in state.items() if k not in shown}, progress.model_dump_json())
        number = self._number + 1
        if not (file := self._files[number % 2]).exists():
            write_atomically(file, bytes(_HEADER.size))
        header = memoryview(_HEADER.pack(number, size, len(rest)))
        with file.open("r+b") as stream:
            for offset, parts in ((_HEADER.size, [*public, memoryview(rest)]), (0, [header])):
                stream.seek(offset)
                stream.writelines(parts)
                stream.flush()
                sync(stream.fileno())
        self._number = number
        return Payload(str(file), _HEADER.size, size)

    def load(self) -> tuple[Progress, Arrays, Payload]:
        file = self._files[self._number % 2]
        lengths = [min(length, file.stat().st_size) for length in self._header(file)[1:]]
        with file.open("rb") as stream:
            stream.seek(_HEADER.size)
            (shown, _), (rest, about) = (unpack(stream.read(length)) for length in lengths)
        progress = Progress.parse(str(about).encode(), file)
        if progress.format < 2:
            raise CosiloError(
                "This run began under an earlier release of cosilo, whose sums came in another "
                "order, so it cannot be resumed. Start it afresh with `cosilo run`."
            )
        return progress, shown | rest, Payload(str(file), _HEADER.size, lengths[0])
