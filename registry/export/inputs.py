"""A model's features as the inputs of a graph, and its terms as `Design` makes them."""

from functools import reduce
from itertools import product

import numpy as np
import polars as pl

from ...core.arrays import Array, Arrays
from ...learning.cells.columns import Column
from ...learning.features.design import Design
from ...learning.method.rules import coarsened
from ...learning.model import Model
from ...learning.noisy.predictor import PrivatePredictor
from .graph import DOUBLE, ML, STRING, Graph


def _codes(column: Column) -> pl.Series:
    """The code of each level, and last that of a missing value."""
    return pl.Series(column.name, [*range(len(column.levels)), None], pl.Int32)


class Inputs:
    """A number is NaN where it is missing, and a level the empty string."""

    def __init__(self, graph: Graph, model: Model) -> None:
        self._graph, self._model = graph, model
        self.values: dict[str, str] = {}  # numbers, and places among a column's `_codes`
        self._faults: list[str] = []
        for column in (column for column in model.method.columns() if not column.outcome):
            self.values[column.name] = (self._level if column.levels else self._number)(column)

    def _number(self, column: Column) -> str:
        value = self._graph.input(column.name, DOUBLE)
        if column.required:
            self._faults.append(self._graph("IsNaN", value))
        return value

    def _level(self, column: Column) -> str:
        op, count = self._graph, len(column.levels)
        places = {level: place for place, level in enumerate(column.levels)}
        places |= {old: places[new] for new, olds in column.merge.items() for old in olds}
        places |= {} if column.required else {"": count}
        known = {"keys_strings": [*places], "values_int64s": [*places.values()]}
        place = op(
            "LabelEncoder", op.input(column.name, STRING), domain=ML, default_int64=-1, **known
        )
        self._faults.append(op("Less", place, 0))
        return place

    def masked(self, value: str, instead: object = np.nan) -> str:
        """The value, or `instead` where a row lacks a required feature or has an unknown level."""
        if not self._faults:
            return value
        faulty = reduce(lambda a, b: self._graph("Or", a, b), self._faults)
        return self._graph("Where", faulty, instead, value)

    def merged_codes(self, columns: list[Column], column: Column) -> Array:
        """What each of a column's `_codes` counts as; NaN for missing."""
        frame = self._frame(columns, column)
        return (
            coarsened(frame, columns, self._model.arrays)[column.name].cast(pl.Float64).to_numpy()
        )

    def _frame(self, columns: list[Column], varied: Column) -> pl.DataFrame:
        """Every code of one column, beside others that are missing."""
        blank = (pl.lit(None, pl.Int32 if c.levels else pl.Float64).alias(c.name) for c in columns)
        return (codes := _codes(varied)).to_frame().with_columns(blank).with_columns(codes)

    def _bounded(self, column: Column) -> str:
        method, value = self._model.method, self.values[column.name]
        if not isinstance(method, PrivatePredictor):
            return value
        ends = pl.DataFrame({c.name: [-np.inf, np.inf] for c in method.design.columns})
        low, high = method.as_trained(self._model.arrays, ends)[column.name]
        op = self._graph
        return op(
            "Where", op("Less", value, low), low, op("Where", op("Less", high, value), high, value)
        )

    def _spline(self, value: str, knots: Array) -> str:
        """The terms of a restricted cubic spline, as `spline_terms` makes them."""
        op, (*inner, before, last) = self._graph, knots
        shares = np.array([np.array(inner) - last, before - np.array(inner)]) / (last - before)
        mixing = np.vstack([np.eye(len(inner)), shares]) / (last - knots[0]) ** 2
        return op("MatMul", op("Pow", op("Relu", op("Sub", value, knots)), 3.0), mixing)

    def _terms_of(self, design: Design, column: Column, first: int) -> str:
        """The terms of one column. `first` is the place of its first among all terms."""
        op, state, feature = self._graph, self._model.arrays, design.features[column.name]
        frame, width = self._frame(design.columns, column), len(design.names_of(column))
        unscaled: Arrays = {n: a for n, a in state.items() if n not in ("center", "scale")}
        table = design.matrix(unscaled, frame)[:, first : first + width]
        if column.levels:
            return op("Gather", table, self.values[column.name])
        value = op.column(self._bounded(column))
        parts = [value]
        if feature.knots:
            parts.append(self._spline(value, np.array(design.knots(state, column.name), float)))
        if feature.missing == "level":
            parts.append(op("Mul", value, 0.0))
        missing = op("IsNaN", value)
        if "usable" in state and not state["usable"][design.columns.index(column)]:
            missing = op("Or", missing, True)
        return op("Where", missing, table[-1], op("Concat", *parts, axis=1))

    def terms(self, design: Design) -> str:
        """A matrix of the scaled terms."""
        op, state, blocks, first = self._graph, self._model.arrays, {}, 0
        for column in design.columns:
            blocks[column.name] = self._terms_of(design, column, first)
            first += len(design.names_of(column))
        parts = [*blocks.values()]
        for columns in design.interactions:
            places = np.array([*product(*(range(len(design.names_of(c))) for c in columns))]).T
            each = zip(columns, places, strict=True)
            factors = (op("Gather", blocks[c.name], own, axis=1) for c, own in each)
            parts.append(reduce(lambda a, b: op("Mul", a, b), factors))
        centered = op("Sub", op("Concat", *parts, axis=1), state.get("center", 0.0))
        return op("Div", centered, state.get("scale", 1.0))
