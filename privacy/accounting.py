"""Pricing releases, in Rényi differential privacy.

Mironov, "Rényi Differential Privacy" (CSF 2017): at order a, a Gaussian mechanism with noise
multiplier z has divergence a / (2 z^2), and divergences add up. So one number, the sum of 1 / z^2,
prices any set of releases. Here it is called the cost. dp-accounting turns it into epsilon.

An exact Gaussian accountant would allow about 7% less noise. The margin is kept, so that the stated
epsilon also holds under the accountants that reviewers commonly check with.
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

# What a sum is computed from. "train" and "test" are the rows of different patients.
# With "silo" it is anything that the silo holds, and the silo's whole contribution is clipped.
Reads = Literal["train", "test", "silo"]


@dataclass(frozen=True)
class Release:
    """`count` uses of the Gaussian mechanism, each on all units: nothing is sampled."""

    noise_multiplier: float  # the noise that is sure to be in the total, over the L2 sensitivity
    count: int = 1
    reads: Reads = "train"


def cost(releases: Sequence[Release]) -> float:
    """Of one run, to the unit that it protects."""
    spent = {"train": 0.0, "test": 0.0, "silo": 0.0}
    for release in releases:
        spent[release.reads] += release.count / release.noise_multiplier**2
    # In one run a patient is trained on or held out, never both (parallel composition).
    return max(spent["train"], spent["test"]) + spent["silo"]


def patient_cost(releases: Sequence[Release]) -> float:
    """Of one run, to a patient.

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
def epsilon_at(spent: float, delta: float) -> float:
    """The epsilon of a cost, at the best order."""
    if spent == 0:
        return 0.0
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon(_ORDERS, [order * spent / 2 for order in _ORDERS], delta)[0])


def epsilon(releases: Sequence[Release], delta: float) -> float:
    """Of one run's releases together."""
    return epsilon_at(cost(releases), delta)


@lru_cache(maxsize=64)
def allowance(epsilon: float, delta: float) -> float:
    """The greatest cost that satisfies (epsilon, delta)."""
    from scipy.optimize import brentq

    return math.exp(brentq(lambda log: epsilon_at(math.exp(log), delta) - epsilon, -80, 30))


def calibrated(epsilon: float, delta: float, share: float, sums: int, reads: Reads) -> Release:
    """One of `sums` equal releases that together use `share` of what (epsilon, delta) allows."""
    return Release(math.sqrt(sums / (share * _HEADROOM * allowance(epsilon, delta))), reads=reads)
