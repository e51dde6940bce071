"""`cosilo up`: the hub, the scheduler and both UIs, kept running."""

import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from ..core.errors import CosiloError
from ..flows.hub.enrolment import Enrolment
from ..flows.prefect.api import Prefect, PrefectServer
from ..flows.state.home import Home
from ..registry.store import Store
from . import servers
from .processes import Child, listen
from .scheduler import Scheduler
from .warm import Standby

_TICK_SECONDS = 2.0


def up(
    home: Home,
    host: str,
    port: int,
    public_address: str | None,
    prefect_port: int | None,
    mlflow_port: int | None,
    tell: Callable[[str], None],
) -> None:
    logs, store = home.folder("logs"), Store(home.path)
    with ExitStack() as stack:
        children, server = [], PrefectServer.outside()
        with home.lock("starting"):  # whoever finds us up must find Prefect's port listening
            if servers.is_up(home):
                raise CosiloError(f"`cosilo up` is already running for {home.path}.")
            if server is None:
                own_port = servers.claim_port(home, "prefect", prefect_port)
                listener = stack.enter_context(listen(servers.LOOPBACK, own_port))
                server = servers.own_prefect(home, own_port)
            stack.enter_context(home.lock(servers.UP_LOCK))

        enrolment = Enrolment(home.hub)
        enrolment.announce(*_public(host, port, public_address))
        public = stack.enter_context(listen(host, port))
        address = _public(host, public.getsockname()[1], public_address)
        enrolment.announce(*address)
        hub = Child("cosilo.flows.hub.server", home.hub, public, log=logs / "hub.log")
        children.append(stack.enter_context(hub))
        if PrefectServer.outside() is None:
            arguments = home.path, listener, "lasting"
            child = Child("cosilo.flows.prefect.server", *arguments, log=logs / "prefect.log")
            children.append(stack.enter_context(child))
        Standby.file(home).unlink(missing_ok=True)
        if sys.platform == "linux":  # elsewhere, system libraries do not survive a fork
            given = {"COSILO_PREFECT": server.model_dump_json()}
            worker = Child("cosilo.services.worker", home.path, log=logs / "run.log", env=given)
            children.append(stack.enter_context(worker))
        if not store.served:
            children.append(stack.enter_context(servers.start_mlflow_ui(home, mlflow_port)))
            servers.wait_for_mlflow_ui(home, children[-1])
        prefect = Prefect(server)
        prefect.flow_id()

        tell("Hub      {}:{}".format(*address))
        tell(f"MLflow   {store.home_url(servers.mlflow_url(home))}")
        login = (
            ""
            if PrefectServer.outside()
            else f"  (its password is in {home.path}/prefect/password)"
        )
        tell(f"Prefect  {server.ui_url}{login}")
        tell("Ready. Invite a silo with `cosilo invite NAME`. Ctrl-C stops all this.")
        _supervise(children, Scheduler(home, prefect, tell), tell)


def _public(host: str, port: int, given: str | None) -> tuple[str, int]:
    """The address that invitations carry."""
    if given is None:
        return socket.getfqdn() if host in ("0.0.0.0", "::", "") else host, port
    name, _, number = given.rpartition(":")
    return (name.strip("[]"), int(number)) if name and number.isdigit() else (given, port)


def _supervise(children: list[Child], scheduler: Scheduler, tell: Callable[[str], None]) -> None:
    def tick_for_ever() -> None:
        told = ""
        while True:
            try:
                scheduler.tick()
                told = ""
            except Exception as error:  # a server that is down now may be back at the next tick
                if str(error) != told:
                    tell(f"The scheduler will try again: {(told := str(error))}")
            time.sleep(_TICK_SECONDS)

    threading.Thread(target=tick_for_ever, daemon=True).start()
    while True:
        time.sleep(0.5)
        for child in children:
            if not child.alive:
                tell(f"{child.module} ended, and is being restarted. Its log is {child.log}.")
                child.kill()
                child.start()
