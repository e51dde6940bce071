import numpy as np
import polars as pl
import pytest
from federation import fit, method_of, rows_of, typed
from sklearn.datasets import load_wine, make_friedman1, make_moons
from sklearn.metrics import log_loss, r2_score

from cosilo.learning.driver import fit_here
from cosilo.learning.model import Model
from cosilo.learning.training.strategies import STRATEGIES


def study(width, task, model="", training=""):
    features = "".join(f'column_{i} = "number"\n' for i in range(width))
    return (
        f'[features]\n{features}[model]\nkind = "mlp"\ntarget = "y"\ntask = "{task}"\n{model}\n'
        f"[training]\n{training}"
    )


def parts(x, y):
    frame = pl.DataFrame(x, orient="row").with_columns(y=y)
    return [frame[i::4] for i in range(3)], [frame[3::4][i::3] for i in range(3)]


def predicted(method, result, frames):
    stored = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
    return stored.method.predict(stored.arrays, typed(method, pl.concat(frames)))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_learns_a_curved_boundary(strategy):
    toml = study(2, "binary", training=f'strategy = "{strategy}"')
    *_, outcome = fit(toml, *parts(*make_moons(1200, noise=0.15, random_state=0)))
    assert outcome.metrics["test_accuracy"] > 0.94  # a straight line reaches 0.88
    assert "roc" in outcome.plots


def test_regression_in_large_units_with_gaps_and_an_outlier():
    x, y = make_friedman1(2000, 6, noise=0.5, random_state=0)
    x[::7, 5], x[1, 5] = np.nan, 1e12
    train, test = parts(x, 1e9 + 1e5 * y)
    method, result, outcome = fit(study(6, "regression"), train, test)
    score = r2_score(pl.concat(test)["y"], predicted(method, result, test)["prediction"])
    assert outcome.metrics["test_r2"] == pytest.approx(score)
    assert score > 0.85 and outcome.dropped == 0


def test_multiclass_gives_labels_and_probabilities():
    x, y = load_wine(return_X_y=True)
    train, test = parts(x, np.array(["a", "b", "c"])[y])
    method, result, outcome = fit(study(13, "multiclass", 'classes = ["a", "b", "c"]'), train, test)
    found, actual = predicted(method, result, test), pl.concat(test)["y"]
    assert (found["prediction"] == actual).mean() == outcome.metrics["test_accuracy"] > 0.9
    expected = log_loss(actual, found.drop("prediction").to_numpy())
    assert outcome.metrics["test_loss"] == pytest.approx(expected)


def test_full_batches_give_the_pooled_weights():
    train, _ = parts(*make_moons(200, noise=0.2, random_state=0))
    toml = study(2, "binary", training='batch_size = "all"\nrounds = 10')
    uneven = pl.concat(train).sort("y")
    _, pooled, _ = fit(toml, [uneven], min_silos=1)
    _, federated, _ = fit(toml, [uneven[:20], uneven[20:60], uneven[60:]])
    assert federated.model["weights"] == pytest.approx(pooled.model["weights"], abs=1e-5)


def test_a_warm_start_continues_from_the_same_weights():
    train, _ = parts(*make_moons(200, noise=0.2, random_state=0))
    toml = study(2, "binary", training='strategy = "fedavg"\nbatch_size = "all"\nrounds = {}')
    method, half, _ = fit(toml.format(4), train)
    result, _ = fit_here(method, rows_of(method, train), half.model)
    np.testing.assert_equal(result.model, fit(toml.format(8), train)[1].model)


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_clipped_sum_against_numeric_gradients_of_each_row(task):
    rng = np.random.default_rng(0)
    classes = "classes = [0, 1, 2]" if task == "multiclass" else ""
    bounds = "".join(
        f"bounds.{name} = [-9, 9]\n" for name in ("column_0", "column_1", "column_2", "y")
    )
    privacy = f"\n[privacy]\nepsilon = 1\ndelta = 1e-5\n{bounds}"
    method = method_of(study(3, task, f"hidden = [4, 3]\n{classes}") + privacy)
    network = method.network({})
    weights, inputs = rng.normal(size=network.size), rng.normal(size=(20, 3))
    labels = rng.integers(0, 3 if classes else 2, 20)

    def losses(weights):
        outputs = network.activations(weights, inputs)[-1]
        if task == "multiclass":
            return np.log(np.exp(outputs).sum(axis=1)) - outputs[np.arange(20), labels]
        z = outputs[:, 0]
        return np.logaddexp(0, z) - labels * z if task == "binary" else (z - labels) ** 2 / 2

    nudges = 1e-6 * np.eye(network.size)
    by_row = np.array([losses(weights + d) - losses(weights - d) for d in nudges]).T / 2e-6
    norms = np.linalg.norm(by_row, axis=1)
    clip = np.median(norms)
    found = method.clipped_sum({"weights": weights}, inputs, labels, clip)
    assert found == pytest.approx(np.minimum(1, clip / norms) @ by_row, abs=1e-6)
    nobody = method.clipped_sum({"weights": weights}, inputs[:0], labels[:0], clip)
    assert nobody.tolist() == [0] * network.size
