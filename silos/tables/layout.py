"""Tables laid out for people: a title above, the header repeated, totals or notes below."""

import math
import re
from collections.abc import Callable, Sequence

import polars as pl

from ...learning.numerals import read_numerals, tidy
from ...learning.spelling import SPACES, fold, key
from ...privacy.errors import DataError
from .request import Request

LINE = "line"  # beside it, a body's columns are named by their position
TOP_ROWS = 60

_SUMMARY = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|summa|somme|gesamt|insgesamt|"
    r"gesamtergebnis|mean|average|mittelwert|moyenne)\b.{0,20}"
)
_FOOTER = (
    "Delete it, or set `footer_rows` in the silo's file to the number of such rows at the end "
    "(0 if it is a row like the others)."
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
    body: pl.DataFrame, header: list[str], request: Request, place: Callable[[int], str]
) -> pl.DataFrame:
    """Without repeats of the header. `body` has the first column, needed or not."""
    cells = body.drop(LINE)
    if cells.width > 1 and all(kind == pl.String for kind in cells.dtypes):
        repeated = pl.all_horizontal(
            pl.col(at).fill_null("").str.strip_chars(SPACES) == header[int(at)].strip(SPACES)
            for at in cells.columns
        )
        if cells.select(repeated.any()).item():
            body = body.filter(~repeated)
    if request.source.footer_rows is None and body.height > 1:
        _refuse_footer(body, place)
    return body


def _refuse_footer(body: pl.DataFrame, place: Callable[[int], str]) -> None:
    """A total read as a patient would spoil the fit, and leaving it out would be a guess."""
    lines, cells = body[LINE], body.drop(LINE)
    for column in cells.select(pl.col(pl.String)):
        for row in range(max(1, len(column) - 3), len(column)):
            label = fold(column[row] or "")
            # "Total hip" is a level if rows further up have the like.
            if _SUMMARY.fullmatch(label) and _is_label(cells, column, row):
                raise DataError(
                    f"The table ends with what looks like a row of totals. {_FOOTER}",
                    f"{place(lines[row])}: {column[row]!r}.",
                )
    if _last_is_sum(cells):
        raise DataError(
            f"The table ends with a row that is the sum of the others. {_FOOTER}",
            f"{place(lines[-1])}.",
        )
    first, *rest = cells.row(-1)
    if rest and isinstance(first, str) and not any(cell not in (None, "") for cell in rest):
        unlike_above = not cells.to_series().head(-1).tail(50).str.contains(r"\S \S").all()
        if " " in first.strip() and (unlike_above or lines[-1] > lines[-2] + 1):
            raise DataError(
                f"The table ends with what looks like a note. {_FOOTER}",
                f"{place(lines[-1])}: {first[:200]!r}.",
            )


def _is_label(cells: pl.DataFrame, column: pl.Series, row: int) -> bool:
    """Whether a word such as "Total" heads its row, and is not one of the column's values."""
    above = column.head(row).str.strip_chars(SPACES).str.to_lowercase()
    if (above == fold(column[row])).any():
        return False
    before = cells.row(row)[: cells.columns.index(column.name)]
    is_prose = bool(above.tail(50).str.contains(r"\S \S+ \S").any())
    return all(cell in (None, "") for cell in before) and not is_prose


def _last_is_sum(cells: pl.DataFrame) -> bool:
    evidence = 0
    for column in cells:
        if column.dtype == pl.String:
            if isinstance(key(column[-1] or ""), str):
                continue
            column, _ = read_numerals(tidy(column), None, False, frozenset)
        if column[-1] is None:
            continue
        above = column.head(-1)
        if not math.isclose(column[-1], above.sum(), rel_tol=1e-4):
            return False
        evidence += max(0, int((above != 0).sum()) - 2)
    return evidence >= 5  # among a few small counts, one may well be the sum of the others
