"""What a noisy sum gives away, as a value that an accountant can price."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Release:
    """`count` uses of the Gaussian mechanism, each on a Poisson sample of the units."""

    noise_multiplier: float  # the noise that is sure to be in the total, over the L2 sensitivity
    sampling: float = 1.0
    count: int = 1
