"""The coordinator's side of the masked sum: one step's total, whatever fails on the way."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ...core.arrays import Arrays
from ...core.errors import CosiloError
from ...core.record import Record
from ...learning.plan import Plan
from ...privacy import dropouts, fixed_point
from ...privacy.ring import size_in_bytes
from ...privacy.session import SignedKey
from ...silos import messages as m
from ..hub.control import HubAway, Payload
from ..state.checkpoint import Progress
from .members import Interrupted, named, raise_if_refused
from .sessions import Dealing, Sessions, TooFew

T = TypeVar("T")
Unmasked = tuple[Arrays, list[str]]  # a total, and the silos in it


class Pins(Record):
    """A sum that may have been unmasked is only ever repeated with the same silos."""

    position: m.Position
    silos: list[str] | None = None
    exponents: list[int] | None = None
    guessed: bool = False  # whether the exponents come from the step before
    scaled_silos: list[str] | None = None


@dataclass
class Uploads:
    """A handle to the masked updates of one sum, which wait at the hub as a running total."""

    attempt: m.Attempt
    answers: dict[str, m.Uploaded]
    keys: dict[str, SignedKey] = field(default_factory=dict)


class Increment(NamedTuple):
    """A state without its weights, for the silos that hold the one before it."""

    session: str
    silos: list[str]
    payload: bytes


class MaskedSum:
    """One step's sum: `gather` has the silos upload, and `total` unmasks. Both retry as needed."""

    _serials = itertools.count()

    def __init__(
        self, sessions: Sessions, plan: Plan, state: Payload | bytes, progress: Progress, pins: Path
    ) -> None:
        position = progress.position
        self._sessions, self._plan, self._position, self._state = sessions, plan, position, state
        self._silos, self._kept = progress.silos, progress.kept
        self._procedure = plan.procedures[position.analysis]
        self._sum = self._procedure.sums[position.phase]
        self._recovers, self._fewest = plan.survives_dropouts(self._sum), plan.fewest(self._sum)
        self._everyone = self._fewest == plan.agreed.silos
        self._pins_file = pins
        stored = None if self._everyone else Pins.read(pins)
        guess = progress.exponents
        fresh = Pins(position=position, exponents=guess, guessed=guess is not None)
        if stored and self._procedure is plan.clearing:  # all its sums have the same silos
            fresh.silos = stored.silos
        self._pins = stored if stored and stored.position == position else fresh
        self._shown: set[str] = set()  # who holds the state, in the current session
        self.increment: Increment | None = None
        self._began = time.monotonic()
        # Only the same silos may make a sum again. If one has left, the first result must do.
        self._second_best: Unmasked | None = None
        self.bytes = 0  # uploaded, by all silos
        self.repeats = 0
        self.absent: set[str] = set()  # those that could not be sampled
        self.next_exponents: list[int] | None = None

    def _pinned(self) -> list[str] | None:
        return self._pins.silos if self._pins.exponents is None else self._pins.scaled_silos

    def _pin(self, **changes: object) -> None:
        self._pins = self._pins.model_copy(update=changes)
        if not self._everyone:
            self._pins.write(self._pins_file)

    def _pin_silos(self, silos: list[str]) -> None:
        self._pin(**{"silos" if self._pins.exponents is None else "scaled_silos": silos})

    def _needed(self) -> int:
        return len(self._pinned() or ()) or self._fewest

    def _shuffled(self, silos: list[str]) -> list[str]:
        """The order in which a sample is drawn, which is the same after a resume."""
        # By the sum's name, so that a seed's samples do not hang on how many counts come first.
        name = self._plan.names[self._position.analysis]
        place = [*dict.fromkeys(sum.name for sum in self._plan.sums_of(name))].index(self._sum.name)
        analysis, seed = [*self._plan.methods].index(name), self._procedure.method.training.seed
        order = np.random.default_rng([seed, analysis, place, self._position.step])
        return [str(silo) for silo in order.permutation(silos)]

    async def _invite(self) -> list[str]:
        """The silos to ask in this attempt. If one has no keys, all get a new session."""
        sessions, needed = self._sessions, self._needed()
        sessions.patient = self._second_best is None
        candidates = self._pinned() or self._pins.silos or self._silos
        if sessions.patient:
            refusing = {name: no for name, no in sessions.refusing.items() if name in candidates}
            raise_if_refused(refusing, spare=len(candidates) - needed)
        present = set(self._silos) - sessions.refusing.keys()
        if not self._everyone:
            present &= await sessions.control.online()
        if len(present.intersection(candidates)) < needed:
            raise TooFew(set(candidates) - present)
        shuffled = [name for name in self._shuffled(candidates) if name in present]
        self.absent = set(self._silos) - present
        invited = set(shuffled[: self._plan.agreed.invited(self._sum.sample)])
        if not invited <= sessions.members:
            self._shown = set()
            try:
                await sessions.open(sorted(present), needed)
            except CosiloError as error:
                raise error if isinstance(error, HubAway) else Interrupted(error) from None
        if len(invited & sessions.members) < needed:
            raise TooFew(invited - sessions.members)
        return sorted(invited & sessions.members)

    def _payloads(self) -> dict[str, Payload | bytes]:
        payloads = dict.fromkeys(self._silos, self._state)
        if (brief := self.increment) and brief.session == self._sessions.id:
            payloads |= dict.fromkeys(brief.silos, brief.payload)
        return {name: payload for name, payload in payloads.items() if name not in self._shown}

    async def _upload(self) -> Uploads:
        sessions, invited, needed = self._sessions, await self._invite(), self._needed()
        run, session = sessions.run.id, sessions.id
        ahead, sessions.ahead = sessions.ahead, None
        terms = self._recovers and (invited, self._fewest)
        ahead = ahead if ahead and (sorted(ahead.dealt), ahead.threshold) == terms else None
        attempt = m.Attempt(
            serial=ahead.serial if ahead else next(self._serials),
            position=self._position,
            invited=invited,
            exponents=self._pins.exponents,
            guessed=self._pins.guessed,
        )
        dealt: dict[str, m.Dealt] = {}
        if ahead:
            dealt = ahead.dealt
        elif self._recovers:
            deal = m.Deal(run=run, session=session, attempt=attempt)
            dealt = await sessions.ask(invited, lambda _: deal, m.Dealt, needed, self._payloads())
            self._shown |= dealt.keys()
        else:
            self._pin_silos(invited)
        keys = {name: answer.key for name, answer in dealt.items()}

        def contribute(name: str) -> m.Contribute:
            packets = {peer: d.packets.get(name, "") for peer, d in dealt.items() if peer != name}
            kept = self._kept.get(name)
            return m.Contribute(
                run=run, session=session, attempt=attempt, kept=kept, keys=keys, packets=packets
            )

        answers = await sessions.ask(
            dealt or invited, contribute, m.Uploaded, needed, self._payloads()
        )
        self._shown |= answers.keys()
        for answer in answers.values():
            self.bytes += size_in_bytes(answer.layout)
            self.repeats = max(self.repeats, answer.repeats)
        return Uploads(attempt, answers, keys)

    async def _unmask(self, uploads: Uploads) -> Unmasked:
        sessions, attempt = self._sessions, uploads.attempt
        run, session = sessions.run.id, sessions.id
        words, survivors = await sessions.control.collect()
        if self._recovers:
            confirm = m.Confirm(run=run, session=session, survivors=survivors)
            signed = await sessions.ask(survivors, lambda _: confirm, m.Confirmed, self._fewest)
            signatures = {name: answer.signature for name, answer in signed.items()}
            self._pin_silos(survivors)
            serial = next(self._serials) if self._sum.per_round and not self._sum.sample else None
            reveal = m.Reveal(run=run, session=session, signatures=signatures, next_serial=serial)
            revealed = await sessions.ask(signed, lambda _: reveal, m.Revealed, self._fewest)
            dealt = {name: answer.dealt for name, answer in revealed.items() if answer.dealt}
            if serial is not None and sorted(dealt) == attempt.invited:
                sessions.ahead = Dealing(serial, self._fewest, dealt)
            shares = {name: answer.shares for name, answer in revealed.items()}
            context = uploads.answers[next(iter(signed))].context or ""
            dropouts.unmask(words, context, attempt.invited, uploads.keys, survivors, shares)
        return fixed_point.decode(words, attempt.exponents or []), survivors

    async def _patiently(self, once: Callable[[], Awaitable[T]]) -> T:
        """Tries again while the hub or too many silos are away, until the study's deadline."""
        told, deadline = "", self._sessions.deadline
        while True:
            try:
                return await once()
            except HubAway:
                who, missing = "the hub", []
            except TooFew as too_few:
                who, missing = named(too_few.missing), too_few.missing
            if time.monotonic() - self._began > deadline:
                raise Interrupted(
                    f"There was no answer from {who} within the deadline of {deadline:g} s. The "
                    f"sum needs {self._needed()} of the {self._plan.agreed.silos} silos (quorum), "
                    f"so nothing was unmasked. When they are back, run `cosilo resume "
                    f"{self._sessions.run.id}`; if they are only slow, raise [training] deadline.",
                    missing,
                )
            if who != told:
                self._sessions.tell(f"Waiting for {(told := who)}.")
            await asyncio.sleep(0.2)

    async def _values(self) -> Uploads:
        """The uploads, after a sum of their magnitudes if float32 arrays have no scale yet."""
        uploads = await self._upload()
        if _is_measure(uploads):
            magnitudes, silos = await self._unmask(uploads)
            self._pin(exponents=fixed_point.exponents_for(magnitudes, len(silos)))
            uploads = await self._upload()
        return uploads

    async def gather(self) -> Uploads:
        """Broadcast the state, and have the silos train and upload."""
        return await self._patiently(self._values)

    async def _checked(self, uploads: Uploads) -> Unmasked | None:
        """The total, unless a guessed scale turns out wrong and the sum is to be made again."""
        used = finest = uploads.attempt.exponents
        try:
            total, silos = await self._unmask(uploads)
        except fixed_point.Overflow:
            if not uploads.attempt.guessed:
                raise
            total, silos, finest = {}, [], None
        if finest is not None:
            if uploads.attempt.guessed:
                finest = fixed_point.exponents_for(total, len(silos))
                del total[fixed_point.MAGNITUDES]
            self.next_exponents = fixed_point.with_headroom(finest, len(silos))
        if used is None or (finest and fixed_point.fine_enough(used, finest, len(silos))):
            return total, silos
        if self._recovers:
            self._second_best = total, silos
        self._pin(guessed=False, exponents=finest, silos=self._pins.scaled_silos)
        return None

    async def total(self, uploads: Uploads) -> Unmasked:
        """The sum of the contributions, and whose they are: nobody's, if it was void."""
        in_hand = [uploads]

        async def once() -> Unmasked:
            try:
                while True:
                    latest = in_hand.pop() if in_hand else await self._values()
                    if found := await self._checked(latest):
                        return found
            except TooFew:
                if self._second_best is None:
                    raise
                return self._second_best

        return await self._patiently(once)


def _is_measure(uploads: Uploads) -> bool:
    layout = next(iter(uploads.answers.values())).layout
    return [name for name, _, _ in layout] == [fixed_point.MAGNITUDES]
