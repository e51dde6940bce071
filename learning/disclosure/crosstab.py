"""Counts by level and group. The first sum clears what the second may hold, and any after it."""

from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays, under
from ..cells.columns import Column
from ..method import Agreement, Rows, Sum, Sums
from ..method.rules import Tabulated
from .groups import held_by_one
from .patients import by_code
from .suppression import cover, suppressed


@dataclass(frozen=True)
class Tally:
    """Groups that are too small to be shown alone are merged into one column of the table."""

    shown_as: Array  # each group's column
    cleared: Array  # by feature, whether each column's values may be summed, and last all rows'
    enough: Array  # by feature, whether it has `min_cell` values in all
    zero_one: Array  # by feature, whether its only values are 0 and 1
    whole: Array  # by feature, whether its values are whole numbers
    sizes: Array  # by column
    # By the position of a feature that is cleared: a row a level, and a last for the missing.
    counts: Arrays
    hidden: Arrays  # likewise, with a last column for all rows

    @property
    def measured(self) -> Array:
        """By feature, whether it may have a mean, if it is a number."""
        return np.asarray(self.cleared[:, -1] & self.enough & ~self.zero_one)


def levels_of(column: Column, zero_one: bool) -> tuple[str, ...]:
    """The levels to count. A 0/1 column has two, since its mean would give a small count back."""
    return column.levels or (("0", "1") if zero_one else ("known",))


def level_codes(values: pl.Series, height: int) -> Array:
    """Each row's place among so many `levels_of`, or the one after them if it is missing."""
    return (values if height > 1 else values * 0).fill_null(height).to_numpy().astype(np.int64)


class Crosstab:
    def __init__(self, rule: Tabulated, agreed: Agreement) -> None:
        self.columns, self.codes, self.groups = rule.columns, rule.codes, rule.groups
        self.agreed = agreed
        held = "how many silos hold each group and feature, and whether those are only a few"
        counts = "the rows in each level, and those missing, by group"
        step = partial(Sum, name="tabulate")
        self.sums = [step(self._flags, held), step(self._counts, counts)]

    def _flags(self, shown: Arrays, rows: Rows) -> Arrays:
        codes, cells = self.codes(rows.train), [rows.train[column.name] for column in self.columns]
        patients = by_code(rows.train, codes, self.groups)[1]

        def known(values: pl.Series) -> Array:
            own = np.where(values.is_null(), self.groups, codes)
            return np.asarray(by_code(rows.train, own, self.groups)[1])

        counts = np.array([*(known(v) if v.has_nulls() else patients for v in cells), patients])
        flags = {
            "holders": np.column_stack([counts, counts.sum(axis=1)]) > 0,
            "capped": np.minimum(counts, self.agreed.min_cell),
            "many_valued": [((values != 0) & (values != 1)).any() for values in cells],
            "fractional": [(values.floor() != values).any() for values in cells],
        }
        return {name: np.array(flag, np.int64) for name, flag in flags.items()}

    def _counts(self, shown: Arrays, rows: Rows) -> Arrays:
        codes, width = shown["shown_as"][self.codes(rows.train)], int(shown["shown_as"].max()) + 1
        sums = {"sizes": np.bincount(codes, None, width)}
        for i in np.flatnonzero(shown["cleared"]).tolist():
            height = len(levels_of(self.columns[i], shown["zero_one"][i]))
            levels = level_codes(rows.train[self.columns[i].name], height)
            cells = by_code(rows.train, levels * width + codes, (height + 1) * width)
            whole = by_code(rows.train, levels, height + 1)[1]
            sums[f"cells.{i}"] = cells.reshape(2, -1, width)
            sums[f"levels.{i}"] = np.array([whole, whole > 0])
        return sums

    def run(self) -> Sums[Tally]:
        agreed, flags = self.agreed, (yield from self.sums[0]())
        holders, capped, zero_one = flags["holders"], flags["capped"], flags["many_valued"] == 0
        strong = (holders[:, :-1] >= agreed.min_silos) & (capped >= agreed.min_cell)
        # Empty groups are merged too, or else a merger would prove that a small group has rows.
        merged = cover(~strong[-1])
        firsts = np.where(merged, merged.argmax(), np.arange(len(merged)))
        shown_as = np.unique(firsts, return_inverse=True)[1]
        members = shown_as[:, None] == np.arange(shown_as.max() + 1)
        weak = ~(strong[:-1] @ members) & (capped[:-1] @ members + holders[:-1, :-1] @ members > 0)
        cleared = np.zeros((len(self.columns), members.shape[1] + 1), bool)
        for i, unsafe in enumerate(weak):
            held = holders[i, :-1] @ members > 0
            cleared[i, :-1][held] = ~cover(unsafe[held])
        cleared[:, -1] = holders[:-1, -1] >= agreed.min_silos
        shown = {"shown_as": shown_as, "cleared": cleared[:, -1], "zero_one": zero_one}
        total = yield from self.sums[1](shown)
        enough, whole = capped[:-1].sum(axis=1) >= agreed.min_cell, flags["fractional"] == 0
        counts, hidden = {}, {}
        for place, (counts[place], patients) in under("cells", total).items():
            column, (overall, silos) = self.columns[int(place)], total[f"levels.{place}"]
            hidden[place] = suppressed(patients, overall, agreed)
            alone = (silos == 1) & (overall >= agreed.min_cell) & agreed.checks
            for level in compress(levels_of(column, zero_one[int(place)]), alone):
                raise held_by_one(f"Level {level!r} of {column.name!r}")
        return Tally(shown_as, cleared, enough, zero_one, whole, total["sizes"], counts, hidden)
