"""Finding or starting the Prefect server and MLflow's UI."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..core.errors import CosiloError
from ..core.record import Record, Unreadable
from ..flows.prefect.api import PrefectServer, password_of
from ..flows.state.home import Home
from ..registry.store import Store
from .processes import Child, listen

LOOPBACK = "127.0.0.1"
UP_LOCK = "up"


class Ports(Record):
    """The UIs' ports, which are remembered so that links between MLflow and Prefect stay good."""

    prefect: int = 4200
    mlflow: int = 5000


def ports(home: Home) -> Ports:
    """The remembered ports. At first they are the usual ones, or free ones in their place."""
    with suppress(Unreadable):
        if known := Ports.read(home.path / "ports.json"):
            return known
    with _usual_or_free(Ports().prefect) as prefect, _usual_or_free(Ports().mlflow) as mlflow:
        known = Ports(prefect=prefect.getsockname()[1], mlflow=mlflow.getsockname()[1])
    known.write(home.path / "ports.json")
    return known


def _usual_or_free(port: int) -> socket.socket:
    try:
        return listen(LOOPBACK, port)
    except CosiloError:
        return listen(LOOPBACK, 0)


def claim_port(home: Home, service: str, wanted: int | None) -> socket.socket:
    """The wanted port, or else the last one. It is held until the server takes it over."""
    known = ports(home)
    listener = (
        _usual_or_free(getattr(known, service)) if wanted is None else listen(LOOPBACK, wanted)
    )
    known.model_copy(update={service: listener.getsockname()[1]}).write(home.path / "ports.json")
    return listener


def is_up(home: Home) -> bool:
    return home.is_locked(UP_LOCK)


def require_hub(home: Home) -> None:
    if not is_up(home):
        from ..flows.hub.control import HubAway

        raise HubAway


def own_prefect(home: Home, port: int, temporary: bool = False) -> PrefectServer:
    return PrefectServer(
        api_url=f"http://{LOOPBACK}:{port}/api",
        ui_url=f"http://{LOOPBACK}:{ports(home).prefect}",
        password=password_of(home),
        temporary=temporary,
    )


def start_prefect(home: Home, listener: socket.socket, purpose: str) -> Child:
    log = home.folder("logs") / "prefect.log"
    return Child("cosilo.flows.prefect.server", home.path, listener, purpose, log=log)


def prefect_line(home: Home) -> str:
    """Where to browse Prefect, and how to log in."""
    if outside := PrefectServer.outside():
        return outside.ui_url
    server = own_prefect(home, ports(home).prefect)
    return f"{server.ui_url}  (its password is in {home.path}/prefect/password)"


@contextmanager
def prefect_server(home: Home) -> Iterator[PrefectServer]:
    """An outside server, or that of `cosilo up`, or else one for as long as this lasts."""
    if outside := PrefectServer.outside():
        yield outside
    elif is_up(home):
        yield own_prefect(home, ports(home).prefect)
    else:
        with listen(LOOPBACK, 0) as listener:
            port, child = listener.getsockname()[1], start_prefect(home, listener, "brief")
        with child:
            yield own_prefect(home, port, temporary=True)


def mlflow_url(home: Home) -> str:
    store = Store(home.path)
    if store.served:
        return os.environ.get("MLFLOW_UI_URL") or store.uri
    return f"http://{LOOPBACK}:{ports(home).mlflow}"


def start_mlflow_ui(home: Home, listener: socket.socket) -> Child:
    return Child("cosilo.registry.ui", home.path, listener, log=home.folder("logs") / "mlflow.log")


def answers(url: str, seconds: float) -> bool:
    import httpx

    try:
        return httpx.get(url, trust_env=False, verify=False, timeout=seconds).is_success
    except httpx.HTTPError:
        return False


def wait_for_mlflow_ui(home: Home, child: Child) -> None:
    while child.alive:
        if answers(f"{mlflow_url(home)}/health", 1):
            return
        time.sleep(0.1)
    raise CosiloError(f"MLflow's UI did not start: {child.last_words()}")
