"""Pricing releases, in Rényi differential privacy.

Mironov, "Rényi Differential Privacy" (CSF 2017): at order a, a Gaussian mechanism with noise
multiplier z has divergence a / (2 z^2), and divergences add up. So one number, the sum of 1 / z^2,
prices any set of releases. Here it is called the cost. dp-accounting turns it into epsilon.

An exact Gaussian accountant would allow about 7% less noise. The margin is kept, so that the stated
epsilon also holds under the accountants that reviewers commonly check with.

A mechanism that samples its units costs less, but only up to some order: Bun et al., "Composable
and Versatile Privacy via Truncated CDP" (STOC 2018). The best order falls as a total cost rises, so
a cost that holds up to the best order of its own run, at the least delta, holds in any total.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np

# A plan stays this far below its limit, so that rounding in the sum of its parts cannot pass it.
_HEADROOM = 1 - 1e-7
_ORDERS = (1 + np.geomspace(0.02, 1e9, 600)).tolist()
LEAST_DELTA = 1e-15  # of a study or a budget
_HIGHEST_SAMPLED = 1000  # an order beyond which sampling is too slow to price, and earns nothing

# What a sum is computed from. "train" and "test" are the rows of different patients.
# With "silo" it is anything that the silo holds, and the silo's whole contribution is clipped.
Reads = Literal["train", "test", "silo"]


@dataclass(frozen=True)
class Release:
    """`count` uses of the Gaussian mechanism, each on a Poisson sample of the units."""

    noise_multiplier: float  # the noise that is sure to be in the total, over the L2 sensitivity
    count: int = 1
    reads: Reads = "train"
    rate: float = 1.0  # each unit's chance of being in one use, which only its silo knows of
    order: float = math.inf  # the highest at which its cost holds


def _log_moment(multiplier: float, rate: float, order: float) -> float:
    """(a - 1) times a sampled Gaussian's divergence at order a, by the trapezoidal rule. Near
    a = 1 the series that dp-accounting uses for it does not converge."""
    x = np.linspace(-12, 12 + order / multiplier, 4001)
    ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + (x - 0.5 / multiplier) / multiplier)
    return float(np.logaddexp.reduce(order * ratio - x**2 / 2) - np.logaddexp.reduce(-(x**2) / 2))


@lru_cache(maxsize=256)
def _cost_of_one(multiplier: float, rate: float, highest: float) -> float:
    """The least c for which the divergence at each order a up to `highest` is at most a c / 2.

    Mironov et al., "Rényi Differential Privacy of the Sampled Gaussian Mechanism" (2019).
    """
    if rate == 1 or highest > _HIGHEST_SAMPLED:
        return 1 / multiplier**2
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    orders = np.array([order for order in _ORDERS if order <= highest])
    knots = np.append(orders[::6], orders[-1])
    low, whole = knots[knots < 4], np.unique(np.ceil([4, *knots[knots >= 4]]))
    event = PoissonSampledDpEvent(rate, GaussianDpEvent(multiplier))
    moments = [_log_moment(multiplier, rate, order) for order in low]
    moments += list((whole - 1) * RdpAccountant(whole).compose(event).rdp)
    # (a - 1) times the divergence is convex in a, so its chords lie above it.
    above = np.interp(orders, [1, *low, *whole], [0, *moments]) / (orders - 1)
    return min(float(np.max(2 * above / orders)), 1 / multiplier**2)


def cost(releases: Sequence[Release]) -> float:
    """What one run's releases cost the unit that they protect."""
    spent = {"train": 0.0, "test": 0.0, "silo": 0.0}
    for release in releases:
        spent[release.reads] += release.count * _cost_of_one(
            release.noise_multiplier, release.rate, release.order
        )
    # In one run a patient is trained on or held out, never both (parallel composition).
    return max(spent["train"], spent["test"]) + spent["silo"]


def patient_cost(releases: Sequence[Release]) -> float:
    """What one run's releases cost a patient.

    One patient can turn a silo's clipped contribution into its opposite, which moves the total
    twice as far as leaving the silo out would.
    """
    return cost(
        [
            replace(each, noise_multiplier=each.noise_multiplier / 2)
            if each.reads == "silo"
            else each
            for each in releases
        ]
    )


@lru_cache(maxsize=1024)
def _best(spent: float, delta: float, highest: float = math.inf) -> tuple[float, float]:
    """The least epsilon of a cost, and the order that gives it."""
    from dp_accounting.rdp import compute_epsilon

    orders = [order for order in _ORDERS if order <= highest]
    epsilon, order = compute_epsilon(orders, [order * spent / 2 for order in orders], delta)
    return float(epsilon), float(order)


def epsilon_at(spent: float, delta: float, highest: float = math.inf) -> float:
    """The epsilon of a cost, at the best order."""
    return _best(spent, delta, highest)[0] if spent else 0.0


def epsilon(releases: Sequence[Release], delta: float) -> float:
    """The epsilon of one run's releases together."""
    highest = min((release.order for release in releases), default=math.inf)
    return epsilon_at(cost(releases), delta, highest)


@lru_cache(maxsize=64)
def allowance(epsilon: float, delta: float) -> float:
    """The greatest cost that satisfies (epsilon, delta)."""
    from scipy.optimize import brentq

    return math.exp(brentq(lambda log: epsilon_at(math.exp(log), delta) - epsilon, -80, 30))


def calibrated(epsilon: float, delta: float, share: float, sums: int, reads: Reads) -> Release:
    """One of `sums` equal releases that together use `share` of what (epsilon, delta) allows."""
    return Release(math.sqrt(sums / (share * _HEADROOM * allowance(epsilon, delta))), reads=reads)


@lru_cache(maxsize=64)
def sampled(epsilon: float, delta: float, share: float, sums: int, rate: float) -> Release:
    """As `calibrated`, for sums that each hold a Poisson sample of the training patients."""
    whole = calibrated(epsilon, delta, share, sums, "train")
    most, each = whole.noise_multiplier, 1 / whole.noise_multiplier**2
    highest = _best(0.99 * sums * each, LEAST_DELTA)[1]
    least = rate * most / 2
    while most > 1.001 * least:  # by bisection, so that `most` always suffices
        middle = math.sqrt(least * most)
        suffices = _cost_of_one(middle, rate, highest) <= each
        least, most = (least, middle) if suffices else (middle, most)
    return Release(most, rate=rate, order=highest)
