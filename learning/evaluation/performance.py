"""What a paper reports of a prediction model, beyond the metrics that its rounds have too.

It is of the held-out rows, or of the training rows where none may be scored. Its sums travel with
the evaluation's. One more follows where patients repeat, or where classes' AUROCs need narrowing.
"""

import math
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np
import polars as pl

from ...core.arrays import nested, under
from ...core.results import Table
from ..cells.columns import UNIT
from ..method import Array, Arrays, Outcome, Predictor, Rows, Sum, Sums, seen_at_silo
from . import calibration, delong
from .classes import class_counts, class_sums, confusion_table
from .cuts import CUTS, PASSES, cuts_of, middles, refined
from .scores import METRICS, auroc, sigmoid
from .steps import starts_of
from .thresholds import at_thresholds, average_precision, spread

_OWN = "performance"  # its sums' name among the evaluation's
_REVEALS = {
    "multiclass": ", its confusion matrix, and its scores counted between cut points",
    "regression": ", and sums of its predictions' powers",
}
ONE_STEP = (
    "The ROC curve has a single step, so the scores that would tell more than it does are left "
    "out. They need risks that differ, and more patients of each class (min_cell)."
)
_NO_CALIBRATION = (
    "Calibration is not fully scored: the predictions part the classes perfectly, or vary in too "
    "few patients (min_cell)."
)


@runtime_checkable
class Scorable(Protocol):
    """A predictor of one binary, multiclass or numeric outcome."""

    def scored_rows(self, model: Arrays, frame: pl.DataFrame, rows: Rows) -> tuple[Array, Array]:
        """Each row's log odds and 0 or 1; or its logits and the place of its class among them; or
        its prediction and outcome, less any `target_center` and over any `target_scale`."""


def patients_of(frame: pl.DataFrame) -> Array:
    return np.unique(frame[UNIT].to_numpy(), return_inverse=True)[1]


