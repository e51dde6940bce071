"""OpenDocument spreadsheets (OpenDocument 1.3, part 3, section 9)."""

import re
from xml.parsers import expat
from zipfile import ZipFile

from .doubts import Doubt, Doubts

CONTENT = "content.xml"

_SIGNS = re.compile(rb"percentage|formula=|error|rows-spanned")


def doubts_in(archive: ZipFile, sheet: str) -> Doubts:
    xml, walk = archive.read(CONTENT), _Walk(sheet)
    if _SIGNS.search(xml):
        parser = expat.ParserCreate()
        parser.StartElementHandler = walk.start
        parser.Parse(xml, True)
    return walk.doubts


class _Walk:
    """One pass over the cells. An element stands for a run of equal rows or cells."""

    def __init__(self, sheet: str) -> None:
        self.sheet, self.is_within, self.doubts = sheet, False, Doubts()
        self.rows = self.columns = range(0)

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        def after(run: range, count: str) -> range:
            return range(run.stop, run.stop + int(attributes.get(f"table:number-{count}", 1)))

        if tag == "table:table":
            self.is_within, self.rows = attributes.get("table:name") == self.sheet, range(0)
        elif self.is_within and tag == "table:table-row":
            self.rows, self.columns = after(self.rows, "rows-repeated"), range(0)
        elif self.is_within and tag in ("table:table-cell", "table:covered-table-cell"):
            self.columns = after(self.columns, "columns-repeated")
            if doubt := _doubt(attributes):
                self.doubts.add(doubt, self.rows, self.columns)
            if covered := after(range(self.rows.start), "rows-spanned")[1:]:
                columns = after(range(self.columns.start), "columns-spanned")
                self.doubts.add(Doubt.MERGED, covered, columns)


def _doubt(cell: dict[str, str]) -> Doubt | None:
    kind = cell.get("office:value-type")
    if cell.get("calcext:value-type") == "error":
        return Doubt.FAILED
    if "table:formula" in cell and kind is None:
        return Doubt.UNCALCULATED
    return Doubt.PERCENT if kind == "percentage" else None
