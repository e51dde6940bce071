"""Excel and OpenDocument workbooks."""

from pathlib import Path

import fastexcel
import polars as pl

from ...core.errors import DataError
from ...core.settings import suggestion
from ...learning.cells.numerals import unmistakable
from ...learning.cells.spelling import SPACES, as_text, positions
from .layout import LINE, TOP_ROWS, data_rows, filled, find_header, matches, no_header
from .request import Raw, TableRequest

_ERRORS = {"NA": "#N/A", "Div0": "#DIV/0!"}


def read_excel(file: Path, request: TableRequest) -> Raw:
    try:
        return _read(fastexcel.read_excel(file), file, request)
    except (fastexcel.FastExcelError, pl.exceptions.PolarsError) as error:
        raise DataError(
            "The table is not an Excel workbook, is damaged, or has a password. "
            "Save it again as .xlsx.",
            f"{file}: {error}",
        ) from None


def _top(book: fastexcel.ExcelReader, name: str, request: TableRequest) -> dict[int, list[str]]:
    """The first rows that could be the header, by their number."""
    first = request.source.header_row or 1
    sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    if sheet.visible != "visible" and request.source.sheet is None:
        return {}
    rows = sheet.to_polars().slice(first - 1, TOP_ROWS).fill_null("").iter_rows()
    return {number: list(row) for number, row in enumerate(rows, first) if filled(row)}


def _header(
    book: fastexcel.ExcelReader, file: Path, request: TableRequest
) -> tuple[str, int, list[str]]:
    """The sheet, and its header's row and cells."""
    source, names = request.source, book.sheet_names
    if source.sheet is not None:
        names = [names[at] for at in positions(source.sheet, names)]
        if not names:
            raise DataError(
                "The workbook lacks the sheet that the silo's file names. Correct `sheet`.",
                f"{file} has no such sheet; {suggestion(source.sheet, book.sheet_names)}",
            )
    expected, found = request.expected(), []
    for name in names:
        if top := _top(book, name, request):
            row = list(top)[0 if source.header_row else find_header(list(top.values()), expected)]
            found.append((name, row, top[row]))
    if not found:
        raise no_header(str(file))
    tables = [sheet for sheet in found if matches(sheet[2], expected)]
    tables = tables or [sheet for sheet in found if filled(sheet[2]) > 1] or found
    if len(tables) > 1:
        raise DataError(
            "The workbook has several sheets that could be the table. "
            "Set `sheet` in the silo's file.",
            f"{file} has: {', '.join(name for name, _, _ in tables)}.",
        )
    return tables[0]


def _read(book: fastexcel.ExcelReader, file: Path, request: TableRequest) -> Raw:
    name, above, header = _header(book, file, request)
    where = f"{file}, sheet {name!r}"
    selected = request.select(header, where)
    first = next(at for at, cell in enumerate(header) if cell.strip(SPACES))

    def load(kind: fastexcel.DType) -> fastexcel.ExcelSheet:
        return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=kind)

    # As text, numbers lose digits; as numbers, text that looks like one is converted too.
    # Only real numbers and flags convert to flags, which tells the two apart.
    sheet = load("string")
    texts, numbers, flags = (
        sheet.to_polars(),
        load("float").to_polars(),
        load("boolean").to_polars(),
    )
    texts = _with_errors(texts, sheet)
    rows = _data_rows(texts, above, filled(header), request)
    numeric = {at for name, at in selected.items() if name in request.numbers}
    columns = [
        _column(
            *(frame.to_series(at).gather(rows) for frame in (texts, numbers, flags)),
            is_numeric=at in numeric or request.source.decimal_mark == ",",
        ).alias(str(at))
        for at in sorted({0, first, *selected.values()})
    ]
    body = pl.DataFrame([*columns, (rows + 1).alias(LINE)])
    body = data_rows(body, header, request, lambda row: f"{where}, row {row}")
    lines = body[LINE]
    found = {name: body[str(at)] for name, at in selected.items()}
    return Raw(header, found, body.height, lambda row: f"{where}, row {lines[row]}")


def _with_errors(texts: pl.DataFrame, sheet: fastexcel.ExcelSheet) -> pl.DataFrame:
    """A failed formula reads as it does in a CSV export, and not as a missing value."""
    _, failed = sheet.to_arrow_with_errors()
    by_column: dict[int, dict[int, str]] = {}
    for error in failed.errors if failed else ():
        row, column = error.offset_position
        kind = error.detail.rpartition("(")[2].partition(")")[0]
        by_column.setdefault(column, {})[row] = _ERRORS.get(kind, f"#{kind.upper()}!")
    return texts.with_columns(
        texts.to_series(at).scatter(list(cells), list(cells.values()))
        for at, cells in by_column.items()
    )


def _data_rows(texts: pl.DataFrame, above: int, width: int, request: TableRequest) -> pl.Series:
    has_cells = pl.any_horizontal(pl.all().fill_null("").str.strip_chars(SPACES) != "")
    rows = texts.select(has_cells).to_series().arg_true().cast(pl.Int64)
    rows = rows.filter(rows >= above)
    rows = rows.head(max(0, len(rows) - (request.source.footer_rows or 0)))
    if len(rows) and (request.to_predict or width == 1):
        return pl.int_range(above, rows[-1] + 1, eager=True)
    return rows


def _column(
    text: pl.Series, numbers: pl.Series, flags: pl.Series, *, is_numeric: bool
) -> pl.Series:
    is_number = flags.is_not_null() & ~text.is_in(["true", "false"])
    if (is_number | text.is_null()).all():
        return numbers
    written = unmistakable(as_text(numbers)) if is_numeric else as_text(numbers)
    return written.zip_with(is_number, text.str.strip_suffix(" 00:00:00"))
