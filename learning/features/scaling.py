"""Pooled statistics that prepare features: what to impute, and each term's mean and spread."""

from itertools import repeat

import numpy as np

from ...core.arrays import Array, Arrays
from ..method.sums import Phase, Rows
from .design import Design

# What these phases leave in the state, and a model must keep.
SCALING = ("fill", "center", "scale", "target_center", "target_scale")


def scaling(state: Arrays) -> Arrays:
    return {name: state[name] for name in SCALING if name in state}


class Impute(Phase):
    """Leaves `fill`: the mean of each imputed number, and the commonest level of a category."""

    name = "impute"
    reveals = "the sum and count of the known values of each imputed column"

    def __init__(self, design: Design, *, exact: bool = False) -> None:
        self.design, self.exact = design, exact

    def finished(self, state: Arrays) -> bool:
        return not self.design.imputed or "fill" in state

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        sums = {}
        for i, column in enumerate(self.design.imputed):
            known = rows.train[column.name].drop_nulls().to_numpy()
            if column.levels:
                sums[str(i)] = np.bincount(known, minlength=len(column.levels))
            else:
                sums[str(i)] = np.array([known.sum(), len(known)])
        return sums, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        fill = [
            sums.argmax() if column.levels else sums[0] / max(sums[1], 1)
            for i, column in enumerate(self.design.imputed)
            for sums in [total[str(i)]]
        ]
        return state | {"fill": np.array(fill, np.float64)}


class Scale(Phase):
    """Leaves `center` and `scale`, and the same for `target` if one is named.

    Squares are summed about the pooled mean, in a second sum, so a large offset costs no accuracy.
    Without `centered`, as for a model with no intercept, they are summed about zero.
    """

    name = "scale"
    steps = steps_per_round = 2
    reveals = "each term's sum and sum of squares"

    def __init__(
        self,
        design: Design,
        target: str | None = None,
        *,
        exact: bool = False,
        centered: bool = True,
    ) -> None:
        self.design, self.target, self.exact, self.centered = design, target, exact, centered

    def finished(self, state: Arrays) -> bool:
        return "scale" in state

    def contribute(self, state: Arrays, rows: Rows, local: Arrays) -> tuple[Arrays, Arrays]:
        def summed(values: Array, center: Array | None) -> float:
            if center is None:
                return float(values.sum())
            deviations = values - center
            return float(deviations @ deviations)

        centers = state["center"] if state["step"] else repeat(None)
        terms = map(summed, self.design.terms(state, rows.train), centers)
        sums = {"terms": np.fromiter(terms, np.float64), "rows": np.array(rows.train.height)}
        if self.target is not None:
            target = rows.train[self.target].to_numpy()
            sums["target"] = np.array(summed(target, state.get("target_center")))
        return sums, local

    def advance(self, state: Arrays, total: Arrays) -> Arrays:
        found = {}
        for name, prefix in (("terms", ""), ("target", "target_")):
            if name in total:
                mean = np.asarray(total[name] / total["rows"])
                if state["step"] == 0:
                    found[f"{prefix}center"] = mean if self.centered else np.zeros_like(mean)
                else:
                    varies = np.sqrt(mean) > 1e-13 * np.abs(state[f"{prefix}center"])
                    found[f"{prefix}scale"] = np.where(varies, np.sqrt(mean), 1.0)
        return state | found
