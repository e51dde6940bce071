"""The mean outcome if all patients had each treatment in turn, with errors by the delta method.

Hernán and Robins, "Causal Inference: What If" (2020), chapter 13. The patients' other features are
taken as given. Each silo predicts with its own site effect, and adds what that leaves uncertain.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from ...method import Array, Arrays
from .families import Independent
from .objective import Solved
from .sandwich import by_unit
from .site_effect import SiteEffect


@dataclass(frozen=True)
class Standardisation:
    name: str  # of the mean: a "risk" is for each row, and a "rate" for each unit of exposure
    likelihood: Callable[[Arrays, pl.DataFrame], Independent]
    unweighted: Callable[[Arrays, pl.DataFrame], Independent]
    precision: Callable[[Arrays], float]  # of the sites' effects

    def sums(
        self, model: Arrays, frame: pl.DataFrame, arms: Iterable[pl.DataFrame], groups: Array
    ) -> Arrays:
        """At a silo. `arms` are the frame under each treatment, and `groups` has a row a
        group, with its members' weights."""
        site = SiteEffect(self.likelihood(model, frame), model["weights"], self.precision(model))
        means, gradients, levers = [], [], []
        for treated in (self.unweighted(model, arm) for arm in arms):
            eta = treated.x @ model["weights"] + site.value
            slopes = groups * treated.pieces(eta).curvature  # of the mean, as links are canonical
            means.append(groups @ treated.family.mean(eta + treated.offset))
            gradients.append(slopes @ (treated.x - site.center))
            levers.append(slopes.sum(axis=1))
        spread, shared = site.variance, np.zeros(len(site.center))
        if model["robust"] and site.variance:
            scores = by_unit(*site.scores())
            products = scores[:, -1] @ scores * site.variance
            spread, shared = products[-1] * site.variance, products[:-1]
        exposure = np.exp(treated.offset) if self.name == "rate" else np.ones(frame.height)
        lever = np.transpose(levers)
        return {
            "exposure": groups @ exposure,
            "means": np.transpose(means),
            "gradients": np.stack(gradients, axis=1),
            "sites": lever[:, :, None] * lever[:, None, :] * spread,
            "shared": lever[:, :, None] * shared,
        }

    def contrasts(self, total: Arrays, solved: Solved) -> dict[str, Arrays]:
        """By measure, the estimate and error of each later arm against the first, group by group.

        Those of a ratio are on the log scale.
        """
        means, gradients = total["means"], total["gradients"]
        turned = gradients.transpose(0, 2, 1)
        shared = total["shared"] @ solved.inverse @ turned
        sites = (total["sites"] + shared + shared.transpose(0, 2, 1)) * (solved.robust or 1)
        covariance = gradients @ solved.covariance @ turned + sites

        def compared(values: Array, slopes: Array) -> Arrays:
            scaled = covariance * slopes[:, :, None] * slopes[:, None, :]
            own = np.diagonal(scaled, axis1=1, axis2=2)
            variances = np.maximum(own[:, 1:] + own[:, :1] - 2 * scaled[:, 0, 1:], 0)
            estimates = values[:, 1:] - values[:, :1]
            return {"estimate": estimates.ravel(), "std_error": np.sqrt(variances).ravel()}

        per = np.ones_like(means) / total["exposure"][:, None]
        return {
            f"{self.name}_ratio": compared(np.log(means), 1 / means),
            f"{self.name}_difference": compared(means * per, per),
        }
