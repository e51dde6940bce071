"""Noisy counterparts of counting, imputing and scaling."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl

from ..features.design import Design
from ..method import Array, Arrays, Method, Rows, Sum, Sums
from .bounds import Bounds
from .histogram import too_few
from .magnitudes import Counted
from .patients import clipped_sum, in_blocks, row_weights
from .sums import NoisySum

Outcomes = Callable[[pl.DataFrame], list[Array]]

_INDICATOR_SCALE = 0.4  # one scale for all 0/1 terms, so that a rare level does not loom large
_NEVER_RARE = 4  # times `min_cell`: a noisier count would take terms that many patients have
_GOOD_ENOUGH = 0.03  # noise in a mean, in standard deviations, below which less is clipped


class Patients(NamedTuple):
    """The noisy count of the training patients, and the deviation of its noise."""

    estimate: float
    error: float

    @property
    def divisor(self) -> float:
        return max(self.estimate, self.error, 1)  # never lost in its noise


class NoisyCount(NoisySum):
    def __init__(self, method: Method, share: float) -> None:
        patients = Sum(self._patients, "the number of patients", name="count")
        super().__init__(method, share, patients, {"rows": 1})

    def _patients(self, shown: Arrays, rows: Rows) -> Arrays:
        return {"rows": row_weights(rows.train).sum()}

    def run(self) -> Sums[Patients]:
        sums, errors = yield from self.estimate()
        return Patients(max(float(sums["rows"]), 0), errors["rows"])


class NoisyImpute(NoisySum):
    def __init__(self, method: Method, share: float, design: Design, bounds: Bounds) -> None:
        self.columns, self.bounds = design.imputed, bounds
        reveals = "the sum and count of the known values of each imputed column"
        blocks = {str(i): 1.0 for i in range(len(self.columns))}
        super().__init__(method, share, Sum(self._known, reveals, name="impute"), blocks)

    def _known(self, shown: Arrays, rows: Rows) -> Arrays:
        frame, weights, sums = self.bounds.applied(rows.train), row_weights(rows.train), {}
        for i, column in enumerate(self.columns):
            known = weights[frame[column.name].is_not_null().to_numpy()]
            values = frame[column.name].drop_nulls().to_numpy()
            if column.levels:
                sums[str(i)] = np.bincount(values, known, len(column.levels))
            else:  # each row divides its weight between the two bounds
                low, high = self.bounds.limits[column.name]
                upper = known @ (values - low) / (high - low)
                sums[str(i)] = np.array([known.sum() - upper, upper])
        return sums

    def run(self) -> Sums[Array]:
        """The `fill` of each imputed column."""
        (sums, errors), fill = (yield from self.estimate()), []
        for i, column in enumerate(self.columns):
            if column.levels:
                fill.append(float(sums[str(i)].argmax()))
            else:
                pull = np.maximum(sums[str(i)], errors[str(i)] / 2)
                fill.append(float(np.average(self.bounds.limits[column.name], weights=pull)))
        return np.array(fill)


class Spread(NamedTuple):
    terms: Arrays  # their `center` and `scale`
    centers: Array  # of the outcomes
    deviations: Array
    radius: float  # the usual norm of a row's scaled terms
    rare: Array = np.zeros(0, bool)  # the 0/1 terms that only a few patients differ in
    tail: Counted | None = None  # of a numeric target, about its center

    def residual_bound(self, least: float, noise: float) -> float:
        """`least`, or more where clipping there would cut off much of a skewed target.

        `noise` is that of one sum with all of the fit's cost.
        """
        return self.tail.bound(least, noise * self.radius) if self.tail else least


NO_SPREAD = Spread({}, np.zeros(0), np.zeros(0), 1.0)  # of a model with nothing to standardise


class NoisyScale(NoisySum):
    """Finds the center and scale of the design's terms, if any, and of what `outcomes` gives.

    Bounds are often far wider than the data, so each sum is taken about the last one's estimates:
    Biswas et al., "CoinPress: Practical Private Mean and Covariance Estimation" (NeurIPS 2020).
    An estimate moves only as far as the noise allows.
    """

    def __init__(
        self,
        method: Method,
        share: float,
        design: Design | None,
        bounds: Bounds,
        outcomes: Outcomes,
    ) -> None:
        reveals = "each term's clipped sum and absolute deviation"
        clipped = Sum(self._clipped, reveals, name="scale", times=4)
        super().__init__(method, share, clipped, self._blocks)
        self.design, self.bounds, self.outcomes = design, bounds, outcomes
        self.min_cell = method.agreed.min_cell
        probe = self._terms(np.zeros(len(design.imputed) if design else 0), bounds.made_up())
        self.low, self.high, self.middle = probe.min(axis=0), probe.max(axis=0), probe.mean(axis=0)
        self.width = np.where(self.high > self.low, self.high - self.low, 1.0)
        self.numeric = self.width != 1

    def _terms(self, fill: Array, frame: pl.DataFrame) -> Array:
        terms = [self.design.matrix({"fill": fill}, frame).T] if self.design else []
        return np.vstack([*terms, *self.outcomes(frame)]).T

    def _blocks(self, guess: Arrays) -> dict[str, float]:
        spread = guess["again"] and self.numeric.any()
        return {"mean": 1, "spread": 0.5} if spread else {"mean": 1}

    def _variances(self, center: Array) -> Array:
        """The variance of each scaled term. It is exact for a 0/1 term, given its center."""
        place = np.clip((center - self.low) / self.width, 0.02, 0.98)
        return np.where(self.numeric, 1, place * (1 - place) / _INDICATOR_SCALE**2)

    def _reach(self, guess: Arrays, block: str) -> float:
        """The norm to which a row is clipped."""
        center, used = guess["center"], self.numeric | (block == "mean")
        farthest = np.maximum(center - self.low, self.high - center) / guess["scale"]
        usual = 1.1 * math.sqrt(self._variances(center)[used].sum())
        affordable = _GOOD_ENOUGH * float(guess["rows"]) / self.error
        return min(max(usual, affordable), max(usual, float(np.linalg.norm(farthest[used]))))

    def _clipped(self, guess: Arrays, rows: Rows) -> Arrays:
        raw, weights = rows.remember(
            (self, (fill := guess["fill"]).tobytes()),
            lambda: (self._terms(fill, self.bounds.applied(rows.train)), row_weights(rows.train)),
        )
        reaches = {name: self._reach(guess, name) for name in self.blocks(guess)}

        def of(block: slice) -> Arrays:
            terms = (raw[block] - guess["center"]) / guess["scale"]
            vectors = {"mean": terms, "spread": np.abs(terms[:, self.numeric])}
            return {n: clipped_sum(vectors[n], weights[block], r) for n, r in reaches.items()}

        if rows.step == self.times - 1:
            rows.memo.clear()
        return in_blocks(len(raw), of)

    def run(self, fill: Array, rows: float) -> Sums[Spread]:
        center, scale = self.middle, np.where(self.numeric, self.width / 6, _INDICATOR_SCALE)
        doubt = (self.width / 4) ** 2  # the variance of each center
        for step in range(self.times):
            guess = {"center": center, "scale": scale, "fill": fill}
            guess |= {"rows": np.array(rows), "again": np.array(step > 0)}
            sums, errors = yield from self.estimate(guess)
            unit = scale * self._reach(guess, "mean") / rows
            gain = doubt / (doubt + (errors["mean"] * unit) ** 2)
            shift, scale = gain * sums["mean"] * unit, scale.copy()
            if "spread" in sums:  # a normal variable's standard deviation is 1.25 mean deviations
                each = 1.25 * self._reach(guess, "spread") / rows
                error = errors["spread"] * each
                ratio = 1 + (sums["spread"] * each - 1) / (1 + 4 * error**2)
                scale[self.numeric] *= np.clip(ratio, np.clip(2 * error, 0.01, 0.7), 3)
            center = np.clip(center + shift, self.low, self.high)
            scale = np.clip(scale, 1e-6 * self.width, self.width / 2)
            doubt = (1 - gain) * doubt + (0.3 * shift) ** 2  # clipping cuts a long shift short
        variances, terms = self._variances(center), len(self.design.names) if self.design else 0
        deviations, radius = scale * np.sqrt(variances), math.sqrt(1 + variances[:terms].sum())
        found = {"center": center[:terms], "scale": scale[:terms]}
        fewer = rows * np.minimum(center - self.low, self.high - center)
        rare = too_few(fewer, rows * np.sqrt(doubt), self.min_cell) & ~self.numeric
        rare &= fewer < _NEVER_RARE * self.min_cell
        return Spread(found, center[terms:], deviations[terms:], radius, rare[:terms])
