"""The hub as the coordinator's other processes see it: a loopback port, behind a secret."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ...core.record import Record
from ...privacy.ring import Layout, Words
from ...silos import messages as m
from .channel import Channel

_START_SECONDS = 20  # that a hub which is starting is given
ANSWER_SECONDS = 10  # after which a hub counts as frozen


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


class Envelope(NamedTuple):
    id: str
    asked: str  # the message, as JSON
    payload: Payload | None
    attached: bool  # whether the command's attachment is its payload


class Command(BaseModel):
    op: Literal["online", "forget", "ask", "collect"]
    silo: str = ""
    envelopes: dict[str, Envelope] = {}
    seconds: float = 0
    patient: bool = False
    attachment: bool = False  # whether one follows, as a message of its own


class Reply(BaseModel):
    silos: list[str] = []  # who is online, who is late, or whose uploads are in the total
    answers: dict[str, Annotated[m.Answer, Field(discriminator="op")]] | None = None
    layout: Layout | None = None


class HubAway(CosiloError):
    def __init__(self) -> None:
        super().__init__(
            "The hub is not running. Start it with `cosilo up`, or rehearse with --silos DIR."
        )


class HubFrozen(HubAway):
    def __init__(self) -> None:
        CosiloError.__init__(self, "The hub does not answer. `cosilo up` is about to restart it.")


class Control:
    """One command at a time. The hub keeps the running total with the connection."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._channel: Channel | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._hang_up()

    def _hang_up(self) -> None:
        if self._channel is not None:
            self._channel.socket.close()
        self._channel = None

    async def _dial(self) -> Channel:
        if (contact := Contact.read(self.folder / "control.json")) is None:
            raise HubAway
        connection = socket.create_connection(("127.0.0.1", contact.port), ANSWER_SECONDS)
        self._channel = channel = Channel(connection)
        await channel.send(contact.secret.encode())
        return channel

    @asynccontextmanager
    async def _command(self, command: Command, *attachment: bytes) -> AsyncIterator[Channel]:
        try:
            slow = command.op in ("ask", "collect")  # these end when a frozen hub is restarted
            async with asyncio.timeout(None if slow else ANSWER_SECONDS):
                channel = self._channel or await self._dial()
                for message in (command.model_dump_json().encode(), *attachment):
                    await channel.send(message)
                yield channel
        except BaseException as error:
            self._hang_up()
            if isinstance(error, OSError):
                raise (HubFrozen if isinstance(error, TimeoutError) else HubAway) from None
            raise

    async def online(self) -> set[str]:
        async with self._command(Command(op="online")) as channel:
            return set(Reply.model_validate_json(await channel.receive()).silos)

    async def online_soon(self, names: set[str], seconds: float) -> set[str]:
        """Who is online, once all of these are or the time is up."""
        began = time.monotonic()
        give_up = began + seconds
        while True:
            try:
                if (online := await self.online()) >= names or time.monotonic() > give_up:
                    return online
            except HubAway:
                if time.monotonic() > began + max(seconds, _START_SECONDS):
                    raise
                give_up = time.monotonic() + seconds
            await asyncio.sleep(0.05)

    async def all_online(self, names: set[str], check: Callable[[], None] = lambda: None) -> None:
        """Wait for a rehearsal's hub and silos, for as long as `check` does not raise."""
        while True:
            check()
            with suppress(HubAway):
                if await self.online_soon(names, 0.5) >= names:
                    return

    async def forget(self, silo: str) -> None:
        async with self._command(Command(op="forget", silo=silo)) as channel:
            await channel.receive()

    async def ask(
        self,
        requests: Mapping[str, m.Request],
        seconds: float,
        *,
        patient: bool = False,
        payloads: Mapping[str, Payload | bytes] = {},
        late: Callable[[list[str]], None] = lambda _: None,
    ) -> dict[str, m.Answer]:
        """One trip to several silos. Their uploads, if any, start a new running total.

        Bytes that must not touch the disk are given as such, and are the same for all.
        """
        id = os.urandom(16).hex()
        files = {silo: given for silo, given in payloads.items() if isinstance(given, Payload)}
        attachment = [given for given in payloads.values() if isinstance(given, bytes)][:1]
        envelopes = {
            silo: Envelope(id, asked, files.get(silo), silo in payloads and silo not in files)
            for silo, request in requests.items()
            for asked in [m.Asked(id=id, request=request).model_dump_json()]
        }
        command = Command(op="ask", envelopes=envelopes, seconds=seconds, patient=patient)
        command.attachment = bool(attachment)
        async with self._command(command, *attachment) as channel:
            while (reply := Reply.model_validate_json(await channel.receive())).answers is None:
                late(reply.silos)
        return reply.answers

    async def collect(self) -> tuple[Words, list[str]]:
        """The running total, which the hub then forgets, and whose uploads are in it."""
        async with self._command(Command(op="collect")) as channel:
            reply = Reply.model_validate_json(await channel.receive())
            if reply.layout is None:
                raise HubAway
            words = Words(reply.layout)
            for room in words.memory():
                await channel.fill(room)
        return words, sorted(reply.silos)

    def post_later(self, silo: str, request: m.Request, payload: bytes = b"") -> None:
        """For a silo that is away: the hub sends this when it next connects."""
        id = f"{time.time_ns()}-{os.urandom(16).hex()}"
        head = m.frame(m.Asked(id=id, request=request))
        write_atomically(self.folder / "outbox" / silo / id, head, payload)
