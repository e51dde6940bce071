"""The partial likelihood of one stratum of a Cox model, and its concordance.

Therneau and Grambsch, "Modeling Survival Data: Extending the Cox Model" (2000), sections 3.1 to
3.7 and 4.5. Rows are kept from the latest time to the earliest, so that a sum over a risk set is
a cumulative sum. With delayed entry, that of the rows still to enter is taken from it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ....core.arrays import Array
from ...features.products import gram
from .likelihood import Likelihood, Pieces

_LEAST_LOG = -300.0  # keeps every risk set's sum, and its square, above zero


def latest_first(time: Array, event: Array) -> Array:
    """An order of the rows. Those censored at a time come before the events at that time."""
    return np.lexsort((event, -time))


def _lower(ranks: Array, own: Array, among: Array) -> int:
    """Twice the ranks below each of `own` among so many first `ranks`, an equal one counting half.

    One bit of the ranks at a time: Claude and Navarro, "The Wavelet Matrix" (SPIRE 2012). That is
    O(n log n).
    """
    lower, ends = 0, np.stack([np.zeros_like(among), among])
    for bit in reversed(range(int(ranks.max(initial=0)).bit_length())):
        clear = ranks & (1 << bit) == 0
        zeros = np.concatenate([[0], np.cumsum(clear)])
        before, above = zeros[ends], own & (1 << bit) != 0
        lower += int((before[1] - before[0]) @ above)
        ends = np.where(above, zeros[-1] + ends - before, before)
        ranks = np.concatenate([ranks[clear], ranks[~clear]])
    return 2 * lower + int((ends[1] - ends[0]).sum())


class _Entries(NamedTuple):
    order: Array  # of the rows, from the latest to enter
    waiting: Array  # for each event, how many rows enter at its time or later
    missed: Array  # for each row, how many events come at its entry or earlier


class RiskSets:
    """The risk sets of rows in the order of `latest_first`. A tie is the events of one time.

    A row is at risk after its `entry`, up to and including its time.
    """

    def __init__(
        self,
        time: Array,
        event: Array,
        efron: bool = True,
        entry: Array | None = None,
        weight: Array | None = None,
    ) -> None:
        self.size, self._weight = len(time), weight
        self.events = np.flatnonzero(event)
        _, self.starts, self.tie, self.sizes = np.unique(
            -time[self.events], return_index=True, return_inverse=True, return_counts=True
        )
        self.outlived = self.events[self.starts][self.tie]  # for each event, by this many rows
        self.last = self.outlived + self.sizes[self.tie] - 1  # the end of its risk set
        # Efron takes the tied events out of the risk set by equal fractions; Breslow does not.
        self.gone = efron * (self.events - self.outlived) / self.sizes[self.tie]
        self.pairs = int(self.outlived.sum())  # of an event and a row at risk that outlives it
        # Each event's own weight, and the mean of its tie's, with which its risk set counts.
        self.own = np.ones(len(self.events)) if weight is None else weight[self.events]
        self.mass = self.over_tie(self.own) / self.sizes[self.tie]
        self._entries = None
        if entry is not None:
            order, times = np.argsort(-entry), time[self.events]
            waiting = np.searchsorted(-entry[order], -times, "right")
            self._entries = _Entries(order, waiting, np.searchsorted(times[::-1], entry, "right"))
            self.pairs -= int(waiting.sum())

    def over_tie(self, values: Array) -> Array:
        """For each event, the sum of its tie's values."""
        return np.asarray(np.add.reduceat(values, self.starts)[self.tie])

    def over_risk_set(self, values: Array) -> Array:
        """For each event, the sum of the values of the rows at risk."""
        sums: Array = np.cumsum(values)[self.last] - self.gone * self.over_tie(values[self.events])
        if late := self._entries:
            sums -= np.append(0, np.cumsum(values[late.order]))[late.waiting]
        return sums

    def while_at_risk(self, values: Array) -> Array:
        """For each row, the sum of the values of the events for which it was at risk."""
        jumps = np.bincount(self.last, values, self.size).astype(np.float64)
        sums = np.cumsum(jumps[::-1])[::-1]
        sums[self.events] -= self.over_tie(self.gone * values)
        if late := self._entries:
            sums -= np.append(0, np.cumsum(values[::-1]))[late.missed]
        return sums

    def hazards(self, eta: Array) -> tuple[Array, Array]:
        """Each row's relative hazard times its weight, and their sum over each event's risk set."""
        hazards = np.exp(np.maximum(eta - eta.max(initial=-np.inf), _LEAST_LOG))
        if self._weight is not None:
            hazards *= self._weight
        sums = self.over_risk_set(hazards)
        if self._entries:  # rounding in the subtraction must not take the events themselves away
            sums = np.maximum(sums, (1 - self.gone) * self.over_tie(hazards[self.events]))
        return hazards, sums

    def expected(self, hazards: Array, jumps: Array) -> Array:
        """Each row's hazard, times the `jumps` of the baseline at the events that it risked."""
        return np.asarray(hazards * np.maximum(self.while_at_risk(jumps), 0))

    def pieces(self, eta: Array) -> Pieces:
        """The curvature is that of the Hessian's diagonal part, which bounds it from above."""
        hazards, sums = self.hazards(eta)
        expected = self.expected(hazards, self.mass / sums)
        slope = expected.copy()
        slope[self.events] -= self.own
        own = eta[self.events] - eta.max(initial=-np.inf)
        return Pieces(float((self.mass * np.log(sums) - self.own * own).sum()), slope, expected)

    def concordance(self, eta: Array) -> tuple[int, int]:
        """Twice Harrell's concordant pairs, a tie in `eta` counting half, and twice all pairs."""
        ranks = np.unique(eta.round(10), return_inverse=True)[1]  # equal rows must tie
        concordant = _lower(ranks, own := ranks[self.events], self.outlived)
        if late := self._entries:
            concordant -= _lower(ranks[late.order], own, late.waiting)
        return concordant, 2 * self.pairs


