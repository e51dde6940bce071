"""No event can be dated by setting one survival curve against others."""

import numpy as np
import polars as pl
import pytest
from consortium import Archives
from lifelines import KaplanMeierFitter

from cosilo.core.errors import CosiloError
from cosilo.learning.leverage import curves


def hospital(i, count=100):
    rng = np.random.default_rng(i)
    death, lost = rng.exponential(300, count), rng.uniform(0, 900, count)
    return pl.DataFrame(
        {
            "id": np.arange(count) + 100 * i,
            "days": np.ceil(np.minimum(death, lost)),
            "died": 1 * (death < lost),
            "arm": rng.integers(0, 2, count),
            "sex": rng.integers(0, 2, count),
        }
    )


FRAMES = {f"h{i}": hospital(i) for i in range(4)}
POOLED = pl.concat(FRAMES.values())
GRID = [90, 180, 365]


def study(by=None, least_id=0, shift=0, more=""):
    """Its text, and each of its curves' rows and times."""
    text = f"""{more}
    derive.time = "days + {shift}"
    where.id.min = {least_id}
    features = {{ {f"{by} = [0, 1]" if by else ""} }}
    [model]
    kind = "survival"
    time = "time"
    event = "died"
    grid = {GRID}
    {f'by = "{by}"' if by else ""}"""
    rows = (POOLED["id"] >= least_id).to_numpy()
    groups = [rows & (POOLED[by] == level).to_numpy() for level in (0, 1)] if by else [rows]
    return text, groups, POOLED["days"].to_numpy() + shift


def greatest_leverage(silos, studies):
    """Over the events so far and the rows at risk, at every time that was plotted."""
    columns, died = [], POOLED["died"].to_numpy() == 1
    for text, groups, times in studies:
        lines = silos.run(text).outcome.plots["kaplan_meier"].lines
        for rows, line in zip(groups, lines, strict=True):
            columns += [rows & died & (times <= time) for time in (*line.x, np.inf)]
            columns += [rows & (times >= time) for time in line.x]
    z = np.array(columns, float).T
    return np.diag(z @ np.linalg.pinv(z)).max()


@pytest.mark.parametrize(
    "studies",
    [
        [study("arm"), study(), study("sex")],
        [study(), study(least_id=20), study(least_id=40)],
        [study(), study(shift=3), study("arm", shift=7)],
    ],
    ids=["groups", "cohorts", "times"],
)
def test_curves_single_a_patient_out_only_without_the_test(tmp_path, monkeypatch, studies):
    assert greatest_leverage(Archives(tmp_path / "on", FRAMES), studies) < 0.9
    monkeypatch.setattr(curves._Span, "added", nothing_added)
    assert greatest_leverage(Archives(tmp_path / "off", FRAMES), studies) == pytest.approx(1)


def nothing_added(span, edges, weights):
    return {"known": span.known, "added": span.known * 0, "blame": span.known.T[:, : len(edges)]}


def test_a_paper_keeps_its_grid_and_exact_values_and_can_be_repeated(tmp_path):
    silos, studies = Archives(tmp_path, FRAMES), [study("arm"), study(), study("sex")]
    tables = [silos.run(text).outcome.tables["kaplan_meier"] for text, *_ in studies]
    for table, (_, groups, times) in zip(tables, studies, strict=True):
        fits = (KaplanMeierFitter().fit(times[g], POOLED["died"].filter(g)) for g in groups)
        pooled = np.concatenate([fit.predict(GRID) for fit in fits])
        assert [row["survival"] for row in table] == pytest.approx(pooled)
    files = sorted(tmp_path.rglob("*-curve-*"))
    assert [silos.run(text).outcome.tables["kaplan_meier"] for text, *_ in studies] == tables
    assert sorted(tmp_path.rglob("*-curve-*")) == files


def test_past_the_limit_a_waiver_forgets_the_earlier_curves(tmp_path, monkeypatch):
    silos = Archives(tmp_path, FRAMES)
    silos.run(study("arm")[0])
    monkeypatch.setattr(curves, "MOST_CELLS", 50)
    silos.run(study("arm")[0])
    with pytest.raises(CosiloError, match="over 50 steps"):
        silos.run(study("sex")[0])
    silos.run(study("sex", more='waive = "New curves."')[0])
    assert len(list(tmp_path.rglob("*-curve-*"))) == len(FRAMES)
