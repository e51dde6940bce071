"""A private run's scores, against scikit-learn's from the model's own predictions."""

import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from federation import method_of
from private_cases import method, people, silos_of, skewed, skewed_method, study, true_metrics
from sklearn import metrics

from cosilo.learning.driver import fit_here
from cosilo.learning.evaluation.scores import gain
from cosilo.learning.method.interface import method_for
from cosilo.learning.noisy import auroc
from cosilo.learning.noisy.intervals import rounded_up


def rescored(made, model, silos, runs=20):
    """Runs that end in this model, and score it with fresh noise."""

    def finished(*_):
        yield from ()
        return model

    assert made.listed
    made._fit.run, made._calibration = finished, []
    return [fit_here(made, silos)[0] for _ in range(runs)]


def scored_again(made, silos, runs=20):
    """One model's true scores, and outcomes that score it with fresh noise each time."""
    model = fit_here(made, silos)[0].model
    true = true_metrics(made, model, pl.concat([rows.test for rows in silos]))
    if "accuracy" in true:
        chosen = [made.metrics(made.score(model, rows.test))["accuracy"] for rows in silos]
        true["accuracy_silo_mean"] = np.mean(chosen)
    return true, [fit.outcome for fit in rescored(made, model, silos, runs)]


def assert_covered(true, outcomes):
    for name, value in true.items():
        rows = [r for o in outcomes for r in o.tables["noise"] if r["metric"] == f"test_{name}"]
        assert sum(row["ci_low"] <= value <= row["ci_high"] for row in rows) >= 17, name
    for outcome in outcomes:
        margins = dict(re.findall(r"(\w+) ±([\d.]*\d)", " ".join(outcome.notes)))
        assert [row["metric"] for row in outcome.tables["noise"]] == list(outcome.metrics)
        for row in outcome.tables["noise"]:
            margin, value = float(margins[row["metric"][5:]]), outcome.metrics[row["metric"]]
            assert value - margin <= row["ci_low"] <= value <= row["ci_high"] <= value + margin


@pytest.mark.parametrize(
    "kind", ["linear", "poisson", "logistic", "mlp-regression", "mlp-multiclass"]
)
def test_intervals_cover_the_scores_of_long_tails_and_rare_classes(kind):
    made = skewed_method(kind, 4)
    assert_covered(*scored_again(made, silos_of(made, 1000, 600, skewed)))


@pytest.mark.parametrize(("column", "value"), [("cost", 150.0), ("age", 1e6)])
def test_intervals_allow_for_one_patient_far_from_the_rest(column, value):
    made, far = method("linear", 4), pl.when(pl.int_range(pl.len()) == 0).then(value)
    silos = silos_of(made, 1000, 300)
    silos[0] = replace(
        silos[0], test=silos[0].test.with_columns(far.otherwise(column).alias(column))
    )
    assert_covered(*scored_again(made, silos))


def test_targets_outside_their_bounds_are_scored_in_full():
    made = skewed_method("linear", 4, most=300)
    true, outcomes = scored_again(made, silos_of(made, 1000, 2000, skewed))
    assert_covered(true, outcomes)
    assert all("outside its bounds" in " ".join(outcome.notes) for outcome in outcomes)


def test_a_small_silo_unlike_the_others_stays_within_the_interval():
    made, wrong = method("logistic", 2), 1 - pl.col("died")
    silos = silos_of(made, 1000, 1000)
    silos[0] = replace(silos[0], test=silos[0].test[:20].with_columns(died=wrong))
    assert_covered(*scored_again(made, silos))


@pytest.mark.parametrize(
    ("model", "features"),
    [("\nridge = 100", 'age = "number"'), ("", 'smoker = "number"'), ("", 'age = "number"')],
)
def test_auroc_loses_nothing_to_its_bins(model, features):
    kind = f'kind = "logistic"\ntarget = "died"{model}'
    made = method_of(study(kind, 8, features=f"[features]\n{features}\n"))
    true, outcomes = scored_again(made, silos_of(made, 500, 3000))
    assert_covered(true, outcomes)
    found = np.mean([outcome.metrics["test_auroc"] for outcome in outcomes])
    assert found == pytest.approx(true["auroc"], abs=0.002)


