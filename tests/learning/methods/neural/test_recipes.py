"""PyTorch recipes, against loops written by hand."""

import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from consortium import Consortium
from federation import recorded
from imaging import SITES, install, loaded, trained, write_site
from PIL import Image
from sites import FEATURES, patients

from cosilo.core.arrays import nested, pack, unpack
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.method.sums import broadcast
from cosilo.learning.methods.neural.logit_adjustment import logit_adjustment
from cosilo.learning.model import Model
from cosilo.silos.tables.prediction import predict_file

torch = pytest.importorskip("torch")

RECIPES = """
import random

import numpy as np
import torch
from torch import nn

from cosilo.plugin import Recipe

built = []


class Plain(Recipe):
    rounds, batch_size, learning_rate = 2, "all", 0.05

    def __init__(self, sizes=(4,), **attributes):
        self.sizes = sizes
        vars(self).update(attributes)

    def network(self, inputs, outputs):
        built.append(self)
        (size,) = self.sizes
        return nn.Sequential(nn.Flatten(), nn.Linear(64, size), nn.Linear(size, outputs))


class Own(Plain):
    metrics = {"brier_error": lambda logits, y: (logits.sigmoid() - y) ** 2}

    def loss(self, outputs, targets):
        return (outputs - 3 * targets).abs()

    def optimiser(self, network, learning_rate):
        return torch.optim.SGD(network.parameters(), learning_rate, momentum=0.5)

    def schedule(self, progress):
        return 1 - progress


class Random(Plain):
    batch_size = 8

    def prepare(self, example, training):
        noise = torch.rand(()) + np.random.rand() + random.random()
        return example[0] + training * noise / 10, example[1]


class Normed(Plain):
    def network(self, inputs, outputs):
        return nn.Sequential(nn.BatchNorm2d(1), *super().network(inputs, outputs))


class Loop(Plain):
    def train(self, network, round):
        round.local["visits"] = round.local.get("visits", 0) + len(round.examples)
        with torch.no_grad():
            network[int(self.layer)].bias += round.number + 1


class Labels(Recipe):
    rounds, learning_rate = 3, 0.1

    def network(self, inputs, outputs):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))

    def loss(self, outputs, targets):
        return (outputs - targets).square().sum(1)


class American(Plain):
    def optimizer(self, network, learning_rate):
        return torch.optim.SGD(network.parameters(), learning_rate)


class Abbreviated(Plain):
    lr = 0.5


class Epochs(Loop):
    epochs = 2

    def train(self, network, round):
        round.local["epochs"] = self.epochs


class Counter(Recipe):
    rounds, kept = 4, ["1"]

    def network(self, inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 4), nn.Linear(4, 4), nn.Linear(4, outputs))
"""


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return [write_site(folder, name) for name in SITES]


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    install(monkeypatch, tmp_path, "cooks", RECIPES)


def study(recipe, settings="", more="", target='"y"'):
    model = f'package = "cooks:{recipe}"\ntarget = {target}\nsettings = {{ {settings} }}\n{more}'
    return f'holdout = 0.3\n[features]\nscan = "image"\n[model]\nkind = "recipe"\n{model}'


def pixels(frame, column="scan"):
    return torch.tensor(np.array([np.asarray(Image.open(file)) for file in frame[column]]))[:, None]


def test_rounds_with_own_loss_optimiser_schedule_and_metric_are_those_of_a_plain_loop(sites):
    method, silos = loaded(sites, study("Own", "local_epochs = 2, sizes = [3]"))
    fit, _ = fit_here(method, silos)
    weights = torch.tensor(method.initial({})["weights"])
    module, flat = method.network({}).module, torch.nn.utils.parameters_to_vector
    for round in range(2):
        total = 0
        for rows in silos:
            torch.nn.utils.vector_to_parameters(weights.clone(), module.parameters())
            optimiser = torch.optim.SGD(module.parameters(), 1, momentum=0.5)
            x, y = pixels(rows.train) / 255, torch.tensor(rows.train["y"].to_list())
            for step in range(2):
                optimiser.param_groups[0]["lr"] = 0.05 * (1 - (2 * round + step) / 4)
                optimiser.zero_grad()
                (module(x)[:, 0] - 3 * y).abs().mean().backward()
                optimiser.step()
            total = total + len(y) * flat(module.parameters()).detach()
        weights = total / fit.outcome.rows
    assert fit.model["weights"] == pytest.approx(weights.numpy(), abs=1e-5)
    test = pl.concat(rows.test for rows in silos)
    risks = method.network(fit.model).module(pixels(test) / 255)[:, 0].sigmoid().detach().numpy()
    brier = np.mean((risks - test["y"].to_numpy()) ** 2)
    assert fit.outcome.metrics["test_brier_error"] == pytest.approx(brier, abs=1e-6)


