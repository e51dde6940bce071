"""Boosted trees as arrays, and the way of rows through them. It needs only NumPy.

    edges, edge_counts   the cut points of all numeric features, end to end, and how many each has
    baseline             the outputs before any tree
    splits               leaf, feature, bins that go left, whether missing values go left
    sets                 for each split on a category, its bins that go left, as bits
    sizes                the splits in each finished tree; any further ones are of a growing tree
    values               each finished tree's leaves

A tree starts as leaf 0. Its nth split keeps the left rows in their leaf and moves the rest to
leaf n. The arrays are small because they are broadcast with every sum.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ...cells.columns import Column
from ...method.rules import coarsened

BINNING = ("edges", "edge_counts", "merged")
GROWN = ("splits", "sets", "sizes", "values")
Divide = Callable[[Array, Array, Array], tuple[Array, Array]]


def binning(edges: Sequence[Array]) -> Arrays:
    """Each feature's cut points, as a forest's arrays hold them."""
    return {"edges": np.concatenate(edges), "edge_counts": np.array([*map(len, edges)])}


class Bins:
    """Each feature's bins: its levels or the spans between its edges, and last one for missing."""

    def __init__(self, columns: Sequence[Column], model: Arrays) -> None:
        self.columns, self._merged = columns, {"merged": model.get("merged", np.zeros((0, 3)))}
        # Among edges that are out of order, a row's bin would depend on the row before it.
        self.edges = [*map(np.sort, np.split(model["edges"], np.cumsum(model["edge_counts"])[:-1]))]
        levels = np.array([len(column.levels) for column in columns])
        self.is_category = levels > 0
        self.counts = np.where(self.is_category, levels, model["edge_counts"] + 1) + 1
        self.starts = np.cumsum(self.counts) - self.counts  # in a histogram of all features

    def of(self, frame: pl.DataFrame) -> Array:
        """The bin of each cell, with a row for each feature."""
        kind = np.uint8 if self.counts.max() <= 256 else np.uint16
        bins: Array = np.empty((len(self.columns), frame.height), kind)
        frame = coarsened(frame, self.columns, self._merged)
        for i, column in enumerate(self.columns):
            cells = frame[column.name]
            values = cells.fill_null(0).to_numpy()
            bins[i] = values if column.levels else self.edges[i].searchsorted(values, "right")
            if cells.has_nulls():
                bins[i, cells.is_null().to_numpy()] = self.counts[i] - 1
        return bins


@dataclass(frozen=True)
class Split:
    leaf: int
    feature: int
    left: Array  # for each of the feature's bins, whether it goes left


class Forest:
    def __init__(self, bins: Bins, arrays: Arrays) -> None:
        self.bins, self.arrays = bins, arrays
        self.trees = len(arrays["sizes"])
        self.starts = np.append(0, np.cumsum(arrays["sizes"], dtype=np.int64))

    @staticmethod
    def empty(bins: Bins, width: int) -> Arrays:
        most_levels = bins.counts[bins.is_category].max(initial=1)
        return {
            "splits": np.zeros((0, 4), np.int16),
            "sets": np.zeros((0, -(-most_levels // 8)), np.uint8),
            "sizes": np.zeros(0, np.int16),
            "values": np.zeros((0, width), np.float32),
        }

    def splits(self, tree: int, skip: int = 0) -> Iterator[Split]:
        """A tree's splits after the first `skip`. The one after the last is the growing tree."""
        start = self.starts[tree] + skip
        end = self.starts[tree + 1] if tree < self.trees else None
        splits, bins = self.arrays["splits"], self.bins
        place = np.count_nonzero(bins.is_category[splits[:start, 1]])
        for leaf, feature, cut, missing_left in splits[start:end].tolist():
            count = bins.counts[feature]
            if bins.is_category[feature]:
                left = np.unpackbits(self.arrays["sets"][place], count=count).view(bool)
                place += 1
            else:
                left = np.arange(count) < cut
                left[-1] = missing_left
            yield Split(leaf, feature, left)

    def values(self, tree: int) -> Array:
        first = self.starts[tree] + tree
        return np.asarray(self.arrays["values"][first : first + self.arrays["sizes"][tree] + 1])

    def with_splits(self, splits: Sequence[Split]) -> Arrays:
        """The arrays that change when the growing tree gains these splits."""
        rows = [(s.leaf, s.feature, s.left[:-1].sum(), s.left[-1]) for s in splits]
        of_categories = [s.left for s in splits if self.bins.is_category[s.feature]]
        bits = np.zeros((len(of_categories), 8 * self.arrays["sets"].shape[1]), bool)
        for row, left in zip(bits, of_categories, strict=True):
            row[: len(left)] = left
        return {
            "splits": np.vstack([self.arrays["splits"], np.array(rows, np.int16).reshape(-1, 4)]),
            "sets": np.vstack([self.arrays["sets"], np.packbits(bits, axis=1)]),
        }

    def with_values(self, values: Array) -> Arrays:
        """The arrays that change when the growing tree is finished with these leaves."""
        return {
            "sizes": np.append(self.arrays["sizes"], np.int16(len(values) - 1)),
            "values": np.vstack([self.arrays["values"], values.astype(np.float32)]),
        }

    def leaves(self, tree: int, cells: Array) -> list[Array]:
        """The rows in each of a tree's leaves."""
        leaves = [np.arange(cells.shape[1])]
        descend(leaves, self.splits(tree), cells, _divide)
        return leaves

    def continues(self, seen: Arrays) -> bool:
        """Whether each of these arrays is the start of the forest's own."""
        return all(np.array_equal(old, self.arrays[name][: len(old)]) for name, old in seen.items())

    def add(self, outputs: Array, cells: Array, trees: range) -> None:
        for tree in trees:
            for rows, value in zip(self.leaves(tree, cells), self.values(tree), strict=True):
                outputs[rows] += value

    def outputs(self, frame: pl.DataFrame) -> Array:
        outputs = np.tile(self.arrays["baseline"], (frame.height, 1))
        self.add(outputs, self.bins.of(frame), range(self.trees))
        return outputs


def _divide(rows: Array, cells: Array, left: Array) -> tuple[Array, Array]:
    goes_left = left.take(cells.take(rows), mode="clip")  # no state makes one row an error
    return rows.compress(goes_left), rows.compress(~goes_left)


def descend(leaves: list[Array], splits: Iterator[Split], cells: Array, divide: Divide) -> None:
    """Apply splits to `leaves`, which lists the rows in each leaf."""
    for split in splits:
        leaves[split.leaf], moved = divide(leaves[split.leaf], cells[split.feature], split.left)
        leaves.append(moved)
