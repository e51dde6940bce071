"""The mean of values whose size is not known beforehand, from one noisy histogram.

Clipping a skewed value biases its mean, and its public bound is often far too wide to scale the
noise by. So patients are counted at points that double, and where to stop is settled afterwards.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.arrays import Array
from .histogram import FALL, STANDS_OUT, Tail, linear_binning, thinning_out
from .intervals import Estimate

_BELOW, _BEYOND = 36, 12  # points on either side of the reach
_LIKELY = 0.1  # patients expected at a point past the reach, from which it is allowed for
# By ratio. Squares grow so fast that a bold guess at their tail would be mostly noise.
_FALL = {2: FALL, 4: 0.7}
# In standard deviations. The lower end is the best of several tries, and so needs more.
_LOWER, _UPPER = 3.1, 2.0


class Counted(NamedTuple):
    """Signed points, the patients estimated at each, and the variance of that estimate."""

    points: Array
    counts: Array
    variances: Array

    def total(self, values: Array) -> tuple[float, float]:
        """The sum over patients of a value for each point, and its standard deviation."""
        return float(self.counts @ values), float(np.sqrt(self.variances @ values**2))

    def least_squares(self) -> float:
        """The least that the sum of the values' squares can be."""
        # Dividing a value between two points that double adds up to an eighth to its square.
        capped = (self.total(np.minimum(self.points**2, cap**2)) for cap in self.points)
        return max(total * 8 / 9 - _LOWER * noise for total, noise in capped)

    def bound(self, least: float, noise: float) -> float:
        """Where to clip the values, if each unit of the bound adds `noise` to their sum."""

        def squared_error(bound: float) -> float:
            bias, doubt = self.total(self.points - np.clip(self.points, -bound, bound))
            return max(0.0, bias**2 - doubt**2) + (noise * bound) ** 2

        return min((least * 2 ** (step / 2) for step in range(24)), key=squared_error)


@dataclass(frozen=True)
class Magnitudes:
    reach: float | Array  # the most that a value is expected to be
    usual: float | Array  # a guess at its size, for when noise hides every patient
    ratio: int = 2  # of one point to the last: 4 suits squares
    whole: bool = False  # whether the reach is so short that each point up to it is worth its noise

    @property
    def _steps(self) -> Array:
        return np.asarray(self.ratio ** np.arange(-_BELOW, _BEYOND + 1.0))

    def measure(self, values: Array, weights: Array) -> Array:
        """At a silo: the patients at each point, for positive values and for negative ones."""
        grid = np.concatenate([-self._steps[::-1], [0], self._steps])
        counts = linear_binning(np.nan_to_num(values / self.reach), grid, weights)[:-1, 0]
        return np.array([counts[len(self._steps) + 1 :], counts[len(self._steps) - 1 :: -1]])

    def _tails(self, counts: Array, error: float) -> list[Tail]:
        # A chance count past the reach would do most harm, so one there must stand out further.
        least = error * (STANDS_OUT + (self._steps > 1))
        seen = counts > least
        # Patients may be spread over three points, of which none stands out alone.
        runs = counts[:, :-2] + counts[:, 1:-1] + counts[:, 2:] > least[2:] * 3**0.5
        seen[:, 1:-1] |= runs & ~seen[:, :-2]
        seen[:, _BELOW] |= self.whole
        guess = int(np.searchsorted(self._steps[:_BELOW], self.usual / self.reach))
        fallback = min(guess, max(np.flatnonzero(seen.any(axis=0)), default=guess))
        lasts = [max(np.flatnonzero(side), default=fallback) for side in seen]
        errors = np.full(len(self._steps), error)
        return [
            thinning_out(side, errors, int(last), _FALL[self.ratio])
            for side, last in zip(counts, lasts, strict=True)
        ]

    def counted(self, counts: Array, error: float) -> Counted:
        """The patients at each point, estimated from the noisy total of `measure`."""
        tails, points = self._tails(counts, error), self.reach * self._steps
        return Counted(
            np.concatenate([points, -points]),
            np.concatenate([tail.counts for tail in tails]),
            np.concatenate([tail.variances for tail in tails]),
        )

    def total(self, counts: Array, error: float, further: int = 0) -> Estimate:
        """The total of values that are never negative, with its interval.

        The interval does not rest on how the tail thins out. Its lower end counts the smaller
        values alone, and its upper end is from the plain noisy total, which has no bias, of every
        point up to the reach and of any that the tail runs into, and `further` ones past those.
        """
        (tail,), points = self._tails(counts[:1], error), self.reach * self._steps
        last = max([_BELOW, *np.flatnonzero(tail.counts > _LIKELY) + further])
        points, kept = points[: last + 1], slice(last + 1)
        totals, noises = np.cumsum(counts[0, kept] * points), error * np.sqrt(np.cumsum(points**2))
        found = Estimate.around(
            *Counted(points, tail.counts[kept], tail.variances[kept]).total(points)
        )
        low = max(0.0, float((totals - _LOWER * noises).max()))
        high = max(float(totals[-1] + _UPPER * noises[-1]), found.high, low)
        value = max(found.value, 0.0)
        return Estimate(value, min(low, value), high)
