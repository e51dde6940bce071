"""Which rows are held out. That depends on values alone, so it survives a new export."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from ...core.record import Record
from ...learning.cells.columns import Column
from ...learning.cells.faults import Reading
from ...learning.cells.reader import Cells
from ...learning.cells.spelling import MISSING_FOLDED, fold, loose_key
from ...privacy.identity import digest
from .hashes import NULL, Hashes, add_column, mix, text_word, words_of

# Spreadsheets keep 15 digits, so the last 20 bits of a double are rounded away.
_HALF, _KEPT = np.uint64(1 << 19), np.uint64(2**64 - (1 << 20))


class Basis(Record):
    """The columns by which a table without a unit is split: those of the first study that did so.

    Later studies keep to them, so that no row changes sides with a study's features.
    """

    is_number: dict[str, bool]

    @classmethod
    def of(cls, columns: Iterable[Column]) -> Self:
        by_kind = sorted(columns, key=lambda column: column.kind == "number")
        return cls(is_number={column.name: column.kind == "number" for column in by_kind})

    @staticmethod
    def file(home: Path, table: str) -> Path:
        return home / "holdout" / f"{digest('table', table)[:32]}.json"

    def columns(self) -> list[Column]:
        return [Column(n, "number" if number else "text") for n, number in self.is_number.items()]


def units_of(cells: Cells, name: str) -> pl.Series:
    """Each row's unit as text. 7, 7.0 and 007 are one, since formats differ in which they keep."""
    text = cells.text(name, is_identifier=True)
    rounded = text.str.contains(r"^[0-9][.,][0-9]+E\+[0-9]+$")  # as a spreadsheet saves them
    if (raw := cells.raw[name]).dtype.is_float():
        rounded = raw.abs() > (2**24 if raw.dtype == pl.Float32 else 1e15)
    faults = {
        "a missing value. Fill it in: each row must say whose it is.": text.is_null(),
        "long identifiers that have lost digits. Export them as text.": rounded.fill_null(False),
    }
    units = cells.checked(name, Reading(text, faults))
    return units.str.replace(r"^0*([0-9]+?)([.,]0{1,2})?$", "${1}")


def _below(hashes: Hashes, share: float) -> pl.Series:
    return pl.Series(hashes < np.uint64(int(share * 2**64)))


def by_unit(units: pl.Series, share: float, key: bytes) -> pl.Series:
    return _below(words_of(units, key), share)


def _canonical(cell: str, mark: str) -> str | None:
    value = loose_key(cell, mark)
    if isinstance(value, str):
        return None if value in MISSING_FOLDED else value
    return f"{float(value) + 0.0:.10g}"


def by_family(families: pl.Series, share: float) -> pl.Series:
    """Hold out whole families, by a key that all silos share, so that they hold out the same."""
    return _below(words_of(families, b"family"), share) & families.is_not_null()


def by_row(cells: Cells, basis: Basis, share: float, key: bytes) -> pl.Series:
    total = np.full(cells.height, text_word("holdout", key), np.uint64)
    for name in sorted(cells.raw.keys() & basis.is_number.keys()):
        add_column(total, cell_words(cells, name, basis.is_number[name], key), fold(name), key)
    # Equal rows are told apart by their number among each other, so that they split too.
    hashes = pl.DataFrame({"hash": mix(total)})
    if hashes["hash"].n_unique() < cells.height:
        number = pl.int_range(pl.len(), dtype=pl.UInt64).over("hash")
        total = total + hashes.select(number).to_series().to_numpy()
    return _below(mix(total.copy()), share)


def cell_words(cells: Cells, name: str, is_number: bool, key: bytes) -> Hashes:
    """A word for each cell of a column, the same in whatever format the table is saved."""
    if not is_number:
        mark = cells.mark(name)

        def word(cell: str) -> int | None:
            return None if (text := _canonical(cell, mark)) is None else text_word(text, key)

        return cells.each(name, word, pl.UInt64).fill_null(int(NULL)).to_numpy(writable=True)
    words = words_of(cells.numbers(name, as_printed=True).values, key)
    words += _HALF
    words &= _KEPT
    return words
