"""The cumulative incidence of one of several competing events, and its band, from counts by time.

Aalen and Johansen (Scandinavian Journal of Statistics, 1978). The variance is that of the delta
method, as in R's `survfit`: Marubini and Valsecchi, "Analysing Survival Data from Clinical Trials
and Observational Studies" (1995), chapter 10.
"""

from typing import NamedTuple

import numpy as np

from ...method import Array
from .product_limit import log_log_band, share


class Incidence(NamedTuple):
    incidence: Array
    ci_low: Array
    ci_high: Array


def _variance(own: Array, events: Array, at_risk: Array, free: Array) -> Array:
    at_risk = np.maximum(at_risk, 1).astype(np.float64)
    rises = free * own / at_risk
    greenwood = events / at_risk / np.maximum(at_risk - events, 1)

    def since(weights: Array) -> Array:
        """At each time, the weighted sum of the curve's rises since each earlier one."""
        return np.asarray(np.cumsum(rises * (np.cumsum(weights) - weights)))

    # The same sum for squared rises grows by (a + r)^2 - a^2 with each rise r.
    squares = np.cumsum(rises * (2 * since(greenwood) - rises * (greenwood.cumsum() - greenwood)))
    binomial = np.cumsum(rises * free * (at_risk - own) / at_risk**2)
    return np.asarray(np.maximum(squares + binomial - 2 * since(rises / at_risk), 0))


def aalen_johansen(
    own: Array, events: Array, at_risk: Array, variance: Array | None = None
) -> Incidence:
    """`own` are those of the `events` that are of this cause. The 95% band is log-log."""
    free = np.append(1, np.cumprod(1 - share(events, at_risk))[:-1])  # of any event, just before
    incidence = np.minimum(np.cumsum(free * share(own, at_risk)), 1)
    variance = _variance(own, events, at_risk, free) if variance is None else variance
    return Incidence(
        incidence, *log_log_band(incidence, variance / np.maximum(incidence, 1e-99) ** 2)
    )
