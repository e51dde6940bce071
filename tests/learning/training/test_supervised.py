"""What trees and networks share: their target, and their care with sparse features."""

import numpy as np
import polars as pl
import pytest
from federation import fit, method_of, recorded, rows_of, typed

from cosilo.core.errors import CosiloError

X = np.linspace(-1, 1, 300)


def study(kind, model="", features=""):
    return (
        f'[features]\nx = "number"\n{features}\n[model]\nkind = "{kind}"\ntarget = "y"\n{model}\n'
        "[training]\nrounds = 20"
    )


def dealt(**columns):
    return [pl.DataFrame({"x": X} | columns)[i::3] for i in range(3)]


@pytest.mark.parametrize("kind", ["trees", "mlp"])
@pytest.mark.parametrize(
    ("model", "features", "rises"),
    [
        ("", 'y = ["well", "ill"]', True),
        ('classes = ["ill", "well"]', "", False),
        ('positive = "ill"', 'y = ["ill", "well"]', True),
    ],
)
def test_the_positive_class_is_the_second_unless_named(kind, model, features, rises):
    frames = dealt(y=np.where(X > 0, "ill", "well"))
    method, result, _ = fit(study(kind, model, features), frames)
    risks = method.predict(result.model, typed(method, frames[0]))["prediction"]
    assert (risks[-1] > 0.5 > risks[0]) if rises else (risks[-1] < 0.5 < risks[0])


def test_a_held_out_class_that_training_lacks_counts_as_wrong():
    train, test = dealt(y=(X > 0) + 1), dealt(y=np.where(X > 0, 2, 9))
    *_, outcome = fit(study("trees", 'task = "multiclass"'), train, test)
    assert outcome.metrics["test_accuracy"] == pytest.approx(0.5, abs=0.01)


def totals(method, frames):
    result, sums = recorded(method, rows_of(method, frames))
    return [made.total for made in sums], result.outcome


@pytest.mark.parametrize("kind", ["trees", "mlp"])
def test_nothing_of_a_feature_that_one_silo_holds_reaches_a_sum(kind):
    method = method_of(study(kind, features='lab = "number"\nward = ["a", "b"]'))
    seen = []
    for seed in (0, 1):
        rng = np.random.default_rng(seed)
        held = [i % 3 == 0 and rng.random() < 0.8 for i in range(300)]
        lab = [rng.normal() if has else None for has in held]
        ward = [str(rng.choice(["a", "b"])) if has else None for has in held]
        sums, outcome = totals(method, dealt(lab=lab, ward=ward, y=X > 0))
        seen.append(sums)
    np.testing.assert_equal(*seen)
    assert "left out: 'lab', 'ward'" in outcome.notes[0]


@pytest.mark.parametrize("kind", ["trees", "mlp"])
def test_a_silo_without_rows_changes_nothing(kind):
    frames = dealt(y=X > 0)
    *_, three = fit(study(kind), frames)
    *_, four = fit(study(kind), [*frames, frames[0].clear()])
    assert four.metrics == pytest.approx(three.metrics)


def test_a_target_with_one_value_is_refused():
    with pytest.raises(CosiloError, match="nothing to learn"):
        fit(study("trees"), dealt(y=np.ones(300)))


@pytest.mark.parametrize(
    ("model", "features", "message"),
    [
        ('task = "regression"\nclasses = [1, 2]', "", "has no classes"),
        ('task = "binary"\nclasses = [1, 2, 3]', "", "has 3 classes"),
        ('task = "regression"\npositive = 1', "", "positive is for"),
        ("classes = [1, 2]\npositive = 3", "", "one of the classes"),
        ("classes = [1, 1]", "", "each once"),
        ("classes = [1, 2]", "y = [2, 1]", "keep one"),
    ],
)
def test_a_contradictory_target_is_refused(model, features, message):
    with pytest.raises(CosiloError, match=message):
        method_of(study("mlp", model, features))
