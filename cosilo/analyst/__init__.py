"""What runs on an analyst's own machine, once it has joined a hub."""

from typing import TYPE_CHECKING

from ..flows.state.home import Home

if TYPE_CHECKING:
    from .client import RemoteHub

_SHORT_ID = 8  # digits, as results print it


def remote_hub(run: str = "") -> "RemoteHub | None":
    """The hub that this machine has joined, unless `run` is the id of a rehearsal here."""
    if not (home := Home.default()).is_analysts:
        return None
    if len(run) >= _SHORT_ID and run.isalnum() and any(home.runs.glob(f"{run}*")):
        return None
    from .client import RemoteHub

    return RemoteHub(home)
