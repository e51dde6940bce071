"""The means, deviations and quartiles of Table 1, in the groups that are large enough.

Arrays have a value for each column of the table, and a last one for all rows.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ...cells.columns import Column
from ...disclosure.crosstab import Tally
from ...features.moments import Moments
from ...method import Abreast, Array, Arrays, Method, Rows, Sum, Sums
from . import quartiles
from .groups import Groups


class Measured(NamedTuple):
    means: Array
    deviations: Array
    brackets: Array  # of the quartiles


class Measures:
    def __init__(self, method: Method, columns: list[Column], groups: Groups) -> None:
        self.method, self.columns, self.groups = method, columns, groups
        numbers = [i for i, column in enumerate(columns) if not column.levels]
        of = "each number, in the groups that are large enough"
        self.moments = {i: Moments(partial(self._sorted, i), of, "measure") for i in numbers}
        below = "each number's rows below public cut points, in the same groups"
        self.cuts = {
            i: Sum(partial(self._below, i), below, name="measure", times=quartiles.SEARCHES)
            for i in numbers
        }
        self.abreast = Abreast({i: [self.moments[i].sum, self.cuts[i]] for i in numbers})

    def _sorted(self, i: int, shown: Arrays, rows: Rows) -> list[Array]:
        """The known values of each group that is cleared, and then of all rows."""

        def compute() -> list[Array]:
            codes = shown["shown_as"][self.groups.codes(rows.train)]
            values = rows.train[self.columns[i].name].to_numpy()
            known = ~np.isnan(values)
            chosen = [known & (codes == g) & ok for g, ok in enumerate(shown["cleared"][:-1])]
            return [np.sort(values.compress(among)) for among in (*chosen, known)]

        key = self, i, shown["shown_as"].tobytes(), shown["cleared"].tobytes()
        return rows.remember(key, compute)

    def _below(self, i: int, shown: Arrays, rows: Rows) -> dict[str, list[Array]]:
        groups = self._sorted(i, shown, rows)
        cuts = shown["cuts"].reshape(len(groups), len(quartiles.SHARES), quartiles.CUTS)
        return {"below": [g.searchsorted(c, "right") for g, c in zip(groups, cuts, strict=True)]}

    def _one(self, i: int, tally: Tally) -> Sums[Measured]:
        shown = {"shown_as": tally.shown_as, "cleared": tally.cleared[i]}
        known = with_overall(tally.counts[str(i)][0])
        means, deviations = yield from self.moments[i].run(shown, ddof=1)
        cuts = quartiles.first_cuts(means, deviations)
        for _ in range(quartiles.SEARCHES):
            total = yield from self.cuts[i](shown | {"cuts": cuts})
            brackets = quartiles.bracket(cuts, total["below"], known)
            cuts = quartiles.next_cuts(brackets, self.method.agreed.min_cell)
        return Measured(means, deviations, brackets)

    def run(self, tally: Tally) -> Sums[dict[int, Measured]]:
        return self.abreast.run({i: self._one(i, tally) for i in self.cuts if tally.measured[i]})


def with_overall(counts: Array) -> Array:
    return np.concatenate([counts, counts.sum(axis=-1, keepdims=True)], axis=-1)
