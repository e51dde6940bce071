"""Schedules, each a Prefect deployment that `cosilo up` serves.

Prefect holds when a study runs and whether it is paused. What runs is kept in the home, so that
reaching Prefect's API is not enough to have anything else run.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal
from zoneinfo import ZoneInfo

from cronsim import CronSim

from ...core.atomic import write_atomically
from ...core.errors import CosiloError
from ...core.record import Record
from ...core.settings import suggestion
from ...learning.method.study import Schedule, Study
from ..state.home import Home
from .api import Prefect

ScheduleStatus = Literal["active", "paused", "deleted"]  # the last, in Prefect


class Scheduled(Record):
    name: str
    study: str  # JSON
    silos_folder: str | None
    deployment: str


@dataclass(frozen=True)
class Listed:
    name: str
    rule: str
    status: ScheduleStatus
    next_run: datetime | None
    silos_folder: str | None


class Schedules:
    def __init__(self, home: Home, prefect: Prefect) -> None:
        self._folder, self._prefect = home.folder("schedules"), prefect

    def all(self) -> list[Scheduled]:
        return Scheduled.survey(self._folder)[0]

    def _file(self, name: str) -> Path:
        return self._folder / f"{name}.json"

    def _find(self, name: str) -> Scheduled:
        readable, faults = Scheduled.survey(self._folder)
        if fault := faults.get(self._file(name)):
            raise CosiloError(f"{fault} Or add the schedule again.")
        known = {scheduled.name: scheduled for scheduled in readable}
        if name not in known:
            hint = suggestion(name, known) if known else "add one with `cosilo schedule add`"
            raise CosiloError(f"No study {name!r} is scheduled; {hint}")
        return known[name]

    def _deployment(self, scheduled: Scheduled) -> Any:
        return self._prefect.call("GET", f"/deployments/{scheduled.deployment}")

    def status(self, scheduled: Scheduled) -> ScheduleStatus:
        """Asks Prefect, and notes the answer for `last_status`."""
        status: ScheduleStatus = "deleted"
        if deployment := self._deployment(scheduled):
            active = any(rule["active"] for rule in deployment["schedules"])
            status = "active" if active and not deployment["paused"] else "paused"
        if status != last_status(self._folder, scheduled.name):
            write_atomically(self._folder / f"{scheduled.name}.status", status.encode())
        return status

    def add(self, study: Study, silos_folder: Path | None) -> None:
        """Replaces an earlier schedule of the study, which stays paused if it was."""
        assert study.schedule is not None
        rule: dict[str, object] = {"timezone": study.schedule.timezone}
        if study.schedule.cron:
            rule["cron"] = study.schedule.cron
        else:
            rule["interval"] = study.schedule.interval
        paused = any(s.name == study.name and self.status(s) == "paused" for s in self.all())
        deployment = {
            "name": study.name,
            "flow_id": self._prefect.flow_id(),
            "schedules": [{"schedule": rule, "active": True}],
            "paused": paused,
            "parameters": {"study": study.name},
            "tags": [study.name],
            "enforce_parameter_schema": False,
            "description": "Served by `cosilo up`.",
        }
        scheduled = Scheduled(
            name=study.name,
            study=study.model_dump_json(),
            silos_folder=str(silos_folder) if silos_folder else None,
            deployment=self._prefect.call("POST", "/deployments/", deployment)["id"],
        )
        scheduled.write(self._file(study.name))
        self.status(scheduled)

    def pause(self, name: str) -> None:
        scheduled = self._find(name)
        self._prefect.call("POST", f"/deployments/{scheduled.deployment}/pause_deployment")
        self.status(scheduled)

    def resume(self, name: str) -> None:
        path = f"/deployments/{(scheduled := self._find(name)).deployment}"
        if (deployment := self._deployment(scheduled)) is None:
            raise CosiloError(
                f"{name!r} was deleted in Prefect; add it with `cosilo schedule add`."
            )
        for rule in deployment["schedules"]:  # the UI can pause these one by one
            self._prefect.call("PATCH", f"{path}/schedules/{rule['id']}", {"active": True})
        self._prefect.call("POST", f"{path}/resume_deployment")
        self.status(scheduled)

    def remove(self, name: str) -> None:
        self._prefect.call("DELETE", f"/deployments/{self._find(name).deployment}")
        self._file(name).unlink()
        self._file(name).with_suffix(".status").unlink(missing_ok=True)

    def flow_runs(self, scheduled: Scheduled, *states: str) -> list[Any]:
        query = {
            "deployments": {"id": {"any_": [scheduled.deployment]}},
            "flow_runs": {"state": {"type": {"any_": states}}},
            "sort": "EXPECTED_START_TIME_ASC",
        }
        return list(self._prefect.call("POST", "/flow_runs/filter", query))

    def due(self, scheduled: Scheduled) -> list[Any]:
        """Flow runs whose time has come, earliest first. Asking marks the deployment as served."""
        query = {
            "deployment_ids": [scheduled.deployment],
            "scheduled_before": datetime.now(UTC).isoformat(),
        }
        return list(self._prefect.call("POST", "/deployments/get_scheduled_flow_runs", query))

    def _next_run(self, scheduled: Scheduled, rule: Schedule) -> datetime | None:
        """Prefect plans a schedule's runs only a while after it is added, and under `cosilo up`."""
        if coming := self.flow_runs(scheduled, "SCHEDULED"):
            return datetime.fromisoformat(coming[0]["expected_start_time"])
        if self.status(scheduled) != "active":
            return None
        now = datetime.now(ZoneInfo(rule.timezone))
        if rule.interval is None:
            return next(CronSim(rule.cron or "", now), None)
        kept, step = self._deployment(scheduled)["schedules"][0], timedelta(seconds=rule.interval)
        anchor = datetime.fromisoformat(kept["schedule"].get("anchor_date", kept["created"]))
        return anchor + step * ((now - anchor) // step + 1)

    def listed(self) -> list[Listed]:
        listed = []
        for scheduled in self.all():
            rule = Study.model_validate_json(scheduled.study).schedule
            assert rule is not None
            words = f"{rule.cron} ({rule.timezone})" if rule.cron else f"every {rule.interval:g} s"
            status, next_run = self.status(scheduled), self._next_run(scheduled, rule)
            listed.append(Listed(scheduled.name, words, status, next_run, scheduled.silos_folder))
        return listed


def last_status(folder: Path, name: str) -> ScheduleStatus:
    """As Prefect last gave it, for when no server is running."""
    file = folder / f"{name}.status"
    known: dict[bytes, ScheduleStatus] = {b"paused": "paused", b"deleted": "deleted"}
    return known.get(file.read_bytes(), "active") if file.exists() else "active"
