"""An assay's labels and their losses, whether they are 0/1, measurements, or bounds on those.

A measurement is normal about the output, and a bound has the chance of all that lies beyond it:
Tobin, "Estimation of Relationships for Limited Dependent Variables" (Econometrica 1958).
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ....core.arrays import Array
from ...cells.censored import sides_and_values
from ...disclosure.assays import MIN_CLASS, classes
from ...evaluation.scores import auroc, sigmoid

# A label's code. That of an active is 1, of an inactive -1, and where there is none 0.
EXACT, BOUND = 2, 3  # a bound is negative if the truth is below it
_NOISE = 0.5  # the assumed deviation of a measurement, in units of its assay's
_WEIGHT = _NOISE**2  # of a measurement, whose loss is then half its squared error
ERRORS = 5  # the length of `ScoredAssay.errors`


def moments(cells: pl.Series) -> Array:
    """The count, sum and sum of squares of a measured assay's values. A bound counts as one."""
    values = sides_and_values(cells.drop_nulls())[1]
    return np.array([len(values), values.sum(), values @ values])


def units_of(moments: Array) -> Array:
    """The center and the scale by which an assay is standardised."""
    mean, square = moments[1:] / max(moments[0], 1)
    variance = square - mean**2
    return np.array([mean, variance**0.5 if variance > 1e-12 * square else abs(mean) or 1])


def coded(cells: pl.Series, center: float = 0.0, scale: float = 1.0) -> tuple[Array, Array]:
    """The codes of an assay's labels, and their standardised values."""
    if cells.dtype != pl.String:
        return (2 * cells - 1).fill_null(0).to_numpy(), np.zeros(len(cells))
    sides, values = sides_and_values(cells)
    codes = np.where(sides, BOUND * sides, EXACT) * ~np.isnan(values)
    return codes, np.nan_to_num((values - center) / scale)


def losses(outputs: Array, codes: Array, values: Array) -> Array:
    from scipy.special import log_ndtr

    signs, gaps = np.sign(codes), outputs - values
    each = (
        np.logaddexp(0, -signs * outputs),
        gaps**2 / 2,
        -_WEIGHT * log_ndtr(signs * gaps / _NOISE),
    )
    return np.asarray(np.select([abs(codes) == code for code in (1, EXACT, BOUND)], each))


def slopes(outputs: Array, codes: Array, values: Array) -> Array:
    """The derivative of each of `losses` with respect to its output."""
    signs, gaps = np.sign(codes), outputs - values
    found: Array = np.where(codes == EXACT, gaps, -signs * sigmoid(-signs * outputs))
    if (at := abs(codes) == BOUND).any():
        from scipy.special import erfcx

        hazards = (2 / np.pi) ** 0.5 / erfcx(-signs[at] * gaps[at] / _NOISE / 2**0.5)
        found[at] = -signs[at] * hazards * _WEIGHT / _NOISE
    return found


@dataclass(frozen=True)
class ScoredAssay:
    """An assay's labels at one silo, with the network's outputs for them."""

    assay: str
    cells: pl.Series
    outputs: Array
    units: Array | None  # if it is measured

    @property
    def is_enough(self) -> bool:
        return min(classes(self.cells)) >= MIN_CLASS

    def _coded(self) -> tuple[Array, Array]:
        return coded(self.cells, *(() if self.units is None else self.units))

    def losses(self) -> Array:
        return losses(self.outputs, *self._coded())

    def auroc(self) -> float:
        values, ranks = np.unique(self.outputs.round(10), return_inverse=True)  # like molecules tie
        cells = ranks + len(values) * self.cells.to_numpy().astype(np.int64)
        return auroc(np.bincount(cells, minlength=2 * len(values)).reshape(2, -1)) or 0.0

    def errors(self) -> Array:
        """The number of labels; then of the exact ones their number, squared errors and moments."""
        assert self.units is not None
        codes, values = self._coded()
        exact = np.array([values, self.outputs - values])[:, codes == EXACT] * self.units[1]
        offsets, gaps = exact
        return np.array([len(codes), len(gaps), gaps @ gaps, offsets.sum(), offsets @ offsets])


def error_metrics(errors: Array) -> dict[str, float]:
    """The RMSE and R squared, from a total of `ScoredAssay.errors`."""
    if not errors[1]:
        return {}
    squared, mean, square = map(float, errors[2:] / errors[1])
    varies = square - mean**2 > 1e-12 * square
    return {"rmse": squared**0.5} | ({"r2": 1 - squared / (square - mean**2)} if varies else {})
