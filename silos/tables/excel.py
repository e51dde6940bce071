"""Excel and OpenDocument workbooks."""

from pathlib import Path

import fastexcel
import polars as pl

from ...core.errors import DataError
from ...core.settings import suggestion
from ...learning.cells.faults import AS_MISSING
from ...learning.cells.numerals import unmistakable
from ...learning.cells.spelling import SPACES, as_text, positions
from .layout import EDGE_ROWS, LINE, TOP_ROWS, data_rows, filled, find_header, matches, no_header
from .request import Raw, TableRequest
from .spreadsheets.doubts import Doubt, column_name
from .spreadsheets.workbook import DAMAGE, Workbook

_ERRORS = {"NA": "#N/A", "Div0": "#DIV/0!"}


def read_excel(file: Path, request: TableRequest) -> Raw:
    try:
        return _read(Workbook(file.read_bytes()), file, request)
    except (*DAMAGE, pl.exceptions.PolarsError) as error:
        raise DataError(
            "The table is not an Excel workbook, is damaged, or has a password. "
            "Save it again as .xlsx.",
            f"{file}: {error}",
        ) from None


def _top(sheet: fastexcel.ExcelSheet, request: TableRequest) -> dict[int, list[str]]:
    """The first rows that could be the header, by their number."""
    first = request.source.header_row or 1
    if sheet.visible != "visible" and request.source.sheet is None:
        return {}
    rows = sheet.to_polars().slice(first - 1, TOP_ROWS).fill_null("").iter_rows()
    return {number: list(row) for number, row in enumerate(rows, first) if filled(row)}


def _header(
    book: Workbook, file: Path, request: TableRequest
) -> tuple[fastexcel.ExcelSheet, int, list[str]]:
    """The sheet as text, and its header's row and cells."""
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
        if top := _top(sheet := book.load(name, "string"), request):
            row = list(top)[0 if source.header_row else find_header(list(top.values()), expected)]
            found.append((sheet, row, top[row]))
    if not found:
        raise no_header(str(file))
    tables = [sheet for sheet in found if matches(sheet[2], expected)]
    tables = tables or [sheet for sheet in found if filled(sheet[2]) > 1] or found
    if len(tables) > 1:
        raise DataError(
            "The workbook has several sheets that could be the table. "
            "Set `sheet` in the silo's file.",
            f"{file} has: {', '.join(sheet.name for sheet, _, _ in tables)}.",
        )
    return tables[0]


def _read(book: Workbook, file: Path, request: TableRequest) -> Raw:
    sheet, above, header = _header(book, file, request)
    where = f"{file}, sheet {sheet.name!r}"
    selected = request.select(header, where)
    first = next(at for at, cell in enumerate(header) if cell.strip(SPACES))
    left = sheet.available_columns()[0].absolute_index
    doubts = book.doubts(sheet.name, [left + at for at in selected.values()]).rows

    # As text, numbers lose digits; as numbers, text that looks like one is converted too.
    # Only real numbers and flags convert to flags, which tells the two apart.
    texts = _with_errors(sheet.to_polars(), sheet)
    numbers = book.load(sheet.name, "float").to_polars()
    flags = book.load(sheet.name, "boolean").to_polars()
    formulas = [row for at in selected.values() for row in doubts[Doubt.UNCALCULATED, left + at]]
    rows = _data_rows(texts, formulas, above, filled(header), request)

    def having(doubt: Doubt, at: int) -> pl.Series:
        return rows.is_in(doubts[doubt, left + at])

    spoilt: dict[int, list[int]] = {}

    def report(name: str, doubt: Doubt, among: pl.Series) -> None:
        if among.any():
            cell = f"{column_name(left + selected[name])}{rows.filter(among)[0] + 1}"
            detail = f"{where}, cell {cell}, column {name!r}."
            request.on_fault(
                DataError(f"{request.label(name)} has {doubt.value}", detail), AS_MISSING
            )
            spoilt.setdefault(selected[name], []).extend(rows.filter(among))

    for name, at in selected.items():
        for doubt in (Doubt.UNCALCULATED, Doubt.FAILED, Doubt.MERGED):
            report(name, doubt, having(doubt, at))
    rows = rows.filter(rows < texts.height)
    numeric = {at: name for name, at in selected.items() if name in request.numbers}
    scaled, columns = request.settings("scale", header, where), []
    for at in sorted({0, first, *selected.values()}):
        text, number, flag = (frame.to_series(at).gather(rows) for frame in (texts, numbers, flags))
        is_number = flag.is_not_null() & ~text.is_in(["true", "false"])
        is_numeric = at in numeric or request.source.decimal_mark == ","
        column = _column(text, number, is_number, is_numeric=is_numeric)
        percentages = having(Doubt.PERCENT, at) & is_number
        if percentages.any() and not (at in scaled and percentages.equals(is_number)):
            if at in numeric:
                report(numeric[at], Doubt.PERCENT, percentages)
            shown = as_text((number * 100).round(10)) + "%"
            column = shown.zip_with(percentages, as_text(column))
        if at in spoilt:
            column = column.set(rows.is_in(spoilt[at]), None)
        columns.append(column.alias(str(at)))
    body = pl.DataFrame([*columns, (rows + 1).alias(LINE)])
    ends = pl.concat([rows.head(EDGE_ROWS), rows.tail(EDGE_ROWS)])
    edges = dict(zip(ends + 1, map(list, texts[ends].fill_null("").iter_rows()), strict=True))
    body = data_rows(body, header, edges, request, lambda row: f"{where}, row {row}")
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


def _data_rows(
    texts: pl.DataFrame, formulas: list[int], above: int, width: int, request: TableRequest
) -> pl.Series:
    """The rows under the header that are not blank. `formulas` count, though they may look so."""
    has_cells = pl.any_horizontal(pl.all().fill_null("").str.strip_chars(SPACES) != "")
    rows = texts.select(has_cells).to_series().arg_true().cast(pl.Int64)
    rows = rows.append(pl.Series(formulas, dtype=pl.Int64)).unique().sort()
    rows = rows.filter(rows >= above)
    rows = rows.head(max(0, len(rows) - (request.source.footer_rows or 0)))
    if len(rows) and (request.to_predict or width == 1):
        return pl.int_range(above, rows[-1] + 1, eager=True)
    return rows


def _column(
    text: pl.Series, numbers: pl.Series, is_number: pl.Series, *, is_numeric: bool
) -> pl.Series:
    if (is_number | text.is_null()).all():
        return numbers
    written = unmistakable(as_text(numbers)) if is_numeric else as_text(numbers)
    return written.zip_with(is_number, text.str.strip_suffix(" 00:00:00"))
