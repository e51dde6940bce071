import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from federation import fit
from imaging import install
from sites import FEATURES, patients

from cosilo.core.errors import CosiloError
from cosilo.learning.model import Model
from cosilo.registry.models.lookup import champion, load
from cosilo.registry.models.promotion import Comparison, verdict
from cosilo.registry.store import Store


@pytest.mark.parametrize(
    ("holder", "compared", "metrics", "moves", "reason"),
    [
        (None, Comparison("auroc", None, None), {"test_auroc": 0.6}, True, "first champion"),
        (None, Comparison("auroc", None, None), {"train_auroc": 0.9}, False, "no held-out"),
        (1, Comparison("auroc", 1, (0.8, 0.7)), {}, True, "0.8 against 0.7"),
        (1, Comparison("auroc", 1, (0.7, 0.7)), {}, True, "replaces"),
        (1, Comparison("auroc", 1, (0.700001, 0.700002)), {}, False, "0.700001 against 0.700002"),
        (1, Comparison("rmse", 1, (0.8, 0.7)), {}, False, "is worse"),
        (1, Comparison("rmse", 1, (0.6, 0.7)), {}, True, "replaces"),
        (1, Comparison("auroc", 1, (float("nan"), 0.7)), {}, False, "stays"),
        (1, Comparison("auroc", 1, (0.8, 0.7), 0.2), {}, False, "noise hides"),
        (1, Comparison("rmse", 1, (0.5, 0.7), 0.1), {}, True, "replaces"),
        (1, Comparison("rmse", 1, (0.9, 0.7), 0.1), {}, False, "is worse"),
        (1, Comparison("auroc", 1, None), {"test_auroc": 0.99}, False, "could not be scored"),
        (1, Comparison("auroc", 1, None, rehearsals=(False, True)), {}, True, "a rehearsal's"),
        (1, Comparison("auroc", 1, None, rehearsals=(True, False)), {}, False, "the real silos"),
        (2, Comparison("auroc", 1, (0.9, 0.7)), {}, False, "during this run"),
        (2, Comparison("auroc", None, None), {"test_auroc": 0.99}, False, "during this run"),
    ],
)
def test_the_alias_moves_only_when_that_is_earned(holder, compared, metrics, moves, reason):
    moved, words = verdict(3, holder, compared, metrics)
    assert moved == moves and reason in words


def test_a_name_means_the_champion_or_else_the_latest(store, trial, name):
    def run(mark, compared, metrics):
        tracker = trial.start(store, name)
        summary = trial.summary(tracker, name, replace(trial.outcome, plots={}, metrics=metrics))
        model = Model(trial.model.analysis, trial.model.arrays | {"mark": np.array(mark)})
        tracker.finish(summary, {name: model}, {name: compared})
        model, uri = load(store, name)
        assert uri == f"models:/{name}/{model.arrays['mark']}"
        return int(model.arrays["mark"])

    held_out = {"test_auroc": 0.7}
    assert run(1, Comparison("auroc", None, None), {}) == 1
    assert champion(store, name) is None
    assert run(2, Comparison("auroc", None, None), held_out) == 2
    assert run(3, Comparison("auroc", 2, (0.6, 0.7)), held_out) == 2
    assert load(store, f"models:/{name}/latest")[1] == f"models:/{name}/3"
    assert load(store, f"models:/{name}@champion")[1] == f"models:/{name}/2"
    assert run(4, Comparison("auroc", 2, (0.8, 0.7)), held_out) == 4
    assert champion(store, name)[1] == 4
    store.client().delete_model_version(name, "3")
    with pytest.raises(CosiloError, match="it was deleted"):
        load(store, f"models:/{name}/3")


@pytest.mark.parametrize(
    ("change", "model", "held_out", "holder", "words"),
    [
        ('"bias"', "", True, 2, "version 1 no longer loads"),
        ('"bias"', "", False, 1, "It no longer loads here (The installed package builds another"),
        ('"bias"', "positive = 0", True, 1, "It no longer loads here"),
        ("nothing", "positive = 0", True, 1, "Its [model] differs"),
    ],
)
def test_a_champion_that_its_package_no_longer_builds_gives_way(
    store, trial, name, tmp_path, monkeypatch, change, model, held_out, holder, words
):
    def run(source, more, rival, metrics):
        sys.modules.pop("softmax", None)
        (folder := tmp_path / str(rival)).mkdir()
        install(monkeypatch, folder, "softmax", source)
        text = f'[model]\nkind = "recipe"\npackage = "softmax:Softmax"\ntarget = "died"\n{more}'
        silos = [patients(seed, 60) for seed in range(3)]
        method, result, _ = fit(f"{FEATURES}{text}\n[training]\nrounds = 1", silos)
        tracker = trial.start(store, name)
        summary = trial.summary(tracker, name, replace(trial.outcome, plots={}, metrics=metrics))
        models = {name: Model(method.analysis, result.model)}
        return tracker.finish(summary, models, {name: Comparison("auroc", rival, None)})

    source, scores = (Path(__file__).parents[3] / "docs/softmax.py").read_text(), {"test_auroc": 1}
    run(source, "", None, scores)
    summary = run(source.replace(change, '"intercept"'), model, 1, scores if held_out else {})
    assert words in summary.analyses[name].promotion
    assert champion(store, name)[1] == holder


def test_a_name_never_means_a_rehearsals_model_beside_a_real_one(store, trial, name):
    for rehearsal, metrics in ((False, {}), (True, {"test_auroc": 0.9})):
        tracker = trial.start(store, name)
        summary = trial.summary(tracker, name, replace(trial.outcome, plots={}, metrics=metrics))
        compared = Comparison("auroc", None, None, rehearsals=(rehearsal, None))
        tracker.finish(summary, {name: trial.model}, {name: compared})
    assert load(store, name)[1] == f"models:/{name}/1"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("admisions", "did you mean 'admissions'"),
        ("models:/admissions@champoin", "did you mean 'champion'"),
        ("models:/admissions/champion", "did you mean models:/admissions@champion"),
        ("models:/admissions/7", "its latest is 1"),
        ("it's", "No model is named"),
        ("runs:/abc/model", "names no model"),
        ("", "names no model"),
    ],
)
def test_a_wrong_reference_says_what_to_write(store, finished, reference, message):
    with pytest.raises(CosiloError, match=message):
        load(store, reference)


def test_looking_for_a_model_makes_no_store(tmp_path):
    with pytest.raises(CosiloError, match="run a study first"):
        load(Store(tmp_path), "admissions")
    assert not list(tmp_path.iterdir())
