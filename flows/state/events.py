"""What a run's process tells whoever started it, as lines of JSON."""

import json
import time
from typing import TextIO


class Events:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def send(self, event: str, **facts: object) -> None:
        print(json.dumps({"event": event, **facts}), file=self._stream, flush=True)

    def note(self, text: str) -> None:
        self.send("note", text=text)

    def round(
        self, analysis: str, title: str, number: int | None, most: int, metrics: dict[str, float]
    ) -> None:
        facts = {"title": title, "number": number, "most": most, "metrics": metrics}
        self.send("round", analysis=analysis, time=time.time(), **facts)
