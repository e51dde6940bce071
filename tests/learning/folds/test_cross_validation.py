"""`[validation]`, beside scikit-learn, statsmodels and lifelines on the same folds."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from consortium import Archives, Consortium, study_of
from federation import method_of, rows_of
from lifelines import CoxPHFitter
from lifelines.utils.concordance import _concordance_summary_statistics
from scipy.special import expit, logit
from sklearn import linear_model, metrics, model_selection

from cosilo.core.arrays import under
from cosilo.core.errors import CosiloError
from cosilo.flows.run.rounds import Rounds
from cosilo.learning.cells.columns import UNIT
from cosilo.learning.driver import Driver, fit_here
from cosilo.learning.folds.assignment import dealt
from cosilo.learning.folds.one_step import OneStep
from cosilo.learning.method import Agreement, Fit, Outcome, Rows, Sum, Total
from cosilo.learning.method.interface import method_for
from cosilo.learning.method.risks import risks
from cosilo.learning.plan import Plan
from cosilo.learning.procedure import Procedure
from cosilo.learning.training.validation import classes_of

FEATURES = '[features]\nage = "number"\ndose = "number"\nsex = "number"\n'
NAMES = ["age", "dose", "sex"]
LOGISTIC = 'kind = "logistic"\ntarget = "died"'
COX = 'kind = "cox"\ntime = "time"\nevent = "died"'
GRADES = 'target = "grade"\nclasses = [0, 1, 2]'


def silo(seed, size):
    rng = np.random.default_rng(seed)
    age, dose = rng.normal(60 + 2 * seed, 10, size).round(1), rng.uniform(0, 4, size).round(2)
    sex = rng.integers(0, 2, size)
    eta = 0.07 * (age - 62) - 0.5 * dose + 0.6 * sex + 0.4 * seed
    outcomes = {
        "died": rng.binomial(1, expit(eta)),
        "cost": (100 + 10 * eta + rng.normal(0, 10, size)).round(2),
        "visits": rng.poisson(np.exp(eta / 3 + 1)),
        "time": rng.exponential(np.exp(-eta)).round(5) + 0.001,
        "grade": np.digitize(eta + rng.logistic(size=size), [-0.8, 0.8]),
    }
    return pl.DataFrame({"age": age, "dose": dose, "sex": sex} | outcomes)


FRAMES = {f"s{seed}": silo(seed, size) for seed, size in enumerate([260, 180, 120, 90])}


def study(model, folds, features=FEATURES, more=""):
    return f"{more}\n{features}[model]\n{model}\n[validation]\nfolds = {folds!r}\n"


def validated(folder, model, folds, frames=FRAMES, **settings):
    """The outcome, and the pooled rows with each one's silo and fold."""
    archives = Archives(folder, frames)
    outcome = archives.run(study(model, folds, **settings)).outcome
    classes, pooled = classes_of(archives.plan.methods["s"]), []
    for place, (own,) in enumerate(rows.values() for rows in archives.rows.values()):
        fold = pl.lit(place) if folds == "silo" else dealt(own, classes, folds)
        pooled.append(own.train.with_columns(silo=place, fold=fold))
    return outcome, pl.concat(pooled)


def predicted(estimator, pooled, target, method="predict"):
    x, split = pooled[NAMES].to_numpy(), model_selection.PredefinedSplit(pooled["fold"])
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    return model_selection.cross_val_predict(estimator, x, pooled[target], cv=split, method=method)


@pytest.mark.parametrize(("folds", "within"), [(5, 1), ("silo", 3)])
def test_risks_are_those_of_scikit_learn_on_the_same_folds(tmp_path, folds, within):
    outcome, pooled = validated(tmp_path, LOGISTIC, folds)
    exact, y = linear_model.LogisticRegression(C=np.inf, tol=1e-10), pooled["died"].to_numpy()
    risk = predicted(exact, pooled, "died", "predict_proba")[:, 1]
    slope = sm.Logit(y, sm.add_constant(logit(risk))).fit(disp=0).params[1]
    found = outcome.metrics
    assert found["cv_auroc"] == pytest.approx(metrics.roc_auc_score(y, risk), abs=3e-4 * within)
    assert found["cv_loss"] == pytest.approx(metrics.log_loss(y, risk), abs=1e-4 * within)
    assert found["cv_brier"] == pytest.approx(metrics.brier_score_loss(y, risk), abs=1e-4 * within)
    assert found["cv_calibration_slope"] == pytest.approx(slope, abs=1e-3 * within)
    assert found["cv_auroc_ci_low"] < found["cv_auroc"] < found["train_auroc"] - 0.003
    assert "cross-validated" in outcome.plots["decision_curve"].title
    assert not [name for name in found if name.startswith("cv_") and "silo" in name]
    whole = sm.Logit(y, sm.add_constant(pooled[NAMES].to_numpy())).fit(disp=0)
    assert outcome.coefficients["age"]["estimate"] == pytest.approx(whole.params[1])


