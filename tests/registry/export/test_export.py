"""Exported models, run by ONNX Runtime and PyTorch, beside `predict`."""

import json

import numpy as np
import polars as pl
import pytest
from federation import fit, typed
from safetensors import safe_open
from safetensors.numpy import load_file
from scipy.special import expit

from cosilo.core.errors import CosiloError
from cosilo.learning.model import Model
from cosilo.learning.predict import predict
from cosilo.registry.export.files import write_model

runtime = pytest.importorskip("onnxruntime")

PLAIN = '[features]\nage = "number"\ndose = "number"\nward = ["a", "b", "c", "rare"]\n'
CURVED = """[features]
age = { knots = [45, 55, 65, 75] }
dose = { missing = "level" }
ward = { levels = ["a", "b", "c"], merge = { c = ["rare"] }, missing = "level" }
sex = ["f", "m"]
"""
PRIVATE = "[privacy]\nepsilon = 100\ndelta = 1e-5\nbounds = { age = [50, 70], dose = [0, 3] }"
GRADES, COX = 'target = "grade"\nclasses = [0, 1, 2]', 'time = "cost"\nevent = "died"'


def silo(seed, size=200):
    rng = np.random.default_rng(seed)
    age, dose = rng.normal(60, 10, size).round(), rng.uniform(0, 4, size)
    ward = rng.choice(["a", "b", "c"], size).astype(object)
    eta = 0.08 * (age - 60) - 0.5 * dose + 1.5 * (ward == "b")
    ward[:1], ward[1:20], dose[15:40] = "rare", None, np.nan
    columns = {"age": age, "dose": dose, "ward": ward.tolist(), "sex": rng.choice(["f", "m"], size)}
    outcomes = {
        "died": rng.binomial(1, expit(eta + 1)),
        "cost": rng.exponential(np.exp(-eta / 2)) * 100,
        "visits": rng.poisson(np.exp(eta / 2 + 1)),
        "years": rng.uniform(1, 2, size),
        "grade": np.digitize(eta + rng.logistic(size=size), [-1, 0.5]),
    }
    return pl.DataFrame(columns | outcomes).with_columns(pl.col("dose").fill_nan(None))


FRAMES = [silo(seed) for seed in range(3)]
NEW = silo(9).with_columns(age=pl.when(pl.int_range(200) != 50).then("age"))


def fitted(features, kind, options, more=""):
    merged = pl.col("ward").replace("rare", "c") if "merge" in features else pl.col("ward")
    study = f'{features}[model]\nkind = "{kind}"\n{options}\n{more}'
    method, result, _ = fit(study, [frame.with_columns(merged) for frame in FRAMES])
    return Model(method.analysis, result.model)


def in_onnx(model, file, rows=NEW):
    write_model(model, "models:/m/1", file)
    session, feed = runtime.InferenceSession(file), {}
    for given in session.get_inputs():
        cells = rows[given.name]
        feed[given.name] = (cells.fill_null("") if cells.dtype == pl.String else cells).to_numpy()
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def assert_agree(found, expected):
    assert list(found) == expected.columns and expected["prediction"].n_unique() > 1
    for column in expected:
        if column.dtype == pl.String:
            assert found[column.name].tolist() == column.fill_null("").to_list()
        else:
            within = 1e-6 * max(column.std(), 1)
            np.testing.assert_allclose(found[column.name], column.to_numpy(), 0, within)


@pytest.mark.parametrize(
    ("features", "kind", "options", "more"),
    [
        (CURVED, "logistic", 'target = "died"\ninteractions = ["age:sex", "ward:sex"]', ""),
        (CURVED, "linear", 'target = "cost"\nsite = "fixed"', ""),
        (CURVED, "poisson", 'target = "visits"\nexposure = "years"', ""),
        (CURVED, "ordinal", GRADES, ""),
        (CURVED, "cox", COX + '\nstrata = "sex"\nrisk_at = [50, 150]', ""),
        (PLAIN, "logistic", 'target = "died"', PRIVATE),
        (PLAIN, "trees", 'target = "died"', "[training]\nrounds = 10"),
        (PLAIN, "trees", GRADES, "[training]\nrounds = 5"),
        (PLAIN, "trees", 'target = "died"', f"[training]\nrounds = 5\n{PRIVATE}"),
        (PLAIN, "mlp", GRADES, "[training]\nrounds = 3"),
        (CURVED, "mlp", 'target = "cost"\ntask = "regression"', "[training]\nrounds = 3"),
    ],
)
def test_onnx_predicts_the_same_for_whole_and_incomplete_rows(
    tmp_path, features, kind, options, more
):
    model = fitted(features, kind, options, more)
    assert_agree(in_onnx(model, tmp_path / "model.onnx"), predict(model, NEW))


def test_an_unknown_level_gets_no_prediction(tmp_path):
    rows = NEW.tail(2).with_columns(ward=pl.Series(["a", "z"]))
    model = fitted(CURVED, "logistic", 'target = "died"')
    assert np.isnan(in_onnx(model, tmp_path / "m.onnx", rows)["prediction"]).tolist() == [0, 1]


def test_a_state_dict_loads_into_plain_pytorch(tmp_path):
    torch = pytest.importorskip("torch")
    features = '[features]\nage = "number"\nsex = ["f", "m"]\n'
    model = fitted(features, "mlp", 'target = "died"\nhidden = [8]', "[training]\nrounds = 3")
    write_model(model, "models:/m/1", file := tmp_path / "model.safetensors")
    network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    with safe_open(file, "pt") as stored:
        network.load_state_dict({name: stored.get_tensor(name) for name in stored.keys()})  # noqa: SIM118
        terms, center, scale = (
            json.loads(stored.metadata()[k]) for k in ("terms", "center", "scale")
        )
    assert terms == ["age", "sex=m"]
    z = (FRAMES[0].select("age", pl.col("sex") == "m").to_numpy() - center) / scale
    risks = network(torch.tensor(z / np.hypot(1, z / 5)).float()).sigmoid()[:, 0].detach()
    np.testing.assert_allclose(risks, predict(model, FRAMES[0])["prediction"], atol=1e-6)


def test_a_packages_network_is_written_both_ways(tmp_path):
    torch = pytest.importorskip("torch")
    from risknet import build

    model = fitted(PLAIN, "torch", f'package = "risknet:build"\n{GRADES}', "[training]\nrounds = 2")
    assert_agree(in_onnx(model, tmp_path / "model.onnx"), predict(model, NEW))
    write_model(model, "models:/m/1", file := tmp_path / "model.safetensors")
    network, method = build(len(model.method.design.names), 3).eval(), model.method
    network.load_state_dict({name: torch.tensor(a) for name, a in load_file(file).items()})
    outputs = network(torch.tensor(method.inputs(model.arrays, typed(method, NEW)))).detach()
    expected = predict(model, NEW).drop("prediction")
    np.testing.assert_allclose(outputs.softmax(1), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "words"),
    [("m.pt", "names no format"), ("m.safetensors", "no state_dict"), ("no/m.onnx", "be written")],
)
def test_what_cannot_be_written_is_refused(tmp_path, name, words):
    with pytest.raises(CosiloError, match=words):
        write_model(fitted(CURVED, "logistic", 'target = "died"'), "", tmp_path / name)
