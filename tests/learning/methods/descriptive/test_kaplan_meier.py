from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pytest
from consortium import Archives
from federation import fit, method_of, recorded, rows_of
from lifelines import KaplanMeierFitter
from lifelines.datasets import load_lung
from lifelines.statistics import multivariate_logrank_test
from lifelines.utils import median_survival_times
from pooled import FEATURES, patients, sites

from cosilo.core.errors import CosiloError

DATA = patients()
STUDY = f'{FEATURES}[model]\nkind = "survival"\ntime = "time"\nevent = "event"\n'
BY = 'by = "arm"\n'


def survival(data, more=BY, **terms):
    return fit(STUDY + more, sites(data), **terms)[2]


def trial(time, event, arm="a"):
    data = pd.DataFrame({"time": time, "event": event, "arm": arm}).astype({"event": float})
    return data.assign(site=np.arange(len(data)) % 3)


def generated(shape, size=900, seed=0):
    rng = np.random.default_rng(seed)
    arm = rng.integers(0, 2, size)
    death, end = {
        "heavy censoring": (rng.exponential(52, size), rng.exponential(14, size)),
        "long tails": rng.lognormal([[2], [4]], 4, (2, size)),
        "ties": (rng.geometric(0.08, size), rng.integers(0, 37, size)),
        "days": (rng.geometric(0.005, size), rng.integers(1, 900, size)),
        "days, none lost": (rng.geometric(0.01, size), np.full(size, 200)),
    }[shape]
    death = death * (1 + arm)
    return trial(np.minimum(death, end) * 1.0, death <= end, np.array(["a", "b"])[arm])


def lung():
    rows = load_lung()
    return trial(rows.time * 1.0, rows.status, rows.sex.map({1: "a", 2: "b"}))


def curves(outcome, data):
    table = pd.DataFrame(outcome.tables["kaplan_meier"])
    return [(table[table.group == f"arm={arm}"], rows) for arm, rows in data.groupby("arm")]


def medians(outcome):
    return [group["median"] for group in outcome.tables["groups"]]


def assert_exact(outcome, data, tolerance=1e-9):
    for summary, (curve, rows) in zip(outcome.tables["groups"], curves(outcome, data), strict=True):
        expected = KaplanMeierFitter().fit(rows.time, rows.event)
        both = expected.survival_function_.join(expected.confidence_interval_)
        values, counted = both.asof(curve.time.to_numpy()), "suppressed" not in set(curve.at_risk)
        assert curve[["survival", "ci_low", "ci_high"]].to_numpy() == pytest.approx(
            (values if counted else values.round(3)).to_numpy(), abs=tolerance
        )
        if counted:
            assert curve.at_risk.tolist() == [(rows.time >= t).sum() for t in curve.time]
            so_far = [rows.event[rows.time <= t].sum() for t in curve.time]
            assert curve.events.cumsum().tolist() == so_far
        assert (summary["rows"], summary["events"]) == (len(rows), rows.event.sum())
        found = [summary[key] or np.inf for key in ("median", "median_low", "median_high")]
        band = expected.confidence_interval_[both.KM_estimate > 0].cummin()  # R has none at zero
        ends = median_survival_times(band).iloc[0]
        level = both.KM_estimate.round(9)
        median = level.index[level <= 0.5].min()
        assert found == pytest.approx([np.nan_to_num(median, nan=np.inf), *ends], rel=1e-4)
    expected = multivariate_logrank_test(data.time, data.arm, data.event)
    freedom = expected.degrees_of_freedom
    assert outcome.tables["log_rank"][0] == pytest.approx(
        {"chi2": expected.test_statistic, "df": freedom, "p_value": expected.p_value},
        rel=100 * tolerance,
    )


@pytest.mark.parametrize("shape", ["heavy censoring", "long tails", "ties", "days, none lost"])
@pytest.mark.parametrize("grid", ["", "grid = [12, 24, 36]"])
@pytest.mark.parametrize("min_cell", [1, 5])
def test_curves_medians_and_test_match_lifelines_whatever_is_reported(shape, grid, min_cell):
    data = generated(shape)
    outcome = survival(data, BY + grid, min_cell=min_cell)
    assert_exact(outcome, data)
    assert grid or len(outcome.tables["kaplan_meier"]) > 15


def test_heavy_censoring_does_not_lift_a_coarse_grid():
    data = generated("heavy censoring", 6000)
    table = survival(data, "grid = [12, 24, 36]").tables["kaplan_meier"]
    assert [row["time"] for row in table] == [12, 24, 36]
    assert table[-1]["survival"] == pytest.approx(
        KaplanMeierFitter().fit(data.time, data.event).predict(36)
    )
    assert table[-1]["at_risk"] == (data.time >= 36).sum()


