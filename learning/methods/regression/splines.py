"""Each spline as a curve from its first knot to its last."""

from itertools import islice, product

import numpy as np
import polars as pl

from ...cells.columns import Column
from ...method import Arrays, Outcome
from ...method.outcome import Curves, Line, Plot
from .inference import INTERVAL, Coefficients, exp, in_words

_POINTS = 61
_MOST_CURVES = 20
_MOST_LINES = 6


def _curves(found: Coefficients, model: Arrays, column: Column) -> Curves:
    """A spline's effect against its middle knot.

    It has a line for each level that the feature interacts with. Any such number is at its mean.
    """
    design, name = found.design, column.name
    knots = design.knots(model, name)
    middle = knots[(len(knots) - 1) // 2]
    x = np.union1d(np.linspace(knots[0], knots[-1], _POINTS), middle)
    means = dict(zip(design.names, model.get("center", ()), strict=False))
    usual = {c.name: 0 if c.levels else float(means.get(c.name, 0)) for c in design.columns}
    crossed = (c for columns in design.interactions if column in columns for c in columns)
    partners = {c.name: c.levels for c in crossed if c.levels}
    lines = []
    for chosen in islice(product(*map(enumerate, partners.values())), _MOST_LINES):
        levels = dict(zip(partners, chosen, strict=True))
        cells = usual | {partner: code for partner, (code, _) in levels.items()}
        frame = pl.DataFrame(cells | {name: np.append(x, middle)})
        terms = np.column_stack([*design.terms(model, frame)]).astype(np.float64)
        columns = found.combined(found.widened(terms[:-1] - terms[-1]))
        drawn = (columns[key] for key in INTERVAL if key in columns)
        label = ", ".join(f"{partner}={level}" for partner, (_, level) in levels.items())
        ys = [(exp(values) if found.ratio else values).tolist() for values in drawn]
        lines.append(Line(label or name, x.tolist(), *ys))
    axis = f"{in_words(found.ratio or 'difference')} against {middle:g}"
    return Curves(f"Spline of {name}", name, axis, lines, ratio=bool(found.ratio))


def spline_curves(found: Coefficients, model: Arrays) -> Outcome:
    design = found.design
    splines = [c for c in design.columns if design.features[c.name].knots][:_MOST_CURVES]
    plots: dict[str, Plot] = {
        f"spline_{number}": _curves(found, model, c) for number, c in enumerate(splines, 1)
    }
    placed = {name: design.knots(model, name) for name in design.unplaced()}
    notes = [
        f"The knots of {name} are at {', '.join(f'{knot:g}' for knot in knots)}."
        for name, knots in placed.items()
    ]
    return Outcome(plots=plots, notes=notes)
