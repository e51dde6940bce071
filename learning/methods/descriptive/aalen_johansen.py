"""The cumulative incidence of one of several competing events, and its band, from counts by time.

Aalen and Johansen (Scandinavian Journal of Statistics, 1978). The variance is that of the delta
method, as in R's `survfit`: Marubini and Valsecchi, "Analysing Survival Data from Clinical Trials
and Observational Studies" (1995), chapter 10.
"""

from typing import NamedTuple

import numpy as np

from ...method import Array
from .product_limit import log_log_band


class Incidence(NamedTuple):
    incidence: Array
    ci_low: Array
    ci_high: Array


def aalen_johansen(own: Array, events: Array, at_risk: Array) -> Incidence:
    """`own` are those of the `events` that are of this cause. The 95% band is log-log."""
    at_risk = np.maximum(at_risk, 1).astype(np.float64)
    free = np.append(1, np.cumprod(1 - events / at_risk)[:-1])  # of any event, just before
    rises = free * own / at_risk
    incidence = np.minimum(np.cumsum(rises), 1)
    greenwood = events / at_risk / np.maximum(at_risk - events, 1)

    def since(weights: Array) -> Array:
        """At each time, the weighted sum of the curve's rises since each earlier one."""
        return np.asarray(np.cumsum(rises * (np.cumsum(weights) - weights)))

    # The same sum for squared rises grows by (a + r)^2 - a^2 with each rise r.
    squares = np.cumsum(rises * (2 * since(greenwood) - rises * (greenwood.cumsum() - greenwood)))
    binomial = np.cumsum(rises * free * (at_risk - own) / at_risk**2)
    variance = np.maximum(squares + binomial - 2 * since(rises / at_risk), 0)
    return Incidence(
        incidence, *log_log_band(incidence, variance / np.maximum(incidence, 1e-99) ** 2)
    )
