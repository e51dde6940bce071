"""Private trees, against scikit-learn's boosting on the pooled rows."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from federation import method_of, recorded
from private_cases import method, outlier, people, silos_of, study, true_metrics, with_patient
from sklearn import metrics
from sklearn.tree import DecisionTreeClassifier

from cosilo.learning.cells.columns import UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.method.sums import Total
from cosilo.learning.model import Model


def held_out(silos):
    return pl.concat([rows.test for rows in silos])


def bent(size, seed):
    """The risk is high at both ends of age, and where age is missing."""
    rng, frame = np.random.default_rng([seed, 2]), people(size, seed)
    lost = rng.random(size) < 0.15
    risk = np.where(lost, 2, abs(frame["age"].to_numpy() - 60) / 5 - 3)
    died = (rng.logistic(size=size) < risk) * 1.0
    return frame.with_columns(age=np.where(lost, np.nan, frame["age"]), died=died)


@pytest.mark.parametrize("more", ["", 'trust = "none"', "[training]\nlearning_rate = 1"])
def test_a_bend_and_a_missing_value_are_learned_within_loose_bounds(more):
    made = method_of(study("trees", 2, more).replace("[0, 110]", "[-1000, 5000]"))
    silos = silos_of(made, 2000, 1000, bent)
    result, test = fit_here(made, silos)[0], held_out(silos)
    train = pl.concat([rows.train for rows in silos])
    pooled = DecisionTreeClassifier(min_samples_leaf=200).fit(train[["age"]], train["died"])
    best = metrics.roc_auc_score(test["died"], pooled.predict_proba(test[["age"]])[:, 1])
    assert true_metrics(made, result.model, test)["auroc"] > best - 0.025 > 0.8
    assert result.outcome.tables["importance"][0]["feature"] == "age"


@pytest.mark.parametrize(
    ("kind", "metric", "least"),
    [
        ("trees", "auroc", 0.74),
        ("trees-regression", "r2", 0.6),
        ("trees-multiclass", "accuracy", 0.9),
    ],
)
def test_the_model_is_an_ordinary_forest_with_the_scores_that_were_stated(kind, metric, least):
    made = method(kind, 4)
    silos = silos_of(made, 1000, 2000)
    result, _ = fit_here(made, silos)
    plain = made.analysis.model_copy(update={"privacy": None})
    stored = Model.from_bytes(Model(plain, result.model).to_bytes())
    true = true_metrics(stored.method, stored.arrays, held_out(silos))
    assert true[metric] > least
    assert result.outcome.metrics[f"test_{metric}"] == pytest.approx(true[metric], abs=0.03)


def test_the_first_splits_do_not_depend_on_the_rows_and_a_restarted_silo_sends_the_same():
    features = '[features]\nage = { grid = [50, 60, 70] }\nward = ["a", "b", "c"]\n'
    made = method_of(study("trees", 0.1, "[training]\nrounds = 4", features))
    silos = silos_of(made, 100)
    fits = [
        [one for one in recorded(made, each)[1] if one.sum.name == "fit"]
        for each in (silos_of(made, 0), silos)
    ]
    assert np.array_equal(fits[0][0].state["splits"], fits[1][0].state["splits"])
    for one in [*fits[1], *reversed(fits[1])]:
        kept, fresh = (
            one.sum.measure(one.state, r) for r in (silos[0], replace(silos[0], memo={}))
        )
        assert kept["gradient"] == pytest.approx(fresh["gradient"])


def test_one_patient_fills_the_bound_and_crafted_bins_do_not_single_them_out():
    made = method("trees", 4, "[training]\nrounds = 1")
    silos = silos_of(made, 300)
    (one,) = [one for one in recorded(made, silos)[1] if one.sum.name == "fit"]
    state = one.state | {"baseline": np.array([30.0])}
    for crafted in ({}, {"edges": state["edges"][::-1]}, {"edge_counts": np.array([1, 1, 0])}):
        tables = replace(silos[0], memo={}), with_patient(silos[0], outlier(made), "train")
        before, after = (one.sum.measure(state | crafted, rows)["gradient"] for rows in tables)
        assert np.linalg.norm(after - before) == pytest.approx(1)


def test_a_leaf_of_a_few_patients_says_nothing_of_them():
    made = method("trees", 10, "[training]\nrounds = 1", min_cell=10)
    silos = silos_of(made, 300)
    (one,) = [one for one in recorded(made, silos)[1] if one.sum.name == "fit"]
    (noise,), values = one.sum.noises(one.state).values(), []
    for error in (-0.5, 0.5):  # two patients, who both died or both lived, beside 900 others
        sums = np.zeros(one.total["gradient"].shape)
        sums[:, 0], sums[:, 1] = (2 * error, 2 * 0.825), (-2 * error, 900 * 0.825)
        total = Total({"gradient": sums / made._fit.unit / noise.read(np.ones(1))}, 3)
        values.append(made._fit.advance(one.state, total, 0)["values"][0])
    assert values[0] == pytest.approx(values[1])


def test_a_warm_start_adds_trees_and_a_patient_counts_once():
    made = method("trees", 8, "[training]\nrounds = 3")
    visits = pl.col(UNIT) // 4
    silos = [replace(rows, train=rows.train.with_columns(visits)) for rows in silos_of(made, 800)]
    first = fit_here(made, silos)[0]
    second = fit_here(made, silos, first.model)[0].model
    assert first.outcome.rows == pytest.approx(600, abs=25)
    assert len(second["sizes"]) == 48
    assert np.array_equal(second["values"][: len(first.model["values"])], first.model["values"])


@pytest.mark.parametrize("kind", ["trees", "trees-regression", "trees-multiclass"])
def test_no_rows_and_little_epsilon_still_give_a_finite_forest(kind):
    made = method(kind, 0.01, "[training]\nrounds = 4")
    assert np.isfinite(fit_here(made, silos_of(made, 0))[0].model["values"]).all()
