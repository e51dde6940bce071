"""`[search]`: each candidate is cross-validated, and only the best is fitted and tested.

Silos approve the sums of every candidate's fit. A run skips all but the winner's.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...core.errors import CosiloError
from ...core.results import SEARCH, Cell, Table
from ..evaluation.scores import gain
from ..method import AnalysisSettings, Fit, Method, Outcome, Predictor, Sums
from ..method.interface import method_for
from ..procedure import Procedure
from .cross_validation import PREFIX, CrossValidation, Validated

_NOTE = (
    "Candidate {} of {} had the best cv_{} and is the model. Since they chose it, its cv_ scores "
    "flatter it a little. Held-out rows had no part in the choice."
)


class _Candidate(CrossValidation):
    """The cross-validation of one candidate. If it cannot be fitted, the others go on."""

    def __init__(
        self, base: Predictor, analysis: AnalysisSettings, members: Callable[[], Sequence[str]]
    ) -> None:
        self._base = base
        super().__init__(method_for(analysis, base.agreed), members)
        assert isinstance(self.method, Predictor)
        self.method.champion = base.champion
        if self.method.columns() != base.columns():
            raise CosiloError("[search]: all candidates must read the same columns in one way.")

    def run(self) -> Sums[Fit]:
        self._take_counts()
        try:
            return (yield from super().run())
        except CosiloError as error:
            self.outcome = Outcome(notes=[str(error)])
            return Fit(self.outcome)

    def restored(self, text: str) -> Fit:
        self._take_counts()
        return super().restored(text)

    def _take_counts(self) -> None:
        """Takes the study's counts. A grid can aim at any model, so scores are always rounded."""
        self.method.counts = replace(self._base.counts, other_models=True)


class _Final(Validated):
    def __init__(self, search: "Search", place: int) -> None:
        super().__init__(search.candidates[place])
        self._search, self._place = search, place

    def run(self) -> Sums[Fit]:
        self.concludes = self._search.winner() == self._place
        if not self.concludes:
            return Fit(Outcome())
        return (yield from super().run()) | self._search.outcome()


def _cell(value: object) -> Cell:
    is_plain = isinstance(value, str | int | float) and not isinstance(value, bool)
    return value if is_plain else json.dumps(value)  # type: ignore[return-value]


class Search:
    """A search's procedures. `base` is the method without the searched keys, for the counts."""

    def __init__(
        self,
        base: Method,
        candidates: Sequence[tuple[Mapping[str, object], AnalysisSettings]],
        members: Callable[[], Sequence[str]],
    ) -> None:
        if not isinstance(base, Predictor):
            raise CosiloError(f"[search]: kind {base.options.kind!r} fits no model. Remove it.")
        if base.metric.endswith("_silo_mean"):
            raise CosiloError("[search]: folds give no mean over silos. Name another metric.")
        self._metric, self._settings = base.metric, [settings for settings, _ in candidates]
        self.candidates = [_Candidate(base, analysis, members) for _, analysis in candidates]
        finals = (_Final(self, place) for place in range(len(candidates)))
        self.procedures: list[Procedure] = [*self.candidates, *finals]

    def _outcomes(self) -> list[Outcome]:
        return [candidate.outcome or Outcome() for candidate in self.candidates]

    def winner(self) -> int:
        """The place of the candidate with the best score, or of the first among equals."""
        outcomes, name = self._outcomes(), PREFIX + self._metric
        scores = {i: each.metrics[name] for i, each in enumerate(outcomes) if name in each.metrics}
        if not scores:
            reasons = " ".join(outcomes[0].notes)
            raise CosiloError(f"[search]: no candidate has a {name}. {reasons}")
        return max(scores, key=lambda place: gain(self._metric, scores[place], 0))

    def outcome(self) -> Outcome:
        winner, outcomes = self.winner(), self._outcomes()
        names = dict.fromkeys([PREFIX + self._metric, PREFIX + "loss"])
        table: Table = [
            {"candidate": place + 1}
            | {key: _cell(value) for key, value in settings.items()}
            | {name: outcomes[place].metrics.get(name) for name in names}
            | {"chosen": "yes" if place == winner else "no"}
            for place, settings in enumerate(self._settings)
        ]
        notes = [_NOTE.format(winner + 1, len(table), self._metric)] + [
            f"Candidate {place + 1} has no scores. {' '.join(each.notes)}"
            for place, each in enumerate(outcomes)
            if not each.metrics
        ]
        return Outcome(tables={SEARCH: table}, notes=notes)