class Performance:
    """The further scores. They keep only some `digits`, as the leverage test misses their sums."""

    def __init__(self, method: Predictor, *, exact: bool, personal: bool, digits: int) -> None:
        self._method, self._min_cell, self._personal = method, method.agreed.min_cell, personal
        self._digits = method.agreed.digits(digits)
        tasks = (task for task, names in METRICS.items() if {*names} <= {*method.metric_names})
        self._task = next(tasks, None) if isinstance(method, Scorable) else None
        self.reveals = _REVEALS.get(self._task or "", "")
        self.sums: list[Sum] = []
        if self._task == "binary":
            reveals = "if patients have several rows, their summed squared influence on AUROC"
            self.sums = [Sum(self._clusters, reveals, name="evaluate", exact=exact)]
        elif self._task == "multiclass":
            reveals = "each class's scores, counted between cut points that narrow"
            self.sums = [Sum(self._counts, reveals, name="evaluate", times=PASSES - 1, exact=exact)]

    def _scored(self, model: Arrays, rows: Rows) -> tuple[Array, Array, Array]:
        assert isinstance(self._method, Scorable)
        frame = rows.test if rows.tested else rows.train
        model = seen_at_silo(model, rows) if self._personal else model
        outputs, labels = self._method.scored_rows(model, frame, rows)
        outputs = outputs if self._task == "multiclass" else outputs.ravel()
        return np.nan_to_num(outputs.astype(np.float64)), labels, patients_of(frame)

    def measure(self, model: Arrays, rows: Rows) -> Arrays:
        """At a silo: what it adds to the evaluation's sum."""
        if self._task == "regression":
            return nested(_OWN, calibration.number_sums(*self._scored(model, rows)))
        if self._task != "multiclass":
            return {}
        logits, labels, patients = self._scored(model, rows)
        counts = {"counts": class_counts(logits, labels, model)}
        return nested(_OWN, class_sums(logits, labels, patients) | counts)

    def _counts(self, model: Arrays, rows: Rows) -> Arrays:
        return {"counts": class_counts(*self._scored(model, rows)[:2], model)}

    def _clusters(self, shown: Arrays, rows: Rows) -> Arrays:
        logits, labels, patients = self._scored(shown, rows)
        cells = cuts_of(shown).searchsorted(logits, "right")
        return delong.cluster_sums(shown["roc"], cells, labels, patients)

    def _rounded(self, value: float, scale: float = 1.0) -> float:
        """The value to its significant digits, or to those of `scale` if that is larger."""
        size = max(abs(value), scale, 1e-300)
        return round(float(value), self._digits - math.ceil(math.log10(size))) + 0.0

    def run(self, model: Arrays, total: Arrays, split: str, published: Arrays) -> Sums[Outcome]:
        """The scores, from the evaluation's `total` and from the steps that are `published`."""
        outcome, own = Outcome(), under(_OWN, total)
        if self._task == "binary":
            fine = total[f"{split}.counts"].astype(np.int64), total["patients"]
            outcome = yield from self._of_risks(model, *fine, published["counts"])
        elif own and self._task == "multiclass":
            outcome = yield from self._of_classes(model, own)
        elif own:
            found = calibration.of_numbers(own, self._min_cell)
            scale = float(model.get("target_scale", np.ones(1)).item())
            scales = {calibration.SLOPE: 1.0, calibration.INTERCEPT: scale}
            metrics = {n: self._rounded(v * scales[n], scales[n] / 10) for n, v in found.items()}
            outcome = Outcome(metrics=metrics, notes=[] if found else [_NO_CALIBRATION])
        return replace(outcome, metrics={f"{split}_{n}": v for n, v in outcome.metrics.items()})

    def _of_risks(
        self, model: Arrays, counts: Array, patients: Array, steps: Array
    ) -> Sums[Outcome]:
        if (area := auroc(counts)) is None:
            return Outcome()
        if not self._method.agreed.checks:
            steps = counts
        elif len(starts_of(steps)) < 2:
            return Outcome(notes=[ONE_STEP])
        effect, logits = 1.0, middles(cuts_of(model))
        if self._method.counts.clustered or patients.sum() < counts.sum():
            effect = delong.design_effect((yield from self.sums[0](model | {"roc": steps})))
        low, high = delong.interval(area, counts, effect)
        found = {"auroc_ci_low": low, "auroc_ci_high": high}
        found["auprc"] = average_precision(shared := spread(steps, logits, counts.sum(axis=0)))
        found |= (fitted := calibration.of_risks(logits, counts, patients, self._min_cell))
        metrics = {name: self._rounded(value) for name, value in found.items()}
        squares = (sigmoid(logits) - [[0], [1]]) ** 2
        metrics["brier"] = self._rounded(np.average(squares, weights=counts), 0)
        outcome = Outcome(metrics=metrics, notes=[_NO_CALIBRATION] * (len(fitted) < 2))
        return outcome | at_thresholds(logits, shared, patients, self._min_cell)

    def _of_classes(self, model: Arrays, own: Arrays) -> Sums[Outcome]:
        counts, levels = own["counts"], self._method.outcomes()[0].levels
        for _ in range(self.sums[0].times):
            if (cuts := refined(model, [counts])) is None:
                break
            counts = (yield from self.sums[0](model := model | {CUTS: cuts}))["counts"]
        names = [levels[code] for code in model.get("classes", range(len(levels)))]
        areas = {n: a for n, a in zip(names, map(auroc, counts), strict=True) if a is not None}
        metrics = {"brier": self._rounded(own["squared"][0] / max(own["squared"][1], 1), 0)}
        if areas:
            metrics["auroc"] = self._rounded(sum(areas.values()) / len(areas))
        each: Table = [{"class": name, "auroc": self._rounded(a)} for name, a in areas.items()]
        confusion = confusion_table(names, own["confusion"], self._min_cell)
        return Outcome(metrics=metrics, tables={"confusion": confusion, "classes": each})
