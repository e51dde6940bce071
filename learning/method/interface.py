"""A method: the columns that it reads, the sums that it may ask for, and what it does with them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import ClassVar, Generic, cast, get_args

import polars as pl
from typing_extensions import TypeVar

from ...core.arrays import NO_ARRAYS, Arrays, nested
from ...core.errors import CosiloError
from ...core.settings import suggestion
from ..cells.columns import Column
from ..cells.derived.derivation import Derivation
from ..cells.filters import has_limits
from . import study
from .agreement import ALONE, Agreement
from .kinds import method_class
from .outcome import Fit, Outcome
from .packages import installed
from .rows import Rows
from .rules import Counts, Rule
from .sums import Sum, Sums

Own = TypeVar("Own", bound=study.Options, default=study.Options, covariant=True)


class Method(ABC, Generic[Own]):
    """Built alike at every silo and at the coordinator, from the approved analysis.

    `Method[SomeOptions]` names the keys of its `[model]`. The constructor raises `CosiloError` for
    settings that do not go together.
    """

    Options: ClassVar[type[study.Options]] = study.Options
    # Raise it when its sums or defaults change: silos must then upgrade, and approve it again.
    version: ClassVar[int] = 1
    has_private_form: ClassVar[bool] = False
    fits: ClassVar[bool] = False  # whether a study's [training] is meant for it
    is_linear: ClassVar[bool] = False  # all that it publishes is made of sums of its columns
    default_missing: ClassVar[str] = "drop"  # anything else keeps rows with missing features
    feature_keys: ClassVar[tuple[str, ...]] = ("knots", "grid")  # which of these two it reads
    why_unused = "means nothing to this kind. Remove it, or move it to the analysis that it is for."

    # The engine sets these before `run`.
    counts = Counts()
    start = NO_ARRAYS  # the model of a warm start

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            cls.Options = next((a for a in get_args(base) if isinstance(a, type)), cls.Options)

    def __init__(self, analysis: study.AnalysisSettings, agreed: Agreement) -> None:
        if analysis.privacy is not None and not self.has_private_form:
            raise CosiloError(
                f"Kind {analysis.model.kind!r} has no differentially private form. "
                "Remove [privacy], or choose a kind that has one."
            )
        self.analysis, self.training, self.agreed = analysis, analysis.training, agreed
        self.options = cast(Own, analysis.model.read_as(self.Options))
        self.parts: list[Method] = []  # methods within this one, whose columns and rules hold too

    @property
    def leverage_tested(self) -> bool:
        """Whether the leverage test covers it. Without that or noise, operators accept a risk."""
        return self.is_linear and not self.analysis.privacy and self.analysis.model.code() is None

    @property
    def imputes(self) -> bool:
        """Whether it draws missing values at random, given each patient's other values."""
        return False

    @property
    def is_settled(self) -> bool:
        """Whether its columns and rows alone settle its result, and no setting can move it."""
        return False

    def with_parts(self) -> "list[Method]":
        return [self, *(method for part in self.parts for method in part.with_parts())]

    def outcomes(self) -> list[Column]:
        """The columns besides the features: target, time, event and the like."""
        return []

    def features(self) -> list[Column]:
        """The columns of `[features]`, less any that also serve as an outcome."""
        taken = {column.name for method in self.with_parts() for column in method.outcomes()}
        return [
            feature.column(name, (feature.missing or self.default_missing) == "drop")
            for name, feature in self.analysis.features.items()
            if name not in taken
        ]

    def columns(self) -> list[Column]:
        """All the columns that the method and its parts read, each once."""
        found: dict[str, Column] = {}
        for method in self.with_parts():
            for column in method.features() + method.outcomes():
                found[column.name] = column.merged(found.get(column.name))
        return list(found.values())

    @cached_property
    def derivation(self) -> Derivation:
        return self.analysis.derivation(self.columns())

    def sources(self, columns: list[Column] | None = None) -> list[Column]:
        """The table's own columns behind these, by default all its `columns`, and its filters."""
        filtered = [
            Column(name, "number" if has_limits(condition) else "text")
            for name, condition in self.analysis.where.items()
        ]
        return self.derivation.sources((self.columns() if columns is None else columns) + filtered)

    def rules(self) -> list[Rule]:
        """What the disclosure checks must know besides its columns."""
        return []

    def settings(self) -> Collection[str]:
        """The keys of `[training]` that it reads. Setting another is an error: `why_unused`."""
        return ()

    def versions(self) -> dict[str, str]:
        """At a silo: libraries whose version must be the same in all silos."""
        return {code: installed(code)} if (code := self.analysis.model.code()) else {}

    @abstractmethod
    def sums(self) -> list[Sum]:
        """Every sum that `run` may ask for, in order: what silos approve, price and keep to."""

    @cached_property
    def listed(self) -> list[Sum]:
        """The result of `sums`, which builds any parts and so must be called only once."""
        return self.sums()

    @abstractmethod
    def run(self) -> Sums[Outcome | Fit]:
        """The analysis itself. It runs at the coordinator, once the disclosure checks pass."""


