"""A round's metrics, and early stopping at a target or a plateau of the validation rows' scores.

A round scores the model that it starts from, so the first round's is untrained and never kept.
"""

from collections.abc import Callable

import numpy as np
import polars as pl

from ...core.arrays import Arrays, nested, under
from ...core.errors import CosiloError
from ..evaluation.cuts import CUTS, following
from ..evaluation.exact import is_ranked, split_metrics
from ..evaluation.scores import gain, limits
from ..method import Predictor, Rows, Total
from .validation import Parted, too_few

_PLATEAU = 1e-4  # a smaller relative gain does not renew the patience


def stops_early(method: Predictor) -> bool:
    return method.training.stop_at is not None or method.training.patience is not None


def check_stopping(method: Predictor, rounds: int) -> None:
    """Refuse settings that could have no effect."""
    if stops_early(method) and rounds == 1:
        raise CosiloError(
            "[training] patience and stop_at have nothing to watch in a single round, which "
            "scores the model that it starts from. Raise rounds, or remove them."
        )
    target, (low, high) = method.training.stop_at, limits(method.metric)
    if target is not None and not low <= target <= high:
        raise CosiloError(
            f"[training] stop_at is a value of {method.metric}, which lies from {low:g} to "
            f"{high:g}. Correct stop_at, or name another metric."
        )


def held_scores(rows: Rows, score: Callable[[str, pl.DataFrame], Arrays]) -> Arrays:
    """A round's `score` of the rows that it does not train on, under "test" and "validation"."""
    sums = nested("test", score("test", rows.test)) if rows.tested else {}
    if isinstance(rows, Parted):
        sums |= nested("validation", score("validation", rows.validation))
    return sums


def reviewed(method: Predictor, state: Arrays, total: Total, age: int) -> Arrays:
    """Entries to add to a loop's state, given the scores of its model after `age` rounds."""
    metrics = split_metrics(method, total, ("train", "validation", "test"))
    found = nested("_progress", {name: np.array(value) for name, value in metrics.items()})
    if is_ranked(method) and "train.counts" in total:
        found[CUTS] = following(state, total["train.counts"])
    if not stops_early(method):
        return found
    training, scores = method.training, method.metrics(under("validation", total))
    loss = "loss_silo_mean" if "loss_silo_mean" in scores else "loss"
    watched = method.metric if training.metric or training.patience is None else loss
    if watched not in scores or (training.stop_at is not None and method.metric not in scores):
        raise too_few(method)
    found["_round"] = np.array(age + 1)
    if age == 0:
        return found
    target = training.stop_at
    reached = target is not None and gain(method.metric, scores[method.metric], target) >= 0
    best = float(state["_best_score"]) if "_best_score" in state else None
    if rival := under("rival", total):  # the best model, on the rows of this round's silos
        best = method.metrics(rival).get(watched, best)
    gained = np.inf if best is None else gain(watched, scores[watched], best)
    if reached or (training.patience is not None and gained > 0):
        found |= nested("_best", method.model(state))
        found |= {"_best_score": np.array(scores[watched]), "_best_age": np.array(age)}
    if gained > _PLATEAU * abs(best or 0):
        found["_gained_age"] = np.array(age)
    waited = age - int((state | found)["_gained_age"])
    stalled = training.patience is not None and waited >= training.patience
    return found | {"_stopped": np.array(reached or stalled)}


def stopped(state: Arrays) -> bool:
    return bool(state.get("_stopped", False))


def went_back(state: Arrays) -> bool:
    """Whether a model that was scored is kept. The last is, if they were still improving."""
    return "_best_age" in state and (
        stopped(state) or int(state["_round"] - state["_best_age"]) > 1
    )


def with_best(state: Arrays) -> Arrays:
    """The state with the model that is kept."""
    return state | under("_best", state) if went_back(state) else state


def ending(state: Arrays) -> Arrays:
    """For a loop's result: how early stopping ended it, which `Validation` reports."""
    if "_round" not in state:
        return {}
    kept = state["_best_age" if went_back(state) else "_round"]
    facts = {"round": state["_round"], "kept": kept, "stopped": np.array(stopped(state))}
    return nested("_ending", facts)


def progress_of(state: Arrays, total: Total) -> dict[str, float]:
    return {name: float(value) for name, value in under("_progress", state).items()}
