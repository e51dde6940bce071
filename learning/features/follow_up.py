"""`[model]` for times to an event."""

from pydantic import Field

from ..cells.columns import Column, Level, Negative, binary_outcome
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

    def columns(self) -> list[Column]:
        return [
            Column(self.time, "number", minimum=0, outcome=True),
            binary_outcome(self.event, self.positive, self.negative),
        ]
