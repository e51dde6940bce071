"""Whether a silo takes part in a run: approval, policy and budget."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ...core.errors import CosiloError
from ...learning.method.risks import approval_command
from ...learning.method.study import Study
from ...privacy.accounting import Release
from ...privacy.identity import Violation
from .. import messages as m
from ..approval.approvals import (
    DAY,
    Approvals,
    approval_of,
    asker,
    has_ended,
    proposal_id,
    runs_a_day,
    study_of,
)
from ..approval.policy import allowed_plan
from ..approval.standing import MOST_REFUSALS, runs_under, standing
from ..config import SiloConfig
from ..records import keys
from ..records.audit import AuditLog
from ..records.journal import RunRecord, run_folder
from ..records.ledger import Ledger
from .reading import read_rows


class OnHold(CosiloError):
    """An approval is used up or suspended. Saying so is not held against a protocol."""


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
        if has_ended(study) and not self.rehearsal:
            raise OnHold("The protocol has expired. A later `expires` needs a new approval.")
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
        if not self.rehearsal and self.approvals.receive(proposal, study, request.analyst):
            read = f"cosilo silo studies {config.file}"
            self.tell(f"The study {study.name} is proposed. Read it: `{read}`.")
        approved = self.status(id := proposal_id(proposal), proposal, study) == "approved"
        if approved:
            self._check_protocol(id, study, begins=False, counts=request.inspect)
        if approved and request.inspect:
            AuditLog(config.home).append(
                "checked the table", study=study.name, **asker(request.analyst)
            )
            read_rows(config, plan, only_checks=True)
        return m.Verdict(
            approved=approved,
            min_silos=config.policy.min_silos,
            min_cell=config.policy.min_cell,
            runs_left=ledger.runs_left(plan.releases()) if study.privacy else None,
        )

    def _check_protocol(self, id: str, study: Study, begins: bool, counts: bool = True) -> None:
        """Refuses a suspended protocol, and with `counts` one whose runs are used up."""
        if self.rehearsal or not (study.protocol and study.under_protocol):
            return
        name = study.protocol.name
        found = standing(self.config.home, id, self.approvals.decision(id), followed=begins)
        if found.suspended:
            raise OnHold(
                f"The protocol {name} is suspended after {MOST_REFUSALS} refusals. Its operator "
                f"can read them, and let it go on, with `{approval_command(study)}`."
            )
        if counts and len(found.runs) >= study.protocol.runs:
            raise OnHold(
                f"The {study.protocol.runs} run(s) of the protocol {name} are used up. A greater "
                "`runs` needs a new approval."
            )

    def check_rate(self, id: str, study: Study) -> None:
        if self.rehearsal:
            return
        self._check_protocol(id, study, begins=True)
        decision, now = self.approvals.decision(id), time.time()
        since = min(now - DAY, decision.since if decision and decision.runs else now)
        starts = [run.started for run in runs_under(self.config.home, id, since)]
        if sum(start > now - DAY for start in starts) >= runs_a_day(study):
            raise OnHold(f"The approval allows {runs_a_day(study)} runs a day. Wait a while.")
        if decision and decision.runs and sum(s >= decision.since for s in starts) >= decision.runs:
            raise OnHold(
                f"The {decision.runs} approved run(s) are used up. Its operator can approve again."
            )

    def check_repeats(self, id: str, study: Study, releases: Sequence[Release]) -> None:
        """Repeats of a private study average its noise away, unless a budget or the operator has
        limited their number."""
        decision = self.approvals.decision(id)
        if self.rehearsal or not releases or (decision and decision.runs):
            return
        since = decision.since if decision else 0
        runs = {run.run for run in runs_under(self.config.home, id, since) if run.started >= since}
        if Ledger(self.config, study.table).outspends_approval(runs, releases):
            raise OnHold(
                f"One more run would bring this approval's runs past an epsilon of "
                f"{self.config.policy.max_epsilon:g} together (max_epsilon). Its operator can "
                f"approve again, with `{approval_command(study)}`, or give the table a budget."
            )

    def grounds(self, id: str) -> str:
        if self.rehearsal:
            return "none: a rehearsal"
        return "by the operator" if self.approvals.decision(id) else "in advance, by policy"

    def log_analyses(self, record: RunRecord, study: Study) -> None:
        """No operator has read a study that runs under a protocol, so the log holds all of it."""
        if study.under_protocol and not (record.charged or self.rehearsal):
            about = {"protocol": approval_of(record.id), "run": record.run}
            for name, analysis in study.parts().items():
                facts = about | {"name": name, "analysis": analysis.stated()}
                AuditLog(self.config.home).append("admitted an analysis", binding=True, **facts)

    def held_against(self, request: m.Request) -> dict[str, str | None]:
        """For the log's entry of a refusal: the protocol under which it was asked, and the run."""
        run = None if isinstance(request, m.Propose) else request.run
        with suppress(CosiloError):  # a study that is not valid is under no protocol
            if isinstance(request, m.Propose | m.Open):
                id = proposal_id(request.proposal)
            else:
                record = RunRecord.read(run_folder(self.config.home, request.run) / "run.json")
                id = record.id if record else ""
            if id != approval_of(id) and not self.rehearsal:
                return {"protocol": approval_of(id), "run": run}
        return {}
