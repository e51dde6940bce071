"""What each incomplete feature is imputed from: the model's other terms, and its outcome.

Imputing must not flatten what the model looks for. So where a feature is in an interaction, the
other side's product with the outcome predicts it (Tilling and others, Journal of Clinical
Epidemiology, 2016). And a number with a spline or an interaction is drawn in two steps: first its
band, such as between two knots, and then its value.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, product
from typing import NamedTuple

import numpy as np
import polars as pl

from ..features.design import Design
from ..method import Array, Arrays, Method
from ..method.rules import Terms
from .outcome_terms import outcome_terms

_CUTS = (-1.2, -0.4, 0.4, 1.2)  # between the bands of a number without knots, in deviations
_FARTHEST = 30.0  # in deviations, which keeps the products of far values within the sums' range


class Factor(NamedTuple):
    """Some terms that go together: a feature's, its bands', the outcome's, or the others."""

    name: str
    is_band: bool = False


_OUTCOME, _OTHERS = Factor("\0outcome"), Factor("\0others")


class Equation(NamedTuple):
    """Linear for a number. For levels it is logistic, of one level against all later ones."""

    factor: Factor
    level: int | None
    predictors: Array  # columns of the matrix


class Predictors:
    """The terms of a method and of its parts, such as a propensity model."""

    def __init__(self, method: Method) -> None:
        parts = method.with_parts()
        features = {column.name: column for part in parts[::-1] for column in part.features()}
        self.design = Design(method, columns=list(features.values()))
        others = [column for column in method.columns() if column.name not in features]
        self._own = sorted(outcome_terms(others, method.options), key=lambda t: not t.is_outcome)
        rules = (rule for part in parts for rule in part.rules() if isinstance(rule, Terms))
        self.interactions = [[c.name for c in them] for r in rules for them in r.interactions]
        outcomes = sum(term.is_outcome for term in self._own)
        self.widths = {Factor(c.name): len(self.design.names_of(c)) for c in self.design.columns}
        self.widths |= {_OUTCOME: outcomes, _OTHERS: len(self._own) - outcomes}

    def terms(self, state: Arrays, frame: pl.DataFrame) -> Iterator[Array]:
        """The values of every term, in the order of `widths`."""
        yield from self.design.terms(state, frame)
        yield from (term.values(frame) for term in self._own)

    def are_levels(self, two_valued: Array) -> Array:
        """For each of `terms`, whether it is only ever 0 or 1."""
        columns = zip(self.design.columns, two_valued, strict=True)
        own = [flag or bool(c.levels) for c, flag in columns for _ in self.design.names_of(c)]
        return np.array(own + [term.is_level for term in self._own], bool)


class PredictorMatrix:
    """The columns of one matrix that serves all the equations. `state` says which are `drawn`."""

    def __init__(self, predictors: Predictors, state: Arrays) -> None:
        self._predictors, self._state, design = predictors, state, predictors.design
        self.columns = {column.name: column for column in design.columns}
        flags = dict(zip(self.columns, state["two_valued"], strict=True))
        self.levels: dict[Factor, int] = {}  # of each that is drawn, in turn; 0 for a number
        widths = dict(predictors.widths)
        # Each block is a product of factors, and predicts these others, or else all.
        blocks: dict[frozenset[Factor], set[Factor] | None] = {frozenset(): None}
        blocks |= {frozenset([factor]): None for factor in widths}
        blocks |= {frozenset(map(Factor, names)): None for names in predictors.interactions}
        for column in compress(design.imputed, state["drawn"]):
            own, band = Factor(name := column.name), Factor(name, is_band=True)
            crossed = [names for names in predictors.interactions if name in names]
            knots = design.features[name].knot_count
            levels = len(column.levels) or 2 * bool(flags[name] and not knots)
            if cuts := knots or len(_CUTS) * bool(crossed and not levels):
                self.levels[band], widths[band] = cuts + 1, cuts
                blocks[frozenset([band])], blocks[frozenset([band, _OUTCOME])] = {own}, {own}
            self.levels[own] = levels
            for names in crossed:
                rest = frozenset(map(Factor, names)) - {own}
                for block in (rest, rest | {_OUTCOME}):
                    if (served := blocks.setdefault(block, set())) is not None:
                        served |= {own, band}
        self._places: dict[frozenset[Factor], range] = {}
        self.size = 0
        for block in blocks:
            width = math.prod(widths[factor] for factor in block)
            self._places[block], self.size = range(self.size, self.size + width), self.size + width
        self.equations: list[Equation] = []
        for factor, levels in self.levels.items():
            serving = (block for block, served in blocks.items() if factor in (served or [factor]))
            kept = [self._places[block] for block in serving if Factor(factor.name) not in block]
            places = np.array([place for places in kept for place in places])
            codes: Sequence[int | None] = range(levels - 1) if levels else [None]
            self.equations += [Equation(factor, level, places) for level in codes]

    def _of(self, factor: Factor) -> range:
        return self._places[frozenset([factor])]

    def units(self, factor: Factor) -> tuple[float, float]:
        """A number's center and scale."""
        place = self._of(factor).start - 1
        return float(self._state["center"][place]), float(self._state["scale"][place])

    def recorded(self, factor: Factor, frame: pl.DataFrame) -> Array:
        """A feature's numbers or codes, or its bands' codes. Those that are missing are NaN."""
        values = frame[factor.name].cast(pl.Float64).to_numpy()
        if not factor.is_band:
            return values
        design, (center, scale) = self._predictors.design, self.units(Factor(factor.name))
        cuts: Sequence[float] = [center + scale * cut for cut in _CUTS]
        if design.features[factor.name].knots:
            cuts = design.knots(self._state, factor.name)
        return np.where(np.isnan(values), np.nan, np.searchsorted(cuts, values))

    def _scaled(self, term: Array, place: int) -> Array:
        center, scale = self._state["center"][place - 1], self._state["scale"][place - 1]
        return np.asarray(np.clip((term - center) / scale, -_FARTHEST, _FARTHEST))

    def _multiply(self, x: Array, rows: Array | slice, blocks: list[frozenset[Factor]]) -> None:
        for block in (block for block in blocks if len(block) > 1):
            terms = product(*map(self._of, sorted(block)))
            for place, factors in zip(self._places[block], terms, strict=True):
                x[rows, place] = math.prod(x[rows, factor] for factor in factors)

    def matrix(self, frame: pl.DataFrame) -> Array:
        """The predictors, with the pooled mean or commonest level in place of a missing value."""
        x = np.ones((frame.height, self.size), order="F")
        for place, term in enumerate(self._predictors.terms(self._state, frame), 1):
            x[:, place] = self._scaled(term, place)
        for band in (factor for factor in self.levels if factor.is_band):
            self.put(x, band, slice(None), self.recorded(band, frame))
        self._multiply(x, slice(None), list(self._places))
        return x

    def put(self, x: Array, factor: Factor, rows: Array | slice, values: Array) -> None:
        """Gives some rows of the matrix other values, as `recorded` has them."""
        if factor.is_band:
            for code, place in enumerate(self._of(factor), 1):
                x[rows, place] = values == code
        else:
            design, column = self._predictors.design, self.columns[factor.name]
            terms = design.known_terms(self._state, column, values)
            for place, term in zip(self._of(factor), terms, strict=True):
                x[rows, place] = self._scaled(term, place)
        self._multiply(x, rows, [block for block in self._places if factor in block])
