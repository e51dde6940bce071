"""Whether a silo takes part in a run: approval, policy and budget."""

import time
from collections.abc import Callable

from ...core.errors import CosiloError
from ...learning.method.risks import approval_command
from ...learning.method.study import Study
from ...privacy.identity import Violation
from .. import messages as m
from ..approval.approvals import DAY, Approvals, proposal_id, runs_a_day, study_of
from ..approval.policy import allowed_plan
from ..config import SiloConfig
from ..records import keys
from ..records.audit import AuditLog
from ..records.journal import RunRecord, run_folder
from ..records.ledger import Ledger
from .reading import read_rows


class Admission:
    """In a rehearsal the coordinator owns the files, so nothing needs approval."""

    def __init__(self, config: SiloConfig, rehearsal: bool, tell: Callable[[str], None]) -> None:
        self.config, self.rehearsal, self.tell = config, rehearsal, tell
        self.approvals = Approvals(config)

    def study(self, proposal: m.Proposal) -> Study:
        if proposal.members.get(self.config.name) != keys.identity(self.config).public:
            raise Violation("The list of members does not hold this silo's identity.")
        return study_of(proposal)

    def status(self, id: str, proposal: m.Proposal, study: Study) -> str:
        status = "approved" if self.rehearsal else self.approvals.status(id, proposal, study)
        if status == "rejected":
            raise CosiloError("Its operator has rejected this study, or withdrawn the approval.")
        return status

    def require_approval(self, id: str, proposal: m.Proposal, study: Study) -> None:
        if (status := self.status(id, proposal, study)) != "approved":
            raise Violation(
                f"Approval of this study is {status}. Its operator can run "
                f"`{approval_command(study)}`."
            )

    def verdict(self, request: m.Propose) -> m.Verdict:
        config, proposal = self.config, request.proposal
        study = self.study(proposal)
        plan = allowed_plan(config, study, len(proposal.members))
        ledger = Ledger(config, study.table)
        ledger.check(plan.releases())
        if not self.rehearsal and self.approvals.receive(proposal, study):
            self.tell(f"The study {study.name} is proposed. Read it: `cosilo silo studies`.")
        approved = self.status(proposal_id(proposal), proposal, study) == "approved"
        if approved and request.inspect:
            AuditLog(config.home).append("checked the table", study=study.name)
            read_rows(config, plan)
        return m.Verdict(
            approved=approved,
            min_silos=config.policy.min_silos,
            min_cell=config.policy.min_cell,
            runs_left=ledger.runs_left(plan.releases()) if study.privacy else None,
        )

    def check_rate(self, id: str, study: Study) -> None:
        if self.rehearsal:
            return
        decision, now = self.approvals.decision(id), time.time()
        since = min(now - DAY, decision.since if decision and decision.runs else now)
        files = run_folder(self.config.home, "").glob("*/run.json")
        records = (RunRecord.read(file) for file in files if file.stat().st_mtime >= since - 1)
        starts = [r.started for r in records if r and r.id == id and r.charged and not r.rehearsal]
        if sum(start > now - DAY for start in starts) >= runs_a_day(study):
            raise CosiloError(f"The approval allows {runs_a_day(study)} runs a day. Wait a while.")
        if decision and decision.runs and sum(s >= decision.since for s in starts) >= decision.runs:
            raise CosiloError(
                f"The {decision.runs} approved run(s) are used up. Its operator can approve again."
            )

    def grounds(self, id: str) -> str:
        if self.rehearsal:
            return "none: a rehearsal"
        return "by the operator" if self.approvals.decision(id) else "in advance, by policy"
