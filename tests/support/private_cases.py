"""Made-up rows and studies for every private kind."""

from dataclasses import replace

import numpy as np
import polars as pl
from federation import method_of, typed
from sklearn import metrics

from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.method.rows import Rows

FEATURES = '[features]\nage = "number"\nsmoker = "number"\nward = ["a", "b", "c"]\n'
BOUNDS = "{ age = [0, 110], smoker = [0, 1], cost = [-50, 150], visits = [0, 60], days = [1, 400] }"
MODELS = {
    "logistic": 'kind = "logistic"\ntarget = "died"',
    "linear": 'kind = "linear"\ntarget = "cost"',
    "poisson": 'kind = "poisson"\ntarget = "visits"\nexposure = "days"',
    "describe": 'kind = "describe"\nby = "ward"',
    "mlp": 'kind = "mlp"\ntarget = "died"\nhidden = [8]',
    "mlp-regression": 'kind = "mlp"\ntarget = "cost"\ntask = "regression"\nhidden = [8]',
    "mlp-multiclass": 'kind = "mlp"\ntarget = "band"\nclasses = ["x", "y", "z"]\nhidden = [8]',
    "trees": 'kind = "trees"\ntarget = "died"',
    "trees-regression": 'kind = "trees"\ntarget = "cost"\ntask = "regression"',
    "trees-multiclass": 'kind = "trees"\ntarget = "band"\nclasses = ["x", "y", "z"]',
}


def study(kind, epsilon=1.0, more="", features=FEATURES):
    privacy = f"[privacy]\nepsilon = {epsilon}\ndelta = 1e-5\nbounds = {BOUNDS}\n"
    return f"{features}[model]\n{MODELS.get(kind, kind)}\n{privacy}{more}"


def people(size, seed):
    rng = np.random.default_rng(seed)
    age, smoker = rng.normal(60, 12, size).clip(0, 110), rng.random(size) < 0.3
    ward, days = rng.choice(["a", "b", "c"], size, p=[0.5, 0.3, 0.2]), rng.uniform(30, 365, size)
    risk = (age - 60) / 12 + smoker - 0.5 * (ward == "b")
    return pl.DataFrame(
        {
            "age": age,
            "smoker": smoker.astype(float),
            "ward": ward,
            "days": days,
            "died": (rng.logistic(size=size) < risk - 1).astype(float),
            "cost": 40 + 10 * risk + rng.normal(0, 8, size),
            "visits": rng.poisson(days * np.exp(0.3 * risk - 4)).astype(float),
            "band": np.array(["x", "y", "z"])[np.digitize(risk, [-0.5, 0.7])],
        }
    )


def numbered(frame, first):
    return frame.with_columns(pl.col(ROW, UNIT) + first)


def silos_of(method, size, held_out=0, source=people):
    frames = [typed(method, source(size + held_out, i)) for i in range(method.agreed.silos)]
    return [Rows(f"silo{i}", frame[:size], frame[size:]) for i, frame in enumerate(frames)]


def outlier(method, copies=30):
    """One patient with many rows, far outside the bounds and against the trend."""
    row = {"age": 1e9, "smoker": 1.0, "ward": "c", "days": 400.0, "died": 0.0, "cost": -1e9}
    rows = typed(method, pl.DataFrame([row | {"visits": 0.0, "band": "x"}] * copies))
    return numbered(rows, 10**6).with_columns(pl.lit(10**6, rows[UNIT].dtype).alias(UNIT))


def with_patient(rows, patient, *splits):
    grown = {split: pl.concat([getattr(rows, split), patient]) for split in splits}
    if rows.champion is not None and "test" in splits:
        grown["champion"] = grown["test"]
    return replace(rows, memo={}, **grown)


def method(kind, epsilon=1.0, more="", **terms):
    return method_of(study(kind, epsilon, more), **terms)


def true_metrics(made, model, frame):
    """By scikit-learn, from the model's predictions."""
    predicted, actual = made.predict(model, frame), frame[made.target].to_numpy()
    first = predicted["prediction"].to_numpy()
    if made.task == "binary":
        return {
            "auroc": metrics.roc_auc_score(actual, first),
            "accuracy": metrics.accuracy_score(actual, first > 0.5),
            "loss": metrics.log_loss(actual, first, labels=[0, 1]),
        }
    if made.task == "multiclass":
        chances = predicted.drop("prediction").to_numpy()
        return {
            "accuracy": metrics.accuracy_score(actual, chances.argmax(axis=1)),
            "loss": metrics.log_loss(actual, chances),
        }
    found = {
        "loss": metrics.mean_squared_error(actual, first),
        "rmse": metrics.root_mean_squared_error(actual, first),
        "mae": metrics.mean_absolute_error(actual, first),
        "r2": metrics.r2_score(actual, first),
    }
    if made.task == "poisson":
        deviance = metrics.mean_poisson_deviance(actual, first)
        found |= {"deviance": deviance, "loss": deviance / 2}
    return found


def skewed(size, seed):
    """Costs and visits with long tails, a rare death and a rare band."""
    rng, frame = np.random.default_rng([seed, 1]), people(size, seed)
    risk = (frame["age"].to_numpy() - 60) / 24 + frame["smoker"].to_numpy() / 2
    bands = np.column_stack([0 * risk, risk, 2 * risk - 4]) + rng.gumbel(size=(size, 3))
    return frame.with_columns(
        cost=np.exp(4 + risk + 1.3 * rng.normal(size=size)).clip(0, 50_000),
        visits=rng.poisson(frame["days"] / 200 * np.exp(risk) * rng.gamma(0.3, 3, size)) * 1.0,
        died=(rng.logistic(size=size) < 2 * risk - 5) * 1.0,
        band=np.array(["x", "y", "z"])[bands.argmax(axis=1)],
    )


def skewed_method(kind, epsilon, more="", most=50_000, **given):
    toml = study(kind, epsilon, more, **given).replace("[-50, 150]", f"[0, {most}]")
    return method_of(toml.replace("[0, 60]", "[0, 500]"))
