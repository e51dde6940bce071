"""Kaplan-Meier curves and the log-rank test, with times rounded up to a public grid.

Klein and Moeschberger, "Survival Analysis" (2nd ed., 2003), sections 4.2, 4.3 and 7.3.
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
from pydantic import Field, field_validator

from ....core.errors import CosiloError
from ...cells.columns import Column, exactly
from ...features.follow_up import FollowUpOptions
from ...features.moments import Moments
from ...method import Agreement, AnalysisSettings, Array, Arrays, Method, Outcome, Rows, Sum, Sums
from ...method.outcome import Cell, Curves, Line, Table
from ...method.rules import Group, Pooled, Rule
from .groups import Groups

_INTERVALS = 60  # the most in a grid that the study does not state
_Z = 1.959963984540054  # the normal quantile of a 95% band
_CURVE = ("survival", "ci_low", "ci_high")


class SurvivalOptions(FollowUpOptions):
    by: str | None = Field(None, description="A feature with levels: one curve for each.")
    grid: tuple[float, ...] = Field(
        (),
        max_length=2000,
        description="The public times at which the curves step. Default: round times, up to three "
        "deviations past the mean.",
    )

    @field_validator("grid")
    @classmethod
    def _rising(cls, grid: tuple[float, ...]) -> tuple[float, ...]:
        if any(a >= b for a, b in pairwise(grid)) or min(grid, default=0) < 0:
            raise ValueError("list times from 0 up, in rising order and without repeats")
        return grid


class Survival(Method[SurvivalOptions]):
    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        options = self.options
        if len({options.time, options.event, options.by}) < 3:
            raise CosiloError("[model] names one column for two roles. Give each its own column.")
        self.groups = Groups(analysis, options.by)
        listed_time = analysis.features.get(options.time)
        self.grid = options.grid or (listed_time.grid if listed_time else ())

    def outcomes(self) -> list[Column]:
        time, event = self.options.columns()
        return [replace(time, minimum=0), event]

    def features(self) -> list[Column]:
        by = [column for column in super().features() if column.name == self.groups.by]
        return [replace(column, required=not self.groups.keeps_missing) for column in by]

    def rules(self) -> list[Rule]:
        rules: list[Rule] = []
        for g in range(len(self.groups) if self.groups.by else 0):
            label, rows = self.groups.label([g]), self.groups.code() == g
            events = rows & (exactly(self.options.event) == 1)
            rules.append(Pooled(label, rows))
            rules.append(Group(f"The group {label!r}, counting events only,", events))
        return rules

    def sums(self) -> list[Sum]:
        self.moments = Moments(lambda _, rows: [self._times(rows)], "the times", "grid")
        reveals = "each group's events and censorings between the times of a public grid"
        self.events = Sum(self._events, reveals, name="events")
        return [self.events] if self.grid else [self.moments.sum, self.events]

    def _times(self, rows: Rows) -> Array:
        return rows.train[self.options.time].to_numpy()

    def _events(self, shown: Arrays, rows: Rows) -> Arrays:
        """By group and interval. The last interval is past the grid."""
        size = math.prod(shape := (len(self.groups), len(shown["grid"]) + 1))
        intervals = np.searchsorted(shown["grid"], self._times(rows))
        cells = np.ravel_multi_index((self.groups.codes(rows.train), intervals), shape)
        counted = {"left": cells, "events": cells[rows.train[self.options.event].to_numpy() == 1]}
        return {k: np.bincount(c, None, size).reshape(shape) for k, c in counted.items()}

    def run(self) -> Sums[Outcome]:
        times = np.array(self.grid, np.float64)
        if not self.grid:
            (mean,), (deviation,) = yield from self.moments.run()
            times = _round_grid(mean + 3 * deviation or 1.0)
        total = yield from self.events({"grid": times})
        events, left = total["events"], total["left"]
        at_risk = np.cumsum(left[:, ::-1], axis=1)[:, :0:-1]
        used = np.flatnonzero(left.sum(axis=1))
        table: Table = []
        summary: Table = []
        lines = []
        for g in used:
            label = self.groups.label([int(g)])
            # The tail of a curve would follow its last few patients one by one.
            shown = at_risk[g] >= max(self.agreed.min_cell, 1)
            counts = {"time": times, "at_risk": at_risk[g], "events": events[g, :-1]}
            curve = {name: values[shown] for name, values in counts.items()}
            curve |= kaplan_meier(curve["events"], curve["at_risk"])
            for cells in zip(*(values.tolist() for values in curve.values()), strict=True):
                table.append({"group": label} | dict(zip(curve, cells, strict=True)))
            x = [0.0, *curve["time"].tolist()]
            y, low, high = ([1.0, *curve[key].tolist()] for key in _CURVE)
            lines.append(Line(label, x, y, low, high))
            sizes: dict[str, Cell] = {
                "group": label,
                "rows": int(left[g].sum()),
                "events": int(events[g].sum()),
            }
            medians = zip(("median", "median_low", "median_high"), (y, low, high), strict=True)
            summary.append(sizes | {name: _median(x, values) for name, values in medians})
        tables, metrics = {"groups": summary, "kaplan_meier": table}, {}
        if test := log_rank(events[used, :-1], at_risk[used]):
            tables["log_rank"] = [test]
            metrics = {
                f"train_log_rank_{key}": float(test[key] or 0) for key in ("chi2", "p_value")
            }
        notes = []
        if events[:, -1].any():
            notes.append(f"Follow-up ends at the grid's last time, {times[-1]:g}; events go on.")
        if self.groups.by is None and self.analysis.features:
            notes.append("There is one curve for all rows. For one a group, set by in [model].")
        plot = Curves("Kaplan-Meier", self.options.time, "Survival", lines, steps=True)
        rows, dropped = self.counts.rows, self.counts.dropped
        return Outcome(rows, dropped, {}, metrics, tables, {"kaplan_meier": plot}, notes)


def _median(times: list[float], curve: list[float]) -> float | None:
    return next((t for t, s in zip(times, curve, strict=True) if s <= 0.5 + 1e-12), None)


def kaplan_meier(events: Array, at_risk: Array) -> Arrays:
    """The curve and its 95% band, from Greenwood's variance on the log-log scale."""
    survival = np.cumprod(1 - events / at_risk)
    with np.errstate(divide="ignore", invalid="ignore"):  # the band is nil at 0 and at 1
        variance = np.cumsum(events / at_risk / (at_risk - events))
        spread = np.exp(_Z * np.nan_to_num(np.sqrt(variance) / -np.log(survival)))
    return dict(zip(_CURVE, (survival, survival**spread, survival ** (1 / spread)), strict=True))


def log_rank(events: Array, at_risk: Array) -> dict[str, Cell]:
    """From counts by group and time. Empty where no two groups can be compared."""
    from scipy import special

    deaths, rows = events.sum(axis=0), np.maximum(at_risk.sum(axis=0), 1).astype(np.float64)
    shares = at_risk / rows
    excess = (events - shares * deaths).sum(axis=1)[1:]
    weighted = shares * deaths * (rows - deaths) / np.maximum(rows - 1, 1)
    covariance = (np.diag(weighted.sum(axis=1)) - weighted @ shares.T)[1:, 1:]
    if not (np.abs(covariance) > 1e-12).any():
        return {}
    solution, _, freedom, _ = np.linalg.lstsq(covariance, excess, 1e-12)
    chi2 = float(excess @ solution)
    return {"chi2": chi2, "df": int(freedom), "p_value": float(special.chdtrc(freedom, chi2))}


def _round_grid(end: float) -> Array:
    power = int(np.floor(np.log10(end / _INTERVALS)))
    step = next(s for s in (1, 2, 5, 10) if s * 10.0**power * _INTERVALS >= end)
    count = int(np.ceil(end / (step * 10.0**power)))
    return np.array([float(f"{step * k}e{power}") for k in range(1, count + 1)])
