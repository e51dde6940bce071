"""Simulated studies with known coefficients. Each gives its study, its rows and the truth."""

from functools import partial

import numpy as np
import polars as pl
from federation import fit
from scipy.special import expit

from cosilo.learning.features.design import spline_terms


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


def masked(values, risk, rng):
    """About a third are missing at random, more often where `risk` is high."""
    lost = rng.random(len(values)) < expit(0.8 * (risk - risk.mean()) / risk.std() - 0.8)
    return pl.Series(values).scatter(np.flatnonzero(lost), None)


IMPUTED = {
    "age": '{ missing = "impute" }',
    "smoker": '{ missing = "impute" }',
    "stage": '{ levels = ["i", "ii", "iii"], missing = "impute" }',
}


def confounded(kind, missing, rng, rows=600, repeats=1, more=""):
    """Three confounders of `treated`, of which those named are missing, by its outcome too.

    With `repeats`, a patient has so many rows, and lacks a value in all or none.
    """
    age, other = rng.normal(size=(2, rows))
    smoker = 1.0 * (rng.random(rows) < expit(0.6 * age - 0.5))
    stage = np.digitize(0.7 * age + rng.logistic(size=rows), [-0.3, 1.2])
    treated = 1.0 * (rng.random(rows) < expit(0.6 * age + 0.5 * smoker + 0.4 * stage - 0.5))
    truth = {"treated": 0.4, "age": 0.5, "smoker": 0.4, "stage=ii": 0.3, "stage=iii": 0.7}
    eta = np.array([treated, age, smoker, stage == 1, stage == 2]).T @ [*truth.values()] - 1
    patient = np.repeat(np.arange(rows), repeats)
    outcome, lines = outcome_of(kind, (eta + 0.3 * other)[patient], rng)
    risk = treated + 2 * np.tanh(np.bincount(patient, outcome["y"]) / repeats)
    stage = np.array(["i", "ii", "iii"])[stage]
    own = {"treated": treated, "age": 60 + age, "smoker": smoker, "stage": stage, "other": other}
    own |= {name: masked(own[name], risk, rng) for name in missing}
    frame = pl.DataFrame(own | {"site": np.arange(rows) % 3, "id": range(rows)})[patient]
    frame = frame.with_columns(**outcome).rename({"id": "patient"} if repeats > 1 else {})
    features = "\n".join(f"{name} = {feature}" for name, feature in IMPUTED.items())
    study = f"""[features]\ntreated = "number"\nother = "number"\n{features}
        [model]\nkind = "{kind}"\n{lines}\n{more}"""
    return study, frame, truth


def bent(kind, rng, rows=1000):
    """An incomplete `age` has a U-shaped effect, and an incomplete `dose` works if treated."""
    (age, dose), treated = rng.normal(size=(2, rows)), rng.integers(0, 2, rows)
    truth = {"age": -0.7, "age'": 0.9, "treated": 0.3, "dose": 0.1, "treated:dose": 0.6}
    terms = [age, *spline_terms(age, [-1.3, 0, 1.3]), treated, dose, treated * dose]
    outcome, lines = outcome_of(kind, np.transpose(terms) @ [*truth.values()] - 0.8, rng)
    own = {name: masked(x, treated, rng) for name, x in {"age": age, "dose": dose}.items()}
    study = f"""features.age = {{ knots = [-1.3, 0, 1.3], missing = "impute" }}
        features.dose.missing = "impute"\nfeatures.treated = "number"
        [model]\nkind = "{kind}"\ninteractions = ["treated:dose"]\n{lines}"""
    frame = pl.DataFrame(own | outcome | {"treated": treated, "site": np.arange(rows) % 3})
    return study, frame, truth


KINDS = "linear", "logistic", "poisson", "cox"
CASES = {
    "numbers": partial(confounded, "logistic", ["age"]),
    "levels": partial(confounded, "logistic", ["stage"]),
    **{kind: partial(confounded, kind, [*IMPUTED]) for kind in KINDS},
    **{f"bent-{kind}": partial(bent, kind) for kind in KINDS[:2]},
    "repeated": partial(confounded, "linear", ["age", "smoker"], rows=200, repeats=4),
} | {
    f"{kind}-{sites}-sites-sd-{deviation}": partial(random_sites, kind, sites, deviation)
    for kind in KINDS[:3]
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
