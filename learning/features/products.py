"""Symmetric matrices of summed products, such as Hessians."""

import numpy as np

from ...core.arrays import Array

_BLOCK_BYTES = 1 << 21  # a block of rows stays in the cache between being weighted and multiplied


def gram(x: Array, weights: Array) -> Array:
    """X'WX. NumPy sends a product of a matrix with itself to `syrk`, at half the work."""
    total = np.zeros((x.shape[1], x.shape[1]))
    step = max(1024, _BLOCK_BYTES // (8 * x.shape[1]))
    for start in range(0, len(x), step):
        block = slice(start, start + step)
        rooted = x[block] * np.sqrt(weights[block])[:, None]
        total += rooted.T @ rooted
    return total


def upper(matrix: Array) -> Array:
    """The half of a symmetric matrix that is sent."""
    return np.asarray(matrix[np.triu_indices(len(matrix))])


def symmetric(half: Array) -> Array:
    """The inverse of `upper`."""
    size = int(np.sqrt(2 * len(half)))
    matrix = np.zeros((size, size))
    rows, columns = np.triu_indices(size)
    matrix[rows, columns] = matrix[columns, rows] = half
    return matrix