class Predictor(Method[Own]):
    """A method that leaves a model, which is named arrays."""

    fits = True
    requirements: ClassVar[tuple[str, ...]] = ()  # packages that `predict` needs beyond the core
    model_arrays: ClassVar[tuple[str, ...]] = ("weights",)  # their names, up to any dot
    default_metric: str  # for promotion and `stop_at`, without "test_"
    metric_names: tuple[str, ...] = ()  # all that `metrics` can give; if listed, no other is taken

    is_scored = True  # a copy that is fitted for one fold is not

    # The champion and its arrays, when there is one to be scored on the same held-out rows.
    champion: "tuple[Predictor, Arrays] | None" = None

    @property
    def metric(self) -> str:
        chosen = self.training.metric or self.default_metric
        return chosen.removeprefix("test_").removeprefix("train_")

    @cached_property
    def listed(self) -> list[Sum]:
        """The metric is checked here, so that a stored model predicts whatever its study named."""
        sums, known = self.sums(), self.metric_names
        if (self.training.metric or "").startswith("train_"):
            raise CosiloError(
                "[training] metric is never taken on the training rows. Remove its 'train_'."
            )
        if known and self.metric not in known:
            raise CosiloError(
                f"[training] metric: this model gives no {self.metric!r}; "
                f"{suggestion(self.metric, known)}"
            )
        return sums

    @property
    def compared_metric(self) -> str:
        """The metric on which the new model and the champion are set side by side."""
        return self.metric

    def model(self, state: Arrays) -> Arrays:
        """The model to store: those of the state's arrays that prediction needs."""
        return {name: a for name, a in state.items() if name.partition(".")[0] in self.model_arrays}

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

    def final_scores(self, model: Arrays, rows: Rows) -> Arrays:
        """At a silo: `score` of the finished model, under "train" and, if allowed, "test"."""
        model = seen_at_silo(model, rows)
        sums = nested("train", self.score(model, rows.train))
        return sums | (nested("test", self.score(model, rows.test)) if rows.tested else {})

    def can_be_scored(self, model: Arrays) -> bool:
        """At the coordinator: whether this earlier model still runs, as the champion must."""
        return True

    def can_meet(self, champion: "Predictor") -> bool:
        """Whether `scores_beside` can set this champion's scores beside its own."""
        return True

    def scores_beside(self, model: Arrays, rows: Rows) -> tuple[Arrays, Arrays]:
        """At a silo: `score` of the finished model and of the champion, on the same rows."""
        assert self.champion is not None and rows.champion is not None
        cuts = {name: model[name] for name in model.keys() & {"cuts"}}  # both are counted on these
        old = self.champion[0].score(self.champion[1] | cuts, rows.champion)
        return self.score(seen_at_silo(model, rows), rows.shared_test()), old

    def families(self, inputs: pl.DataFrame) -> pl.Series | None:
        """A name for each row's kin, such as a scaffold, which all silos hold out together.

        A row without one is never held out.
        """
        return None

    def private_columns(self, names: Sequence[str], measured: Sequence[str]) -> list[Column]:
        """How to read the columns that a silo's own file lists as `private`, if at all."""
        return []

    def assay_scores(self, model: Arrays, frame: pl.DataFrame) -> dict[tuple[str, str], float]:
        """Scores by assay and metric. They name private assays, so only the operator sees them."""
        return {}


def seen_at_silo(model: Arrays, rows: Rows) -> Arrays:
    return model | nested("local", rows.local)


def method_for(analysis: study.AnalysisSettings, agreed: Agreement = ALONE) -> Method:
    method: Method = method_class(analysis.model.kind, bool(analysis.privacy))(analysis, agreed)
    return method
