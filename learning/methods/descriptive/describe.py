"""Table 1: counts, missing values, means, deviations and quartiles, overall and by group."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import Field

from ....core.arrays import Array, Arrays
from ....core.errors import CosiloError
from ...cells.columns import MISSING_LEVEL, Column
from ...disclosure.counts import Count
from ...disclosure.crosstab import Measure, Tabulate
from ...disclosure.suppression import suppressed
from ...method.interface import Method
from ...method.outcome import Cell, Outcome, Table
from ...method.study import AnalysisSettings, Options
from ...method.sums import Agreement, Phase
from ..regression.checks import listed
from . import quartiles
from .groups import OVERALL, Groups, refuse_training

SUPPRESSED = "suppressed"
_MEASURES = ("mean", "sd", "q1", "median", "q3")

# A line of the table: its level, its statistic, and by column the values and which are hidden.
_Line = tuple[str | None, str, Array, Array]


class DescribeOptions(Options):
    by: str | None = Field(None, description="A feature with levels: one column for each.")


class Describe(Method):
    Options = DescribeOptions
    default_missing = "keep"

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert isinstance(analysis.model, DescribeOptions)
        refuse_training(analysis)
        self.groups = Groups(analysis, analysis.model.by)
        self.described = [column for column in self.features() if column.name != self.groups.by]
        if not analysis.features:
            raise CosiloError("There is nothing to describe. List columns under [features].")
        for column in self.described:
            if column.kind == "text":
                raise CosiloError(f"Feature {column.name!r} must be a number or list its levels.")

    def features(self) -> list[Column]:
        needed = None if self.groups.keeps_missing else self.groups.by
        return [replace(c, required=c.required or c.name == needed) for c in super().features()]

    def phases(self) -> list[Phase]:
        return [Count(self, exact=True, refuse=False), Tabulate(self), Measure(self)]

    def is_measure(self, state: Arrays, i: int) -> bool:
        """A 0/1 column is counted as two levels, since its mean would give a small count back."""
        return not self.described[i].levels and not state["zero_one"][i]

    def levels(self, state: Arrays, i: int) -> tuple[str, ...]:
        """The rows of the i-th feature's counts, but for the last, which is the missing."""
        return self.described[i].levels or (("known",) if self.is_measure(state, i) else ("0", "1"))

    def known(self, state: Arrays, i: int) -> Array:
        return _with_overall(state[f"_counts.{i}"][0])

    def _lines(self, state: Arrays, i: int) -> Iterator[_Line]:
        if not state["cleared"][i, -1]:
            hidden = np.ones_like(state["cleared"][i])
            yield None, "count", np.zeros(len(hidden)), hidden
            return
        counts, sizes = _with_overall(state[f"_counts.{i}"]), _with_overall(state["_sizes"])
        hidden = suppressed(counts[:, :-1], self.agreed)
        if not self.is_measure(state, i):
            for level, count, hide in zip(self.levels(state, i), counts, hidden, strict=False):
                yield level, "count", count, hide
                yield level, "percent", 100 * count / np.maximum(sizes, 1), hide
        else:
            yield None, "count", counts[0], hidden[0]
            yield from self._measures(state, i, hidden[0])
        yield MISSING_LEVEL, "count", counts[-1], hidden[-1]

    def _measures(self, state: Arrays, i: int, count_hidden: Array) -> Iterator[_Line]:
        known = self.known(state, i)
        values = np.full((len(_MEASURES), len(known)), np.nan)
        hidden = np.tile(~state["cleared"][i] & ((known > 0) | count_hidden), (len(_MEASURES), 1))
        if not state["enough"][i]:
            hidden[:] = True
        else:
            brackets, deviations = state[f"_brackets.{i}"], state[f"_deviation.{i}"]
            searched = not self.analysis.features[self.described[i].name].grid
            read = quartiles.read(
                brackets, known, self.agreed.min_cell, searched=searched, whole=state["_whole"][i]
            )
            means = state[f"mean.{i}"]
            values = np.vstack([means, deviations, np.where(deviations > 0, read.T, means)])
            values[:, known == 0] = values[1, known == 1] = np.nan
            # If all but a few rows share one value, the mean and deviation count those few.
            others = known - (brackets[:, 1, 3] - brackets[:, 1, 2])
            mostly_one = others < known / 2 if searched else False
            lopsided = (
                self.agreed.small(others) & mostly_one & (known - others >= self.agreed.min_cell)
            )
            hidden[:2, :-1] |= lopsided.any()
            hidden[:2, -1] |= lopsided[-1]
            # An exact mean shows its divisor, so one whose count is hidden is rounded.
            for g in np.flatnonzero(count_hidden & (deviations > 0)):
                digits = -int(np.ceil(np.log10(2 * deviations[g] / known[g])))
                values[:, g] = [round(float(value), digits) for value in values[:, g]]
        for statistic, value, hide in zip(_MEASURES, values, hidden, strict=True):
            yield None, statistic, value, hide

    def outcome(self, state: Arrays) -> Outcome:
        shown_as, sizes = state["shown_as"], _with_overall(state["_sizes"])
        members = [np.flatnonzero(shown_as == g).tolist() for g in range(len(sizes) - 1)]
        places = {OVERALL: -1}
        if len(members) > 1:
            places |= {self.groups.label(group): g for g, group in enumerate(members)}

        def row(feature: str | None, line: _Line) -> dict[str, Cell]:
            level, statistic, values, hidden = line
            cells = {name: _cell(values[g], hidden[g]) for name, g in places.items()}
            return {"feature": feature, "level": level, "statistic": statistic} | cells

        table: Table = [row(None, (None, "rows", sizes, np.zeros(len(sizes), bool)))]
        for i, column in enumerate(self.described):
            table += [row(column.name, line) for line in self._lines(state, i)]

        notes, dropped, agreed = [], int(state["_dropped"]), self.agreed
        limits = f"{agreed.min_cell} rows (min_cell) or {agreed.min_silos} silos (min_silos)"
        if hiding := dict.fromkeys(str(r["feature"]) for r in table if SUPPRESSED in _values(r)):
            notes.append(
                f"Cells of {listed(hiding)} are suppressed: they rest on fewer than {limits}, or "
                "would give such a cell back by subtraction."
            )
        for group in (group for group in members if len(group) > 1):
            notes.append(
                f"{self.groups.label(group)} are shown as one, since a group has under {limits}."
            )
        if few := bool(agreed.small(dropped)):
            notes.append(f"Fewer than {agreed.min_cell} rows were dropped for a missing value.")
        rows = int(state["rows"])
        return Outcome(rows, None if few else dropped, tables={"table_1": table}, notes=notes)


def _with_overall(counts: Array) -> Array:
    return np.concatenate([counts, counts.sum(axis=-1, keepdims=True)], axis=-1)


def _values(row: dict[str, Cell]) -> list[Cell]:
    return list(row.values())[3:]


def _cell(value: np.float64 | np.int64, hidden: bool) -> Cell:
    if hidden:
        return SUPPRESSED
    return None if np.isnan(value) else value.item()
