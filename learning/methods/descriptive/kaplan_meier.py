"""Kaplan-Meier curves, medians and the log-rank test, over all of follow-up.

They are computed on a fine life table, whatever the times at which the curves are reported. Where
events compete, the curves are of freedom from all, and each cause has its cumulative incidence.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, field_validator, model_validator

from ....core.arrays import NO_ARRAYS
from ....core.errors import CosiloError
from ....core.results import SUPPRESSED, Cell, Table
from ....core.settings import listed
from ...cells.columns import Column, exactly
from ...disclosure.suppression import cover
from ...features.design import Design
from ...features.follow_up import FollowUpOptions
from ...method import Agreement, AnalysisSettings, Array, Arrays, Method, Outcome, Sum, Sums
from ...method.outcome import Curves, Line, Plot
from ...method.rules import Censored, Group, Pooled, Reported, Rule
from ...weighting.options import WeightOptions
from ...weighting.weighting import Weighable, weighting_for
from .aalen_johansen import Incidence, aalen_johansen
from .groups import Groups
from .jackknife import Jackknife, Variances
from .life_table import LifeTable, Risks, Tabulation, patients
from .log_rank import log_rank
from .product_limit import ProductLimit, product_limit
from .published_steps import Showable, showable
from .round_times import nearest, spaced
from .shared_steps import SharedSteps, Times
from .weighted_curves import ImputedWeights, Weighted
from .weighted_table import WeightSums

_MEDIANS = ("median", "median_low", "median_high")
_COMPETING = (
    "The Kaplan-Meier curves, the groups' events and the medians are of the first event of any "
    "cause. Cumulative incidence is Aalen and Johansen's, and tests are of cause-specific hazards."
)
_MERGED = (
    "Steps are merged for {groups}: times are left out, so that no step tells of fewer than "
    "{least} (min_cell) patients, in this result or beside the table's other curves."
)
_STOOD_IN = "None of the grid's times can be shown for {groups}. The nearest that can stand in."
_SHORT = "The grid's times at which {few} at risk are left out: {groups}."
_OUTLASTED = (
    "There are events after the last time shown for {groups}. The groups' events, the medians and "
    "any test cover all of follow-up."
)
_BARE = (
    "For {groups}, the numbers at risk would date a few patients' events or censoring. They are "
    "suppressed, and the estimates are rounded."
)
_HIDDEN = (
    "The events of {groups} are suppressed, since they would give a count of fewer than {least} "
    "(min_cell) censored patients."
)
_THIN = (
    "For {groups}, an event came while very few rows had entered, which can move the whole curve. "
    "To start it later, derive an entry such as GREATEST(entry, 60)."
)
_WEIGHTED = (
    "Estimates, medians and any test are weighted, with robust variances. The numbers at risk and "
    "the events count {}."
)


class _Estimates(NamedTuple):
    survival: ProductLimit
    incidences: list[Incidence]  # of each cause


class _Curve(NamedTuple):
    rows: Table
    line: Line
    is_staircase: bool  # the line falls only at its own times
    notes: list[str]
    causes: list[tuple[Table, Line]]  # the cumulative incidence of each


class SurvivalOptions(FollowUpOptions, WeightOptions):
    by: str | None = Field(
        None, description="A feature with levels: one curve for each. `treatment` means the same."
    )
    grid: tuple[float, ...] = Field(
        (),
        max_length=2000,
        description="The times at which the curves are reported. No estimate depends on them. "
        "Default: round times over all of follow-up, closer where a curve is steep.",
    )

    @model_validator(mode="before")
    @classmethod
    def _treatment_is_by(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "treatment" not in given:
            return given
        if given.get("by", given["treatment"]) != given["treatment"]:
            raise ValueError("by and treatment both name the groups; keep one")
        return {"by" if key == "treatment" else key: value for key, value in given.items()}

    @field_validator("grid")
    @classmethod
    def _rising(cls, grid: tuple[float, ...]) -> tuple[float, ...]:
        if any(a >= b for a, b in pairwise(grid)) or min(grid, default=0) < 0:
            raise ValueError("list times from 0 up, in rising order and without repeats")
        return grid


class Survival(Weighable, Method[SurvivalOptions]):
    is_linear = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        options = self.options
        roles = [options.time, options.event, *filter(None, (options.by, options.entry))]
        if len({*roles}) < len(roles):
            raise CosiloError("[model] names one column for two roles. Give each its own column.")
        self.groups = Groups(analysis, options.by)
        self.weighting = weighting_for(self, options.by)
        self.causes = [options.positive or "1", *options.competing] if options.competing else []
        listed_time = analysis.features.get(options.time)
        self.grid = np.array(options.grid or (listed_time.grid if listed_time else ()), np.float64)

    def outcomes(self) -> list[Column]:
        return self.options.columns()

    def features(self) -> list[Column]:
        by = [column for column in super().features() if column.name == self.groups.by]
        return [replace(column, required=not self.groups.keeps_missing) for column in by]

    def rules(self) -> list[Rule]:
        rules: list[Rule] = [Reported(self.options.time, tuple(self.grid.tolist()))]
        rules.append(Censored(self.options.event))
        event = exactly(self.options.event)
        named = [f"{self.options.event} = {cause}" for cause in self.causes]
        for code, cause in enumerate(named[1:], 2):
            rules += [Pooled(cause, event == code), Group(f"The event {cause}", event == code)]
        for g in range(len(self.groups) if self.groups.by else 0):
            label, rows = self.groups.label([g]), self.groups.code() == g
            rules.append(Pooled(label, rows))
            for code, what in enumerate(named or ["events"], 1):
                events = rows & (event == code)
                rules.append(Group(f"The group {label!r}, counting {what} only,", events))
        return rules

    @property
    def imputes(self) -> bool:
        return any(Design(part).imputed for part in self.parts)

    def sums(self) -> list[Sum]:
        self.tabulation = tabulation = Tabulation(self.options, self.groups, self.weighting)
        self.steps = SharedSteps(self, tabulation, len(self.causes))
        self._robust: Jackknife | Weighted | ImputedWeights
        if self.weighting is None:
            self._robust = Jackknife(tabulation)
            sums = [*tabulation.sums, self._robust.sum]
        elif self.imputes:
            self._robust = ImputedWeights(self, self.weighting, tabulation)
            sums = [*tabulation.sums, *self._robust.sums]
        else:
            self._robust = Weighted(self, self.weighting, tabulation)
            sums = [*self._robust.weighing.sums, *tabulation.sums, *self._robust.sums]
        return [*sums, tabulation.search, *self.steps.sums]

    @property
    def _leading(self) -> Array:
        return self.grid if self.counts.times is None else np.array(self.counts.times, np.float64)

    def run(self) -> Sums[Outcome]:
        clustered, variances, summed = self.counts.clustered, None, None
        robust, stated, weights, shown = self._robust, self._leading, Outcome(), NO_ARRAYS
        if clustered and self.causes:
            raise CosiloError(
                "Cumulative incidence needs one row a patient, and some have several. Keep each "
                "patient's first event with a [where] filter, or remove competing."
            )
        tabulate = partial(self.tabulation.run, _median_intervals, stated, clustered=clustered)
        if isinstance(robust, Weighted):
            weighed = yield from robust.weighing.run()
            table = yield from tabulate(weighed.shown)
            risks, summed, variances, weights, shown = yield from robust.run(table, stated, weighed)
        elif isinstance(robust, ImputedWeights):
            table = yield from tabulate({})
            risks, summed, variances, weights, shown = yield from robust.run(table, stated)
        else:
            risks = (table := (yield from tabulate({}))).risks()
            if clustered or (self.causes and table.delayed):
                variances = yield from robust.run(table, risks, None)
        if variances:
            wanted = partial(_median_intervals, risks=risks, variances=variances)
            table = yield from self.tabulation.narrowed(table, wanted)
        used, estimates = np.flatnonzero(table.sizes), _estimates(table, risks, variances)
        chosen = {g: self._times(table, g, estimates[g].survival, summed) for g in used.tolist()}
        if self.counts.waived is not None:
            chosen = yield from self.steps.run(table, chosen, shown, self.counts)
        curves = [self._curve(table, g, estimates[g], times) for g, times in chosen.items()]
        summary = [
            {"group": self.groups.label([g])} | _summary(table, g, estimates[g].survival)
            for g in used.tolist()
        ]
        censored = table.layers[:, 0, used, -1]
        hidden = cover((censored[0] > 0) & (patients(censored) < self.agreed.min_cell))
        for place in np.flatnonzero(hidden):
            summary[place]["events"] = SUPPRESSED
        rows = [row for curve in curves for row in curve.rows]
        tables = {"groups": summary, "kaplan_meier": rows}
        lines, steps = [curve.line for curve in curves], all(c.is_staircase for c in curves)
        chance = "Free of any event" if self.causes else "Survival"
        plots: dict[str, Plot] = {
            "kaplan_meier": Curves("Kaplan-Meier", self.options.time, chance, lines, steps)
        }
        if incidences := [cause for curve in curves for cause in curve.causes]:
            tables["cumulative_incidence"] = [row for own, _ in incidences for row in own]
            title, lines = "Cumulative incidence", [line for _, line in incidences]
            plots["cumulative_incidence"] = Curves(title, self.options.time, title, lines, steps)
        causes = [(note, curve.line.label) for curve in curves for note in curve.notes]
        causes += [(_HIDDEN, curves[place].line.label) for place in np.flatnonzero(hidden)]
        counts = self.counts
        outcome = Outcome(counts.rows, counts.dropped, {}, {}, tables, plots, self._notes(causes))
        outcome |= self._tests(risks, used, variances if clustered or summed else None)
        return outcome | weights

    def _tests(self, risks: Risks, used: Array, variances: Variances | None) -> Outcome:
        """A log-rank test for each cause. The metrics are those of the event itself."""
        tests = []
        for c, events in enumerate(risks.tested):
            robust = variances.tests[c][np.ix_(used, used)] if variances else None
            tests.append(log_rank(events[used], risks.at_risk[used], robust))
        named = [{"cause": cause} for cause in self.causes] or [{}]
        rows: Table = [{**name, **test} for name, test in zip(named, tests, strict=True) if test]
        keys = ("chi2", "p_value") if tests[0] else ()
        metrics = {f"train_log_rank_{key}": float(tests[0][key] or 0) for key in keys}
        return Outcome(metrics=metrics, tables={"log_rank": rows} if rows else {})

    def _times(
        self, table: LifeTable, group: int, estimate: ProductLimit, summed: WeightSums | None
    ) -> Times:
        grid, safe = self.grid, showable(table, group, self._leading, self.agreed.min_cell, summed)
        at = partial(_values, table, group, table.before[1, group], estimate)
        drawn = Showable(*(spaced(times, at(times)["survival"]) for times in safe))
        drawn = Showable(
            *(_without_repeats(at(t, bare)) for bare, t in zip((False, True), drawn, strict=True))
        )
        if len(grid):
            asked = Showable(*(_among(table, grid, times) for times in safe))
            shown = asked if len(asked.bare) else Showable(*(nearest(t, grid) for t in safe))
        else:
            asked = shown = drawn
        bare = shown.needs_bare()
        rounded = bare or drawn.needs_bare()  # the plot has all of follow-up, whatever the grid
        plotted = np.union1d(drawn[rounded], shown[bare])
        return Times(shown[bare], plotted, asked[bare][: len(grid)], bare, rounded)

    def _curve(self, table: LifeTable, group: int, estimates: _Estimates, times: Times) -> _Curve:
        label, grid = self.groups.label([group]), self.grid
        shown, plotted, asked, bare, rounded = times
        at = partial(_values, table, group, table.before[1, group], estimates.survival)
        rows = _rows({"group": label}, at(shown, bare))
        line, causes = _line(label, 1.0, at(plotted, rounded)), []
        each = zip(self.causes, table.causes[0, :, group], estimates.incidences, strict=True)
        for cause, so_far, incidence in each:
            of = partial(_values, table, group, so_far, incidence)
            name = f"{label}, " * bool(self.groups.by) + f"{self.options.event}={cause}"
            own = _rows({"group": label, "cause": cause}, of(shown, bare))
            causes.append((own, _line(name, 0.0, of(plotted, rounded))))
        before, after = table.before[1, group][np.array(table.around(plotted))]
        followed = int((table.at_risk_at(group, grid) >= max(self.agreed.min_cell, 1)).sum())
        reached = table.before[1, group, table.around(shown)[1]].max(initial=0)
        thin = (table.events[group] > 0) & (table.at_risk[group] < max(self.agreed.min_cell, 5))
        notes = {
            _MERGED: len(asked) < followed,
            _STOOD_IN: bool(len(grid) and rows and not len(asked)),
            _SHORT: followed < len(grid),
            _OUTLASTED: reached < table.before[1, group, -1],
            _BARE: bare,
            _THIN: table.delayed and thin[: table.around(plotted)[1].max(initial=0)].any(),
        }
        is_staircase = bool((before[1:] == after[:-1]).all() and not before[:1].any())
        return _Curve(
            rows, line, is_staircase, [note for note, holds in notes.items() if holds], causes
        )

    def _notes(self, causes: list[tuple[str, str]]) -> list[str]:
        least = self.agreed.min_cell
        few = f"fewer than {least} rows (min_cell) are" if least > 1 else "nobody is"
        notes = [
            note.format(groups=listed([g for n, g in causes if n == note]), least=least, few=few)
            for note in dict.fromkeys(note for note, _ in causes)
        ]
        notes += [_COMPETING] * bool(self.causes)
        counted = "all rows" if self.imputes else "the rows that have any weight"
        notes += [_WEIGHTED.format(counted)] * bool(self.weighting)
        if self.counts.clustered:
            notes.append("The bands and any test are robust, clustered by patient.")
        others = self.analysis.features.keys() - {column.name for column in self.columns()}
        if self.groups.by is None and others:  # another analysis of the study reads them
            notes.append("There is one curve for all rows. For one a group, set by in [model].")
        return notes


def _estimates(table: LifeTable, risks: Risks, variances: Variances | None) -> list[_Estimates]:
    found, risks = [], risks.within(table)
    for g, at_risk in enumerate(risks.at_risk):
        events, *causes = risks.events[:, g]
        first, *others = variances.of_curves(table, g) if variances else [None] * len(risks.events)
        each = zip(causes, others, strict=True)
        incidences = [aalen_johansen(own, events, at_risk, variance) for own, variance in each]
        found.append(_Estimates(product_limit(events, at_risk, first), incidences))
    return found


def _median_intervals(
    table: LifeTable, risks: Risks | None = None, variances: Variances | None = None
) -> list[int]:
    estimates = _estimates(table, risks or table.risks(), variances)
    medians = (own.survival.medians() for own in estimates)
    return [interval for three in medians for interval in three if interval is not None]


def _among(table: LifeTable, grid: Array, times: Array) -> Array:
    return np.asarray(grid[np.isin(table.clock.ticks(grid), table.clock.ticks(times))])


def _values(
    table: LifeTable,
    group: int,
    events: Array,
    estimate: ProductLimit | Incidence,
    times: Array,
    bare: bool = False,
) -> Arrays:
    """A curve's published columns at some times. `events` are those before each of the cuts."""
    _, after = table.around(times)
    counts = {
        "at_risk": table.at_risk_at(group, times),
        "events": np.diff(events[after], prepend=0),
    }
    start = float(isinstance(estimate, ProductLimit))
    band = {name: np.append(start, values)[after] for name, values in estimate._asdict().items()}
    if bare:
        counts = dict.fromkeys(counts, np.full(len(times), SUPPRESSED))
        band = {name: values.round(3) for name, values in band.items()}
    return {"time": times} | counts | band


def _rows(names: dict[str, Cell], values: Arrays) -> Table:
    columns = (column.tolist() for column in values.values())
    return [names | dict(zip(values, cells, strict=True)) for cells in zip(*columns, strict=True)]


def _line(label: str, start: float, values: Arrays) -> Line:
    *_, estimate, low, high = ([start, *column.tolist()] for column in values.values())
    at_risk = values["at_risk"].tolist() if values["at_risk"].dtype.kind == "i" else None
    return Line(label, [0.0, *values["time"].tolist()], estimate, low, high, at_risk=at_risk)


def _without_repeats(values: Arrays) -> Array:
    """The times, less those inside a stretch in which nothing changes."""
    changes = np.logical_or(*(values[n][1:] != values[n][:-1] for n in ("at_risk", "survival")))
    kept = np.append(changes, True) | np.append(True, changes)
    return np.asarray(values["time"][kept[: len(values["time"])]])


def _summary(table: LifeTable, group: int, estimate: ProductLimit) -> dict[str, Cell]:
    medians = (None if i is None else table.start(i) for i in estimate.medians())
    sizes = {"rows": int(table.sizes[group]), "events": int(table.events[group].sum())}
    return {**sizes, **dict(zip(_MEDIANS, medians, strict=True))}
