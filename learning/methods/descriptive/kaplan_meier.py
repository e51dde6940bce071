"""Kaplan-Meier curves, medians and the log-rank test, over all of follow-up.

They are computed on a fine life table, whatever the times at which the curves are reported.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from pydantic import Field, field_validator

from ....core.errors import CosiloError
from ....core.settings import listed
from ...cells.columns import Column, exactly
from ...features.follow_up import FollowUpOptions
from ...method import Agreement, AnalysisSettings, Array, Method, Outcome, Sum, Sums
from ...method.outcome import SUPPRESSED, Cell, Curves, Line, Table
from ...method.rules import Group, Pooled, Rule
from .groups import Groups
from .life_table import LifeTable, Tabulation
from .log_rank import log_rank
from .product_limit import ProductLimit, product_limit
from .published_steps import publishable
from .round_times import clear_of_small_ties, round_times

_MEDIANS = ("median", "median_low", "median_high")
_TOO_COARSE = 8  # a curve gives up its counts if that lets it show over this many times more steps


class SurvivalOptions(FollowUpOptions):
    by: str | None = Field(None, description="A feature with levels: one curve for each.")
    grid: tuple[float, ...] = Field(
        (),
        max_length=2000,
        description="The times at which the curves are reported. No estimate depends on them. "
        "Default: round times over all of follow-up, closer where a curve is steep.",
    )

    @field_validator("grid")
    @classmethod
    def _rising(cls, grid: tuple[float, ...]) -> tuple[float, ...]:
        if any(a >= b for a, b in pairwise(grid)) or min(grid, default=0) < 0:
            raise ValueError("list times from 0 up, in rising order and without repeats")
        return grid


class Survival(Method[SurvivalOptions]):
    is_linear = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        options = self.options
        if len({options.time, options.event, options.by}) < 3:
            raise CosiloError("[model] names one column for two roles. Give each its own column.")
        self.groups = Groups(analysis, options.by)
        listed_time = analysis.features.get(options.time)
        self.grid = options.grid or (listed_time.grid if listed_time else ())

    def outcomes(self) -> list[Column]:
        return self.options.columns()

    def features(self) -> list[Column]:
        by = [column for column in super().features() if column.name == self.groups.by]
        return [replace(column, required=not self.groups.keeps_missing) for column in by]

    def rules(self) -> list[Rule]:
        rules: list[Rule] = []
        for g in range(len(self.groups) if self.groups.by else 0):
            label, rows = self.groups.label([g]), self.groups.code() == g
            rules.append(Pooled(label, rows))
            for value, what in enumerate(("censored rows", "events")):
                part = rows & (exactly(self.options.event) == value)
                rules.append(Group(f"The group {label!r}, counting {what} only,", part))
        return rules

    def sums(self) -> list[Sum]:
        self.tabulation = Tabulation(self.options, self.groups)
        return self.tabulation.sums

    def run(self) -> Sums[Outcome]:
        table = yield from self.tabulation.run(_median_intervals)
        asked = np.array(self.grid, np.float64) if self.grid else round_times(table, self.agreed)
        table = yield from self.tabulation.counted_at(table, asked)
        if self.grid:
            return self._outcome(table, asked)
        plain = self._outcome(table, asked[:, 0])
        shifted = self._outcome(table, clear_of_small_ties(table, asked, self.agreed))
        # Round times read better, and are kept unless they cost many of the steps.
        steps = [len(outcome.tables["kaplan_meier"]) for outcome in (plain, shifted)]
        return plain if steps[0] >= 0.6 * steps[1] else shifted

    def _outcome(self, table: LifeTable, times: Array) -> Outcome:
        used = np.flatnonzero(table.at_risk[:, 0])
        summary: Table = []
        curves: Table = []
        lines, merged, short, outlasted, uncounted = [], [], [], [], []
        for g in used.tolist():
            label = self.groups.label([g])
            estimate = product_limit(table.events[g], table.at_risk[g])
            followed = times[table.at_risk_at(g, times) >= max(self.agreed.min_cell, 1)]
            shown = publishable(table, g, followed, self.agreed)
            curve, hidden = _curve(table, g, estimate, shown), {}
            bare = publishable(table, g, followed, self.agreed, counted=False)
            if len(bare) > _TOO_COARSE * len(shown):  # a few rows lost early spoil every step
                curve = _curve(table, g, estimate, bare)
                curve |= {name: np.round(curve[name], 3).tolist() for name in ProductLimit._fields}
                hidden = dict.fromkeys(("at_risk", "events"), SUPPRESSED)
                uncounted.append(label)
            for cells in zip(*curve.values(), strict=True):
                curves.append({"group": label} | dict(zip(curve, cells, strict=True)) | hidden)
            y, low, high = ([1.0, *curve[name]] for name in ProductLimit._fields)
            lines.append(Line(label, [0.0, *curve["time"]], y, low, high))
            summary.append({"group": label} | _summary(table, g, estimate))
            merged += [label] * (len(curve["time"]) < len(followed))
            short += [label] * (len(followed) < len(self.grid))
            outlasted += [label] * int(sum(curve["events"]) < table.events[g].sum())
        tables, metrics = {"groups": summary, "kaplan_meier": curves}, {}
        if test := log_rank(table.events[used], table.at_risk[used]):
            tables["log_rank"] = [test]
            metrics = {
                f"train_log_rank_{key}": float(test[key] or 0) for key in ("chi2", "p_value")
            }
        plot = Curves("Kaplan-Meier", self.options.time, "Survival", lines, steps=True)
        notes, counts = self._notes(merged, short, outlasted), self.counts
        if uncounted:
            notes.append(
                f"For {listed(uncounted)}, the numbers at risk would date a few patients' events "
                "or censoring. They are suppressed, and the estimates are rounded."
            )
        return Outcome(
            counts.rows, counts.dropped, {}, metrics, tables, {"kaplan_meier": plot}, notes
        )

    def _notes(self, merged: list[str], short: list[str], outlasted: list[str]) -> list[str]:
        notes, least = [], self.agreed.min_cell
        if merged:
            notes.append(
                f"Steps are merged for {listed(merged)}: times are left out, so that no step tells "
                f"of fewer than {least} (min_cell) events or censored rows."
            )
        if short:
            few = f"fewer than {least} rows (min_cell) are" if least > 1 else "nobody is"
            notes.append(f"The grid's times at which {few} at risk are left out: {listed(short)}.")
        if outlasted:
            notes.append(
                f"There are events after the last time shown for {listed(outlasted)}. The groups' "
                "events, the medians and any test cover all of follow-up."
            )
        if self.counts.clustered:
            notes.append(
                "Some patients have several rows, which the bands and the log-rank test take as "
                'independent. For errors that allow for that, use kind = "cox".'
            )
        others = self.analysis.features.keys() - {self.options.time, self.options.event}
        if self.groups.by is None and others:
            notes.append("There is one curve for all rows. For one a group, set by in [model].")
        return notes


def _median_intervals(table: LifeTable) -> list[int]:
    estimates = map(product_limit, table.events, table.at_risk)
    return [i for estimate in estimates for i in estimate.medians() if i is not None]


def _curve(
    table: LifeTable, group: int, estimate: ProductLimit, times: Array
) -> dict[str, list[float]]:
    _, after = table.around(times)
    columns = {
        "time": times,
        "at_risk": table.at_risk_at(group, times),
        "events": np.diff(table.before[1, group, after], prepend=0),
    }
    columns |= {name: np.append(1, values)[after] for name, values in estimate._asdict().items()}
    return {name: values.tolist() for name, values in columns.items()}


def _summary(table: LifeTable, group: int, estimate: ProductLimit) -> dict[str, Cell]:
    medians = (None if i is None else table.start(i) for i in estimate.medians())
    sizes = {"rows": int(table.at_risk[group, 0]), "events": int(table.events[group].sum())}
    return {**sizes, **dict(zip(_MEDIANS, medians, strict=True))}
