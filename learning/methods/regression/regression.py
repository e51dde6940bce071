"""What linear, logistic, Poisson and Cox models share: a linear predictor, and how it is fitted.

`weights` are the coefficients of the scaled terms, the intercept's first.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
import polars as pl

from ....core.arrays import Array, Arrays
from ...evaluation.predictor import Compare, Evaluate, evaluation
from ...features.design import Design
from ...features.scaling import Impute, Scale, scaling
from ...method.interface import merged
from ...method.outcome import Outcome
from ...method.study import AnalysisSettings
from ...method.sums import Agreement, Phase, Rows
from ...training.learner import Defaults, Learner, Problem
from .checks import Opening, check_settings
from .inference import INTERCEPT, coefficient_outcome, own_units
from .likelihood import Likelihood
from .newton import Approach, Newton, Sandwich
from .options import RegressionOptions
from .preconditioning import Descent, Paced, Settle, Whiten, cautions

_CELLS_AT_ONCE = 3_000_000  # of a matrix of terms that is not kept


class Regression(Learner):
    defaults = Defaults(strategy="newton")
    ratio: ClassVar[str | None] = None  # what the exponential of a coefficient is called
    loss_factor: ClassVar[float] = 1.0  # the loss of plain gradient steps over the likelihood's
    has_dispersion: ClassVar[bool] = False
    evidence: ClassVar[str] = "rows"  # what `informs` looks for
    intercept = False
    centered = True

    def __init__(self, analysis: AnalysisSettings, agreed: Agreement) -> None:
        super().__init__(analysis, agreed)
        assert isinstance(analysis.model, RegressionOptions)
        self.shared = analysis.model
        self.exact = self.training.strategy in (None, "newton")
        # Steps on the raw terms need a learning rate from someone who knows their units.
        self.scaled = self.shared.standardize or self.training.learning_rate is None
        self.design = Design(self, self.shared.crossed([c.name for c in self.features()]))
        self.names = [INTERCEPT] * self.intercept + self.design.names
        batched = self.training.batch_size not in (None, "all")
        self.many_steps = batched or (self.training.local_epochs or 1) > 1
        check_settings(self)

    @abstractmethod
    def likelihood(self, state: Arrays, frame: pl.DataFrame) -> Likelihood: ...

    @abstractmethod
    def totals(self, frame: pl.DataFrame) -> Array:
        """Sums of the outcome, which `Opening` leaves in the state as `totals`."""

    @abstractmethod
    def check_outcome(self, state: Arrays) -> None:
        """Refuse, from `totals`, an outcome that cannot be modelled."""

    @abstractmethod
    def typical_curvature(self, state: Arrays) -> float:
        """About the size of a row's second derivative."""

    def first_curvatures(self, state: Arrays, frame: pl.DataFrame) -> Array:
        """Second derivatives by row, from which FedAvg's pace starts."""
        return np.full(frame.height, self.typical_curvature(state))

    def baseline(self, state: Arrays) -> float:
        """The intercept's weight in a model with no other term."""
        return 0.0

    def informs(self, frame: pl.DataFrame) -> bool:
        """Whether these rows add anything to a sum."""
        return not frame.is_empty()

    def small_sample(self, rows: int, units: int) -> float:
        """The factor by which a robust covariance is corrected."""
        return 1.0

    def scaled_target(self) -> str | None:
        return None

    def likelihood_of(self, state: Arrays, rows: Rows) -> Likelihood:
        key = (id(self), *(array.tobytes() for array in scaling(state).values()))
        return rows.remember(key, lambda: self.likelihood(state, rows.train))

    def slices(self, frame: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """There is at least one, even of no rows."""
        size = max(8192, _CELLS_AT_ONCE // len(self.names))
        return (frame.slice(start, size) for start in range(0, max(frame.height, 1), size))

    def parts(self, state: Arrays, rows: Rows) -> Iterator[Likelihood]:
        """Likelihoods that add up to the silo's. There is at least one."""
        yield self.likelihood_of(state, rows)

    def penalty(self, state: Arrays) -> Array:
        """For each weight w, the p in the penalty p w^2 / 2 on the mean loss."""
        rows, ridge = int(state["rows"]), self.shared.ridge
        terms = np.full(len(self.design.names), float(ridge))
        if self.shared.standardize:
            terms *= rows / max(rows - 1, 1)  # for the sample deviation, which lifelines uses
        else:
            terms /= state.get("scale", 1.0) ** 2
        return np.concatenate([np.zeros(int(self.intercept)), terms])

    def phases(self) -> list[Phase]:
        exact, design = self.exact, self.design
        phases: list[Phase] = [Opening(self), Impute(design, exact=exact)]
        if self.scaled:
            phases.append(Scale(design, self.scaled_target(), exact=exact, centered=self.centered))
        if exact:
            phases += [Approach(self), Newton(self)]
            phases += [Sandwich(self)] if self.shared.robust else []
        else:
            phases += [Whiten(self), Paced(self), Settle(self)] if self.scaled else [Paced(self)]
        return [*phases, Evaluate(self, exact=exact), Compare(self, exact=exact)]

    def empty_model(self, state: Arrays) -> Array:
        """The weights of the best model that uses no feature."""
        weights = np.zeros(len(self.names))
        if self.intercept and self.scaled:
            weights[0] = self.baseline(state)
        return weights

    def initial(self, state: Arrays) -> Arrays:
        weights = self.empty_model(state)
        if "_warm" in state or self.shared.initial:
            stated = np.array([self.shared.initial.get(name, 0.0) for name in self.names])
            transform, shift = own_units(state, len(weights), self.intercept)
            free = self.intercept and "_warm" not in state and INTERCEPT not in self.shared.initial
            given = np.linalg.solve(transform, state.get("_warm", stated) - shift)
            weights[int(free) :] = given[int(free) :]
        return {"weights": weights}

    def problem(self, state: Arrays, rows: Rows, local: Arrays) -> Problem:
        return Descent(self, state, rows)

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

    def model(self, state: Arrays) -> Arrays:
        return scaling(state) | {"weights": state["weights"]}

    def linear_predictor(self, model: Arrays, frame: pl.DataFrame) -> Array:
        """In the target's scaled units, and without an offset."""
        parts = [
            self.design.matrix(model, part, ones=self.intercept) @ model["weights"]
            for part in self.slices(frame)
        ]
        return np.concatenate(parts)

    def estimates(self, model: Arrays) -> Array:
        """The coefficients in the columns' own units."""
        transform, shift = own_units(model, len(self.names), self.intercept)
        estimates: Array = transform @ model["weights"] + shift
        return estimates

    def outcome(self, state: Arrays) -> Outcome:
        errors = None
        if "_covariance" in state:
            transform, _ = own_units(state, len(self.names), self.intercept)
            errors = np.sqrt(((transform @ state["_covariance"]) * transform).sum(axis=1))
        freedom = int(state["_freedom"]) if "_freedom" in state else None
        fitted = coefficient_outcome(self.names, self.estimates(state), errors, freedom, self.ratio)
        notes = [] if self.exact else cautions(self, state)
        if not self.exact or self.shared.ridge:
            notes.append('Only the exact fit (strategy = "newton", no ridge) has standard errors.')
        return merged(evaluation(self, state), replace(fitted, notes=notes))
