"""Placing a spline's knots at quantiles of the pooled column, from counts between round numbers.

Each sum gives one more digit of each knot. An interval with fewer than `min_cell` patients is not
split, so the search never closes in on one patient's value.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from ...core.errors import CosiloError
from ..cells.columns import UNIT
from ..method import Array, Arrays, Method, Rows, Sum, Sums

DIGITS = 6
# Harrell, "Regression Modeling Strategies" (2nd ed., 2015), table 2.3: the first knot's quantile.
_OUTER = {3: 0.1, 4: 0.05, 5: 0.05, 6: 0.05, 7: 0.025}
_ONE_DIGIT = np.array([float(f"{d}e{power}") for power in range(-12, 16) for d in range(1, 10)])
_FIRST_CUTS = np.concatenate([-_ONE_DIGIT[::-1], [0], _ONE_DIGIT])


def _tenths(low: float, high: float) -> Array:
    return np.array([float(f"{cut:.{DIGITS + 1}g}") for cut in np.linspace(low, high, 11)])


class Placement:
    """Follows a method's counts, and adds the `knots` to them. It has no sums if none are due."""

    def __init__(self, method: Method, *, exact: bool) -> None:
        self._method, self._min_cell = method, method.agreed.min_cell
        names = [c.name for c in method.columns()] if "knots" in method.feature_keys else []
        features = method.analysis.features.items()
        self._wanted = [
            (n, f.knots) for n, f in features if isinstance(f.knots, int) and n in names
        ]
        reveals = "the rows and patients between round numbers, to place the knots of splines"
        self.sum = Sum(
            self._between, reveals, name="count", times=DIGITS, exact=exact, opening=True
        )
        self.sums = [self.sum] if self._wanted else []

    def _between(self, shown: Arrays, rows: Rows) -> Arrays:
        """For each cut, the rows and patients above the cut before it and not above itself."""
        counts = {}
        for i, (name, _) in enumerate(self._wanted):
            known, cuts = rows.train.filter(rows.train[name].is_not_null()), shown[str(i)]
            places = np.searchsorted(cuts, known[name].to_numpy()).clip(max=len(cuts) - 1)
            patients = pl.DataFrame({"place": places, UNIT: known[UNIT]}).unique()["place"]
            both = (
                np.bincount(each, minlength=len(cuts)) for each in (places, patients.to_numpy())
            )
            counts[str(i)] = np.stack([*both])
        return counts

    def _found(self, count: int, cuts: Array, tally: Array) -> tuple[list[float], Array]:
        """The cut at or above each quantile, and as many cuts for the next sum."""
        (sizes, patients), least = tally, self._min_cell
        shares = np.linspace(_OUTER[count], 1 - _OUTER[count], count)
        ranks = np.clip(1 + shares * (sizes.sum() - 1), least, sizes.sum() - least).round()
        places = np.searchsorted(sizes.cumsum(), ranks).clip(1, len(cuts) - 1)
        finer = [
            _tenths(*cuts[at - 1 : at + 1]) if patients[at] >= least else cuts[at - 1 : at + 1]
            for at in places
        ]
        # A sum's shape is fixed in advance, so the unused cuts repeat the last.
        ends = np.unique(np.concatenate([*finer, cuts[[0, -1]]]))
        return cuts[places].tolist(), np.pad(ends, (0, len(cuts) - len(ends)), "edge")

    def run(self) -> Sums[None]:
        cuts, knots = {str(i): _FIRST_CUTS for i in range(len(self._wanted))}, {}
        for _ in range(DIGITS * len(self.sums)):
            total, cuts = (yield from self.sum(cuts)), dict(cuts)
            for key, (name, count) in zip(list(cuts), self._wanted, strict=True):
                knots[name], cuts[key] = self._found(count, cuts[key], total[key])
        for name, count in self._wanted:
            if len(set(knots[name])) < count:
                raise CosiloError(
                    f"{name!r} has too few different values for {count} knots at its quantiles. "
                    "Ask for fewer, list the knots, or remove them."
                )
        self._method.counts = replace(self._method.counts, knots=knots)
