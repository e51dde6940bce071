"""The times at which a survival curve may be shown, so that no step tells of a few patients.

They follow from the rows and the grid of the table's first curve, and a later grid only picks
among them. So any number of grids reveal no more than this one set. It is found by splitting
follow-up again and again: at that grid's times, and then at round ones, if both parts are safe.

A reader has the group's rows and events and, at each time shown, the number at risk, the events
since the last, and the estimate, and likewise for each of any competing causes. No count that
follows from these may be of 1 to `min_cell` - 1 patients. Leaving a time out merges two steps, and
changes no estimate. Under weights, a step's effective number of patients is held to the same limit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ...method import Array
from .life_table import LifeTable, patients
from .round_times import FINE, round_times
from .weighted_table import WeightSums

# The least length of a step in which nothing happens, beside the other part of what was split.
# Shorter ones, or ones that end at a fine time, would close in on the next patient to leave.
_EMPTY = 1 / 4
_LEAD = 100  # by how many ranks the first grid's times go before all others
_TOO_COARSE = 8  # a curve gives up its counts if that lets it show over this many times more steps


class Showable(NamedTuple):
    counted: Array  # times that may have their numbers at risk and events, and exact estimates
    bare: Array  # those and more, for rounded estimates alone, which tell only of events

    def needs_bare(self) -> bool:
        """A few rows that are lost early can spoil almost every step that is counted."""
        return len(self.bare) > _TOO_COARSE * len(self.counted)


class _Passed(NamedTuple):
    """By layer of the life table and time, the rows that had left by then."""

    events_before: Array
    events: Array  # those at the time included
    censored_before: Array
    censored: Array
    censored_before_last_event: Array
    censored_before_next_event: Array
    # Likewise, those that were still to enter.
    waiting: Array
    waiting_at_last_event: Array
    waiting_at_next_event: Array

    def at(self, places: Array) -> "_Passed":
        return _Passed(*(counts[:, places] for counts in self))


def _passed(table: LifeTable, group: int, times: Array) -> _Passed:
    """At the start of follow-up, at each of the times, and at its end."""
    censored, events = table.layers[:, 0, group], table.layers[:, 1, group]
    before, after = (np.concatenate([[0], cuts, [-1]]) for cuts in table.around(times))
    last = np.maximum(np.searchsorted(events[0], events[0, after]) - 1, 0)
    following = np.searchsorted(events[0], events[0, after], "right") - 1
    cuts = before, after, last, following
    waiting = (table.waiting[:, group, c] for c in (before, last, following))
    return _Passed(*(events[:, c] for c in cuts[:2]), *(censored[:, c] for c in cuts), *waiting)


def _derivable(start: _Passed, end: _Passed, is_rest: Array, censored: int) -> list[Array]:
    """A step's events, its censored rows, and what else can be had from its two ends.

    The rest of follow-up, after the last time shown, has no estimate at its end.
    """
    events = end.events - start.events
    # The number at risk falls only after a time, while the events include those at it.
    first_events, last_events = start.events - start.events_before, end.events - end.events_before
    lost = end.censored_before - start.censored_before
    fewer_at_risk = end.events_before - start.events_before + lost
    # With no censoring among a step's events, its fall gives the number at risk at the first of
    # them. That parts the rows before, among and after those events.
    unbroken = end.censored_before_last_event[0] == start.censored_before_next_event[0]
    early = start.censored_before_next_event - start.censored_before
    parts = [early, early + first_events, lost - early, last_events, events - last_events]
    entries = start.waiting - start.waiting_at_next_event, start.waiting_at_next_event - end.waiting
    parts += [
        some * (end.waiting_at_last_event == start.waiting_at_next_event)[0] for some in entries
    ]
    return [
        *(events, end.censored - start.censored, lost, fewer_at_risk),
        # Entries show only net of the censored rows, unless those are none or all that there are.
        (start.waiting - end.waiting) * np.isin(lost[0], (0, censored)),
        (lost + first_events) * is_rest,
        *(part * (unbroken & (events[0] > 0) & ~is_rest) for part in parts),
    ]


def _split(
    times: Array,
    ranks: Array,
    chosen: Array,
    counts: Callable[[Array, Array], list[Array]],
    min_cell: int,
    uneven: Callable[[Array, Array], Array],
) -> Array:
    """Which times end a step, given those `chosen` already, of which are the first and the last.

    `counts(starts, ends)` tells of the steps between these places: first their events, and then
    their censored rows or anything else. None may be small, and no step `uneven`.
    """
    chosen, free = chosen.copy(), np.flatnonzero(~chosen)
    while len(free):
        ends = np.flatnonzero(chosen)
        step = ends.searchsorted(free)
        start, end = ends[step - 1], ends[step]
        sides = np.array([counts(start, free), counts(free, end)])  # side, count, layer, time
        lengths = np.array([times[free] - times[start], times[end] - times[free]])
        small = (sides[:, :, 0] > 0) & (patients(np.moveaxis(sides, 2, 0)) < min_cell)
        narrow = (lengths < _EMPTY * lengths[::-1]) | (ranks[free] % _LEAD >= FINE)
        narrow &= ~sides[:, :2, 0].any(axis=1)
        narrow[1] &= end < len(times) - 1  # the rest of follow-up may be empty
        narrow |= [uneven(start, free), uneven(free, end)]
        safe = np.flatnonzero(~small.any(axis=(0, 1)) & ~narrow.any(axis=0))
        safe = safe[np.lexsort((np.abs(lengths[0] - lengths[1])[safe], ranks[free[safe]]))]
        parted, best = np.unique(step[safe], return_index=True)
        chosen[free[safe[best]]] = True
        free = free[np.isin(step, parted) & ~chosen[free]]
    return chosen


def showable(
    table: LifeTable, group: int, stated: Array, min_cell: int, summed: WeightSums | None
) -> Showable:
    """The `stated` times are tried first."""
    rounds, own = round_times(table.clock.power)
    times = np.union1d(rounds, stated)
    ranks = np.full(len(times), FINE)
    ranks[times.searchsorted(rounds)] = own
    ranks[times.searchsorted(stated)] -= _LEAD
    if min_cell <= 1:
        return Showable(*[times[table.at_risk_at(group, times) > 0]] * 2)
    gone = table.layers[:, :2, group].sum(axis=1)
    at_risk = gone[:, -1:] - gone - table.waiting[:, group]
    followed = patients(at_risk[:, table.interval(times)]) >= min_cell
    times, ranks = times[followed], np.pad(ranks[followed], 1)
    passed = _passed(table, group, times)
    causes = table.causes[:, :, group, np.concatenate([[0], table.around(times)[1], [-1]])]
    ticks = np.concatenate([[0], table.clock.ticks(times) + 1, [np.iinfo(np.int64).max]])
    times = np.concatenate([[0], times, [times.max(initial=0)]])
    last = len(times) - 1

    def by_cause(starts: Array, ends: Array) -> Array:
        return np.asarray(causes[..., ends] - causes[..., starts]).swapaxes(0, 1)

    def all_counts(starts: Array, ends: Array) -> list[Array]:
        whole = _derivable(passed.at(starts), passed.at(ends), ends == last, passed.censored[0, -1])
        return [*whole, *by_cause(starts, ends)]

    def events(starts: Array, ends: Array) -> list[Array]:
        """Where the end is counted, the events at that very time may be known too."""
        before = np.where(counted[ends], passed.events_before[:, ends], passed.events[:, ends])
        whole = [then - passed.events[:, starts] for then in (passed.events[:, ends], before)]
        return [*whole, *by_cause(starts, ends)]

    def uneven(outcomes: slice, starts: Array, ends: Array) -> Array:
        if summed is None:
            return np.zeros(len(starts), bool)
        sizes = summed.effective(group, ticks[starts], ticks[ends])[outcomes]
        return np.asarray((sizes < min_cell - 1e-6).any(axis=0))

    ends = np.isin(np.arange(last + 1), (0, last))
    counted = _split(times, ranks, ends, all_counts, min_cell, partial(uneven, slice(None)))
    bare = _split(times, ranks, counted, events, min_cell, partial(uneven, slice(1, None)))
    return Showable(times[counted][1:-1], times[bare][1:-1])
