"""What trees and networks share: a binary, multiclass or numeric target, and its scores."""

from abc import abstractmethod
from typing import Literal

import numpy as np
import polars as pl
from pydantic import Field
from typing_extensions import TypeVar

from ...core.errors import CosiloError
from ...core.results import MISSING_LEVEL
from ..cells.columns import Column, Level, Negative, binary_outcome
from ..evaluation import scores
from ..method import Agreement, AnalysisSettings, Array, Arrays, Options, Outcome, Predictor, Rows
from ..method.rules import LeftOutIfRare, Rule

MAX_CLASSES = 100
_UNSEEN = 30.0  # how far a class that no training row has lies below the likeliest, in log odds


class TargetOptions(Options):
    target: str = Field(description="The column to predict.", examples=["y"])
    task: Literal["binary", "multiclass", "regression"] | None = Field(
        None, description="Default: `multiclass` if over two classes are listed, else `binary`."
    )
    positive: Level | None = Field(
        None, description="The value of a binary target that counts as 1."
    )
    negative: Negative = ()
    classes: tuple[Level, ...] = Field(
        (),
        max_length=MAX_CLASSES,
        description="The target's values. Needed for `multiclass`, unless they are whole numbers "
        f"from 0 to {MAX_CLASSES - 1}.",
    )


Target = TypeVar("Target", bound=TargetOptions, default=TargetOptions, covariant=True)


class Supervised(Predictor[Target]):
    """A subclass gives `outputs`: log odds, one logit a class, or the standardised target."""

    metrics, score_outcome = staticmethod(scores.metrics_of), staticmethod(scores.curves_of)

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.read_target()
        if not self.features():
            raise CosiloError(f"Kind {self.options.kind!r} needs a feature; add one to [features].")

    def read_target(self) -> None:
        options, analysis = self.options, self.analysis
        self.target, self.positive = options.target, options.positive
        listed = analysis.features.get(self.target)
        if listed and listed.type == "image":
            raise CosiloError('A target that is an image needs kind = "recipe", and its own loss.')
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
        self.metric_names = scores.METRICS[self.task]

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
        if self.options.negative and (classes or self.task != "binary"):
            raise CosiloError('negative is for task = "binary" without classes. Remove it.')
        if positive is not None and classes and positive not in classes:
            raise CosiloError(f"positive must be one of the classes: {', '.join(classes)}.")

    def outcomes(self) -> list[Column]:
        if self.classes:
            return [Column(self.target, "level", self.classes, self.merge, outcome=True)]
        if self.task == "binary":
            return [binary_outcome(self.target, self.positive, self.options.negative)]
        return [Column(self.target, "number", outcome=True)]

    def tabular(self) -> list[Column]:
        """The features that become terms."""
        return self.features()

    def rules(self) -> list[Rule]:
        return [LeftOutIfRare(self.tabular())]

    def with_rare_features(self) -> Arrays:
        rare = {"usable": self.counts.usable, "merged": self.counts.merged}
        return self.start | rare | {"rows": np.array(self.counts.rows)}

    def counted(self) -> Arrays:
        """The warm start's model, if any, with what the counts say of features and classes."""
        start, counts, state = self.start, self.counts, self.with_rare_features()
        if self.task == "regression":
            return state
        found = np.flatnonzero([counts.cells[self.target, cell] for cell in self.classes or (0, 1)])
        if len(found) < 2:
            raise CosiloError(
                f"All training rows have the same {self.target!r}, so there is nothing to "
                "learn. Check positive, and the study's [where] filter."
            )
        if not np.isin(found, start.get("classes", found)).all():
            raise CosiloError(
                "The target has a class that the warm start lacks. Remove warm_start."
            )
        return {"classes": found} | state if self.finds_classes else state

    def codes(self, state: Arrays) -> Array:
        """Which of `classes` a multiclass model has outputs for."""
        return state["classes"] if self.finds_classes else np.arange(len(self.classes))

    def class_names(self, state: Arrays) -> list[str]:
        """The classes of a multiclass model, in the order of its outputs."""
        return [self.classes[code] for code in self.codes(state)]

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

    def base_rates(self, state: Arrays) -> Array:
        """The outputs of the best model that uses no feature, or zeros if no class was counted."""
        if self.task == "regression" or not self.counts.cells:
            return np.zeros(self.width(state))
        cells = self.classes or (0, 1)
        labels = self.labels(state, pl.DataFrame({self.target: range(len(cells))})).astype(np.int64)
        rows = np.array([self.counts.cells[self.target, cell] for cell in cells])
        sizes = np.bincount(labels[rows > 0], rows[rows > 0], max(self.width(state), 2))
        logs = np.log(np.maximum(sizes, 0.5) / self.counts.rows)
        return np.diff(logs) if self.task == "binary" else logs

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
        names = pl.Series(self.class_names(model))
        chances = {f"probability_{name}": means[:, i] for i, name in enumerate(names)}
        return pl.DataFrame({"prediction": names.gather(means.argmax(axis=1))} | chances)

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        return self.score_outputs(model, self.outputs(model, frame), self.labels(model, frame))

    def scored_rows(self, model: Arrays, frame: pl.DataFrame, rows: Rows) -> tuple[Array, Array]:
        return self.outputs(model, frame), self.labels(model, frame)

    def score_outputs(self, model: Arrays, outputs: Array, labels: Array) -> Arrays:
        outputs = outputs.astype(np.float64, copy=False)
        if self.task == "binary":
            return scores.binary_sums(outputs[:, 0], labels, model)
        if self.task == "multiclass":
            unseen = outputs.max(axis=1, keepdims=True) - _UNSEEN
            return scores.multiclass_sums(np.hstack([outputs, unseen]), labels)
        scale = model["target_scale"]
        return scores.regression_sums(outputs[:, 0] * scale, labels * scale)

    def left_out(self) -> Outcome:
        features, few = self.tabular(), f"fewer than {self.agreed.min_cell} rows (min_cell)"
        gone = [
            c.name for c, usable in zip(features, self.counts.usable, strict=True) if not usable
        ]
        notes = [
            f"Level {column.levels[old] if old >= 0 else MISSING_LEVEL!r} of {column.name!r} has "
            f"{few}, and was merged with {column.levels[new]!r}."
            for place, old, new in self.counts.merged
            for column in [features[place]]
        ]
        if gone:
            notes.append(
                f"Features left out: {', '.join(map(repr, gone))}. Each has values in fewer than "
                f"{self.agreed.min_silos} silos (min_silos), or {few} with a value, a 0 or a 1."
            )
        return Outcome(notes=notes)
