"""`recipe`: a recipe from a package that each silo's operator installs and allows."""

import json
import traceback
from dataclasses import replace
from typing import Any, Literal, Self, cast

import numpy as np
import polars as pl
from pydantic import Field

from ....core.arrays import nested, under
from ....core.errors import CosiloError
from ...cells.columns import Column
from ...method import Agreement, AnalysisSettings, Array, Arrays
from ...method.packages import PackageOptions, PackageSettings
from ...training.supervised import TargetOptions
from .examples import BlankMasks, SiloExamples
from .recipe import ArrayRecipe, BaseRecipe, Recipe
from .recipe_learner import Pass, RecipeLearner


class RecipeOptions(PackageOptions, TargetOptions):
    package: str = Field(
        description="A subclass of `Recipe` or `ArrayRecipe`, as `module:Class`.",
        examples=["softmax:Softmax"],
    )
    settings: PackageSettings = Field({}, description="The arguments of that class, by name.")
    target: str | tuple[str, ...] = Field(  # type: ignore[assignment]
        description="The column to predict. A custom task may list several of numbers, or none.",
        examples=["y"],
    )
    task: Literal["binary", "multiclass", "regression", "custom"] | None = Field(  # type: ignore[assignment]
        None,
        description="With `custom`, the recipe's loss and metrics are the only scores. Default: "
        "that for an image, a text or a list; `multiclass` for over two classes; else `binary`.",
    )


def is_custom(analysis: AnalysisSettings) -> bool:
    options = cast(RecipeOptions, analysis.model)
    listed = analysis.features.get(options.target) if isinstance(options.target, str) else None
    needed = not isinstance(options.target, str) or bool(listed and listed.type != "number")
    if needed and options.task not in (None, "custom"):
        raise CosiloError('Only task = "custom" has such a target. Remove task.')
    return needed or options.task == "custom"


class Packaged(RecipeLearner[RecipeOptions]):
    def __new__(cls, analysis: AnalysisSettings, agreed: Agreement) -> Self:
        return super().__new__(cast(Any, cls.custom()) if is_custom(analysis) else cls)

    @classmethod
    def custom(cls) -> "type[CustomTask]":
        return CustomTask

    def make_recipe(self) -> BaseRecipe:
        options = self.options
        if not (
            isinstance(kind := options.load(), type) and issubclass(kind, Recipe | ArrayRecipe)
        ):
            raise CosiloError(
                f"{options.package} is not a subclass of Recipe or ArrayRecipe. Correct package, "
                'or for a function set kind = "torch".'
            )
        try:
            return cast(BaseRecipe, kind(**options.arguments()))
        except Exception:  # it has seen no row, so its text is safe to show
            raise CosiloError(
                f"{options.package} could not be made. Correct it, or its settings.\n"
                + traceback.format_exc(-3)
            ) from None


class CustomTask(Packaged):
    """Any outputs and any target, such as a mask: cosilo only adds up the recipe's scores."""

    def read_target(self) -> None:
        options, features = self.options, self.analysis.features
        if options.classes or options.positive or options.negative:
            raise CosiloError(
                "A custom task has no classes. List the target's levels as a feature."
            )
        self._targets = []
        for name in [options.target] if isinstance(options.target, str) else options.target:
            column = features[name].column(name) if name in features else Column(name, "number")
            self._targets.append(replace(column, outcome=True))
        if len(self._targets) > 1 and any(column.kind == "text" for column in self._targets):
            raise CosiloError("An image or a text must be the only target. Remove the others.")
        self.task, self.target = cast(Any, "custom"), ""
        self.classes, self.finds_classes = (), False
        self.default_metric, self.metric_names = "loss", ("loss",)

    def make_recipe(self) -> BaseRecipe:
        if not (recipe := super().make_recipe()).defines("loss"):
            raise CosiloError("A custom task needs the recipe's own `loss`. Add that method.")
        return recipe

    def outcomes(self) -> list[Column]:
        return self._targets

    def counted(self) -> Arrays:
        return self.with_rare_features()

    def width(self, state: Arrays) -> int:
        return sum(len(column.levels) or 1 for column in self._targets)

    def first_outputs(self, state: Arrays) -> None:
        return None

    def targets(self, state: Arrays, frame: pl.DataFrame) -> Any:
        names, blank = [column.name for column in self._targets], np.zeros(frame.height, np.float32)
        if not isinstance(self.options.target, str):
            cells = [frame[name].to_numpy() if name in frame else blank for name in names]
            return np.array(cells, np.float32).reshape(len(names), frame.height).T
        (column,) = self._targets
        if column.kind != "text":
            values = frame[column.name].to_numpy() if column.name in frame else blank
            return values.astype(np.int64 if column.levels else np.float32)
        if column.name in frame:
            return self.column(frame[column.name], column)
        images = (self.column(frame[c.name], c) for c in self.media if c.image)
        return BlankMasks(next(images, None)) if column.image else pl.Series([""] * frame.height)

    def evaluate(self, model: Arrays, examples: SiloExamples, scored: bool) -> Pass:
        runner, sums, losses = self.runner(model), self.own_metrics.zeros(), np.zeros(2)
        size = self.batch_size()

        def read(outputs: Any, targets: Any) -> None:
            rows = min(size, len(examples) - losses[1])
            losses[:] += [runner.array(self.recipe.loss(outputs, targets)).mean() * rows, rows]
            self.own_metrics.add(sums, outputs, targets, runner.array)

        runner.each_batch(model, examples, size, read)
        return Pass(np.zeros(0), sums | {"loss": losses})

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        return nested("own", self.passed(model, frame).sums)

    def metrics(self, sums: Arrays) -> dict[str, float]:
        return self.own_metrics.of(under("own", sums))

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        self.before_predicting(model)
        runner, parts = self.runner(model), []

        def read(outputs: Any, targets: Any) -> None:
            columns = self.recipe.predict(outputs).items()
            parts.append(pl.DataFrame({name: _cells(runner.array(v)) for name, v in columns}))

        runner.each_batch(model, self.examples_of(model, frame), self.batch_size(), read)
        return pl.concat(parts) if parts else pl.DataFrame(schema={"prediction": pl.Float64})


def _cells(values: Array) -> Any:
    """A row's array becomes JSON, which any table can hold."""
    if values.ndim > 1:
        return [json.dumps(row.tolist(), separators=(",", ":")) for row in values]
    return values.astype(np.float64) if values.dtype.kind in "biuf" else values
