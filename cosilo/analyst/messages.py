"""What an analyst can ask of the gateway, and its answers. None names its sender or a file."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt

from ..core.settings import Name
from ..silos.messages import Id, Message

Reference = Annotated[str, Field(max_length=300)]


class Submission(Message):
    study: str  # JSON
    registers: bool = True


class Lookup(Message):
    name: Reference  # of a run or a model, as it is typed


class Resumption(Lookup):
    age: NonNegativeFloat = 0  # seconds since it was asked for, as the two clocks may differ


class Bookmark(Message):
    run: Id
    offset: NonNegativeInt = 0  # in its file of events


class Visit(Message):
    """A browser's request to MLflow."""

    method: Literal["GET", "POST"]
    target: str = Field(max_length=60_000)  # the path and the query, percent-encoded
    body: str = ""


class News(BaseModel):
    """A run's events from a bookmark on and, once it has ended, its summary or else why not."""

    study: Name
    events: list[str] = []
    offset: int
    ended: str | None = None  # its status
    reason: str = ""
    summary: str | None = None  # JSON


class ReportFiles(BaseModel):
    texts: dict[str, str]


class Preface(BaseModel):
    """The line before the bytes of a model or of a page."""

    uri: str = ""
    status: int = 200
    headers: dict[str, str] = {}

    def line(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"
