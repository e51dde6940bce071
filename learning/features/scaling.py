"""Pooled statistics that prepare features: what to impute, and each term's mean and spread."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from ...core.arrays import NO_ARRAYS, Array, Arrays
from ..method import Rows, Sum, Sums
from ..method.rules import coarsened
from .design import Design
from .moments import Moments

# The arrays that a model keeps of them.
SCALING = ("knots", "fill", "center", "scale", "target_center", "target_scale")


def scaling_key(owner: object, model: Arrays) -> Hashable:
    """The key under which a silo remembers what `owner` made of its rows on this model's scale."""
    kept = (*SCALING, "weighting.weights")  # a propensity model's coefficients
    return owner, *(model[name].tobytes() for name in kept if name in model)


def target_scaling(center: float, deviation: float) -> Arrays:
    return {"target_center": np.array(center), "target_scale": np.array(deviation or 1.0)}


@dataclass(frozen=True)
class Completed(Rows):
    """One imputation's rows. The scaling is that of the `recorded` ones, so that all share it."""

    recorded: pl.DataFrame = field(default_factory=pl.DataFrame)


def _recorded(rows: Rows) -> pl.DataFrame:
    return rows.recorded if isinstance(rows, Completed) else rows.train


class Scaling:
    """`fill` is the mean of each imputed number, or the commonest level of a category."""

    def __init__(
        self, design: Design, target: str | None, *, exact: bool, scaled: bool = True
    ) -> None:
        self.design, self.target, self.scaled = design, target, scaled
        known = "the sum and count of the known values of each imputed column"
        self.impute = Sum(self._known, known, name="impute", exact=exact)
        self.moments = Moments(self._terms, "each term", "scale", exact)
        self.sums = [self.impute, self.moments.sum] if scaled else [self.impute]

    def _known(self, shown: Arrays, rows: Rows) -> Arrays:
        frame, sums = coarsened(_recorded(rows), self.design.columns, shown), {}
        for i, column in enumerate(self.design.imputed):
            known = frame[column.name].drop_nulls().to_numpy()
            if column.levels:
                sums[str(i)] = np.bincount(known, minlength=len(column.levels))
            else:
                sums[str(i)] = np.array([known.sum(), len(known)])
        return sums

    def _terms(self, shown: Arrays, rows: Rows) -> Iterator[Array]:
        yield from self.design.terms(shown, _recorded(rows))
        if self.target is not None:
            yield rows.train[self.target].to_numpy()

    def run(self, model: Arrays = NO_ARRAYS, *, centered: bool = True) -> Sums[Arrays]:
        """The model, with those of `SCALING` that it lacks. A warm start's has them all."""
        model = self.design.placed() | model
        if self.design.imputed and "fill" not in model:
            total = yield from self.impute(model)
            fill = [
                sums.argmax() if column.levels else sums[0] / max(sums[1], 1)
                for i, column in enumerate(self.design.imputed)
                for sums in [total[str(i)]]
            ]
            model = model | {"fill": np.array(fill, np.float64)}
        if not self.scaled or "scale" in model:
            return model
        center, deviations = yield from self.moments.run(model, centered=centered)
        scale, terms = np.where(deviations > 0, deviations, 1.0), len(self.design.names)
        target = {} if self.target is None else target_scaling(center[-1], scale[-1])
        return model | {"center": center[:terms], "scale": scale[:terms]} | target
