"""Kind `validate`: its scores beside outside answers, and stated models that aim at a patient."""

import tomllib

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from consortium import Archives, study_of
from federation import fit, rows_of
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils.concordance import _concordance_summary_statistics
from scipy.special import expit, logit
from sites import FEATURES, patients
from sklearn import metrics

from cosilo import registered
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.method import Agreement
from cosilo.learning.method.risks import risks
from cosilo.learning.method.study import Study
from cosilo.learning.model import Model
from cosilo.learning.plan import SCORED, Plan
from cosilo.learning.predict import predict

SLOPES = {"age": 0.07, "dose": -0.5, "health=fair": 0.6, "health=poor": 1.3}


def silo(seed):
    frame, rng = patients(seed, 150), np.random.default_rng(seed)
    eta, censored = linear(frame, -4.0), rng.uniform(0.5, 4, 150)
    time = rng.exponential(np.exp(-eta))
    return frame.with_columns(
        id=np.arange(150) * 4 + seed,
        cost=(3 * eta + rng.normal(size=150)).round(2),
        visits=rng.poisson(np.exp(eta)),
        time=np.minimum(time, censored).round(3) + 0.001,
        event=(time < censored) * 1,
        silo=seed,
    )


def linear(frame, intercept):
    health = frame["health"].replace_strict(
        {"good": 0.0, "fair": 0.6, "poor": 1.3}, return_dtype=float
    )
    return (intercept + 0.07 * frame["age"] - 0.5 * frame["dose"] + health).to_numpy().round(10)


FRAMES = {f"s{seed}": silo(seed) for seed in range(4)}
POOLED = pl.concat(FRAMES.values())


def stated(coefficients, family="logistic", roles='target = "died"', features=FEATURES):
    lines = "".join(f'"{name}" = {value!r}\n' for name, value in coefficients.items())
    model = f'[model]\nkind = "validate"\nfamily = "{family}"\n{roles}\n'
    return f"{features}{model}[model.coefficients]\n{lines}"


def test_a_risk_score_needs_no_consent_and_is_scored_as_on_the_pooled_rows(tmp_path):
    text, archives = stated(SLOPES | {"Intercept": -4.5}), Archives(tmp_path, FRAMES)
    outcome, y, eta = archives.run(text).outcome, POOLED["died"].to_numpy(), linear(POOLED, -4.5)
    expected = {
        "auroc": metrics.roc_auc_score(y, eta),
        "loss": metrics.log_loss(y, expit(eta)),
        "calibration_slope": sm.Logit(y, sm.add_constant(eta)).fit(disp=0).params[1],
        "calibration_intercept": sm.Logit(y, y**0, offset=eta).fit(disp=0).params[0],
        "observed_over_expected": y.sum() / expit(eta).sum(),
    }
    found = outcome.metrics
    assert not risks(study_of(text)) and outcome.rows == 600
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=5e-5)
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y, expit(eta)), abs=3e-4)
    above = eta[y == 1, None] > eta[y == 0]
    delong = sum(above.mean(axis).var(ddof=1) / above.shape[1 - axis] for axis in (0, 1)) ** 0.5
    assert found["auroc_ci_high"] - found["auroc"] == pytest.approx(1.96 * delong, rel=0.015)
    assert found["auprc"] == pytest.approx(metrics.average_precision_score(y, eta), abs=0.015)
    assert found["sensitivity"] == pytest.approx(np.mean(eta[y == 1] > 0), abs=5 / y.sum())
    assert {"roc", "calibration", "decision_curve"} <= outcome.plots.keys()
    events = np.diff(outcome.plots["roc"].lines[0].y) * y.sum()
    assert np.all((events == 0) | (events > 4.99))
    # It can be repeated, recalibrated, and set beside another score and a fit.
    assert archives.run(text).outcome.metrics == found
    recalibrated = stated(SLOPES | {"Intercept": -4.5 + found["calibration_intercept"]})
    assert abs(archives.run(recalibrated).outcome.metrics["calibration_intercept"]) < 1e-4
    other = archives.run(stated(SLOPES | {"dose": 0, "Intercept": -5})).outcome
    assert other.rows == 600 and other.metrics["auroc"] < found["auroc"]
    assert (
        archives.run(FEATURES + '[model]\nkind = "logistic"\ntarget = "died"').outcome.rows == 600
    )


