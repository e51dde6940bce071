"""The life table's sums of weights, which take the place of its counts in the estimates."""

from typing import NamedTuple

import numpy as np
import polars as pl

from ....core.arrays import within
from ...cells.columns import UNIT
from ...method import Array, Arrays, Rows, Sum, Sums
from .life_table import LifeTable, Risks, Tabulation
from .product_limit import share


class WeightSums(NamedTuple):
    """By outcome, group and tick: the weights of rows with an earlier one, and their squares."""

    ticks: Array
    weights: Array
    squares: Array

    def effective(self, group: int, starts: Array, ends: Array) -> Array:
        """By outcome, Kish's number of patients from some ticks up to others; infinite for none."""
        first, last = (self.ticks.searchsorted(ticks) for ticks in (starts, ends))
        weights, squares = (sums[:, group, last] - sums[:, group, first] for sums in self[1:])
        return np.where(squares > 0, share(weights**2, squares), np.inf)


def _before(frame: pl.DataFrame, column: str, values: str, cuts: Array) -> Array:
    places = cuts.searchsorted(frame[column].to_numpy(), "right")
    return np.bincount(places, frame[values].to_numpy(), len(cuts) + 1).cumsum(dtype=np.float64)


class WeightedTable:
    def __init__(self, tabulation: Tabulation) -> None:
        self._tabulation = tabulation
        reveals = (
            "each group's summed weights: of its events and its rows at risk in each of those "
            "intervals, and of those who leave between round times"
        )
        self.sum = Sum(self._weights, reveals, name="events")

    def _of_group(self, rows: pl.DataFrame, starts: Array, ticks: Array) -> Arrays:
        # A patient's rows are no cover for each other, so each counts against all of theirs.
        whose = pl.col("weight").sum().over(UNIT, "event")
        rows = rows.with_columns(square=pl.col("weight") * whose)
        each = [rows.filter(outcome) for outcome in self._tabulation.outcomes]
        entered, left = (_before(rows, name, "weight", starts)[:-1] for name in ("entry", "tick"))
        return {
            "at_risk": (entered - left)[None],
            "events": np.diff([_before(part, "tick", "weight", starts) for part in each[1:]]),
            "weights": np.array([_before(part, "tick", "weight", ticks) for part in each]),
            "squares": np.array([_before(part, "tick", "square", ticks) for part in each]),
        }

    def _ends(self, shown: Arrays) -> Array:
        """The ticks at which a step can begin or end."""
        ticks = self._tabulation.around_times(shown)
        return np.union1d(0, ticks[np.isin(ticks - 1, ticks)])

    def _weights(self, shown: Arrays, rows: Rows) -> Arrays:
        tabulation, starts = self._tabulation, shown["starts"]
        within(starts.size, tabulation.finest)
        frame, ticks = tabulation.ticked(shown, rows), self._ends(shown)[shown["needed"]]
        groups = range(len(tabulation.groups))
        sums = [self._of_group(frame.filter(group=g), starts, ticks) for g in groups]
        return {name: np.stack([own[name] for own in sums], axis=1) for name in sums[0]}

    def run(self, table: LifeTable, stated: Array) -> Sums[tuple[Risks, WeightSums]]:
        counted = table.risks()
        shown = table.shown | {"starts": counted.starts, "stated": stated}
        ticks, left = self._ends(shown), table.before.sum(axis=(0, 1))
        before = left[np.minimum(table.cuts.searchsorted(ticks), len(left) - 1)]
        needed = np.diff(before, append=left[-1]) > 0  # any other has the sums of the next
        total = yield from self.sum(shown | {"needed": needed})
        risks = counted.weighted(total["events"], total["at_risk"][0])
        return risks, WeightSums(ticks[needed], total["weights"], total["squares"])
