"""Cross-validation, as a part of the run that goes before the model's own fit.

Only the scores of all folds together come out of it. A fold's sums are finer than any result, so
those of an exact regression are never stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...core.arrays import under
from ...core.errors import CosiloError
from ..evaluation.exact import Evaluation, is_ranked
from ..evaluation.performance import Scorable
from ..evaluation.steps import in_steps, starts_of
from ..method import Array, Arrays, Fit, Method, Outcome, Predictor, Rows, Sum, Sums
from ..method.outcome import Plot
from ..method.risks import hides_its_folds
from ..method.sums import Measure
from ..procedure import RESTARTS, Procedure
from .one_step import OneStep
from .out_of_fold import FOLD, OutOfFold
from .refits import NAME, Refits

PREFIX = "cv_"  # of its metrics
_DIGITS = 4
_NOTE = "Scores that start with cv_ are of each {} by a model that was fitted without it{}."


def _validated(method: Method) -> Predictor:
    kind = method.analysis.model.kind
    if not isinstance(method, Predictor):
        fault = f"kind {kind!r} fits no model. Remove it"
    elif method.analysis.privacy:
        fault = "each fold would spend the budget of [privacy] again. Set holdout in its place"
    elif kind == "custom" or not (isinstance(method, Scorable) or method.is_linear):
        fault = f"kind {kind!r} cannot be cross-validated. Set holdout in its place"
    elif method.training.warm_start is not None:
        fault = "the model of warm_start may have seen every fold. Remove one of them"
    else:
        return method
    raise CosiloError(f"[validation]: {fault}.")


class _AcrossSilos(Evaluation):
    """Each silo has a model of its own, so a run of like risks can be one silo's patients. Steps
    of a curve are joined until each has patients from `min_silos` silos."""

    def __init__(self, method: OutOfFold, *, exact: bool, personal: bool) -> None:
        super().__init__(method, exact=exact, personal=personal)
        reveals = "how many silos have patients in each step of the ROC curve"
        self._holders = Sum(self._in_steps, reveals, exact=exact)
        self.sums.insert(1, self._holders)

    def _in_steps(self, model: Arrays, rows: Rows) -> Arrays:
        counts = self.method.final_scores(model, rows)["train.counts"].sum(axis=0)
        return {"silos": np.sign(np.add.reduceat(counts, model["starts"]))}

    def published(self, model: Arrays, counts: Array, patients: Array) -> Sums[Arrays]:
        agreed = self.method.agreed
        steps = yield from super().published(model, counts, patients)
        if not agreed.checks:
            return steps
        starts = starts_of(steps["counts"])
        silos = (yield from self._holders(model | {"starts": starts}))["silos"]
        allowed = starts[silos >= agreed.min_silos][1:]
        return in_steps(model, counts, patients, agreed.min_cell, allowed)


class CrossValidation(Procedure):
    """Fits and scores the folds. `members` gives the silos' names, once the run has begun."""

    concludes = False

    def __init__(self, method: Method, members: Callable[[], Sequence[str]]) -> None:
        settings = method.analysis.validation
        assert settings is not None
        self.method = method = _validated(method)
        self._folds, hidden = settings.folds, hides_its_folds(method.analysis)
        self.restarts = RESTARTS * hidden
        self._fits: OneStep | Refits
        if settings.folds != "silo":
            self._fits = Refits(method, settings.folds, None)
        else:
            self._fits = OneStep(method) if hidden else Refits(method, method.agreed.silos, members)
        scoring = _AcrossSilos if settings.folds == "silo" and is_ranked(method) else Evaluation
        self._evaluation = scoring(
            OutOfFold(method), exact=self._fits.exact, personal=not method.is_linear
        )
        scores = [sum for sum in self._evaluation.sums if sum.name != "compare"]
        for sum in scores:
            sum.set_aside(NAME, "of all folds together")
            sum.measure = partial(self._scoring, sum.measure)
        self.sums = [*self._fits.sums, *scores]
        self.outcome: Outcome | None = None
        self.failure = "[validation] gave no scores. Its reason was given earlier in this run."

    def sees_test(self, sum: Sum) -> bool:
        return False

    def _scoring(self, measure: Measure, shown: Arrays, rows: Rows) -> Arrays:
        def in_folds() -> Rows:
            train = rows.train.with_columns(**{FOLD: self._fits.folds(rows)})
            return replace(rows, train=train.sort(FOLD, maintain_order=True), memo={})

        seen = rows.remember(self, in_folds).in_sum(rows.step, False, rows.local)
        return dict(measure(self._fits.models(shown, rows), seen))

    def _scores(self) -> Sums[Outcome]:
        models = yield from self._fits.run()
        first = under("0", models)
        common = {name: first[name] for name in OutOfFold.COMMON if name in first}
        classes = {a.tobytes() for name, a in models.items() if name.endswith(".classes")}
        if len(classes) > 1:
            raise CosiloError("One fold has all the rows of a class. List the target's classes.")
        self._evaluation.method.counts = replace(self.method.counts, holds_test=False)
        return (yield from self._evaluation.run(models | common)).outcome

    def run(self) -> Sums[Fit]:
        try:
            scores = yield from self._scores()
        except CosiloError as error:
            self.failure = f"[validation]: {error}"
            raise CosiloError(self.failure) from None
        digits = self.method.agreed.digits(_DIGITS)
        metrics = {
            PREFIX + name.removeprefix("train_"): float(f"{value:.{digits}g}")
            for name, value in scores.metrics.items()
        }
        plots: dict[str, Plot] = {
            name: replace(plot, title=plot.title.replace("training rows", "cross-validated"))
            for name, plot in scores.plots.items()
        }
        fold = "silo" if self._folds == "silo" else f"of {self._folds} folds of patients"
        how = ", in one corrected Newton step" * isinstance(self._fits, OneStep)
        notes = [_NOTE.format(fold, how), *scores.notes]
        self.outcome = Outcome(metrics=metrics, tables=scores.tables, plots=plots, notes=notes)
        return Fit(self.outcome)

    def restored(self, text: str) -> Fit:
        self.outcome = (fit := super().restored(text)).outcome
        return fit


class Validated(Procedure):
    """The model's own fit, on all its training rows, with the scores of its cross-validation."""

    def __init__(self, validation: CrossValidation) -> None:
        super().__init__(validation.method, cleared=True)
        self._validation = validation

    def run(self) -> Sums[Fit]:
        if (scores := self._validation.outcome) is None:
            raise CosiloError(self._validation.failure)
        fit = yield from super().run()
        if not any(name.startswith("test_") for name in fit.outcome.metrics):
            return fit | scores  # its tables and plots replace those of the training rows
        tables = {PREFIX + name: table for name, table in scores.tables.items()}
        plots = {PREFIX + name: plot for name, plot in scores.plots.items()}
        return fit | replace(scores, tables=tables, plots=plots)
