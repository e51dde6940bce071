import numpy as np
import polars as pl
import pytest
from table_sites import KEY, LOGISTIC, linear, methods_of, study_of

from cosilo.learning.cells.columns import ROW, UNIT
from cosilo.silos.tables.hashes import row_hashes
from cosilo.silos.tables.rows import inspect_table, load_rows

HOLDOUT = "holdout = 0.3\n" + LOGISTIC
ASSAYS = '[model]\nkind = "multitask"\nsmiles = "smiles"\ntargets = ["a", "%s"]'


def visits(n=3000, seed=0):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "id": rng.integers(0, n // 3, n),
            "age": rng.integers(20, 90, n) / 10,
            "sex": rng.choice(["m", "f"], n),
            "y": rng.integers(0, 2, n),
        }
    )


def held(rows):
    return sorted(rows.test.drop(ROW, UNIT).rows())


def test_rename_recode_and_scale(site):
    table = "Alter,Geschlecht,y\n732,1,ja\n-99,2,nein\n<6,2.0,\n12,9,ja\n"
    keys = """
        rename = { alter = "age", Geschlecht = "sex" }
        missing = [-99]
        scale = { Alter = 0.1 }
        [tables.t.recode]
        sex = { 1 = "m", 2 = "f", 9 = "" }
        y = { ja = 1, nein = 0, "" = 0 }
        age = { "<6" = 3 }
    """
    assert site.train(table, keys) == [(73.2, 0, 1), (0.3, 1, 0)]
    assert site.rows(table, keys).dropped == 2
    assert inspect_table(site.config(table, keys), "t") == (["age", "sex", "y"], 4)


def test_scale_with_an_offset_comes_before_the_filter(site):
    study = linear(more="[where]\nx = { min = 100 }")
    keys = "scale = { x = { times = 1.8, plus = 32 } }"
    assert site.train("x,y\n100,1\n20,2\n", keys, study) == [(212, 1)]


@pytest.mark.parametrize("keys", ['rename = { hiv = "z" }', "scale = { hiv = 2 }", 'unit = "hiv"'])
def test_a_setting_for_no_column_is_a_fault_that_does_not_name_it(site, keys):
    fault = site.fault("x,y\n1,2\n", keys, linear())
    assert "hiv" in fault.detail and "hiv" not in str(fault)


def test_two_features_cannot_be_one_column(site):
    study = linear().replace("[features]", '[features]\nX = "number"')
    assert "one column" in str(site.fault("x,y\n1,2\n", study=study))


def test_units_are_shared_across_files_and_spellings(site):
    (site.folder / "test.csv").write_text("id,x,y\n7.0,4,1\nb,5,1\n")
    table = "id,x,y\n007,1,1\n999,2,1\n7,3,1\n"
    keys = 'unit = "ID"\ntest_path = "test.csv"\nmissing = [999]'
    rows = site.rows(table, keys, "holdout = 0.9\n" + linear())
    assert rows.train.select(ROW, UNIT).rows() == [(0, 0), (1, 1), (2, 0)]
    assert rows.test.select(ROW, UNIT).rows() == [(3, 0), (4, 4)]
    everything = site.rows(table, keys, linear(more="[training]\nall_rows = true"))
    assert everything.train.equals(pl.concat([rows.train, rows.test]))
    assert everything.test.is_empty()


def test_long_identifiers_stay_apart(site):
    table = "id,x,y\n12345678901234567890,1,1\n12345678901234567891,1,1\n"
    assert site.rows(table, 'unit = "id"', linear()).train[UNIT].to_list() == [0, 1]


@pytest.mark.parametrize("cell", ["", "NA", "1.23457E+17"])
def test_a_row_must_say_whose_it_is(site, cell):
    fault = site.fault(f"mrn,x,y\n1,1,1\n{cell},2,2\n", 'unit = "mrn"', linear())
    assert "line 3" in fault.detail and "mrn" not in str(fault)


def test_a_patient_is_held_out_whole(site):
    rows = site.rows(visits(), 'unit = "id"', HOLDOUT)
    assert not set(rows.train[UNIT]) & set(rows.test[UNIT])
    assert rows.test.height / 3000 == pytest.approx(0.3, abs=0.05)
    assert rows.train[ROW].is_sorted()


@pytest.mark.parametrize("keys", ["", 'unit = "id"'])
def test_the_split_survives_a_new_export(site, keys):
    frame = visits()
    first = site.rows(frame, keys, HOLDOUT)
    assert first.test.height / 3000 == pytest.approx(0.3, abs=0.05)
    again = frame.sample(fraction=1, shuffle=True, seed=1).select(
        pl.col("y") == 1, pl.col("sex").str.to_uppercase(), pl.col("id") * 1.0, "age", other=1
    )
    assert held(site.rows(again, keys, HOLDOUT, "t.parquet")) == held(first)
    longer = site.rows(pl.concat([frame, visits(seed=1)]), keys, HOLDOUT)
    assert longer.test[ROW].filter(longer.test[ROW] < 3000).equals(first.test[ROW])
    assert held(site.rows(frame, keys, HOLDOUT, key=b"another")) != held(first)


