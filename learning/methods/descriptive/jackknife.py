"""Variances for curves and the log-rank test where a patient has several rows.

Each is a sum over patients of the square of a patient's influence: the infinitesimal jackknife of
R's `survfit`, and the robust score test of Lin and Wei (JASA, 1989). Therneau and Grambsch,
"Modeling Survival Data" (2000), chapters 7 and 8. A patient's rows all lie in one silo.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from ....core.arrays import within
from ...cells.columns import UNIT
from ...method import Array, Arrays, Rows, Sum, Sums
from .life_table import LifeTable, Tabulation


class Variances(NamedTuple):
    starts: Array  # the first tick of each interval with an event
    curves: Array  # of log survival, by group: before those intervals, and after each
    test: Array  # of the groups' observed less expected events

    def of_curve(self, table: LifeTable, group: int) -> Array:
        """After each interval of this table, which may be finer than the one they came from."""
        return np.asarray(self.curves[group, self.starts.searchsorted(table.cuts[:-1], "right")])


def _running(steps: Array) -> Array:
    """Sums along the last axis, from none of it to all."""
    return np.insert(steps.cumsum(axis=-1), 0, 0, axis=-1)


def _curve_squares(rows: pl.DataFrame, events: Array, at_risk: Array) -> Array:
    """After each interval. A row's `stay` is the number of them in which it was at risk.

    A patient's influence is `gone - left * drift`: what their rows that have left contributed, and
    an equal share for each row that is left. So its square changes only as their rows leave.
    """
    jumps = (at_risk > events) / np.maximum(at_risk - events, 1)
    drift, stay = _running(jumps * events / np.maximum(at_risk, 1)), rows["stay"].to_numpy()
    own = rows["event"].to_numpy() * np.append(0, jumps)[stay] - drift[stay]
    gone, left = (
        rows.with_columns(own=own)
        .select(
            pl.col("own").cum_sum().over(UNIT),
            pl.col("stay").cum_count(reverse=True).over(UNIT).cast(pl.Float64) - 1,
        )
        .to_numpy()
        .T
    )
    changes = own * (2 * gone - own), gone * left - (gone - own) * (left + 1), -2 * left - 1
    squares, products, lefts = (np.bincount(stay, c, len(drift)).cumsum() for c in changes)
    return np.asarray(squares - 2 * drift * products + drift**2 * (lefts - lefts[-1]))[1:]


def _test_products(rows: pl.DataFrame, events: Array, at_risk: Array) -> Array:
    """From the score residuals of a Cox model of the groups, at zero and with Breslow's ties."""
    stay, event, groups = (rows[name].to_numpy() for name in ("stay", "event", "group"))
    patients = np.unique(rows[UNIT].to_numpy(), return_inverse=True)[1]
    total = np.maximum(at_risk.sum(axis=0), 1)
    hazards = events.sum(axis=0) / total
    excess = event - _running(hazards)[stay]

    def residuals(group: int) -> Array:
        shares = at_risk[group] / total
        expected = event * np.append(0, shares)[stay] - _running(shares * hazards)[stay]
        return np.bincount(patients, (groups == group) * excess - expected)

    scores = np.array([residuals(group) for group in range(len(events))], np.float64)
    return np.asarray(scores @ scores.T)


class Jackknife:
    def __init__(self, tabulation: Tabulation) -> None:
        self._tabulation = tabulation
        reveals = (
            "if patients have several rows, the summed squares of each patient's influence on the "
            "curves and the test, for which silos are shown those pooled counts"
        )
        self.sum = Sum(self._squares, reveals, name="robust")

    def _squares(self, shown: Arrays, rows: Rows) -> Arrays:
        starts, events, at_risk = shown["starts"], shown["events"], shown["at_risk"]
        within(max(starts.size, events.shape[-1]), self._tabulation.finest)
        within(len(events), len(self._tabulation.groups))
        frame = self._tabulation.ticked(shown, rows).sort("tick")
        frame = frame.with_columns(stay=starts.searchsorted(frame["tick"].to_numpy(), "right"))
        curves = [
            _curve_squares(frame.filter(group=g), events[g], at_risk[g])[events[g] > 0]
            for g in range(len(events))
        ]
        return {"curves": np.concatenate(curves), "test": _test_products(frame, events, at_risk)}

    def run(self, table: LifeTable) -> Sums[Variances]:
        held = table.events.any(axis=0)
        starts, events = table.cuts[:-1][held], table.events[:, held]
        counts = {"starts": starts, "events": events, "at_risk": table.at_risk[:, held]}
        total = yield from self.sum(table.shown | counts)
        known = np.append(0, np.maximum(total["curves"], 0))  # at each group's own events
        so_far = _running(events > 0)
        places = so_far + (so_far[:, -1].cumsum() - so_far[:, -1])[:, None]
        return Variances(starts, known[places * (so_far > 0)], total["test"])
