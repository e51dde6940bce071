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
    ordered, start = frame.unique("id").sort("x"), 0
    ends = steps.sum(axis=0)[::-1].cumsum().astype(int)
    for risk, observed in zip(calibration.x, calibration.y, strict=True):  # each is whole steps
        groups = [ordered[start:end] for end in ends if end > start]
        group = min(groups, key=lambda g: abs((1 / (1 + np.exp(-g["x"]))).mean() - risk))
        assert group["y"].mean() == pytest.approx(observed)
        start += group.height
    assert start == size and plots["roc"].title == "ROC (training rows)"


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
