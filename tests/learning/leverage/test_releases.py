"""Ordinary work beside a table's earlier releases, and what the table remembers of them."""

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from consortium import Archives
from sites import FEATURES, patients

from cosilo.core.errors import CosiloError
from cosilo.learning.leverage import history
from cosilo.learning.leverage.history import Overlap
from cosilo.learning.training.validation import set_aside

MODEL = FEATURES + '[model]\nkind = "logistic"\ntarget = "died"\n'
TABLE_1 = FEATURES + '[model]\nkind = "describe"\n'
WAIVE = 'waive = "One value was corrected."\n'
FRAMES = {f"h{i}": patients(i, 100).with_columns(id=pl.int_range(100) + 1000 * i) for i in range(3)}


def grown(frames, count, seed=10):
    return {
        name: frame.vstack(patients(seed + i, count).with_columns(id=ids))
        for i, (name, frame) in enumerate(frames.items())
        for ids in [pl.int_range(count) + frame["id"].max() + 1]
    }


def corrected(frames, **values):
    first = frames["h0"].clone()
    for name, value in values.items():
        first[3, name] = value
    return frames | {"h0": first}


@pytest.fixture
def silos(tmp_path):
    return Archives(tmp_path, FRAMES)


def left_out(fit):
    return [note for note in fit.outcome.notes if "left out of every analysis" in note]


def test_an_outlier_is_left_out_and_the_fit_is_exactly_that_of_the_rest(silos):
    silos.write(frames := corrected(FRAMES, dose=500.0))
    fit, rest = silos.run(MODEL), pl.concat(frames.values()).filter(pl.col("dose") < 500)
    formula = "died ~ age + dose + C(health, Treatment('good'))"
    pooled = smf.logit(formula, rest.to_pandas()).fit(disp=0)
    assert fit.outcome.coefficients["dose"]["estimate"] == pytest.approx(pooled.params["dose"])
    assert left_out(fit)[0].startswith("At most 5 patients") and fit.outcome.rows == 299
    assert [line["rows"] for line in fit.outcome.tables["flow"]][:2] == ["suppressed"] * 2
    assert silos.run(MODEL).outcome.coefficients == fit.outcome.coefficients


def test_a_large_outcome_is_no_reason_to_leave_a_patient_out(silos):
    silos.write(corrected(FRAMES, noise=25.0))  # two thirds of its variance
    fit = silos.run(FEATURES + '[model]\nkind = "linear"\ntarget = "noise"')
    assert fit.outcome.rows == 300


def test_a_repeat_adds_nothing_to_the_memory_in_whatever_order_the_rows_come(silos):
    first, stored = silos.run(MODEL), silos.file("h0").read_bytes()
    silos.write({name: frame.reverse() for name, frame in FRAMES.items()})
    assert silos.run(MODEL, "renamed").outcome.rows == first.outcome.rows == 300
    assert silos.file("h0").read_bytes() == stored


def test_a_schedule_skips_until_enough_rows_are_new(silos):
    silos.run(MODEL)
    silos.write(grown(FRAMES, 1))
    assert silos.run(MODEL, may_skip=True) == "Skipped. Too few rows are new since run run0."
    silos.write(grown(FRAMES, 3))
    assert silos.run(MODEL, may_skip=True).startswith("Skipped. Set against run run0")
    silos.write(grown(FRAMES, 20))
    assert silos.run(MODEL, may_skip=True).outcome.rows == 360


@pytest.mark.parametrize("unit", ["", 'unit = "id"'])
def test_a_correction_needs_one_waiver_and_its_patient_stays_protected(tmp_path, unit):
    silos = Archives(tmp_path, FRAMES, unit)
    silos.run(MODEL)
    silos.write(frames := corrected(FRAMES, age=33.0))
    with pytest.raises(Overlap, match="run0"):
        silos.run(MODEL)
    assert silos.run(WAIVE + MODEL).outcome.rows == 300
    assert silos.run(MODEL).outcome.rows == silos.run(TABLE_1).outcome.rows == 300
    for dose in frames["h0"]["dose"][3:5]:
        with pytest.raises(Overlap):
            silos.run(f"{MODEL}[where]\ndose.none_of = [{dose}]")
    silos.write(grown(frames, 20))
    assert silos.run(MODEL).outcome.rows == 360


@pytest.mark.parametrize("unit", ["", 'unit = "id"'])
def test_a_column_that_changes_for_everyone_does_not_hide_one_new_patient(tmp_path, unit):
    silos = Archives(tmp_path, FRAMES, unit)
    silos.run(TABLE_1)
    silos.run('features.noise = "number"\nmodel.kind = "describe"')
    later = {name: frame.with_columns(pl.col("noise") * 2 + 1) for name, frame in FRAMES.items()}
    silos.write(later | {"h0": grown(later, 1)["h0"]})
    assert left_out(fit := silos.run(TABLE_1)) and fit.outcome.rows == 300


def test_visits_count_as_their_patients(tmp_path):
    def visits(frame):
        return pl.concat([frame.with_columns(visit=1), frame.with_columns(visit=2)])

    frames = {name: visits(frame) for name, frame in FRAMES.items()}
    silos = Archives(tmp_path, frames | {"h0": frames["h0"].head(-1)}, 'unit = "id"')
    fit = silos.run(
        'features = { age = "number", visit = [1, 2] }\nmodel = { kind = "describe", by = "visit" }'
    )
    assert left_out(fit) and fit.outcome.rows == 598


