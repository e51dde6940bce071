"""The hub's public port: enrolment, a long poll for silos, and a relay for analysts."""

import asyncio
import io
import os
import ssl
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from ...core.disk import disk_fault
from ...core.errors import CosiloError
from ...privacy.ring import size_in_bytes
from ...silos import messages as m
from . import presence
from .authority import CLOCK_SKEW, Authority
from .enrolment import Enrolment, Member, pem
from .mailbox import Letter, Mailbox, RunningTotal
from .relay import Relay

MAX_FAILED_ENROLMENTS = 10  # a minute, from one address
MAX_PLAIN_BYTES = 64 << 10  # any request but an answer
_CHUNK_BYTES = 1 << 17
_QUEUE_SECONDS = 0.25
_OUTBOX_SECONDS = 86400
_MENDING_SECONDS = 7 * 86400  # for which what a silo could not store is sent again
_PRESENCE_SECONDS = 15  # between notes of a silo that keeps calling


def _too_large(limit: int) -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(limit, 0, text=f"A message is over {limit:,} bytes.")


def _presence(request: web.Request) -> presence.Presence:
    certificate = request.get_extra_info("peercert")
    return presence.Presence(
        release=request.headers.get(m.RELEASE_HEADER, "")[:40],
        protocols=request.headers.get(m.PROTOCOL_HEADER, "none")[:40],
        certificate_ends=ssl.cert_time_to_seconds(certificate["notAfter"]) if certificate else 0,
    )


def _subject(request: web.Request) -> tuple[str, m.Role]:
    if not (certificate := request.get_extra_info("peercert")):
        raise CosiloError(
            "The hub needs a silo's certificate, or an analyst's. Run `cosilo silo join`, or "
            "`cosilo join`, first."
        )
    parts = dict(part for (part,) in certificate["subject"])
    is_analyst = parts.get("organizationalUnitName") == "analyst"
    return parts["commonName"], "analyst" if is_analyst else "silo"


