"""`[model]` for kind `validate`."""

import hashlib
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ....core.arrays import Arrays, pack
from ....core.settings import Settings
from ...cells.columns import Level, Negative, OneOrMore
from ...method import Options
from ...method.study import AnyOptions, Privacy


def digest_of(model: Arrays) -> str:
    return hashlib.sha256(pack(model)).hexdigest()


class Registered(Settings):
    """One version of a registered model. Approval binds its arrays by their digest."""

    uri: str
    digest: str
    model: AnyOptions
    privacy: Privacy | None = None


class ValidateOptions(Options):
    registered: Registered | str | None = Field(
        None,
        description="A registered model: a study's name, `models:/NAME/3` or `models:/NAME@ALIAS`. "
        "It brings its own features and outcome.",
    )
    family: Literal["logistic", "linear", "poisson", "cox"] | None = Field(
        None, description="The kind of a stated model.", examples=["logistic"]
    )
    coefficients: dict[str, float] = Field(
        {},
        description="Each term's, in the columns' own units, and `Intercept`.",
        examples=[{"Intercept": -3, "age": 1, "arm=b": 0.2, "arm=c": -0.1}],
    )
    interactions: tuple[str | tuple[str, ...], ...] = Field((), description="As in a regression.")
    target: str | None = Field(None, description="The column that it predicts.", examples=["y"])
    positive: Level | None = Field(None, description="The outcome's value that counts as 1.")
    negative: Negative = ()
    offset: str | None = Field(None, description="A column added to the linear predictor.")
    exposure: str | None = Field(None, description="For `poisson`: person-years or the like.")
    time: str | None = Field(None, description="For `cox`: the time to the event or to censoring.")
    event: str | None = Field(None, description="For `cox`: whether the event was seen.")
    competing: OneOrMore = Field(
        (), description="For `cox`: values of `event` that compete with it."
    )
    risk_at: float | None = Field(
        None, gt=0, description="For `cox`: the time by which absolute risks are scored."
    )
    baseline_risk: float | None = Field(
        None, gt=0, lt=1, description="The risk by `risk_at` where the linear predictor is zero."
    )

    @field_validator("registered", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if not isinstance(given, str | dict | Registered | None):
            raise ValueError('write a name, or a URI such as "models:/NAME/3"')
        return given

    @model_validator(mode="after")
    def _one_model(self) -> Self:
        if self.registered is not None:
            for key in sorted(self.stated().keys() - {"kind", "registered", "risk_at"}):
                raise ValueError(f"{key}: a registered model has its own. Remove it")
        elif not (self.family and self.coefficients):
            raise ValueError("state a family and its coefficients, or name a registered model")
        elif self.family != "cox" and (self.risk_at or self.baseline_risk):
            raise ValueError('risk_at and baseline_risk are for family = "cox"; remove them')
        elif (self.risk_at is None) != (self.baseline_risk is None):
            raise ValueError("risk_at and baseline_risk go together; state both or neither")
        return self

    def of_family(self) -> dict[str, Any]:
        """The `[model]` of a regression with the stated model's terms and outcome."""
        own = {"family", "coefficients", "risk_at", "baseline_risk"}
        return {k: v for k, v in self.stated().items() if k not in own} | {"kind": self.family}
