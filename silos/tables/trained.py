"""Which of today's rows a champion was not trained on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from ...learning.method import Method, Rows
from .hashes import Hashes, row_hashes
from .holdout import Basis


def _copies(of: Hashes, among: Hashes) -> pl.Series:
    """`among` is sorted."""
    return pl.Series(among.searchsorted(of, "right") - among.searchsorted(of))


@dataclass(frozen=True)
class Trained:
    """Sorted hashes of the features in a run's rows, so that a revised outcome is no new row."""

    train: Hashes
    test: Hashes

    @staticmethod
    def hashes(method: Method, frame: pl.DataFrame, key: bytes) -> Hashes:
        return row_hashes(frame, key, [column.name for column in method.features()])

    @classmethod
    def of(cls, method: Method, rows: Rows, key: bytes) -> Self:
        return cls(*(np.sort(cls.hashes(method, frame, key)) for frame in (rows.train, rows.test)))

    def unseen(self, held_out: Hashes, table: Hashes) -> pl.Series:
        """Of rows that look alike, as many count as were held out then, or have come since."""
        new = _copies(held_out, np.sort(table)) - _copies(held_out, self.train)
        frame = pl.DataFrame({"hash": held_out, "new": new, "old": _copies(held_out, self.test)})
        number = pl.int_range(pl.len()).over("hash")
        return frame.select(number < pl.max_horizontal("new", "old")).to_series()


@dataclass(frozen=True)
class Holdout:
    """For a run that left no hashes: how it chose the rows to hold out."""

    basis: Basis
    share: float | None
