"""What trees need before the first one: a baseline, and pooled quantiles."""

from itertools import pairwise

import numpy as np

from ....core.arrays import Array, Arrays, nested, under
from ....core.errors import CosiloError
from ...method.sums import Phase, Rows
from ...training.supervised import Supervised

MAX_ROWS = 30_000_000
SORTED = "sorted features"  # in a silo's memo

_POWERS = 2.0 ** np.arange(-126, 128)
_FIRST_GRID = np.concatenate([-_POWERS[::-1], _POWERS])
_FINER = 4  # a grid's cells hold at most 1/4 of a bin, unless their rows share one value


class Survey(Phase):
    """Leaves `baseline`, and the center and scale of a numeric target."""

    name = "survey"
    steps = steps_per_round = 2
    exact = True
    reveals = "the target's class sizes, or mean and spread"

    def __init__(self, method: Supervised) -> None:
        self.method = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        method, train = self.method, rows.train
        if state["step"] == 1:
            offsets = train[method.target].to_numpy() - state["target_center"]
            return {"squares": np.array(offsets @ offsets)}, local
        if method.task == "regression":
            return {"target": np.array(train[method.target].to_numpy().sum())}, local
        labels = method.labels(state, train).astype(np.int64)
        return {"target": np.bincount(labels, minlength=max(method.width(state), 2))}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        method, rows = self.method, state["rows"]
        if state["step"] == 1:
            return state | {"target_scale": np.array(np.sqrt(total["squares"] / rows) or 1.0)}
        if rows > MAX_ROWS:
            raise CosiloError(f"Trees take at most {MAX_ROWS:,} rows; narrow [where].")
        if method.task == "regression":
            found = {"baseline": np.zeros(1), "target_center": np.array(total["target"] / rows)}
        else:
            logs = np.log(np.maximum(total["target"], 0.5) / rows)
            found = {"baseline": np.diff(logs) if method.task == "binary" else logs}
        return found | state  # a warm start keeps its own baseline

    def finished(self, state: Arrays) -> bool:
        needs_scale = self.method.task == "regression" and "target_scale" not in state
        return bool(state["step"] == 1 and not needs_scale)


class Quantiles(Phase):
    """Leaves `edges` and `edge_counts`: cut points that put about as many rows in each bin.

    Silos count their rows between powers of two, and then again wherever the coordinator has
    divided a crowded cell. So no range is assumed, and an outlier's cell is never narrowed.
    """

    name = "quantiles"
    steps = steps_per_round = 7
    exact = True
    reveals = "the number of rows between cut points of each numeric feature"

    def __init__(self, method: Supervised, bins: int) -> None:
        self.columns, self.features = method.features(), method.analysis.features
        self.bins, self.fewest = bins, max(method.agreed.min_cell, 1)

    def begin(self, state: Arrays) -> Arrays:
        if "edges" in state:
            return state
        for i, column in enumerate(self.columns):
            grid = self.features[column.name].grid
            state = state | {f"_edges.{i}": np.array(grid, np.float64)}
            if state["usable"][i] and not column.levels and not grid:
                state[f"grid.{i}"] = _FIRST_GRID
        return state

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        ordered: Arrays = rows.remember(SORTED, dict)
        counts = {}
        for i, grid in under("grid", state).items():
            name = self.columns[int(i)].name
            if name not in ordered:
                ordered[name] = np.sort(rows.train[name].drop_nulls().to_numpy())
            below = ordered[name].searchsorted(grid)
            counts[i] = np.diff(below, prepend=0, append=len(ordered[name])).astype(np.int32)
        return counts, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        grids, edges = {}, {}
        for i, grid in under("grid", state).items():
            finer = self._refined(grid, total[i]) if state["step"] + 1 < self.steps else None
            if finer is None:
                edges[i] = self._edges(grid, total[i])
            else:
                grids[i] = finer
        rest = {name: array for name, array in state.items() if not name.startswith("grid.")}
        return rest | nested("grid", grids) | nested("_edges", edges)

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

    def finished(self, state: Arrays) -> bool:
        return not under("grid", state)

    def end(self, state: Arrays) -> Arrays:
        if "edges" in state:
            return state
        edges = [state[f"_edges.{i}"] for i in range(len(self.columns))]
        rest = {name: array for name, array in state.items() if not name.startswith("_edges.")}
        counts = np.array([len(cuts) for cuts in edges])
        return rest | {"edges": np.concatenate(edges), "edge_counts": counts}
