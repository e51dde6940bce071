"""What the members of a study have agreed on: how many a sum needs, and what is small."""

import math
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array


@dataclass(frozen=True)
class Agreement:
    """What all members have agreed on. The limits are the strictest of their policies."""

    silos: int
    quorum: int
    min_silos: int = 3
    min_cell: int = 5

    @property
    def checks(self) -> bool:
        """Whether any member wants disclosure checks, which `min_cell = 1` switches off."""
        return self.min_cell > 1

    @property
    def fewest_patients(self) -> int:
        """The size below which a group is too small. It is at least 1, even without checks."""
        return max(self.min_cell, 1)

    def digits(self, safe: int) -> int:
        """How many significant digits a score keeps: the `safe` number, or all without checks."""
        return safe if self.checks else 17

    def invited(self, sample: float | None) -> int:
        """How many silos a sum asks."""
        if sample is None:
            return self.silos
        return min(self.silos, max(self.min_silos, math.ceil(sample * self.silos - 1e-9)))

    def fewest(self, sample: float | None = None) -> int:
        """The fewest contributors with which a sum is unmasked."""
        invited = self.invited(sample)
        if self.quorum == self.silos:
            return invited
        return self.quorum if sample is None else max(self.min_silos, 2 * invited // 3 + 1)

    def small(self, count: Array | int) -> Array:
        """Whether a count is too small to go on with, or to show."""
        return np.asarray((count > 0) & (count < self.min_cell))


ALONE = Agreement(silos=1, quorum=1, min_silos=1, min_cell=0)
