"""The hub as the coordinator's other processes see it: a loopback port, behind a secret."""

import asyncio
import os
import time
import uuid
from pathlib import Path
from typing import NamedTuple, Self

import aiohttp
from pydantic import BaseModel

from ..privacy.errors import CosiloError
from ..privacy.ring import Layout, Words
from ..silos import messages as m
from ..storage.atomic import write_atomically
from ..storage.record import Record


class Contact(Record):
    port: int
    secret: str


class Payload(NamedTuple):
    """Bytes for a silo, which the hub reads from the file itself."""

    path: str
    start: int
    size: int

    @classmethod
    def whole(cls, file: Path) -> "Payload":
        return cls(str(file), 0, file.stat().st_size)


class Ask(BaseModel):
    id: str
    silo: str
    asked: str  # the message, as JSON
    payload: Payload | None
    total: tuple[str, str] | None  # the run, and the sum that an upload belongs to
    seconds: float
    patient: bool


class Collect(BaseModel):
    run: str
    id: str


class Collected(BaseModel):
    layout: Layout
    included: list[str]
    path: str


class HubAway(CosiloError):
    def __init__(self) -> None:
        super().__init__(
            "The hub is not running. Start it with `cosilo up`, or rehearse with --silos DIR."
        )


class Control:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contact: Contact | None = None

    async def __aenter__(self) -> Self:
        connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def _post(self, path: str, body: str = "") -> bytes:
        contact = self._contact = self._contact or Contact.read(self.folder / "control.json")
        if contact is None:
            raise HubAway
        url, headers = f"http://127.0.0.1:{contact.port}/{path}", {"Authorization": contact.secret}
        try:
            async with self._http.post(url, data=body, headers=headers) as response:
                response.raise_for_status()
                return await response.read()
        except aiohttp.ClientError:
            self._contact = None  # a restarted hub has another port
            raise HubAway from None

    async def online(self) -> set[str]:
        return set((await self._post("online")).decode().split())

    async def online_soon(self, names: set[str], seconds: float) -> set[str]:
        """Who is online, once all of these are or the time is up."""
        give_up = time.monotonic() + seconds
        while True:
            try:
                if (online := await self.online()) >= names or time.monotonic() > give_up:
                    return online
            except HubAway:
                if time.monotonic() > give_up:
                    raise
            await asyncio.sleep(0.05)

    async def forget(self, silo: str) -> None:
        await self._post("forget", silo)

    async def ask(
        self,
        silo: str,
        request: m.Request,
        seconds: float,
        *,
        patient: bool = False,
        payload: Payload | None = None,
        total: tuple[str, str] | None = None,
    ) -> m.Answer:
        id = os.urandom(16).hex()
        ask = Ask(
            id=id,
            silo=silo,
            asked=m.Asked(id=id, request=request).model_dump_json(),
            payload=payload,
            total=total,
            seconds=seconds,
            patient=patient,
        )
        return m.ANSWER.validate_json(await self._post("ask", ask.model_dump_json()))

    async def collect(self, run: str, id: str) -> tuple[Words, list[str]]:
        """The running total, which the hub then forgets, and whose uploads are in it."""
        answer = await self._post("collect", Collect(run=run, id=id).model_dump_json())
        collected = Collected.model_validate_json(answer)
        words, path = Words(collected.layout), Path(collected.path)
        with path.open("rb", buffering=0) as file:
            path.unlink()
            words.add([file.readinto])
        return words, sorted(collected.included)

    def post_later(self, silo: str, request: m.Request, payload: bytes = b"") -> None:
        """For a silo that is away: the hub sends this when it next connects."""
        id = f"{time.time_ns()}-{uuid.uuid4().hex}"
        head = m.frame(m.Asked(id=id, request=request))
        write_atomically(self.folder / "outbox" / silo / id, head, payload)
