"""The state of a coordinator: its silos, studies and recent runs."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..flows.hub.control import Control, HubAway
from ..flows.hub.enrolment import Address, Enrolment, Member
from ..flows.prefect.api import Prefect
from ..flows.run.reconcile import close_dead_runs
from ..flows.state.home import Home
from ..flows.state.runs import Run, Status, all_runs
from ..privacy.identity import fingerprint
from ..registry.store import Store
from . import servers

_RECENT_RUNS = 20


@dataclass(frozen=True)
class SiloStatus:
    name: str
    status: Literal["online", "away", "revoked"]
    fingerprint: str
    tables: str


@dataclass(frozen=True)
class StudyStatus:
    name: str
    runs: int
    latest: Status | Literal[""]
    scheduled: Literal["yes", "no"]


@dataclass(frozen=True)
class RunStatus:
    id: str
    study: str
    started: str
    status: Status
    reason: str


@dataclass(frozen=True)
class HomeStatus:
    hub: str
    silos: list[SiloStatus]
    studies: list[StudyStatus]
    runs: list[RunStatus]


async def _online(home: Home) -> set[str] | None:
    async with Control(home.hub) as control:
        try:
            return await control.online()
        except HubAway:
            return None


def status_of_home(home: Home) -> HomeStatus:
    if any(run.left_open(home) for run in all_runs(home)):
        with servers.prefect_server(home) as server:
            close_dead_runs(home, Prefect(server), Store(home.path))
    online = asyncio.run(_online(home)) if servers.is_up(home) else None
    address, runs = Address.read(home.hub / "address.json"), all_runs(home)
    timed = {file.stem for file in home.folder("schedules").glob("*.json")}
    latest, made = {run.name: run.status for run in runs}, Counter(run.name for run in runs)

    def silo(member: Member) -> SiloStatus:
        here: Literal["online", "away"] = "online" if member.name in (online or ()) else "away"
        mark, tables = fingerprint(member.identity), ", ".join(member.tables)
        return SiloStatus(member.name, "revoked" if member.revoked else here, mark, tables)

    def study(name: str) -> StudyStatus:
        return StudyStatus(name, made[name], latest.get(name, ""), "yes" if name in timed else "no")

    def recent(run: Run) -> RunStatus:
        started = datetime.fromtimestamp(run.started).isoformat(timespec="seconds")
        return RunStatus(run.id, run.name, started, run.status, run.reason)

    hub = f"up at {address.host}:{address.port}" if address and online is not None else "down"
    silos, studies = map(silo, Enrolment(home.hub).members()), map(study, sorted({*latest, *timed}))
    return HomeStatus(hub, [*silos], [*studies], [*map(recent, runs[-_RECENT_RUNS:])])
