"""Table 1: counts, missing values, means, deviations and quartiles, overall and by group."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import Field

from ....core.errors import CosiloError
from ....core.results import MISSING_LEVEL, SUPPRESSED, Cell, Table
from ....core.settings import listed
from ...cells.columns import Column, without_text
from ...disclosure.crosstab import Crosstab, Tally, levels_of
from ...method import Agreement, AnalysisSettings, Array, Method, Options, Outcome, Sum, Sums
from ...method.rules import Rule, Suppressed, Tabulated
from . import quartiles
from .groups import OVERALL, Groups
from .measures import Measured, Measures, with_overall

MEASURES = ("mean", "sd", "q1", "median", "q3")

# A line of the table: its level, its statistic, and by column the values and which are hidden.
_Line = tuple[str | None, str, Array, Array]


class DescribeOptions(Options):
    by: str | None = Field(None, description="A feature with levels: one column for each.")


class Describe(Method[DescribeOptions]):
    default_missing = "keep"
    feature_keys = ("grid",)
    is_linear = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        self.groups = Groups(analysis, self.options.by)
        self.described = [c for c in without_text(self.features()) if c.name != self.groups.by]
        self.tabulated = Tabulated(self.described, self.groups.codes, len(self.groups))
        if not analysis.features:
            raise CosiloError("There is nothing to describe. List columns under [features].")

    def features(self) -> list[Column]:
        needed = None if self.groups.keeps_missing else self.groups.by
        return [replace(c, required=c.required or c.name == needed) for c in super().features()]

    def rules(self) -> list[Rule]:
        return [Suppressed(), self.tabulated]

    def sums(self) -> list[Sum]:
        self.crosstab = Crosstab(self.tabulated, self.agreed)
        self.measures = Measures(self, self.described, self.groups)
        return [*self.crosstab.sums, *self.measures.abreast.sums]

    def _lines(self, tally: Tally, i: int, measured: Measured | None) -> Iterator[_Line]:
        if not tally.cleared[i, -1]:
            hidden = np.ones_like(tally.cleared[i])
            yield None, "count", np.zeros(len(hidden)), hidden
            return
        counts, sizes = with_overall(tally.counts[str(i)]), with_overall(tally.sizes)
        hidden, column = tally.hidden[str(i)], self.described[i]
        if column.levels or tally.zero_one[i]:
            for level, count, hide in zip(levels_of(column, True), counts, hidden, strict=False):
                yield level, "count", count, hide
                yield level, "percent", 100 * count / np.maximum(sizes, 1), hide
        else:
            yield None, "count", counts[0], hidden[0]
            yield from self._measures(tally, i, measured, hidden[0])
        yield MISSING_LEVEL, "count", counts[-1], hidden[-1]

    def _measures(
        self, tally: Tally, i: int, measured: Measured | None, count_hidden: Array
    ) -> Iterator[_Line]:
        known = with_overall(tally.counts[str(i)][0])
        values = np.full((len(MEASURES), len(known)), np.nan)
        hidden = np.tile(~tally.cleared[i] & ((known > 0) | count_hidden), (len(MEASURES), 1))
        if measured is None:
            hidden[:] = True
        else:
            (means, deviations, brackets), least = measured, self.agreed.min_cell
            read = quartiles.read(brackets, known, least, whole=tally.whole[i])
            if grid := self.analysis.features[self.described[i].name].grid:
                read = quartiles.on_grid(read, grid)
            values = np.vstack([means, deviations, np.where(deviations > 0, read.T, means)])
            values[:, known == 0] = values[1, known == 1] = np.nan
            # If all but a few rows share one value, the mean and deviation count those few.
            others = known - (brackets[:, 1, 3] - brackets[:, 1, 2])
            lopsided = self.agreed.small(others) & (others < known / 2) & (known - others >= least)
            hidden[:2, :-1] |= lopsided.any()
            hidden[:2, -1] |= lopsided[-1]
            # An exact mean shows its divisor, so one whose count is hidden is rounded.
            for g in np.flatnonzero(count_hidden & (deviations > 0)):
                digits = -int(np.ceil(np.log10(2 * deviations[g] / known[g])))
                values[:, g] = [round(float(value), digits) for value in values[:, g]]
        for statistic, value, hide in zip(MEASURES, values, hidden, strict=True):
            yield None, statistic, value, hide

    def run(self) -> Sums[Outcome]:
        tally = yield from self.crosstab.run()
        measured = yield from self.measures.run(tally)
        shown_as, sizes = tally.shown_as, with_overall(tally.sizes)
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
            table += [row(column.name, line) for line in self._lines(tally, i, measured.get(i))]

        notes, agreed = [], self.agreed
        limits = f"{agreed.min_cell} patients (min_cell) or {agreed.min_silos} silos (min_silos)"
        if hiding := dict.fromkeys(str(r["feature"]) for r in table if SUPPRESSED in _values(r)):
            notes.append(
                f"Cells of {listed(hiding)} are suppressed: they rest on fewer than {limits}, or "
                "would give such a cell back by subtraction."
            )
        for group in (group for group in members if len(group) > 1):
            notes.append(
                f"{self.groups.label(group)} are shown as one, since a group has under {limits}."
            )
        return Outcome(
            self.counts.rows, self.counts.dropped, tables={"table_1": table}, notes=notes
        )


def _values(row: dict[str, Cell]) -> list[Cell]:
    return list(row.values())[3:]


def _cell(value: np.float64 | np.int64, hidden: bool) -> Cell:
    if hidden:
        return SUPPRESSED
    return None if np.isnan(value) else value.item()
