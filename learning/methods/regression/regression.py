"""What all regressions share: which fits are made, and what is reported of them."""

from dataclasses import replace
from typing import NamedTuple, Self

from ...evaluation.exact import Evaluation
from ...imputation.imputations import Imputations
from ...imputation.pooling import pooled_fit
from ...method import Array, Arrays, Fit, Outcome, Sum, Sums
from ...method.abreast import Abreast
from .degrees_of_freedom import Freedom
from .effects import Contrasts, Effects, effects_outcome
from .inference import Coefficients, coefficient_outcome, pooled_coefficients
from .objective import NullModel, Solved
from .solving import Solving
from .specification import Regressed, Specification
from .splines import spline_curves
from .standardisation import Standardisation
from .wald_tests import joint_tests

_STAND_INS = (
    "The pooled mean or commonest level stands in for a missing value. Only the exact fit without "
    "ridge imputes by chained equations."
)


class Estimated(NamedTuple):
    solved: Solved
    found: Coefficients
    measured: Contrasts | None  # of any treatment


class Fitted(NamedTuple):
    """All that is had from one set of rows, such as one imputation's."""

    models: list[Estimated]  # its own, and then each subgroup's
    fit: Fit  # without what is reported of those


class Regression(Specification[Regressed]):
    def solving_sums(self) -> list[Sum]:
        """The sums of one fit, which each subgroup's model makes too."""
        self.solving = Solving(self)
        if self.treatment is None:
            return self.solving.sums
        within = self.within_silo if self.has_sites else None
        means, fewest = self.standardisation(), self.agreed.min_silos
        self.effects = Effects(self.treatment, self.subgroup, means, within, fewest, self.weighting)
        return [*self.solving.sums, *self.effects.sums]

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
        sums = {place: model.solving_sums() for place, model in enumerate(self._models)}
        self._abreast = Abreast(sums, led=True) if len(sums) > 1 else None
        return self._abreast.sums if self._abreast else sums[0]

    def sums(self) -> list[Sum]:
        digits = 4 if self.has_errors else 3  # a ridge, or steps, move the model at will
        self.evaluation = Evaluation(self, exact=self.exact, personal=False, digits=digits)
        if not self.imputes:
            return [*self.fit_sums(), *self.evaluation.sums]
        others = range(1, self.options.imputations)
        self._copies = [self, *(type(self)(self.analysis, self.agreed) for _ in others)]
        self._imputations = Imputations(self, [c.fit_sums() for c in self._copies], self.has_sites)
        return [*self._imputations.sums, *self.evaluation.sums]

    def _estimated(self) -> Sums[Estimated]:
        if self.treatment:
            self.treatment.check(self.counts)
        solved = yield from self.solving.run()
        found = self._coefficients(solved.model, solved.covariance, solved.freedom)
        measured = (yield from self.effects.run(solved, found)) if self.treatment else None
        return Estimated(solved, found, measured)

    def _fitted(self) -> Sums[Fitted]:
        for model in self._models:
            model.counts = self.counts
        runs = {place: model._estimated() for place, model in enumerate(self._models)}
        fits = (yield from self._abreast.run(runs)) if self._abreast else {0: (yield from runs[0])}
        self.solved = solved = fits[0].solved
        fit = Fit(Outcome(notes=solved.notes), solved.model) | self.events(solved.opening["sums"])
        fit |= solved.weighed.outcome if solved.weighed else Outcome()
        return Fitted([*fits.values()], (yield from self.finished(fit, solved.null)))

    def _reported(self, imputations: list[Fitted]) -> Fit:
        fit = pooled_fit([own.fit for own in imputations])
        by_model = [*zip(*(own.models for own in imputations), strict=True)]
        found, *_ = pooled = [pooled_coefficients([e.found for e in own]) for own in by_model]
        outcome = Outcome(notes=fit.outcome.notes) | self.described(fit.model, found)
        if found.covariance is not None:
            if self.treatment:
                effects = [
                    model.effects.tables(coefficients, [e.measured for e in own if e.measured])
                    for model, coefficients, own in zip(self._models, pooled, by_model, strict=True)
                ]
                outcome |= effects_outcome(joint_tests(found), effects)
            elif self.design.names:
                outcome |= Outcome(tables={"tests": joint_tests(found)})
            outcome |= self.solving.covariance_table.outcome(found, self.solved.opening)
        return Fit(outcome | replace(fit.outcome, notes=[]), fit.model)

    def fit(self) -> Sums[Fit]:
        """The model and its coefficients, from `fit_sums`."""
        fit = self._reported([(yield from self._fitted())])
        return fit | Outcome(notes=[_STAND_INS] * bool(self.design.imputed))

    def _imputed_fit(self) -> Sums[Fit]:
        for copy in self._copies:
            copy.counts, copy.start = self.counts, self.start
        each = yield from self._imputations.run([copy._fitted() for copy in self._copies])
        return self._reported(each) | self._imputations.outcome()

    def _coefficients(
        self, model: Arrays, covariance: Array | None = None, freedom: int | None = None
    ) -> Coefficients:
        values = self.estimates(model)
        if covariance is None:
            return Coefficients(self.names, self.design, values, self.ratio)
        transform, _ = self.own_units(model)
        errors = transform @ covariance @ transform.T, Freedom.of(freedom, model, transform)
        return Coefficients(self.names, self.design, values, self.ratio, *errors)

    def described(self, model: Arrays, found: Coefficients | None = None) -> Outcome:
        """The coefficients and the splines' curves; without `found`, with no intervals."""
        found = found or self._coefficients(model)
        return coefficient_outcome(found) | spline_curves(found, model)

    def run(self) -> Sums[Fit]:
        fit = yield from (self._imputed_fit() if self.imputes else self.fit())
        return (yield from self.evaluation.run(fit.model, fit.outcome))

    def finished(self, fit: Fit, null: NullModel) -> Sums[Fit]:
        """The fit, with whatever its model needs to predict besides the weights."""
        yield from ()
        return fit

    def events(self, totals: Array) -> Outcome:
        """What the pooled `totals` add to the flow of rows."""
        return Outcome()

    def standardisation(self) -> Standardisation | None:
        """How the outcome's mean under each treatment is had, where that is not linear."""
        return None
