"""A workbook of any format: its values, and the cells whose values mislead."""

import io
import zlib
from collections.abc import Callable
from functools import partial
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

import fastexcel
from xlrd import XLRDError
from xlrd.compdoc import CompDocError

from . import ods, xls, xlsb, xlsx
from .doubts import Doubts

DAMAGE = (
    *(fastexcel.FastExcelError, XLRDError, CompDocError),
    *(BadZipFile, zlib.error, ParseError, ExpatError, KeyError),
)


def open_workbook(content: bytes) -> tuple[fastexcel.ExcelReader, Callable[[str], Doubts]]:
    """The reader of values, and what gives a sheet's doubts by its name."""
    if not content.startswith(b"PK"):
        return fastexcel.read_excel(content), partial(xls.doubts_in, content)
    archive = ZipFile(io.BytesIO(content))
    if xlsx.WORKBOOK in archive.namelist():
        content = xlsx.with_errors_as_text(archive) or content
        return fastexcel.read_excel(content), partial(xlsx.doubts_in, archive)
    if ods.CONTENT in archive.namelist():
        return fastexcel.read_excel(content), partial(ods.doubts_in, archive)
    return fastexcel.read_excel(content), partial(xlsb.doubts_in, archive)
