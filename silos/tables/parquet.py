"""Parquet: one file, or a folder of parts."""

from pathlib import Path
from urllib.parse import unquote

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import DataError
from ...learning.cells.numerals import unmistakable
from .request import Raw, TableRequest, joined

_NULL = "__HIVE_DEFAULT_PARTITION__"
_NOT_PARTS = (".crc", ".json", ".md", ".txt")


def _parts(folder: Path) -> list[Path]:
    if (folder / "_delta_log").exists():
        raise DataError(
            "The table is a Delta Lake folder, which keeps deleted rows. Export it as Parquet.",
            f"{folder} has a _delta_log.",
        )
    parts = [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and file.suffix.lower() not in _NOT_PARTS
        and not any(
            part.startswith((".", "_")) and "=" not in part
            for part in file.relative_to(folder).parts
        )
    ]
    if not parts:
        raise DataError(
            "The table's folder has no Parquet files. Correct `path` in the silo's file.",
            f"{folder} is empty.",
        )
    return parts


def read_parquet(path: Path, request: TableRequest) -> Raw:
    if path.is_dir():
        parts = [_read(file, _partition(file, path), request) for file in _parts(path)]
    else:
        parts = [_read(path, {}, request)]
    for part in parts:
        for name in part.columns.keys() ^ parts[0].columns.keys():
            raise DataError(
                f"{request.label(name)} is in only some of the table's parts. Export it again.",
                f"{path}: the parts differ in column {name!r}.",
            )
    columns = {name: joined([part.columns[name] for part in parts]) for name in parts[0].columns}
    height = sum(part.height for part in parts)
    return Raw(parts[0].header, columns, height, lambda row: f"{path}, row {row + 1}")


def _partition(file: Path, folder: Path) -> dict[str, str | None]:
    """The `column=value` folders between the table's folder and a part, as text."""
    pairs = (name.split("=", 1) for name in file.relative_to(folder).parent.parts if "=" in name)
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def _read(file: Path, partition: dict[str, str | None], request: TableRequest) -> Raw:
    """Arrow reads the file, since Polars fails on some types even in a column that it skips."""
    try:
        with pq.ParquetFile(file, pre_buffer=False) as stored:
            names, height = stored.schema_arrow.names, stored.metadata.num_rows
            header = names + [name for name in partition if name not in names]
            columns = {}
            for name, at in request.select(header, str(file)).items():
                if at < len(names):
                    cells = stored.read([header[at]], use_threads=False).column(header[at])
                    columns[name] = _series(cells, name, request)
                else:
                    text = pl.repeat(partition[header[at]], height, dtype=pl.String, eager=True)
                    columns[name] = unmistakable(text) if name in request.numbers else text
    except (pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(
            "The table, or a part of it, is not Parquet or is damaged. Export it again.",
            f"{file}: {error}",
        ) from None
    return Raw(header, columns, height, str)


def _series(cells: pa.ChunkedArray, name: str, request: TableRequest) -> pl.Series:
    is_uuid = cells.type == pa.uuid()
    if isinstance(cells.type, pa.BaseExtensionType):
        cells = cells.cast(cells.type.storage_type)
    if pa.types.is_timestamp(cells.type) and cells.type.tz:
        cells = cells.cast(pa.timestamp(cells.type.unit, "UTC"))
    if pa.types.is_decimal256(cells.type):
        cells = cells.cast(pa.string())
        cells = cells.cast(pa.float64()) if name in request.numbers else cells
    series = pl.Series(cells)
    if series.dtype == pl.Binary and name == request.source.unit:
        is_uuid = (series.bin.size() == 16).all()  # many programs store one without saying so
    if is_uuid:
        groups = "(.{8})(.{4})(.{4})(.{4})"
        return series.bin.encode("hex").str.replace(groups, "$1-$2-$3-$4-")
    return series
