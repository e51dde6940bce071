"""Cox models with strata, delayed entry, competing events and risks, and their test.

Numbers are from R's survival 3.5, with `DATA` as d and:

    m <- coxph(Surv(start, month, event) ~ age + dose + arm + strata(site, band), d,
               cluster = patient, ties = ties)
    coef(m); sqrt(diag(m$var)); m$concordance; cox.zph(m, "identity")
    1 - summary(survfit(m, d[d$site == 0, ][1:3, ]), times = c(6, 12))$surv
    cox.zph(coxph(Surv(month, event) ~ age * dose + arm + strata(site), d), "identity")
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from consortium import Archives
from federation import fit, method_of, rows_of, typed
from lifelines import AalenJohansenFitter, NelsonAalenFitter
from pooled import assert_exact, column, patients, sites

from cosilo.core.arrays import nested
from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.leverage.summands import outline
from cosilo.learning.model import Model
from cosilo.learning.predict import predict

DATA = patients(500)
DATA["start"] = np.where(DATA.index % 3, np.floor(DATA.month * (DATA.index % 7) / 7), 0)
DATA["band"] = np.where(DATA.index % 2, "odd", "even")
LATE = 'entry = "start"\nstrata = ["band"]\n'
IN_R = {
    "efron": (
        [0.04385877250, -0.72365458661, 0.75321874284, 0.03004176925],
        [0.01122134832, 0.19674726089, 0.14008258510, 0.14928993438],
        [0.6189393518, 1.6978955253, 2.3481355444, 4.4790382790],
    ),
    "breslow": (
        [0.04155668128, -0.68802773326, 0.71033379870, 0.02783058411],
        [0.01055966369, 0.18547526412, 0.13231298604, 0.14463855410],
        [0.591714219, 1.525025307, 2.452335938, 4.379952135],
    ),
}


def study(more=""):
    band = ', band = ["even", "odd"]' * ("band" in more)
    features = f'features = {{ age = "number", dose = "number", arm = ["a", "b", "c"]{band} }}'
    return f'{features}\n[model]\nkind = "cox"\ntime = "month"\nevent = "event"\n{more}'


def archives(folder, data):
    return Archives(folder, {f"s{i}": pl.DataFrame(site) for i, site in enumerate(sites(data))})


def chi2(outcome):
    return [row["chi2"] for row in outcome.tables["ph_test"]]


def flow(outcome):
    return {row["stage"]: row["rows"] for row in outcome.tables["flow"]}


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_proportional_hazards_are_tested_by_feature_as_in_r(unit):
    data = DATA.assign(month=DATA.month * unit)
    table = fit(study('interactions = ["age:dose"]'), sites(data))[2].tables["ph_test"]
    assert [list(row.values()) for row in table] == [
        ["age", pytest.approx(0.5172281524), 1, pytest.approx(0.4720264742)],
        ["dose", pytest.approx(1.8277413495), 1, pytest.approx(0.1763945591)],
        ["arm", pytest.approx(0.7975535838), 2, pytest.approx(0.6711404886)],
        ["age:dose", pytest.approx(0.9065821423), 1, pytest.approx(0.3410229063)],
        ["GLOBAL", pytest.approx(4.2285317601), 5, pytest.approx(0.5170039406)],
    ]


def test_one_patient_s_time_cannot_decide_the_test():
    month = DATA.month.where(DATA.event == 1, 2e6)
    month[DATA.event.idxmax()] = 1e6
    outcome = fit(study(), sites(DATA.assign(month=month)))[2]
    assert "ph_test" not in outcome.tables and "a few events" in outcome.notes[-1]


def test_events_at_one_time_leave_nothing_to_test():
    outcome = fit(study(), sites(DATA.assign(month=7.3 + (DATA.event == 0))))[2]
    assert {(row["df"], row["p_value"]) for row in outcome.tables["ph_test"]} == {(0, None)}


@pytest.mark.parametrize("ties", IN_R)
def test_strata_delayed_entry_and_clustered_errors_as_in_r(ties):
    outcome = fit(study(f'{LATE}ties = "{ties}"'), sites(DATA), unit="patient")[2]
    estimates, errors, tests = IN_R[ties]
    assert_exact(outcome, estimates, errors)
    assert chi2(outcome) == pytest.approx(tests)
    assert outcome.metrics["train_c_index"] == pytest.approx(0.6266316325)


def test_cutting_follow_up_into_rows_changes_nothing():
    whole, cut = DATA.assign(patient=DATA.index), np.floor(DATA.month / 2) * 0.1
    whole["month"] *= 0.1
    first = whole.assign(start=0.0, month=cut, event=0.0)[cut > 0]
    rows = pd.concat([first, whole.assign(start=(cut + 63.4) - 63.4)])
    outcome = fit(study('entry = "start"'), sites(rows), unit="patient")[2]
    expected = fit(study("robust = true"), sites(whole))[2]
    assert_exact(outcome, column(expected), column(expected, "std_error"))
    assert chi2(outcome) == pytest.approx(chi2(expected))


def test_age_at_entry_can_be_a_term_too():
    data = DATA.assign(month=DATA.age + 10 * DATA.time, start=DATA.age)
    both, apart = (fit(study(f'entry = "{name}"'), sites(data))[2] for name in ("age", "start"))
    assert "age" in both.coefficients and both.coefficients == apart.coefficients


def test_a_silo_without_rows_sends_the_same_shapes_and_changes_no_risk():
    data = DATA.assign(event=np.where(DATA.event, 1, 2 * DATA.logistic))
    toml = study(f'{LATE}competing = [2]\nrisk_at = [12]\ntreatment = "arm"')
    *silos, empty = [*sites(data), data[:0].to_dict("list")]
    found, expected = (fit(toml, some)[1].model for some in ([*silos, empty], silos))
    assert found["baseline"] == pytest.approx(expected["baseline"])


def test_gradient_steps_in_batches_keep_to_strata_and_entry():
    steps = '[training]\nstrategy = "fedavg"\nbatch_size = 150\nrounds = 25'
    outcome, (estimates, errors, _) = fit(study(LATE + steps), sites(DATA))[2], IN_R["efron"]
    assert np.abs((column(outcome) - estimates) / errors).max() < 1


def test_rows_that_end_by_their_entry_are_counted_in_the_flow(tmp_path):
    empty = DATA[:12].assign(start=DATA.month + DATA.index % 2)
    outcome = archives(tmp_path, pd.concat([DATA, empty])).run(study(LATE)).outcome
    assert flow(outcome)["Removed for a missing value, or for month at or before start"] == 12
    assert column(outcome) == pytest.approx(IN_R["efron"][0])


def test_a_competing_event_censors_and_the_third_code_needs_no_listing(tmp_path):
    codes = np.where(DATA.event, "Relapse", np.where(DATA.logistic, "death", "alive"))
    model = f'{LATE}positive = "relapse"\ncompeting = ["Death"]'
    outcome = archives(tmp_path, DATA.assign(event=codes)).run(study(model)).outcome
    assert column(outcome) == pytest.approx(IN_R["efron"][0])


@pytest.mark.parametrize("censored", [0, 1, 3])
@pytest.mark.parametrize("kind", ["cox", "survival"])
def test_a_few_censored_patients_in_all_run_and_are_not_counted(kind, censored, tmp_path):
    data = DATA.assign(event=1 * (DATA.index >= censored))
    toml = study() if kind == "cox" else study().partition("\n")[2].replace("cox", kind)
    outcome = archives(tmp_path, data).run(toml).outcome
    events = {flow(outcome)["Used, with the event event = 1"]}
    events |= {group["events"] for group in outcome.tables.get("groups", ())}
    assert outcome.rows == len(data) - (censored == 1)  # one alone is left out
    assert events == {"suppressed" if censored > 1 else outcome.rows}


def test_a_member_predicts_r_s_risks_and_others_get_the_common_ones():
    method = method_of(study(f"{LATE}risk_at = [6, 12]"))
    result, kept = fit_here(method, rows_of(method, sites(DATA)))
    raw = pl.DataFrame(DATA[DATA.site == 0][:3].to_dict("list")).drop("month", "start", "event")
    member = Model(method.analysis, result.model | nested("local", kept[0]))
    expected = [0.7342242834, 0.9059353062, 0.7283051916, 0.8884588418, 0.8379962501, 0.9611028122]
    assert predict(member, raw)["risk_6", "risk_12"].to_numpy().ravel() == pytest.approx(expected)
    found = predict(Model.from_bytes(Model(method.analysis, result.model).to_bytes()), raw)
    row = result.outcome.tables["absolute_risk"][3]
    assert (row["stratum"], row["time"]) == ("band=odd", 12)
    hazard = row["baseline_hazard"] * np.exp(found["prediction"][0])
    assert found["risk_12"][0] == pytest.approx(1 - np.exp(-hazard))
    assert result.model["baseline"].shape == (2, 1, 2)


def test_risks_allow_for_a_competing_event(tmp_path):
    """In R, `survfit` of `coxph(Surv(time, factor(event)) ~ age + dose + arm + strata(site))`."""
    data = DATA.assign(month=DATA.time, event=np.where(DATA.event, 1, 2 * DATA.logistic))
    silos = archives(tmp_path, data)
    published = silos.run(study("competing = [2]\nrisk_at = [0.5, 1.5]"))
    method, flags = silos.plan.methods["s"], np.zeros(5, bool)
    found = {"two_valued": flags, "few_missing": flags, "tested": False, "unused": flags}
    assert "event=2" in [summand.name for summand in outline(method, found)]
    result, kept = fit_here(method, [rows["s"] for rows in silos.rows.values()])
    member = Model(method.analysis, result.model | nested("local", kept[0]))
    found = predict(member, pl.DataFrame(sites(data)[0])[:3])["risk_0.5", "risk_1.5"]
    expected = [[0.5759732, 0.5030695, 0.6574679], [0.8291518, 0.7855605, 0.8593317]]
    assert np.transpose(found) == pytest.approx(np.array(expected), abs=0.003)
    pooled = AalenJohansenFitter(calculate_variance=False).fit(data.month, data.event, 1)
    risk = published.outcome.tables["absolute_risk"][1]["risk"]
    assert risk == pytest.approx(pooled.predict(1.5), abs=0.03)


def test_a_small_step_of_one_stratum_joins_its_next():
    month = DATA.month + 6 * ((DATA.band == "odd") & (DATA.index > 5))
    both, last = (
        fit(study(f'strata = "band"\nrisk_at = {times}'), sites(DATA.assign(month=month)))[2]
        for times in ([6, 12], [12])
    )
    *_, early, late = both.tables["absolute_risk"]
    assert early["risk"] is None and late == pytest.approx(last.tables["absolute_risk"][1])


def test_a_silo_whose_follow_up_is_short_does_not_lower_the_common_risk():
    rng, data = np.random.default_rng(0), patients(3000).assign(site=np.arange(3000) % 4)
    death, end = rng.exponential(20, 3000), np.where(data.site, 40, 5)
    data = data.assign(month=np.minimum(death, end), event=death < end)
    method = method_of(study("risk_at = [24]"), 4)
    result, kept = fit_here(method, rows_of(method, sites(data)))
    pooled = 1 - np.exp(-NelsonAalenFitter().fit(data.month, data.event).predict(24))
    assert result.outcome.tables["absolute_risk"][0]["risk"] == pytest.approx(pooled, abs=0.005)
    own = method.predict(result.model | nested("local", kept[0]), typed(method, sites(data)[0]))
    assert own["risk_24"].mean() == pytest.approx(pooled, abs=0.01)


@pytest.mark.parametrize("end", [5, 10])
def test_a_stratum_that_is_not_followed_so_long_has_no_risk(end):
    month = DATA.month.mask(DATA.band == "odd", DATA.month.clip(upper=end))
    toml, data = study('strata = "band"\nrisk_at = [6, 12]'), DATA.assign(month=month)
    method, result, outcome = fit(toml, sites(data))
    assert [row["risk"] is None for row in outcome.tables["absolute_risk"]] == [0, 0, end < 6, 1]
    predicted = method.predict(result.model, typed(method, data.to_dict("list")))
    assert predicted["risk_12"].is_null().to_list() == (data.band == "odd").tolist()


def test_a_later_study_cannot_set_its_risk_beside_the_first_one_s(tmp_path):
    silos = archives(tmp_path, DATA.assign(month=DATA.time * 12))
    silos.run(study("risk_at = [12]"))
    for time in (11.8, 12.3):
        with pytest.raises(CosiloError, match="table's earlier studies: 12"):
            silos.run(study(f"risk_at = [{time}]"))
    assert len(silos.run(study("risk_at = [6, 12]")).outcome.tables["absolute_risk"]) == 2
    with pytest.raises(CosiloError, match="table's earlier studies: 6, 12"):
        silos.run(
            study(f"risk_at = [{12 * DATA.time[(DATA.time > 0.5) & (DATA.event == 1)].min()}]")
        )


@pytest.mark.parametrize(
    ("more", "change", "message"),
    [
        ("risk_at = [500]", {}, "followed up to 500"),
        ("risk_at = [6]", {"month": DATA.month + 9 * (DATA.site == 2)}, "next to 6 .* 3 silos"),
        ("risk_at = [12, 6]", {}, "rising order"),
        ('risk_at = [6]\n[training]\nstrategy = "fedavg"', {}, "needs the exact fit"),
        ('strata = ["ward"]', {}, r"'ward' is not in \[features\]"),
        ('strata = ["age"]', {}, "two or more levels"),
        ('entry = "arm"', {}, "must be a number"),
        ('entry = "month"', {}, "two roles"),
        ("competing = [1]", {}, "'1' is positive"),
        ('entry = "start"', {"month": DATA.time, "start": DATA.time - 1e-7}, "another patient"),
        (
            'strata = ["band", "arm"]',
            {"band": DATA.band.mask((DATA.arm == "a") & (DATA.index > 20), "even")},
            "stratum 'band=odd, arm=a' has fewer than 5",
        ),
    ],
)
def test_refusals(more, change, message):
    with pytest.raises((CosiloError, ValueError), match=message):
        fit(study(more), sites(DATA.assign(**change)))
