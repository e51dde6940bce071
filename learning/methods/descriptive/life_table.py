"""Each group's events and censorings in intervals of time, which are split until they are fine.

Estimates treat an interval's rows as tied. That is exact once it holds one row, one time or no
event. The table is finer than any result, and stays at the coordinator.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from ....core.arrays import under, within
from ...cells.columns import ROW, UNIT
from ...features.follow_up import FollowUpOptions
from ...features.ties import Clock, magnitudes
from ...method import Array, Arrays, Rows, Sum, Sums
from ...method.rules import MOST_TIMES
from ...training.validation import GOLDEN
from ...weighting.weighting import WEIGHTING, Weighting
from .groups import Groups
from .round_times import round_times

_FIRST_CUTS = 4096
_MOST_PIECES = 1024  # into which one sum splits an interval
_SPLITS = 5  # sums that split wherever the order of the rows matters
_SEARCHES = 4  # further sums that only close in on wanted times


def patients(counts: Array) -> Array:
    """From some rows' count in each layer of a table, the fewest patients that they can be of."""
    return np.asarray(counts[min(len(counts) - 1, 1) :].max(axis=0))


class Risks(NamedTuple):
    """What the estimates are made of, by group and interval: counts of rows, or their weights."""

    starts: Array  # the first tick of each interval
    events: Array  # of any cause, and then of each that competes
    at_risk: Array
    counted: "Risks | None" = None  # if these are weights

    @property
    def tested(self) -> Array:
        """The events of each cause, or else the one kind."""
        return self.events[1:] if len(self.events) > 1 else self.events

    def weighted(self, events: Array, at_risk: Array) -> "Risks":
        """These counts under weights. Rounding must neither make events nor spare a last row."""
        events = np.maximum(events, 0) * (self.events > 0)
        at_risk = np.maximum(at_risk * (self.at_risk > self.events[0]), events[0])
        return Risks(self.starts, events, at_risk, self)

    def within(self, table: "LifeTable") -> "Risks":
        """These risks in each interval of a table, which may be finer than their own."""
        whole = Risks(table.cuts[:-1], table.events_by_cause, table.at_risk)
        if self.counted is None or not len(self.starts):
            return whole
        owners = np.maximum(self.starts.searchsorted(whole.starts, "right") - 1, 0)
        each = self.events / np.maximum(self.counted.events, 1)
        return whole.weighted(whole.events * each[..., owners], self.at_risk[:, owners])


