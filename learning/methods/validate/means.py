"""The scores of stated means, of a number or a count."""

import numpy as np
import polars as pl

from ...evaluation.calibration import INTERCEPT, SLOPE
from ...leverage.published import Role
from ...method import Array, Arrays, Outcome, Rows, Sum, Sums
from .scoring import NAME, OfRows, Scoring, Weights, check_spread, moments, on_grid

_FARTHEST = 1e18  # of a prediction, so that its square fits in a masked sum
_BITS = 22  # of a typical one


class MeanScores(Scoring):
    """Scores predicted means. It has no mean absolute error, which is not linear in the outcome."""

    def __init__(self, means: OfRows, target: str, counts: bool) -> None:
        self._means, self._target, self._counts = means, target, counts
        reveals = "the summed products of the predictions and the outcome"
        self.sums = [Sum(self._products, reveals, name=NAME)]

    def _bounded(self, frame: pl.DataFrame) -> Array:
        return np.clip(self._means(frame), -_FARTHEST, _FARTHEST)

    def census(self, frame: pl.DataFrame) -> Array:
        sizes = np.abs(self._bounded(frame))
        return np.append(moments(np.log(np.maximum(sizes, 1e-300)) * self._counts), sizes.sum())

    def found(self, census: Array) -> Arrays:
        check_spread(census[:3])
        return {"step": np.ldexp(1.0, np.frexp(census[3] / census[0])[1] - _BITS)}

    def weights(self, found: Arrays, frame: pl.DataFrame) -> Weights:
        means = on_grid(self._bounded(frame), step := float(found["step"]))
        yield self._target, Role.TARGET, frame[self._target].to_numpy()
        yield "(mean)", Role.NUMBER, means
        if self._counts:
            yield "(log mean)", Role.NUMBER, np.log(np.maximum(means, step))

    def _products(self, found: Arrays, rows: Rows) -> Arrays:
        actual, *others = (values for *_, values in self.weights(found, rows.train))
        columns = np.array([np.ones(len(actual)), actual, *others])
        own = actual @ np.log(np.maximum(actual, 1e-300)) * self._counts
        return {"products": columns @ columns.T, "saturated": np.array(own)}

    def run(self, found: Arrays) -> Sums[Outcome]:
        total = yield from self.sums[0](found)
        products = total["products"] / (rows := total["products"][0, 0])
        _, actual, mean, *_ = means = products[0]
        (variance, shared), (_, spread) = (products - np.outer(means, means))[1:3, 1:3]
        squared = max(variance - 2 * shared + spread, 0) + (actual - mean) ** 2
        metrics = {"rmse": np.sqrt(squared), INTERCEPT: actual - mean}
        if variance > 1e-12 * actual**2:
            metrics["r2"] = 1 - squared / variance
        if spread > 1e-12 * mean**2:
            metrics[SLOPE] = shared / spread
        if self._counts:
            metrics["deviance"] = 2 * (total["saturated"] / rows - products[1, 3] - actual + mean)
            metrics["observed_over_expected"] = actual / max(mean, 1e-300)
        return Outcome(metrics=metrics)
