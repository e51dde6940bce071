"""Gradient boosting from pooled histograms: Friedman, "Greedy Function Approximation" (2001).

A round grows one tree in `depth` sums. After each, the coordinator splits the most promising
leaves and asks for the histogram of each smaller child; the larger one's is the parent's less that
(Ke et al., "LightGBM", NeurIPS 2017). With several classes a leaf holds one value a class.
"""

from typing import TYPE_CHECKING

import numpy as np

from ....core.arrays import Arrays, nested, under
from ...disclosure.counts import has_test
from ...evaluation.predictor import Evaluate
from ...method.sums import Phase, Rows
from ...training.review import progress_of, reviewed
from ...training.stopping import stopped, with_best
from .binning import SORTED
from .forest import Bins, Forest
from .growth import GrowingTree
from .splits import FixedPoint, Splitter

if TYPE_CHECKING:
    from .traversal import TrainingWalk, Walk
    from .trees import Trees

BARREN = 10  # boosting ends once this many trees in a row are pruned to their root
_ROOT = np.zeros(1, np.int64)
_SCORED_ROWS = 50_000  # about the most training rows behind a round's metrics
_GROUND = ("edges", "edge_counts", "baseline", "usable", "rows", "target_center", "target_scale")


def _walks(trees: "Trees", state: Arrays, rows: Rows) -> "tuple[TrainingWalk, Walk]":
    from .traversal import TrainingWalk, Walk

    def start() -> tuple[TrainingWalk, Walk]:
        rows.memo.pop(SORTED, None)
        bins = Bins(trees.features(), state)
        return TrainingWalk(trees, bins, state, rows.train), Walk(trees, bins, state, rows.test)

    return rows.remember(("walks", *(state[n].tobytes() for n in _GROUND if n in state)), start)


def _scores(trees: "Trees", state: Arrays, rows: Rows, stride: int = 1) -> Arrays:
    train, test = _walks(trees, state, rows)
    train.follow(state)
    sums = nested("train", train.score(state, stride))
    if has_test(state, trees.agreed):
        test.follow(state)
        sums |= nested("test", test.score(state))
    return sums


class EvaluateTrees(Evaluate):
    """`Evaluate`, from the outputs that boosting has left at the silo."""

    def __init__(self, trees: "Trees") -> None:
        super().__init__(trees, exact=True)
        self.trees = trees

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        return {f"_{name}": sums for name, sums in _scores(self.trees, state, rows).items()}, local


class Boost(Phase):
    """`asked` lists the leaves whose histograms the next sum holds."""

    name = "boost"
    trains = True
    exact = True  # one histogram is subtracted from another, so both must be of the same silos
    reveals = (
        "for nodes of each tree, the number of rows and their summed errors in each bin of each "
        "feature, and the model's summed errors"
    )

    def __init__(self, trees: "Trees") -> None:
        self.trees, self.options, self.columns = trees, trees.options, trees.features()
        self.steps_per_round = self.options.depth
        self.steps = trees.rounds * self.steps_per_round

    def begin(self, state: Arrays) -> Arrays:
        bins, width = Bins(self.columns, state), self.trees.width(state)
        self.trees.check_size(int(bins.counts.sum()), width)
        fresh = Forest.empty(bins, width) | {"importance": np.zeros(len(self.columns))}
        return fresh | state | {"asked": _ROOT, "_barren": np.array(0)}

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        train, _ = _walks(self.trees, state, rows)
        train.follow(state)
        given = {"histograms": train.histograms(state)}
        if state["step"] % self.steps_per_round == 0:
            stride = max(1, int(state["rows"]) // _SCORED_ROWS)
            given |= _scores(self.trees, state, rows, stride) | {"squares": np.array(train.squares)}
        return given, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        age, level = divmod(int(state["step"]), self.steps_per_round)
        bins = Bins(self.columns, state)
        fixed = FixedPoint(int(state["rows"]), self.trees.agreed.silos)
        splitter = Splitter(bins, fixed, self.options.l2, self.trees.min_leaf)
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
        splits, asked = tree.split(self.steps_per_round - level)
        state = {name: array for name, array in state.items() if not name.startswith("_tree.")}
        state |= Forest(bins, state).with_splits(splits)
        if level + 1 < self.steps_per_round:
            return state | nested("_tree", tree.arrays) | {"asked": asked}
        steps, gains = tree.pruned()
        state |= Forest(bins, state).with_values(self.trees.learning_rate * steps)
        state["_barren"] = np.array(0 if gains.any() else state["_barren"] + 1)
        return state | {"asked": _ROOT, "importance": state["importance"] + gains}

    def finished(self, state: Arrays) -> bool:
        return stopped(state) or bool(state["_barren"] == BARREN)

    def end(self, state: Arrays) -> Arrays:
        return with_best(state) if self.finished(state) else state

    def progress(self, state: Arrays) -> dict[str, float]:
        return progress_of(state)
