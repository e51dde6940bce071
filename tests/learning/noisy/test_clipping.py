"""Clipping must not show in what a private model predicts."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from private_cases import method, silos_of, skewed, skewed_method

from cosilo.learning.driver import fit_here


def predictions(made, runs):
    """For the training rows, as a mean over runs, and those rows."""
    silos = silos_of(made, 1500, source=skewed)
    frame = pl.concat([rows.train for rows in silos])
    models = (fit_here(made, silos)[0].model for _ in range(runs))
    return np.mean([made.predict(model, frame)[:, -1] for model in models], axis=0), frame


@pytest.mark.parametrize(
    ("kind", "most"),
    [("linear", 50_000), ("linear", 500), ("poisson", 50_000), ("mlp-regression", 50_000)],
)
def test_a_skewed_target_keeps_its_mean_and_its_slope(kind, most):
    made = skewed_method(kind, 4, most=most)
    predicted, frame = predictions(made, 4)
    actual, ages = frame[made.target].to_numpy(), sm.add_constant(frame["age"].to_numpy())
    assert predicted.mean() == pytest.approx(actual.mean(), rel=0.06)
    slope, true = (sm.OLS(values, ages).fit().params[1] for values in (predicted, actual))
    assert slope == pytest.approx(true, rel=0.2)


@pytest.mark.parametrize("kind", ["logistic", "mlp", "mlp-multiclass"])
@pytest.mark.parametrize("more", ["", "clip = 0.5"])
def test_a_rare_class_keeps_its_rate(kind, more):
    made = skewed_method(kind, 4, more)
    predicted, frame = predictions(made, 4)
    rate = (frame[made.target] == frame[made.target].max()).mean()
    assert rate < 0.02
    assert predicted.mean() == pytest.approx(rate, rel=0.12)


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_feature_counts_as_its_bound_in_prediction_as_it_did_in_training(kind):
    made = method(kind, 4)
    silos = silos_of(made, 300)
    model = fit_here(made, silos)[0].model
    at, beyond = (silos[0].train[:1].with_columns(age=age) for age in (110.0, 999.0))
    assert made.predict(model, beyond).equals(made.predict(model, at))
    earlier = {name: array for name, array in model.items() if name != "bounded"}
    assert not made.predict(earlier, beyond).equals(made.predict(earlier, at))
