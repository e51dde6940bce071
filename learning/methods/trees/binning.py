"""The bins of numeric features, from pooled quantiles."""

from functools import partial
from itertools import pairwise

import numpy as np

from ...method import Abreast, Array, Arrays, Method, Rows, Sum, Sums
from .forest import binning

SORTED = "sorted features"  # in a silo's memo

_POWERS = 2.0 ** np.arange(-126, 128)
_FIRST_GRID = np.concatenate([-_POWERS[::-1], _POWERS])
_SEARCHES = 7
_FINER = 4  # a grid's cells hold at most 1/4 of a bin, unless their rows share one value


class Quantiles:
    """Cut points that put about as many rows in each bin.

    Silos count their rows between powers of two, and then again wherever the coordinator has
    divided a crowded cell. So no range is assumed, and an outlier's cell is never narrowed.
    """

    def __init__(self, method: Method, bins: int) -> None:
        self.columns, self.features = method.features(), method.analysis.features
        self.bins, self.fewest = bins, max(method.agreed.min_cell, 1)
        reveals = "the number of rows between cut points of each numeric feature"
        self.counts = {
            i: Sum(partial(_between, column.name), reveals, name="quantiles", times=_SEARCHES)
            for i, column in enumerate(self.columns)
            if not column.levels and not self.features[column.name].grid
        }
        self.abreast = Abreast({i: [sum] for i, sum in self.counts.items()})

    def run(self, usable: Array) -> Sums[Arrays]:
        """A forest's `edges` and `edge_counts`."""
        searches = {i: self._search(sum) for i, sum in self.counts.items() if usable[i]}
        found = yield from self.abreast.run(searches)
        stated = (np.array(self.features[column.name].grid, np.float64) for column in self.columns)
        return binning([found.get(i, grid) for i, grid in enumerate(stated)])

    def _search(self, between: Sum) -> Sums[Array]:
        grid = _FIRST_GRID
        for left in reversed(range(_SEARCHES)):
            counts = (yield from between({"grid": grid}))["rows"]
            if not left or (finer := self._refined(grid, counts)) is None:
                break
            grid = finer
        return self._edges(grid, counts)

    def _share(self, counts: Array) -> float:
        """The rows in a bin, given that a value with more than that fills just one."""
        falling = np.sort(counts[counts > 0])[::-1]
        if len(falling) <= self.bins:
            return self.fewest
        rest = np.cumsum(falling[::-1])[::-1][: self.bins]
        return max(float(np.min(rest / np.arange(self.bins, 0, -1))), self.fewest)

    def _refined(self, grid: Array, counts: Array) -> Array | None:
        inner = counts[1:-1]  # cell j lies from grid[j] up to grid[j + 1]
        crowded = np.flatnonzero(inner >= max(self._share(counts) / _FINER, 2 * self.fewest))
        if not len(crowded):
            return None
        pieces = np.maximum(2.0 * _FINER * self.bins * inner[crowded] / counts.sum(), 8)
        cuts = [
            np.linspace(grid[j], grid[j + 1], int(n), endpoint=False)
            for j, n in zip(crowded, np.minimum(pieces, np.maximum(inner[crowded], 8)), strict=True)
        ]
        return np.unique(np.concatenate([grid[(counts[:-1] > 0) | (counts[1:] > 0)], *cuts]))

    def _edges(self, grid: Array, counts: Array) -> Array:
        share, held, left, edges = self._share(counts), 0, int(counts.sum()), []
        sizes = counts.tolist()
        for cell, following in pairwise(np.flatnonzero(counts).tolist()):
            held, left = held + sizes[cell], left - sizes[cell]
            if held >= share and left >= self.fewest:
                edges.append((grid[cell] + grid[following - 1]) / 2)
                held = 0
        return np.array(edges[: self.bins - 1], np.float64)


def _between(name: str, shown: Arrays, rows: Rows) -> Arrays:
    ordered: Arrays = rows.remember(SORTED, dict)
    if name not in ordered:
        ordered[name] = np.sort(rows.train[name].drop_nulls().to_numpy())
    below = ordered[name].searchsorted(shown["grid"])
    return {"rows": np.diff(below, prepend=0, append=len(ordered[name])).astype(np.int32)}
