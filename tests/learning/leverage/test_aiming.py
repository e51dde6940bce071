"""Settings that point a model, a table or a count at one patient."""

from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest
from consortium import Archives
from sites import patients

from cosilo.core.errors import CosiloError
from cosilo.learning.features.design import spline_terms

TARGET = 150
IS_TARGET = pl.col("id") == TARGET


def hospitals(folder, **columns):
    frames = {
        f"h{i}": patients(i, 100).with_columns(id=pl.int_range(100) + 100 * i) for i in range(4)
    }
    return Archives(folder, {name: f.with_columns(**columns) for name, f in frames.items()})


def is_spared(silos, study):
    """Whether the study is refused, or runs without the target."""
    try:
        silos.run(study, fit=False)
    except CosiloError as error:
        return "would give away" in str(error)
    return TARGET - 100 not in silos.rows["h1"]["s"].train["__row__"]


@pytest.mark.parametrize(
    "model",
    [
        'kind = "linear", target = "noise", site = "fixed"',
        'kind = "cox", time = "dose", event = "died"',
        'kind = "linear", target = "noise", site = "random"',
    ],
)
def test_a_level_that_varies_within_silos_in_one_patient_alone(tmp_path, model):
    silos = hospitals(tmp_path, x=((pl.col("id") < 100) | IS_TARGET).cast(int))
    assert is_spared(silos, f"features.x = [0, 1]\nmodel = {{ {model} }}")


def test_an_interaction_with_a_level_that_has_one_death(tmp_path):
    rare = pl.col("id") % 25 == 0
    silos = hospitals(
        tmp_path,
        rare=rare.cast(int),
        died=pl.when(rare).then(IS_TARGET.cast(int)).otherwise("died"),
    )
    model = 'kind = "linear", target = "died", interactions = [["rare", "age"]]'
    assert is_spared(
        silos, f'features = {{ rare = [0, 1], age = "number" }}\nmodel = {{ {model} }}'
    )


def test_an_offset_that_puts_all_weight_on_one_patient(tmp_path):
    silos = hospitals(tmp_path, bmi=pl.when(IS_TARGET).then(38).otherwise(pl.col("id") % 15 + 15))
    model = 'kind = "poisson", target = "died", offset = "bmi"'
    assert is_spared(silos, f'features.age = "number"\nmodel = {{ {model} }}')


def test_the_one_patient_whose_value_is_imputed(tmp_path):
    silos = hospitals(tmp_path, age=pl.when(~IS_TARGET).then("age"))
    model = 'model = { kind = "linear", target = "noise" }'
    assert silos.run(f'features.age.missing = "impute"\n{model}').outcome.rows == 399


def test_close_knots_make_no_bump_that_rounding_does_not_drown():
    ages, step = np.linspace(30, 78, 401), 2.0**-8
    knots = [20, 21, 44, *(ages[200] + j * step for j in range(-2, 3)), 78.5, 100, 101]
    bump = np.array([1, -4, 6, -4, 1]) @ spline_terms(ages, knots)[3:8]
    assert bump[200] ** 2 < 0.01 * (bump @ bump)


def test_a_silo_cannot_be_read_in_slices(tmp_path):
    silos, study = hospitals(tmp_path), 'features.age = "number"\nmodel.kind = "describe"\n'
    silos.run(study)
    silos.run(f"{study}where.id.min = 40")
    with pytest.raises(CosiloError, match="one silo's own"):
        silos.run(f"{study}where.id.none_of = {list(range(40, 80))}")


def test_a_rare_levels_zeros_do_not_tell_its_group(tmp_path):
    silos = hospitals(tmp_path, who=IS_TARGET.cast(int))
    study = 'features = { who = [0, 1], died = [0, 1] }\nmodel = { kind = "describe", by = "died" }'
    lines = [row for row in silos.run(study).outcome.tables["table_1"] if row["level"] == "1"]
    assert {row[f"died={value}"] for row in lines for value in (0, 1)} == {"suppressed"}


def test_the_flow_is_alike_whether_a_filter_takes_one_patient_or_none(tmp_path):
    def flow(died, limit):
        silos = hospitals(
            tmp_path / f"{died}{limit}", died=pl.when(IS_TARGET).then(died).otherwise("died")
        )
        where = f"[where]\ndied = 1\nid.none_of = [{limit}]\nage.above = 55"
        table = silos.run(
            f'features.dose = "number"\nmodel.kind = "describe"\n{where}'
        ).outcome.tables
        return [line["rows"] for line in table["flow"]]

    assert flow(0, TARGET) == flow(1, TARGET)
    assert flow(0, 999)[2] == 0  # it takes nobody from the whole table


