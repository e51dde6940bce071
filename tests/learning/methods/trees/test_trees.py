import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from federation import fit, method_of, recorded, rows_of, sums_of, typed
from sklearn.datasets import load_iris, make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score

from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.method.outcome import Fit
from cosilo.learning.methods.trees.forest import GROWN, Bins
from cosilo.learning.methods.trees.splits import FixedPoint
from cosilo.learning.model import Model


def study(frame, task="regression", model="", training="rounds = 10", **features):
    features = {name: '"number"' for name in frame.columns if name != "y"} | features
    lines = "\n".join(f"{name} = {kind}" for name, kind in features.items())
    return (
        f'[features]\n{lines}\n[model]\nkind = "trees"\ntarget = "y"\ntask = "{task}"\n{model}\n'
        f"[training]\n{training}"
    )


def dealt(frame, silos=3):
    return [frame[i::silos] for i in range(silos)]


def table(x, y):
    return pl.DataFrame(x, orient="row").with_columns(y=y)


def predicted(method, result, frame):
    return method.predict(result.model, typed(method, frame))["prediction"].to_numpy()


@pytest.fixture(scope="module")
def mixed():
    """Numbers, gaps that mean something, and a category whose order means nothing."""
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=1500), rng.integers(0, 9, 1500), rng.integers(0, 12, 1500)
    gap = rng.random(1500) < 0.2
    y = np.where(gap, -2, a) + np.sin(b) + 2 * (c % 3 == 0) + rng.normal(0, 0.3, 1500)
    frame = pl.DataFrame({"a": np.where(gap, np.nan, a), "b": b, "c": c, "y": y})
    return frame, {"c": str(list(range(12)))}


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize(("category", "depth"), [(False, 4), (True, 2)])
def test_unpruned_trees_are_scikit_learns_on_the_pooled_rows(task, category, depth):
    # In deeper nodes, scikit-learn sets levels with under ten rows aside.
    rng = np.random.default_rng(1)
    x = rng.integers(0, 12, (3000, 4)).astype(float)
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 40 + (x[:, 3] % 3 == 0) + rng.normal(size=3000)
    x[(rng.random(3000) < 0.3) & (x[:, 1] < 4), 1] = np.nan
    y = y if task == "regression" else (y > 1).astype(float)
    frame = table(x, y)
    last = str(list(range(12))) if category else '"number"'
    toml = study(frame, task, f"pruning = 0\ndepth = {depth}", column_3=last)
    frame = frame.with_columns(pl.col("column_3").cast(pl.Int64))
    method, result, _ = fit(toml, dealt(frame.sort("y")))
    settings = {"max_iter": 10, "max_depth": depth, "l2_regularization": 1}
    settings["categorical_features"] = [3] if category else None
    if task == "regression":
        pooled = HistGradientBoostingRegressor(**settings)
        expected = pooled.fit(x, y).predict(x)
    else:
        pooled = HistGradientBoostingClassifier(**settings)
        expected = pooled.fit(x, y).predict_proba(x)[:, 1]
    assert predicted(method, result, frame) == pytest.approx(expected, abs=1e-4)


def test_the_forest_does_not_depend_on_how_rows_are_dealt(mixed):
    frame, levels = mixed
    frame = frame.with_columns(y=pl.col("y") > 0)
    toml, ordered = study(frame, "binary", **levels), frame.sort("y", "b")
    _, pooled, _ = fit(toml, [frame], min_silos=1)
    _, federated, _ = fit(toml, [ordered[:40], ordered[40:300], ordered[300:900], ordered[900:]])
    for name in (*GROWN, "edges"):
        np.testing.assert_array_equal(federated.model[name], pooled.model[name])


