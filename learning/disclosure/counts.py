"""Count first: nothing finer leaves a silo unless no sum can come down to a few patients.

The engine runs this before every method without `[privacy]`. The first sum holds only flags and the
number of changed rows, since even a count would give one silo away if no other held such rows. The
second holds the counts that the first has cleared.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import polars as pl

from ...core.errors import CosiloError
from ...core.settings import listed
from ..cells.columns import MISSING_LEVEL, UNIT, exactly
from ..method import Array, Arrays, Method, Rows, Sum, Sums, Total
from ..method.outcome import Table
from ..method.rules import (
    Counts,
    Group,
    Informative,
    LeftOutIfRare,
    Pooled,
    Suppressed,
    Terms,
    coarsened,
)
from .flow import Flow
from .groups import cells_of_columns, singled_out
from .rare import without_rare

R = TypeVar("R")
_REMEDY = "Merge it with another level, filter it out with [where], or leave the column out."


def _tally(frame: pl.DataFrame, cells: Iterable[pl.Expr]) -> Array:
    sums = frame.select(cell.sum().alias(str(i)) for i, cell in enumerate(cells))
    return np.array(sums.row(0) if sums.width else (), np.int64)


class Counting:
    def __init__(self, method: Method, *, exact: bool) -> None:
        self.method, self.agreed = method, method.agreed
        self.rules = [rule for part in method.with_parts() for rule in part.rules()]
        self.features = method.analysis.features
        self.columns = [] if self._of(Suppressed) else method.columns()
        self.numbers = [column.name for column in self.columns if column.kind == "number"]
        self.coded = [column for column in self.columns if column.positive is not None]
        self.optional = [column for rule in self._of(LeftOutIfRare) for column in rule.columns]
        self.filled = {  # columns whose known values are summed apart from the other rows
            column.name: exactly(column.name).is_not_null()
            for column in self.columns
            for feature in [self.features.get(column.name)]
            if not column.required and (feature is None or column.kind == "number")
            if column not in self.optional or (feature and feature.missing)
        }
        self._flow = Flow(method, self.columns, bool(self._of(Suppressed)))
        self.flow: Table = []  # once it has run
        opening = partial(Sum, name="count", exact=exact, opening=True)
        flags = "how many silos hold rows, groups and values, and whether few rows have changed"
        sizes = "the number of rows used, left out, imputed, and in each level and outcome class"
        self.sums = [opening(self._flags, flags), opening(self._sizes, sizes)]

    def _of(self, kind: type[R]) -> list[R]:
        return [rule for rule in self.rules if isinstance(rule, kind)]

    def _groups(self, two_valued: Array) -> tuple[dict[tuple[str, str | int], Group], list[Group]]:
        """The cells of the columns, and every other group of rows that must not be small."""
        flags = {name for name, flag in zip(self.numbers, two_valued, strict=True) if flag}
        others = [Group(f"The known part of {name!r}", rows) for name, rows in self.filled.items()]
        others += self._of(Group)
        for terms in self._of(Terms):
            others += singled_out(terms, self.features, flags)
        return cells_of_columns(self.columns, self.features, flags), others

    def _evident(self, rows: Rows) -> tuple[Rows, list[bool]]:
        """The rows that count, and for each kind of evidence whether the silo lacks it."""
        idle = []
        for rule in self._of(Informative):
            train, test = rule.among(rows.train, rows), rule.among(rows.test, rows)
            idle.append(train.is_empty())
            train = train if rule.drops else rows.train
            dropped = rows.dropped + rows.train.height - train.height
            rows = replace(rows, dropped=dropped, dropped_test=rows.held_out - test.height)
            rows = replace(rows, train=train, test=test)
        return rows, idle

    def _flags(self, shown: Arrays, rows: Rows) -> Arrays:
        (counted, idle), train, cap = self._evident(rows), rows.train, self.agreed.min_cell
        others = ((exactly(name) != 0) & (exactly(name) != 1) for name in self.numbers)
        known = np.array([train[column.name].count() for column in self.optional])
        flags = {
            "without_rows": train.is_empty(),
            "without_test": counted.test.is_empty(),
            "idle": idle,
            "codes": [
                [rows.other_code.get(c.name) == side for side in (-1, 1)] for c in self.coded
            ],
            "clustered": UNIT in train and train[UNIT].n_unique() < train.height,
            "in_flow": self._flow.tally(counted) > 0,
            "changed": np.minimum(rows.changed, cap),
            "many_valued": _tally(train, others) > 0,
            "without_values": _tally(train, self.filled.values()) == 0,
            "holders": _tally(train, (rule.rows for rule in self._of(Pooled))) > 0,
            "with_values": known > 0,
            "known": np.minimum(known, cap),
        }
        return {name: np.array(flag, np.int64) for name, flag in flags.items()}

    def _sizes(self, shown: Arrays, rows: Rows) -> Arrays:
        (rows, _), (cells, others) = self._evident(rows), self._groups(shown["two_valued"])
        train = coarsened(rows.train, self.optional, shown)
        counts = {
            "rows": np.array([train.height, rows.dropped], np.int64),
            "cells": _tally(train, (group.rows for group in (*cells.values(), *others))),
        }
        if rows.tested:
            outcomes = {column.name for column in self.columns if column.outcome}
            classes = (cell.rows for (name, _), cell in cells.items() if name in outcomes)
            counts["test"] = np.append(_tally(rows.test, classes), rows.test.height)
        flow = self._flow.tally(replace(rows, train=train))
        return counts | {"flow": flow * shown.get("in_flow", False)}

    def _check_holders(self, flags: Total) -> None:
        agreed = self.agreed
        spare = agreed.fewest(self.method.training.sample) - agreed.min_silos
        too_few = f"fewer than {agreed.min_silos} silos (min_silos)"
        if flags["without_rows"] == flags.silos:
            raise CosiloError(
                "No silo has any rows for this study. Check its [where] filter, and whether a "
                "column that it needs is always missing."
            )
        if flags["without_rows"] > spare:
            raise CosiloError(
                f"A sum could have {too_few} that hold rows for this study. Add silos, leave out "
                "those with no rows, or widen the filter."
            )
        for rule, idle in zip(self._of(Informative), flags["idle"], strict=True):
            if idle > spare:
                raise CosiloError(f"A sum could have {too_few} with {rule.what}. {rule.remedy}")
        for name, without in zip(self.filled, flags["without_values"], strict=True):
            if without > spare:
                raise CosiloError(
                    f"{too_few.capitalize()} have values of {name!r}, so its sum could give one "
                    "of them away. Leave the column out, or add silos."
                )
        held = zip(self._of(Pooled), flags["holders"], strict=True)
        if rare := [rule.label for rule, holders in held if 0 < holders < agreed.min_silos]:
            raise CosiloError(
                f"{too_few.capitalize()} hold rows of {listed(rare)}, so a result could be one "
                "silo's. Merge the level with another, or filter it out with [where]."
            )

    def run(self) -> Sums[None]:
        """Refuses the study, or leaves the method its `counts`."""
        method, agreed = self.method, self.agreed
        flags = yield from self.sums[0]()
        self._check_holders(flags)
        for column in (
            c for c, sides in zip(self.coded, flags["codes"], strict=True) if sides.all()
        ):
            raise CosiloError(
                f"The silos code {column.name!r} differently: besides {column.positive}, some have "
                "a lower code and others a higher one. Map one coding to the other with `recode` "
                "in those silos' files or, if both codes count as 0, list them as `negative`."
            )
        train, test, counted = flags["changed"]
        if agreed.small(train) or agreed.small(counted) or (agreed.small(test) and not train):
            raise CosiloError(
                f"Too few rows have changed since this study's last run: fewer than "
                f"{agreed.min_cell} (min_cell) of the rows that it trains on, over all silos, so "
                "the difference between the runs would give them away. Run it again when more "
                "have changed."
            )
        usable = (flags["with_values"] >= agreed.min_silos) & (flags["known"] >= agreed.min_cell)
        if self.optional and not usable.any():
            raise CosiloError(
                f"No feature has values in {agreed.min_silos} silos (min_silos) and "
                f"{agreed.min_cell} rows (min_cell). Add silos, or choose features that they share."
            )
        method.counts = counts = Counts(
            clustered=bool(flags["clustered"]),
            silos_without_test=int(flags["without_test"]),
            holds_test=bool(flags["without_test"] < flags.silos),
            test_allowed=not agreed.small(test),
        )

        two_valued = flags["many_valued"] == 0
        in_flow = (flags["in_flow"] == 0) | (flags["in_flow"] >= agreed.min_silos)
        cleared = {"two_valued": two_valued, "usable": usable, "in_flow": in_flow}
        total = yield from self.sums[1](cleared)
        (rows, dropped), (cells, others) = total["rows"].tolist(), self._groups(two_valued)
        fewer = f"fewer than {agreed.min_cell} rows (min_cell) over all silos"
        if agreed.small(rows):
            raise CosiloError(f"The study has {fewer}. Add silos, or widen its filter.")
        found = dict(zip(cells, total["cells"].tolist(), strict=False))
        usable, merged = without_rare(self.optional, usable, found, agreed)
        spared = {(c.name, value) for c in self.optional for value in (0, 1, *c.levels)}
        spared |= {(column.name, MISSING_LEVEL) for column in self.optional if column.levels}
        sizes = [(cells[cell], size) for cell, size in found.items() if cell not in spared]
        sizes += zip(others, total["cells"][len(cells) :], strict=True)
        small = list(dict.fromkeys(group.label for group, n in sizes if agreed.small(n)))
        if self.optional and not usable.any():
            small = [group.label for cell, group in cells.items() if agreed.small(found[cell])]
        if small:
            raise CosiloError(
                " ".join(f"{label} has {fewer}." for label in small[:10])
                + f" A sum could give those patients away. {_REMEDY}"
            )
        test = "test" in total and not agreed.small(total["test"]).any()
        counts = replace(counts, rows=rows, dropped=dropped, cells=found, test_allowed=test)
        method.counts = replace(counts, usable=usable, merged=merged)
        left_out = {c.name for c, kept in zip(self.optional, usable, strict=True) if not kept}
        self.flow = self._flow.table(total["flow"], in_flow, test, left_out)
