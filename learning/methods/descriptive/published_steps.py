"""The times at which a survival curve may be shown, so that no step tells of a few patients.

A reader has the group's rows and events and, at each time shown, the number at risk, the events
since the last, and the estimate. No count that follows from these may be 1 to `min_cell` - 1.
Leaving a time out merges two steps, and changes no estimate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...method import Agreement, Array
from .life_table import LifeTable


class _Passed(NamedTuple):
    """For each time, the rows that had left by then."""

    events_before: Array
    events: Array  # those at the time included
    censored_before: Array
    censored: Array
    censored_before_last_event: Array
    censored_before_next_event: Array

    def at(self, place: int | slice) -> "_Passed":
        return _Passed(*(counts[place] for counts in self))


def _passed(table: LifeTable, group: int, times: Array) -> _Passed:
    """At the start of follow-up, at each of the times, and at its end."""
    censored, events = table.before[:, group]
    before, after = (np.concatenate([[0], cuts, [-1]]) for cuts in table.around(times))
    last = np.maximum(np.searchsorted(events, events[after]) - 1, 0)
    following = np.searchsorted(events, events[after], "right") - 1
    by_event = censored[last], censored[following]
    return _Passed(events[before], events[after], censored[before], censored[after], *by_event)


@dataclass(frozen=True)
class _Steps:
    """Steps from several times to one, or each from its own time to the next."""

    start: _Passed
    end: _Passed

    @property
    def events(self) -> Array:
        return np.asarray(self.end.events - self.start.events)

    @property
    def censored(self) -> Array:
        return np.asarray(self.end.censored - self.start.censored)

    @property
    def coarseness(self) -> Array:
        return np.asarray((self.events + self.censored) ** 2.0)

    def safe(self, agreed: Agreement, *, estimated: bool = True) -> Array:
        start, end = self.start, self.end
        # The number at risk falls only after a time, while the events include those at it.
        first_events = start.events - start.events_before
        lost = end.censored_before - start.censored_before
        fewer_at_risk = end.events_before - start.events_before + lost
        counts = [self.events, self.censored, lost, fewer_at_risk]
        if estimated:
            # With no censoring among a step's events, its fall gives the number at risk at the
            # first of them. That parts the rows before, among and after those events.
            unbroken = end.censored_before_last_event == start.censored_before_next_event
            early = start.censored_before_next_event - start.censored_before
            last_events = end.events - end.events_before
            parts = early, early + first_events, lost - early, last_events
            counts += [
                part * unbroken * (self.events > 0) for part in (*parts, self.events - last_events)
            ]
        else:
            counts.append(lost + first_events)
        return np.asarray(~agreed.small(np.array(np.broadcast_arrays(*counts))).any(axis=0))


def publishable(
    table: LifeTable, group: int, times: Array, agreed: Agreement, *, counted: bool = True
) -> Array:
    """Which of these times to show. Each of them must have enough rows at risk.

    That is all of them if it is safe. Otherwise it is the safe choice with the finest steps, and
    with the last time if that can be had. A curve that is not `counted` shows only rounded
    estimates, which tell of its events and not of its censored rows.
    """
    passed, last = _passed(table, group, times), len(times)
    if not counted:
        passed = _Passed(passed.events, passed.events, *[0 * passed.events] * 4)
    rest = _Steps(passed.at(slice(-1)), passed.at(-1))  # from a time to the end of follow-up
    may_end = rest.safe(agreed, estimated=False)
    neighbours = _Steps(passed.at(slice(last)), passed.at(slice(1, -1)))
    if may_end[last] and neighbours.safe(agreed).all():
        return times

    # A shortest path. Empty steps are not taken: a run of them would date the rows on each side.
    costs, previous = np.zeros(last + 1), np.zeros(last + 1, np.int64)
    for end in range(1, last + 1):
        steps = _Steps(passed.at(slice(end)), passed.at(end))
        allowed = steps.safe(agreed) & ((steps.coarseness > 0) | (end == last))
        totals = np.where(allowed, costs[:end] + steps.coarseness, np.inf)
        previous[end], costs[end] = totals.argmin(), totals.min()
    totals = np.where(may_end, costs + rest.coarseness, np.inf)
    end = last if np.isfinite(totals[last]) else int(totals.argmin())
    chosen = []
    while end:
        chosen.append(end - 1)
        end = int(previous[end])
    return times[chosen[::-1]]
