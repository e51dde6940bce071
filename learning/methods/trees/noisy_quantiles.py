"""The bins of numeric features, from noisy histograms."""

import numpy as np

from ...method import Array, Arrays, Method, Rows, Sum, Sums
from ...noisy.bounds import Bounds
from ...noisy.patients import finite, row_weights
from ...noisy.sums import NoisySum
from .forest import binning

_CELLS, _SEARCHES = 10, 3
_MOST_BINS = 32  # cuts are drawn at random, so finer ones gain nothing
# The share of the patients below each point of a grid. Cells are narrower in the tails.
_SHARES = (1 - np.cos(np.linspace(0, np.pi, _CELLS + 1))) / 2


class NoisyQuantiles(NoisySum):
    """Bounds are often far wider than the data, so each grid is the last one's quantiles."""

    def __init__(self, method: Method, share: float, bounds: Bounds, bins: int) -> None:
        self.columns, self.features = method.features(), method.analysis.features
        self.limits = {
            column.name: bounds.limits[column.name]
            for column in self.columns
            if not column.levels and not self.features[column.name].grid
        }
        self.bins = min(bins, _MOST_BINS)
        reveals = "the number of patients between cut points of each numeric feature"
        between = Sum(self._between, reveals, name="quantiles", times=_SEARCHES)
        super().__init__(method, share, between, {str(i): 1 for i in range(len(self.limits))})

    def _between(self, shown: Arrays, rows: Rows) -> Arrays:
        weights, counts = row_weights(rows.train), {}
        for i, name in enumerate(self.limits):
            values, inner = rows.train[name].to_numpy(), np.sort(finite(shown["grids"][i, 1:-1]))
            known = weights * ~np.isnan(values)
            counts[str(i)] = np.bincount(inner.searchsorted(values, "right"), known, len(inner) + 1)
        return counts

    def run(self) -> Sums[Arrays]:
        """A forest's `edges` and `edge_counts`."""
        grids = np.array([np.linspace(*limits, _CELLS + 1) for limits in self.limits.values()])
        for left in reversed(range(self.times if self.limits else 0)):
            sums, errors = yield from self.estimate({"grids": grids})
            shares = _SHARES if left else np.arange(1, self.bins) / self.bins
            grids = np.array(
                [_quantiles(g, sums[str(i)], errors[str(i)], shares) for i, g in enumerate(grids)]
            )
        cuts = dict(zip(self.limits, grids, strict=True))
        edges = [np.unique(cuts.get(c.name, self.features[c.name].grid)) for c in self.columns]
        return binning(edges)


def _quantiles(grid: Array, counts: Array, error: float, shares: Array) -> Array:
    """Where noise hides every count, the grid stays about as it is."""
    held = np.maximum(counts - error, 0) + 3 * error * np.diff(_SHARES)
    return np.asarray(np.interp(shares, np.append(0, np.cumsum(held)) / held.sum(), grid))