def test_early_deaths_with_long_follow_up():
    days = np.repeat([2, 4, 6, 8, 5000], [4, 4, 4, 4, 11])
    time = np.concatenate([days, np.where(days < 5000, days + 40, days)])
    data = trial(time, time < 5000, np.repeat(["a", "b"], len(days)))
    outcome = survival(data)
    assert_exact(outcome, data)
    assert medians(outcome) == [8, 48]
    (early, _), (late, _) = curves(outcome, data)
    assert early.time[early.survival < 0.5].min() <= 10 < 40 < late.time[late.survival < 1].min()


def test_lung_cancer_by_sex():
    outcome = survival(lung())
    assert medians(outcome) == [270, 426]
    assert_exact(outcome, lung())


@pytest.mark.parametrize(("events", "median"), [(12, 3), (6, 3)])
def test_a_curve_that_rests_at_a_half_has_its_first_time_as_median_and_at_zero_no_band(
    events, median
):
    (group,) = survival(trial(np.repeat([3, 7], 6), np.arange(12) < events), "").tables["groups"]
    assert (group["median"], group["median_low"], group["median_high"]) == (median, 3, None)


def test_three_groups_and_an_empty_level():
    assert_exact(survival(DATA), DATA)
    assert_exact(survival(DATA[DATA.arm != "a"]), DATA[DATA.arm != "a"])
    assert "log_rank" not in survival(DATA, "").tables


@pytest.mark.parametrize("unit", [1e-12, 1 / 30.4375, 86_400e3])
def test_any_unit_of_time_and_one_absurd_time(unit):
    data = lung()
    data.loc[data.time.idxmax(), "time"] = 1e30
    outcome = survival(data.assign(time=data.time * unit))
    assert medians(outcome) == pytest.approx([270 * unit, 426 * unit], rel=1e-8, abs=0)
    assert outcome.metrics == pytest.approx(survival(lung()).metrics)


def test_everyone_leaves_at_time_zero():
    (row,) = survival(trial(np.zeros(12), np.arange(12) < 6), "").tables["kaplan_meier"]
    assert (row["time"], row["at_risk"], row["survival"]) == (0, 12, 0.5)


@pytest.mark.parametrize("grid", ["", f"grid = {[0.1 * k for k in range(37)]}"])
def test_rounding_errors_tie_within_and_across_silos_and_with_the_grid(grid):
    data = generated("ties").eval("time = time / 10")
    entry = np.random.default_rng(1).uniform(1990, 2020, len(data)) * (data.site > 0)
    noisy = data.assign(time=(entry + data.time) - entry + 1e-16)
    assert (noisy.time > data.time).any() and (noisy.time < data.time).any()
    outcome = survival(noisy, BY + grid, min_cell=1)
    assert outcome == survival(data, BY + grid, min_cell=1)
    for row in outcome.tables["kaplan_meier"]:
        row["time"] = round(row["time"], 9)
    assert_exact(outcome, data)


def test_deaths_a_rounding_error_late_come_before_that_day_s_censoring():
    data = trial(np.repeat([1, 65.4 - 63.4, 2], [9, 6, 9]), np.arange(24) < 15)
    table = survival(data, "grid = [1, 2]").tables["kaplan_meier"]
    assert [row["survival"] for row in table] == pytest.approx([15 / 24, 9 / 24])


def test_many_continuous_times_take_few_sums_of_bounded_size():
    data, method = generated("long tails", 150_000), method_of(STUDY + BY)
    result, sums = recorded(method, rows_of(method, sites(data)))
    assert_exact(result.outcome, data, tolerance=1e-4)
    assert len(sums) <= 14
    assert max(array.nbytes for made in sums for array in made.given[0].values()) <= 2**20


def test_a_silo_refuses_more_times_than_it_approved():
    method = method_of(STUDY)
    silos = rows_of(method, sites(DATA))
    made = recorded(method, silos)[1][-2]
    with pytest.raises(CosiloError, match="the study allows 65,536"):
        made.sum.contribute(made.state | {"cuts": np.arange(70_000)}, silos[0])


def test_a_silo_counts_at_no_more_times_than_a_study_may_state():
    method = method_of(STUDY + "grid = [1.123]")
    silos = rows_of(method, sites(DATA))
    result, (*_, made) = recorded(method, silos)
    assert result.outcome.tables["kaplan_meier"][0]["time"] == 1.123
    with pytest.raises(CosiloError, match="2,000"):
        made.sum.contribute(made.state | {"stated": np.arange(2001.0)}, silos[0])


