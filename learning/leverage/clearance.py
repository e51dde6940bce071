"""The clearance of a study: all its analyses are counted and tested before any is fitted.

A pass counts each analysis, and then tests the columns that they would sum. If it singles patients
out, their silos leave them out and another pass begins.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ...core.errors import CosiloError
from ..disclosure.counts import Counting
from ..disclosure.crosstab import Crosstab
from ..disclosure.knots import Placement
from ..method import Abreast, Arrays, Method, Outcome, Predictor, Rows, Sum, Sums
from ..method.rules import MOST_TIMES, Reported, Tabulated
from ..method.study import Study
from ..method.sums import Measure
from ..weighting.weighing import Weighing
from ..weighting.weighting import weighting_of
from .auditing import Audit
from .history import Overlap, earlier_releases
from .layout import packed, unpacked
from .published import Published
from .screening import draws_curves, screening_of, tested
from .summands import findings

PASSES = 20


def _of_analysis(name: str, measure: Measure, shown: Arrays, rows: Rows) -> Arrays:
    return dict(measure(shown, screening_of(rows).rows[name]))


def _commit(shown: Arrays, rows: Rows) -> Arrays:
    screening_of(rows).commit(shown)
    return {"silos": np.array(1)}


class Clearance:
    # The coordinator sets these before `run`.
    run_id: str
    recall: Callable[[], Mapping[str, Sequence[Published]]]  # the releases that each member lists
    may_skip = False  # whether too few new rows are no failure, as in a schedule

    def __init__(self, study: Study, methods: Mapping[str, Method], exact: bool) -> None:
        self._study, self._tested = study, tested(methods)
        agreed = next(iter(methods.values())).agreed
        self._countings = [Counting(method, exact=exact) for method in methods.values()]
        # Each analysis's counts, and after them any table's cells, which settle what it shows.
        self._parts: dict[int, Counting | Crosstab] = dict(enumerate(self._countings))
        for i, method in self._tested.items():
            for rule in (rule for rule in method.rules() if isinstance(rule, Tabulated)):
                self._parts[len(methods) + i] = Crosstab(rule, agreed)
        self._names = list(methods) * 2
        placements = (Placement(method, exact=exact) for method in methods.values())
        self._placements = {i: each for i, each in enumerate(placements) if each.sums}
        self._weighings = {
            i: Weighing(method, weighting)
            for i, method in self._tested.items()
            if (weighting := weighting_of(method))
        }
        owned = [(i, part.sums) for i, part in (*self._parts.items(), *self._placements.items())]
        for i, sums in (*owned, *((i, each.settling) for i, each in self._weighings.items())):
            for sum in sums:
                sum.measure = partial(_of_analysis, self._names[i], sum.measure)
        # Those with a propensity model go abreast, and then those without.
        kinds = [
            {i: each.settling for i, each in self._weighings.items() if each.has_model == has}
            for has in (True, False)
        ]
        self._weights = [(list(kind), Abreast(kind)) for kind in kinds if kind]
        self._counts = Abreast({i: part.sums for i, part in self._parts.items()})
        self._knots = Abreast({i: each.sums for i, each in self._placements.items()})
        self._audit = Audit(self._tested, agreed, exact)
        self.commit = Sum(_commit, "that all are ready", name="count", exact=exact, opening=True)
        weights = [sum for _, abreast in self._weights for sum in abreast.sums]
        for sum in weights:
            sum.optional = True
        self.sums = [
            *self._counts.sums,
            *self._knots.sums,
            *weights,
            *self._audit.sums,
            self.commit,
        ]
        self._earlier: list[Published] = []
        self.skipped: str | None = None  # why, if it has nothing new to publish

    def _named(self, i: int, error: CosiloError) -> CosiloError:
        name = self._names[i].removeprefix(self._study.name)[1:]
        return CosiloError(f"Analysis {name}: {error}" if name else error)

    def _count(self, i: int) -> Sums[Any]:
        try:
            return (yield from self._parts[i].run())
        except CosiloError as error:  # it passed before any patients were left out
            raise self._audit.refusal or self._named(i, error) from None

    def _weigh(self, i: int) -> Sums[Arrays]:
        try:
            return (yield from self._weighings[i].settled())
        except CosiloError as error:
            raise self._named(i, error) from None

    def _refuse_small(self) -> None:
        for i, weighing in self._weighings.items():
            try:
                weighing.refuse_small()
            except CosiloError as error:
                raise self._named(i, error) from None

    def _with_grids(self, earlier: list[Published], new: Published) -> Published:
        """The first grid settles a column's steps, or curves on two grids could be subtracted."""
        curves = [
            (m, replace(r, column=m.derivation.identity(r.column)))
            for m in self._tested.values()
            for r in m.rules()
            if isinstance(r, Reported)
        ]
        added = {}
        for column, accumulates in sorted({(r.column, r.accumulates) for _, r in curves}):
            grids = [grid for old in earlier for name, grid in old.grids if name == column]
            own = {time for _, rule in curves if rule.column == column for time in rule.times}
            if not grids or (accumulates and own.difference(*grids)):
                added[column] = tuple(sorted(own))[:MOST_TIMES]
                grids.append(added[column])
            times = list(dict.fromkeys(chain(*grids))) if accumulates else grids[0]
            for method in (method for method, rule in curves if rule.column == column):
                method.counts = replace(method.counts, times=times)
        return new.model_copy(update={"grids": tuple(added.items())})

    def _passes(self) -> Sums[None]:
        """Weights are found only once a pass without them is clear, since that sums values."""
        study, waived, weighs = self._study, self._study.waive is not None, False
        for _ in range(PASSES):
            tallies = yield from self._counts.run({i: self._count(i) for i in self._parts})
            yield from self._knots.run({i: each.run() for i, each in self._placements.items()})
            if not self._tested:
                return
            countings, lists = self._countings, self.recall()
            found = {
                i: findings(countings[i], tallies.get(len(countings) + i)) for i in self._tested
            }
            for places, abreast in self._weights * weighs:
                settled = yield from abreast.run({i: self._weigh(i) for i in places})
                found |= {i: found[i] | shown for i, shown in settled.items()}
            silos = tuple(sorted(lists))
            new = Published(run=self.run_id, study=study.name, silos=silos, waived=waived)
            new = new.model_copy(update={"scored": any(own["tested"] for own in found.values())})
            self._earlier = earlier = earlier_releases(lists, new)
            if (yield from self._audit.run(found, earlier, self._with_grids(earlier, new))):
                if weighs or not self._weighings:
                    return self._refuse_small()
                weighs = True
                self._audit.with_weights()
        raise self._audit.refusal or CosiloError(
            "Even with a waiver, this study singles out too many patients. Leave features out."
        )

    def run(self) -> Sums[None]:
        """Refuses the study, skips it, or leaves each method its `counts`."""
        audit = self._audit
        try:
            yield from self._passes()
        except Overlap as overlap:
            if not self.may_skip:
                raise
            self.skipped = f"Skipped. {overlap}"
            return
        if self.may_skip and audit.against and not audit.cleared["kept"].any():
            self.skipped = f"Skipped. Too few rows are new since run {audit.against.run}."
        yield from self.commit(audit.cleared)
        for counting in self._countings:
            method, lines = counting.method, counting.lines
            lines = lines.without_unused() if audit.hides_flow and method.analysis.where else lines
            counts = lines.stated(method.counts, singled_out=audit.left_out > 0)
            account = counts.account | Outcome(notes=audit.notes(method))
            waived = self._study.waive is not None if method in self._tested.values() else None
            rivals = self._has_rivals(method)
            if method in self._tested.values() and draws_curves(method):
                counts = replace(counts, releases=packed(self._beside_curves()).tobytes().decode())
            method.counts = replace(counts, account=account, waived=waived, other_models=rivals)

    def _beside_curves(self) -> list[Published]:
        """The table's releases. A curve's own columns add nothing to its steps."""
        *earlier, new = unpacked(self._audit.cleared["releases"])
        own = new.with_columns(np.flatnonzero(self._audit.cleared["kept"]))
        return [*earlier, own] if earlier or len(self._tested) > 1 else []

    def _has_rivals(self, method: Method) -> bool:
        """Whether other models may be scored on its held-out rows. A repeat is no other model,
        unless a setting such as a ridge can move it while its columns stay the same."""
        if not self._tested:
            return False
        is_new = self._audit.cleared["kept"].any() or not method.is_settled
        models = sum(isinstance(other, Predictor) for other in self._tested.values())
        return models > 1 or sum(old.scored for old in self._earlier) + bool(is_new) > 1
