"""What follows from calling a risk above a threshold positive.

All of it is read off the published ROC curve, so it tells no more of anyone's outcome. Net benefit
is that of Vickers and Elkin, "Decision Curve Analysis" (Medical Decision Making, 2006).
"""

import numpy as np

from ...core.results import Table
from ..method import Array, Outcome
from ..method.outcome import Curves, Line
from .scores import sigmoid
from .steps import in_multiples, starts_of

_THRESHOLDS = np.array([0.001, 0.002, 0.005, *np.arange(1, 100) / 100])
_TABULATED = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.15, 0.25, *np.arange(1, 10) / 10)
_USUAL = 0.5


def spread(steps: Array, logits: Array, rows: Array) -> Array:
    """Each step's classes, shared among its cells by their `rows` and log odds alone."""
    starts = starts_of(steps)

    def of_step(cells: Array) -> Array:
        sizes = np.diff(starts, append=len(rows))
        return np.add.reduceat(cells, starts, axis=-1).repeat(sizes, axis=-1)

    others, events = totals = of_step(steps)
    odds = logits - of_step(rows * logits) / of_step(rows) + np.log((events + 0.5) / (others + 0.5))
    weights = rows * sigmoid(np.array([-odds, odds]))
    return np.asarray(totals * (weights / of_step(weights)))


def average_precision(counts: Array) -> float:
    """AUPRC, as in scikit-learn. A fraction of an event counts as whole at its own threshold."""
    others, events = counts[:, ::-1]
    found = events.cumsum() + np.maximum(1 - events, 0)
    precision = found / np.maximum((others + events).cumsum(), found)
    return float(events @ precision / events.sum())


def at_thresholds(logits: Array, counts: Array, patients: Array, min_cell: int) -> Outcome:
    """The table `thresholds` and the decision curve, from the `counts` that `spread` gave."""
    so_far = np.pad(counts.cumsum(axis=1), ((0, 0), (1, 0))).round(3)
    below = so_far[:, [*sigmoid(logits).searchsorted(_THRESHOLDS, "right"), -1]]
    cleared, missed = in_multiples(below, patients, min_cell)[:, :-1]
    (others, events), rows = so_far[:, -1], so_far[:, -1].sum()
    false, true, odds = others - cleared, events - missed, _THRESHOLDS / (1 - _THRESHOLDS)
    with np.errstate(invalid="ignore"):
        columns = {
            "threshold": _THRESHOLDS,
            "sensitivity": true / events,
            "specificity": cleared / others,
            "ppv": true / (true + false),
            "npv": cleared / (cleared + missed),
            "net_benefit": (true - false * odds) / rows,
            "net_benefit_of_all": (events - others * odds) / rows,
        }
    divides, usual = (true + false > 0) & (cleared + missed > 0), _THRESHOLDS == _USUAL
    table: Table = [
        {name: None if np.isnan(each[i]) else float(each[i]) for name, each in columns.items()}
        for i in np.flatnonzero(np.isin(_THRESHOLDS, _TABULATED) & divides | usual)
    ]
    drawn = np.arange(len(odds)) <= max(int(np.count_nonzero(true + false)), 2)
    lines = []
    for label, benefit in {
        "model": columns["net_benefit"],
        "treat all": columns["net_benefit_of_all"],
        "treat none": 0 * odds,
    }.items():
        shown = drawn & (benefit > -events / rows / (4 if label == "treat all" else 1))
        lines.append(Line(label, _THRESHOLDS[shown].tolist(), benefit[shown].tolist()))
    return Outcome(
        metrics={name: columns[name][usual].item() for name in ("sensitivity", "specificity")},
        tables={"thresholds": table},
        plots={"decision_curve": Curves("Decision curve", "Risk threshold", "Net benefit", lines)},
    )
