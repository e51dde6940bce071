"""Scoring the final model, and the champion on the same held-out rows."""

import numpy as np

from ...core.arrays import Arrays, nested, under
from ..cells.columns import ROW, exactly
from ..disclosure.counts import has_test
from ..method.interface import Predictor, merged
from ..method.outcome import Outcome
from ..method.sums import Phase, Rows

_LOWER_IS_BETTER = ("loss", "rmse", "mae", "brier", "deviance", "perplexity")


def gain(metric: str, new: float, old: float) -> float:
    """By how much `new` is the better score."""
    return old - new if metric.removesuffix("_silo_mean") in _LOWER_IS_BETTER else new - old


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


def seen_at_silo(method: Predictor, state: Arrays, local: Arrays) -> Arrays:
    return method.model(state) | nested("local", local)


class Evaluate(Phase):
    """Leaves the totals of `Predictor.score` under "_train" and "_test"."""

    name = "evaluate"
    reveals = "the final model's summed errors, and its scores counted on a public grid"

    def __init__(self, method: Predictor, *, exact: bool = False) -> None:
        self.method, self.exact = method, exact

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        model = seen_at_silo(self.method, state, local)
        sums = nested("_train", self.method.score(model, rows.train))
        if has_test(state, self.method.agreed):
            sums |= nested("_test", self.method.score(model, rows.test))
        return sums, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        return state | {name: sums for name, sums in total.items() if name != "silos"}


class Compare(Phase):
    """Leaves "_compared": the study's metric for the new model and for the champion.

    The first sum asks whether that is safe: if the champion could score all but a few of the
    held-out rows, the difference from `Evaluate` would be those few.
    """

    name = "compare"
    steps = steps_per_round = 2
    reveals = "the same on the held-out rows for the best earlier model, if there is one"

    def __init__(self, method: Predictor, *, exact: bool = False) -> None:
        self.method, self.exact = method, exact

    def finished(self, state: Arrays) -> bool:
        if self.method.champion is None or not has_test(state, self.method.agreed):
            return True
        return bool(state["step"] == 1 and not state["_comparable"])

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        shared = 0 if rows.champion is None else rows.champion.height
        if state["step"] == 0:
            cap = self.method.agreed.min_cell
            flags = [rows.champion is None, shared == 0, min(rows.test.height - shared, cap)]
            return {"flags": np.array([*flags, min(shared, cap)], np.int64)}, local
        assert self.method.champion is not None and rows.champion is not None
        champion, arrays = self.method.champion
        same = rows.test.filter(exactly(ROW).is_in(rows.champion[ROW].implode()))
        new = self.method.score(seen_at_silo(self.method, state, local), same)
        return nested("new", new) | nested("old", champion.score(arrays, rows.champion)), local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        method = self.method
        if state["step"] == 0:
            unable, without, lost, shared = total["flags"]
            safe = method.agreed.fewest() - without >= method.agreed.min_silos
            few = method.agreed.small(lost) or method.agreed.small(shared)
            return state | {"_comparable": np.array(safe and not unable and not few)}
        assert method.champion is not None
        new = method.metrics(under("new", total)).get(method.metric)
        old = method.champion[0].metrics(under("old", total)).get(method.metric)
        return state if new is None or old is None else state | {"_compared": np.array([new, old])}


def evaluation(method: Predictor, state: Arrays) -> Outcome:
    """The part of an outcome that `Count` and `Evaluate` give."""
    train, test = under("_train", state), under("_test", state)
    metrics = prefixed("train", method.metrics(train))
    notes = []
    if test:
        metrics |= prefixed("test", method.metrics(test))
    elif state["_holds_test"]:
        notes.append(
            "Held-out metrics are left out: too few silos hold such rows (min_silos), or too few "
            "of them are in an outcome class or have changed since the last run (min_cell)."
        )
    counted = Outcome(int(state["rows"]), int(state["_dropped"]), metrics=metrics, notes=notes)
    return merged(counted, method.score_outcome(test or train))
