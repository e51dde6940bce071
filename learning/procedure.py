"""The parts of a run. Each lists its sums, which a silo answers only in that order."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from ..core.errors import CosiloError
from ..core.results import FLOW
from .disclosure.counts import Counting
from .disclosure.knots import Placement
from .leverage.clearance import PASSES, Clearance
from .method import Fit, Method, Outcome, Predictor, Sum, Sums
from .method.rules import Counts
from .method.study import Study, Training
from .training.learner import Learner
from .training.stopping import stops_early
from .training.supervised import Supervised
from .training.validation import Validation

_ALWAYS_READ = ("seed", "quorum", "deadline", "all_rows")
RESTARTS = 5


class Procedure:
    """A method's sums, after its counts. Under `[privacy]`, noise takes their place."""

    # If it has any, its totals are finer than its results and are never stored. So after a crash
    # it begins again, and once it has ended only `stored` is kept.
    restarts = 0
    concludes = True  # whether its fit is an analysis's result

    def __init__(self, method: Method, *, cleared: bool = False) -> None:
        """`cleared` tells that a study's clearance makes its counts."""
        for key, setting in Training.model_fields.items():
            is_set = getattr(method.analysis.training, key) != setting.default
            if is_set and key not in (*_ALWAYS_READ, *method.settings()):
                raise CosiloError(f"[training] {key} {method.why_unused}")
        self.method, self.sums, self._counting = method, method.listed, None
        self._run = method.run
        if isinstance(method, Learner | Supervised) and stops_early(method):
            validation = Validation(method)
            self.sums, self._run = validation.sums, validation.run
        if method.analysis.privacy is not None:
            if any(sum.release is None for sum in self.sums):
                raise CosiloError("This model has a sum without noise, so it cannot use [privacy].")
        elif not cleared:
            self._counting = Counting(method, exact=any(sum.exact for sum in self.sums))
            self._placement = Placement(method, exact=self._counting.sums[0].exact)
            self.sums = [*self._counting.sums, *self._placement.sums, *self.sums]
        elif method.leverage_tested and not isinstance(method, Predictor):
            self.restarts = RESTARTS

    def sees_test(self, sum: Sum) -> bool:
        """Whether the sum may draw on held-out rows. The counts see to that themselves."""
        if sum.release or (self._counting and sum in self._counting.sums):
            return True
        return self.method.counts.has_test(self.method.agreed, sum.sample)

    def run(self) -> Sums[Fit]:
        if self._counting is not None:
            yield from self._counting.run()
            yield from self._placement.run()
        result = yield from self._run()
        fit = result if isinstance(result, Fit) else Fit(result)
        if not isinstance(fit.outcome, Outcome) or any(map(np.ndim, fit.outcome.metrics.values())):
            raise CosiloError("The method's `run` must return an Outcome, with numbers as metrics.")
        account = self.method.counts.account
        if FLOW not in account.tables:
            return fit
        flow = account.tables[FLOW] + fit.outcome.tables.get(FLOW, [])
        return fit | replace(account, tables={FLOW: flow})

    def stored(self, fit: Fit) -> str:
        return json.dumps(asdict(fit.outcome))

    def restored(self, text: str) -> Fit:
        return Fit(_outcome(json.loads(text)))


def _outcome(stored: Any) -> Outcome:
    return TypeAdapter(Outcome).validate_python(stored)


class Clearing(Procedure):
    """The disclosure checks that open a study without `[privacy]`. Each pass is a restart."""

    restarts = PASSES + RESTARTS
    concludes = False

    def __init__(self, study: Study, methods: Mapping[str, Method], exact: bool) -> None:
        self.clearance, self._methods = Clearance(study, methods, exact), methods
        self.method, self.sums = next(iter(methods.values())), self.clearance.sums

    def sees_test(self, sum: Sum) -> bool:
        return True

    def run(self) -> Sums[Fit]:
        yield from self.clearance.run()
        return Fit(Outcome())

    def stored(self, fit: Fit) -> str:
        counts = [
            vars(found) | {"cells": [*found.cells.items()], "account": asdict(found.account)}
            for found in (method.counts for method in self._methods.values())
        ]
        return json.dumps([self.clearance.skipped, counts], default=np.ndarray.tolist)

    def restored(self, text: str) -> Fit:
        self.clearance.skipped, counts = json.loads(text)
        for method, found in zip(self._methods.values(), counts, strict=True):
            method.counts = replace(
                Counts(**found),
                cells={tuple(cell): size for cell, size in found["cells"]},
                usable=np.array(found["usable"], bool),
                merged=np.array(found["merged"], np.int64).reshape(-1, 3),
                account=_outcome(found["account"]),
            )
        return Fit(Outcome())