def test_a_stored_model_gives_the_reported_score_and_keeps_incomplete_rows(mixed):
    frame, levels = mixed
    train, test = frame[:1000], frame[1000:]
    toml = study(frame, training="rounds = 50", **levels)
    method, result, outcome = fit(toml, dealt(train), dealt(test))
    stored = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
    score = r2_score(test["y"], predicted(stored.method, Fit(outcome, stored.arrays), test))
    assert outcome.metrics["test_r2"] == pytest.approx(score)
    assert score > 0.93
    assert (outcome.rows, outcome.dropped) == (1000, 0)
    assert outcome.plots["importance"].labels == ["a", "c", "b"]
    assert len(predicted(method, result, test.clear())) == 0


def test_a_silo_that_restarts_or_goes_back_contributes_the_same(mixed):
    frame, levels = mixed
    method = method_of(study(frame, model="depth = 3", training="rounds = 3", **levels))
    silos = rows_of(method, dealt(frame), dealt(frame))
    seen = []
    for made in sums_of(method, silos):
        seen.append(made)
        for earlier in seen[-3:]:
            for rows in (silos[0], rows_of(method, dealt(frame), dealt(frame))[0]):
                np.testing.assert_equal(earlier.again(rows), earlier.given[0])
    assert len(seen[-1].state["sizes"]) == 3


def test_a_warm_start_goes_on_boosting(mixed):
    frame, levels = mixed
    method, half, _ = fit(study(frame, training="rounds = 5", **levels), dealt(frame))
    result, _ = fit_here(method, rows_of(method, dealt(frame)), half.model)
    _, whole, _ = fit(study(frame, **levels), dealt(frame))
    np.testing.assert_equal(result.model, whole.model)


def test_early_stopping_keeps_the_best_trees():
    frame = table(*make_friedman1(400, noise=5, random_state=0))
    toml = study(frame, model="pruning = 0", training="patience = 3\nlearning_rate = 0.5")
    method = method_of(toml)
    result, sums = recorded(method, rows_of(method, dealt(frame[:250]), dealt(frame[250:])))
    totals = [made.total for made in sums if "squares" in made.total]
    best = np.argmin([total["validation.loss"] for total in totals])
    assert 0 < len(result.model["sizes"]) == best == len(totals) - 4
    assert result.outcome.metrics["test_loss"] == pytest.approx(totals[best]["test.loss"] / 150)


def test_pruning_ignores_noise_but_finds_a_pure_interaction():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(2400, 8))
    noise, xor = table(x, rng.normal(size=2400)), table(x, x[:, 0] * x[:, 1] > 0)
    *_, outcome = fit(study(noise, training=""), dealt(noise[:1200]), dealt(noise[1200:]))
    assert outcome.metrics["test_r2"] > -0.02
    toml = study(xor, "binary", training="rounds = 30")
    method, result, _ = fit(toml, dealt(xor[:1200]), dealt(xor[1200:]))
    assert roc_auc_score(xor["y"][1200:], predicted(method, result, xor[1200:])) > 0.97


def test_multiclass_finds_whole_number_classes():
    x, y = load_iris(return_X_y=True)
    frame = table(x, np.array([2, 5, 7])[y])
    method, result, outcome = fit(study(frame, "multiclass", training="rounds = 30"), dealt(frame))
    found = method.predict(result.model, typed(method, frame))
    assert found.columns == ["prediction", "probability_2", "probability_5", "probability_7"]
    assert found.drop("prediction").sum_horizontal().to_numpy() == pytest.approx(1)
    right = (found["prediction"] == frame["y"].cast(pl.String)).mean()
    assert outcome.metrics["train_accuracy"] == right > 0.95


def test_classes_that_follow_a_category_of_many_levels():
    codes = np.tile(np.arange(300), 10)
    classes = np.random.default_rng(0).integers(0, 3, 300)
    frame = pl.DataFrame({"c": codes, "y": classes[codes]})
    toml = study(frame, "multiclass", c=str(list(range(301))))
    method, result, _ = fit(toml, dealt(frame.sort("c")))
    assert (predicted(method, result, frame) == frame["y"].cast(pl.String).to_numpy()).all()
    strangers = pl.DataFrame({"c": [300, None], "y": [0, 0]})
    assert set(predicted(method, result, strangers)) <= {"0", "1", "2"}


