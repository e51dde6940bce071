"""`[model]` for times to an event."""

import operator
from dataclasses import replace

from pydantic import Field

from ..cells.columns import Column, Level, Negative, OneOrMore, binary_outcome
from ..method import Options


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
    competing: OneOrMore = Field(
        (),
        max_length=10,
        exclude_if=operator.not_,
        description="The values of `event` that mean other events, after which it cannot happen.",
    )
    entry: str | None = Field(
        None,
        exclude_if=lambda entry: entry is None,
        description="The column with the time after which a row is at risk.",
    )

    def columns(self) -> list[Column]:
        """The columns of the time, of the event, and of any entry."""
        time = Column(self.time, "number", minimum=0, outcome=True)
        event = binary_outcome(self.event, self.positive, self.negative)
        entries = [] if self.entry is None else [replace(time, name=self.entry)]
        return [replace(time, after=self.entry), replace(event, competing=self.competing), *entries]
