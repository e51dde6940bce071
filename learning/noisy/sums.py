"""A sum that is clipped, noised and priced."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.arrays import NO_ARRAYS, Arrays
from ...privacy.accounting import Reads, Release, calibrated
from ...privacy.noise import Noise
from ..method import Method, Rows, Sum, Sums, Total

_SURE = 3.5  # standard deviations of noise, beyond which a count is taken not to be zero

Blocks = dict[str, float] | Callable[[Arrays], dict[str, float]]


class Noisy(NamedTuple):
    """The noisy total of each block, and the standard deviation of its noise."""

    sums: Arrays
    errors: dict[str, float]

    def shows(self, count: str) -> bool:
        """Whether that block was summed, and holds more than noise."""
        return count in self.sums and bool(self.sums[count] > _SURE * self.errors[count])


class NoisySum(Sum):
    """Spends `share` of the study's privacy on `sum`, in equal parts on each of its `times`.

    That measures named blocks, and promises that one protected unit moves each by at most 1 in L2
    norm, whatever the coordinator has shown. `blocks` gives each one's weight in the cost.
    """

    release: Release
    integers: type = np.int64

    def __init__(
        self, method: Method, share: float, sum: Sum, blocks: Blocks, reads: Reads = "train"
    ) -> None:
        super().__init__(**vars(replace(sum, exact=False, reveals=f"{sum.reveals}, with noise")))
        privacy, agreed = method.analysis.privacy, method.agreed
        self.share = share
        self.blocks = blocks if callable(blocks) else lambda shown: blocks
        assert privacy is not None
        self.release = calibrated(privacy.epsilon, privacy.delta, share, self.times, reads)
        # The noise must suffice in the smallest sum, even after one member subtracts its own.
        self.shares = 1 if privacy.trust == "none" else max(1, agreed.fewest(self.sample) - 1)
        # The noise to expect in a sum of one block, when every invited silo takes part.
        whole = Noise(self.release.noise_multiplier, self.shares)
        self.error = whole.deviation(agreed.invited(self.sample))

    def noises(self, shown: Arrays) -> dict[str, Noise]:
        weights = self.blocks(shown)
        whole, multiplier = sum(weights.values()), self.release.noise_multiplier
        return {
            name: Noise(multiplier * math.sqrt(whole / weight), self.shares)
            for name, weight in weights.items()
        }

    def contribute(self, shown: Arrays, rows: Rows) -> Arrays:
        exact, noises = super().contribute(shown, rows), self.noises(shown).items()
        return {name: noise.added(exact[name]).astype(self.integers) for name, noise in noises}

    def read(self, shown: Arrays, total: Total) -> Noisy:
        noises = self.noises(shown).items()
        sums = {name: noise.read(total[name]) for name, noise in noises}
        return Noisy(sums, {name: noise.deviation(total.silos) for name, noise in noises})

    def estimate(self, shown: Arrays = NO_ARRAYS) -> Sums[Noisy]:
        return self.read(shown, (yield from self(shown)))
