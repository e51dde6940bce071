"""`cosilo ui` where `cosilo up` is not running: MLflow's and Prefect's UIs, without a hub."""

import select
from collections.abc import Callable
from contextlib import ExitStack

from ..core.errors import CosiloError
from ..flows.prefect.api import PrefectServer
from ..flows.state.home import Home
from . import servers


def serve_uis(home: Home, port: int | None, ready: Callable[[], None]) -> None:
    """Serves until it is interrupted. Prefect's UI starts when a link to it is first followed."""
    with ExitStack() as stack:
        listener = stack.enter_context(servers.claim_port(home, "mlflow", port))
        mlflow = stack.enter_context(servers.start_mlflow_ui(home, listener))
        unserved = [] if PrefectServer.outside() else [servers.claim_port(home, "prefect", None)]
        servers.wait_for_mlflow_ui(home, mlflow)
        ready()
        while mlflow.alive:
            if select.select(unserved, [], [], 0.5)[0]:
                with unserved.pop() as listener:
                    stack.enter_context(servers.start_prefect(home, listener, "browsing"))
        raise CosiloError(f"MLflow's UI has ended: {mlflow.last_words()}")