@pytest.mark.parametrize("shape", ["heavy censoring", "ties", "days", "days, none lost"])
@pytest.mark.parametrize(
    "grid",
    ["", f"grid = {list(range(700))}", "grid = [10, 11, 30, 190]"],
    ids=["default", "daily", "coarse"],
)
@pytest.mark.parametrize("seed", [1, 2])
def test_no_step_tells_of_a_few_patients(shape, grid, seed):
    data = generated(shape, 400, seed)
    outcome = survival(data, BY + grid)
    assert_exact(outcome, data)
    lines = outcome.plots["kaplan_meier"].lines
    for line, (curve, rows) in zip(lines, curves(outcome, data), strict=True):
        assert np.interp(curve.time, line.x, line.y) == pytest.approx(curve.survival, abs=5e-4)
        if "suppressed" in set(curve.at_risk):
            deaths, _ = np.histogram(-rows.time[rows.event == 1], [-1e9, *-curve.time[::-1], 1])
            assert set(curve.events) == {"suppressed"} and not set(deaths) & {1, 2, 3, 4}
            continue
        curve = curve.astype({"at_risk": int, "events": int})
        counts = [*curve.at_risk, *-np.diff([len(rows), *curve.at_risk])]
        for start, end in pairwise([-1, *curve.time, np.inf]):
            step = rows.event[rows.time.between(start, end, "right")]
            lost = rows.event[rows.time.between(start, end, "left")] == 0
            counts += [step.sum(), (step == 0).sum(), lost.sum()]
        # Before anyone is censored, subtraction gives the deaths on the very day.
        early = curve.assign(dead=curve.events.cumsum())
        early = early[np.isclose(early.survival, 1 - early.dead / len(rows), 0, 1e-12)]
        counts += (early.dead - (len(rows) - early.at_risk)).tolist()
        assert not [count for count in counts if 0 < count < 5]


@pytest.mark.parametrize("shape", ["heavy censoring", "days", "days, none lost"])
def test_no_two_grids_can_be_subtracted(shape, tmp_path):
    data = generated(shape, 600)
    grids = [[100], [101], [10.5], list(range(1, 400, 2)), list(range(0, 400, 2)), []]
    frames = {f"s{i}": pl.DataFrame(site.to_dict("list")) for i, site in data.groupby("site")}
    silos, study = Archives(tmp_path, frames), STUDY.replace(FEATURES, "")
    outcomes = [silos.run(f"{study}grid = {grid}").outcome for grid in grids]
    assert shape == "heavy censoring" or outcomes[0].tables["kaplan_meier"][0]["time"] == 100
    shown = pd.DataFrame([row for outcome in outcomes for row in outcome.tables["kaplan_meier"]])
    drawn = [t for outcome in outcomes for t in outcome.plots["kaplan_meier"].lines[0].x[1:]]
    counted = set(shown.time[shown.at_risk != "suppressed"])
    for event, times in ((1, {*shown.time, *drawn}), (0, counted)):
        left = data.time[data.event == event]
        steps = np.diff([0, *((left <= t).sum() for t in sorted(times)), len(left)])
        assert len(steps) > 10 and not set(steps) & {1, 2, 3, 4}


def test_the_plot_covers_follow_up_and_does_not_stay_flat_over_a_merged_step():
    plot = survival(lung(), BY + "grid = [365]").plots["kaplan_meier"]
    assert not plot.steps and all(len(line.x) > 5 for line in plot.lines)
    assert survival(trial(np.repeat([3, 7], 6), 1), "").plots["kaplan_meier"].steps


def test_a_group_with_a_few_censored_rows_runs_and_hides_their_number():
    data = DATA.assign(event=DATA.event.mask(FEW, 1))
    outcome = survival(data)
    assert [g["events"] == "suppressed" for g in outcome.tables["groups"]] == [False, True, True]
    curve, rows = curves(outcome, data)[2]
    expected = KaplanMeierFitter().fit(rows.time, rows.event)
    assert set(curve.at_risk) == {"suppressed"} and len(curve) > 10
    assert curve.survival.tolist() == pytest.approx(expected.predict(curve.time).tolist(), abs=5e-4)
    assert medians(outcome)[2] == pytest.approx(expected.median_survival_time_, rel=0.01)


