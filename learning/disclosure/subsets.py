"""Scores from some of the members. Set against the counts of all, they would give the others'."""

from dataclasses import replace

from ..method import Fit

_NOTE = (
    "A silo was away when the model was scored. So that its own figures cannot be had by "
    "subtraction, the scores have two digits, and their curves and tables are left out."
)


def _rough(value: float) -> float:
    return float(f"{value:.2g}")


def blurred(fit: Fit) -> Fit:
    outcome, kept = fit.outcome, ("coefficients", "flow", "early_stopping", "importance")
    outcome = replace(
        outcome,
        metrics={name: _rough(value) for name, value in outcome.metrics.items()},
        tables={name: table for name, table in outcome.tables.items() if name in kept},
        plots={name: plot for name, plot in outcome.plots.items() if name in kept},
        notes=[*outcome.notes, _NOTE],
    )
    compared = fit.compared and (_rough(fit.compared[0]), _rough(fit.compared[1]))
    return replace(fit, outcome=outcome, compared=compared)