@dataclass(frozen=True)
class Stratum(Likelihood):
    """The partial likelihood of one stratum, whose rows are in the order of `latest_first`."""

    x: Array
    time: Array
    event: Array
    units: Array
    efron: bool
    entry: Array | None = None
    weight: Array | None = None  # above zero

    @cached_property
    def sets(self) -> RiskSets:
        return RiskSets(self.time, self.event, self.efron, self.entry, self.weight)

    def pieces(self, eta: Array, batch: Array | slice = slice(None)) -> Pieces:
        if isinstance(batch, slice):
            return self.sets.pieces(eta)
        order = np.argsort(batch)  # a batch is a stratum of its own
        rows = batch[order]
        entry = None if self.entry is None else self.entry[rows]
        sets = RiskSets(self.time[rows], self.event[rows], self.efron, entry)
        loss, slope, curvature = sets.pieces(eta[order])
        back = np.argsort(order)
        return Pieces(loss, slope[back], curvature[back])

    def means(self, hazards: Array, sums: Array) -> Array:
        """A row for each term: its hazard-weighted mean over each event's risk set."""
        return np.array([self.sets.over_risk_set(hazards * term) / sums for term in self.x.T])

    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        eta = self.x @ weights
        loss, slope, expected = self.pieces(eta)
        means = self.means(*self.sets.hazards(eta))
        return loss, slope @ self.x, gram(self.x, expected) - means * self.sets.mass @ means.T

    def scores(self, weights: Array, factors: Array | float = 1.0) -> Array:
        """Score residuals. `factors`, one an event, give those of products with time instead."""
        sets = self.sets
        hazards, sums = sets.hazards(self.x @ weights)
        jumps, own = factors * sets.mass / sums, factors * sets.own
        slope = hazards * sets.while_at_risk(jumps)
        slope[sets.events] -= own
        scores: Array = self.x * slope[:, None]
        for score, means in zip(scores.T, self.means(hazards, sums), strict=True):
            score -= hazards * sets.while_at_risk(means * jumps)
            score[sets.events] += own * sets.over_tie(means) / sets.sizes[sets.tie]
        return scores


class Strata(Likelihood):
    """One silo's strata, which are runs of its rows. Their likelihoods add up."""

    def __init__(self, x: Array, units: Array, parts: list[Stratum]) -> None:
        self.x, self.units, self.parts = x, units, parts
        self._ends = np.cumsum([0, *(len(part.time) for part in parts)])

    def pieces(self, eta: Array, batch: Array | slice = slice(None)) -> Pieces:
        loss, slope, curvature = 0.0, np.empty(len(eta)), np.empty(len(eta))
        for part, (start, end) in zip(self.parts, pairwise(self._ends), strict=True):
            among: Array | slice = slice(start, end)
            own = batch
            if not isinstance(batch, slice):
                among = np.flatnonzero((batch >= start) & (batch < end))
                own = batch[among] - start
            more, slope[among], curvature[among] = part.pieces(eta[among], own)
            loss += more
        return Pieces(loss, slope, curvature)

    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        losses, *others = zip(*(part.derivatives(weights) for part in self.parts), strict=True)
        return sum(losses), np.sum(others[0], axis=0), np.sum(others[1], axis=0)

    def scores(self, weights: Array) -> Array:
        return np.concatenate([part.scores(weights) for part in self.parts])
