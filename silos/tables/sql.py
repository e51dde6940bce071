"""A query of the silo's own, run read-only on PostgreSQL or SQLite."""

import os
import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any, Protocol

import polars as pl

from ...core.errors import DataError
from ...learning.cells.faults import AS_MISSING
from ...learning.cells.numerals import unmistakable
from .request import Raw, TableRequest, joined

_BATCH = 20_000
_DENIED = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_TRANSACTION)
_END = re.compile(r";(\s|;|--[^\n']*+|/\*[^'*]*\*/)*+\Z")
# PostgreSQL's own text for these types depends on its settings, and Python has no infinite date.
_AS_ISO = "regexp_replace(replace(to_json({}) #>> '{{}}', 'T', ' '), ' 00:00:00$', '')"
_AS_TEXT = dict.fromkeys(("date", "timestamp", "timestamptz"), _AS_ISO) | dict.fromkeys(
    ("interval", "time", "timetz"), "{}::text"
)
_NO_CONNECTION = (
    "The table's database cannot be opened. Check `database` and `password_env` in the silo's "
    "file, and that the database is there."
)
_FAILED = "The table's query failed. Correct it in the silo's file; it must be one SELECT."


class _Cursor(Protocol):
    @property
    def description(self) -> Any: ...
    def fetchmany(self, size: int, /) -> Sequence[Sequence[object]]: ...


def read_queries(folder: Path, request: TableRequest) -> list[Raw]:
    """Both queries see the database at the same moment."""
    source = request.source
    named = {"query": source.query, "test_query": source.test_query}
    queries = {key: query for key, query in named.items() if query is not None}
    assert source.database is not None
    if source.is_postgres:
        return _from_postgres(source.database, queries, request)
    return _from_sqlite(folder / Path(source.database).expanduser(), queries, request)


def _from_sqlite(file: Path, queries: dict[str, str], request: TableRequest) -> list[Raw]:
    fault, log = _NO_CONNECTION, Path(f"{file.resolve()}-wal")
    try:
        before = _versions(file, log)
        database, is_locked = _connect(file, log)
        with closing(database):
            # A read-only connection could still write another file, with ATTACH or VACUUM INTO.
            database.set_authorizer(
                lambda action, *_: sqlite3.SQLITE_DENY if action in _DENIED else sqlite3.SQLITE_OK
            )
            database.text_factory = bytearray  # so that only the needed columns are decoded
            fault, tables = _FAILED, []
            for key, query in queries.items():
                cursor = database.execute(query)
                header, selected = _select(cursor, key, request)
                tables.append(_fetch(cursor, header, selected, key, request))
    except (sqlite3.Error, UnicodeError) as error:
        raise DataError(fault, f"{file}: {error}.") from None
    if not is_locked and _versions(file, log) != before:
        raise DataError(
            "The table's database changed while it was read. Run the study again, or let the silo "
            "write in the database's folder, where SQLite keeps its locks.",
            f"{file} changed.",
        )
    return tables


def _connect(file: Path, log: Path) -> tuple[sqlite3.Connection, bool]:
    """A connection in a transaction, and whether that keeps it from seeing a writer's changes."""

    def begin(options: str, locking: str) -> sqlite3.Connection:
        database = sqlite3.connect(f"{file.as_uri()}?mode=ro{options}", uri=True, timeout=30)
        try:
            database.executescript(
                f"PRAGMA locking_mode = {locking}; PRAGMA query_only = ON; "
                "BEGIN; SELECT count(*) FROM sqlite_master"
            )
        except sqlite3.Error:
            database.close()
            raise
        return database

    try:
        return begin("", "NORMAL"), True
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname not in ("SQLITE_READONLY_DIRECTORY", "SQLITE_CANTOPEN"):
            raise
    # In WAL mode even a reader makes files beside the database, unless it does without locks
    # (sqlite.org/wal.html, sections 5 and 8). `immutable` would overlook the rows in a log.
    return begin("&vfs=unix-none" if log.exists() else "&immutable=1", "EXCLUSIVE"), False


def _versions(*files: Path) -> list[tuple[int, int]]:
    found = [file.stat() for file in files if os.access(file, os.F_OK)]
    return [(status.st_mtime_ns, status.st_size) for status in found]


