"""A regression's specification: its terms, its likelihood, and its linear predictor.

`weights` are the coefficients of the scaled terms, after those of any intercepts.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
import polars as pl
from typing_extensions import TypeVar

from ....core.errors import CosiloError
from ....core.settings import suggestion
from ...cells.columns import Column, check_roles
from ...features.design import Design
from ...features.scaling import SCALING, scaling_key
from ...method import Agreement, AnalysisSettings, Array, Arrays, Rows, Sums
from ...method.rules import Rule, Terms
from ...training.learner import Defaults, Learner
from ...weighting.weighting import Weighable, weighting_for
from .fixed_sites import BASELINE
from .inference import INTERCEPT, own_units
from .likelihood import Likelihood
from .newton import Newton
from .objective import NullModel, Solver
from .options import GlmOptions, RegressionOptions
from .preconditioning import Descent
from .treatment import Treatment

MAX_TERMS = 2001  # a silo sends half of their square in one sum
_CELLS_AT_ONCE = 3_000_000  # of a matrix of terms that is not kept

Regressed = TypeVar("Regressed", bound=RegressionOptions, default=RegressionOptions, covariant=True)


class Specification(Weighable, Learner[Regressed]):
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
        check_roles([column.name for column in self.outcomes()])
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
        self.weighting = weighting_for(self, options.treatment)
        if self.weighting and options.robust is False:
            raise CosiloError("Only robust errors are right under weights. Remove robust = false.")
        if analysis.validation:
            self.refuse_weights("[validation]")
        if self.weighting and self.treatment and self.treatment.column in self.design.imputed:
            raise CosiloError('Weights need the treatment of each row. Set its missing = "drop".')
        self.subgroup: str | None = None  # if it is fitted only for the effects in these levels

    def features(self) -> list[Column]:
        only_weighing = self.options.only_weighing()
        return [column for column in super().features() if column.name not in only_weighing]

    def refuse_weights(self, what: str, remedy: str = "Remove one of them.") -> None:
        if self.weighting:
            raise CosiloError(f"{what} does not go with weights or propensity. {remedy}")

    def intercept_names(self) -> list[str]:
        return [INTERCEPT] * self.intercept

    def needs_exact_fit(self) -> list[str]:
        """Those of its settings that need the unpenalised exact fit."""
        keys = ["robust", "propensity", "weights", "treatment"]
        keys = [key for key in keys if getattr(self.options, key)]
        return [f"Kind {self.options.kind!r}"] * self.only_exact + keys

    def separation_remedy(self) -> str:
        if self.needs_exact_fit():
            return "Merge levels, or leave the column out."
        return "Merge levels, leave the column out, or set ridge in [model]."

    @property
    def has_start(self) -> bool:
        """Whether the analyst chose the start. A rehearsal can give a warm start any values."""
        return bool(self.options.initial) or self.training.warm_start is not None

    @property
    def leverage_tested(self) -> bool:
        """Gradient steps from stated coefficients can score and sum whichever rows they pick."""
        return super().leverage_tested and (self.exact or not self.has_start)

    @property
    def imputes(self) -> bool:
        """Whether it is fitted to several imputations."""
        return self.has_errors and any(Design(part).imputed for part in self.with_parts())

    @property
    def has_one_freedom(self) -> bool:
        """Whether all its intervals have the same degrees of freedom."""
        return not self.imputes and getattr(self.options, "site", None) != "random"

    @property
    def is_settled(self) -> bool:
        return self.has_errors

    def settings(self) -> Collection[str]:
        stepped = {*super().settings()} - {"bits"}
        return ("strategy", "rounds", "warm_start", "metric") if self.exact else stepped

    def refuse_a_start(self, what: str) -> None:
        if self.has_start:
            raise CosiloError(f"{what} finds its own start. Remove initial or warm_start.")

    def rules(self) -> list[Rule]:
        more = self.treatment.crossed() if self.treatment else []
        # Imputed rows are no cell of an interaction. The leverage test sees to those that are few.
        crossed = [
            [replace(c, required=True) if c in self.design.imputed else c for c in columns]
            for columns in (*self.design.interactions, *more)
        ]
        return [Terms(self.columns(), crossed, self.has_sites)]

    @abstractmethod
    def likelihood(self, model: Arrays, frame: pl.DataFrame) -> Likelihood: ...

    @abstractmethod
    def totals(self, frame: pl.DataFrame) -> Array:
        """A silo's sums of the outcome, from whose total `null_model` is made."""

    @abstractmethod
    def null_model(self, totals: Array) -> NullModel:
        """The model without features, from the pooled `totals`. It refuses an unfit outcome."""

    def first_curvatures(self, typical: float, frame: pl.DataFrame) -> Array:
        """Second derivatives by row, from which FedAvg's preconditioner starts."""
        return np.full(frame.height, typical)

    def absorbed(self) -> Sums[int]:
        """How many intercepts are fitted within the silos."""
        yield from ()
        return 0

    def check_information(self, inverse: Array) -> None:
        """It may refuse a fit, given the inverse of its summed Hessian."""

    def small_sample(self, rows: int, units: int, parameters: int) -> float:
        """The factor by which a robust covariance is corrected."""
        return 1.0

    def within_silo(self, model: Arrays, rows: Rows) -> Likelihood:
        """The silo's likelihood with a baseline of its own."""
        return self.likelihood_of(model, rows)

    @property
    def has_sites(self) -> bool:
        return self.stratified

    def likelihood_of(self, model: Arrays, rows: Rows) -> Likelihood:
        return rows.remember(scaling_key(self, model), lambda: self.likelihood(model, rows.train))

    def slices(self, frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """The frame in slices whose terms are small enough to hold. There is at least one."""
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
        """Each row's linear predictor, in the target's scaled units and without an offset."""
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
