"""One silo's share of Gaussian noise, added before rounding to whole steps of a public grid.

Rounding after the noise is post-processing, so it adds nothing to the sensitivity. It also throws
away the low bits by which a floating-point sample can betray the value under it: Mironov, "On
Significance of the Least Significant Bits for Differential Privacy" (CCS 2012).
docs/differential-privacy.md shows why rounded shares add up to the Gaussian that is accounted for.
"""

import math
from dataclasses import dataclass
from os import urandom
from typing import Any

import numpy as np
from numpy.typing import NDArray

STEPS = 16  # of the grid, in one standard deviation of a share
_MARGIN = 1.0001  # for floating-point error in clipping rows and adding them up


def standard_normal(size: int) -> NDArray[np.float64]:
    """By inversion, from 52 random bits of the operating system for each value."""
    from scipy.special import ndtri

    bits = np.frombuffer(urandom(8 * size), np.uint64) >> np.uint64(12)
    return np.asarray(ndtri((bits + 0.5) * 2.0**-52))


@dataclass(frozen=True)
class Noise:
    """For a sum that one protected unit can move by at most 1, in L2 norm."""

    multiplier: float  # the standard deviation that any `shares` silos reach together
    shares: int

    @property
    def share(self) -> float:
        """The standard deviation that one silo adds."""
        return _MARGIN * self.multiplier / math.sqrt(self.shares)

    def deviation(self, silos: int) -> float:
        """Of the noise in a total over this many silos."""
        return self.share * math.sqrt(silos)

    def added(self, values: NDArray[Any]) -> NDArray[np.int64]:
        """At a silo: finite values with its share of the noise, in steps of the grid."""
        steps = np.asarray(values, np.float64) * (STEPS / self.share)
        whole = np.floor(steps)  # kept apart, so that a large value costs the noise no precision
        noise = STEPS * standard_normal(steps.size).reshape(steps.shape)
        return np.asarray(whole.astype(np.int64) + np.rint(steps - whole + noise).astype(np.int64))

    def read(self, total: NDArray[Any]) -> NDArray[np.float64]:
        """At the coordinator: a total of `added`, back in the units of the values."""
        return np.asarray(total * (self.share / STEPS), np.float64)
