"""The test of proportional hazards: a score test for the product of each term with time.

Grambsch and Therneau, "Proportional hazards tests and diagnostics based on weighted residuals"
(Biometrika, 1994), as in R's `cox.zph(transform = "identity")`. Time is taken as it is, since its
ranks or its Kaplan-Meier transform would need the times of all silos' events in one place.
"""

from collections.abc import Callable, Mapping

import numpy as np

from ....core.results import Table
from ...features.products import gram, symmetric, upper
from ...method import Array, Arrays, Outcome, Rows, Sum, Sums
from ...weighting.weighing import Weighed
from ...weighting.weighting import Weighting
from .risk_sets import Strata, Stratum
from .sandwich import meat, summed_products

GLOBAL = "GLOBAL"
MOST_TERMS = 200  # a silo sends three Hessians
_MOST_SHARE = 0.5  # of the information on time that one patient's events may hold
_FLAT = 1e-9  # a share of a product's information that is rounding error
_NOTE = 'The test of proportional hazards is against time itself, as with R\'s "identity".'
_ROBUST = "The test of proportional hazards is a robust score test, against time itself."
_WITHHELD = (
    "There is no test of proportional hazards, since the times of a few events would decide it. "
    "If times are very skewed, derive ln(1 + time) and use that: no hazard ratio changes."
)


def _stratum_sums(stratum: Stratum, weights: Array, typical: float) -> tuple[Array, Array, Array]:
    """The products' score, the information times each power of time, and each event's part."""
    sets, x = stratum.sets, stratum.x
    hazards, sums = sets.hazards(x @ weights)
    means, time = stratum.means(hazards, sums), stratum.time[sets.events] / typical
    information = [
        upper(gram(x, sets.expected(hazards, power / sums)) - gram(means.T, power))
        for power in (sets.mass, sets.mass * time, sets.mass * time**2)
    ]
    spread = sets.over_risk_set(hazards * np.einsum("ij,ij->i", x, x)) / sums
    spread -= np.einsum("ij,ij->j", means, means)
    score = (time - 1) * sets.own @ x[sets.events] - means @ ((time - 1) * sets.mass)
    return score, np.array(information), np.maximum(spread, 0) * ((time - 1) * sets.own) ** 2


class ProportionalHazards:
    """Under weights the score's variance is a sandwich, since the information is not that."""

    def __init__(
        self, strata: Callable[[Arrays, Rows], Strata], checks: bool, weighting: Weighting | None
    ) -> None:
        self._strata, self._checks, self._weighting = strata, checks, weighting
        reveals = "the summed gradient and Hessian of each term's product with time"
        self.sum = Sum(self._products, reveals, name="proportionality")

    def _scores(self, shown: Arrays, rows: Rows) -> tuple[Array, Array]:
        """Each row's for the terms, and then for their products with time."""
        strata, weights = self._strata(shown, rows), shown["weights"]
        timed = [
            part.scores(weights, part.time[part.sets.events] / shown["typical"])
            for part in strata.parts
        ]
        return np.hstack([strata.scores(weights), np.concatenate(timed)]), strata.units

    def _products(self, shown: Arrays, rows: Rows) -> Arrays:
        parts, typical = self._strata(shown, rows).parts, float(shown["typical"])
        each = (_stratum_sums(part, shown["weights"], typical) for part in parts)
        scores, information, shares = zip(*each, strict=True)
        units = np.concatenate([part.units[part.sets.events] for part in parts])
        by_patient = np.bincount(np.unique(units, return_inverse=True)[1], np.concatenate(shares))
        weighting = self._weighting
        robust = summed_products(self._scores, weighting, shown, rows) if weighting else {}
        return robust | {
            "score": np.sum(scores, axis=0),
            "information": np.sum(information, axis=0),
            "shares": np.array([by_patient.sum(), by_patient @ by_patient], np.float64),
        }

    def run(
        self, model: Arrays, typical: float, blocks: Mapping[str, Array], weighed: Weighed | None
    ) -> Sums[Outcome]:
        """`typical` is the events' mean time, and `blocks` has the terms of each feature."""
        from scipy import special

        total = yield from self.sum(model | {"typical": np.array(typical or 1.0)})
        plain, once, twice = map(symmetric, total["information"])
        # What is left of the products' information once the terms themselves are fitted.
        taken = np.linalg.solve(plain, once)
        left, size = twice - once @ taken, np.sqrt(np.abs(np.diag(twice)))
        if weighed:
            net = np.vstack([-taken, np.eye(len(taken))])
            left = net.T @ meat(total, weighed) @ net
        size = np.where(size > 0, size, 1)
        left, score = left / np.outer(size, size), total["score"] / size
        # A patient with most of the weight would have their own terms in the result.
        whole, squares = total["shares"]
        if self._checks and squares > (_MOST_SHARE * whole) ** 2:
            return Outcome(notes=[_WITHHELD])
        table: Table = []
        for term, block in [*blocks.items(), (GLOBAL, np.arange(len(score)))]:
            values, vectors = np.linalg.eigh(left[np.ix_(block, block)])
            kept = values > _FLAT
            chi2, df = float(((score[block] @ vectors)[kept] ** 2 / values[kept]).sum()), kept.sum()
            p_value = float(special.chdtrc(df, chi2)) if df else None
            table.append({"term": term, "chi2": chi2, "df": int(df), "p_value": p_value})
        return Outcome(tables={"ph_test": table}, notes=[_ROBUST if weighed else _NOTE])