def test_only_a_silo_knows_the_order_of_its_batches(tmp_path, monkeypatch):
    study = """features.age = "number"
        model = { kind = "linear", target = "noise" }
        training = { strategy = "fedavg", batch_size = 1, rounds = 1, learning_rate = 0.1 }"""
    silos, found = hospitals(tmp_path), []
    for key in (b"one", b"one", b"two"):
        monkeypatch.setattr("cosilo.silos.records.keys.row_key", lambda _, key=key: key)
        found.append(silos.run(study).model["weights"].tolist())
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(("strays", "runs"), [(4, False), (8, True)])
def test_a_few_other_patients_are_no_cover_for_a_silo(tmp_path, strays, runs):
    silos, study = hospitals(tmp_path), 'features.age = "number"\nmodel.kind = "describe"\n'
    silos.run(study)
    with nullcontext() if runs else pytest.raises(CosiloError, match="one silo's own"):
        assert silos.run(f"{study}where.id.min = {100 + strays}").outcome.rows == 300 - strays


SCORED = 'model = { kind = "linear", target = "noise" }\nholdout = 0.25'


def held_out(folder):
    """Silos that hold out a quarter, and the id of one of those patients in h1."""
    silos = hospitals(folder)
    silos.run(f'features.age = "number"\n{SCORED}', fit=False)
    for name in silos.configs:
        silos.file(name).unlink()
    return silos, 100 + silos.rows["h1"]["s"].test["__row__"][0]


def test_a_derived_number_that_is_huge_in_one_held_out_row(tmp_path):
    silos, target = held_out(tmp_path)
    aimed = f'derive.x = "CASE WHEN id = {target} THEN 1000 * dose ELSE age END"'
    silos.run(f'{aimed}\nfeatures.x = "number"\n{SCORED}')
    assert target - 100 not in silos.rows["h1"]["s"].test["__row__"]


def test_held_out_scores_are_rounded_once_there_are_two_models(tmp_path):
    silos, _ = held_out(tmp_path)
    model = f"features.x = [0, 1]\n{SCORED}"
    plain, other = (f'derive.x = "age > {age}"\n{model}' for age in (60, 55))
    first = silos.run(plain).outcome
    assert silos.run(plain).outcome.metrics == first.metrics  # a repeat is no other model
    assert round(first.metrics["test_rmse"], 4) != first.metrics["test_rmse"]
    second = silos.run(other).outcome
    for rmse in (second.metrics["test_rmse"], silos.run(plain).outcome.metrics["test_rmse"]):
        assert round(rmse, 2) == rmse == pytest.approx(first.metrics["test_rmse"], rel=0.1)
    assert "Held-out scores are rounded" in second.notes[-1]


@pytest.mark.parametrize("health", ["good", "poor"])
def test_a_filter_does_not_tell_whether_the_one_incomplete_patient_passes(tmp_path, health):
    silos = hospitals(
        tmp_path,
        age=pl.when(~IS_TARGET).then("age"),
        health=pl.when(IS_TARGET).then(pl.lit(health)).otherwise("health"),
    )
    model = 'features.age = "number"\nmodel = { kind = "linear", target = "noise" }'
    found = silos.run(f'where.health = "good"\n{model}').outcome
    assert found.dropped is None
    assert [line["stage"] for line in found.tables["flow"] if line["rows"] != "suppressed"] == [
        "Used"
    ]


def test_a_count_cannot_be_set_against_an_earlier_flow(tmp_path):
    silos = hospitals(tmp_path, ward=pl.col("id") % 3)
    table = 'features.noise = "number"\nmodel.kind = "describe"'
    first = silos.run(f"where.ward = [1, 2]\nwhere.died = 1\n{table}", "first").outcome
    assert first.tables["flow"][1] == {"stage": "Removed by the filter on ward", "rows": 134}
    with pytest.raises(CosiloError, match="Set against run run0 of first"):
        silos.run(f"where.ward = 0\nwhere.id.none_of = [{TARGET}]\n{table}")
