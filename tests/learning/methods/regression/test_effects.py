"""A treatment's standardised effects, by subgroup, and their heterogeneity."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from consortium import Archives
from federation import fit, method_of, recorded, rows_of
from pooled import FEATURES, patients, sites
from scipy import stats
from statsmodels.stats.meta_analysis import combine_effects

from cosilo.core.errors import CosiloError
from cosilo.learning.method.sums import Total

DATA = patients()
DATA["sex"] = np.where(DATA.patient % 3 == 0, "f", "m")
DATA["old"] = (DATA.age > 55).astype(float)
DECLARED = FEATURES.replace(" }", ', sex = ["f", "m"], old = "number" }')
FAMILIES = {
    "linear": sm.families.Gaussian(),
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}
BY_SEX = 'treatment = "arm"\nsubgroups = ["sex"]\n'


def study(kind, more=BY_SEX):
    outcome = 'time = "time"\nevent = "event"' if kind == "cox" else f'target = "{kind}"'
    exposure = 'exposure = "years"\n' * (kind == "poisson")
    return f'{DECLARED}[model]\nkind = "{kind}"\n{outcome}\n{exposure}{more}'


def effect(outcome, measure, subgroup=None, treatment="arm=b"):
    wanted = {"measure": measure, "subgroup": subgroup, "treatment": treatment}
    (row,) = (row for row in outcome.tables["effects"] if wanted.items() <= row.items())
    return [row[key] for key in ("estimate", "ci_low", "ci_high", "p_value")]


def by_delta_method(fitted, kind, rows, ratio, freedom):
    """Of arm b against a, with a numerical gradient."""
    offset = rows.log_years.to_numpy() * (kind == "poisson")
    per = rows.years.sum() if kind == "poisson" else len(rows)
    # The same formula on all rows gives the terms, since some rows may lack a level.
    arms = pd.concat([DATA, rows.assign(arm="a"), rows.assign(arm="b")], ignore_index=True)
    x = smf.ols(fitted.model.formula, arms).exog[len(DATA) :].reshape(2, len(rows), -1)

    def contrast(params):
        a, b = fitted.family.fitted(x @ params + offset).sum(axis=1) / per
        return np.log(b / a) if ratio else b - a

    params, steps = fitted.params.to_numpy(), np.diag(fitted.bse * 1e-4)
    gradient = np.array(
        [(contrast(params + s) - contrast(params - s)) / 2 / s.sum() for s in steps]
    )
    value, error = contrast(params), np.sqrt(gradient @ fitted.cov_params() @ gradient)
    law = stats.t(freedom) if freedom else stats.norm
    ends = value + np.array([0, -1, 1]) * law.ppf(0.975) * error
    return [*(np.exp(ends) if ratio else ends), 2 * law.sf(abs(value / error))]


@pytest.mark.parametrize(("site", "unit"), [(0, None), (1, None), (1, "patient")])
@pytest.mark.parametrize("kind", FAMILIES)
def test_effects_are_those_of_g_computation_on_the_pooled_rows(kind, site, unit):
    more = (
        'interactions = ["arm:dose"]\n' + 'site = "fixed"\n' * site + "robust = false" * (not unit)
    )
    outcome = fit(study(kind, BY_SEX + more), sites(DATA), unit=unit)[2]
    how = {"cov_type": "cluster", "cov_kwds": {"groups": DATA[unit]}} if unit else {}
    name = {"linear": "mean", "logistic": "risk", "poisson": "rate"}[kind]
    for subgroup, rows in {None: DATA, "sex=m": DATA[DATA.sex == "m"]}.items():
        formula = f"{kind} ~ age + arm * dose + old + sex" + " + C(site)" * site
        formula += " + arm:sex" * bool(subgroup)
        offset = DATA.log_years * (kind == "poisson")
        fitted = smf.glm(formula, DATA, family=FAMILIES[kind], offset=offset).fit(tol=1e-13, **how)
        freedom = DATA[unit].nunique() - 1 if unit else fitted.df_resid * (kind == "linear")
        for measure in ["difference"] + ["ratio"] * (kind != "linear"):
            expected = by_delta_method(fitted, kind, rows, measure == "ratio", freedom)
            assert effect(outcome, f"{name}_{measure}", subgroup) == pytest.approx(expected, 1e-4)
    crossed = np.eye(len(fitted.params))[fitted.params.index.str.contains(":sex")]
    chi2 = fitted.wald_test(crossed, use_f=False, scalar=True).statistic
    assert outcome.tables["tests"][-1]["term"] == "arm:sex"
    assert outcome.tables["tests"][-1]["chi2"] == pytest.approx(chi2, 1e-5)
    assert not any("sex" in name and ":" in name for name in outcome.coefficients)


def test_hazard_ratios_in_the_subgroups_of_a_number():
    data = DATA[:200]
    outcome = fit(study("cox", 'treatment = "arm"\nsubgroups = ["sex", "old"]'), sites(data))[2]
    x = smf.ols("time ~ age + dose + sex + arm * old", data)
    fitted = sm.PHReg(data.time, x.exog[:, 1:], data.event, strata=data.site, ties="efron").fit()
    test = fitted.t_test(np.isin(x.exog_names[1:], ["arm[T.b]", "arm[T.b]:old"]) * 1.0)
    expected = [*np.exp([*test.effect, *test.conf_int()[0]]), float(test.pvalue)]
    assert effect(outcome, "hazard_ratio", "old=1") == pytest.approx(expected, 1e-5)
    whole = outcome.coefficients["arm=b"]["hazard_ratio"]
    assert effect(outcome, "hazard_ratio")[0] == pytest.approx(whole)
    assert outcome.plots["effects"].labels[:3] == ["arm=b, All", "arm=c, All", "arm=b, sex=f"]


def test_a_site_without_events_counts_at_no_risk():
    more = 'treatment = "old"\nsite = "fixed"'
    extra = DATA[:100].assign(logistic=0.0).to_dict("list")
    few, every = (fit(study("logistic", more), sites(DATA) + x)[2] for x in ([], [extra]))
    for measure, share in {"risk_ratio": 1, "risk_difference": 0.9}.items():
        expected = np.multiply(effect(few, measure, None, "old"), [share, share, share, 1])
        assert effect(every, measure, None, "old") == pytest.approx(expected)


def test_subgroups_add_no_trips_and_keep_the_loss_by_round():
    def made(more):
        method = method_of(study("linear", more))
        return recorded(method, rows_of(method, sites(DATA)))[1]

    alone, abreast = made('treatment = "arm"'), made(BY_SEX.replace("]", ', "old"]'))
    assert len(abreast) == len(alone)
    first, second = (
        [m.sum.progress(m.state, Total(m.total, 3)) for m in run] for run in (alone, abreast)
    )
    assert first == second and any(first)


def test_heterogeneity_is_a_meta_analysis_of_the_silos_own_estimates():
    data = DATA.assign(linear=DATA.linear + 1e5 * DATA.old * DATA.site)
    outcome = fit(study("linear", 'treatment = "old"\nsite = "fixed"'), sites(data))[2]
    pooled = smf.ols("linear ~ age + dose + arm + sex + old + C(site)", data).fit()
    data = data.assign(left=pooled.resid + pooled.params.old * data.old)
    own = [smf.ols("left ~ old", rows).fit() for _, rows in data.groupby("site")]
    variances = np.array([one.bse.old**2 / one.scale * pooled.scale for one in own])
    expected = combine_effects(np.array([one.params.old for one in own]), variances, "dl")
    (row,) = outcome.tables["heterogeneity"]
    found = row["tau2"], row["i2"], row["chi2"], row["df"]
    assert found == pytest.approx((expected.tau2, expected.i2, expected.q, 2)) and row["i2"] > 0.5


def test_heterogeneity_is_not_summed_over_too_few_silos():
    data = DATA[(DATA.site < 2) | (DATA.old == 1)]
    method = method_of(study("logistic", 'treatment = "old"\nsite = "fixed"'))
    result, sums = recorded(method, rows_of(method, sites(data)))
    assert "heterogeneity" not in result.outcome.tables
    assert not any("moments" in made.total for made in sums)
    assert any("heterogeneity" in note for note in result.outcome.notes)


def test_a_subgroups_cells_are_counted_and_tested_for_leverage(tmp_path):
    rare = (DATA.arm == "b") & (DATA.sex == "f")
    with pytest.raises(CosiloError, match="cell 'arm=b:sex=f' has fewer than 5"):
        fit(study("logistic"), sites(DATA[~rare | (rare.cumsum() < 3)]), min_cell=5)
    frames = dict(zip("xyz", map(pl.DataFrame, sites(DATA)), strict=True))
    archives = Archives(tmp_path, frames)
    assert effect(archives.run(study("logistic")).outcome, "risk_ratio", "sex=f")[0] > 1
    (method,) = archives.plan.methods.values()
    assert [[c.name for c in them] for them in method.rules()[0].interactions] == [["arm", "sex"]]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('treatment = "army"', "not in .features.; did you mean 'arm'"),
        ('treatment = "age"', "'age' has values besides 0 and 1"),
        ('subgroups = ["sex"]', "Set treatment too"),
        ('treatment = "arm"\nsubgroups = ["arm"]', "leave the treatment out"),
        ('treatment = "arm"\nridge = 1', "treatment needs strategy"),
    ],
)
def test_what_has_no_meaning_is_refused(more, message):
    with pytest.raises(CosiloError, match=message):
        fit(study("logistic", more), sites(DATA))
