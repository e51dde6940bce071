"""Curves under weights. Where confounders are imputed, each imputation has weights of its own.

The curves are then those of the mean weights. Their variances, and that of the test's score,
follow Rubin's rules.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....core.errors import CosiloError
from ...imputation.imputations import Imputations
from ...imputation.pooling import pooled_fit
from ...method import Array, Arrays, Fit, Method, Outcome, Sums
from ...weighting.weighing import Weighed, Weighing
from ...weighting.weighting import WEIGHTING, Weighting
from .aalen_johansen import aalen_johansen
from .jackknife import Jackknife, Variances
from .life_table import LifeTable, Risks, Tabulation
from .log_rank import excess_events
from .product_limit import product_limit
from .weighted_table import WeightedTable, WeightSums

IMPUTATIONS = 20
_MOST_SUMMED = 5_000_000  # events and rows at risk, by imputation, group and time


class WeightedCurves(NamedTuple):
    risks: Risks
    summed: WeightSums
    variances: Variances
    outcome: Outcome  # of the weights
    shown: Arrays  # from which a silo has them; of several imputations, the first's


class Weighted:
    """The sums that follow the life table, under one set of weights."""

    def __init__(
        self, method: Method, weighting: Weighting, tabulation: Tabulation, copies: int = 1
    ) -> None:
        self.weighing, self._table = Weighing(method, weighting), WeightedTable(tabulation)
        self._jackknife = Jackknife(tabulation, copies)
        self.sums = [self._table.sum, self._jackknife.sum]

    def run(self, table: LifeTable, stated: Array, weighed: Weighed) -> Sums[WeightedCurves]:
        risks, summed = yield from self._table.run(table, stated)
        variances = yield from self._jackknife.run(table, risks, weighed)
        return WeightedCurves(risks, summed, variances, weighed.outcome, weighed.shown)


def _estimates(risks: Risks) -> Array:
    """Log survival and each cause's incidence, laid out as `Variances.curves` is."""
    found = np.zeros((*risks.events.shape[:2], len(risks.starts) + 1))
    for g, at_risk in enumerate(risks.at_risk):
        events, *causes = risks.events[:, g]
        survival = product_limit(events, at_risk, 0 * at_risk).survival
        found[0, g, 1:] = np.log(np.where(survival > 0, survival, 1))
        for c, own in enumerate(causes, 1):
            found[c, g, 1:] = aalen_johansen(own, events, at_risk, 0 * at_risk).incidence
    return found


def _pooled(each: Sequence[WeightedCurves], units: Sequence[float]) -> WeightedCurves:
    """By Rubin's rules. Each imputation's weights are first multiplied by its own unit."""

    def mean(arrays: Sequence[Array], power: int = 1) -> Array:
        return np.asarray(np.mean([a * u**power for a, u in zip(arrays, units, strict=True)], 0))

    risks, summed, variances, outcomes, shown = zip(*each, strict=True)
    count, (_, events, at_risk, _) = len(each), zip(*risks, strict=True)
    share = (1 + 1 / count) / max(count - 1, 1)
    estimates = np.array([*map(_estimates, risks)])
    curves = mean([own.curves for own in variances], 0) + share * count * estimates.var(axis=0)
    scores = np.array(
        [
            [unit * excess_events(cause, own.at_risk) for cause in own.tested]
            for own, unit in zip(risks, units, strict=True)
        ]
    )
    scores -= scores.mean(axis=0)
    tests = mean([own.tests for own in variances], 2)
    tests += share * np.einsum("mci,mcj->cij", scores, scores)
    # The mean of the squares is at least the square of the mean, so no step seems too large.
    _, weights, squares = zip(*summed, strict=True)
    return WeightedCurves(
        risks[0].counted.weighted(mean(events), mean(at_risk)),
        WeightSums(summed[0].ticks, mean(weights), mean(squares, 2)),
        Variances(variances[0].starts, curves, tests),
        pooled_fit([*map(Fit, outcomes)]).outcome,
        shown[0],
    )


class ImputedWeights:
    """`Weighted` on each imputation. Its life table is of all rows, as each trims other ones."""

    def __init__(self, method: Method, weighting: Weighting, tabulation: Tabulation) -> None:
        self._copies = [
            Weighted(method, weighting, tabulation, IMPUTATIONS) for _ in range(IMPUTATIONS)
        ]
        parts = [[*copy.weighing.sums, *copy.sums] for copy in self._copies]
        self._imputations = Imputations(method, parts, has_sites=False)
        self.sums = self._imputations.sums

    def run(self, table: LifeTable, stated: Array) -> Sums[WeightedCurves]:
        if IMPUTATIONS * table.risks().events.size > _MOST_SUMMED:
            raise CosiloError(
                "Events come at too many different times to impute the weights of a curve. Derive "
                "a rounder time, such as CEIL(time), and use that."
            )

        def one(copy: Weighted) -> Sums[tuple[WeightedCurves, float]]:
            weighed = yield from copy.weighing.run()
            curves = yield from copy.run(replace(table, weighing=weighed.shown), stated, weighed)
            return curves, float(weighed.shown[f"{WEIGHTING}.unit"])

        each, units = zip(
            *(yield from self._imputations.run([*map(one, self._copies)])), strict=True
        )
        pooled = _pooled(each, units)
        return pooled._replace(outcome=pooled.outcome | self._imputations.outcome())
