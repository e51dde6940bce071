"""The sums that private models share, and how they divide a run's privacy."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import ClassVar, Literal

import numpy as np
import polars as pl

from ...core.arrays import NO_ARRAYS, Array, Arrays
from ...core.errors import CosiloError
from ..features.design import Design
from ..features.scaling import target_scaling
from ..method import Agreement, AnalysisSettings, Fit, Own, Predictor, Rows, Sum, Sums
from ..training.supervised import Supervised, Target
from .bounds import Bounds
from .calibration import ClassCalibration, MeanCalibration
from .evaluation import NoisyEvaluation
from .fit import NoisyFit
from .patients import finite, row_weights
from .scaling import NoisyCount, NoisyImpute, NoisyScale, Spread
from .scorecard import Scored
from .sums import NoisySum
from .tail import NoisyTail

# Shares of the cost to a training patient. The fit gets the rest.
_COUNT, _IMPUTE, _SCALE, _TAIL, _TRAINING_SCORE = 0.015, 0.04, 0.12, 0.06, 0.05
_CALIBRATE_MEAN, _CALIBRATE_CLASSES = 0.16, 0.1

_BOUNDED = {"bounded": np.array(True)}


class PrivatePredictor(Predictor[Own]):
    """A kind's private form lists this before the kind's own class, whose sums it replaces."""

    has_private_form = True
    why_unused = (
        "has no use under [privacy], where each step is one noisy sum over all rows of all silos, "
        "and only the last model is scored. Remove it."
    )
    also_reads: ClassVar[tuple[str, ...]] = ()  # further keys of [training]
    rescales: ClassVar[bool] = False  # whether a warm start's terms are scaled by today's rows
    design: Design
    target: str
    task: str  # a key of the scorecard's SUMS
    classes: tuple[str, ...] = ()

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        if self.training.strategy not in (None, "fedavg"):
            raise CosiloError(
                f"Strategy {self.training.strategy!r} has no differentially private form for kind "
                f'{self.options.kind!r}. Remove strategy, or set it to "fedavg".'
            )
        self.bounds = Bounds(self)

    def settings(self) -> Collection[str]:
        return "strategy", "rounds", "warm_start", "metric", *self.also_reads

    def actual(self, frame: pl.DataFrame) -> Array:
        """The target: 0 or 1, a class's position, or a number."""
        return frame[self.target].to_numpy()

    def outcome_columns(self, frame: pl.DataFrame) -> list[Array]:
        """Values whose center and scale the fit needs, the target first."""
        return [self.actual(frame)]

    def model(self, state: Arrays) -> Arrays:
        return super().model(state) | {name: state[name] for name in _BOUNDED if name in state}

    def as_trained(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        """The rows with features held to their bounds, if the model was trained that way."""
        bounded = _BOUNDED.keys() <= model.keys()
        return self.bounds.applied(frame, self.design.columns) if bounded else frame

    @abstractmethod
    def shifted(self, model: Arrays, shift: Array) -> Arrays:
        """The model with `shift` added to each of its outputs, before any link."""

    def _scored(
        self, model: tuple[Predictor, Arrays], inputs: pl.DataFrame, frame: pl.DataFrame
    ) -> Scored:
        predictions = model[0].predict(model[1], inputs)
        if self.task == "multiclass":
            chances = [predictions.get_column(f"probability_{name}") for name in self.classes]
            predicted = np.column_stack(chances)
        else:
            predicted = predictions["prediction"].to_numpy()
        if self.task == "binary":
            predicted = np.column_stack([1 - predicted, predicted])
        return Scored(finite(predicted), self.actual(frame), row_weights(frame))

    def _trained_on(self, model: Arrays, rows: Rows) -> Scored:
        return self._scored((self, model), rows.train, rows.train)

    @abstractmethod
    def descent(self, share: float) -> NoisyFit: ...

    def survey(self) -> list[NoisySum]:
        """The sums that `surveyed` makes."""
        design, bounds = self.design, self.bounds
        self._impute = [NoisyImpute(self, _IMPUTE, design, bounds)] if design.imputed else []
        self._scale = NoisyScale(self, _SCALE, design, bounds, self.outcome_columns)
        return [*self._impute, self._scale]

    def surveyed(self, model: Arrays, patients: float) -> Sums[tuple[Arrays, Spread]]:
        """A warm start's `model`, if any, with what the fit must know of the features."""
        for impute in self._impute if "fill" not in model else ():
            model = model | {"fill": (yield from impute.run())}
        spread = yield from self._scale.run(model.get("fill", np.zeros(0)), patients)
        return spread.terms | model, spread

    def calibration(self) -> Sequence[MeanCalibration | ClassCalibration]:
        """The sum, if any, that undoes the bias of clipping."""
        parts, task = (self._trained_on, self.shifted), self.task
        if not self._tail:
            return [ClassCalibration(self, _CALIBRATE_CLASSES, *parts, binary=task == "binary")]
        counts = task == "poisson"
        return [MeanCalibration(self, _CALIBRATE_MEAN, *parts, self._limits, multiplies=counts)]

    def sums(self) -> list[Sum]:
        bounded = self.bounds.limits
        self._limits = limits = bounded.get(self.target, (0.0, 1.0))
        self._count = NoisyCount(self, _COUNT)
        self._tail = [NoisyTail(self, _TAIL, self.target, limits)] * (self.target in bounded)
        before, self._calibration = [self._count, *self.survey(), *self._tail], self.calibration()
        taken = _TRAINING_SCORE + sum(each.share for each in (*before, *self._calibration))
        self._fit = self.descent(1 - taken)
        self._evaluation = NoisyEvaluation(self, _TRAINING_SCORE, self.task, limits, self._scored)
        return [*before, self._fit.sum, *self._calibration, *self._evaluation.sums]

    def _reaches(self, model: Arrays, center: float) -> Arrays:
        """How far the bounds let a prediction lie from its target, and from the center."""
        (low, high), predicted = self._limits, self.predict(model, self.bounds.made_up())
        lowest, highest = np.clip(
            np.quantile(finite(predicted["prediction"].to_numpy()), [0, 1]), low, high
        )
        reach, span = max(high - lowest, highest - low), max(highest - center, center - lowest)
        return {"reach": np.array(reach), "span": np.array(span)}

    def run(self) -> Sums[Fit]:
        model, patients = NO_ARRAYS if self.rescales else self.start, (yield from self._count.run())
        model, spread = yield from self.surveyed(model, patients.divisor)
        known: Arrays = {}
        for tail in self._tail:
            spread = yield from tail.run(spread)
            known = {"center": spread.centers[0], "scale": spread.deviations[0]}
        if self.task == "regression":
            model = target_scaling(spread.centers[0], spread.deviations[0]) | model
        model = (yield from self._fit.run(model, patients.divisor, spread)) | _BOUNDED
        for calibration in self._calibration:
            model = yield from calibration.run(model, patients.divisor, known)
        if self._tail:
            known |= self._reaches(model, spread.centers[0])
        return (yield from self._evaluation.run(model, patients, known))


class PrivateSupervised(PrivatePredictor[Target], Supervised[Target]):
    """The private form of trees or a network, whose target may be one of several classes."""

    task: Literal["binary", "multiclass", "regression"]

    def actual(self, frame: pl.DataFrame) -> Array:
        return super().actual(frame) if self.task == "regression" else self.labels({}, frame)

    def outcome_columns(self, frame: pl.DataFrame) -> list[Array]:
        return super().outcome_columns(frame) if self.task == "regression" else []
