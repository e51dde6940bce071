"""Which assays may have a shared head, and which a pooled score.

The first sum counts the holders of each target. Only for those with enough holders does the second
ask whether a class is small, and a silo counts no further than `min_cell` for it. The exact values
of a measured assay stand for both of its classes.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from ...core.errors import CosiloError
from ..cells.censored import sides_and_values
from ..method import Array, Arrays, Method, Rows, Sum, Sums

MIN_CLASS = 5  # actives, and inactives, without which a silo takes no score of an assay


def classes(cells: pl.Series) -> list[int]:
    """The sizes of an assay's two classes. A measured one's exact values stand for both."""
    if cells.dtype != pl.String:
        return [int((cells == label).sum()) for label in (0, 1)]
    return [int((sides_and_values(cells.drop_nulls())[0] == 0).sum())] * 2


class Assays:
    """A silo's `private` assays count only towards the mean over silos."""

    def __init__(self, method: Method, targets: list[str]) -> None:
        self.method, self.agreed, self.targets = method, method.agreed, targets
        opening = partial(Sum, name="count", exact=False, opening=True)
        self.sums = [
            opening(self._holders, "how many silos hold labels for each of the study's targets"),
            opening(self._capped, "whether a target has a small class"),
        ]

    def _classes(self, rows: Rows, assays: Sequence[str]) -> Array:
        """The number of rows by split, assay and class."""
        counts = [classes(frame[assay]) for frame in (rows.train, rows.test) for assay in assays]
        return np.array(counts, np.int64).reshape(2, len(assays), 2)

    def _offered(self, rows: Rows) -> Array:
        offered = np.array([target not in rows.private for target in self.targets], bool)
        return np.asarray(self._classes(rows, self.targets) * offered[:, None])

    def _holders(self, shown: Arrays, rows: Rows) -> Arrays:
        assays = [*self.targets, *rows.private]
        scorable = self._classes(rows, assays).min(axis=2) >= MIN_CLASS
        ranked = scorable & np.array([rows.train[name].dtype != pl.String for name in assays], bool)
        scorers = np.array([ranked.any(axis=1), scorable.any(axis=1)]).T
        flags = {"holders": self._offered(rows).any(axis=2), "scorers": scorers}
        return {name: np.asarray(flag, np.int64) for name, flag in flags.items()}

    def _capped(self, shown: Arrays, rows: Rows) -> Arrays:
        capped = np.minimum(self._offered(rows), self.agreed.fewest_patients)
        return {"classes": capped * shown["widely_held"][:, :, None]}

    def run(self) -> Sums[Arrays]:
        """`shared` and `reported` by target, and `mean_reported` for silos' mean AUROC and loss."""
        method, agreed, total = self.method, self.agreed, (yield from self.sums[0]())
        for target, holders in zip(self.targets, total["holders"][0], strict=True):
            if holders == 0 and 1 < agreed.silos == total.silos:
                raise CosiloError(
                    f"No silo offers labels for {target!r}, unless they are bounds. "
                    "Check its spelling, or take it out of targets."
                )
        # Every sum must have `min_silos` holders, whoever is missing from it.
        needed = agreed.min_silos + agreed.silos - agreed.fewest(method.training.sample)
        widely_held, (mean, tested_mean) = total["holders"] >= needed, total["scorers"] >= needed
        widely_held[1] &= widely_held[0]
        total = yield from self.sums[1]({"widely_held": widely_held})
        shared, tested = total["classes"].min(axis=2) >= agreed.fewest_patients
        tested &= shared
        # One mask serves both splits, since `score` is not told which it has.
        with_test = bool(tested.any() or tested_mean.any())
        method.counts = replace(method.counts, test_allowed=with_test)
        return {
            "shared": shared,
            "reported": tested if with_test else shared,
            "mean_reported": mean & (tested_mean | (not with_test)),
        }
