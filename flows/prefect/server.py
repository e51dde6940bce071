"""Our own Prefect server: on loopback, with a password, and with no call home."""

import asyncio
import os
import random
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.allocator import release_freed_memory
from ..state.home import Home
from .api import password_of

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

_TRIES, _TICKS_A_MINUTE = 100, 600
_SERVICES = "PREFECT_SERVER_SERVICES_"
# These serve automations, work pools, pausing and concurrency leases, which no study uses.
_UNUSED = ("TRIGGERS", "FOREMAN", "PAUSE_EXPIRATIONS", "REPOSSESSOR", "CLEANUP_RECONCILER")


def settings(home: Home, port: int, purpose: str) -> dict[str, str]:
    """`purpose` is "brief" for one command, "lasting" under `cosilo up`, or else "browsing"."""
    folder, url, on = home.folder("prefect"), f"http://127.0.0.1:{port}", str(purpose == "lasting")
    return {f"{_SERVICES}{name}_ENABLED": "false" for name in _UNUSED} | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_API_AUTH_STRING": password_of(home),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_UI_ENABLED": str(purpose != "brief"),
        "PREFECT_SERVER_UI_API_URL": f"{url}/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # In the working folder, since a URL would take a path's % or ? for its own.
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///prefect.db",
        "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
        f"{_SERVICES}SCHEDULER_ENABLED": on,
        f"{_SERVICES}SCHEDULER_LOOP_SECONDS": "20",
        f"{_SERVICES}SCHEDULER_MIN_SCHEDULED_TIME": "PT2M",
        f"{_SERVICES}LATE_RUNS_ENABLED": on,
        f"{_SERVICES}CANCELLATION_CLEANUP_ENABLED": on,
        f"{_SERVICES}TASK_RUN_RECORDER_BATCH_SIZE": "200",
        f"{_SERVICES}TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",  # a fraction would be read as 0
        # Task runs keep their states. Storing each as an event too would double the server's work.
        f"{_SERVICES}EVENT_PERSISTER_ENABLED": "false",
    }


def patient(app: "ASGIApp") -> "ASGIApp":
    """Makes a request again if SQLite was busy. Prefect answers 503, and its UI gives up."""

    async def answer(scope: "Scope", receive: "Receive", send: "Send") -> None:
        if scope["type"] != "http" or scope["method"] == "GET":
            return await app(scope, receive, send)
        request = [await receive()]
        while request[-1].get("more_body"):
            request.append(await receive())

        async def attempt(is_last: bool) -> bool:
            unread, busy = request.copy(), False

            async def read() -> "Message":
                return unread.pop(0) if unread else await receive()

            async def write(message: "Message") -> None:
                nonlocal busy
                busy |= message.get("status") == 503 and not is_last
                if not busy:
                    await send(message)

            try:
                await app(dict(scope), read, write)
            except Exception:  # it is raised after the answer
                if not busy:
                    raise
            return not busy

        for left in reversed(range(_TRIES)):
            if await attempt(is_last=not left):
                return
            await asyncio.sleep(random.uniform(0, 0.3))

    return answer


def serve(home: Home, listener: socket.socket, purpose: str) -> None:
    for inherited in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[inherited]
    os.environ.update(settings(home, listener.getsockname()[1], purpose))
    os.chdir(home.folder("prefect"))  # Prefect reads settings files in the working folder

    import uvicorn
    from prefect.server.api.server import create_app

    migrating = home.lock("prefect-database")

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with migrating:
                await super().startup(sockets)
            os.nice(5)  # its bookkeeping can wait for the gaps in a round

        async def on_tick(self, counter: int) -> bool:
            if counter % _TICKS_A_MINUTE == 0:  # what its many threads free is seldom used again
                release_freed_memory()
            return await super().on_tick(counter)

    config = uvicorn.Config(
        patient(create_app(final=True)),
        log_level="warning",
        access_log=False,
        ws_per_message_deflate=False,
    )
    Server(config).run([listener])


if __name__ == "__main__":
    serve(Home(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])), sys.argv[3])