@pytest.mark.parametrize("folds", [3, "silo"])
@pytest.mark.parametrize(
    ("kind", "target", "estimator"),
    [
        ("linear", "cost", linear_model.LinearRegression()),
        ("poisson", "visits", linear_model.PoissonRegressor(alpha=0, tol=1e-10)),
    ],
)
def test_so_are_numbers(tmp_path, folds, kind, target, estimator):
    outcome, pooled = validated(tmp_path, f'kind = "{kind}"\ntarget = "{target}"', folds)
    means, y = predicted(estimator, pooled, target), pooled[target].to_numpy()
    expected = {
        "cv_rmse": metrics.root_mean_squared_error(y, means),
        "cv_r2": metrics.r2_score(y, means),
        "cv_calibration_slope": np.polyfit(means, y, 1)[0],
    }
    assert {name: outcome.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("folds", [3, "silo"])
def test_concordance_is_of_pairs_within_a_silo_and_a_fold(tmp_path, folds):
    outcome, pooled = validated(tmp_path, COX, folds)
    counts = np.zeros(3)
    for (fold,), own in pooled.group_by("fold"):
        others = pooled.filter(pl.col("fold") != fold)[[*NAMES, "time", "died", "silo"]]
        fitted = CoxPHFitter().fit(others.to_pandas(), "time", "died", strata="silo")
        for part in own.partition_by("silo"):
            eta = part[NAMES].to_numpy() @ fitted.params_.to_numpy()
            counts += _concordance_summary_statistics(
                part["time"].to_numpy(), -eta, part["died"].to_numpy()
            )
    expected = (counts[0] + counts[1] / 2) / counts[2]
    assert outcome.metrics["cv_c_index"] == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize(
    ("model", "training", "folds"),
    [
        (f'kind = "trees"\n{GRADES}', "rounds = 4", 2),
        ('kind = "mlp"\ntarget = "cost"\ntask = "regression"', "rounds = 3\npatience = 1", 2),
        ('kind = "trees"\ntarget = "died"', "rounds = 2", "silo"),
        (f'kind = "ordinal"\n{GRADES}', "", 2),
        ('kind = "negative_binomial"\ntarget = "visits"', "", "silo"),
    ],
)
def test_any_fold_is_fitted_as_if_the_silos_held_only_the_others(tmp_path, model, training, folds):
    more = f"[training]\n{training}"
    outcome, pooled = validated(tmp_path, model, folds, more=more)
    (analysis,), loss = study_of(study(model, folds, more=more)).parts().values(), 0
    for (fold,), own in pooled.group_by("fold"):
        method = method_for(analysis, Agreement(4, 4))
        others = (pooled.filter(pl.col("fold") != fold, silo=i) for i in range(4))
        silos = [Rows(name, f, f.clear()) for name, f in zip(FRAMES, others, strict=True)]
        loss += method.score(fit_here(method, silos)[0].model, own)["loss"]
    assert outcome.metrics["cv_loss"] == pytest.approx(loss / pooled.height, rel=5e-4)
    assert ("grade" in model) == ("confusion" in outcome.tables)


def test_a_large_and_unlike_silo_steps_to_the_others_fit():
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=3000), np.repeat(range(4), [1200, 600, 600, 600])
    y = 1 * (rng.logistic(x + 1.2 * (site == 0)) > 0.5)
    frames = pl.DataFrame({"x": x, "y": y, "site": site}).partition_by("site")
    method = method_of('features.x = "number"\nmodel = { kind = "logistic", target = "y" }', 4)
    silos, step = rows_of(method, frames), OneStep(method)
    procedure = Procedure(method)
    procedure.sums, procedure.run = step.sums, lambda: Fit(Outcome(), (yield from step.run()))
    driver = Driver(procedure)
    while driver.fit is None:
        given = [driver.sum.contribute(driver.state, rows) for rows in silos]
        driver.advance(Total({n: np.asarray(sum(g[n] for g in given)) for n in given[0]}, 4))
    own = method.estimates(under("0", step.models(driver.fit.model, silos[0])))
    exact = sm.Logit(y[site > 0], sm.add_constant(x[site > 0])).fit(disp=0)
    assert np.abs((own - exact.params) / exact.bse).max() < 0.03


