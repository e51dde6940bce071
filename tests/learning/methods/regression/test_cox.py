import numpy as np
import pytest
import statsmodels.api as sm
from federation import fit, method_of, rows_of, sums_of, typed
from lifelines import CoxPHFitter
from lifelines.datasets import load_lung
from lifelines.utils.concordance import _concordance_summary_statistics
from pooled import FEATURES, NAMES, assert_exact, column, patients, sites, terms
from table_sites import Site

from cosilo.core.errors import CosiloError, DataError
from cosilo.learning.driver import fit_here
from cosilo.learning.methods.regression.risk_sets import RiskSets, Stratum, latest_first

DATA = patients(500)
X = terms(DATA)[NAMES[1:]]


def study(more="", time="month", features=FEATURES):
    return f'{features}[model]\nkind = "cox"\ntime = "{time}"\nevent = "event"\n{more}'


def lifelines_fit(time="month", penalizer=0.0, cluster_col=None):
    rows = X.join(DATA[[time, "event", "site", *filter(None, [cluster_col])]])
    tight = {"precision": 1e-12, "r_precision": 1e-16}
    return CoxPHFitter(penalizer=penalizer).fit(
        rows, time, "event", strata=["site"], cluster_col=cluster_col, fit_options=tight
    )


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize(("factor", "shift"), [(1, 0), (1e9, 0), (1e-6, 0), (1, 1e6)])
def test_matches_statsmodels_with_ties_and_in_any_units(ties, factor, shift):
    outcome = fit(study(f'ties = "{ties}"'), sites(DATA.assign(age=DATA.age * factor + shift)))[2]
    expected = sm.PHReg(DATA.month, X, DATA.event, strata=DATA.site, ties=ties).fit(tol=1e-12)
    units = np.array([factor, 1, 1, 1])
    assert_exact(outcome, expected.params / units, expected.bse / units)
    assert outcome.metrics["train_loss"] == pytest.approx(-expected.llf / len(DATA))


def test_matches_lifelines():
    outcome, expected = fit(study(), sites(DATA))[2], lifelines_fit()
    assert_exact(outcome, expected.params_, expected.standard_errors_)
    assert column(outcome, "hazard_ratio") == pytest.approx(expected.hazard_ratios_.to_numpy())
    assert column(outcome, "p_value") == pytest.approx(expected.summary["p"].to_numpy(), rel=1e-4)
    assert outcome.metrics["train_c_index"] == pytest.approx(expected.concordance_index_)


@pytest.mark.parametrize("unit", [1e-12, 0.1, 1e9])
def test_times_that_differ_by_rounding_error_tie(unit):
    entry = unit * np.random.default_rng(0).uniform(0, 2000, len(DATA))
    noisy = sites(DATA.assign(month=(entry + unit * DATA.month) - entry))
    outcome, expected = fit(study(), noisy, noisy)[2], lifelines_fit()
    assert_exact(outcome, expected.params_, expected.standard_errors_)
    assert outcome.metrics["test_c_index"] == pytest.approx(expected.concordance_index_)


def test_one_absurd_time_ties_no_others():
    data = DATA.assign(time=DATA.time.mask(DATA.time == DATA.time.max(), 1e15))
    expected = lifelines_fit("time")
    outcome = fit(study(time="time"), sites(data))[2]
    assert_exact(outcome, expected.params_, expected.standard_errors_)


@pytest.mark.parametrize("kind", ["cox", "survival"])
def test_a_negative_time_is_refused(kind, tmp_path):
    toml = study(features='features.x = "number"\n').replace("cox", kind)
    with pytest.raises(DataError, match="below 0"):
        Site(tmp_path).rows("month,event,x\n" + "4,1,2\n0,0,3\n" * 10 + "-7,1,1\n", study=toml)


