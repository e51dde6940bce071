"""Boosted trees with differential privacy for each patient."""

from collections.abc import Collection, Sequence

import numpy as np

from ....core.errors import CosiloError
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Sums
from ...noisy.calibration import ClassCalibration, MeanCalibration
from ...noisy.fit import NoisyFit
from ...noisy.predictor import PrivateSupervised
from ...noisy.scaling import NO_SPREAD, NoisyScale, Spread
from ...noisy.sums import NoisySum
from .noisy_boosting import NoisyBoost
from .noisy_quantiles import NoisyQuantiles
from .options import TreeOptions
from .trees import Trees

_QUANTILES, _TARGET = 0.06, 0.02  # shares of the cost to a training patient


class PrivateTrees(PrivateSupervised[TreeOptions], Trees):
    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert analysis.privacy is not None
        for key in ("min_leaf", "pruning"):
            if getattr(self.options, key) != TreeOptions.model_fields[key].default:
                raise CosiloError(
                    f"[model] {key} has no use under [privacy], where splits are random and a "
                    "small leaf is drawn to zero. Remove it."
                )
        if analysis.privacy.clip is not None:
            raise CosiloError("Trees bound each patient's error themselves; remove [privacy] clip.")

    def settings(self) -> Collection[str]:
        return "rounds", "learning_rate", "warm_start", "metric"

    def survey(self) -> list[NoisySum]:
        self._quantiles = NoisyQuantiles(self, _QUANTILES, self.bounds, self.options.bins)
        sums: list[NoisySum] = [self._quantiles] if self._quantiles.limits else []
        if self.task == "regression":
            self._scale = NoisyScale(self, _TARGET, None, self.bounds, self.outcome_columns)
            sums.append(self._scale)
        return sums

    def surveyed(self, model: Arrays, patients: float) -> Sums[tuple[Arrays, Spread]]:
        if not model:  # a warm start keeps its own bins
            model = yield from self._quantiles.run()
        if self.task == "regression":
            return model, (yield from self._scale.run(np.zeros(0), patients))
        return model, NO_SPREAD

    def descent(self, share: float) -> NoisyFit:
        return NoisyBoost(self, share)

    def calibration(self) -> Sequence[MeanCalibration | ClassCalibration]:
        """Only a regression needs one, since a class's error is never clipped."""
        return super().calibration() if self.task == "regression" else []

    def shifted(self, model: Arrays, shift: Array) -> Arrays:
        return model | {"baseline": model["baseline"] + shift}

    def run(self) -> Sums[Fit]:
        fit = yield from super().run()
        return fit | self.importance(fit.model)
