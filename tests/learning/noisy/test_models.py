from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from federation import method_of, sums_of
from private_cases import FEATURES, method, people, silos_of, study, true_metrics

from cosilo.core.errors import CosiloError
from cosilo.learning.cells.columns import UNIT
from cosilo.learning.driver import fit_here
from cosilo.learning.model import Model


def fitted(made, silos, start=None):
    result, _ = fit_here(made, silos, start or {})
    return result.model, result.outcome


def pooled_fit(kind, size):
    table = pl.concat([people(size, i) for i in range(3)]).to_pandas()
    terms = "~ age + smoker + ward"
    if kind == "poisson":
        return smf.poisson(f"visits {terms}", table, exposure=table["days"]).fit(disp=0)
    if kind == "logistic":
        return smf.logit(f"died {terms}", table).fit(disp=0)
    return smf.ols(f"cost {terms}", table).fit()


@pytest.mark.parametrize("kind", ["linear", "logistic", "poisson"])
@pytest.mark.parametrize(("stated", "standard_errors"), [(200, 0.5), (2, 3)])
def test_coefficients_come_near_those_of_statsmodels(kind, stated, standard_errors):
    made, pooled = method(kind, stated), pooled_fit(kind, 3000)
    _, outcome = fitted(made, silos_of(made, 3000))
    assert outcome.rows == pytest.approx(9000, rel=0.02)
    for name, found in outcome.coefficients.items():
        theirs = name.replace("=", "[T.") + "]" * ("=" in name)
        assert "std_error" not in found
        assert abs(found["estimate"] - pooled.params[theirs]) < standard_errors * pooled.bse[theirs]


@pytest.mark.parametrize(
    ("kind", "metric", "least"),
    [
        ("logistic", "auroc", 0.74),
        ("linear", "r2", 0.62),
        ("poisson", "r2", 0.5),
        ("mlp", "auroc", 0.74),
        ("mlp-regression", "r2", 0.6),
        ("mlp-multiclass", "accuracy", 0.9),
    ],
)
def test_models_learn_and_their_noisy_metrics_are_near_the_true_ones(kind, metric, least):
    made = method(kind, 4)
    silos = silos_of(made, 1000, 3000)
    model, outcome = fitted(made, silos)
    stored = Model.from_bytes(Model(made.analysis, model).to_bytes())
    true = true_metrics(stored.method, stored.arrays, pl.concat([rows.test for rows in silos]))
    assert true[metric] > least
    for name, value in true.items():
        assert outcome.metrics[f"test_{name}"] == pytest.approx(value, rel=0.05)


def test_the_mean_over_silos_weights_a_small_silo_like_a_large_one():
    made = method("logistic", 8)
    silos = silos_of(made, 500, 3000)
    contrary = silos[0].test[:400].with_columns(died=1 - pl.col("died"))
    silos[0] = replace(silos[0], test=contrary)
    model, outcome = fitted(made, silos)
    true = np.mean([true_metrics(made, model, rows.test)["accuracy"] for rows in silos])
    assert outcome.metrics["test_accuracy_silo_mean"] == pytest.approx(true, abs=0.02)
    assert outcome.metrics["test_accuracy"] > true + 0.08


def test_with_nothing_held_out_the_training_rows_are_scored():
    made = method("logistic")
    silos = silos_of(made, 3000)
    model, outcome = fitted(made, silos)
    true = true_metrics(made, model, pl.concat([rows.train for rows in silos]))
    assert all(name.startswith("train_") for name in outcome.metrics)
    assert outcome.metrics["train_auroc"] == pytest.approx(true["auroc"], abs=0.04)


def test_a_patient_with_many_rows_counts_once():
    made = method("logistic", 8)
    visits = pl.col(UNIT) // 10
    silos = [replace(rows, train=rows.train.with_columns(visits)) for rows in silos_of(made, 2000)]
    assert fitted(made, silos)[1].rows == pytest.approx(600, abs=25)


def test_a_better_model_beats_the_champion_on_the_same_rows():
    champion = method_of(study("logistic", 4, features='[features]\nsmoker = "number"\n'))
    made, theirs = method("logistic", 4), silos_of(champion, 1000, 1500)
    made.champion = champion, fitted(champion, theirs)[0]
    pairs = zip(silos_of(made, 1000, 1500), theirs, strict=True)
    silos = [replace(rows, champion=other.test[:1000].reverse()) for rows, other in pairs]
    result, _ = fit_here(made, silos)
    shared = pl.concat([rows.test[:1000] for rows in silos])
    true = [
        true_metrics(*model, shared)["auroc"] for model in ((made, result.model), made.champion)
    ]
    assert result.compared == pytest.approx(true, abs=0.025)


