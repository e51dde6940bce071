import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from federation import fit, method_of, recorded, rows_of
from pooled import FEATURES, column, sites, terms
from r_regressions import answer, assert_as_in_r, unlike_sites
from scipy import stats
from scipy.special import expit

from cosilo.core.arrays import nested
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.model import Model
from cosilo.silos.run.models import gains

DATA = unlike_sites()
each_kind = pytest.mark.parametrize("kind", ["linear", "logistic", "poisson"])


def study(kind, more="robust = false", site='site = "random"'):
    exposure = 'exposure = "years"\n' * (kind == "poisson")
    return f'{FEATURES}[model]\nkind = "{kind}"\ntarget = "{kind}"\n{site}\n{exposure}{more}'


def effects(outcome):
    keys = "estimate", "ci_low", "ci_high"
    return np.array([[row[key] for key in keys] for row in outcome.tables["effects"]])


@each_kind
def test_it_equals_lme4_in_a_few_trips_and_a_silo_without_rows_adds_nothing(kind):
    method = method_of(study(kind, 'robust = false\ntreatment = "arm"'), 9)
    result, sums = recorded(method, rows_of(method, [*sites(DATA), DATA[:0].to_dict("list")]))
    outcome, (estimates, errors, (deviation, ratio)) = result.outcome, answer(kind)
    assert_as_in_r(outcome, estimates, errors)
    assert outcome.metrics["site_sd"] == pytest.approx(deviation, 1e-4)
    assert effects(outcome)[0, 0] == pytest.approx(
        estimates[3] if kind == "linear" else ratio, 1e-4
    )
    assert sum(made.sum.name == "fit" for made in sums) <= 7
    assert outcome.tables["heterogeneity"][0]["df"] >= 6


@each_kind
def test_sites_that_are_alike_have_no_deviation_and_give_the_plain_fit(kind):
    more, same = (
        'robust = true\ntreatment = "arm"\nsubgroups = []',
        [DATA[:200].to_dict("list")] * 3,
    )
    mixed, plain = (fit(study(kind, more, site), same)[2] for site in ('site = "random"', ""))
    assert mixed.metrics["site_sd"] == 0
    assert_as_in_r(mixed, column(plain), column(plain, "std_error"))
    assert effects(mixed) == pytest.approx(effects(plain), 1e-3)


@pytest.mark.parametrize(("kind", "factors"), [("linear", 1e3), ("poisson", 30)])
def test_large_sites_far_apart_give_the_fixed_fit_with_clustered_errors(kind, factors):
    data = DATA[DATA.site.isin([4, 5, 6])]
    data = data.assign(linear=data.linear + factors * data.site, poisson=data.poisson * factors)
    data["years"] *= factors ** (data.site - 5.0) if kind == "poisson" else 1
    mixed, fixed = (
        fit(study(kind, 'treatment = "arm"', f'site = "{site}"'), sites(data), unit="patient")[2]
        for site in ("random", "fixed")
    )
    errors = column(fixed, "std_error")
    assert np.abs((column(mixed)[1:] - column(fixed)) / errors).max() < 0.02
    assert column(mixed, "std_error")[1:] == pytest.approx(errors, 0.01)
    assert effects(mixed) == pytest.approx(effects(fixed), 0.02, 0.01)


def balanced(kind):
    """Five sites of one size, with a treatment that is given by site and a `size` of each."""
    rng, site = np.random.default_rng(3), np.repeat(np.arange(5), 400)
    data = pd.DataFrame({"site": site, "size": site**2 / 9, "given": site % 2})
    data["age"] = np.tile(np.linspace(-1, 1, 400), 5)
    y = rng.normal(size=5)[site] + data.age / 5 + rng.logistic(size=len(site))
    model = f'kind = "{kind}", target = "y", site = "random", treatment = "given"'
    text = (
        f'features = {{ size = "number", given = "number", age = "number" }}\nmodel = {{{model}}}'
    )
    data["y"] = y if kind == "linear" else y > 0
    return data, fit(text, sites(data))[2]


