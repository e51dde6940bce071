"""The names under which a run keeps things."""

import json

from .summary import RunSummary

REPORT = "report.html"
SUMMARY = "summary.json"
TABLES = "tables"
PLOTS = "plots"


def part(summary: RunSummary, name: str) -> str:
    """An analysis's own name within its study; empty if the study has a single `[model]`."""
    study: str = json.loads(summary.study)["name"]
    return "" if name == study else name.removeprefix(f"{study}.")
