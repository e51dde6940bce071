"""The times of a survival curve that are safe beside the table's other curves too."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ....core.arrays import nested, under
from ...cells.columns import ROW
from ...leverage.curves import Edges, StepAudit
from ...leverage.ladders import Ladder, Weights
from ...method import Array, Arrays, Method, Rows, Sums
from ...method.rules import Counts
from .life_table import LifeTable, Tabulation


class Times(NamedTuple):
    """The times at which one group's curve is published."""

    shown: Array  # in its table
    plotted: Array  # those, and more
    asked: Array  # those of them that are the grid's
    bare: bool  # whether its table has only rounded estimates
    rounded: bool  # and likewise its plot

    def among(self, kept: Array) -> "Times":
        shown, plotted, asked = (times[np.isin(times, kept)] for times in self[:3])
        return self._replace(shown=shown, plotted=plotted, asked=asked)


class SharedSteps:
    """Each group has a ladder of its rows as they leave or enter, and of each cause's events.

    Under weights it has them again, for each of the `Weights`. No weight at risk is shown, so of
    the rows that leave those have only the censored.
    """

    def __init__(self, method: Method, tabulation: Tabulation, causes: int) -> None:
        self._tabulation, self._causes = tabulation, range(1, max(causes, 1) + 1)
        self._weights = Weights(method)
        self._audit = StepAudit(self._ladders)
        self.sums = self._audit.sums

    def _ladders(self, shown: Arrays, rows: Rows) -> list[Ladder]:
        frame = self._tabulation.ticked(shown, rows)
        each, weighed = [], []
        for own in (frame.filter(group=group) for group in shown["groups"].tolist()):
            others = [(own, "entry")] * self._tabulation.delayed
            others += [(own.filter(cause=cause), "tick") for cause in self._causes]
            each += [(own, "tick"), *others]
            weighed += [(own.filter(event=0), "tick"), *others] * bool(self._weights.count)
        counted = [Ladder(part[ROW].to_numpy(), part[time].to_numpy()) for part, time in each]
        return counted + [
            Ladder(part[ROW].to_numpy(), part[time].to_numpy(), weights[part["place"].to_numpy()])
            for weights in self._weights.values(under("weights", shown), rows)
            for part, time in weighed
        ]

    def run(
        self, table: LifeTable, chosen: Mapping[int, Times], weighing: Arrays, counts: Counts
    ) -> Sums[dict[int, Times]]:
        ends = np.cumsum([len(own.plotted) for own in chosen.values()])
        ladders, wanted = [], []
        for own, numbers in zip(chosen.values(), np.split(np.arange(ends[-1]), ends), strict=False):
            ticks = table.clock.ticks(own.plotted)
            counted = (np.isin(own.plotted, own.shown) & (not own.bare)) | (not own.rounded)
            ladders += [Edges(ticks[counted], numbers[counted])] * (1 + table.delayed)
            ladders += [Edges(ticks + 1, numbers)] * len(self._causes)  # events at a time count
            wanted.append(np.isin(own.plotted, own.asked))
        ladders += [edges._replace(weighted=True) for edges in ladders] * self._weights.count
        shown = table.shown | nested("weights", weighing) | {"groups": np.array(list(chosen))}
        kept = yield from self._audit.run(shown, ladders, np.concatenate(wanted), counts)
        each = zip(chosen.items(), np.split(kept, ends), strict=False)
        return {group: own.among(own.plotted[flags]) for (group, own), flags in each}
