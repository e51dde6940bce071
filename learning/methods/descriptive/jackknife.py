"""Variances for curves and the log-rank test, under weights or where a patient has several rows.

Each is a sum over patients of the square of a patient's influence: the infinitesimal jackknife of
R's `survfit`, and the robust score test of Lin and Wei (JASA, 1989). Therneau and Grambsch,
"Modeling Survival Data" (2000), chapters 7 and 8. A patient's rows all lie in one silo.

A row is at risk in the intervals with an event from its `first` up to its `stay`.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from ....core.arrays import within
from ...cells.columns import UNIT
from ...method import Array, Arrays, Rows, Sum, Sums
from ...weighting.weighing import Weighed
from .life_table import LifeTable, Risks, Tabulation
from .product_limit import share

_MOST_LEVERED = 40_000  # values of one curve; between their intervals, the correction is a line


class Variances(NamedTuple):
    starts: Array  # the first tick of each interval with an event
    # Of log survival and then of each cause's incidence, by group: before those intervals, and
    # after each.
    curves: Array
    tests: Array  # for the event or each cause, of the groups' observed less expected events

    def of_curves(self, table: LifeTable, group: int) -> Array:
        """After each interval of this table, which may be finer than the one they came from."""
        return np.asarray(self.curves[:, group, self.starts.searchsorted(table.cuts[:-1], "right")])


def _running(steps: Array) -> Array:
    """Sums along the last axis, from none of it to all."""
    return np.insert(steps.cumsum(axis=-1), 0, 0, axis=-1)


class _Influences(NamedTuple):
    """A row's influence after k intervals is `basis[:, k]` times the sum of its `changes` by then.

    It has one as it enters and one as it leaves, so nothing here is as large as rows times k.
    """

    rows: pl.DataFrame
    changes: Array  # by basis function: each row's first, and then each row's second
    basis: Array

    @property
    def _times(self) -> Array:
        return np.concatenate([self.rows["first"], self.rows["stay"]])

    def squares(self) -> Array:
        """The sum of the patients' squared influences, after each interval."""
        order = np.argsort(self._times, kind="stable")
        times, changes = self._times[order], self.changes[:, order]
        units = pl.Series(np.tile(self.rows[UNIT], 2)[order])
        after = pl.DataFrame(changes.T, orient="row").select(pl.all().cum_sum().over(units))
        now, sums = after.to_numpy().T, np.zeros(self.basis.shape[1])
        for i, j in product(range(len(changes)), repeat=2):
            rises = now[i] * changes[j] + changes[i] * (now[j] - changes[j])
            sums += np.bincount(times, rises, len(sums)).cumsum() * self.basis[i] * self.basis[j]
        return sums[1:]

    def levered(self, levers: Array, intervals: Array) -> Array:
        """The rows' influences times their `levers`, summed, after some of the intervals."""
        from scipy.sparse import csr_array

        cells = intervals.searchsorted(self._times - 1), np.tile(self.rows["place"], 2)
        shape, sums = (len(intervals) + 1, len(levers)), np.zeros((len(intervals), levers.shape[1]))
        for changes, basis in zip(self.changes, self.basis[:, intervals + 1], strict=True):
            sums += (csr_array((changes, cells), shape) @ levers).cumsum(axis=0)[:-1] * basis[
                :, None
            ]
        return sums


def _curves(rows: pl.DataFrame, events: Array, at_risk: Array) -> Iterator[_Influences]:
    """One group's influences on its log survival, and then on each cause's incidence."""
    first, stay, cause, weight = (rows[n].to_numpy() for n in ("first", "stay", "cause", "weight"))
    hazards, jumps = share(events, at_risk), share(1.0, at_risk - events[0])

    def residuals(factors: Array, code: int) -> tuple[Array, Array]:
        """For the sum of `factors` times a row's events of one kind, less their hazard: the
        changes of what is settled, and the drift of a row that is at risk."""
        drift, had = _running(factors * hazards[code]), cause == code if code else cause > 0
        return np.append(drift[first], had * np.append(0, factors)[stay] - drift[stay]), drift

    def of(changes: list[Array], basis: list[Array], drift: Array) -> _Influences:
        every = np.array([*changes, np.repeat([1, -1], len(weight))]) * np.tile(weight, 2)
        return _Influences(rows, every, np.array([*basis, -drift]))

    (settled, drift), ones = residuals(jumps, 0), np.ones(len(jumps) + 1)
    yield of([settled], [ones], drift)
    free = np.append(1, np.cumprod(1 - hazards[0]))[:-1]
    for code in range(1, len(events)):
        incidence = _running(free * hazards[code])
        parts = residuals(share(free, at_risk), code), residuals(incidence[1:] * jumps, 0)
        own, own_drift = map(np.add, *parts)
        yield of([own, settled], [ones, -incidence], own_drift - incidence * drift)


