"""A table's memory of its releases on disk: files of arrays, which hold patients' values."""

import mmap
from pathlib import Path

import numpy as np

from ...core.arrays import Array, Arrays, pack, pieces, read_arrays, unpack
from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ...core.record import Record
from ...learning.leverage.memory import Entry, Memory, Vector
from ...learning.leverage.published import Published
from ...learning.leverage.screening import Archive
from ...privacy.identity import digest


class Contents(Record):
    releases: list[tuple[Published, list[Entry]]] = []
    is_number: dict[str, bool] = {}
    words: list[str] = []
    vectors: list[str] = []
    cohorts: int = 0


def memory_file(home: Path, table: str) -> Path:
    return home / "releases" / f"{digest('table', table)[:32]}.safetensors"


def read_memory(file: Path) -> tuple[Contents, Arrays]:
    """The arrays are read from disk only when they are used."""
    if not file.exists():
        return Contents(), {}
    try:
        with file.open("rb") as stream:
            content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        arrays, about = unpack(memoryview(content))
    except (CosiloError, ValueError):
        raise CosiloError(
            f"Its memory of the table's releases (releases/{file.name} in its .cosilo folder) is "
            "damaged. Its operator must restore it from a backup."
        ) from None
    return Contents.parse(str(about).encode(), file), arrays


def _shrunk(array: Array) -> Array:
    """Flags as bits, with a last one that marks their end, and numbers no wider than they need."""
    if array.dtype == bool:
        return np.packbits(np.append(array, True))
    with np.errstate(over="ignore"):
        fits = all((part.astype(np.float32) == part).all() for part in (array[:1000], array))
    return array.astype(np.float32) if fits else array


def _expanded(array: Array) -> Array:
    if array.dtype != np.uint8:
        return array
    bits = np.unpackbits(array).view(bool)
    return bits[: len(bits) - 1 - bits[:-9:-1].argmax()]


class StoredArchive(Archive):
    """Without a `file`, as in a rehearsal, nothing is remembered beyond the run's own `folder`."""

    def __init__(self, file: Path | None, folder: Path) -> None:
        self._file, self._notes = file, folder / "local-singled-out.safetensors"
        self._curves_at = file.with_suffix("") if file else folder / "local"
        self._found = read_arrays(self._notes)[0] if self._notes.exists() else {}

    def note(self, found: Arrays) -> None:
        write_atomically(self._notes, pack(found, {"format": 1}))
        super().note(found)

    def _curve_file(self, key: str = "*") -> Path:
        name = key if key == "*" else digest("curve", key)[:32]
        return self._curves_at.with_name(f"{self._curves_at.name}-curve-{name}.safetensors")

    def _curve_files(self, without: str) -> list[Path]:
        files = self._curves_at.parent.glob(self._curve_file().name)
        return [file for file in files if file != self._curve_file(without)]

    def curves(self, without: str) -> list[Arrays]:
        return [read_memory(file)[1] for file in self._curve_files(without)]

    def remember_curve(self, key: str, curve: Arrays, alone: bool) -> None:
        write_atomically(self._curve_file(key), *pieces(curve, Contents().model_dump_json()))
        for file in self._curve_files(key) if alone else ():
            file.unlink()

    def releases(self) -> list[Published]:
        return [release for release, _ in read_memory(self._file)[0].releases] if self._file else []

    def memory(self) -> Memory:
        if self._file is None or not self._file.exists():
            return Memory()
        contents, arrays = read_memory(self._file)
        return Memory(
            dict(contents.releases),
            [_expanded(arrays[f"cohort.{i}"]) for i in range(contents.cohorts)],
            [
                Vector(name, _expanded(arrays[f"known.{i}"]), _expanded(arrays[f"values.{i}"]))
                for i, name in enumerate(contents.vectors)
            ],
            arrays["patients"],
            {name: arrays[f"words.{i}"] for i, name in enumerate(contents.words)},
            contents.is_number,
            arrays["places"],
            arrays["exposed"],
        )

    def remember(self, memory: Memory) -> None:
        if self._file is None:
            return
        arrays = {name: getattr(memory, name) for name in ("patients", "places", "exposed")}
        arrays |= {f"words.{i}": words for i, words in enumerate(memory.words.values())}
        arrays |= {f"cohort.{i}": _shrunk(cohort) for i, cohort in enumerate(memory.cohorts)}
        for i, (_, known, values) in enumerate(memory.vectors):
            arrays |= {f"known.{i}": _shrunk(known), f"values.{i}": _shrunk(values)}
        contents = Contents(
            releases=list(memory.releases.items()),
            is_number=memory.is_number,
            words=list(memory.words),
            vectors=[vector.name for vector in memory.vectors],
            cohorts=len(memory.cohorts),
        )
        write_atomically(self._file, *pieces(arrays, contents.model_dump_json()))
