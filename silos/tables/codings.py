"""How a silo's own values of an outcome will be counted, for its operator to confirm."""

from collections.abc import Iterator

import polars as pl

from ...learning.cells.columns import Column
from ...learning.cells.faults import ignore, own_errors
from ...learning.cells.filters import judged
from ...learning.cells.reader import Cells
from ...learning.cells.spelling import SPACES, as_text
from ...learning.plan import Plan
from ..config import SiloConfig
from . import needs
from .read import cells_of, read_table

_SHOWN = 8  # values on each side


@own_errors()
def codings(config: SiloConfig, plan: Plan) -> list[str]:
    """A line for each outcome whose values the study does not all name, or that has faults.

    Under `[privacy]` the silos cannot be asked whether they code it alike, so a 1/2 beside the
    others' 0/1 is noticed by the operator or by nobody.
    """
    outcomes = [
        (column, method.analysis.where.get(column.name))
        for method in plan.methods.values()
        for column in method.sources()
        if column.kind == "binary"
    ]
    if not outcomes:
        return []
    request = needs.request_for(config.tables[plan.study.table], plan.methods.values(), [], ignore)
    tables = [cells_of(raw, request, request.numbers) for raw in read_table(config.folder, request)]
    lines = [
        f"In {which}, column {column.name!r} counts "
        f"{', and '.join(_sides(cells, column, judged(cells, column, condition)))}. "
        "If that is wrong, map this silo's codes to the study's with `recode` in the silo's file."
        for which, cells in zip(("the table", "the held-out rows"), tables, strict=False)
        for column, condition in outcomes
        if (column.positive and not column.negative) or cells.read(column).faults
        if column.name in cells.raw
    ]
    return list(dict.fromkeys(lines))


def _sides(cells: Cells, column: Column, among: pl.Series) -> Iterator[str]:
    written = as_text(cells.raw[column.name]).str.strip_chars(SPACES).alias("value")
    for flag in (1, 0):
        counts = written.filter(among & (cells.read(column).values == flag)).value_counts()
        commonest = counts.sort("count", "value", descending=True).head(_SHOWN).iter_rows()
        values = ", ".join(f"{value!r:.40} ({rows:,} rows)" for value, rows in commonest)
        yield f"{values or 'nothing'}{', ...' * (counts.height > _SHOWN)} as {flag}"
