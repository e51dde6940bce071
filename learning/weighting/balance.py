"""How far two arms differ in each confounder, without the weights and with them.

Austin and Stuart, "Moving towards best practice when using inverse probability of treatment
weighting" (Statistics in Medicine, 2015). Both differences are over the same deviation: the root of
the mean of the arms' unweighted variances.
"""

from collections.abc import Iterator
from itertools import compress, product

import numpy as np
import polars as pl

from ...core.arrays import under
from ...core.results import SUPPRESSED, Table
from ...core.settings import listed
from ..cells.columns import evaluated
from ..disclosure.groups import cells_of_columns
from ..disclosure.patients import head_counts
from ..features.design import Design
from ..method import Agreement, Array, Arrays, Outcome
from ..method.rules import Counts
from .weighting import WEIGHTING, Weighting

_BALANCED = 0.1
_DECIMALS = 3
_UNBALANCED = "The weights leave a standardised difference of over 0.1 in {}."
_SUPPRESSED = (
    "The balance of {} is suppressed, since an arm has few patients at a level (min_cell)."
)


class Balance:
    """The balance of the propensity's features, or else the `design`'s, but for the treatment."""

    def __init__(self, weighting: Weighting, design: Design | None, agreed: Agreement) -> None:
        self._weighting, self._agreed = weighting, agreed
        self._design = design = weighting.model.design if weighting.model else design
        self._arms = list(weighting.arm_rows().values())
        self._terms: dict[int, tuple[str, str]] = {}  # by place, each one's feature and name
        if design is None or len(self._arms) != 2:
            return
        names = ((c.name, name) for c in design.columns for name in design.names_of(c))
        for place, (feature, name) in enumerate(names):
            is_bend = name != feature and name.rstrip("'") == feature.rstrip("'")
            if feature != weighting.treatment and not is_bend:
                self._terms[place] = feature, name

    def _values(self, shown: Arrays, frame: pl.DataFrame) -> Iterator[tuple[str, Array]]:
        """Each term's name and values, less any `center` that is shown."""
        assert self._design is not None
        state = under(WEIGHTING, shown) if self._weighting.model else shown
        state = {"fill": np.zeros(len(self._design.imputed))} | state
        center = state.get("center", np.zeros(len(self._design.names)))
        for place, values in enumerate(self._design.terms(state, frame)):
            if place in self._terms:
                yield self._terms[place][1], values - center[place]

    def _contrasts(self, shown: Arrays, frame: pl.DataFrame, weights: Array) -> tuple[Array, Array]:
        """The rows' factors in a difference of the arms' means, before and after weighting."""
        before, after = ([-1, 1] / np.maximum(shown[f"{WEIGHTING}.sizes"], 1e-9)) @ self.arms(frame)
        return before, after * weights

    def tested(
        self, shown: Arrays, frame: pl.DataFrame, weights: Array
    ) -> Iterator[tuple[str, Array]]:
        """Named columns, for the leverage test.

        A column of weights is the analyst's own. A propensity's are smooth in terms that are tested
        already, so of these it matters only whom they keep.
        """
        if self._terms:
            before, after = self._contrasts(shown, frame, weights)
            after = before * (weights > 0) if self._weighting.model else after
            for name, values in self._values(shown, frame):
                yield f"(difference) {name}", values * before
                yield f"(weighted difference) {name}", values * after

    def arms(self, frame: pl.DataFrame) -> Array:
        """For each arm, a row that is 1 for its patients and 0 for the others."""
        return np.array([evaluated(arm.fill_null(False), frame) for arm in self._arms], np.float64)

    def flags(self, counts: Counts) -> Array:
        """Which of the design's columns are 0 or 1, as `sums` must be shown."""
        columns = self._design.columns if self._design else []
        self._flags = counts.two_valued(column.name for column in columns)
        return self._flags

    def _cells(self, flags: Array) -> list[tuple[str, pl.Expr]]:
        """The rows of each level in each arm, by feature."""
        assert self._design is not None
        columns = self._design.columns
        two_valued = {column.name for column in compress(columns, flags)}
        cells = cells_of_columns(columns, self._design.features, two_valued).items()
        return [(name, cell.rows & arm) for ((name, _), cell), arm in product(cells, self._arms)]

    def sums(self, shown: Arrays, frame: pl.DataFrame, weights: Array) -> Arrays:
        if not self._terms:
            return {}
        arms, contrasts = self.arms(frame), np.array(self._contrasts(shown, frame, weights))
        moments = [[arms @ x, arms @ x**2, contrasts @ x] for _, x in self._values(shown, frame)]
        patients = head_counts(frame, (rows for _, rows in self._cells(shown["flags"])))[1]
        return {
            "moments": np.array(moments),
            "cells": np.minimum(patients, self._agreed.min_cell).astype(np.int64),
        }

    def outcome(self, total: Arrays, rows: Array) -> Outcome:
        """The table `balance`, from the total of `sums` and the number of rows in each arm."""
        if not self._terms:
            return Outcome()
        sums, squares, differences = total["moments"].swapaxes(0, 1)
        features = [feature for feature, _ in self._cells(self._flags)]
        hidden = set(compress(features, self._agreed.small(total["cells"])))
        # A level's variance is p (1 - p).
        is_number = [name == own and own not in features for own, name in self._terms.values()]
        variances = (squares - sums**2 / rows) / np.maximum(rows - np.c_[is_number], 1)
        deviations = np.sqrt(np.maximum(variances.mean(axis=1), 1e-300))
        before, after = (differences.T / deviations).round(_DECIMALS) + 0.0
        table: Table = [
            {
                "term": name,
                "smd_before": SUPPRESSED if feature in hidden else float(before[i]),
                "smd_after": SUPPRESSED if feature in hidden else float(after[i]),
            }
            for i, (feature, name) in enumerate(self._terms.values())
        ]
        off = compress(self._terms.values(), np.abs(after) > _BALANCED)
        notes = {
            _UNBALANCED: [n for own, n in off if own not in hidden],
            _SUPPRESSED: sorted(hidden),
        }
        said = [note.format(listed(names)) for note, names in notes.items() if names]
        return Outcome(tables={"balance": table}, notes=said)
