"""Workbooks of Excel 97 to 2003."""

import io
from itertools import compress, count

import xlrd

from .doubts import Doubt, Doubts, is_percentage

# xlwt stores empty text for a formula's result, as Excel does for ="". Its own mark is a
# WriteAccess record that names "None" as the author, without the length that Excel puts first.
_XLWT = b"\x5c\0\x70\0None "


def doubts_in(content: bytes, sheet: str) -> Doubts:
    book = xlrd.open_workbook(
        file_contents=content, formatting_info=True, on_demand=True, logfile=io.StringIO()
    )
    cells, doubts = book.sheet_by_name(sheet), Doubts()
    for top, bottom, left, right in cells.merged_cells:
        doubts.add(Doubt.MERGED, range(top + 1, bottom), range(left, right))
    formats = {key for key, at in book.format_map.items() if is_percentage(at.format_str or "")}
    styles = {at.xf_index for at in book.xf_list if at.format_key in formats and not at.is_style}
    for column in range(cells.ncols if styles else 0):
        rows = [row for row in range(cells.nrows) if cells.cell_xf_index(row, column) in styles]
        doubts.add(Doubt.PERCENT, rows, [column])
    for column in range(cells.ncols if _XLWT in content else 0):
        empty = (cell.ctype == xlrd.XL_CELL_TEXT and not cell.value for cell in cells.col(column))
        doubts.add(Doubt.UNCALCULATED, list(compress(count(), empty)), [column])
    return doubts
