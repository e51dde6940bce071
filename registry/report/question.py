"""What a study asked, in words, for the report."""

from collections.abc import Iterable

from ...core.results import Table
from ...learning.cells.columns import Feature
from ...learning.method import AnalysisSettings

_MISSING = {"drop": "row left out", "impute": "imputed", "level": "a level of its own"}


def _listed(values: Iterable[object]) -> str:
    return ", ".join(
        f"{value:.15g}" if isinstance(value, float) else str(value) for value in values
    )


def _described(feature: Feature) -> str:
    if feature.levels:
        merged = [f"; {level} stands for {_listed(of)}" for level, of in feature.merge.items()]
        return f"one of {_listed(feature.levels)}{''.join(merged)}"
    places = _listed(feature.listed_knots) or f"{feature.knots} quantiles"
    spline = f", as a spline with knots at {places}" if feature.knots else ""
    return f"{feature.type}{spline}"


def features_table(analysis: AnalysisSettings) -> Table:
    table: Table = []
    for name, feature in analysis.features.items():
        table.append({"column": name, "read_as": _described(feature)})
        if feature.missing == "impute" and analysis.model.kind == "describe":
            table[-1]["if_missing"] = "counted as missing"
        elif feature.missing:
            table[-1]["if_missing"] = _MISSING[feature.missing]
    return table


def derived_table(analysis: AnalysisSettings) -> Table:
    return [{"column": name, "derived_as": text} for name, text in analysis.derive.items()]


def settings_table(analysis: AnalysisSettings) -> Table:
    """The settings that differ from their defaults."""
    elsewhere = ("features", "where", "derive", "inputs")
    given = {k: v for k, v in analysis.stated().items() if k not in elsewhere}
    return [
        {"setting": f"{table}.{name}", "value": _value(value)}
        for table, settings in given.items()
        for name, value in settings.items()
        if value is not None
    ]


def _value(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_value(inner)}" for name, inner in value.items())
    if isinstance(value, bool):
        return str(value).lower()
    return _listed(value if isinstance(value, list) else [value])


def filters(analysis: AnalysisSettings) -> list[str]:
    rules = {
        "one_of": "is one of",
        "none_of": "is none of",
        "min": "is at least",
        "max": "is at most",
        "above": "is above",
        "below": "is below",
    }
    return [
        f"{column} is known" if rule == "known" else f"{column} {rules[rule]} {_value(value)}"
        for column, condition in analysis.where.items()
        for rule, value in condition.stated().items()
    ]
