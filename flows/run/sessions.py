"""The coordinator's side of a session: asking silos, and relaying their signed keys."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ...core.errors import CosiloError
from ...learning.leverage.published import Published
from ...learning.method.study import Study
from ...silos import messages as m
from ..hub.control import Control, Payload
from ..state.runs import Run
from .members import GOING_ON, compatible, in_words, named, raise_if_refused, refused

A = TypeVar("A", bound=m.Message)


class TooFew(Exception):
    """An attempt fell short of silos. Nothing was unmasked, so it can be made again."""

    def __init__(self, missing: Iterable[str]) -> None:
        self.missing = sorted(missing)


class Dealing(NamedTuple):
    """The shares for a sum among all these silos, which came with the sum before."""

    serial: int
    threshold: int
    dealt: dict[str, m.Dealt]


@dataclass
class Sessions:
    control: Control
    run: Run
    champions: Payload
    deadline: float
    tell: Callable[[str], None]
    id: str = ""
    patient: bool = True  # whether a silo that cannot be spared is waited for
    members: set[str] = field(default_factory=set)  # those known to hold the session's keys
    releases: dict[str, list[Published]] = field(default_factory=dict)  # that each remembers
    refusing: dict[str, m.Refused] = field(default_factory=dict)  # these sit the analysis out
    ahead: Dealing | None = None

    async def ask(
        self,
        names: Iterable[str],
        request: Callable[[str], m.Request],
        expected: type[A],
        fewest: int,
        payloads: Mapping[str, Payload | bytes] = {},
    ) -> dict[str, A]:
        """One trip. A silo that is away is waited for only if nobody can be spared."""
        requests = {name: request(name) for name in names}
        answers = await self.control.ask(
            requests,
            self.deadline,
            patient=self.patient and len(requests) <= fewest,
            payloads=payloads,
            late=lambda late: self.tell(f"Waiting for {named(late)}."),
        )
        if expected is m.Offer:
            assert self.run.proposal is not None
            study = Study.model_validate_json(self.run.proposal.study)
            answers = compatible(self.control.folder, study, answers)
        if self.patient:
            raise_if_refused(answers, spare=len(requests) - fewest)
        if refusing := refused(answers):
            self.refusing |= refusing
            self.tell(f"{in_words(refusing)} {GOING_ON}")
        given: dict[str, A] = {name: a for name, a in answers.items() if isinstance(a, expected)}
        missing = answers.keys() - given.keys()
        self.members -= missing
        if len(given) < fewest:
            raise TooFew(missing)
        return given

    async def open(self, names: list[str], fewest: int) -> None:
        """Fresh keys for everyone, and so fresh masks."""
        assert self.run.proposal is not None
        self.id, self.members, self.ahead = os.urandom(16).hex(), set(), None
        opening = m.Open(
            run=self.run.id,
            session=self.id,
            proposal=self.run.proposal,
            min_silos=self.run.min_silos,
            min_cell=self.run.min_cell,
            analyst=self.run.analyst,
        )
        offers = await self.ask(
            names, lambda _: opening, m.Offer, fewest, dict.fromkeys(names, self.champions)
        )
        self.releases |= {name: offer.releases for name, offer in offers.items()}
        versions = {name: offer.versions for name, offer in offers.items()}
        if any(own != next(iter(versions.values())) for own in versions.values()):
            raise CosiloError(f"The silos must install the same versions, but have {versions}.")
        roster = {name: offer.key for name, offer in offers.items()}
        join = m.Join(run=self.run.id, session=self.id, roster=roster)
        self.members = set(await self.ask(offers, lambda _: join, m.Done, fewest))
