"""Stopping a run from outside, at any moment until it is too late."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Literal, TypeVar

from ...core.errors import CosiloError

T = TypeVar("T")
Stop = Literal["cancelled", "paused"]
_LOOK_SECONDS = 1.0


class Brake:
    def __init__(self) -> None:
        self.reason: Stop | None = None
        self.asked: Callable[[], Stop | None] = lambda: None  # what Prefect's buttons say
        self.has_begun = False
        self._work: asyncio.Task[object] | None = None

    def pull(self, reason: Stop = "cancelled") -> None:
        self.reason = self.reason or reason
        if self._work is not None:
            self._work.cancel()
            self._work = None

    async def look(self) -> None:
        with suppress(CosiloError):  # a run outlasts a server that is away
            if reason := await asyncio.to_thread(self.asked):
                self.pull(reason)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self.look()

    async def guard(self, work: Coroutine[None, None, T]) -> T:
        """Raises `CancelledError` if the brake is pulled before the work releases it."""
        self.has_begun, watcher = True, asyncio.create_task(self._watch())
        self._work = task = asyncio.create_task(work)
        if self.reason:
            self.pull()
        try:
            return await task
        finally:
            self._work = None
            watcher.cancel()

    async def release(self) -> None:
        """The last chance to stop, before results are handed out."""
        if self._work is not None:
            await self.look()
        await asyncio.sleep(0)
        self._work = None
