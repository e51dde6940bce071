"""Kaplan-Meier curves and the log-rank test, with times rounded up to a public grid.

Klein and Moeschberger, "Survival Analysis" (2nd ed., 2003), sections 4.2, 4.3 and 7.3.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from pydantic import Field, field_validator

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...cells.columns import Column, exactly
from ...disclosure.counts import Count
from ...method.interface import Method
from ...method.outcome import Cell, Curves, Line, Outcome, Table
from ...method.study import AnalysisSettings
from ...method.sums import Agreement, Phase, Rows
from ..regression.checks import listed
from ..regression.options import FollowUpOptions
from .groups import Groups, refuse_training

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


class Survival(Method):
    Options = SurvivalOptions

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert isinstance(analysis.model, SurvivalOptions)
        refuse_training(analysis)
        self.options = options = analysis.model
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

    def phases(self) -> list[Phase]:
        return [CountGroups(self), TimeGrid(self), Events(self)]

    def outcome(self, state: Arrays) -> Outcome:
        times, events, left = state["grid"], state["_events"], state["_left"]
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
        rows, dropped = int(state["rows"]), int(state["_dropped"])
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


class CountGroups(Count):
    """`Count`, which also refuses a group with few events, or one that few silos hold."""

    def __init__(self, method: Survival) -> None:
        self.groups = groups = method.groups
        seen = exactly(method.options.event) == 1
        cells = {
            f"The group {groups.label([g])!r}, counting events only,": (groups.code() == g) & seen
            for g in range(len(groups) if groups.by else 0)
        }
        super().__init__(method, cells, exact=True)

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        given, local = super().contribute(state, rows, local)
        if state["step"] == 0:
            sizes = np.bincount(self.groups.codes(rows.train), None, len(self.groups))
            given["holders"] = np.minimum(sizes, 1)
        return given, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        after = super().advance(state, total)
        holders = total.get("holders", np.zeros(0))
        if rare := np.flatnonzero((holders > 0) & (holders < self.agreed.min_silos)).tolist():
            raise CosiloError(
                f"Fewer than {self.agreed.min_silos} silos (min_silos) hold rows of "
                f"{listed(self.groups.label([g]) for g in rare)}, so a curve could be one silo's. "
                "Merge the level with another, or filter it out with [where]."
            )
        return after


class TimeGrid(Phase):
    """Leaves `grid`."""

    name = "grid"
    exact = True
    reveals = "the sum of the times and of their squares, unless the study states a grid"

    def __init__(self, method: Survival) -> None:
        self.method = method

    def begin(self, state: Arrays) -> Arrays:
        return state | {"grid": np.array(self.method.grid, np.float64)}

    def finished(self, state: Arrays) -> bool:
        return bool(self.method.grid)

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        times = rows.train[self.method.options.time].to_numpy()
        return {"moments": np.array([times.sum(), times @ times])}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        mean, square = total["moments"] / state["rows"]
        end = mean + 3 * np.sqrt(max(square - mean**2, 0)) or 1.0
        power = int(np.floor(np.log10(end / _INTERVALS)))
        step = next(s for s in (1, 2, 5, 10) if s * 10.0**power * _INTERVALS >= end)
        count = int(np.ceil(end / (step * 10.0**power)))
        return state | {
            "grid": np.array([float(f"{step * k}e{power}") for k in range(1, count + 1)])
        }


class Events(Phase):
    """Leaves `_events` and `_left`, by group and interval. The last interval is past the grid."""

    name = "events"
    exact = True
    reveals = "each group's events and censorings between the times of a public grid"

    def __init__(self, method: Survival) -> None:
        self.method = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        options, groups, frame = self.method.options, self.method.groups, rows.train
        shape = (len(groups), len(state["grid"]) + 1)
        intervals = np.searchsorted(state["grid"], frame[options.time].to_numpy())
        cells = np.ravel_multi_index((groups.codes(frame), intervals), shape)
        counted = {"_left": cells, "_events": cells[frame[options.event].to_numpy() == 1]}
        size = shape[0] * shape[1]
        return {k: np.bincount(c, None, size).reshape(shape) for k, c in counted.items()}, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        return state | {"_left": total["_left"], "_events": total["_events"]}
