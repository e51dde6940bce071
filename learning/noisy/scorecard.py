"""Metrics with intervals, from sums that one patient can move by at most 1."""

import math
from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, Arrays
from . import auroc
from .intervals import COVERS, Estimate
from .magnitudes import Magnitudes
from .sums import Noisy

WORST_LOSS = 8.0  # the reach of a log loss: an outcome that was given 1 chance in 3,000
_SILO_NOISE = 0.03  # about the most noise in a mean over silos
_TINY = 1e-300

# For each task, the blocks of each sum with their weights in its cost. Later sums use earlier ones.
_SILOS = {"silo_excess": 1, "silo_cover": 0.5}
_NUMERIC = {"rows": 1, "squares": 5.5, "mae": 1.2, "gain": 1, "offset": 0.4, "outside": 0.2}
SUMS: dict[str, list[dict[str, float]]] = {
    "binary": [
        {"rows": 1, "accuracy": 1, "ranks": 0.6},
        {"loss": 1.5, "ranks": 0.8} | _SILOS,
        {"ranks": 1},
    ],
    "multiclass": [{"rows": 1, "accuracy": 1}, {"loss": 2} | _SILOS],
    "regression": [_NUMERIC],
    "poisson": [_NUMERIC | {"squares": 3, "deviance": 3}],
}
LOSSES = ("loss", "squares", "mae", "deviance")  # means of values that have no small bound


@dataclass(frozen=True)
class Scored:
    """One silo's rows under one model."""

    predicted: Array  # a mean, or a row of probabilities for the classes
    actual: Array
    weights: Array


@dataclass(frozen=True)
class Scorecard:
    """`known` is public, and any value of it keeps the bound on a patient.

    For classes it holds the score's `edges`, and what earlier sums found: `rows` and `accuracy`.
    For a number it holds the target's `center` and `scale`, and how far the bounds let a
    prediction lie from the target (`reach`) and from the center (`span`).
    """

    known: Arrays
    limits: tuple[float, float]  # of a numeric target
    error: float  # about the noise in a block
    silos: int

    def magnitudes(self, block: str) -> Magnitudes:
        if block == "loss":
            return Magnitudes(WORST_LOSS, 1.0, whole=True)
        center, scale, reach = (self.known[name] for name in ("center", "scale", "reach"))
        if block == "deviance":
            high, mean = np.float64(self.limits[1]), np.maximum(center, scale / 20)
            return Magnitudes(2 * high * np.log(np.maximum(high / mean, np.e)), scale**2 / mean)
        if block in ("mae", "offset"):
            return Magnitudes(reach, scale)
        return Magnitudes(reach**2, scale**2, ratio=4)

    def _small_silo(self) -> float:
        """The patients below which a silo's accuracy is drawn towards the pooled one."""
        needed = self.error / (self.silos * _SILO_NOISE)
        usual = float(np.clip(np.nan_to_num(self.known["rows"]), 1, 1e12)) / self.silos
        return max(1.0, needed, (needed * usual / 2) ** 0.5)

    def values(self, block: str, scored: Scored) -> Array:
        """Each row's value of what that block sums."""
        predicted, actual = scored.predicted, scored.actual
        if block == "accuracy":
            return np.asarray(predicted.argmax(axis=1) == actual, np.float64)
        if block == "loss":
            chances = predicted[np.arange(len(actual)), actual.astype(np.int64)]
            return np.asarray(-np.log(np.maximum(chances, np.finfo(np.float64).eps)))
        if block == "deviance":
            logs = np.log(np.maximum(actual, _TINY)) - np.log(np.maximum(predicted, _TINY))
            return np.asarray(2 * (actual * logs - actual + predicted))
        offsets, errors = actual - self.known["center"], np.abs(actual - predicted)
        if block == "gain":  # over predicting the center: far less noisy than the variance itself
            return np.asarray(offsets**2 - errors**2)
        return np.asarray({"offset": offsets, "mae": errors, "squares": errors**2}[block])

    def measure(self, block: str, scored: Scored) -> Array:
        weights, (low, high) = scored.weights, self.limits
        if block == "rows":
            return np.array(weights.sum())
        if block == "outside":
            return np.array(weights @ ((scored.actual < low) | (scored.actual > high)))
        if block == "accuracy":  # centred, which halves the noise
            return np.array(weights @ (2 * self.values(block, scored) - 1))
        if block == "ranks":
            return auroc.binned(scored.predicted[:, 1], scored.actual, weights, self.known["edges"])
        if block == "silo_cover":
            return np.array(min(weights.sum(), self._small_silo()))
        if block == "silo_excess":
            # One more patient moves a mean of n values in [0, 1] by at most 1 / n.
            pooled, least = np.clip(np.nan_to_num(self.known["accuracy"]), 0, 1), self._small_silo()
            excess = weights @ (self.values("accuracy", scored) - pooled)
            return np.array(excess * least / max(weights.sum(), least))
        return self.magnitudes(block).measure(self.values(block, scored), weights)

    def signed_mean(self, block: str, counts: Array, error: float, rows: Estimate) -> Estimate:
        counted = self.magnitudes(block).counted(counts, error)
        return Estimate.around(*counted.total(counted.points)).over(rows)

    def _silo_mean(self, noisy: Noisy) -> Estimate:
        """The interval allows any accuracy for what a small silo lacks of a full weight."""
        (sums, errors), unit = noisy, 1 / (self.silos * self._small_silo())
        pooled, lacking = float(self.known["accuracy"]), 1 - float(sums["silo_cover"]) * unit
        value = pooled + float(sums["silo_excess"]) * unit
        down, up = (
            max(0.0, room * lacking)
            + COVERS * unit * math.hypot(errors["silo_excess"], room * errors["silo_cover"])
            for room in (pooled, 1 - pooled)
        )
        return Estimate(value, value - down, value + up).within(0, 1)

    def means(self, noisy: Noisy) -> dict[str, Estimate]:
        """Each mean that these blocks allow, and `rows`."""
        sums, errors = noisy
        rows = Estimate.around(max(float(sums["rows"]), 1.0), errors["rows"])
        # Bounds that patients are seen to pass no longer say how far the unseen ones may lie.
        means, further = {"rows": rows}, 2 * noisy.shows("outside")
        for block in (block for block in LOSSES if block in sums):
            total = self.magnitudes(block).total(sums[block], errors[block], further)
            means[block] = total.over(rows).within(0, np.inf)
        if "accuracy" in sums:
            centred = Estimate.around(float(sums["accuracy"]), errors["accuracy"]).over(rows)
            means["accuracy"] = centred.through(lambda mean: (1 + mean) / 2).within(0, 1)
        if "silo_excess" in sums:
            means["accuracy_silo_mean"] = self._silo_mean(noisy)
        if "ranks" in sums:
            means["auroc"] = auroc.area(self.known["edges"], sums["ranks"], errors["ranks"])
        if "gain" in sums:
            gain, offset = (
                self.signed_mean(name, sums[name], errors[name], rows)
                for name in ("gain", "offset")
            )
            # The variance is about the rows' own mean, which lies `offset` from the center.
            margin = math.hypot(
                gain.margin, offset.margin * (2 * abs(offset.value) + offset.margin)
            )
            means["gain"] = Estimate.around(gain.value - offset.value**2, margin / COVERS)
            unseen = COVERS * errors["gain"] * float(self.known["span"]) ** 2 / rows.value
            means["unseen"] = Estimate(0.0, 0.0, unseen)
            offsets = self.magnitudes("offset").counted(sums["offset"], errors["offset"])
            least = offsets.least_squares() / rows.high - offset.value**2
            means["variance"] = Estimate(least, least, math.inf)
        return means


