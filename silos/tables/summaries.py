"""Rows that sum up the others: totals, means and the like, and notes below a table.

One read as a patient would spoil the fit, and leaving it out would be a guess, so it is refused.
No sign is enough alone, since Max is a name and "total" a kind of gastrectomy.
"""

import math
import re
from collections.abc import Iterator

import polars as pl

from ...learning.cells.spelling import SPACES, fold, is_word
from .subtotals import HEADCOUNT, MEAN, OVERALL, STATISTICS, SUM, as_numbers, has_number, subtotals

_OTHERS = "range|iqr|mode|cv|q[1-3]|p(25|50|75)|(25|50|75) ?%|95 ?% ?ci"
_TAIL = r"\.?( ?[:(=±+].{0,20}| (of|all|values?)\b.{0,20})?"
_LABEL = f"({'|'.join(STATISTICS)}|{_OTHERS}){_TAIL}"
_PLAIN_LABEL = f"({SUM}|{MEAN}|{OVERALL}|{HEADCOUNT}){_TAIL}"


def summaries(
    cells: pl.DataFrame, lines: pl.Series, last: dict[int, list[str]], missing: set[str]
) -> Iterator[int]:
    """Such rows of `cells`, whose columns are named by position. `last` has whole rows as text."""
    yield from (
        row for row in _among_identifiers(cells.to_series()) if fold(cells[row, 0]) not in missing
    )
    end = cells.height - 1
    plain = [row for row in range(max(1, end - 2), end + 1) if _starts_with_label(cells, row)]
    if _last_is_sum(cells) or _last_is_note(cells, lines):
        plain.append(end)
    yield from (row for row in plain if not _is_like_others(cells, row))
    yield from _in_last_block(lines, last, missing)
    yield from subtotals(cells, lines)


def _among_identifiers(first: pl.Series) -> list[int]:
    """Rows with a label, anywhere in a first column of identifiers or dates."""
    if first.dtype != pl.String:
        return []
    top = first.head(100).drop_nulls()
    labels = []
    if 2 * top.str.contains("^[0-9]").sum() >= len(top):
        labels.append(r"^(grand |sub-?)?total\b| total$")
    others = top.filter(~top.str.strip_chars(SPACES).str.contains(f"(?i)^{_LABEL}$"))
    if len(others) > 2 and others.str.contains("[0-9]").all() and 2 * others.n_unique() > len(top):
        # An identifier may be "P25" or "M/7", so only a label of letters counts.
        labels.append(rf"^\s*{_LABEL}\s*$")
        first = first.set(first.str.contains("[0-9]").fill_null(False), None)
    if not labels:
        return []
    return first.str.contains(f"(?i){'|'.join(labels)}").arg_true().to_list()


def _starts_with_label(cells: pl.DataFrame, row: int) -> bool:
    first = next((cell for cell in cells.row(row) if cell not in (None, "")), None)
    return isinstance(first, str) and bool(re.fullmatch(_PLAIN_LABEL, fold(first)))


def _is_like_others(cells: pl.DataFrame, row: int) -> bool:
    """Whether it shares a word with a row above."""
    return any(
        isinstance(cell, str) and is_word(cell) and (cells[name].head(row) == cell).any()
        for name, cell in cells.row(row, named=True).items()
    )


def _last_is_note(cells: pl.DataFrame, lines: pl.Series) -> bool:
    first, *rest = cells.row(-1)
    if not rest or any(cell not in (None, "") for cell in rest) or " " not in str(first).strip():
        return False
    is_set_apart = lines[-1] > lines[-2] + 1
    return is_set_apart or not cells.to_series().head(-1).tail(50).str.contains(r"\S \S").any()


def _last_is_sum(cells: pl.DataFrame) -> bool:
    evidence = 0
    columns = sorted(cells, key=lambda column: column.dtype == pl.String)  # text is slow to read
    for column in (as_numbers(column) for column in columns if has_number(column, -1)):
        if column[-1] is None:
            continue
        above = column.head(-1)
        if not math.isclose(column[-1], above.sum(), rel_tol=1e-4):
            return False
        if (above.abs() < abs(column[-1]) * 0.9).all():
            evidence += max(0, int((above != 0).sum()) - 2)
    return evidence >= 5  # among a few small counts, one may well be the sum of the others


def _in_last_block(
    lines: pl.Series, last: dict[int, list[str]], missing: set[str]
) -> Iterator[int]:
    """Of the last rows that have a label or lack an identifier, those with a second sign."""
    rows = {row: [fold(cell) for cell in whole] for row, whole in last.items()}
    rows = {row: whole for row, whole in rows.items() if any(whole)}
    labels: dict[int, dict[int, str]] = {}
    nameless = set()
    while len(rows) > 2:
        row, whole = rows.popitem()
        found = {
            at: cell
            for at, cell in enumerate(whole)
            if _is_label(cell, [above[at] for above in rows.values()]) and cell not in missing
        }
        identified = sum(_has_digit(above[0]) for above in rows.values())
        if not _has_digit(whole[0]) and 2 * identified > len(rows):
            nameless.add(row)
        elif not found and sum(map(bool, whole)) > 1:
            rows[row] = whole
            break
        labels[row] = found
    if not labels:
        return
    if not all(_has_digit(above[0]) for above in rows.values()):
        nameless.clear()
    start, previous = min(labels), max(rows)
    gaps = lines.head(previous + 1).diff() > 1
    is_set_apart = lines[start] > lines[previous] + 1 and 4 * gaps.sum() < previous
    for row, found in sorted(labels.items()):
        is_listed = any(at in labels.get(row + 1, ()) for at in found)
        signs = [bool(found), row in nameless, is_set_apart, is_listed]
        if sum(signs) > 1:
            yield row


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _is_label(cell: str, above: list[str]) -> bool:
    """Not if the cells above are the same, or are codes like it: "Q3" may follow "Q2"."""
    if not re.fullmatch(_LABEL, cell) or cell in above:
        return False
    return not (_has_digit(cell) and any(is_word(other) and _has_digit(other) for other in above))
