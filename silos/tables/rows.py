"""A silo's rows for each analysis of a study."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np
import polars as pl

from ...core.arrays import Array
from ...core.errors import DataError
from ...core.settings import listed
from ...learning.cells import spelling
from ...learning.cells.columns import ROW, Column
from ...learning.cells.faults import (
    SEVERAL,
    STILL_READ,
    OnFault,
    Reading,
    ignore,
    own_errors,
    refuse,
)
from ...learning.cells.filters import judged, passing, takes_any
from ...learning.cells.reader import complete
from ...learning.method import Method, Predictor, Rows
from ...learning.method.rows import INCOMPLETE
from ...learning.method.study import Study
from ...learning.plan import PARENT
from ..config import SiloConfig
from ..source import Source
from . import holdout, needs
from .parts import Part, read_parts
from .read import cells_of, read_table
from .record_numbers import refuse_record_numbers
from .request import TableRequest
from .trained import Holdout, Trained


@dataclass(frozen=True)
class _Typed:
    """Whole columns of a part, and which of their rows go where."""

    columns: list[pl.Series]
    train: pl.Series
    test: pl.Series
    dropped: int
    dropped_test: int
    filtered: dict[str, int]
    biting: set[str]
    unused: list[pl.Series]
    others: dict[str, str]  # of each outcome, the one value that counts as 0
    with_events: set[str]  # the outcomes that are positive in any row
    derived: list[Array]  # the pieces of its derived columns


@own_errors()
def load_rows(
    config: SiloConfig,
    study: Study,
    methods: dict[str, Method],
    key: bytes,
    pasts: Mapping[str, Trained | Holdout] = {},
    remembered: holdout.Basis | None = None,
    tell: OnFault = ignore,
    only_checks: bool = False,
) -> dict[str, Rows]:
    """Reads the table once. `key` is the silo's own, and decides which rows are held out.

    `pasts` tells for each analysis what its champion was trained on here. `remembered` are the
    columns by which the table's memory of earlier releases knows its rows. Under `[privacy]` no
    row can cause a refusal, and its fault goes to `tell`, for the operator alone. A reading that
    `only_checks` the table leaves open by which columns it will be split.
    """
    source = _source(config, study.table)
    splits = {name: past for name, past in pasts.items() if isinstance(past, Holdout)}
    on_fault = tell if study.privacy else refuse
    parts, whole = read_parts(
        config, study, methods.values(), key, splits, remembered, on_fault, only_checks
    )
    share = study.holdout if len(parts) == 1 else None
    typed, champions = {}, {}

    def unseen_by(name: str, table: pl.DataFrame, test: pl.Series, parts: list[Part]) -> pl.Series:
        if isinstance(past := pasts.get(name), Trained):
            return past.unseen(table, test, key)
        return test & pl.concat(p.held_out_then.get(name, p.cells.all_rows()) for p in parts)

    for name, method in methods.items():
        typed[name] = pieces = [_typed(part, method, source, share) for part in parts]
        test = pl.concat(piece.test for piece in pieces)
        if (parent := PARENT.format(name)) in pasts:
            table = pl.concat(pl.DataFrame(piece.columns) for piece in pieces)
            seen = test & ~unseen_by(parent, table, test, parts)
            typed[name], test = _trained_on(pieces, seen), test & ~seen
        if (found := _champions_table(parts, method, source)) is None:
            continue
        table, usable = found
        unseen = unseen_by(name, table, test, parts)
        champions[name] = _all_or_clearly_fewer(table, test, unseen & usable, method)
        if method.training.warm_start == "champion":  # the new model has seen those rows too
            typed[name] = _trained_on(pieces, test & ~unseen)
    del parts  # so that each column's memory is freed as soon as its rows have been split
    rows = {}
    for name, method in methods.items():
        pieces = typed.pop(name)
        trains, tests = zip(*map(_split, pieces), strict=True)
        rows[name] = Rows(
            config.name,
            pl.concat(trains, rechunk=False),
            pl.concat(tests, rechunk=False),
            sum(piece.dropped for piece in pieces),
            sum(piece.dropped_test for piece in pieces),
            {column: sum(p.filtered[column] for p in pieces) for column in method.analysis.where},
            [pl.concat(own) for own in zip(*(piece.unused for piece in pieces), strict=True)],
            [np.concatenate(own) for own in zip(*(piece.derived for piece in pieces), strict=True)],
            whole,
            _other_codes(method, pieces, on_fault),
            private=tuple(column.name for column in needs.private_columns(method, source)),
            champion=champions.get(name),
            other_word={
                column: (word, any(column in p.with_events for p in pieces))
                for piece in pieces
                for column, word in piece.others.items()
            },
            biting={column for piece in pieces for column in piece.biting},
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


def _source(config: SiloConfig, table: str) -> Source:
    if table not in config.tables:
        raise DataError(
            f"The silo offers no table {table!r}. Correct the name, or add it to the silo's file.",
            f"{config.file} has: {', '.join(config.tables)}.",
        )
    return config.tables[table]


def _may_drop(column: Column, filtered: Collection[str]) -> bool:
    return column.required and column.name not in filtered


def _typed(part: Part, method: Method, source: Source, share: float | None) -> _Typed:
    derivation, where = method.derivation, method.analysis.where
    table, evaluator = derivation.applied(part.cells)
    derivation.check_filled(table, evaluator)
    columns = list(
        {c.name: c for c in method.columns() + needs.private_columns(method, source)}.values()
    )
    passed, removed = passing(table, where, columns)
    filtered = {name: int(rows.sum()) for name, rows in removed.items()}
    biting = {n for n, c in where.items() if filtered[n] or takes_any(table, n, c, columns)}
    typed, others, with_events = [], {}, set()
    for column in columns:
        cells = table.holding(column.name)
        among = judged(cells, column, where.get(column.name)) if method.agreed.checks else passed
        typed += cells.typed([column], among)
        if column.required and not (reading := cells.read(column)).faults:
            cells.check_filled(reading.values.alias(column.name))
        if column.positive and not column.negative:
            others[column.name] = cells.others(column, among).max()
            with_events |= {column.name} if (typed[-1] == 1).any() else set()
    if method.agreed.checks and method.leverage_tested:
        refuse_record_numbers(part.cells, method)
    kept = complete(columns, typed, passed & part.identified)
    gaps = (v.has_nulls() for c, v in zip(columns, typed, strict=True) if _may_drop(c, where))
    biting |= {INCOMPLETE} if where and any(gaps) else set()
    held_out = part.held_out & (isinstance(method, Predictor) and not method.training.all_rows)
    if share and isinstance(method, Predictor) and not method.training.all_rows:
        families = method.families(pl.DataFrame(typed))
        held_out = held_out if families is None else holdout.by_family(families, share)
    dropped, dropped_test = (int((passed & ~kept & side).sum()) for side in (~held_out, held_out))
    codes = {name: str(value) for name, value in others.items() if value is not None}
    sides = kept & ~held_out, kept & held_out
    unused = [passed & held_out, *removed.values(), passed & ~kept & ~held_out]
    tested = derivation.piece_values(evaluator) if method.leverage_tested else []
    typed += part.identity
    return _Typed(
        typed, *sides, dropped, dropped_test, filtered, biting, unused, codes, with_events, tested
    )


def _other_codes(method: Method, pieces: list[_Typed], on_fault: OnFault) -> dict[str, int]:
    sides = {}
    for column in method.columns():
        found = {p.others[column.name] for p in pieces if column.name in p.others}
        if len(found) > 1:
            detail = f"The table has one of {listed(sorted(found))}, and its test rows the other."
            on_fault(
                DataError(f"Column {column.name!r} has {SEVERAL}", detail), STILL_READ[SEVERAL]
            )
        match spelling.key(min(found, default="")), spelling.key(column.positive or ""):
            case Decimal() as other, Decimal() as positive:
                sides[column.name] = int(other.compare(positive))
    return sides


def _champions_table(
    parts: list[Part], method: Method, source: Source
) -> tuple[pl.DataFrame, pl.Series] | None:
    """All rows as the champion reads them, and which it can score: none with a new level."""
    columns, derivation = needs.champion_columns(method), needs.champion_derivation(method)
    if columns is None or derivation is None:
        return None
    sources = derivation.sources(columns)
    if method.agreed.checks and source.unit in [c.name for c in sources]:
        return None
    frames, usable = [], []
    for part in parts:
        if any(c.name not in part.cells.raw and not c.may_be_absent for c in sources):
            return None
        table, readings = derivation.applied(part.cells, ignore)[0], []
        for column in columns:
            reading = (cells := table.holding(column.name)).read(column)
            # Where bad cells counted as missing when it was trained, they do now.
            lenient = method.analysis.privacy or cells is not table
            readings.append(Reading(cells.checked(column.name, reading)) if lenient else reading)
        typed = [r.values.alias(column.name) for r, column in zip(readings, columns, strict=True)]
        rows = complete(columns, typed, part.cells.all_rows())
        for unreadable in (at for reading in readings for at in reading.faults.values()):
            rows &= ~unreadable
        frames.append(pl.DataFrame(typed + part.identity))
        usable.append(rows)
    return pl.concat(frames), pl.concat(usable)


def _all_or_clearly_fewer(
    table: pl.DataFrame, test: pl.Series, scored: pl.Series, method: Method
) -> pl.DataFrame:
    """If only a few test rows were left out, two scores' difference would be theirs."""
    rows, lost = table.filter(scored), int((test & ~scored).sum())
    if method.analysis.privacy or not method.agreed.small(lost):
        return rows
    return rows.filter(pl.col(ROW).hash().rank() > method.agreed.min_cell - lost)


def _trained_on(pieces: list[_Typed], rows: pl.Series) -> list[_Typed]:
    moved = [rows.slice(0, len(pieces[0].test)), rows.slice(len(pieces[0].test))]
    return [
        replace(
            piece,
            train=piece.train | own,
            test=piece.test & ~own,
            unused=[piece.unused[0] & ~own, *piece.unused[1:]],
        )
        for piece, own in zip(pieces, moved, strict=False)
    ]


def _split(piece: _Typed) -> tuple[pl.DataFrame, pl.DataFrame]:
    train, test = [], []
    everything = piece.train.all()
    while piece.columns:
        column = piece.columns.pop(0)
        # In one piece, a column is a NumPy array too, with no copy.
        train.append((column if everything else column.filter(piece.train)).rechunk())
        test.append(column.clear() if everything else column.filter(piece.test).rechunk())
    return pl.DataFrame(train), pl.DataFrame(test)
