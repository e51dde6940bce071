"""Kind `torch`: a function as the smallest recipe."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from federation import fit, method_of, rows_of, sums_of, typed
from pydantic import ValidationError
from sklearn.datasets import make_blobs, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from cosilo.core.errors import CosiloError
from cosilo.learning.methods.neural.examples import SiloExamples
from cosilo.learning.model import Model

torch = pytest.importorskip("torch")

NETWORKS = """
from os import getcwd

import torch
from torch import nn


class Awkward(nn.Module):
    def __init__(self, inputs, outputs, dtype="float32"):
        super().__init__()
        self.frozen = nn.Linear(inputs, 8).requires_grad_(False)
        self.norm, self.head, self.unused = nn.BatchNorm1d(8), nn.Linear(8, 1), nn.Linear(1, 1)
        self.register_buffer("order", torch.arange(8, dtype=torch.int32).flip(0))
        self.register_buffer("constant", torch.rand(8))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.to(getattr(torch, dtype))

    def forward(self, x):
        return self.head(self.norm(self.frozen(x))[:, self.order] + self.constant).squeeze(1)


def linear(inputs, outputs):
    return nn.LazyLinear(outputs)


def normed(inputs, outputs, depth=1, track=True):
    layers = []
    for size in [inputs] + [32] * (depth - 1):
        layers += nn.Linear(size, 32), nn.BatchNorm1d(32, track_running_stats=track), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(32, outputs))


THREADS = set()


def watched(inputs, outputs, width):
    network = nn.Sequential(nn.Linear(inputs, width), nn.Linear(width, outputs))
    network[0].weight.register_hook(lambda _: THREADS.add(torch.get_num_threads()))
    return network


def too_wide(inputs, outputs):
    return nn.Linear(inputs, outputs + 1)
