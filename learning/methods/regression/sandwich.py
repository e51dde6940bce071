"""A covariance that allows for related rows within each unit.

Liang and Zeger, "Longitudinal data analysis using generalized linear models" (Biometrika, 1986);
for Cox models, Lin and Wei (JASA, 1989).
"""

from collections.abc import Callable

import numpy as np

from ....core.errors import CosiloError
from ...cells.columns import UNIT
from ...method import Array, Arrays, Rows, Sum, Sums
from .likelihood import symmetric, upper


def by_unit(scores: Array, units: Array) -> Array:
    """The rows of each unit, added up."""
    distinct, places = np.unique(units, return_inverse=True)
    if len(distinct) == len(scores):
        return scores
    return np.column_stack([np.bincount(places, column) for column in scores.T])


class Sandwich:
    """`scores` gives a silo's parts of the gradient, and the unit of each."""

    def __init__(
        self, scores: Callable[[Arrays, Rows], tuple[Array, Array]], min_cell: int
    ) -> None:
        self._scores, self._min_cell = scores, min_cell
        products = "the summed products of each unit's gradient"
        self.units = Sum(self._units, "the number of units", name="robust")
        self.products = Sum(self._products, products, name="robust")
        self.sums = [self.units, self.products]

    def _units(self, shown: Arrays, rows: Rows) -> dict[str, int]:
        return {"units": rows.train[UNIT].n_unique()}

    def _products(self, model: Arrays, rows: Rows) -> Arrays:
        scores = by_unit(*self._scores(model, rows))
        return {"products": upper(scores.T @ scores)}

    def run(self, model: Arrays, inverse: Array) -> Sums[tuple[Array, int]]:
        """The covariance, given the inverse of the summed Hessian, and the number of units."""
        units = int((yield from self.units())["units"])
        if units < (fewest := max(len(inverse) + 1, self._min_cell)):
            raise CosiloError(
                f"Robust errors for this model need at least {fewest} units over all silos. "
                "Check each table's unit, or set robust = false in [model]."
            )
        total = yield from self.products(model)
        return inverse @ symmetric(total["products"]) @ inverse, units
