"""Boosting with random splits and noisy Newton steps in the leaves.

Maddock et al., "Federated Boosted Decision Trees with Differential Privacy" (CCS 2022). No split is
chosen from the rows, so the privacy all goes to the leaves, and a batch of trees takes one sum.
The constants trade bias against noise; scores change little when any is halved or doubled.
"""

import math

import numpy as np

from ...method import Array, Arrays, Rows, Sums, Total
from ...noisy.fit import NoisyFit
from ...noisy.patients import finite, norms, row_weights
from ...noisy.scaling import Spread
from .forest import BINNING, GROWN, Bins, Forest
from .random_splits import drawn_features, with_tree
from .trees import Trees

_BATCH, _RATE = 8, 0.2  # the most trees in a round, and the greatest rate at which that many agree
_SHRINK = 3.0  # standard deviations of noise that are added to a leaf's curvature
_LONGEST_STEP = 2.0  # in log odds
_BURN_IN = 0.7  # the model is the mean of the forests after this share of the rounds
# By task: the weight of a row's curvatures beside its errors, and the greatest norm of the two.
# A class's curvature is small wherever its error is large, so it takes no room from that.
_VECTORS = {"binary": (3.3, 1.0), "multiclass": (2.0, 2**0.5), "regression": (0.3, 1.09**0.5)}


