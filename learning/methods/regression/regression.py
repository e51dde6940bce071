"""What all regressions share: which fits are made, and what is reported of them."""

from functools import partial
from typing import Self

from ....core.arrays import under
from ...evaluation.exact import Evaluation
from ...method import Array, Arrays, Fit, Outcome, Sum, Sums
from ...method.abreast import Abreast
from ...method.outcome import Table
from ...method.sums import Total
from .effects import Effects, effects_outcome
from .freedom import Freedom
from .inference import Coefficients, coefficient_outcome
from .joint_tests import joint_tests
from .objective import NullModel, Solved
from .solving import Solving
from .specification import Regressed, Specification
from .splines import spline_curves
from .standardisation import Standardisation


def _first_progress(first: Sum, shown: Arrays, total: Total) -> dict[str, float]:
    """Of sums that run abreast, for as long as the first part is among them."""
    own = Total(under("0", total), total.silos)
    return first.progress(under("0", shown), own) if own else {}


class Regression(Specification[Regressed]):
    def solving_sums(self) -> list[Sum]:
        """Those of one fit, which each subgroup's model makes too."""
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

    def _estimated(self) -> Sums[tuple[Solved, Coefficients, dict[str, Table]]]:
        """The fit, its coefficients, and the tables of any treatment."""
        if self.treatment:
            self.treatment.check(self.counts)
        solved = yield from self.solving.run()
        found = self._coefficients(solved.model, solved.covariance, solved.freedom)
        if not self.treatment:
            return solved, found, {}
        measured = yield from self.effects.run(solved, found)
        return solved, found, self.effects.tables(found, [measured])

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
            outcome |= self.solving.covariance_table.outcome(found, self.solved.opening)
        outcome = Outcome(notes=self.solved.notes) | outcome
        if self.solved.weighed:
            outcome |= self.solved.weighed.outcome
        fit = Fit(outcome, self.solved.model) | self.events(self.solved.opening["sums"])
        return (yield from self.finished(fit, self.solved.null))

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
        fit = yield from self.fit()
        return (yield from self.evaluation.run(fit.model, fit.outcome))

    def finished(self, fit: Fit, null: NullModel) -> Sums[Fit]:
        """With whatever its model needs to predict, besides the weights."""
        yield from ()
        return fit

    def events(self, totals: Array) -> Outcome:
        """What the pooled `totals` add to the flow of rows."""
        return Outcome()

    def standardisation(self) -> Standardisation | None:
        """How the outcome's mean under each treatment is had, where that is not linear."""
        return None
