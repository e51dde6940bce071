"""Features as a matrix of terms, the same at every silo and in the packaged model."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import polars as pl

from ...core.errors import CosiloError
from ...core.results import MISSING_LEVEL
from ..cells.columns import Column, without_text
from ..method import Array, Arrays, Method
from ..method.rules import coarsened

MAX_INTERACTION_TERMS = 2000


def spline_terms(values: Array, knots: Sequence[float]) -> list[Array]:
    """The curved terms of a restricted cubic spline, scaled as by R's `rms::rcs`.

    Harrell, "Regression Modeling Strategies" (2nd ed., 2015), section 2.4.5.
    """
    *inner, before, last = knots

    def cube(knot: float) -> Array:
        return np.asarray(np.maximum(values - knot, 0) ** 3 / (last - knots[0]) ** 2)

    near, far = cube(before) / (last - before), cube(last) / (last - before)
    terms = (cube(knot) - near * (last - knot) + far * (before - knot) for knot in inner)
    # Close knots could make a bump on one patient, too faint for the leverage test to tell from
    # rounding error. With 32 bits, such a bump is either lost in the rounding or plain to see.
    return [np.ldexp(np.rint(part * 2.0**32), power - 32) for part, power in map(np.frexp, terms)]


class Design:
    """A number is one term, and a category one term for each level but the first.

    A spline adds `age'`, `age''` and so on. An interaction adds the products of its features'
    terms, such as `age:sex=female`.
    """

    def __init__(
        self,
        method: Method,
        interactions: Sequence[Sequence[str]] = (),
        columns: list[Column] | None = None,
    ) -> None:
        self.columns = without_text(method.features() if columns is None else columns)
        self.features = method.analysis.features
        self._method = method
        if method.analysis.privacy and self.unplaced():
            raise CosiloError("With [privacy], knots are not placed from the rows. List them.")
        missing = {name: f.missing or method.default_missing for name, f in self.features.items()}
        self.imputed = [column for column in self.columns if missing[column.name] == "impute"]
        by_name = {column.name: column for column in self.columns}
        self.interactions = [[by_name[name] for name in names] for names in interactions]
        self.names = [name for column in self.columns for name in self.names_of(column)]
        for crossed in self.interactions:
            factors = [self.names_of(column) for column in crossed]
            if math.prod(map(len, factors)) > MAX_INTERACTION_TERMS:
                raise CosiloError(
                    f"The interaction of {crossed[0].name!r} and {crossed[1].name!r} has more "
                    f"than {MAX_INTERACTION_TERMS} terms. Merge levels, or leave it out."
                )
            self.names += [":".join(names) for names in product(*factors)]
        for name, count in Counter(self.names).items():
            if count > 1:
                raise CosiloError(f"Two terms would be named {name!r}. Rename a column or level.")

    def names_of(self, column: Column) -> list[str]:
        feature = self.features[column.name]
        names = [f"{column.name}={level}" for level in column.levels[1:]]
        if not column.levels:
            names += [column.name + "'" * i for i in range(max(1, feature.knot_count - 1))]
        if feature.missing == "level":
            names.append(f"{column.name}={MISSING_LEVEL}")
        return names

    def unplaced(self) -> dict[str, int]:
        """The number of knots of each spline whose knots are to be placed at quantiles."""
        knots = {column.name: self.features[column.name].knots for column in self.columns}
        return {name: count for name, count in knots.items() if isinstance(count, int)}

    def placed(self) -> Arrays:
        """The knots that the opening counts have placed, as the arrays that a model keeps."""
        return {f"knots.{n}": np.array(self._method.counts.knots[n]) for n in self.unplaced()}

    def knots(self, state: Arrays, name: str) -> Sequence[float]:
        return self.features[name].listed_knots or state[f"knots.{name}"].tolist()

    def known_terms(self, state: Arrays, column: Column, values: Array) -> Iterator[Array]:
        """One feature's terms, from its numbers or its levels' codes, none of which is missing."""
        for code in range(1, len(column.levels)):
            yield values == code
        if not column.levels:
            yield values
        if self.features[column.name].knots:
            yield from spline_terms(values, self.knots(state, column.name))

    def _terms_of(
        self, state: Arrays, column: Column, cells: pl.Series, fill: float
    ) -> Iterator[Array]:
        values = (cells.fill_null(fill) if cells.has_nulls() else cells).to_numpy()
        yield from self.known_terms(state, column, values)
        if self.features[column.name].missing == "level":
            yield cells.is_null().to_numpy()

    def terms(self, state: Arrays, frame: pl.DataFrame) -> Iterator[Array]:
        """Each term in the columns' own units, one at a time. They must not be written to."""
        frame = coarsened(frame, self.columns, state)
        fills = dict(zip((c.name for c in self.imputed), state.get("fill", ()), strict=True))

        def of(column: Column) -> Iterator[Array]:
            return self._terms_of(state, column, frame[column.name], fills.get(column.name, 0))

        for column in self.columns:
            yield from of(column)
        for columns in self.interactions:
            for factors in product(*map(of, columns)):
                yield np.prod(factors, axis=0, dtype=np.float64)

    def matrix(
        self, state: Arrays, frame: pl.DataFrame, dtype: type = np.float64, *, ones: bool = False
    ) -> Array:
        """The terms, less `center` and over `scale` if `state` has those.

        `ones` puts an intercept's column first.
        """
        center = state.get("center", np.zeros(len(self.names)))
        scale = state.get("scale", np.ones(len(self.names)))
        matrix: Array = np.empty((frame.height, ones + len(self.names)), dtype, order="F")
        matrix[:, : int(ones)] = 1
        centered = np.empty(frame.height)
        for i, term in enumerate(self.terms(state, frame)):
            np.subtract(term, center[i], out=centered)
            np.multiply(centered, 1 / scale[i], out=matrix[:, ones + i], casting="same_kind")
        return matrix
