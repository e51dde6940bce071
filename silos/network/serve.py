"""Staying connected to the hub for ever, and passing its requests to the agent."""

import random
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...core import notices
from ...core.allocator import keep_freed_memory, release_freed_memory
from ...core.disk import disk_fault
from ...core.errors import CosiloError
from ...privacy.ring import Words
from .. import messages as m
from ..agent import Agent
from ..config import SiloConfig
from ..records import keys
from .link import NETWORK_ERRORS, HubRefusal, Link
from .membership import Membership, clock_fault

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0
_HOUR = 3600


class Server:
    def __init__(self, agent: Agent, membership: Membership, tell: Callable[[str], None]) -> None:
        self._agent, self._membership, self._tell = agent, membership, tell
        # The last answer, which a retry sends again byte for byte.
        self._answered = ""
        self._answer: list[bytes] = []
        self._words: Words | None = None
        self._wait, self._trouble = _FIRST_WAIT, "not yet connected"
        self._next_renewal = 0.0

    def forever(self) -> None:
        keep_freed_memory()
        while True:
            with closing(self._membership.link()) as link:
                try:
                    self._converse(link)
                    continue
                except HubRefusal as refusal:
                    trouble, self._wait = str(refusal), _LONGEST_WAIT
                except NETWORK_ERRORS as error:
                    fault = disk_fault(error)
                    trouble = f"This silo's disk {fault}." if fault else link.explain(error)
                    if self._membership.has_followed(_LONGEST_WAIT):
                        continue
            if trouble != self._trouble and self._wait > _FIRST_WAIT:  # once is no cause for alarm
                self._tell(f"{trouble} Trying again.")
                self._trouble = trouble
            time.sleep(self._wait * random.uniform(0.5, 1))
            self._wait = min(2 * self._wait, _LONGEST_WAIT)

    def _converse(self, link: Link) -> None:
        """Answers the hub's requests for an hour, or until the tables on offer change."""
        tables = list(self._agent.config.tables)
        skew = self._membership.greet(link, tables)
        if fault := clock_fault(skew):
            self._tell(fault)
        if self._trouble:
            self._tell(f"Connected to the hub at {link.address}.")
        self._wait, self._trouble = _FIRST_WAIT, ""
        until = time.monotonic() + _HOUR
        unsent: list[bytes] = []
        if time.time() - skew > self._membership.renewal_time().timestamp() and self._renews(link):
            return
        while unsent or time.monotonic() < until:
            unsent = self._reply(link.exchange(unsent, self._words if unsent else None))
            if not unsent and tables != list(self._agent.config.tables):
                return

    def _renews(self, link: Link) -> bool:
        """A renewal that fails stops no work, and is tried again in an hour."""
        if time.monotonic() < self._next_renewal:
            return False
        self._next_renewal = time.monotonic() + _HOUR
        self._membership.renew(link)
        return True

    def _reply(self, received: tuple[m.Asked, memoryview] | None) -> list[bytes]:
        if received is None:
            release_freed_memory()
            with suppress(CosiloError):
                self._agent.reload()
            return []
        asked, payload = received
        if asked.id != self._answered:
            self._words = None
            answer, self._words = self._agent.answer(asked.request, payload)
            head = m.frame(m.Answered(id=asked.id, answer=answer))
            is_passing = isinstance(answer, m.Refused) and answer.passing
            self._answered, self._answer = "" if is_passing else asked.id, [head]
        return self._answer


def _serving(home: Path) -> FileLock:
    return FileLock(home / "serve.lock", timeout=1, mode=0o600)


def is_serving(home: Path) -> bool:
    with suppress(Timeout), _serving(home).acquire(timeout=0) if home.exists() else nullcontext():
        return False
    return True


def serve(config: SiloConfig, tell: Callable[[str], None]) -> None:
    membership = Membership(config)
    membership.link().close()  # fails at once if the silo has not joined
    keys.identity(config)  # or has lost its keys
    notices.recipients()  # or has a wrong address for notices
    try:
        with _serving(config.home):
            Server(Agent(config, tell), membership, tell).forever()
    except Timeout:
        raise CosiloError(f"`cosilo silo serve` is already running for {config.name}.") from None
