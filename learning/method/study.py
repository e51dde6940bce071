"""A study: the one thing that every silo approves."""

import json
import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, model_validator

from ...core.cron import check_cron
from ...core.errors import CosiloError
from ...core.settings import Name, Settings, suggestion, validate
from ..cells.columns import MAX_LEVELS, Column, Condition, Feature, Level
from ..cells.derived.derivation import Derivation, Expressions, names_in
from .grid import Grid
from .kinds import method_class
from .protocol import StudyProtocol

MAX_SILOS = 1000
MAX_FEATURES = 2000
MAX_ROUNDS = 100_000
MAX_FOLDS = 20
_SEARCH_FOLDS = 3  # without [validation]
# The keys in which studies under one protocol may differ. Its approval binds all the others, and
# the members themselves in place of `silos`.
_FREE = {
    "name",
    "purpose",
    "silos",
    "derive",
    "inputs",
    "features",
    "where",
    "model",
    "analyses",
    "training",
    "validation",
    "search",
    "schedule",
}


class Options(Settings):
    """`[model]`. Each kind of model adds its own keys."""

    kind: str = Field(description="The kind of model or analysis.")

    def code(self) -> str | None:
        """The installed package that this model runs, which a silo's policy must allow."""
        return None

    def further_features(self) -> tuple[str, ...]:
        """Features that it lists itself. One that the study does not declare is a number."""
        return ()

    def read_as(self, kind: type["Options"]) -> "Options":
        """These options as the method's own class. Only a custom method's are read anew."""
        return self


def _options_of_kind(given: Any, info: ValidationInfo) -> Any:
    if not isinstance(given, dict):
        return given
    if not isinstance(given.get("kind"), str):
        raise ValueError('kind is required; add a line such as kind = "logistic"')
    return method_class(given["kind"]).Options.model_validate(
        given, context=info.context or info.mode
    )


AnyOptions = Annotated[SerializeAsAny[Options], BeforeValidator(_options_of_kind)]


class Training(Settings):
    """`[training]`. A key left out takes a default that suits the kind of model."""

    strategy: (
        Literal["newton", "fedavg", "fedprox", "scaffold", "fedavgm", "fedadam", "fedyogi"] | None
    ) = Field(None, description="How the model is fitted.")
    rounds: int | None = Field(None, ge=1, le=MAX_ROUNDS, description="The most rounds to run.")
    seed: int = Field(0, ge=0, description="Seeds weights and batches; never masks or noise.")
    quorum: int | None = Field(
        None, ge=2, description="The fewest silos in a sum, above two thirds. Default: all."
    )
    deadline: float = Field(
        600, gt=0, le=7 * 86400, description="Seconds that a sum waits for a silo."
    )
    sample: float | None = Field(
        None, gt=0, le=1, description="The share of the silos that trains in each round."
    )
    local_epochs: int | None = Field(
        None, ge=1, le=10_000, description="Passes over a silo's rows in each round."
    )
    batch_size: Annotated[int, Field(ge=1)] | Literal["all"] | None = Field(
        None, description='Rows in a local step, or `"all"`.'
    )
    learning_rate: float | None = Field(None, gt=0, description="The size of a local step.")
    server_learning_rate: float | None = Field(
        None, gt=0, description="The size of the coordinator's step."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="For FedAvgM, FedAdam and FedYogi.")
    mu: float = Field(0.01, ge=0, description="FedProx's pull towards the shared model.")
    warm_start: str | int | None = Field(
        None, description='Start from `"champion"`, a version number, or a `models:/` URI.'
    )
    metric: str | None = Field(
        None, description="The metric for early stopping and promotion, such as `auroc`."
    )
    stop_at: float | None = Field(None, description="Stop once the metric is this good.")
    patience: int | None = Field(
        None,
        ge=1,
        description="Stop after this many rounds without a lower validation loss, or a better "
        "`metric` if one is named.",
    )
    bits: Literal[8, 16, 32] | None = Field(
        None,
        exclude_if=lambda bits: bits is None,
        description="A network's parameter on the wire. Default: 16 from 100,000 parameters and "
        "up to 128 silos without `sample`, or else 32.",
    )
    all_rows: bool = Field(False, description="Train on the held-out rows too.")


