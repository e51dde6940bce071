"""`risk_at`: the baseline hazard at stated times, from which a Cox model predicts absolute risk.

A silo keeps its own, which is that of R's `survfit` on a `coxph`. The model holds a common one.
In each step between two times, that is all silos' events over the sum of their mean risk sets:
Breslow's estimator (Biometrics, 1974), with a step in place of an instant. So no total is finer
than the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....core.arrays import within
from ....core.errors import CosiloError
from ...method import Agreement, Array, Arrays, Outcome, Rows, Sum, Sums
from ...method.outcome import Table
from .fixed_sites import BASELINE
from .risk_sets import Stratum

UNKNOWN = -1.0  # in a baseline, where too few were followed
_MOST_COUNTED = 200  # times, with those that the table's first such study has settled
_TIED = 1 + 1e-8  # a time that is a rounding error later than a stated one is at it
_NOTE = (
    "Absolute risks are those of a patient whose terms are at their means, under one baseline "
    "hazard for all silos. A member predicts with its own, which stays there."
)


def _steps(stratum: Stratum, times: Array) -> Array:
    """The step of each event. Those after the last time have one of their own."""
    return np.searchsorted(times * _TIED, stratum.time[stratum.sets.events])


def _followed(stratum: Stratum, times: Array) -> Array:
    return np.asarray(times <= stratum.time.max(initial=-np.inf) * _TIED)


def _hazards(stratum: Stratum, eta: Array, times: Array) -> tuple[Array, Array, Array]:
    """By step: the events, the rise of the stratum's own baseline, and its mean risk set.

    The mean is weighted by the baseline or, where that does not rise, by time. It counts for the
    share of the step that comes before the end of the stratum's follow-up.
    """
    steps, size = _steps(stratum, times), len(times)
    jumps = np.exp(-eta.max(initial=-np.inf)) / stratum.sets.hazards(eta)[1]
    events, rises = (np.bincount(steps, w, size + 1)[:size] * 1.0 for w in (None, jumps))
    entry = np.zeros(len(eta)) if stratum.entry is None else stratum.entry
    first, last, at_risk = entry.min(initial=np.inf), stratum.time.max(initial=0), np.zeros(size)
    for step, (start, end) in enumerate(zip(np.append(0, times), times, strict=False)):
        start = max(start, first)
        if events[step]:
            share = (last - start) / (end - start) if start < last < end else 1.0
            at_risk[step] = events[step] / rises[step] * share
        elif start < end:
            stay = np.minimum(stratum.time, end) - np.maximum(entry, start)
            at_risk[step] = np.exp(eta) @ np.maximum(stay, 0) / (end - start)
    return events, rises, at_risk


def _patients(stratum: Stratum, times: Array) -> Array:
    """For each time: those with an event since the one before, and those followed up to it."""
    units, steps = stratum.units, _steps(stratum, times)
    events = (units[stratum.sets.events][steps == step] for step in range(len(times)))
    followed = (units[stratum.time * _TIED >= time] for time in times)
    return np.array([[len(np.unique(some)) for some in kind] for kind in (events, followed)])


@dataclass
class AbsoluteRisk:
    """Baselines are by stratum and time, and of a patient whose scaled terms are zero."""

    times: Array
    labels: Sequence[str]  # of the strata
    # For each stratum, its rows in this silo with their linear predictor, given a model.
    strata: Callable[[Arrays, Rows], list[tuple[Stratum, Array]]]
    agreed: Agreement

    def __post_init__(self) -> None:
        counted = "whether enough patients and silos have events between the times of risk_at"
        self.count = Sum(self._count, counted, name="risk")
        summed = "the events and the mean risk set between those times"
        self.hazards = Sum(self._hazards, summed, name="risk")
        self.sums, self._least = [self.count, self.hazards], max(self.agreed.min_cell, 1)

    def _count(self, shown: Arrays, rows: Rows) -> Arrays:
        within(shown["times"].size, _MOST_COUNTED)
        patients = np.array([_patients(s, shown["times"]) for s, _ in self.strata(shown, rows)])
        events, followed = np.minimum(patients, self._least).astype(np.int64).swapaxes(0, 1)
        return {"events": events, "silos": np.sign(events), "followed": followed}

    def _hazards(self, shown: Arrays, rows: Rows) -> Arrays:
        strata = self.strata(shown, rows)
        events, rises, at_risk = np.stack([_hazards(*s, self.times) for s in strata], axis=1)
        own = rises.cumsum(axis=1)
        known = (own > 0) & np.array([_followed(stratum, self.times) for stratum, _ in strata])
        rows.local[BASELINE] = np.where(known, own, UNKNOWN)
        return {"events": events * shown["wanted"], "at_risk": at_risk * shown["wanted"]}

    def _wanted(self, times: Array, counts: Arrays) -> Array:
        """By stratum and own time: whether enough patients are followed up to it."""
        agreed, own = self.agreed, np.isin(times, self.times)
        wanted = own & (counts["followed"] >= self._least)
        for time in times[own & ~wanted.any(axis=0)]:
            raise CosiloError(
                f"risk_at: fewer than {self._least} patients (min_cell) are followed up to "
                f"{time:g}. Choose an earlier time."
            )
        few = agreed.small(counts["events"])
        few |= (counts["silos"] > 0) & (counts["silos"] < agreed.min_silos) & agreed.checks
        # The step after a new time matters too, if an earlier study has published its end.
        beside = wanted | (np.pad(wanted[:, :-1], ((0, 0), (1, 0))) & ~own)
        for place, step in np.argwhere(few & beside):
            where = f" in {self.labels[place]}" if len(self.labels) > 1 else ""
            settled = ", ".join(f"{time:g}" for time in times[~own])
            raise CosiloError(
                f"risk_at: the events from {np.append(0, times)[step]:g} to {times[step]:g}{where} "
                f"are those of fewer than {agreed.min_cell} patients (min_cell) or "
                f"{agreed.min_silos} silos (min_silos), and could be read from the risks. Choose "
                "times that lie further apart"
                + (f", or those of the table's first such study: {settled}." if settled else ".")
            )
        return np.asarray(wanted[:, own])

    def run(self, model: Arrays, settled: Sequence[float]) -> Sums[Array]:
        """The common baseline. `settled` are the times that an earlier study may have published."""
        times = np.union1d(self.times, settled)
        wanted = self._wanted(times, (yield from self.count(model | {"times": times})))
        total = yield from self.hazards(model | {"wanted": wanted})
        rises = total["events"] / np.where(total["events"] > 0, total["at_risk"], 1)
        return np.where(wanted, rises.cumsum(axis=1), UNKNOWN)

    def outcome(self, baseline: Array, origin: float) -> Outcome:
        """`origin` is the prediction for a patient whose terms are at their means."""
        table: Table = [
            {"stratum": label, "time": time}
            | {"risk": -math.expm1(-hazard) if hazard >= 0 else None}
            | {"baseline_hazard": hazard * math.exp(min(-origin, 700)) if hazard >= 0 else None}
            for label, hazards in zip(self.labels, baseline.tolist(), strict=True)
            for time, hazard in zip(self.times.tolist(), hazards, strict=True)
        ]
        return Outcome(tables={"absolute_risk": table}, notes=[_NOTE])


def risks(model: Arrays, strata: Array, eta: Array) -> Array:
    """By row and time. A silo's own baseline goes first, where it has one. NaN where none is."""
    own = model.get(f"local.{BASELINE}", model[BASELINE])
    baseline = np.where(own >= 0, own, model[BASELINE])[strata]
    hazards = baseline * np.exp(np.minimum(eta, 700))[:, None]
    return np.where(baseline >= 0, -np.expm1(-np.abs(hazards)), np.nan)
