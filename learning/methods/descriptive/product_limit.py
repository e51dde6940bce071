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


def share(part: Array | float, whole: Array) -> Array:
    """`part` over `whole`, or 0 where the whole is 0."""
    return np.asarray(part / np.where(whole > 0, whole, np.inf))


def log_log_band(chance: Array, variance: Array) -> tuple[Array, Array]:
    """A 95% band, from the `variance` of the log of a chance. It has no width at 0 and at 1."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        spread = np.exp(_Z * np.nan_to_num(np.sqrt(variance) / -np.log(chance), neginf=0))
    return chance**spread, chance ** (1 / spread)


def product_limit(events: Array, at_risk: Array, variance: Array | None = None) -> ProductLimit:
    """The 95% band is log-log, from the `variance` of log survival: by default, Greenwood's."""
    survival = np.cumprod(1 - share(events, at_risk))
    if variance is None:
        at_risk = np.maximum(at_risk, 1)
        with np.errstate(divide="ignore"):
            variance = np.cumsum(events / at_risk / (at_risk - events))
    return ProductLimit(survival, *log_log_band(survival, variance))
