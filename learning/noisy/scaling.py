"""Noisy counterparts of counting, imputing and scaling."""

import math
from collections.abc import Callable

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays
from ..features.design import Design
from ..method.interface import Method
from ..method.sums import Rows
from .bounds import Bounds
from .patients import clipped_sum, in_blocks, row_weights
from .sums import NoisyPhase

_INDICATOR_SCALE = 0.4  # one scale for all 0/1 terms, so that a rare level does not loom large
_GOOD_ENOUGH = 0.03  # noise in a mean, in standard deviations, below which less is clipped


class NoisyCount(NoisyPhase):
    """Leaves `rows`: about how many patients there are to train on, and at least 1."""

    name = "count"
    reveals = "the number of patients, with noise"

    def __init__(self, method: Method, share: float, opened: Callable[[Arrays], Arrays]) -> None:
        super().__init__(method, share, 1, "train")
        self.opened = opened

    def begin(self, state: Arrays) -> Arrays:
        return self.opened(state)

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {"rows": 1}

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        return {"rows": np.array(row_weights(rows.train).sum())}, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        rows, error = float(sums["rows"]), errors["rows"]
        return state | {
            "rows": np.array(max(rows, error, 1)),  # a divisor, so never lost in its noise
            "_counted": np.array([max(rows, 0), error]),
        }


class NoisyImpute(NoisyPhase):
    """Leaves `fill`, as `Impute` does."""

    name = "impute"
    reveals = "the sum and count of the known values of each imputed column, with noise"

    def __init__(self, method: Method, share: float, design: Design, bounds: Bounds) -> None:
        super().__init__(method, share, 1, "train")
        self.columns, self.bounds = design.imputed, bounds

    def finished(self, state: Arrays) -> bool:
        return "fill" in state

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {str(i): 1 for i in range(len(self.columns))}

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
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
        return sums, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        fill = []
        for i, column in enumerate(self.columns):
            if column.levels:
                fill.append(float(sums[str(i)].argmax()))
            else:
                pull = np.maximum(sums[str(i)], errors[str(i)] / 2)
                fill.append(float(np.average(self.bounds.limits[column.name], weights=pull)))
        return state | {"fill": np.array(fill)}


class NoisyScale(NoisyPhase):
    """Leaves `center` and `scale`, `outcome_center` and `outcome_scale` for what `outcomes`
    gives, and `radius`, the usual norm of a row's scaled terms. A warm start keeps its own scaling.

    Bounds are often far wider than the data, so each sum is taken about the last one's estimates:
    Biswas et al., "CoinPress: Practical Private Mean and Covariance Estimation" (NeurIPS 2020).
    An estimate moves only as far as the noise allows.
    """

    name = "scale"
    reveals = "each term's clipped sum and absolute deviation, with noise"

    def __init__(
        self,
        method: Method,
        share: float,
        design: Design,
        bounds: Bounds,
        outcomes: Callable[[pl.DataFrame], list[Array]],
    ) -> None:
        super().__init__(method, share, 4, "train")
        self.design, self.bounds, self.outcomes = design, bounds, outcomes
        probe = self._terms(np.zeros(len(design.imputed)), bounds.made_up())
        self.low, self.high, self.middle = probe.min(axis=0), probe.max(axis=0), probe.mean(axis=0)
        self.width = np.where(self.high > self.low, self.high - self.low, 1.0)
        self.numeric = self.width != 1

    def _terms(self, fill: Array, frame: pl.DataFrame) -> Array:
        return np.vstack([self.design.matrix({"fill": fill}, frame).T, *self.outcomes(frame)]).T

    def begin(self, state: Arrays) -> Arrays:
        return state | {
            "guess.center": self.middle,
            "guess.scale": np.where(self.numeric, self.width / 6, _INDICATOR_SCALE),
            "_doubt": (self.width / 4) ** 2,  # the variance of each center
        }

    def blocks(self, state: Arrays) -> dict[str, float]:
        spread = state["step"] > 0 and self.numeric.any()
        return {"mean": 1, "spread": 0.5} if spread else {"mean": 1}

    def _variances(self, state: Arrays) -> Array:
        """Of the scaled terms. Exact for a 0/1 term, given its center."""
        place = np.clip((state["guess.center"] - self.low) / self.width, 0.02, 0.98)
        return np.where(self.numeric, 1, place * (1 - place) / _INDICATOR_SCALE**2)

    def _reach(self, state: Arrays, block: str) -> float:
        """The norm to which a row is clipped."""
        center, used = state["guess.center"], self.numeric | (block == "mean")
        farthest = np.maximum(center - self.low, self.high - center) / state["guess.scale"]
        usual = 1.1 * math.sqrt(self._variances(state)[used].sum())
        affordable = _GOOD_ENOUGH * float(state["rows"]) / self.error
        return min(max(usual, affordable), max(usual, float(np.linalg.norm(farthest[used]))))

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        fill = state.get("fill", np.zeros(0))
        raw, weights = rows.remember(
            (self.name, fill.tobytes()),
            lambda: (self._terms(fill, self.bounds.applied(rows.train)), row_weights(rows.train)),
        )
        reaches = {name: self._reach(state, name) for name in self.blocks(state)}

        def of(block: slice) -> Arrays:
            terms = (raw[block] - state["guess.center"]) / state["guess.scale"]
            vectors = {"mean": terms, "spread": np.abs(terms[:, self.numeric])}
            return {n: clipped_sum(vectors[n], weights[block], r) for n, r in reaches.items()}

        if state["step"] == self.steps - 1:
            rows.memo.clear()
        return in_blocks(len(raw), of), local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        scale, doubt = state["guess.scale"].copy(), state["_doubt"]
        unit = scale * self._reach(state, "mean") / state["rows"]
        gain = doubt / (doubt + (errors["mean"] * unit) ** 2)
        shift = gain * sums["mean"] * unit
        if "spread" in sums:  # a normal variable's standard deviation is 1.25 mean deviations
            unit = 1.25 * self._reach(state, "spread") / state["rows"]
            error = errors["spread"] * unit
            ratio = 1 + (sums["spread"] * unit - 1) / (1 + 4 * error**2)
            scale[self.numeric] *= np.clip(ratio, np.clip(2 * error, 0.01, 0.7), 3)
        return state | {
            "guess.center": np.clip(state["guess.center"] + shift, self.low, self.high),
            "guess.scale": np.clip(scale, 1e-6 * self.width, self.width / 2),
            "_doubt": (1 - gain) * doubt + (0.3 * shift) ** 2,  # clipping cuts a long shift short
        }

    def end(self, state: Arrays) -> Arrays:
        center, scale, terms = state["guess.center"], state["guess.scale"], len(self.design.names)
        found = {"center": center[:terms], "scale": scale[:terms]}
        spread = scale * np.sqrt(self._variances(state))
        found |= {"outcome_center": center[terms:], "outcome_scale": spread[terms:]}
        radius = np.array(math.sqrt(1 + self._variances(state)[:terms].sum()))
        rest = {name: array for name, array in state.items() if not name.startswith("guess.")}
        return found | rest | {"radius": radius}
