"""Inside the hub: the requests that wait for one silo, and the running totals of uploads."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from ...privacy.ring import Layout, Words, size_in_bytes
from ...silos import messages as m

_GRACE_SECONDS = 2.0  # a silo between two polls, or reconnecting, is not yet away


@dataclass
class RunningTotal:
    """Each byte of an upload is added once, so memory holds one total however many silos send."""

    needs_all: bool = False  # the sum fails without any silo, so half an upload does no harm
    words: Words | None = None
    included: list[str] = field(default_factory=list)
    _size: int = 0
    _uploads: dict[str, tuple[Callable[[memoryview], None], int]] = field(default_factory=dict)

    def fits(self, layout: Layout) -> bool:
        if self.words is None:
            self.words, self._size = Words(layout), size_in_bytes(layout)
        return layout == self.words.layout

    def add(self, silo: str, start: int, piece: bytes) -> None:
        """Adds the next piece of an upload. A retry sends the same bytes again, from the start."""
        assert self.words is not None
        receive, added = self._uploads.get(silo) or (self.words.receiver(), 0)
        if (end := start + len(piece)) > added:
            receive(memoryview(piece)[added - start :])
            self._uploads[silo] = receive, end
            if end == self._size:
                self.included.append(silo)


@dataclass
class Letter:
    head: bytes
    file: BinaryIO | None = None  # holds the payload, from `start` on
    start: int = 0
    size: int = 0
    total: RunningTotal | None = None  # where an upload goes
    answer: asyncio.Future[m.Answer] = field(default_factory=asyncio.Future)
    taken: bool = False


class Mailbox:
    """A letter stays until it is answered, so one that is lost on the way is simply sent again."""

    def __init__(self) -> None:
        self.letters: dict[str, Letter] = {}
        self.connections: set[asyncio.Transport] = set()
        self._arrived = asyncio.Event()
        self._polls = 0
        self._seen = -_GRACE_SECONDS

    def connected(self, connection: asyncio.Transport) -> None:
        self.connections = {c for c in self.connections if not c.is_closing()} | {connection}

    @property
    def online(self) -> bool:
        busy = self._polls or any(letter.taken for letter in self.letters.values())
        if busy and any(not connection.is_closing() for connection in self.connections):
            self._seen = time.monotonic()
        return time.monotonic() - self._seen < _GRACE_SECONDS

    async def next(self) -> Letter | None:
        self._polls += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(m.POLL_SECONDS):
                    while not self.letters:
                        self._arrived.clear()
                        await self._arrived.wait()
        finally:
            self._polls -= 1
            self._seen = time.monotonic()
        if letter := next(iter(self.letters.values()), None):
            letter.taken = True
        return letter

    def settle(self, id: str, answer: m.Answer) -> None:
        if letter := self.letters.pop(id, None):
            letter.answer.set_result(answer)

    async def send(self, id: str, letter: Letter, seconds: float, patient: bool) -> m.Answer:
        """The answer, or `Absent` after `seconds` or, unless patient, once the silo is away."""
        self.letters[id] = letter
        self._arrived.set()
        give_up = time.monotonic() + seconds
        try:
            while not letter.answer.done():
                if time.monotonic() > give_up or not (patient or self.online):
                    return m.Absent()
                before = time.monotonic()
                await asyncio.wait([letter.answer], timeout=0.25)
                if (frozen := time.monotonic() - before) > _GRACE_SECONDS:  # no fault of the silo's
                    give_up, self._seen = give_up + frozen, time.monotonic()
            return letter.answer.result()
        finally:
            self.letters.pop(id, None)
