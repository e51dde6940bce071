"""Fitting the chained equations: all of them, for every imputation, in one sum a cycle.

Van Buuren, "Flexible Imputation of Missing Data" (2nd ed., 2018), section 4.5. Each imputation
weighs the patients at random, so its fitted parameters are a draw from their posterior, as in
Honaker and King (2010). Only the silos know those weights. So no sum over the rows that have a
value can be taken from a sum over all rows, to leave those that lack it.
"""

from itertools import compress

import numpy as np
import polars as pl

from ...core.arrays import under
from ...core.errors import CosiloError
from ...core.settings import listed
from ..cells.columns import exactly
from ..disclosure.patients import head_counts
from ..features.moments import Moments
from ..features.products import symmetric
from ..features.scaling import Scaling
from ..method import Array, Arrays, Method, Rows, Sum, Sums
from .chains import EXTRAS, HESSIAN_UNIT, PAST, Chains
from .predictors import Equation, PredictorMatrix, Predictors

_FEWEST_CYCLES, _MOST_CYCLES = 10, 30
_MOST_SUMMED = 10_000_000  # entries of Hessians
# Of normal priors on the coefficients. The logistic one, of deviation 2.5, allows separation.
_LINEAR_PRECISION, _LOGISTIC_PRECISION = 1e-3, 0.16
_SPARE_ROWS = 5  # known values beyond an equation's coefficients, from which its spread is had


def _stepped(equation: Equation, last: Array, total: Arrays) -> tuple[Array, float]:
    """Each imputation's parameters after a Newton step, and the square of the mean step in
    standard errors, for each coefficient."""
    size, is_linear = len(equation.predictors), equation.level is None
    prior = np.full(size, _LINEAR_PRECISION if is_linear else _LOGISTIC_PRECISION)
    prior[0] = _LINEAR_PRECISION
    hessians = np.array([*map(symmetric, total["hessian"] * HESSIAN_UNIT)]) + np.diag(prior)
    steps = -np.linalg.solve(hessians, (total["gradient"] + prior * last)[..., None])[..., 0]
    squares, rows, products, pairs = np.maximum(total["spread"].T, 1e-12)
    # Fitting under these weights takes two degrees of freedom for each coefficient.
    variance = squares / np.maximum(rows - 2 * size, rows / 4)
    alike = np.minimum(products / pairs * rows / squares, 1) * (pairs > 1e-12)
    alike = alike if is_linear else np.sin(np.pi / 2 * alike)  # of the normals behind 0 and 1
    mean = steps.mean(axis=0)
    moved = mean @ hessians.mean(axis=0) @ mean / (variance.mean() if is_linear else 1)
    extras = np.sqrt(variance), np.sqrt(variance * rows / squares), alike
    return np.column_stack([last + steps, *extras]), float(moved / size)