class NoisyBoost(NoisyFit):
    """The last batch of the forest that is shown has leaves of zero. A sum finds their values."""

    reveals = "the patients' summed errors in the leaves of trees whose splits are random"
    rounds, steps = 20, 1

    def __init__(self, trees: Trees, share: float) -> None:
        super().__init__(trees, share)
        self.trees, self.columns, self.task = trees, trees.features(), trees.task
        self.rate = trees.training.learning_rate or _RATE
        self.batch = min(_BATCH, int(_BATCH * (_RATE / self.rate)))
        self.deepest = min(trees.options.depth, int(math.log2(trees.options.leaves)))
        trees.check_forest(self.sum.times * self.batch * 2**self.deepest * trees.width({}))
        self.weight, longest = _VECTORS[self.task]
        self.unit = longest * math.sqrt(self.batch)  # a row is in one leaf of each tree

    def run(self, model: Arrays, patients: float, spread: Spread) -> Sums[Arrays]:
        width = self.trees.width(model)
        whole = self.sum.error / math.sqrt(self.sum.times)  # as if all of the cost went to one sum
        signal = patients / whole
        depth = min(max(1, round(math.log(signal / 50, 4))), self.deepest)
        clip = 1.0
        if self.task == "regression":
            scale = float(model["target_scale"])
            clip = spread.residual_bound((signal / 1000) ** 0.2 * scale, whole) / scale
        none = np.zeros(len(self.columns))
        fresh = Forest.empty(Bins(self.columns, model), width)
        fresh |= {"baseline": np.zeros(width), "importance": none, "_gains": none, "_draws": none}
        fixed = {"clip": np.array(clip), "_depth": np.array(depth), "_patients": np.array(patients)}
        return self(self._planted(fresh | model | fixed))

    def _planted(self, state: Arrays) -> Arrays:
        rng = np.random.default_rng([self.trees.training.seed, len(state["sizes"])])
        bins, size = Bins(self.columns, state), self.batch * int(state["_depth"])
        drawn = drawn_features(state["_gains"], state["_draws"], size, rng).reshape(self.batch, -1)
        for features in drawn:
            state = with_tree(bins, state, features, rng)
        return state | {"_drawn": drawn}

    def _walked(self, forest: Forest, rows: Rows) -> tuple[Array, Array]:
        """The rows' bins and outputs. The last sum's are built on, if the forest has only grown."""
        state, done = forest.arrays, max(forest.trees - self.batch, 0)
        key = (self, *(state[name].tobytes() for name in BINNING if name in state))
        cells = rows.remember(key, lambda: forest.bins.of(rows.train))
        first, seen, outputs = rows.memo.pop((key, "outputs"), (0, {}, None))
        if not first or not forest.continues(seen):
            first, outputs = 0, np.zeros((rows.train.height, len(state["baseline"])))
        forest.add(outputs, cells, range(first, done))
        seen = {name: state[name].copy() for name in GROWN}
        seen["values"] = seen["values"][: forest.starts[done] + done]
        rows.memo[key, "outputs"] = done, seen, outputs
        return cells, outputs + state["baseline"]

    def measure(self, state: Arrays, rows: Rows) -> Arrays:
        forest = Forest(Bins(self.columns, state), state)
        cells, outputs = self._walked(forest, rows)
        errors = self.trees.errors(outputs, self.trees.labels(state, rows.train)) / state["clip"]
        means = self.trees.means(outputs)
        curvatures = np.ones_like(means) if self.task == "regression" else means * (1 - means)
        vectors = finite(np.hstack([np.clip(errors, -1, 1), self.weight * curvatures]))
        weights = rows.remember((self, "weights"), lambda: row_weights(rows.train))
        lengths = np.maximum(norms(vectors) * math.sqrt(self.batch), self.unit)
        vectors *= (weights / lengths)[:, None]
        leaves = (forest.leaves(tree, cells) for tree in range(forest.trees)[-self.batch :])
        sums = [[vectors.take(leaf, axis=0).sum(axis=0) for leaf in tree] for tree in leaves]
        return {"gradient": np.array(sums)}

    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        sums, errors = self.sum.read(state, total)
        # By tree, leaf and output.
        slopes, curvatures = np.split(sums["gradient"] * self.unit, 2, axis=2)
        slopes, curvatures = slopes * state["clip"], curvatures / self.weight
        noise = errors["gradient"] * self.unit * float(state["clip"])
        shrink, (_, leaves, width) = _SHRINK * noise + self.trees.options.l2, slopes.shape
        # Every tree holds the step that is common to all rows, so that one is taken apart, once.
        slope, curvature = (each.sum(axis=1).mean(axis=0) for each in (slopes, curvatures))
        damping = shrink * math.sqrt(leaves / self.batch)
        common = self._step(slope, np.maximum(curvature, 0) + damping)
        curvatures = np.maximum(curvatures, 0)
        slopes -= slope * curvatures / (curvatures.sum(axis=1, keepdims=True) + 1e-300)
        steps = self._step(slopes, curvatures + shrink)
        sizes = curvatures.sum(axis=2) * state["_patients"] / max(curvature.sum(), 1e-9)
        steps[sizes < self.trees.agreed.min_cell] = 0
        values = state["values"].copy()
        found = self.rate * steps + common / self.batch
        values[-self.batch * leaves :] = found.reshape(-1, width)
        state = state | {"values": values} | _credited(state, slopes, curvatures, noise, shrink)
        return self._planted(state) if step + 1 < self.sum.times else state

    def _step(self, slopes: Array, curvatures: Array) -> Array:
        steps, width = -slopes / curvatures, slopes.shape[-1]
        if self.task != "regression":  # Friedman, "Greedy Function Approximation", equation 32
            steps = steps.clip(-_LONGEST_STEP, _LONGEST_STEP) * max(width - 1, 1) / width
        return np.asarray(steps)

    def end(self, state: Arrays) -> Arrays:
        rounds, values = self.sum.times, state["values"].copy()
        kept = np.minimum(1, np.arange(rounds, 0, -1) / (rounds - int(_BURN_IN * rounds)))
        kept = kept.repeat(self.batch * 2 ** int(state["_depth"]))
        values[-len(kept) :] *= kept[:, None]
        importance = state["importance"] + np.maximum(state["_gains"], 0)
        return self._model(state) | {"values": values, "importance": importance}


def _credited(
    state: Arrays, slopes: Array, curvatures: Array, noise: float, shrink: float
) -> Arrays:
    """What each feature's splits have gained, less what noise alone would give."""
    gains, draws, leaves = state["_gains"].copy(), state["_draws"].copy(), slopes.shape[1]
    for level, features in enumerate(state["_drawn"].T):
        sides = np.eye(2)[np.arange(leaves) >> level & 1].T
        squares = (sides @ slopes) ** 2 - noise**2 * leaves / 2
        np.add.at(gains, features, (squares / (sides @ curvatures + shrink)).sum(axis=(1, 2)))
        np.add.at(draws, features, 1)
    return {"_gains": gains, "_draws": draws}
