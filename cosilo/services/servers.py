"""Finding or starting the Prefect server and MLflow's UI."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from ..core.errors import CosiloError
from ..core.record import Record
from ..flows.hub.control import HubAway
from ..flows.prefect.api import PrefectServer, password_of
from ..flows.state.home import Home
from ..registry.store import Store
from .processes import Child, listen

LOOPBACK = "127.0.0.1"
UP_LOCK = "up"


class Ports(Record):
    """Remembered, so that links between MLflow and Prefect stay good."""

    prefect: int = 4200
    mlflow: int = 5000


def ports(home: Home) -> Ports:
    return Ports.read(home.path / "ports.json") or Ports()


def claim_port(home: Home, service: str, wanted: int | None) -> int:
    """The wanted port, or else the usual one, or if that is taken any free one."""
    known = ports(home)
    try:
        listener = listen(LOOPBACK, getattr(known, service) if wanted is None else wanted)
    except CosiloError:
        if wanted is not None:
            raise
        listener = listen(LOOPBACK, 0)
    with listener:
        port: int = listener.getsockname()[1]
    known.model_copy(update={service: port}).write(home.path / "ports.json")
    return port


def is_up(home: Home) -> bool:
    return home.is_locked(UP_LOCK)


def require_hub(home: Home) -> None:
    if not is_up(home):
        raise HubAway


def own_prefect(home: Home, port: int, temporary: bool = False) -> PrefectServer:
    return PrefectServer(
        api_url=f"http://{LOOPBACK}:{port}/api",
        ui_url=f"http://{LOOPBACK}:{ports(home).prefect}",
        password=password_of(home),
        temporary=temporary,
    )


@contextmanager
def prefect_server(home: Home) -> Iterator[PrefectServer]:
    """An outside server, or that of `cosilo up`, or else one for as long as this lasts."""
    if outside := PrefectServer.outside():
        yield outside
    elif is_up(home):
        yield own_prefect(home, ports(home).prefect)
    else:
        with listen(LOOPBACK, 0) as listener:
            port, log = listener.getsockname()[1], home.folder("logs") / "prefect.log"
            child = Child("cosilo.flows.prefect.server", home.path, listener, "brief", log=log)
        with child:
            yield own_prefect(home, port, temporary=True)


def mlflow_url(home: Home) -> str:
    store = Store(home.path)
    if store.served:
        return os.environ.get("MLFLOW_UI_URL") or store.uri
    return f"http://{LOOPBACK}:{ports(home).mlflow}"


def start_mlflow_ui(home: Home, port: int | None) -> Child:
    port = claim_port(home, "mlflow", port)
    return Child("cosilo.registry.ui", home.path, port, log=home.folder("logs") / "mlflow.log")


def wait_for_mlflow_ui(home: Home, child: Child) -> None:
    while child.alive:
        try:
            httpx.get(f"{mlflow_url(home)}/health", trust_env=False, verify=False)
            return
        except httpx.HTTPError:
            time.sleep(0.1)
    raise CosiloError(f"MLflow's UI did not start: {child.last_words()}")
