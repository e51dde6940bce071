"""Generated patients, and comparing a federated fit with one on the pooled rows."""

import numpy as np
import pandas as pd
import pytest

FEATURES = 'features = { age = "number", dose = "number", arm = ["a", "b", "c"] }\n'
NAMES = ["Intercept", "age", "dose", "arm=b", "arm=c"]


def patients(rows=900, seed=0):
    """Three sites of unlike size and age, with an outcome for each kind of model."""
    rng = np.random.default_rng(seed)
    site = rng.choice(3, rows, p=[0.6, 0.3, 0.1])
    age = rng.normal(50 + 8 * site, 9)
    dose = age / 20 + rng.normal(0, 0.3, rows)
    arm = rng.choice(["a", "b", "c"], rows)
    eta = 0.04 * (age - 55) - 0.5 * (dose - 2.7) + 0.7 * (arm == "b")
    years = rng.uniform(0.5, 3, rows)
    death, end = rng.exponential(np.exp(-eta) * (1 + site)), rng.exponential(2, rows)
    columns = {
        "site": site,
        "patient": 1000 * site + rng.integers(0, 60, rows),
        "age": age,
        "dose": dose,
        "arm": arm,
        "years": years,
        "log_years": np.log(years),
        "linear": 1e5 * (3 + eta + rng.normal(size=rows)),
        "logistic": (rng.logistic(eta) > 0).astype(float),
        "poisson": rng.poisson(years * np.exp(eta)).astype(float),
        "time": np.minimum(death, end),
        "month": np.ceil(12 * np.minimum(death, end)),
        "event": (death < end).astype(float),
    }
    return pd.DataFrame(columns)


def sites(data):
    return [rows.to_dict("list") for _, rows in data.groupby("site")]


def terms(data):
    columns = [np.ones(len(data)), data.age, data.dose, data.arm == "b", data.arm == "c"]
    return pd.DataFrame(dict(zip(NAMES, columns, strict=True))).astype(float)


def column(outcome, key="estimate"):
    return np.array([row[key] for row in outcome.coefficients.values()])


def assert_exact(outcome, estimates, errors):
    assert np.abs((column(outcome) - np.asarray(estimates)) / np.asarray(errors)).max() < 1e-6
    assert column(outcome, "std_error") == pytest.approx(np.asarray(errors), rel=1e-6, abs=0)
