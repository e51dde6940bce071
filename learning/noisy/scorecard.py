"""Metrics from sums that one patient can move by at most 1."""

from dataclasses import dataclass

import numpy as np

from ...core.arrays import Array, Arrays
from ..evaluation import scores
from .patients import finite

_WORST_LOSS = 5.0  # a patient's log loss counts as at most this
_SILO_NOISE = 0.03  # about the most noise in a mean over silos
_TINY = 1e-12

# For each task, the blocks of each sum with their weights in its cost. Later sums use earlier ones.
_PLACE = {"rows": 1, "offset": 0.5}
_ERRORS = {"rmse": 2, "variance": 1, "mae": 0.5}
SUMS: dict[str, list[dict[str, float]]] = {
    "binary": [
        {"rows": 1, "accuracy": 1, "loss": 1, "rate": 0.3},
        {"auroc": 1},
        {"accuracy_silo_mean": 1},
    ],
    "multiclass": [{"rows": 1, "accuracy": 1, "loss": 1}, {"accuracy_silo_mean": 1}],
    "regression": [_PLACE, _ERRORS],
    "poisson": [_PLACE, _ERRORS | {"deviance": 2}],
}


@dataclass(frozen=True)
class Scored:
    """One silo's rows under one model."""

    predicted: Array  # a probability, a mean, or a row of probabilities for the classes
    actual: Array
    weights: Array


@dataclass(frozen=True)
class Scorecard:
    """`known` holds what earlier sums found: `rows`, `rate`, `accuracy`, and a numeric target's
    `center` and `scale`. It is public, and any value of it keeps the bound on a patient."""

    task: str  # a key of SUMS
    limits: tuple[float, float]  # of a numeric target
    error: float  # about the noise in a block
    silos: int

    def edges(self, known: Arrays) -> Array:
        """Of the score's bins, in log odds about the base rate. More rows afford more bins."""
        from scipy.special import ndtri

        rate = float(np.clip(finite(known["rate"]), 0.01, 0.99))
        signal = min(rate, 1 - rate) * np.abs(known["rows"]) / self.error
        bins = int(np.clip(finite(2 * signal**0.4), 6, 200))
        return np.asarray(np.log(rate / (1 - rate)) + 1.5 * ndtri(np.arange(1, bins) / bins))

    def _small_silo(self, known: Arrays) -> float:
        """The patients below which a silo's accuracy is drawn towards the pooled one."""
        needed = self.error / (self.silos * _SILO_NOISE)
        usual = float(np.clip(finite(known["rows"]), 1, 1e12)) / self.silos
        return max(1.0, needed, (needed * usual / 2) ** 0.5)

    def _ceiling(self, block: str, known: Arrays) -> float:
        """The most that a row counts for in a mean. More rows afford a higher one."""
        if block == "loss":
            return _WORST_LOSS
        if block in ("accuracy", "rate"):
            return 1.0
        low, high = self.limits
        spreads = max(2.5, 1.1 * float(np.abs(known["rows"]) / self.error) ** 0.2)
        reach = min(high - low, spreads * float(known["scale"]))
        if block == "deviance":  # it grows more slowly than a squared error over the mean
            return reach**2 / max(2 * float(known["center"]), _TINY)
        return reach if block == "mae" else reach**2

    def _values(self, block: str, known: Arrays, scored: Scored) -> Array:
        predicted, actual = scored.predicted, scored.actual
        if self.task == "binary":
            predicted = np.column_stack([1 - predicted, predicted])
        if block == "accuracy":
            return np.asarray(predicted.argmax(axis=1) == actual, np.float64)
        if block == "loss":
            chances = predicted[np.arange(len(actual)), actual.astype(np.int64)]
            return np.asarray(-np.log(np.maximum(chances, _TINY)))
        if block == "rate":
            return actual
        if block == "variance":
            return np.asarray((actual - known["center"] - known["offset"]) ** 2)
        if block == "deviance":
            ratio = np.maximum(actual, _TINY) / np.maximum(predicted, _TINY)
            return np.asarray(2 * (actual * np.log(ratio) - actual + predicted))
        return np.asarray(np.abs(predicted - actual) ** (1 if block == "mae" else 2))

    def measure(self, block: str, known: Arrays, scored: Scored) -> Array:
        weights = scored.weights
        if block == "rows":
            return np.array(weights.sum())
        if block == "offset":
            offsets = finite((scored.actual - known["center"]) / (4 * known["scale"]))
            return np.array(weights @ np.clip(offsets, -1, 1))
        if block == "auroc":
            edges = scores.sigmoid(self.edges(known))
            bins = len(edges) + 1
            cells = np.searchsorted(edges, scored.predicted) + bins * (scored.actual == 1)
            return np.bincount(cells, weights, 2 * bins).reshape(2, bins)
        if block == "accuracy_silo_mean":
            # One more patient moves a mean of n values in [0, 1] by at most 1 / n.
            pooled, least = np.clip(finite(known["accuracy"]), 0, 1), self._small_silo(known)
            excess = weights @ (self._values("accuracy", known, scored) - pooled)
            return np.array(excess * least / max(weights.sum(), least))
        shares = finite(self._values(block, known, scored) / self._ceiling(block, known))
        middle = 0.5 if block == "accuracy" else 0.0  # centring halves a share's reach
        return np.array(weights @ (np.clip(shares, 0, 1) - middle) / (1 - middle))

    def read(self, block: str, known: Arrays, total: Array, error: float) -> tuple[float, float]:
        """A block's estimate, and about the standard deviation of its noise."""
        if block == "rows":
            return max(float(total), 1.0), error
        rows = float(known["rows"])
        if block == "offset":
            unit = 4 * float(known["scale"])
            return unit * float(np.clip(total / rows, -1, 1)), unit * error / rows
        if block == "auroc":
            area = scores.auroc(total)  # negative counts stay, since clamping would bias it
            sizes = np.maximum(total.sum(axis=1), error)
            noise = 0.3 * error * float(np.sqrt(total.shape[1] * (sizes**-2).sum()))
            return 0.5 if area is None else float(np.clip(area, 0, 1)), noise
        if block == "accuracy_silo_mean":
            unit = 1 / (self.silos * self._small_silo(known))
            return float(np.clip(known["accuracy"] + total * unit, 0, 1)), error * unit
        middle, mean = 0.5 if block == "accuracy" else 0.0, float(np.clip(total / rows, -1, 1))
        unit = self._ceiling(block, known) * (1 - middle)
        value = max(0.0, middle + unit * mean)
        noise = unit * float(np.hypot(error, mean * known["error.rows"])) / rows
        if block == "rmse":
            return value**0.5, (value + noise) ** 0.5 - value**0.5
        return value, noise
