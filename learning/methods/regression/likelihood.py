"""One silo's negative log-likelihood, as a function of a linear predictor."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ....core.arrays import Array


class Pieces(NamedTuple):
    """A summed loss, and for each row its first two derivatives by the linear predictor."""

    loss: float
    slope: Array
    curvature: Array


class Likelihood(ABC):
    x: Array  # the terms, a row for each of `units`
    units: Array

    @abstractmethod
    def pieces(self, eta: Array, batch: Array | slice = slice(None)) -> Pieces:
        """The loss and its derivatives in the rows `batch`, given `eta` without any offset."""

    def descent(self, weights: Array) -> tuple[float, Array]:
        """The summed loss and its gradient."""
        pieces = self.pieces(self.x @ weights)
        return pieces.loss, pieces.slope @ self.x

    @abstractmethod
    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        """The summed loss, its gradient and its Hessian."""

    @abstractmethod
    def scores(self, weights: Array) -> Array:
        """Each row's part of the gradient."""
