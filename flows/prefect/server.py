"""Our own Prefect server: on loopback, with a password, and with no call home."""

import os
import socket
import sys
from pathlib import Path

from ..state.home import Home
from .api import password_of

_SERVICES = "PREFECT_SERVER_SERVICES_"
# These serve automations, work pools, pausing and concurrency leases, which no study uses.
_UNUSED = ("TRIGGERS", "FOREMAN", "PAUSE_EXPIRATIONS", "REPOSSESSOR", "CLEANUP_RECONCILER")


def settings(home: Home, port: int, lasting: bool) -> dict[str, str]:
    folder, url, on = home.folder("prefect"), f"http://127.0.0.1:{port}", str(lasting)
    return {f"{_SERVICES}{name}_ENABLED": "false" for name in _UNUSED} | {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_API_AUTH_STRING": password_of(home),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": url,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_UI_ENABLED": on,
        "PREFECT_SERVER_UI_API_URL": f"{url}/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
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


def serve(home: Home, listener: socket.socket, lasting: bool) -> None:
    for inherited in [name for name in os.environ if name.startswith("PREFECT_")]:
        del os.environ[inherited]
    os.environ.update(settings(home, listener.getsockname()[1], lasting))
    os.chdir(home.folder("prefect"))  # Prefect reads settings files in the working folder

    import uvicorn
    from prefect.server.api.server import create_app

    migrating = home.lock("prefect-database")

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            with migrating:
                await super().startup(sockets)
            os.nice(10)  # its bookkeeping can wait for the gaps in a round

    config = uvicorn.Config(
        create_app(final=True), log_level="warning", access_log=False, ws_per_message_deflate=False
    )
    Server(config).run([listener])


if __name__ == "__main__":
    serve(Home(Path(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])), sys.argv[3] == "lasting")
