"""A silo's own intercept, given the other coefficients. It never leaves the silo."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...method import Array
from .families import Independent
from .likelihood import Pieces

_INFINITE = 700.0


@dataclass(frozen=True)
class SiteEffect:
    """A silo's effect. Its normal prior's `precision` is 0 if it is fixed, infinite if none."""

    rows: Independent
    weights: Array
    precision: float

    @cached_property
    def eta(self) -> Array:
        """The linear predictor, without this effect or an offset."""
        return np.asarray(self.rows.x @ self.weights)

    @cached_property
    def value(self) -> float:
        """The most likely effect, given the silo's rows and the prior."""
        from scipy.optimize import brentq

        rows, precision = self.rows, self.precision
        if precision == np.inf or not len(rows.y):
            return 0.0
        if not precision:
            if rows.family.has_intercept(rows.y):
                return rows.best_intercept(self.eta)
            return _INFINITE if rows.y.any() else -_INFINITE

        def slope(effect: float) -> float:
            return float(rows.pieces(self.eta + effect).slope.sum() + precision * effect)

        far = -1.0 if slope(0) > 0 else 1.0
        while slope(far) * far < 0:
            far *= 4
        return float(brentq(slope, 0, far, xtol=1e-13, disp=False))

    @cached_property
    def pieces(self) -> Pieces:
        return self.rows.pieces(self.eta + self.value)

    @cached_property
    def variance(self) -> float:
        """The variance of `value`, if the other coefficients were known."""
        information = self.pieces.curvature.sum() + self.precision
        return float(1 / information) if information > 1e-200 else 0.0

    @cached_property
    def center(self) -> Array:
        """By how much `value` falls as each weight rises."""
        return np.asarray(self.pieces.curvature @ self.rows.x * self.variance)

    def scores(self, dispersion: float = 1.0) -> tuple[Array, Array]:
        """Each row's part of the weights' gradient, net of this effect, with its part of this
        effect's in a last column; and the rows' units. The prior is one more row and unit."""
        rows = self.rows
        x = np.vstack([rows.x, np.zeros(len(self.weights))]) - self.center
        slope = np.append(self.pieces.slope, np.sqrt(self.precision * dispersion))
        units = np.append(np.unique(rows.units, return_inverse=True)[1], -1)
        return np.column_stack([x * slope[:, None], slope]), units
