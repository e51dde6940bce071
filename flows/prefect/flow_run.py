"""A run as Prefect shows it: the terminal's lines as its log, and the buttons pressed there."""

import logging
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from ..state.events import Event, EventLines, Stopped
from .api import ENDED, Prefect


class FlowRun:
    def __init__(self, prefect: Prefect, id: str) -> None:
        self.id, self._prefect, self._lines = id, prefect, EventLines()
        self._unsent: deque[dict[str, object]] = deque(maxlen=1000)

    def hear(self, event: Event) -> None:
        if text := event.reason if isinstance(event, Stopped) else self._lines.of(event):
            level = logging.WARNING if isinstance(event, Stopped) else logging.INFO
            time = datetime.fromtimestamp(event.time, UTC).isoformat()
            about = {"name": "cosilo", "flow_run_id": self.id, "timestamp": time}
            self._unsent.append(about | {"level": level, "message": text})

    def send_log(self) -> None:
        lines = []
        with suppress(IndexError):
            while True:
                lines.append(self._unsent.popleft())
        if lines:
            self._prefect.call("POST", "/logs/", lines)

    def asked(self) -> Literal["cancelled", "paused"] | None:
        """Whoever gives the flow run a last state, or deletes it, wants it to stop."""
        self.send_log()
        state = self._prefect.state(self.id)
        if state == "SCHEDULED":  # paused and resumed since the last look
            self._prefect.set_state(self.id, "RUNNING")
        if state == "PAUSED":
            return "paused"
        return "cancelled" if state in ("CANCELLING", None, *ENDED) else None
