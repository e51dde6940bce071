import numpy as np
import pytest
import statsmodels.api as sm
from federation import fit, method_of, rows_of, sums_of, typed
from pooled import FEATURES, NAMES, assert_exact, column, patients, sites, terms
from scipy import stats

from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.methods.regression import newton, specification
from cosilo.learning.model import Model

DATA = patients()
FAMILIES = {
    "linear": sm.families.Gaussian(),
    "logistic": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}
each_kind = pytest.mark.parametrize("kind", FAMILIES)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """A large table is approached by quasi-Newton steps, and read in slices."""
    if request.param == "large":
        monkeypatch.setattr(newton, "_COSTLY", 0)
        monkeypatch.setattr(specification, "_CELLS_AT_ONCE", 0)


def study(kind, more="", features=FEATURES):
    own = "robust = false\n" * (kind == "poisson" and "robust" not in more)
    return f'{features}[model]\nkind = "{kind}"\ntarget = "{kind}"\n{own}{more}'


def pooled(kind, x=None, data=DATA, offset=None, **how):
    model = sm.GLM(data[kind], terms(data) if x is None else x, FAMILIES[kind], offset=offset)
    return model.fit(tol=1e-13, use_t=kind == "linear" and not how, **how)


@each_kind
def test_the_whole_table_is_that_of_the_pooled_rows(kind, any_size):
    outcome, expected = fit(study(kind), sites(DATA))[2], pooled(kind)
    assert list(outcome.coefficients) == NAMES
    assert_exact(outcome, expected.params, expected.bse)
    assert column(outcome, "p_value") == pytest.approx(expected.pvalues.to_numpy(), rel=1e-4)
    assert column(outcome, "ci_low") == pytest.approx(expected.conf_int()[0].to_numpy())
    assert column(outcome, "ci_high") == pytest.approx(expected.conf_int()[1].to_numpy())


def test_odds_ratios_are_tabled_and_drawn_without_the_intercept():
    outcome, expected = fit(study("logistic"), sites(DATA))[2], pooled("logistic")
    forest = outcome.plots["coefficients"]
    assert (forest.labels, forest.ratio) == (NAMES[1:], True)
    assert forest.values == pytest.approx(np.exp(expected.params[1:]).tolist())
    assert forest.low == pytest.approx(np.exp(expected.conf_int()[0][1:]).tolist())
    assert [row["odds_ratio"] for row in outcome.tables["coefficients"]] == [None, *forest.values]


@each_kind
@pytest.mark.parametrize(("factor", "shift"), [(1e9, 0), (1e-6, 0), (1, 1e6)])
def test_a_columns_units_cost_no_accuracy(kind, factor, shift):
    outcome = fit(study(kind), sites(DATA.assign(age=DATA.age * factor + shift)))[2]
    expected, change = pooled(kind), np.eye(5)
    change[:2, 1] = -shift / factor, 1 / factor
    covariance = change @ expected.cov_params().to_numpy() @ change.T
    assert_exact(outcome, change @ expected.params, np.sqrt(np.diag(covariance)))


@each_kind
def test_without_an_intercept(kind):
    expected = pooled(kind, terms(DATA)[NAMES[1:]])
    outcome = fit(study(kind, "intercept = false"), sites(DATA))[2]
    assert_exact(outcome, expected.params, expected.bse)


@pytest.mark.parametrize("key", ['offset = "log_years"', 'exposure = "years"'])
def test_poisson_rates(key):
    method, result, outcome = fit(study("poisson", key), sites(DATA))
    expected = pooled("poisson", offset=DATA.log_years)
    assert_exact(outcome, expected.params, expected.bse)
    assert outcome.metrics["train_deviance"] == pytest.approx(expected.deviance / len(DATA))
    predicted = method.predict(result.model, typed(method, DATA.to_dict("list")))
    assert predicted["prediction"].to_numpy() == pytest.approx(expected.mu)


@each_kind
@pytest.mark.parametrize("more", ["robust = true", "# robust is left out"])
@pytest.mark.parametrize("patients", [None, 2])
def test_errors_are_clustered_by_unit_with_students_t(kind, more, patients):
    data = DATA if patients is None else DATA.assign(patient=DATA.site * 9 + DATA.index % patients)
    outcome = fit(study(kind, more), sites(data), unit="patient")[2]
    expected = pooled(kind, cov_type="cluster", cov_kwds={"groups": data.patient})
    assert_exact(outcome, expected.params, expected.bse)
    t = stats.t(data.patient.nunique() - 1)
    assert column(outcome, "p_value") == pytest.approx(2 * t.sf(abs(expected.tvalues)), rel=1e-4)
    assert column(outcome, "ci_low") == pytest.approx(expected.params + t.ppf(0.025) * expected.bse)
    assert f"clustered by patient ({data.patient.nunique()} in all)" in outcome.notes[0]


@each_kind
def test_robust_false_gives_the_models_own_errors(kind):
    outcome, expected = (
        fit(study(kind, "robust = false"), sites(DATA), unit="patient")[2],
        pooled(kind),
    )
    assert_exact(outcome, expected.params, expected.bse)


