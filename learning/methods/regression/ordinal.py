"""The proportional odds model: logit P(class k or lower) = threshold k - x b.

McCullagh, "Regression models for ordinal data" (JRSS B, 1980).
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
from pydantic import Field

from ....core.errors import CosiloError
from ...cells.columns import UNIT, Column, Level
from ...evaluation.scores import METRICS, metrics_of, multiclass_sums, sigmoid
from ...features.products import gram
from ...method import Array, Arrays, Rows
from .families import Binomial, Independent
from .inference import own_units
from .objective import NullModel
from .options import RegressionOptions
from .regression import Regression

MAX_CLASSES = 50


class OrdinalOptions(RegressionOptions):
    target: str = Field(description="The column to explain.", examples=["y"])
    classes: tuple[Level, ...] = Field(
        (),
        max_length=MAX_CLASSES,
        description="The target's values, lowest first. Default: its levels in `[features]`.",
        examples=[["mild", "moderate", "severe"]],
    )


@dataclass(frozen=True)
class Cumulative(Independent):
    """A class between the bounds b < a has the chance F(a) (1 - F(b)) (1 - exp(b - a)).

    The first two factors are rows of a logistic model. The third depends on the thresholds alone,
    and `gaps` has, for each row that carries it, the terms of a - b.
    """

    gaps: Array

    def _gap_pieces(self, weights: Array) -> tuple[float, Array, Array]:
        """The loss, minus its slope, and its curvature. Disordered thresholds get a large loss."""
        widths = np.maximum(self.gaps @ weights[: self.gaps.shape[1]], 1e-12)
        widths[~self.gaps.any(axis=1)] = np.inf
        weight = 1.0 if self.weight is None else self.weight
        pull = 1 / np.expm1(widths)
        return (
            -(weight * np.log1p(-np.exp(-widths))).sum(),
            weight * pull,
            weight * pull * (1 + pull),
        )

    def descent(self, weights: Array) -> tuple[float, Array]:
        (loss, gradient), (more, pull, _) = super().descent(weights), self._gap_pieces(weights)
        gradient[: self.gaps.shape[1]] -= pull @ self.gaps
        return loss + more, gradient

    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        hessian, bend = super().derivatives(weights)[2], self._gap_pieces(weights)[2]
        hessian[: self.gaps.shape[1], : self.gaps.shape[1]] += gram(self.gaps, bend)
        return *self.descent(weights), hessian

    def scores(self, weights: Array) -> Array:
        scores = super().scores(weights)
        scores[:, : self.gaps.shape[1]] -= self.gaps * self._gap_pieces(weights)[1][:, None]
        return scores


class Ordinal(Regression[OrdinalOptions]):
    default_metric = "loss"
    metric_names = METRICS["multiclass"]
    ratio = "odds_ratio"
    only_exact = True

    def outcomes(self) -> list[Column]:
        target, classes = self.options.target, self.options.classes
        listed = self.analysis.features.get(target)
        if listed and listed.levels and classes not in ((), listed.levels):
            raise CosiloError("classes differs from the target's levels in [features]; keep one.")
        classes = classes or (listed.levels if listed else ())
        if not 3 <= len(set(classes)) == len(classes) <= MAX_CLASSES:
            raise CosiloError(
                f"List 3 to {MAX_CLASSES} values of the target as classes, lowest first and each "
                'once. For two, set kind = "logistic".'
            )
        return [Column(target, "level", classes, listed.merge if listed else {}, outcome=True)]

    @property
    def classes(self) -> tuple[str, ...]:
        return self.outcomes()[0].levels

    def intercept_names(self) -> list[str]:
        return ["|".join(pair) for pair in pairwise(self.classes)]

    def own_units(self, model: Arrays) -> tuple[Array, Array]:
        cuts, terms = self.intercepts, len(self.design.names)
        single, transform = own_units(model, terms + 1, True)[0], np.eye(cuts + terms)
        transform[:cuts, cuts:], transform[cuts:, cuts:] = -single[0, 1:], single[1:, 1:]
        return transform, np.zeros(cuts + terms)

    def likelihood(self, model: Arrays, frame: pl.DataFrame) -> Cumulative:
        frame, weight = self.weighted(model, frame)
        y, cuts = frame[self.options.target].to_numpy(), np.eye(self.intercepts)
        below, above = np.flatnonzero(y < len(cuts)), np.flatnonzero(y > 0)
        rows, bounds = np.append(below, above), cuts[np.append(y[below], y[above] - 1)]
        is_upper = np.arange(len(rows)) < len(below)
        gaps = (bounds - cuts[y[rows] - 1]) * (is_upper & (y[rows] > 0))[:, None]
        x = np.hstack([bounds, -self.design.matrix(model, frame)[rows]])
        units, weight = frame[UNIT].to_numpy()[rows], None if weight is None else weight[rows]
        return Cumulative(
            Binomial(), x, 1.0 * is_upper, np.zeros(len(rows)), units, gaps, weight=weight
        )

    def totals(self, frame: pl.DataFrame) -> Array:
        return np.bincount(frame[self.options.target].to_numpy(), minlength=len(self.classes))

    def null_model(self, totals: Array) -> NullModel:
        for name in (name for name, rows in zip(self.classes, totals, strict=True) if not rows):
            raise CosiloError(f"No silo has a row of class {name!r}. Remove it from the classes.")
        below = np.cumsum(totals)[:-1]
        return NullModel(np.log(below / (totals.sum() - below)), 0.25)

    def small_sample(self, rows: int, units: int, parameters: int) -> float:
        return units / (units - 1)  # as R's `sandwich::vcovCL`

    def _chances(self, model: Arrays, frame: pl.DataFrame) -> Array:
        thresholds, slopes = np.split(model["weights"], [self.intercepts])
        eta = self.linear_predictor(model | {"weights": slopes}, frame)
        return np.diff(sigmoid(thresholds - eta[:, None]), axis=1, prepend=0, append=1)

    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        chances, classes = self._chances(model, frame), self.classes
        each = {f"probability_{name}": chances[:, i] for i, name in enumerate(classes)}
        return pl.DataFrame(
            {"prediction": pl.Series(classes).gather(chances.argmax(axis=1))} | each
        )

    def _logs(self, model: Arrays, frame: pl.DataFrame) -> tuple[Array, Array]:
        logs = np.log(np.maximum(self._chances(model, frame), 1e-300))
        return logs, frame[self.options.target].to_numpy()

    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        return multiclass_sums(*self._logs(model, frame))

    def scored_rows(self, model: Arrays, frame: pl.DataFrame, rows: Rows) -> tuple[Array, Array]:
        return self._logs(model, frame)

    def metrics(self, sums: Arrays) -> dict[str, float]:
        return metrics_of(sums)
