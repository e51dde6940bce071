"""One tree while it grows at the coordinator: the most promising leaves first, then pruning."""

import numpy as np

from ....core.arrays import Array, Arrays
from .forest import Split
from .splits import Splitter


class GrowingTree:
    """Its `arrays` are plain state, and are replaced rather than written to.

    By leaf: its rows' summed `words`, its `histogram`, and its best split (`offer`, `feature`,
    `left`). By split, numbered as its new leaf: `parent`, `used` feature, `gain` and `profit`.
    """

    def __init__(self, splitter: Splitter, arrays: Arrays) -> None:
        self.splitter, self.arrays = splitter, dict(arrays)

    @classmethod
    def plant(cls, splitter: Splitter, root: Array, leaves: int, noise: float) -> "GrowingTree":
        """`noise` is the gain that chance gives a split with one degree of freedom."""
        arrays = {"words": splitter.whole(root), "noise": np.array(noise)}
        arrays |= {"siblings": np.zeros((0, 2), np.int64), "offer": np.full(leaves, -np.inf)}
        arrays |= {"left": np.zeros((leaves, splitter.bins.counts.max()), bool)}
        arrays |= {name: np.zeros(leaves, np.int64) for name in ("feature", "parent", "used")}
        return cls(splitter, arrays | {name: np.zeros(leaves) for name in ("gain", "profit")})

    def _set(self, leaves: list[int] | int, **values: Array | float) -> None:
        for name, value in values.items():
            self.arrays[name] = self.arrays[name].copy()
            self.arrays[name][leaves] = value

    def weigh(self, asked: Array, histograms: Array, rng: np.random.Generator) -> None:
        """Find the best split of the leaves that were asked for, and of their siblings."""
        tree, known = self.arrays, dict(zip(asked.tolist(), histograms, strict=True))
        for (parent, larger), smaller in zip(tree["siblings"].tolist(), histograms, strict=False):
            known[larger] = tree[f"histogram.{parent}"] - smaller
        if known:
            stacked = np.stack(list(known.values()))
            offer, feature, left = self.splitter.best(stacked, float(tree["noise"]), rng)
            self._set(list(known), offer=offer, feature=feature, left=left)
            tree |= {f"histogram.{leaf}": histogram for leaf, histogram in known.items()}

    def split(self, levels: int) -> tuple[list[Split], Array]:
        """New splits, and the leaves to ask for next. Room is left for each of the `levels`."""
        tree, splitter = self.arrays, self.splitter
        bins, rows, words = splitter.bins, splitter.fixed.rows, list(tree["words"])
        room = len(tree["offer"]) - len(words)
        best = np.argsort(-tree["offer"], kind="stable")[: -(-room // levels)]
        best = best[tree["offer"][best] > -np.inf]
        splits, asked, siblings = [], [], []
        for leaf in best.tolist():
            feature, new = tree["feature"][leaf], len(words)
            start, count = bins.starts[feature], bins.counts[feature]
            splits.append(Split(leaf, feature, tree["left"][leaf, :count]))
            left = tree[f"histogram.{leaf}"][start : start + count][splits[-1].left].sum(axis=0)
            gain = splitter.gain(left, words[leaf])
            self._set(new, parent=leaf, used=feature, gain=gain, profit=tree["offer"][leaf])
            words.append(words[leaf] - left)
            words[leaf] = left
            smaller, larger = (leaf, new) if rows(left) <= rows(words[new]) else (new, leaf)
            if rows(words[larger]) >= 2 * splitter.min_leaf and room > len(best):
                asked.append(smaller)
                siblings.append((leaf, larger))
        self._set(best.tolist(), offer=-np.inf)
        tree |= {"words": np.array(words), "siblings": np.array(siblings, np.int64).reshape(-1, 2)}
        return splits, np.array(asked, np.int64)

    def pruned(self) -> tuple[Array, Array]:
        """Each leaf's step and each feature's gain, without the branches that chance explains.

        A branch is judged whole, as in CART, so a split that only opens the way to an interaction
        survives. A pruned branch's leaves stay, since silos have their rows there, and share one
        value.
        """
        tree, words = self.arrays, self.arrays["words"]
        leaves = np.arange(len(words))
        merged, gains = words.copy(), tree["gain"][leaves]
        branch, worth = leaves.copy(), np.zeros(len(words))
        for new in leaves[:0:-1]:
            parent = tree["parent"][new]
            branch[branch == new] = parent
            worth[parent] = max(worth[parent] + worth[new] + tree["profit"][new], 0)
            if worth[parent] == 0:
                inside = branch == parent
                merged[inside] = words[inside].sum(axis=0)
                gains[inside & (leaves != parent)] = 0
        by_feature = np.bincount(tree["used"][leaves], gains, len(self.splitter.bins.counts))
        return self.splitter.steps(merged), by_feature
