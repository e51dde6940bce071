"""The scores of stated risks, from sums that are linear in the outcome.

AUROC follows from the events' summed ranks (Mann and Whitney), and calibration and the loss from
their summed log odds. The curves follow from the events in each of a few bands of equal size, and
the Brier score very nearly from all of these. Its own sum would often single out the patient with
the most extreme risk.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ...disclosure.patients import by_code
from ...evaluation import calibration, delong
from ...evaluation.cuts import middles
from ...evaluation.performance import ONE_STEP, patients_of
from ...evaluation.scores import auroc, curves_of, sigmoid
from ...evaluation.steps import starts_of, steps_of
from ...evaluation.thresholds import at_thresholds, average_precision, spread
from ...features.frame_cache import FrameCache
from ...leverage.published import Role
from ...method import Array, Arrays, Method, Outcome, Rows, Sum, Sums
from .scoring import NAME, TOO_STEEP, OfRows, Scoring, Weights

# Steps of 1e-4 in the log odds near zero. Their number is even, so a risk of a half is no cut.
_GRID = np.sinh(np.linspace(-1, 1, 65_534) * np.arcsinh(40))
_LOGITS = middles(_GRID)
_CERTAIN, _MOST_CERTAIN = 35, 0.05  # log odds that are cut off, and their share of the rows
_MOST_BANDS = 30
_CELLS_A_BAND = 8  # a band holds at least so many times `min_cell` rows


def _bands(sizes: Array, least: int) -> Array:
    """The first cell of each band. Rows of equal risk stay together."""
    before, rows = sizes.cumsum() - sizes, int(sizes.sum())
    count, starts = min(rows // least, _MOST_BANDS), [0]
    for start in before.searchsorted(np.arange(1, count) * rows // max(count, 1)).tolist():
        below = before[start] if start < len(sizes) else rows
        if min(below - before[starts[-1]], rows - below) >= least:
            starts.append(start)
    return np.array(starts)


def _matched(counts: Array, starts: Array, weights: Array, sums: Array) -> Array:
    """The events of each cell, moved within their bands until they have these weighted sums.

    Deville and Särndal, "Calibration Estimators in Survey Sampling" (JASA, 1992).
    """
    variances = counts.prod(axis=0) / counts.sum(axis=0) + 1e-12
    means = np.add.reduceat(weights * variances, starts, 1) / np.add.reduceat(variances, starts)
    within = weights - means.repeat(np.diff(starts, append=len(variances)), 1)
    sizes = np.sqrt(within**2 @ variances) + 1e-9 * np.abs(weights).max(axis=1) + 1e-300
    within, gaps = within / sizes[:, None], (sums - weights @ counts[1]) / sizes
    inverse = np.linalg.inv((within * variances) @ within.T + 1e-9 * np.eye(len(sums)))
    return np.asarray(counts[1] + variances * (gaps @ inverse @ within))


class RiskScores(Scoring):
    """Scores predicted risks. Its cells are those of the grid that hold a row, in any silo."""

    def __init__(self, method: Method, risks: OfRows, labels: OfRows) -> None:
        self._method, self._labels = method, labels
        self._on_grid = FrameCache(lambda frame: sigmoid(_GRID).searchsorted(risks(frame)))
        self._min_cell = method.agreed.min_cell
        reveals = "the events' summed log odds and ranks, and the events in bands of risk"
        self._summed = Sum(self._events, reveals, name=NAME)
        reveals = "if patients have several rows, their summed squared influence on AUROC"
        self._clustered = Sum(self._clusters, reveals, name=NAME)
        self.sums = [self._summed, self._clustered]

    def census(self, frame: pl.DataFrame) -> Array:
        return np.bincount(self._on_grid(frame), minlength=len(_LOGITS)).astype(np.int32)

    def found(self, census: Array) -> Arrays:
        sizes = census[cells := np.flatnonzero(census).astype(np.int32)]
        if sizes @ (np.abs(_LOGITS[cells]) > _CERTAIN) > _MOST_CERTAIN * sizes.sum():
            raise CosiloError(TOO_STEEP)
        bands = _bands(sizes, _CELLS_A_BAND * self._method.agreed.fewest_patients)
        return {"cells": cells, "sizes": sizes, "bands": bands}

    def _cells(self, found: Arrays, frame: pl.DataFrame) -> Array:
        places = found["cells"].searchsorted(np.arange(len(_LOGITS)))
        return np.asarray(places[self._on_grid(frame)])

    def _by_cell(self, found: Arrays) -> Arrays:
        logits, sizes = _LOGITS[found["cells"]], found["sizes"]
        ranks = sizes.cumsum() - sizes / 2
        return {"(log odds)": logits, "(rank)": ranks}

    def weights(self, found: Arrays, frame: pl.DataFrame) -> Weights:
        cells = self._cells(found, frame)
        yield self._method.outcomes()[0].name, Role.EVENT, self._labels(frame) == 1
        for name, values in self._by_cell(found).items():
            yield name, Role.NUMBER, values[cells]
        for band, start in enumerate(found["bands"][1:]):
            yield f"(band {band})", Role.LEVEL, cells >= start

    def _events(self, found: Arrays, rows: Rows) -> Arrays:
        cells, labels = self._cells(found, rows.train), self._labels(rows.train)
        bands, count = found["bands"].searchsorted(cells, "right") - 1, len(found["bands"])
        codes = (labels * count + bands).astype(np.int64)
        return {
            "weighted": np.array([labels @ v[cells] for v in self._by_cell(found).values()]),
            "bands": by_code(rows.train, codes, 2 * count).reshape(2, 2, count),
        }

    def _clusters(self, shown: Arrays, rows: Rows) -> Arrays:
        cells, labels = self._cells(shown, rows.train), self._labels(rows.train)
        return delong.cluster_sums(shown["roc"], cells, labels, patients_of(rows.train))

    def run(self, found: Arrays) -> Sums[Outcome]:
        total, sizes, starts = (yield from self._summed(found)), found["sizes"], found["bands"]
        risks = sigmoid(logits := _LOGITS[found["cells"]])
        banded, patients = np.zeros((2, 2, len(sizes)))
        banded[:, starts], patients[:, starts] = total["bands"]
        counts = spread(banded, logits, sizes)
        weights = np.array([*self._by_cell(found).values()])
        events = _matched(counts, starts, weights, total["weighted"])
        steps = steps_of(risks, counts, patients, self._min_cell, starts[1:])
        effect, matched = 1.0, np.array([sizes - events, events])
        if self._method.counts.clustered and len(starts_of(steps["counts"])) > 1:
            clusters = yield from self._clustered(found | {"roc": steps["counts"]})
            effect = float(f"{delong.design_effect(clusters):.2g}")
        low, high = delong.interval(area := auroc(matched) or 0.0, counts, effect)
        metrics = {
            "auroc": area,
            "auroc_ci_low": low,
            "auroc_ci_high": high,
            "loss": (sizes @ np.logaddexp(0, logits) - events @ logits) / sizes.sum(),
            "brier": (sizes @ risks**2 + events @ (1 - 2 * risks)) / sizes.sum(),
            "observed_over_expected": events.sum() / (sizes @ risks),
        }
        outcome = Outcome(metrics=metrics | calibration.of_risks(logits, matched, sizes[None], 1))
        if len(starts_of(steps["counts"])) < 2:
            return replace(outcome, notes=[ONE_STEP])
        shared = spread(steps["counts"], logits, sizes)
        outcome |= Outcome(metrics={"auprc": average_precision(shared)}) | curves_of(steps)
        return outcome | at_thresholds(logits, shared, patients, self._min_cell)
