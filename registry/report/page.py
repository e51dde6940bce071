"""A run's report, with the plots and tables that are stored beside it."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.results import SEARCH, Table
from ...learning.method import AnalysisSettings
from ...learning.method.outcome import Curves, Line, Outcome
from ...learning.method.risks import risks
from ...learning.method.study import Study
from ..summary import PLOTS, REPORT, TABLES, AnalysisSummary, RunSummary, part
from ..text import as_csv
from . import methods, plots
from .estimates import Estimates
from .figures import Chart, Illustration, illustrations
from .notation import shown, words
from .participants import diagrams, stages
from .printed import PrintedTable
from .question import derived_table, features_table, settings_table
from .results import metrics_table, plain, predicts, printed_tables, split, standing

if TYPE_CHECKING:
    from jinja2 import Template

_MOST_ROWS = 300  # of a table on the page; its CSV file has them all
_MOST_CURVES = 3


@dataclass(frozen=True)
class Picture:
    about: Illustration
    svg: str
    narrow: str | None  # for a phone

    @property
    def size(self) -> dict[str, int]:
        """Its width and height in pixels, which a word processor does not work out."""
        points = re.findall(r'(width|height)="([\d.]+)pt"', self.svg)[:2]
        return {side: round(float(length) * 4 / 3) for side, length in points}


@dataclass(frozen=True)
class Section:
    """One analysis as the page shows it."""

    title: str
    asked: AnalysisSettings
    got: AnalysisSummary
    tables: list[PrintedTable]
    pictures: list[Picture]

    @property
    def prefix(self) -> str:
        """How the names of its files begin."""
        return f"{self.title}." if self.title else ""

    @property
    def predicts(self) -> bool:
        return predicts(self.got.outcome.tables, self.got.outcome.metrics)

    def exhibits(self, detail: bool) -> Iterator[PrintedTable | list[Picture]]:
        """Each table, and after the last from one source the pictures that belong to it."""
        tables = [table for table in self.tables if table.detail == detail]
        pictures = [picture for picture in self.pictures if picture.about.detail == detail]
        last = {table.source: table for table in tables}
        for table in tables:
            yield table
            if last[table.source] is table:
                yield [picture for picture in pictures if picture.about.source == table.source]
        yield [picture for picture in pictures if picture.about.source not in last]


def _picture(about: Illustration) -> Picture:
    is_forest = isinstance(about.content, Estimates)
    narrow = plots.svg(about.content, narrow=True) if is_forest and not about.detail else None
    return Picture(about, plots.svg(about.content), narrow)


def _totals(outcome: Outcome) -> str:
    """The rows and events behind a table of estimates."""
    counted = [
        f"{stage}: {shown(rows)}."
        for stage, rows in stages(outcome)[1]
        if stage.startswith("Events")
    ]
    return " ".join([f"Rows: {shown(outcome.rows)}."] * (outcome.rows is not None) + counted)


def _section(title: str, asked: AnalysisSettings, got: AnalysisSummary) -> Section:
    outcome, strata = got.outcome, ", ".join(["silo", *getattr(asked.model, "strata", ())])
    facts = _totals(outcome) + f" Stratified by {strata}." * (got.kind == "cox")
    facts += " Estimates are weighted." * ("weights" in outcome.tables)
    curves = ("groups", "kaplan_meier", "cumulative_incidence") * ("weights" in outcome.tables)
    estimated = ("coefficients", "effects", *curves)
    tables = [
        replace(table, note=f"{facts} {table.note}".strip())
        if table.source in estimated and not table.detail
        else table
        for table in printed_tables(outcome.tables, outcome.metrics, asked.features)
    ]
    delayed = bool(getattr(asked.model, "entry", None))
    is_exact = methods.has_standard_errors(outcome)
    drawn = [*illustrations(outcome, asked.features, delayed), *_by_round(got.history, is_exact)]
    return Section(title, asked, got, tables, [_picture(about) for about in drawn])


def _files(section: Section) -> dict[str, str]:
    outcome = section.got.outcome
    rounds: Table = [{**metrics} for metrics in section.got.history]
    tables = {"metrics": metrics_table(outcome.metrics)} | outcome.tables | {"rounds": rounds}
    files = {f"{TABLES}/{section.prefix}{key}.csv": as_csv(t) for key, t in tables.items() if t}
    return files | {f"{PLOTS}/{section.prefix}{p.about.key}.svg": p.svg for p in section.pictures}


def files_of(summary: RunSummary, started: int) -> dict[str, str]:
    """By their path in the run: the report, plots and tables. `started` is in milliseconds."""
    study = Study.model_validate_json(summary.study)
    asked = study.parts()
    if study.search:
        chosen = [row["chosen"] for row in summary.analyses[study.name].outcome.tables[SEARCH]]
        asked[study.name] = study.candidates()[chosen.index("yes")][1]
    sections = [_section(part(summary, n), asked[n], got) for n, got in summary.analyses.items()]
    files = {name: text for section in sections for name, text in _files(section).items()}
    gains: Table = [{"silo": silo, **scores} for silo, scores in summary.gains.items()]
    members: Table = [{"silo": silo, "fingerprint": mark} for silo, mark in summary.silos.items()]
    files[f"{TABLES}/silos.csv"] = as_csv(members)
    if gains:
        files[f"{TABLES}/gains.csv"] = as_csv(gains)
    files[REPORT] = template().render(
        run=summary,
        study=study,
        sections=sections,
        diagrams=diagrams({section.title: section.got.outcome for section in sections}),
        paragraphs=methods.paragraphs({s.title: (s.asked, s.got) for s in sections}),
        cautions=methods.cautions({section.title: section.got.outcome for section in sections}),
        gains=gains,
        risks=list(risks(study)),
        subject="molecule"
        if all(a.model.kind == "multitask" for a in asked.values())
        else "patient",
        started=datetime.fromtimestamp(started / 1000).astimezone(),
    )
    return files


def _by_round(history: list[dict[str, float]], detail: bool) -> Iterator[Illustration]:
    """The first few metrics that changed, or as a `detail` just one. MLflow charts them all."""
    groups: dict[str, list[Line]] = {}
    for name in dict.fromkeys(name for metrics in history for name in metrics if name != "round"):
        points = [(metrics["round"], metrics[name]) for metrics in history if name in metrics]
        rows, metric = split(name)
        if len({value for _, value in points}) > 1 and not metric.endswith("_silo_mean"):
            line = Line(words(rows or name), [x for x, _ in points], [y for _, y in points])
            groups.setdefault(metric, []).append(line)
    costs = ("silos", "round_seconds", "upload_bytes")
    ranked = sorted(groups, key=lambda metric: (metric in costs, metric != "loss"))
    for i, metric in enumerate(ranked[: 1 if detail else _MOST_CURVES]):
        title, lines = f"{words(metric)} by round", groups[metric]
        chart = Chart(Curves(title, "Round", _y_label(metric, lines), lines))
        yield Illustration(
            f"rounds_{metric if metric.isidentifier() else i}", title, chart, "", detail
        )


def _y_label(metric: str, lines: list[Line]) -> str:
    alone = len(lines) == 1 and lines[0].label != words(metric)
    return f"{words(metric)} ({lines[0].label.lower()} rows)" if alone else words(metric)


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
        plain=plain,
        standing=standing,
        derived_table=derived_table,
        features_table=features_table,
        settings_table=settings_table,
        most_rows=_MOST_ROWS,
    )
    return pages.get_template(REPORT)