def test_poisson_errors_allow_for_overdispersion():
    outcome = fit(study("poisson", "# robust is left out"), sites(DATA))[2]
    expected = pooled("poisson", cov_type="cluster", cov_kwds={"groups": np.arange(len(DATA))})
    assert_exact(outcome, expected.params, expected.bse)
    assert outcome.tables["flow"][-1]["rows"] == DATA.poisson.sum()


@pytest.mark.parametrize("robust", [None, True, False])
def test_robust_survives_being_stored(robust):
    more = "# robust" if robust is None else f"robust = {str(robust).lower()}"
    model = Model(method_of(study("poisson", more)).analysis, {})
    assert Model.from_bytes(model.to_bytes()).analysis.model.robust is robust
    assert model.analysis.stated()["model"].get("robust") is robust


@each_kind
@pytest.mark.parametrize("standardize", [True, False])
def test_ridge_zeroes_the_gradient_of_the_stated_objective(kind, standardize, any_size):
    more = f"ridge = 0.3\nstandardize = {str(standardize).lower()}"
    outcome = fit(study(kind, more), sites(DATA))[2]
    x, estimates = terms(DATA), column(outcome)
    penalty = 0.3 * (x.var() if standardize else x.var() > 0).to_numpy()
    score = sm.GLM(DATA[kind], x, FAMILIES[kind]).score(estimates, scale=1.0) / len(x)
    assert score == pytest.approx(penalty * estimates, rel=1e-7, abs=1e-7)
    assert "std_error" not in outcome.coefficients["age"]


def test_interactions_are_products():
    more = 'interactions = ["age:arm", ["age", "dose"]]'
    outcome, x = fit(study("logistic", more), sites(DATA))[2], terms(DATA)
    x = x.assign(**{f"age:{name}": x.age * x[name] for name in ("arm=b", "arm=c", "dose")})
    expected = pooled("logistic", x)
    assert list(outcome.coefficients) == list(x)
    assert_exact(outcome, expected.params, expected.bse)


def test_a_spline_fits_as_scipys_natural_spline_does():
    from scipy.interpolate import CubicSpline

    knots = [35, 50, 60, 75]
    method, result, outcome = fit(
        study("linear", features=f"features.age = {{ knots = {knots} }}\n"), sites(DATA)
    )
    spline, inside = CubicSpline(knots, np.eye(4), bc_type="natural"), DATA.age.clip(35, 75)
    basis = spline(inside) + spline(inside, 1) * (DATA.age - inside).to_numpy()[:, None]
    predicted = method.predict(result.model, typed(method, DATA.to_dict("list")))
    assert list(outcome.coefficients) == ["Intercept", "age", "age'", "age''"]
    assert predicted["prediction"].to_numpy() == pytest.approx(pooled("linear", basis).mu)


def test_missing_values_are_dropped_or_made_a_level_and_a_few_take_the_mean():
    data = DATA.assign(age=DATA.age.mask(DATA.index < 30), dose=DATA.dose.mask(DATA.index > 895))
    data["years"] = data.years.mask(data.index % 7 == 0)
    features = """features.age = "number"
        features.dose = { missing = "impute" }
        features.years = { missing = "level" }\n"""
    outcome, kept = fit(study("logistic", features=features), sites(data))[2], data[30:]
    filled = [kept.dose.fillna(kept.dose.mean()), kept.years.fillna(0), kept.years.isna()]
    expected = pooled("logistic", sm.add_constant(np.column_stack([kept.age, *filled])), kept)
    assert (outcome.rows, outcome.dropped) == (870, 30)
    assert_exact(outcome, expected.params, expected.bse)


@each_kind
def test_a_silo_without_rows_changes_nothing(kind):
    method = method_of(study(kind, "robust = true"), 4)
    silos = rows_of(method, sites(DATA))
    empty = type(silos[0])("empty", silos[0].train.clear(), silos[0].test)
    outcome = fit_here(method, [*silos, empty])[0].outcome
    expected = pooled(kind, cov_type="cluster", cov_kwds={"groups": DATA.index})
    assert_exact(outcome, expected.params, expected.bse)


@pytest.mark.parametrize("kind", ["logistic", "poisson"])
def test_a_huge_but_finite_effect_is_not_taken_for_separation(kind, any_size):
    rng = np.random.default_rng(1)
    rare = np.arange(30_000) < 300
    y = rng.random(30_000) < np.where(rare, 0.99, 0.001)
    data = patients(30_000).assign(
        dose=rare * 1.0, logistic=y * 1.0, poisson=y * (1.0 + 999 * rare)
    )
    expected = pooled(kind, data=data)
    assert_exact(fit(study(kind), sites(data))[2], expected.params, expected.bse)


def test_a_wild_start_is_halved_away(any_size):
    method, expected = method_of(study("logistic")), pooled("logistic")
    result, _ = fit_here(method, rows_of(method, sites(DATA)), {"weights": np.eye(5)[1] * 50})
    assert_exact(result.outcome, expected.params, expected.bse)


