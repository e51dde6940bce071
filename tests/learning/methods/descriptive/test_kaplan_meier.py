import numpy as np
import pandas as pd
import pytest
from federation import fit
from lifelines import KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from pooled import FEATURES, patients, sites

from cosilo.core.errors import CosiloError

DATA = patients()
MONTHS = f"grid = {list(range(1, int(DATA.month.max()) + 1))}"


def survival(more="", data=DATA, time="month"):
    toml = f'{FEATURES}[model]\nkind = "survival"\ntime = "{time}"\nevent = "event"\n{more}'
    return fit(toml, sites(data))[2]


def test_curves_bands_and_numbers_at_risk_match_lifelines():
    outcome = survival(f'by = "arm"\n{MONTHS}')
    table = pd.DataFrame(outcome.tables["kaplan_meier"])
    for summary, (arm, rows) in zip(outcome.tables["groups"], DATA.groupby("arm"), strict=True):
        curve = table[table.group == f"arm={arm}"]
        expected = KaplanMeierFitter().fit(rows.month, rows.event, timeline=curve.time)
        band = curve[["ci_low", "ci_high"]].to_numpy()
        assert curve.survival.to_numpy() == pytest.approx(expected.survival_function_.iloc[:, 0])
        assert band == pytest.approx(expected.confidence_interval_.to_numpy())
        assert curve.at_risk.tolist() == [(rows.month >= time).sum() for time in curve.time]
        assert curve.at_risk.min() >= 5
        assert summary["median"] == expected.median_survival_time_


def test_log_rank_matches_lifelines():
    (test,) = survival(f'by = "arm"\n{MONTHS}').tables["log_rank"]
    expected = multivariate_logrank_test(DATA.month, DATA.arm, DATA.event)
    assert test == pytest.approx(
        {"chi2": expected.test_statistic, "df": 2, "p_value": expected.p_value}, rel=1e-9, abs=0
    )


def test_an_empty_level_is_left_out_of_the_test():
    data = DATA[DATA.arm != "a"]
    (test,) = survival(f'by = "arm"\n{MONTHS}', data).tables["log_rank"]
    expected = multivariate_logrank_test(data.month, data.arm, data.event)
    assert (test["chi2"], test["df"]) == (pytest.approx(expected.test_statistic), 1)


def test_the_default_grid_is_round_and_follows_the_exact_curve():
    outcome = survival(time="time")
    (line,) = outcome.plots["kaplan_meier"].lines
    expected = KaplanMeierFitter().fit(DATA.time, DATA.event).predict(line.x)
    assert line.x[:4] == [0, 0.1, 0.2, 0.3]
    assert np.abs(line.y - expected).max() < 0.01
    assert "log_rank" not in outcome.tables


def test_follow_up_ends_with_the_grid():
    outcome = survival('by = "arm"\ngrid = [1, 2, 3, 4, 5, 6]')
    seen = DATA.event * (DATA.month <= 6)
    expected = multivariate_logrank_test(DATA.month, DATA.arm, seen)
    assert outcome.tables["log_rank"][0]["chi2"] == pytest.approx(expected.test_statistic)
    assert "grid's last time, 6" in outcome.notes[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arm": DATA.arm.mask((DATA.arm == "c") & (DATA.site > 0), "a")}, "hold rows of 'arm=c'"),
        (
            {"event": DATA.event * ((DATA.arm != "c") | (DATA.index < 12))},
            "'arm=c', counting events",
        ),
    ],
)
def test_small_groups_are_refused(change, message):
    with pytest.raises(CosiloError, match=message):
        survival('by = "arm"', DATA.assign(**change))
