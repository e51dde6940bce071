"""The state of a coordinator: its silos, studies and recent runs."""

import asyncio
from datetime import datetime
from typing import Any

from ..flows.hub.control import Control, HubAway
from ..flows.hub.enrolment import Address, Enrolment
from ..flows.prefect.api import Prefect
from ..flows.run.reconcile import close_dead_runs
from ..flows.state.home import Home
from ..flows.state.runs import all_runs
from ..privacy.identity import fingerprint
from ..registry.store import Store
from . import servers

_RECENT_RUNS = 20


async def _online(home: Home) -> set[str] | None:
    async with Control(home.hub) as control:
        try:
            return await control.online()
        except HubAway:
            return None


def status_of_home(home: Home) -> dict[str, Any]:
    if any(run.left_open(home) for run in all_runs(home)):
        with servers.prefect_server(home) as server:
            close_dead_runs(home, Prefect(server), Store(home.path))
    online = asyncio.run(_online(home)) if servers.is_up(home) else None
    address, runs = Address.read(home.hub / "address.json"), all_runs(home)
    scheduled = {file.stem for file in home.folder("schedules").glob("*.json")}
    latest = {run.name: run for run in runs}
    return {
        "hub": f"up at {address.host}:{address.port}" if address and online is not None else "down",
        "silos": [
            {
                "name": member.name,
                "status": "revoked"
                if member.revoked
                else "online"
                if member.name in (online or ())
                else "away",
                "fingerprint": fingerprint(member.identity),
                "tables": ", ".join(member.tables),
            }
            for member in Enrolment(home.hub).members()
        ],
        "studies": [
            {
                "name": name,
                "runs": sum(run.name == name for run in runs),
                "latest": latest[name].status if name in latest else "",
                "scheduled": "yes" if name in scheduled else "no",
            }
            for name in sorted(latest.keys() | scheduled)
        ],
        "runs": [
            {
                "id": run.id,
                "study": run.name,
                "started": datetime.fromtimestamp(run.started).isoformat(timespec="seconds"),
                "status": run.status,
                "reason": run.reason,
            }
            for run in runs[-_RECENT_RUNS:]
        ],
    }
