"""Linear, logistic and Poisson regression with differential privacy for each patient."""

import math

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Sums
from ...noisy.fit import NoisyFit
from ...noisy.predictor import PrivatePredictor
from ...noisy.scaling import Spread
from .glm import Glm, Linked
from .linear import Linear
from .logistic import Logistic
from .noisy_descent import NoisyDescent
from .objective import NullModel
from .options import GlmOptions, LogisticOptions, PoissonOptions
from .poisson import Poisson


class PrivateGlm(PrivatePredictor[Linked], Glm[Linked]):
    rescales = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        for key, refused in {"robust": True, "standardize": False, "intercept": False}.items():
            if getattr(analysis.model, key) is refused:
                raise CosiloError(f"A private fit cannot change {key}; remove it from [model].")
        super().__init__(analysis, agreed)

    def guessed(self, spread: Spread) -> NullModel:
        """The null model, from the noisy center and deviation of each of `outcome_columns`."""
        return self.null_model(spread.centers)

    def descent(self, share: float) -> NoisyFit:
        return NoisyDescent(self, share, self.bounds, self.guessed)

    def linear_predictor(self, model: Arrays, frame: pl.DataFrame) -> Array:
        return super().linear_predictor(model, self.as_trained(model, frame))

    def shifted(self, model: Arrays, shift: Array) -> Arrays:
        weights = model["weights"].copy()
        weights[:1] += shift
        return model | {"weights": weights}

    def run(self) -> Sums[Fit]:
        fit = yield from super().run()
        if rare := [self.names[i] for i in np.flatnonzero(fit.model["weights"] == 0)]:
            note = "These terms are set to 0, since noisy counts show too few patients for them"
            fit |= Outcome(notes=[f"{note}: {', '.join(rare)}."])
        return fit | self.described(fit.model)


class PrivateLinear(PrivateGlm[GlmOptions], Linear):
    task = "regression"


class PrivateLogistic(PrivateGlm[LogisticOptions], Logistic):
    task = "binary"

    def guessed(self, spread: Spread) -> NullModel:
        rate = float(np.clip(spread.centers[0], 0.02, 0.98))
        return NullModel(self.family.link(rate), float(spread.deviations[0]) ** 2)


class PrivatePoisson(PrivateGlm[PoissonOptions], Poisson):
    task = "poisson"

    def outcome_columns(self, frame: pl.DataFrame) -> list[Array]:
        exposure = [self.family.mean(self.offset(frame))] if self.outcomes()[1:] else []
        return [self.actual(frame), *exposure]

    def guessed(self, spread: Spread) -> NullModel:
        mean, *exposure = np.maximum(spread.centers, spread.deviations / 20)  # kept off zero
        return NullModel(self.family.link(mean / math.prod(exposure)), float(mean))
