"""What trees and networks share: a binary, multiclass or numeric target, and its scores."""

from abc import abstractmethod
from typing import ClassVar, Literal

import numpy as np
import polars as pl
from pydantic import Field

from ...core.arrays import Array, Arrays
from ...core.errors import CosiloError
from ..cells.columns import Column, Level, exactly
from ..evaluation import scores
from ..evaluation.predictor import evaluation
from ..method import study
from ..method.interface import Predictor, merged
from ..method.outcome import Outcome
from ..method.sums import Agreement

MAX_CLASSES = 100
_UNSEEN = 30.0  # how far a class that no training row has lies below the likeliest, in log odds


class TargetOptions(study.Options):
    target: str = Field(description="The column to predict.")
    task: Literal["binary", "multiclass", "regression"] | None = Field(
        None, description="Default: `multiclass` if over two classes are listed, else `binary`."
    )
    positive: Level | None = Field(
        None, description="The value of a binary target that counts as 1."
    )
    classes: tuple[Level, ...] = Field(
        (),
        max_length=MAX_CLASSES,
        description="The target's values. Needed for `multiclass`, unless they are whole numbers "
        f"from 0 to {MAX_CLASSES - 1}.",
    )


class Supervised(Predictor):
    """A subclass gives `outputs`: log odds, one logit a class, or the standardised target."""

    Options: ClassVar[type[study.Options]] = TargetOptions

    def __init__(self, analysis: study.AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        options = analysis.model
        assert isinstance(options, TargetOptions)
        self.target, self.positive = options.target, options.positive
        listed = analysis.features.get(self.target)
        levels = listed.levels if listed else ()
        self.merge = listed.merge if listed else {}
        self.classes = options.classes or levels
        self.task = options.task or ("multiclass" if len(self.classes) > 2 else "binary")
        if levels and self.classes != levels:
            raise CosiloError("classes differs from the target's levels in [features]; keep one.")
        self._check_target()
        self.finds_classes = self.task == "multiclass" and not self.classes
        if self.finds_classes:
            if analysis.privacy is not None:
                raise CosiloError("Under [privacy] the classes are public; list them as classes.")
            self.classes = tuple(str(code) for code in range(MAX_CLASSES))
        self.default_metric = {"binary": "auroc", "regression": "rmse"}.get(self.task, "loss")
        if not self.features():
            raise CosiloError(f"Kind {options.kind!r} needs a feature; add one to [features].")

    def _check_target(self) -> None:
        classes, positive = self.classes, self.positive
        if len(set(classes)) < len(classes) or len(classes) == 1 or len(classes) > MAX_CLASSES:
            raise CosiloError(f"List 2 to {MAX_CLASSES} classes of the target, each once.")
        if self.task == "regression" and classes:
            raise CosiloError("A regression target has no classes; remove them, or change task.")
        if self.task == "binary" and len(classes) > 2 and positive is None:
            raise CosiloError(
                f'The target has {len(classes)} classes. Set task = "multiclass", or name one '
                "class as positive."
            )
        if positive is not None and self.task != "binary":
            raise CosiloError('positive is for task = "binary"; remove it, or change task.')
        if positive is not None and classes and positive not in classes:
            raise CosiloError(f"positive must be one of the classes: {', '.join(classes)}.")

    def outcomes(self) -> list[Column]:
        if self.classes:
            return [Column(self.target, "level", self.classes, self.merge, outcome=True)]
        if self.task == "binary":
            return [Column(self.target, "binary", positive=self.positive, outcome=True)]
        return [Column(self.target, "number", outcome=True)]

    def unusable(self, state: Arrays) -> list[str]:
        """The features whose sums could be those of a few rows or silos."""
        pairs = zip(self.features(), state.get("usable", ()), strict=False)
        return [column.name for column, usable in pairs if not usable]

    def blanked(self, state: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        """The frame with every value of those features missing."""
        blanks = [pl.when(False).then(exactly(name)) for name in self.unusable(state)]
        return frame.with_columns(blanks) if blanks else frame

    def codes(self, state: Arrays) -> Array:
        """Which of `classes` a multiclass model has outputs for."""
        return state["classes"] if self.finds_classes else np.arange(len(self.classes))

    def width(self, state: Arrays) -> int:
        """The model's outputs for one row."""
        return len(self.codes(state)) if self.task == "multiclass" else 1

    def labels(self, state: Arrays, frame: pl.DataFrame) -> Array:
        """0 or 1, the place of the class's output (-1 for none), or the standardised target."""
        values = frame[self.target].to_numpy()
        if self.task == "regression":
            values = (values - state["target_center"]) / state["target_scale"]
        elif self.task == "multiclass":
            places = np.full(len(self.classes), -1)
            places[self.codes(state)] = np.arange(self.width(state))
            values = places[values]
        elif self.classes:
            positive = 1 if self.positive is None else self.classes.index(self.positive)
            values = (values == positive).astype(np.float64)
        return values

    @abstractmethod
    def outputs(self, model: Arrays, frame: pl.DataFrame) -> Array:
        """A matrix with `width` columns."""

    def means(self, outputs: Array) -> Array:
        """Outputs on the scale of the labels: probabilities, or the standardised target."""
        if self.task == "multiclass":
            return np.exp(scores.log_softmax(outputs))
        return scores.sigmoid(outputs) if self.task == "binary" else outputs

    def errors(self, outputs: Array, labels: Array) -> Array:
        """The gradient of each row's loss (log loss, or half the square) in its outputs."""
        if self.task != "multiclass":
            return np.subtract(self.means(outputs), labels[:, None], dtype=outputs.dtype)
        errors = self.means(outputs)
        errors[np.arange(len(labels)), labels] -= 1
        return errors

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        means = self.means(self.outputs(model, frame).astype(np.float64))
        if self.task == "regression":
            means = means * model["target_scale"] + model["target_center"]
        if self.task != "multiclass":
            return pl.DataFrame({"prediction": means[:, 0]})
        names = pl.Series([self.classes[code] for code in self.codes(model)])
        chances = {f"probability_{name}": means[:, i] for i, name in enumerate(names)}
        return pl.DataFrame({"prediction": names.gather(means.argmax(axis=1))} | chances)

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        return self.score_outputs(model, self.outputs(model, frame), self.labels(model, frame))

    def score_outputs(self, model: Arrays, outputs: Array, labels: Array) -> Arrays:
        outputs = outputs.astype(np.float64, copy=False)
        if self.task == "binary":
            return scores.binary_sums(outputs[:, 0], labels)
        if self.task == "multiclass":
            unseen = outputs.max(axis=1, keepdims=True) - _UNSEEN
            return scores.multiclass_sums(np.hstack([outputs, unseen]), labels)
        scale = model["target_scale"]
        return scores.regression_sums(outputs[:, 0] * scale, labels * scale)

    def metrics(self, sums: Arrays) -> dict[str, float]:
        return scores.metrics_of(sums)

    def score_outcome(self, sums: Arrays) -> Outcome:
        return scores.curves_of(sums)

    def outcome(self, state: Arrays) -> Outcome:
        notes = [
            f"Feature {name!r} was left out: fewer than {self.agreed.min_silos} silos (min_silos) "
            f"or {self.agreed.min_cell} rows (min_cell) have a value for it."
            for name in self.unusable(state)
        ]
        return merged(evaluation(self, state), Outcome(notes=notes))
