"""A method: the columns that it reads, its chain of phases, and what comes of them."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import polars as pl

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ..cells.columns import Column
from . import study
from .kinds import method_class
from .outcome import Outcome
from .sums import Agreement, Phase

ALONE = Agreement(silos=1, quorum=1, min_silos=1, min_cell=0)


class Method(ABC):
    """Built alike at every silo and at the coordinator, from the approved analysis.

    The constructor raises `CosiloError` for settings that do not go together.
    """

    Options: ClassVar[type[study.Options]] = study.Options
    has_private_form: ClassVar[bool] = False
    fits: ClassVar[bool] = False  # whether it has a use for [training]
    default_missing: ClassVar[str] = "drop"  # anything else keeps rows with missing features

    def __init__(self, analysis: study.AnalysisSettings, agreed: Agreement) -> None:
        if analysis.privacy is not None and not self.has_private_form:
            raise CosiloError(
                f"Kind {analysis.model.kind!r} has no differentially private form. "
                "Remove [privacy], or choose a kind that has one."
            )
        self.analysis = analysis
        self.training = analysis.training
        self.agreed = agreed

    def outcomes(self) -> list[Column]:
        """The columns besides the features: target, time, event and the like."""
        return []

    def features(self) -> list[Column]:
        """`[features]`, less any that also serve as an outcome."""
        taken = {column.name for column in self.outcomes()}
        return [
            Column(
                name,
                "level" if feature.levels else feature.type,
                feature.levels,
                feature.merge,
                required=(feature.missing or self.default_missing) == "drop",
            )
            for name, feature in self.analysis.features.items()
            if name not in taken
        ]

    def columns(self) -> list[Column]:
        return self.features() + self.outcomes()

    def versions(self) -> dict[str, str]:
        """At a silo: libraries whose version must be the same in all silos."""
        return {}

    @abstractmethod
    def phases(self) -> list[Phase]:
        """Every phase that may run, in order. It depends on the analysis and terms alone."""

    @abstractmethod
    def outcome(self, state: Arrays) -> Outcome:
        """At the coordinator, from the final state."""


class Predictor(Method):
    """A method that leaves a model: those entries of its state that `model` picks."""

    fits = True
    requirements: ClassVar[tuple[str, ...]] = ()  # packages that `predict` needs beyond the core
    default_metric: str  # for promotion and early stopping, without "test_"

    # The champion and its arrays, when there is one to be scored on the same held-out rows.
    champion: "tuple[Predictor, Arrays] | None" = None

    @property
    def metric(self) -> str:
        chosen = self.training.metric or self.default_metric
        return chosen.removeprefix("test_").removeprefix("train_")

    @property
    def compared_metric(self) -> str:
        """The metric on which the new model and the champion are set side by side."""
        return self.metric

    @abstractmethod
    def model(self, state: Arrays) -> Arrays:
        """What prediction needs. A warm start begins with these arrays as its state."""

    @abstractmethod
    def predict(self, model: Arrays, frame: pl.DataFrame) -> pl.DataFrame:
        """One row for each of `frame`, which lacks no required feature, with `prediction`.

        At a silo, `model` also holds that silo's last `local`, nested under "local".
        """

    @abstractmethod
    def score(self, model: Arrays, frame: pl.DataFrame) -> Arrays:
        """Sums over one silo's rows, of which there may be none, for `metrics`."""

    @abstractmethod
    def metrics(self, sums: Arrays) -> dict[str, float]:
        """Metrics from the total of `score`, without a prefix. Undefined ones are left out."""

    def score_outcome(self, sums: Arrays) -> Outcome:
        """Plots and tables from the total of `score`."""
        return Outcome()

    def private_columns(self, names: tuple[str, ...]) -> list[Column]:
        """How to read the columns that a silo's own file lists as `private`, if at all."""
        return []


def method_for(analysis: study.AnalysisSettings, agreed: Agreement = ALONE) -> Method:
    return method_class(analysis.model.kind, analysis.privacy is not None)(analysis, agreed)


def merged(first: Outcome, second: Outcome) -> Outcome:
    return replace(
        first,
        coefficients=first.coefficients | second.coefficients,
        metrics=first.metrics | second.metrics,
        tables=first.tables | second.tables,
        plots=first.plots | second.plots,
        notes=first.notes + second.notes,
    )
