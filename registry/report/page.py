"""A run's report, with the plots and tables that are stored beside it."""

import base64
import math
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ...learning.method import AnalysisSettings
from ...learning.method.outcome import Cell, Curves, Line, Plot, Table
from ...learning.method.risks import risks
from ...learning.method.study import Study
from ..summary import PLOTS, REPORT, TABLES, AnalysisSummary, RunSummary, part
from ..text import as_csv, headings
from . import plots
from .question import features_table, filters, settings_table

if TYPE_CHECKING:
    from jinja2 import Template

_MOST_ROWS = 300  # of a table on the page; its CSV file has them all
_MOST_CURVES = 3
_WORDS = {
    "auroc": "AUROC",
    "auroc_ci_low": "AUROC, 95% low",
    "auroc_ci_high": "AUROC, 95% high",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "ppv": "PPV",
    "npv": "NPV",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "c_index": "C-index",
    "std_error": "Standard error",
    "ci_low": "95% low",
    "ci_high": "95% high",
    "round_seconds": "Seconds",
    "kaplan_meier": "Kaplan-Meier",
    "ph_test": "Test of proportional hazards",
    "p_value": "p-value",
}


@dataclass(frozen=True)
class Section:
    """One analysis as the page shows it."""

    title: str
    prefix: str  # of its files
    asked: AnalysisSettings
    got: AnalysisSummary
    tables: dict[str, Table]
    plots: list[tuple[str, str]]  # titles and SVG
    curves: list[tuple[str, str]]


def files_of(summary: RunSummary, started: int) -> dict[str, str]:
    """By their path in the run: the report, plots and tables. `started` is in milliseconds."""
    study = Study.model_validate_json(summary.study)
    asked = study.parts()
    files: dict[str, str] = {}
    sections = []
    for name, got in summary.analyses.items():
        title = part(summary, name)
        prefix = f"{title}." if title else ""
        tables = _tables(got)
        rounds: Table = [{**metrics} for metrics in got.history]
        saved = tables | ({"rounds": rounds} if rounds else {})
        files |= {f"{TABLES}/{prefix}{key}.csv": as_csv(table) for key, table in saved.items()}
        drawn = []
        for group in (got.outcome.plots, _by_round(got.history)):
            pictures = {key: plots.svg(plot) for key, plot in group.items()}
            files |= {f"{PLOTS}/{prefix}{key}.svg": svg for key, svg in pictures.items()}
            drawn.append([(group[key].title, svg) for key, svg in pictures.items()])
        sections.append(Section(title, prefix, asked[name], got, tables, *drawn))
    gains: Table = [{"silo": silo, **scores} for silo, scores in summary.gains.items()]
    members: Table = [{"silo": silo, "fingerprint": mark} for silo, mark in summary.silos.items()]
    files[f"{TABLES}/silos.csv"] = as_csv(members)
    if gains:
        files[f"{TABLES}/gains.csv"] = as_csv(gains)
    files[REPORT] = template().render(
        run=summary,
        study=study,
        sections=sections,
        gains=gains,
        risks=list(risks(study)),
        started=datetime.fromtimestamp(started / 1000).astimezone(),
    )
    return files


def _tables(got: AnalysisSummary) -> dict[str, Table]:
    outcome, tables = got.outcome, {}
    by_metric: dict[str, dict[str, Cell]] = {}
    for name, value in outcome.metrics.items():
        rows, metric = _split(name)
        by_metric.setdefault(metric, {"metric": metric})[rows or "value"] = value
    if by_metric:
        tables["metrics"] = list(by_metric.values())
    return {key: table for key, table in (tables | outcome.tables).items() if table}


def _split(name: str) -> tuple[str, str]:
    """Which rows a metric is from, if it says, and its own name."""
    for prefix, rows in {
        "train_": "training",
        "test_": "held_out",
        "validation_": "validation",
    }.items():
        if name.startswith(prefix):
            return rows, name.removeprefix(prefix)
    return "", name


def _by_round(history: list[dict[str, float]]) -> dict[str, Plot]:
    """The first few metrics that changed. MLflow charts them all."""
    groups: dict[str, list[Line]] = {}
    for name in dict.fromkeys(name for metrics in history for name in metrics if name != "round"):
        points = [(metrics["round"], metrics[name]) for metrics in history if name in metrics]
        rows, metric = _split(name)
        if len({value for _, value in points}) > 1 and not metric.endswith("_silo_mean"):
            line = Line(words(rows or name), [x for x, _ in points], [y for _, y in points])
            groups.setdefault(metric, []).append(line)
    costs = ("silos", "round_seconds", "upload_bytes")
    chosen = sorted(groups, key=lambda metric: (metric in costs, metric != "loss"))[:_MOST_CURVES]
    return {
        f"rounds_{i if not metric.isidentifier() else metric}": Curves(
            f"{words(metric)} by round", "Round", _y_label(metric, groups[metric]), groups[metric]
        )
        for i, metric in enumerate(chosen)
    }


def _y_label(metric: str, lines: list[Line]) -> str:
    alone = len(lines) == 1 and lines[0].label != words(metric)
    return f"{words(metric)} ({lines[0].label.lower()} rows)" if alone else words(metric)


def words(name: str) -> str:
    """One of our own keys as a heading. Anything else, such as a user's level, is left alone."""
    if name.endswith("_silo_mean"):
        return f"{words(name.removesuffix('_silo_mean'))}, mean over silos"
    if not (name.isidentifier() and name.islower()):
        return name
    return _WORDS.get(name) or name.replace("_", " ").capitalize()


def shown(cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    if not math.isfinite(cell):
        return "" if math.isnan(cell) else str(cell).replace("inf", "∞")
    if abs(cell) < 1e15 and (cell == int(cell) or abs(cell) >= 1000):
        return f"{cell:,.0f}"
    return f"{cell:#.4g}" if 1e-4 <= abs(cell) < 1e15 else f"{cell:.1e}"


@cache
def template() -> "Template":
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(
        shown=shown, words=words, base64=lambda svg: base64.b64encode(svg.encode()).decode()
    )
    pages.globals.update(
        headings=headings,
        features_table=features_table,
        settings_table=settings_table,
        filters=filters,
        most_rows=_MOST_ROWS,
    )
    return pages.get_template(REPORT)
