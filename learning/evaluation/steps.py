"""The steps of a published curve, each of which must hide its patients."""

import numpy as np

from ..method import Array, Arrays
from .cuts import by_outcome
from .scores import auroc, sigmoid

_SHORTEST = 1 / 200  # a step's share of the events and its share of the others, added


def _starts(counts: Array, patients: Array, min_cell: int, allowed: Array | None) -> list[int]:
    """The first cell of each step. In each class, a step has no rows or `min_cell` patients."""
    rows, people = (np.pad(a.cumsum(axis=1), ((0, 0), (1, 0))).T for a in (counts, patients))

    def hides(start: int, end: int) -> bool:
        return bool(((rows[end] == rows[start]) | (people[end] - people[start] >= min_cell)).all())

    length, last = (rows / np.maximum(rows[-1], 1)).sum(axis=1), counts.shape[1]
    starts = [last]
    cells = np.flatnonzero(counts.any(axis=0)) if allowed is None else allowed
    for cell in cells[::-1].tolist():
        if length[starts[-1]] - length[cell] >= _SHORTEST and hides(cell, starts[-1]):
            starts.append(cell)
    while starts and not hides(0, starts[-1]):  # the lowest scores join the steps above them
        starts.pop()
    return [0, *starts[:0:-1]] if starts else []


def starts_of(steps: Array) -> Array:
    """The first cell of each step that `in_steps` gave."""
    return np.append(0, np.flatnonzero(steps.any(axis=0))[1:])


def unit_of(rows: Array, patients: Array, min_cell: int) -> Array:
    """The rows of `min_cell` average patients, or 1 with the checks off."""
    each = np.ceil(rows / np.maximum(patients, 1))
    return np.asarray(np.maximum(min_cell * each * (min_cell > 1), 1))


def in_multiples(so_far: Array, patients: Array, min_cell: int) -> Array:
    """The running total of each class, in whole multiples of `min_cell` patients until its end.

    Another model of the same rows has steps that end a patient or two away, and exact totals would
    give those patients' outcomes by subtraction.
    """
    totals = so_far[:, -1:]
    unit = unit_of(totals, patients.sum(axis=1, keepdims=True), min_cell)
    rounded = np.minimum(np.floor(so_far / unit + 0.5), np.maximum(totals // unit - 1, 0)) * unit
    return np.where(so_far < totals, rounded, totals).astype(np.int64)


def steps_of(
    risks: Array, counts: Array, patients: Array, min_cell: int, allowed: Array | None = None
) -> Arrays:
    """What may be published of one outcome: `counts` with each step in its first cell, and the
    summed `risks` of its rows. `patients` counts as `counts` does, but no patient twice in a class.
    A step begins only at an `allowed` cell, if those are given."""
    steps, expected = np.zeros(counts.shape, np.int64), np.zeros(len(risks))
    if starts := _starts(counts, patients, min_cell, allowed):
        exact = np.add.reduceat(counts, starts, axis=1).round()
        so_far = in_multiples(exact.cumsum(axis=1), patients, min_cell)
        steps[:, starts] = np.diff(so_far, prepend=0)
        means = np.add.reduceat(counts.sum(axis=0) * risks, starts) / np.maximum(exact.sum(0), 1)
        digits = 2 if min_cell > 1 else 17  # more would tell the exact size of a step
        expected[starts] = [float(f"{mean:.{digits}g}") for mean in means]
    return {"counts": steps, "risks": expected * steps.sum(axis=0)}


def in_steps(
    model: Arrays, counts: Array, patients: Array, min_cell: int, allowed: Array | None = None
) -> Arrays:
    """`steps_of` each outcome, between the model's cuts, and the `auroc` of the finer counts."""
    found, areas, each = [], [], patients.reshape(-1, *patients.shape[-2:])
    for (cuts, pair), people in zip(by_outcome(model, counts), each, strict=True):
        ends = sigmoid(np.pad(cuts.astype(np.float64), 1, "edge"))
        found.append(steps_of((ends[:-1] + ends[1:]) / 2, pair, people, min_cell, allowed))
        areas.append(auroc(pair))
    steps, risks = (np.array([own[name] for own in found]) for name in ("counts", "risks"))
    return {
        "counts": steps.reshape(counts.shape),
        "risks": risks.reshape(*counts.shape[:-2], counts.shape[-1]),
        "auroc": np.array(areas, np.float64),  # NaN where a class is missing
    }
