"""Gradient boosting from pooled histograms: Friedman, "Greedy Function Approximation" (2001).

A round grows one tree in `depth` sums. After each, the coordinator splits the most promising
leaves and asks for the histogram of each smaller child; the larger one's is the parent's less that
(Ke et al., "LightGBM", NeurIPS 2017). With several classes a leaf holds one value a class.
"""

from typing import TYPE_CHECKING, TypeVar

import numpy as np
import polars as pl

from ....core.arrays import Arrays, nested, under
from ...method import Array, Loop, Rows, Sum, Total
from ...method.sums import broadcast
from ...training.stopping import (
    check_stopping,
    ending,
    held_scores,
    progress_of,
    reviewed,
    stopped,
    went_back,
    with_best,
)
from ...training.supervised import Supervised
from .binning import SORTED
from .forest import BINNING, Bins, Forest
from .growth import GrowingTree
from .options import TreeOptions
from .splits import FixedPoint, Splitter

if TYPE_CHECKING:
    from .traversal import Walk

BARREN = 10  # boosting ends once this many trees in a row are pruned to their root
W = TypeVar("W", bound="Walk")
_ROOT = np.zeros(1, np.int64)
_SCORED_ROWS = 50_000  # about the most training rows behind a round's metrics
_GROUND = (*BINNING, "baseline", "usable", "rows", "target_center", "target_scale")


def _walk(trees: Supervised, kind: "type[W]", state: Arrays, rows: Rows, frame: pl.DataFrame) -> W:
    def start() -> W:
        rows.memo.pop(SORTED, None)
        return kind(trees, Bins(trees.features(), state), state, frame)

    ground = (state[name].tobytes() for name in _GROUND if name in state)
    walk = rows.remember((trees, kind, frame is rows.test, *ground), start)
    walk.follow(state)
    return walk


def walked_scores(trees: Supervised, state: Arrays, rows: Rows, stride: int = 1) -> Arrays:
    """The model's summed scores, from the outputs that boosting has left at the silo."""
    from .traversal import TrainingWalk, Walk

    sums = nested("train", _walk(trees, TrainingWalk, state, rows, rows.train).score(state, stride))
    return sums | held_scores(rows, lambda _, f: _walk(trees, Walk, state, rows, f).score(state))


def walked_rows(
    trees: Supervised, state: Arrays, rows: Rows, frame: pl.DataFrame
) -> tuple[Array, Array]:
    """The outputs that boosting has left for the training or held-out rows, and their labels."""
    from .traversal import TrainingWalk, Walk

    walk = _walk(trees, TrainingWalk if frame is rows.train else Walk, state, rows, frame)
    return walk.outputs, walk.labels


class Boost(Loop):
    """Grows the trees, a level a sum. The state's `asked` lists the next sum's leaves."""

    def __init__(
        self, trees: Supervised[TreeOptions], rounds: int, rate: float, min_leaf: int
    ) -> None:
        self.trees, self.options, self.columns = trees, trees.options, trees.features()
        self.rate, self.min_leaf, depth = rate, min_leaf, trees.options.depth
        reveals = (
            "for nodes of each tree, the number of rows and their summed errors in each bin of "
            "each feature, and the model's summed errors"
        )
        # It is exact: one histogram is subtracted from another, so both must be of the same silos.
        self.sum = Sum(self._histograms, reveals, name="boost", times=rounds * depth)
        self.sum.per_round, self.sum.progress = depth, progress_of
        check_stopping(trees, rounds)

    def begin(self, given: Arrays) -> Arrays:
        fresh = Forest.empty(Bins(self.columns, given), self.trees.width(given))
        fresh["importance"] = np.zeros(len(self.columns))
        return fresh | given | {"asked": _ROOT, "_barren": np.array(0)}

    def _histograms(self, state: Arrays, rows: Rows) -> Arrays:
        from .traversal import TrainingWalk

        train = _walk(self.trees, TrainingWalk, state, rows, rows.train)
        given = {"histograms": train.histograms(state)}
        if rows.step % self.options.depth == 0:
            stride = max(1, int(state["rows"]) // _SCORED_ROWS)
            given |= walked_scores(self.trees, state, rows, stride)
            given["squares"] = np.array(train.squares)
        return given

    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        age, level = divmod(step, self.options.depth)
        bins = Bins(self.columns, state)
        fixed = FixedPoint(int(state["rows"]), self.trees.agreed.silos)
        splitter = Splitter(bins, fixed, self.options.l2, self.min_leaf)
        histograms, tree = total["histograms"], GrowingTree(splitter, under("_tree", state))
        if level == 0:
            state = state | reviewed(self.trees, state, total, age)
            if stopped(state):
                return state
            curvature = max(fixed.curvatures(splitter.whole(histograms)).sum(), 1e-300)
            noise = self.options.pruning * float(total["squares"]) / curvature
            tree = GrowingTree.plant(splitter, histograms, self.options.leaves, noise)
        rng = np.random.default_rng([self.trees.training.seed, len(state["sizes"]), level])
        tree.weigh(state["asked"], histograms, rng)
        splits, asked = tree.split(self.options.depth - level)
        state = {name: array for name, array in state.items() if not name.startswith("_tree.")}
        state |= Forest(bins, state).with_splits(splits)
        if level + 1 < self.options.depth:
            return state | nested("_tree", tree.arrays) | {"asked": asked}
        steps, gains = tree.pruned()
        state |= Forest(bins, state).with_values(self.rate * steps)
        state["_barren"] = np.array(0 if gains.any() else state["_barren"] + 1)
        return state | {"asked": _ROOT, "importance": state["importance"] + gains}

    def finished(self, state: Arrays) -> bool:
        return stopped(state) or bool(state["_barren"] == BARREN)

    def end(self, state: Arrays) -> Arrays:
        """The forest with all that it stands on, and whether it ended `barren`."""
        barren = np.asarray(state["_barren"] == BARREN and not went_back(state))
        return broadcast(with_best(state)) | ending(state) | {"barren": barren}
