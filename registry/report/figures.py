"""An analysis's plots as a paper has them, with captions and numbers at risk."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ...core.results import Cell
from ...learning.cells.columns import Feature
from ...learning.method.outcome import Curves, ForestPlot, Outcome
from . import estimates
from .estimates import Estimates, ForestRow
from .notation import estimate, is_number
from .results import EVENT_FREE, has, predicts, split, titled

MOST_ROWS = 40  # of a forest plot
_MOST_TIMES = 7  # with numbers at risk, besides 0
_MOST_GROUPS = 8
_STRIDES = sorted(
    {f * 10.0**p for f in (1, 2, 5) for p in range(-4, 10)}
    | {3, 6, 12, 24, 30, 60, 90, 180, 365, 730}
)
_OF_PREDICTIONS = ("roc", "calibration", "decision_curve", "precision_recall")
_CAPTIONS = {
    "roc": "ROC curve",
    "calibration": "Calibration",
    "decision_curve": "Decision curve",
    "precision_recall": "Precision and recall",
    "kaplan_meier": "Survival (Kaplan-Meier)",
}
_SCORED = {
    "held_out": ", on held-out rows",
    "cross_validated": ", cross-validated",
    "training": ", on the training rows",
}


@dataclass(frozen=True)
class Chart:
    curves: Curves
    limits: tuple[float | None, float | None] = None, None  # of the y axis
    at_risk: dict[str, dict[float, Cell]] = field(default_factory=dict)  # by group and time


@dataclass(frozen=True)
class Illustration:
    key: str  # names its file
    title: str
    content: Chart | Estimates
    source: str = ""  # the table that it follows
    detail: bool = False


def _times(published: list[dict[float, Cell]], end: float) -> list[float]:
    """Where to print numbers at risk: at published times that are near evenly spaced round ones."""
    known = Counter(time for own in published for time, rows in own.items() if is_number(rows))
    strides = [stride for stride in _STRIDES if 3 <= end / stride < _MOST_TIMES + 1] or [end / 4]

    def beside(stride: float) -> tuple[float, list[float]]:
        chosen, merit = [0.0], 0.0
        for mark in (i * stride for i in range(1, round(end / stride) + 1)):
            near = [t for t in known if abs(t - mark) <= stride / 2 and t - chosen[-1] >= end / 9]
            if merits := {t: known[t] * (1 - abs(t - mark) / stride) for t in near}:
                chosen.append(max(merits, key=merits.__getitem__))
                merit += merits[chosen[-1]]
        return merit / round(end / stride), chosen

    return max(map(beside, strides), key=lambda found: found[0])[1]


def _at_risk(outcome: Outcome, curves: Curves, delayed: bool) -> dict[str, dict[float, Cell]]:
    """Only numbers that are published. Unless entry is `delayed`, all are at risk at 0."""
    tables = outcome.tables
    if not has(tables, "groups", ("group", "rows")) or len(tables["groups"]) > _MOST_GROUPS:
        return {}
    published = {
        str(row["group"]): {0.0: None if delayed else row["rows"]} for row in tables["groups"]
    }
    for row in tables.get("kaplan_meier", []):
        if is_number(time := row.get("time")) and row.get("group") in published:
            published[str(row["group"])][time] = row.get("at_risk")
    for line in getattr(outcome.plots.get("kaplan_meier"), "lines", ()):
        published.get(line.label, {}).update(zip(line.x[1:], line.at_risk or (), strict=False))
    end = max((x for line in curves.lines for x in line.x), default=0)
    times = _times(list(published.values()), end or 1)
    return {group: {time: own.get(time) for time in times} for group, own in published.items()}


def _incidences(outcome: Outcome, curves: Curves, delayed: bool) -> Iterator[Illustration]:
    """A figure for each cause, so that a rare one has its own scale."""
    rows, at_risk = outcome.tables["cumulative_incidence"], _at_risk(outcome, curves, delayed)
    causes = list(dict.fromkeys(row["cause"] for row in rows))
    for i, cause in enumerate(causes):
        lines = [line for line in curves.lines if line.label.endswith(f"={cause}")]
        if len(lines) == len(at_risk):
            lines = [replace(line, label=g) for line, g in zip(lines, at_risk, strict=True)]
        chart = Chart(replace(curves, lines=lines), (0, None), at_risk)
        key = "cumulative_incidence" + f"_{i + 1}" * bool(i)
        yield Illustration(key, f"Cumulative incidence of {cause}", chart, "cumulative_incidence")


def _as_estimates(plot: ForestPlot) -> Estimates:
    ends = (ends or [math.nan] * len(plot.labels) for ends in (plot.low, plot.high))
    rows = [
        ForestRow(label, estimate(value, low, high, plot.ratio), "", (value, low, high))
        for label, value, low, high in zip(plot.labels, plot.values, *ends, strict=True)
    ]
    return Estimates(plot.title, ("", "", ""), plot.x_label, plot.ratio, rows)


def _forests(
    key: str, plot: ForestPlot, outcome: Outcome, features: Mapping[str, Feature]
) -> list[Estimates]:
    if key == "coefficients" and has(outcome.tables, key, ("term", "estimate")):
        found = estimates.coefficients(outcome.tables, features)
        drawn = [r for r in found.rows if r.indented or r.label in plot.labels or not r.values]
        return [replace(found, rows=drawn)]
    if key == "effects" and has(outcome.tables, key, estimates.EFFECT_KEYS):
        return estimates.subgroup_effects(outcome.tables, features)
    return [_as_estimates(plot)]


def _curves(key: str, plot: Curves, outcome: Outcome, delayed: bool) -> Illustration:
    own, title = key.removeprefix("cv_"), titled(key, _CAPTIONS, plot.title)
    if key == "kaplan_meier" and "cumulative_incidence" in outcome.tables:
        title = EVENT_FREE[key]
    limits: tuple[float | None, float | None] = None, None
    if own in ("kaplan_meier", "roc", "precision_recall"):
        limits = 0, 1
    elif own == "decision_curve":  # how far a strategy falls below treating none is of no interest
        limits = -max((y for line in plot.lines for y in line.y), default=0) / 4 or None, None
    chart = Chart(plot, limits, _at_risk(outcome, plot, delayed) if key == "kaplan_meier" else {})
    if own not in _OF_PREDICTIONS:
        follows = {"kaplan": "groups", "spline": "coefficients"}.get(key.partition("_")[0], key)
        return Illustration(key, title, chart, follows)
    scored = {split(name)[0] for name in outcome.metrics}
    rows = next((words for rows, words in _SCORED.items() if rows in scored), "")
    title = title if own != key else f"{_CAPTIONS[own]}{rows}"
    is_main = own != "precision_recall" and predicts(outcome.tables, outcome.metrics)
    return Illustration(key, title, chart, "metrics", not is_main)


def illustrations(
    outcome: Outcome, features: Mapping[str, Feature], delayed: bool = False
) -> Iterator[Illustration]:
    for key, plot in outcome.plots.items():
        if isinstance(plot, ForestPlot):
            for i, found in enumerate(_forests(key, plot, outcome, features)):
                found = estimates.largest(found, MOST_ROWS)
                detail = key == "coefficients" and "effects" in outcome.tables
                yield Illustration(key + f"_{i + 1}" * bool(i), found.title, found, key, detail)
        elif key == "cumulative_incidence" and has(outcome.tables, key, ("cause",)):
            yield from _incidences(outcome, plot, delayed)
        else:
            yield _curves(key, plot, outcome, delayed)
    if has(outcome.tables, "balance", estimates.BALANCE_KEYS):
        found = estimates.largest(estimates.balance(outcome.tables["balance"]), MOST_ROWS)
        yield Illustration("balance", found.title, found, "balance")
