"""A phase whose every sum is clipped, noised and priced."""

import math
from abc import abstractmethod
from typing import ClassVar, final

import numpy as np

from ...core.arrays import Arrays
from ...privacy.accounting import calibrated
from ...privacy.noise import Noise
from ...privacy.release import Reads, Release
from ..method.interface import Method
from ..method.sums import Phase, Rows


class NoisyPhase(Phase):
    """Spends `share` of the study's privacy on `steps` sums of equal cost.

    A sum has named blocks. `measure` promises that one protected unit moves each block by at most
    1 in L2 norm, whatever the state, which comes from the coordinator. `blocks` divides the sum's
    cost among them.
    """

    release: Release
    integers: ClassVar[type] = np.int64

    def __init__(
        self, method: Method, share: float, steps: int, reads: Reads, sample: float | None = None
    ) -> None:
        privacy = method.analysis.privacy
        assert privacy is not None
        self.steps = self.steps_per_round = steps
        self.sample, self.agreed = sample, method.agreed
        self.release = calibrated(privacy.epsilon, privacy.delta, share, steps, reads)
        # The noise must suffice in the smallest sum, even after one member subtracts its own.
        self.shares = 1 if privacy.trust == "none" else max(1, method.agreed.fewest(sample) - 1)

    @abstractmethod
    def blocks(self, state: Arrays) -> dict[str, float]:
        """Each block's positive weight in the cost."""

    @abstractmethod
    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        """At a silo: the finite, exact value of each block, and the next `local`."""

    @abstractmethod
    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        """The next state, from each block's noisy total and that noise's standard deviation.

        `sums["silos"]` is the number of contributors.
        """

    def noises(self, state: Arrays) -> dict[str, Noise]:
        weights = self.blocks(state)
        whole, multiplier = sum(weights.values()), self.release.noise_multiplier
        return {
            name: Noise(multiplier * math.sqrt(whole / weight), self.shares)
            for name, weight in weights.items()
        }

    @property
    def error(self) -> float:
        """The noise to expect in a sum of one block, when every invited silo takes part."""
        noise = Noise(self.release.noise_multiplier, self.shares)
        return noise.deviation(self.agreed.invited(self.sample))

    @final
    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        with np.errstate(all="ignore"):  # whether a row overflows must not show
            exact, local = self.measure(state, rows, local)
        noisy = {name: noise.added(exact[name]) for name, noise in self.noises(state).items()}
        return {name: steps.astype(self.integers) for name, steps in noisy.items()}, local

    @final
    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        noises, silos = self.noises(state), int(total["silos"])
        sums: Arrays = {name: noise.read(total[name]) for name, noise in noises.items()}
        errors = {name: noise.deviation(silos) for name, noise in noises.items()}
        return self.update(state, sums | {"silos": total["silos"]}, errors)
