"""The sums that private models share, and how they divide a run's privacy."""

import math
from abc import abstractmethod
from collections.abc import Collection
from typing import ClassVar

import numpy as np
import polars as pl

from ...core.arrays import NO_ARRAYS, Array, Arrays
from ...core.errors import CosiloError
from ...core.settings import suggestion
from ..features.design import Design
from ..features.scaling import target_scaling
from ..method import Agreement, AnalysisSettings, Fit, Loop, Own, Predictor, Rows, Sum, Sums, Total
from .bounds import Bounds
from .evaluation import NoisyEvaluation
from .patients import finite, row_weights
from .scaling import NoisyCount, NoisyImpute, NoisyScale, Spread
from .scorecard import Scored
from .sums import Noisy, NoisySum

# Shares of the cost to a training patient. The fit gets the rest.
_COUNT, _IMPUTE, _SCALE, _TRAINING_SCORE = 0.015, 0.04, 0.12, 0.05

_CLASSIFIED = ("loss", "accuracy", "accuracy_silo_mean")
_NUMERIC = ("loss", "rmse", "mae", "r2")
METRICS = {
    "binary": (*_CLASSIFIED, "auroc"),
    "multiclass": _CLASSIFIED,
    "regression": _NUMERIC,
    "poisson": (*_NUMERIC, "deviance"),
}


class NoisyFit(Loop):
    """Noisy gradient steps on all rows. Its result is the mean of the weights after a burn-in."""

    reveals: ClassVar[str]
    rounds: ClassVar[int]  # by default
    steps: ClassVar[int]  # at the least
    burn_in: ClassVar[float]  # the share of the steps that the mean leaves out
    sum: NoisySum

    def __init__(self, method: Predictor, share: float) -> None:
        rounds = method.training.rounds or self.rounds
        each = math.ceil(self.steps / rounds)
        sum = Sum(self.measure, self.reveals, name="fit", times=each * rounds, per_round=each)
        self.sum, self._model = NoisySum(method, share, sum, self.blocks), method.model

    @abstractmethod
    def run(self, model: Arrays, patients: float, spread: Spread) -> Sums[Arrays]:
        """`model` holds the scaling, and for a network any warm start."""

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {"gradient": 1}

    @abstractmethod
    def measure(self, state: Arrays, rows: Rows) -> Arrays: ...

    @abstractmethod
    def moved(self, state: Arrays, noisy: Noisy, step: int) -> Arrays:
        """The next `weights`, and any other entries of the state that change."""

    def advance(self, state: Arrays, total: Total, step: int) -> Arrays:
        moved = self.moved(state, self.sum.read(state, total), step)
        weights, news = moved["weights"], 1 / max(1, step + 1 - int(self.burn_in * self.sum.times))
        moved["_mean"] = (1 - news) * state.get("_mean", 0) + news * weights
        return state | moved | {"weights": weights.astype(state["weights"].dtype)}

    def end(self, state: Arrays) -> Arrays:
        return self._model(state) | {"weights": state["_mean"].astype(state["weights"].dtype)}


class PrivatePredictor(Predictor[Own]):
    """Goes before a kind's own class among the bases, and replaces its sums."""

    has_private_form = True
    why_unused = (
        "has no use under [privacy], where each step is one noisy sum over all rows of all silos, "
        "and only the last model is scored. Remove it."
    )
    also_reads: ClassVar[tuple[str, ...]] = ()  # further keys of [training]
    rescales: ClassVar[bool] = False  # whether a warm start's terms are scaled by today's rows
    design: Design
    target: str
    task: str  # a key of METRICS
    classes: tuple[str, ...] = ()

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        if self.training.strategy not in (None, "fedavg"):
            raise CosiloError(
                f"Strategy {self.training.strategy!r} has no differentially private form for kind "
                f'{self.options.kind!r}. Remove strategy, or set it to "fedavg".'
            )
        self.bounds = Bounds(self)
        if self.metric not in (known := METRICS[self.task]):
            raise CosiloError(
                f"A private run has no metric {self.metric!r}; {suggestion(self.metric, known)}"
            )

    def settings(self) -> Collection[str]:
        return "strategy", "rounds", "warm_start", "metric", *self.also_reads

    def actual(self, frame: pl.DataFrame) -> Array:
        """The target: 0 or 1, a class's position, or a number within its bounds."""
        return self.bounds.applied(frame)[self.target].to_numpy()

    def outcome_columns(self, frame: pl.DataFrame) -> list[Array]:
        """Values whose center and scale the fit needs, the target first."""
        return [self.actual(frame)]

    def _scored(
        self, model: tuple[Predictor, Arrays], inputs: pl.DataFrame, frame: pl.DataFrame
    ) -> Scored:
        predictions = model[0].predict(model[1], inputs)
        if self.task == "multiclass":
            chances = [predictions.get_column(f"probability_{name}") for name in self.classes]
            predicted = np.column_stack(chances)
        else:
            predicted = predictions["prediction"].to_numpy()
        return Scored(finite(predicted), self.actual(frame), row_weights(frame))

    @abstractmethod
    def descent(self, share: float) -> NoisyFit: ...

    def sums(self) -> list[Sum]:
        design, bounds, left = self.design, self.bounds, 1 - _COUNT - _SCALE - _TRAINING_SCORE
        self._count = NoisyCount(self, _COUNT)
        self._impute = [NoisyImpute(self, _IMPUTE, design, bounds)] if design.imputed else []
        self._scale = NoisyScale(self, _SCALE, design, bounds, self.outcome_columns)
        limits = bounds.limits.get(self.target, (0.0, 1.0))
        self._evaluation = NoisyEvaluation(self, _TRAINING_SCORE, self.task, limits, self._scored)
        self._fit = self.descent(left - _IMPUTE * len(self._impute))
        return [self._count, *self._impute, self._scale, self._fit.sum, *self._evaluation.sums]

    def run(self) -> Sums[Fit]:
        model, patients = NO_ARRAYS if self.rescales else self.start, (yield from self._count.run())
        for impute in self._impute if "fill" not in model else ():
            model = model | {"fill": (yield from impute.run())}
        spread = yield from self._scale.run(model.get("fill", np.zeros(0)), patients.divisor)
        scaling, target = spread.terms, {}
        if self.task in ("regression", "poisson"):
            target = {"center": spread.centers[0], "scale": spread.deviations[0]}
        if self.task == "regression":
            scaling = scaling | target_scaling(spread.centers[0], spread.deviations[0])
        model = yield from self._fit.run(scaling | model, patients.divisor, spread)
        return (yield from self._evaluation.run(model, patients, target))
