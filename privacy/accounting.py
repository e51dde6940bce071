"""Pricing releases, in Gaussian differential privacy.

Dong, Roth and Su, "Gaussian Differential Privacy" (JRSS B 2022): a Gaussian mechanism with noise
multiplier z is mu-GDP for mu = 1/z, and mu squared adds up under composition. Here that square is
called the cost. dp-accounting turns it into (epsilon, delta) exactly, by Balle and Wang,
"Improving the Gaussian Mechanism for Differential Privacy" (ICML 2018).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from .release import Reads, Release

# A plan stays this far below its limit, so that rounding in the sum of its parts cannot pass it.
_HEADROOM = 1 - 1e-7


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
    """The least epsilon that a cost satisfies."""
    if spent == 0:
        return 0.0
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(1 / math.sqrt(spent), delta))


def epsilon(releases: Sequence[Release], delta: float) -> float:
    """Of one run's releases together."""
    return epsilon_at(cost(releases), delta)


@lru_cache(maxsize=64)
def allowance(epsilon: float, delta: float) -> float:
    """The greatest cost that satisfies (epsilon, delta)."""
    from dp_accounting import get_sigma_gaussian

    return 1 / float(get_sigma_gaussian(epsilon, delta)) ** 2


def calibrated(epsilon: float, delta: float, share: float, sums: int, reads: Reads) -> Release:
    """One of `sums` equal releases that together use `share` of what (epsilon, delta) allows."""
    return Release(math.sqrt(sums / (share * _HEADROOM * allowance(epsilon, delta))), reads=reads)
