"""Staying connected to the hub for ever, and passing its requests to the agent."""

import random
import time
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime

from filelock import FileLock, Timeout

from ...core.errors import CosiloError
from .. import messages as m
from ..agent import Agent
from ..config import SiloConfig
from .link import NETWORK_ERRORS, HubRefusal, Link
from .membership import Membership

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 10.0


class Server:
    def __init__(self, agent: Agent, membership: Membership, tell: Callable[[str], None]) -> None:
        self._agent, self._membership, self._tell = agent, membership, tell
        # The last answer, which a retry sends again byte for byte.
        self._answered = ""
        self._answer: list[bytes | memoryview] = []
        self._wait, self._trouble = _FIRST_WAIT, "not yet connected"

    def forever(self) -> None:
        while True:
            with closing(self._membership.link()) as link:
                try:
                    self._converse(link)
                    continue
                except HubRefusal as refusal:
                    trouble, self._wait = str(refusal), _LONGEST_WAIT
                except NETWORK_ERRORS as error:
                    trouble = link.explain(error)
            if trouble != self._trouble and self._wait > _FIRST_WAIT:  # once is no cause for alarm
                self._tell(f"{trouble} Trying again.")
                self._trouble = trouble
            time.sleep(self._wait * random.uniform(0.5, 1))
            self._wait = min(2 * self._wait, _LONGEST_WAIT)

    def _converse(self, link: Link) -> None:
        """Until the certificate is renewed, or the tables on offer change."""
        tables = list(self._agent.config.tables)
        link.call("/hello", m.Hello(tables=tables))
        if self._trouble:
            self._tell(f"Connected to the hub at {link.address}.")
        self._wait, self._trouble = _FIRST_WAIT, ""
        renewal = self._membership.renewal_time()
        unsent: list[bytes | memoryview] = []
        while unsent or datetime.now(UTC) < renewal:
            unsent = self._reply(link.exchange(unsent))
            if not unsent and tables != list(self._agent.config.tables):
                return
        self._membership.renew(link)

    def _reply(self, received: tuple[m.Asked, memoryview] | None) -> list[bytes | memoryview]:
        if received is None:
            with suppress(CosiloError):
                self._agent.reload()
            return []
        asked, payload = received
        if asked.id != self._answered:
            self._answer.clear()
            answer, words = self._agent.answer(asked.request, payload)
            head = m.frame(m.Answered(id=asked.id, answer=answer))
            self._answered, self._answer = asked.id, [head, *(words.buffers() if words else ())]
        return self._answer


def serve(config: SiloConfig, tell: Callable[[str], None]) -> None:
    membership = Membership(config)
    membership.link().close()  # fails at once if the silo has not joined
    try:
        with FileLock(config.home / "serve.lock", timeout=1, mode=0o600):
            Server(Agent(config, tell), membership, tell).forever()
    except Timeout:
        raise CosiloError(f"`cosilo silo serve` is already running for {config.name}.") from None
