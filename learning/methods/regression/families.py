"""The Gaussian, binomial and Poisson families, with their canonical links.

McCullagh and Nelder, "Generalized Linear Models" (2nd ed., 1989), chapter 2.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ....core.arrays import Array
from .likelihood import Likelihood, Pieces, gram

# A step that overshoots must give a large loss, to be halved, and not an infinite one.
_LARGEST_LOG = 50.0


class Family(ABC):
    @abstractmethod
    def link(self, mean: float) -> float: ...

    @abstractmethod
    def mean(self, eta: Array) -> Array: ...

    @abstractmethod
    def pieces(self, eta: Array, y: Array) -> Pieces:
        """The loss is the negative log-likelihood, up to a constant."""

    @abstractmethod
    def has_intercept(self, y: Array) -> bool:
        """Whether the best intercept for these outcomes is finite."""

    @abstractmethod
    def intercept(self, eta: Array, y: Array) -> float:
        """What must be added to `eta` for the means to add up to the outcomes."""


class Gaussian(Family):
    def link(self, mean: float) -> float:
        return mean

    def mean(self, eta: Array) -> Array:
        return eta

    def pieces(self, eta: Array, y: Array) -> Pieces:
        errors = eta - y
        return Pieces(float(errors @ errors) / 2, errors, np.ones(len(y)))

    def has_intercept(self, y: Array) -> bool:
        return len(y) > 0

    def intercept(self, eta: Array, y: Array) -> float:
        return float(np.mean(y - eta))


class Binomial(Family):
    def link(self, mean: float) -> float:
        return float(np.log(mean / (1 - mean)))

    def mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -eta)))

    def pieces(self, eta: Array, y: Array) -> Pieces:
        # All from the odds of the less likely class, which are accurate in both tails.
        odds = np.exp(-np.abs(eta))
        lesser = odds / (1 + odds)
        wrong: Array = (eta > 0) - y
        loss = np.log1p(odds).sum() + wrong @ eta
        return Pieces(float(loss), wrong + np.where(eta > 0, -lesser, lesser), lesser / (1 + odds))

    def has_intercept(self, y: Array) -> bool:
        return bool(0 < y.sum() < len(y))

    def intercept(self, eta: Array, y: Array) -> float:
        from scipy.optimize import brentq

        level = self.link(y.mean())
        ends = level - eta.max() - 1, level - eta.min() + 1
        return float(
            brentq(lambda a: self.pieces(eta + a, y).slope.sum(), *ends, xtol=1e-14, disp=False)
        )


class PoissonFamily(Family):
    def link(self, mean: float) -> float:
        return float(np.log(mean))

    def mean(self, eta: Array) -> Array:
        return np.asarray(np.exp(np.minimum(eta, _LARGEST_LOG)))

    def pieces(self, eta: Array, y: Array) -> Pieces:
        """The loss is half the deviance."""
        means = self.mean(eta)
        logs = np.log(np.where(y > 0, y, 1)) - np.minimum(eta, _LARGEST_LOG)
        return Pieces(float((y * logs + (means - y)).sum()), means - y, means)

    def has_intercept(self, y: Array) -> bool:
        return bool(y.any())

    def intercept(self, eta: Array, y: Array) -> float:
        return float(np.log(y.sum()) - np.logaddexp.reduce(eta))


@dataclass(frozen=True)
class Independent(Likelihood):
    """Rows that each follow a family."""

    family: Family
    x: Array
    y: Array
    offset: Array
    units: Array

    def pieces(self, eta: Array, batch: Array | slice = slice(None)) -> Pieces:
        return self.family.pieces(eta + self.offset[batch], self.y[batch])

    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        loss, slope, curvature = self.pieces(self.x @ weights)
        return loss, slope @ self.x, gram(self.x, curvature)

    def scores(self, weights: Array) -> Array:
        return np.asarray(self.x * self.pieces(self.x @ weights).slope[:, None])