def visits(each):
    rng, patient = np.random.default_rng(0), np.arange(150).repeat(each)
    death = rng.exponential(20 / (rng.gamma(0.5, 2, 150)[patient] + 0.01))
    end, arm = rng.uniform(10, 60, len(patient)), np.array(list("abc"))[patient // 50]
    data = trial(np.minimum(death, end).round(1), death <= end, arm)
    return data.assign(patient=patient, site=patient % 3)


def test_bands_and_the_test_are_clustered_by_patient_as_in_r():
    """With `visits(4)` as d, and survival 3.5:

    summary(survfit(Surv(time, event) ~ arm, d, cluster = patient, conf.type = "log-log"), 12)
    coxph(Surv(time, event) ~ arm, d, cluster = patient, ties = "breslow")$rscore
    """
    outcome = survival(visits(4), BY + "grid = [12]", unit="patient", min_cell=1)
    bands = [(row["ci_low"], row["ci_high"]) for row in outcome.tables["kaplan_meier"]]
    expected = [0.566900958, 0.761421754, 0.520504094, 0.726680567, 0.512599692, 0.699578474]
    assert np.ravel(bands) == pytest.approx(expected)
    assert [group["median_low"] for group in outcome.tables["groups"]] == [17.9, 12.6, 12.5]
    assert outcome.tables["log_rank"][0]["chi2"] == pytest.approx(0.811491229)


def test_steps_count_patients_and_not_rows():
    data = visits(8)
    for curve, rows in curves(survival(data, unit="patient"), data):
        assert len(curve) > 2
        for start, end in pairwise([-1, *curve.time, np.inf]):
            step = rows[rows.time.between(start, end, "right")]
            assert (step.groupby("event").patient.nunique() >= 5).all()


def test_a_daily_grid_is_merged_with_a_note_unless_every_policy_allows_it():
    data, grid = lung(), f"grid = {list(range(1, 901))}"
    merged, whole = (survival(data, BY + grid, min_cell=least) for least in (5, 1))
    assert "Steps are merged for 'arm=a'" in merged.notes[0]
    assert 10 < len(merged.tables["kaplan_meier"]) < 50
    assert len(whole.tables["kaplan_meier"]) == 1800
    assert whole.notes == []
    assert merged.tables["groups"] == whole.tables["groups"]


def test_deaths_are_not_put_off_to_a_late_step_of_censoring():
    data = trial(np.repeat([1, 2, 3, 900], [7, 3, 3, 9]), np.arange(22) < 13)
    table = survival(data, "grid = [1, 2, 10, 500, 900]").tables["kaplan_meier"]
    assert [(row["time"], row["events"]) for row in table] == [(1, 7), (10, 6), (500, 0), (900, 0)]


def test_a_small_step_costs_the_earlier_time():
    data = trial(np.repeat([5, 20, 30, 50], [9, 9, 3, 9]), np.arange(30) < 21)
    table = survival(data, "grid = [12, 24, 36]").tables["kaplan_meier"]
    assert [(row["time"], row["events"]) for row in table] == [(12, 9), (36, 12)]


def test_notes_say_where_a_curve_stops_short():
    assert "all of follow-up" in survival(lung(), BY + "grid = [365]").notes[0]
    outcome = survival(lung(), BY + "grid = [365, 5000]", min_cell=1)
    assert {row["time"] for row in outcome.tables["kaplan_meier"]} == {365}
    assert "nobody is at risk" in outcome.notes[0]


FEW = (DATA.arm == "c") & (DATA.index >= 12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arm": DATA.arm.mask((DATA.arm == "c") & (DATA.site > 0), "a")}, "hold rows of 'arm=c'"),
        ({"event": DATA.event.mask(FEW, 0)}, "'arm=c', counting events"),
    ],
)
def test_small_groups_are_refused(change, message):
    with pytest.raises(CosiloError, match=message):
        survival(DATA.assign(**change))


@pytest.mark.parametrize("grid", ["", "grid = [12, 24, 36]"])
def test_a_few_rows_lost_early_do_not_empty_the_curve(grid):
    death = np.random.default_rng(0).exponential(50, 300)
    time, event = np.minimum(death, 60), (death < 60).astype(int)
    time[:3], event[:3] = [1.5, 3.5, 5.5], 0
    frames = [{"time": time[i::3], "event": event[i::3]} for i in range(3)]
    toml = f'[model]\nkind = "survival"\ntime = "time"\nevent = "event"\n{grid}'
    rows = fit(toml, frames)[2].tables["kaplan_meier"]
    expected = KaplanMeierFitter().fit(time, event).predict([row["time"] for row in rows])
    assert len(rows) >= 3 and {row["at_risk"] for row in rows} == {"suppressed"}
    assert [row["survival"] for row in rows] == pytest.approx(expected.tolist(), abs=5e-4)
