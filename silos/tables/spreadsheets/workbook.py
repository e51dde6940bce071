"""A workbook of any format: its values, and the cells whose values mislead."""

import io
import zlib
from collections.abc import Collection
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

import fastexcel
from xlrd.biffh import XLRDError
from xlrd.compdoc import CompDocError

from . import ods, xls, xlsb, xlsx
from .doubts import Doubts

DAMAGE = (
    *(fastexcel.FastExcelError, XLRDError, CompDocError),
    *(BadZipFile, zlib.error, ParseError, ExpatError, KeyError),
)


class Workbook:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._archive = archive = ZipFile(io.BytesIO(content)) if content[:2] == b"PK" else None
        if archive and xlsx.WORKBOOK in archive.namelist():
            content = xlsx.with_errors_as_text(archive) or content
        self._values = fastexcel.read_excel(content)
        self.sheet_names = self._values.sheet_names

    def load(self, sheet: str, kind: fastexcel.DType) -> fastexcel.ExcelSheet:
        """From the first row, and from the first column that has a value."""
        return self._values.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind)

    def doubts(self, sheet: str, needed: Collection[int]) -> Doubts:
        """The cells of a sheet whose values mislead: at least those in the needed columns."""
        if self._archive is None:
            return xls.doubts_in(self._content, sheet)
        if xlsx.WORKBOOK in self._archive.namelist():
            return xlsx.doubts_in(self._archive, sheet, needed)
        if ods.CONTENT in self._archive.namelist():
            return ods.doubts_in(self._archive, sheet)
        return xlsb.doubts_in(self._archive, sheet)
