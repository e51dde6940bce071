"""Scoring the final model with noise, and the champion on the same held-out rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from ...core.arrays import Arrays, nested, under
from ...privacy.accounting import Reads
from ..cells.columns import ROW, exactly
from ..evaluation import scores
from ..method import Fit, Outcome, Predictor, Rows, Sum, Sums
from .patients import held_out
from .scaling import Patients
from .scorecard import SUMS, Scorecard, Scored
from .sums import Noisy, NoisySum

_SURE = 3.5  # standard deviations of noise, beyond which a count is taken not to be zero
_COMPARE = 0.5  # of the cost to a held-out patient
_METRICS = ("loss", "accuracy", "accuracy_silo_mean", "auroc", "rmse", "mae", "deviance")


def _metrics(known: Arrays) -> dict[str, float]:
    metrics = {name: float(known[name]) for name in _METRICS if name in known}
    if "rmse" in metrics:
        squared = metrics["rmse"] ** 2
        metrics["loss"] = metrics["deviance"] / 2 if "deviance" in metrics else squared
        if known["variance"] > known["error.variance"]:
            metrics["r2"] = 1 - squared / float(known["variance"])
    return metrics


def _holds_out(known: Arrays) -> bool:
    return bool(known["rows"] > _SURE * known["error.rows"])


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
        compared = 0 if method.champion is None else _COMPARE
        self.test = self._sum("test", 1 - compared, "evaluate")
        self.train = self._sum("train", share, "evaluate-training")
        self.sums = [self.test, self.train]
        if compared:
            reveals = "the same on the held-out rows for the best earlier model"
            both = Sum(self._both, reveals, name="compare")
            blocks = {"rows": 0.3, "new": 1, "old": 1}
            self.sums.append(NoisySum(method, compared, both, blocks, "test"))
        measured = {name for blocks in SUMS[task] for name in blocks} & set(_METRICS)
        self.block = method.metric if method.metric in measured else "rmse"  # that is compared
        if task == "poisson" and method.metric == "loss":
            self.block = "deviance"

    def _sum(self, split: Reads, share: float, name: str) -> NoisySum:
        def blocks(shown: Arrays) -> dict[str, float]:
            return SUMS[self.task][int(shown["part"])]

        def measure(shown: Arrays, rows: Rows) -> Arrays:
            frame = rows.train if split == "train" else held_out(rows)
            scored = self.scored((self.method, under("model", shown)), frame, frame)
            card, known = self._card(made), under("known", shown)
            return {block: card.measure(block, known, scored) for block in blocks(shown)}

        sum = Sum(measure, "the final model's clipped errors and counts", name=name)
        made = NoisySum(self.method, share, replace(sum, times=len(SUMS[self.task])), blocks, split)
        return made

    def _card(self, sum: NoisySum) -> Scorecard:
        return Scorecard(self.task, self.limits, 1.2 * sum.error, self.method.agreed.silos)

    def _both(self, shown: Arrays, rows: Rows) -> Arrays:
        own, champion = (self.method, under("model", shown)), self.method.champion
        card, known, frame = self._card(self.sums[-1]), under("known", shown), held_out(rows)
        if rows.champion is None or champion is None:
            new = old = self.scored(own, frame.clear(), frame.clear())
        else:
            frame = frame.filter(exactly(ROW).is_in(rows.champion[ROW].implode())).sort(ROW)
            theirs = rows.champion.filter(exactly(ROW).is_in(frame[ROW].implode())).sort(ROW)
            new, old = self.scored(own, frame, frame), self.scored(champion, theirs, frame)
        return {
            "rows": card.measure("rows", known, new),
            "new": card.measure(self.block, known, new),
            "old": card.measure(self.block, known, old),
        }

    def _read(self, sum: NoisySum, known: Arrays, noisy: Noisy) -> Arrays:
        """What is known after these blocks, of which each may use those before it."""
        for block, error in noisy.errors.items():
            value, noise = self._card(sum).read(block, known, noisy.sums[block], error)
            known = known | {block: np.array(value), f"error.{block}": np.array(noise)}
        return known | ({"counts": noisy.sums["auroc"]} if "auroc" in noisy.errors else {})

    def _scores(self, sum: NoisySum, model: Arrays, known: Arrays) -> Sums[Arrays]:
        for part in range(sum.times):
            shown = nested("model", model) | nested("known", known) | {"part": np.array(part)}
            known = self._read(sum, known, (yield from sum.estimate(shown)))
            if sum is self.test and not _holds_out(known):
                break
        return known

    def _compared(self, model: Arrays, known: Arrays) -> Sums[tuple[float, float, float] | None]:
        """The study's metric for the new model and for the champion, and the noise in each."""
        method, sum, block, compared = self.method, self.sums[-1], self.block, []
        if method.champion is None or method.champion[0].outcomes()[:1] != method.outcomes()[:1]:
            return None
        sums, errors = yield from sum.estimate(nested("model", model) | nested("known", known))
        if sums["rows"] <= _SURE * errors["rows"]:
            return None
        # The evaluation's count is the better one, if the champion scored as many rows.
        fewer = known["rows"] - sums["rows"] > _SURE * errors["rows"]
        for side in ("new", "old"):
            blocks = ({"rows": errors["rows"]} if fewer else {}) | {block: errors[side]}
            found = self._read(sum, known, Noisy(sums | {block: sums[side]}, blocks))
            if (score := _metrics(found).get(method.metric)) is None:
                return None
            compared.append(score)
        noise = float(found[f"error.{block}"])
        if method.metric != block:  # a function of the block: see how far that moves it
            moved = _metrics(found | {block: found[block] + noise})
            noise = abs(moved[method.metric] - compared[1])
        return compared[0], compared[1], noise

    def run(self, model: Arrays, patients: Patients, target: Arrays) -> Sums[Fit]:
        """`target` holds a numeric target's `center` and `scale`."""
        split, known, compared = "test", (yield from self._scores(self.test, model, target)), None
        if _holds_out(known):
            compared = yield from self._compared(model, known)
        else:
            split, known = "train", (yield from self._scores(self.train, model, target))
        metrics = {f"{split}_{name}": value for name, value in _metrics(known).items()}
        noise = [f"rows ±{patients.error:.0f}"]
        noise += [f"{name} ±{known[f'error.{name}']:.2g}" for name in _METRICS if name in known]
        if compared:
            noise.append(f"each score in the comparison with the champion ±{compared[2]:.2g}")
        notes = [
            "Every figure here counts a patient once, however many rows they have, and has noise "
            f"(one standard deviation): {', '.join(noise)}."
        ]
        if split == "train":
            notes.append("Metrics are on the training rows: the noisy count shows none held out.")
        plots = {}
        if "counts" in known:  # the other curves would need the public grid of an exact run
            curves = scores.curves_of({"counts": np.maximum(known["counts"], 0)}).plots
            plots = {name: plot for name, plot in curves.items() if name == "roc"}
        outcome = Outcome(round(patients.estimate), metrics=metrics, plots=plots, notes=notes)
        return Fit(outcome, model, compared[:2] if compared else None)
