import numpy as np
import pandas as pd
import polars as pl
import pytest
from consortium import Archives
from federation import fit
from lifelines import AalenJohansenFitter
from lifelines.statistics import multivariate_logrank_test
from pooled import patients, sites

from cosilo.core.errors import CosiloError

DATA = patients()
DATA["event"] *= 1 + DATA.logistic
STUDY = '[model]\nkind = "survival"\ntime = "time"\nevent = "event"\ncompeting = [2]\n'
BY_ARM = f'features.arm = ["a", "b", "c"]\n{STUDY}by = "arm"\n'


def incidence(outcome):
    return pd.DataFrame(outcome.tables["cumulative_incidence"])


def test_tied_times_and_bands_as_in_r(tmp_path):
    """With `DATA` as d, and survival 3.5:

    summary(survfit(Surv(month, factor(event)) ~ 1, d, conf.type = "log-log"), c(6, 12))
    """
    frames = {f"s{i}": pl.DataFrame(s) for i, s in enumerate(sites(DATA.assign(time=DATA.month)))}
    outcome = Archives(tmp_path, frames).run(STUDY + "grid = [6, 12]").outcome
    table = incidence(outcome)
    expected = [
        [0.1540671042, 0.1303648929, 0.1796018340],
        [0.2430423681, 0.2126364974, 0.2746093282],
        [0.2249144958, 0.1970902007, 0.2539255516],
        [0.3258646711, 0.2924906415, 0.3596152925],
    ]
    assert table[["incidence", "ci_low", "ci_high"]].to_numpy() == pytest.approx(np.array(expected))
    assert table.cause.tolist() == ["1", "1", "2", "2"]
    free = [row["survival"] for row in outcome.tables["kaplan_meier"]]
    assert table.groupby("time").incidence.sum().to_numpy() + free == pytest.approx(1)


def test_each_group_and_cause_matches_lifelines():
    data = DATA[:400]
    outcome = fit(BY_ARM, sites(data))[2]
    for (group, cause), curve in incidence(outcome).groupby(["group", "cause"]):
        rows = data[data.arm == group[-1]]
        expected = AalenJohansenFitter(calculate_variance=False)
        expected = expected.fit(rows.time, rows.event, int(cause)).cumulative_density_.iloc[:, 0]
        assert curve.incidence.tolist() == pytest.approx(expected.asof(curve.time).tolist())
    tests = [multivariate_logrank_test(data.time, data.arm, data.event == c) for c in (1, 2)]
    found = [row["chi2"] for row in outcome.tables["log_rank"]]
    assert found == pytest.approx([test.test_statistic for test in tests])
    assert len(outcome.plots["cumulative_incidence"].lines) == 6


@pytest.mark.parametrize("censored", [3, 900])
def test_no_step_has_a_few_events_of_any_cause(censored):
    event = DATA.event.mask((DATA.event == 2) & (DATA.index % 4 > 0), 1)
    event[np.flatnonzero(event == 0)[censored:]] = 1
    outcome = fit(STUDY, sites(DATA.assign(event=event)))[2]
    for cause, line in enumerate(outcome.plots["cumulative_incidence"].lines, 1):
        steps, _ = np.histogram(DATA.time[event == cause], [*line.x, np.inf])
        assert len(steps) > 5 and not set(steps) & {1, 2, 3, 4}
    assert (set(incidence(outcome).events) == {"suppressed"}) == (censored < 5)


@pytest.mark.parametrize(
    ("kept", "unit", "message"),
    [
        (DATA.index < 8, None, "event = 2"),
        ((DATA.arm != "a") | (DATA.index < 20), None, "'arm=a', counting event = 2 only"),
        (DATA.site == 0, None, "hold rows of 'event = 2'"),
        (DATA.site >= 0, "patient", "one row a patient"),
    ],
)
def test_refusals(kept, unit, message):
    with pytest.raises(CosiloError, match=message):
        fit(BY_ARM, sites(DATA.assign(event=DATA.event.where(kept, DATA.event > 0))), unit=unit)
