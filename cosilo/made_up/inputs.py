"""Made-up cells for the inputs of derived columns.

An expression cannot be solved for its inputs. So each input in turn tries some ranges, and keeps
the one that best fills the derived columns' levels and filters.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from ..learning.cells.columns import Column, Feature
from ..learning.cells.derived.terms import Term
from ..learning.cells.faults import ignore
from ..learning.cells.filters import passing
from ..learning.cells.reader import Cells
from ..learning.method import Method
from .domains import is_time

_ROWS, _PASSES, _MOST_TRIES = 200, 3, 400
_ENOUGH = 5  # of those rows, in every group
_SPAN = np.linspace(0, 1, 1000)
_START = 18_262  # 1 January 2020


def _marks(leaf: Term, methods: Sequence[Method]) -> list[object]:
    """The constants that it is compared with."""
    marks: list[object] = []
    for term in (t for m in methods for whole in m.derivation.terms.values() for t in whole.walk()):
        if term.kind == "flag" and leaf in term.args:
            marks += [arg.value for arg in term.args if arg.op == "constant"]
            marks += term.value if term.op == "one_of" else []
            marks += [term.value.replace("%", "").replace("_", "0")] if term.op == "like" else []
    return [mark for mark in dict.fromkeys(marks) if mark is not None]


def _candidates(leaf: Term, column: Column, marks: list[object]) -> Iterator[pl.Series]:
    if leaf.kind == "flag":
        yield pl.Series([0, 0, 1])
    elif leaf.kind == "text":
        yield pl.Series(list(column.levels) or [*marks, "other"])
    elif leaf.kind == "date":
        starts = [(_START + 365 * years, 365) for years in (0, 1, -1)]
        starts += [(_START + 300, 1500), (_START - 90 * 365, 70 * 365)]
        for start, days in starts + [(mark - 365, 730) for mark in np.array(marks)]:
            yield pl.Series(start + days * _SPAN).cast(pl.Int32).cast(pl.Date).cast(pl.String)
    else:
        if marks:
            low, high = min(numbers := np.array(marks, float)), max(numbers)
            margin = (high - low + abs(high)) / 3 or 1
            yield pl.Series(low - margin + (high - low + 2 * margin) * _SPAN).round_sig_figs(4)
            yield pl.Series(sorted([*numbers, high + 1]))
        for low, high in ((1, 5), (1.5, 2), (5, 50), (40, 120), (140, 200), (100, 2000), (0, 1)):
            yield pl.Series(low + (high - low) * _SPAN).round(3)


def _fill(methods: Sequence[Method], domains: Mapping[str, pl.Series]) -> tuple[float, float]:
    """Of the rows in each group that a study needs: the sum of their logarithms, and the least."""
    rng, counts = np.random.default_rng(0), []
    raw = {name: own.gather(rng.integers(len(own), size=_ROWS)) for name, own in domains.items()}
    for method in methods:
        cells, _ = method.derivation.applied(Cells(raw, _ROWS), ignore)
        terms, analysis = method.derivation.terms, method.analysis
        where = {name: rule for name, rule in analysis.where.items() if name in terms}
        rows = passing(cells, where, method.columns())[0].to_numpy()
        counts += [rows.sum(), (~rows).sum()] * bool(where)
        for column in (column for column in method.columns() if column.name in terms):
            values = cells.holding(column.name).typed([column])[0].to_numpy()[rows]
            cuts = analysis.features.get(column.name, Feature()).listed_knots
            if is_time(column.name, [method]):
                cuts = getattr(method.options, "grid", ())
            counts += [*np.histogram(values, [-np.inf, *cuts, np.inf])[0]]
            levels = len(column.levels) or 2 * (terms[column.name].kind == "flag")
            counts += [(values == code).sum() for code in range(levels)]
            counts.append(_ROWS / (1 + np.isnan(values).sum()))  # few should be undefined
    return float(np.log(np.array(counts) + 0.1).sum()), min(counts, default=_ENOUGH)


def input_domains(methods: Sequence[Method], own: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
    """`own` has the cells of the columns that the analyses read for themselves."""
    deriving = [method for method in methods if method.derivation.terms]
    choices: dict[str, list[pl.Series]] = {}
    for leaf, column in (pair for m in methods for pair in m.derivation.leaves.items()):
        name, marks = column.name, _marks(leaf, methods)
        found = [cells.alias(name) for cells in _candidates(leaf, column, marks)]
        if name in own:
            found = [own[name], *(found if _is_free(name, methods) else ())]
        if name not in choices or leaf.kind != "number":
            choices[name] = found
    best = {name: found[0] for name, found in choices.items()}
    tries = [(name, cells) for name, found in choices.items() if found[1:] for cells in found]
    score, scarcest = _fill(deriving, best)
    changed = 0
    for i, (name, cells) in enumerate((tries * _PASSES)[:_MOST_TRIES]):
        if scarcest >= _ENOUGH or i >= changed + len(tries):
            break
        if (tried := _fill(deriving, best | {name: cells}))[0] > score + 1:
            best[name], (score, scarcest), changed = cells, tried, i
    return best


def _is_free(name: str, methods: Sequence[Method]) -> bool:
    """Whether the study asks nothing of a column but that it is a number."""
    for analysis, outcomes in ((m.analysis, m.outcomes()) for m in methods):
        feature, bounds = analysis.features.get(name), analysis.privacy and analysis.privacy.bounds
        named = {*analysis.where, *(bounds or ()), *(column.name for column in outcomes)}
        if name in named or (feature and feature.stated()):
            return False
    return True
