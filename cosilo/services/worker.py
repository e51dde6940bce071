"""The warm worker: it loads Prefect and MLflow once, and forks a process for each run.

It opens no database and starts no thread that a run needs, since neither survives a fork.
"""

import gc
import hmac
import os
import secrets
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from ..flows import job
from ..flows.prefect.api import PrefectServer
from ..flows.state.home import Home
from ..learning.method.kinds import KINDS, method_class
from .child import follow_parent
from .servers import LOOPBACK
from .warm import Errand, Standby, setting

_MOST_BYTES = 1 << 20
_OFTEN_NEEDED = ("scipy.linalg", "scipy.special", "anyio._backends._asyncio")


def _load_the_rest() -> None:
    """What only some runs need, and a run that starts afresh would not wait for."""
    from mlflow.utils.requirements_utils import warn_dependency_requirement_mismatches

    for module in _OFTEN_NEEDED:
        import_module(module)
    for kind, path in KINDS.items():
        if path.startswith(("regression", "descriptive")):
            method_class(kind)
    warn_dependency_requirement_mismatches(["mlflow"])  # which scans every package, once
    gc.freeze()


def _run(connection: socket.socket, errand: Errand) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)
        os.chdir(errand.folder)
        own = {key: value for key, value in os.environ.items() if key.startswith("PREFECT_")}
        os.environ.clear()
        os.environ.update(errand.environment | own)
        log = os.open(errand.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        connection.setblocking(True)
        for stream, descriptor in enumerate((connection.fileno(), connection.fileno(), log)):
            os.dup2(descriptor, stream)
        os.write(1, b"%d\n" % os.getpid())
        follow_parent()
        job.main(Path(errand.order))
    finally:
        os._exit(1)


def serve(home: Home, prefect: PrefectServer) -> None:
    Standby.file(home).unlink(missing_ok=True)
    loaded = setting()
    job.load(home, prefect)
    _load_the_rest()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a run that has ended leaves no zombie
    listener, secret = socket.create_server((LOOPBACK, 0)), secrets.token_hex(32)
    Standby(port=listener.getsockname()[1], secret=secret, setting=loaded).write(Standby.file(home))
    while True:
        with suppress(OSError, ValueError), listener.accept()[0] as connection:
            connection.settimeout(1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection.makefile("rb") as lines:
                errand = Errand.model_validate_json(lines.readline(_MOST_BYTES))
            # Under a service manager, the caller's temporary files may be out of reach.
            allowed = hmac.compare_digest(errand.secret.encode(), secret.encode())
            if allowed and Path(errand.order).parent.is_dir() and os.fork() == 0:
                listener.close()
                _run(connection, errand)


if __name__ == "__main__":
    serve(
        Home(Path(sys.argv[1])), PrefectServer.model_validate_json(os.environ.pop("COSILO_PREFECT"))
    )