def test_a_column_of_the_sites_has_the_interval_of_a_regression_on_their_means():
    data, outcome = balanced("linear")
    means = data.groupby("site").mean()
    expected = sm.OLS(means.y, sm.add_constant(means[["size", "given"]])).fit()
    assert column(outcome, "ci_low")[:3] == pytest.approx(expected.conf_int()[0], 1e-3)
    assert effects(outcome)[0, 1:] == pytest.approx(expected.conf_int().loc["given"], 1e-3)
    tests = [row["p_value"] for row in outcome.tables["tests"]]
    assert tests[:2] == pytest.approx(expected.pvalues[1:], 1e-3)
    age = outcome.coefficients["age"]
    assert (age["ci_high"] - age["estimate"]) / age["std_error"] == pytest.approx(1.961, 1e-3)


def test_an_interval_makes_up_for_a_variance_that_maximum_likelihood_finds_too_small():
    _, outcome = balanced("logistic")
    widths = (column(outcome, "ci_high") - column(outcome)) / column(outcome, "std_error")
    assert widths[:3] == pytest.approx(stats.t(2).ppf(0.975) * np.sqrt(5 / 2), 0.08)
    assert widths[3] == pytest.approx(1.96, 1e-2)
    assert all(row["p_value"] > 0.05 for row in outcome.tables["effects"])


def test_very_large_counts_converge():
    rng = np.random.default_rng(0)
    data = DATA.assign(poisson=rng.poisson(DATA.years * np.exp(11 + DATA.site / 5 + DATA.dose)))
    outcome = fit(study("poisson"), sites(data))[2]
    x = terms(data).join(data.site.astype(str).str.get_dummies().iloc[:, 1:])
    expected = sm.GLM(data.poisson, x, sm.families.Poisson(), exposure=data.years).fit()
    assert np.abs((column(outcome) - expected.params[:5]) / expected.bse[:5])[1:].max() < 0.01
    assert outcome.metrics["site_sd"] == pytest.approx(np.std(np.arange(8) / 5), 0.01)


def test_a_silo_keeps_its_own_effect_and_predicts_with_it():
    method = method_of(study("logistic", 'treatment = "arm"'), 8)
    result, kept = fit_here(method, silos := rows_of(method, sites(DATA), sites(DATA)))
    assert set(result.model) == {"center", "scale", "weights"}
    own, rows = result.model | nested("local", kept[6]), DATA[DATA.site == 6]
    effect, risks = kept[6]["baseline"], method.predict(own, silos[6].train)["prediction"]
    assert risks.to_numpy() == pytest.approx(expit(terms(rows) @ column(result.outcome) + effect))
    prior = effect / result.outcome.metrics["site_sd"] ** 2  # balances the errors at the mode
    assert rows.logistic.sum() - risks.sum() == pytest.approx(prior, abs=1e-2)
    assert "alone_auroc" in gains(Model(method.analysis, own), silos[6])


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("logistic", {"logistic": DATA.separated}, "Separation.*'arm=c'.*in place of site"),
        ("logistic", {"dose": 2 * DATA.age}, "'age', 'dose' are collinear"),
        ("linear", {"dose": 2 * DATA.age}, "'age', 'dose' are collinear"),
        ("linear", {"dose": 3.0}, "'dose' are constant"),
        ("linear", {"site": (k := DATA.site % 3), "age": k + 2, "dose": k**2 + 2}, "no estimate"),
        ("linear", {"site": DATA.site % 2}, "needs rows from 3 silos"),
    ],
)
def test_rows_that_have_no_fit_are_refused(kind, changes, message):
    with pytest.raises(CosiloError, match=message):
        fit(study(kind), sites(DATA.assign(**changes)), min_silos=2)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("ridge = 1", "no ridge"),
        ("intercept = false", "Remove intercept = false"),
        ("initial = { age = 1 }", "Remove initial"),
        ("firth = true", "do not go together"),
        ('[training]\nstrategy = "fedavg"', "needs strategy"),
    ],
)
def test_settings_with_which_it_has_no_meaning_are_refused(more, message):
    with pytest.raises(CosiloError, match=message):
        method_of(study("logistic", more))
