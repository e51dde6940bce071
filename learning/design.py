"""Features as a matrix of terms, the same at every silo and in the packaged model."""

import numpy as np
import polars as pl

from ..privacy.errors import CosiloError
from .columns import MISSING_LEVEL, Column
from .method import Method
from .phase import Array, Arrays


class Design:
    """A number is one term, and a category one term for each level but the first."""

    def __init__(self, method: Method) -> None:
        self.columns = method.features()
        self.features = method.analysis.features
        for column in self.columns:
            if column.kind == "text":
                raise CosiloError(f"Feature {column.name!r} must be a number or list its levels.")
        self.imputed = [c for c in self.columns if self.features[c.name].missing == "impute"]
        self.names = [name for column in self.columns for name in self._names(column)]

    def _names(self, column: Column) -> list[str]:
        names = [f"{column.name}={level}" for level in column.levels[1:]]
        if not column.levels:
            names.append(column.name)
        if self.features[column.name].missing == "level":
            names.append(f"{column.name}={MISSING_LEVEL}")
        return names

    def _terms(self, column: Column, cells: pl.Series, fill: float) -> list[Array]:
        values = cells.fill_null(fill).to_numpy()
        terms = [values == code for code in range(1, len(column.levels))]
        if not column.levels:
            terms.append(values)
        if self.features[column.name].missing == "level":
            terms.append(cells.is_null().to_numpy())
        return terms

    def matrix(self, state: Arrays, frame: pl.DataFrame, dtype: type = np.float64) -> Array:
        """The terms, less `center` and over `scale` once `Scale` has put those in the state."""
        fills = dict(zip((c.name for c in self.imputed), state.get("fill", ()), strict=True))
        center = state.get("center", np.zeros(len(self.names)))
        scale = state.get("scale", np.ones(len(self.names)))
        matrix: Array = np.empty((frame.height, len(self.names)), dtype, order="F")
        terms = (
            term
            for column in self.columns
            for term in self._terms(column, frame[column.name], fills.get(column.name, 0))
        )
        for i, term in enumerate(terms):
            np.divide(term - center[i], scale[i], out=matrix[:, i], casting="same_kind")
        return matrix
