"""A round's metrics, and early stopping at a target or a plateau."""

import numpy as np

from ...core.arrays import Arrays, nested, under
from ...core.errors import CosiloError
from ...core.settings import suggestion
from ..evaluation.exact import split_metrics
from ..evaluation.scores import gain
from ..method import Predictor, Total

_PLATEAU = 1e-4  # a smaller relative gain does not renew the patience


def reviewed(method: Predictor, state: Arrays, total: Total, age: int) -> Arrays:
    """Entries to add to a loop's state, given the scores of its model after `age` rounds."""
    metrics = split_metrics(method, total)
    found = nested("_progress", {name: np.array(value) for name, value in metrics.items()})
    training, metric = method.training, method.metric
    if training.stop_at is None and training.patience is None:
        return found
    score = metrics.get(f"test_{metric}", metrics.get(f"train_{metric}"))
    if score is None:
        known = sorted({name.partition("_")[2] for name in metrics})
        raise CosiloError(f"Rounds have no metric {metric!r}; {suggestion(metric, known)}")
    best = float(state["_best_score"]) if "_best_score" in state else None
    if best is None or gain(metric, score, best) > 0:
        found |= nested("_best", method.model(state))
        found["_best_score"] = np.array(score)
    if best is None or gain(metric, score, best) > _PLATEAU * abs(best):
        found["_gained_round"] = np.array(age)
    waited = age - int((state | found)["_gained_round"])
    reached = training.stop_at is not None and gain(metric, score, training.stop_at) >= 0
    stalled = training.patience is not None and waited >= training.patience
    return found | {"_stopped": np.array(reached or stalled)}


def stopped(state: Arrays) -> bool:
    return bool(state.get("_stopped", False))


def with_best(state: Arrays) -> Arrays:
    """The state with the best round's model, if rounds were watched, in place of the last."""
    return state | under("_best", state)


def progress_of(state: Arrays, total: Total) -> dict[str, float]:
    return {name: float(value) for name, value in under("_progress", state).items()}
