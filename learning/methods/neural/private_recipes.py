"""Recipes with differential privacy for each patient."""

from typing import Any

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...method import Fit, Outcome, Rows, Sum, Sums
from ...noisy.intervals import Estimate, stated
from ...noisy.patients import finite, held_out, row_weights
from ...noisy.predictor import PrivateSupervised
from ...noisy.scaling import NO_SPREAD, NoisyCount, Spread
from ...noisy.scorecard import WORST_LOSS
from ...noisy.sums import NoisySum
from ...training.supervised import Target
from .examples import SiloExamples
from .image import Image, ImageOptions
from .packaged import CustomTask, Packaged, RecipeOptions
from .pretrained import Tune
from .pytorch import Torch, TorchOptions
from .recipe import Recipe
from .recipe_learner import Pass, RecipeLearner
from .sampled_descent import SampledDescent, per_example
from .text import Text, TextOptions

_COUNT = 0.015  # of the cost to a training patient


class PrivateRecipe(PrivateSupervised[Target], RecipeLearner[Target]):
    also_reads = ("learning_rate",)
    why_unused = (
        "has no use under [privacy], where each step is one noisy sum over a sample of the "
        "patients of all silos, and only the last model is scored. Remove it."
    )
    task: Any

    def descent(self, share: float) -> SampledDescent:
        recipe = self.recipe
        if not isinstance(recipe, Recipe) or recipe.kept or recipe.defines("train", "dataset"):
            raise CosiloError(
                "Under [privacy] cosilo takes the steps, on each example's loss. That needs a "
                "PyTorch recipe without its own `train`, `dataset` or `kept`. Remove those, or "
                "[privacy]."
            )
        if self.metric in recipe.metrics and self.task != "custom":
            raise CosiloError(
                'Under [privacy] only task = "custom" has a recipe\'s own metrics. Name another.'
            )
        return SampledDescent(self, recipe, share)

    def survey(self) -> list[NoisySum]:
        return super().survey() if self.has_numbers else []

    def surveyed(self, model: Arrays, patients: float) -> Sums[tuple[Arrays, Spread]]:
        if not self.has_numbers:
            return model, NO_SPREAD
        return (yield from super().surveyed(model, patients))

    def _reaches(self, model: Arrays, center: float) -> Arrays:
        """No image or text can be made up, so a prediction may lie anywhere within the bounds."""
        low, high = self._limits
        return {"reach": np.array(high - low), "span": np.array(max(high - center, center - low))}

    def inputs(self, state: Arrays, frame: pl.DataFrame) -> Array:
        return finite(super().inputs(state, self.bounds.applied(frame, self.design.columns)))

    def evaluate(self, model: Arrays, examples: SiloExamples, scored: bool) -> Pass:
        outputs = per_example(self, model, examples).values(
            lambda found, _: found, self.width(model)
        )
        if not scored and np.isnan(outputs).any():  # whoever predicts may see the error
            return super().evaluate(model, examples, scored)
        return Pass(finite(outputs), {})

    def shifted(self, model: Arrays, shift: Array) -> Arrays:
        return model | {"shift": model.get("shift", 0) + shift}


class PrivateTorch(PrivateRecipe[TorchOptions], Torch):
    pass


class PrivateText(PrivateRecipe[TextOptions], Text):
    pass


class PrivateImage(PrivateRecipe[ImageOptions], Image):
    default_tune: Tune = "head"

    def surveyed(self, model: Arrays, patients: float) -> Sums[tuple[Arrays, Spread]]:
        return super().surveyed(self.side() | model, patients)


class PrivatePackaged(PrivateRecipe[RecipeOptions], Packaged):
    @classmethod
    def custom(cls) -> type[CustomTask]:
        return PrivateCustomTask


class PrivateCustomTask(PrivatePackaged, CustomTask):
    """Its scores are means over the held-out patients, of values that are held to a range."""

    def sums(self) -> list[Sum]:
        self._count = NoisyCount(self, _COUNT)
        before = [self._count, *self.survey()]
        self._descent = self.descent(1 - sum(each.share for each in before))
        scores = Sum(self._scores, "the final model's clipped scores", name="evaluate")
        blocks = dict.fromkeys(("held out", *self.metric_names), 1.0)
        self._test = NoisySum(self, 1.0, scores, blocks, "test")
        return [*before, self._descent.sum, self._test]

    def _ranges(self) -> Array:
        return np.array([WORST_LOSS, *[1.0] * len(self.recipe.metrics)])

    def _scores(self, model: Arrays, rows: Rows) -> Arrays:
        import torch

        def read(outputs: Any, targets: Any) -> Any:
            found = [f(outputs, targets) for f in (self.recipe.loss, *self.recipe.metrics.values())]
            ratios = (v[0].sum() / v[1].sum() if isinstance(v, tuple) else 1.0 * v for v in found)
            return torch.stack([ratio.float().mean() for ratio in ratios])

        frame, ranges = held_out(rows), self._ranges()
        values = per_example(self, model, self.examples_of(model, frame)).values(read, len(ranges))
        weights = row_weights(frame)
        sums = weights @ np.clip(finite(values) / ranges, 0, 1)
        return dict(zip(self.metric_names, sums, strict=True)) | {"held out": weights.sum()}

    def run(self) -> Sums[Fit]:
        patients = yield from self._count.run()
        model, _ = yield from self.surveyed(self.start, patients.divisor)
        model = yield from self._descent.run(model, patients.divisor)
        sums, errors = noisy = yield from self._test.estimate(model)
        totals = {name: Estimate.around(float(sums[name]), errors[name]) for name in sums}
        means = {
            name: totals[name].over(totals["held out"]).within(0, 1).through(most.__mul__)
            for name, most in zip(self.metric_names, self._ranges().tolist(), strict=True)
            if noisy.shows("held out")
        }
        rows = Estimate.around(patients.estimate, patients.error)
        note = (
            f"Each example's loss counts from 0 to {WORST_LOSS:g}, and each metric from 0 to 1."
            if means
            else "There are no scores: noise hides the held-out rows, if any."
        )
        outcome = Outcome(round(rows.value), notes=[note]) | stated(means, "test", {"rows": rows})
        return Fit(outcome, model)
