"""Linear, logistic and Poisson regression with differential privacy for each patient."""

import math

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...method.interface import merged
from ...method.outcome import Outcome
from ...method.study import AnalysisSettings
from ...method.sums import Agreement, Phase
from ...noisy.evaluation import evaluation
from ...noisy.predictor import PrivatePredictor, check_settings
from .glm import Glm, Linear, Logistic, Poisson
from .inference import coefficient_outcome
from .noisy_descent import NoisyDescent


class PrivateGlm(PrivatePredictor, Glm):
    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        assert analysis.privacy is not None
        self.privacy = analysis.privacy
        check_settings(analysis)
        for key, needed in {"robust": False, "standardize": True, "intercept": True}.items():
            if getattr(analysis.model, key) != needed:
                raise CosiloError(f"A private fit cannot change {key}; remove it from [model].")
        super().__init__(analysis, agreed)
        self.check()

    def opened(self, state: Arrays) -> Arrays:
        """A warm start's model becomes `_warm`, so that terms are scaled by today's rows."""
        if "weights" not in state:
            return state
        if len(state["weights"]) != len(self.names):
            raise CosiloError("The warm start's model has other terms. Remove warm_start.")
        return {"step": state["step"], "_warm": self.estimates(state)}

    def fit(self, share: float) -> Phase:
        return NoisyDescent(self, share)

    def target_scaling(self, state: Arrays) -> Arrays:
        return {}

    def residual_bound(self, state: Arrays, spreads: float) -> float:
        """So many of the target's standard deviations, if a residual can be that large."""
        low, high = self.bounds.limits.get(self.target, (0, 1))
        bound = min(high - low, spreads * float(state["outcome_scale"][0]))
        return bound / float(state.get("target_scale", 1))

    def outcome(self, state: Arrays) -> Outcome:
        fitted = coefficient_outcome(self.names, self.estimates(state), None, None, self.ratio)
        return merged(evaluation(state), fitted)


class PrivateLinear(PrivateGlm, Linear):
    task = "regression"

    def target_scaling(self, state: Arrays) -> Arrays:
        return {
            f"target_{key}": np.array(state[f"outcome_{key}"][0]) for key in ("center", "scale")
        }


class PrivateLogistic(PrivateGlm, Logistic):
    task = "binary"

    def baseline(self, state: Arrays) -> float:
        return self.family.link(float(np.clip(state["outcome_center"][0], 0.02, 0.98)))

    def typical_curvature(self, state: Arrays) -> float:
        return float(state["outcome_scale"][0]) ** 2


class PrivatePoisson(PrivateGlm, Poisson):
    task = "poisson"

    def outcome_columns(self, frame: pl.DataFrame) -> list[Array]:
        columns = super().outcome_columns(frame)
        if self.logged is not None or self.exposure is not None:
            columns.append(self.family.mean(self.offset(frame)))
        return columns

    def _means(self, state: Arrays) -> Array:
        """Of the target and any exposure, kept off zero."""
        means: Array = np.maximum(state["outcome_center"], state["outcome_scale"] / 20)
        return means

    def baseline(self, state: Arrays) -> float:
        target, *exposure = self._means(state)
        return self.family.link(target / math.prod(exposure))

    def typical_curvature(self, state: Arrays) -> float:
        return float(self._means(state)[0])