def test_frozen_weights_never_travel_load_once_and_are_pinned(sites):
    method, silos = loaded(sites, study("Plain", 'sizes = [500], frozen = ["1"]'))
    fit, sums = recorded(method, silos)
    assert len(sys.modules["cooks"].built) == 1
    for made in (made for made in sums if made.sum.per_round):
        assert broadcast(made.state)["weights"].size == made.given[0]["change"].size == 501
        assert len(pack(broadcast(made.state))) < 64 * 500
    other, _ = loaded([], study("Plain", 'sizes = [500], frozen = ["1"]', "[training]\nseed = 1"))
    with pytest.raises(CosiloError, match="frozen weights here are not"):
        other.network(fit.model)


def test_kept_weights_stay_in_each_silo_and_only_it_can_predict(sites):
    method, fit, kept = trained(sites, study("Normed", 'kept = ["0", "3.bias"]'))
    assert fit.model["weights"].size == 65 * 4 + 4
    assert not any(name.startswith("buffer") for name in fit.model)
    assert len({own["kept.0.running_mean"].item() for own in kept}) == 3
    table, files = sites[0].folder / "north.csv", sites[0].folder / "north"
    with pytest.raises(CosiloError, match="only a silo can predict"):
        predict_file(Model(method.analysis, fit.model), table, files=files)
    north, west = (
        predict_file(Model(method.analysis, fit.model | nested("local", own)), table, files=files)
        for own in kept[::2]
    )
    assert (north["prediction"] < west["prediction"]).all()  # as their shares of the class are


@pytest.mark.parametrize("settings", ["workers = 0", "workers = 1, rounds = 1"])
def test_a_round_depends_on_nothing_but_its_state_so_a_resume_gives_the_same(sites, settings):
    method, silos = loaded(sites, study("Random", settings))
    *_, last = (made for made in recorded(method, silos)[1] if made.sum.per_round)
    restarted, silos = loaded(sites, study("Random", settings))
    again = restarted.listed[0].contribute(broadcast(last.state), last.rows(silos[0]))
    np.testing.assert_equal(again, last.given[0])


def test_through_the_masks_no_kept_weight_reaches_the_coordinator(enrolment):
    frames = {name: patients(seed, 60) for seed, name in enumerate(SITES)}
    consortium = Consortium(enrolment, frames, '[policy]\npackages = ["cooks"]')
    model = '[model]\nkind = "recipe"\npackage = "cooks:Counter"\ntarget = "died"'
    consortium.run(FEATURES + model, accept_risk=True, stop=lambda r: r.driver.step == 3)
    stored = b"".join(f.read_bytes() for f in consortium.folder.rglob("*") if f.is_file())
    for config in consortium.configs.values():
        kept = [unpack(f.read_bytes())[0] for f in config.home.rglob("local-*.safetensors")]
        assert kept and stored
        assert not any(own["kept.1.weight"][0].tobytes() in stored for own in kept)


def test_a_whole_loop_keeps_its_own_state_and_cannot_quietly_break_the_rules(sites):
    method, fit, kept = trained(sites, study("Loop", "layer = 2"))
    assert fit.model["weights"][-1] == pytest.approx(method.initial({})["weights"][-1] + 1 + 2)
    assert sum(own["recipe.visits"] for own in kept) == 2 * fit.outcome.rows
    with pytest.raises(CosiloError, match="changed a frozen weight"):
        trained(sites, study("Loop", 'layer = 1, frozen = "1"'))
    with pytest.raises(CosiloError, match="FedProx has no effect"):
        trained(sites, study("Loop", 'layer = 1, strategy = "fedprox"'))


