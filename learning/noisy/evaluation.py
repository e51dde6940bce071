"""Scoring the final model with noise, and the champion on the same held-out rows."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from ...core.arrays import Arrays, nested, under
from ...privacy.accounting import Reads
from ..cells.columns import ROW, exactly
from ..evaluation.scores import gain
from ..method import Fit, Outcome, Predictor, Rows, Sum, Sums
from . import auroc
from .intervals import COVERS, Estimate, rounded_up, stated
from .patients import held_out
from .scaling import Patients
from .scorecard import LOSSES, SUMS, Scorecard, Scored, metrics
from .sums import Noisy, NoisySum

_COMPARE, _LOCATE = 0.4, 0.08  # of the cost to a held-out patient
_ONE_SIDED = 1.645 / COVERS  # of a margin, which noise passes in one direction 1 time in 20
# The blocks that a metric is read from, where that is not the one of its own name.
_BLOCKS = {
    "auroc": ["ranks"],
    "accuracy_silo_mean": ["silo_excess", "silo_cover"],
    "rmse": ["squares"],
    "r2": ["squares", "gain", "offset"],
}
_LOSS = {"regression": "squares", "poisson": "deviance"}


def _side(side: str, noisy: Noisy) -> Noisy:
    """One model's blocks in the comparison, with the count of the rows that both scored."""
    names = {name.removeprefix(f"{side}."): name for name in noisy.sums}
    sums = {block: noisy.sums[name] for block, name in names.items()}
    return Noisy(sums, {block: noisy.errors[name] for block, name in names.items()})


