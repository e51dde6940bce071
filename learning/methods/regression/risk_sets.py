"""The partial likelihood of one silo, which is one stratum of a Cox model, and its concordance.

Therneau and Grambsch, "Modeling Survival Data: Extending the Cox Model" (2000), sections 3.1 to
3.3 and 4.5. Rows are kept from the latest time to the earliest, so that a sum over a risk set is
a cumulative sum.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....core.arrays import Array
from .likelihood import Likelihood, Pieces, gram

_LEAST_LOG = -300.0  # keeps every risk set's sum, and its square, above zero


def latest_first(time: Array, event: Array) -> Array:
    """An order of the rows. Those censored at a time come before the events at that time."""
    return np.lexsort((event, -time))


class RiskSets:
    """For rows in the order of `latest_first`. A tie is the events that share one time."""

    def __init__(self, time: Array, event: Array, efron: bool = True) -> None:
        self.size = len(time)
        self.events = np.flatnonzero(event)
        _, self.starts, self.tie, self.sizes = np.unique(
            -time[self.events], return_index=True, return_inverse=True, return_counts=True
        )
        self.outlived = self.events[self.starts][self.tie]  # for each event, by this many rows
        self.last = self.outlived + self.sizes[self.tie] - 1  # the end of its risk set
        # Efron takes the tied events out of the risk set by equal fractions; Breslow does not.
        self.gone = efron * (self.events - self.outlived) / self.sizes[self.tie]

    def over_tie(self, values: Array) -> Array:
        """For each event, the sum of its tie's values."""
        return np.asarray(np.add.reduceat(values, self.starts)[self.tie])

    def over_risk_set(self, values: Array) -> Array:
        """For each event, the sum of the values of the rows at risk."""
        sums: Array = np.cumsum(values)[self.last] - self.gone * self.over_tie(values[self.events])
        return sums

    def while_at_risk(self, values: Array) -> Array:
        """For each row, the sum of the values of the events for which it was at risk."""
        jumps = np.bincount(self.last, values, self.size).astype(np.float64)
        sums = np.cumsum(jumps[::-1])[::-1]
        sums[self.events] -= self.over_tie(self.gone * values)
        return sums

    def hazards(self, eta: Array) -> tuple[Array, Array]:
        """Each row's relative hazard, and their sum over each event's risk set."""
        hazards = np.exp(np.maximum(eta - eta.max(initial=-np.inf), _LEAST_LOG))
        return hazards, self.over_risk_set(hazards)

    def pieces(self, eta: Array) -> Pieces:
        """The curvature is that of the Hessian's diagonal part, which bounds it from above."""
        hazards, sums = self.hazards(eta)
        expected = hazards * self.while_at_risk(1 / sums)
        slope = expected.copy()
        slope[self.events] -= 1
        own = eta[self.events] - eta.max(initial=-np.inf)
        return Pieces(float((np.log(sums) - own).sum()), slope, expected)

    def concordance(self, eta: Array) -> tuple[int, int]:
        """Twice Harrell's concordant pairs, a tie in `eta` counting half, and twice all pairs.

        Every event counts the lower scores among the rows that outlived it, one bit of the scores'
        ranks at a time: Claude and Navarro, "The Wavelet Matrix" (SPIRE 2012). That is O(n log n).
        """
        ranks = np.unique(eta.round(10), return_inverse=True)[1]  # equal rows must tie
        own, lower = ranks[self.events], 0
        ends = np.stack([np.zeros_like(self.outlived), self.outlived])
        for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
            clear = ranks & (1 << bit) == 0
            zeros = np.concatenate([[0], np.cumsum(clear)])
            before, above = zeros[ends], own & (1 << bit) != 0
            lower += int((before[1] - before[0]) @ above)
            ends = np.where(above, zeros[-1] + ends - before, before)
            ranks = np.concatenate([ranks[clear], ranks[~clear]])
        return 2 * lower + int((ends[1] - ends[0]).sum()), 2 * int(self.outlived.sum())


@dataclass(frozen=True)
class Stratum(Likelihood):
    """Rows in the order of `latest_first`."""

    x: Array
    time: Array
    event: Array
    units: Array
    efron: bool

    @cached_property
    def sets(self) -> RiskSets:
        return RiskSets(self.time, self.event, self.efron)

    def pieces(self, eta: Array, batch: Array | slice = slice(None)) -> Pieces:
        if isinstance(batch, slice):
            return self.sets.pieces(eta)
        order = np.argsort(batch)  # a batch is a stratum of its own
        sets = RiskSets(self.time[batch[order]], self.event[batch[order]], self.efron)
        loss, slope, curvature = sets.pieces(eta[order])
        back = np.argsort(order)
        return Pieces(loss, slope[back], curvature[back])

    def _means(self, hazards: Array, sums: Array) -> Array:
        """A row for each term: its hazard-weighted mean over each event's risk set."""
        return np.array([self.sets.over_risk_set(hazards * term) / sums for term in self.x.T])

    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        eta = self.x @ weights
        loss, slope, expected = self.pieces(eta)
        means = self._means(*self.sets.hazards(eta))
        return loss, slope @ self.x, gram(self.x, expected) - means @ means.T

    def scores(self, weights: Array) -> Array:
        sets, eta = self.sets, self.x @ weights
        hazards, sums = sets.hazards(eta)
        scores: Array = self.x * self.pieces(eta).slope[:, None]
        for score, means in zip(scores.T, self._means(hazards, sums), strict=True):
            score -= hazards * sets.while_at_risk(means / sums)
            score[sets.events] += sets.over_tie(means) / sets.sizes[sets.tie]
        return scores
