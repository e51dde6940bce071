"""Metrics that can be had from sums: each task's sums at a silo, and what their total gives."""

import numpy as np

from ...core.arrays import NO_ARRAYS
from ..method import Array, Arrays, Outcome
from ..method.outcome import Curves, Line, Plot
from .cuts import counted, cuts_of

_CLASSIFIED = ("loss", "accuracy", "accuracy_silo_mean")
# By task, what `metrics_of` gives.
METRICS = {
    "binary": (*_CLASSIFIED, "auroc"),
    "multiclass": _CLASSIFIED,
    "regression": ("loss", "rmse", "mae", "r2"),
}
_KINKED = ("accuracy", "accuracy_silo_mean", "mae")
_SHARES = ("auroc", "accuracy", "top3_accuracy", "c_index")
_LOWER_IS_BETTER = ("loss", "rmse", "mae", "deviance", "perplexity")


def sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        probabilities: Array = 1 / (1 + np.exp(-logits))
    return probabilities


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def silo_score(score: float | None) -> Array:
    """One silo's part in a mean over silos. Rounded, since an exact ratio shows its divisor."""
    return np.array([0, 0] if score is None else [round(1000 * score), 1], np.int64)


def silo_mean(name: str, total: Array) -> dict[str, float]:
    return {f"{name}_silo_mean": float(total[0] / total[1] / 1000)} if total[1] else {}


def auroc(counts: Array) -> float | None:
    negatives, positives = counts.astype(np.float64)
    if negatives.sum() <= 0 or positives.sum() <= 0:
        return None
    below = np.cumsum(negatives) - negatives / 2
    return float(positives @ below / (positives.sum() * negatives.sum()))


def _classified(losses: Array, right: Array) -> Arrays:
    return {
        "rows": np.array(len(right)),
        "loss": np.array(losses.sum(dtype=np.float64)),
        "right": np.array(right.sum()),
        "silo_accuracy": silo_score(float(right.mean()) if len(right) else None),
    }


def binary_sums(logits: Array, labels: Array, model: Arrays = NO_ARRAYS) -> Arrays:
    """A silo's sums for a binary outcome. Scores are counted between the cuts in `model`."""
    losses = np.logaddexp(0, logits) - labels * logits
    counts = counted(logits, labels, cuts_of(model))
    return _classified(losses, (logits > 0) == labels) | {"counts": counts}


def multiclass_sums(logits: Array, labels: Array) -> Arrays:
    losses = -log_softmax(logits)[np.arange(len(labels)), labels]
    return _classified(losses, logits.argmax(axis=1) == labels)


def regression_sums(predicted: Array, actual: Array, center: Array | float = 0.0) -> Arrays:
    """A silo's sums for a number. A public `center` near the targets keeps them accurate."""
    errors, offsets = predicted.astype(np.float64) - actual, actual - center
    return {
        "rows": np.array(len(actual)),
        "loss": np.array(errors @ errors),
        "errors": np.array([errors @ errors, np.abs(errors).sum()]),
        "moments": np.array([offsets.sum(), offsets @ offsets]),
    }


def metrics_of(sums: Arrays) -> dict[str, float]:
    """Whichever metrics the sums above allow."""
    rows = float(sums["rows"])
    if rows <= 0:
        return {}
    metrics = {"loss": float(sums["loss"]) / rows}
    if "right" in sums:
        metrics["accuracy"] = float(sums["right"]) / rows
        metrics |= silo_mean("accuracy", sums["silo_accuracy"])
    if "counts" in sums and (area := auroc(sums["counts"])) is not None:
        metrics["auroc"] = area
    if "errors" in sums:
        squared, absolute = sums["errors"] / rows
        mean, square = sums["moments"] / rows
        metrics |= {"rmse": float(np.sqrt(squared)), "mae": float(absolute)}
        if square > mean**2:
            metrics["r2"] = float(1 - squared / (square - mean**2))
    return metrics


def coarse(metrics: dict[str, float], share: float) -> dict[str, float]:
    """Rounds the metrics that jump or bend at each patient, and so could give one away.

    `share` is that of `min_cell` rows among all.
    """
    rounded = {
        name: min(round(value / share) * share, 1.0)
        if "accuracy" in name
        else float(f"{value:.3g}")
        for name, value in metrics.items()
        if name in _KINKED
    }
    return metrics | rounded


def curves_of(sums: Arrays) -> Outcome:
    """ROC and precision-recall curves with a step for each cell of `counts`, and with `risks`
    a calibration curve. Its groups are whole steps, so that no curve subtracts from another."""
    if "counts" not in sums or auroc(sums["counts"]) is None:
        return Outcome()
    counts = sums["counts"].astype(np.float64)
    rows = counts.sum(axis=0)
    false, true = np.cumsum(counts[:, rows > 0][:, ::-1], axis=1)
    recall = (true / true[-1]).tolist()
    roc = Line("model", [0.0, *(false / false[-1]).tolist()], [0.0, *recall])
    precision = Line("model", recall, (true / (true + false)).tolist())
    plots: dict[str, Plot] = {
        "roc": Curves("ROC", "False positive rate", "True positive rate", [roc], diagonal=True),
        "precision_recall": Curves("Precision and recall", "Recall", "Precision", [precision]),
    }
    if "risks" in sums:
        tenths = np.minimum(10 * (np.cumsum(rows) - rows / 2) / rows.sum(), 9).astype(np.int64)
        groups = np.array([np.bincount(tenths, w) for w in (rows, sums["risks"], counts[1])])
        size, expected, observed = groups[:, groups[0] > 0]
        line = Line("tenths of the rows", (expected / size).tolist(), (observed / size).tolist())
        plots["calibration"] = Curves(
            "Calibration", "Predicted risk", "Observed rate", [line], diagonal=True
        )
    return Outcome(plots=plots)


def _is_error(metric: str) -> bool:
    """Whether lower is better. A recipe's own metric says so by the end of its name."""
    name = metric.removesuffix("_silo_mean")
    return name in _LOWER_IS_BETTER or name.endswith(("_loss", "_error"))


def gain(metric: str, new: float, old: float) -> float:
    """By how much `new` is the better score."""
    return old - new if _is_error(metric) else new - old


def limits(metric: str) -> tuple[float, float]:
    """The least and the most that a metric can be."""
    if _is_error(metric):
        return 0, np.inf
    return (0, 1) if metric.startswith(_SHARES) else (-np.inf, 1 if metric == "r2" else np.inf)
