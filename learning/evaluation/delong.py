"""The variance of AUROC.

DeLong, DeLong and Clarke-Pearson, "Comparing the Areas under Two or More Correlated Receiver
Operating Characteristic Curves" (Biometrics, 1988). For patients with several rows: Obuchowski,
"Nonparametric Analysis of Clustered ROC Curve Data" (Biometrics, 1997).
"""

import numpy as np

from ..method import Array, Arrays
from .steps import starts_of

_Z = 1.959963984540054


def _influences(counts: Array) -> Array:
    """By how much a row of each class and cell moves AUROC."""
    totals = counts.sum(axis=1, keepdims=True)
    others_below, events_below = (counts.cumsum(axis=1) - counts / 2) / totals
    placements = np.array([1 - events_below, others_below])
    return np.asarray((placements - counts[1] @ others_below / totals[1]) / totals)


def _unbiased(squares: Array, counts: Array) -> float:
    return float(squares @ (counts / np.maximum(counts - 1, 1)))


def interval(area: float, counts: Array, design_effect: float = 1.0) -> tuple[float, float]:
    """The 95% interval of an AUROC, as pROC's `ci.auc` gives it."""
    squares = (counts * _influences(counts) ** 2).sum(axis=1)
    margin = _Z * np.sqrt(design_effect * _unbiased(squares, counts.sum(axis=1)))
    return max(area - margin, 0.0), min(area + margin, 1.0)


def cluster_sums(steps: Array, cells: Array, labels: Array, patients: Array) -> Arrays:
    """Squared influences, by patient and by row. They are those of the published `steps`, since
    silos must not be shown the finer counts. `patients` numbers each row's patient from 0."""
    starts = starts_of(steps)
    by_step = _influences(np.add.reduceat(steps, starts, axis=1))
    is_class = np.array([labels == 0, labels == 1])
    each = by_step[:, starts.searchsorted(cells, "right") - 1] * is_class

    def sums(owners: Array) -> Array:
        others, events, *rows = (np.bincount(owners, w) for w in (*each, *is_class))
        squares = others @ others, events @ events, 2 * others @ events
        return np.array([squares, [*map(np.count_nonzero, rows), len(events)]], np.float64)

    return {"by_patient": sums(patients), "by_row": sums(np.arange(len(labels)))}


def design_effect(total: Arrays) -> float:
    """By what factor the variance exceeds that of independent rows."""
    independent = _unbiased(*total["by_row"])
    return max(_unbiased(*total["by_patient"]), 0) / independent if independent > 0 else 1.0
