"""The steps of a published curve, each of which must hide its patients."""

import numpy as np

from ..method import Array, Arrays
from .cuts import by_outcome
from .scores import auroc, sigmoid

_SHORTEST = 1 / 200  # a step's share of the events and its share of the others, added


def _starts(counts: Array, patients: Array, min_cell: int) -> list[int]:
    """The first cell of each step. In each class, a step has no rows or `min_cell` patients."""
    rows, people = (np.pad(a.cumsum(axis=1), ((0, 0), (1, 0))).T for a in (counts, patients))

    def hides(start: int, end: int) -> bool:
        return bool(((rows[end] == rows[start]) | (people[end] - people[start] >= min_cell)).all())

    length, last = (rows / np.maximum(rows[-1], 1)).sum(axis=1), counts.shape[1]
    starts = [last]
    for cell in np.flatnonzero(counts.any(axis=0))[::-1].tolist():
        if length[starts[-1]] - length[cell] >= _SHORTEST and hides(cell, starts[-1]):
            starts.append(cell)
    while starts and not hides(0, starts[-1]):  # the lowest scores join the steps above them
        starts.pop()
    return [0, *starts[:0:-1]] if starts else []


def in_steps(model: Arrays, counts: Array, patients: Array, min_cell: int) -> Arrays:
    """What may be published: `counts` with each step in its first cell, the `risks` that the model
    gives the rows of each, and the `auroc` of the finer counts. `patients` counts as `counts` does,
    but no patient twice in a class."""
    steps = np.zeros((counts.size // (2 * counts.shape[-1]), 2, counts.shape[-1]), np.int64)
    risks, areas = np.zeros_like(steps[:, 0], np.float64), []
    for i, (cuts, pair) in enumerate(by_outcome(model, counts)):
        areas.append(auroc(pair))
        if starts := _starts(pair, patients.reshape(steps.shape)[i], min_cell):
            ends = sigmoid(np.pad(cuts.astype(np.float64), 1, "edge"))
            expected = pair.sum(axis=0) * (ends[:-1] + ends[1:]) / 2
            steps[i][:, starts] = np.add.reduceat(pair, starts, axis=1)
            risks[i][starts] = np.add.reduceat(expected, starts)
    return {
        "counts": steps.reshape(counts.shape),
        "risks": risks.reshape(*counts.shape[:-2], counts.shape[-1]),
        "auroc": np.array(areas, np.float64),  # NaN where a class is missing
    }
