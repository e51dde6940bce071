"""`Count` for trees and networks, which keep incomplete rows and may not know their classes."""

from dataclasses import replace

import numpy as np

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ..method.sums import Rows
from ..training.supervised import Supervised
from .counts import Count


class Census(Count):
    """Also leaves `usable`, by feature, and `classes` where the study does not list them."""

    reveals = f"{Count.reveals}, and how many silos have values of each feature"

    def __init__(self, method: Supervised, *, exact: bool = False) -> None:
        super().__init__(method, exact=exact)
        self.method = method

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        if state["step"] > 0:
            shown = replace(rows, train=self.method.blanked(state, rows.train))
            return super().contribute(state, shown, local)
        given, local = super().contribute(state, rows, local)
        known = np.array([rows.train[c.name].count() for c in self.method.features()], np.int64)
        capped = {"holders": np.minimum(known, 1), "known": np.minimum(known, self.agreed.min_cell)}
        return given | capped, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        state, agreed = super().advance(state, total), self.agreed
        if state["step"] > 0:
            return state if self.method.task == "regression" else self._with_classes(state)
        usable = (total["holders"] >= agreed.min_silos) & (total["known"] >= agreed.min_cell)
        if not usable.any():
            raise CosiloError(
                f"No feature has values in {agreed.min_silos} silos (min_silos) and "
                f"{agreed.min_cell} rows (min_cell). Add silos, or choose features that they share."
            )
        return state | {"usable": usable}

    def _with_classes(self, state: Arrays) -> Arrays:
        method, counts = self.method, self.counts(state)
        cells = [f"Level {name!r}" for name in method.classes] or ["Value 0", "Value 1"]
        found = np.flatnonzero([counts[f"{cell} of {method.target!r}"] for cell in cells])
        if len(found) < 2:
            raise CosiloError(
                f"All training rows have the same {method.target!r}, so there is nothing to "
                "learn. Check positive, and the study's [where] filter."
            )
        if not method.finds_classes:
            return state
        if not np.isin(found, state.get("classes", found)).all():
            raise CosiloError(
                "The target has a class that the warm start lacks. Remove warm_start."
            )
        return {"classes": found} | state
