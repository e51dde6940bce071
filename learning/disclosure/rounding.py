"""Held-out scores of a model that is not the only one to be scored on those rows.

Exact losses of two models can be solved for a patient who is alone in a level of the held-out rows.
The leverage test would have to leave such patients out, so the scores are rounded instead.
"""

import math
from dataclasses import replace

from ..method import Fit
from ..method.rules import Counts

_PATIENTS = 2  # a step is at least the part that so many have in a score
_NOTE = (
    "Held-out scores are rounded to a few patients' part in them. Set against other models' exact "
    "scores, they could tell of a patient who is nearly alone in a level of the held-out rows."
)


def _rough(value: float, patients: int) -> float:
    if not (value and patients) or not math.isfinite(value):
        return value
    least = abs(value) * _PATIENTS / patients
    power = math.floor(math.log10(least))
    step = next(k * 10.0**power for k in (1, 2, 5, 10) if k * 10.0**power >= least)
    return round(round(value / step) * step, -power)


def rounded_scores(metrics: dict[str, float], counts: Counts) -> dict[str, float]:
    patients = counts.thin_test * counts.other_models
    return {n: _rough(v, patients) if n.startswith("test_") else v for n, v in metrics.items()}


def rounded(fit: Fit, counts: Counts) -> Fit:
    if (metrics := rounded_scores(fit.outcome.metrics, counts)) == fit.outcome.metrics:
        return fit
    outcome = replace(fit.outcome, metrics=metrics, notes=[*fit.outcome.notes, _NOTE])
    patients = counts.thin_test
    both = fit.compared and (_rough(fit.compared[0], patients), _rough(fit.compared[1], patients))
    return replace(fit, outcome=outcome, compared=both)
