"""CSV and TSV, gzipped or not.

Polars pads short rows and overlooks long ones, so it is given only blocks of lines that are known
to be regular. Any other block first goes through Python's strict reader, record by record.
"""

import csv
import gzip
import io
import re
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import polars as pl

from ...core.errors import DataError
from ...learning.cells.faults import AS_MISSING, LEFT_OUT
from ...learning.cells.numerals import MarkEvidence
from ...learning.cells.spelling import SPACES, fold
from .dialect import UNDECODED, Shape, not_text, open_text, shape_of
from .layout import EDGE_ROWS, LINE, data_rows, filled
from .request import Raw, TableRequest

BLOCK = 1 << 23  # characters

_SWAP = bytes.maketrans(b",.", b".,")
_QUOTED = re.compile(rb'"[^"\n]*"')

_Record = tuple[int, list[str]]  # its first line, and its cells


class _NotPlainError(Exception):
    """A numeric column holds more than plain numbers."""


def read_delimited(file: Path, request: TableRequest) -> Raw:
    try:
        shape = shape_of(file, request)
        if UNDECODED in "".join(shape.header) and not _has_all(shape.header, request):
            raise not_text(file, request, shape.above)
        selected = request.select(shape.header, str(file))
        numeric = request.numeric(shape.header, str(file))
        mark = request.source.decimal_mark or _decimal_mark(shape, numeric)
        if mark is None or mark == shape.separator:
            mark, numeric = ".", set()
        reader = _Reader(file, request, shape, sorted({0, *selected.values()}), mark == ",")
        try:
            body, edges = reader.body(numeric)
        except _NotPlainError:
            body, edges = reader.body(set())
    except (UnicodeError, csv.Error):
        raise not_text(file, request, 1) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(
            "The table's compressed file is damaged. Export it again.", f"{file}: {error}."
        ) from None
    body = data_rows(body, shape.header, edges, request, lambda line: f"{file}, line {line}")
    lines = body[LINE]
    for at in map(str, selected.values()):
        if body[at].dtype == pl.String:
            undecoded = body[at].str.contains(UNDECODED, literal=True).fill_null(False)
            if undecoded.any():
                request.on_fault(not_text(file, request, lines.filter(undecoded)[0]), AS_MISSING)
                body = body.with_columns(body[at].set(undecoded, None))
    return Raw(
        shape.header,
        {name: body[str(at)] for name, at in selected.items()},
        body.height,
        lambda row: f"{file}, line {lines[row]}",
        "," if shape.separator == ";" else ".",
    )


def _has_all(header: list[str], request: TableRequest) -> bool:
    """Whether no name that is wanted can be one of those that could not be decoded."""
    known = {*map(fold, header), *map(fold, request.source.rename.values())}
    return request.expected() <= known


def _decimal_mark(shape: Shape, numeric: set[int]) -> str | None:
    """The mark that the first rows show. Should a later row differ, all is read again as text."""
    cells = [row[at] for row in shape.sample if len(row) == shape.width for at in numeric]
    marks = MarkEvidence.of(pl.Series(cells, dtype=pl.String)).marks
    if len(marks) == 1:
        return min(marks)
    return None if shape.separator == ";" else "."


def _swapped(text: pl.Series) -> pl.Series:
    return text.str.replace_many({",": ".", ".": ","})


