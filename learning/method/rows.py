"""What a method sees at a silo."""

import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays
from ..cells.columns import ROW, UNIT

T = TypeVar("T")
INCOMPLETE = ""


@dataclass(frozen=True)
class WholeTable:
    """Every row of a silo's table, in the order of `ROW`, as the leverage test needs them."""

    units: Array
    # Keyed hashes of the cells, by which earlier releases' rows are found again. `UNIT` is among
    # them if the table has one.
    words: Mapping[str, Array]
    is_number: Mapping[str, bool]  # how each of those columns was read


@dataclass(frozen=True)
class Rows:
    """One silo's rows for one analysis, typed as its `Column`s ask."""

    silo: str
    train: pl.DataFrame
    test: pl.DataFrame
    dropped: int = 0  # training rows that passed the filter but lack a required value
    dropped_test: int = 0  # likewise held-out rows
    filtered: Mapping[str, int] = field(default_factory=dict)  # rows that each filter in turn took
    # Of the whole table: the rows that are held out, that each filter took, and that were dropped.
    unused: Sequence[pl.Series] = field(default=(), repr=False)
    pieces: Sequence[Array] = field(default=(), repr=False)  # of its derived columns, likewise
    table: WholeTable | None = field(default=None, repr=False)
    # By outcome: whether its one code besides `positive` is lower (-1) or higher (1).
    other_code: Mapping[str, int] = field(default_factory=dict)
    # By outcome: that value's text, and whether the table has any row that is positive.
    other_word: Mapping[str, tuple[str, bool]] = field(default_factory=dict)
    private: tuple[str, ...] = ()  # columns whose very names stay in the silo
    champion: pl.DataFrame | None = None  # the test rows that it can score, typed for it
    # The filters that would take a row if they came first, and `INCOMPLETE` if a gap would.
    biting: Collection[str] = ()
    undrawn: Collection[int] = field(default=(), repr=False)  # units that get no imputed draws
    memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    secret: tuple[int, ...] = field(default=(), repr=False)  # keeps `rng` from the analyst
    fold_key: int = field(default=0, repr=False)  # and this, who is in which fold
    step: int = 0  # how often this sum has been made before
    tested: bool = True  # whether this sum may draw on held-out rows; if not, `test` is empty
    # Never leaves the silo. What a sum puts here is kept once its contribution was included.
    local: Arrays = field(default_factory=dict, repr=False)

    @property
    def held_out(self) -> int:
        return self.test.height + self.dropped_test

    @property
    def in_table(self) -> int:
        return sum(self.filtered.values()) + self.held_out + self.dropped + self.train.height

    def may_be_drawn(self) -> Array:
        """The training rows whose missing values may be imputed by random draws."""
        return ~np.isin(self.train[UNIT].to_numpy(), list(self.undrawn))

    def shared_test(self) -> pl.DataFrame:
        """The test rows that the champion can score too."""
        assert self.champion is not None
        return self.test.filter(pl.col(ROW).is_in(self.champion[ROW].implode()))

    def without(self, units: Array) -> "Rows":
        """The rows and their counts as they would be if the table did not hold these patients."""
        if not len(units):
            return self
        assert self.table is not None
        gone, others = np.isin(self.table.units, units), ~pl.col(UNIT).is_in(units.tolist())
        held_out, *filtered, dropped = unused = [rows & pl.Series(~gone) for rows in self.unused]
        train, test = self.train.filter(others), self.test.filter(others)
        complete = np.concatenate([self.train[ROW], self.test[ROW]])
        lost = self.unused[0] & ~held_out
        return replace(
            self,
            train=train,
            test=test,
            dropped=int(dropped.sum()),
            dropped_test=self.dropped_test - int(lost.sum()) + int(lost.gather(complete).sum()),
            filtered={name: int(r.sum()) for name, r in zip(self.filtered, filtered, strict=True)},
            unused=unused,
            champion=None if self.champion is None else self.champion.filter(others),
            memo={},
        )

    def in_sum(self, step: int, tested: bool, local: Arrays) -> "Rows":
        seen = replace(self, step=step, tested=tested, local=dict(local))
        return seen if tested else replace(seen, test=self.test.clear(), champion=None)

    def rng(self, seed: int) -> np.random.Generator:
        """Reproducible randomness for batches, fresh at each step. Never for noise."""
        return np.random.default_rng(
            [seed, zlib.crc32(self.silo.encode()), self.step, *self.secret]
        )

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep what can be computed again, such as a design matrix. A restart loses it."""
        if key not in self.memo:
            self.memo[key] = compute()
        kept: T = self.memo[key]
        return kept
