"""The sums behind Table 1. Each clears what the next may hold, so counts come before values.

Arrays have a column for each group as it is shown, and those of numbers a last one for all rows.
"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays
from ..cells.columns import Column
from ..method.sums import Phase, Rows
from ..methods.descriptive import quartiles
from .suppression import cover

if TYPE_CHECKING:
    from ..methods.descriptive.describe import Describe


class Tabulate(Phase):
    """Leaves `shown_as` (each group's column), `cleared` (by feature and column) and the counts."""

    name = "tabulate"
    exact = True
    steps = steps_per_round = 2
    reveals = "the rows in each level, and those missing, by group"

    def __init__(self, method: "Describe") -> None:
        self.method, self.groups, self.columns = method, method.groups, method.described

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        codes = self.groups.codes(rows.train)
        cells = [rows.train[column.name] for column in self.columns]
        if state["step"] == 0:
            known = [codes[values.is_not_null().to_numpy()] for values in cells]
            counts = np.array([np.bincount(c, None, len(self.groups)) for c in [*known, codes]])
            flags = {
                "holders": np.column_stack([counts, counts.sum(axis=1)]) > 0,
                "capped": np.minimum(counts, self.method.agreed.min_cell),
                "many_valued": [((values != 0) & (values != 1)).any() for values in cells],
                "fractional": [(values % 1 != 0).any() for values in cells],
            }
            return {name: np.array(flag, np.int64) for name, flag in flags.items()}, local
        codes, width = state["shown_as"][codes], int(state["shown_as"].max()) + 1
        sums = {"sizes": np.bincount(codes, None, width)}
        for i in np.flatnonzero(state["cleared"][:, -1]):
            height = len(self.method.levels(state, int(i)))
            values = cells[i] * 0 if self.method.is_measure(state, int(i)) else cells[i]
            places = values.fill_null(height).to_numpy().astype(np.int64) * width + codes
            sums[f"counts.{i}"] = np.bincount(places, None, (height + 1) * width).reshape(-1, width)
        return sums, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        if state["step"] == 1:
            return state | {f"_{name}": sums for name, sums in total.items() if name != "silos"}
        agreed, holders, capped = self.method.agreed, total["holders"], total["capped"]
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
        return state | {
            "shown_as": shown_as,
            "cleared": cleared,
            "enough": capped[:-1].sum(axis=1) >= agreed.min_cell,
            "zero_one": total["many_valued"] == 0,
            "_whole": total["fractional"] == 0,
        }


class Measure(Phase):
    """Leaves `mean.i`, `_deviation.i` and `_brackets.i` for each feature i that is a measure."""

    name = "measure"
    exact = True
    steps = steps_per_round = 2 + quartiles.SEARCHES
    reveals = (
        "each number's sum, sum of squares and rows below public cut points, in the groups that "
        "are large enough"
    )

    def __init__(self, method: "Describe") -> None:
        self.method = method

    def _asked(self, state: Arrays) -> Iterator[tuple[int, Column]]:
        for i, column in enumerate(self.method.described):
            gridded = bool(self.method.analysis.features[column.name].grid)
            cleared = state["cleared"][i, -1] and state["enough"][i]
            if cleared and self.method.is_measure(state, i) and not (gridded and state["step"] > 2):
                yield i, column

    def finished(self, state: Arrays) -> bool:
        return not any(self._asked(state))

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        sums = {}
        for i, column in self._asked(state):
            key = (self.name, i, state["shown_as"].tobytes(), state["cleared"][i].tobytes())
            parts = rows.remember(key, partial(self._sorted, state, i, rows.train, column))
            sums[str(i)] = np.array([self._summed(state, i, g, p) for g, p in enumerate(parts)])
        return sums, local

    def _sorted(self, state: Arrays, i: int, frame: pl.DataFrame, column: Column) -> list[Array]:
        """The known values of each group that is cleared, and then of all rows."""
        codes = state["shown_as"][self.method.groups.codes(frame)]
        values = frame[column.name].to_numpy()
        known = ~np.isnan(values)
        *by_group, _ = state["cleared"][i]
        chosen = [known & (codes == g) & cleared for g, cleared in enumerate(by_group)]
        return [np.sort(values.compress(rows)) for rows in (*chosen, known)]

    def _summed(self, state: Arrays, i: int, group: int, values: Array) -> Array:
        if state["step"] == 0:
            return np.asarray(values.sum())
        if state["step"] == 1:
            return np.asarray(((values - state[f"mean.{i}"][group]) ** 2).sum())
        return np.asarray(np.searchsorted(values, state[f"cuts.{i}"][group], "right"))

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        found = {}
        for i, column in self._asked(state):
            sums, known = total[str(i)], self.method.known(state, i)
            grid = self.method.analysis.features[column.name].grid
            if state["step"] == 0:
                found[f"mean.{i}"] = sums / np.maximum(known, 1)
            elif state["step"] == 1:
                means, deviations = state[f"mean.{i}"], np.sqrt(sums / np.maximum(known - 1, 1))
                found[f"_deviation.{i}"] = deviations * (deviations > 1e-13 * np.abs(means))
                found[f"cuts.{i}"] = quartiles.first_cuts(means, found[f"_deviation.{i}"], grid)
            else:
                brackets = quartiles.bracket(state[f"cuts.{i}"], sums, known)
                found[f"_brackets.{i}"] = brackets
                found[f"cuts.{i}"] = quartiles.next_cuts(brackets, self.method.agreed.min_cell)
        return state | found
