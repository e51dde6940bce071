"""Scoring the final model with noise, and the champion on the same held-out rows."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...core.arrays import Arrays, nested, under
from ...privacy.release import Reads
from ..cells.columns import ROW, exactly
from ..evaluation import scores
from ..method.interface import Predictor
from ..method.outcome import Outcome
from ..method.sums import Rows
from .patients import finite, held_out, row_weights
from .scorecard import SUMS, Scorecard, Scored
from .sums import NoisyPhase

if TYPE_CHECKING:
    from .predictor import PrivatePredictor

_SURE = 3.5  # standard deviations of noise, beyond which a count is taken not to be zero
_METRICS = ("loss", "accuracy", "accuracy_silo_mean", "auroc", "rmse", "mae", "deviance")


def _holds_out(state: Arrays) -> bool:
    return bool(state["test.rows"] > _SURE * state["test.error.rows"])


class _Scoring(NoisyPhase):
    def __init__(self, method: "PrivatePredictor", share: float, steps: int, reads: Reads) -> None:
        super().__init__(method, share, steps, reads)
        self.method = method
        limits = method.bounds.limits.get(method.target, (0.0, 1.0))
        self.card = Scorecard(method.task, limits, 1.2 * self.error, method.agreed.silos)

    def scored(
        self, model: tuple[Predictor, Arrays], inputs: pl.DataFrame, frame: pl.DataFrame
    ) -> Scored:
        """`inputs` are the rows of `frame`, as that model reads them."""
        method, predictions = self.method, model[0].predict(model[1], inputs)
        if method.task == "multiclass":
            chances = [predictions.get_column(f"probability_{name}") for name in method.classes]
            predicted = np.column_stack(chances)
        else:
            predicted = predictions["prediction"].to_numpy()
        return Scored(finite(predicted), method.actual(frame), row_weights(frame))

    def read(self, known: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        """What is known after these blocks, of which each may use those before it."""
        for block, error in errors.items():
            value, noise = self.card.read(block, known, sums[block], error)
            known = known | {block: np.array(value), f"error.{block}": np.array(noise)}
        return known | ({"counts": sums["auroc"]} if "auroc" in errors else {})


class NoisyEvaluate(_Scoring):
    """Leaves its estimates under "test" or "train". The training rows are scored only when the
    noisy count shows none held out."""

    reveals = "the final model's clipped errors and counts, with noise"

    def __init__(self, method: "PrivatePredictor", share: float, reads: Reads) -> None:
        super().__init__(method, share, len(SUMS[method.task]), reads)
        self.split, self.name = reads, "evaluate" if reads == "test" else "evaluate-training"

    def begin(self, state: Arrays) -> Arrays:
        if self.method.task in ("binary", "multiclass"):
            return state
        target = {"center": state["outcome_center"][0], "scale": state["outcome_scale"][0]}
        return state | nested(self.split, {name: np.array(v) for name, v in target.items()})

    def finished(self, state: Arrays) -> bool:
        if self.split == "train":
            return _holds_out(state)
        return "test.rows" in state and not _holds_out(state)

    def blocks(self, state: Arrays) -> dict[str, float]:
        return SUMS[self.method.task][int(state["step"])]

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        frame = rows.train if self.split == "train" else held_out(rows)
        scored = self.scored((self.method, self.method.model(state)), frame, frame)
        known = under(self.split, state)
        return {name: self.card.measure(name, known, scored) for name in self.blocks(state)}, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        return state | nested(self.split, self.read(under(self.split, state), sums, errors))


class NoisyCompare(_Scoring):
    """Leaves "_compared": the study's metric for the new model and for the champion."""

    name = "compare"
    reveals = "the same on the held-out rows for the best earlier model, if there is one"

    def __init__(self, method: "PrivatePredictor", share: float) -> None:
        super().__init__(method, share, 1, "test")
        scored = {name for blocks in SUMS[method.task] for name in blocks} & set(_METRICS)
        self.block = method.metric if method.metric in scored else "rmse"
        if method.task == "poisson" and method.metric == "loss":
            self.block = "deviance"

    def finished(self, state: Arrays) -> bool:
        assert self.method.champion is not None
        champion, method = self.method.champion[0], self.method
        return not _holds_out(state) or champion.outcomes()[:1] != method.outcomes()[:1]

    def blocks(self, state: Arrays) -> dict[str, float]:
        return {"rows": 0.3, "new": 1, "old": 1}

    def measure(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        method, known, frame = self.method, under("test", state), held_out(rows)
        assert method.champion is not None
        own = method, method.model(state)
        if rows.champion is None:
            new = old = self.scored(own, frame.clear(), frame.clear())
        else:
            frame = frame.filter(exactly(ROW).is_in(rows.champion[ROW].implode())).sort(ROW)
            theirs = rows.champion.filter(exactly(ROW).is_in(frame[ROW].implode())).sort(ROW)
            new, old = self.scored(own, frame, frame), self.scored(method.champion, theirs, frame)
        return {
            "rows": self.card.measure("rows", known, new),
            "new": self.card.measure(self.block, known, new),
            "old": self.card.measure(self.block, known, old),
        }, local

    def update(self, state: Arrays, sums: Arrays, errors: dict[str, float]) -> Arrays:
        if sums["rows"] <= _SURE * errors["rows"]:
            return state
        compared = []
        for model in ("new", "old"):
            # The evaluation's count is the better one, if the champion scored as many rows.
            known, blocks = under("test", state), {self.block: errors[model]}
            if known["rows"] - sums["rows"] > _SURE * errors["rows"]:
                blocks = {"rows": errors["rows"]} | blocks
            known = self.read(known, {"rows": sums["rows"], self.block: sums[model]}, blocks)
            compared.append(_metrics(known).get(self.method.metric))
        if None in compared:
            return state
        noise = float(known[f"error.{self.block}"])
        if self.method.metric != self.block:  # a function of the block: see how far that moves it
            moved = _metrics(known | {self.block: known[self.block] + noise})
            noise = abs(moved[self.method.metric] - _metrics(known)[self.method.metric])
        return state | {"_compared": np.array(compared), "_compared_noise": np.array(noise)}


def _metrics(known: Arrays) -> dict[str, float]:
    metrics = {name: float(known[name]) for name in _METRICS if name in known}
    if "rmse" in metrics:
        squared = metrics["rmse"] ** 2
        metrics["loss"] = metrics["deviance"] / 2 if "deviance" in metrics else squared
        if known["variance"] > known["error.variance"]:
            metrics["r2"] = 1 - squared / float(known["variance"])
    return metrics


def evaluation(state: Arrays) -> Outcome:
    split = "test" if _holds_out(state) else "train"
    known, (rows, error) = under(split, state), state["_counted"]
    metrics = {f"{split}_{name}": value for name, value in _metrics(known).items()}
    noise = [f"rows ±{error:.0f}"] + [
        f"{name} ±{known[f'error.{name}']:.2g}" for name in _METRICS if name in known
    ]
    if "_compared_noise" in state:
        noise.append(
            f"each score in the comparison with the champion ±{state['_compared_noise']:.2g}"
        )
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
    return Outcome(round(rows), metrics=metrics, plots=plots, notes=notes)
