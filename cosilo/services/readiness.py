"""Who is ready for a study, who would refuse, and why. No sum is computed."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..core.errors import CosiloError
from ..flows.hub.control import Control
from ..flows.run.members import proposal_for, propose, strictest
from ..flows.state.home import Home
from ..learning.method.risks import approval_command
from ..learning.method.study import Study
from ..learning.plan import Plan
from ..privacy.accounting import epsilon
from ..privacy.identity import fingerprint
from ..silos import messages as m
from .rehearsal import Rehearsal, rehearsal, silos_in
from .servers import require_hub


@dataclass(frozen=True)
class SiloReadiness:
    status: Literal["ready", "waiting", "away", "refuses"]
    reason: str
    fingerprint: str
    runs_left: int | None = None  # under its privacy budget


@dataclass(frozen=True)
class Readiness:
    silos: dict[str, SiloReadiness]
    fault: str | None  # of the study as a whole
    epsilon: float | None  # the cost of one run

    @property
    def ready(self) -> bool:
        return self.fault is None and all(s.status == "ready" for s in self.silos.values())


def _readiness(answer: m.Answer, identity: str, study: Study) -> SiloReadiness:
    mark = fingerprint(identity)
    if isinstance(answer, m.Refused):
        return SiloReadiness("refuses", answer.reason, mark)
    if not isinstance(answer, m.Verdict):
        return SiloReadiness("away", "Its operator must run `cosilo silo serve`.", mark)
    if not answer.approved:
        how = f"Its operator must run `{approval_command(study)}`."
        return SiloReadiness("waiting", how, mark, answer.runs_left)
    return SiloReadiness("ready", "", mark, answer.runs_left)


async def _ask(
    hub: Path, study: Study, inspect: bool, analyst: str | None, staged: Rehearsal | None = None
) -> Readiness:
    async with Control(hub) as control:
        if staged:
            await control.all_online(staged.names, staged.check)
        proposal = proposal_for(hub, study)
        await control.online_soon(set(proposal.members), 3)
        answers = await propose(control, study, proposal, inspect, analyst)
    silos = {n: _readiness(a, proposal.members[n], study) for n, a in answers.items()}
    try:
        plan = Plan(study, strictest(study, answers))
    except CosiloError as error:
        return Readiness(silos, str(error), None)
    cost = epsilon(plan.releases(), study.privacy.delta) if study.privacy else None
    return Readiness(silos, None, cost)


def readiness(
    home: Home, study: Study, silos: Path | None, inspect: bool = True, analyst: str | None = None
) -> Readiness:
    # A notebook's own event loop is already running, so ours gets a thread.
    with ThreadPoolExecutor(1) as thread:
        if silos is None:
            require_hub(home)
            return thread.submit(asyncio.run, _ask(home.hub, study, inspect, analyst)).result()
        with rehearsal(silos_in(silos, study)) as staged:
            return thread.submit(
                asyncio.run, _ask(staged.hub, study, inspect, None, staged)
            ).result()
