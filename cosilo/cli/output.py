"""Printing results and predictions."""

import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import CosiloError
from ..result import Analysis, Result
from ..terminal import say, say_columns

if TYPE_CHECKING:
    import polars as pl

    from ..registry.report.printed import PrintedTable

_MOST_LINES = 60  # of a table; the report has them all


def _finite(value: Any) -> Any:
    """Replace each infinity and NaN with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=1))


def _table(table: "PrintedTable") -> None:
    rows = table.lines()
    lines = [["  " * row.indented + row.cells[0], *row.cells[1:]] for row in rows[:_MOST_LINES]]
    say(table.title)
    say_columns([table.header, *lines], [i >= table.labels for i in range(len(table.header))])
    say(f"  ... and {len(rows) - _MOST_LINES} more\n" if len(rows) > _MOST_LINES else "")


def _analysis(analysis: Analysis) -> None:
    from ..registry.report.results import plain, predicts, printed_tables, standing

    facts = [f"{analysis.rows:,} rows"] if analysis.rows is not None else []
    facts += [f"{analysis.dropped_rows:,} incomplete rows dropped"] if analysis.dropped_rows else []
    facts += [f"{analysis.rounds} round" + "s" * (analysis.rounds > 1)] if analysis.rounds else []
    say((analysis.failure or ", ".join(facts)) + "\n")
    tables = printed_tables(analysis.tables, analysis.metrics, {})
    if flow := analysis.tables.get("flow"):
        _table(plain("flow", flow))
    always = () if "effects" in analysis.tables else ("metrics",)
    details = [table.title for table in tables if table.detail and table.source not in always]
    for table in tables:
        if not table.detail or table.source in always:
            _table(table)
    if details:
        say(f"The report and --json also have: {'; '.join(details)}.")
    for note in analysis.notes:
        say(note)
    if analysis.model_uri:
        promotion = standing(analysis.promotion, predicts(analysis.tables, analysis.metrics))
        say(f"Model {analysis.model_uri}. {promotion}".rstrip())


def print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result))
    else:
        _result(result)
    failed = [f"Analysis {n} failed: {a.failure}" for n, a in result.analyses.items() if a.failure]
    if failed:
        raise CosiloError("\n".join([*failed, "The other analyses' results are stored."]))


def _result(result: Result) -> None:
    say(f"\nFinished with {len(result.silos)} silos: {', '.join(result.silos)}")
    for name, analysis in result.analyses.items():
        say(f"\n== {name} ==")
        _analysis(analysis)
    if not result.analyses:
        _analysis(result)
    if result.guarantee:
        say(result.guarantee)
    say(f"\nBrowse it:  cosilo ui\nSave it:    cosilo report {result.run_id[:8]} --out report")


def check_out(out: Path | None, source: Path) -> None:
    if out is not None and out.exists() and source.exists() and out.samefile(source):
        raise CosiloError(f"The predictions would replace {source}. Choose another --out.")


def write_predictions(predictions: "pl.DataFrame", out: Path | None) -> None:
    """Write CSV. Each line begins with its row's number, so that none is blank."""
    import polars as pl

    from ..registry.text import inert

    columns = []
    for column in predictions.with_row_index("row", offset=1):
        if column.dtype == pl.String:
            column = column.replace({text: inert(text) for text in column.drop_nulls().unique()})
        columns.append(column.alias(str(inert(column.name))))
    if out is None:
        sys.stdout.write(pl.DataFrame(columns).write_csv())
    else:
        with out.open("wb") as file:
            pl.DataFrame(columns).write_csv(file)
        print(f"Wrote {predictions.height:,} rows to {out}.", file=sys.stderr)
