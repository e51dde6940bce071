"""One fit of a regression: its opening totals, its scaling, its solver, and its covariance."""

from dataclasses import replace

import numpy as np

from ....core.errors import CosiloError
from ....core.settings import listed
from ...features.scaling import Scaling
from ...method import Arrays, Rows, Sum, Sums
from ...weighting.weighing import Weighing
from .covariance import CovarianceTable
from .inference import INTERCEPT
from .objective import NullModel, Objective, Solved, Solver
from .preconditioning import Preconditioned
from .sandwich import Sandwich
from .specification import Specification

_NO_ERRORS = 'Only the exact fit (strategy = "newton", no ridge) has standard errors.'
_ROBUST = "Standard errors are robust{}. Intervals use Student's t{}."


def objective_of(method: Specification, scaling: Arrays, rows: float, null: NullModel) -> Objective:
    """The loss to minimise. A warm start gives only coefficients: today's rows set the scale."""
    names, initial, warm = method.names, method.options.initial, method.start
    start = empty = np.zeros(len(names))
    empty[: method.intercepts] = null.intercept if method.scaled else 0
    if warm and len(warm["weights"]) != len(names):
        raise CosiloError("The warm start's model has other terms. Remove warm_start.")
    if warm or (initial and not method.exact):
        stated = np.array([initial.get(name, 0.0) for name in names])
        given = method.estimates(warm) if warm else stated
        transform, shift = method.own_units(scaling)
        start = np.linalg.solve(transform, given - shift)
        if method.intercept and not warm and INTERCEPT not in initial:
            start[0] = empty[0]
    penalty = method.penalty(scaling | {"rows": np.array(rows)})
    terms, remedy = (names, method.intercepts, method.stratified), method.separation_remedy()
    return Objective(*terms, scaling, rows, penalty, null.curvature, empty, start, remedy)


class Solving:
    def __init__(self, method: Specification, *, point_only: bool = False) -> None:
        """With `point_only`, it is never robust, and makes ready no table."""
        self._method, exact, weighting = method, method.exact, method.weighting
        published = method.has_errors and method.subgroup is None and not point_only
        self.covariance_table = CovarianceTable(method.design, method.agreed, published)
        reveals = "the outcome's sum" + ", and which pairs of levels are rare" * published
        self._summed = Sum(self._opening, reveals, name="outcome", exact=exact, opening=True)
        target = method.outcomes()[0].name if method.has_dispersion else None
        self._scaling = Scaling(method.design, target, exact=exact, scaled=method.scaled)
        self._weighing = weighting and Weighing(method, weighting, method.design)
        self._sandwich = Sandwich(method.unit_scores, method.agreed.min_cell, weighting)
        self._solver: Solver
        if exact:
            self._solver = method.exact_solver()
        else:
            curvatures = method.first_curvatures if method.scaled else None
            self._solver = Preconditioned(method, method.likelihood_of, curvatures)
        self._robust = False if point_only or not method.has_errors else method.options.robust
        robust = [] if self._robust is False else self._sandwich.sums
        weighing = self._weighing.sums if self._weighing else []
        self.sums = [self._summed, *self._scaling.sums, *weighing, *self._solver.sums, *robust]

    def _opening(self, shown: Arrays, rows: Rows) -> Arrays:
        cells = self.covariance_table.cells(shown, rows.train)
        return {"sums": self._method.totals(rows.train)} | cells

    def _check_counts(self, parameters: int) -> None:
        method = self._method
        features, rows = {column.name for column in method.design.columns}, method.counts.rows
        empty = [
            f"Level {level!r} of {name!r} is empty in every silo."
            for (name, level), count in method.counts.cells.items()
            if name in features and isinstance(level, str) and not count
        ]
        if empty:
            raise CosiloError(
                " ".join(empty[:10])
                + " An effect cannot be estimated from no rows. Remove the level from [features]."
            )
        self._check_rows(rows, parameters)

    def _check_rows(self, rows: int, parameters: int) -> None:
        if rows <= parameters:
            raise CosiloError(
                f"Too few rows: {rows} for {parameters} parameters "
                f"({listed(self._method.names)}). Leave features out, merge levels, or add silos."
            )

    def run(self) -> Sums[Solved]:
        method = self._method
        counts, rows, weighed = method.counts, method.counts.rows, None
        parameters = len(method.names) + (absorbed := (yield from method.absorbed()))
        if method.has_errors:
            self._check_counts(parameters)
        opening = yield from self._summed(self.covariance_table.shown(counts))
        null = method.null_model(opening["sums"])
        centered = bool(method.intercepts or method.stratified)
        scaling = yield from self._scaling.run(centered=centered)
        if self._weighing:
            weighed = yield from self._weighing.run(scaling)
            scaling, rows = scaling | weighed.shown, weighed.rows
            self._check_rows(rows, parameters)
        objective = replace(objective_of(method, scaling, rows, null), absorbed=absorbed)
        weights, inverse, dispersion, freedom, notes, more = yield from self._solver.run(objective)
        solved = Solved(
            objective.at(weights) | more, null, opening, notes, inverse, weighed=weighed
        )
        if inverse is None:
            return replace(solved, notes=[*notes, _NO_ERRORS])
        method.check_information(inverse)
        by_default = method.always_robust or counts.clustered or weighed
        if not (by_default if self._robust is None else self._robust):
            return replace(solved, covariance=inverse * dispersion, freedom=freedom)
        covariance, units = yield from self._sandwich.run(solved.model, inverse, weighed)
        factor = method.small_sample(rows, units, parameters)
        freedom = min(units - 1, rows - parameters)
        whose = (
            f", clustered by patient ({units:,} in all)"
            if counts.clustered and units < rows
            else ""
        )
        degrees = f" on {freedom:,} degrees of freedom" * method.has_one_freedom
        solved = replace(solved, notes=[*notes, _ROBUST.format(whose, degrees)], robust=factor)
        return replace(solved, covariance=covariance * factor, freedom=freedom)
