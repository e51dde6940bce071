"""Times that differ by rounding error alone, such as 65.4 - 63.4 and 2, are one time.

The error of a difference is as large as that of its operands, so a short time is judged on the
scale of a typical one. That is the median, which one absurd time cannot move.
"""

from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array

_TOLERANCE = float(np.sqrt(np.finfo(np.float64).eps))  # that of `aeqSurv` in R's survival
_DIGITS = 9
_FIRST = 10 ** (_DIGITS - 1)  # the least whole number with that many digits
_DECADE = 9 * _FIRST
_NEARLY_HALF = 3**-0.5  # a time that was typed can lie on a half, and its errors on either side
_POWERS = range(-290, 309)


def tied(times: Array) -> Array:
    """Within one silo: each run of nearly equal times takes the earliest of them."""
    distinct, places = np.unique(times, return_inverse=True)
    if len(distinct) < 2:
        return times
    scale = np.maximum(distinct, np.median(times[times > 0]))
    starts = np.diff(distinct, prepend=-np.inf) > _TOLERANCE * scale
    return np.asarray(distinct[starts][np.cumsum(starts) - 1][places])


def _powers(times: Array, least: int) -> Array:
    return np.asarray(np.floor(np.log10(np.maximum(times, 10.0**least))).astype(np.int64))


def magnitudes(times: Array) -> Array:
    """How many of the times above zero lie in each power of ten."""
    return np.bincount(_powers(times[times > 0], _POWERS[0]) - _POWERS[0], None, len(_POWERS))


@dataclass(frozen=True)
class Clock:
    """Across silos, which cannot compare their times: all round them to the same whole ticks.

    A tick is the ninth significant digit of a time, or of the typical time if that is longer.
    """

    power: int  # of ten, in the typical time

    @classmethod
    def spanning(cls, magnitudes: Array) -> "tuple[Clock, int]":
        """The clock that suits the pooled `magnitudes`, and a tick later than every time."""
        so_far = np.cumsum(magnitudes)
        typical, last = np.searchsorted(so_far, [so_far[-1] / 2, so_far[-1]]).tolist()
        return cls(_POWERS[typical] if so_far[-1] else 0), (last - typical + 2) * _DECADE

    def ticks(self, times: Array) -> Array:
        decades = _powers(times, self.power) - self.power
        lengths = 10.0 ** (np.arange(decades.max(initial=0) + 1) + self.power - _DIGITS + 1)
        digits = (times / lengths[decades] + _NEARLY_HALF).astype(np.int64)
        return np.asarray(decades * _DECADE + digits)

    def time(self, tick: int) -> float:
        decades = max(0, (tick - _FIRST) // _DECADE)
        return float(f"{tick - decades * _DECADE}e{decades + self.power - _DIGITS + 1}")
