"""The covariance, joint tests and splines' curves."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from federation import fit
from pooled import FEATURES, NAMES, patients, sites, terms
from scipy import stats

from cosilo.learning.features.design import spline_terms

DATA = patients()
KNOTS = [40, 50, 58, 70]
SPLINE = f'features = {{ age = {{ knots = {KNOTS} }}, dose = "number", arm = ["a", "b", "c"] }}\n'


def model(kind, more=""):
    return f'[model]\nkind = "{kind}"\ntarget = "{kind}"\n{more}'


def matrix(outcome):
    return pd.DataFrame(outcome.tables["covariance"]).set_index("term")


def by_term(outcome):
    return {row["term"]: row for row in outcome.tables["tests"]}


def spline(age):
    return np.column_stack([age, *spline_terms(np.asarray(age, float), KNOTS)])


@pytest.mark.parametrize("unit", [None, "patient"])
@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_the_covariance_and_a_joint_test_equal_statsmodels(kind, unit):
    outcome = fit(FEATURES + model(kind), sites(DATA), unit=unit)[2]
    how = {"cov_type": "cluster", "cov_kwds": {"groups": DATA[unit]}} if unit else {}
    family = sm.families.Binomial() if kind == "logistic" else None
    expected = sm.GLM(DATA[kind], terms(DATA), family).fit(tol=1e-13, **how)
    assert list(matrix(outcome)) == list(matrix(outcome).index) == NAMES
    assert matrix(outcome).to_numpy() == pytest.approx(expected.cov_params().to_numpy(), rel=1e-5)
    chi2 = expected.wald_test(np.eye(5)[3:], use_f=False, scalar=True).statistic
    freedom = DATA.patient.nunique() - 1 if unit else 895 if kind == "linear" else None
    p = stats.f.sf(chi2 / 2, 2, freedom) if freedom else stats.chi2.sf(chi2, 2)
    tests = by_term(outcome)
    assert list(tests) == ["age", "dose", "arm"]
    assert [*tests["arm"].values()][1:] == pytest.approx([chi2, 2, p], 1e-5)
    assert tests["age"]["p_value"] == pytest.approx(outcome.coefficients["age"]["p_value"])


def test_a_cox_model_has_them_too():
    study = FEATURES + '[model]\nkind = "cox"\ntime = "time"\nevent = "event"'
    outcome, x = fit(study, sites(data := DATA[:200]))[2], terms(DATA[:200])[NAMES[1:]]
    expected = sm.PHReg(data.time, x, data.event, strata=data.site, ties="efron").fit()
    assert matrix(outcome).to_numpy() == pytest.approx(expected.cov_params(), rel=1e-5)
    chi2 = expected.wald_test(np.eye(4)[2:], scalar=True).statistic
    assert by_term(outcome)["arm"]["chi2"] == pytest.approx(chi2, 1e-5)


def test_a_spline_is_tested_for_bends_and_drawn_for_each_level_that_it_interacts_with():
    outcome = fit(SPLINE + model("logistic", 'interactions = ["age:arm"]'), sites(DATA))[2]
    arms, basis = terms(DATA)[NAMES[3:]].to_numpy(), spline(DATA.age)
    products = (basis[:, :, None] * arms[:, None, :]).reshape(len(DATA), 6)
    x = np.column_stack([np.ones(len(DATA)), basis, DATA.dose, arms, products])
    expected, tests = sm.Logit(DATA.logistic, x).fit(disp=0, tol=1e-12), by_term(outcome)
    for name, places in {
        "age": [1, 2, 3],
        "age, non-linear": [2, 3],
        "age, with its interactions": [1, 2, 3, *range(7, 13)],
        "age:arm": [*range(7, 13)],
    }.items():
        chi2 = expected.wald_test(np.eye(13)[places], scalar=True).statistic
        assert (tests[name]["chi2"], tests[name]["df"]) == pytest.approx((chi2, len(places)), 1e-5)
    assert outcome.plots["coefficients"].labels == ["dose", "arm=b", "arm=c"]
    lines = outcome.plots["spline_1"].lines
    assert [line.label for line in lines] == ["arm=a", "arm=b", "arm=c"]
    contrast = np.zeros(13)
    contrast[[1, 2, 3]] = contrast[[7, 9, 11]] = (spline([70]) - spline([50]))[0]
    test, line = expected.t_test(contrast), lines[1]
    assert (line.x[0], line.x[-1], line.y[line.x.index(50)]) == (40, 70, 1)
    found = np.log([line.y[-1], line.low[-1], line.high[-1]])
    assert found == pytest.approx([*test.effect, *test.conf_int()[0]], 1e-5)


def test_a_penalised_spline_has_a_curve_and_no_band_or_tests():
    outcome = fit(SPLINE + model("linear", "ridge = 0.1"), sites(DATA))[2]
    (line,) = outcome.plots["spline_1"].lines
    slopes = [outcome.coefficients[name]["estimate"] for name in ("age", "age'", "age''")]
    assert line.y == pytest.approx((spline(line.x) - spline([50])) @ slopes)
    assert line.low is None and not {"tests", "covariance"} & outcome.tables.keys()


def with_cell(size, rows_each=1):
    """A flag that so many patients of arm a have, and many of the other arms."""
    flag = (DATA.arm != "a") & (DATA.index % 2 == 0)
    cell = DATA.index[DATA.arm == "a"][: size * rows_each]
    data = DATA.assign(flag=flag | DATA.index.isin(cell), patient=DATA.index)
    data.loc[cell, ["patient", "site"]] = np.c_[np.repeat(cell[:size], rows_each), 0 * cell]
    return data.astype({"flag": float})


FLAGGED = FEATURES.replace(" }", ', flag = "number" }') + model("linear", "robust = false")


@pytest.mark.parametrize("size", [0, 5])
def test_the_inverse_of_a_whole_covariance_is_the_cross_tabulation(size):
    outcome = fit(FLAGGED, sites(with_cell(size)), min_cell=5)[2]
    products = np.linalg.inv(matrix(outcome).to_numpy())
    products *= len(DATA) / products[0, 0]
    assert products[5, 0] - products[5, 3:5].sum() == pytest.approx(size, abs=1e-6)


@pytest.mark.parametrize(("size", "rows_each"), [(1, 1), (4, 1), (1, 6)])
def test_features_that_share_a_small_cell_have_no_covariances(size, rows_each):
    data = with_cell(size, rows_each)
    outcome = fit(FLAGGED, sites(data), unit="patient", min_cell=5)[2]
    expected = sm.OLS(data.linear, terms(data).assign(flag=data.flag)).fit().cov_params().to_numpy()
    found, shown = matrix(outcome).to_numpy(), np.eye(6, dtype=bool)
    shown[:3, :3] = True
    assert (found[~shown] == "suppressed").all()
    assert found[shown].astype(float) == pytest.approx(expected[shown])
    assert any("'arm'" in note and "'flag'" in note for note in outcome.notes)


def test_nor_has_a_number_that_few_of_a_level_have():
    data = with_cell(1)
    outcome = fit(FLAGGED, sites(data.assign(flag=data.flag * data.years)), min_cell=5)[2]
    assert matrix(outcome).loc["flag", "Intercept"] == "suppressed"


@pytest.mark.parametrize("knots", [4, KNOTS])
def test_nor_has_a_spline_whose_end_holds_few_of_a_level(knots):
    flag = (DATA.age < 45) | (DATA.index == DATA.age.idxmax())
    study = FLAGGED.replace('age = "number"', f"age = {{ knots = {knots} }}")
    outcome = fit(study, sites(DATA.assign(flag=flag * 1.0)))[2]
    assert matrix(outcome).loc["flag", "age'"] == "suppressed"
