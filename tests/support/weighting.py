"""A study of the method in docs/weighted.py, and its answer from statsmodels."""

import numpy as np
import polars as pl
import statsmodels.api as sm

STUDY = """name = "weighted"
table = "patients"
[features]
age = "number"
arm = ["a", "b", "c"]
[model]
kind = "custom"
package = "weighted:Weighted"
settings = { treatment = "treated", observed = "seen", target = "y" }
"""


def people(seed, size=400):
    rng = np.random.default_rng(seed)
    age, arm = rng.normal(60 + seed, 10, size).round(1), rng.choice(["a", "b", "c"], size)
    treated = rng.logistic(0.06 * (age - 60) - 0.5 * (arm == "b")) > 0
    seen = rng.logistic(1.5 - 0.04 * (age - 60) + 0.6 * treated) > 0
    y = np.where(seen, (0.3 * age + 2 * treated + rng.normal(size=size)).round(3), np.nan)
    columns = {"age": age, "arm": arm, "treated": 1 * treated, "seen": 1 * seen, "y": y}
    return pl.DataFrame(columns).fill_nan(None)


def effect(frames):
    rows = pl.concat(frames).to_pandas()
    x = np.column_stack([np.ones(len(rows)), rows.age, rows.arm == "b", rows.arm == "c"])
    p = sm.Logit(rows.treated, x).fit(disp=0, tol=1e-12).predict()
    q = sm.Logit(rows.seen, np.column_stack([x, rows.treated])).fit(disp=0, tol=1e-12).predict()
    weights, seen = 1 / np.where(rows.treated, p, 1 - p) / q, rows[rows.seen == 1]
    return sm.WLS(seen.y, sm.add_constant(seen.treated), weights[seen.index]).fit().params.treated
