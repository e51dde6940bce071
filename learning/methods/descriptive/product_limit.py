"""The Kaplan-Meier estimate, its band and its median, from counts by time.

Klein and Moeschberger, "Survival Analysis" (2nd ed., 2003), sections 4.2, 4.3 and 4.5.
"""

from typing import NamedTuple

import numpy as np

from ...method import Array

_Z = 1.959963984540054  # the normal quantile of a 95% band
_ROUNDING = 1e-10  # by which a long product can miss a half


class ProductLimit(NamedTuple):
    survival: Array
    ci_low: Array
    ci_high: Array

    def medians(self) -> list[int | None]:
        """Where the curve, and each edge of its band, first is a half or less, if it ever is."""
        edges = (edge[self.survival > 0] for edge in self[1:])
        halved = (curve <= 0.5 + _ROUNDING for curve in (self.survival, *edges))
        return [int(below.argmax()) if below.any() else None for below in halved]


def product_limit(events: Array, at_risk: Array, variance: Array | None = None) -> ProductLimit:
    """The 95% band is log-log, from the `variance` of log survival: by default, Greenwood's."""
    at_risk = np.maximum(at_risk, 1)
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):  # the band is nil at 0 and at 1
        if variance is None:
            variance = np.cumsum(events / at_risk / (at_risk - events))
        spread = np.exp(_Z * np.nan_to_num(np.sqrt(variance) / -np.log(survival)))
    return ProductLimit(survival, survival**spread, survival ** (1 / spread))
