"""Whether two of a silo's tables may hold the same patients.

That is judged on the whole tables, whatever a study reads or filters, and doubt counts as yes.
"""

import time
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl

from ...core.errors import DataError
from ...learning.cells.spelling import MISSING_FOLDED, as_text, fold
from ..source import Source
from .hashes import Hashes, add_column
from .read import read_table
from .request import Raw, TableRequest, joined

_SHARED = 0.1  # of the smaller table, beyond what would be in the larger by chance
_ALIKE = 0.8  # where chance alone matches this share of the rows, they cannot be told apart
_KEPT_SECONDS = 600  # the longest that an answer is kept, as a database does not show its changes


def _files(folder: Path, source: Source) -> list[Path]:
    names = source.path, source.test_path, None if source.is_postgres else source.database
    return [(folder / Path(name).expanduser()).resolve() for name in names if name]


def same_place(folder: Path, first: Source, second: Source) -> bool:
    """Whether both name one file, sheet or query."""

    def places(source: Source) -> set[object]:
        wholes = [*map(str, _files(folder, source))] or [str(source.database)]
        return {(whole, source.sheet, source.query) for whole in wholes}

    return not places(first).isdisjoint(places(second))


def same_patients(folder: Path, first: Source, second: Source) -> bool:
    if same_place(folder, first, second):
        return True
    if first.other_patients or second.other_patients:
        return False
    try:
        stamp = [file.stat().st_mtime_ns for file in _files(folder, first) + _files(folder, second)]
        period = time.time() // _KEPT_SECONDS
        return _compared(folder, first.model_dump_json(), second.model_dump_json(), *stamp, period)
    except (DataError, OSError):
        return True


@lru_cache(maxsize=256)
def _compared(folder: Path, first: str, second: str, *_when: object) -> bool:
    sources = [Source.model_validate_json(text) for text in (first, second)]
    # Columns are paired by the site's own names, and by those that `rename` gives them.
    names = [_names(folder, source) for source in sources]
    pairs = sorted({(names[0][name], names[1][name]) for name in names[0].keys() & names[1].keys()})
    units = [own.get(fold(s.unit or "")) for own, s in zip(names, sources, strict=True)]
    if units[0] and units[1]:
        pairs = [(units[0], units[1]), *(pair for pair in pairs if list(pair) != units)]
    if not pairs:
        return False
    sides = zip(sources, zip(*pairs, strict=True), strict=True)
    words = [_words(folder, source, columns) for source, columns in sides]
    for i, pair in enumerate(pairs):
        is_unit = pair[0] == units[0] or pair[1] == units[1]
        if is_unit and _matched(*(np.unique(own[i]) for own in words))[0] >= _SHARED:
            return True
    rows = [own.sum(axis=0) for own in words]
    found, chance = _matched(*rows)
    if chance > _ALIKE:
        return found > _ALIKE and 2 * len(pairs) > min(len(set(own.values())) for own in names)
    # One column may differ between two exports, such as a date or a row's number.
    less_one = (_matched(rows[0] - a, rows[1] - b) for a, b in zip(*words, strict=True))
    return found >= chance + _SHARED or any(f >= c + _SHARED for f, c in less_one)


def _matched(*tables: Hashes) -> tuple[float, float]:
    """The share of the smaller table's rows that the larger has, and what chance would give.

    Good, "The Population Frequencies of Species" (1953): a new row is unlike all others about as
    often as a row is the only one of its kind.
    """
    smaller, larger = sorted(map(pl.Series, tables), key=len)
    found = smaller.is_in(larger.implode()).sum() / max(len(smaller), 1)
    return float(found), float(larger.is_duplicated().sum() / max(len(larger), 1))


def _read(folder: Path, source: Source, names: tuple[str, ...]) -> list[Raw]:
    """Any columns, the unit and private ones too. A row's fault must not decide a refusal."""
    labels = dict.fromkeys(names, "A column")
    request = TableRequest(source, labels, labels=labels, private=names, on_fault=lambda *_: None)
    return read_table(folder, request)


def _names(folder: Path, source: Source) -> dict[str, str]:
    """From each folded name of a column to the one by which it is read."""
    header = _read(folder, source, ())[0].header
    renamed = TableRequest(source).renamed(header, "The table")
    both = zip([*header, *renamed], renamed * 2, strict=True)
    return {fold(name): new for name, new in both if name.strip()}


def _words(folder: Path, source: Source, names: tuple[str, ...]) -> Hashes:
    """By column, a word for each cell that is the same in whatever format it was saved."""
    parts = _read(folder, source, names)
    words = np.zeros((len(names), sum(part.height for part in parts)), np.uint64)
    for i, name in enumerate(names):
        pieces = [part.columns[name] for part in parts]
        if any(piece.dtype.is_nested() or piece.dtype == pl.Binary for piece in pieces):
            continue
        text = as_text(joined(pieces)).str.strip_chars()
        text = text.str.to_lowercase().replace(sorted(MISSING_FOLDED), None)
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False).round_sig_figs(13)
        cells = numbers.cast(pl.String).fill_null(text).hash()
        add_column(words[i], cells.to_numpy(writable=True), str(i), b"")
    return words
