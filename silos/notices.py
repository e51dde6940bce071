"""Telling a silo's operator that something awaits them."""

import threading
import time
from collections.abc import Callable

from ..core.notices import notify

_DAY = 86400
_RETRY_SECONDS = 600  # after a notice that could not be sent
_MOST_A_DAY = 20  # so that no coordinator can flood an inbox


class Notices:
    def __init__(self, silo: str, tell: Callable[[str], None]) -> None:
        self._silo, self._tell = silo, tell
        self._sent: dict[str, float] = {}

    def awaits(self, study: str, id: str) -> None:
        title = f"the study {study} awaits approval at {self._silo}"
        self._send(id, title, "Read it with `cosilo silo studies SILO.toml`, and then decide.")

    def needs_care(self) -> None:
        title = f"silo {self._silo} could not take part in a study"
        self._send("", title, "`cosilo silo check SILO.toml` tells why.")

    def _send(self, about: str, title: str, body: str) -> None:
        """Send it at most once a day, in a thread, so that no request of the hub's waits for it."""

        def send() -> None:
            if fault := notify(title, body):
                self._tell(fault)
                self._sent[about] = time.monotonic() - _DAY + _RETRY_SECONDS

        now = time.monotonic()
        self._sent = {key: then for key, then in [*self._sent.items()] if now - then < _DAY}
        if about not in self._sent and len(self._sent) < _MOST_A_DAY:
            self._sent[about] = now
            threading.Thread(target=send, daemon=True).start()
