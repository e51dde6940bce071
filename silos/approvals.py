"""Studies that the coordinator has proposed, and what the silo's operator has decided."""

import json
import math
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ..learning.settings import suggestion, validate
from ..learning.study import Study
from ..privacy.errors import CosiloError
from ..privacy.identity import Violation, digest, fingerprint
from ..storage.record import Record
from .audit import AuditLog
from .config import SiloConfig
from .messages import Proposal

DAY = 86400
DEFAULT_DAYS = 365
UNSCHEDULED_RUNS_A_DAY = 100
MAX_WAITING = 100


class Proposed(Record):
    proposal: Proposal


class Decision(Record):
    approved: bool
    expires: float | None = None
    runs: int | None = None  # the most that may start from `since` on
    since: float


def proposal_id(proposal: Proposal) -> str:
    return digest("proposal", proposal.study, proposal.members)[:32]


def study_of(proposal: Proposal) -> Study:
    try:
        given = json.loads(proposal.study)
    except (ValueError, RecursionError):
        raise Violation("The proposed study is not valid JSON.") from None
    study = validate(Study, given, "The study is not valid for this silo's version of cosilo")
    if study.silos is not None and set(study.silos) != proposal.members.keys():
        raise Violation("The members differ from the silos that the study lists.")
    if len(set(proposal.members.values())) < len(proposal.members):
        raise Violation("Two members have the same identity.")
    return study


def runs_a_day(study: Study) -> int:
    """The most runs that an approval allows in 24 hours."""
    from cronsim import CronSim

    scheduled = 0
    if study.schedule and study.schedule.interval:
        scheduled = math.ceil(DAY / study.schedule.interval)
    elif study.schedule and study.schedule.cron:
        cron = CronSim(study.schedule.cron, datetime.now())
        scheduled = len(cron.hours) * len(cron.minutes)
    return scheduled + UNSCHEDULED_RUNS_A_DAY


@dataclass(frozen=True)
class Listed:
    id: str
    proposal: Proposal
    study: Study
    decision: Decision | None

    @property
    def status(self) -> str:
        return status_of(self.decision)


def status_of(decision: Decision | None) -> str:
    if decision is None:
        return "waiting"
    if not decision.approved:
        return "rejected"
    return "expired" if decision.expires and decision.expires < time.time() else "approved"


class Approvals:
    """The agent writes proposals and the operator decisions, so each has a file of its own."""

    def __init__(self, config: SiloConfig) -> None:
        self.config, self.folder = config, config.home / "studies"
        self.audit = AuditLog(config.home)

    def _proposed(self) -> list[Path]:
        return sorted(self.folder.glob("*.proposal.json"), key=lambda file: file.stat().st_mtime_ns)

    def decision(self, id: str) -> Decision | None:
        return Decision.read(self.folder / f"{id}.decision.json")

    def receive(self, proposal: Proposal, study: Study) -> bool:
        """Tells whether it is new."""
        id = proposal_id(proposal)
        file = self.folder / f"{id}.proposal.json"
        if file.exists():
            file.touch()
            return False
        waiting = [old for old in self._proposed() if self.decision(old.name[:32]) is None]
        for old in waiting[: 1 - MAX_WAITING]:
            old.unlink()
        members = {name: fingerprint(key) for name, key in proposal.members.items()}
        self.audit.append("proposed", study=study.name, id=id, members=members)
        Proposed(proposal=proposal).write(file)
        return True

    def status(self, id: str, proposal: Proposal, study: Study) -> str:
        """The operator's decision or, without one, the policy's approval in advance."""
        decision, rule = self.decision(id), self.config.policy.auto_approve
        if decision is None and rule and (study.privacy or not rule.needs_privacy):
            others = {n: key for n, key in proposal.members.items() if n != self.config.name}
            if all(rule.members.get(name) == fingerprint(key) for name, key in others.items()):
                return "approved"
        return status_of(decision)

    def all(self) -> list[Listed]:
        """The most recently proposed last."""
        listed = []
        for file in self._proposed():
            if record := Proposed.read(file):
                id, proposal = file.name[:32], record.proposal
                listed.append(Listed(id, proposal, study_of(proposal), self.decision(id)))
        return listed

    def find(self, name_or_id: str) -> list[Listed]:
        listed = self.all()
        found = [entry for entry in listed if entry.study.name == name_or_id] or [
            entry for entry in listed if len(name_or_id) >= 8 and entry.id.startswith(name_or_id)
        ]
        if not found:
            names = [entry.study.name for entry in listed]
            hint = f" ({suggestion(name_or_id, names)})" if names else ""
            raise CosiloError(
                f"No study {name_or_id!r} has been proposed to this silo{hint}. With `cosilo silo "
                "serve` running here, ask the coordinator to `cosilo check` or `cosilo run` it."
            )
        return found

    def approve(self, entry: Listed, days: float = DEFAULT_DAYS, runs: int | None = None) -> None:
        now = time.time()
        decision = Decision(approved=True, expires=now + days * DAY, runs=runs, since=now)
        self.audit.append("approved", study=entry.study.name, id=entry.id, days=days, runs=runs)
        decision.write(self.folder / f"{entry.id}.decision.json")

    def reject(self, entry: Listed) -> None:
        Decision(approved=False, since=time.time()).write(self.folder / f"{entry.id}.decision.json")
        self.audit.append("rejected", study=entry.study.name, id=entry.id)
