"""Whether a silo takes part in a run: approval, policy, budget, and then its rows."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import replace

from ...core.errors import CosiloError
from ...learning.method import Predictor, Rows
from ...learning.method.study import Study
from ...learning.plan import Plan, unpack_models
from ...privacy.identity import Violation, digest
from .. import messages as m
from ..approval.approvals import DAY, Approvals, proposal_id, runs_a_day, study_of
from ..approval.policy import allowed_plan, barred_columns
from ..config import SiloConfig
from ..records import keys, sizes
from ..records.audit import AuditLog
from ..records.journal import Journal, Locals, RunRecord, run_folder
from ..records.ledger import Ledger
from ..records.reruns import Snapshot
from ..tables.rows import load_rows
from ..tables.trained import Trained
from . import models
from .contributions import SiloRun


def read_rows(config: SiloConfig, plan: Plan) -> dict[str, Rows]:
    pasts = {
        name: past
        for name, method in plan.methods.items()
        if isinstance(method, Predictor) and method.champion
        if (past := models.training_of(config, name, method.champion[1], bool(plan.study.privacy)))
    }
    rows = load_rows(config, plan.study, plan.methods, keys.row_key(config), pasts)
    if (size := rows[plan.names[0]].in_table) < config.policy.min_rows:
        raise CosiloError(
            f"Its table has fewer than {config.policy.min_rows} rows (min_rows). "
            "Leave it out of the study's silos, or its operator can lower [policy] min_rows."
        )
    sizes.check(config, plan.study, size)
    return rows


class Admission:
    """In a rehearsal the coordinator owns the files, so nothing needs approval."""

    def __init__(self, config: SiloConfig, rehearsal: bool, tell: Callable[[str], None]) -> None:
        self.config, self.rehearsal, self.tell = config, rehearsal, tell
        self.approvals = Approvals(config)

    def _study(self, proposal: m.Proposal) -> Study:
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
                f"Approval of this study is {status}. Its operator can run `cosilo silo approve`."
            )

    def verdict(self, request: m.Propose) -> m.Verdict:
        config, proposal = self.config, request.proposal
        study = self._study(proposal)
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

    def _grounds(self, id: str) -> str:
        if self.rehearsal:
            return "none: a rehearsal"
        return "by the operator" if self.approvals.decision(id) else "in advance, by policy"

    def _may_score(self, plan: Plan, champion: Predictor) -> bool:
        """A champion reads only columns of this study, or of one that is still approved."""
        names = [column.name for column in champion.columns()]
        policy, kind = self.config.policy, champion.analysis.model.kind
        if barred_columns(policy, names) or kind not in (policy.kinds or [kind]):
            return False
        return (
            self.rehearsal
            or set(names) <= {c.name for method in plan.methods.values() for c in method.columns()}
            or any(
                champion.analysis in entry.study.parts().values()
                and entry.study.table == plan.study.table
                and self.approvals.status(entry.id, entry.proposal, entry.study) == "approved"
                for entry in self.approvals.all()
            )
        )

    def _rows(self, plan: Plan) -> dict[str, Rows]:
        rows = read_rows(self.config, plan)
        for name, method in plan.methods.items():
            champion = method.champion if isinstance(method, Predictor) else None
            if champion and not self._may_score(plan, champion[0]):
                rows[name] = replace(rows[name], champion=None)
        return rows

    def admit(self, request: m.Open, payload: memoryview) -> SiloRun:
        """Begin a run, or take it up again after a restart."""
        config, proposal = self.config, request.proposal
        id, study = proposal_id(proposal), self._study(proposal)
        self.require_approval(id, proposal, study)
        limits = request.min_silos, request.min_cell
        plan = allowed_plan(config, study, len(proposal.members), *limits, unpack_models(payload))
        folder, ledger = run_folder(config.home, request.run), Ledger(config, study.table)
        record = RunRecord.read(folder / "run.json")
        if record and record.closed:
            raise Violation("This run has already ended here.")
        if not (record and record.charged):
            ledger.check(plan.releases())
            self.check_rate(id, study)

        rows, key = self._rows(plan), keys.row_key(config)
        snapshots = {name: Snapshot(config.home, name, id, rows[name], key) for name in rows}
        tables = digest("tables", [snapshot.digest for snapshot in snapshots.values()])
        terms = terms_digest(request, payload)
        if record and (record.id, record.terms) != (id, terms):
            raise Violation("The coordinator changed the study in the middle of a run.")
        if record and record.tables != tables:
            raise CosiloError(
                "Its table has changed since this run began, so the run cannot be resumed. "
                "Put the table back as it was, or start a new run."
            )
        if record is None:
            sizes.note(config, study, rows[plan.names[0]].in_table)
            for name, method in plan.methods.items():
                if rows[name].test.height:
                    trained = Trained.of(method, rows[name], key)
                    models.note_training(config, request.run, name, trained)
            offset = AuditLog(config.home).append(
                "began a run", run=request.run, study=study.name, id=id, approval=self._grounds(id)
            )
            record = RunRecord(
                run=request.run,
                id=id,
                proposal=proposal,
                terms=terms,
                tables=tables,
                started=time.time(),
                audit_offset=offset,
                rehearsal=self.rehearsal,
            )
        journal = Journal(config.home, record)
        journal.save()
        if self.rehearsal or study.privacy:  # the guard on reruns does not apply
            snapshots = {}
        for name, snapshot in snapshots.items():
            rows[name] = replace(rows[name], changed=snapshot.changed())
        return SiloRun(plan, rows, journal, Locals(folder), ledger, snapshots)


def terms_digest(request: m.Open, payload: memoryview) -> str:
    limits = request.min_silos, request.min_cell
    return digest("terms", limits, hashlib.sha256(payload).hexdigest())