def test_equal_rows_are_split_too(site):
    rows = site.rows("x,y\n" + "1,1\n" * 2000, study="holdout = 0.3\n" + linear())
    assert rows.test.height == pytest.approx(600, abs=70)


def test_the_split_and_the_hashes_never_change(site):
    """These values were recorded. Changing them moves rows that silos have held out."""
    assert site.rows(visits(12), "", HOLDOUT).test[ROW].to_list() == [0, 5, 6, 7]
    assert site.rows(visits(30), 'unit = "id"', HOLDOUT).test[ROW].to_list() == [15, 28, 29]
    assert row_hashes(pl.DataFrame({"x": [1.5], "t": ["a"]}), KEY).tolist() == [3871315868984875092]


def test_all_analyses_hold_out_the_same_rows(site):
    study = """
        holdout = 0.3
        features = { age = "number", sex = ["m", "f"] }
        [analyses.all]
        model = { kind = "logistic", target = "y" }
        [analyses.men]
        model = { kind = "linear", target = "y" }
        features = ["age"]
        where = { sex = "m" }
    """
    rows = site.rows(visits(), study=study)
    assert rows["s.men"].test[ROW].equals(rows["s.all"].test.filter(sex=0)[ROW])


def test_the_champion_gets_the_test_rows_that_it_can_score(site):
    def rows_with(champion, table="x,y,z\n1,1,a\n2,1,new\n,1,a\n4,1,\n5,1,b\n"):
        (site.folder / "test.csv").write_text(table)
        study = study_of(linear())
        methods = methods_of(study)
        methods["s"].champion = (methods_of(study_of(champion))["s"], {})
        return load_rows(site.config(table, 'test_path = "test.csv"'), study, methods, KEY)["s"]

    champion = linear('["a", "b"]').replace("x =", "z =")
    rows = rows_with(champion)
    assert rows.test[ROW].to_list() == [5, 6, 8, 9]
    assert rows.champion.select("z", ROW).rows() == [(0, 5), (1, 9)]
    assert rows_with(champion, "x,y\n1,1\n").champion is None
    assert rows_with(champion, "x,y,z,z\n1,1,a,a\n").champion is None


def test_private_columns_are_not_named_and_not_offered(site):
    table, keys = "smiles,a,herg\nC,1,0\nCC,,1\n", 'private = ["herg"]'
    rows = site.rows(table, keys, ASSAYS % "b")
    assert rows.private == ("herg",)
    assert rows.train.select("a", "b", "herg").rows() == [(1, None, 0), (None, None, 1)]
    assert site.rows(table, keys, ASSAYS % "herg").train["herg"].to_list() == [0, 1]
    assert site.rows(table, keys, ASSAYS % "HERG").train["HERG"].null_count() == 2
    assert "herg" not in str(site.fault(table + "N,1,7\n", keys, ASSAYS % "b"))
    guess = linear().replace("x =", "herg =").replace('"y"', '"a"')
    absent = site.fault(table.replace("herg", "other"), study=guess)
    assert str(site.fault(table, keys, guess)) == str(absent)


def test_row_hashes_follow_the_values_alone():
    frame = pl.DataFrame(
        {"a": [0.0, 1.0, None, 0.0, 0.0], "b": [1, 0, 1, 1, 1], "t": ["x", "x", "x", None, "x"]}
    )
    hashes = row_hashes(frame, KEY)
    assert len(set(hashes)) == 4 and hashes[0] == hashes[4]
    moved = frame.reverse().select("t", "b", "a").with_row_index(ROW).with_row_index(UNIT)
    assert row_hashes(moved, KEY).tolist() == hashes[::-1].tolist()
    assert not set(row_hashes(frame, b"another")) & set(hashes)
    assert frame["a"].to_list() == [0.0, 1.0, None, 0.0, 0.0]
    assert len(row_hashes(frame.clear(), KEY)) == 0


def test_codes_that_are_one_number_are_not_confused(site):
    table, where = "icd,x,y\n250.1,1,1\n250.10,2,2\n401,3,3\n", linear(more="[where]\nicd = ")
    assert "two codes" in str(site.fault(table, study=where + '["250.1"]'))
    assert site.train(table, study=where + '{ one_of = ["250.1"], none_of = ["250.10"] }') == [
        (1, 1)
    ]
    assert "two codes" in str(
        site.fault("x,y\n250.1,1\n250.10,2\n", study=linear('["250.1", "a"]'))
    )
    assert site.train("x,y\n0.50,1\n1.00,2\n", study=linear("[0.5, 1]")) == [(0, 1), (1, 2)]


def test_a_filter_does_not_hide_a_misspelt_level(site):
    table, study = "x,y\na,1\na.,2\nb,3\n", linear('["a", "b"]', "[where]\nx = ")
    assert "a mark at its end" in str(site.fault(table, study=study + '["a"]'))
    assert site.train(table, study=study + '{ none_of = ["a."] }') == [(0, 1), (1, 3)]
    assert site.train(table.replace("a.", "c"), study=study + '["a"]') == [(0, 1)]