@pytest.mark.parametrize(("family", "target"), [("linear", "cost"), ("poisson", "visits")])
def test_means_are_scored_as_by_scikit_learn(tmp_path, family, target):
    text = stated(SLOPES | {"Intercept": -4.2}, family, f'target = "{target}"')
    found, y = Archives(tmp_path, FRAMES).run(text).outcome.metrics, POOLED[target].to_numpy()
    means = np.exp(linear(POOLED, -4.2)) if family == "poisson" else linear(POOLED, -4.2)
    expected = {
        "rmse": metrics.root_mean_squared_error(y, means),
        "r2": metrics.r2_score(y, means),
        "calibration_slope": np.polyfit(means, y, 1)[0],
        "calibration_intercept": np.mean(y - means),
    }
    if family == "poisson":
        expected["deviance"] = metrics.mean_poisson_deviance(y, means)
        expected["observed_over_expected"] = y.sum() / means.sum()
    assert found == pytest.approx(expected, rel=1e-4)


COX = 'time = "time"\nevent = "event"\nrisk_at = 1.0\nbaseline_risk = 0.02'


def test_a_cox_model_is_scored_as_by_lifelines(tmp_path):
    found = Archives(tmp_path, FRAMES).run(stated(SLOPES, "cox", COX)).outcome.metrics
    pairs, observed, squares = np.zeros(3), [], []
    for frame in FRAMES.values():
        time, event, eta = frame["time"].to_numpy(), frame["event"].to_numpy(), linear(frame, 0)
        pairs += _concordance_summary_statistics(time, -eta, event)
        observed.append(1 - KaplanMeierFitter().fit(time, event).predict(1.0))
        followed = KaplanMeierFitter().fit(time, 1 - event).predict(np.minimum(time - 1e-9, 1.0))
        errors = (time <= 1) - (1 - 0.98 ** np.exp(eta))
        squares.append(np.mean(((time > 1) | (event == 1)) * errors**2 / followed.to_numpy()))
    rows = POOLED.select("time", "event", "silo", eta=linear(POOLED, 0)).to_pandas()
    expected = {
        "c_index": (pairs[0] + pairs[1] / 2) / pairs[2],
        "calibration_slope": CoxPHFitter().fit(rows, "time", "event", strata="silo").params_["eta"],
        "observed_risk": np.mean(observed),
        "expected_risk": np.mean(1 - 0.98 ** np.exp(rows["eta"])),
        "brier": np.mean(squares),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-4)


def cut_at(frame, end):
    time, event = pl.col("time"), pl.col("event")
    return frame.with_columns(event=event * (time <= end), time=time.clip(upper_bound=end))


def test_follow_up_that_ends_at_the_time_of_the_risks_scores_them_as_a_longer_one_does():
    study, names = stated(SLOPES, "cox", COX), ("observed_risk", "observed_over_expected", "brier")
    whole = fit(study, [*FRAMES.values()])[2].metrics
    cut = fit(study, [cut_at(frame, 1.0) for frame in FRAMES.values()])[2].metrics
    assert [cut[name] for name in names] == pytest.approx([whole[name] for name in names])


def test_risks_are_not_scored_beyond_the_end_of_a_silos_follow_up():
    """Its Kaplan-Meier curve would stay where it ends, so the model would seem to overpredict."""
    *others, last = FRAMES.values()
    outcome = fit(stated(SLOPES, "cox", COX), [*others, cut_at(last, 0.2)])[2]
    assert outcome.metrics.keys() == {"c_index", "calibration_slope"}
    assert "The risks by 1 are not scored" in outcome.notes[-1]


def told(archives, text):
    """What a study tells the analyst, if it is not refused."""
    try:
        outcome = archives.run(text).outcome
    except CosiloError as error:
        assert "would give away" in str(error)
        return None
    return outcome


@pytest.mark.parametrize(
    ("family", "roles"),
    [("logistic", 'target = "died"'), ("poisson", 'target = "visits"'), ("cox", COX)],
)
def test_a_model_that_turns_within_a_few_patients_is_refused(family, roles):
    model = {"id": 1.0} | ({} if family == "cox" else {"Intercept": -300})
    with pytest.raises(CosiloError, match="too extreme"):
        fit(stated(model, family, roles, '[features]\nid = "number"\n'), [*FRAMES.values()])


