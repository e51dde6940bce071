"""Trees whose splits are drawn without looking at the rows. Each level has one split."""

import numpy as np

from ...method import Array, Arrays
from .forest import Bins, Forest, Split

_FAIR_DRAWS = 3  # of each feature, by which its gains count in full


def drawn_features(gains: Array, draws: Array, size: int, rng: np.random.Generator) -> Array:
    """Half of the chances are equal, and half follow what each feature's earlier `draws` gained."""
    merit = np.sqrt(np.maximum(gains, 0) / np.maximum(draws, 1)) + 1e-300
    trust = min(0.5, draws.mean() / _FAIR_DRAWS)
    chances = (1 - trust) / len(merit) + trust * merit / merit.sum()
    # Systematic sampling, so that each is drawn about as often as its chance says.
    points = (rng.random() + np.arange(size)) / size
    return rng.permutation(np.cumsum(chances)[:-1].searchsorted(points))


def with_tree(bins: Bins, arrays: Arrays, features: Array, rng: np.random.Generator) -> Arrays:
    """With one more tree, of zero leaves. Bit i of a leaf's number is its side at level i."""
    splits = []
    for level, feature in enumerate(features):
        known = bins.counts[feature] - 1
        order = rng.permutation(known) if bins.is_category[feature] else np.arange(known)
        left = np.append(order <= rng.integers(max(known - 1, 1)), rng.random() < 0.5)
        splits += [Split(leaf, feature, left) for leaf in range(2**level)]
    forest, values = Forest(bins, arrays), np.zeros((len(splits) + 1, len(arrays["baseline"])))
    return arrays | forest.with_splits(splits) | forest.with_values(values)
