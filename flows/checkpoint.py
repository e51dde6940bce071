"""A run's state after each sum, in one file that is replaced atomically.

The file is a length, the state that silos are sent, then the rest. The hub sends the first part
as it is, so after a resume the silos see the very same bytes.
"""

import struct
from pathlib import Path

from pydantic import BaseModel

from ..learning.model import pack, unpack
from ..learning.phase import Arrays, broadcast
from ..privacy.errors import CosiloError
from ..silos.messages import MAX_PAYLOAD_BYTES, Position
from ..storage.atomic import write_atomically
from ..storage.record import Record
from .control import Payload

_LENGTH = struct.Struct(">Q")


class Tally(BaseModel):
    """Of one analysis."""

    rounds: int = 0
    sums: dict[int, int] = {}  # by phase
    repeats: dict[int, int] = {}  # noisy sums that were drawn again, and so cost again


class Progress(Record):
    analysis: int = 0
    phase: int = 0
    silos: list[str]  # those that take part; a silo that misses the counts sits the run out
    kept: dict[str, Position] = {}  # the last sum that included each silo
    tallies: list[Tally] = []


def save(file: Path, progress: Progress, state: Arrays) -> Payload:
    shown = broadcast(state)
    public = pack(shown)
    if len(public) > MAX_PAYLOAD_BYTES:
        raise CosiloError(f"The model is over {MAX_PAYLOAD_BYTES:,} bytes. Make it smaller.")
    rest = pack({k: a for k, a in state.items() if k not in shown}, progress.model_dump_json())
    write_atomically(file, _LENGTH.pack(len(public)), public, rest)
    return Payload(str(file), _LENGTH.size, len(public))


def load(file: Path) -> tuple[Progress, Arrays, Payload]:
    with file.open("rb") as stream:
        length = min(int.from_bytes(stream.read(_LENGTH.size)), file.stat().st_size)
        shown, _ = unpack(stream.read(length))
        rest, about = unpack(stream.read())
    progress = Progress.parse(str(about).encode(), file)
    return progress, shown | rest, Payload(str(file), _LENGTH.size, length)
