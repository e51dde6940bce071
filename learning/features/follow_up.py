"""`[model]` for times to an event."""

import operator
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from ..cells.columns import Column, Level, Negative, binary_outcome
from ..method import Options

Several = Annotated[
    tuple[Level, ...],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
]


class FollowUpOptions(Options):
    time: str = Field(
        description="The column with the time to the event or to censoring.", examples=["time"]
    )
    event: str = Field(
        description="The column that says whether the event was seen.", examples=["event"]
    )
    positive: Level | None = Field(
        None, description="The value of `event` that means it was seen. Default: 1, yes or true."
    )
    negative: Negative = ()
    competing: Several = Field(
        (),
        max_length=10,
        exclude_if=operator.not_,
        description="The values of `event` that mean other events, after which it cannot happen.",
    )

    def columns(self) -> list[Column]:
        event = binary_outcome(self.event, self.positive, self.negative)
        return [
            Column(self.time, "number", minimum=0, outcome=True),
            replace(event, competing=self.competing),
        ]
