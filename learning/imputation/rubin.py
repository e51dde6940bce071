"""Rubin's rules, by which the results of several imputations become one.

Van Buuren, "Flexible Imputation of Missing Data" (2nd ed., 2018), sections 2.3 and 5.3. With one
imputation they change nothing.
"""

import numpy as np

from ...core.results import Cell
from ..method import Array


def between(estimates: Array) -> Array:
    """What imputing adds to the covariance, from a row of estimates for each imputation."""
    count, offsets = len(estimates), estimates - estimates.mean(axis=0)
    return np.asarray(offsets.T @ offsets * (1 + 1 / count) / max(count - 1, 1))


def _observed(complete: Array | float, share: Array | float) -> Array:
    return np.asarray(complete * (1 - 2 / (complete + 3)) * (1 - share))


def barnard_rubin(added: Array, total: Array, count: int, complete: Array) -> Array:
    """Degrees of freedom, where imputing has `added` so much of each `total` variance."""
    if count == 1:
        return complete
    share = added / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore"):
        return np.asarray(1 / (share**2 / (count - 1) + 1 / _observed(complete, share)))


def pooled(estimates: Array, errors: Array, complete: Array) -> tuple[Array, Array, Array]:
    """Estimates, errors and degrees of freedom, from a row of the first two for each imputation."""
    total = np.mean(errors**2, axis=0) + (added := np.diag(between(estimates)))
    degrees = barnard_rubin(added, total, len(estimates), complete)
    return estimates.mean(axis=0), np.sqrt(total), degrees


def joint_degrees(rise: float, terms: int, count: int, complete: float) -> float:
    """The denominator's degrees of freedom in Li, Raghunathan and Rubin's D1 test (1991).

    `rise` is the share by which imputing raises the variances.
    """
    if count == 1:
        return complete
    draws, rise = terms * (count - 1), max(rise, 1e-9)
    large = 4 + (draws - 4) * (1 + (1 - 2 / draws) / rise) ** 2
    large = large if terms > 1 else draws * (1 + 1 / rise) ** 2
    return float(1 / (1 / large + 1 / _observed(complete, rise / (1 + rise))))


def pooled_chi2(statistics: Array, terms: int) -> tuple[float, float]:
    """A statistic, and the denominator's degrees of its F test: Li, Meng and others' D2 (1991)."""
    count = len(statistics)
    rise = max(between(np.sqrt(statistics)[:, None]).item(), 1e-9)
    chi2 = (statistics.mean() - terms * (count + 1) / (count - 1) * rise) / (1 + rise)
    return max(float(chi2), 0.0), terms ** (-3 / count) * (count - 1) * (1 + 1 / rise) ** 2


def chi2_test(chi2: float, df: int, freedom: float) -> dict[str, Cell]:
    """A test's row. Where intervals use Student's t, the p-value is F's, so the two agree."""
    from scipy import special

    p = special.chdtrc(df, chi2) if freedom > 1e9 else special.fdtrc(df, freedom, chi2 / df)
    return {"chi2": chi2, "df": df, "p_value": float(p)}
