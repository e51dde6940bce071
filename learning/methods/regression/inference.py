"""Coefficients in the columns' own units, with Wald intervals, as a table and a forest plot."""

from collections.abc import Sequence

import numpy as np

from ...method import Array, Arrays, Outcome
from ...method.outcome import ForestPlot, Table

INTERCEPT = "Intercept"
_LARGEST_LOG = 700.0  # JSON has no infinity


def own_units(state: Arrays, size: int, intercept: bool) -> tuple[Array, Array]:
    """The matrix and the shift that turn weights of scaled terms into coefficients."""
    terms = size - intercept
    slopes = 1 / state.get("scale", np.ones(terms))
    transform, shift = np.diag(np.concatenate([np.ones(int(intercept)), slopes])), np.zeros(size)
    if intercept:
        transform[0, 1:] = -state.get("center", np.zeros(terms)) * slopes
        shift[0] = state.get("target_center", 0.0)
    return transform * state.get("target_scale", 1.0), shift


def _exp(values: Array) -> Array:
    return np.asarray(np.exp(np.clip(values, -_LARGEST_LOG, _LARGEST_LOG)))


def _wald(estimates: Array, errors: Array, freedom: int | None) -> Arrays:
    from scipy import special

    with np.errstate(divide="ignore", invalid="ignore"):  # a perfect fit has no error
        tails = -np.abs(np.nan_to_num(estimates / errors))
    if freedom is None:
        width, p_values = special.ndtri(0.975) * errors, 2 * special.ndtr(tails)
    else:
        width, p_values = (
            special.stdtrit(freedom, 0.975) * errors,
            2 * special.stdtr(freedom, tails),
        )
    return {
        "std_error": errors,
        "ci_low": estimates - width,
        "ci_high": estimates + width,
        "p_value": p_values,
    }


def coefficient_outcome(
    names: Sequence[str],
    estimates: Array,
    errors: Array | None = None,
    freedom: int | None = None,
    ratio: str | None = None,
) -> Outcome:
    """With `errors`, intervals are at 95%: from Student's t given `freedom`, or else normal.

    `ratio` names the exponential of a coefficient, such as "odds_ratio".
    """
    columns = {"estimate": estimates}
    if errors is not None:
        columns |= _wald(estimates, errors, freedom)
    drawn = [key for key in ("estimate", "ci_low", "ci_high") if key in columns]
    ratios = [ratio, f"{ratio}_low", f"{ratio}_high"][: len(drawn)] if ratio else []
    if ratios:
        columns |= {new: _exp(columns[old]) for new, old in zip(ratios, drawn, strict=True)}
    coefficients = {
        name: {
            key: float(values[i])
            for key, values in columns.items()
            if name != INTERCEPT or key not in ratios
        }
        for i, name in enumerate(names)
    }
    table: Table = [
        {"term": name} | {key: row.get(key) for key in columns}
        for name, row in coefficients.items()
    ]
    labels = [name for name in names if name != INTERCEPT]
    values, *band = ([coefficients[name][key] for name in labels] for key in ratios or drawn)
    low, high = band or (None, None)
    axis = (ratio or "coefficient").replace("_", " ").capitalize()
    forest = ForestPlot("Coefficients", axis, labels, values, low, high, ratio=bool(ratio))
    return Outcome(
        coefficients=coefficients,
        tables={"coefficients": table},
        plots={"coefficients": forest} if labels else {},
    )
