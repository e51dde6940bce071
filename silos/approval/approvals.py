"""Studies that the coordinator has proposed, and what the silo's operator has decided."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...core.errors import CosiloError
from ...core.package_version import NOT_INSTALLED, package_version
from ...core.record import Record, Unreadable
from ...core.release import release
from ...core.settings import suggestion, validate
from ...learning.method.packages import installed
from ...learning.method.risks import risks, risks_to_accept
from ...learning.method.study import Study
from ...privacy.identity import Violation, digest, fingerprint
from ..config import SiloConfig
from ..messages import Proposal
from ..records.audit import AuditLog

DAY = 86400
DEFAULT_DAYS = 365
UNSCHEDULED_RUNS_A_DAY = 100
MAX_WAITING = 100
_MOST_ASKERS = 20  # that are kept with a proposal; the log has them all
ID_DIGITS = 20  # too many for a coordinator to find another proposal that begins the same


class Proposed(Record):
    proposal: Proposal
    askers: list[str | None] = [None]  # analysts; None is the coordinator


class Decision(Record):
    format: int = 3
    approved: bool
    expires: float | None = None
    runs: int | None = None  # the most that may start from `since` on
    since: float
    accepted: list[str] = []  # the keys of the risks that the operator was shown and accepted
    packages: dict[str, str] = {}  # the version of each allowed package, when it was approved
    versions: dict[str, int] = {}  # of its methods then, by kind; 1 where none is given


def proposal_id(proposal: Proposal) -> str:
    """Under a protocol it begins with the protocol's id, which its studies share."""
    own, study = digest("proposal", proposal.study, proposal.members)[:32], study_of(proposal)
    if not study.under_protocol:
        return own
    return f"{digest('protocol', study.terms(), proposal.members)[:32]}-{own}"


def asker(analyst: str | None) -> dict[str, Any]:
    """The key that names an analyst in the audit log. An entry without it is the coordinator's."""
    return {"analyst": analyst} if analyst else {}


def approval_of(id: str) -> str:
    """The id under which the decision on a proposal is kept."""
    return id.partition("-")[0]


def _id_of(file: Path) -> str:
    return file.name.partition(".")[0]


def has_ended(study: Study) -> bool:
    last = study.protocol.expires if study.protocol and study.under_protocol else None
    return last is not None and last < datetime.now(UTC).date()


def study_of(proposal: Proposal) -> Study:
    fault = f"Its cosilo {release()} is too old for this study, so its operator must upgrade"
    study = validate(Study, proposal.study, fault)
    if study.silos is not None and set(study.silos) != proposal.members.keys():
        raise Violation("The members differ from the silos that the study lists.")
    if len(set(proposal.members.values())) < len(proposal.members):
        raise Violation("Two members have the same identity.")
    return study


@lru_cache(maxsize=8)  # each step of a run asks
def _risks_of(study: str) -> frozenset[str]:
    return frozenset(risks(Study.model_validate_json(study)))


@lru_cache(maxsize=8)
def _versions_of(study: str) -> dict[str, int]:
    return Study.model_validate_json(study).versions()


def has_changed(decision: Decision | None, proposal: Proposal) -> bool:
    """Whether a release has changed one of the study's methods since the decision."""
    versions = _versions_of(proposal.study).items()
    return decision is not None and any(decision.versions.get(k, 1) != v for k, v in versions)


