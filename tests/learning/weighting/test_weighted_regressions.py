import numpy as np
import polars as pl
import pytest
from federation import fit, method_of
from pooled import column, sites
from r_weights import CASES, COLUMN, LEVELS, answer, gap, observed, propensity, study

from cosilo.core.errors import CosiloError
from cosilo.learning.methods.regression import sandwich
from cosilo.learning.model import Model
from cosilo.learning.predict import predict

DATA = observed()
ATE = study("linear", propensity())


def outcome_of(text, data=DATA, **terms):
    return fit(text, sites(data), **terms)[2]


@pytest.mark.parametrize("name", CASES)
def test_as_in_r(name):
    text, read, _ = CASES[name]
    outcome = outcome_of(text, unit="patient" if "clustered" in name else None)
    assert gap(read(outcome), answer(name)) < 1e-4


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("linear")])
def test_errors_are_as_in_r_when_rows_are_taken_in_blocks(name, monkeypatch):
    monkeypatch.setattr(sandwich, "_ROWS_AT_ONCE", 37)
    test_as_in_r(name)


def test_balance_and_effective_sizes_as_in_r():
    tables, (before, after, sizes) = outcome_of(ATE).tables, answer("balance")
    balance = pl.DataFrame(tables["balance"])
    assert balance["term"].to_list() == ["age", "dose", "arm=b", "arm=c"]
    assert balance["smd_before"].to_numpy() == pytest.approx(before, abs=5e-4)
    assert balance["smd_after"].to_numpy() == pytest.approx(after, abs=5e-4)
    assert [row["effective_size"] for row in tables["weights"]] == pytest.approx(sizes, abs=0.05)


def test_overlap_weights_balance_every_term_exactly():
    features = LEVELS.replace("{", "{ age = { knots = 4 },")
    more = ', interactions = ["age:arm"]'
    outcome = outcome_of(study("linear", propensity("overlap", more), features=features))
    assert list(outcome.coefficients) == ["Intercept", "treated=1"]
    assert [row["smd_after"] for row in outcome.tables["balance"]] == [0] * 4


def test_a_small_cell_of_an_arm_hides_its_features_balance():
    rare = (DATA.arm == "c") & (DATA.treated == 1)
    data = DATA[~rare | (rare.cumsum() <= 3)]
    rows = outcome_of(study("linear", propensity("overlap")), data).tables["balance"]
    assert [row["smd_before"] == "suppressed" for row in rows] == [False, False, True, True]


def test_each_subgroups_effect_is_its_weighted_difference():
    more = ', treatment = "treated", subgroups = ["arm"]'
    outcome = outcome_of(study("linear", COLUMN, more, LEVELS))
    sums = DATA.assign(y=DATA.linear * DATA.w).groupby(["treated", "arm"])[["y", "w"]].sum()
    means = sums.y / sums.w
    found = [row["estimate"] for row in outcome.tables["effects"] if row["subgroup"]]
    assert found == pytest.approx((means[1] - means[0]).tolist())


def test_an_analysis_takes_its_confounders_levels_from_the_study():
    named = ATE.replace("model =", 'analyses.a.features = ["treated"]\nanalyses.a.model =')
    assert column(outcome_of(named)) == pytest.approx(answer("linear, ate")[0])


@pytest.mark.parametrize("scale", [1e-7, 1e9])
def test_the_weights_scale_does_not_matter(scale):
    text, read, _ = CASES["poisson, column"]
    outcome = outcome_of(text, DATA.assign(w=DATA.w * scale))
    assert gap(read(outcome), answer("poisson, column")) < 1e-4


@pytest.mark.parametrize("weights", [COLUMN, propensity()])
def test_a_model_predicts_without_weights_or_confounders(weights):
    method, fitted, outcome = fit(study("linear", weights), sites(DATA))
    model = Model.from_bytes(Model(method.analysis, fitted.model).to_bytes())
    found = predict(model, pl.DataFrame({"treated": [1], "age": [0]}))["prediction"][0]
    assert found == pytest.approx(column(outcome)[:2].sum())


@pytest.mark.parametrize(
    "text, why",
    [
        (study("linear", propensity(), f", {COLUMN}"), "both say how"),
        (study("linear", 'propensity.features = ["age"]'), "Set treatment"),
        (ATE.replace('treatment = "treated"', 'treatment = "arm"').replace(', "arm"]', "]"), "two"),
        (ATE.replace('"dose"', '"treated"'), "'treated' is the treatment"),
        (ATE.replace('"dose"', '"linear"'), "'linear' is the treatment or the outcome"),
        (study("linear", propensity(more=', adjust = ["agee"]')), "did you mean 'age'"),
        (study("linear", propensity(more=', interactions = ["age:w"]')), "not in its features"),
        (study("linear", 'weights = "linear"'), "two roles"),
        (study("linear", COLUMN, ", robust = false"), "Only robust errors"),
        (study("linear", COLUMN, ", ridge = 1"), "weights needs"),
        (study("linear", COLUMN, ', site = "random"'), "does not go with weights"),
        (study("logistic", COLUMN, ", firth = true"), "does not go with weights"),
        ("validation.folds = 5\n" + ATE, "does not go with weights"),
        (study("cox", COLUMN, ", risk_at = [5]"), "does not go with weights"),
    ],
)
def test_settings_that_are_refused(text, why):
    with pytest.raises(CosiloError, match=why):
        method_of(text)


ARMS = study("linear", COLUMN, ', treatment = "treated"')
STEEP = np.random.default_rng(0).logistic(2 * (DATA.age - 55)) > 0


@pytest.mark.parametrize(
    "text, changed, why",
    [
        (ARMS, {"w": DATA.w * DATA.treated}, "zero, or nearly, in all rows of .?treated=0"),
        (study("linear", COLUMN), {"w": 0.0}, "zero, or nearly, in all rows"),
        (ARMS, {"w": DATA.w * (DATA.site < 2)}, "fewer than 3 silos"),
        (ARMS, {"w": np.where(DATA.site, 0.01, 1)}, "nearly all in one"),
        (ARMS, {"w": np.where(DATA.index < 3, 1e4, 1)}, "counts as fewer than 5"),
        (ATE, {"treated": (DATA.age > 55) * 1}, "propensity model: Separation.*age.*no overlap"),
        (ATE, {"treated": STEEP * 1}, "No overlap"),
        (ATE.replace("[0, 1]", '"number"'), {"treated": DATA.grade}, "besides 0 and 1"),
    ],
)
def test_weights_that_are_refused(text, changed, why):
    with pytest.raises(CosiloError, match=why):
        outcome_of(text, DATA.assign(**changed))
