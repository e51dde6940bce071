"""A query of the silo's own, run read-only on PostgreSQL or SQLite."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any, Protocol

import polars as pl

from ...core.errors import DataError
from ...learning.cells.numerals import unmistakable
from ...learning.cells.spelling import as_text
from .request import Raw, TableRequest

_BATCH = 20_000
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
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
    fault = _NO_CONNECTION
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=30)) as database:
            database.execute("BEGIN")
            database.execute("SELECT count(*) FROM sqlite_master").fetchall()
            # A read-only connection could still write another file, with ATTACH or VACUUM INTO.
            database.set_authorizer(
                lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
            )
            fault = _FAILED
            return [_fetch(database.execute(query), key, request) for key, query in queries.items()]
    except sqlite3.Error as error:
        raise DataError(fault, f"{file}: {error}.") from None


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
                    tables.append(_fetch(cursor.execute(query.encode()), key, request))
    except (psycopg.Error, UnicodeError) as error:
        raise DataError(fault, f"{url}: {error}") from None
    return tables


def _fetch(cursor: _Cursor, key: str, request: TableRequest) -> Raw:
    header = [column[0] for column in cursor.description or ()]
    if not header:
        raise DataError(_FAILED, f"`{key}` gives no columns.")
    selected = request.select(header, f"The result of `{key}`")
    batches: dict[str, list[pl.Series]] = {name: [] for name in selected}
    height = 0
    while rows := cursor.fetchmany(_BATCH):
        height += len(rows)
        cells = list(zip(*rows, strict=True))
        for name, at in selected.items():
            batches[name].append(_series(cells[at], name in request.numbers))
    columns = {name: _joined(parts, name in request.numbers) for name, parts in batches.items()}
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


def _text(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return str(cell).lower()
    return str(cell).removesuffix(".0").removesuffix(" 00:00:00")


def _joined(parts: list[pl.Series], is_numeric: bool) -> pl.Series:
    if len({part.dtype for part in parts}) > 1:
        parts = [part if part.dtype == pl.String else unmistakable(as_text(part)) for part in parts]
    return pl.concat(parts) if parts else pl.Series(dtype=pl.Float64 if is_numeric else pl.String)
