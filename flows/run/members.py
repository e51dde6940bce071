"""Before a run: who its members are, and whether each is there and willing."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from ...core.errors import CosiloError
from ...core.record import Record
from ...core.settings import suggestion
from ...learning.method import Agreement
from ...learning.method.risks import approval_command
from ...learning.method.study import Study
from ...learning.plan import Plan, agreement_for
from ...privacy.identity import digest
from ...silos import messages as m
from ..hub.control import Control, HubAway
from ..hub.enrolment import Enrolment
from ..hub.presence import presence_of

APPROVAL_SECONDS = 7 * 86400
_UNATTENDED_SECONDS = 20  # that a scheduled run waits for approval
GOING_ON = "The others go on without it."
_STRAGGLER_SECONDS = 15.0  # how long a run with a quorum waits for the rest before it starts


class FixedMembers(Record):
    """The members of a study that lists none, once one of them has approved."""

    names: list[str]


def _fixed_file(hub: Path, study: Study) -> Path:
    return hub / "members" / f"{digest('study', study.terms())[:32]}.json"


def proposal_for(hub: Path, study: Study) -> m.Proposal:
    enrolled = {member.name: member for member in Enrolment(hub).members() if not member.revoked}
    offering = [name for name, member in enrolled.items() if study.table in member.tables]
    fixed = FixedMembers.read(_fixed_file(hub, study))
    for name, fault in Enrolment(hub).faults().items():  # it must not drop out unnoticed
        if name in (study.silos or (fixed.names if fixed else [name])):
            raise CosiloError(fault)
    names = study.silos or [
        name for name in (fixed.names if fixed else offering) if name in enrolled
    ]
    for name in set(names) - enrolled.keys():
        hint = f" ({suggestion(name, enrolled)})" if enrolled else ""
        raise CosiloError(
            f"Silo {name} has not joined, or has been revoked{hint}. "
            "Invite it, or take it out of the study's silos."
        )
    if not names:
        tables = {table for member in enrolled.values() for table in member.tables}
        hint = suggestion(study.table, tables) if tables else "invite some with `cosilo invite`"
        raise CosiloError(f"No silo offers the table {study.table!r}; {hint}")
    members = {name: enrolled[name].identity for name in sorted(names)}
    return m.Proposal(study=study.model_dump_json(), members=members)


class SiloFault(CosiloError):
    """A failure that is the doing of these silos, and not of the others."""

    def __init__(self, text: object, silos: Iterable[str] = ()) -> None:
        super().__init__(str(text))
        self.silos = set(silos or getattr(text, "silos", ()))


class Interrupted(SiloFault):
    """The run stopped for no fault of the analysis at hand, and can be resumed."""


def refused(answers: Mapping[str, m.Answer]) -> dict[str, m.Refused]:
    return {name: answer for name, answer in answers.items() if isinstance(answer, m.Refused)}


def named(silos: Collection[str], word: str = "silo") -> str:
    """Such as "silo north", or "silos north, south"."""
    return f"{word}{'s' * (len(silos) > 1)} {', '.join(silos)}"


def in_words(refusing: Mapping[str, m.Refused]) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, answer in refusing.items():
        by_reason.setdefault(answer.reason, []).append(name)
    lines = (f"{named(who, 'Silo')} cannot take part: {why}" for why, who in by_reason.items())
    return "\n".join(lines)


def raise_if_refused(answers: Mapping[str, m.Answer], spare: int = 0) -> None:
    """Fails, and names them, if more silos have refused than can be spared."""
    if len(found := refused(answers)) > max(spare, 0):
        passing = any(answer.passing for answer in found.values())
        raise (Interrupted if passing else SiloFault)(in_words(found), found)


def compatible(hub: Path, study: Study, answers: Mapping[str, m.Answer]) -> dict[str, m.Answer]:
    """The answers, with a refusal for each silo whose release cannot work with this one."""
    ours, checked = study.versions(), dict(answers)
    for name, answer in answers.items():
        if isinstance(answer, m.Absent) and (seen := presence_of(hub, name)) and seen.mismatch:
            checked[name] = m.Refused(reason=seen.mismatch)
        elif isinstance(answer, m.Verdict | m.Offer):
            for kind in (kind for kind in ours if answer.methods.get(kind, 1) != ours[kind]):
                behind = "silo" if (theirs := answer.methods.get(kind, 1)) < ours[kind] else "hub"
                checked[name] = m.Refused(
                    reason=f"It has version {theirs} of the method {kind!r}, and the hub version "
                    f"{ours[kind]}. The {behind} is too old for this study; upgrade cosilo there."
                )
    return checked


async def propose(
    control: Control,
    study: Study,
    proposal: m.Proposal,
    inspect: bool = False,
    analyst: str | None = None,
) -> dict[str, m.Answer]:
    request = m.Propose(proposal=proposal, inspect=inspect, analyst=analyst)
    names = list(proposal.members)
    answers = await control.ask(dict.fromkeys(names, request), study.training.deadline)
    answers = compatible(control.folder, study, answers)
    approved = any(isinstance(a, m.Verdict) and a.approved for a in answers.values())
    if approved and study.silos is None:
        FixedMembers(names=names).write(_fixed_file(control.folder, study))
    return answers


def strictest(study: Study, answers: Mapping[str, m.Answer]) -> Agreement:
    verdicts = [answer for answer in answers.values() if isinstance(answer, m.Verdict)]
    min_silos = max((verdict.min_silos for verdict in verdicts), default=0)
    min_cell = max((verdict.min_cell for verdict in verdicts), default=0)
    return agreement_for(study, len(answers), min_silos, min_cell)


async def assemble(
    control: Control,
    study: Study,
    proposal: m.Proposal,
    tell: Callable[[str], None],
    unattended: bool,
    analyst: str | None = None,
) -> tuple[Agreement, list[str]]:
    """Wait for the members and their approval. Gives the terms, and who starts the run."""
    patience = study.training.deadline
    for_approval = min(patience, _UNATTENDED_SECONDS) if unattended else APPROVAL_SECONDS
    plan = Plan(study, agreement_for(study, len(proposal.members), 0, 0))
    needed = max(plan.agreed.silos if sum.exact else plan.agreed.quorum for sum in plan.sums)
    began = last_enough = time.monotonic()
    told = ""
    await control.online_soon(set(proposal.members), min(patience, 3))
    while True:
        try:
            answers = await propose(control, study, proposal, analyst=analyst)
        except HubAway:
            answers = dict.fromkeys(proposal.members, m.Absent())
        raise_if_refused(answers, spare=len(answers) - needed)
        refusing = refused(answers)
        there = [name for name, answer in answers.items() if isinstance(answer, m.Verdict)]
        away = [name for name in answers if name not in there and name not in refusing]
        waiting = [n for n, a in answers.items() if isinstance(a, m.Verdict) and not a.approved]
        now = time.monotonic()
        if len(there) >= needed:
            last_enough = now
            if not waiting and (not away or now - began > min(patience, _STRAGGLER_SECONDS)):
                if refusing:
                    tell(f"{in_words(refusing)} {GOING_ON}")
                return strictest(study, answers), there
        elif now - last_enough > patience:
            raise CosiloError(
                f"{named(away, 'Silo')} did not connect within {patience:g} s, and the study "
                f"needs {needed} of its {len(answers)}. Ask each operator to run `cosilo silo "
                "serve`, or list only the others as the study's silos."
            )
        has, whose = ("have", "Each") if len(waiting) > 1 else ("has", "Its")
        how = f"{whose} operator runs `{approval_command(study)}`."
        if waiting and now - began > for_approval:
            raise CosiloError(f"{named(waiting, 'Silo')} {has} not approved the study. {how}")
        news = f"Waiting for {', '.join(away)} to connect. " * bool(away)
        news += f"Waiting for {', '.join(waiting)} to approve. {how}" * bool(waiting)
        if news != told:
            tell(told := news)
        await asyncio.sleep(0.5)
