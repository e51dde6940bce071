"""Rounding a model's scores where exact ones could be set against other figures.

Exact losses of two models can be solved for a patient who is alone in a level of the held-out rows.
The leverage test would have to leave such patients out, so the scores are rounded instead. And
scores from only some of the members, set against the counts of all, would give the others'.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..method import Fit
from ..method.rules import Counts

_PATIENTS = 2  # a step is at least the part that so many have in a score
_NOT_SCORES = ("coefficients", "flow", "early_stopping", "importance")  # tables and plots
_ROUNDED = (
    "Held-out scores are rounded to a few patients' part in them. Set against other models' exact "
    "scores, they could tell of a patient who is nearly alone in a level of the held-out rows."
)
_BLURRED = (
    "A silo was away when the model was scored. So that its own figures cannot be had by "
    "subtraction, the scores have two digits, and their curves and tables are left out."
)


def _in_steps(value: float, patients: int) -> float:
    if not (value and patients) or not math.isfinite(value):
        return value
    least = abs(value) * _PATIENTS / patients
    power = math.floor(math.log10(least))
    step = next(k * 10.0**power for k in (1, 2, 5, 10) if k * 10.0**power >= least)
    return round(round(value / step) * step, -power)


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def _with_scores(
    fit: Fit, metrics: dict[str, float], rough: Callable[[float], float], note: str
) -> Fit:
    """The fit with these metrics, and with its comparison to the champion made as `rough`."""
    outcome = replace(fit.outcome, metrics=metrics, notes=[*fit.outcome.notes, note])
    compared = fit.compared and (rough(fit.compared[0]), rough(fit.compared[1]))
    return replace(fit, outcome=outcome, compared=compared)


def rounded_scores(metrics: dict[str, float], counts: Counts) -> dict[str, float]:
    """Held-out scores are rounded if a level is thin there and other models are scored too."""
    patients = counts.thin_test * counts.other_models
    return {n: _in_steps(v, patients) if n.startswith("test_") else v for n, v in metrics.items()}


def rounded(fit: Fit, counts: Counts) -> Fit:
    """The fit with its `rounded_scores`, and a note if any of them changed."""
    if (metrics := rounded_scores(fit.outcome.metrics, counts)) == fit.outcome.metrics:
        return fit
    return _with_scores(fit, metrics, partial(_in_steps, patients=counts.thin_test), _ROUNDED)


def blurred(fit: Fit) -> Fit:
    """What may be published of a fit that only some of the members scored."""
    outcome = replace(
        fit.outcome,
        tables={name: table for name, table in fit.outcome.tables.items() if name in _NOT_SCORES},
        plots={name: plot for name, plot in fit.outcome.plots.items() if name in _NOT_SCORES},
    )
    metrics = {name: _two_digits(value) for name, value in outcome.metrics.items()}
    return _with_scores(replace(fit, outcome=outcome), metrics, _two_digits, _BLURRED)
