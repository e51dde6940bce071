"""Coefficients in the columns' own units, with Wald intervals, as a table and a forest plot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from ....core.results import Table
from ...cells.columns import Column
from ...features.design import Design
from ...imputation.rubin import barnard_rubin, between
from ...method import Array, Arrays, Outcome
from ...method.outcome import ForestPlot
from .degrees_of_freedom import Freedom, variances

INTERCEPT = "Intercept"
INTERVAL = ("estimate", "ci_low", "ci_high")
_LARGEST_LOG = 700.0  # JSON has no infinity


class Coefficient(NamedTuple):
    features: tuple[str, ...] = ()  # that it is made of
    in_spline: bool = False
    curved: bool = False  # one of the terms that bend a feature's own spline


def in_words(measure: str) -> str:
    return measure.replace("_", " ").capitalize()


def own_units(state: Arrays, size: int, intercept: bool) -> tuple[Array, Array]:
    """The matrix and the shift that turn weights of scaled terms into coefficients."""
    terms = size - intercept
    slopes = 1 / state.get("scale", np.ones(terms))
    transform, shift = np.diag(np.concatenate([np.ones(int(intercept)), slopes])), np.zeros(size)
    if intercept:
        transform[0, 1:] = -state.get("center", np.zeros(terms)) * slopes
        shift[0] = state.get("target_center", 0.0)
    return transform * state.get("target_scale", 1.0), shift


def exp(values: Array) -> Array:
    return np.asarray(np.exp(np.clip(values, -_LARGEST_LOG, _LARGEST_LOG)))


def wald(estimates: Array, errors: Array, freedom: Array) -> Arrays:
    """95% intervals and p-values from Student's t, which is the normal for infinite `freedom`."""
    from scipy import special

    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no error
        tails = -np.abs(np.nan_to_num(estimates / errors))
    width, p_values = special.stdtrit(freedom, 0.975) * errors, 2 * special.stdtr(freedom, tails)
    return {
        "std_error": errors,
        "ci_low": estimates - width,
        "ci_high": estimates + width,
        "p_value": p_values,
    }


@dataclass(frozen=True)
class Coefficients:
    """Coefficients in the columns' own units: any intercepts, and then the design's terms."""

    names: Sequence[str]
    design: Design
    values: Array
    ratio: str | None = None  # what the exponential of one is called, such as "odds_ratio"
    covariance: Array | None = None
    freedom: Freedom = field(default_factory=Freedom)  # as if no value were missing
    imputations: int = 1
    between: Array | None = None  # the part of the covariance that imputing adds

    @property
    def intercepts(self) -> int:
        return len(self.names) - len(self.design.names)

    @cached_property
    def terms(self) -> list[Coefficient]:
        """For each of `values`, the features that its term is made of."""
        design = self.design

        def of(column: Column) -> list[Coefficient]:
            count = len(design.names_of(column))
            spline = count - (design.features[column.name].missing == "level")
            spline *= bool(design.features[column.name].knots)
            return [Coefficient((column.name,), i < spline, 0 < i < spline) for i in range(count)]

        products = [
            Coefficient(tuple(c.name for c in columns), any(factor.in_spline for factor in factors))
            for columns in design.interactions
            for factors in product(*map(of, columns))
        ]
        return (
            [Coefficient()] * self.intercepts
            + [t for c in design.columns for t in of(c)]
            + products
        )

    def widened(self, contrasts: Array) -> Array:
        """Rows of weights on the design's terms, as weights on all the coefficients."""
        return np.pad(contrasts, ((0, 0), (self.intercepts, 0)))

    def combined(self, contrasts: Array) -> Arrays:
        """For each row of weights on the coefficients: the estimate, and any Wald interval."""
        estimates = contrasts @ self.values
        if self.covariance is None:
            return {"estimate": estimates}
        total = np.maximum(variances(contrasts, self.covariance), 0)
        degrees = self.freedom.each(contrasts)
        if self.between is not None:
            added = variances(contrasts, self.between)
            degrees = barnard_rubin(added, total, self.imputations, degrees)
        return {"estimate": estimates} | wald(estimates, np.sqrt(total), degrees)


def coefficient_outcome(found: Coefficients) -> Outcome:
    """The coefficients' table and forest plot. A spline's terms mean nothing singly in a plot."""
    columns, ratio = found.combined(np.eye(len(found.values))), found.ratio
    drawn = [key for key in INTERVAL if key in columns]
    ratios = [ratio, f"{ratio}_low", f"{ratio}_high"][: len(drawn)] if ratio else []
    if ratios:
        columns |= {new: exp(columns[old]) for new, old in zip(ratios, drawn, strict=True)}
    coefficients = {
        name: {
            key: float(values[i])
            for key, values in columns.items()
            if i >= found.intercepts or key not in ratios
        }
        for i, name in enumerate(found.names)
    }
    table: Table = [
        {"term": name} | {key: row.get(key) for key in columns}
        for name, row in coefficients.items()
    ]
    named = zip(found.names, found.terms, strict=True)
    labels = [name for name, term in named if term.features and not term.in_spline]
    values, *band = ([coefficients[name][key] for name in labels] for key in ratios or drawn)
    low, high = band or (None, None)
    axis = in_words(ratio or "coefficient")
    forest = ForestPlot("Coefficients", axis, labels, values, low, high, ratio=bool(ratio))
    return Outcome(
        coefficients=coefficients,
        tables={"coefficients": table},
        plots={"coefficients": forest} if labels else {},
    )


def pooled_coefficients(each: Sequence[Coefficients]) -> Coefficients:
    if len(each) == 1:
        return each[0]
    values = np.array([own.values for own in each])
    added, within = between(values), np.array([own.covariance for own in each]).mean(axis=0)
    found = replace(each[0], values=values.mean(axis=0), covariance=within + added)
    return replace(found, imputations=len(each), between=added)