class Hub:
    def __init__(self, folder: Path) -> None:
        self.folder, self.enrolment = folder, Enrolment(folder)
        self.authority, self._relay = Authority(folder), Relay(folder)
        self.mailboxes: defaultdict[str, Mailbox] = defaultdict(Mailbox)
        self._members: dict[str, Member | None] = {}
        self._failures: deque[tuple[float, str | None]] = deque(maxlen=10_000)
        self._memory, self._memory_lock = io.BytesIO(), asyncio.Lock()
        self._noted: dict[str, float] = {}
        self._outboxes: dict[str, asyncio.Task[None]] = {}

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_PLAIN_BYTES)
        for handler in (self.enrol, self.renew, self.hello, self.exchange):
            app.router.add_post(f"/{handler.__name__}", handler)
        app.router.add_post("/analyst/{command:[a-z]+}", self.analyst)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if m.outdated(request.headers.get(m.PROTOCOL_HEADER, "")):
                with suppress(CosiloError):  # so that the coordinator can name the silo
                    self._caller(request)
                raise web.HTTPBadRequest(text=_presence(request).mismatch)
            return await handler(request)
        except OSError as error:
            if (fault := disk_fault(error)) is None:
                raise
            raise web.HTTPForbidden(text=f"The hub's disk {fault}; tell the coordinator.") from None
        except CosiloError as error:
            raise web.HTTPForbidden(text=str(error)) from None
        except (ValidationError, asyncio.IncompleteReadError):
            raise web.HTTPBadRequest(text="The hub could not read the message.") from None

    def forget(self, name: str) -> None:
        """Cut a member's connections, and read its record again when it next calls."""
        self._members.pop(name, None)
        self._relay.cut(name)
        for connection in self.mailboxes[name].connections:
            connection.abort()

    def _caller(self, request: web.Request, wanted: m.Role | None = None) -> Member:
        """Who is calling, by their certificate alone: nothing in a message says who sent it."""
        (name, role), certificate = _subject(request), request.get_extra_info("peercert")
        if wanted not in (None, role):
            raise CosiloError(f"That is for {wanted}s alone, and not for this {role}.")
        serial = int(certificate["serialNumber"], 16)
        enrolment = self.enrolment if role == "silo" else Enrolment(self.folder, role)
        if role == "silo" and name not in self._members:
            self._members[name] = enrolment.member(name)
        member = self._members[name] if role == "silo" else enrolment.member(name)
        if member and member.unsure_since and serial not in member.certificates:
            issued = ssl.cert_time_to_seconds(certificate["notBefore"]) + CLOCK_SKEW.total_seconds()
            if issued >= member.unsure_since:
                member.certificates, member.unsure_since = [serial], issued + 1
                enrolment.save(member)
        if member is None or member.revoked or serial not in member.certificates:
            raise CosiloError(
                f"This {role}'s certificate has been revoked or replaced. Ask the coordinator for "
                "a new invitation."
            )
        if serial != member.certificates[0]:
            member.certificates, member.unsure_since = [serial], None
            enrolment.save(member)
        if request.path == "/hello" or time.monotonic() > self._noted.get(name, 0):
            self._noted[name] = time.monotonic() + _PRESENCE_SECONDS
            presence.note(self.folder, name, _presence(request))
            if role == "silo" and (name not in self._outboxes or self._outboxes[name].done()):
                self._outboxes[name] = asyncio.create_task(self._empty_outbox(name))
        return member

    async def enrol(self, request: web.Request) -> web.Response:
        now = time.monotonic()
        while self._failures and self._failures[0][0] < now - 60:
            self._failures.popleft()
        if sum(who == request.remote for _, who in self._failures) >= MAX_FAILED_ENROLMENTS:
            raise web.HTTPTooManyRequests(text="Too many failed attempts to join. Wait a minute.")
        try:
            enrol = m.Enrol.model_validate_json(await request.read())
            certificate = Enrolment(self.folder, enrol.role).enrol(enrol)
        except Exception:
            self._failures.append((now, request.remote))
            raise
        self.forget(enrol.name)
        return web.Response(text=pem(certificate))

    async def renew(self, request: web.Request) -> web.Response:
        renew = m.Renew.model_validate_json(await request.read())
        enrolment = Enrolment(self.folder, _subject(request)[1])
        return web.Response(text=pem(enrolment.renew(self._caller(request), renew)))

    async def analyst(self, request: web.Request) -> web.StreamResponse:
        return await self._relay.pass_on(request, self._caller(request, "analyst").name)

    async def hello(self, request: web.Request) -> web.Response:
        hello = m.Hello.model_validate_json(await request.read())
        member = self._caller(request)
        if _subject(request)[1] == "silo" and member.tables != hello.tables:
            member.tables = hello.tables
            self.enrolment.save(member)
        authority, there = self.authority.certificate, self.enrolment.destination()
        welcome = m.Welcome(time=time.time(), authority=authority, host=there.host, port=there.port)
        return web.Response(text=welcome.model_dump_json())

    async def _empty_outbox(self, name: str) -> None:
        """Send what came while the silo was away or its disk full, such as a run's final model."""
        for path in sorted((self.folder / "outbox" / name).glob("[!.]*")):
            with path.open("rb") as file:
                letter = Letter(b"", file, size=path.stat().st_size)
                answer = await self.mailboxes[name].send(path.name, letter, _OUTBOX_SECONDS, True)
            is_fresh = time.time() - path.stat().st_mtime < _MENDING_SECONDS
            if isinstance(answer, m.Absent) or (m.is_put_off(answer) and is_fresh):
                return
            path.unlink()

    async def exchange(self, request: web.Request) -> web.StreamResponse:
        mailbox = self.mailboxes[name := self._caller(request, "silo").name]
        if request.transport:
            mailbox.connected(request.transport)
        if request.content_length:
            await self._take_answer(request, name, request.content_length)
        if (letter := await mailbox.next()) is None:
            return web.Response(status=204)
        if letter.file is None:
            return web.Response(body=letter.head)
        if letter.size <= _CHUNK_BYTES:
            payload = os.pread(letter.file.fileno(), letter.size, letter.start)
            return web.Response(body=letter.head + payload)
        # A copy of the descriptor, since whoever asked may give up and close theirs.
        with os.fdopen(os.dup(letter.file.fileno()), "rb", buffering=0) as file:
            response = web.StreamResponse()
            response.content_length = len(letter.head) + letter.size
            await response.prepare(request)
            await response.write(letter.head)
            for done in range(0, letter.size, _CHUNK_BYTES):
                length = min(_CHUNK_BYTES, letter.size - done)
                await response.write(os.pread(file.fileno(), length, letter.start + done))
        return response

    @asynccontextmanager
    async def _room_for(self, size: int) -> AsyncIterator[IO[bytes]]:
        """Memory holds one large upload at a time. Behind a slow one, the others go to disk."""
        if size <= _CHUNK_BYTES:
            yield io.BytesIO()
            return
        try:
            await asyncio.wait_for(self._memory_lock.acquire(), _QUEUE_SECONDS)
        except TimeoutError:
            with tempfile.TemporaryFile(dir=self.folder) as file:
                yield file
            return
        try:
            self._memory.seek(0)
            yield self._memory
            self._memory.truncate(size)
        finally:
            self._memory_lock.release()

    async def _add(
        self, request: web.Request, size: int, name: str, id: str, total: RunningTotal
    ) -> None:
        """Adds an upload as it arrives, or only once it is whole if the sum could do without it."""
        if total.needs_all:
            start = 0
            while chunk := (await request.content.readchunk())[0]:
                total.add(name, start, chunk)
                start += len(chunk)
            return
        async with self._room_for(size) as upload:
            while chunk := (await request.content.readchunk())[0]:
                upload.write(chunk)
            if upload.tell() == size and id in self.mailboxes[name].letters:
                for start in range(upload.seek(0), size, _CHUNK_BYTES):
                    total.add(name, start, upload.read(min(_CHUNK_BYTES, size - start)))

    async def _take_answer(self, request: web.Request, name: str, size: int) -> None:
        if size > m.MAX_MESSAGE_BYTES + m.MAX_PAYLOAD_BYTES:
            raise _too_large(m.MAX_PAYLOAD_BYTES)
        (length,) = m.LENGTH.unpack(await request.content.readexactly(m.LENGTH.size))
        if length > m.MAX_MESSAGE_BYTES:
            raise _too_large(m.MAX_MESSAGE_BYTES)
        answered = m.Answered.model_validate_json(await request.content.readexactly(length))
        answer, size = answered.answer, size - m.LENGTH.size - length
        if size != (size_in_bytes(answer.layout) if isinstance(answer, m.Uploaded) else 0):
            raise CosiloError("The upload is not the size that its message states.")
        mailbox = self.mailboxes[name]
        if isinstance(answer, m.Uploaded):
            letter = mailbox.letters.get(answered.id)
            if (total := letter.total if letter else None) and total.fits(answer.layout):
                await self._add(request, size, name, answered.id, total)
                if name not in total.included:
                    return
            else:
                await request.release()
                answer = m.Refused(
                    reason="Its contribution differs in shape from another silo's. Check that "
                    "all run the same versions of cosilo and of the model's package."
                )
        mailbox.settle(answered.id, answer)
