"""The phases around a multitask fit: which heads may be shared, and which scores summed."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays, nested, under
from ...core.errors import CosiloError
from ..cells.columns import exactly
from ..evaluation.predictor import Compare, Evaluate, seen_at_silo
from ..method.sums import Rows
from .counts import Count, has_test

if TYPE_CHECKING:
    from ..methods.multitask.multitask import Multitask

MIN_CLASS = 5  # actives, and inactives, without which a silo takes no AUROC of an assay
_HEAD_EPOCHS = 3
_HEAD_BATCH = 32


def classes(frame: pl.DataFrame, assays: list[str]) -> Array:
    """For each assay, its inactive and its active rows."""
    counts = [[(frame[assay] == label).sum() for label in (0, 1)] for assay in assays]
    return np.array(counts, np.int64).reshape(-1, 2)


def _labelled(frame: pl.DataFrame, assays: list[str]) -> pl.DataFrame:
    return frame.filter(pl.any_horizontal(False, *(exactly(a).is_not_null() for a in assays)))


class AssayCount(Count):
    """Leaves `shared` and `reported` by target, and `mean_reported` for the mean over silos.

    The first sum counts the holders of each target. Only for those with enough holders does the
    second ask whether a class is small, and a silo counts no further than `min_cell` for it.
    """

    reveals = (
        "how many silos hold labels, in all and for each of the study's targets; the number of "
        "rows used, dropped and changed since the last run; and whether a target has a small class"
    )

    def __init__(self, method: "Multitask") -> None:
        super().__init__(method, refuse=False)
        self.method = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        method, frames = self.method, (rows.train, rows.test)
        for frame in frames:
            method.molecules(frame)  # an unreadable SMILES ends the run before any sum
        assays = method.assays(rows.private)
        train, test = (_labelled(frame, assays) for frame in frames)
        dropped = rows.dropped + rows.train.height - train.height
        used = replace(rows, train=train, test=test, dropped=dropped)
        given, _ = super().contribute(state, used, local)

        counts = np.array([classes(frame, assays) for frame in frames])  # split, assay, class
        offered = np.array([target not in rows.private for target in method.targets], bool)
        named = counts[:, : len(offered)] * offered[:, None]
        if state["step"] == 0:
            given["holders"] = named.any(axis=2).astype(np.int64)
            given["scorers"] = (counts.min(axis=2) >= MIN_CLASS).any(axis=1).astype(np.int64)
        else:
            capped = np.minimum(named, max(self.agreed.min_cell, 1))
            given["classes"] = capped * state["widely_held"][:, :, None]
        return given, local | method.enrolment(rows)

    def _enough(self, holders: Array) -> Array:
        """Whether every sum has `min_silos` of these holders, whoever is missing from it."""
        absent = self.agreed.silos - self.agreed.fewest(self.sample_share)
        return np.asarray(holders - absent >= self.agreed.min_silos)

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        first = state["step"] == 0
        if first and total["without_rows"] == total["silos"]:
            raise CosiloError(
                "No silo has a labelled molecule for this study. Name the assays in [model] "
                "targets, or as `private` in each silo's file, and check any [where] filter."
            )
        state = super().advance(state, total)
        return state | (self._holders(state, total) if first else self._classes(state, total))

    def _holders(self, state: Arrays, total: Arrays) -> Arrays:
        for target, holders in zip(self.method.targets, total["holders"][0], strict=True):
            if holders == 0 and 1 < self.agreed.silos == total["silos"]:
                raise CosiloError(
                    f"No silo offers labels for {target!r}. "
                    "Check its spelling, or take it out of targets."
                )
        widely_held = self._enough(total["holders"])
        widely_held[1] &= widely_held[0] & has_test(state, self.agreed)
        return {"widely_held": widely_held, "_scorers": self._enough(total["scorers"])}

    def _classes(self, state: Arrays, total: Arrays) -> Arrays:
        shared, tested = total["classes"].min(axis=2) >= max(self.agreed.min_cell, 1)
        tested &= shared
        mean, tested_mean = state["_scorers"]
        # One mask serves both splits, since `score` is not told which it has.
        with_test = has_test(state, self.agreed) and bool(tested.any() or tested_mean)
        return {
            "shared": shared,
            "reported": tested if with_test else shared,
            "mean_reported": np.array(mean and (tested_mean or not with_test)),
            "test_allowed": np.array(with_test),
        }


class AssayEvaluate(Evaluate):
    """First fits each silo's own heads to the final trunk, which they have not yet seen."""

    def __init__(self, method: "Multitask") -> None:
        super().__init__(method)
        self.learner = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        problem = self.learner.problem(state, rows, local)
        rng = rows.rng(self.learner.training.seed, 0)
        for _ in range(_HEAD_EPOCHS if problem.private() else 0):
            for batch in np.array_split(
                rng.permutation(problem.size), problem.size // _HEAD_BATCH + 1
            ):
                problem.gradient(state["weights"], batch)
        local = local | problem.private() | self.learner.enrolment(rows)
        return super().contribute(state, rows, local)


class AssayCompare(Compare):
    """Scores both models on the same shared heads, since a champion's own heads are not at hand."""

    def __init__(self, method: "Multitask") -> None:
        super().__init__(method)
        self.learner = method

    def finished(self, state: Arrays) -> bool:
        if super().finished(state):
            return True
        assert self.method.champion is not None
        same = self.method.champion[0].columns() == self.method.columns()
        return not (same and type(self.method.champion[0]) is type(self.method))

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        if state["step"] == 0:
            return super().contribute(state, rows, local)
        assert self.method.champion is not None
        champion, arrays = self.method.champion
        # Today's counts decide what may be summed, not those of the champion's run.
        cleared = {
            "reported": state["reported"] & arrays["shared"],
            "mean_reported": np.array(False),
        }
        enrolment = self.learner.enrolment(rows)
        new = self.method.score(seen_at_silo(self.method, state, enrolment) | cleared, rows.test)
        old = champion.score(seen_at_silo(champion, arrays, enrolment) | cleared, rows.test)
        return nested("new", new) | nested("old", old), local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        if state["step"] == 0:
            return super().advance(state, total)
        metric = self.method.compared_metric
        scores = [self.method.metrics(under(side, total)).get(metric) for side in ("new", "old")]
        return state if None in scores else state | {"_compared": np.array(scores)}