def _from_postgres(url: str, queries: dict[str, str], request: TableRequest) -> list[Raw]:
    import psycopg

    variable = request.source.password_env
    if variable is not None and variable not in os.environ:
        raise DataError(
            "The database's password is not in the silo's environment. Set the variable that "
            "`password_env` names, and start the silo again.",
            f"{variable} is not set.",
        )
    password = None if variable is None else os.environ[variable]
    fault, tables = _NO_CONNECTION, []
    try:
        with closing(
            psycopg.connect(url, password=password, connect_timeout=10, client_encoding="utf8")
        ) as database:
            database.read_only = True
            database.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            database.execute("SET LOCAL extra_float_digits = 3")  # some servers round by default
            fault = _FAILED
            for key, query in queries.items():
                # A named cursor streams, and takes nothing but one SELECT.
                with database.cursor(key) as cursor:
                    header, selected = _select(cursor.execute(query.encode()), key, request)
                    kinds = [column.type_display for column in cursor.description or ()]
                    cursor.execute(_narrowed(query, kinds, selected.values()).encode())
                    positions = {name: at for at, name in enumerate(selected)}
                    tables.append(_fetch(cursor, header, positions, key, request))
    except (psycopg.Error, UnicodeError) as error:
        raise DataError(fault, f"{url}: {error}") from None
    return tables


def _narrowed(query: str, kinds: list[str], positions: Iterable[int]) -> str:
    """The query with only these of its columns, so that the server never sends the others."""
    needed = [_AS_TEXT.get(kinds[at].partition("(")[0], "{}").format(f"c{at}") for at in positions]
    names = ", ".join(f"c{at}" for at in range(len(kinds)))
    return f"SELECT {', '.join(needed) or 1} FROM (\n{_END.sub('', query)}\n) AS rows ({names})"


def _select(cursor: _Cursor, key: str, request: TableRequest) -> tuple[list[str], dict[str, int]]:
    header = [column[0] for column in cursor.description or ()]
    if not header:
        raise DataError(_FAILED, f"`{key}` gives no columns.")
    return header, request.select(header, f"The result of `{key}`")


def _fetch(
    cursor: _Cursor, header: list[str], selected: dict[str, int], key: str, request: TableRequest
) -> Raw:
    batches = {name: [_series((), name in request.numbers)] for name in selected}
    height = 0
    while rows := cursor.fetchmany(_BATCH):
        height += len(rows)
        cells = list(zip(*rows, strict=True))
        for name, at in selected.items():
            try:
                batches[name].append(_series(cells[at], name in request.numbers))
            except UnicodeError as error:
                fault = DataError(
                    f"{request.label(name)} has text that is not UTF-8. Store it again as UTF-8.",
                    f"The result of `{key}`, column {name!r}: {error}.",
                )
                request.on_fault(fault, AS_MISSING)
                text = [cell if _is_text(cell) else None for cell in cells[at]]
                batches[name].append(_series(text, name in request.numbers))
    columns = {name: joined(parts) for name, parts in batches.items()}
    return Raw(header, columns, height, lambda row: f"The result of `{key}`, row {row + 1}")


def _series(cells: Sequence[Any], is_numeric: bool) -> pl.Series:
    """SQLite's types belong to cells, not to columns, so a column may mix numbers and text."""
    kinds = set(map(type, cells)) - {type(None)}
    if is_numeric and kinds <= {float, int, bool, Decimal}:
        if not kinds <= {float}:
            cells = [None if cell is None else float(cell) for cell in cells]
        return pl.Series(cells, dtype=pl.Float64)
    text = pl.Series([None if cell is None else _text(cell) for cell in cells], dtype=pl.String)
    if is_numeric:
        is_number = pl.Series([isinstance(cell, float | Decimal) for cell in cells])
        return unmistakable(text).zip_with(is_number, text)
    return text


def _is_text(cell: object) -> bool:
    return not isinstance(cell, bytearray) or cell.decode(errors="ignore").encode() == cell


def _text(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bytearray):
        return cell.decode()
    if isinstance(cell, bool):
        return str(cell).lower()
    return str(cell).removesuffix(".0").removesuffix(" 00:00:00")
