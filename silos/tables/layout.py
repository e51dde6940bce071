"""Tables laid out for people: a title above, the header repeated, totals or notes below."""

import math
import re
from collections.abc import Callable, Sequence

import polars as pl

from ...core.errors import DataError
from ...learning.cells.numerals import read_numerals, tidy
from ...learning.cells.spelling import MISSING_FOLDED, SPACES, fold, key
from .request import TableRequest

LINE = "line"  # beside it, a body's columns are named by their position
TOP_ROWS = 60

_SUMMARY = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|summa|somme|gesamt|insgesamt|"
    r"gesamtergebnis|mean|average|mittelwert|moyenne)( ?[:(=].{0,20})?"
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
    body: pl.DataFrame, header: list[str], request: TableRequest, place: Callable[[int], str]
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
        _refuse_summaries(body, place)
    return body


def _refuse_summaries(body: pl.DataFrame, place: Callable[[int], str]) -> None:
    """A total read as a patient would spoil the fit, and leaving it out would be a guess."""
    cells, last = body.drop(LINE), body.height - 1
    suspects = [row for row in range(max(1, last - 2), last + 1) if _has_label(cells, row)]
    if _last_is_sum(cells) or _last_is_note(body):
        suspects.append(last)
    suspects = _subtotals(cells) + [row for row in suspects if not _is_like_others(cells, row)]
    if suspects:
        shown = ", ".join(repr(cell)[:80] for cell in cells.row(suspects[0])[:5])
        raise DataError(
            "The table has what looks like a row of totals or a note. Delete it, or set "
            "`footer_rows` in the silo's file to the number of such rows at the end (0 if it is "
            "a row like the others).",
            f"{place(body[LINE][suspects[0]])}: {shown}.",
        )


def _words(cells: pl.DataFrame, row: int) -> dict[str, str]:
    """The row's cells that are neither missing nor numbers."""
    return {
        name: cell
        for name, cell in cells.row(row, named=True).items()
        if isinstance(cell, str) and isinstance(key(cell), str) and fold(cell) not in MISSING_FOLDED
    }


def _is_like_others(cells: pl.DataFrame, row: int) -> bool:
    """Whether it shares a word with a row above: "total" is also a kind of gastrectomy."""
    return any((cells[name].head(row) == word).any() for name, word in _words(cells, row).items())


def _has_label(cells: pl.DataFrame, row: int) -> bool:
    first = next((cell for cell in cells.row(row) if cell not in (None, "")), None)
    return isinstance(first, str) and bool(_SUMMARY.fullmatch(fold(first)))


def _subtotals(cells: pl.DataFrame) -> list[int]:
    """Rows headed "Subtotal" or the like, anywhere in a first column of identifiers or dates."""
    first = cells.to_series()
    if first.dtype != pl.String or 2 * first.head(100).str.contains("^[0-9]").sum() < min(
        100, len(first)
    ):
        return []
    rows: list[int] = (
        first.str.contains(r"(?i)^(grand |sub-?)?total\b| total$").arg_true().to_list()
    )
    return rows


def _last_is_note(body: pl.DataFrame) -> bool:
    first, *rest = body.drop(LINE).row(-1)
    if not rest or any(cell not in (None, "") for cell in rest) or " " not in str(first).strip():
        return False
    is_set_apart = body[LINE][-1] > body[LINE][-2] + 1
    return is_set_apart or not body.to_series().head(-1).tail(50).str.contains(r"\S \S").any()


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
        if (above.abs() < abs(column[-1]) * 0.9).all():
            evidence += max(0, int((above != 0).sum()) - 2)
    return evidence >= 5  # among a few small counts, one may well be the sum of the others
