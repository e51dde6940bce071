from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from consortium import Archives
from federation import fit, method_of, recorded, rows_of
from lifelines import NelsonAalenFitter
from lifelines.datasets import load_lung
from pooled import column
from scipy import stats
from simulations import IMPUTED, bent, confounded, covered

from cosilo.core.arrays import under
from cosilo.core.errors import CosiloError
from cosilo.learning.cells.columns import UNIT
from cosilo.learning.imputation import rubin
from cosilo.learning.imputation.outcome_terms import nelson_aalen
from cosilo.learning.model import Model
from cosilo.learning.predict import predict
from cosilo.learning.procedure import Procedure


def made(kind="logistic", missing=("age",), seed=0, **more):
    study, frame, truth = confounded(kind, missing, np.random.default_rng(seed), **more)
    return study, frame.partition_by("site"), truth


def gaps(outcome, other):
    """In the other's standard errors."""
    return np.abs(column(outcome) - column(other)) / column(other, "std_error")


def completed(study, frames, unit=None):
    """The outcome, the sums, and each imputation's pooled rows."""
    method = method_of(study)
    result, sums = recorded(method, silos := rows_of(method, frames, unit=unit))
    shown = under("imputing", next(each.state for each in sums if each.sum.name == "fit"))
    of = method._imputations._equations.completed
    return result.outcome, sums, [pl.concat(of(shown, r, i) for r in silos) for i in range(20)]


def test_it_agrees_with_mice_on_a_real_set():
    """`python benchmarks/imputation.py agreement` prints mice's numbers."""
    lung = pl.from_pandas(load_lung()).with_columns(site=pl.int_range(1, pl.len() + 1) % 3)
    names = "pat.karno", "meal.cal", "wt.loss"
    study = "".join(f'features."{name}".missing = "impute"\n' for name in names)
    model = 'model = { kind = "cox", time = "time", event = "status" }'
    study = f'features.age = "number"\nfeatures.sex = "number"\n{study}{model}'
    outcome = fit(study, lung.partition_by("site"))[2]
    estimates = np.array([0.013821, -0.529569, -0.019788, 0.00001, -0.007468])
    errors = np.array([0.009666, 0.174708, 0.00609, 0.000236, 0.006672])
    assert np.abs((column(outcome) - estimates) / errors).max() < 0.25
    assert column(outcome, "std_error") == pytest.approx(errors, 0.12)
    assert {"stage": "Used, with meal.cal imputed", "rows": 47} in outcome.tables["flow"]
    assert "meal.cal, wt.loss were imputed 20 times" in outcome.notes[-2]
    assert "Fewer than 5 patients (min_cell) lack 'pat.karno'" in outcome.notes[-1]
    assert [row["df"] for row in outcome.tables["ph_test"]] == [1, 1, 1, 1, 1, 5]


@pytest.mark.parametrize("missing", ["age", "stage"])
def test_intervals_cover_the_truth(missing):
    found = covered(lambda rng: confounded("linear", [missing], rng, rows=300), 4)
    assert np.mean([share for share, _ in found.values()]) >= 0.85


def test_results_are_those_of_rubins_rules_on_the_completed_rows():
    more = 'treatment = "treated"\nsubgroups = ["smoker"]'
    study, frames, _ = made("linear", ["smoker", "stage"], more=more, rows=300)
    (outcome, sums, tables), plain, crossed = completed(study, frames), [], []
    for d in tables:
        x = [
            np.ones(300),
            *d["treated", "other", "age", "smoker"],
            d["stage"] == 1,
            d["stage"] == 2,
        ]
        for fits, terms in ((plain, x), (crossed, [*x, d["treated"] * d["smoker"]])):
            fits.append(sm.OLS(d["y"].to_numpy(), np.column_stack(terms).astype(float)).fit())

    def by_hand(fits):
        estimates = np.array([own.params for own in fits])
        within, added = np.mean([own.cov_params() for own in fits], 0), 1.05 * np.cov(estimates.T)
        share, complete = np.diag(added) / np.diag(within + added), fits[0].df_resid
        observed = (complete + 1) / (complete + 3) * complete * (1 - share)
        return estimates.mean(0), within, added, 1 / (share**2 / 19 + 1 / observed)

    mean, within, added, df = by_hand(plain)
    high = mean + stats.t.ppf(0.975, df) * np.sqrt(np.diag(within + added))
    assert column(outcome) == pytest.approx(mean)
    assert column(outcome, "ci_high") == pytest.approx(high)
    assert outcome.tables["effects"][0]["ci_high"] == pytest.approx(high[1])
    tests, inverse = (
        {row["term"]: row for row in outcome.tables["tests"]},
        np.linalg.inv(within[5:, 5:]),
    )
    rise = np.trace(added[5:, 5:] @ inverse) / 2
    assert tests["stage"]["chi2"] == pytest.approx(mean[5:] @ inverse @ mean[5:] / (1 + rise))
    mean, within, added, df = by_hand(crossed)
    p_value = 2 * stats.t.sf(abs(mean[-1]) / np.sqrt((within + added)[-1, -1]), df[-1])
    assert tests["treated:smoker"]["p_value"] == pytest.approx(p_value)
    effects = {row["subgroup"]: row["estimate"] for row in outcome.tables["effects"]}
    assert effects == pytest.approx(
        {None: column(outcome)[1], "smoker=0": mean[1], "smoker=1": mean[1] + mean[-1]}
    )
    assert len(sums) < 30


