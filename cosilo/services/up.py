"""`cosilo up`: the hub, the scheduler and both UIs, kept running."""

import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ..core import logs, notices
from ..core.errors import CosiloError
from ..flows.hub.control import ANSWER_SECONDS, Contact, HubFrozen
from ..flows.hub.enrolment import Enrolment
from ..flows.hub.relay import GATEWAY_FILE
from ..flows.prefect.api import Prefect, PrefectServer
from ..flows.run.pruning import old_runs, prune
from ..flows.state.home import Home
from ..registry.store import Store
from ..silos.messages import address, parse_address
from . import servers
from .monitor import start_monitor
from .processes import Child, listen
from .scheduler import Scheduler
from .status import who_is_online
from .supervisor import KeptServer
from .warm import Standby

_TICK_SECONDS, _PRUNING_SECONDS = 2.0, 60
_HUB_PATIENCE, _UI_PATIENCE = 2, 12  # looks in a row without an answer


@dataclass(frozen=True)
class UpOptions:
    host: str
    port: int
    public_address: str | None
    prefect_port: int | None
    mlflow_port: int | None
    monitor: str | None
    keep_runs: int | None
    analyst_packages: Sequence[str] = ()

    def public(self, port: int) -> tuple[str, int]:
        """The address that invitations carry."""
        if self.public_address is not None:
            return parse_address(self.public_address, port)
        return socket.getfqdn() if self.host in ("0.0.0.0", "::", "") else self.host, port


def _start_hub(home: Home, options: UpOptions, stack: ExitStack) -> KeptServer:
    def is_frozen() -> bool:
        return isinstance(who_is_online(home), HubFrozen)

    public = stack.enter_context(listen(options.host, options.port))
    Enrolment(home.hub).announce(*options.public(public.getsockname()[1]))
    hub = Child("cosilo.flows.hub.server", home.hub, public, log=home.folder("logs") / "hub.log")
    return KeptServer("The hub", stack.enter_context(hub), is_frozen, _HUB_PATIENCE)


def _start_gateway(home: Home, options: UpOptions, stack: ExitStack) -> KeptServer:
    listener, log = stack.enter_context(listen(servers.LOOPBACK, 0)), home.path / "logs/gateway.log"
    port = listener.getsockname()[1]
    Contact(port=port, secret=secrets.token_hex(32)).write(home.hub / GATEWAY_FILE)
    module, packages = "cosilo.services.gateway.server", options.analyst_packages
    child = stack.enter_context(Child(module, home.path, listener, *packages, log=log))
    return _web("The analysts' gateway", child, f"http://{servers.LOOPBACK}:{port}")


def _web(name: str, child: Child, url: str) -> KeptServer:
    health = f"{url}/health"
    return KeptServer(
        name, child, lambda: not servers.answers(health, ANSWER_SECONDS), _UI_PATIENCE
    )


def up(home: Home, options: UpOptions, say: Callable[[str], None]) -> None:
    stopping = threading.Event()

    def tell(text: str) -> None:
        if not stopping.is_set():  # from then on, servers that do not answer are no news
            logs.append(home.path / "logs" / "up.log", text)
            say(logs.stamped(text))

    def tidy() -> None:
        if options.keep_runs and (runs := old_runs(home, store, options.keep_runs)):
            prune(home, prefect, store, runs)
            tell(f"Deleted {len(runs)} old run(s).")

    store, outside = Store(home.path), PrefectServer.outside()
    notices.recipients()  # a wrong address is named now
    with ExitStack() as stack:
        with home.lock("starting"):  # whoever finds us up must find Prefect's port listening
            if servers.is_up(home):
                raise CosiloError(f"`cosilo up` is already running for {home.path}.")
            if outside is None:
                listener = servers.claim_port(home, "prefect", options.prefect_port)
                stack.enter_context(listener)
            stack.enter_context(home.lock(servers.UP_LOCK))
        server = outside or servers.own_prefect(home, listener.getsockname()[1])

        if options.monitor:
            start_monitor(home, stack.enter_context(listen(*parse_address(options.monitor))))
        kept = [_start_hub(home, options, stack), _start_gateway(home, options, stack)]
        if outside is None:
            child = stack.enter_context(servers.start_prefect(home, listener, "lasting"))
            kept.append(_web("Prefect", child, server.api_url))
        Standby.file(home).unlink(missing_ok=True)
        if sys.platform == "linux":  # elsewhere, system libraries do not survive a fork
            given, log = {"COSILO_PREFECT": server.model_dump_json()}, home.path / "logs/run.log"
            child = Child("cosilo.services.worker", home.path, log=log, env=given)
            kept.append(KeptServer("The worker", stack.enter_context(child), lambda: False, 1))
        if not store.served:
            port = stack.enter_context(servers.claim_port(home, "mlflow", options.mlflow_port))
            child = stack.enter_context(servers.start_mlflow_ui(home, port))
            servers.wait_for_mlflow_ui(home, child)
            kept.append(_web("MLflow", child, servers.mlflow_url(home)))
        prefect = Prefect(server)
        prefect.flow_id()

        public = Enrolment(home.hub).address()
        say(f"Hub      {address(public.host, public.port)}")
        say(f"MLflow   {store.home_url(servers.mlflow_url(home))}")
        say(f"Prefect  {servers.prefect_line(home)}")
        say("Ready. Invite a silo with `cosilo invite NAME`. Ctrl-C stops all this.")
        stack.callback(stopping.set)
        for each in kept:
            threading.Thread(target=each.keep, args=(tell, stopping), daemon=True).start()
        _repeat("The scheduler", Scheduler(home, prefect, tell).tick, _TICK_SECONDS, tell)
        _repeat("Pruning", tidy, _PRUNING_SECONDS, tell)
        stopping.wait()


def _repeat(who: str, work: Callable[[], None], pause: float, tell: Callable[[str], None]) -> None:
    def for_ever() -> None:
        told = ""
        while True:
            try:
                work()
                told = ""
            except Exception as error:  # a server that is down now may be back the next time
                if str(error) != told:
                    tell(f"{who} will try again: {(told := str(error))}")
            time.sleep(pause)

    threading.Thread(target=for_ever, daemon=True).start()
