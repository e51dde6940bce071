"""Pooled means and standard deviations."""

from collections.abc import Callable, Iterable

import numpy as np

from ...core.arrays import NO_ARRAYS, Array, Arrays
from ..method import Rows, Sum, Sums

Values = Callable[[Arrays, Rows], Iterable[Array]]


class Moments:
    """The pooled mean and deviation of each array that `values(shown, rows)` gives at a silo.

    Squares are summed about the pooled mean, in a second sum, so a large offset costs no accuracy.
    """

    def __init__(self, values: Values, of: str, name: str, exact: bool = True) -> None:
        self._values = values
        reveals = f"the sum and the sum of squares of {of}"
        self.sum = Sum(self._measure, reveals, name=name, times=2, exact=exact)

    def _measure(self, shown: Arrays, rows: Rows) -> Arrays:
        sums, sizes = [], []
        for i, values in enumerate(self._values(shown, rows)):
            offsets = values - shown["about"][i] if "about" in shown else None
            sums.append(values.sum() if offsets is None else offsets @ offsets)
            sizes.append(len(values))
        return {"sums": np.array(sums, np.float64), "sizes": np.array(sizes, np.int64)}

    def run(
        self, shown: Arrays = NO_ARRAYS, *, centered: bool = True, ddof: int = 0
    ) -> Sums[tuple[Array, Array]]:
        """Without `centered`, zeros take the means' place. What varies by rounding alone gets 0."""
        total = yield from self.sum(shown)
        means = total["sums"] / np.maximum(total["sizes"], 1)
        means = means if centered else np.zeros_like(means)
        total = yield from self.sum(shown | {"about": means})
        deviations = np.sqrt(total["sums"] / np.maximum(total["sizes"] - ddof, 1))
        return means, deviations * (deviations > 1e-13 * np.abs(means))
