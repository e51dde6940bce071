"""`site = "fixed"`: an intercept for each silo, which never leaves it.

Given the slopes, a silo finds its own intercept. The gradient of that profile likelihood, and the
Schur complement of its Hessian, add up to those of the model with a dummy for each site:
Chamberlain, "Analysis of Covariance with Qualitative Data" (1980), section 2.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ...features.products import gram
from ...method import Array, Arrays, Rows, Sum, Sums
from .families import Independent
from .likelihood import Pieces

BASELINE = "baseline"  # the common intercept in a model, and a silo's own in its `local`
_SETTLED = 1e-10
_LONGEST_STEP = 2.0


class Profiled(Independent):
    """Rows with an intercept of their own, which is always the best for the slopes."""

    def intercept(self, eta: Array) -> float:
        return self.best_intercept(eta) if len(eta) else 0.0

    def pieces(self, eta: Array, batch: Array | slice = slice(None)) -> Pieces:
        return super().pieces(eta + self.intercept(eta))

    def _within(self, curvature: Array) -> Array:
        """The terms, less what the intercept takes up."""
        return np.asarray(self.x - curvature @ self.x / (curvature.sum() or 1))

    def derivatives(self, weights: Array) -> tuple[float, Array, Array]:
        loss, slope, curvature = self.pieces(self.x @ weights)
        within = self._within(curvature)
        return loss, slope @ within, gram(within, curvature)

    def scores(self, weights: Array) -> Array:
        _, slope, curvature = self.pieces(self.x @ weights)
        return np.asarray(self._within(curvature) * slope[:, None])


def profiled(rows: Independent) -> Profiled:
    """A silo whose best intercept is infinite fits perfectly, and so adds nothing to any sum."""
    kept = slice(None if rows.family.has_intercept(rows.y) else 0)
    weight = None if rows.weight is None else rows.weight[kept]
    columns = rows.x[kept], rows.y[kept], rows.offset[kept], rows.units[kept]
    return Profiled(rows.family, *columns, weight=weight)


class FixedSites:
    """How many intercepts the silos hold, and the common one that stands in for them elsewhere."""

    def __init__(self, likelihood: Callable[[Arrays, pl.DataFrame], Independent]) -> None:
        self._likelihood = likelihood
        self.count = Sum(self._count, "the number of silos with rows", name="outcome", opening=True)
        reveals = "the summed errors of the slopes with one intercept for all silos"
        self.common = Sum(self._errors, reveals, name="intercept", times=60)

    def _count(self, shown: Arrays, rows: Rows) -> dict[str, int]:
        return {"sites": int(rows.train.height > 0)}

    def _settled(self, model: Arrays, frame: pl.DataFrame) -> tuple[Independent, Arrays]:
        """The rows with the slopes as their offset and no terms, and the silo's `local`."""
        whole = self._likelihood(model, frame)
        eta, own = whole.x @ model["weights"], profiled(whole)
        local = {BASELINE: np.array(own.intercept(eta))} if len(own.y) else {}
        return replace(whole, x=np.empty((len(eta), 0)), offset=whole.offset + eta), local

    def _errors(self, model: Arrays, rows: Rows) -> Arrays:
        key = self, model["weights"].tobytes()
        settled, local = rows.remember(key, lambda: self._settled(model, rows.train))
        rows.local.update(local)
        _, slope, curvature = settled.pieces(model[BASELINE])
        return {"derivatives": np.array([slope.sum(), curvature.sum()])}

    def with_baseline(self, model: Arrays, start: float) -> Sums[Arrays]:
        """The model with the intercept under which its mean prediction is the mean outcome."""
        baseline, low, high = start, -np.inf, np.inf
        for _ in range(self.common.times):
            total = yield from self.common(model := model | {BASELINE: np.array(baseline)})
            slope, curvature = total["derivatives"]
            if abs(slope) <= _SETTLED * curvature:
                return model
            low, high = (low, baseline) if slope > 0 else (baseline, high)
            baseline -= np.clip(slope / max(curvature, 1e-300), -_LONGEST_STEP, _LONGEST_STEP)
            baseline = baseline if low < baseline < high else (low + high) / 2
        raise CosiloError(
            "No common intercept suits these silos, since a feature's values differ vastly "
            "between them. Check that all silos record each column in the same units."
        )