def test_ridge_is_lifelines_penalizer():
    outcome = fit(study("ridge = 0.1"), sites(DATA))[2]
    expected = lifelines_fit(penalizer=0.1).params_.to_numpy()
    assert column(outcome) == pytest.approx(expected, abs=1e-6)


def test_robust_errors_match_lifelines():
    outcome = fit(study("robust = true", "time"), sites(DATA), unit="patient")[2]
    expected = lifelines_fit("time", cluster_col="patient")
    assert_exact(outcome, expected.params_, expected.standard_errors_)


def test_tied_rows_scores_add_up_to_the_gradient():
    rows = DATA.iloc[latest_first(DATA.month.to_numpy(), DATA.event.to_numpy())]
    x, weights = X.loc[rows.index].to_numpy(), np.array([0.01, 0.2, -0.3, 0.4])
    stratum = Stratum(x, rows.month.to_numpy(), rows.event.to_numpy(), rows.index.to_numpy(), True)
    expected = sm.PHReg(rows.month, x, rows.event, ties="efron").score(weights)
    assert -stratum.scores(weights).sum(axis=0) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [2, 17, 3000])
def test_concordance_counts_ties_as_lifelines_does(rows):
    time, event, risk = np.random.default_rng(rows).integers(0, [[9], [2], [37]], (3, rows)) * 1.0
    order = latest_first(time, event)
    right, tied, pairs = _concordance_summary_statistics(time, -risk, event)
    found = RiskSets(time[order], event[order]).concordance(risk[order])
    assert found == (2 * right + tied, 2 * pairs)


def test_a_prediction_is_the_sum_of_coefficients_times_terms():
    method, result, outcome = fit(study(), sites(DATA))
    predicted = method.predict(result.model, typed(method, DATA.to_dict("list")))
    assert predicted["prediction"].to_numpy() == pytest.approx(X.to_numpy() @ column(outcome))


def test_silos_without_rows_or_events_change_nothing():
    method = method_of(study("robust = true"), 5)
    *silos, censored = rows_of(method, [*sites(DATA), DATA[:9].assign(event=0.0).to_dict("list")])
    empty = type(censored)("empty", censored.train.clear(), censored.test)
    outcome = fit_here(method, [*silos, censored, empty])[0].outcome
    expected = fit(study("robust = true"), sites(DATA))[2]
    assert_exact(outcome, column(expected), column(expected, "std_error"))


def test_held_out_pairs_of_too_few_silos_are_not_summed():
    held = DATA.assign(event=DATA.event * (DATA.site == 0))
    assert "test_c_index" in fit(study(), sites(DATA), sites(DATA))[2].metrics
    assert "test_c_index" not in fit(study(), sites(DATA), sites(held))[2].metrics


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dose": DATA.site * 1.5}, "'dose' are constant within the silos"),
        ({"event": DATA.event * (DATA.arm != "c")}, "Separation.*by 'arm=c', so"),
        ({"dose": -DATA.month}, "(?i)separation"),
        ({"dose": -DATA.time, "month": DATA.time}, "(?i)separation"),
        ({"event": DATA.event * (DATA.site > 0)}, r"3 silos \(min_silos\) with an event"),
    ],
)
def test_data_that_have_no_fit_are_refused_by_name(change, message):
    with pytest.raises(CosiloError, match=message):
        fit(study(), sites(DATA.assign(**change)))


def test_a_level_of_one_patient_is_refused_before_any_hessian():
    lung = load_lung().dropna(subset=["inst", "ph.ecog"]).astype({"ph.ecog": int})
    lung = lung.assign(site=lung.inst, event=lung.status)
    method = method_of(study(time="time", features='features."ph.ecog" = [0, 1, 2, 3]\n'), 18)
    names = set()
    with pytest.raises(CosiloError, match=r"Level '3' of 'ph\.ecog' has fewer than 5"):
        names.update(made.sum.name for made in sums_of(method, rows_of(method, sites(lung))))
    assert names == {"count"}
