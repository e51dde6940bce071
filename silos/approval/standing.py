"""What has run under a protocol and what was refused, from the silo's own records."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ...core.record import Unreadable
from ...learning.method import AnalysisSettings
from ..messages import Proposal
from ..records.audit import AuditLog
from ..records.journal import RunRecord, run_folder
from .approvals import Decision, Proposed, approval_of, study_of

MOST_REFUSALS = 3


@dataclass(frozen=True, order=True)
class Refusal:
    time: float
    reason: str


@dataclass(frozen=True)
class Standing:
    runs: list[RunRecord]  # all that sent a sum, the oldest first
    refusals: list[Refusal]  # since the operator last approved

    @property
    def suspended(self) -> bool:
        return len(self.refusals) >= MOST_REFUSALS


def _record(home: Path, file: Path) -> RunRecord | None:
    """A run whose record is damaged still counts: as one that sent sums and was not cleared."""
    with suppress(Unreadable):
        return RunRecord.read(file)
    for began in AuditLog(home).find("began a run"):
        with suppress(Unreadable):
            if began["run"] == file.parent.name and (
                proposed := Proposed.read(home / "studies" / f"{began['id']}.proposal.json")
            ):
                return RunRecord(
                    run=began["run"],
                    id=began["id"],
                    proposal=proposed.proposal,
                    terms="",
                    tables="",
                    started=datetime.fromisoformat(began["time"]).timestamp(),
                    audit_offset=0,
                    rehearsal="rehearsal" in began["approval"],
                    charged=True,
                    closed=True,
                )
    return None


def runs_under(home: Path, id: str, since: float = 0) -> list[RunRecord]:
    """The runs that sent a sum under the same approval as this proposal, the oldest first."""
    files = run_folder(home, "").glob("*/run.json")
    records = (_record(home, file) for file in files if file.stat().st_mtime >= since - 1)
    own = (r for r in records if r and approval_of(r.id) == approval_of(id))
    return sorted((r for r in own if r.charged and not r.rehearsal), key=lambda r: r.started)


def standing(home: Path, id: str, decision: Decision | None, followed: bool = False) -> Standing:
    """A silo cannot trust the coordinator to report that the disclosure checks refused a run. So
    one counts as refused if it was never cleared, and has ended or is `followed` by another.
    """
    audit, runs = AuditLog(home), runs_under(home, id)
    refusals: dict[object, Refusal] = {}  # one for each run
    for i, run in enumerate(runs):
        if run.cleared or _repeats(run, runs[:i]):
            continue
        if followed or run is not runs[-1] or run.closed or _has_ended(audit, run):
            refusals[run.run] = Refusal(run.started, f"Run {run.run} did not pass the checks.")
    for number, entry in enumerate(audit.find("refused")):
        if entry.get("protocol") == approval_of(id):
            time = datetime.fromisoformat(entry["time"]).timestamp()
            refusals[entry.get("run") or number] = Refusal(time, entry["reason"])
    since = decision.since if decision else 0
    return Standing(runs, sorted(each for each in refusals.values() if each.time >= since))


def _repeats(run: RunRecord, earlier: list[RunRecord]) -> bool:
    """Analyses that were cleared before, under any name, ask nothing new: they lack new rows."""

    def analyses(proposal: Proposal) -> list[AnalysisSettings]:
        return list(study_of(proposal).parts().values())

    cleared = {each.id: each.proposal for each in earlier if each.cleared}
    return run.id in cleared or analyses(run.proposal) in map(analyses, cleared.values())


def _has_ended(audit: AuditLog, run: RunRecord) -> bool:
    later = audit.since(run.audit_offset)
    return any(entry["event"] == "left a run" and entry["run"] == run.run for entry in later)