def _folds(given: Any) -> Any:
    if given == "silo" or (type(given) is int and 2 <= given <= MAX_FOLDS):
        return given
    raise ValueError(f'write a whole number from 2 to {MAX_FOLDS}, or "silo"')


class Folds(Settings):
    """`[validation]`: scores of each patient by a model that was fitted without them."""

    folds: Annotated[int | Literal["silo"], BeforeValidator(_folds)] = Field(
        description=f'2 to {MAX_FOLDS} folds of patients, or `"silo"` to leave out each silo.'
    )


class Privacy(Settings):
    """`[privacy]`: differential privacy for one whole run."""

    epsilon: float = Field(
        ge=1e-6, le=1000, description="The cost of one run, evaluation included."
    )
    delta: float = Field(
        ge=1e-15,
        le=0.1,
        description="The chance that the guarantee fails. Keep it well under 1 / patients.",
    )
    bounds: dict[str, tuple[float, float]] = Field(
        {},
        description="Public lower and upper limits of each numeric column, such as "
        "`{ age = [0, 110] }`. A feature outside counts as the nearer limit; a target counts "
        "in full.",
    )
    trust: Literal["shared", "none"] = Field(
        "shared", description="Each silo adds a share of the noise, or with `none` all of it."
    )
    protect: Literal["patient", "silo"] = Field(
        "patient", description="Whose presence is hidden: one patient, or one whole silo."
    )
    clip: float | None = Field(
        None,
        gt=0,
        description="The largest norm of one patient's gradient, or of one silo's update.",
    )

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        for column, (low, high) in self.bounds.items():
            if not -1e30 <= low < high <= 1e30:
                raise ValueError(
                    f"bounds of {column!r}: write [lower, upper], with lower below upper and "
                    "both within 1e30 of zero"
                )
        return self


class Schedule(Settings):
    """`[schedule]`: when `cosilo up` runs the study."""

    cron: str | None = Field(None, description='Five cron fields, such as `"0 2 * * 1"`.')
    interval: float | None = Field(None, ge=10, description="Seconds between runs.")
    timezone: str = Field("UTC", description="The time zone of `cron`.")

    @model_validator(mode="after")
    def _one_rule(self, info: ValidationInfo) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("set either cron or interval")
        if self.timezone != "UTC" and self.timezone not in (zones := available_timezones()):
            hint = suggestion(self.timezone, sorted(zones))
            hint = hint if hint.endswith("?") else 'write a name such as "Europe/Paris"'
            raise ValueError(f"unknown timezone {self.timezone!r}; {hint}")
        if self.cron is not None:
            check_cron(self.cron, stored=info.mode == "json")
        return self


def _input_type(given: Any) -> Any:
    if given in ("date", "text") or (isinstance(given, list | tuple) and given):
        return given
    raise ValueError('write "date", "text" or a list of levels; a number needs no entry')


InputType = Annotated[
    Literal["date", "text"] | Annotated[tuple[Level, ...], Field(max_length=MAX_LEVELS)],
    BeforeValidator(_input_type),
]


class AnalysisSettings(Settings):
    """One model or table, with all that defines it."""

    features: dict[str, Feature] = {}
    model: AnyOptions
    training: Training = Training()
    where: dict[str, Condition] = {}
    privacy: Privacy | None = None
    derive: Expressions = {}
    # Those of the columns in `derive` that are not numbers.
    inputs: dict[str, Literal["date"] | Feature] = Field({}, exclude_if=operator.not_)
    validation: Folds | None = Field(None, exclude_if=operator.not_)

    def derivation(self, columns: list[Column]) -> Derivation:
        return Derivation(self.derive, self.inputs, columns, self.where)