"""


@pytest.fixture(autouse=True)
def packages(tmp_path, monkeypatch):
    (tmp_path / "networks.py").write_text(NETWORKS)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "cosilo/examples/pytorch/risknet")
    yield
    for name in ("networks", "risknet"):
        sys.modules.pop(name, None)


def study(package, model="", training="rounds = 3"):
    return (
        f'[features]\na = "number"\nb = "number"\n[model]\nkind = "torch"\ntarget = "y"\n'
        f'package = "{package}"\n{model}\n[training]\n{training}'
    )


X, Y = make_moons(600, noise=0.15, random_state=0)
FRAME = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
SILOS = [FRAME[:1], FRAME[1:200], FRAME[200:]]  # the first makes batches of one row


def test_batchnorm_trains_under_fedadam_with_finite_predictions_and_unchanged_dtypes():
    toml = study(
        "risknet:build", training='strategy = "fedadam"\nrounds = 30\nserver_learning_rate = 0.03'
    )
    method, result, outcome = fit(toml, SILOS)
    stored = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
    risks = stored.method.predict(stored.arrays, typed(method, FRAME))["prediction"].to_numpy()
    assert np.isfinite(risks).all()
    assert ((risks > 0.5) == Y).mean() == outcome.metrics["train_accuracy"] > 0.93
    first = method.initial({})
    assert {n: stored.arrays[n].dtype for n in first} == {n: a.dtype for n, a in first.items()}
    trained = stored.method.network(stored.arrays).module.state_dict()
    assert trained["1.num_batches_tracked"].dtype == torch.int64
    assert (trained["1.running_var"] > 0).all()
    *_, last = (one for one in sums_of(method, rows_of(method, SILOS)) if one.sum.per_round)
    assert (
        last.state["_first_moment"].size == (2 + 1) * 32 + 2 * 32 + 32 + 1
    )  # no buffer is among them


@pytest.mark.parametrize("settings", ["depth = 3", "track = false"])
def test_batchnorm_learns_from_silos_with_two_classes_each(settings):
    x, y = make_blobs(600, n_features=8, centers=6, cluster_std=2, random_state=1)
    frame = pl.DataFrame(x, schema=list("abcdefgh")).with_columns(y=y)
    model = f'task = "multiclass"\nsettings = {{ {settings} }}'
    toml = study("networks:normed", model, "rounds = 15\nbatch_size = 100")
    toml = toml.replace("[model]", "".join(f'{name} = "number"\n' for name in "cdefgh") + "[model]")
    method, result, outcome = fit(toml, [frame.filter(y // 2 == site) for site in range(3)])
    pooled = LogisticRegression(max_iter=1000).fit(x, y)
    assert outcome.metrics["train_accuracy"] > pooled.score(x, y) - 0.02
    rows = typed(method, frame)  # and no row's prediction depends on the others
    alone, among = (method.outputs(result.model, part)[0] for part in (rows[:1], rows))
    assert alone == pytest.approx(among, abs=1e-4)


def test_a_stored_model_without_running_statistics_still_uses_the_batchs():
    method = method_of(study("networks:normed", "settings.track = false"))
    network = method.network({}).network
    network.norms.keep_to(())
    stored, inputs = network.arrays(), X[:20].astype(np.float32)
    module = sys.modules["networks"].normed(2, 1, track=False)
    torch.nn.utils.vector_to_parameters(torch.tensor(stored["weights"]), module.parameters())
    expected = module.eval()(torch.tensor(inputs)).detach().numpy()
    rows = SiloExamples([inputs, np.zeros(20)], 20)
    assert method.evaluate(stored, rows, False).outputs == pytest.approx(expected, abs=1e-5)


def test_a_network_starts_at_the_base_rate():
    rare = [silo.with_columns(y=pl.int_range(pl.len()) % 20 == 1) for silo in SILOS]
    outcome = fit(study("risknet:build", training="rounds = 1"), rare)[2]
    assert outcome.metrics["train_loss"] < log_loss([1] + [0] * 19, [0.05] * 20) + 0.03


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_frozen_parameters_and_constant_buffers_stay_exactly_as_built(dtype):
    method, result, _ = fit(study("networks:Awkward", f'settings.dtype = "{dtype}"'), SILOS)
    built, trained = (method.network(arrays).module.state_dict() for arrays in ({}, result.model))
    assert [t.dtype for t in trained.values()] == [t.dtype for t in built.values()]
    changed = {name.split(".")[0] for name in built if not built[name].equal(trained[name])}
    assert changed == {"norm", "head"}


def test_a_round_is_pytorchs_own_step_on_the_pooled_rows():
    training = 'strategy = "fedavg"\nrounds = 1\nbatch_size = "all"\nlearning_rate = 0.5'
    method, result, _ = fit(study("networks:linear", training=training), SILOS)
    module = method.network({}).module.cpu()
    logits = module(torch.tensor(method.inputs(result.model, typed(method, FRAME))))[:, 0]
    torch.nn.BCEWithLogitsLoss()(logits, torch.tensor(Y).float()).backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    expected = torch.nn.utils.parameters_to_vector(module.parameters()).tolist()
    assert result.model["weights"] == pytest.approx(expected, abs=1e-6)


def test_dropout_is_reproducible_in_threads_and_spares_the_global_generator():
    before = torch.get_rng_state()
    method, result, _ = fit(study("risknet:build"), SILOS)

    def change(rows):
        return method.rounds.sum.contribute(result.model, rows)["change"]

    silos = rows_of(method, SILOS) * 3
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_equal(list(threads.map(change, silos)), list(map(change, silos)))
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize(("width", "threads"), [(8, 1), (40_000, 3)])
def test_only_a_large_network_trains_on_several_threads(width, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        fit(study("networks:watched", f"settings.width = {width}", "rounds = 1"), [FRAME[:64]] * 3)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert {threads} == sys.modules["networks"].THREADS


def test_nothing_is_imported_before_the_policy_can_be_asked():
    method = method_of(study("networks:linear"))
    method.sums()
    assert method.analysis.model.code() == "networks"
    assert "networks" not in sys.modules


def test_another_version_of_the_network_is_refused():
    _, result, _ = fit(study("risknet:build"), SILOS)
    with pytest.raises(CosiloError, match="another network"):
        method_of(study("risknet:build", "settings.width = 8")).network(result.model)


@pytest.mark.parametrize(
    ("package", "model", "message"),
    [
        ("absent_package:build", "", "Install it at the coordinator"),
        ("networks:nothing", "", "defines no function"),
        ("networks:getcwd", "", "defines no function"),
        ("networks:too_wide", "", r"make that \(2, 1\)"),
        ("networks:linear", "settings.depth = 2", "depth"),
    ],
)
def test_a_faulty_package_is_explained(package, model, message):
    with pytest.raises(CosiloError, match=message):
        fit(study(package, model), SILOS)


@pytest.mark.parametrize("package", ["networks", "networks.__main__:run", "networks:torch.load"])
def test_only_a_public_function_can_be_named(package):
    with pytest.raises(ValidationError, match="module:function"):
        method_of(study(package))
