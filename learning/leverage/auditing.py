"""The coordinator's side of the test: it pools Z'Z, and decides on the silos' verdicts."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ...core.arrays import nested
from ...core.errors import CosiloError
from ..method import Agreement, Array, Arrays, Method, Rows, Sum, Sums, Total
from ..method.rules import Terms
from ..weighting.weighing import EVENER
from .curves import ColumnAudit
from .history import WAIVE, Overlap, check_members
from .layout import STAGES, SUMMED, TERMS, Layout, packed
from .published import Published, Role
from .screening import Screening, screening_of
from .spans import Root, outside, rank
from .summands import outline

_MOST_LEFT_OUT = 0.02  # of the patients, or else min_cell of them
_UNDRAWN = (
    "The pooled mean or commonest level stands in for a few patients' missing values. Each alone "
    "lacks a feature in some level or class, so their imputed values would show their others."
)
# The earlier columns that a new one may be a combination of, and then need not be remembered.
_STANDS_FOR = {
    Role.LEVEL: [Role.LEVEL],
    Role.NUMBER: [Role.LEVEL, Role.NUMBER],
    Role.EVENT: [Role.LEVEL, Role.EVENT],
    Role.TARGET: list(SUMMED),
    Role.FLOW: [Role.LEVEL, Role.EVENT, Role.FLOW],
    Role.DRAWN: [Role.DRAWN],
}


def _at_silo(
    step: Callable[[Screening, int, Arrays], Arrays], stage: int, shown: Arrays, rows: Rows
) -> Arrays:
    return step(screening_of(rows), stage, shown)


def _cause(releases: list[Published], verdict: Total) -> Published | None:
    """The earlier release that most silos name, if any does."""
    votes = verdict["causes"][:-1]
    return releases[len(votes) - 1 - votes[::-1].argmax()] if votes.any() else None


def _refusal(cause: Published | None, verdict: Total, weighted: bool) -> CosiloError:
    whom = "one silo's own figures" if verdict["isolated"] else "single patients"
    if cause is None and weighted:
        return CosiloError(f"The weighted results would give away {whom}. {EVENER}")
    if cause is None:
        return CosiloError(
            f"This study's results would give away {whom}, and leaving a few patients out does not "
            "mend that. Merge rare levels, and leave out features in which few patients differ, "
            "or that are too many for so few patients. "
            'Give its analyses the same patients (the same filters, and missing = "drop" so that '
            f"Table 1 has the model's rows) or clearly different ones. Or {WAIVE}."
        )
    return Overlap(
        f"Set against run {cause.run} of {cause.study}, this study's results would give away "
        f"{whom}. Either their rows differ too little, or a few of that run's patients stand out "
        "in this study's terms. Use the same filters and required columns as that run, wait for "
        "more rows, leave out a term with outliers, let silos join several at a time, or "
        f"{WAIVE}."
    )


class Audit:
    """One run's leverage test. `methods` are the analyses that it covers, by their place."""

    def __init__(self, methods: Mapping[int, Method], agreed: Agreement, exact: bool) -> None:
        self._methods, self._agreed = methods, agreed
        step = partial(Sum, name="count", exact=exact, opening=True)
        self.sums: list[Sum] = []
        for stage, what in enumerate(("groups", "terms and outcomes") if methods else ()):
            products = f"the products of the {what} in this and the table's earlier releases"
            verdict = f"how many patients those {what} would single out"
            self.sums.append(step(partial(_at_silo, Screening.products, stage), products, times=2))
            self.sums.append(step(partial(_at_silo, Screening.verdict, stage), verdict))
        self._columns = ColumnAudit(exact)
        self.sums += self._columns.sums * bool(methods)
        self.refusal: CosiloError | None = None  # if leaving patients out should not be enough
        self.against: Published | None = None  # an earlier release for which some were left out
        self.left_out = 0
        self.has_undrawn = False  # whether some patients' missing values are not to be drawn
        self.hides_flow = False  # whether counts of the rows that filters took must not be shown
        self.cleared: Arrays = {}  # what silos need to remember the release
        self._dependent: dict[tuple[int, int], int] = {}  # each model's terms, by stage
        self._weighted = False

    def _root(self, sum: Sum, shown: Arrays, size: int) -> Sums[Root]:
        root = Root.of((yield from sum(shown))["products"], size)
        if root.whitener is None:
            return root
        return root.refined((yield from sum(shown | {"whitener": root.whitener}))["products"])

    def _require_terms(self, stage: int, analyses: Array, terms: Array) -> None:
        """Refuse if those who were left out have emptied a term, or left it constant."""
        for i, method in self._methods.items():
            if any(isinstance(rule, Terms) for rule in method.rules()):
                dependent = int((analyses == i).sum()) - rank(terms[:, analyses == i])
                if dependent > self._dependent.setdefault((stage, i), dependent) and self.refusal:
                    raise self.refusal

    def with_weights(self) -> None:
        """From now on it tests weighted columns too, which `_require_terms` has not yet seen."""
        self._dependent, self._weighted = {}, True

    def _leave_out(self, releases: list[Published], verdict: Total) -> None:
        cause = _cause(releases, verdict)
        self.refusal, self.against = _refusal(cause, verdict, self._weighted), self.against or cause
        most = max(self._agreed.min_cell, _MOST_LEFT_OUT * (verdict["patients"] + self.left_out))
        if not 0 < verdict["leaving"] <= most - self.left_out:
            raise self.refusal

    def run(
        self, found: Mapping[int, Arrays], earlier: list[Published], new: Published
    ) -> Sums[bool]:
        """One pass. Tells whether it is clear; if not, the silos now leave more patients out."""
        roles = {i: [s.role for s in outline(m, found[i])] for i, m in self._methods.items()}
        analyses = np.repeat(list(roles), [len(own) for own in roles.values()])
        new = new.model_copy(update={"roles": tuple(r for own in roles.values() for r in own)})
        releases, kept = [*earlier, new], (np.array(new.roles) != Role.WITHIN) & new.waived
        shown = {"releases": packed(releases)}
        for i, own in found.items():
            shown |= nested(f"findings.{i}", own)
        self.hides_flow = False
        for stage in range(len(STAGES)):
            (products, verdicts), layout = self.sums[2 * stage :][:2], Layout(releases, stage)
            root = yield from self._root(products, shown, len(layout.roles))
            places = np.flatnonzero(layout.taken[-len(analyses) :])  # among the new columns
            if not new.waived:
                check_members(layout, root)
                terms = layout.of(TERMS) & layout.new
                self._require_terms(
                    stage, analyses[places[terms[layout.new]]], root.matrix[:, terms]
                )
            verdict = yield from verdicts(shown | {"lengths": root.lengths, "root": root.matrix})
            self.left_out = 0 if new.waived else int(verdict["left_out"])
            if verdict["causes"].any():
                if not new.waived:
                    self._leave_out(releases, verdict)
                return False
            if verdict["undrawn"]:
                self.has_undrawn = True
                return False
            self.hides_flow |= bool(verdict["flow"])
            for role in SUMMED if stage else [Role.DRAWN, *[Role.FLOW] * (not self.hides_flow)]:
                among, span = layout.of([role]), layout.of(_STANDS_FOR[role]) & ~layout.new
                columns = root.matrix[:, among & layout.new]
                kept[places[among[layout.new]]] |= outside(columns, root.matrix[:, span])
        if verdict["curves"] and kept.any() and not new.waived:
            yield from self._columns.run(shown, layout)
        self.cleared = shown | {"kept": kept}
        return True

    def notes(self, method: Method) -> list[str]:
        notes = [_UNDRAWN] * (self.has_undrawn and method.imputes)
        if not self.left_out:
            return notes
        step, cause = self._agreed.min_cell, self.against
        most = step * math.ceil(self.left_out / step)  # the exact number could be a small count
        beside = f", set against run {cause.run} of {cause.study}," if cause else ""
        return [
            f"At most {most} patients were left out of every analysis, since the results{beside} "
            "would have singled them out.",
            *notes,
        ]