@pytest.mark.parametrize("kind", ["linear", "mlp-regression"])
def test_a_warm_start_goes_on_from_the_model(kind):
    made = method(kind)
    silos = silos_of(made, 500)
    model, _ = fitted(made, silos)
    first = next(one.state for one in sums_of(made, silos, model) if one.sum.per_round)
    old, new = (made.predict(arrays, silos[0].train).to_numpy() for arrays in (model, first))
    assert new == pytest.approx(old)


def test_missing_values_are_imputed_near_the_mean_and_commonest_level():
    features = '[features]\nage = { missing = "impute" }\n'
    features += 'ward = { levels = ["c", "a", "b"], missing = "impute" }\n'
    made = method_of(study("logistic", 2, features=features))
    holes = pl.when(pl.col(UNIT) % 4 > 0).then(pl.col("age", "ward"))
    silos = [replace(rows, train=rows.train.with_columns(holes)) for rows in silos_of(made, 2000)]
    assert fitted(made, silos)[0]["fill"] == pytest.approx([60, 1], rel=0.03)


@pytest.mark.parametrize("kind", ["logistic", "linear", "poisson", "mlp"])
def test_no_rows_and_little_epsilon_still_give_finite_figures(kind):
    made = method(kind, 0.01)
    model, outcome = fitted(made, silos_of(made, 0))
    assert np.isfinite([*model["weights"], *outcome.metrics.values()]).all()


def test_fedavg_may_be_named_and_rounds_are_kept():
    made = method("logistic", more='[training]\nstrategy = "fedavg"\nrounds = 7')
    (fit,) = [sum for sum in made.sums() if sum.per_round]
    assert fit.times == 7 * fit.per_round


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        (study("logistic", features=f'{FEATURES}bmi = "number"\n'), "no bounds for 'bmi'"),
        (study('kind = "linear"\ntarget = "costs"'), "'costs' .did you mean 'cost'"),
        (study("logistic", more='[training]\nstrategy = "newton"'), "no differentially private"),
        (study("mlp", more="[training]\nlocal_epochs = 3"), "local_epochs has no use"),
        (study("logistic", more='[training]\nmetric = "rmse"'), "gives no 'rmse'"),
        (study("logistic", more='protect = "silo"'), "protects each patient"),
        (study('kind = "linear"\ntarget = "cost"\nrobust = true'), "robust"),
        (study('kind = "trees"\ntarget = "died"\nmin_leaf = 5'), "min_leaf has no use"),
        (study('kind = "trees"\ntarget = "died"\npruning = 0'), "pruning has no use"),
        (study("trees", more="[training]\nrounds = 20000"), "lower rounds or leaves"),
        (study("trees", more="clip = 1"), "remove .privacy. clip"),
        (study("trees", more="[training]\npatience = 3"), "patience has no use"),
        (study('kind = "cox"\ntime = "days"\nevent = "died"'), "no differentially private form"),
    ],
)
def test_what_has_no_private_form_is_refused(toml, message):
    with pytest.raises(CosiloError, match=message):
        method_of(toml)


def test_bounds_must_be_in_order():
    with pytest.raises(ValueError, match="bounds of 'age'"):
        method_of(study("logistic").replace("[0, 110]", "[110, 0]"))


def test_a_close_linear_fit_gets_less_noise():
    made = method("linear")
    line = (20 + 0.5 * pl.col("age") + pl.col("cost") / 1e4).alias("cost")
    silos = [replace(rows, train=rows.train.with_columns(line)) for rows in silos_of(made, 2000)]
    assert fitted(made, silos)[1].coefficients["age"]["estimate"] == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(("patients", "is_zero"), [(1, True), (2, True), (60, False)])
def test_a_level_of_one_or_two_patients_gets_no_coefficient(patients, is_zero):
    made = method("linear", 10)
    silos = [
        replace(r, train=r.train.with_columns(pl.col("ward") % 2)) for r in silos_of(made, 500)
    ]
    ward = pl.when(pl.int_range(pl.len()) < patients).then(2).otherwise("ward").alias("ward")
    silos[0] = replace(silos[0], train=silos[0].train.with_columns(ward))
    _, outcome = fitted(made, silos)
    assert (outcome.coefficients["ward=c"]["estimate"] == 0) == is_zero
    assert ("ward=c" in " ".join(outcome.notes)) == is_zero
