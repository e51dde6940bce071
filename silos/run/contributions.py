"""A silo's part in one run: it checks each request for a sum, contributes, and masks."""

from dataclasses import dataclass
from functools import reduce
from itertools import takewhile

from blake3 import blake3

from ...core.arrays import Arrays, pieces, unpack
from ...core.errors import CosiloError
from ...learning.leverage.screening import Screening
from ...learning.method import Sum
from ...learning.plan import Plan
from ...learning.training.compression import has_increment, incremented
from ...privacy import fixed_point
from ...privacy.dropouts import RecoverableSum
from ...privacy.identity import Violation
from ...privacy.ring import Words, size_in_bytes
from ...privacy.session import Session
from .. import messages as m
from ..records.journal import Journal, Locals
from ..records.ledger import Ledger


@dataclass
class _Step:
    position: m.Position
    digest: str
    shown: Arrays
    tested: bool
    contribution: Arrays | None = None


@dataclass
class SiloRun:
    plan: Plan
    screening: Screening
    journal: Journal
    _locals: Locals
    _ledger: Ledger
    _step: _Step | None = None
    _pending: tuple[m.Attempt, RecoverableSum] | None = None
    _ahead: RecoverableSum | None = None  # dealt with the last sum's shares
    session_id: str = ""

    def start_session(self, id: str, session: Session) -> None:
        self.session_id, self.session, self._pending, self._ahead = id, session, None, None

    def _sum(self, attempt: m.Attempt) -> Sum:
        """The sum that is asked for, if the approved study has it, and among so many silos."""
        analysis, restart, phase, step = attempt.position.order()
        procedures = self.plan.procedures
        if analysis >= len(procedures) or phase >= len(procedures[analysis].sums):
            raise Violation("The coordinator asked for a sum that the study does not have.")
        sum = procedures[analysis].sums[phase]
        if step >= sum.times or restart > procedures[analysis].restarts:
            raise Violation("The coordinator asked for more rounds than were approved.")
        if (
            not self.plan.fewest(sum)
            <= len(attempt.invited)
            <= self.plan.agreed.invited(sum.sample)
        ):
            raise Violation("The coordinator asked for a sum over other silos than were approved.")
        if self._is_clearing(attempt.position):
            skippable = takewhile(lambda s: s.optional, reversed(procedures[analysis].sums[:phase]))
            self.journal.admit_next(attempt.position, len([*skippable]))
        elif self.plan.clearing and not self.journal.record.cleared:
            raise Violation("The coordinator skipped the disclosure checks.")
        return sum

    def _is_clearing(self, position: m.Position) -> bool:
        return self.plan.procedures[position.analysis] is self.plan.clearing

    def _shown(self, attempt: m.Attempt, payload: memoryview) -> _Step:
        """The state that this sum is about: sent whole, as an increment, or some time before."""
        if payload:
            (shown, about), parts, step = unpack(payload), [payload], self._step
            if has_increment(shown) and "weights" not in shown:
                held = step.shown if step else {}
                is_repeat = step and step.position == attempt.position
                shown = held if is_repeat else incremented(held, shown)
                parts = pieces(shown, about)  # as the silos that were sent all of it have it
            digest = reduce(blake3.update, parts, blake3()).hexdigest()
            self.journal.admit(attempt.position, digest)
            if step is None or (step.position, step.digest) != (attempt.position, digest):
                self._step = _Step(attempt.position, digest, shown, about != m.WITHOUT_TEST)
        if self._step is None or self._step.position != attempt.position:
            raise Violation("The coordinator asked for a sum without its state.")
        self.journal.admit(attempt.position, self._step.digest)
        return self._step

    def _about(self, attempt: m.Attempt, step: _Step) -> object:
        return [attempt.position.order(), attempt.exponents, attempt.guessed, step.digest]

    def deal(self, request: m.Deal, payload: memoryview) -> m.Dealt:
        attempt = request.attempt
        sum, step = self._sum(attempt), self._shown(attempt, payload)
        if not self.plan.survives_dropouts(sum):
            raise Violation("The coordinator asked for shares in a sum that needs every silo.")
        silos, threshold = attempt.invited, self.plan.fewest(sum)
        recoverable = RecoverableSum(self.session, attempt.serial, silos, threshold)
        self._pending, self._ahead = (attempt, recoverable), None
        key, packets = recoverable.deal()
        self.journal.release("dealt shares", attempt, step.digest, None, phase=sum.name)
        return m.Dealt(key=key, packets=packets)

    def _pay(self, sum: Sum, step: _Step) -> None:
        """Charges the budget for the whole run at its first sum, and for noise that is redrawn."""
        record, study = self.journal.record, self.plan.study.name
        if not record.charged:
            self._ledger.charge(record.run, study, self.plan.releases())
            self.journal.mark_charged()
        elif sum.release and self.journal.admit(step.position, step.digest) and self.journal.draws:
            self._ledger.charge(record.run, study, sum.costs(1))

    def _compute(self, sum: Sum, step: _Step, kept: m.Position | None) -> Arrays:
        self._pay(sum, step)
        position, record, clearing = step.position, self.journal.record, self.plan.clearing
        if clearing and self._is_clearing(position):
            given = sum.contribute(step.shown, self.screening.at(position.restart))
            cleared = sum is clearing.clearance.commit
        else:
            rows = self.screening.cleared()[self.plan.names[position.analysis]]
            rows = rows.in_sum(position.step, step.tested, self._locals.load(kept))
            given, cleared = sum.contribute(step.shown, rows), True
            self._locals.save(position, rows.local, kept)
        if cleared != record.cleared:
            self.journal.save(cleared=cleared)
        return given

    def contribute(self, request: m.Contribute, payload: memoryview) -> tuple[m.Uploaded, Words]:
        attempt = request.attempt
        sum = self._sum(attempt)
        recovers = self.plan.survives_dropouts(sum)
        ahead, self._ahead = self._ahead, None
        terms = attempt.serial, attempt.invited, self.plan.fewest(sum)
        if recovers and ahead and ahead.terms == terms:
            self._pending = attempt, ahead
        elif recovers and (payload or self._pending is None or self._pending[0] != attempt):
            raise Violation("The coordinator asked for an upload before the shares were dealt.")
        step = self._shown(attempt, payload)
        everyone = self.plan.always_everyone
        if not self.plan.procedures[attempt.position.analysis].restarts:
            self.journal.admit_kept(attempt.position, request.kept, everyone)
        computed = step.contribution is None
        if step.contribution is None:
            step.contribution = self._compute(sum, step, request.kept)
        arrays = step.contribution
        if sum.release:
            # Averaging two totals thins the noise of whoever drew it twice, for every silo's
            # patients. So in each attempt all silos draw afresh, and all pay.
            step.contribution = None
        if magnitudes := fixed_point.magnitudes(arrays):
            if attempt.exponents is None:
                arrays = magnitudes
            elif attempt.guessed:
                arrays = arrays | magnitudes
        words = fixed_point.encode(arrays, len(attempt.invited), attempt.exponents or [])
        size = size_in_bytes(words.layout)
        if size > m.MAX_PAYLOAD_BYTES:
            raise CosiloError(f"A contribution is over {m.MAX_PAYLOAD_BYTES:,} bytes. Shrink it.")
        about, context = self._about(attempt, step), None
        if recovers and self._pending:
            self._pending[1].mask(words, request.keys, request.packets, about)
            context = self._pending[1].context
        else:
            self.session.mask(words, attempt.serial, attempt.invited, about)
        members = None if recovers else attempt.invited
        facts: dict[str, object] = {"phase": sum.name, "bytes": size, "computed": computed}
        facts["kept"] = request.kept and request.kept.order()
        self.journal.release("sent masked words", attempt, step.digest, members, **facts)
        repeats = self.journal.draws - 1 if sum.release else 0
        return m.Uploaded(layout=words.layout, repeats=repeats, context=context), words

    def _recoverable(self) -> tuple[m.Attempt, RecoverableSum, str]:
        if self._pending is None or self._step is None:
            raise Violation("The coordinator asked about a sum that has not begun.")
        if self._step.position != self._pending[0].position:
            raise Violation("The coordinator asked again for an earlier round.")
        return *self._pending, self._step.digest

    def confirm(self, request: m.Confirm) -> m.Confirmed:
        attempt, recoverable, state = self._recoverable()
        signature = recoverable.confirm(request.survivors)
        self.journal.release(
            "signed survivors", attempt, state, None, survivors=len(request.survivors)
        )
        return m.Confirmed(signature=signature)

    def reveal(self, request: m.Reveal) -> m.Revealed:
        attempt, recoverable, state = self._recoverable()
        shares = recoverable.reveal(request.signatures)
        facts = {} if request.next_serial is None else {"dealt_next": True}
        self.journal.release("revealed shares", attempt, state, recoverable.survivors, **facts)
        if request.next_serial is None:
            return m.Revealed(shares=shares)
        self._ahead = RecoverableSum(self.session, request.next_serial, *recoverable.terms[1:])
        key, packets = self._ahead.deal()
        return m.Revealed(shares=shares, dealt=m.Dealt(key=key, packets=packets))
