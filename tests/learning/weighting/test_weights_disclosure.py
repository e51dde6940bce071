"""Whole studies, under the leverage test."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from consortium import Archives, Consortium
from pooled import sites
from r_weights import CASES, COLUMN, answer, gap, observed, propensity, study

from cosilo.core.errors import CosiloError

DATA = observed().assign(id=range(600))
WEIGHTED = study("linear", COLUMN)


def hospitals(folder, **changed):
    rows = DATA.assign(**changed).groupby("site")
    return Archives(folder, {f"h{site}": pl.DataFrame(own.to_dict("list")) for site, own in rows})


def left_out(silos):
    ids = (DATA.id[DATA.site == int(name[1])] for name in silos.rows)
    used = (
        own.iloc[r["s"].train["__row__"]] for own, r in zip(ids, silos.rows.values(), strict=True)
    )
    return set(DATA.id).difference(*used)


def test_ordinary_analyses_lose_nobody_and_can_be_repeated(tmp_path):
    silos = hospitals(tmp_path)
    for name in ("linear, ate", "linear, att", "linear, ate", "cox, column, entry"):
        text, read, _ = CASES[name]
        assert gap(read(silos.run(text).outcome), answer(name)) < 1e-4


def test_real_silos_answer_each_sum_in_its_turn(enrolment):
    frames = {f"h{i}": pl.DataFrame(rows) for i, rows in enumerate(sites(DATA))}
    text, read, _ = CASES["linear, ate"]
    assert gap(read(Consortium(enrolment, frames).run(text).outcome), answer("linear, ate")) < 1e-4


@pytest.mark.parametrize("weight", [1e9, 5000])
def test_a_patient_with_most_of_the_weight_is_left_out(tmp_path, weight):
    silos = hospitals(tmp_path, w=np.where(DATA.id == 7, weight, DATA.w))
    silos.run(WEIGHTED)
    assert left_out(silos) == {7}


def test_weights_that_differ_faintly_from_none_in_one_patient(tmp_path):
    silos = hospitals(tmp_path, w=1 + 1e-6 * (DATA.id == 7))
    with pytest.raises(CosiloError, match="weighted results would give away single patients"):
        silos.run(WEIGHTED)


def test_weights_that_meet_a_level_in_one_patient(tmp_path):
    first = DATA.id[DATA.treated == 1].iloc[0]
    silos = hospitals(tmp_path, w=1 + ((DATA.treated == 0) & (DATA.id < 99) | (DATA.id == first)))
    with pytest.raises(CosiloError, match="weighted results would give away single patients"):
        silos.run(WEIGHTED)


def test_a_patient_whose_propensity_is_near_zero_is_left_out(tmp_path):
    first = DATA.id[DATA.treated == 1].iloc[0]
    treated = (np.random.default_rng(0).logistic(0.12 * (DATA.age - 55)) > 0) | (DATA.id == first)
    silos = hospitals(tmp_path, treated=treated * 1, age=DATA.age.mask(DATA.id == first, 5))
    silos.run(study("linear", propensity().replace('"dose", ', "")))
    assert left_out(silos) == {first}


def test_two_trims_that_differ_by_one_patient(tmp_path):
    p = smf.logit("treated ~ age + dose + arm", DATA).fit(disp=0).predict()
    edges, silos = np.sort(np.minimum(p, 1 - p)), hospitals(tmp_path)
    first, second = (f", trim = {edges[k : k + 2].mean()}" for k in (100, 101))
    weights = silos.run(study("linear", propensity(more=first))).outcome.tables["weights"]
    assert sum(row["without_weight"] for row in weights) == 101
    with pytest.raises(CosiloError, match="Set against run run0"):
        silos.run(study("linear", propensity(more=second)))


def test_a_negative_weight_is_a_fault_and_a_derived_one_is_missing(tmp_path):
    silos = hospitals(tmp_path, w=DATA.w - 30)
    with pytest.raises(CosiloError, match="negative"):
        silos.run(WEIGHTED)
    derived = silos.run('derive.v = "w"\n' + WEIGHTED.replace('"w"', '"v"'))
    assert derived.outcome.dropped == (DATA.w < 30).sum()
