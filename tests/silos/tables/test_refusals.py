"""What a refusal may depend on: never on a filter, and under [privacy] on no row."""

import sqlite3
from contextlib import closing

import pytest
import xlsxwriter
from table_sites import linear, study_of

from cosilo.core.errors import DataError
from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.learning.method import Agreement
from cosilo.learning.plan import Plan
from cosilo.silos.diagnosis import diagnose, private_faults
from cosilo.silos.run.reading import read_rows

COST = "\n[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { x = [0, 9]%s }\n"
PRIVATE = linear(more=COST % ", y = [0, 9]")
LOGISTIC = 'features.x = "number"\n[model]\nkind = "logistic"\ntarget = "y"\n'
POISSON = LOGISTIC.replace("logistic", "poisson")
GOOD = "id,x,y\n" + "".join(f"{i},{i % 4},{i % 2}\n" for i in range(1, 9))


def answer(site, table, study, keys=""):
    try:
        site.rows(table, keys, study)
    except DataError as error:
        return str(error)
    return None


def plan_of(study):
    return Plan(study_of(study), Agreement(3, 3))


@pytest.mark.parametrize(
    ("study", "cells", "fault"),
    [
        (linear('["a", "b"]'), "a,1 b,1 c,1", "does not declare"),
        (linear(), "1,1 2,1 <5,1", "not a number"),
        (linear(), '1.5,1 "2,5",1 "1,234",1', "thousands"),
        (linear('["250.1", "a"]'), "a,1 250.1,1 250.10,1", "two codes"),
        (linear(), ",1 ,1 ,1", "empty in every row"),
        (LOGISTIC, "1,0 1,1 1,2", "not 0 or 1"),
        (LOGISTIC + "positive = 1", "1,0 1,1 1,2", "more than one value"),
        (POISSON, "1,0 1,1 1,-1", "below 0"),
        (POISSON + 'exposure = "x"', "1,1 2,1 0,1", "zero in some rows"),
        (POISSON + 'offset = "x"', "1,1 2,1 41,1", "too large"),
    ],
)
def test_a_filter_on_another_column_changes_no_refusal(site, study, cells, fault):
    table = "id,x,y\n" + "".join(f"{i},{row}\n" for i, row in enumerate(cells.split()))
    whole = answer(site, table, study)
    assert fault in whole
    assert {answer(site, table, f"{study}\n[where]\nid = {i}") for i in range(4)} == {whole}


@pytest.mark.parametrize(
    ("cells", "condition"), [("1 ?", "{ min = 0 }"), ("a a.", '"a"'), ("NA NA", "{ min = 0 }")]
)
def test_a_filter_does_not_hide_the_fault_of_another(site, cells, condition):
    table = "id,x,y,z\n" + "".join(f"{i},1,1,{z}\n" for i, z in enumerate(cells.split()))
    studies = [linear(more=f"[where]\nid = {i}\nz = {condition}") for i in range(3)]
    (only,) = {answer(site, table, study) for study in studies}
    assert "'z'" in only


def test_with_the_checks_off_a_refusal_tells_one_patients_value(site):
    first, second = (linear("[0, 1]", f"[where]\nid = {i}") for i in (1, 2))
    assert site.train(GOOD, 'unit = "id"', first, min_cell=1) == [(1, 1)]
    assert "does not declare" in str(site.fault(GOOD, 'unit = "id"', second, min_cell=1))


def test_an_outcomes_other_code_does_not_follow_a_filter(site):
    studies = [f"{LOGISTIC}positive = 1\n[where]\nid = {i}" for i in (1, 2, 99)]
    assert [site.rows(GOOD, study=study).other_code for study in studies] == [{"y": -1}] * 3


@pytest.mark.parametrize("condition", ["[0, 1]", "{ max = 1 }", "{ none_of = [2, 3] }"])
def test_a_columns_own_filter_excuses_what_it_leaves_out(site, condition):
    assert "[where] filter on this same column" in answer(site, GOOD, linear("[0, 1]"))
    assert len(site.train(GOOD, study=linear("[0, 1]", f"[where]\nx = {condition}"))) == 4


