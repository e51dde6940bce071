"""How far a numeric target's tails reach, which settles where a fit clips its errors."""

import numpy as np

from ..method import Arrays, Method, Rows, Sum, Sums
from .magnitudes import Magnitudes
from .patients import row_weights
from .scaling import Spread
from .sums import NoisySum


class NoisyTail(NoisySum):
    def __init__(
        self, method: Method, share: float, target: str, limits: tuple[float, float]
    ) -> None:
        counts = Sum(self._counts, "the target's distances from its center, in bins", name="scale")
        super().__init__(method, share, counts, {"counts": 1})
        self.target, self.width = target, limits[1] - limits[0]

    def _counts(self, shown: Arrays, rows: Rows) -> Arrays:
        offsets = rows.train[self.target].to_numpy() - shown["center"]
        return {"counts": Magnitudes(self.width, 0).measure(offsets, row_weights(rows.train))}

    def run(self, spread: Spread) -> Sums[Spread]:
        sums, errors = yield from self.estimate({"center": np.array(spread.centers[0])})
        magnitudes = Magnitudes(self.width, spread.deviations[0])
        return spread._replace(tail=magnitudes.counted(sums["counts"], errors["counts"]))
