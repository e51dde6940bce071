"""The Kaplan-Meier estimate, its band and its median, from counts by time.

Klein and Moeschberger, "Survival Analysis" (2nd ed., 2003), sections 4.2, 4.3 and 4.5.
"""

from typing import NamedTuple

import numpy as np

from ...method import Array

_Z = 1.959963984540054  # the normal quantile of a 95% band
_HALF = 0.5 + 1e-10  # a long product misses a half by rounding


class ProductLimit(NamedTuple):
    survival: Array
    ci_low: Array
    ci_high: Array

    def medians(self) -> list[int | None]:
        """Where the curve, and each edge of its band, first is a half or less."""
        banded = self.survival > 0
        reached = self.survival <= _HALF, *(banded & (edge <= _HALF) for edge in self[1:])
        return [int(below.argmax()) if below.any() else None for below in reached]


def product_limit(events: Array, at_risk: Array) -> ProductLimit:
    """The 95% band is from Greenwood's variance, on the log-log scale."""
    at_risk = np.maximum(at_risk, 1)
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):  # the band is nil at 0 and at 1
        variance = np.cumsum(events / at_risk / (at_risk - events))
        spread = np.exp(_Z * np.nan_to_num(np.sqrt(variance) / -np.log(survival)))
    return ProductLimit(survival, survival**spread, survival ** (1 / spread))
