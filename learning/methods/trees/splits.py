"""The best split of a leaf, from its pooled histogram.

Gains and leaf values are those of Chen and Guestrin, "XGBoost" (KDD 2016), equations 5 and 7, with
their learnt direction for missing values. Categories are put in the order of their values first,
after Fisher, "On Grouping for Maximum Homogeneity" (JASA 1958).
"""

import numpy as np

from ....core.arrays import Array
from .forest import Bins

_TURNS = 2.0  # the scale of a chi-squared value's tail


class FixedPoint:
    """A row as two integers an output, so that sums are exact and the same however rows are dealt.

    The first is its error. The second is its curvature, above `shift` bits that count the row.
    The scales are the finest at which a silo that held every row would stay within its share of
    the ring.
    """

    def __init__(self, rows: int, silos: int) -> None:
        self.shift = rows.bit_length()
        room = 62 - (silos - 1).bit_length() - self.shift  # the bits of one row's word
        self.largest = 2.0**room
        # No standardised value exceeds the root of the number of rows.
        error_bits = min(28, room - 2 - self.shift // 2)
        self.scales = (2.0**error_bits, 2.0 ** min(22, room - self.shift))

    def errors(self, words: Array) -> Array:
        return words[..., 0::2] / self.scales[0]

    def curvatures(self, words: Array) -> Array:
        return (words[..., 1::2] >> self.shift) / self.scales[1]

    def rows(self, words: Array) -> Array:
        return words[..., 1] & ((1 << self.shift) - 1)


class Splitter:
    def __init__(self, bins: Bins, fixed: FixedPoint, l2: float, min_leaf: int) -> None:
        self.bins, self.fixed, self.min_leaf = bins, fixed, min_leaf
        self.l2 = max(l2, 1e-12)
        self.feature = np.repeat(np.arange(len(bins.counts)), bins.counts)  # of each place
        self.missing = bins.starts + bins.counts - 1
        self.categories = np.flatnonzero(bins.is_category[self.feature])

    def whole(self, histograms: Array) -> Array:
        """The words of all rows in each histogram."""
        return np.asarray(histograms[:, : self.bins.counts[0]].sum(axis=1))

    def steps(self, words: Array) -> Array:
        """Newton's step for the rows that these words sum."""
        return np.asarray(-self.fixed.errors(words) / (self.fixed.curvatures(words) + self.l2))

    def _worth(self, words: Array) -> Array:
        errors = self.fixed.errors(words)
        worth: Array = (errors * errors / (self.fixed.curvatures(words) + self.l2)).sum(axis=-1)
        return worth

    def gain(self, left: Array, whole: Array) -> Array:
        """Twice the fall in the loss, or minus infinity if a side would have too few rows."""
        right = whole - left
        smaller = np.minimum(self.fixed.rows(left), self.fixed.rows(right))
        gain = self._worth(left) + self._worth(right) - self._worth(whole)
        return np.where(smaller >= self.min_leaf, gain, -np.inf)

    def _luck(self, histograms: Array) -> Array:
        """Roughly the gain that each feature's best split would show if the errors were noise.

        That is the largest of many chi-squared values, as in Lunde et al., "An Information
        Criterion for Automatic Gradient Tree Boosting" (2020). Sorting a category's levels
        captures 2/pi of their spread.
        """
        held = np.add.reduceat(self.fixed.rows(histograms) > 0, self.bins.starts, axis=1)
        cuts, outputs = np.maximum(held - 1, 1), histograms.shape[-1] // 2
        search = np.where(self.bins.is_category, 2 / np.pi * (cuts - 1), 0.7 * np.log(cuts))
        return np.asarray(max(outputs - 1, 1) + search + np.log(len(self.bins.counts)))

    def _order(self, histograms: Array) -> Array:
        """The places of each histogram, with every category's in the order of their steps."""
        order = np.tile(np.arange(histograms.shape[1]), (len(histograms), 1))
        words, feature = histograms[:, self.categories], self.feature[self.categories]
        steps = self.steps(words)
        # With several classes, a category is ordered by the one in which its levels differ most.
        _, firsts, which = np.unique(feature, return_index=True, return_inverse=True)
        spread = np.add.reduceat(-steps * self.fixed.errors(words), firsts, axis=1)
        keys = np.take_along_axis(steps, spread.argmax(axis=2)[:, which, None], axis=2)[..., 0]
        ranks = np.lexsort((keys, np.broadcast_to(feature, keys.shape)))
        order[:, self.categories] = self.categories[ranks]
        return order

    def best(
        self, histograms: Array, noise: float, rng: np.random.Generator
    ) -> tuple[Array, Array, Array]:
        """For each histogram: the best gain less `noise` times its luck, the feature, and which
        of that feature's bins go left.

        Features that chance cannot tell apart take turns, or a fruitless tree would only recur.
        """
        bins, each = self.bins, np.arange(len(histograms))
        order = self._order(histograms) if len(self.categories) else None
        ordered = histograms if order is None else histograms[each[:, None], order]
        whole = self.whole(histograms)[:, None]
        # Every feature's bins add up to the whole, so one running sum serves all. It may wrap.
        left = ordered.cumsum(axis=1) - self.feature[:, None] * whole
        gains = self.gain(left, whole)
        missing_left = np.zeros(gains.shape, bool)
        gaps = (self.fixed.rows(histograms[:, self.missing]) > 0).any(axis=0) & ~bins.is_category
        places = np.setdiff1d(np.flatnonzero(gaps[self.feature]), self.missing, assume_unique=True)
        if len(places):
            missing = histograms[:, self.missing[self.feature[places]]]
            other = self.gain(left[:, places] + missing, whole)
            missing_left[:, places] = other > gains[:, places]
            gains[:, places] = np.maximum(other, gains[:, places])
        gains -= noise * self._luck(histograms)[:, self.feature]
        turns = _TURNS * noise * rng.gumbel(size=(len(histograms), len(bins.counts)))
        chosen = (gains + turns[:, self.feature]).argmax(axis=1)
        sides = np.zeros((len(histograms), bins.counts.max()), bool)
        for i, place in enumerate(chosen):
            start, count = bins.starts[self.feature[place]], bins.counts[self.feature[place]]
            side, rows = sides[i, :count], self.fixed.rows(histograms[i, start : start + count])
            before = np.arange(start, place + 1) if order is None else order[i, start : place + 1]
            side[before - start] = True
            side[-1] |= missing_left[i, place]
            # Levels and missing values that no row here has will follow the larger side.
            unseen = rows == 0
            unseen[:-1] &= bins.is_category[self.feature[place]]
            side[unseen] = 2 * rows[side].sum() >= rows.sum()
        return gains[each, chosen], self.feature[chosen], sides
