"""A text file's encoding, separator and header."""

import codecs
import csv
import gzip
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO, cast

from ...core.errors import DataError
from ...learning.cells.spelling import SPACES
from .layout import TOP_ROWS, filled, find_header, matches, no_header
from .request import TableRequest

MAX_LINE = 1 << 24
UNDECODED = "\ufdd0"  # for bytes that are not text: a code point that Unicode leaves to programs

csv.field_size_limit(MAX_LINE)
codecs.register_error("cosilo", lambda error: (UNDECODED, cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class Shape:
    separator: str
    header: list[str]
    above: int  # lines up to the end of the header
    width: int  # cells in each row, which may end with empty ones that the header lacks
    sample: list[list[str]]  # the first rows


def open_text(file: Path, request: TableRequest) -> TextIO:
    """Bytes that are not text are marked, as they matter only in a column that is used."""
    encoding = request.source.encoding or "utf-8"
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    if file.suffix.lower() == ".gz":
        return gzip.open(file, "rt", encoding=encoding, errors="cosilo")
    return file.open(encoding=encoding, errors="cosilo")


def not_text(file: Path, request: TableRequest, line: int) -> DataError:
    return DataError(
        "The table is not text in the expected encoding. Save it as CSV in UTF-8, or set "
        '`encoding` in the silo\'s file, such as "cp1252" or "utf-16".',
        f"{file}, line {line}: not {request.source.encoding or 'UTF-8'}.",
    )


def shape_of(file: Path, request: TableRequest) -> Shape:
    source = request.source
    with open_text(file, request) as stream:
        skipped = (source.header_row or 1) - 1
        lines = iter(lambda: stream.readline(MAX_LINE), "")
        top = list(islice(lines, skipped, skipped + TOP_ROWS))
    if top and "\0" in top[0]:  # UTF-16 without a byte-order mark is valid UTF-8
        raise UnicodeError
    if top and re.fullmatch(r'"?sep=.+\s*', top[0]):  # Excel's hint, which the rows bear out
        top[0] = "\n"
    expected = request.expected()
    shapes = []
    for separator in source.separator or "\t;,|":
        reader = csv.reader(top, delimiter=separator, skipinitialspace=separator != " ")
        rows = [(reader.line_num, row) for row in reader if filled(row)]
        if not rows:
            continue
        at = 0 if source.header_row else find_header([row for _, row in rows], expected)
        (end, header), below = rows[at], [row for _, row in rows[at + 1 :]]
        named = max(i for i, cell in enumerate(header, 1) if cell.strip(SPACES))
        widths = Counter(len(row) for row in below if len(row) >= named)
        width = widths.most_common(1)[0][0] if widths else len(header)
        if width > len(header) and any(filled(row[len(header) :]) for row in below):
            width = len(header)
        # In one column of prose, the first line with a semicolon is no header under a title.
        is_chance = at > 0 and 2 * widths[width] < len(below)
        agreeing = 1 + widths[width] if width > 1 and not is_chance else 0
        # A separator that only the data has, such as a decimal comma, finds no header of words.
        is_words = not re.search(r"(^|\0)[+-]?[0-9]+(\0|$)", "\0".join(header))
        rank = (matches(header, expected), is_words or 2 * agreeing > len(rows) > end, agreeing)
        shapes.append(
            ((*rank, -end), Shape(separator, header[:width], skipped + end, width, below))
        )
    if not shapes:
        raise no_header(str(file))
    return max(shapes, key=lambda ranked: ranked[0])[1]
