"""What all regressions share: a linear predictor, and how it is fitted.

`weights` are the coefficients of the scaled terms, after those of any intercepts.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import polars as pl
from typing_extensions import TypeVar

from ....core.arrays import under
from ....core.errors import CosiloError
from ....core.settings import listed, suggestion
from ...evaluation.exact import Evaluation
from ...features.design import Design
from ...features.scaling import SCALING, Scaling, scaling_key
from ...method import Agreement, AnalysisSettings, Array, Arrays, Fit, Outcome, Rows, Sum, Sums
from ...method.abreast import Abreast
from ...method.outcome import Table
from ...method.rules import Rule, Terms
from ...method.sums import Total
from ...training.learner import Defaults, Learner
from .covariance import CovarianceTable
from .effects import Effects, effects_outcome
from .fixed_sites import BASELINE
from .inference import INTERCEPT, Coefficients, coefficient_outcome, own_units
from .joint_tests import joint_tests
from .likelihood import Likelihood
from .newton import Newton
from .objective import NullModel, Objective, Solved, Solver
from .options import GlmOptions, RegressionOptions
from .preconditioning import Descent, Preconditioned
from .sandwich import Sandwich
from .splines import spline_curves
from .standardisation import Standardisation
from .treatment import Treatment

MAX_TERMS = 2001  # a silo sends half of their square in one sum
_CELLS_AT_ONCE = 3_000_000  # of a matrix of terms that is not kept
_NO_ERRORS = 'Only the exact fit (strategy = "newton", no ridge) has standard errors.'
_ROBUST = "Standard errors are robust{}. Intervals use Student's t on {:,} degrees of freedom."

Regressed = TypeVar("Regressed", bound=RegressionOptions, default=RegressionOptions, covariant=True)


def _first_progress(first: Sum, shown: Arrays, total: Total) -> dict[str, float]:
    """Of sums that run abreast, for as long as the first part is among them."""
    own = Total(under("0", total), total.silos)
    return first.progress(under("0", shown), own) if own else {}


class Regression(Learner[Regressed]):
    defaults = Defaults(strategy="newton")
    model_arrays = (*SCALING, "weights", BASELINE)
    why_unused = 'is for gradient steps of another strategy, such as "fedavg". Remove it.'
    feature_keys = ("knots",)
    is_linear = True
    ratio: ClassVar[str | None] = None  # what the exponential of a coefficient is called
    has_dispersion: ClassVar[bool] = False  # its target is scaled, and its loss is a mean square
    stratified = False  # each silo has a baseline of its own
    only_exact: ClassVar[bool] = False  # it has no ridge, and no fit by gradient steps
    always_robust: ClassVar[bool] = False  # by default, even with one row a patient

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        options, self.exact = self.options, self.strategy == "newton"
        self.stratified |= isinstance(options, GlmOptions) and options.site == "fixed"
        self.intercept = isinstance(options, GlmOptions) and options.intercept
        self.intercept &= not self.stratified
        # Steps on the raw terms need a learning rate from someone who knows their units.
        self.scaled = options.standardize or self.training.learning_rate is None
        self.design = Design(self, options.crossed([c.name for c in self.features()]))
        self.intercepts = len(self.intercept_names())
        self.names = names = self.intercept_names() + self.design.names
        if not names:
            raise CosiloError("The model has no terms. List its columns under [features].")
        for name in {INTERCEPT, *self.intercept_names()}.intersection(self.design.names):
            raise CosiloError(f"A feature may not be named {name!r}. Rename the column.")
        if len(names) > MAX_TERMS:
            raise CosiloError(
                f"The model has {len(names)} terms, and the limit is {MAX_TERMS}. "
                "Merge levels, or leave features out."
            )
        if len({column.name for column in self.outcomes()}) < len(self.outcomes()):
            raise CosiloError("[model] names one column for two roles. Give each its own column.")
        for name in (name for name in options.initial if name not in names):
            raise CosiloError(f"initial: the model has no term {name!r}; {suggestion(name, names)}")
        if options.initial and self.training.warm_start is not None:
            raise CosiloError("initial and warm_start both say where to start. Remove one.")
        self.has_errors = self.exact and not options.ridge and not analysis.privacy
        for what in self.needs_exact_fit() if not self.has_errors else ():
            raise CosiloError(
                f'{what} needs strategy = "newton", and no ridge or [privacy]. Remove one of them.'
            )
        self.treatment = Treatment.of(self.design, options)
        self.subgroup: str | None = None  # if it is fitted only for the effects in these levels

    def intercept_names(self) -> list[str]:
        return [INTERCEPT] * self.intercept

    def needs_exact_fit(self) -> list[str]:
        """Those of its settings that need the unpenalised exact fit."""
        keys = [key for key in ("robust", "treatment") if getattr(self.options, key)]
        return [f"Kind {self.options.kind!r}"] * self.only_exact + keys

    def separation_remedy(self) -> str:
        if self.needs_exact_fit():
            return "Merge levels, or leave the column out."
        return "Merge levels, leave the column out, or set ridge in [model]."

    @property
    def has_start(self) -> bool:
        """A warm start counts, since a rehearsal can register a model with any coefficients."""
        return bool(self.options.initial) or self.training.warm_start is not None

    @property
    def leverage_tested(self) -> bool:
        """Gradient steps from stated coefficients can score and sum whichever rows they pick."""
        return super().leverage_tested and (self.exact or not self.has_start)

    def settings(self) -> Collection[str]:
        return ("strategy", "rounds", "warm_start", "metric") if self.exact else super().settings()

    def refuse_a_start(self, what: str) -> None:
        if self.has_start:
            raise CosiloError(f"{what} finds its own start. Remove initial or warm_start.")

    def rules(self) -> list[Rule]:
        more = self.treatment.crossed() if self.treatment else []
        return [Terms(self.columns(), [*self.design.interactions, *more], self.has_sites)]

    @abstractmethod
    def likelihood(self, model: Arrays, frame: pl.DataFrame) -> Likelihood: ...

    @abstractmethod
    def totals(self, frame: pl.DataFrame) -> Array:
        """Sums of the outcome."""

    @abstractmethod
    def null_model(self, totals: Array) -> NullModel:
        """From the pooled `totals`. It refuses an outcome that cannot be modelled."""

    def events(self, totals: Array) -> Outcome:
        """What the pooled `totals` add to the flow of rows."""
        return Outcome()

    def first_curvatures(self, typical: float, frame: pl.DataFrame) -> Array:
        """Second derivatives by row, from which FedAvg's preconditioner starts."""
        return np.full(frame.height, typical)

    def absorbed(self) -> Sums[int]:
        """How many intercepts are fitted within the silos."""
        yield from ()
        return 0

    def finished(self, fit: Fit, null: NullModel) -> Sums[Fit]:
        """With whatever its model needs to predict, besides the weights."""
        yield from ()
        return fit

    def check_information(self, inverse: Array) -> None:
        """It may refuse a fit, given the inverse of its summed Hessian."""

    def small_sample(self, rows: int, units: int, parameters: int) -> float:
        """The factor by which a robust covariance is corrected."""
        return 1.0

    def standardisation(self) -> Standardisation | None:
        """How the outcome's mean under each treatment is had, where that is not linear."""
        return None

    def within_silo(self, model: Arrays, rows: Rows) -> Likelihood:
        """The silo's likelihood with a baseline of its own."""
        return self.likelihood_of(model, rows)

    @property
    def has_sites(self) -> bool:
        return self.stratified

    def likelihood_of(self, model: Arrays, rows: Rows) -> Likelihood:
        return rows.remember(scaling_key(self, model), lambda: self.likelihood(model, rows.train))

    def slices(self, frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """There is at least one, even of no rows."""
        size = max(8192, _CELLS_AT_ONCE // len(self.names))
        return (frame.slice(start, size) for start in range(0, max(frame.height, 1), size))

    def likelihoods(self, model: Arrays, rows: Rows) -> Iterator[Likelihood]:
        """Likelihoods that add up to the silo's. There is at least one."""
        yield self.likelihood_of(model, rows)

    def penalty(self, state: Arrays) -> Array:
        rows, ridge = int(state["rows"]), self.options.ridge
        terms = np.full(len(self.design.names), float(ridge))
        if self.options.standardize:
            terms *= rows / max(rows - 1, 1)  # for the sample deviation, which lifelines uses
        else:
            terms /= state.get("scale", 1.0) ** 2
        return np.concatenate([np.zeros(self.intercepts), terms])

    def unit_scores(self, model: Arrays, rows: Rows) -> tuple[Array, Array]:
        """The silo's parts of the gradient, and the unit of each."""
        likelihood = self.likelihood_of(model, rows)
        return likelihood.scores(model["weights"]), likelihood.units

    def exact_solver(self) -> Solver:
        return Newton(self.likelihoods, self.training.rounds, self.has_dispersion)

    def _opening(self, shown: Arrays, rows: Rows) -> Arrays:
        return {"sums": self.totals(rows.train)} | self.covariance_table.cells(shown, rows.train)

    def solving_sums(self) -> list[Sum]:
        """Those of `_solved`, which each subgroup's model makes too."""
        published = self.has_errors and self.subgroup is None
        self.covariance_table = CovarianceTable(self.design, self.agreed, published)
        reveals = "the outcome's sum" + ", and which pairs of levels are rare" * published
        self.summed = Sum(self._opening, reveals, name="outcome", exact=self.exact, opening=True)
        target = self.outcomes()[0].name if self.has_dispersion else None
        self.scaling = Scaling(self.design, target, exact=self.exact, scaled=self.scaled)
        self.sandwich = Sandwich(self.unit_scores, self.agreed.min_cell)
        self.solver: Solver
        if self.exact:
            self.solver = self.exact_solver()
        else:
            curvatures = self.first_curvatures if self.scaled else None
            self.solver = Preconditioned(self, self.likelihood_of, curvatures)
        robust = self.sandwich.sums if self.has_errors and self.options.robust is not False else []
        sums = [self.summed, *self.scaling.sums, *self.solver.sums, *robust]
        if self.treatment is None:
            return sums
        within = self.within_silo if self.has_sites else None
        means, fewest = self.standardisation(), self.agreed.min_silos
        self.effects = Effects(self.treatment, self.subgroup, means, within, fewest)
        return [*sums, *self.effects.sums]

    def _in_subgroups(self, feature: str) -> Self:
        """The same model, in which the treatment's effect differs between a feature's levels."""
        assert self.treatment is not None
        crossed = {"interactions": self.treatment.interactions_with(feature), "subgroups": ()}
        options = self.analysis.model.model_copy(update=crossed)
        other = type(self)(self.analysis.model_copy(update={"model": options}), self.agreed)
        other.subgroup = feature
        return other

    def fit_sums(self) -> list[Sum]:
        self._models = [self, *map(self._in_subgroups, self.options.subgroups)]
        own, *others = sums = [model.solving_sums() for model in self._models]
        if not others:
            return own
        self._abreast = Abreast(dict(enumerate(sums)))
        for joined, first in zip(self._abreast.sums, own, strict=True):
            joined.progress = partial(_first_progress, first)
        return self._abreast.sums

    def sums(self) -> list[Sum]:
        digits = 4 if self.has_errors else 3  # a ridge, or steps, move the model at will
        self.evaluation = Evaluation(self, exact=self.exact, personal=False, digits=digits)
        return [*self.fit_sums(), *self.evaluation.sums]

    def _check_counts(self, parameters: int) -> None:
        features, rows = {column.name for column in self.design.columns}, self.counts.rows
        empty = [
            f"Level {level!r} of {name!r} is empty in every silo."
            for (name, level), count in self.counts.cells.items()
            if name in features and isinstance(level, str) and not count
        ]
        if empty:
            raise CosiloError(
                " ".join(empty[:10])
                + " An effect cannot be estimated from no rows. Remove the level from [features]."
            )
        if rows <= parameters:
            raise CosiloError(
                f"Too few rows: {rows} for {parameters} parameters "
                f"({listed(self.names)}). Leave features out, merge levels, or add silos."
            )

    def objective(self, scaling: Arrays, rows: float, null: NullModel) -> Objective:
        """A warm start gives its coefficients alone, so that terms are scaled by today's rows."""
        start = empty = np.zeros(len(self.names))
        empty[: self.intercepts] = null.intercept if self.scaled else 0
        if self.start and len(self.start["weights"]) != len(self.names):
            raise CosiloError("The warm start's model has other terms. Remove warm_start.")
        if self.start or (self.options.initial and not self.exact):
            stated = np.array([self.options.initial.get(name, 0.0) for name in self.names])
            given = self.estimates(self.start) if self.start else stated
            transform, shift = self.own_units(scaling)
            start = np.linalg.solve(transform, given - shift)
            if self.intercept and not self.start and INTERCEPT not in self.options.initial:
                start[0] = empty[0]
        penalty = self.penalty(scaling | {"rows": np.array(rows)})
        terms, remedy = (self.names, self.intercepts, self.stratified), self.separation_remedy()
        return Objective(*terms, scaling, rows, penalty, null.curvature, empty, start, remedy)

    def _solved(self) -> Sums[Solved]:
        options, rows = self.options, self.counts.rows
        parameters = len(self.names) + (absorbed := (yield from self.absorbed()))
        if self.has_errors:
            self._check_counts(parameters)
        opening = yield from self.summed(self.covariance_table.shown(self.counts))
        null = self.null_model(opening["sums"])
        scaling = yield from self.scaling.run(centered=bool(self.intercepts or self.stratified))
        objective = replace(self.objective(scaling, rows, null), absorbed=absorbed)
        weights, inverse, dispersion, freedom, notes, more = yield from self.solver.run(objective)
        solved = Solved(objective.at(weights) | more, null, opening, notes, inverse)
        if inverse is None:
            return replace(solved, notes=[*notes, _NO_ERRORS])
        self.check_information(inverse)
        by_default = self.always_robust or self.counts.clustered
        if not (by_default if options.robust is None else options.robust):
            return replace(solved, covariance=inverse * dispersion, freedom=freedom)
        covariance, units = yield from self.sandwich.run(solved.model, inverse)
        factor = self.small_sample(rows, units, parameters)
        freedom = min(units - 1, rows - parameters)
        whose = f", clustered by patient ({units:,} in all)" if units < rows else ""
        solved = replace(solved, notes=[*notes, _ROBUST.format(whose, freedom)], robust=factor)
        return replace(solved, covariance=covariance * factor, freedom=freedom)

    def _estimated(self) -> Sums[tuple[Solved, Coefficients, dict[str, Table]]]:
        """The fit, its coefficients, and the tables of any treatment."""
        if self.treatment:
            self.treatment.check(self.counts)
        solved = yield from self._solved()
        found = self._coefficients(solved.model, solved.covariance, solved.freedom)
        return solved, found, (yield from self.effects.run(solved, found)) if self.treatment else {}

    def fit(self) -> Sums[Fit]:
        """The model and its coefficients, from `fit_sums`."""
        for model in self._models:
            model.counts = self.counts
        runs = {place: model._estimated() for place, model in enumerate(self._models)}
        fits = (yield from self._abreast.run(runs)) if len(runs) > 1 else {0: (yield from runs[0])}
        self.solved, found, _ = fits[0]
        outcome = self.described(self.solved.model, found)
        if found.covariance is not None:
            if self.treatment:
                outcome |= effects_outcome(joint_tests(found), [fit[2] for fit in fits.values()])
            elif self.design.names:
                outcome |= Outcome(tables={"tests": joint_tests(found)})
            outcome |= self.covariance_table.outcome(found, self.solved.opening)
        outcome = Outcome(notes=self.solved.notes) | outcome
        fit = Fit(outcome, self.solved.model) | self.events(self.solved.opening["sums"])
        return (yield from self.finished(fit, self.solved.null))

    def _coefficients(
        self, model: Arrays, covariance: Array | None = None, freedom: int | None = None
    ) -> Coefficients:
        if covariance is not None:
            transform, _ = self.own_units(model)
            covariance = transform @ covariance @ transform.T
        values = self.estimates(model)
        return Coefficients(self.names, self.design, values, self.ratio, covariance, freedom)

    def described(self, model: Arrays, found: Coefficients | None = None) -> Outcome:
        """The coefficients and the splines' curves; without `found`, with no intervals."""
        found = found or self._coefficients(model)
        return coefficient_outcome(found) | spline_curves(found, model)

    def run(self) -> Sums[Fit]:
        fit = yield from self.fit()
        return (yield from self.evaluation.run(fit.model, fit.outcome))

    def trainer(self, state: Arrays, rows: Rows) -> Descent:
        training = self.training
        many = training.batch_size not in (None, "all") or (training.local_epochs or 1) > 1
        size, rate = rows.train.height, min(1.0, self.learning_rate(state)) if many else None
        steps = state.get("preconditioner"), 2.0 if self.has_dispersion else 1.0, rate
        return Descent(self.likelihood_of(state, rows), size, self.penalty(state), *steps)

    def learning_rate(self, state: Arrays) -> float:
        training = self.training
        if training.learning_rate:
            return super().learning_rate(state)
        # All the local steps of a round add up to one full step, which keeps silos from drifting.
        steps = float(training.local_epochs or 1)
        if isinstance(training.batch_size, int):
            steps *= max(1.0, int(state["rows"]) / self.agreed.silos / training.batch_size)
        share = self.agreed.invited(training.sample) / self.agreed.silos
        return share / steps

    def linear_predictor(self, model: Arrays, frame: pl.DataFrame) -> Array:
        """In the target's scaled units, and without an offset."""
        parts = [
            self.design.matrix(model, part, ones=self.intercept) @ model["weights"]
            for part in self.slices(frame)
        ]
        return np.concatenate(parts)

    def own_units(self, model: Arrays) -> tuple[Array, Array]:
        return own_units(model, len(self.names), self.intercept)

    def estimates(self, model: Arrays) -> Array:
        """The coefficients in the columns' own units."""
        transform, shift = self.own_units(model)
        return np.asarray(transform @ model["weights"] + shift)
