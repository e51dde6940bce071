"""The hub's process: its public port, and the loopback port that `control` talks to."""

import asyncio
import hmac
import logging
import secrets
import socket
import ssl
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import uvloop
from aiohttp import web

from ...core.allocator import keep_freed_memory, release_freed_memory
from ...core.errors import CosiloError
from ...silos import messages as m
from .authority import Authority
from .channel import Channel
from .control import Command, Contact, Reply
from .endpoints import Hub
from .mailbox import Letter, RunningTotal

_RENEWAL_SECONDS = 3600  # between looks at the hub's own certificates
_QUIET_SECONDS = 15  # before the caller is told who is being waited for


class Caller:
    """One of the coordinator's processes, for as long as it stays connected."""

    def __init__(self, hub: Hub, channel: Channel) -> None:
        self._hub, self._channel, self._total = hub, channel, RunningTotal()

    async def serve(self, secret: str) -> None:
        with self._channel.socket, suppress(OSError):
            async with asyncio.timeout(10):
                given = await self._channel.receive(limit=len(secret))
            if not hmac.compare_digest(given, secret.encode()):
                return
            work: asyncio.Task[None] | None = None
            try:
                while True:  # reading on while a command runs notices a caller that has died
                    command = Command.model_validate_json(await self._channel.receive())
                    attachment = await self._channel.receive() if command.attachment else b""
                    work = asyncio.create_task(self._obey(command, bytes(attachment)))
            finally:
                if work is not None:
                    work.cancel()
                    await asyncio.wait([work])
                self._total = RunningTotal()
                release_freed_memory()

    async def _reply(self, reply: Reply, *after: memoryview) -> None:
        await self._channel.send(reply.model_dump_json().encode(), after)

    async def _obey(self, command: Command, attachment: bytes) -> None:
        try:
            if command.op == "ask":
                await self._reply(Reply(answers=await self._ask(command, attachment)))
            elif command.op == "collect":
                total, self._total = self._total, RunningTotal()
                reply = Reply(silos=total.included, layout=total.words and total.words.layout)
                await self._reply(reply, *(total.words.memory() if total.words else ()))
            else:
                if command.op == "forget":
                    self._hub.forget(command.silo)
                mailboxes = self._hub.mailboxes.items()
                await self._reply(Reply(silos=[name for name, box in mailboxes if box.online]))
        except OSError:
            logging.exception("A command failed")
            self._channel.socket.shutdown(socket.SHUT_RDWR)

    async def _ask(self, command: Command, attachment: bytes) -> dict[str, m.Answer]:
        total, sends = RunningTotal(needs_all=command.patient), {}
        with ExitStack() as stack:
            paths = {e.payload.path for e in command.envelopes.values() if e.payload}
            files = {path: stack.enter_context(Path(path).open("rb", 0)) for path in paths}
            for silo, (id, asked, payload, attached) in command.envelopes.items():
                text = asked.encode()
                letter = Letter(
                    m.LENGTH.pack(len(text)) + text + attachment * attached, total=total
                )
                if payload:
                    letter.file, letter.start, letter.size = files[payload.path], *payload[1:]
                send = self._hub.mailboxes[silo].send(id, letter, command.seconds, command.patient)
                sends[silo] = asyncio.create_task(send)
                stack.callback(sends[silo].cancel)
            if sends and (await asyncio.wait(sends.values(), timeout=_QUIET_SECONDS))[1]:
                await self._reply(Reply(silos=[s for s, send in sends.items() if not send.done()]))
                await asyncio.wait(sends.values())
        if total.words is not None:
            self._total = total
        return {silo: send.result() for silo, send in sends.items()}


def _notice_dead_links(listener: socket.socket) -> None:
    """Without this, a silo behind a cut link would seem busy until the deadline."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 30_000}
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def _keep_fresh(hub: Hub, tls: ssl.SSLContext) -> None:
    while True:
        await asyncio.sleep(_RENEWAL_SECONDS)
        try:
            hub.authority = Authority(hub.folder)
            hub.authority.equip(tls)
        except (OSError, CosiloError):
            logging.exception("The hub's certificates could not be renewed")


async def serve(folder: Path, public: socket.socket) -> None:
    _notice_dead_links(public)
    hub, secret = Hub(folder), secrets.token_hex(32)
    runner = web.AppRunner(
        hub.app(), handler_cancellation=True, access_log=None, auto_decompress=False
    )
    await runner.setup()
    tls = hub.authority.server_context()
    await web.SockSite(runner, public, ssl_context=tls, backlog=2048).start()

    loopback = socket.create_server(("127.0.0.1", 0))
    tasks = {asyncio.create_task(_keep_fresh(hub, tls))}
    loopback.setblocking(False)
    Contact(port=loopback.getsockname()[1], secret=secret).write(folder / "control.json")
    while True:
        connection, _ = await asyncio.get_running_loop().sock_accept(loopback)
        tasks.add(task := asyncio.create_task(Caller(hub, Channel(connection)).serve(secret)))
        task.add_done_callback(tasks.discard)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    keep_freed_memory()
    uvloop.run(serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))))
