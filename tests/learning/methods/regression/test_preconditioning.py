import numpy as np
import pytest
from federation import fit, method_of, recorded, rows_of
from pooled import FEATURES, column, patients, sites

from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here

DATA = patients(1500)
KINDS = ["linear", "logistic", "poisson", "cox"]
TEXTBOOK = [
    {"x": [1.0, 1.5, 2.0], "y": [110, 160, 210]},
    {"x": [0.8, 1.2], "y": [90, 130]},
    {"x": [2.5, 3.0, 3.5], "y": [260, 310, 360]},
]


def study(kind, training="", strategy="fedavg", model=""):
    roles = 'time = "time"\nevent = "event"' if kind == "cox" else f'target = "{kind}"'
    return f"""{FEATURES}[model]\nkind = "{kind}"\n{roles}\n{model}
        [training]\nstrategy = "{strategy}"\n{training}"""


def gap(kind, data, training="", strategy="fedavg"):
    """The largest distance from the exact fit, in standard errors."""
    exact = fit(study(kind, strategy="newton"), sites(data), min_cell=1)[2]
    found = fit(study(kind, training, strategy), sites(data), min_cell=1)[2]
    assert "std_error" not in found.coefficients["age"]
    return np.abs((column(found) - column(exact)) / column(exact, "std_error")).max()


@pytest.mark.parametrize(("rounds", "weight"), [(1, 82.529289), (2, 99.821485), (3, 103.944234)])
def test_the_textbook_case(rounds, weight):
    toml = f"""features.x = "number"
        [model]
        kind = "linear"
        target = "y"
        intercept = false
        standardize = false
        initial = {{ x = 10.0 }}
        [training]
        strategy = "fedavg"
        rounds = {rounds}
        local_epochs = 5
        learning_rate = 0.05
        batch_size = "all"
        """
    assert fit(toml, TEXTBOOK)[2].coefficients == {
        "x": {"estimate": pytest.approx(weight, abs=1e-6)}
    }


@pytest.mark.parametrize("kind", KINDS)
def test_defaults_reach_the_pooled_fit(kind):
    assert gap(kind, DATA) < 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_defaults_reach_it_with_a_rare_outcome_and_a_strong_skewed_feature(kind):
    rng, data = np.random.default_rng(2), patients(20_000)
    dose = rng.lognormal(data.site, 0.7)
    eta = -6.5 + 2.5 * (data.arm == "c") + 0.1 * np.minimum(dose, 60)
    seen = (rng.logistic(eta) > 0) * 1.0
    counts = rng.poisson(np.exp(eta)) * 1.0
    data = data.assign(dose=dose, logistic=seen, event=seen, poisson=counts)
    assert gap(kind, data) < 0.1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("strategy", "training"),
    [
        ("fedavg", "local_epochs = 5"),
        ("fedavg", "batch_size = 64"),
        ("fedavg", "local_epochs = 3\nlearning_rate = 0.1"),
        ("fedprox", "local_epochs = 5"),
        ("scaffold", "local_epochs = 5"),
        ("fedavgm", ""),
        ("fedadam", ""),
        ("fedyogi", ""),
    ],
)
def test_other_settings_end_near_it_when_one_small_silo_holds_a_level(kind, strategy, training):
    data = DATA.assign(arm=DATA.arm.mask((DATA.site < 2) & (DATA.arm == "c"), "a"))
    assert gap(kind, data, training, strategy) < (2 if strategy in ("fedadam", "fedyogi") else 1)


@pytest.mark.parametrize("rounds", range(1, 8))
def test_the_last_round_never_leaves_a_worse_model(rounds):
    data = DATA.assign(dose=np.exp(DATA.age / 4))
    data["poisson"] = np.random.default_rng(0).poisson(1e-7 * data.dose + 0.01) * 1.0
    method = method_of(study("poisson", f"rounds = {rounds}"))
    result, sums = recorded(method, rows_of(method, sites(data)))
    least = min(made.total["loss"] for made in sums if made.sum.per_round) / len(data)
    assert result.outcome.metrics["train_loss"] <= least * (1 + 1e-9)


def test_raw_terms_need_no_learning_rate_either():
    found = fit(study("logistic", model="standardize = false"), sites(DATA))[2]
    assert column(found) == pytest.approx(column(fit(study("logistic"), sites(DATA))[2]))


@pytest.mark.parametrize("kind", KINDS)
def test_sampling_silos_ends_near_the_pooled_fit(kind):
    assert gap(kind, DATA.assign(site=DATA.site * 4 + DATA.index % 4), "sample = 0.5") < 2


def test_ridge_means_the_same_as_in_the_exact_fit():
    exact, found = (
        fit(study("linear", strategy=strategy, model="ridge = 0.5"), sites(DATA))[2]
        for strategy in ("newton", "fedavg")
    )
    assert column(found) == pytest.approx(column(exact))


def test_a_warm_start_begins_at_the_earlier_model():
    _, result, first = fit(study("logistic"), sites(DATA))
    again = method_of(study("logistic", "rounds = 1\nlearning_rate = 1e-12"))
    result, _ = fit_here(again, rows_of(again, sites(DATA[:700])), result.model)
    assert column(result.outcome) == pytest.approx(column(first))


@pytest.mark.parametrize(
    ("change", "training", "note"),
    [
        ({"dose": DATA.age}, "", "'age', 'dose' are collinear"),
        ({"logistic": DATA.logistic * (DATA.arm != "c")}, "", "'arm=c' had not converged"),
        ({}, "rounds = 2\nlearning_rate = 0.01", "had not converged"),
    ],
)
def test_coefficients_that_are_not_the_pooled_ones_say_so(change, training, note):
    outcome = fit(study("logistic", training), sites(DATA.assign(**change)))[2]
    assert note in outcome.notes[0]


@pytest.mark.parametrize("kind", KINDS)
def test_divergence_gives_no_model(kind):
    with pytest.raises(CosiloError, match="learning_rate"):
        fit(study(kind, "learning_rate = 1e4"), sites(DATA))
