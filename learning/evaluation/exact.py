"""Scoring a finished model, and the champion on the same held-out rows."""

import numpy as np

from ...core.arrays import Arrays, nested, under
from ..method import Fit, Outcome, Predictor, Rows, Sum, Sums


def split_metrics(method: Predictor, total: Arrays) -> dict[str, float]:
    """From the sums of `Predictor.score` under "train" and "test"."""
    found = {s: method.metrics(sums) for s in ("train", "test") if (sums := under(s, total))}
    return {f"{split}_{name}": found[split][name] for split in found for name in found[split]}


class Evaluation:
    def __init__(self, method: Predictor, *, exact: bool = False) -> None:
        self.method = method
        scores = "the final model's summed errors, and its scores counted on a public grid"
        self.score = Sum(method.final_scores, scores, name="evaluate", exact=exact)
        shared = "whether the best earlier model, if there is one, can score the held-out rows"
        self.share = Sum(self._shared, shared, name="compare", exact=exact)
        both = "both models' summed errors on those rows"
        self.compare = Sum(self._both, both, name="compare", exact=exact)
        self.sums = [self.score, self.share, self.compare]

    def _shared(self, shown: Arrays, rows: Rows) -> Arrays:
        shared = 0 if rows.champion is None else rows.champion.height
        counts = np.minimum([rows.test.height - shared, shared], self.method.agreed.min_cell)
        return {"flags": np.array([rows.champion is None, shared == 0, *counts], np.int64)}

    def _both(self, model: Arrays, rows: Rows) -> Arrays:
        new, old = self.method.scores_beside(model, rows)
        return nested("new", new) | nested("old", old)

    def run(self, model: Arrays) -> Sums[Fit]:
        """`model` may hold more arrays than are kept, for the silos' use."""
        method, counts = self.method, self.method.counts
        total = yield from self.score(model)
        test, metrics, notes = under("test", total), split_metrics(method, total), []
        if not test and counts.holds_test:
            notes.append(
                "Held-out metrics are left out: too few silos hold such rows (min_silos), or too "
                "few of them are in an outcome class or have changed since the last run (min_cell)."
            )
        outcome = Outcome(counts.rows, counts.dropped, {}, metrics, notes=notes)
        outcome |= method.score_outcome(test or under("train", total))
        compared = (yield from self._compared(model)) if test else None
        return Fit(outcome, method.model(model), compared)

    def _compared(self, model: Arrays) -> Sums[tuple[float, float] | None]:
        method, agreed = self.method, self.method.agreed
        if method.champion is None or not method.can_meet(method.champion[0]):
            return None
        # If the champion could score all but a few of the held-out rows, the difference from the
        # evaluation would be those few.
        unable, without, lost, shared = (yield from self.share())["flags"]
        few = agreed.small(lost) or agreed.small(shared)
        if unable or few or agreed.fewest() - without < agreed.min_silos:
            return None
        total = yield from self.compare(model)
        new = method.metrics(under("new", total)).get(method.compared_metric)
        old = method.champion[0].metrics(under("old", total)).get(method.compared_metric)
        return None if new is None or old is None else (new, old)
