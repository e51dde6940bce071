"""Scoring a finished model, and the champion on the same held-out rows."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays, nested, under
from ..cells.columns import UNIT, exactly
from ..method import Fit, Outcome, Predictor, Rows, Sum, Sums, Total, seen_at_silo
from .cuts import CUTS, PASSES, refined
from .performance import Performance
from .steps import in_steps


def split_metrics(
    method: Predictor, total: Arrays, splits: Iterable[str] = ("train", "test")
) -> dict[str, float]:
    """Metrics such as `test_loss`, from the sums of `Predictor.score` under each split's name."""
    found = {split: method.metrics(sums) for split in splits if (sums := under(split, total))}
    return {f"{split}_{name}": found[split][name] for split in found for name in found[split]}


def metrics_here(method: Predictor, model: Arrays, frame: pl.DataFrame) -> dict[str, float]:
    """The metrics of rows that are all at hand, as accurate as an evaluation's."""
    for _ in range(PASSES):
        sums = method.score(model, frame)
        if not is_ranked(method) or (cuts := refined(model, [sums["counts"]])) is None:
            break
        model = model | {CUTS: cuts}
    return method.metrics(sums)


def is_ranked(method: Predictor) -> bool:
    """Whether its `score` has `counts` between cuts."""
    return "auroc" in method.metric_names


def _narrowed(sum: Sum, model: Arrays, splits: Iterable[str]) -> Sums[tuple[Total, Arrays]]:
    """A sum's total once its AUROCs are accurate, and the model with the cuts of that total."""
    total = yield from sum(model)
    for _ in range(sum.times - 1):
        counts = [total[name] for split in splits if (name := f"{split}.counts") in total]
        if (cuts := refined(model, counts)) is None:
            break
        total = yield from sum(model := model | {CUTS: cuts})
    return total, model


def _titled(outcome: Outcome, split: str) -> Outcome:
    whose = " (training rows)" * (split == "train")
    plots = {name: replace(plot, title=plot.title + whose) for name, plot in outcome.plots.items()}
    return replace(outcome, plots=plots)


class Evaluation:
    """Scores a finished model. Only if `personal` may a silo's `local` have a part in that."""

    def __init__(
        self, method: Predictor, *, exact: bool = False, personal: bool = True, digits: int = 4
    ) -> None:
        self.method, passes = method, PASSES if is_ranked(method) else 1
        self._personal = personal
        self.performance = Performance(method, exact=exact, personal=personal, digits=digits)
        scores = "the final model's summed errors"
        if is_ranked(method):
            scores += ", and its scores counted between cut points that narrow where classes meet"
        scores += self.performance.reveals
        self.score = Sum(self._scores, scores, name="evaluate", times=passes, exact=exact)
        shared = "whether the best earlier model, if there is one, can score the held-out rows"
        self.share = Sum(self._shared, shared, name="compare", exact=exact)
        both = "both models' summed errors on those rows"
        self.compare = Sum(self._both, both, name="compare", times=passes, exact=exact)
        self.sums = [self.score, self.share, self.compare, *self.performance.sums]
        self.sums *= method.is_scored

    def _seen(self, rows: Rows) -> Rows:
        return rows if self._personal else replace(rows, local={})

    def _scores(self, model: Arrays, rows: Rows) -> Arrays:
        """A silo's summed scores. `patients` has the counts of one row a patient and class."""
        method, rows = self.method, self._seen(rows)
        sums = method.final_scores(model, rows) | self.performance.measure(model, rows)
        split, frame = ("test", rows.test) if rows.tested else ("train", rows.train)
        if not is_ranked(method) or (counts := sums.get(f"{split}.counts")) is None:
            return sums
        if UNIT in frame and frame[UNIT].n_unique() < frame.height:
            outcome, *others = method.outcomes()
            keys = [UNIT] if others or len(outcome.levels) > 2 else [UNIT, outcome.name]
            firsts = frame.filter(frame.select(map(exactly, keys)).to_struct().is_first_distinct())
            counts = method.score(seen_at_silo(model, rows), firsts)["counts"]
        return sums | {"patients": counts}

    def _shared(self, shown: Arrays, rows: Rows) -> Arrays:
        shared = 0 if rows.champion is None else rows.champion.height
        counts = np.minimum([rows.test.height - shared, shared], self.method.agreed.min_cell)
        return {"flags": np.array([rows.champion is None, shared == 0, *counts], np.int64)}

    def _both(self, model: Arrays, rows: Rows) -> Arrays:
        new, old = self.method.scores_beside(model, self._seen(rows))
        return nested("new", new) | nested("old", old)

    def run(self, model: Arrays, about: Outcome | None = None) -> Sums[Fit]:
        """`model` may hold more arrays than are kept, for the silos' use. What the method says
        `about` it comes before the further scores."""
        method, counts = self.method, self.method.counts
        if not method.is_scored:
            return Fit(Outcome(), method.model(model))
        total, cut = yield from _narrowed(self.score, model, ("train", "test"))
        test, metrics, notes = under("test", total), split_metrics(method, total), []
        if not test and counts.holds_test:
            notes.append(
                "Held-out metrics are left out: too few silos hold such rows (min_silos), or too "
                "few of them are in an outcome class (min_cell)."
            )
        outcome = Outcome(counts.rows, counts.dropped, {}, metrics, notes=notes)
        sums = test or under("train", total)
        if "patients" in total:
            sums |= yield from self.published(cut, sums["counts"], total["patients"])
        compared = (yield from self._compared(model)) if test else None
        split = "test" if test else "train"
        further = yield from self.performance.run(cut, total, split, sums)
        outcome |= _titled(method.score_outcome(sums), split) | (about or Outcome())
        outcome |= _titled(further, split)
        return Fit(outcome, method.model(model), compared)

    def published(self, model: Arrays, counts: Array, patients: Array) -> Sums[Arrays]:
        """The steps in which the ROC and calibration curves may be published."""
        yield from ()
        return in_steps(model, counts, patients, self.method.agreed.min_cell)

    def _compared(self, model: Arrays) -> Sums[tuple[float, float] | None]:
        method, agreed = self.method, self.method.agreed
        if method.champion is None or not method.can_meet(method.champion[0]):
            return None
        if not method.champion[0].can_be_scored(method.champion[1]):
            return None
        # If the champion could score all but a few of the held-out rows, the difference from the
        # evaluation would be those few.
        unable, without, lost, shared = (yield from self.share())["flags"]
        few = agreed.small(lost) or agreed.small(shared)
        if unable or few or agreed.fewest() - without < agreed.min_silos:
            return None
        total, _ = yield from _narrowed(self.compare, model, ("new", "old"))
        new = method.metrics(under("new", total)).get(method.compared_metric)
        old = method.champion[0].metrics(under("old", total)).get(method.compared_metric)
        return None if new is None or old is None else (new, old)