class NoisyEvaluation:
    """The training rows are scored only when the noisy count shows none held out.

    `scored(model, inputs, frame)` scores the rows of `frame`, which that model reads as `inputs`.
    `share` is of the cost to a training patient; one who is held out pays for nothing else.
    """

    def __init__(
        self,
        method: Predictor,
        share: float,
        task: str,
        limits: tuple[float, float],
        scored: Callable[[tuple[Predictor, Arrays], pl.DataFrame, pl.DataFrame], Scored],
    ) -> None:
        self.method, self.task, self.limits, self.scored = method, task, limits, scored
        metric = _LOSS.get(task, "loss") if method.metric == "loss" else method.metric
        self.blocks, comparing = _BLOCKS.get(metric, [metric]), method.champion is not None
        locate = _LOCATE * (comparing and metric == "auroc")
        self.test = self._sum("test", 1 - _COMPARE * comparing - locate, "evaluate")
        self.train = self._sum("train", share, "evaluate-training")
        self.sums = [self.test, self.train]
        if locate:
            reveals = "the best earlier model's scores on the held-out rows, counted in bins"
            ranks = Sum(self._ranks, reveals, name="compare", times=2)
            self.locate = NoisySum(method, locate, ranks, {"ranks": 1}, "test")
            self.sums.append(self.locate)
        if comparing:
            both = Sum(self._both, "both models' errors and counts on those rows", name="compare")
            # A loss is compared row by row, so that a few large errors that both share cancel.
            self.paired = self.blocks[0] in LOSSES
            own = dict.fromkeys(self.blocks, 1 / len(self.blocks))
            rival = {"difference": 1.0} if self.paired else {f"old.{b}": w for b, w in own.items()}
            blocks = {"rows": 0.3} | {f"new.{b}": w for b, w in own.items()} | rival
            self.compare = NoisySum(method, _COMPARE, both, blocks, "test")
            self.sums.append(self.compare)

    def _sum(self, split: Reads, share: float, name: str) -> NoisySum:
        def blocks(shown: Arrays) -> dict[str, float]:
            return SUMS[self.task][int(shown["part"])]

        def measure(shown: Arrays, rows: Rows) -> Arrays:
            frame = rows.train if split == "train" else held_out(rows)
            scored = self.scored((self.method, under("model", shown)), frame, frame)
            card = self._card(made, under("known", shown))
            return {block: card.measure(block, scored) for block in blocks(shown)}

        sum = Sum(measure, "the final model's errors and scores, counted in bins", name=name)
        made = NoisySum(self.method, share, replace(sum, times=len(SUMS[self.task])), blocks, split)
        return made

    def _card(self, sum: NoisySum, known: Arrays) -> Scorecard:
        return Scorecard(known, self.limits, 2 * sum.error, self.method.agreed.silos)

    def _beside(self, shown: Arrays, rows: Rows) -> tuple[Scored, Scored]:
        """The new model and the champion, on the held-out rows that both can score."""
        own, champion = (self.method, under("model", shown)), self.method.champion
        frame = held_out(rows)
        if rows.champion is None or champion is None:
            return (none := self.scored(own, frame.clear(), frame.clear())), none
        frame = frame.filter(exactly(ROW).is_in(rows.champion[ROW].implode())).sort(ROW)
        theirs = rows.champion.filter(exactly(ROW).is_in(frame[ROW].implode())).sort(ROW)
        return self.scored(own, frame, frame), self.scored(champion, theirs, frame)

    def _ranks(self, shown: Arrays, rows: Rows) -> Arrays:
        card = self._card(self.locate, under("old", shown))
        return {"ranks": card.measure("ranks", self._beside(shown, rows)[1])}

    def _both(self, shown: Arrays, rows: Rows) -> Arrays:
        scored = dict(zip(("new", "old"), self._beside(shown, rows), strict=True))
        sums: Arrays = {}
        for side in ("new",) if self.paired else scored:
            card = self._card(self.compare, under(side, shown))
            sums |= {f"{side}.{block}": card.measure(block, scored[side]) for block in self.blocks}
        if self.paired:
            new, old = (card.values(self.blocks[0], each) for each in scored.values())
            magnitudes = card.magnitudes(self.blocks[0])
            sums["difference"] = magnitudes.measure(old - new, scored["new"].weights)
        return sums | {"rows": card.measure("rows", scored["new"])}

    def _scores(self, sum: NoisySum, model: Arrays, known: Arrays) -> Sums[tuple[Scorecard, Noisy]]:
        """The last of each block, and the card that reads them."""
        found = Noisy({}, {})
        for part in range(sum.times):
            if "ranks" in found.sums:
                edges = auroc.refined(known["edges"], found.sums["ranks"], found.errors["ranks"])
                known = known | {"edges": edges}
            shown = nested("model", model) | nested("known", known) | {"part": np.array(part)}
            sums, errors = yield from sum.estimate(shown)
            found = Noisy(found.sums | sums, found.errors | errors)
            if sum is self.test and not found.shows("rows"):
                break
            if "accuracy" in sums:
                means = self._card(sum, known).means(found)
                known = known | {name: np.array(means[name].value) for name in ("rows", "accuracy")}
        return self._card(sum, known), found

    def _compared(
        self, model: Arrays, known: Arrays, evaluated: dict[str, Estimate]
    ) -> Sums[tuple[float, float, float] | None]:
        """The metric of the new model and of the champion, and the lead that noise can give."""
        method, theirs, shown = self.method, known, nested("model", model) | nested("new", known)
        if method.champion is None or method.champion[0].outcomes()[:1] != method.outcomes()[:1]:
            return None
        if not method.champion[0].can_be_scored(method.champion[1]):
            return None
        if method.metric == "auroc":
            theirs = known | {"edges": auroc.FIRST_EDGES}
            for _ in range(self.locate.times):
                sums, errors = yield from self.locate.estimate(shown | nested("old", theirs))
                edges = auroc.refined(theirs["edges"], sums["ranks"], errors["ranks"])
                theirs = known | {"edges": edges}
        noisy = yield from self.compare.estimate(shown | nested("old", theirs))
        if not noisy.shows("rows"):
            return None
        card = self._card(self.compare, known)
        new = card.means(_side("new", noisy))
        if self.paired:
            block, rows = self.blocks[0], new["rows"]
            more = card.signed_mean(
                block, noisy.sums["difference"], noisy.errors["difference"], rows
            )
            if evaluated["rows"].value <= rows.high:  # the same rows, measured with less noise
                new = evaluated
            return self._by_difference(new, more)
        old = self._card(self.compare, theirs).means(_side("old", noisy))
        first, second = (metrics(means).get(method.metric) for means in (new, old))
        if not first or not second:
            return None
        down, up = (first, second) if gain(method.metric, 1, 0) > 0 else (second, first)
        margin = math.hypot(down.value - down.low, up.high - up.value)
        return first.value, second.value, _ONE_SIDED * margin

    def _by_difference(
        self, new: dict[str, Estimate], more: Estimate
    ) -> tuple[float, float, float] | None:
        """As `_compared`, where the champion's mean loss is `more` than the new model's."""
        block, scores = self.blocks[0], []
        for extra in (0.0, more.value, _ONE_SIDED * more.margin):
            old = new | {block: new[block].plus(Estimate(extra, extra, extra)).within(0, np.inf)}
            if "gain" in new:
                old["gain"] = new["gain"].plus(Estimate(-extra, -extra, -extra))
            if (score := metrics(old).get(self.method.metric)) is None:
                return None
            scores.append(score.value)
        return scores[0], scores[1], abs(scores[2] - scores[0])

    def run(self, model: Arrays, patients: Patients, known: Arrays) -> Sums[Fit]:
        """`known` is what a `Scorecard` needs to know of a numeric target."""
        known = known | ({"edges": auroc.FIRST_EDGES} if self.task == "binary" else {})
        split, (card, noisy) = "test", (yield from self._scores(self.test, model, known))
        if not noisy.shows("rows"):
            split, (card, noisy) = "train", (yield from self._scores(self.train, model, known))
        means, compared, notes = card.means(noisy), None, []
        if split == "test":
            compared = yield from self._compared(model, card.known, means)
        else:
            notes.append("Metrics are on the training rows: noise hides the held-out ones, if any.")
        if noisy.shows("outside"):
            notes.append(
                f"About {float(noisy.sums['outside']):.0f} of the scored patients have a target "
                "outside its bounds. They count in full, but the intervals cannot allow for a few "
                "that lie far beyond the others. Widen the bounds."
            )
        elif "reach" in known:
            notes.append(
                "Noise hides a few patients, so the intervals allow for errors of up to "
                f"{rounded_up(float(known['reach']))} among them, as the target's bounds do."
            )
        if "gain" in means and "r2" not in metrics(means):
            notes.append("r2 is left out: noise hides the variance of the target.")
        notes.append("Every figure counts a patient once, however many rows they have.")
        plots = {"roc": auroc.roc(noisy.sums["ranks"])} if "ranks" in noisy.sums else {}
        rows = Estimate.around(patients.estimate, patients.error)
        outcome = Outcome(round(rows.value)) | stated(metrics(means), split, {"rows": rows})
        outcome |= Outcome(plots={**plots}, notes=notes)
        return Fit(outcome, model, compared[:2], compared[2]) if compared else Fit(outcome, model)
