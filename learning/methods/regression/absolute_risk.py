"""`risk_at`: the baseline hazard at stated times, from which a Cox model predicts absolute risk.

A silo keeps its own, which is that of R's `survfit` on a `coxph`. The model holds a common one.
In each step between two times, that is all silos' events over the sum of their mean risk sets:
Breslow's estimator (Biometrics, 1974), with a step in place of an instant. So no total is finer
than the result.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ....core.arrays import within
from ....core.errors import CosiloError
from ....core.results import Table
from ...method import Agreement, Array, Arrays, Outcome, Rows, Sum, Sums
from .fixed_sites import BASELINE
from .incidence import incidence
from .risk_sets import Stratum

UNKNOWN = -1.0  # in a baseline, at a time that ends no step
_MOST_COUNTED = 200  # times, with those of the table's earlier studies
_TIED = 1 + 1e-8  # a time that is a rounding error later than a stated one is at it
_SIDES: tuple[Literal["left", "right"], ...] = "left", "right"
_LEFT_OUT = (
    "A stratum has no risk at a time up to which too few of its patients are followed, or where it "
    "would tell of the events of a few patients (min_cell) or silos (min_silos)."
)
_NOTE = (
    "Absolute risks are those of a patient whose terms are at their means, under one baseline "
    "hazard for all silos. A member predicts with its own, which stays there."
)


def _steps(stratum: Stratum, times: Array) -> Array:
    """The step of each event. Those after the last time have one of their own."""
    return np.searchsorted(times * _TIED, stratum.time[stratum.sets.events])


def _followed(stratum: Stratum, times: Array) -> Array:
    return np.asarray(times <= stratum.time.max(initial=-np.inf) * _TIED)


class Predicted(NamedTuple):
    """A stratum's rows in one silo, and their linear predictor for one cause."""

    stratum: Stratum
    eta: Array

    def jumps(self) -> Array:
        """The jump of the stratum's own baseline hazard at each event."""
        eta = self.eta
        return np.asarray(np.exp(-eta.max(initial=-np.inf)) / self.stratum.sets.hazards(eta)[1])

    def by_step(self, times: Array, values: Array | None = None) -> Array:
        """For each step, the sum of its events' values, or without values their number."""
        return np.bincount(_steps(self.stratum, times), values, len(times) + 1)[:-1] * 1.0


def _hazards(rows: Predicted, times: Array) -> tuple[Array, Array, Array]:
    """By step: the events, the rise of the stratum's own baseline, and its mean risk set.

    The mean is weighted by the baseline or, where that does not rise, by time. It counts for the
    share of the step that comes before the end of the stratum's follow-up.
    """
    (stratum, eta), at_risk = rows, np.zeros(len(times))
    events, rises = rows.by_step(times), rows.by_step(times, rows.jumps())
    entry = np.zeros(len(eta)) if stratum.entry is None else stratum.entry
    first, last = entry.min(initial=np.inf), stratum.time.max(initial=0)
    for step, (start, end) in enumerate(zip(np.append(0, times), times, strict=False)):
        start = max(start, first)
        if events[step]:
            share = (last - start) / (end - start) if start < last < end else 1.0
            at_risk[step] = events[step] / rises[step] * share
        elif start < end:
            stay = np.minimum(stratum.time, end) - np.maximum(entry, start)
            at_risk[step] = np.exp(eta) @ np.maximum(stay, 0) / (end - start)
    return events, rises, at_risk


def _lead(own: Predicted, other: Predicted, times: Array) -> Array:
    """By step, the mean share of the other cause's rise that has passed at an event.

    Of a jump at the very time of an event, half has passed.
    """
    mine, theirs = (stratum.time[stratum.sets.events] for stratum, _ in (own, other))
    jumps, rises = own.jumps(), other.by_step(times, other_jumps := other.jumps())
    so_far = np.append(0, other_jumps[::-1].cumsum())
    passed = sum(so_far[theirs[::-1].searchsorted(mine, side)] for side in _SIDES) / 2
    passed = passed - np.append(0, rises.cumsum())[_steps(own.stratum, times)]
    whole = own.by_step(times, jumps) * rises
    shares = own.by_step(times, jumps * passed) / np.where(whole > 0, whole, 1)
    return np.where(whole > 0, shares, 0.5)


def _by_kind(causes: Sequence[Predicted], times: Array) -> Array:
    """One stratum's steps for `incidence`, and the two sums whose ratio is the common ones."""
    found = [_hazards(cause, times) for cause in causes]
    kinds = [(rises, events, at_risk) for events, rises, at_risk in found]
    for other in causes[1:]:
        lead, events = _lead(causes[0], other, times), found[0][0]
        kinds.append((lead, lead * events, events))
    return np.array(kinds).swapaxes(0, 1)


def _patients(stratum: Stratum, times: Array) -> Array:
    """For each time: those with an event since the one before, and those followed up to it."""
    units, steps = stratum.units, _steps(stratum, times)
    events = (units[stratum.sets.events][steps == step] for step in range(len(times)))
    followed = (units[stratum.time * _TIED >= time] for time in times)
    return np.array([[len(np.unique(some)) for some in kind] for kind in (events, followed)])