@pytest.mark.parametrize("study", [linear("[0, 1]"), LOGISTIC.replace('"y"', '"x"')])
@pytest.mark.parametrize("search", ["[%d]", "[0, %d]", "{ min = %d }"])
def test_a_columns_own_filter_is_no_search_for_a_value(site, study, search):
    table = "x,y\n" + "".join(f"{age},1\n" for age in range(20, 92))
    held, absent = (answer(site, table, f"{study}[where]\nx = {search % x}") for x in (91, 92))
    assert held == absent is not None


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ('unit = "id"', "id"),
        ('unit = "id"', "ID"),
        ('unit = " Id"', "id"),
        ('unit = "id"\nrename = { id = "mrn" }', "mrn"),
        ('unit = "MRN"\nrename = { id = "mrn" }', "Mrn"),
    ],
)
def test_the_unit_is_no_feature_filter_or_outcome(site, keys, name):
    for study in (
        linear().replace("x =", f"{name} ="),
        linear().replace('"y"', f'"{name}"'),
        linear(more=f"[where]\n{name} = {{ min = 3 }}"),
    ):
        assert "cannot be a feature, filter or outcome" in answer(site, GOOD, study, keys)


@pytest.mark.parametrize(
    ("row", "told"),
    [
        (b"9,<5,1", "'<5'"),
        (b"9,inf,1", "infinite"),
        (b"9,\xe9,1", "encoding"),
        (b",1,1", "whose it is"),
        (b"1.2E+17,1,1", "lost digits"),
        (b"9,1", "fewer cells"),
        (b'9,"1,1', "quotation mark"),
        (b"Total,12,4", "totals"),
    ],
)
def test_under_privacy_a_bad_row_is_told_to_the_operator_alone(site, row, told):
    def used(table):
        config = site.config(table, 'unit = "id"')
        return read_rows(config, plan)["s"].train.drop(ROW, UNIT), private_faults(config, plan)

    plan, top = plan_of(PRIVATE), GOOD.encode()
    table = top + row + b"\n10,3,1\n"
    assert answer(site, table, linear(), 'unit = "id"')
    (rows, lines), (clean, none) = used(table), used(top + b"10,3,1\n")
    assert rows.equals(clean) and not none
    assert len(lines) == 1 and told in lines[0] and "line 10" in lines[0]


def test_under_privacy_a_bad_cell_counts_as_missing(site):
    study = PRIVATE.replace('x = "number"', 'x = "number"\nz = { levels = [1], missing = "level" }')
    table = "x,z,y\n1,1,1\n2,2,1\n?,1,1\n"
    assert site.train(table, study=study) == [(1, 0, 1), (2, None, 1)]
    assert site.train(table, study=study + "[where]\nx = { min = 2 }") == [(2, None, 1)]


def test_under_privacy_no_workbook_or_database_refuses_over_a_cell(site):
    with xlsxwriter.Workbook(site.folder / "t.xlsx") as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([("x", "y"), (1, 2), ("=1+1", 3), (None, 4)]):
            sheet.write_row(row, 0, cells)
        sheet.write(3, 0, 0.5, book.add_format({"num_format": "0%"}))
    assert site.train(None, study=PRIVATE, name="t.xlsx") == [(1, 2)]
    with closing(sqlite3.connect(site.folder / "t.db")) as database:
        database.executescript("CREATE TABLE t AS SELECT 1 x, 2 y UNION SELECT x'e9', 3")
    keys = 'database = "t.db"\nquery = "SELECT * FROM t"'
    assert site.train(None, keys, PRIVATE, name="") == [(1, 2)]


def test_under_privacy_an_empty_or_tiny_table_goes_on(site):
    config, plan = site.config("x,y\n,1\n"), plan_of(PRIVATE)
    assert read_rows(config, plan)["s"].train.is_empty()
    empty, tiny = private_faults(config, plan)
    assert "empty in every row" in empty and "min_rows" in tiny
    assert private_faults(config, plan_of(linear())) == []


def test_the_operator_is_told_how_a_private_outcome_will_count(site):
    study = LOGISTIC + "positive = 1" + COST % ""
    config = site.config("x,y\n" + "1,1\n" * 4 + "1,2\n" * 3)
    (line,) = private_faults(config, plan_of(study))
    assert "counts '1' (4 rows) as 1, and '2' (3 rows) as 0" in line
    config = site.config("x,y\n" + "1,1\n" * 4 + "1,2\n" * 3 + "1,9\n")
    assert read_rows(config, plan_of(study))["s"].train["y"].to_list() == [1] * 4 + [0] * 4
    several, coding, _ = (
        f[1:] for f in diagnose(config, [(study_of(study), 3)]) if "study" in f[0]
    )
    assert not several[0] and "'9'" in several[1]
    assert coding[0] and "'2' (3 rows), '9' (1 rows) as 0" in coding[1]
