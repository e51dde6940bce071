"""Counts whose variance is mean + alpha * mean², with alpha fitted by maximum likelihood.

Lawless, "Negative binomial and mixed Poisson regression" (Canadian Journal of Statistics, 1987).
"""

import numpy as np

from ....core.errors import CosiloError
from ...features.products import gram, symmetric, upper
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Rows, Sums
from .objective import NullModel, Objective, Solution
from .poisson import Poisson
from .variance import VARIANCE, Profile, WithVariance, contribution

_POISSON = "The counts vary no more than a Poisson model allows, so this is that model."


class Overdispersed(WithVariance):
    def least(self, objective: Objective) -> float:
        """The alpha that stands for zero. Below it, the gamma function's differences are lost."""
        return 1e-5 / min(max(objective.curvature, 1), 100)

    def solution(self, last: Profile, weights: Array, is_zero: bool) -> Solution:
        """The covariance comes from the expected information, as in R's `MASS::glm.nb`."""
        return Solution(weights, np.linalg.inv(symmetric(last.total["expected"])))


class NegativeBinomial(Poisson):
    """It predicts, and is scored, as a Poisson model with the same means."""

    always_robust = False
    only_exact = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.refuse_a_start("A negative binomial model")
        if self.options.site:
            raise CosiloError('site is not for this kind. Remove it, or set kind = "poisson".')

    def exact_solver(self) -> Overdispersed:
        return Overdispersed(self._derivatives, self.training.rounds)

    def _means(self, model: Arrays, rows: Rows) -> tuple[Array, Array]:
        """Each row's mean, and the ratio of its variance to that."""
        own = self.all_rows(model, rows)
        means = own.family.mean(own.x @ model["weights"] + own.offset)
        return means, 1 + model[VARIANCE] * means

    def _derivatives(self, model: Arrays, rows: Rows) -> Arrays:
        from scipy.special import digamma, gammaln, polygamma, xlogy

        own = self.all_rows(model, rows)
        x, y, w = own.x, own.y, np.ones(len(own.y)) if own.weight is None else own.weight
        (means, ratio), theta = self._means(model, rows), 1 / float(model[VARIANCE])
        counts, places = np.unique(y, return_inverse=True)
        times = np.bincount(places, w)
        logs, slope = np.log1p(means / theta), (means - y) / ratio
        loss = w @ ((y + theta) * logs - xlogy(y, np.maximum(means, 1e-300) / theta))
        loss -= times @ (gammaln(counts + theta) - gammaln(theta) - gammaln(counts + 1))
        # The log-likelihood's first two derivatives by theta, which is 1 / alpha.
        first = times @ (digamma(counts + theta) - digamma(theta)) + w @ (slope / theta - logs)
        second = times @ (polygamma(1, counts + theta) - polygamma(1, theta))
        second += w @ ((means - slope) / ratio) / theta**2
        cross = -(w * slope * means / ratio) @ x
        corner = -(theta**4) * second - 2 * theta**3 * first
        observed = gram(x, w * means * (1 + y / theta) / ratio**2)
        hessian = np.block([[observed, cross[:, None]], [cross, corner]])
        gradient = np.append(w * slope @ x, theta**2 * first)
        sums = contribution(loss, gradient, hessian, np.sqrt(w) * means / ratio)
        return sums | {"expected": upper(gram(x, w * means / ratio))}

    def unit_scores(self, model: Arrays, rows: Rows) -> tuple[Array, Array]:
        scores, units = super().unit_scores(model, rows)
        return scores / self._means(model, rows)[1][:, None], units

    def finished(self, fit: Fit, null: NullModel) -> Sums[Fit]:
        yield from ()
        alpha = 0.0 if fit.model["is_zero"] else float(fit.model[VARIANCE])
        metrics = {"alpha": alpha} | ({"theta": 1 / alpha} if alpha else {})
        return fit | Outcome(metrics=metrics, notes=[] if alpha else [_POISSON])