class NamedAnalysis(Settings):
    """`[analyses.NAME]`: one of several analyses under one approval."""

    model: AnyOptions = Field(description="As the study's `[model]`.")
    features: tuple[str, ...] | None = Field(
        None, description="Which of the study's features it uses. Default: all."
    )
    training: Training | None = Field(None, description="Replaces the study's `[training]`.")
    where: dict[str, Condition] = Field({}, description="Filters, on top of the study's.")
    validation: Folds | None = Field(
        None, exclude_if=operator.not_, description="Replaces the study's `[validation]`."
    )


class Study(Settings):
    """A study file."""

    name: Name = Field(description="Names the MLflow experiment and the registered model.")
    purpose: str = Field("", max_length=2000, description="Shown to each silo's operator.")
    table: str = Field(description="The table that each silo offers.")
    silos: tuple[Name, ...] | None = Field(
        None, max_length=MAX_SILOS, description="The members. Default: all that offer the table."
    )
    holdout: float | None = Field(
        None, ge=0, lt=1, description="The share of patients held out; a `test_path` wins."
    )
    derive: Expressions = Field(
        {}, description='Columns worked out from others, such as `log_stay = "ln(stay)"`.'
    )
    inputs: dict[str, InputType] = Field(
        {},
        exclude_if=operator.not_,
        description='For `[derive]`: columns that are a `"date"`, `"text"` or a list of levels, '
        "and are not under `[features]`.",
    )
    features: dict[str, Feature] = Field(
        {}, max_length=MAX_FEATURES, description="The columns that the model uses."
    )
    where: dict[str, Condition] = Field({}, description="Which rows take part.")
    model: AnyOptions | None = Field(None, description="What to fit.")
    analyses: dict[Name, NamedAnalysis] = Field(
        {}, max_length=50, description="Several named analyses, in place of `[model]`."
    )
    training: Training = Field(Training(), description="How to fit it.")
    validation: Folds | None = Field(
        None, exclude_if=operator.not_, description="Cross-validation of each model."
    )
    search: Grid | None = Field(
        None, exclude_if=operator.not_, description="Settings to try, by cross-validation."
    )
    privacy: Privacy | None = Field(None, description="Differential privacy.")
    schedule: Schedule | None = Field(None, description="When to run unattended.")
    waive: str | None = Field(
        None,
        max_length=2000,
        pattern=r"\S",
        exclude_if=lambda reason: reason is None,
        description="Why the leverage test is to be set aside. Each operator must accept the risk.",
    )
    protocol: StudyProtocol | None = Field(
        None,
        exclude_if=lambda protocol: protocol is None,
        description="Limits within which other studies run under the same approval.",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.model is None) == (not self.analyses):
            raise ValueError("give either one [model] or several [analyses.NAME]")
        if self.search and (self.analyses or self.privacy):
            raise ValueError("search is for a single [model] without [privacy]; remove one of them")
        if self.silos is not None and len(set(self.silos)) < len(self.silos):
            raise ValueError("silos: a silo is listed twice; list each once")
        for name in self.inputs.keys() & self.features.keys():
            raise ValueError(f"inputs: {name!r} is under [features] too; declare it once")
        for name, named in self.analyses.items():
            for feature in set(named.features or ()) - self.features.keys():
                hint = suggestion(feature, self.features)
                raise ValueError(f"analyses.{name}: {feature!r} is not in [features]; {hint}")
            for column in named.where.keys() & self.where.keys():
                raise ValueError(f"analyses.{name}: the study already filters on {column!r}")
            if named.training and named.training.quorum not in (None, self.training.quorum):
                raise ValueError(f"analyses.{name}: set quorum in the study's [training]")
        return self

    @property
    def under_protocol(self) -> bool:
        """Whether approving its protocol approves it. A study with a waiver needs its own."""
        return self.protocol is not None and self.waive is None

    def terms(self) -> str:
        """What an approval of it binds, besides the members."""
        if not self.under_protocol:
            return self.model_dump_json()
        return json.dumps(
            {k: v for k, v in self.stated().items() if k not in _FREE}, sort_keys=True
        )

    def versions(self) -> dict[str, int]:
        """The version of the method of each kind that it uses, or that its protocol allows."""
        kinds = [part.model.kind for part in self._own_parts().values()]
        kinds += self.protocol.kinds if self.protocol else ()
        return {kind: method_class(kind, bool(self.privacy)).version for kind in kinds}

    def check_protocol(self, columns: Mapping[str, list[Column]]) -> None:
        """Refuses what is outside its protocol, given the columns that each analysis reads."""
        if self.protocol:
            in_cohort = self.parts()
            for name, part in self._own_parts().items():
                inputs = in_cohort[name].derivation(columns[name]).leaves.values()
                self.protocol.check_derived(self.derive, inputs)
                self.protocol.check(part.model.kind, [*inputs, *columns[name]], part.where)

    def parts(self) -> dict[str, AnalysisSettings]:
        """The analyses in order, under the names of their registered models."""
        if self.protocol is None:
            return self._own_parts()
        return {
            name: part.model_copy(update={"where": self.protocol.within_cohort(part.where)})
            for name, part in self._own_parts().items()
        }

    def candidates(self) -> list[tuple[dict[str, Any], AnalysisSettings]]:
        """For each combination of its search: the settings, and the analysis that has them."""
        if self.search is None:
            return []
        found, base = [], self.parts()[self.name]
        for settings in self.search.combinations():
            tables = {"model": base.model.stated(), "training": base.training.stated()}
            for name, value in settings.items():
                table, _, key = name.partition(".")
                if key in tables[table]:
                    raise CosiloError(f"{key} is in both [{table}] and [search]. Remove one.")
                tables[table][key] = value
            own = validate(AnalysisSettings, tables, "[search]")
            found.append((settings, base.model_copy(update={k: getattr(own, k) for k in tables})))
        return found

    def _derived(self) -> dict[str, Any]:
        """What each analysis needs to derive its columns, which include its protocol's."""
        derive = (self.protocol.derive if self.protocol else {}) | self.derive
        named = names_in(derive) - derive.keys()
        inputs: dict[str, Any] = {
            name: Feature(type=f.type, levels=f.levels, merge=f.merge)
            for name, f in self.features.items()
            if name in named and (f.levels or f.type == "text")
        }
        return {"derive": derive, "inputs": inputs | self.inputs}

    def _features_of(self, model: Options, names: tuple[str, ...] | None) -> dict[str, Feature]:
        names = (*(self.features if names is None else names), *model.further_features())
        return {name: self.features.get(name) or Feature() for name in names}

    def _own_parts(self) -> dict[str, AnalysisSettings]:
        derived = self._derived()
        if self.model is not None:
            shared = {key: getattr(self, key) for key in AnalysisSettings.model_fields}
            shared["features"] = self._features_of(self.model, None)
            if self.search and not self.validation:
                shared["validation"] = Folds(folds=_SEARCH_FOLDS)
            return {self.name: AnalysisSettings(**shared | derived)}
        privacy, waiting = self.privacy, Training(deadline=self.training.deadline)
        if privacy is not None:  # by basic composition, equal shares add up to the stated cost
            count = len(self.analyses)
            share = {"epsilon": privacy.epsilon / count, "delta": privacy.delta / count}
            privacy = privacy.model_copy(update=share)
        return {
            f"{self.name}.{name}": AnalysisSettings(
                features=self._features_of(named.model, named.features),
                model=named.model,
                training=named.training
                or (self.training if method_class(named.model.kind).fits else waiting),
                validation=named.validation
                or (self.validation if method_class(named.model.kind).fits else None),
                where=self.where | named.where,
                privacy=privacy,
                **derived,
            )
            for name, named in self.analyses.items()
        }
