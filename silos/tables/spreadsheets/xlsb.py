"""Excel's binary workbooks ([MS-XLSB], sections 2.1.4 and 2.4). They store every result."""

import struct
from collections.abc import Iterator
from zipfile import ZipFile

from .doubts import Doubt, Doubts, is_percentage
from .xlsx import BUILT_IN_FORMATS, linked_part

_ROW, _FORMAT, _STYLE, _SHEET, _MERGED, _CELL_STYLES = 0, 44, 47, 156, 176, 617
_NUMBERS = (2, 5, 9)  # a short number, a double, and a formula that gives one


def doubts_in(archive: ZipFile, sheet: str) -> Doubts:
    links = {}
    for kind, record in _records(archive.read("xl/workbook.bin")):
        if kind == _SHEET:
            link, rest = _text(record[8:])
            links[_text(rest)[0]] = link
    part = linked_part(archive, "workbook.bin", links[sheet])
    percentages, doubts, row = set(_percentage_styles(archive)), Doubts(), 0
    for kind, record in _records(archive.read(part)):
        if kind == _ROW:
            row = _number(record[:4])
        elif kind in _NUMBERS and _number(record[4:7]) in percentages:
            doubts.add(Doubt.PERCENT, [row], [_number(record[:4])])
        elif kind == _MERGED:
            top, bottom, left, right = struct.unpack_from("<4I", record)
            doubts.add(Doubt.MERGED, range(top + 1, bottom + 1), range(left, right + 1))
    return doubts


def _percentage_styles(archive: ZipFile) -> list[int]:
    formats, styles = dict(BUILT_IN_FORMATS), list[str]()
    if "xl/styles.bin" in archive.namelist():
        for kind, record in _records(archive.read("xl/styles.bin")):
            if kind == _FORMAT:
                formats[str(_number(record[:2]))] = _text(record[2:])[0]
            elif kind == _CELL_STYLES:  # the styles before these are named ones
                styles.clear()
            elif kind == _STYLE:
                styles.append(formats.get(str(_number(record[2:4])), ""))
    return [number for number, style in enumerate(styles) if is_percentage(style)]


def _records(part: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(part):
        kind, at = _varint(part, at)
        size, at = _varint(part, at)
        yield kind, part[at : at + size]
        at += size


def _varint(part: bytes, at: int) -> tuple[int, int]:
    if part[at] < 128:
        return part[at], at + 1
    high, end = _varint(part, at + 1)
    return high << 7 | part[at] & 127, end


def _number(field: bytes) -> int:
    return int.from_bytes(field, "little")


def _text(fields: bytes) -> tuple[str, bytes]:
    """The first field, and the rest."""
    end = 4 + 2 * _number(fields[:4])
    return fields[4:end].decode("utf-16-le"), fields[end:]
