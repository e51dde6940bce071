"""Linear, logistic and Poisson regression."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError, DataError
from ...cells.columns import UNIT, Column
from ...evaluation.scores import binary_sums, curves_of, metrics_of, regression_sums
from ...method.outcome import Outcome
from ...method.study import AnalysisSettings
from ...method.sums import Agreement, Rows
from .families import Binomial, Family, Gaussian, Independent, PoissonFamily
from .likelihood import Likelihood
from .options import GlmOptions, LogisticOptions, PoissonOptions
from .regression import Regression


class Glm(Regression):
    family: Family

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        assert isinstance(analysis.model, GlmOptions)
        self.target = analysis.model.target
        self.intercept = self.centered = analysis.model.intercept
        super().__init__(analysis, agreed)

    def offset(self, frame: pl.DataFrame) -> Array:
        return np.zeros(frame.height)

    def likelihood(self, state: Arrays, frame: pl.DataFrame) -> Independent:
        x = self.design.matrix(state, frame, ones=self.intercept)
        y = frame[self.target].to_numpy() - state.get("target_center", 0.0)
        y /= state.get("target_scale", 1.0)
        return Independent(self.family, x, y, self.offset(frame), frame[UNIT].to_numpy())

    def parts(self, state: Arrays, rows: Rows) -> Iterator[Likelihood]:
        """Making the terms again in slices costs little, and halves a silo's memory."""
        return (self.likelihood(state, part) for part in self.slices(rows.train))

    def totals(self, frame: pl.DataFrame) -> Array:
        """The target's sum, and the exposure over which it arose."""
        exposure = PoissonFamily().mean(self.offset(frame)).sum()
        return np.array([frame[self.target].to_numpy().sum(), exposure])

    def baseline(self, state: Arrays) -> float:
        return self.family.link(state["totals"][0] / state["totals"][1])

    def small_sample(self, rows: int, units: int) -> float:
        return units / (units - 1) * (rows - 1) / (rows - len(self.names))  # as statsmodels

    def _whole(self, model: Arrays, frame: pl.DataFrame, eta: Array) -> Array:
        """The linear predictor in the target's own units, with the offset."""
        whole: Array = eta * model.get("target_scale", 1.0) + model.get("target_center", 0.0)
        return whole + self.offset(frame)

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        eta = self._whole(model, frame, self.linear_predictor(model, frame))
        return pl.DataFrame({"prediction": self.family.mean(eta)})

    def sums(self, model: Arrays, eta: Array, y: Array) -> Arrays:
        return regression_sums(self.family.mean(eta), y, model.get("target_center", 0.0))

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        eta = self._whole(model, frame, self.linear_predictor(model, frame))
        return self.sums(model, eta, frame[self.target].to_numpy())

    def training_score(self, model: Arrays, rows: Rows) -> Arrays:
        eta = self._whole(model, rows.train, self.likelihood_of(model, rows).x @ model["weights"])
        return self.sums(model, eta, rows.train[self.target].to_numpy())

    def metrics(self, sums: Arrays) -> dict[str, float]:
        return metrics_of(sums)

    def score_outcome(self, sums: Arrays) -> Outcome:
        return curves_of(sums)


class Linear(Glm):
    Options = GlmOptions
    family = Gaussian()
    default_metric = "rmse"
    loss_factor = 2.0  # the mean squared error
    has_dispersion = True

    def outcomes(self) -> list[Column]:
        return [Column(self.target, "number", outcome=True)]

    def scaled_target(self) -> str:
        return self.target

    def check_outcome(self, state: Arrays) -> None:
        """Any numbers will do."""

    def baseline(self, state: Arrays) -> float:
        return 0.0  # the target is centred

    def typical_curvature(self, state: Arrays) -> float:
        return 1.0


class Logistic(Glm):
    Options = LogisticOptions
    family = Binomial()
    default_metric = "auroc"
    ratio = "odds_ratio"

    def outcomes(self) -> list[Column]:
        assert isinstance(self.analysis.model, LogisticOptions)
        return [Column(self.target, "binary", positive=self.analysis.model.positive, outcome=True)]

    def check_outcome(self, state: Arrays) -> None:
        if round(state["totals"][0]) in (0, round(state["totals"][1])):
            raise CosiloError(
                f"The target {self.target!r} has only one class in all silos together. "
                "Check positive in [model], and the [where] filter."
            )

    def typical_curvature(self, state: Arrays) -> float:
        return 0.25  # the most that it can be, so the first step cannot overshoot

    def sums(self, model: Arrays, eta: Array, y: Array) -> Arrays:
        return binary_sums(eta, y)


class Poisson(Glm):
    Options = PoissonOptions
    family = PoissonFamily()
    default_metric = "deviance"
    ratio = "rate_ratio"

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        assert isinstance(analysis.model, PoissonOptions)
        self.logged, self.exposure = analysis.model.offset, analysis.model.exposure
        super().__init__(analysis, agreed)

    def outcomes(self) -> list[Column]:
        columns = [Column(self.target, "number", minimum=0, outcome=True)]
        if self.logged is not None:
            columns.append(Column(self.logged, "number"))
        if self.exposure is not None:
            columns.append(Column(self.exposure, "number", minimum=0))
        return columns

    def offset(self, frame: pl.DataFrame) -> Array:
        offset = super().offset(frame)
        if self.logged is not None:
            offset += frame[self.logged].to_numpy()
        if self.exposure is not None:
            offset += np.log(np.maximum(frame[self.exposure].to_numpy(), 1e-300))
        return offset

    def totals(self, frame: pl.DataFrame) -> Array:
        if self.exposure is not None and (frame[self.exposure] <= 0).any():
            raise DataError(
                f"The exposure {self.exposure!r} is zero in some rows. Leave them out with "
                f"[where] {self.exposure} = {{ above = 0 }}."
            )
        if self.logged is not None and (frame[self.logged].abs() > 40).any():
            raise DataError(
                f"The offset {self.logged!r} is too large to be a logarithm. For a column such "
                "as person-years, write exposure in place of offset."
            )
        return super().totals(frame)

    def check_outcome(self, state: Arrays) -> None:
        if state["totals"][0] <= 0:
            raise CosiloError(
                f"The target {self.target!r} is zero in every row. Check the [where] filter."
            )

    def typical_curvature(self, state: Arrays) -> float:
        return float(state["totals"][0] / state["rows"])

    def first_curvatures(self, state: Arrays, frame: pl.DataFrame) -> Array:
        """A row's curvature is its mean: the overall one at first, and near its count at last."""
        curvatures = super().first_curvatures(state, frame)
        curvatures += frame[self.target].to_numpy()
        return curvatures

    def sums(self, model: Arrays, eta: Array, y: Array) -> Arrays:
        return super().sums(model, eta, y) | {"loss": np.array(self.family.pieces(eta, y).loss)}

    def metrics(self, sums: Arrays) -> dict[str, float]:
        metrics = metrics_of(sums)
        return metrics | {"deviance": 2 * metrics["loss"]} if metrics else {}
