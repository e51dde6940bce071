"""Keeping the servers of `cosilo up` running, and answering."""

import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..core.disk import in_words
from .processes import Child

_LONGEST_PAUSE = 60.0  # before a server that keeps dying is started again


@dataclass
class KeptServer:
    name: str
    child: Child
    is_frozen: Callable[[], bool]  # takes a while to find out, if it is
    patience: int  # how often in a row it may be found so

    def keep(self, tell: Callable[[str], None], stopping: threading.Event) -> None:
        strikes, pause, started = 0, 0.0, time.monotonic()
        for turn in itertools.count(1):
            if stopping.wait(0.5):
                return
            if self.child.alive and turn % 10 == 0:
                strikes = strikes + 1 if self.is_frozen() else 0
            if self.child.alive and strikes < self.patience:
                continue
            what = "does not answer" if self.child.alive else "has ended"
            tell(f"{self.name} {what}, and is being restarted. Its log is {self.child.log}.")
            self.child.kill()
            if time.monotonic() - started > _LONGEST_PAUSE:
                pause = 0
            if stopping.wait(pause):
                return
            try:
                self.child.start()
            except OSError as error:
                tell(f"{self.name} cannot be started. {in_words(error)}")
            strikes, pause, started = 0, min(2 * pause + 0.5, _LONGEST_PAUSE), time.monotonic()
