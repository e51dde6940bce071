"""Recipes under `[privacy]`."""

from pathlib import Path

import numpy as np
import pytest
from imaging import SITES, install, loaded, trained, write_site
from PIL import Image

from cosilo.core.errors import CosiloError
from cosilo.learning.methods.neural import sampled_descent
from cosilo.learning.procedure import Procedure
from cosilo.privacy.accounting import epsilon

torch = pytest.importorskip("torch")

RECIPES = """
import torch
from torch import nn

from cosilo.plugin import Recipe


class Branching(nn.Module):
    def forward(self, x):  # which vmap cannot follow
        return x if x.sum() > -1e9 else -x


class Plain(Recipe):
    rounds, private_steps, private_learning_rate = 3, 2, 0.05

    def __init__(self, branches=False, size=64, **attributes):
        self.branches, self.size = branches, size
        vars(self).update(attributes)

    def network(self, inputs, outputs):
        layers = nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(self.size, outputs)
        return nn.Sequential(*[Branching()] * self.branches, *layers)
"""
PRIVACY = "[privacy]\nepsilon = 500\ndelta = 1e-5\n"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return [write_site(folder, name) for name in SITES]


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    install(monkeypatch, tmp_path, "discreet", RECIPES)


def study(settings="", privacy=PRIVACY, target="y"):
    model = f'package = "discreet:Plain"\ntarget = "{target}"\nsettings = {{ {settings} }}\n'
    return f'holdout = 0.3\n[features]\nscan = "image"\n[model]\nkind = "recipe"\n{model}{privacy}'


@pytest.mark.parametrize("settings", ["", "branches = true"])
def test_a_step_sums_each_patients_clipped_gradient_whatever_their_files(
    settings, tmp_path, monkeypatch
):
    config = write_site(tmp_path, "north", 24, 'unit = "note"')  # twelve patients at most
    for i in range(4):
        Image.new("L", (9, 9)).save(tmp_path / f"north/{i}.png")
    (tmp_path / "north/5.png").unlink()
    monkeypatch.setattr(sampled_descent, "poisson_sample", lambda n, rate: np.ones(n, bool))
    text = study(settings, PRIVACY + "clip = 2").removeprefix("holdout = 0.3")
    method, (rows,) = loaded([config], text)
    state = method.initial({})
    (step,) = (sum for sum in method.listed if sum.per_round)
    module, expected = method.network(state).module, np.zeros(state["weights"].size + 1)
    for file, y, unit in rows.train.select("scan", "y", "__unit__").iter_rows():
        x, share = np.asarray(Image.open(file)) / 255, 1 / (rows.train["__unit__"] == unit).sum()
        if x.size != 64:
            expected[-1] += share
            continue
        logit = module(torch.tensor(x).float()[None, None])
        parts = torch.autograd.grad(logit.exp().log1p() - y * logit, module.parameters())
        gradient = torch.cat([part.ravel() for part in parts]).numpy()
        expected[:-1] += share * gradient / max(np.linalg.norm(gradient), 2)
    assert expected[-1] > 0
    assert step.measure(state, rows)["gradient"] == pytest.approx(expected, abs=1e-5)


def test_it_learns_within_its_epsilon_and_no_two_samples_are_alike(sites):
    method, fit, _ = trained(sites, study())
    assert fit.outcome.metrics["test_auroc"] > 0.8
    releases = [cost for sum in Procedure(method).sums for cost in sum.costs(sum.times)]
    assert 400 < epsilon(releases, 1e-5) <= 500
    first, second = (sampled_descent.poisson_sample(100_000, 0.1) for _ in range(2))
    assert [first.mean(), (first & second).mean()] == pytest.approx([0.1, 0.01], rel=0.2)


def test_a_number_and_a_mask_can_be_targets(sites, monkeypatch):
    text = study(privacy=f'task = "regression"\n{PRIVACY}bounds.age = [-4, 5]', target="age")
    assert 0.3 < trained(sites, text)[1].outcome.metrics["test_rmse"] < 3
    source = Path(__file__).parents[4] / "cosilo/examples/segmentation/tinyunet/tinyunet.py"
    install(
        monkeypatch, sites[0].folder, "tinyunet", source.read_text() + "\n    private_steps = 2"
    )
    text = study(target="mask", privacy=f"{PRIVACY}[training]\nrounds = 2\nlearning_rate = 0.05")
    text = text.replace("discreet:Plain", "tinyunet:Segmenter")
    outcome = trained(sites, text.replace("[model]", 'mask = "image"\n[model]'))[1].outcome
    assert outcome.metrics["test_dice"] > 0.6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (study("size = 65"), "fails on most examples"),
        (study('kept = ["0"]'), "without its own `train`, `dataset` or `kept`"),
        (study() + "[training]\nbatch_size = 8", "batch_size has no use"),
    ],
)
def test_what_cannot_be_private_is_refused(sites, text, message):
    with pytest.raises(CosiloError, match=message):
        trained(sites, text)