@dataclass
class AbsoluteRisk:
    """Finds the baseline: the steps of `incidence` by stratum, where scaled terms are zero."""

    times: Array
    labels: Sequence[str]  # of the strata
    # For the event and any competing one: a silo's strata, given a model.
    causes: Sequence[Callable[[Arrays, Rows], list[Predicted]]]
    agreed: Agreement

    def __post_init__(self) -> None:
        counted = "whether enough patients and silos have events between the times of risk_at"
        self.count = Sum(self._count, counted, name="risk", times=2)
        summed = "the events and the mean risk set between those times"
        self.hazards = Sum(self._hazards, summed, name="risk")
        self.sums, self._least = [self.count, self.hazards], self.agreed.fewest_patients

    def _count(self, shown: Arrays, rows: Rows) -> Arrays:
        within((times := shown["times"]).size, _MOST_COUNTED)
        causes = [[_patients(s, times) for s, _ in cause(shown, rows)] for cause in self.causes]
        patients = np.minimum(causes, self._least).astype(np.int64)
        events = patients[:, :, 0]
        return {"events": events, "silos": np.sign(events), "followed": patients[0, :, 1]}

    def _hazards(self, shown: Arrays, rows: Rows) -> Arrays:
        """The sums of the common baseline. Only a stratum's `wanted` times end its steps."""
        own, strata = [], list(zip(*(cause(shown, rows) for cause in self.causes), strict=True))
        sums = np.zeros((2, 2 * len(self.causes) - 1, len(strata), len(self.times)))
        for place, (causes, wanted) in enumerate(zip(strata, shown["wanted"], strict=True)):
            followed = _followed(causes[0].stratum, self.times)
            own.append(np.where(followed, _by_kind(causes, self.times)[0], UNKNOWN))
            sums[:, :, place, wanted] = _by_kind(causes, self.times[wanted])[1:]
        rows.local[BASELINE] = np.array(own)
        return {"over": sums[0], "under": sums[1]}

    def _wanted(self, times: Array, counts: Arrays) -> Array:
        """By stratum and own time: whether enough are followed up to it, and no step is small."""
        agreed, own = self.agreed, np.isin(times, self.times)
        followed = counts["followed"] >= self._least
        few = agreed.small(counts["events"])
        few |= (counts["silos"] > 0) & (counts["silos"] < agreed.min_silos) & agreed.checks
        # The step after a time matters too, if an earlier study may have published its end.
        wanted = followed & ~np.pad((few.any(axis=0) & ~own)[:, 1:], ((0, 0), (0, 1)))
        for step in range(1, len(times)):  # a small step joins the next one that has events
            few[..., step] |= few[..., step - 1] & (counts["events"][..., step] == 0)
        wanted &= ~few.any(axis=0)
        for step in np.flatnonzero(own & ~wanted.any(axis=0)).tolist():
            if not followed[:, step].any():
                raise CosiloError(
                    f"risk_at: fewer than {self._least} patients (min_cell) are followed up to "
                    f"{times[step]:g}. Choose an earlier time."
                )
            settled = ", ".join(f"{time:g}" for time in times[~own])
            raise CosiloError(
                f"risk_at: a step next to {times[step]:g} has the events of fewer than "
                f"{agreed.min_cell} patients (min_cell) or {agreed.min_silos} silos (min_silos), "
                "which could be read from the risks. Choose times that lie further apart"
                + (f", or those of the table's earlier studies: {settled}." if settled else ".")
            )
        return np.asarray(wanted[:, own])

    def _published(self, settled: Sequence[float], asked: Array, events: Array) -> list[float]:
        """The settled times, less those refused for lying a few events from an earlier one."""
        so_far = dict(zip(asked.tolist(), events.sum(axis=(0, 1)).cumsum(), strict=True))
        kept: list[float] = []
        for time in settled:
            if not any(self.agreed.small(abs(so_far[time] - so_far[old])) for old in kept):
                kept.append(time)
        return kept

    def run(self, model: Arrays, settled: Sequence[float]) -> Sums[Array]:
        """The common baseline. `settled` are the times that studies have asked for, in turn."""
        asked = np.union1d(self.times, settled)
        counts = yield from self.count(model | {"times": asked})
        times = np.union1d(self.times, self._published(settled, asked, counts["events"]))
        if len(times) < len(asked):
            counts = yield from self.count(model | {"times": times})
        wanted = self._wanted(times, counts)
        total = yield from self.hazards(model | {"wanted": wanted})
        steps = total["over"] / np.where(total["over"] > 0, total["under"], 1)
        steps[2:] = steps[2:].round(2)  # a lead may rest on the few silos that have both causes
        return np.where(wanted, steps, UNKNOWN).swapaxes(0, 1)

    def outcome(self, baseline: Array, origin: float) -> Outcome:
        """The table `absolute_risk`. `origin` is the prediction where terms are at their means."""
        strata = np.arange(len(self.labels))
        hazards = np.maximum(baseline[:, 0], 0).cumsum(axis=1)
        columns = {
            "risk": risks({BASELINE: baseline}, strata, [strata * 0.0] * len(self.causes)),
            "baseline_hazard": hazards * math.exp(min(-origin, 700)),
        }
        table: Table = [
            {"stratum": label, "time": time}
            | {k: float(v[i, j]) if baseline[i, 0, j] >= 0 else None for k, v in columns.items()}
            for i, label in enumerate(self.labels)
            for j, time in enumerate(self.times.tolist())
        ]
        notes = [_NOTE] + [_LEFT_OUT] * bool((baseline < 0).any())
        return Outcome(tables={"absolute_risk": table}, notes=notes)


def risks(model: Arrays, strata: Array, etas: list[Array]) -> Array:
    """Risks by row and time, or NaN. A silo's own baseline is preferred once it has risen."""
    found = np.full((len(strata), model[BASELINE].shape[-1]), np.nan)
    for name in (BASELINE, f"local.{BASELINE}"):
        if name in model:
            steps = np.maximum(model[name], 0)
            known = (model[name][:, 0] >= 0) & (
                (steps[:, 0].cumsum(axis=1) > 0) | (name == BASELINE)
            )
            found = np.where(known[strata], incidence(steps[strata], etas), found)
    return found
