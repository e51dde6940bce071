"""What a noisy sum gives away, as a value that an accountant can price."""

from dataclasses import dataclass
from typing import Literal

# What a sum is computed from. "train" and "test" are the rows of different patients.
# With "silo" it is anything that the silo holds, and the silo's whole contribution is clipped.
Reads = Literal["train", "test", "silo"]


@dataclass(frozen=True)
class Release:
    """`count` uses of the Gaussian mechanism, each on all units: nothing is sampled."""

    noise_multiplier: float  # the noise that is sure to be in the total, over the L2 sensitivity
    count: int = 1
    reads: Reads = "train"