def test_chi_squares_are_combined_as_by_miceadds():
    """The seven statistics of `miceadds::micombine.chisquare`'s manual, on 4 degrees of freedom."""
    chi2, freedom = rubin.pooled_chi2(
        np.array([24.957, 18.051, 18.812, 17.362, 21.234, 18.615, 19.84]), 4
    )
    assert (chi2 / 4, freedom) == pytest.approx((4.438, 482.06), 1e-3)


def test_neither_a_spline_nor_an_interaction_is_flattened():
    study, frame, truth = bent("linear", np.random.default_rng(1), 5000)
    found = fit(study, frame.partition_by("site"))[2].coefficients
    for term in ("age'", "treated:dose"):
        assert found[term]["estimate"] == pytest.approx(truth[term], 0.12)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("linear", 'site = "random"\ntreatment = "treated"'),
        ("logistic", 'site = "fixed"\ntreatment = "treated"'),
        ("negative_binomial", ""),
        ("ordinal", "classes = [0, 1, 2]"),
        ("cox", "risk_at = [1]\nrobust = true"),
    ],
)
def test_every_kind_comes_near_the_fit_of_the_whole_rows(kind, more):
    def fitted(missing):
        drawn = "poisson" if kind in ("ordinal", "negative_binomial") else kind
        study, frames, _ = made(drawn, missing, more=more)
        if kind == "ordinal":
            frames = [frame.with_columns(pl.col("y").clip(0, 2)) for frame in frames]
        return fit(study.replace(drawn, kind), frames)[2]

    whole, imputed = fitted([]), fitted(["smoker"])
    assert gaps(whole, imputed).max() < 1.5
    assert imputed.coefficients["smoker"]["std_error"] > whole.coefficients["smoker"]["std_error"]
    assert (imputed.tables.keys(), imputed.plots.keys()) == (
        whole.tables.keys(),
        whole.plots.keys(),
    )
    assert imputed.metrics.keys() == whole.metrics.keys()
    assert not any("imputed" in note for note in whole.notes)


def test_each_imputation_has_its_own_propensity_model(tmp_path):
    more = 'treatment = "treated"\npropensity.features = ["age", "smoker", "stage", "other"]'
    study, frames, _ = made("linear", more=more, rows=1500)
    whole = fit(study, made("linear", [], more=more, rows=1500)[1])[2]
    outcome = (
        Archives(tmp_path, {f"s{i}": rows for i, rows in enumerate(frames)}).run(study).outcome
    )
    assert gaps(outcome, whole).max() < 0.7
    own, other = (found.tables["balance"][0]["smd_before"] for found in (outcome, whole))
    assert own == pytest.approx(other, abs=0.06)
    with pytest.raises(CosiloError, match="Weights need the treatment of each row"):
        method_of(study.replace('treated = "number"', 'treated.missing = "impute"'))


def test_what_never_changes_within_a_patient_is_imputed_alike_in_their_rows():
    study, frames, _ = made("linear", rows=200)
    table, *_ = completed(study, [pl.concat([frame] * 3) for frame in frames], "id")[2]
    spread = table.group_by(UNIT).agg(pl.col("age").std())["age"]
    assert spread.max() < 1e-4 < table["age"].std()


