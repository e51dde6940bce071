"""A silo's rows for each analysis of a study."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ...core.errors import DataError
from ...learning.cells.columns import ROW, UNIT, Column
from ...learning.cells.faults import own_errors
from ...learning.cells.filters import passing
from ...learning.cells.reader import Cells, complete
from ...learning.method import Method, Rows
from ...learning.method.study import Study
from ...learning.model import Model
from ...learning.predict import inputs, predict_cells
from ..config import SiloConfig
from ..source import Source
from . import holdout, needs
from .read import cells_of, read_file, read_table
from .request import TableRequest


@dataclass(frozen=True)
class _Part:
    """The rows of one file or query."""

    cells: Cells
    identity: list[pl.Series]  # ROW and UNIT
    held_out: pl.Series


@dataclass(frozen=True)
class _Typed:
    """Whole columns of a part, and which of their rows go where."""

    columns: list[pl.Series]
    train: pl.Series
    test: pl.Series
    dropped: int
    champion: pl.DataFrame | None


@own_errors()
def load_rows(
    config: SiloConfig, study: Study, methods: dict[str, Method], key: bytes
) -> dict[str, Rows]:
    """Reads the table once. `key` is the silo's own, and decides which rows are held out."""
    source = _source(config, study.table)
    request = needs.request_for(source, methods.values(), with_champions=True)
    try:
        parts = _parts(config.folder, request, study, methods.values(), key)
    except DataError:
        # A fault in a column that only the champion needs costs the comparison, not the run.
        if (own := needs.request_for(source, methods.values(), with_champions=False)) == request:
            raise
        parts = _parts(config.folder, own, study, methods.values(), key)
    typed = {
        name: [_typed(part, method, source) for part in parts] for name, method in methods.items()
    }
    del parts  # so that each column's memory is freed as soon as its rows have been split
    rows = {}
    for name, method in methods.items():
        pieces = typed.pop(name)
        train, test = zip(*map(_split, pieces), strict=True)
        champions = [piece.champion for piece in pieces if piece.champion is not None]
        rows[name] = Rows(
            config.name,
            pl.concat(train, rechunk=False),
            pl.concat(test, rechunk=False),
            sum(piece.dropped for piece in pieces),
            private=tuple(column.name for column in needs.private_columns(method, source)),
            champion=pl.concat(champions) if len(champions) == len(pieces) else None,
        )
    return rows


@own_errors()
def inspect_table(config: SiloConfig, table: str) -> tuple[list[str], int]:
    """The column names after `rename`, and the number of rows, held-out ones included."""
    source = _source(config, table)
    labels = dict.fromkeys(source.private, needs.PRIVATE_LABEL) | needs.unit_label(source)
    request = TableRequest(source, list(labels), labels=labels, private=source.private)
    tables = read_table(config.folder, request)
    for raw in tables:
        cells = cells_of(raw, request, ())
        if source.unit is not None:
            holdout.units_of(cells, source.unit)
    names = [name.strip() for name in request.renamed(tables[0].header, "The table")]
    return [name for name in names if name], sum(raw.height for raw in tables)


def predict_file(model: Model, file: Path, source: Source | None = None) -> pl.DataFrame:
    """`source` says how the site writes its tables."""
    columns = inputs(model)
    request = TableRequest(
        # Leaving out a footer is right for the table's own file, and loses rows of any other.
        (source or Source(path=str(file))).model_copy(update=_own_layout(source, file)),
        [column.name for column in columns],
        {column.name for column in columns if column.kind == "number"},
        {column.name for column in columns if column.may_be_absent},
        to_predict=True,
    )
    with own_errors():
        cells = cells_of(read_file(file, request), request, request.numbers)
    return predict_cells(model, cells)


def _own_layout(source: Source | None, file: Path) -> dict[str, None]:
    paths = (source.path, source.test_path) if source else ()
    if file.name in {Path(path).name for path in paths if path}:
        return {}
    return {"header_row": None} | ({"footer_rows": None} if source and source.footer_rows else {})


def _source(config: SiloConfig, table: str) -> Source:
    if table not in config.tables:
        raise DataError(
            f"The silo offers no table {table!r}. Correct the name, or add it to the silo's file.",
            f"{config.file} has: {', '.join(config.tables)}.",
        )
    return config.tables[table]


def _parts(
    folder: Path, request: TableRequest, study: Study, methods: Iterable[Method], key: bytes
) -> list[_Part]:
    source = request.source
    columns = [column for method in methods for column in needs.study_columns(method)]
    named = {column.name for column in columns}
    numeric = {column.name for column in columns if column.kind == "number"}
    tables = [cells_of(raw, request, numeric) for raw in read_table(folder, request)]

    rows = pl.int_range(sum(cells.height for cells in tables), eager=True).alias(ROW)
    identity = rows.to_frame().with_columns(rows.alias(UNIT))
    if source.unit is not None:
        units = pl.concat([holdout.units_of(cells, source.unit) for cells in tables])
        identity = identity.with_columns(units.alias(UNIT))
        identity = identity.with_columns(pl.col(ROW).min().over(UNIT).alias(UNIT))
    if len(tables) > 1 or not study.holdout:
        held_out = rows >= tables[0].height
    elif source.unit is not None:
        held_out = holdout.by_unit(units, study.holdout, key)
    else:
        held_out = holdout.by_row(tables[0], named, numeric, study.holdout, key)
    return [
        _Part(
            cells,
            identity.slice(start, cells.height).get_columns(),
            held_out.slice(start, cells.height),
        )
        for start, cells in zip((0, tables[0].height), tables, strict=False)
    ]


def _typed(part: _Part, method: Method, source: Source) -> _Typed:
    cells = part.cells
    columns = list(
        {c.name: c for c in method.columns() + needs.private_columns(method, source)}.values()
    )
    passed = passing(cells, method.analysis.where, columns)
    typed = cells.typed(columns, passed)
    kept = complete(columns, typed, passed)
    held_out = part.held_out & (not method.training.all_rows)
    test, champion = kept & held_out, None
    if (theirs := needs.champion_columns(method)) is not None:
        champion = _for_champion(part, theirs, test)
    dropped = int((passed & ~kept & ~held_out).sum())
    return _Typed(typed + part.identity, kept & ~held_out, test, dropped, champion)


def _for_champion(part: _Part, columns: list[Column], rows: pl.Series) -> pl.DataFrame | None:
    """The champion cannot score a row with a level that it has never seen, or the like."""
    if any(column.name not in part.cells.raw and not column.may_be_absent for column in columns):
        return None
    readings = [part.cells.read(column) for column in columns]
    for reading in readings:
        for unreadable in reading.faults.values():
            rows = rows & ~unreadable
    typed = part.cells.typed(columns, rows)
    return pl.DataFrame(typed + part.identity).filter(complete(columns, typed, rows))


def _split(piece: _Typed) -> tuple[pl.DataFrame, pl.DataFrame]:
    train, test = [], []
    everything = piece.train.all()
    while piece.columns:
        column = piece.columns.pop(0)
        train.append(column if everything else column.filter(piece.train))
        test.append(column.clear() if everything else column.filter(piece.test))
    return pl.DataFrame(train), pl.DataFrame(test)
