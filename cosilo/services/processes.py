"""Starting cosilo's other processes, and ending them."""

import errno
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from ..core.errors import CosiloError

_MAX_LOG_BYTES = 5 << 20
_NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}


def listen(host: str, port: int) -> socket.socket:
    """A bound port to hand to a child. Callers can connect at once, and wait while it starts."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        busy = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = "it is in use" if busy else str(error)
        raise CosiloError(f"Cannot listen on {host}:{port}: {cause}. Choose another.") from None


def environment() -> dict[str, str]:
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    direct = direct if direct == "*" else f"127.0.0.1,localhost,{direct}".rstrip(",")
    return {**os.environ, **_NO_CALLS_HOME, "no_proxy": direct, "NO_PROXY": direct}


def rotated(log: Path) -> Path:
    if log.exists() and log.stat().st_size > _MAX_LOG_BYTES:
        log.replace(log.with_suffix(".old"))
    return log


class Child:
    def __init__(
        self,
        module: str,
        *arguments: object,
        log: Path,
        env: Mapping[str, str] = {},
        listens: bool = False,
    ) -> None:
        """Sockets among the arguments are inherited. With `listens`, its output is piped here."""
        self.module, self.log, self._env, self._listens = module, log, env, listens
        self._arguments = arguments
        self.start()

    def start(self) -> None:
        sockets = [a.fileno() for a in self._arguments if isinstance(a, socket.socket)]
        words = [str(a.fileno() if isinstance(a, socket.socket) else a) for a in self._arguments]
        with rotated(self.log).open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cosilo.services.child", self.module, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if self._listens else log,
                stderr=log,
                env=environment() | dict(self._env),
                pass_fds=sockets,
                process_group=0,  # Ctrl-C reaches the parent alone, which ends them in order
            )

    @property
    def output(self) -> IO[bytes]:
        assert self.process.stdout is not None
        return self.process.stdout

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def last_words(self) -> str:
        return self.log.read_text(errors="replace").strip().rpartition("\n")[2][:500]

    def interrupt(self) -> None:
        with suppress(OSError, ValueError):
            if self.process.stdin:
                os.write(self.process.stdin.fileno(), b"!")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        if self.process.stdin:
            self.process.stdin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