def _test_scores(rows: pl.DataFrame, had: Array, events: Array, at_risk: Array) -> Array:
    """The score residuals of a Cox model of the groups, at zero and with Breslow's ties."""
    first, stay, groups = (rows[name].to_numpy() for name in ("first", "stay", "group"))
    hazards, shares = (share(part, at_risk.sum(axis=0)) for part in (events.sum(axis=0), at_risk))

    def excess(factors: Array) -> Array:
        drift = _running(factors * hazards)
        return np.asarray(had * np.append(0, factors)[stay] - drift[stay] + drift[first])

    own = excess(np.ones(len(hazards)))
    scores = [(groups == group) * own - excess(part) for group, part in enumerate(shares)]
    return np.asarray(np.array(scores) * rows["weight"].to_numpy())


def _some(intervals: Array, levers: int, copies: int) -> Array:
    """The intervals, evenly spread, at which the correction for estimated weights is made."""
    count = min(len(intervals), max(100, _MOST_LEVERED // (levers * copies))) if levers else 0
    return np.asarray(intervals[np.linspace(0, len(intervals) - 1, count).round().astype(int)])


class Jackknife:
    def __init__(self, tabulation: Tabulation, copies: int = 1) -> None:
        """With imputed weights, so many `copies` of it travel in one sum, and share its room."""
        self._tabulation, self._copies = tabulation, copies
        reveals = (
            "for robust bands, the summed squares of each patient's influence on the curves and "
            "the test, for which silos are shown those pooled counts"
        )
        self.sum = Sum(self._squares, reveals, name="robust")

    def _squares(self, shown: Arrays, rows: Rows) -> Arrays:
        tabulation, weighting = self._tabulation, self._tabulation.weighting
        starts, events, at_risk = shown["starts"], shown["events"], shown["at_risk"]
        within(max(starts.size, events.shape[-1]), tabulation.finest)
        within(len(events), len(tabulation.outcomes))
        within(len(at_risk), len(tabulation.groups))
        frame = tabulation.ticked(shown, rows)
        frame = frame.with_columns(
            first=starts.searchsorted(frame["entry"].to_numpy(), "right"),
            stay=starts.searchsorted(frame["tick"].to_numpy(), "right"),
        )
        levers = weighting.levers(shown, rows.train) if weighting else np.zeros((len(frame), 0))
        sums: Arrays = {}
        for g, own in enumerate(map(np.flatnonzero, events[0])):
            for c, curve in enumerate(_curves(frame.filter(group=g), events[:, g], at_risk[g])):
                sums[f"curve.{c}.{g}"] = curve.squares()[own]
                if levers.shape[1]:
                    some = _some(own, levers.shape[1], self._copies)
                    sums[f"levered.{c}.{g}"] = curve.levered(levers, some)
        patients = np.unique(frame[UNIT].to_numpy(), return_inverse=True)[1]
        for c, tested in enumerate(events[1:] if len(events) > 1 else events, 1):
            scores = _test_scores(frame, frame["cause"].to_numpy() == c, tested, at_risk)
            summed = np.array([np.bincount(patients, own) for own in scores], np.float64)
            sums[f"test.{c}"] = np.hstack([summed @ summed.T, scores @ levers[frame["place"]]])
        return sums

    def run(self, table: LifeTable, risks: Risks, weighed: Weighed | None) -> Sums[Variances]:
        starts, events, at_risk, _ = risks
        total = yield from self.sum(
            table.shown | {"starts": starts, "events": events, "at_risk": at_risk}
        )
        curves = np.zeros((len(events), len(at_risk), len(starts) + 1))
        for c, g in np.ndindex(curves.shape[:2]):
            own, squares = np.flatnonzero(events[0, g]), np.maximum(total[f"curve.{c}.{g}"], 0)
            if weighed and len(levered := total.get(f"levered.{c}.{g}", np.zeros(0))):
                some = _some(own, levered.shape[1], self._copies)
                more = weighed.correction(levered[:, None]).ravel()
                squares *= 1 + np.interp(own, some, share(more, squares[own.searchsorted(some)]))
            curves[c, g] = np.append(0, np.maximum(squares, 0))[_running(events[0, g] > 0)]
        tests = np.array([total[f"test.{c}"] for c in range(1, max(len(events), 2))])
        products, levered = np.split(tests, [len(at_risk)], axis=-1)
        return Variances(starts, curves, products + (weighed.correction(levered) if weighed else 0))
