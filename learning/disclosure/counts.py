"""Count first: nothing finer leaves a silo unless no sum can come down to a few patients.

The first sum holds only flags and the number of changed rows, since even a count would give one
silo away if no other held such rows. The second holds the counts that the first has cleared.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays
from ...core.errors import CosiloError
from ..cells.columns import MISSING_LEVEL, Column, exactly
from ..method.interface import Method
from ..method.sums import Agreement, Phase, Rows

_REMEDY = "Merge it with another level, filter it out with [where], or leave the column out."


def has_test(state: Arrays, agreed: Agreement, sample: float | None = None) -> bool:
    """Whether every sum that may be unmasked has enough silos with held-out rows."""
    holders = agreed.fewest(sample) - int(state["silos_without_test"])
    return bool(state["test_allowed"]) and holders >= agreed.min_silos


def _tally(frame: pl.DataFrame, cells: Sequence[pl.Expr]) -> Array:
    if not cells:
        return np.zeros(0, np.int64)
    sums = frame.select(cell.sum().alias(str(i)) for i, cell in enumerate(cells))
    return np.array(sums.row(0), np.int64)


class Count(Phase):
    """Leaves `rows`, `dropped`, `two_valued` (by numeric column) and what `has_test` reads.

    `cells` names further groups of rows that must not be small, such as an interaction's.
    With `refuse` off the caller suppresses small cells itself, and none are counted here.
    """

    name = "count"
    steps = steps_per_round = 2
    reveals = (
        "how many silos hold rows, and the number of rows used, dropped, changed since the "
        "last run, and in each level and outcome class"
    )

    def __init__(
        self,
        method: Method,
        cells: dict[str, pl.Expr] | None = None,
        *,
        exact: bool = False,
        refuse: bool = True,
    ) -> None:
        self.agreed, self.exact = method.agreed, exact
        self.sample_share = method.training.sample
        self.features = method.analysis.features
        self.columns = method.columns() if refuse else []
        self.numbers = [column.name for column in self.columns if column.kind == "number"]
        self.filled = [  # numbers whose known values are summed apart from the other rows
            name
            for name in self.numbers
            if name in self.features and self.features[name].missing in ("impute", "level")
        ]
        self.extra = cells or {}

    def _cells(self, state: Arrays, columns: Sequence[Column]) -> dict[str, pl.Expr]:
        two_valued = dict(zip(self.numbers, state["two_valued"], strict=True))
        cells: dict[str, pl.Expr] = {}
        for column in columns:
            name, values = column.name, exactly(column.name)
            if column.kind == "binary" or two_valued.get(name):
                cells |= {f"Value {v} of {name!r}": values == v for v in (0, 1)}
            for code, level in enumerate(column.levels):
                cells[f"Level {level!r} of {name!r}"] = values == code
            if name in self.features and self.features[name].missing == "level":
                cells[f"Level {MISSING_LEVEL!r} of {name!r}"] = values.is_null()
        return cells

    def _known(self) -> dict[str, pl.Expr]:
        return {f"The known part of {name!r}": exactly(name).is_not_null() for name in self.filled}

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        if state["step"] == 0:
            others = [(exactly(name) != 0) & (exactly(name) != 1) for name in self.numbers]
            flags = {
                "without_rows": rows.train.is_empty(),
                "without_test": rows.test.is_empty(),
                "changed": np.minimum(rows.changed, self.agreed.min_cell),
                "many_valued": _tally(rows.train, others) > 0,
                "without_values": _tally(rows.train, list(self._known().values())) == 0,
            }
            return {name: np.array(flag, np.int64) for name, flag in flags.items()}, local
        counts = {
            "rows": np.array([rows.train.height, rows.dropped], np.int64),
            "cells": _tally(rows.train, list(self._training_cells(state).values())),
        }
        if has_test(state, self.agreed):
            classes = self._cells(state, [column for column in self.columns if column.outcome])
            counts["test"] = np.append(_tally(rows.test, list(classes.values())), rows.test.height)
        return counts, local

    def _training_cells(self, state: Arrays) -> dict[str, pl.Expr]:
        return self._cells(state, self.columns) | self._known() | self.extra

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        if state["step"] == 0:
            return state | self._cleared(total)
        rows, dropped = total["rows"]
        fewer = f"fewer than {self.agreed.min_cell} rows (min_cell) over all silos"
        if self.agreed.small(rows):
            raise CosiloError(f"The study has {fewer}. Add silos, or widen its filter.")
        cells = dict(zip(self._training_cells(state), total["cells"], strict=True))
        if small := [cell for cell, count in cells.items() if self.agreed.small(count)]:
            raise CosiloError(
                " ".join(f"{cell} has {fewer}." for cell in small[:10])
                + f" A sum could give those patients away. {_REMEDY}"
            )
        allowed = "test" in total and not self.agreed.small(total["test"]).any()
        return state | {
            "rows": np.array(rows),
            "_dropped": np.array(dropped),
            "_cells": total["cells"],
            "test_allowed": np.array(allowed),
        }

    def _cleared(self, total: Arrays) -> Arrays:
        agreed = self.agreed
        if total["without_rows"] == total["silos"]:
            raise CosiloError(
                "No silo has any rows for this study. Check its [where] filter, and whether a "
                "column that it needs is always missing."
            )
        if agreed.fewest(self.sample_share) - total["without_rows"] < agreed.min_silos:
            raise CosiloError(
                f"A sum could have fewer than {agreed.min_silos} silos (min_silos) that hold rows "
                "for this study. Add silos, leave out those with no rows, or widen the filter."
            )
        for name, without in zip(self.filled, total["without_values"], strict=True):
            if agreed.fewest(self.sample_share) - without < agreed.min_silos:
                raise CosiloError(
                    f"Fewer than {agreed.min_silos} silos (min_silos) have values of {name!r}, so "
                    "its sum could give one of them away. Leave the column out, or add silos."
                )
        train, test, counted = total["changed"]
        if agreed.small(train) or agreed.small(counted) or (agreed.small(test) and not train):
            raise CosiloError(
                f"Too few rows have changed since this study's last run: fewer than "
                f"{agreed.min_cell} (min_cell) of the rows that it trains on, over all silos, so "
                "the difference between the runs would give them away. Run it again when more "
                "have changed."
            )
        return {
            "two_valued": total["many_valued"] == 0,
            "silos_without_test": total["without_test"],
            "_holds_test": np.array(total["without_test"] < total["silos"]),
            "test_allowed": ~agreed.small(test),
        }

    def counts(self, state: Arrays) -> dict[str, int]:
        """At the coordinator: the pooled rows of each cell, by its description."""
        return dict(zip(self._training_cells(state), state["_cells"].tolist(), strict=True))