def test_draws_follow_the_silos_secrets_alone_and_survive_a_restart():
    study, frames, _ = made("linear", ["age", "smoker"], rows=150)
    method = method_of(study)
    _, sums = recorded(method, silos := rows_of(method, frames))
    for each in (sums[12], next(each for each in sums if each.sum.name == "fit")):
        again = each.again(replace(silos[0], memo={}))
        assert all(np.array_equal(again[name], each.given[0][name]) for name in again)
    seeded = Procedure(method_of(study + "[training]\nseed = 7")).sums[each.phase]
    again = each._replace(sum=seeded).again(silos[0])
    assert np.array_equal(again["0.gradient"], each.given[0]["0.gradient"])
    other = each.again(replace(silos[0], secret=(1,), memo={}))
    assert not np.allclose(other["0.gradient"], again["0.gradient"])


def test_a_stored_model_predicts_incomplete_rows_from_the_pooled_mean():
    study, frames, _ = made("linear")
    method, result, outcome = fit(study, frames)
    rows, model = (
        pl.concat(frames),
        Model.from_bytes(Model(method.analysis, result.model).to_bytes()),
    )
    x = [np.ones(600), *rows["treated", "other"], rows["age"].fill_null(rows["age"].mean())]
    x += [rows["smoker"], rows["stage"] == "ii", rows["stage"] == "iii"]
    expected = np.column_stack(x).astype(float) @ column(outcome)
    assert predict(model, rows)["prediction"].to_numpy() == pytest.approx(expected)


def test_a_few_incomplete_rows_run_under_the_default_policy_and_a_lone_one_is_left_out(tmp_path):
    study, frames, _ = made("linear", [], more='interactions = ["treated:age"]')
    rows = pl.concat(frames).sort("treated", maintain_order=True)
    place = pl.int_range(pl.len())
    rows = rows.with_columns(
        age=pl.when((place >= 7) & (place < 599)).then("age"),
        smoker=pl.when(~place.is_between(20, 22)).then("smoker"),
    )
    silos = {f"s{i}": frame for i, frame in enumerate(rows.partition_by("site"))}
    outcome = Archives(tmp_path, silos).run(study).outcome
    assert outcome.rows == 599
    assert {"stage": "Used, with smoker imputed", "rows": "suppressed"} in outcome.tables["flow"]
    assert any("values of age were imputed" in note for note in outcome.notes)


def test_a_skewed_number_keeps_its_shape():
    study, frames, _ = made("linear")
    frames = [frame.with_columns(age=(pl.col("age") - 60).exp()) for frame in frames]
    lacks, drawn = pl.concat(frames)["age"].is_null(), completed(study, frames)[2]
    assert stats.skew(pl.concat(table.filter(lacks) for table in drawn)["age"]) > 1.5


def test_the_hazard_is_lifelines():
    rng = np.random.default_rng(0)
    entry = rng.integers(0, 5, 200) + 0.5
    time, event = entry + rng.integers(0, 9, 200) + 0.5, rng.random(200) < 0.6
    curve = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(time, event, entry=entry)
    ends, starts = (curve.cumulative_hazard_at_times(t).to_numpy() for t in (time, entry))
    assert nelson_aalen(entry, time, event) == pytest.approx(ends - starts)


def test_an_interaction_with_a_stratum_is_refused_as_that():
    with pytest.raises(CosiloError, match="'stage' is in strata"):
        method_of(made("cox", [], more='strata = "stage"\ninteractions = ["age:stage"]')[0])


def test_what_cannot_be_imputed_is_refused():
    study, frames, _ = made("linear", [])
    few = [frame.with_columns(age=pl.when(pl.col("id") < 9).then("age")) for frame in frames]
    with pytest.raises(CosiloError, match="Too few rows have 'age' to impute it from 7 terms"):
        fit(study, few)
    study = study.replace(IMPUTED["stage"], f'{{ levels = {[*range(120)]}, missing = "impute" }}')
    study = study.replace('other = "number"', f"other = {[*range(100)]}")
    stage = pl.when(pl.col("id") > 9).then(pl.col("id") % 120)
    many = [frame.with_columns(stage=stage, other=pl.col("id") % 100) for frame in frames]
    with pytest.raises(CosiloError, match=r"119 equations.*too many. Merge levels"):
        fit(study, many, min_cell=1)