def test_a_name_that_the_recipe_reads_itself_is_its_own(sites):
    assert [own["recipe.epochs"] for own in trained(sites, study("Epochs"))[2]] == [2, 2, 2]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_near_full_precision(sites, precision):
    full, mixed = (trained(sites, study("Own", s))[1] for s in ("", f'precision = "{precision}"'))
    assert 0 < np.abs(mixed.model["weights"] - full.model["weights"]).max() < 0.002


def test_the_logit_adjustment_is_the_log_of_a_silos_share_of_a_class_over_the_pooled_one():
    labels, pooled = np.repeat([0, 1, 2], [80_000, 15_000, 5000]), np.array([0.5, 0.3, 0.2])
    assert np.exp(logit_adjustment(labels, np.log(pooled))) == pytest.approx([1.6, 0.5, 0.25], 1e-3)
    assert np.exp(logit_adjustment(labels > 0, np.log([0.25]))) == pytest.approx([1], 1e-3)


def test_the_segmentation_example_scores_the_pooled_dice_and_predicts_masks(sites, monkeypatch):
    source = Path(__file__).parents[4] / "cosilo/examples/segmentation/tinyunet/tinyunet.py"
    install(monkeypatch, sites[0].folder, "tinyunet", source.read_text())
    text = study("", more="[training]\nrounds = 2\nmetric = 'dice'", target='"mask"')
    text = text.replace("cooks:", "tinyunet:Segmenter").replace(
        "[model]", "mask = 'image'\n[model]"
    )
    method, silos = loaded(sites, text)
    fit, test = fit_here(method, silos)[0], pl.concat(rows.test for rows in silos)
    stored = Model.from_bytes(Model(method.analysis, fit.model).to_bytes())
    masks = stored.method.predict(stored.arrays, test.select("scan"))["prediction"]
    found = np.array(masks.str.json_decode(pl.List(pl.List(pl.Int64))).to_list())
    true = pixels(test, "mask")[:, 0].numpy()
    dice = 2 * (found * true).sum() / (found.sum() + true.sum())
    assert fit.outcome.metrics["test_dice"] == pytest.approx(dice)
    assert dice > 0.7


def test_several_targets_are_one_vector(sites):
    method, silos = loaded(sites, study("Labels", target='["y", "age"]'))
    fit, train = fit_here(method, silos)[0], pl.concat(rows.train for rows in silos)
    outputs = method.network(fit.model).module(pixels(train) / 255).detach().numpy()
    squares = np.square(outputs - train.select("y", "age").to_numpy()).sum(1)
    assert fit.outcome.metrics["train_loss"] == pytest.approx(squares.mean(), 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (study("Plain", 'kept = ["hed"]'), "names nothing"),
        (study("Plain", 'kept = ["*"]'), "no trainable parameter to share"),
        (study("Plain", "sizes = [1, 2]"), r'(?s)cooks\.py", line \d+, in network.*too many'),
        (study("Labels", "depth = 2"), "(?s)its settings.*takes no arguments"),
        (study("Plain", more='task = "custom"'), "own `loss`"),
        (study("Labels", more='task = "binary"', target="[]"), "Remove task"),
        (study("Plain", more='[training]\nmetric = "dice"'), "gives no 'dice'"),
        (study("Plain", "strategy = 'scaffold'"), "SCAFFOLD needs"),
        (study("American"), "never reads the recipe's `optimizer`.*`optimiser`"),
        (study("Abbreviated"), "`lr`.*`learning_rate`"),
        (study("Plain", "rounds = 0"), "rounds: Input should be greater"),
        (study("Plain", "learning_rate = -1"), "learning_rate: Input should be greater"),
        (study("Plain", "precision = 'fp16'"), "precision: .*'float16'"),
        (study("Plain", "longest_gradient = -1"), "longest_gradient: Input should be greater"),
        (study("Plain", "metrics.accuracy = 1"), "another name"),
        (study("Plain").replace('"recipe"', '"torch"'), 'Set kind = "recipe"'),
    ],
)
def test_a_faulty_recipe_is_explained(sites, text, message):
    with pytest.raises(CosiloError, match=message):
        trained(sites, text)
