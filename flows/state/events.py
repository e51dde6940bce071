"""What happens in a run, as lines of JSON: for whoever started it, and in its events.jsonl."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, TextIO

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError


class _Event(BaseModel):
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")
    format: Literal[1] = 1
    time: float = Field(default_factory=time.time)


class Started(_Event):
    event: Literal["started"] = "started"
    run_id: str


class Note(_Event):
    event: Literal["note"] = "note"
    text: str


class RoundEnded(_Event):
    event: Literal["round"] = "round"
    analysis: str
    title: str
    number: int | None  # among the rounds that train
    most: int
    scores: dict[str, float]  # of the model that the round started from
    facts: dict[str, float]


class Finished(_Event):
    event: Literal["finished"] = "finished"
    run_id: str


class Stopped(_Event):
    """It failed, or was cancelled."""

    event: Literal["stopped"] = "stopped"
    reason: str


Event = Started | Note | RoundEnded | Finished | Stopped
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


class Events:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._file: Path | None = None

    def keep_in(self, folder: Path) -> None:
        """The run's own, once it has one."""
        self._file = folder / "events.jsonl"

    def send(self, event: Event) -> None:
        line = event.model_dump_json()
        if self._file is not None:
            with self._file.open("a") as file:
                file.write(f"\n{line}")  # on a line of its own, even after one that was cut short
        print(line, file=self._stream, flush=True)

    def history(self, analysis: str) -> dict[int, dict[str, float]]:
        """Metrics by round, those from before a resume included."""
        rounds: dict[int, dict[str, float]] = {}
        for line in self._file.read_bytes().splitlines() if self._file else ():
            with suppress(ValidationError):
                match EVENT.validate_json(line):
                    case RoundEnded(number=int(number)) as ended if ended.analysis == analysis:
                        rounds[number] = ended.scores | ended.facts
        return {number: metrics for number, metrics in sorted(rounds.items()) if metrics}
