"""Early stopping, and the validation rows that it watches."""

import numpy as np
import polars as pl
import pytest
from federation import fit, method_of, recorded, rows_of, typed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from cosilo.core.arrays import under
from cosilo.core.errors import CosiloError
from cosilo.learning.cells.columns import UNIT
from cosilo.learning.training.validation import set_aside

MODELS = {
    "mlp": 'kind = "mlp"\ntarget = "y"\n[training]',
    "trees": 'kind = "trees"\ntarget = "y"\n[training]',
    "logistic": 'kind = "logistic"\ntarget = "y"\n[training]\nstrategy = "fedavg"',
    "cox": 'kind = "cox"\ntime = "t"\nevent = "y"\n[training]\nstrategy = "fedavg"',
}


def study(kind, training, features=""):
    return (
        f'[features]\na = "number"\nb = "number"\n{features}\n[model]\n{MODELS[kind]}\n{training}'
    )


def patients(size, events, seed=0):
    rng, y = np.random.default_rng(seed), np.arange(size) < events
    columns = {"a": rng.normal(size=size) + y, "b": rng.normal(size=size), "t": rng.random(size)}
    return pl.DataFrame(columns | {"y": y})


def dealt(frame, silos=4):
    return [frame[i::silos] for i in range(silos)]


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_outcome_gives_a_trained_network(seed):
    train, test = patients(640, 20, seed), patients(4000, 125, 9)
    outcome = fit(study("mlp", "patience = 5"), dealt(train), dealt(test))[2]
    pooled = LogisticRegression().fit(train["a", "b"].to_numpy(), train["y"])
    best = roc_auc_score(test["y"], pooled.decision_function(test["a", "b"].to_numpy()))
    assert outcome.metrics["test_auroc"] > best - 0.06 and outcome.metrics["test_accuracy"] > 0.96


@pytest.mark.parametrize("kind", MODELS)
def test_the_test_rows_choose_nothing(kind):
    toml, train, test = (
        study(kind, "rounds = 12\npatience = 2"),
        patients(600, 150),
        patients(90, 30),
    )
    fits = [fit(toml, dealt(train), dealt(t))[1] for t in (test, test.with_columns(~pl.col("y")))]
    np.testing.assert_equal(fits[0].model, fits[1].model)
    (table,) = fits[0].outcome.tables["early_stopping"]
    assert table["validation_rows"] == pytest.approx(120, abs=6) and table["rounds_kept"] > 0
    assert fits[0].outcome.rows == 600
    assert f"round {table['stopped_at_round']}," in fits[0].outcome.notes[-1]


def test_the_model_has_the_least_loss_on_rows_that_it_was_not_trained_on():
    method = method_of(study("mlp", "patience = 3\nserver_learning_rate = 0.1"), 4)
    silos = rows_of(method, dealt(patients(300, 100)))
    result, sums = recorded(method, silos)
    aside = pl.concat(s.train.filter(set_aside(s.train, ["y"], 0.2, s.silo)) for s in silos)
    rounds = [made for made in sums if made.sum.per_round]
    losses = [log_loss(aside["y"], method.predict(m.state, aside)["prediction"]) for m in rounds]
    best = 1 + np.argmin(losses[1:])
    assert len(rounds) == best + 4 and rounds[0].total["size"] == 300 - aside.height
    np.testing.assert_equal(result.model["weights"], rounds[best].state["weights"])


@pytest.mark.parametrize("kind", ["mlp", "trees", "logistic"])
def test_a_target_that_the_untrained_model_meets_still_trains_it(kind):
    outcome = fit(study(kind, "stop_at = 0.0"), dealt(patients(400, 100)))[2]
    assert outcome.tables["early_stopping"][0]["rounds_kept"] == 1


def test_stop_at_is_a_value_of_the_studys_metric_beside_patience():
    method = method_of(study("mlp", "stop_at = 0.7\npatience = 20"), 4)
    _, sums = recorded(method, rows_of(method, dealt(patients(1200, 400))))
    totals = [under("validation", made.total) for made in sums if made.sum.per_round]
    *before, last = (method.metrics(total)["auroc"] for total in totals[1:])
    assert max(before, default=0) < 0.7 <= last


def test_sampled_rounds_are_compared_on_the_same_silos():
    """Some silos' rows are far easier, so the least loss of a round says only who was drawn."""
    silos = [patients(100, 50 if i < 4 else 5, i) for i in range(8)]
    toml = study("mlp", 'rounds = 12\npatience = 3\nsample = 0.85\nstrategy = "fedavg"')
    toml += "\nlearning_rate = 0.002"
    assert fit(toml, silos)[2].tables["early_stopping"][0]["rounds_kept"] == 12


def test_a_patient_is_set_aside_whole_and_each_class_gives_its_share():
    method = method_of(study("mlp", ""))
    visits = pl.concat([patients(200, 20).with_row_index("id")] * 3)
    frame = typed(method, visits, "id")
    aside = set_aside(frame, ["y"], 0.2, "north")
    assert not set(frame.filter(aside)[UNIT]) & set(frame.filter(~aside)[UNIT])
    assert (aside.sum(), frame.filter(aside)["y"].sum()) == (120, 12)


def test_too_few_events_or_holders_of_validation_rows_are_refused():
    with pytest.raises(CosiloError, match=r"(?i)min_cell.*remove patience|patience.*min_cell"):
        fit(study("mlp", "patience = 5"), dealt(patients(400, 8)))
    frame = patients(402, 100)
    with pytest.raises(CosiloError, match=r"min_silos.*remove patience"):
        fit(study("mlp", "patience = 5"), [frame[:400:2], frame[1:400:2], frame[400:401]])


def test_a_level_that_is_left_with_a_few_training_rows_is_refused():
    frames = dealt(patients(400, 100))
    aside = set_aside(typed(method_of(study("mlp", "")), frames[0]), ["y"], 0.2, "silo0")
    frames = [frame.with_columns(c=pl.lit("x")) for frame in frames]
    frames[0][np.flatnonzero(aside)[:3].tolist(), "c"] = "z"
    for frame in frames[1:]:
        frame[50, "c"] = "z"
    assert fit(study("logistic", "", 'c = ["x", "z"]'), frames)
    with pytest.raises(CosiloError, match=r"Remove patience.*'z'"):
        fit(study("logistic", "patience = 5", 'c = ["x", "z"]'), frames)


@pytest.mark.parametrize("kind", ["mlp", "trees"])
@pytest.mark.parametrize(
    ("training", "message"),
    [("rounds = 1\npatience = 2", "nothing to watch"), ("stop_at = 85", "from 0 to 1")],
)
def test_a_setting_that_could_not_stop_anything_is_refused(kind, training, message):
    with pytest.raises(CosiloError, match=message):
        method_of(study(kind, training))
