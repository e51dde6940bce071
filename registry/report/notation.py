"""Numbers and headings as journals print them."""

import math
from typing import TypeGuard

from ...core.results import Cell

_WORDS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "ppv": "PPV",
    "npv": "NPV",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "i2": "I²",
    "tau2": "Tau²",
    "chi2": "Chi²",
    "df": "df",
    "baseline_hazard": "Cumulative baseline hazard",
    "top3_accuracy": "Top-3 accuracy",
    "c_index": "C-index",
    "site_sd": "SD of the site effects",
    "std_error": "Standard error",
    "ci_low": "95% low",
    "ci_high": "95% high",
    "round_seconds": "Seconds",
    "cross_validated": "Cross-validated",
    "smd_before": "Before weighting",
    "smd_after": "After weighting",
    "net_benefit_of_all": "Net benefit of treating all",
    "p_value": "P value",
}


def words(name: str) -> str:
    """One of our own keys as a heading. Anything else, such as a user's level, is left alone."""
    if name.endswith("_silo_mean"):
        return f"{words(name.removesuffix('_silo_mean'))}, mean over silos"
    if name.startswith("cv_"):
        return f"{words(name.removeprefix('cv_'))}, cross-validated"
    if not (name.isidentifier() and name.islower()):
        return name
    return _WORDS.get(name) or name.replace("_", " ").capitalize()


def is_number(cell: object) -> TypeGuard[float]:
    return isinstance(cell, int | float) and math.isfinite(cell)


def shown(cell: Cell) -> str:
    """To four digits, and a count in full."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    if not math.isfinite(cell):
        return "" if math.isnan(cell) else str(cell).replace("inf", "∞")
    if abs(cell) < 1e15 and (cell == int(cell) or abs(cell) >= 1000):
        return f"{cell:,.0f}"
    return f"{cell:#.4g}" if 1e-4 <= abs(cell) < 1e15 else f"{cell:.1e}"


def decimals(size: Cell, digits: int) -> int:
    """How many decimals show so many digits of `size`."""
    if not is_number(size) or not size:
        return digits - 1
    return max(0, digits - 1 - math.floor(math.log10(abs(size))))


def fixed(cell: Cell, places: int) -> str:
    if not is_number(cell):
        return shown(cell)
    if places > 8 or abs(cell) >= 1e12:
        return f"{cell:.3g}"
    return f"{cell:z,.{places}f}"


def p_value(p: Cell) -> str:
    """Never 0, and never rounded up to 0.05."""
    if not is_number(p):
        return shown(p)
    if not 0.001 <= p <= 0.99:
        return "<0.001" if p < 0.001 else ">0.99"
    if 0.0495 <= p < 0.05:
        return f"{min(p, 0.0499):.4f}"
    return f"{p:.3f}" if p < 0.0995 else f"{p:.2f}"


def times_100(share: Cell) -> Cell:
    return 100 * share if is_number(share) else share


def percent(share: Cell) -> str:
    return f"{100 * share:z.1f}%" if is_number(share) else shown(share)


def with_interval(value: str, low: str, high: str) -> str:
    return f"{value} ({low} to {high})" if low or high else value


def estimate(value: Cell, low: Cell = None, high: Cell = None, ratio: bool = False) -> str:
    """With as many decimals as tell the interval's ends apart. A ratio is never rounded to 0."""
    if not (is_number(low) and is_number(high) and high > low):
        return with_interval(*map(shown, (value, low, high)))
    places = max(2, decimals((high - low) / 3, 1)) if ratio else decimals(high - low, 3)

    def one(cell: Cell) -> str:
        tiny = ratio and is_number(cell) and cell < 0.0995
        return fixed(cell, max(places, decimals(cell, 2)) if tiny else places)

    return with_interval(*map(one, (value, low, high)))