def test_the_counts_of_filtered_rows_cannot_be_set_against_each_other(silos):
    def flow(first):
        where = f"[where]\nid.min = {first}\ndied = 1\nage.above = 55\n"
        silos.write(corrected(FRAMES, age=40.0, died=1))
        study = 'features.dose = "number"\nmodel.kind = "describe"\n' + where
        return [line["rows"] for line in silos.run(study).outcome.tables["flow"]]

    assert "suppressed" not in flow(0)[1:]
    assert flow(0)[-1] == flow("0\nid.none_of = [3]")[-1]
    assert flow("0\nid.none_of = [3]")[1:4] == ["suppressed"] * 3


def test_new_members_come_together_or_not_at_all(silos):
    silos.run(MODEL)
    more = {f"h{i}": patients(i, 100).with_columns(id=0) for i in (3, 4)}
    silos.write(more)
    with pytest.raises(Overlap, match="one silo's own"):
        silos.run('silos = ["h0", "h1", "h2", "h3"]\n' + MODEL)
    assert silos.run(MODEL).outcome.rows == 500


def test_a_member_may_leave_after_a_waiver_or_for_other_questions(silos):
    silos.write({"h3": patients(3, 100).with_columns(id=0)})
    silos.run(MODEL)
    three = 'silos = ["h0", "h1", "h2"]\n'
    assert silos.run(f"{three}{MODEL}[where]\nage.above = 60").outcome.rows < 300
    with pytest.raises(Overlap, match="had silo 'h3' too"):
        silos.run(three + MODEL)
    assert silos.run(WAIVE + three + MODEL).outcome.rows == silos.run(three + MODEL).outcome.rows


def test_a_lost_or_damaged_memory_is_named(silos):
    silos.run(MODEL)
    silos.file("h1").write_bytes(silos.file("h1").read_bytes()[:-99])
    with pytest.raises(CosiloError, match=r"memory of the table's releases .* is damaged"):
        silos.run(MODEL)
    silos.file("h1").unlink()
    with pytest.raises(CosiloError, match=r"Silo 'h1' has no memory of run run0.*backup"):
        silos.run(MODEL)
    assert silos.run(WAIVE + MODEL).outcome.rows == silos.run(TABLE_1).outcome.rows == 300


def test_a_full_memory_refuses_until_a_waiver_forgets_its_older_half(silos, monkeypatch):
    monkeypatch.setattr(history, "MAX_COLUMNS", 11)
    frames = FRAMES
    for week in range(3):
        silos.write(frames := grown(frames, 30, 10 * week))
        silos.run(MODEL, fit=False)
    with pytest.raises(CosiloError, match="as many as can be tested"):
        silos.run(MODEL)
    assert silos.run(WAIVE + MODEL).outcome.rows == silos.run(MODEL).outcome.rows == 570


@pytest.mark.parametrize(("factor", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_no_unit_of_measurement_hides_a_patient_or_exposes_one(silos, factor, shift):
    def twins(step):
        twin = pl.col("age") + step * (pl.col("id") == 3)
        return {
            name: frame.with_columns(age=pl.col("age") * factor + shift, twin=twin * factor + shift)
            for name, frame in FRAMES.items()
        }

    study = 'features = { age = "number", twin = "number" }\nmodel.kind = "describe"'
    for step, rows in ((0, 300), (1e-6 if not shift else 1, 299)):
        silos.write(twins(step))
        assert silos.run(study).outcome.rows == rows
        for name in FRAMES:
            silos.file(name).unlink()


def test_values_are_stored_once(silos):
    frames, sizes = FRAMES, []
    for week in range(4):
        silos.write(frames := grown(frames, 20, 10 * week))
        silos.run(MODEL, fit=False)
        sizes.append(silos.file("h0").stat().st_size)
    assert np.diff(sizes).max() < 20 * 60 + 400  # the new rows, and the release's own entry


def test_rows_set_aside_for_early_stopping_are_a_cohort_of_their_own(silos):
    study = FEATURES + '[model]\nkind = "linear"\ntarget = "noise"\n'
    fit = silos.run(study + '[training]\nstrategy = "fedavg"\nrounds = 3\npatience = 2')
    aside = [set_aside(r["s"].train, [], 0.2, name) for name, r in silos.rows.items()]
    ids = pl.concat(FRAMES.values())["id"].filter(np.concatenate(aside)).to_list()
    assert fit.outcome.tables["early_stopping"][0]["validation_rows"] == len(ids)
    assert left_out(silos.run(f"{study}[where]\nid.none_of = {ids[1:]}"))


def test_a_skewed_number_is_described_in_full(silos):
    silos.write(corrected(FRAMES, dose=32.0))  # three fifths of its variance
    assert silos.run(TABLE_1).outcome.rows == 300


def test_an_earlier_table_may_be_repeated_after_a_waiver(silos):
    silos.write(corrected(FRAMES, age=None))
    first = silos.run(TABLE_1).outcome
    assert silos.run(WAIVE + MODEL).outcome.rows == 299
    assert silos.run(TABLE_1).outcome == first
