"""The gateway's process, on loopback: `-m cosilo.services.gateway.server HOME SOCKET PACKAGES`.

It answers the hub alone, which says whose certificate a request came with. It stands apart so that
no analyst's request can hold up the silos' sums. Browsing, and the methods in `_commands`, are all
that an analyst can reach.
"""

import asyncio
import hmac
import logging
import socket
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from aiohttp import web
from pydantic import ValidationError
from pydantic_core import to_json

from ...analyst.messages import (
    Bookmark,
    Lookup,
    Preface,
    ReportFiles,
    Resumption,
    Submission,
    Visit,
)
from ...core.errors import CosiloError
from ...flows.hub.control import Contact
from ...flows.hub.relay import ANALYST_HEADER, GATEWAY_FILE, SECRET_HEADER
from ...flows.state.home import Home
from ...flows.state.runs import find_run
from ...registry.models.lookup import load
from ...registry.report.export import report_files
from ...registry.store import Store
from ...registry.summary import REPORT
from ...silos.messages import MAX_MESSAGE_BYTES, POLL_SECONDS
from ..readiness import readiness
from ..status import status_of_home
from .browsing import browse, without_prefect
from .runs import AnalystRuns

MAX_STUDIES_A_MINUTE = 20  # checked, run or resumed by one analyst
MAX_ERRANDS = 4  # of one analyst at a time, apart from following runs and browsing
_LOOK_SECONDS = 0.2
T = TypeVar("T")


def _told_plainly(work: Callable[[], T]) -> T:
    """Turn an unforeseen error into a refusal, or it would look like a fault of the network."""
    try:
        return work()
    except CosiloError:
        raise
    except Exception as error:
        logging.exception("An analyst's request failed")
        raise CosiloError(
            f"That failed at the coordinator, with {type(error).__name__}. Ask them to read "
            "logs/gateway.log in cosilo's home folder."
        ) from None


class Gateway:
    def __init__(self, home: Home, secret: str, packages: Collection[str]) -> None:
        self._home, self._secret, self._store = home, secret, Store(home.path)
        self._runs, self._threads = AnalystRuns(home, packages), ThreadPoolExecutor(64)
        self._errands: Counter[str] = Counter()
        self._submitted: defaultdict[str, deque[float]] = defaultdict(deque)
        commands = self.status, self.check, self.run, self.resume, self.follow, self.cancel
        self._commands: dict[str, Callable[[str, bytes], Awaitable[object]]] = {
            command.__name__: command for command in (*commands, self.report, self.model)
        }

    def app(self) -> web.Application:
        async def health(_: web.Request) -> web.Response:
            return web.Response()

        app = web.Application(client_max_size=MAX_MESSAGE_BYTES)
        app.add_routes([web.get("/health", health), web.post("/{command}", self._answer)])
        return app

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        given = request.headers.get(SECRET_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(given, self._secret.encode()):
            raise web.HTTPForbidden
        analyst, command = request.headers[ANALYST_HEADER], request.match_info["command"]
        try:
            body = await request.read()
            if command == "browse":
                return await browse(self._home, Visit.model_validate_json(body), request)
            if command not in self._commands:
                raise CosiloError("The hub has no such command for analysts. It may be too old.")
            answer = await self._commands[command](analyst, body)
        except CosiloError as error:
            raise web.HTTPForbidden(text=str(error)) from None
        except ValidationError:
            raise web.HTTPBadRequest(text="The hub could not read the message.") from None
        return web.Response(body=answer if isinstance(answer, bytes) else to_json(answer))

    async def _errand(self, analyst: str, work: Callable[[], T]) -> T:
        """Do the work in a thread. It counts against the analyst's limit even if they hang up."""
        if self._errands[analyst] >= MAX_ERRANDS:
            raise CosiloError(f"An analyst has at most {MAX_ERRANDS} commands going. Wait for one.")
        self._errands[analyst] += 1
        future = asyncio.wrap_future(self._threads.submit(_told_plainly, work))
        future.add_done_callback(lambda _: self._errands.subtract([analyst]))
        return await asyncio.shield(future)

    def _count_study(self, analyst: str) -> None:
        now, times = time.monotonic(), self._submitted[analyst]
        while times and times[0] < now - 60:
            times.popleft()
        if len(times) >= MAX_STUDIES_A_MINUTE:
            raise CosiloError(
                f"An analyst sends at most {MAX_STUDIES_A_MINUTE} studies a minute. Wait a while."
            )
        times.append(now)

    async def _begun(self, analyst: str, start: Callable[[Future[Bookmark]], None]) -> Bookmark:
        self._count_study(analyst)
        begun: Future[Bookmark] = Future()
        try:
            await self._errand(analyst, lambda: start(begun))
            return await asyncio.wrap_future(begun)
        finally:
            begun.cancel()

    async def status(self, analyst: str, _: bytes) -> object:
        """The hub's status, less the other analysts and what is for the coordinator to mend."""
        found = await self._errand(analyst, lambda: status_of_home(self._home))
        own = [each for each in found.analysts if each.name == analyst]
        faults = ["No study can run. Tell the coordinator."] * bool(found.faults)
        return replace(found, analysts=own, faults=faults, warnings=[])

    async def check(self, analyst: str, body: bytes) -> object:
        self._count_study(analyst)
        text, vet = Submission.model_validate_json(body).study, self._runs.vet
        return await self._errand(
            analyst, lambda: readiness(self._home, vet(text, analyst), None, analyst=analyst)
        )

    async def run(self, analyst: str, body: bytes) -> object:
        asked = Submission.model_validate_json(body)
        return await self._begun(analyst, lambda begun: self._runs.start(asked, analyst, begun))

    async def resume(self, analyst: str, body: bytes) -> object:
        message, resume = Resumption.model_validate_json(body), self._runs.resume
        asked = time.time() - message.age
        return await self._begun(analyst, lambda begun: resume(message.name, asked, analyst, begun))

    async def follow(self, _: str, body: bytes) -> object:
        mark, until = Bookmark.model_validate_json(body), time.monotonic() + POLL_SECONDS
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            news = self._runs.news(mark)
            if news.events or news.ended or time.monotonic() > until:
                return news

    async def cancel(self, analyst: str, body: bytes) -> object:
        run = Lookup.model_validate_json(body).name
        return await self._errand(analyst, lambda: self._runs.cancel(run, analyst))

    async def report(self, analyst: str, body: bytes) -> object:
        run = Lookup.model_validate_json(body).name
        with suppress(CosiloError):  # an outside MLflow may hold runs that this home does not
            run = find_run(self._home, run).id
        files = await self._errand(analyst, lambda: report_files(self._store, run))
        files[REPORT] = without_prefect(files[REPORT])
        return ReportFiles(texts={name: content.decode() for name, content in files.items()})

    async def model(self, analyst: str, body: bytes) -> object:
        name = Lookup.model_validate_json(body).name

        def read() -> bytes:
            model, uri = load(self._store, name)
            return Preface(uri=uri).line() + model.to_bytes()

        return await self._errand(analyst, read)


def serve(home: Home, listener: socket.socket, packages: Collection[str]) -> None:
    contact = Contact.read(home.hub / GATEWAY_FILE)
    assert contact is not None
    app = Gateway(home, contact.secret, packages).app()
    web.run_app(app, sock=listener, print=None, access_log=None, handler_cancellation=True)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    serve(Home(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])
