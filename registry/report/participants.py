"""The flow of participants, as the boxes of a diagram. No count is worked out from others."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.results import FLOW, Cell
from ...learning.method.outcome import Outcome
from . import table_one
from .results import has

USED = "Used"
Counted = tuple[str, Cell]


@dataclass(frozen=True)
class FlowDiagram:
    """One diagram, for all the analyses that left out the same rows."""

    whole: Cell
    removed: tuple[Counted, ...]
    used: Cell
    analyses: list[str] = field(default_factory=list)
    among: dict[str, Cell] = field(default_factory=dict)  # events and imputed values
    groups: dict[str, Cell] = field(default_factory=dict)


def _shortened(stage: str) -> str:
    if (event := stage.removeprefix(f"{USED}, with the event ")) != stage:
        return f"Events ({event.removesuffix(' = 1')})"
    stage = stage.removeprefix(f"{USED}, ")
    return stage[:1].upper() + stage[1:]


def stages(outcome: Outcome) -> tuple[list[Counted], list[Counted]]:
    """The lines of the flow up to the rows used, and those that count some of these."""
    lines = [(str(row.get("stage")), row.get("rows")) for row in outcome.tables.get(FLOW, [])]
    end = next((i + 1 for i, (stage, _) in enumerate(lines) if stage == USED), 0)
    return lines[:end], [(_shortened(stage), rows) for stage, rows in lines[end:]]


def _groups(outcome: Outcome) -> dict[str, Cell]:
    if has(outcome.tables, "table_1", table_one.KEYS):
        return table_one.group_sizes(outcome.tables["table_1"])
    if has(outcome.tables, "groups", ("group", "rows")) and len(outcome.tables["groups"]) > 1:
        return {str(row["group"]): row["rows"] for row in outcome.tables["groups"]}
    return {}


def diagrams(outcomes: Mapping[str, Outcome]) -> list[FlowDiagram]:
    found: dict[tuple[Counted, ...], FlowDiagram] = {}
    for name, outcome in outcomes.items():
        lines, among = stages(outcome)
        if lines:
            (_, whole), *removed, (_, used) = lines
            kept = tuple(line for line in removed if line[1] != 0)
            diagram = found.setdefault(tuple(lines), FlowDiagram(whole, kept, used))
            diagram.analyses.append(name)
            diagram.among.update(among)
            diagram.groups.update({} if diagram.groups else _groups(outcome))
    return list(found.values())
