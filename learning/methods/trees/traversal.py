"""A silo's rows on their way through a growing forest.

All of it follows from the broadcast state. It is kept between sums only for speed, and is worked
out afresh whenever the state is not a continuation of what was seen before.
"""

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ...training.supervised import Supervised
from . import kernels
from .forest import GROWN, Bins, Forest, descend
from .splits import FixedPoint


class Walk:
    """Keeps the rows' `outputs` under the finished trees, and `leaves` in the growing one."""

    def __init__(self, method: Supervised, bins: Bins, state: Arrays, frame: pl.DataFrame) -> None:
        self.method, self.bins = method, bins
        self.cells, self.labels = bins.of(frame), method.labels(state, frame)
        self._restart(state)

    def _restart(self, state: Arrays) -> None:
        self.outputs = np.tile(state["baseline"], (len(self.labels), 1))
        self.trees = 0
        self.seen: Arrays = {}
        self._plant()

    def _plant(self) -> None:
        self.leaves: list[Array] = [np.arange(len(self.labels), dtype=np.uint32)]

    def follow(self, state: Arrays) -> None:
        forest = Forest(self.bins, state)
        if not forest.continues(self.seen):
            self._restart(state)
        while True:
            splits = forest.splits(self.trees, skip=len(self.leaves) - 1)
            descend(self.leaves, splits, self.cells, kernels.divide)
            if self.trees == forest.trees:
                break
            for rows, value in zip(self.leaves, forest.values(self.trees), strict=True):
                kernels.add_leaf(self.outputs, rows, value.astype(np.float64))
            self.trees += 1
            self._plant()
        self.seen = {name: state[name].copy() for name in GROWN}

    def score(self, state: Arrays, stride: int = 1) -> Arrays:
        return self.method.score_outputs(state, self.outputs[::stride], self.labels[::stride])


class TrainingWalk(Walk):
    def __init__(self, method: Supervised, bins: Bins, state: Arrays, frame: pl.DataFrame) -> None:
        super().__init__(method, bins, state, frame)
        self.by_row = self.cells.T.copy()
        self.by_row[:, ~state["usable"]] = 0  # so nothing of these features leaves
        self.words = np.empty((frame.height, 2 * method.width(state)), np.int64)

    def _plant(self) -> None:
        super()._plant()
        self.squares: float | None = None  # of the errors, once `words` holds those

    def histograms(self, state: Arrays) -> Array:
        """For each leaf that is asked for, the rows' words summed by feature and bin."""
        if self.squares is None:
            fixed = FixedPoint(int(state["rows"]), self.method.agreed.silos)
            squared_loss = self.method.task == "regression"
            errors = self.method.errors(self.outputs, self.labels)
            self.squares = kernels.encode(
                self.words, errors, squared_loss, fixed.scales, fixed.shift, fixed.largest
            )
        shape = (len(state["asked"]), self.bins.counts.sum(), self.words.shape[1])
        histograms, starts = np.zeros(shape, np.int64), self.bins.starts.astype(np.uint64)
        for histogram, leaf in zip(histograms, state["asked"], strict=True):
            kernels.tally(histogram, self.leaves[leaf], self.by_row, starts, self.words)
        return histograms
