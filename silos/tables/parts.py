"""A table's file or query, with that of its held-out rows, and which rows are held out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from ...core.arrays import Array
from ...core.errors import DataError
from ...learning.cells.columns import ROW, UNIT, Column
from ...learning.cells.faults import OnFault
from ...learning.cells.reader import Cells
from ...learning.method import Method, Predictor
from ...learning.method.rows import WholeTable
from ...learning.method.study import Study
from ..config import SiloConfig
from ..source import Source
from . import holdout, needs
from .hashes import shortened, words_of
from .holdout import Basis
from .read import cells_of, read_table
from .trained import Holdout


@dataclass(frozen=True)
class Part:
    """The rows of one file or query."""

    cells: Cells
    identity: list[pl.Series]  # ROW and UNIT
    identified: pl.Series  # under [privacy], a row may lack its unit
    held_out: pl.Series
    held_out_then: dict[str, pl.Series]  # by analysis, under its champion's `Holdout`


def basis_of(methods: Collection[Method]) -> Basis:
    return Basis.of(column for method in methods for column in method.sources())


def _read(
    folder: Path,
    source: Source,
    methods: Collection[Method],
    spare: list[Column],
    on_fault: OnFault,
) -> list[Cells]:
    request = needs.request_for(source, methods, spare, on_fault)
    numeric = [name for name, number in basis_of(methods).is_number.items() if number]
    try:
        return [cells_of(raw, request, numeric) for raw in read_table(folder, request)]
    except DataError:
        # A fault in a column that the study does not use may cost a comparison, but not the run.
        if needs.request_for(source, methods, [], on_fault) == request:
            raise
    return _read(folder, source, methods, [], on_fault)


def read_parts(
    config: SiloConfig,
    study: Study,
    methods: Collection[Method],
    key: bytes,
    splits: Mapping[str, Holdout],
    remembered: Basis | None,
    on_fault: OnFault,
    only_checks: bool,
) -> tuple[list[Part], WholeTable]:
    """Read a table and split it. Cells are hashed for its memory unless `remembered` is None."""
    source, file = config.tables[study.table], Basis.file(config.home, study.table)
    by_row = not (source.unit or source.test_path or source.test_query)
    share = study.holdout if any(isinstance(method, Predictor) for method in methods) else None
    # Equal rows are numbered, so one of them moves the others. Under [privacy] that must change
    # nothing, and so they must be equal in all that the study reads.
    remembers = by_row and share and study.privacy is None
    stored = Basis.read(file) if remembers else None
    bases = [split.basis for split in splits.values() if by_row] + ([stored] if stored else [])
    bases += [remembered] if remembered else []
    spare = [column for method in methods for column in needs.champion_sources(method)]
    spare += [column for basis in bases for column in basis.columns()]
    tables = _read(config.folder, source, methods, spare, on_fault)
    basis = stored if stored and stored.is_number.keys() <= tables[0].raw.keys() else None
    if basis is None:
        basis = basis_of(methods)
        if remembers and not only_checks:
            found = {n: number for n, number in basis.is_number.items() if n in tables[0].raw}
            Basis(is_number=found).write(file)

    rows = pl.int_range(sum(cells.height for cells in tables), eager=True).alias(ROW)
    identity = rows.to_frame().with_columns(rows.alias(UNIT))
    identified = rows.is_not_null()
    if source.unit is not None:
        units = pl.concat([holdout.units_of(cells, source.unit) for cells in tables])
        identity, identified = identity.with_columns(units.alias(UNIT)), units.is_not_null()
        identity = identity.with_columns(pl.col(ROW).min().over(UNIT).alias(UNIT))

    def held_out(split: Holdout) -> pl.Series:
        if len(tables) > 1 or not split.share:
            return rows >= tables[0].height
        if by_row and study.privacy and split.basis != basis:
            return rows < 0
        if source.unit is not None:
            return holdout.by_unit(units, split.share, key)
        return holdout.by_row(tables[0], split.basis, split.share, key)

    now, then = held_out(Holdout(basis, share)), {n: held_out(old) for n, old in splits.items()}
    parts = [
        Part(
            cells,
            identity.slice(start, cells.height).get_columns(),
            identified.slice(start, cells.height),
            now.slice(start, cells.height),
            {name: held.slice(start, cells.height) for name, held in then.items()},
        )
        for start, cells in zip((0, tables[0].height), tables, strict=False)
    ]
    words: dict[str, Array] = {}
    is_number = {}
    if remembered is not None:
        is_number = basis_of([method for method in methods if method.leverage_tested]).is_number
        is_number |= (stored.is_number if stored else {}) | remembered.is_number
        for name, number in is_number.items():
            if all(name in cells.raw for cells in tables):
                own = [holdout.cell_words(cells, name, number, key) for cells in tables]
                words[name] = np.concatenate([*map(shortened, own)])
        if source.unit is not None:
            words[UNIT] = words_of(units, key)
    return parts, WholeTable(identity[UNIT].to_numpy(), words, is_number)
