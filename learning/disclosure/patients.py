"""Counting patients beside rows, since one patient's visits are no cover for each other."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from ..cells.columns import ROW, UNIT
from ..method import Array


def has_repeats(frame: pl.DataFrame) -> bool:
    if UNIT not in frame or (ROW in frame and frame[UNIT].equals(frame[ROW])):
        return False
    return frame[UNIT].n_unique() < frame.height


def row_counts(frame: pl.DataFrame, groups: Iterable[pl.Expr]) -> Array:
    sums = frame.select(group.sum().alias(str(i)) for i, group in enumerate(groups))
    return np.array(sums.row(0) if sums.width else (), np.int64)


def head_counts(frame: pl.DataFrame, groups: Iterable[pl.Expr]) -> Array:
    """Each group's rows and, under them, its patients."""
    rows = patients = row_counts(frame, groups := list(groups))
    if has_repeats(frame):
        patients = row_counts(frame, (pl.col(UNIT).filter(group).n_unique() for group in groups))
    return np.array([rows, patients])


def by_code(frame: pl.DataFrame, codes: Array, size: int) -> Array:
    """The rows of each code under `size` and, under them, the patients."""
    rows = patients = np.bincount(codes, minlength=size)[:size]
    if has_repeats(frame):
        firsts = frame.select(UNIT, code=codes).unique()["code"].to_numpy()
        patients = np.bincount(firsts, minlength=size)[:size]
    return np.array([rows, patients])
