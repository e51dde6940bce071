"""AUROC from counts against scikit-learn's, and the steps of the published curves."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from federation import fit, method_of, recorded, rows_of, typed
from sklearn.metrics import roc_auc_score

from cosilo.core.arrays import under
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.evaluation.exact import metrics_here

STUDY = '[features]\nx = "number"\n[model]\nkind = "{}"\ntarget = "y"\n[training]\n{}'
# The score is x itself.
STATED = STUDY.format(
    "logistic", 'strategy = "fedavg"\nrounds = 1\nlearning_rate = 1e-300'
).replace("[training]", "standardize = false\ninitial = { x = 1.0, Intercept = 0.0 }\n[training]")


def patients(size, rate=0.3, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(size) < rate * size
    return pl.DataFrame({"x": rng.normal(size=size) + y, "y": y})


def dealt(frame):
    return [frame[i::3] for i in range(3)]


def area(method, model, frame):
    return roc_auc_score(frame["y"], method.predict(model, typed(method, frame))["prediction"])


@pytest.mark.parametrize(
    "scores",
    [
        lambda x: x,
        lambda x: -3 + 1e-9 * x,
        lambda x: -1 + 1e-6 * (x > 0),
        lambda x: x.round(),
        lambda x: np.arange(len(x)) % 200 / 20 + 1e-6 * x,
        lambda x: 500 + x,
        lambda x: -1e7 * np.exp(x),
    ],
    ids=["plain", "close", "one weak term", "few", "clusters", "far", "skewed and far"],
)
@pytest.mark.parametrize(("size", "rate"), [(60, 0.3), (6000, 0.002), (6000, 0.4)])
def test_auroc_is_scikit_learns_wherever_the_scores_lie(scores, size, rate):
    frame, method = patients(size, rate), method_of(STATED)
    frame = frame.with_columns(x=scores(frame["x"].to_numpy()))
    found = metrics_here(method, {"weights": np.array([0.0, 1.0])}, typed(method, frame))
    assert found["auroc"] == pytest.approx(roc_auc_score(frame["y"], frame["x"]), abs=5e-4)


@pytest.mark.parametrize("kind", ["logistic", "trees", "mlp"])
def test_both_splits_and_the_champion_get_scikit_learns_auroc(kind):
    rows = np.arange(6000)
    weak = pl.DataFrame({"x": (rows < 1530) | (rows >= 4500), "y": rows < 3000})
    champion, old, outcome = fit(STUDY.format("logistic", ""), dealt(weak))
    assert outcome.metrics["train_auroc"] == pytest.approx(0.505)
    train, test = patients(900, 0.02), patients(600, 0.01, seed=1)
    method = method_of(STUDY.format(kind, "rounds = 12"))
    method.champion = champion, old.model
    silos = [replace(s, champion=s.test) for s in rows_of(method, dealt(train), dealt(test))]
    result, _ = fit_here(method, silos)
    expected = [area(method, result.model, frame) for frame in (train, test, test)]
    metrics = result.outcome.metrics
    found = metrics["train_auroc"], metrics["test_auroc"], *result.compared
    assert found == pytest.approx([*expected, area(champion, old.model, test)], abs=5e-4)


@pytest.mark.parametrize(
    ("kind", "training"), [("logistic", 'strategy = "fedavg"'), ("trees", ""), ("mlp", "")]
)
def test_early_rounds_have_the_auroc_of_the_model_that_they_start_from(kind, training):
    method, frame = method_of(STUDY.format(kind, f"rounds = 5\n{training}")), patients(3000, 0.05)
    _, sums = recorded(method, rows_of(method, dealt(frame)))
    for made in (made for made in sums if made.sum.per_round and "train.counts" in made.total):
        found = method.metrics(under("train", made.total))["auroc"]
        assert found == pytest.approx(area(method, made.state, frame), abs=1e-3)


@pytest.mark.parametrize(
    ("size", "rate", "visits"), [(400, 0.2, 1), (6000, 0.004, 1), (90, 0.3, 6)]
)
def test_no_step_of_a_curve_shows_a_few_patients(size, rate, visits):
    frame = pl.concat([patients(size, rate).with_row_index("id")] * visits)
    silos = [frame.filter(pl.col("id") % 3 == i) for i in range(3)]
    plots = fit(STATED, silos, unit="id")[2].plots
    (roc,), (calibration,) = plots["roc"].lines, plots["calibration"].lines
    events = round(size * rate)
    steps = np.round([np.diff(roc.x) * (size - events), np.diff(roc.y) * events], 6)
    assert ((steps == 0) | (steps >= 5)).all() and 2 < steps.shape[1] <= 400
    assert plots["precision_recall"].lines[0].x == roc.y[1:]
    ordered = frame.unique("id").sort("x", descending=True)["y"].to_numpy()
    exact = np.array([(~ordered).cumsum(), ordered.cumsum()])
    for point in steps.cumsum(axis=1).T:
        assert np.abs(exact.T - point).max(axis=1).min() < 5
    rising, ends = steps[:, ::-1], {0}
    for observed in calibration.y:  # each group is whole steps
        rates = {i: rising[1, i:].cumsum() / rising[:, i:].sum(axis=0).cumsum() for i in ends}
        ends = {i + 1 + k for i in ends for k in np.flatnonzero(np.isclose(rates[i], observed))}
    assert steps.shape[1] in ends
    assert calibration.x == sorted(calibration.x) and plots["roc"].title == "ROC (training rows)"


def test_with_the_checks_off_the_curves_are_exact():
    frame = patients(100)
    plots = fit(STATED, dealt(frame), min_cell=1)[2].plots
    (roc,), (calibration,) = plots["roc"].lines, plots["calibration"].lines
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(roc_auc_score(frame["y"], frame["x"]), 1e-3)
    tenths = frame.sort("x").with_columns(x=1 / (1 + np.exp(-pl.col("x")))).to_numpy()
    expected = tenths.reshape(10, 10, 2).mean(axis=1).T
    assert np.array([calibration.x, calibration.y]) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("min_cell", [1, 5])
def test_a_model_that_is_moved_by_one_patient_does_not_show_that_patient(min_cell):
    outcomes = np.random.default_rng(0).random(200) < 0.4
    silos = dealt(pl.DataFrame({"x": np.arange(200.0), "y": outcomes}))
    right, points = [], set()
    for edge in np.arange(90.5, 98):
        moved = STATED.replace("Intercept = 0.0", f"Intercept = {-edge}")
        outcome = fit(moved, silos, min_cell=min_cell)[2]
        right.append(round(200 * outcome.metrics["train_accuracy"]))
        points |= {round(y * outcomes.sum()) for y in outcome.plots["roc"].lines[0].y}
    assert np.array_equal(np.diff(right) < 0, outcomes[91:98]) == (min_cell == 1)
    assert np.diff(sorted(points)).min() == min_cell


def test_a_silo_refuses_more_cuts_than_a_run_can_need():
    method = method_of(STATED)
    with pytest.raises(CosiloError, match="the study allows 66,336"):
        model = {"weights": np.ones(2), "cuts": np.arange(70_000.0)}
        method.score(model, typed(method, patients(9)))


@pytest.mark.parametrize(
    ("toml", "metric"),
    [
        (STUDY.format("logistic", ""), "f1"),
        (STUDY.format("linear", ""), "auroc"),
        (STUDY.format("trees", ""), "train_auroc"),
        (STUDY.format("mlp", "").replace("[tr", "classes = [1, 2, 3]\n[tr"), "auroc"),
        ('[model]\nkind = "multitask"\n[training]\n', "auroc"),
        ('[model]\nkind = "next_word"\nwords = ["a", "b", "c"]\n[training]\n', "rmse"),
    ],
)
def test_a_metric_that_the_model_does_not_give_is_refused(toml, metric):
    with pytest.raises(CosiloError, match=r"\[training\] metric"):
        method_of(f'{toml}metric = "{metric}"')
