"""Parquet: one file, or a folder of parts."""

from pathlib import Path

import polars as pl

from ...core.errors import DataError
from .request import Raw, TableRequest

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
    is_folder = path.is_dir()
    scan = pl.scan_parquet(
        _parts(path) if is_folder else [path], glob=False, hive_partitioning=is_folder
    )
    try:
        header = scan.collect_schema().names()
        selected = request.select(header, str(path))
        frame = scan.select(pl.nth(sorted({0, *selected.values()}))).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(
            "The table is not Parquet, is damaged, or has parts whose columns differ. "
            "Export it again.",
            f"{path}: {error}",
        ) from None
    columns = {name: frame[header[at]] for name, at in selected.items()}
    return Raw(header, columns, frame.height, lambda row: f"{path}, row {row + 1}")