def step_at(centre):
    step = f"CASE WHEN id < {centre} THEN -1 WHEN id > {centre} THEN 1 ELSE 0 END"
    features = f'[derive]\nstep = "{step}"\n[features]\nstep = "number"\n'
    return stated({"step": 2.0, "Intercept": 0.0}, features=features)


def test_a_step_cannot_be_moved_past_one_patient(tmp_path):
    archives = Archives(tmp_path, FRAMES)
    assert told(archives, step_at(300.5)).rows == 600
    assert told(archives, step_at(301.5)) is None and told(archives, step_at(301)) is None


def test_a_step_that_stands_on_a_patient_tells_nothing_of_them(tmp_path):
    results = []
    for outcome in (0, 1):
        died = pl.when(id=300).then(outcome).otherwise("died").alias("died")
        frames = {name: frame.with_columns(died) for name, frame in FRAMES.items()}
        results.append(told(Archives(tmp_path / str(outcome), frames), step_at(300)))
    assert results[0] == results[1] and results[0].rows == 599


@pytest.mark.parametrize(
    ("family", "roles"),
    [("logistic", 'target = "died"'), ("linear", 'target = "cost"'), ("cox", COX)],
)
@pytest.mark.parametrize("nudge", [0.5, 1e-3])
def test_two_models_that_differ_in_one_patient_are_not_both_scored(tmp_path, family, roles, nudge):
    twin = pl.col("age") + (pl.col("id") == 77) * nudge / 0.07
    archives = Archives(tmp_path, {n: f.with_columns(twin=twin) for n, f in FRAMES.items()})
    first = stated(SLOPES | ({} if family == "cox" else {"Intercept": -4.5}), family, roles)
    assert told(archives, first).rows == 600
    assert told(archives, first.replace('"age"', '"twin"').replace("age =", "twin =")) is None


@pytest.mark.parametrize("kind", ["trees", "mlp", "logistic"])
def test_a_registered_model_is_bound_by_its_digest_and_brings_its_columns(kind, monkeypatch):
    features = '[derive]\nold = "age / 10"\nunused = "noise * 2"\n' + FEATURES.replace("age", "old")
    frames = [frame.with_columns(old=pl.col("age") / 10) for frame in FRAMES.values()]
    training = "[training]\nrounds = 3" * (kind != "logistic")
    method, fitted, _ = fit(
        f'{features}[model]\nkind = "{kind}"\ntarget = "died"\n{training}', frames
    )
    model = Model(method.analysis, fitted.model)
    monkeypatch.setattr(registered, "find_model", lambda name: (model, f"models:/{name}/7"))
    given = tomllib.loads(
        'name = "v"\ntable = "t"\nmodel = { kind = "validate", registered = "m" }'
    )
    text = Study.model_validate(registered.with_registered(given, "study.toml")).model_dump_json()
    study = Study.model_validate_json(text)
    assert study.model_dump_json() == text and "models:/m/7" in text and not risks(study)
    assert study.derive == {"old": "age / 10"}
    validate = Plan(study, Agreement(4, 4), {SCORED.format("v"): model}).methods["v"]
    found = fit_here(validate, rows_of(validate, frames))[0].outcome.metrics
    risk = predict(model, POOLED)["prediction"].to_numpy()
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(POOLED["died"], risk), abs=1e-4)
    assert found["loss"] == pytest.approx(
        metrics.log_loss(POOLED["died"], expit(logit(risk))), 1e-4
    )
    name = "values" if kind == "trees" else "weights"
    other = Model(model.analysis, model.arrays | {name: model.arrays[name] * 2})
    with pytest.raises(CosiloError, match="not the one that the study names"):
        Plan(study, Agreement(4, 4), {SCORED.format("v"): other})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (stated(SLOPES), "state one for 'Intercept'"),
        (stated(SLOPES | {"Intercept": 0, "health=good": 0}), "no term 'health=good'"),
        (stated(SLOPES | {"Intercept": 0}, roles=""), "target"),
        (stated(SLOPES, "cox", COX.rpartition("\n")[0]), "go together"),
        (
            stated({"age": 1}, features='[features]\nage = { missing = "impute" }\n'),
            "from the rows",
        ),
        ('[model]\nkind = "validate"', "state a family"),
    ],
)
def test_a_model_that_is_not_fully_stated_is_refused(text, words):
    with pytest.raises((CosiloError, ValueError), match=words):
        Plan(study_of(text), Agreement(3, 3))
