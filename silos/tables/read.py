"""From a file or query to cells under the study's names, with the site's notation."""

from collections.abc import Collection
from pathlib import Path

from ...core.errors import DataError
from ...learning.cells.reader import Cells, Notation
from ..source import format_of
from .delimited import read_delimited
from .parquet import read_parquet
from .request import Raw, TableRequest

_OTHER_FORMATS = (".zip", ".bz2", ".xz", ".zst", ".7z", ".sav", ".dta", ".sas7bdat", ".xpt", ".rds")


def read_file(file: Path, request: TableRequest) -> Raw:
    if file.suffix.lower() in _OTHER_FORMATS:
        raise DataError(
            "The table's format is not one that cosilo reads. Save it as CSV (gzipped or not), "
            "Excel or Parquet.",
            f"{file} is a {file.suffix} file.",
        )
    try:
        if file.is_dir():
            return read_parquet(file, request)
        file.open("rb").close()  # so that every format reports an absent file alike
        if format_of(file) == "parquet":
            return read_parquet(file, request)
        if format_of(file) == "excel":
            from .excel import read_excel

            return read_excel(file, request)
        return read_delimited(file, request)
    except OSError as error:
        raise DataError(
            "The table's file cannot be opened. Check its path and permissions.",
            f"{file}: {error.strerror or error}.",
        ) from None


def read_table(folder: Path, request: TableRequest) -> list[Raw]:
    """The table's rows, and then the held-out rows if the silo's file names any."""
    source, tables = request.source, []
    if source.database is not None:
        from .sql import read_queries

        tables = read_queries(folder, request)
    paths = [folder / Path(path).expanduser() for path in (source.path, source.test_path) if path]
    return tables + [read_file(path, request) for path in paths]


def cells_of(raw: Raw, request: TableRequest, numeric: Collection[str]) -> Cells:
    source, where = request.source, "The table"
    selected = request.select(raw.header, where)
    recoded = request.settings("recode", raw.header, where)
    scaled = {
        at: source.scale[name] for at, name in request.settings("scale", raw.header, where).items()
    }
    notation = Notation(
        source.missing,
        source.decimal_mark,
        source.thousands is not None,
        raw.likely_decimal,
        {name: source.recode[recoded[at]] for name, at in selected.items() if at in recoded},
        {
            name: (scaled[at].times, scaled[at].plus)
            for name, at in selected.items()
            if at in scaled
        },
    )
    return Cells(raw.columns, raw.height, numeric, notation, raw.place, request.labels)
