"""An analysis's tables and scores, in the order and the form of a paper."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from ...core.results import FLOW, SUPPRESSED, Cell, Table
from ..text import headings
from . import estimates, table_one
from .notation import (
    decimals,
    estimate,
    fixed,
    is_number,
    p_value,
    percent,
    shown,
    with_interval,
    words,
)
from .printed import PrintedRow, PrintedTable

if TYPE_CHECKING:
    from ...learning.cells.columns import Feature

_TITLES = {
    "groups": "Events and median survival",
    "kaplan_meier": "Survival (Kaplan-Meier)",
    "cumulative_incidence": "Cumulative incidence (Aalen-Johansen)",
    "log_rank": "Log-rank test",
    "ph_test": "Test of proportional hazards",
    "tests": "Wald tests",
    "absolute_risk": "Absolute risk of the average patient",
    "heterogeneity": "Heterogeneity of the effect between silos",
    "thresholds": "Performance by risk threshold",
    "coefficients": "Coefficients and their errors",
    "effects": "Effects by every measure",
    "confusion": "Confusion matrix",
    "search": "Candidates of the search",
    "weights": "Weights",
    "standardised": "The outcome under each treatment, standardised",
    "balance": "Balance: standardised mean differences",
}
# Where events compete, these are of the first of any cause.
EVENT_FREE = {
    "groups": "Events of any cause, and the median time to one",
    "kaplan_meier": "Freedom from any event (Kaplan-Meier)",
}
_NOTES = {
    "standardised": "The model's mean prediction if all patients had each treatment.",
    "kaplan_meier": "Events are those since the time before.",
    "cumulative_incidence": "Events are those since the time before.",
    "ph_test": "A small P value says that the effect changes with time.",
}
_SHARES = {"survival", "incidence", "risk", "sensitivity", "specificity", "ppv", "npv", "i2"}
_HEADINGS = ("group", "cause")  # leading columns that become a heading over their rows
_OWN_WORDS = ("measure",)  # columns whose cells are our keys
_DETAILS = ("tests", "coefficients", "effects", "noise", "thresholds", "cv_thresholds")
_UNITLESS = (
    *("auroc", "auprc", "accuracy", "brier", "c_index", "calibration_slope", "r2"),
    *("observed_over_expected", "sensitivity", "specificity"),
)
_OF_PREDICTIONS = ("metrics", "confusion", "classes")
_LONG = {"kaplan_meier": 24, "cumulative_incidence": 24}  # rows, past which the plot says it better
_SPLITS = {
    "train_": "training",
    "test_": "held_out",
    "validation_": "validation",
    "cv_": "cross_validated",
}


def split(name: str) -> tuple[str, str]:
    """Which rows a metric is from, if it says, and its own name."""
    for prefix, rows in _SPLITS.items():
        if name.startswith(prefix):
            return rows, name.removeprefix(prefix)
    return "", name


def metrics_table(metrics: Mapping[str, float]) -> Table:
    by_metric: dict[str, dict[str, Cell]] = {}
    for name, value in metrics.items():
        rows, metric = split(name)
        by_metric.setdefault(metric, {"metric": metric})[rows or "value"] = value
    return list(by_metric.values())


def has(tables: Mapping[str, Table], name: str, keys: tuple[str, ...]) -> bool:
    """A custom method may give any table under one of our names."""
    return bool(tables.get(name)) and all(row.keys() >= set(keys) for row in tables[name])


def predicts(tables: Mapping[str, Table], metrics: Mapping[str, float]) -> bool:
    """A regression that was scored only on its own rows is there for its coefficients."""
    scored = any(split(name)[0] not in ("", "training") for name in metrics)
    return scored or "coefficients" not in tables


def standing(promotion: str | None, predicting: bool) -> str:
    """What became of the champion, unless there is none and nobody was after one."""
    return "" if not promotion or ("no champion yet" in promotion and not predicting) else promotion


def _form(name: str) -> Callable[[Cell], str]:
    if name in ("time", "threshold"):
        return lambda cell: f"{cell:,.6g}" if is_number(cell) else shown(cell)
    if name in _OWN_WORDS:
        return lambda cell: words(shown(cell))
    if name.startswith("smd_"):
        return lambda cell: fixed(cell, 2)
    return p_value if name == "p_value" else percent if name in _SHARES else shown


def _with_ends(name: str, value: Cell, low: Cell, high: Cell) -> str:
    if name == "median":
        places = decimals(low or value, 3)
        texts = ["not reached" if end is None else fixed(end, places) for end in (value, low, high)]
        return with_interval(*texts) if low is not None else texts[0]
    if name in _SHARES:
        return with_interval(percent(value), *(percent(end).rstrip("%") for end in (low, high)))
    return estimate(value, low, high, name.endswith("_ratio"))


def titled(key: str, titles: Mapping[str, str], otherwise: str = "") -> str:
    """A key that starts with `cv_` is of the folds, where held-out rows have the plain one."""
    own = key.removeprefix("cv_")
    return titles.get(own, otherwise or words(own)) + ", cross-validated" * (own != key)


def plain(source: str, table: Table) -> PrintedTable:
    """Any table. The ends of an interval join their estimate, and groups become headings."""
    names, ends = headings(table), {}
    for name, after in zip(names, [*names[1:], ""], strict=True):
        if {f"{name}_low", f"{name}_high"} <= set(names):
            ends[name] = f"{name}_low", f"{name}_high"
        elif after == "ci_low" and "ci_high" in names:
            ends["estimate" if "estimate" in names else name] = "ci_low", "ci_high"
    over = [name for name in names if name in _HEADINGS and "time" in names]
    unsaid = {end for pair in ends.values() for end in pair} | set(over)
    unsaid |= {
        name for name in ("group", "stratum") if all(r.get(name) == "overall" for r in table)
    }
    names = [name for name in names if name not in unsaid]

    def cell(name: str, row: dict[str, Cell]) -> str:
        if name in ends:
            return _with_ends(name, row.get(name), *map(row.get, ends[name]))
        return _form(name)(row.get(name))

    def heading(row: dict[str, Cell]) -> str:
        return ", ".join(shown(row.get(name)) for name in over if row.get(name) != "overall")

    rows = []
    for text, own in groupby(table, heading):
        rows += [PrintedRow([text])] * bool(text)
        rows += [PrintedRow([cell(name, row) for name in names], bool(text)) for row in own]
    header = [words(name) + " (95% CI)" * (name in ends) for name in names]
    columns = enumerate([row.get(name) for row in table] for name in names)
    numeric = (i for i, cells in columns if SUPPRESSED in cells or any(map(is_number, cells)))
    labels, title = max(1, next(numeric, len(names))), titled(source, _TITLES)
    return PrintedTable(source, title, header, rows, _NOTES.get(source, ""), labels)


def _scores(title: str, metrics: Mapping[str, float]) -> PrintedTable:
    table = {str(row["metric"]): row for row in metrics_table(metrics)}
    sides, rows = headings(list(table.values()))[1:], []
    for name, row in table.items():
        if name.removesuffix("_ci_low").removesuffix("_ci_high") not in table.keys() - {name}:
            low, high = (table.get(f"{name}_ci_{end}", {}) for end in ("low", "high"))
            odds = name == "calibration_intercept" and "auroc" in table
            form = partial(fixed, places=3) if odds or name.startswith(_UNITLESS) else shown
            cells = [with_interval(*(form(r.get(s)) for r in (row, low, high))) for s in sides]
            rows.append(PrintedRow([words(name) + " (95% CI)" * bool(low), *cells]))
    note = "Scores on the training rows flatter a model." * (sides == ["training"])
    note += " Sensitivity and specificity are at a risk of 0.5." * ("sensitivity" in table)
    return PrintedTable("metrics", title, ["Measure", *map(words, sides)], rows, note.strip())


def _main(tables: Mapping[str, Table], features: Mapping[str, Feature]) -> Iterator[PrintedTable]:
    if has(tables, "table_1", table_one.KEYS):
        yield table_one.table_one(tables["table_1"])
    if has(tables, "effects", estimates.EFFECT_KEYS):
        overall = estimates.overall_effects(tables["effects"], features)
        if has(tables, "standardised", ("arm",)):
            yield plain("standardised", tables["standardised"])
        for found in (*overall, *estimates.subgroup_effects(tables, features)):
            yield found.table("effects")
    if has(tables, "coefficients", ("term", "estimate")):
        yield estimates.coefficients(tables, features).table("coefficients")


def _event_free(table: PrintedTable) -> PrintedTable:
    header = [name.replace("Survival", "Free of any") for name in table.header]
    return replace(table, title=EVENT_FREE.get(table.source, table.title), header=header)


def printed_tables(
    tables: Mapping[str, Table], metrics: Mapping[str, float], features: Mapping[str, Feature]
) -> list[PrintedTable]:
    """Without `features`, a category's levels are terms with no reference level."""
    main, predicting = [t for t in _main(tables, features) if t.rows], predicts(tables, metrics)
    done = {table.source for table in main}
    others = [
        plain(name, table)
        for name, table in tables.items()
        if table and name not in (FLOW, "covariance", *done & {"table_1", "standardised"})
    ]
    if "cumulative_incidence" in tables:
        others = [_event_free(table) for table in others]
    metrics = {name: value for name, value in metrics.items() if "_log_rank_" not in name}
    scores = {name: value for name, value in metrics.items() if predicting or split(name)[0]}
    if rest := {name: value for name, value in metrics.items() if name not in scores}:
        main.append(_scores("Other estimates", rest))
    others = ([_scores("Performance", scores)] if scores else []) + others

    def is_detail(table: PrintedTable) -> bool:
        if table.source in ("coefficients", "effects"):
            return table.source in done
        is_long = len(table.rows) > _LONG.get(table.source, len(table.rows))
        return is_long or table.source in _DETAILS + _OF_PREDICTIONS * (not predicting)

    return main + [replace(table, detail=is_detail(table)) for table in others]
