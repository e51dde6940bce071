"""Negative binomial and ordinal models, Firth's correction, and a logistic model's offset."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from consortium import Archives
from federation import fit, method_of, typed
from pooled import FEATURES, assert_exact, column, sites, terms
from r_regressions import answer, assert_as_in_r, unlike_sites
from scipy.special import expit

from cosilo.core.errors import CosiloError
from cosilo.learning.leverage.summands import outline

DATA = unlike_sites()
COUNTS = FEATURES + '[model]\nkind = "negative_binomial"\ntarget = "poisson"\nexposure = "years"\n'
GRADES = FEATURES + '[model]\nkind = "ordinal"\ntarget = "grade"\nclasses = [0, 1, 2, 3]\n'
SEPARATED = FEATURES + '[model]\nkind = "logistic"\ntarget = "separated"\n'
OFFSET = FEATURES + '[model]\nkind = "logistic"\ntarget = "logistic"\noffset = "log_years"\n'


def test_a_negative_binomial_model_equals_mass():
    estimates, errors, (theta, *clustered) = answer("negative_binomial")
    outcome = fit(COUNTS, sites(DATA))[2]
    assert_as_in_r(outcome, estimates, errors)
    assert outcome.metrics["theta"] == pytest.approx(theta, 1e-4)
    assert_as_in_r(fit(COUNTS, sites(DATA), unit="patient")[2], estimates, clustered)


def test_counts_that_vary_little_give_the_poisson_model():
    data = DATA.assign(poisson=np.round(DATA.years * np.exp(1 + DATA.dose)))
    outcome = fit(COUNTS, sites(data))[2]
    expected = sm.GLM(data.poisson, terms(data), sm.families.Poisson(), exposure=data.years).fit()
    assert_as_in_r(outcome, expected.params, expected.bse.to_numpy())
    assert outcome.metrics["alpha"] == 0 and "theta" not in outcome.metrics


def test_an_ordinal_model_equals_mass_and_predicts_each_class():
    estimates, errors, clustered = (np.roll(values, 3) for values in answer("ordinal"))
    method, result, outcome = fit(GRADES + 'treatment = "arm"', sites(DATA))
    assert list(outcome.coefficients)[:4] == ["0|1", "1|2", "2|3", "age"]
    assert_as_in_r(outcome, estimates, errors)
    assert_as_in_r(fit(GRADES, sites(DATA), unit="patient")[2], estimates, clustered)
    assert outcome.tables["effects"][0]["estimate"] == pytest.approx(np.exp(estimates[5]), 1e-4)
    chances = method.predict(result.model, typed(method, DATA.to_dict("list")))[:, 1:].to_numpy()
    below = expit(estimates[:3] - terms(DATA).to_numpy()[:, 1:] @ estimates[3:, None])
    assert chances.cumsum(axis=1)[:, :3] == pytest.approx(below, abs=1e-4)
    loss = -np.log(chances[DATA.index, DATA.grade]).mean()
    assert outcome.metrics["train_loss"] == pytest.approx(loss)


def test_each_class_of_an_ordinal_outcome_is_tested_for_leverage():
    flags = np.zeros(4, bool)
    found = {"two_valued": flags, "few_missing": flags, "tested": False, "unused": flags[:0]}
    names = {summand.name for summand in outline(method_of(GRADES), found)}
    assert {"grade=1", "grade=2", "grade=3"} <= names


def test_separation_names_firths_correction_which_equals_brglm2():
    with pytest.raises(CosiloError, match=r"Separation.*'arm=c'.*Set firth = true"):
        fit(SEPARATED, sites(DATA))
    assert_as_in_r(fit(SEPARATED + "firth = true", sites(DATA))[2], *answer("firth")[:2])


def test_in_a_table_firths_correction_adds_a_half_to_each_cell():
    study = SEPARATED.replace('age = "number", dose = "number", ', "") + "firth = true"
    cells = DATA.groupby("arm").separated.agg(["sum", "count"])
    logits = np.log((cells["sum"] + 0.5) / (cells["count"] - cells["sum"] + 0.5))
    found = column(fit(study, sites(DATA))[2])
    assert found == pytest.approx([logits.a, logits.b - logits.a, logits.c - logits.a], 1e-5)


def test_a_logistic_offset_equals_statsmodels_and_enters_predictions():
    method, result, outcome = fit(OFFSET, sites(data := DATA.assign(log_years=DATA.log_years + 9)))
    family = sm.families.Binomial()
    expected = sm.GLM(data.logistic, terms(data), family, offset=data.log_years).fit(tol=1e-13)
    assert_exact(outcome, expected.params, expected.bse)
    risks = method.predict(result.model, typed(method, data.to_dict("list")))["prediction"]
    assert risks.to_numpy() == pytest.approx(expected.mu)


def test_an_offset_cannot_narrow_the_fit_to_a_few_patients():
    certain = (2 * DATA.logistic - 1) * (16 + DATA.years)
    data = DATA.assign(log_years=certain.mask(DATA.index < 3, 0))
    with pytest.raises(CosiloError, match="in doubt for too few patients"):
        fit('features = { age = "number" }\n' + OFFSET.removeprefix(FEATURES), sites(data))


def test_an_offset_that_is_no_logit_is_a_fault(tmp_path):
    frames = dict(zip("xyz", map(pl.DataFrame, sites(DATA)[4:7]), strict=True))
    with pytest.raises(CosiloError, match="too large to be log odds"):
        Archives(tmp_path, frames).run(OFFSET.replace("log_years", "linear"))


@pytest.mark.parametrize(
    ("study", "message"),
    [
        (COUNTS + "ridge = 1", "Kind 'negative_binomial' needs"),
        (COUNTS + 'site = "fixed"', "site is not for this kind"),
        (GRADES + '[training]\nstrategy = "fedavg"', "Kind 'ordinal' needs"),
        (GRADES.replace(", 2, 3]", "]"), 'For two, set kind = "logistic"'),
        (GRADES.replace("3]", "3, 4]"), "No silo has a row of class '4'"),
        (SEPARATED + "firth = true\nridge = 1", "firth needs"),
        (OFFSET + "[privacy]\nepsilon = 1\ndelta = 1e-6", "offset needs"),
    ],
    ids=lambda text: text[-20:],
)
def test_what_has_no_meaning_is_refused(study, message):
    with pytest.raises(CosiloError, match=message):
        fit(study, sites(DATA))
