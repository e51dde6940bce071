"""The Gaussian, binomial and Poisson families, with their canonical links.

McCullagh and Nelder, "Generalized Linear Models" (2nd ed., 1989), chapter 2.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from ....core.arrays import Array
from ...features.products import gram
from .likelihood import Likelihood, Pieces

# A step that overshoots must give a large loss, to be halved, and not an infinite one.
_LARGEST_LOG = 50.0


class Family(ABC):
    @abstractmethod
    def link(self, mean: float) -> float: ...

    @abstractmethod
    def mean(self, eta: Array) -> Array: ...

    @abstractmethod
    def by_row(self, eta: Array, y: Array) -> tuple[Array, Array, Array]:
        """The negative log-likelihood, up to a constant, and its first two derivatives."""

    def pieces(self, eta: Array, y: Array, weight: Array | None = None) -> Pieces:
        loss, slope, curvature = self.by_row(eta, y)
        if weight is None:
            return Pieces(float(loss.sum()), slope, curvature)
        return Pieces(float(loss @ weight), slope * weight, curvature * weight)

    @abstractmethod
    def has_intercept(self, y: Array) -> bool:
        """Whether the best intercept for these outcomes is finite."""

    @abstractmethod
    def intercept(self, eta: Array, y: Array, weight: Array | None = None) -> float:
        """What must be added to `eta` for the means to add up to the outcomes."""


class Gaussian(Family):
    def link(self, mean: float) -> float:
        return mean

    def mean(self, eta: Array) -> Array:
        return eta

    def by_row(self, eta: Array, y: Array) -> tuple[Array, Array, Array]:
        errors = eta - y
        return errors**2 / 2, errors, np.ones(len(y))

    def has_intercept(self, y: Array) -> bool:
        return len(y) > 0

    def intercept(self, eta: Array, y: Array, weight: Array | None = None) -> float:
        return float(np.average(y - eta, weights=weight))


class Binomial(Family):
    def link(self, mean: float) -> float:
        return float(np.log(mean / (1 - mean)))

    def mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -eta)))

    def by_row(self, eta: Array, y: Array) -> tuple[Array, Array, Array]:
        # All from the odds of the less likely class, which are accurate in both tails.
        odds = np.exp(-np.abs(eta))
        lesser = odds / (1 + odds)
        wrong: Array = (eta > 0) - y
        loss = np.log1p(odds) + wrong * eta
        return loss, wrong + np.where(eta > 0, -lesser, lesser), lesser / (1 + odds)

    def has_intercept(self, y: Array) -> bool:
        return bool(0 < y.sum() < len(y))

    def intercept(self, eta: Array, y: Array, weight: Array | None = None) -> float:
        from scipy.optimize import brentq

        def slope(shift: float) -> float:
            return float(self.pieces(eta + shift, y, weight).slope.sum())

        level = self.link(np.clip(np.average(y, weights=weight), 1e-300, 1 - 1e-16))
        ends = level - eta.max() - 1, level - eta.min() + 1
        return float(brentq(slope, *ends, xtol=1e-14, disp=False))


class PoissonFamily(Family):
    def link(self, mean: float) -> float:
        return float(np.log(mean))

    def mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(np.minimum(eta, _LARGEST_LOG)))

    def by_row(self, eta: Array, y: Array) -> tuple[Array, Array, Array]:
        """The loss is half the deviance."""
        means = self.mean(eta)
        logs = np.log(np.where(y > 0, y, 1)) - np.minimum(eta, _LARGEST_LOG)
        return y * logs + (means - y), means - y, means

    def has_intercept(self, y: Array) -> bool:
        return bool(y.any())

    def intercept(self, eta: Array, y: Array, weight: Array | None = None) -> float:
        if weight is not None:
            eta, y = eta + np.log(weight), y * weight
        return float(np.log(y.sum()) - np.logaddexp.reduce(eta))


@dataclass(frozen=True)
class Independent(Likelihood):
    """Rows that each follow a family."""

    family: Family
    x: Array
    y: Array
    offset: Array
    units: Array
    weight: Array | None = field(default=None, kw_only=True)  # of each row, and above zero

    def pieces(self, eta: Array, batch: Array | slice = slice(None)) -> Pieces:
        weight = None if self.weight is None else self.weight[batch]
        return self.family.pieces(eta + self.offset[batch], self.y[batch], weight)

    def best_intercept(self, eta: Array) -> float:
        return self.family.intercept(eta + self.offset, self.y, self.weight)

    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        loss, slope, curvature = self.pieces(self.x @ weights)
        return loss, slope @ self.x, gram(self.x, curvature)

    def scores(self, weights: Array) -> Array:
        return np.asarray(self.x * self.pieces(self.x @ weights).slope[:, None])
