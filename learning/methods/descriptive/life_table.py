"""Each group's events and censorings in intervals of time, which are split until they are fine.

Estimates treat an interval's rows as tied. That is exact once it holds one row, one time or no
event. The table is finer than any result, and stays at the coordinator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....core.errors import CosiloError
from ...features.follow_up import FollowUpOptions
from ...features.ties import Clock, magnitudes
from ...method import Array, Arrays, Rows, Sum, Sums
from .groups import Groups

_FIRST_CUTS = 4096
_MOST_PIECES = 1024  # into which one sum splits an interval
_SPLITS = 5  # sums that split wherever the order of the rows matters
_SEARCHES = 4  # further sums that only close in on wanted times


@dataclass(frozen=True)
class LifeTable:
    """Interval i has the ticks from `cuts[i]` up to, but not including, `cuts[i + 1]`."""

    clock: Clock
    cuts: Array
    before: Array  # by outcome (censored, event), group and cut: the rows with an earlier tick

    @cached_property
    def events(self) -> Array:
        return np.asarray(np.diff(self.before[1]))

    @cached_property
    def leaving(self) -> Array:
        return np.asarray(np.diff(self.before.sum(axis=0)))

    @cached_property
    def at_risk(self) -> Array:
        return np.cumsum(self.leaving[:, ::-1], axis=1)[:, ::-1]

    def interval(self, times: Array) -> Array:
        """The interval of each time. One that is later than all gets the number after the last."""
        return np.searchsorted(self.cuts, self.clock.ticks(times), "right") - 1

    def around(self, times: Array) -> tuple[Array, Array]:
        """The cuts just before and just after times that have been counted at."""
        first = self.interval(times)
        alone = self.cuts[np.minimum(first + 1, len(self.cuts) - 1)] == self.cuts[first] + 1
        return first, first + alone

    def at_risk_at(self, group: int, times: Array) -> Array:
        return np.asarray(np.append(self.at_risk[group], 0)[self.interval(times)])

    def start(self, interval: int) -> float:
        return self.clock.time(int(self.cuts[interval]))

    def joined(self, cuts: Array, before: Array) -> "LifeTable":
        """With more cuts, less those that only part two empty intervals."""
        cuts, order = np.unique(np.concatenate([self.cuts, cuts]), return_index=True)
        before = np.concatenate([self.before, before], axis=2)[..., order]
        held = np.diff(before.sum(axis=(0, 1))) > 0
        needed = np.concatenate([[True], held[:-1] | held[1:], [True]])
        return LifeTable(self.clock, cuts[needed], before[..., needed])

    def mixture(self) -> Array:
        """How far the unknown order within each interval could move an estimate, relatively."""
        mixed = self.events.any(axis=0) & (self.leaving.sum(axis=0) > 1) & (np.diff(self.cuts) > 1)
        at_risk, censored = np.maximum(self.at_risk, 1), self.leaving - self.events
        # A curve's error is greatest where few are at risk, and the test's where many leave.
        curves = mixed * (np.sqrt(self.events * censored) / at_risk).sum(axis=0)
        test = mixed * (self.leaving / np.sqrt(at_risk)).sum(axis=0)
        return np.asarray(curves / (curves.sum() or 1) + test / (test.sum() or 1))

    def splitting(self, weights: Array, most: int) -> Array:
        """At most so many new cuts, shared among the intervals by their weights."""
        widths = np.diff(self.cuts)
        weights = weights * (widths > 1)
        shares = (most * weights / (weights.sum() or 1)).astype(np.int64)
        added = np.minimum(shares, np.minimum(widths, _MOST_PIECES) - 1)
        owner = np.repeat(np.arange(len(added)), added)
        place = np.arange(len(owner)) - (np.cumsum(added) - added)[owner] + 1
        return np.asarray(self.cuts[owner] + widths[owner] * place // (added[owner] + 1))


class Tabulation:
    """The sums from which a life table is made. Their number and size are bounded."""

    def __init__(self, options: FollowUpOptions, groups: Groups) -> None:
        self._options, self._groups = options, groups
        self._most = max(2 * _FIRST_CUTS, 2**17 // max(len(groups), 2))  # cuts in one sum
        self._scale = Sum(self._magnitudes, "the number of times in each power of ten", name="grid")
        reveals = (
            f"each group's events and censorings before each of up to {self._most:,} times, "
            "which can be close enough to part one patient from the next"
        )
        self._count = Sum(self._before, reveals, name="events", times=_SPLITS + _SEARCHES + 2)
        self.sums = [self._scale, self._count]

    def _magnitudes(self, shown: Arrays, rows: Rows) -> Arrays:
        return {"rows": magnitudes(rows.train[self._options.time].to_numpy())}

    def _sorted_ticks(self, clock: Clock, rows: Rows) -> list[list[Array]]:
        ticks = clock.ticks(rows.train[self._options.time].to_numpy())
        seen = rows.train[self._options.event].to_numpy() == 1
        kinds, size = self._groups.codes(rows.train) * 2 + seen, 2 * len(self._groups)
        return [[np.sort(ticks[kinds == k]) for k in range(first, size, 2)] for first in (0, 1)]

    def _before(self, shown: Arrays, rows: Rows) -> Arrays:
        clock, cuts = Clock(int(shown["power"])), shown["cuts"]
        if cuts.size > self._most:
            raise CosiloError(
                f"The coordinator asked for counts at {cuts.size:,} times, and the study allows "
                f"{self._most:,}. Ask its operator to check that it runs unaltered cosilo."
            )
        ticks = rows.remember((self, clock), lambda: self._sorted_ticks(clock, rows))
        counts = [[np.searchsorted(group, cuts) for group in outcome] for outcome in ticks]
        return {"before": np.array(counts, np.int32)}

    def _with(self, table: LifeTable, cuts: Array) -> Sums[LifeTable]:
        total = yield from self._count({"power": np.array(table.clock.power), "cuts": cuts})
        return table.joined(cuts, total["before"])

    def run(self, wanted: Callable[[LifeTable], list[int]]) -> Sums[LifeTable]:
        """The intervals that are `wanted` are narrowed to one tick, so that they give a time."""
        clock, end = Clock.spanning((yield from self._scale())["rows"])
        table = LifeTable(clock, np.zeros(1, np.int64), np.zeros((2, len(self._groups), 1), int))
        table = yield from self._with(table, np.arange(1, _FIRST_CUTS + 1) * end // _FIRST_CUTS)
        for step in range(_SPLITS + _SEARCHES):
            chosen = np.isin(np.arange(len(table.cuts) - 1), wanted(table))
            cuts = table.splitting(chosen, self._most // 2)
            if step < _SPLITS:
                cuts = np.union1d(cuts, table.splitting(table.mixture(), self._most - len(cuts)))
            if not len(cuts):
                break
            table = yield from self._with(table, cuts)
        return table

    def counted_at(self, table: LifeTable, times: Array) -> Sums[LifeTable]:
        """Once, after `run`: the table with the rows at these times parted from all others."""
        ticks = table.clock.ticks(times)
        return (yield from self._with(table, np.union1d(ticks, ticks + 1)))
