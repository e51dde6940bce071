from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from federation import fit, method_of, recorded, rows_of, typed
from pooled import FEATURES, NAMES, assert_exact, column, patients, sites, terms
from scipy import stats
from sklearn.metrics import roc_auc_score

from cosilo.core.arrays import nested
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.methods.regression import newton
from cosilo.learning.model import Model
from cosilo.silos.run.models import gains

DATA = patients()
DATA["logistic"] *= (DATA.site > 0) | (DATA.index % 3 == 0)  # so that the sites differ
FAMILIES = {
    "linear": sm.families.Gaussian(),
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}
each_kind = pytest.mark.parametrize("kind", FAMILIES)


def study(kind, more=""):
    exposure = 'exposure = "years"\n' * (kind == "poisson")
    return (
        f'{FEATURES}[model]\nkind = "{kind}"\ntarget = "{kind}"\nsite = "fixed"\n{exposure}{more}'
    )


def with_dummies(kind, data, **how):
    x = terms(data)[NAMES[1:]].join(pd.get_dummies(data.site, prefix="site", dtype=float))
    offset = data.log_years if kind == "poisson" else None
    model = sm.GLM(data[kind], x, FAMILIES[kind], offset=offset)
    return model.fit(tol=1e-13, use_t=kind == "linear" and not how, **how)


@each_kind
@pytest.mark.parametrize("costly", [np.inf, 0])
def test_it_is_the_model_with_site_dummies(kind, costly, monkeypatch):
    monkeypatch.setattr(newton, "_COSTLY", costly)
    outcome, expected = fit(study(kind, "robust = false"), sites(DATA))[2], with_dummies(kind, DATA)
    assert list(outcome.coefficients) == NAMES[1:]
    assert_exact(outcome, expected.params[:4], expected.bse[:4])
    assert column(outcome, "ci_low") == pytest.approx(expected.conf_int()[0][:4].to_numpy())


@each_kind
@pytest.mark.parametrize("unit", [None, "patient"])
def test_robust_and_clustered_errors(kind, unit):
    outcome = fit(study(kind, "robust = true"), sites(DATA), unit=unit)[2]
    groups = DATA[unit] if unit else DATA.index
    expected = with_dummies(kind, DATA, cov_type="cluster", cov_kwds={"groups": groups})
    assert_exact(outcome, expected.params[:4], expected.bse[:4])
    t = stats.t(min(groups.nunique() - 1, len(DATA) - 7))
    assert column(outcome, "p_value") == pytest.approx(2 * t.sf(abs(expected.tvalues[:4])), 1e-5)


@pytest.mark.parametrize(("kind", "value"), [("logistic", 0), ("logistic", 1), ("poisson", 0)])
def test_a_site_with_one_outcome_or_no_rows_adds_nothing_and_keeps_no_intercept(kind, value):
    method = method_of(study(kind, "robust = false"), 5)
    silos = rows_of(method, [*sites(DATA), DATA[:9].assign(**{kind: value}).to_dict("list")])
    result, kept = fit_here(
        method, [*silos, replace(silos[0], train=silos[0].train.clear(), memo={})]
    )
    expected = with_dummies(kind, DATA)
    assert_exact(result.outcome, expected.params[:4], expected.bse[:4])
    assert result.outcome.rows == 909 and list(map(bool, kept)) == [True] * 3 + [False] * 2


def test_a_site_with_one_outcome_is_no_cover_for_the_others():
    data = DATA.assign(logistic=DATA.logistic * (DATA.site < 2))
    with pytest.raises(CosiloError, match=r"min_silos\) with outcomes that differ"):
        fit(study("logistic"), sites(data))


@each_kind
def test_a_silo_predicts_with_its_own_intercept_and_others_with_the_common_one(kind):
    method = method_of(study(kind))
    result, kept = fit_here(method, silos := rows_of(method, sites(DATA)))
    stored, expected = Model(method.analysis, result.model), with_dummies(kind, DATA)
    stored = Model.from_bytes(stored.to_bytes())
    for site, (rows, local) in enumerate(zip(silos, kept, strict=True)):
        own = stored.method.predict(stored.arrays | nested("local", local), rows.train)
        assert own["prediction"].to_numpy() == pytest.approx(expected.mu[DATA.site == site])
    elsewhere = stored.method.predict(stored.arrays, typed(method, DATA.to_dict("list")))
    assert elsewhere["prediction"].mean() == pytest.approx(DATA[kind].mean())


def test_scores_and_the_champions_are_of_the_common_intercept_so_no_total_shows_a_silos_own():
    champion, old, _ = fit(study("logistic"), sites(DATA))
    method = method_of(study("logistic"))
    method.champion = champion, old.model
    silos = [replace(s, champion=s.test) for s in rows_of(method, sites(DATA), sites(DATA))]
    result, _ = recorded(method, silos)
    risks = method.predict(result.model, typed(method, DATA.to_dict("list")))["prediction"]
    common, own = (
        roc_auc_score(DATA.logistic, p) for p in (risks, with_dummies("logistic", DATA).mu)
    )
    found = result.outcome.metrics["test_auroc"], *result.compared
    assert found == pytest.approx([common] * 3, abs=5e-4) and own > common + 0.02


def test_a_silos_gains_use_its_own_intercept_even_if_it_has_no_exact_fit_alone():
    data, method = DATA[(DATA.site > 0) | (DATA.arm != "c")], method_of(study("linear"))
    result, kept = fit_here(method, silos := rows_of(method, sites(data), sites(data)))
    found = gains(Model(method.analysis, result.model | nested("local", kept[0])), silos[0])
    errors = with_dummies("linear", data).resid_response[data.site == 0]
    assert found["federated_rmse"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert found["alone_rmse"] < found["federated_rmse"]


def test_a_column_that_is_constant_within_silos_is_refused():
    with pytest.raises(CosiloError, match="'dose' are constant within the silos"):
        fit(study("linear"), sites(DATA.assign(dose=DATA.site + 2.5)))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("intercept = false", "Remove intercept = false"),
        ('[training]\nstrategy = "fedavg"', "site needs the exact fit"),
        (
            "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { age = [0, 99], dose = [0, 9] }",
            "site needs the exact fit",
        ),
    ],
)
def test_settings_with_which_it_has_no_meaning_are_refused(more, message):
    with pytest.raises(CosiloError, match=message):
        method_of(study("logistic", more))


def test_a_study_without_it_is_stored_as_before():
    assert (
        "site" not in method_of(study("linear").replace('site = "fixed"', "")).options.model_dump()
    )
