"""The hub's process: its public port, and the loopback port that `control` talks to."""

import asyncio
import hmac
import logging
import secrets
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from ..silos import messages as m
from ..storage.atomic import private_folder
from .authority import Authority
from .control import Ask, Collect, Collected, Contact
from .hub import Hub
from .mailbox import Letter, Total

_ABANDONED_SECONDS = 8 * 86400  # longer than any deadline


class ControlServer:
    def __init__(self, hub: Hub) -> None:
        self._hub, self.secret = hub, secrets.token_hex(32)
        self._totals: dict[str, Total] = {}  # a run has one at a time

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=4 * m.MAX_MESSAGE_BYTES)
        for handler in (self.online, self.forget, self.ask, self.collect):
            app.router.add_post(f"/{handler.__name__}", handler)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self.secret.encode()):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def online(self, _: web.Request) -> web.Response:
        mailboxes = self._hub.mailboxes.items()
        return web.Response(text=" ".join(name for name, box in mailboxes if box.online))

    async def forget(self, request: web.Request) -> web.Response:
        self._hub.forget(await request.text())
        return web.Response()

    def _total(self, run: str, id: str) -> Total:
        if run not in self._totals or self._totals[run].id != id:
            fresh = time.monotonic() - _ABANDONED_SECONDS
            self._totals = {key: t for key, t in self._totals.items() if t.touched > fresh}
            self._totals[run] = Total(id)
        return self._totals[run]

    async def ask(self, request: web.Request) -> web.Response:
        ask = Ask.model_validate_json(await request.read())
        text = ask.asked.encode()
        letter = Letter(m.LENGTH.pack(len(text)) + text)
        if ask.total:
            letter.total = self._total(*ask.total)
        with ExitStack() as stack:
            if ask.payload:
                letter.file = stack.enter_context(Path(ask.payload.path).open("rb", buffering=0))
                _, letter.start, letter.size = ask.payload
            mailbox = self._hub.mailboxes[ask.silo]
            answer = await mailbox.send(ask.id, letter, ask.seconds, ask.patient)
        return web.Response(body=answer.model_dump_json().encode())

    async def collect(self, request: web.Request) -> web.Response:
        collect = Collect.model_validate_json(await request.read())
        total = self._totals.pop(collect.run, None)
        if total is None or total.id != collect.id or total.words is None:
            raise web.HTTPGone
        path = private_folder(self._hub.folder / "totals") / collect.run
        with path.open("wb") as file:
            file.writelines(total.words.buffers())
        collected = Collected(layout=total.words.layout, included=total.included, path=str(path))
        return web.Response(body=collected.model_dump_json().encode())


def _notice_dead_links(listener: socket.socket) -> None:
    """Without this, a silo behind a cut link would seem busy until the deadline."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 30_000}
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


async def serve(folder: Path, public: socket.socket) -> None:
    _notice_dead_links(public)
    hub = Hub(folder)
    control, loopback = ControlServer(hub), socket.create_server(("127.0.0.1", 0), backlog=2048)
    tls = Authority(folder).server_context()
    for app, listener, context in ((hub.app(), public, tls), (control.app(), loopback, None)):
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=context, backlog=2048).start()
    Contact(port=loopback.getsockname()[1], secret=control.secret).write(folder / "control.json")
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    uvloop.run(serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))))