class ChainedEquations:
    # What `run` has found: the features that are drawn, and those that too few patients lack.
    drawn: list[str]
    few: list[str]
    cycles = 0
    settled = True

    def __init__(self, method: Method, count: int, has_sites: bool) -> None:
        self.has_sites = has_sites
        self._method, self._count, self._predictors = method, count, Predictors(method)
        self._design = design = self._predictors.design
        self.terms = len(design.names) + 1
        reveals = "how many rows have each imputed column, and whether only a few lack it"
        self._lacking = Sum(self._missing, reveals, name="impute")
        self._scaling = Scaling(design, None, exact=True, scaled=False)
        self._moments = Moments(self._terms, "what missing values are imputed from", "impute")
        reveals = (
            "for each imputation, the gradients and Hessians of models of the imputed columns, "
            "under random weights that stay in the silos"
        )
        self._cycle = Sum(self._derivatives, reveals, name="impute", times=_MOST_CYCLES)
        self.sums = [self._lacking, *self._scaling.sums, self._moments.sum, self._cycle]

    def _missing(self, shown: Arrays, rows: Rows) -> Arrays:
        lacking = (exactly(column.name).is_null() for column in self._design.imputed)
        missing, patients = head_counts(rows.train, lacking)
        least = self._method.agreed.fewest_patients
        return {"known": rows.train.height - missing, "patients": np.minimum(patients, least)}

    def _terms(self, shown: Arrays, rows: Rows) -> list[Array]:
        return [*self._predictors.terms(shown, rows.train)]

    def _chains(self, shown: Arrays, rows: Rows) -> Chains:
        key = self, *(a.tobytes() for n, a in sorted(shown.items()) if not n.startswith(PAST))
        chains = rows.memo.get(key)
        if not (isinstance(chains, Chains) and chains.leads_to(shown)):
            layout = PredictorMatrix(self._predictors, shown)
            chains = rows.memo[key] = Chains(layout, rows, self._count, self.has_sites)
        chains.advance(shown)
        return chains

    def _derivatives(self, shown: Arrays, rows: Rows) -> Arrays:
        return self._chains(shown, rows).sums()

    def completed(self, shown: Arrays, rows: Rows, chain: int) -> pl.DataFrame:
        """At a silo: one imputation's training rows, given what `run` returned."""
        fills = zip(self._design.imputed, shown["fill"].tolist(), strict=True)
        frame = rows.train.with_columns(
            exactly(column.name).fill_null(int(fill) if column.levels else fill)
            for column, fill in fills
        )
        return self._chains(shown, rows).completed(chain, frame) if shown["drawn"].any() else frame

    def _check(self, equations: list[Equation], known: dict[str, int]) -> None:
        sizes = np.array([len(equation.predictors) for equation in equations])
        if self._count * (sizes @ sizes) / 2 > _MOST_SUMMED:
            raise CosiloError(
                f"Imputing {listed(self.drawn)} takes {len(sizes)} equations of up to "
                f"{sizes.max()} terms, which is too many. Merge levels, leave features out, or "
                'set missing = "level" or "drop" for some.'
            )
        for (name, _), size in zip((each.factor for each in equations), sizes, strict=True):
            if known[name] < size + _SPARE_ROWS:
                raise CosiloError(
                    f"Too few rows have {name!r} to impute it from {size} terms. Leave it out, "
                    "or leave out other features."
                )

    def run(self) -> Sums[Arrays]:
        """What silos must be shown to complete their rows."""
        method, design = self._method, self._design
        total, names = (yield from self._lacking()), [column.name for column in design.imputed]
        # The draws of a few patients would show their other values, from one run to the next.
        drawn = total["patients"] >= method.agreed.fewest_patients
        self.drawn = [*compress(names, drawn)]
        self.few = [*compress(names, (total["patients"] > 0) & ~drawn)]
        flags = method.counts.two_valued(column.name for column in design.columns)
        state = (yield from self._scaling.run()) | {"drawn": drawn, "two_valued": flags}
        if not self.drawn:
            return state
        equations = PredictorMatrix(self._predictors, state).equations
        self._check(equations, dict(zip(names, total["known"], strict=True)))
        center, scale = yield from self._moments.run(state)
        scale = np.where(self._predictors.are_levels(flags) | (scale == 0), 1, scale)
        return (yield from self._cycled(equations, state | {"center": center, "scale": scale}))

    def _cycled(self, equations: list[Equation], state: Arrays) -> Sums[Arrays]:
        """Runs the cycles. A lone feature's equations depend on no draw, so need only converge."""
        past = [np.zeros((0, self._count, len(each.predictors) + EXTRAS)) for each in equations]
        fewest, tolerance = (_FEWEST_CYCLES, 0.5) if self.drawn[1:] else (2, 0.02)
        for self.cycles in range(1, _MOST_CYCLES + 1):
            total, farthest = (yield from self._cycle(state)), 0.0
            for place, equation in enumerate(equations):
                last = past[place][-1:, :, :-EXTRAS].sum(axis=0)
                parameters, moved = _stepped(equation, last, under(str(place), total))
                past[place] = np.concatenate([past[place], parameters[None]])
                farthest = max(farthest, moved)
            state = state | {f"{PAST}.{place}": own for place, own in enumerate(past)}
            self.settled = farthest < tolerance
            if self.settled and self.cycles >= fewest:
                break
        return state
