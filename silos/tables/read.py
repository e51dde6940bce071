"""From a file or query to cells under the study's names, with the site's notation."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ...core.errors import DataError
from ...core.images import Folder
from ...learning.cells.reader import Cells, Notation
from ..source import Format, format_of
from .class_folders import holds_images, read_class_folders
from .delimited import read_delimited
from .layout import no_header
from .request import Raw, TableRequest

_OTHER_FORMATS = (".zip", ".bz2", ".xz", ".zst", ".7z", ".sav", ".dta", ".sas7bdat", ".xpt", ".rds")
_SIGNATURES: dict[bytes, Format] = {
    b"PK\x03\x04": "excel",
    b"\xd0\xcf\x11\xe0": "excel",
    b"PAR1\x15": "parquet",
}
_CONTENTS = {
    "text": "plain text. Give it a name that ends in .csv",
    "excel": "a workbook or another archive. Save it as .xlsx or .csv",
    "parquet": "Parquet. Give it a name that ends in .parquet",
}


def _check_name(file: Path) -> None:
    """Many systems export text or a web page under the name of a workbook."""
    with file.open("rb") as stream:
        start = stream.read(512)
    if not start:
        raise no_header(str(file))
    found = next((kind for sign, kind in _SIGNATURES.items() if start.startswith(sign)), "text")
    if found == "text" and start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        content = "a web page or XML. Open it in Excel, and save it as .xlsx"
    else:
        content = _CONTENTS[found]
    # Such a file is damaged, as its own reader will say.
    is_binary = found == "text" and (b"\0\0" in start or start.startswith(b"PAR1"))
    if found != format_of(file) and not is_binary:
        raise DataError(
            f"The table's file is not what its name says: it holds {content}, and correct `path` "
            "in the silo's file.",
            f"{file} is not a {file.suffix} file.",
        )


def read_file(file: Path, request: TableRequest) -> Raw:
    if file.suffix.lower() in _OTHER_FORMATS:
        raise DataError(
            "The table's format is not one that cosilo reads. Save it as CSV (gzipped or not), "
            "Excel or Parquet.",
            f"{file} is a {file.suffix} file.",
        )
    try:
        if not file.is_dir():
            _check_name(file)
        if file.is_dir() and holds_images(file):
            return read_class_folders(file, request)
        if file.is_dir() or format_of(file) == "parquet":
            from .parquet import read_parquet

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
    tables += [read_file(path, request) for path in paths]
    if source.files is None:
        return tables
    if any(raw.files for raw in tables):
        raise DataError("A folder of images is its own `files`. Remove that from the silo's file.")
    if not (files := files_of(folder, source.files)).is_dir():
        raise DataError(
            "The table's folder of files is not there. Correct `files` in the silo's file.",
            f"{files} is no folder.",
        )
    return [replace(raw, files=files) for raw in tables]


def files_of(folder: Path, files: str | Path) -> Path:
    return (folder / Path(files).expanduser()).resolve()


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
        source.date_order,
        Folder(raw.files, confined=not request.to_predict),
    )
    return Cells(
        raw.columns, raw.height, numeric, notation, raw.place, request.labels, request.on_fault
    )
