"""Which feature is the treatment, and in which subgroups its effect is wanted."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from ....core.errors import CosiloError
from ....core.results import MISSING_LEVEL
from ....core.settings import suggestion
from ...cells.columns import EVERY_ROW, Column, evaluated, exactly
from ...features.design import Design
from ...method import Array
from ...method.rules import Counts
from .options import RegressionOptions

MOST_LEVELS = 20


def _levels(column: Column) -> tuple[str, ...]:
    return column.levels or ("0", "1")


def _named(design: Design, key: str, name: str) -> Column:
    columns = {column.name: column for column in design.columns}
    if name not in columns:
        raise CosiloError(f"{key}: {name!r} is not in [features]; {suggestion(name, columns)}")
    feature = design.features[name]
    if feature.knots or not 2 <= len(_levels(columns[name])) <= MOST_LEVELS:
        raise CosiloError(f"{key}: {name!r} needs 2 to {MOST_LEVELS} levels. List them.")
    if key == "treatment" and feature.missing == "level":
        raise CosiloError(f'{key}: {name!r} must be known for each row. Set missing = "drop".')
    return columns[name]


@dataclass(frozen=True)
class Treatment:
    design: Design
    column: Column
    subgroups: list[Column]

    @classmethod
    def of(cls, design: Design, options: RegressionOptions) -> Self | None:
        treatment, names = options.treatment, options.subgroups
        if treatment is None:
            if names:
                raise CosiloError("subgroups are for a treatment's effect. Set treatment too.")
            return None
        if len({treatment, *names}) <= len(names):
            raise CosiloError("subgroups: list each feature once, and leave the treatment out.")
        subgroups = [_named(design, "subgroups", name) for name in names]
        return cls(design, _named(design, "treatment", treatment), subgroups)

    def check(self, counts: Counts) -> None:
        for column in (self.column, *self.subgroups):
            if not column.levels:
                counts.require_two_values(column.name)

    def _new(self, wanted: list[list[Column]]) -> list[list[Column]]:
        """Those of these interactions that the model lacks, each once."""
        by_names = {frozenset(c.name for c in columns): columns for columns in wanted}
        for columns in self.design.interactions:
            by_names.pop(frozenset(c.name for c in columns), None)
        return [columns for names, columns in by_names.items() if 1 < len(names) == len(columns)]

    def interactions_with(self, feature: str) -> tuple[tuple[str, ...], ...]:
        """The model's interactions, and that of the treatment with this feature of `subgroups`."""
        more = self._new([[self.column, c] for c in self.subgroups if c.name == feature])
        return tuple(tuple(c.name for c in them) for them in (*self.design.interactions, *more))

    def crossed(self) -> list[list[Column]]:
        """The subgroups' products with the treatment, and with what modifies its effect."""
        modifying = (them for them in self.design.interactions if self.column in them)
        others = [[self.column], *([c for c in them if c != self.column] for them in modifying)]
        return self._new([[*them, column] for column in self.subgroups for them in others])

    @property
    def terms(self) -> list[str]:
        return self.design.names_of(self.column)

    def arms(self, frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """The rows as if all had each treatment."""
        name = self.column.name
        for code in range(len(_levels(self.column))):
            yield frame.with_columns(pl.lit(code, frame.schema[name]).alias(name))

    def groups(self, feature: str | None) -> dict[str | None, pl.Expr]:
        """The rows of each of a feature's levels; or all rows, under no name."""
        if feature is None:
            return {None: EVERY_ROW}
        (column,) = (column for column in self.design.columns if column.name == feature)
        rows = {level: exactly(feature).eq_missing(i) for i, level in enumerate(_levels(column))}
        if self.design.features[feature].missing == "level":
            rows[MISSING_LEVEL] = exactly(feature).is_null()
        return {f"{feature}={level}": members for level, members in rows.items()}

    def members(self, feature: str | None, frame: pl.DataFrame) -> Array:
        """A row of 0 and 1 for each of `groups`."""
        groups = self.groups(feature).values()
        return np.array([evaluated(rows, frame) for rows in groups], np.float64)
