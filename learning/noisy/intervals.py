"""A noisy figure with its interval, and how a run states them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...core.results import Table
from ..method import Outcome

# Standard deviations. 1.96 would leave nothing for divisors that are themselves noisy.
COVERS = 2.25


class Estimate(NamedTuple):
    """The figure without noise lies from `low` to `high` at least 19 times in 20."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, deviation: float) -> "Estimate":
        return cls(value, value - COVERS * deviation, value + COVERS * deviation)

    @property
    def margin(self) -> float:
        return max(self.value - self.low, self.high - self.value)

    def through(self, rising: Callable[[float], float]) -> "Estimate":
        return Estimate(*(float(rising(each)) for each in self))

    def within(self, low: float, high: float) -> "Estimate":
        return self.through(lambda each: np.clip(each, low, high))

    def plus(self, other: "Estimate") -> "Estimate":
        """The two have independent noise."""
        value = self.value + other.value
        down = math.hypot(self.value - self.low, other.value - other.low)
        up = math.hypot(self.high - self.value, other.high - other.value)
        return Estimate(value, value - down, value + up)

    def over(self, count: "Estimate") -> "Estimate":
        """The mean, of which this is the total. The two have independent noise."""
        mean = self.value / count.value
        # Fieller's interval, to first order: the count matters as far as the mean is from zero.
        down, up = (
            math.hypot(gap, max(abs(mean), abs(end) / count.value) * count.margin) / count.value
            for gap, end in ((self.value - self.low, self.low), (self.high - self.value, self.high))
        )
        return Estimate(mean, mean - down, mean + up)


def rounded_up(margin: float) -> str:
    """To two digits, and without an exponent."""
    unit = 10.0 ** (math.floor(math.log10(margin)) - 1) if margin > 0 else 1.0
    return np.format_float_positional(math.ceil(margin / unit) * unit, 2, False, False, trim="-")


def stated(scores: dict[str, Estimate], split: str, others: dict[str, Estimate]) -> Outcome:
    """The scores as metrics, with a note and a table of their noise and that of `others`."""
    margins = ", ".join(f"{n} ±{rounded_up(e.margin)}" for n, e in (others | scores).items())
    note = (
        f"These figures have privacy noise. Each, give or take its margin, is a 95% interval or "
        f"wider for the figure without noise: {margins}. The table noise has each score's own "
        "interval, which can be much shorter on one side."
    )
    table: Table = [
        {"metric": f"{split}_{name}", "value": value, "ci_low": low, "ci_high": high}
        for name, (value, low, high) in scores.items()
    ]
    metrics = {f"{split}_{name}": score.value for name, score in scores.items()}
    return Outcome(metrics=metrics, tables={"noise": table}, notes=[note])
