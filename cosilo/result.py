"""What a run gives back."""

import json
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Analysis:
    """One model or table."""

    model_uri: str | None = None
    rounds: int = 0
    rows: int | None = None
    dropped_rows: int | None = None
    coefficients: dict[str, dict[str, float]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    promotion: str | None = None
    failure: str | None = None  # why one of several analyses has no result


@dataclass(frozen=True, kw_only=True)
class Result(Analysis):
    """A finished run. With `[analyses.NAME]`, each result is under its name in `analyses`."""

    run_id: str
    silos: list[str]
    privacy: dict[str, float] | None = None
    guarantee: str | None = None
    analyses: dict[str, Analysis] = field(default_factory=dict)

    @classmethod
    def from_summary(cls, summary: dict[str, Any]) -> Self:
        name = json.loads(summary["study"])["name"]
        parts = {
            key: {
                "model_uri": part["model_uri"],
                "rounds": part["rounds"],
                "promotion": part["promotion"],
                "failure": part.get("failure"),
                "dropped_rows": part["outcome"]["dropped"],
                **{
                    k: part["outcome"][k]
                    for k in ("rows", "coefficients", "metrics", "tables", "notes")
                },
            }
            for key, part in summary["analyses"].items()
        }
        single = parts.pop(name, {"rounds": sum(part["rounds"] for part in parts.values())})
        return cls(
            run_id=summary["run_id"],
            silos=list(summary["silos"]),
            privacy=summary["privacy"],
            guarantee=summary["guarantee"],
            analyses={key.removeprefix(f"{name}."): Analysis(**p) for key, p in parts.items()},
            **single,
        )
