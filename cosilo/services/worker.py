"""The warm worker: it loads Prefect and MLflow once, and forks a process for each run.

It opens no database and starts no thread that a run needs, since neither survives a fork. So the
next run's process is forked ahead of time, and opens MLflow's store while it waits.
"""

import gc
import hmac
import os
import secrets
import select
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
from ..learning.method.kinds import KINDS, method_class, propensity_class
from ..registry.models import package
from ..registry.models.lookup import registered
from ..registry.store import Store
from ..studies import load_study
from .child import follow_parent
from .servers import LOOPBACK
from .warm import Errand, Standby, identity, installed, setting

_MOST_BYTES = 1 << 20
_QUIET_SECONDS = 1.0  # that a spare leaves to the run which has just begun
_LOOK_SECONDS = 5.0  # between looks at what is installed
_OFTEN_NEEDED = (
    "scipy.optimize",
    "dp_accounting.rdp",
    "anyio._backends._asyncio",
    "sqlalchemy.dialects.sqlite",
    "alembic.config",
    "mlflow.store.tracking.sqlalchemy_workspace_store",
    "mlflow.store.model_registry.sqlalchemy_workspace_store",
    "prefect.utilities.visualization",
)


def _load_the_rest() -> None:
    """What only some runs need, and a run that starts afresh would not wait for."""
    from mlflow.utils.requirements_utils import warn_dependency_requirement_mismatches
    from prefect.client.schemas import FlowRun, OrchestrationResult, State, TaskRun
    from prefect.events import Event
    from sqlalchemy.orm import configure_mappers

    for module in _OFTEN_NEEDED:
        import_module(module)
    with suppress(Exception):  # a study that needs it will meet that again, and tell its caller
        import_module("torch")
    for kind in KINDS:
        method_class(kind)
        method_class(kind, private=True)
    propensity_class()
    warn_dependency_requirement_mismatches(["mlflow"])  # which scans every package, once
    for schema in (FlowRun, TaskRun, State, OrchestrationResult, Event):
        schema.model_rebuild()
    configure_mappers()
    package.warm_up()
    gc.freeze()


def _run(connection: socket.socket, errand: Errand) -> None:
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
    job.main(Path(errand.order), load_study)


def _stand_by(home: Home, worker: socket.socket) -> NoReturn:
    """Until the worker hands over a caller's connection and errand, or ends."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setpgid(0, 0)
        if not select.select([worker], [], [], _QUIET_SECONDS)[0]:
            with suppress(Exception):  # the run will meet it again, and tell its caller
                if not (store := Store(home.path)).empty and not store.outside:
                    registered(store, "none")
        _, (descriptor,), *_ = socket.recv_fds(worker, 1, 1)
        with worker, worker.makefile("rb") as stream:
            errand = Errand.model_validate_json(stream.read())
        _run(socket.socket(fileno=descriptor), errand)
    finally:
        os._exit(1)


def _spare(home: Home, listener: socket.socket) -> socket.socket:
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        listener.close()
        ours.close()
        _stand_by(home, theirs)
    theirs.close()
    return ours


def _next_errand(listener: socket.socket, secret: str, loaded: str) -> tuple[socket.socket, bytes]:
    listener.settimeout(_LOOK_SECONDS)
    while installed() == loaded:
        with suppress(OSError, ValueError), listener.accept()[0] as connection:
            connection.settimeout(1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with connection.makefile("rb") as lines:
                errand = Errand.model_validate_json(line := lines.readline(_MOST_BYTES))
            allowed = hmac.compare_digest(errand.secret.encode(), secret.encode())
            if allowed and all(identity(path) == own for path, own in errand.files.items()):
                return connection.dup(), line
    sys.exit("The installed packages have changed, so the worker ends, to be started afresh.")


def serve(home: Home, prefect: PrefectServer) -> None:
    Standby.file(home).unlink(missing_ok=True)
    loaded = setting()
    job.load(home, prefect)
    _load_the_rest()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a run that has ended leaves no zombie
    listener, secret = socket.create_server((LOOPBACK, 0)), secrets.token_hex(32)
    Standby(port=listener.getsockname()[1], secret=secret, setting=loaded).write(Standby.file(home))
    while True:
        with _spare(home, listener) as spare, suppress(OSError):
            connection, errand = _next_errand(listener, secret, loaded["installed"])
            with connection:  # if the spare has died, the caller starts a process of its own
                socket.send_fds(spare, [b"!"], [connection.fileno()])
                spare.sendall(errand)


if __name__ == "__main__":
    serve(
        Home(Path(sys.argv[1])), PrefectServer.model_validate_json(os.environ.pop("COSILO_PREFECT"))
    )
