"""The coefficients' covariance, as far as it can be published.

Its inverse is X'WX, and so holds the cross-tabulation of every two features. No number of digits
that is of any use hides a small cell between two rare levels, and one missing entry can be solved
for from the rest. So where two features share a small cell, all their covariances are suppressed.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ....core.results import SUPPRESSED, Table
from ....core.settings import listed
from ...cells.columns import UNIT
from ...disclosure.groups import cells_of_columns, singled_out
from ...features.design import Design
from ...features.products import symmetric, upper
from ...method import Agreement, Arrays, Outcome
from ...method.rules import Counts, Terms
from .inference import Coefficients

MOST_TERMS = 100
_ROWS_AT_ONCE = 50_000
_TOO_MANY = f"The covariance matrix is given only for models of up to {MOST_TERMS} terms."
_SUPPRESSED = (
    "The covariances of {} are suppressed, since they would show how few patients share two of "
    "their levels (min_cell). Merge rare levels to see them."
)


class CovarianceTable:
    def __init__(self, design: Design, agreed: Agreement, published: bool) -> None:
        self._design, self._agreed = design, agreed
        self._checked = published and agreed.checks and 0 < len(design.names) <= MOST_TERMS

    def shown(self, counts: Counts) -> Arrays:
        """What `cells` must be shown."""
        flags = counts.two_valued(column.name for column in self._design.columns)
        self._shown = {"two_valued": flags} | self._design.placed() if self._checked else {}
        return self._shown

    def _groups(self, shown: Arrays) -> Iterator[tuple[set[str], pl.Expr]]:
        """The rows that each term singles out, and the features that it is made of."""
        design, two_valued = self._design, shown["two_valued"]
        features = dict(design.features)
        for name in design.unplaced():
            knots = tuple(design.knots(shown, name))
            features[name] = features[name].model_copy(update={"knots": knots})
        flags = {c.name for c, flag in zip(design.columns, two_valued, strict=True) if flag}
        for column in design.columns:
            cells = cells_of_columns([column], features, flags).values()
            for group in (*cells, *singled_out(Terms([column], ()), features, flags)):
                yield {column.name}, group.rows
        for columns in design.interactions:
            for group in singled_out(Terms((), [columns]), features, flags):
                yield {column.name for column in columns}, group.rows

    def cells(self, shown: Arrays, frame: pl.DataFrame) -> Arrays:
        """At a silo: for every two groups, the patients in both, up to `min_cell`.

        A patient's rows share one count between them, which can only make a cell seem smaller.
        """
        if not self._checked:
            return {}
        groups = self._groups(shown)
        members = [rows.fill_null(False).alias(str(i)) for i, (_, rows) in enumerate(groups)]
        shares = frame.select(pl.len().over(UNIT).cast(pl.Float32) ** -0.5).to_numpy()
        both = np.zeros((len(members), len(members)))
        for start in range(0, frame.height, _ROWS_AT_ONCE):
            part = frame.slice(start, _ROWS_AT_ONCE).select(members).to_numpy()
            part = part * shares[start : start + _ROWS_AT_ONCE]
            both += part.T @ part
        patients = np.minimum(np.ceil(upper(both) * (1 - 1e-4)), self._agreed.min_cell)
        return {"cells": patients.astype(np.int32)}

    def _hidden(self, total: Arrays) -> set[str]:
        if not self._checked:
            return set()
        small = [self._agreed.small(row).any() for row in symmetric(total["cells"])]
        groups = zip(self._groups(self._shown), small, strict=True)
        return {name for (features, _), is_small in groups if is_small for name in features}

    def outcome(self, found: Coefficients, total: Arrays) -> Outcome:
        assert found.covariance is not None
        if len(self._design.names) > MOST_TERMS:
            return Outcome(notes=[_TOO_MANY])
        hidden = self._hidden(total)
        shown = np.array([hidden.isdisjoint(term.features) for term in found.terms])
        shown = np.outer(shown, shown) | np.eye(len(shown), dtype=bool)
        keys = [f"{name} (feature)" if name == "term" else name for name in found.names]
        table: Table = [
            {"term": name}
            | {key: values[j] if shown[i, j] else SUPPRESSED for j, key in enumerate(keys)}
            for i, name in enumerate(found.names)
            for values in [found.covariance[i].tolist()]
        ]
        notes = [_SUPPRESSED.format(listed(sorted(hidden)))] if hidden else []
        return Outcome(tables={"covariance": table}, notes=notes)