def test_a_level_whose_only_event_is_in_one_fold_does_not_stop_the_others(tmp_path):
    def with_rare(frame):
        return frame.with_columns(rare=(pl.col("died") == 0) & (pl.int_range(pl.len()) < 8))

    frames = {name: with_rare(frame).cast({"rare": int}) for name, frame in FRAMES.items()}
    frames["s0"][int(frames["s0"]["died"].arg_max()), "rare"] = 1
    features, waived = FEATURES + 'rare = "number"\n', 'waive = "A test."'
    outcome, _ = validated(tmp_path, LOGISTIC, 5, frames, features=features, more=waived)
    assert 0.7 < outcome.metrics["cv_auroc"] < outcome.metrics["train_auroc"]


def test_folds_keep_patients_whole_share_out_events_and_follow_the_silos_key():
    train = FRAMES["s0"].with_columns(**{UNIT: np.arange(260) // 2, "died": np.arange(260) < 20})
    folds, others = (dealt(Rows("s", train, train, fold_key=key), ["died"], 5) for key in (1, 2))
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds[:20]).tolist() == [4] * 5 and np.bincount(folds).tolist() == [52] * 5
    assert np.mean(folds == others) < 0.4


def test_leaving_out_silos_makes_no_sum_that_one_sits_out_nor_a_step_of_one(tmp_path, monkeypatch):
    """With one binary feature, a silo's patients have two risks, which no other silo's have."""
    given, contribute = [], Sum.contribute

    def recorded(sum, shown, rows):
        found = contribute(sum, shown, rows)
        given.extend([found["hessian"]] * (sum.name == "validate") if "hessian" in found else ())
        return found

    monkeypatch.setattr(Sum, "contribute", recorded)
    outcome, _ = validated(tmp_path, LOGISTIC, "silo", features='[features]\nsex = "number"\n')
    assert given and all(hessian.any() for hessian in given)
    assert len(outcome.plots["roc"].lines[0].x) == 2


def test_held_out_rows_keep_their_scores_and_no_folds_sum_is_stored(enrolment, monkeypatch):
    consortium, stored, save = Consortium(enrolment, FRAMES), [], Rounds._save

    def watched(rounds):
        save(rounds)
        if rounds.driver.sum.name == "validate":
            stored.extend(f.read_bytes() for f in consortium.folder.rglob("*") if f.is_file())

    monkeypatch.setattr(Rounds, "_save", watched)
    fit = consortium.run(study(LOGISTIC, 5, more="holdout = 0.3"))
    assert stored and not any(b"hessian" in file or b"weights" in file for file in stored)
    assert {"test_auroc", "cv_auroc"} <= fit.outcome.metrics.keys()
    assert {"thresholds", "cv_thresholds"} <= fit.outcome.tables.keys()


@pytest.mark.parametrize(
    ("model", "folds", "expected"),
    [
        (LOGISTIC, 5, []),
        (LOGISTIC + '\nsite = "random"', 5, []),
        (COX, "silo", []),
        (LOGISTIC + '\nsite = "fixed"', "silo", ["folds by silo"]),
        ('kind = "trees"\ntarget = "died"', "silo", ["trees", "folds by silo"]),
        (LOGISTIC + '\n[training]\nstrategy = "fedavg"', 5, ["folds"]),
    ],
)
def test_what_cannot_be_hidden_needs_consent(model, folds, expected):
    assert list(risks(study_of(study(model, folds)))) == expected


@pytest.mark.parametrize(
    ("model", "more", "words"),
    [
        ('kind = "describe"', "", "fits no model"),
        (LOGISTIC, '[training]\nwarm_start = "champion"', "seen every fold"),
        (
            LOGISTIC,
            "[privacy]\nepsilon = 1\ndelta = 1e-6\n"
            "bounds = { age = [0, 99], dose = [0, 4], sex = [0, 1] }",
            "budget",
        ),
    ],
)
def test_what_cannot_be_validated_is_refused(model, more, words):
    with pytest.raises(CosiloError, match=words):
        Plan(study_of(study(model, 5, more=more)), Agreement(3, 3))


def test_no_fold_is_of_too_few_silos(tmp_path):
    frames = {"s0": FRAMES["s0"], "s1": FRAMES["s1"], "s2": FRAMES["s2"].head(12)}
    with pytest.raises(CosiloError, match="fewer folds"):
        validated(tmp_path, LOGISTIC, 20, frames)
    with pytest.raises(CosiloError, match="takes 4 silos"):
        validated(tmp_path, 'kind = "trees"\ntarget = "died"', "silo", frames)
