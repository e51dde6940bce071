"""Office Open XML workbooks (ECMA-376, part 1, section 18)."""

import io
import re
from collections.abc import Collection, Iterator
from functools import cache
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

from .doubts import Doubt, Doubts, column_name, is_percentage

WORKBOOK = "xl/workbook.xml"
BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%"}  # those that are percentages

_ERROR_TYPE = re.compile(rb"""t=["']e["'](?=[^<>]*>)""")
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z0-9:]+)""")
_UNUSUAL = re.compile(rb"""<c(?! r=")[\s>/]|<f [^>]*array""")


def with_errors_as_text(archive: ZipFile) -> bytes | None:
    """The workbook, if it has failed formulas. calamine gives up a sheet with `#SPILL!` in it."""
    sheets = [name for name in archive.namelist() if "worksheets/" in name]
    if not any(_ERROR_TYPE.search(archive.read(name)) for name in sheets):
        return None
    with ZipFile(buffer := io.BytesIO(), "w") as copy:
        for name in archive.namelist():
            part = archive.read(name)
            copy.writestr(name, _ERROR_TYPE.sub(b't="str"', part) if name in sheets else part)
    return buffer.getvalue()


def doubts_in(archive: ZipFile, sheet: str, needed: Collection[int]) -> Doubts:
    book = ElementTree.fromstring(archive.read(WORKBOOK))
    xml, doubts = archive.read(_part_of(sheet, book, archive)), Doubts()
    for merged in _MERGED.findall(xml):
        rows, columns = _area(merged.decode())
        doubts.add(Doubt.MERGED, rows[1:], columns)
    # A program that cannot calculate, such as XlsxWriter, stores 0 and asks Excel to do it.
    is_stale = any(at.get("fullCalcOnLoad") in ("1", "true") for at in book.iterfind("{*}calcPr"))
    percentages = set(_percentage_styles(archive))
    if _may_have_doubts(xml, needed, percentages):
        _Walk(doubts, percentages, is_stale).through(xml)
    return doubts


def _may_have_doubts(xml: bytes, columns: Collection[int], percentages: set[str]) -> bool:
    """A search that spares most sheets the walk, which takes as long as reading their values."""
    letters, styles = "|".join(map(column_name, columns)), "|".join(percentages)
    suspect = rf'<c r="(?:{letters})[0-9][^>]*(?: s="(?:{styles})"|>\s*<f)'
    if b'<c r="' not in xml or "0" in percentages:
        return True
    return bool(_UNUSUAL.search(xml) or re.search(suspect.encode(), xml))


def _part_of(sheet: str, book: ElementTree.Element, archive: ZipFile) -> str:
    entry = {at.get("name"): at.attrib for at in book.iterfind("{*}sheets/{*}sheet")}[sheet]
    link = next(value for name, value in entry.items() if name.endswith("}id"))
    return linked_part(archive, "workbook.xml", link)


def linked_part(archive: ZipFile, workbook: str, link: str) -> str:
    links = ElementTree.fromstring(archive.read(f"xl/_rels/{workbook}.rels"))
    target = {at.get("Id"): at.attrib["Target"] for at in links}[link]
    return "xl/" + target.removeprefix("/").removeprefix("xl/")


def _percentage_styles(archive: ZipFile) -> Iterator[str]:
    if "xl/styles.xml" not in archive.namelist():
        return
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    formats = BUILT_IN_FORMATS | {
        at.get("numFmtId", ""): at.get("formatCode", "") for at in styles.iterfind("{*}numFmts/*")
    }
    for number, style in enumerate(styles.iterfind("{*}cellXfs/*")):
        if is_percentage(formats.get(style.get("numFmtId", ""), "")):
            yield str(number)


@cache
def _column(letters: str) -> int:
    return sum(26**at * (ord(letter) - 64) for at, letter in enumerate(letters.upper()[::-1])) - 1


def _position(cell: str) -> tuple[int, int]:
    letters = cell.rstrip("0123456789")
    return int(cell[len(letters) :]) - 1, _column(letters)


def _area(cells: str) -> tuple[range, range]:
    """The rows and columns of "B2:C9" or "B2"."""
    corners = cells.split(":")
    (top, left), (bottom, right) = _position(corners[0]), _position(corners[-1])
    return range(top, bottom + 1), range(left, right + 1)


class _Walk:
    """One pass over a sheet's cells. A cell that does not state its place follows the last."""

    def __init__(self, doubts: Doubts, percentages: set[str], is_stale: bool) -> None:
        self.doubts, self.percentages, self.is_stale = doubts, percentages, is_stale
        self.parser = expat.ParserCreate()
        self.row = self.column = -1
        self.cell: dict[str, str] = {}
        self.formula: dict[str, str] | None = None
        self.value: list[str] | None = None

    def through(self, xml: bytes) -> None:
        self.parser.StartElementHandler = self._start
        self.parser.Parse(xml, True)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "c":
            self.cell, place = attributes, attributes.get("r")
            self.column = _column(place.rstrip("0123456789")) if place else self.column + 1
            if attributes.get("s", "0") in self.percentages and attributes.get("t", "n") == "n":
                self.doubts.rows[Doubt.PERCENT, self.column].append(self.row)
        elif tag == "f":
            self.formula, self.value = attributes, None
            self.parser.EndElementHandler = self._end
        elif self.formula is not None:
            self.value = []
            self.parser.CharacterDataHandler = self.value.append
        elif tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 2)) - 1, -1

    def _end(self, tag: str) -> None:
        if tag.rpartition(":")[2] != "c" or self.formula is None:
            return
        value = "".join(self.value or ()).strip()
        is_empty_text = self.value is not None and self.cell.get("t") == "str"
        if (self.is_stale and value in ("", "0")) or not (value or is_empty_text):
            self.doubts.add(Doubt.UNCALCULATED, [self.row], [self.column])
            if self.formula.get("t") == "array" and "ref" in self.formula:
                self.doubts.add(Doubt.UNCALCULATED, *_area(self.formula["ref"]))
        self.formula = self.parser.EndElementHandler = self.parser.CharacterDataHandler = None
