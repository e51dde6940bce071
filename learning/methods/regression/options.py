"""`[model]` for the regressions, and for times to an event."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from ....core.errors import CosiloError
from ....core.settings import suggestion
from ...cells.columns import Level
from ...features.follow_up import FollowUpOptions
from ...method import Options


class RegressionOptions(Options):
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
    robust: bool = Field(
        False, description="Sandwich standard errors, clustered by each table's `unit`."
    )
    standardize: bool = Field(
        True, description="With `false`, `ridge` and a stated `learning_rate` act on the raw terms."
    )
    initial: dict[str, float] = Field(
        {}, description="Starting coefficients, by name and in the columns' own units."
    )

    def crossed(self, features: Sequence[str]) -> list[tuple[str, ...]]:
        """The features of each interaction."""
        crossed: list[tuple[str, ...]] = []
        for given in self.interactions:
            names = tuple(map(str.strip, given.split(":"))) if isinstance(given, str) else given
            for name in names:
                if name not in features:
                    hint = suggestion(name, features)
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


class LogisticOptions(GlmOptions):
    positive: Level | None = Field(
        None, description="The target's value that counts as 1. Default: 1, yes or true."
    )


class PoissonOptions(GlmOptions):
    offset: str | None = Field(
        None, description="A column added to the log mean as it is, such as log person-years."
    )
    exposure: str | None = Field(
        None, description="A positive column, such as person-years, whose log is the offset."
    )


class CoxOptions(RegressionOptions, FollowUpOptions):
    ties: Literal["efron", "breslow"] = Field(
        "efron", description="How events at the same time are handled."
    )
