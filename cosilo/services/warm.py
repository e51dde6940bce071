"""Asking the warm worker of `cosilo up` for a run's process, which then has nothing to load."""

import os
import signal
import site
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ..core.errors import CosiloError
from ..core.record import Record
from ..flows.state.home import Home
from .processes import environment

_READ_AS_IT_LOADS = (
    "PYTHON",
    "MLFLOW_",
    "PREFECT_",
    "LD_",
    "OMP_",
    "GOMP_",
    "OPENBLAS_",
    "POLARS_",
)
_SECONDS = 2.0  # in which a worker answers


class Standby(Record):
    """Where the worker listens, and what it has loaded."""

    port: int
    secret: str
    setting: dict[str, str]

    @staticmethod
    def file(home: Home) -> Path:
        return home.path / "worker.json"


class Errand(BaseModel):
    """What a command sends the worker, so that a run's process is as if it were its own child."""

    secret: str
    order: str  # the path of its file
    log: str
    folder: str
    environment: dict[str, str]
    files: dict[str, tuple[int, int] | None]  # those that the run needs, as the caller sees them


def identity(path: str) -> tuple[int, int] | None:
    """Which file a path leads to. A service has its own /tmp, and each process its /dev/stdin."""
    with suppress(OSError):
        return (found := Path(path).stat()).st_dev, found.st_ino
    return None


def installed() -> str:
    """Changes whenever cosilo or any other package is installed, upgraded or removed."""
    places = map(Path, (__file__, *site.getsitepackages(), site.getusersitepackages()))
    return " ".join(f"{place} {place.stat().st_mtime_ns}" for place in places if place.exists())


def setting() -> dict[str, str]:
    """All that decides what a new process would load. A worker must have had the same."""
    own = {k: v for k, v in environment().items() if k.startswith(_READ_AS_IT_LOADS)}
    if path := own.get("PYTHONPATH"):  # a relative or empty entry depends on the working folder
        own["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
    return own | {"python": sys.executable, "installed": installed()}


class Forked:
    """The worker's fork, used like a `Child`. The connection is its standard input and output."""

    def __init__(self, connection: socket.socket, log: Path) -> None:
        self._connection, self.log, self.output = connection, log, connection.makefile("rb")
        self._id = int(self.output.readline())
        connection.settimeout(None)

    @classmethod
    def ask(cls, home: Home, order: Path, log: Path, study: Path | None) -> Self | None:
        """None if there is no worker, or it is set up otherwise, or it sees other files."""
        with suppress(CosiloError, OSError, ValueError):
            if (standby := Standby.read(Standby.file(home))) and standby.setting == setting():
                needed = [str(p.absolute()) for p in (Path(), order.parent, study) if p]
                errand = Errand(
                    secret=standby.secret,
                    order=str(order),
                    log=str(log),
                    folder=str(Path.cwd()),
                    environment=environment(),
                    files={path: identity(path) for path in needed},
                )
                connection = socket.create_connection(("127.0.0.1", standby.port), _SECONDS)
                connection.sendall(errand.model_dump_json().encode() + b"\n")
                return cls(connection, log)
        return None

    @property
    def alive(self) -> bool:
        """Whoever reads `output` closes it once the process has ended."""
        return not self.output.closed

    def interrupt(self) -> None:
        with suppress(OSError):
            self._connection.sendall(b"!")

    def kill(self) -> None:
        with suppress(OSError):
            if self.alive:
                os.kill(self._id, signal.SIGKILL)
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
