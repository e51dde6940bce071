"""What a matrix's columns span, from a root R of their products, so that R'R = Z'Z.

Every column counts as having length one, so no unit of measurement matters.
"""

from dataclasses import dataclass

import numpy as np

from ..method import Array

# A direction this much shorter than the columns that make it is rounding error.
TOLERANCE = 2e-12
_FLOOR = 1e-12  # of an eigenvalue of Z'Z, under which it says nothing
_CLEAR = 1e-6  # and above which one sum is accurate enough


def triangle(square: Array) -> Array:
    return np.asarray(square[np.triu_indices(len(square))])


def symmetric(half: Array, size: int) -> Array:
    """The matrix whose upper `triangle` this is."""
    square = np.zeros((size, size))
    square[np.triu_indices(size)] = half
    return square + np.triu(square, 1).T


def lengths_of(squared: Array) -> Array:
    """The columns' lengths from their squares, with 1 for an empty one."""
    return np.sqrt(np.where(squared > 0, squared, 1))


@dataclass(frozen=True)
class Root:
    lengths: Array  # of the columns, with 1 for an empty one
    matrix: Array  # R, for the columns over their lengths
    whitener: Array | None = None  # if R is rough: W, so that the products of ZW can refine it

    @classmethod
    def of(cls, products: Array, size: int) -> "Root":
        """From the `triangle` of Z'Z."""
        lengths = lengths_of((square := symmetric(products, size)).diagonal())
        values, vectors = np.linalg.eigh(square / np.outer(lengths, lengths), "U")
        roots = np.sqrt(np.maximum(values, _FLOOR))
        rough = values.min(initial=1) < _CLEAR
        return cls(
            lengths, (vectors * roots).T, vectors / np.outer(lengths, roots) if rough else None
        )

    def refined(self, products: Array) -> "Root":
        """Z'Z has half the digits of Z. A second pass wins them back, as in CholeskyQR2."""
        values, vectors = np.linalg.eigh(symmetric(products, len(self.lengths)), "U")
        return Root(self.lengths, (vectors * np.sqrt(np.maximum(values, 0))).T @ self.matrix)


def basis(columns: Array) -> tuple[Array, Array]:
    """An orthonormal basis of their span, and the matrix that makes it from them."""
    try:
        left, values, right = np.linalg.svd(columns, full_matrices=False)
    except np.linalg.LinAlgError:  # the fast routine can stall where many columns are alike
        from scipy.linalg import svd

        left, values, right = svd(columns, full_matrices=False, lapack_driver="gesvd")
    rank = int((values > TOLERANCE).sum())
    return left[:, :rank], right[:rank].T / values[:rank]


def rank(columns: Array) -> int:
    return int(basis(columns)[0].shape[1])


def outside(columns: Array, span: Array) -> Array:
    """Which columns are no combination of those in `span`."""
    within, _ = basis(span)
    return np.asarray(np.linalg.norm(columns - within @ (within.T @ columns), axis=0) > TOLERANCE)


def squares(rows: Array) -> Array:
    """Each row's squared length, which in an orthonormal basis is its leverage."""
    return np.asarray(np.einsum("ij,ij->i", rows, rows))
