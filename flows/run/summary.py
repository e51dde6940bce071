"""An analysis's summary, from the sums that were made for it."""

from collections.abc import Iterable

from ...core.results import Table
from ...learning.method import Outcome
from ...learning.plan import Plan
from ...registry.summary import AnalysisSummary
from ..state.checkpoint import Progress, SumsMade


def _absence(silo: str, tallies: list[SumsMade]) -> str:
    spans = [span for made in tallies for span in made.missed.get(silo, ())]
    sums = dict.fromkeys(name for made in tallies for name in made.missed_sums.get(silo, ()))
    rounds = [f"round {a}" if a == b else f"rounds {a} to {b}" for a, b in spans]
    return ", ".join([*rounds, *(f"the sum {name!r}" for name in sums)])


def summed_up(
    plan: Plan,
    progress: Progress,
    members: Iterable[str],
    outcome: Outcome,
    history: dict[int, dict[str, float]],
) -> AnalysisSummary:
    """The summary of the analysis whose last procedure `progress` has just ended."""
    method, last = plan.procedures[progress.analysis].method, progress.tallies[-1]
    steps = zip(plan.procedures, plan.names, progress.tallies, strict=False)
    name = plan.names[progress.analysis]
    own = [(p.sums, made) for p, whose, made in steps if whose == name or p is plan.clearing]
    missed = {
        silo: _absence(silo, [made for _, made in own]) if silo in progress.silos else "every round"
        for silo in members
    }
    absences: Table = [{"silo": silo, "missed": what} for silo, what in missed.items() if what]
    if absences:
        notes = [f"Silo {line['silo']} missed {line['missed']}." for line in absences]
        outcome |= Outcome(tables={"absences": absences}, notes=notes)
    return AnalysisSummary(
        kind=method.options.kind,
        rounds=last.rounds,
        outcome=outcome,
        reveals=[(s[i].name, n, s[i].reveals) for s, made in own for i, n in made.sums.items()],
        history=[{"round": number, **found} for number, found in history.items()],
        failure=last.failure,
    )
