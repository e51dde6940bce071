"""The chain of phases that private models share, and how it divides a run's privacy."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property

import polars as pl

from ...core.arrays import Array, Arrays
from ...core.errors import CosiloError
from ...core.settings import suggestion
from ..features.design import Design
from ..method.interface import Predictor
from ..method.study import AnalysisSettings, Training
from ..method.sums import Phase
from .bounds import Bounds
from .evaluation import NoisyCompare, NoisyEvaluate
from .scaling import NoisyCount, NoisyImpute, NoisyScale

# Shares of the cost to a training patient. The fit gets the rest.
_COUNT, _IMPUTE, _SCALE, _TRAINING_SCORE = 0.015, 0.04, 0.12, 0.05
_COMPARE = 0.5  # of the cost to a held-out patient

_CLASSIFIED = ("loss", "accuracy", "accuracy_silo_mean")
_NUMERIC = ("loss", "rmse", "mae", "r2")
METRICS = {
    "binary": (*_CLASSIFIED, "auroc"),
    "multiclass": _CLASSIFIED,
    "regression": _NUMERIC,
    "poisson": (*_NUMERIC, "deviance"),
}
_ALWAYS_READ = ("strategy", "rounds", "seed", "quorum", "deadline", "warm_start", "metric")


def check_settings(analysis: AnalysisSettings, read: Iterable[str] = ()) -> None:
    """Refuse what a private fit would ignore. `read` are further `[training]` keys that it uses."""
    assert analysis.privacy is not None
    training, kind = analysis.training, analysis.model.kind
    if analysis.privacy.protect != "patient":
        raise CosiloError(f'Kind {kind!r} protects each patient; remove protect = "silo".')
    if training.strategy not in (None, "fedavg"):
        raise CosiloError(
            f"Strategy {training.strategy!r} has no differentially private form for kind "
            f'{kind!r}. Remove strategy, or set it to "fedavg".'
        )
    for key, field in Training.model_fields.items():
        if (
            key not in (*_ALWAYS_READ, "all_rows", *read)
            and getattr(training, key) != field.default
        ):
            raise CosiloError(
                f"[training] {key} has no use under [privacy], where each step is one noisy sum "
                "over all rows of all silos, and only the last model is scored. Remove it."
            )


def paced(rounds: int, least: int) -> tuple[int, int]:
    """At least `least` steps in whole rounds, and the steps of one round."""
    each = math.ceil(least / rounds)
    return each * rounds, each


class PrivatePredictor(Predictor):
    """Goes before a kind's own class among the bases, and replaces its phases."""

    has_private_form = True
    design: Design
    target: str
    task: str  # a key of METRICS
    classes: tuple[str, ...] = ()

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self)

    def check(self) -> None:
        """The end of a subclass's constructor."""
        _ = self.bounds
        if self.metric not in (known := METRICS[self.task]):
            raise CosiloError(
                f"A private run has no metric {self.metric!r}; {suggestion(self.metric, known)}"
            )

    def actual(self, frame: pl.DataFrame) -> Array:
        """The target: 0 or 1, a class's position, or a number within its bounds."""
        return self.bounds.applied(frame)[self.target].to_numpy()

    def outcome_columns(self, frame: pl.DataFrame) -> list[Array]:
        """Values whose center and scale the fit needs, the target first."""
        return [self.actual(frame)]

    def opened(self, state: Arrays) -> Arrays:
        """The first state, given a warm start's model or nothing."""
        return state

    @abstractmethod
    def fit(self, share: float) -> Phase: ...

    def phases(self) -> list[Phase]:
        design, bounds = self.design, self.bounds
        phases: list[Phase] = [NoisyCount(self, _COUNT, self.opened)]
        left = 1 - _COUNT - _SCALE - _TRAINING_SCORE
        if design.imputed:
            phases.append(NoisyImpute(self, _IMPUTE, design, bounds))
            left -= _IMPUTE
        compared = 0 if self.champion is None else _COMPARE
        phases += [
            NoisyScale(self, _SCALE, design, bounds, self.outcome_columns),
            self.fit(left),
            NoisyEvaluate(self, 1 - compared, "test"),
            NoisyEvaluate(self, _TRAINING_SCORE, "train"),
        ]
        return [*phases, NoisyCompare(self, compared)] if compared else phases
