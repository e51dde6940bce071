"""Sums that one patient can move by at most 1, however many rows the patient has.

Each row gives a vector of norm at most 1, and a patient gives the mean of their rows' vectors.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from ..cells.columns import UNIT, exactly
from ..method import Array, Arrays, Rows

_BLOCK_ROWS = 4096


def row_weights(frame: pl.DataFrame) -> Array:
    """A weight for each row, such that each patient's rows add up to 1."""
    return frame.select(1 / exactly(UNIT).len().over(UNIT)).to_series().to_numpy()


def held_out(rows: Rows) -> pl.DataFrame:
    """The test rows of patients who were not trained on. Accounting relies on this."""
    return rows.remember(
        "held out", lambda: rows.test.join(rows.train.select(UNIT), on=UNIT, how="anti")
    )


def finite(values: Array) -> Array:
    """The values, with zero for whatever is not finite."""
    sound = np.isfinite(values)
    return values if sound.all() else np.where(sound, values, 0.0)


def norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)))


def clipped_sum(vectors: Array, weights: Array, bound: float = 1.0) -> Array:
    """The weighted sum of `vectors / bound`, each shortened to a norm of at most 1."""
    scaled = finite(vectors / bound)
    return np.asarray((weights / np.maximum(1, norms(scaled))) @ scaled)


def in_blocks(rows: int, measure: Callable[[slice], Arrays]) -> Arrays:
    """A sum over rows, taken a few at a time so that its arrays stay in the processor's cache."""
    total = measure(slice(0, _BLOCK_ROWS))
    for start in range(_BLOCK_ROWS, rows, _BLOCK_ROWS):
        more = measure(slice(start, start + _BLOCK_ROWS))
        total = {name: total[name] + more[name] for name in total}
    return total