@pytest.mark.parametrize(
    "values",
    [
        lambda rng: rng.lognormal(0, 8, 6000),
        lambda rng: 1.7e12 + rng.normal(0, 50, 6000),
        lambda rng: np.append(rng.normal(0, 1e-9, 5998), [1e300, -1e300]),
    ],
    ids=["heavy tail", "large offset", "outliers"],
)
def test_bins_are_about_equal_at_any_scale(values):
    frame = pl.DataFrame({"x": values(np.random.default_rng(0)), "y": np.arange(6000)})
    method, result, _ = fit(study(frame, model="bins = 50", training="rounds = 1"), dealt(frame))
    sizes = np.bincount(Bins(method.features(), result.model).of(typed(method, frame))[0])
    assert len(sizes) >= 43 and sizes.max() <= 1.3 * 6000 / 50


def test_each_of_a_few_values_has_its_own_bin():
    years = np.repeat(np.arange(2001, 2007), [3000, 6, 6, 6, 2000, 7])
    frame = pl.DataFrame({"x": years, "y": years % 2})
    method, result, _ = fit(study(frame, training="rounds = 1"), dealt(frame))
    assert (Bins(method.features(), result.model).of(typed(method, frame))[0] == years - 2001).all()


def test_no_leaf_is_smaller_than_min_cell(mixed):
    frame, levels = mixed
    toml = study(frame, model="min_leaf = 1\npruning = 0", training="rounds = 1", **levels)
    method, result, _ = fit(toml, dealt(frame), min_cell=60)
    sizes = np.unique(predicted(method, result, frame), return_counts=True)[1]
    assert len(sizes) > 5 and sizes.min() >= 60


def test_too_few_rows_to_split_give_the_mean_and_say_so():
    frame = pl.DataFrame({"x": np.arange(30), "y": np.arange(30)})
    method, result, outcome = fit(study(frame, training=""), dealt(frame))
    assert predicted(method, result, frame) == pytest.approx(14.5)
    assert "min_leaf" in outcome.notes[0]


@pytest.mark.parametrize(("rows", "silos"), [(100, 3), (2**20 - 1, 4), (30_000_000, 1000)])
def test_one_silo_with_every_row_stays_within_its_share_of_the_ring(rows, silos):
    fixed = FixedPoint(rows, silos)
    largest_word = max(fixed.largest, (int(fixed.scales[1]) << fixed.shift) + 1)
    assert rows * largest_word < 0.99 * 2**63 / silos
    assert fixed.largest > rows**0.5 * fixed.scales[0]


def test_prediction_does_not_import_numba(mixed, tmp_path):
    frame, levels = mixed
    method, result, _ = fit(study(frame, **levels), dealt(frame))
    (tmp_path / "model").write_bytes(Model(method.analysis, result.model).to_bytes())
    code = (
        "import sys, polars; from cosilo.learning.model import Model;"
        "m = Model.from_bytes(open('model', 'rb').read());"
        "m.method.predict(m.arrays, polars.DataFrame({'a': [1.0], 'b': [1.0], 'c': [1]}));"
        "sys.exit('numba' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training": 'strategy = "fedavg"'}, "strategy has no meaning"),
        ({"training": "sample = 0.5"}, "sample has no meaning"),
        ({"training": "learning_rate = 2"}, "1 or less"),
        ({"training": "rounds = 100000"}, "lower rounds"),
        ({"x": '{ missing = "impute" }'}, "where its missing values"),
        ({"x": '"text"'}, "must be a number"),
    ],
)
def test_settings_that_trees_cannot_honour_are_refused(settings, message):
    with pytest.raises(CosiloError, match=message):
        method_of(study(pl.DataFrame({"x": [1], "y": [1]}), **settings))


def test_a_kernel_is_compiled_even_where_no_cache_can_be_written():
    from cosilo.learning.methods.trees.kernels import _compiled

    exec("def double(x): return 2 * x", homeless := {})  # Numba finds no folder for this one
    assert _compiled(homeless["double"])(21) == 42
