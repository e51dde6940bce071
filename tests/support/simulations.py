"""Simulated studies with known coefficients. Each gives its study, its rows and the truth."""

from functools import partial

import numpy as np
import polars as pl
from federation import fit
from scipy.special import expit


def outcome_of(kind, eta, rng):
    """The columns, and the lines of [model] that name them."""
    if kind == "cox":
        time, end = rng.exponential(np.exp(-eta)), rng.uniform(0, 3, len(eta))
        return {"time": np.minimum(time, end), "y": time < end}, 'time = "time"\nevent = "y"'
    drawn = {
        "linear": lambda: eta + rng.normal(size=len(eta)),
        "logistic": lambda: rng.random(len(eta)) < expit(eta),
        "poisson": lambda: rng.poisson(np.exp(eta)),
    }
    return {"y": drawn[kind]()}, 'target = "y"'


def random_sites(kind, sites, deviation, rng):
    """`size` is constant within each site, and `age` varies within them too."""
    site = np.repeat(np.arange(sites), rng.integers(40, 160, sites))
    size, age = np.linspace(-1, 1, sites)[site] + 0.1, rng.normal(site / sites - 0.5)
    eta = 0.2 + 0.3 * size + 0.4 * age + rng.normal(0, deviation, sites)[site]
    outcome, lines = outcome_of(kind, eta, rng)
    study = f"""features = {{ size = "number", age = "number" }}
        [model]\nkind = "{kind}"\nsite = "random"\n{lines}"""
    rows = pl.DataFrame({"site": site, "size": size, "age": age} | outcome)
    return study, rows, {"Intercept": 0.2, "size": 0.3, "age": 0.4}


CASES = {
    f"{kind}-{sites}-sites-sd-{deviation}": partial(random_sites, kind, sites, deviation)
    for kind in ("linear", "logistic", "poisson")
    for sites in (4, 8)
    for deviation in (0.2, 0.8)
}


def covered(case, sets):
    """By term: the share of intervals that hold the truth, and the bias in standard errors."""
    found = []
    for seed in range(sets):
        study, rows, truth = case(np.random.default_rng(seed))
        unit = "patient" if "patient" in rows else None
        estimated = fit(study, rows.partition_by("site"), unit=unit)[2].coefficients
        keys = "estimate", "ci_low", "ci_high", "std_error"
        found.append([[estimated[term][key] for term in truth] for key in keys])
    (estimates, low, high, errors), true = np.swapaxes(found, 0, 1), [*truth.values()]
    shares = np.mean((low < true) & (true < high), axis=0)
    biases = (estimates.mean(axis=0) - true) / errors.mean(axis=0)
    return dict(zip(truth, zip(shares, biases, strict=True), strict=True))
