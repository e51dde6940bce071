"""Count first: nothing finer leaves a silo unless no sum can come down to a few patients.

The engine runs this before every method without `[privacy]`. The first sum holds only flags, since
even a count would give one silo away if no other held such rows. The second holds the counts that
the first has cleared.
"""

from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ...core.errors import CosiloError
from ...core.results import MISSING_LEVEL
from ...core.settings import listed
from ..cells.columns import EVERY_ROW, exactly
from ..method import Array, Arrays, Method, Rows, Sum, Sums, Total
from ..method.rules import (
    Censored,
    Counts,
    Group,
    Informative,
    LeftOutIfRare,
    OwnSummands,
    Pooled,
    Suppressed,
    Terms,
    coarsened,
)
from .codings import check_codings, codings
from .flow import Flow, Lines
from .groups import cells_of_columns, held_by_one, singled_out
from .patients import has_repeats, head_counts, row_counts
from .rare import without_rare

R = TypeVar("R")
_REMEDY = "Merge it with another level, filter it out with [where], or leave the column out."
_RANGES = (
    " In [where], a text is matched as it is; write a range as { min = 65 } or { below = 65 }."
)


class Counting:
    # What it has found, besides the method's `counts`.
    two_valued: set[str]  # numbers that are all 0 or 1
    lines: Lines
    census: Arrays  # what is found from that of an `OwnSummands` rule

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
        self._named = {}
        if method.leverage_tested and self.agreed.checks:
            self._named = cells_of_columns(self.columns, self.features, self.numbers)
        opening = partial(Sum, name="count", exact=exact, opening=True)
        flags = "how many silos hold rows, groups and values, and whether those are only a few"
        sizes = "the rows used, left out and imputed, and the size of each level and class"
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
        known = head_counts(train, (exactly(c.name).is_not_null() for c in self.optional))[1]
        cells = head_counts(train, (cell.rows for cell in self._named.values()))[1]
        flags = {
            "without_rows": train.is_empty(),
            "without_test": counted.test.is_empty(),
            "idle": idle,
            **codings(self.coded, rows),
            "clustered": has_repeats(train),
            "in_flow": self._flow.tally(counted) > 0,
            "biting": self._flow.biting(rows),
            "many_valued": row_counts(train, others) > 0,
            "without_values": row_counts(train, self.filled.values()) == 0,
            "holders": row_counts(train, (rule.rows for rule in self._of(Pooled))) > 0,
            "with_values": known > 0,
            "known": np.minimum(known, cap),
            "with_cell": cells > 0,
            "in_cell": np.minimum(cells, cap),
        }
        return {name: np.array(flag, np.int64) for name, flag in flags.items()}

    def _sizes(self, shown: Arrays, rows: Rows) -> Arrays:
        rows, _ = self._evident(rows.in_sum(rows.step, bool(shown["tested"]), rows.local))
        cells, others = self._groups(shown["two_valued"])
        train = coarsened(rows.train, self.optional, shown)
        groups = [EVERY_ROW, *(group.rows for group in (*cells.values(), *others))]
        counts = {"dropped": np.array(rows.dropped), "cells": head_counts(train, groups)}
        if rows.tested:
            outcomes = {column.name for column in self.columns if column.outcome}
            classes = (cell.rows for (name, _), cell in cells.items() if name in outcomes)
            counts["test"] = head_counts(rows.test, [EVERY_ROW, *classes])[1]
            counts["test_cells"] = head_counts(rows.test, groups)[1].clip(max=self.agreed.min_cell)
        for rule in self._of(OwnSummands):
            counts["census"] = rule.census(rows.train)
        flow = self._flow.tally(replace(rows, train=train))
        return counts | {"flow": flow * shown["in_flow"]}

    def _too_few(self) -> CosiloError:
        """One message for no rows and for a few, or it would tell whether one patient passes."""
        kept = (
            value for each in self.method.analysis.where.values() for value in each.one_of or ()
        )
        compares = any(value.startswith(("<", ">")) for value in kept)
        return CosiloError(
            f"Too few rows are left for this study: it needs {self.agreed.fewest_patients} "
            f"patients (min_cell), and rows from {self.agreed.min_silos} silos (min_silos) in "
            "every sum. Widen its [where] filter, check whether a column that it needs is mostly "
            "missing, or add silos." + _RANGES * compares
        )

    def _check_holders(self, flags: Total) -> None:
        agreed = self.agreed
        spare = agreed.fewest(self.method.training.sample) - agreed.min_silos
        too_few = f"fewer than {agreed.min_silos} silos (min_silos)"
        if flags["without_rows"] == flags.silos or flags["without_rows"] > spare:
            raise self._too_few()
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

    def _check_cells(self, flags: Total) -> None:
        """Refuses a level that one silo alone holds. Small ones are refused after the next sum."""
        many = {name for name, flag in zip(self.numbers, flags["many_valued"], strict=True) if flag}
        held = zip(self._named.items(), flags["with_cell"], flags["in_cell"], strict=True)
        for ((name, level), cell), holders, size in held:
            is_named = name not in many and level != MISSING_LEVEL
            if is_named and holders == 1 and size >= self.agreed.min_cell:
                raise held_by_one(cell.label)

    def run(self) -> Sums[None]:
        """Refuses the study, or leaves the method its `counts`."""
        method, agreed = self.method, self.agreed
        flags = yield from self.sums[0]()
        self._check_holders(flags)
        check_codings(self.coded, flags)
        self._check_cells(flags)
        usable = (flags["with_values"] >= agreed.min_silos) & (flags["known"] >= agreed.min_cell)
        if self.optional and not usable.any():
            raise CosiloError(
                f"No feature has values in {agreed.min_silos} silos (min_silos) and "
                f"{agreed.min_cell} patients (min_cell). Add silos, or choose features that they "
                "share."
            )
        counts = Counts(
            clustered=bool(flags["clustered"]),
            silos_without_test=int(flags["without_test"]),
            holds_test=bool(flags["without_test"] < flags.silos),
            silos=flags.silos,
        )
        two_valued, tested = flags["many_valued"] == 0, np.array(counts.has_test(agreed))
        in_flow = (flags["in_flow"] == 0) | (flags["in_flow"] >= agreed.min_silos)
        shown = {"two_valued": two_valued, "usable": usable, "in_flow": in_flow, "tested": tested}
        total = yield from self.sums[1](shown)
        counts = self._counted(counts, shown, total)
        self.census = next((rule.found(total["census"]) for rule in self._of(OwnSummands)), {})
        self.two_valued = {n for n, flag in zip(self.numbers, two_valued, strict=True) if flag}
        left_out = {
            c.name for c, kept in zip(self.optional, counts.usable, strict=True) if not kept
        }
        self.lines = self._flow.lines(counts, total["flow"], in_flow, flags["biting"], left_out)
        method.counts = self.lines.stated(counts)

    def _counted(self, counts: Counts, shown: Arrays, total: Total) -> Counts:
        agreed, (cells, others) = self.agreed, self._groups(shown["two_valued"])
        (rows, *sizes), (everyone, *patients) = total["cells"].tolist()
        if agreed.small(everyone):
            raise self._too_few()
        found = dict(zip(cells, patients, strict=False))
        usable, merged = without_rare(self.optional, shown["usable"], found, agreed)
        spared = {(c.name, value) for c in self.optional for value in (0, 1, *c.levels)}
        spared |= {(column.name, MISSING_LEVEL) for column in self.optional if column.levels}
        spared |= {(rule.column, 0) for rule in self._of(Censored)}
        groups = [(cells[cell], size) for cell, size in found.items() if cell not in spared]
        groups += zip(others, patients[len(cells) :], strict=True)
        small = list(dict.fromkeys(group.label for group, n in groups if agreed.small(n)))
        if self.optional and not usable.any():
            small = [group.label for cell, group in cells.items() if agreed.small(found[cell])]
        if small:
            fewer = f"fewer than {agreed.min_cell} patients (min_cell) over all silos"
            raise CosiloError(
                " ".join(f"{label} has {fewer}." for label in small[:10])
                + f" A sum could give those patients away. {_REMEDY}"
            )
        is_thin = "test" in total and (
            agreed.small(total["test_cells"]).any()
            or not self.features.keys().isdisjoint(self.method.derivation.terms)
        )
        return replace(
            counts,
            thin_test=int(total["test"][0]) if is_thin and self._named else 0,
            rows=rows,
            dropped=int(total["dropped"]),
            cells={c: n for c, n in zip(cells, sizes, strict=False) if not agreed.small(found[c])},
            usable=usable,
            merged=merged,
            test_allowed="test" in total and not agreed.small(total["test"]).any(),
        )