@pytest.mark.parametrize("start", [{}, {"weights": np.ones(5)}])
def test_an_exact_fit_publishes_no_loss_at_a_stated_start(start):
    method = method_of(study("logistic"))
    sums = sums_of(method, rows_of(method, sites(DATA)), start)
    assert any(made.sum.progress(made.state, made.total) for made in sums) == (not start)


@pytest.mark.parametrize("start", ["initial.age = 1\n[training]", "[training]\nwarm_start = 1"])
def test_gradient_steps_from_a_stated_start_need_consent(start):
    assert method_of(study("logistic", start)).leverage_tested
    assert not method_of(study("logistic", f'{start}\nstrategy = "fedavg"')).leverage_tested


def test_a_warm_start_gives_the_same_fit_of_new_rows():
    method, result, _ = fit(study("logistic"), sites(DATA[:500]))
    stored = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
    result, _ = fit_here(method, rows_of(method, sites(DATA)), stored.arrays)
    assert_exact(result.outcome, pooled("logistic").params, pooled("logistic").bse)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("logistic", {"logistic": (DATA.age > 55) * 1.0}, "Separation.*'age'"),
        ("logistic", {"logistic": DATA.logistic * (DATA.arm != "c")}, "Separation.*by 'arm=c', so"),
        ("poisson", {"poisson": DATA.poisson * (DATA.arm != "b")}, "Separation.*by 'arm=b', so"),
        ("linear", {"dose": 2 * DATA.age + 1}, "terms 'age', 'dose' are collinear"),
        ("logistic", {"dose": 0.1}, "'dose' are constant"),
        ("linear", {"arm": DATA.arm.replace("c", "b")}, "Level 'c' of 'arm' is empty"),
        ("linear", {"arm": DATA.arm.replace("a", "b")}, "Level 'a' of 'arm' is empty"),
        ("logistic", {"logistic": 1.0}, "'logistic' has only one class"),
        ("linear", {"dose": 50.0 * (DATA.index < 2)}, "non-zero part of 'dose' has fewer than 5"),
        ("poisson", {"poisson": 0.0}, "'poisson' is zero in every row"),
    ],
)
def test_data_that_have_no_fit_are_refused_by_name(kind, change, message, any_size):
    with pytest.raises(CosiloError, match=message):
        fit(study(kind), sites(DATA.assign(**change)))


def test_ridge_fits_separated_and_collinear_data():
    data = DATA.assign(logistic=(DATA.age > 55) * 1.0, dose=DATA.age)
    found = fit(study("logistic", "ridge = 0.001"), sites(data))[2].coefficients
    assert found["age"]["estimate"] == pytest.approx(found["dose"]["estimate"])
    assert found["age"]["estimate"] > 0


def test_too_few_rows_are_refused():
    data = DATA[:5].assign(site=[0, 0, 1, 1, 2], arm=list("abcab"))
    with pytest.raises(CosiloError, match=r"Too few rows: 5 for 5 parameters .*'age'"):
        fit(study("linear"), sites(data), min_cell=0)


def test_a_small_cell_of_an_interaction_is_refused():
    data = DATA.assign(dose=((DATA.arm != "c") & (DATA.index % 2 == 0)) * 1.0)
    data.loc[data.index[data.arm == "c"][:2], "dose"] = 1.0
    with pytest.raises(CosiloError, match="cell 'dose=1:arm=c' has fewer than 5"):
        fit(study("linear", 'interactions = ["dose:arm"]'), sites(data))


@pytest.mark.parametrize(
    ("kind", "more", "message"),
    [
        ("logistic", "[training]\nrounds = 2", "did not converge in 2 rounds.*'age'"),
        ("logistic", "[training]\nlocal_epochs = 2", "local_epochs is for gradient steps"),
        ("logistic", "robust = true\nridge = 1", "robust needs"),
        ("logistic", "initial.agee = 1", "did you mean 'age'"),
        ("logistic", 'interactions = ["age:dos"]', "did you mean 'dose'"),
        ("logistic", 'interactions = ["age", "dose"]', "two or three different"),
        ("logistic", 'interactions = ["age*dose"]', "write 'age:dose'"),
        ("poisson", 'offset = "poisson"', "one column for two roles"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, more, message):
    with pytest.raises(CosiloError, match=message):
        fit(study(kind, more), sites(DATA))


def test_the_largest_ridge_leaves_the_intercept_alone():
    outcome = fit(study("linear", "ridge = 1e12"), sites(DATA))[2]
    assert column(outcome) == pytest.approx([DATA.linear.mean(), 0, 0, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ('kind = "binomial"\ntarget = "y"', "did you mean 'logistic'"),
        ('kind = "cox"\ntime = "t"\nevent = "y"\nsite = "fixed"', "baseline hazard for each silo"),
    ],
)
def test_habits_from_r_get_the_right_advice(model, message):
    with pytest.raises(ValueError, match=message):
        fit(f'[features]\nage = "number"\n[model]\n{model}', sites(DATA))
