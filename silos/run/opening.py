"""Opening a run that a silo has admitted: its rows, and its record of the run."""

import hashlib
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ...core.errors import CosiloError, DataError
from ...learning.leverage.screening import Screening, tested
from ...learning.method import Method, Predictor, Rows
from ...learning.plan import Plan, unpack_models
from ...privacy.identity import Violation, digest
from .. import messages as m
from ..approval.approvals import asker, proposal_id
from ..approval.policy import allowed_plan, barred_columns
from ..records import keys, sizes
from ..records.audit import AuditLog
from ..records.journal import Journal, Locals, RunRecord, run_folder
from ..records.ledger import Ledger
from ..records.releases import StoredArchive, memory_file, read_memory
from ..tables.holdout import Basis
from ..tables.trained import Trained
from . import models
from .admission import Admission
from .contributions import SiloRun
from .reading import read_rows, rows_digest


def _read(methods: Iterable[Method]) -> set[object]:
    """The columns that they read. A derived one goes by its expression, as operators see it."""
    return {own.derivation.terms.get(c.name, c.name) for own in methods for c in own.columns()}


class Opening:
    def __init__(self, admission: Admission) -> None:
        self.admission, self.approvals = admission, admission.approvals
        self.config, self.rehearsal = admission.config, admission.rehearsal

    def _may_score(self, plan: Plan, champion: Predictor) -> bool:
        """A champion reads only columns of this study, or of one that is still approved."""
        names = [column.name for column in champion.derivation.sources(champion.columns())]
        policy, kind = self.config.policy, champion.analysis.model.kind
        if barred_columns(policy, names) or kind not in (policy.kinds or [kind]):
            return False
        return (
            self.rehearsal
            or _read([champion]) <= _read(plan.methods.values())
            or any(
                champion.analysis in entry.study.parts().values()
                and entry.study.table == plan.study.table
                and self.approvals.status(entry.id, entry.proposal, entry.study) == "approved"
                for entry in self.approvals.all()
            )
        )

    def _rows(self, plan: Plan, memory: Path | None) -> dict[str, Rows]:
        remembered = Basis(is_number=read_memory(memory)[0].is_number) if memory else None

        def tell(fault: DataError, instead: str) -> None:
            self.admission.tell(f"{fault} {fault.detail} {instead}")

        rows = read_rows(self.config, plan, tell, remembered)
        for name, method in plan.methods.items():
            champion = method.champion if isinstance(method, Predictor) else None
            if champion and not self._may_score(plan, champion[0]):
                rows[name] = replace(rows[name], champion=None)
        return rows

    def admit(self, request: m.Open, payload: memoryview) -> SiloRun:
        """Begin a run, or take it up again after a restart."""
        config, proposal = self.config, request.proposal
        id, study = proposal_id(proposal), self.admission.study(proposal)
        self.admission.require_approval(id, proposal, study)
        limits = request.min_silos, request.min_cell
        plan = allowed_plan(config, study, len(proposal.members), *limits, unpack_models(payload))
        folder, ledger = run_folder(config.home, request.run), Ledger(config, study.table)
        record = RunRecord.read(folder / "run.json")
        if record and record.closed:
            raise Violation("This run has already ended here.")
        if not (record and record.charged):
            ledger.check(plan.releases())
            self.admission.check_rate(id, study)
            self.admission.check_repeats(id, study, plan.releases())

        remembers = tested(plan.methods) and not self.rehearsal
        memory = memory_file(config.home, study.table) if remembers else None
        rows, key = self._rows(plan, memory), keys.row_key(config)
        tables = digest("tables", [rows_digest(own, key) for own in rows.values()])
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
            grounds = self.admission.grounds(id)
            offset = AuditLog(config.home).append(
                "began a run",
                run=request.run,
                study=study.name,
                id=id,
                approval=grounds,
                **asker(request.analyst),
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
                analyst=request.analyst,
            )
        journal = Journal(config.home, record, plan.clearing is not None)
        journal.save()
        archive, waived = StoredArchive(memory, folder), study.waive is not None
        screening = Screening(request.run, plan.methods, rows, archive, waived)
        return SiloRun(plan, screening, journal, Locals(folder), ledger)


def terms_digest(request: m.Open, payload: memoryview) -> str:
    limits = request.min_silos, request.min_cell
    return digest("terms", limits, hashlib.sha256(payload).hexdigest())
