"""What happens in a run, as lines of JSON: for whoever started it, and in its events.jsonl."""

import time
from collections.abc import Callable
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


class EventLines:
    """Events in words."""

    _SHOWN = ("loss", "auroc", "accuracy", "rmse", "c_index", "epsilon")
    _EVERY_LINE_UP_TO = 50  # rounds; longer runs have about a line a second

    def __init__(self) -> None:
        self._last = 0.0

    def _scores(self, event: RoundEnded) -> str:
        metrics = event.scores | event.facts
        sides = ([f"test_{name}", f"train_{name}", name] for name in self._SHOWN)
        keys = [next((key for key in each if key in metrics), "") for each in sides]
        return "  ".join(
            f"{k} {metrics[k]:.4g}" for k in (*keys, "validation_loss") if k in metrics
        )

    def of(self, event: Event) -> str | None:
        if isinstance(event, Note):
            return event.text
        if isinstance(event, Started):
            return f"Run {event.run_id}"
        if not isinstance(event, RoundEnded):
            return None
        if event.number is None:
            return f"{event.title}: done"
        if event.most > self._EVERY_LINE_UP_TO and event.time - self._last <= 1:
            return None
        self._last = event.time
        return f"{event.title}/{event.most}  {self._scores(event)}"


class Events:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._file: Path | None = None
        self.listener: Callable[[Event], None] = lambda _: None

    def keep_in(self, folder: Path) -> None:
        """From now on, events are also stored in the run's folder."""
        self._file = folder / "events.jsonl"

    def send(self, event: Event) -> None:
        line = event.model_dump_json()
        # A run's end is told even if the disk is full.
        with suppress(*[OSError] * isinstance(event, Stopped | Finished)):
            if self._file is not None:
                with self._file.open("a") as file:
                    file.write(f"\n{line}")  # on a line of its own, even after one cut short
        self.listener(event)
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
