"""At a silo: the values that each imputation has drawn so far. They never leave it.

They follow from the parameters of all cycles so far, and from the silo's secret. So they are kept
in memory alone, and drawn again after a restart.
"""

import zlib
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import polars as pl

from ...core.arrays import under
from ..cells.columns import UNIT
from ..features.products import gram, upper
from ..method import Array, Arrays, Rows
from .predictors import Equation, Factor, PredictorMatrix
from .residuals import FEWEST_DONORS, local_residuals

PAST = "past"  # by equation, cycle and imputation: coefficients, and then the `EXTRAS`
EXTRAS = 3  # the errors' deviation, its ratio to the residuals', and their likeness in a patient
HESSIAN_UNIT = 2.0**-20  # Hessians only steer the steps, and go as whole numbers of this
_SITE_PRECISION = 1.0  # of a silo's own intercept, which is zero where it has no known value
_SITE_STEPS = 30


def _derivatives(equation: Equation, eta: Array, y: Array) -> tuple[Array, Array]:
    """Each row's slope and curvature. A floor on the latter keeps a step under four logits."""
    if equation.level is None:
        return eta - y, np.ones(len(y))
    means = 1 / (1 + np.exp(-eta))
    return means - y, np.maximum(means * (1 - means), np.abs(means - y) / 4)


