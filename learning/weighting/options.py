"""The keys of `[model]` that weigh its rows."""

import operator
from typing import Literal

from pydantic import Field

from ...core.settings import Settings
from ..method import Options
from ..method.study import MAX_FEATURES


class Propensity(Settings):
    """`propensity`: a logistic model of the treatment, from which the weights follow."""

    features: tuple[str, ...] = Field(
        min_length=1,
        max_length=MAX_FEATURES,
        description="The confounders. One that `[features]` does not declare is a number.",
    )
    interactions: tuple[str | tuple[str, ...], ...] = Field(
        (), max_length=100, description='Products of those features, such as `["age:sex"]`.'
    )
    estimand: Literal["ate", "att", "overlap"] = Field(
        "ate", description="Whom the effect is for: all, the treated, or those who could be either."
    )
    trim: float = Field(
        0, ge=0, lt=0.5, description="A propensity this close to 0 or 1 gets no weight."
    )
    adjust: tuple[str, ...] = Field(
        (),
        max_length=MAX_FEATURES,
        description="Those of its features that are terms of the outcome's model too.",
    )


class WeightOptions(Options):
    weights: str | None = Field(
        None, exclude_if=operator.not_, description="A column with each row's weight, from 0 up."
    )
    propensity: Propensity | None = Field(
        None,
        exclude_if=operator.not_,
        description="Weights from a model of the treatment, such as "
        '`{ features = ["age", "sex"], estimand = "ate" }`.',
    )

    def further_features(self) -> tuple[str, ...]:
        return self.propensity.features if self.propensity else ()
