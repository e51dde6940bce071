"""The calibration slope, and the intercept with that slope held at 1.

Van Calster et al., "Calibration: the Achilles heel of predictive analytics" (BMC Medicine, 2019).
"""

import numpy as np

from ..method import Array, Arrays
from .scores import sigmoid

SLOPE, INTERCEPT = "calibration_slope", "calibration_intercept"
_FARTHEST = 1e8  # of a prediction, so that its fourth power fits in a masked sum
_STEPS = 100


def _is_spread(powers: Array, min_cell: int) -> bool:
    """Whether at least `min_cell` patients' worth of predictions carry their variance. If fewer
    do, a slope gives away those patients' outcomes.

    `powers` is P'P, where P has each patient's rows, summed predictions and summed squares. Its
    last row and column are those of a column of ones.
    """
    rows, first, second = powers[3, :3]
    squares = np.array([(first / rows) ** 2, -2 * first / rows, 1])
    spread = squares @ powers[3, :3]
    fourth = squares @ powers[:3, :3] @ squares
    return bool(spread > 1e-12 * second and (min_cell <= 1 or spread**2 >= min_cell * fourth))


def _logistic(x: Array, offset: Array, counts: Array) -> Array | None:
    """Coefficients by Newton's method with step halving, or None if they do not settle."""
    rows, weights = counts.sum(axis=0), np.zeros(x.shape[1])

    def loss(weights: Array) -> float:
        eta = offset + x @ weights
        return float(rows @ np.logaddexp(0, eta) - counts[1] @ eta)

    for _ in range(_STEPS):
        risks = sigmoid(offset + x @ weights)
        hessian = (x.T * rows * risks * (1 - risks)) @ x + 1e-12 * np.eye(len(weights))
        step = np.linalg.solve(hessian, x.T @ (counts[1] - rows * risks))
        if np.abs(step).max() < 1e-6:
            return np.asarray(weights + step)
        while loss(weights + step) > loss(weights) * (1 + 1e-12):
            step /= 2
        weights += step
    return None


def of_risks(logits: Array, counts: Array, patients: Array, min_cell: int) -> dict[str, float]:
    """The calibration of risks, from the log odds of each cell and its non-events and events."""
    used = counts.any(axis=0)
    logits, counts, people = logits[used], counts[:, used], patients.sum(axis=0)[used]
    centered = logits - np.average(logits, weights=counts.sum(axis=0))
    powers = np.array([centered**0, centered, centered**2, centered**0])
    if not _is_spread((powers * people) @ powers.T, min_cell):
        return {}
    scale, ones, found = np.abs(centered).max(), np.ones((len(logits), 1)), {}
    others, events = (np.flatnonzero(one) for one in counts)
    overlap = others[-1] > events[0] and events[-1] > others[0]  # or the best slope is infinite
    terms = np.column_stack([ones, centered / scale])
    if overlap and (fitted := _logistic(terms, 0 * logits, counts)) is not None:
        found[SLOPE] = float(fitted[1] / scale)
    if (fitted := _logistic(ones, logits, counts)) is not None:
        found[INTERCEPT] = float(fitted[0])
    return found


def number_sums(predicted: Array, actual: Array, patients: Array) -> Arrays:
    """At a silo: the sums for `of_numbers`. `patients` numbers each row's patient from 0."""
    predicted = np.clip(predicted.astype(np.float64), -_FARTHEST, _FARTHEST)
    powers: list[Array] = [np.bincount(patients, predicted**power) for power in range(3)]
    powers.append(np.ones(len(powers[0])))
    products = np.array([actual.sum(), actual @ predicted], np.float64)
    return {"powers": np.array(powers) @ np.array(powers).T, "products": products}


def of_numbers(total: Arrays, min_cell: int) -> dict[str, float]:
    """The slope of the outcome on the prediction, and the difference of their means."""
    (rows, first, second), (actual, product) = total["powers"][3, :3], total["products"]
    if not rows or not _is_spread(total["powers"], min_cell):
        return {}
    slope = (product - actual * first / rows) / (second - first**2 / rows)
    return {SLOPE: float(slope), INTERCEPT: float(actual - first) / rows}
