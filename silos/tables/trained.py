"""Which of today's rows a champion was not trained on."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from ...learning.method import Method, Rows
from .hashes import Hashes, row_hashes
from .holdout import Basis


def _copies(of: Hashes, among: Hashes) -> pl.Series:
    """How often each hash in `of` occurs in `among`, which is sorted."""
    return pl.Series(among.searchsorted(of, "right") - among.searchsorted(of))


@dataclass(frozen=True)
class Trained:
    """Sorted hashes of the features in a run's rows, so that a revised outcome is no new row."""

    features: list[str]
    train: Hashes
    test: Hashes

    @classmethod
    def of(cls, method: Method, rows: Rows, key: bytes) -> Self:
        names = [column.name for column in method.features()]
        return cls(names, *(np.sort(row_hashes(f, key, names)) for f in (rows.train, rows.test)))

    def unseen(self, table: pl.DataFrame, test: pl.Series, key: bytes) -> pl.Series:
        """Of test rows that look alike, as many count as were held out then, or have come since."""
        hashes, places = row_hashes(table, key, self.features), test.arg_true().to_numpy()
        places = np.random.default_rng(0).permutation(places)  # a file may be sorted by outcome
        own = hashes[places]
        new = _copies(own, np.sort(hashes)) - _copies(own, self.train)
        frame = pl.DataFrame({"hash": own, "new": new, "old": _copies(own, self.test)})
        kept = frame.select(pl.int_range(pl.len()).over("hash") < pl.max_horizontal("new", "old"))
        unseen = np.zeros(table.height, bool)
        unseen[places] = kept.to_series().to_numpy()
        return pl.Series(unseen)


@dataclass(frozen=True)
class Holdout:
    """For a run that left no hashes: how it chose the rows to hold out."""

    basis: Basis
    share: float | None
