"""The log-rank test: Klein and Moeschberger, "Survival Analysis" (2nd ed., 2003), section 7.3."""

import numpy as np

from ....core.results import Cell
from ...method import Array
from .product_limit import share


def excess_events(events: Array, at_risk: Array) -> Array:
    """Each group's observed less expected events."""
    expected = share(at_risk, at_risk.sum(axis=0)) * events.sum(axis=0)
    return np.asarray((events - expected).sum(axis=1))


def log_rank(events: Array, at_risk: Array, robust: Array | None = None) -> dict[str, Cell]:
    """From counts by group and time. Empty where no two groups can be compared.

    `robust` is a covariance of the groups' excess events, to use in place of the usual one.
    """
    from scipy import special

    deaths, rows = events.sum(axis=0), at_risk.sum(axis=0).astype(np.float64)
    shares = share(at_risk, rows)
    excess = excess_events(events, at_risk)[1:]
    weighted = shares * deaths * (rows - deaths) / np.maximum(rows - 1, 1)
    usual = np.diag(weighted.sum(axis=1)) - weighted @ shares.T
    covariance = (usual if robust is None else robust)[1:, 1:]
    if not (np.abs(covariance) > 1e-12).any():
        return {}
    solution, _, freedom, _ = np.linalg.lstsq(covariance, excess, 1e-12)
    chi2 = float(excess @ solution)
    return {"chi2": chi2, "df": int(freedom), "p_value": float(special.chdtrc(freedom, chi2))}
