"""The state of a coordinator: its silos, studies and recent runs, and what needs attention."""

import asyncio
import time
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from ..core.disk import cannot_write
from ..core.errors import CosiloError
from ..flows.hub.control import ANSWER_SECONDS, Control, HubAway, HubFrozen
from ..flows.hub.enrolment import Enrolment, Member
from ..flows.hub.presence import last_seen, own_version, presence_of
from ..flows.prefect.api import Prefect, PrefectServer
from ..flows.prefect.schedules import Scheduled, Schedules, last_status
from ..flows.run.reconcile import close_dead_runs
from ..flows.state.home import Home
from ..flows.state.runs import Run, Status, all_runs, damaged_runs
from ..privacy.identity import fingerprint
from ..registry.store import Store
from ..silos.messages import address
from . import servers

_RECENT_RUNS = 20
_WARNING_DAYS = 30  # before a certificate ends; a silo that calls renews it with 60 left
Reach = Literal["online", "away", "too old", "too new", "expired", "revoked"]


@dataclass(frozen=True)
class SiloStatus:
    name: str
    status: Reach
    fingerprint: str
    tables: str
    version: str | None
    last_seen: str | None
    certificate_ends: str | None


@dataclass(frozen=True)
class AnalystStatus:
    name: str
    status: Literal["joined", "expired", "revoked"]
    last_seen: str | None
    certificate_ends: str | None


@dataclass(frozen=True)
class StudyStatus:
    name: str
    runs: int
    latest: Status | Literal[""]
    scheduled: str  # yes, no, paused or deleted


@dataclass(frozen=True)
class RunStatus:
    id: str
    study: str
    started: str
    analyst: str | None
    status: Status
    reason: str


@dataclass(frozen=True)
class HomeStatus:
    hub: str
    version: str
    silos: list[SiloStatus]
    analysts: list[AnalystStatus]
    studies: list[StudyStatus]
    runs: list[RunStatus]
    faults: list[str]  # no study can run
    warnings: list[str]


def who_is_online(home: Home) -> set[str] | HubAway:
    async def ask() -> set[str]:
        async with Control(home.hub) as control:
            return await control.online()

    try:
        return asyncio.run(ask()) if servers.is_up(home) else HubAway()
    except HubAway as away:
        return away


def _time(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds).isoformat(timespec="seconds") if seconds else None


def _silo(home: Home, member: Member, online: set[str]) -> tuple[SiloStatus, str | None]:
    """A silo's status, and a warning if anything is wrong with it."""
    name, seen = member.name, presence_of(home.hub, member.name)
    days_left = (seen.certificate_ends - time.time()) / 86400 if seen else _WARNING_DAYS
    status: Reach
    if member.revoked:
        status, trouble = "revoked", None
    elif seen and seen.mismatch:
        status, trouble = "too old" if seen.is_behind else "too new", seen.mismatch
    elif days_left < 0:
        status, trouble = "expired", "Its certificate has expired. Invite it again."
    else:
        status, trouble = ("online", None) if name in online else ("away", "It is away.")
        if days_left < _WARNING_DAYS:
            trouble = (
                f"Its certificate ends in {days_left:.0f} days, unless it connects and renews."
            )
    found = SiloStatus(
        name,
        status,
        fingerprint(member.identity),
        ", ".join(member.tables),
        seen.version if seen else None,
        _time(time.time() if name in online else last_seen(home.hub, name)),
        _time(seen.certificate_ends if seen else None),
    )
    return found, trouble and f"Silo {name}: {trouble}"


def _analyst(home: Home, member: Member) -> AnalystStatus:
    ends = seen.certificate_ends if (seen := presence_of(home.hub, member.name)) else None
    return AnalystStatus(
        member.name,
        "revoked" if member.revoked else "expired" if ends and ends < time.time() else "joined",
        _time(last_seen(home.hub, member.name)),
        _time(ends),
    )


def _ask_prefect(home: Home) -> list[str]:
    """Bring runs and schedules up to date with it. Gives any fault."""
    left_open = any(run.left_open(home) for run in all_runs(home))
    running = servers.is_up(home) or PrefectServer.outside()
    try:
        with servers.prefect_server(home) if left_open or running else nullcontext() as server:
            if server:
                prefect = Prefect(server, ANSWER_SECONDS) if running else Prefect(server)
                prefect.call("GET", "/health")
                if left_open:
                    close_dead_runs(home, prefect, Store(home.path))
                for scheduled in (schedules := Schedules(home, prefect)).all():
                    schedules.status(scheduled)
    except CosiloError as error:
        return [str(error)]
    return []


def status_of_home(home: Home) -> HomeStatus:
    enrolment, folder = Enrolment(home.hub), home.folder("schedules")
    faults = [full] if (full := cannot_write(home.path)) else _ask_prefect(home)
    online, hub = who_is_online(home), "down"
    if isinstance(online, HubAway):
        faults.insert(0, str(online))
        online, hub = set(), "frozen" if isinstance(online, HubFrozen) else "down"
    else:
        with suppress(CosiloError):
            hub = f"up at {address((at := enrolment.address()).host, at.port)}"
    silos = [_silo(home, member, online) for member in enrolment.members()]
    runs, (schedules, unreadable) = all_runs(home), Scheduled.survey(folder)
    timed = {each.name: last_status(folder, each.name) for each in schedules}
    latest, made = {run.name: run.status for run in runs}, Counter(run.name for run in runs)

    def study(name: str) -> StudyStatus:
        scheduled = timed.get(name, "no").replace("active", "yes")
        return StudyStatus(name, made[name], latest.get(name, ""), scheduled)

    def recent(run: Run) -> RunStatus:
        started = _time(run.started) or ""
        return RunStatus(run.id, run.name, started, run.analyst, run.status, run.reason)

    warnings = [*enrolment.faults().values(), *unreadable.values(), *damaged_runs(home)]
    warnings += (invited := Enrolment(home.hub, "analyst")).faults().values()
    warnings += [trouble for _, trouble in silos if trouble and hub.startswith("up")]
    for name, status in timed.items():
        if status == "deleted":
            warnings.append(f"The schedule of {name} was deleted in Prefect. Add or remove it.")
        elif status == "active" and latest.get(name) in ("failed", "interrupted"):
            warnings.append(f"The latest run of the scheduled study {name} did not finish.")
    studies, last = map(study, sorted({*latest, *timed})), map(recent, runs[-_RECENT_RUNS:])
    listed, analysts = [silo for silo, _ in silos], [_analyst(home, a) for a in invited.members()]
    return HomeStatus(hub, own_version(), listed, analysts, [*studies], [*last], faults, warnings)