class Chains:
    """One chain of draws an imputation. With `has_sites`, equations have a silo's intercept."""

    def __init__(self, layout: PredictorMatrix, rows: Rows, count: int, has_sites: bool) -> None:
        self._layout, self._has_sites = layout, has_sites
        self._seed = [zlib.crc32(rows.silo.encode()), *rows.secret]
        patients, self._units = np.unique(rows.train[UNIT].to_numpy(), return_inverse=True)
        self._patients, self._x = len(patients), layout.matrix(rows.train)
        recorded = {factor: layout.recorded(factor, rows.train) for factor in layout.levels}
        drawn = rows.may_be_drawn()
        self._missing = {f: np.flatnonzero(np.isnan(own) & drawn) for f, own in recorded.items()}
        self._targets = [self._target(each, recorded[each.factor]) for each in layout.equations]
        self._drawn: list[dict[Factor, Array]] = [{} for _ in range(count)]
        self.past = [
            np.zeros((0, count, len(each.predictors) + EXTRAS)) for each in layout.equations
        ]

    def _target(self, equation: Equation, values: Array) -> tuple[Array, Array]:
        """What an equation predicts, and in which rows."""
        if equation.level is not None:
            return 1.0 * (values == equation.level), values >= equation.level
        center, scale = self._layout.units(equation.factor)
        return np.nan_to_num((values - center) / scale), ~np.isnan(values)

    def _weights(self, chain: int) -> Array:
        """One chain's weights by patient, which never change: the Bayesian bootstrap (Rubin)."""
        rng = np.random.default_rng([chain, 0, *self._seed])
        return np.asarray(rng.standard_exponential(self._patients)[self._units])

    def _load(self, chain: int) -> None:
        for factor, values in self._drawn[chain].items():
            self._layout.put(self._x, factor, self._missing[factor], values)

    def _eta(self, place: int, coefficients: Array, weights: Array) -> Array:
        equation, whole = self._layout.equations[place], np.zeros(self._layout.size)
        whole[equation.predictors] = coefficients
        eta, own, (y, used) = self._x @ whole, 0.0, self._targets[place]
        weights = weights * used
        for _ in range(_SITE_STEPS * self._has_sites):
            slope, curvature = _derivatives(equation, eta + own, y)
            step = (weights @ slope + _SITE_PRECISION * own) / (
                weights @ curvature + _SITE_PRECISION
            )
            own -= step
            if abs(step) < 1e-6 or equation.level is None:
                break
        return np.asarray(eta + own)

    def _noise(self, rng: np.random.Generator, rows: Array, correlation: float) -> Array:
        """Standard normal draws for these rows, with this correlation within a patient."""
        noise = rng.standard_normal(len(rows)) * np.sqrt(1 - correlation)
        if correlation:
            noise += rng.standard_normal(self._patients)[self._units[rows]] * np.sqrt(correlation)
        return np.asarray(noise)

    def _draw(self, chain: int, cycle: int, parameters: list[Array]) -> None:
        """Draws each feature's missing values in turn, given the latest values of the others."""
        from scipy.special import expit, ndtr

        layout, weights = self._layout, self._weights(chain)
        rng = np.random.default_rng([chain, cycle + 1, *self._seed])
        for factor, equations in groupby(enumerate(layout.equations), lambda e: e[1].factor):
            rows = self._missing[factor]
            values = np.full(len(rows), layout.levels[factor] - 1.0)
            for place, equation in reversed([*equations]):
                *coefficients, deviation, widening, correlation = parameters[place]
                eta = self._eta(place, np.array(coefficients), weights)
                noise, (y, used) = self._noise(rng, rows, correlation), self._targets[place]
                if equation.level is not None:
                    values[ndtr(noise) < expit(eta[rows])] = equation.level
                    continue
                errors, (center, scale) = deviation * noise, layout.units(factor)
                if used.sum() >= FEWEST_DONORS:
                    donors = eta[used], (y - eta)[used], weights[used]
                    errors = widening * local_residuals(*donors, eta[rows], ndtr(noise))
                values = center + scale * (eta[rows] + errors)
            self._drawn[chain][factor] = values
            layout.put(self._x, factor, rows, values)

    def _shown(self, shown: Arrays) -> list[Array]:
        past = under(PAST, shown)
        return [past.get(str(place), own[:0]) for place, own in enumerate(self.past)]

    def leads_to(self, shown: Arrays) -> bool:
        """Whether the cycles that it has drawn are the first of those that are shown."""
        both = zip(self.past, self._shown(shown), strict=True)
        return all(np.array_equal(own, whole[: len(own)]) for own, whole in both)

    def advance(self, shown: Arrays) -> None:
        past = self._shown(shown)
        for cycle in range(len(self.past[0]), len(past[0])):
            for chain in range(len(self._drawn)):
                self._load(chain)
                self._draw(chain, cycle, [own[cycle, chain] for own in past])
        self.past = [own.copy() for own in past]

    def _pairs(self, errors: Array, weights: Array) -> float:
        """The summed products of each two rows of one patient."""
        if self._patients == len(errors):
            return 0.0
        return float((weights * errors) @ (np.bincount(self._units, errors)[self._units] - errors))

    def _sums(self, chain: int) -> Iterator[Arrays]:
        self._load(chain)
        all_weights, x = self._weights(chain), self._x
        for place, equation in enumerate(self._layout.equations):
            (y, used), past, own = self._targets[place], self.past[place], equation.predictors
            coefficients = past[-1, chain, :-EXTRAS] if len(past) else np.zeros(len(own))
            eta, weights = self._eta(place, coefficients, all_weights), all_weights * used
            slope, curvature = _derivatives(equation, eta, y)
            hessian, rows = gram(x, weights * curvature)[np.ix_(own, own)], weights.sum()
            if self._has_sites:  # the first predictor is the common intercept
                whole = hessian[0, 0] + _SITE_PRECISION
                rows -= 2 * hessian[0, 0] / whole
                hessian -= np.outer(hessian[0], hessian[0]) / whole
            pairs = self._pairs(slope * used, weights), self._pairs(1.0 * used, weights)
            yield {
                "gradient": ((weights * slope) @ x)[own],
                "hessian": np.rint(upper(hessian) / HESSIAN_UNIT).astype(np.int64),
                "spread": np.array([weights @ slope**2, rows, *pairs]),
            }

    def sums(self) -> Arrays:
        """Each equation's derivatives at its latest coefficients, with a row an imputation."""
        equations = zip(*([*self._sums(chain)] for chain in range(len(self._drawn))), strict=True)
        return {
            f"{place}.{name}": np.array([own[name] for own in chains])
            for place, chains in enumerate(equations)
            for name in chains[0]
        }

    def completed(self, chain: int, frame: pl.DataFrame) -> pl.DataFrame:
        """The frame with one imputation's draws in place of the stand-ins that it came with."""
        columns = []
        for factor, drawn in self._drawn[chain].items():
            if not factor.is_band:
                values = np.array(frame[factor.name])
                values[self._missing[factor]] = drawn
                columns.append(pl.Series(factor.name, values))
        return frame.with_columns(columns)
