"""A covariance that allows for related rows within each unit.

Liang and Zeger, "Longitudinal data analysis using generalized linear models" (Biometrika, 1986);
for Cox models, Lin and Wei (JASA, 1989).
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ...cells.columns import UNIT
from ...disclosure.patients import has_repeats
from ...features.products import symmetric, upper
from ...method import Array, Arrays, Rows, Sum, Sums
from ...weighting.weighing import Weighed
from ...weighting.weighting import Weighting

Scores = Callable[[Arrays, Rows], tuple[Array, Array]]
_ROWS_AT_ONCE = 1 << 14


def by_unit(scores: Array, units: Array) -> Array:
    """The rows of each unit, added up."""
    distinct, places = np.unique(units, return_inverse=True)
    if len(distinct) == len(scores):
        return scores
    return np.column_stack([np.bincount(places, column) for column in scores.T])


def summed_products(
    scores: Scores, weighting: Weighting | None, model: Arrays, rows: Rows
) -> Arrays:
    """At a silo: the summed products of each unit's scores, from which `meat` is made."""
    if not (weighting and weighting.model):
        own = by_unit(*scores(model, rows))
        return {"products": upper(own.T @ own)}
    # With each row as its own unit, the scores tell which row they are of.
    frame = rows.train
    apart = frame.with_columns(pl.int_range(pl.len()).alias(UNIT))
    parts, places = scores(model, replace(rows, train=apart, memo={}))
    own = by_unit(parts, frame[UNIT].to_numpy()[places])
    by_row = np.array([np.bincount(places, column, frame.height) for column in parts.T])
    # A patient's rows must be in one block.
    step = frame.height if has_repeats(frame) else _ROWS_AT_ONCE
    blocks = (slice(start, start + step) for start in range(0, max(frame.height, 1), step))
    levered = np.sum([by_row[:, rows] @ weighting.levers(model, frame[rows]) for rows in blocks], 0)
    return {"products": upper(own.T @ own), "levered": levered}


def meat(total: Arrays, weighed: Weighed | None) -> Array:
    """The covariance of the summed scores, which allows for any weights' being estimated."""
    more = weighed.correction(total["levered"]) if weighed and "levered" in total else 0
    return symmetric(total["products"]) + more


class Sandwich:
    """The robust covariance. `scores` gives a silo's parts of the gradient, and their units."""

    def __init__(self, scores: Scores, min_cell: int, weighting: Weighting | None) -> None:
        self._scores, self._min_cell, self._weighting = scores, min_cell, weighting
        products = "the summed products of each unit's gradient"
        self.units = Sum(self._units, "the number of units", name="robust")
        self.products = Sum(self._products, products, name="robust")
        self.sums = [self.units, self.products]

    def _units(self, shown: Arrays, rows: Rows) -> dict[str, int]:
        units, weighting = rows.train[UNIT], self._weighting
        units = units.filter(weighting.weights(shown, rows.train) > 0) if weighting else units
        return {"units": units.n_unique()}

    def _products(self, model: Arrays, rows: Rows) -> Arrays:
        return summed_products(self._scores, self._weighting, model, rows)

    def run(
        self, model: Arrays, inverse: Array, weighed: Weighed | None
    ) -> Sums[tuple[Array, int]]:
        """The covariance, given the inverse of the summed Hessian, and the number of units."""
        units = int((yield from self.units(weighed.shown if weighed else {}))["units"])
        if units < (fewest := max(len(inverse) + 1, self._min_cell)):
            raise CosiloError(
                f"Robust errors for this model need at least {fewest} units over all silos. "
                "Check each table's unit, or set robust = false in [model]."
            )
        total = yield from self.products(model)
        return inverse @ meat(total, weighed) @ inverse, units
