"""Fitting a model again without each fold, by its own method and from the beginning."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ...core.arrays import nested, under
from ...core.errors import CosiloError
from ..method import Abreast, Array, Arrays, Predictor, Rows, Sum, Sums
from ..method.interface import method_for
from ..method.risks import is_exact_regression
from ..method.sums import Measure
from ..procedure import Procedure
from ..training.validation import classes_of
from .assignment import dealt

NAME = "validate"  # of every sum
_PLACE = "place"  # in a silo's `local`: the fold that it is
_UNREPORTED = {"subgroups": (), "risk_at": (), "robust": False}
# A level's few events may all lie in one fold. This keeps the others' estimate finite.
_FAINT_RIDGE = 1e-8


def unscored(method: Predictor) -> Procedure:
    """The whole fit of the same model, with its counts and knots, and with nothing reported."""
    analysis, agreed = method.analysis.model_copy(update={"validation": None}), method.agreed

    def fitting(**changes: object) -> Procedure:
        options = analysis.model.model_copy(update=changes)
        copy = method_for(analysis.model_copy(update={"model": options}), agreed)
        assert isinstance(copy, Predictor)
        copy.is_scored = False
        return Procedure(copy)

    if not is_exact_regression(analysis):
        return fitting()
    agreed = replace(agreed, min_cell=1)  # the cells were cleared in all rows, and none is shown
    plain = {key: value for key, value in _UNREPORTED.items() if hasattr(analysis.model, key)}
    if method.imputes:  # with a ridge it would not do so by chained equations
        return fitting(**plain)
    with suppress(CosiloError):  # from a model that takes no ridge
        return fitting(**plain, ridge=getattr(analysis.model, "ridge", 0) or _FAINT_RIDGE)
    return fitting(**plain)


def _word(silo: str) -> int:
    return int.from_bytes(hashlib.sha256(silo.encode()).digest()[:7])


class Refits:
    """One whole fit without each fold. If each silo is a fold, `members` gives their names."""

    def __init__(
        self, method: Predictor, folds: int, members: Callable[[], Sequence[str]] | None
    ) -> None:
        self._method, self._folds, self._members = method, folds, members
        self._fits = [unscored(method) for _ in range(folds)]
        self.exact = any(sum.exact for sum in method.listed)
        reveals = "how many silos have rows in each fold"
        self._sizes = Sum(self._held, reveals, name=NAME, exact=self.exact or bool(members))
        for fold, fit in enumerate(self._fits):
            for sum in fit.sums:
                sum.set_aside(NAME, "without a fold")
                sum.measure = partial(self._without, fold, sum.measure)
        own, self._abreast = [sum for fit in self._fits for sum in fit.sums], None
        if is_exact_regression(method.analysis):
            self._abreast = Abreast({fold: fit.sums for fold, fit in enumerate(self._fits)})
            own = self._abreast.sums
        self.sums = [self._sizes, *own]

    def folds(self, rows: Rows) -> Array:
        """At a silo: the fold of each training row."""
        if self._members:
            return np.full(rows.train.height, rows.local[_PLACE])
        return rows.remember(self, partial(dealt, rows, classes_of(self._method), self._folds))

    def models(self, shown: Arrays, rows: Rows) -> Arrays:
        """At a silo: the model of each fold, under its number."""
        return shown

    def _held(self, shown: Arrays, rows: Rows) -> Arrays:
        if self._members:
            rows.local[_PLACE] = np.array(shown["members"].tolist().index(_word(rows.silo)))
            return {"silos": np.array(rows.train.height > 0, np.int64)}
        return {"silos": np.sign(np.bincount(self.folds(rows), minlength=self._folds))}

    def _without(self, fold: int, measure: Measure, shown: Arrays, rows: Rows) -> Arrays:
        def others() -> Rows:
            return replace(rows, train=rows.train.filter(self.folds(rows) != fold), memo={})

        if not self._abreast:  # a network's inputs are large, and the last fold is done with
            rows.memo.pop((self, fold - 1), None)
        seen = rows.remember((self, fold), others)
        seen = seen.in_sum(rows.step, False, under(str(fold), rows.local))
        given = dict(measure(shown, seen))
        rows.local.update(nested(str(fold), seen.local))
        return given

    def _check(self, holders: Array) -> None:
        agreed = self._method.agreed
        least = agreed.min_silos + agreed.silos - agreed.fewest(self._method.training.sample)
        if self._members and holders <= least:
            raise CosiloError(
                f"To fit this model without each silo takes {least + 1} silos with rows "
                "(min_silos, and one more). Add silos, or set a number of folds."
            )
        if not self._members and holders.min() < least:
            raise CosiloError(
                f"Each fold needs patients from {least} silos (min_silos). Set fewer folds."
            )

    def run(self) -> Sums[Arrays]:
        names = {"members": np.array([*map(_word, self._members())])} if self._members else {}
        self._check((yield from self._sizes(names))["silos"])
        runs, fits = {fold: fit.run() for fold, fit in enumerate(self._fits)}, {}
        try:
            if self._abreast:
                fits = yield from self._abreast.run(runs)
            for fold in sorted(runs.keys() - fits.keys()):
                fits[fold] = yield from runs[fold]
        except CosiloError as error:
            raise CosiloError(f"The model cannot be fitted without a fold. {error}") from None
        models = (nested(str(fold), fit.model) for fold, fit in fits.items())
        return {name: array for model in models for name, array in model.items()}
