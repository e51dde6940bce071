"""Starting cosilo's other processes, and ending them."""

import errno
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Self

from ..core.errors import CosiloError
from ..core.logs import last_line
from ..core.threads import thread_settings

_LOOPBACKS = ("127.0.0.1", "localhost", "::1")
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
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=both)
    except (OSError, OverflowError) as error:
        busy = getattr(error, "errno", None) == errno.EADDRINUSE
        cause = "it is in use" if busy else str(error)
        raise CosiloError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another."
        ) from None


def _not_proxied() -> str:
    """Loopback and the user's own list, in the forms that httpx can read, which Prefect uses."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    hosts = (re.sub(r"^\[(.*)\].*", r"\1", host.strip()) for host in given.split(","))
    usable = [host for host in hosts if host and not (":" in host and "/" in host[-4:])]
    return "*" if "*" in usable else ",".join(dict.fromkeys([*_LOOPBACKS, *usable]))


def environment() -> dict[str, str]:
    """A child's variables: no telemetry, and no SOCKS proxy that would make httpx fail."""
    usable = ("socks5:", "socks5h:") if find_spec("socksio") else ()
    own = {
        name: value
        for name, value in os.environ.items()
        if not (name.lower().endswith("_proxy") and value.startswith("socks"))
        or value.startswith(usable)
    }
    own |= thread_settings()
    return own | _NO_CALLS_HOME | dict.fromkeys(("no_proxy", "NO_PROXY"), _not_proxied())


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
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cosilo.services.child", self.module, *words],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if self._listens else log,
                stderr=log,
                env=environment() | dict(self._env) | {"COSILO_LOG": str(self.log)},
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
        return last_line(self.log)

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
