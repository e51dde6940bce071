"""Survival curves under weights, and with delayed entry."""

import numpy as np
import polars as pl
import pytest
from consortium import Archives
from federation import fit, method_of
from lifelines import KaplanMeierFitter
from pooled import sites
from r_weights import CURVES, answer, gap, observed

from cosilo.learning.methods.descriptive import jackknife

DATA = observed()
LATE = DATA.assign(time=DATA.time + DATA.years / 3, entry=DATA.entry + DATA.years / 7)
ONE = 'model = {{ kind = "survival", time = "time", event = "event", {} }}'.format
ARMS = "features.treated = [0, 1]\n" + ONE('treatment = "treated", weights = "w", entry = "entry"')


def curve(text, data, **terms):
    outcome = fit(text, sites(data), **terms)[2]
    return pl.DataFrame(outcome.tables["kaplan_meier"]), outcome


@pytest.mark.parametrize("name", CURVES)
def test_as_in_r(name):
    text, read, _ = CURVES[name]
    unit = "patient" if "clustered" in name else None
    assert gap(read(fit(text, sites(DATA), unit=unit, min_cell=1)[2]), answer(name)) < 1e-4


def test_medians_and_their_intervals_as_in_r():
    groups = curve(ARMS, DATA)[1].tables["groups"]
    found = [row[key] for row in groups for key in ("median", "median_low", "median_high")]
    assert found == answer("medians")[0].tolist()
    assert sum(row["rows"] for row in groups) == (DATA.w > 0).sum()


def test_a_correction_made_at_fewer_times_is_nearly_the_same(monkeypatch):
    text, read, _ = CURVES["survival"]
    whole = read(fit(text, sites(LATE))[2])
    monkeypatch.setattr(jackknife, "_MOST_LEVERED", 0)
    assert 0 < gap(read(fit(text, sites(LATE))[2]), whole) < 0.002


def test_untied_entries_as_in_lifelines():
    table, _ = curve(ONE('entry = "entry"'), LATE)
    times = table["time"].to_numpy()
    pooled = KaplanMeierFitter().fit(LATE.time, LATE.event, entry=LATE.entry)
    assert table["survival"].to_numpy() == pytest.approx(pooled.predict(times).to_numpy())
    entered = np.array([(LATE.entry < t).sum() for t in times])
    assert table["at_risk"].to_list() == [
        n - (LATE.time < t).sum() for n, t in zip(entered, times, strict=True)
    ]
    assert len(times) > 10


def test_without_censoring_no_step_has_a_few_entries():
    times = curve(ONE('entry = "entry"'), LATE.assign(event=1))[0]["time"]
    assert len(times) > 10
    steps = np.bincount(times.to_numpy().searchsorted(LATE.entry, "right"))
    assert not np.isin(steps, [1, 2, 3, 4]).any()


def test_an_event_among_very_few_who_have_entered_is_noted():
    early = LATE.index < 3
    data = LATE.assign(entry=(LATE.entry + 1) * ~early, time=LATE.time + 1)
    data.loc[0, ["time", "event"]] = 0.5, 1
    assert any(
        "very few rows had entered" in n for n in curve(ONE('entry = "entry"'), data)[1].notes
    )


def test_no_step_is_mostly_one_patient():
    heavy = np.random.default_rng(0).random(len(LATE)) < 0.1
    data = LATE.assign(w=1 + 29 * heavy)
    times = curve(ONE('weights = "w"'), data)[0]["time"].to_numpy()
    steps = data.groupby([times.searchsorted(data.time), "event"]).w
    assert len(times) > 1
    assert (steps.max() / steps.sum()).max() < 0.5


def test_a_weighted_curve_after_a_plain_one_in_a_whole_study(tmp_path):
    frames = {f"h{i}": pl.DataFrame(rows) for i, rows in enumerate(sites(DATA))}
    silos = Archives(tmp_path, frames)
    for name in ("survival, entry, no weights", "survival"):
        text, read, _ = CURVES[name]
        assert gap(read(outcome := silos.run(text).outcome), answer(name)) < 1e-4
    assert {"balance", "weights"} < outcome.tables.keys()


def test_by_and_treatment_must_agree():
    with pytest.raises(ValueError, match="keep one"):
        method_of(ARMS.replace("weights", 'by = "arm", weights'))


def confounded_times(size, seed):
    """The treatment does nothing. Half of the confounder is missing, more of it in the treated."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    treated = 1 * (rng.logistic(x) > 0)
    time = np.minimum(rng.exponential(np.exp(-0.7 * x)).round(2) + 0.01, 2)
    columns = {"treated": treated, "time": time, "event": 1 * (time < 2), "whole": x}
    columns["x"] = np.where(rng.random(size) < 0.35 + 0.3 * treated, np.nan, x)
    return [pl.DataFrame(columns).fill_nan(None)[i::3] for i in range(3)]


def test_a_missing_confounder_is_imputed_from_the_outcome_too(tmp_path):
    silos = Archives(tmp_path, {f"h{i}": f for i, f in enumerate(confounded_times(3000, 0))})
    model = 'by = "treated", grid = [1], propensity.features = ["x"]'
    text = 'features = { treated = [0, 1], x = { missing = "impute" } }\n' + ONE(model)
    imputed = silos.run(text).outcome
    whole = fit(text.replace('["x"]', '["whole"]'), confounded_times(3000, 0))[2]
    own, full = (pl.DataFrame(outcome.tables["kaplan_meier"]) for outcome in (imputed, whole))
    widths = [table["ci_high"] - table["ci_low"] for table in (own, full)]
    assert (own["survival"] - full["survival"]).abs().max() < 0.02
    assert (widths[0] > widths[1]).all() and imputed.tables["log_rank"][0]["p_value"] > 0.05
    assert any("imputed 20 times" in note for note in imputed.notes)
