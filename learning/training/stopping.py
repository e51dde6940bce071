"""Early stopping, at a target or a plateau, that keeps the best round's model."""

import numpy as np

from ...core.arrays import Arrays, nested, under
from ...core.errors import CosiloError
from ...core.settings import suggestion
from ..evaluation.predictor import gain
from ..method.interface import Predictor

_PLATEAU = 1e-4  # a smaller relative gain does not renew the patience


def stops_early(method: Predictor) -> bool:
    return method.training.stop_at is not None or method.training.patience is not None


def watched(method: Predictor, state: Arrays, metrics: dict[str, float], age: int) -> Arrays:
    """Entries to add to the state, given the metrics of its model after `age` rounds."""
    training, metric = method.training, method.metric
    if not stops_early(method):
        return {}
    score = metrics.get(f"test_{metric}", metrics.get(f"train_{metric}"))
    if score is None:
        known = sorted({name.partition("_")[2] for name in metrics})
        raise CosiloError(f"Rounds have no metric {metric!r}; {suggestion(metric, known)}")
    found: Arrays = {}
    best = float(state["_best_score"]) if "_best_score" in state else None
    if best is None or gain(metric, score, best) > 0:
        found = nested("_best", method.model(state))
        found |= {"_best_score": np.array(score), "_best_round": np.array(age)}
    if best is None or gain(metric, score, best) > _PLATEAU * abs(best):
        found["_gained_round"] = np.array(age)
    waited = age - int((state | found)["_gained_round"])
    reached = training.stop_at is not None and gain(metric, score, training.stop_at) >= 0
    stalled = training.patience is not None and waited >= training.patience
    return found | {"_stopped": np.array(reached or stalled)}


def stopped(state: Arrays) -> bool:
    return bool(state.get("_stopped", False))


def with_best(state: Arrays) -> Arrays:
    """The state with the best round's model in place of the last."""
    rest = {name: array for name, array in state.items() if not name.startswith("_best.")}
    return rest | under("_best", state)
