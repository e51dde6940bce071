"""Tables laid out for people: a title above, the header repeated, units, totals or notes below."""

import re
from collections.abc import Callable, Mapping, Sequence

import polars as pl

from ...core.errors import DataError
from ...learning.cells.faults import LEFT_OUT
from ...learning.cells.spelling import SPACES, fold, is_word, key
from .request import TableRequest
from .summaries import summaries

LINE = "line"  # beside it, a body's columns are named by their position
TOP_ROWS = 60
EDGE_ROWS = 60  # at each end of a table, which are looked at whole

_UNIT = re.compile(
    r"[(\[].+[)\]]|\S*[^\W\d]\S*/[^\W\d]\S*|%|°.?|[kmµμnc]?[glm]|mmhg|bpm|[$€£]|usd|eur|"
    r"(year|yr|month|week|day|hour|minute|second|unit)s?|min|jahre|tage"
)


def filled(row: Sequence[str]) -> int:
    return sum(1 for cell in row if cell.strip(SPACES))


def matches(row: Sequence[str], expected: set[str]) -> int:
    return len(expected.intersection(map(fold, row)))


def find_header(rows: Sequence[Sequence[str]], expected: set[str]) -> int:
    """Of the rows above the data, the one with most expected names, else the first wide one."""
    widest = max(map(filled, rows))
    ranks = []
    for row in rows:
        ranks.append((matches(row, expected), 2 * filled(row) > widest))
        has_number = any(not isinstance(key(cell), str) for cell in row)
        if has_number and 4 * filled(row) >= 3 * widest:
            break
    return ranks.index(max(ranks))


def no_header(where: str) -> DataError:
    return DataError(
        "The table is empty where its column names should be. Export it again, or correct "
        "`header_row` in the silo's file.",
        f"{where} has no header.",
    )


def data_rows(
    body: pl.DataFrame,
    header: list[str],
    edges: Mapping[int, list[str]],
    request: TableRequest,
    place: Callable[[int], str],
) -> pl.DataFrame:
    """The body without repeats of the header. A row of units or of totals is a fault.

    `body` has the first column, needed or not. `edges` has whole rows at both ends, by their line.
    """
    cells = body.drop(LINE)
    if cells.width > 1 and all(kind == pl.String for kind in cells.dtypes):
        repeated = pl.all_horizontal(
            pl.col(at).fill_null("").str.strip_chars(SPACES) == header[int(at)].strip(SPACES)
            for at in cells.columns
        )
        if cells.select(repeated.any()).item():
            body = body.filter(~repeated)
    if body.height < 2:
        return body
    lines, missing = body[LINE], set(map(fold, request.source.missing))
    left = next(at for at, name in enumerate(header) if name.strip(SPACES))

    def whole(rows: range) -> dict[int, list[str]]:
        return {row: edges[lines[row]][left:] for row in rows if lines[row] in edges}

    top = whole(range(body.height)[:EDGE_ROWS])
    numeric = {at - left for at in request.numeric(header, place(lines[0]))}
    strays = []
    if 0 in top and _is_units(list(top.values()), numeric, missing):
        fault = DataError(
            "The table has what looks like a row of units or descriptions under its header. "
            "Delete that row.",
            f"{place(lines[0])}: {_shown(top[0])}.",
        )
        request.on_fault(fault, LEFT_OUT)
        strays.append(lines[0])
    if request.source.footer_rows != 0:
        last = whole(range(body.height)[-EDGE_ROWS:])
        for row in summaries(body.drop(LINE), lines, last, missing):
            fault = DataError(
                "The table has what looks like a row of totals, of other statistics such as a "
                "mean, or a note. Delete it and any like it, or set `footer_rows` in the silo's "
                "file to the number of such rows at the end (0 if it is like the others).",
                f"{place(lines[row])}: {_shown(last.get(row) or body.drop(LINE).row(row))}.",
            )
            request.on_fault(fault, LEFT_OUT)
            strays.append(lines[row])
    return body.filter(~lines.is_in(strays)) if strays else body


def _shown(row: Sequence[object]) -> str:
    return ", ".join(repr(cell)[:80] for cell in row[:5])


def _is_units(rows: list[list[str]], numeric: set[int], missing: set[str]) -> bool:
    """Whether the first row has no number, and has units or several words above numbers."""
    first, *below = rows
    if not all(isinstance(key(cell), str) for cell in first):
        return False
    words = {
        at: fold(cell)
        for at, cell in enumerate(first)
        if is_word(cell)
        and fold(cell) not in missing
        and 2 * sum(not isinstance(key(row[at]), str) for row in below) > len(below)
        and all(row[at] != cell for row in below)
    }
    is_described = len(set(words.values())) > 1 and not numeric.isdisjoint(words)
    return is_described or any(map(_UNIT.fullmatch, words.values()))