def _r2(means: dict[str, Estimate]) -> Estimate | None:
    """The variance is `squares + gain`. None where noise hides whether there is any.

    `unseen` is the most that patients too few to show add to the mean square of the predictions
    about the center. With what they add to the errors', it bounds what they add to the gain, by
    the Cauchy-Schwarz inequality.
    """
    squares, gain, unseen = means["squares"], means["gain"], means["unseen"].high
    errors, floor = np.linspace(squares.low, squares.high, 200), means["variance"].low
    more = np.maximum(errors - squares.value, 0)
    hidden = 2 * np.sqrt(more * unseen)
    least = np.maximum(errors + gain.low - np.minimum(hidden, more), floor)
    if least.min() <= 0:
        return None
    value = 1 - squares.value / max(squares.value + gain.value, float(least.min()))
    most = np.maximum(errors + gain.high + hidden + unseen, least)
    ends = float((1 - errors / least).min()), float((1 - errors / most).max())
    return Estimate(value, min(value, ends[0]), max(value, ends[1]))


def metrics(means: dict[str, Estimate]) -> dict[str, Estimate]:
    found = {}
    if "squares" in means:
        found = {"loss": means["squares"], "rmse": means["squares"].through(math.sqrt)}
    if "deviance" in means:
        found["loss"] = means["deviance"].through(lambda deviance: deviance / 2)
    plain = ("loss", "accuracy", "accuracy_silo_mean", "auroc", "mae", "deviance")
    found |= {name: means[name] for name in plain if name in means}
    if "gain" in means and (r2 := _r2(means)):
        found["r2"] = r2
    return found