def test_intervals_are_short_where_the_bounds_are_near():
    made = method("linear", 4)
    true, outcomes = scored_again(made, silos_of(made, 500, 3000), 5)
    for row in (r for o in outcomes for r in o.tables["noise"] if r["metric"] == "test_rmse"):
        assert 0.97 * true["rmse"] < row["ci_low"] < row["ci_high"] < 1.2 * true["rmse"]


@pytest.mark.parametrize(
    ("kind", "metric", "source", "slack"),
    [
        ("linear", "rmse", skewed, 0.3),
        ("linear", "r2", people, 0.1),
        ("linear", "mae", people, 0.05),
        ("poisson", "loss", people, 0.1),
        ("logistic", "loss", people, 0.05),
        ("logistic", "accuracy", people, 0.02),
        ("logistic", "accuracy_silo_mean", people, 0.05),
    ],
)
def test_the_better_model_beats_the_champion_on_any_metric(kind, metric, source, slack):
    make = skewed_method if source is skewed else method
    made, champion = (make(kind, 4, f'[training]\nmetric = "{metric}"') for _ in range(2))
    silos = [replace(rows, champion=rows.test) for rows in silos_of(made, 1000, 3000, source)]
    blind = [
        replace(rows, train=rows.train.with_columns(pl.col("age").reverse())) for rows in silos
    ]
    made.champion = champion, fit_here(champion, blind)[0].model
    result, frame = fit_here(made, silos)[0], pl.concat([rows.test for rows in silos])
    name = metric.removesuffix("_silo_mean")
    true = [true_metrics(*model, frame)[name] for model in ((made, result.model), made.champion)]
    assert result.compared == pytest.approx(true, rel=slack, abs=slack / 2)
    assert np.diff(result.compared) == pytest.approx(np.diff(true), rel=0.6)
    assert 0 < result.margin < abs(np.diff(result.compared))


@pytest.mark.parametrize(
    ("margin", "shown"), [(1234.0, "1300"), (0.0101, "0.011"), (3.21e-7, "0.00000033"), (0.0, "0")]
)
def test_a_margin_is_rounded_up_and_has_no_exponent(margin, shown):
    assert rounded_up(margin) == shown


@pytest.mark.parametrize("positives", [10, 25, 40, 80])
def test_an_auroc_that_noise_hides_never_reads_as_perfect(positives):
    rng, shares = np.random.default_rng(0), np.array([[8, 5, 4, 2, 1], [2, 2, 4, 5, 7]]) / 20
    counts = shares * [[800], [positives]]
    bins, labels = np.tile(np.arange(5), 2), np.repeat([0, 1], 5)
    true = metrics.roc_auc_score(labels, bins, sample_weight=counts.ravel())
    found = [auroc.area(np.arange(6.0), rng.normal(counts, 6), 6) for _ in range(200)]
    assert np.quantile([each.value for each in found], 0.95) < 0.93
    assert max(each.value for each in found) < 0.98
    assert sum(low <= true <= high for _, low, high in found) >= 190


@pytest.mark.parametrize(("kind", "metric"), [("logistic", "auroc"), ("linear", "rmse")])
def test_noise_seldom_gives_a_slightly_worse_model_the_lead_that_it_needs(kind, metric):
    champion = method(kind, 2, f'[training]\nmetric = "{metric}"')
    made = method_for(champion.analysis, champion.agreed)
    silos = [replace(rows, champion=rows.test) for rows in silos_of(made, 300, 300)]
    better = fit_here(champion, silos)[0].model
    worse = better | {"weights": better["weights"] * [1, 1, 0.3, 1, 1]}
    test = pl.concat(rows.test for rows in silos)
    assert gain(metric, *(true_metrics(made, m, test)[metric] for m in (worse, better))) < 0
    made.champion = champion, better
    fits = rescored(made, worse, silos)
    assert sum(gain(metric, *fit.compared) >= fit.margin for fit in fits) <= 2
