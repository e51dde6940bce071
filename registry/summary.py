"""A finished run, as the command line prints it and as MLflow and the report keep it."""

import json
from dataclasses import dataclass, field

from ..learning.method import Outcome

# The names under which a run keeps things.
REPORT = "report.html"
SUMMARY = "summary.json"
TABLES = "tables"
PLOTS = "plots"


@dataclass(frozen=True)
class AnalysisSummary:
    kind: str
    rounds: int
    outcome: Outcome
    reveals: list[tuple[str, int, str]]  # each sum's name, how often it was made, what it held
    history: list[dict[str, float]] = field(default_factory=list)  # metrics, with "round"
    model_uri: str | None = None
    promotion: str | None = None  # in words, what became of the champion
    failure: str | None = None  # why one of several analyses has no result


@dataclass(frozen=True)
class RunSummary:
    run_id: str
    study: str  # as JSON
    silos: dict[str, str]  # each member's fingerprint
    analyses: dict[str, AnalysisSummary]  # by the name of the registered model
    min_silos: int
    min_cell: int
    privacy: dict[str, float] | None = None  # the epsilon and delta spent
    guarantee: str | None = None  # the same in plain words
    prefect_url: str | None = None
    gains: dict[str, dict[str, float]] = field(default_factory=dict)  # from silos that share them
    rehearsal: bool = False

    @property
    def searched(self) -> bool:
        return "search" in json.loads(self.study)


def part(summary: RunSummary, name: str) -> str:
    """An analysis's own name within its study; empty if the study has a single `[model]`."""
    study: str = json.loads(summary.study)["name"]
    return "" if name == study else name.removeprefix(f"{study}.")
