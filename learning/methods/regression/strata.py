"""The strata of a Cox model within one silo, and its rows in their order."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ....core.settings import suggestion
from ...cells.columns import Column, Feature, evaluated, exactly
from ...features.ties import tied
from ...method import Array
from ...method.rules import Group
from .risk_sets import RiskSets, latest_first

MAX_STRATA = 200


class FollowUp(NamedTuple):
    """A frame's rows by stratum, and within one in the order of `latest_first`."""

    order: Array
    spans: list[slice]  # of that order, one for each stratum
    time: Array
    event: Array
    entry: Array | None

    def of(self, span: slice) -> tuple[Array, Array, Array | None]:
        return self.time[span], self.event[span], None if self.entry is None else self.entry[span]

    def sets(self, efron: bool) -> list[RiskSets]:
        return [RiskSets(t, event, efron, entry) for t, event, entry in map(self.of, self.spans)]


class Stratification:
    """Each combination of these features' levels is a stratum. Without any, there is one."""

    def __init__(self, features: Mapping[str, Feature], names: Sequence[str]) -> None:
        for name in names:
            if name not in features:
                hint = suggestion(name, features)
                raise CosiloError(f"strata: {name!r} is not in [features]; add it there, or {hint}")
            if len(features[name].levels) < 2:
                raise CosiloError(
                    f"strata: {name!r} must list two or more levels in [features], such as [0, 1]."
                )
        self.columns = [Column(n, "level", features[n].levels, features[n].merge) for n in names]
        levels = [[f"{c.name}={level}" for level in c.levels] for c in self.columns]
        if math.prod(map(len, levels)) > MAX_STRATA:
            raise CosiloError(
                f"strata: the limit is {MAX_STRATA} combinations of levels. Merge some, or leave "
                "a column out."
            )
        self.labels = [", ".join(cell) or "overall" for cell in product(*levels)]
        self._code = pl.repeat(0, pl.len())
        for column in self.columns:
            self._code = self._code * len(column.levels) + exactly(column.name)

    def codes(self, frame: pl.DataFrame) -> Array:
        """Each row's place among the `labels`."""
        return evaluated(self._code, frame)

    def groups(self) -> list[Group]:
        """A rule for each stratum. Those of a single column are its levels, and need none."""
        labels = enumerate(self.labels if len(self.columns) > 1 else ())
        return [Group(f"The stratum {label!r}", self._code == code) for code, label in labels]

    def sorted(self, frame: pl.DataFrame, time: str, event: pl.Expr, entry: str | None) -> FollowUp:
        times, events = frame[time].to_numpy(), evaluated(event, frame)
        if entry is None:
            times, starts = tied(times), None
        else:
            times, starts = np.split(tied(np.append(times, frame[entry].to_numpy())), 2)
            starts = np.minimum(starts, np.nextafter(times, -np.inf))  # tying must not empty a row
        order, ends = latest_first(times, events), [0, frame.height]
        if self.columns:
            codes = self.codes(frame)
            order = order[np.argsort(codes[order], kind="stable")]
            ends = np.searchsorted(codes[order], np.arange(len(self.labels) + 1)).tolist()
        spans = [slice(*both) for both in pairwise(ends)]
        starts = None if starts is None else starts[order]
        return FollowUp(order, spans, times[order], events[order], starts)