def require_consent(study: Study, accept_risk: bool) -> None:
    if risks(study) and not accept_risk:
        raise CosiloError(
            "Nothing was approved: this study can reveal single patients, as Risk says above. "
            "If you accept that, give the same command with --accept-risk."
        )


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
class Candidate:
    id: str
    proposal: Proposal
    study: Study
    decision: Decision | None
    askers: Sequence[str | None] = (None,)

    @property
    def status(self) -> str:
        return status_of(self.decision)

    @property
    def names(self) -> list[str]:
        """The study's and, last, that of the protocol if it is what the operator decides on."""
        protocol = self.study.protocol if self.study.under_protocol else None
        return [self.study.name, *([protocol.name] if protocol else [])]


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

    def _file(self, id: str, ending: str = "decision.json") -> Path:
        return self.folder / f"{approval_of(id)}.{ending}"

    def decision(self, id: str) -> Decision | None:
        try:
            return Decision.read(self._file(id))
        except Unreadable as error:
            raise Unreadable(f"{error} Or its operator can approve or reject again.") from None

    def receive(self, proposal: Proposal, study: Study, analyst: str | None = None) -> bool:
        """Store a proposal and log who asked for it. Gives whether it is new."""
        id = proposal_id(proposal)
        file = self.folder / f"{id}.proposal.json"
        with suppress(Unreadable):  # then it is written again
            if known := Proposed.read(file):
                if analyst not in known.askers:
                    self.audit.append("asked", study=study.name, id=id, **asker(analyst))
                    known.askers = [*known.askers, analyst][-_MOST_ASKERS:]
                    known.write(file)
                file.touch()
                return False
        earlier = self._proposed()
        waiting = [old for old in earlier if not self._has_been_seen(_id_of(old))]
        siblings = [old for old in earlier if old.name.startswith(approval_of(id))]
        for old in {*waiting[: 1 - MAX_WAITING], *siblings[: 1 - MAX_WAITING]}:
            old.unlink()
        members = {name: fingerprint(key) for name, key in proposal.members.items()}
        under = {"protocol": study.protocol.name} if study.protocol and study.under_protocol else {}
        under |= asker(analyst)
        self.audit.append(
            "proposed", binding=True, study=study.name, id=id, members=members, **under
        )
        Proposed(proposal=proposal, askers=[analyst]).write(file)
        return True

    def status(self, id: str, proposal: Proposal, study: Study) -> str:
        """The operator's decision or, without one, the policy's approval in advance."""
        decision, rule = self.decision(id), self.config.policy.auto_approve
        unaccepted = _risks_of(proposal.study).difference(decision.accepted if decision else ())
        if unaccepted or has_changed(decision, proposal):
            return "waiting" if (status := status_of(decision)) == "approved" else status
        if status_of(decision) == "approved" and self.changed_packages(decision, study):
            return "waiting"
        if decision is None and rule and (study.privacy or not rule.needs_privacy):
            others = {n: key for n, key in proposal.members.items() if n != self.config.name}
            if all(rule.members.get(name) == fingerprint(key) for name, key in others.items()):
                return "approved"
        return status_of(decision)

    def changed_packages(self, decision: Decision | None, study: Study) -> list[str]:
        """Those of the study that are not installed in the version that was approved."""
        used = {code for part in study.parts().values() if (code := part.model.code())}
        return sorted(n for n in used if decision and decision.packages.get(n) != installed(n))

    def all(self) -> list[Candidate]:
        """Every proposal that can be read, with its decision. The most recent is last."""
        listed = []
        for file in self._proposed():
            with suppress(CosiloError):  # `faults` names it
                if record := Proposed.read(file):
                    id, proposal, decision = _id_of(file), record.proposal, None
                    with suppress(Unreadable):  # `status` refuses it
                        decision = self.decision(id)
                    listed.append(
                        Candidate(id, proposal, study_of(proposal), decision, record.askers)
                    )
        return listed

    def faults(self) -> list[str]:
        """The files that cannot be read."""
        proposals = Proposed.survey(self.folder, "*.proposal.json")[1]
        return [*proposals.values(), *Decision.survey(self.folder, "*.decision.json")[1].values()]

    def find(self, name_or_id: str) -> list[Candidate]:
        listed = self.all()
        # Ids come first: the coordinator chooses names, and could name a study after an id.
        found = [e for e in listed if len(name_or_id) >= ID_DIGITS and e.id.startswith(name_or_id)]
        found = found or [entry for entry in listed if name_or_id in entry.names]
        if not found:
            names = [name for entry in listed for name in entry.names]
            hint = f" ({suggestion(name_or_id, names)})" if names else ""
            raise CosiloError(
                f"No study {name_or_id!r} has been proposed to this silo{hint}. With `cosilo silo "
                "serve` running here, ask the coordinator to `cosilo check` or `cosilo run` it."
            )
        return found

    def _has_been_seen(self, id: str) -> bool:
        return self._file(id, "seen").exists() or self._file(id).exists()

    def mark_seen(self, entry: Candidate) -> None:
        self._file(entry.id, "seen").touch(0o600)
        (self.folder / f"{entry.id}.seen").touch(0o600)

    def changed_identities(self, entry: Candidate) -> list[str]:
        """Members whose identity differs from the one in the latest approval that has them."""
        approved = [e for e in self.all() if e.decision and e.decision.approved]
        pinned: dict[str, str] = {}
        for earlier in sorted(approved, key=lambda e: e.decision.since if e.decision else 0):
            pinned |= earlier.proposal.members
        return [n for n, key in entry.proposal.members.items() if pinned.get(n, key) != key]

    def is_a_surprise(self, entry: Candidate) -> bool:
        """Whether approving it unread could approve other than what the operator has checked."""
        if self._has_been_seen(entry.id):  # its protocol may have been, without its own risk
            unread = not (self.folder / f"{entry.id}.seen").exists()
            return entry.study.under_protocol and unread and "initial" in risks(entry.study)
        undecided = [e for name in entry.names for e in self.find(name) if e.decision is None]
        return any(self._has_been_seen(e.id) for e in undecided) or bool(
            self.changed_identities(entry)
        )

    def approve(
        self,
        entry: Candidate,
        days: float = DEFAULT_DAYS,
        runs: int | None = None,
        accept_risk: bool = False,
    ) -> None:
        require_consent(entry.study, accept_risk)
        now, accepted = time.time(), list(risks_to_accept(entry.study)) if accept_risk else []
        decision = Decision(
            approved=True, expires=now + days * DAY, runs=runs, since=now, accepted=accepted
        )
        versions = {name: package_version(name) for name in self.config.policy.packages}
        decision.packages = {n: v for n, v in versions.items() if v != NOT_INSTALLED}
        for name in self.changed_packages(decision, entry.study):
            raise CosiloError(
                f"Nothing was approved: an approval binds the version of {name!r}, which must be "
                "installed for this command too, and listed in [policy] packages."
            )
        terms: dict[str, Any] = {"days": days, "runs": runs, "accepted_risks": accepted}
        terms |= {"packages": decision.packages} if decision.packages else {}
        decision.versions = entry.study.versions()
        self.audit.append("approved", binding=True, study=entry.study.name, id=entry.id, **terms)
        decision.write(self._file(entry.id))

    def reject(self, entry: Candidate) -> None:
        self._reject(entry.id, entry.study.name)

    def reject_unreadable(self, name_or_id: str) -> bool:
        """Reject a study's proposals whose files are damaged or lost, which the log still names."""
        readable, is_id = {entry.id for entry in self.all()}, len(name_or_id) >= ID_DIGITS
        names = {
            entry["id"]: entry["study"]
            for entry in self.audit.find("proposed")
            if name_or_id in (entry["study"], entry.get("protocol"))
            or (is_id and entry["id"].startswith(name_or_id))
        }
        for id in (lost := names.keys() - readable):
            self._reject(id, names[id])
        return bool(lost)

    def _reject(self, id: str, name: str) -> None:
        try:
            Decision(approved=False, since=time.time()).write(self._file(id))
        except OSError:  # an empty file takes no room on a full disk, and stops the study too
            self._file(id).write_bytes(b"")
        with suppress(OSError):
            self.audit.append("rejected", study=name, id=id)
