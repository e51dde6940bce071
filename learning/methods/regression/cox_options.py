"""`[model]` for a Cox model."""

import operator
from itertools import pairwise
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from ...cells.columns import OneOrMore
from ...features.follow_up import FollowUpOptions
from .options import RegressionOptions


class CoxOptions(RegressionOptions, FollowUpOptions):
    ties: Literal["efron", "breslow"] = Field(
        "efron", description="How events at the same time are handled."
    )
    strata: OneOrMore = Field(
        (),
        max_length=8,
        exclude_if=operator.not_,
        description="Features with levels that get a baseline hazard each, and no coefficient.",
    )
    risk_at: tuple[float, ...] = Field(
        (),
        max_length=20,
        exclude_if=operator.not_,
        description="The times by which the model predicts the absolute risk of the event.",
    )

    @model_validator(mode="before")
    @classmethod
    def _without_site(cls, given: Any) -> Any:
        if isinstance(given, dict) and "site" in given:
            raise ValueError("a Cox model always has a baseline hazard for each silo; remove site")
        return given

    @field_validator("risk_at")
    @classmethod
    def _rising(cls, times: tuple[float, ...]) -> tuple[float, ...]:
        if any(a >= b for a, b in pairwise((0, *times))):
            raise ValueError("list times above 0, in rising order and without repeats")
        return times
