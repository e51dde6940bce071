"""The cells that a made-up column may hold, from what a study says about the column."""

import math
from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np
import polars as pl
from scipy.stats import poisson

from ..learning.cells.columns import Column, Condition, Feature
from ..learning.method import Method
from .shapes import DISCS

_CELLS = 4000  # of a column with many values
_RANGE = 0.0, 5.0  # of a number of which nothing is known; small, as a fit may not standardise it
_FOLLOW_UP = 0.0, 60.0
_OFFSET = -0.5, 0.5
_KINDS = "level", "binary", "number", "text"  # cells that suit one suit those after it
_GROUPS = "C", "CCC", "CO", "F", "N", "OC(=O)", "Cl", "O=[N+]([O-])"
_RINGS = "c1ccccc1", "c1ccncc1", "C1CCCCC1", "C1CCOCC1", "C1CCNCC1", "c1ccsc1", "c1ccoc1", "C1CC1"
_LINKS = "", "C", "CC", "O", "C(=O)N"


def _option(methods: Sequence[Method], key: str, name: str) -> list[Method]:
    """Those whose `[model]` gives the column this part."""
    return [method for method in methods if getattr(method.options, key, None) == name]


def is_time(name: str, methods: Sequence[Method]) -> bool:
    return bool(_option(methods, "time", name))


def _parts_rows(name: str, methods: Sequence[Method]) -> bool:
    """Whether the column is a treatment or makes subgroups. A number must then be 0 or 1."""
    subgroups = (each for method in methods for each in getattr(method.options, "subgroups", ()))
    return name in subgroups or bool(_option(methods, "treatment", name))


def _listed(conditions: Sequence[Condition]) -> list[str]:
    return [value for c in conditions for value in (*(c.one_of or ()), *c.none_of)]


def _limits(conditions: Sequence[Condition]) -> list[float]:
    return [x for c in conditions for x in (c.min, c.max, c.above, c.below) if x is not None]


def _around(marks: Sequence[float], usual: tuple[float, float]) -> tuple[float, float]:
    if not marks:
        return usual
    low, high = min(marks), max(marks)
    margin = (high - low) / 2 or abs(low) / 2 or 1
    return max(low - margin, low / 2 if low > 0 else -math.inf), high + margin


def _spread(marks: Sequence[float]) -> pl.Series:
    """As many values between each two marks, so that no spline or filter is left with a few."""
    spans = list(pairwise(sorted(set(marks))))
    count = math.ceil(_CELLS / len(spans))
    pieces = (
        np.linspace(low, high, count + 2)[1:-1].round(3 - math.floor(math.log10(high - low)))
        for low, high in spans
    )
    return pl.Series(np.concatenate(list(pieces)))


def _numbers(column: Column, methods: Sequence[Method], filters: list[Condition]) -> pl.Series:
    name, privacy = column.name, methods[0].analysis.privacy
    feature = next(
        (m.analysis.features[name] for m in methods if name in m.analysis.features), None
    )
    exact = pl.Series(_listed(filters), dtype=pl.String).cast(pl.Float64, strict=False).drop_nulls()
    exact = pl.concat([exact, pl.Series(_limits(filters), dtype=pl.Float64)])
    marks = [*exact, *(feature.listed_knots + feature.grid if feature else ())]
    for method, key in product(_option(methods, "time", name), ("grid", "risk_at")):
        marks += getattr(method.options, key, ())
    bounds = privacy.bounds.get(name) if privacy else None
    if any(hasattr(m.options, "exposure") for m in _option(methods, "target", name)):
        counts = poisson.ppf(np.linspace(0, 1, _CELLS)[1:-1], 2)
        values = pl.Series(counts.clip(*bounds) if bounds else counts)
    elif _parts_rows(name, methods) or (bounds == (0, 1) and set(marks) <= {0, 1}):
        values = pl.Series([0.0, 1.0])
    else:
        usual = _OFFSET if _option(methods, "offset", name) else _RANGE
        if is_time(name, methods):
            usual, marks = _FOLLOW_UP, [0, *marks] if marks else []
        marks += bounds or _around(marks, usual)
        least = -math.inf if column.minimum is None else column.minimum
        values = _spread(
            [max(mark, least) for mark in [*marks, *[least + 1] * (max(marks) <= least)]]
        )
    exact = exact if column.minimum is None else exact.filter(exact > column.minimum)
    return pl.concat([values, exact]).sort()


def _levels(column: Column, methods: Sequence[Method], filters: list[Condition]) -> list[str]:
    if any(getattr(m, "finds_classes", False) for m in _option(methods, "target", column.name)):
        return list(column.levels[:3])
    merged = {value for values in column.merge.values() for value in values}
    cells = [column.merge.get(level, [level])[0] for level in column.levels]
    return list(dict.fromkeys(cells + [value for value in _listed(filters) if value in merged]))


def _binary(column: Column) -> list[str]:
    positive = column.positive or "1"
    opposite = {"1": "0", "yes": "no", "true": "false", "no": "yes", "false": "true", "0": "1"}
    other = "0" if positive.replace(".", "").lstrip("-").isdigit() else f"not {positive}"
    negative = column.negative or (opposite.get(positive.casefold(), other),)
    return [*negative, *column.competing, *[positive] * len(negative)]


def _messages(words: Sequence[str]) -> list[str]:
    """In which a word mostly follows from the one before it."""
    rng, words = np.random.default_rng(0), words[:100]
    steps = np.where(rng.random((_CELLS, 8)) < 0.7, 1, rng.integers(len(words), size=(_CELLS, 8)))
    steps[:, 0] = rng.integers(len(words), size=_CELLS)
    return [" ".join(words[i] for i in row) for row in steps.cumsum(axis=1) % len(words)]


def _texts(name: str, methods: Sequence[Method], filters: list[Condition]) -> list[str]:
    if _option(methods, "smiles", name):
        return ["".join(parts) for parts in product(_GROUPS, _RINGS, _LINKS, _RINGS)]
    for method in _option(methods, "target", name):
        if words := getattr(method.options, "words", ()):
            return _messages(words)
    return [*dict.fromkeys(_listed(filters)), "made up", "also made up"]


def domain(name: str, methods: Sequence[Method]) -> pl.Series:
    """Equally likely cells, in the order of their effect on an outcome."""
    filters = [m.analysis.where[name] for m in methods if name in m.analysis.where]
    readings = [column for method in methods for column in method.columns() if column.name == name]
    unread = Column(name, "number" if _limits(filters) else "text")
    column = min(readings, key=lambda c: (_KINDS.index(c.kind), c.minimum is None), default=unread)
    if column.kind == "number" or column.censored:
        cells = _numbers(column, methods, filters)
    elif column.image:
        cells = pl.Series(DISCS)
    elif column.kind == "level":
        cells = pl.Series(_levels(column, methods, filters))
    else:
        cells = pl.Series(
            _binary(column) if column.kind == "binary" else _texts(name, methods, filters)
        )
    rules = {m.analysis.features.get(name, Feature()).missing for m in methods}
    if rules & {"impute", "level"}:  # between the others, so that being missing says little
        middle, gap = len(cells) // 2, cells.clear(math.ceil(len(cells) / 10))
        cells = pl.concat([cells[:middle], gap, cells[middle:]])
    return cells.alias(name)
