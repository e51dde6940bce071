"""`[model]` for the regressions."""

import operator
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_serializer, field_validator

from ....core.errors import CosiloError
from ....core.settings import suggestion
from ...cells.columns import Level, Negative
from ...weighting.options import WeightOptions


class RegressionOptions(WeightOptions):
    interactions: tuple[str | tuple[str, ...], ...] = Field(
        (), max_length=100, description='Products of features: `["age:sex"]` or `[["age", "sex"]]`.'
    )
    ridge: float = Field(
        0,
        ge=0,
        le=1e12,
        description="Adds ridge/2 times the squared standardised coefficients to the mean "
        "negative log-likelihood, as lifelines' `penalizer` does. The intercept is free.",
    )
    robust: bool | None = Field(
        None,
        description="Sandwich standard errors, clustered by each table's `unit`. Default: for "
        "Poisson models, under weights, and if any patient has several rows. `false` gives the "
        "model's own.",
    )
    standardize: bool = Field(
        True, description="With `false`, `ridge` and a stated `learning_rate` act on the raw terms."
    )
    initial: dict[str, float] = Field(
        {},
        description="Starting coefficients, by name and in the columns' own units. Not for the "
        "exact fit. Without `[privacy]`, each operator must accept the risk.",
    )
    treatment: str | None = Field(
        None,
        exclude_if=operator.not_,
        description="A feature with levels, or of 0 and 1, whose effect is given as `effects`.",
    )
    subgroups: tuple[str, ...] = Field(
        (),
        max_length=20,
        exclude_if=operator.not_,
        description="Features in whose levels the treatment's effect is given too, each with a "
        "test of interaction.",
    )
    imputations: Literal[20, 50, 100] = Field(
        20,
        exclude_if=lambda count: count == 20,
        description='How often the values of features with `missing = "impute"` are drawn.',
    )

    # Approvals are of a study's JSON, in which `false` stands for a key that was left out.
    @field_serializer("robust", when_used="json")
    def _stored(self, robust: bool | None) -> bool | str:
        return "off" if robust is False else bool(robust)

    @field_validator("robust", mode="before")
    @classmethod
    def _as_written(cls, given: Any, info: ValidationInfo) -> Any:
        return given or None if info.context == "json" else given

    def _products(self) -> list[tuple[str, ...]]:
        return [
            tuple(map(str.strip, given.split(":"))) if isinstance(given, str) else given
            for given in self.interactions
        ]

    def only_weighing(self) -> set[str]:
        """The features that are no terms: weights, and confounders that nothing else names."""
        if self.propensity is None:
            return {self.weights} if self.weights else set()
        named = [self.treatment], self.propensity.adjust, self.subgroups, *self._products()
        return {*self.propensity.features}.difference(*named)

    def crossed(self, features: Sequence[str]) -> list[tuple[str, ...]]:
        """The features of each interaction."""
        crossed: list[tuple[str, ...]] = []
        for names in self._products():
            for name in names:
                if name not in features:
                    hint = suggestion(name, features)
                    if "*" in name:  # as in R's formulas
                        hint = f"write {name.replace('*', ':')!r}"
                    raise CosiloError(f"interactions: {name!r} is not in [features]; {hint}")
            if not 2 <= len(set(names)) == len(names) <= 3:
                raise CosiloError(
                    'interactions: each names two or three different features, as in ["age:sex"] '
                    'or [["age", "sex"]].'
                )
            if set(names) in map(set, crossed):
                raise CosiloError(
                    f"interactions: {':'.join(names)!r} is listed twice; list it once."
                )
            crossed.append(names)
        return crossed


class GlmOptions(RegressionOptions):
    target: str = Field(description="The column to explain.", examples=["y"])
    intercept: bool = Field(True, description="Whether the model has an intercept.")
    site: Literal["fixed", "random"] | None = Field(
        None,
        exclude_if=lambda site: site is None,
        description="Adjusts for site, with an intercept for each silo that stays there: a free "
        "one, or one from a normal distribution.",
    )


class LogisticOptions(GlmOptions):
    positive: Level | None = Field(
        None, description="The target's value that counts as 1. Default: 1, yes or true."
    )
    negative: Negative = ()
    offset: str | None = Field(
        None,
        exclude_if=operator.not_,
        description="A column added to the log odds as it is, such as an earlier model's.",
    )
    firth: bool = Field(
        False,
        exclude_if=operator.not_,
        description="Firth's correction, which gives finite estimates under separation.",
    )


class PoissonOptions(GlmOptions):
    offset: str | None = Field(
        None, description="A column added to the log mean as it is, such as log person-years."
    )
    exposure: str | None = Field(
        None, description="A positive column, such as person-years, whose log is the offset."
    )
