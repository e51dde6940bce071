"""The silo's agent: it answers the coordinator's requests, one at a time, or refuses them."""

import traceback
from collections.abc import Callable
from contextlib import suppress

from polars.exceptions import PanicException

from ..core import logs
from ..core.disk import disk_fault
from ..core.errors import CosiloError, DataError, in_full, lacks
from ..core.record import Unreadable
from ..learning.model import Model
from ..privacy.identity import Violation, digest
from ..privacy.ring import Words
from ..privacy.session import Session
from . import messages as m
from .approval.approvals import proposal_id, study_of
from .config import SiloConfig
from .notices import Notices
from .records import keys
from .records.audit import AuditLog
from .records.journal import Locals, RunRecord, close_run, run_folder
from .run import models
from .run.admission import Admission, OnHold
from .run.contributions import SiloRun
from .run.opening import Opening, terms_digest


class Agent:
    def __init__(
        self, config: SiloConfig, tell: Callable[[str], None], rehearsal: bool = False
    ) -> None:
        self.config, self._tell = config, tell
        self._admission = Admission(config, rehearsal, tell)
        self._audit = AuditLog(config.home)
        self._notices = None if rehearsal else Notices(config.name, tell)
        self._runs: dict[str, SiloRun] = {}

    def answer(self, request: m.Request, payload: memoryview) -> tuple[m.Answer, Words | None]:
        counts, passing = True, False
        try:
            return self._answer(request, payload)
        except DataError as error:
            reason = f"{error} (Its operator sees more with `cosilo silo check`.)"
            self._keep_private(in_full(error))
        except CosiloError as error:
            reason, counts = str(error), not isinstance(error, OnHold | Unreadable)
            passing = isinstance(error, Unreadable) and isinstance(request, m.Deliver)
        except (Exception, PanicException) as error:  # its text may quote a cell
            reason = f"It failed with {type(error).__name__}. Its operator can read faults.log."
            self._keep_private(trace := traceback.format_exc())
            if self._admission.rehearsal and self.config.policy.packages:  # its user wrote both
                reason = f"It failed in this rehearsal:\n{trace[-4900:]}"
            if fault := disk_fault(error):
                reason = f"Its disk {fault}; `cosilo silo check` shows where."
                counts, passing = False, True
            elif isinstance(error, ModuleNotFoundError):
                reason = lacks(error.name)
            elif isinstance(error, PermissionError):
                reason = "It may not use one of its own files; `cosilo silo check` shows where."
        self._tell(f"Refused to {request.op}: {reason}")
        with suppress(OSError):
            about = self._admission.held_against(request) if counts else {}
            self._audit.append("refused", binding=True, request=request.op, reason=reason, **about)
        return m.Refused(reason=reason[:5000], passing=passing), None

    def _keep_private(self, text: str) -> None:
        self._tell(text)
        logs.append(self.config.home / "faults.log", text)
        if self._notices:
            self._notices.needs_care()

    def reload(self) -> None:
        """Changes to the silo's file count from the next study or run on."""
        try:
            config = SiloConfig.load(self.config.file)
        except CosiloError as error:
            raise DataError("Its own file is not valid.", str(error)) from None
        if config.name != self.config.name:
            raise CosiloError("Its own file now has another name. Its operator must restart it.")
        self.config = config
        self._admission = Admission(config, self._admission.rehearsal, self._tell)

    def _answer(self, request: m.Request, payload: memoryview) -> tuple[m.Answer, Words | None]:
        match request:
            case m.Propose():
                self.reload()
                verdict, study = self._admission.verdict(request), study_of(request.proposal)
                if self._notices and not verdict.approved:
                    self._notices.awaits(study.name, proposal_id(request.proposal))
                return verdict.model_copy(update={"methods": study.versions()}), None
            case m.Open():
                self.reload()
                return self._open(request, payload), None
            case m.Deliver():
                return self._receive(request, payload), None
            case m.Close():
                return self._close(request), None
        run = self._runs.get(request.run)
        if run is None or run.session_id != request.session:
            return m.Absent(), None
        self._runs[request.run] = self._runs.pop(request.run)  # the longest idle is dropped first
        record = run.journal.record
        self._admission.require_approval(record.id, record.proposal, run.plan.study)
        if not record.charged:  # other runs may have begun since this one was opened
            self._admission.check_rate(record.id, run.plan.study)
        match request:
            case m.Join():
                run.session.join(request.roster)
                self._audit.append("agreed keys", run=request.run, silos=len(request.roster))
                return m.Done(), None
            case m.Deal():
                return run.deal(request, payload), None
            case m.Contribute():
                return run.contribute(request, payload)
            case m.Confirm():
                return run.confirm(request), None
            case m.Reveal():
                return run.reveal(request), None

    def _open(self, request: m.Open, payload: memoryview) -> m.Offer:
        id, terms = proposal_id(request.proposal), terms_digest(request, payload)
        run = self._runs.pop(request.run, None)
        if run is None or (run.journal.record.id, run.journal.record.terms) != (id, terms):
            for oldest in list(self._runs)[: 1 - m.MAX_OPEN_RUNS]:
                del self._runs[oldest]
            run = Opening(self._admission).admit(request, payload)
            self._admission.log_analyses(run.journal.record, run.plan.study)
            self._tell(f"Taking part in {run.plan.study.name}, run {request.run}.")
        self._runs[request.run] = run
        about = digest("session", id, terms, request.run, request.session)
        members = request.proposal.members
        session = Session(self.config.name, keys.identity(self.config), members, about)
        run.start_session(request.session, session)
        versions = {
            k: v for method in run.plan.methods.values() for k, v in method.versions().items()
        }
        return m.Offer(
            key=session.offer,
            versions=versions,
            methods=run.plan.study.versions(),
            releases=run.screening.archive.releases(),
        )

    def _receive(self, request: m.Deliver, payload: memoryview) -> m.Done:
        folder = run_folder(self.config.home, request.run)
        record = RunRecord.read(folder / "run.json")
        if record is None:
            raise Violation("The coordinator sent a model of a run that this silo was not in.")
        if record.closed:
            return m.Done()
        study, model = study_of(record.proposal), Model.from_bytes(payload)
        parts = list(study.parts().items())[request.analysis : request.analysis + 1]
        if not parts or model.analysis not in (parts[0][1], *(a for _, a in study.candidates())):
            raise Violation("The coordinator sent a model that is not the approved study's.")
        name = parts[0][0]
        model = models.keep(self.config, record, name, model, Locals(folder).load(request.kept))
        gains: dict[str, float] = {}
        run = self._runs.get(request.run)
        if self.config.policy.share_scores and run and study.privacy is None:
            self._admission.require_approval(record.id, record.proposal, study)
            if (rows := run.screening.cleared()[name]).test.height >= self.config.policy.min_rows:
                with suppress(CosiloError):
                    gains = {k: round(v, 3) for k, v in models.gains(model, rows).items()}
        self._audit.append("received a model", run=request.run, model=name, shared_scores=gains)
        self._tell(f"Received the model {name}.")
        return m.Done(gains=gains)

    def _close(self, request: m.Close) -> m.Done:
        if self._runs.pop(request.run, None):
            self._tell(f"Run {request.run} has {'ended' if request.finished else 'stopped'}.")
        folder = run_folder(self.config.home, request.run)
        if request.finished and (record := RunRecord.read(folder / "run.json")):
            close_run(self.config.home, record)
        self._audit.append("left a run", run=request.run, finished=request.finished)
        return m.Done()
