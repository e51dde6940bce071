"""The loops over rows that NumPy is too slow for. Only a silo that trains trees imports this.

Row numbers and bins are unsigned, which spares each lookup a test for a negative index.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from ....core.arrays import Array

_BLOCK = 64

F = TypeVar("F", bound=Callable[..., Any])


def _compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # no folder for the cache can be written
        return cast(F, numba.njit(nogil=True)(function))


@_compiled
def divide(rows: Array, cells: Array, left: Array) -> tuple[Array, Array]:
    """Reorder `rows` in place, and return those that go left and the rest."""
    moved = np.empty_like(rows)
    kept = gone = np.uint64(0)
    for row in rows:  # without a branch, which would be mispredicted half the time
        stays = np.uint64(left[cells[row]])
        rows[kept] = moved[gone] = row
        kept += stays
        gone += np.uint64(1) - stays
    for i in range(gone):
        rows[kept + np.uint64(i)] = moved[i]
    return rows[:kept], rows[kept:]


@_compiled
def add_leaf(outputs: Array, rows: Array, value: Array) -> None:
    for k in range(len(value)):
        for row in rows:
            outputs[row, k] += value[k]


@_compiled
def encode(
    words: Array,
    errors: Array,
    squared_loss: bool,
    scales: tuple[float, float],
    shift: int,
    largest: float,
) -> float:
    """Fill `words` as `FixedPoint` describes, and return the sum of the squared errors."""
    squares = 0.0
    for row in range(len(errors)):
        for k in range(errors.shape[1]):
            error = errors[row, k]
            # The log loss has curvature p(1 - p), and |error| is either p or 1 - p.
            curvature = 1.0 if squared_loss else abs(error) * (1 - abs(error))
            words[row, 2 * k] = np.int64(min(max(np.rint(error * scales[0]), -largest), largest))
            words[row, 2 * k + 1] = (np.int64(np.ceil(curvature * scales[1])) << shift) + 1
            squares += error * error
    return squares


@_compiled
def tally(histogram: Array, rows: Array, cells: Array, starts: Array, words: Array) -> None:
    """Add each row's words to its bin of every feature. `cells` has a row for each row."""
    if words.shape[1] > 2:
        for row in rows:
            for feature in range(len(starts)):
                place = starts[feature] + cells[row, feature]
                for k in range(words.shape[1]):
                    histogram[place, k] += words[row, k]
        return
    flat, one, two = histogram.reshape(-1), np.uint64(1), np.uint64(2)
    ahead = np.empty((_BLOCK, 3), np.int64)
    for start in range(0, len(rows), _BLOCK):
        block = rows[start : start + _BLOCK]
        # A deep leaf's rows lie far apart. Touching a block of them first overlaps the waits for
        # memory, which otherwise take longer than the additions.
        for i, row in enumerate(block):
            ahead[i, 0], ahead[i, 1] = words[row, 0], words[row, 1]
            ahead[i, 2] = cells[row, 0] + cells[row, -1]
        for i, row in enumerate(block):
            error, curvature = ahead[i, 0], ahead[i, 1]
            for feature in range(len(starts)):
                place = two * (starts[feature] + cells[row, feature])
                flat[place] += error
                flat[place + one] += curvature