@dataclass(frozen=True)
class _Reader:
    file: Path
    request: TableRequest
    shape: Shape
    positions: list[int]
    decimal_comma: bool

    def body(self, numeric: set[int]) -> tuple[pl.DataFrame, dict[int, list[str]]]:
        """The needed columns, and whole rows at both ends by their line."""
        frames = [self._parse_records([], numeric)]
        edges: dict[int, list[str]] = {}
        footer = self.request.source.footer_rows or 0
        with open_text(self.file, self.request) as stream:
            deque(islice(stream, self.shape.above), 0)
            line = self.shape.above + 1
            for text, is_last in _blocks(stream):
                block, frame = text.encode(), None
                count = block.count(b"\n")
                if not (footer and is_last) and self._is_regular(block, count):
                    frame = self._parse(block, numeric, range(line, line + count))
                if frame is None:
                    records = list(self._records(text, line, footer if is_last else 0))
                    frame = self._parse_records(records, numeric)
                    edges.update(records[:EDGE_ROWS] + records[-EDGE_ROWS:])
                elif is_last or not edges:
                    edges.update(self._edges(text, line, count))
                frames.append(frame)
                line += count
        return pl.concat(frames, rechunk=False), edges

    def _edges(self, text: str, start: int, count: int) -> Iterator[_Record]:
        """The first and last records of a regular block of `count` lines."""
        size = min(EDGE_ROWS, count)
        top, bottom = text.split("\n", size)[:size], text.rsplit("\n", size + 1)[-size - 1 : -1]
        for line, lines in ((start, top), (start + count - size, bottom)):
            for number, cells in enumerate(csv.reader(lines, delimiter=self.shape.separator), line):
                if len(cells) == self.shape.width:
                    yield number, cells

    def _is_regular(self, block: bytes, count: int) -> bool:
        """Whether each line is one record, of the header's width."""
        separator, width = self.shape.separator.encode(), self.shape.width
        if width == 1 or width > len(self.shape.header) or b"\0" in block:
            return False
        skeleton = block.translate(None, bytes(set(range(256)) - set(separator + b'"\n')))
        if b'"' in skeleton:
            if separator + b' "' in block:
                return False
            skeleton = _QUOTED.sub(b"", skeleton.replace(b'""', b""))
        return skeleton == (separator * (width - 1) + b"\n") * count

    def _parse(self, block: bytes, numeric: set[int], lines: range) -> pl.DataFrame | None:
        """Read a regular block with Polars. Gives None if it must be read record by record."""
        kinds = {
            str(at): pl.Float64 if at in numeric else pl.String for at in range(self.shape.width)
        }
        # Polars' own `decimal_comma` accepts points too, and would read 1.000 as one.
        swap = _SWAP if self.decimal_comma and numeric else None
        words = (*self.request.source.missing, "NA", "NULL") if numeric else ()
        missing = next((word for word in words if word and word.encode() in block), None)
        missing = missing and missing.encode().translate(swap).decode()
        scan = pl.scan_csv(
            block.translate(swap) if swap else block,
            has_header=False,
            separator=self.shape.separator,
            schema=kinds,
            null_values={str(at): missing for at in numeric} if missing else None,
        )
        try:
            frame = scan.select(map(str, self.positions)).collect()
        except pl.exceptions.PolarsError:
            if numeric and b'"' not in block:
                raise _NotPlainError from None
            return None
        if frame.height != len(lines) or _may_have_blank_rows(frame):
            return None
        if swap:
            frame = frame.with_columns(map(_swapped, frame.select(pl.col(pl.String))))
        numbered = pl.int_range(lines.start, lines.stop, eager=True)
        return frame.rechunk().with_columns(numbered.alias(LINE))

    def _split(self, lines: list[str], start: int) -> Iterator[_Record]:
        separator, at = self.shape.separator, 0
        while (first := at) < len(lines):
            rest = map(lines.__getitem__, range(first, len(lines)))
            reader = csv.reader(
                rest, delimiter=separator, strict=True, skipinitialspace=separator != " "
            )
            try:
                for cells in reader:
                    yield start + at, cells
                    at = first + reader.line_num
            except csv.Error as error:
                fault = DataError(
                    "The table has a quotation mark that is not closed where its cell ends. "
                    "Correct that cell, or export the table again.",
                    f"{self.file}, line {start + at}: {error}.",
                )
                self.request.on_fault(fault, LEFT_OUT)
                at += 1

    def _records(self, text: str, start: int, footer: int) -> Iterator[_Record]:
        shape, records = self.shape, list(self._split(io.StringIO(text).readlines(), start))
        while footer and records:
            footer -= bool(filled(records.pop()[1]))
        for line, cells in records:
            if not "".join(cells).strip(SPACES):
                # In a table of one column, an empty line is a missing value.
                if shape.width == 1 or (self.request.to_predict and len(cells) == shape.width):
                    yield line, [""] * shape.width
            elif len(cells) == shape.width and not filled(cells[len(shape.header) :]):
                yield line, cells
            elif cells != shape.header:
                fault = DataError(
                    "The table has a row with more or fewer cells than its header. Correct the "
                    "row, or set `separator`, `header_row` or `footer_rows` in the silo's file.",
                    f"{self.file}, line {line}: {len(cells)} cell{'s' * (len(cells) != 1)}, but "
                    f"the header on line {shape.above} has {len(shape.header)}.",
                )
                self.request.on_fault(fault, LEFT_OUT)

    def _parse_records(self, records: list[_Record], numeric: set[int]) -> pl.DataFrame:
        columns = [pl.Series(LINE, [line for line, _ in records], pl.Int64)]
        missing = ["", "NA", "NULL", *self.request.source.missing]
        for at in self.positions:
            column = pl.Series(str(at), [cells[at] for _, cells in records], pl.String)
            if at in numeric:
                plain = _swapped(column) if self.decimal_comma else column
                numbers = plain.cast(pl.Float64, strict=False)
                if (numbers.is_null() & ~column.is_in(missing)).any():
                    raise _NotPlainError
                column = numbers
            columns.insert(-1, column)
        return pl.DataFrame(columns)


def _may_have_blank_rows(frame: pl.DataFrame) -> bool:
    blank = pl.repeat(True, frame.height, eager=True)
    for column in frame:
        if column.dtype == pl.String:
            blank &= column.str.strip_chars(SPACES).fill_null("") == ""
        else:
            blank &= column.is_null()
        if not blank.any():
            return False
    return True


def _blocks(stream: TextIO) -> Iterator[tuple[str, bool]]:
    """Whole records, and whether they are the last. The last block is never a short remainder."""
    held = ""
    while text := stream.read(BLOCK):
        parts = [text, stream.readline()]
        quotes = sum(part.count('"') for part in parts if '"' in part)
        extra = 0
        while quotes % 2 and extra < BLOCK and (line := stream.readline()):
            parts.append(line)
            extra += len(line)
            quotes += line.count('"')
        if len(text) < BLOCK:
            parts.insert(0, held)
        elif held:
            yield held, False
        held = "".join(parts)
    if held := held.rstrip("\n"):
        yield held + "\n", True