@dataclass(frozen=True)
class LifeTable:
    """Interval i has the ticks from `cuts[i]` up to, but not including, `cuts[i + 1]`."""

    clock: Clock
    cuts: Array
    # By layer, outcome, group and cut: the rows with an earlier tick. The outcomes are censoring,
    # any event, each cause if events compete, and entry if it is delayed. Where patients have
    # several rows, each further layer has one row of each, by outcome and group.
    layers: Array
    delayed: bool
    weighing: Arrays  # from which a silo has any weights

    @property
    def before(self) -> Array:
        return np.asarray(self.layers[0, :2])

    @property
    def causes(self) -> Array:
        """Like `layers`, of the causes alone."""
        return np.asarray(self.layers[:, 2 : -1 if self.delayed else None])

    @property
    def waiting(self) -> Array:
        """By layer, group and cut: the rows that enter at its tick or later."""
        entered = self.layers[:, -1] * self.delayed
        return np.asarray(entered[..., -1:] - entered)

    @property
    def sizes(self) -> Array:
        """Each group's rows."""
        return np.asarray(self.before[..., -1].sum(axis=0))

    @property
    def shown(self) -> Arrays:
        """What a silo needs to count as this table does."""
        own = {"power": np.array(self.clock.power), "clustered": np.array(len(self.layers) > 1)}
        return self.weighing | own

    @cached_property
    def events(self) -> Array:
        return np.asarray(np.diff(self.before[1]), np.int64)

    @property
    def events_by_cause(self) -> Array:
        """The events of any cause, and then of each that competes, by group and interval."""
        return np.concatenate([self.events[None], np.diff(self.causes[0])])

    def risks(self) -> Risks:
        """The events and the rows at risk, in the intervals that hold an event."""
        held = self.events.any(axis=0)
        return Risks(self.cuts[:-1][held], self.events_by_cause[..., held], self.at_risk[:, held])

    @cached_property
    def leaving(self) -> Array:
        return np.asarray(np.diff(self.before.sum(axis=0)))

    @cached_property
    def at_risk(self) -> Array:
        """A row that enters and has its event within one interval is at risk for it."""
        staying = np.cumsum(self.leaving[:, ::-1], axis=1)[:, ::-1]
        return np.asarray(np.maximum(staying - self.waiting[0, :, :-1], self.events))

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

    def joined(self, cuts: Array, layers: Array) -> "LifeTable":
        """With more cuts, less those that only part two empty intervals."""
        cuts, order = np.unique(np.concatenate([self.cuts, cuts]), return_index=True)
        layers = np.concatenate([self.layers, layers], axis=-1)[..., order]
        held = np.diff(layers[0].sum(axis=(0, 1))) > 0
        needed = np.concatenate([[True], held[:-1] | held[1:], [True]])
        return replace(self, cuts=cuts[needed], layers=layers[..., needed])

    def mixture(self) -> Array:
        """How far the unknown order within each interval could move an estimate, relatively."""
        moving = self.leaving - np.diff(self.waiting[0])
        mixed = self.events.any(axis=0) & (moving.sum(axis=0) > 1) & (np.diff(self.cuts) > 1)
        at_risk, censored = np.maximum(self.at_risk, 1), moving - self.events
        # A curve's error is greatest where few are at risk, and the test's where many leave.
        curves = mixed * (np.sqrt(self.events * censored) / at_risk).sum(axis=0)
        test = mixed * (moving / np.sqrt(at_risk)).sum(axis=0)
        return np.asarray(curves / (curves.sum() or 1) + test / (test.sum() or 1))

    def splitting(self, weights: Array, most: int) -> Array:
        """At most so many new cuts, shared among the intervals by their weights."""
        widths = np.diff(self.cuts)
        weights = weights * (widths > 1)
        # Rounding the running total leaves no cut unused, however many intervals there are.
        shares = np.diff((most * weights.cumsum() / (weights.sum() or 1)).astype(int), prepend=0)
        added = np.minimum(shares, np.minimum(widths, _MOST_PIECES) - 1)
        owner = np.repeat(np.arange(len(added)), added)
        place = np.arange(len(owner)) - (np.cumsum(added) - added)[owner] + 1
        return np.asarray(self.cuts[owner] + widths[owner] * place // (added[owner] + 1))


Wanted = Callable[[LifeTable], list[int]]


class Tabulation:
    """The sums from which a life table is made. Their number and size are bounded."""

    def __init__(
        self, options: FollowUpOptions, groups: Groups, weighting: Weighting | None
    ) -> None:
        self._options, self.groups, self.weighting = options, groups, weighting
        causes = range(1, len(options.competing) + 2) if options.competing else ()
        self.outcomes = [
            *(pl.col("event") == e for e in (0, 1)),
            *(pl.col("cause") == c for c in causes),
        ]
        self.delayed = options.entry is not None
        self._counted = [(outcome, "tick") for outcome in self.outcomes]
        self._counted += [(pl.col("tick") >= 0, "entry")] * self.delayed
        self._most = max(2 * _FIRST_CUTS, 2**17 // max(len(groups), 2))  # cuts in one sum
        self.finest = self._most * (_SPLITS + _SEARCHES + 3)  # the cuts of a whole table
        self._scale = Sum(self._magnitudes, "the number of times in each power of ten", name="grid")
        reveals = (
            f"each group's {'entries, ' * self.delayed}events and censorings before each of up to "
            f"{self._most:,} times, which can be close enough to part one patient from the next"
        )
        self._count = Sum(self._at_cuts, reveals, name="events", times=_SPLITS + _SEARCHES + 1)
        self._report = Sum(self._at_times, "the same at round times", name="events")
        self.sums = [self._scale, self._count, self._report]
        self.search = replace(self._count, name="medians", times=_SEARCHES)

    def _magnitudes(self, shown: Arrays, rows: Rows) -> Arrays:
        return {"rows": magnitudes(rows.train[self._options.time].to_numpy())}

    def ticked(self, shown: Arrays, rows: Rows) -> pl.DataFrame:
        """Of each row that has a `weight`: its `place` among all, `ROW`, `UNIT`, `group`, `event`
        (of any cause), `cause`, `tick`, and the tick of its `entry`."""
        frame, clock, entry = rows.train, Clock(int(shown["power"])), self._options.entry
        ticks = clock.ticks(frame[self._options.time].to_numpy())
        entries = clock.ticks(frame[entry].to_numpy()) if entry else ticks * 0 - 1
        weights = np.ones(len(ticks))
        if self.weighting and under(WEIGHTING, shown):
            weights = self.weighting.weights(shown, frame)
        every = frame.select(ROW, UNIT).with_columns(
            place=np.arange(len(ticks)),
            group=self.groups.codes(frame),
            event=(frame[self._options.event] > 0).cast(pl.Int64),
            cause=frame[self._options.event],
            tick=ticks,
            entry=np.minimum(entries, np.maximum(ticks - 1, 0)),  # rounding must not empty a row
            weight=weights,
        )
        return every.filter(weights > 0)

    def _sorted_ticks(self, shown: Arrays, rows: Rows) -> list[Array]:
        layers = [frame := self.ticked(shown, rows)]
        if shown["clustered"]:  # a patient's earliest row, their latest, and one from anywhere
            ticks = frame["tick"].to_numpy()
            for order in (ticks, -ticks, ticks.astype(np.uint64) * GOLDEN):
                layers.append(frame[order.argsort()].unique([UNIT, "group", "event"], keep="first"))
        return [
            layer.filter(outcome, group=group)[time].sort().to_numpy()
            for layer, (outcome, time), group in product(
                layers, self._counted, range(len(self.groups))
            )
        ]

    def _before(self, cuts: Array, shown: Arrays, rows: Rows) -> Arrays:
        key = self, int(shown["power"]), bool(shown["clustered"])
        ticks = rows.remember(key, lambda: self._sorted_ticks(shown, rows))
        counts = np.array([np.searchsorted(each, cuts) for each in ticks], np.int32)
        return {"before": counts.reshape(-1, len(self._counted), len(self.groups), len(cuts))}

    def _at_cuts(self, shown: Arrays, rows: Rows) -> Arrays:
        within(shown["cuts"].size, self._most)
        return self._before(shown["cuts"], shown, rows)

    def around_times(self, shown: Arrays) -> Array:
        """The ticks at and just after the round times, and those that are `stated`."""
        within(shown["stated"].size, MOST_TIMES)
        clock = Clock(int(shown["power"]))
        ticks = clock.ticks(np.append(round_times(clock.power)[0], shown["stated"]))
        return np.union1d(ticks, ticks + 1)

    def _at_times(self, shown: Arrays, rows: Rows) -> Arrays:
        return self._before(self.around_times(shown), shown, rows)

    def _with(self, sum: Sum, table: LifeTable, cuts: Array) -> Sums[LifeTable]:
        return table.joined(cuts, (yield from sum(table.shown | {"cuts": cuts}))["before"])

    def _split(self, sum: Sum, table: LifeTable, wanted: Wanted, splits: int) -> Sums[LifeTable]:
        for step in range(splits + _SEARCHES):
            chosen = np.isin(np.arange(len(table.cuts) - 1), wanted(table))
            cuts = table.splitting(chosen, self._most // 2)
            if step < splits:
                cuts = np.union1d(cuts, table.splitting(table.mixture(), self._most - len(cuts)))
            if not len(cuts):
                break
            table = yield from self._with(sum, table, cuts)
        return table

    def run(
        self, wanted: Wanted, stated: Array, weighing: Arrays, *, clustered: bool
    ) -> Sums[LifeTable]:
        """The table, with the rows at each round or stated time parted from all others.

        The intervals that are `wanted` are narrowed to one tick, so that they give a time.
        """
        clock, end = Clock.spanning((yield from self._scale())["rows"])
        nobody = np.zeros(
            (4 if clustered else 1, len(self._counted), len(self.groups), 1), np.int32
        )
        table = LifeTable(clock, np.zeros(1, np.int64), nobody, self.delayed, weighing)
        first = np.arange(1, _FIRST_CUTS + 1) * end // _FIRST_CUTS
        table = yield from self._with(self._count, table, first)
        table = yield from self._split(self._count, table, wanted, _SPLITS)
        total = yield from self._report(shown := table.shown | {"stated": stated})
        return table.joined(self.around_times(shown), total["before"])

    def narrowed(self, table: LifeTable, wanted: Wanted) -> Sums[LifeTable]:
        """Narrows further intervals, which were not known to be wanted during `run`."""
        return self._split(self.search, table, wanted, 0)
