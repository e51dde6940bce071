import os

import numpy as np
import polars as pl
import pytest
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from table_sites import KEY, methods_of, study_of

from cosilo.learning.cells.columns import ROW
from cosilo.learning.method import Agreement
from cosilo.learning.method.agreement import ALONE
from cosilo.learning.method.interface import method_for
from cosilo.learning.model import Model
from cosilo.learning.plan import PARENT, Plan
from cosilo.silos.messages import Proposal
from cosilo.silos.records.journal import RunRecord, run_folder
from cosilo.silos.records.keys import row_key
from cosilo.silos.run import models
from cosilo.silos.run.reading import read_rows
from cosilo.silos.tables.parts import basis_of
from cosilo.silos.tables.rows import load_rows
from cosilo.silos.tables.trained import Holdout, Trained

RANDOM = np.random.default_rng(0)
TABLE = pl.DataFrame({name: RANDOM.normal(size=1000).round(6) for name in "xzy"}).with_columns(
    coarse=RANDOM.integers(0, 2, 1000)
)


def study(features, holdout=0.2):
    listed = "".join(f'features.{name} = "number"\n' for name in features.split())
    return f'holdout = {holdout}\n{listed}[model]\nkind = "linear"\ntarget = "y"\n'


def forget_the_split(site):
    for file in (site.folder / ".cosilo/a/holdout").iterdir():
        file.unlink()


def against(site, new, old, past, table=TABLE):
    methods = methods_of(study_of(new))
    methods["s"].champion = methods_of(study_of(old))["s"], {}
    return load_rows(site.config(table), study_of(new), methods, KEY, {"s": past})["s"]


def test_a_rows_side_does_not_depend_on_the_studys_columns(site):
    first = site.rows(TABLE, study=study("x"))
    for features in ("x z", "z", "coarse"):
        assert site.rows(TABLE, study=study(features)).test[ROW].equals(first.test[ROW])
    faulty = TABLE.with_columns(TABLE["x"].cast(pl.String).scatter(0, "?"))
    assert set(site.rows(faulty, study=study("z")).test[ROW]) ^ set(first.test[ROW]) <= {0}


def test_a_table_that_loses_a_column_is_split_anew(site):
    site.rows(TABLE, study=study("x"))
    assert site.rows(TABLE.drop("x"), study=study("z")).test.height == pytest.approx(200, abs=40)


@pytest.mark.parametrize("hashed", [True, False])
@pytest.mark.parametrize("change", ["share", "columns"])
def test_a_champion_is_never_scored_on_rows_that_it_trained_on(site, hashed, change):
    old, methods = site.rows(TABLE, study=study("x")), methods_of(study_of(study("x")))
    past = (
        Trained.of(methods["s"], old, KEY) if hashed else Holdout(basis_of(methods.values()), 0.2)
    )
    if change == "columns":
        forget_the_split(site)
    new = against(site, study("x z", 0.5), study("x"), past)
    assert set(new.champion[ROW]) == set(new.test[ROW]) & set(old.test[ROW])
    assert 50 < new.champion.height < new.test.height


@pytest.mark.parametrize(
    "table", [TABLE, TABLE.head(600), pl.concat([TABLE, TABLE.with_columns(pl.col("y") + 1)])]
)
def test_rows_that_only_look_like_training_rows_are_scored(site, table):
    old = site.rows(TABLE, study=study("coarse"))
    past = Trained.of(methods_of(study_of(study("coarse")))["s"], old, KEY)
    new = against(site, study("x"), study("coarse"), past, table)
    assert new.champion[ROW].equals(new.test[ROW])


@pytest.mark.parametrize(
    "model", ['kind = "describe"', 'kind = "survival"\ntime = "t"\nevent = "e"']
)
def test_what_predicts_nothing_uses_every_row(site, model):
    (site.folder / "test.csv").write_text("t,e\n3,0\n")
    features = 'features.t = "number"\n' * ("describe" in model)
    rows = site.rows("t,e\n1,1\n2,0\n", 'test_path = "test.csv"', f"{features}[model]\n{model}")
    assert (rows.train["t"].to_list(), rows.test.height) == ([1, 2, 3], 0)


def test_a_scaffold_is_on_one_side_in_every_silo(site):
    rings = [f"C1{'C' * size}{atom}1" for size in range(2, 14) for atom in "CNOS"]
    smiles = [side + ring for ring in rings for side in ("", "CC", "OCC", "ClC", "N#C")]
    table = pl.DataFrame({"smiles": smiles, "y": 1})
    toml = 'holdout = 0.3\n[model]\nkind = "multitask"\ntargets = ["y"]'
    here, there = (site.rows(table, study=toml, key=key) for key in (KEY, b"another"))
    train, test = ({MurckoScaffoldSmiles(s) for s in f["smiles"]} for f in (here.train, there.test))
    assert not train & test
    assert len(train) + len(test) == len(rings)
    assert 7 <= len(test) <= 22


@pytest.mark.parametrize("core", ["C", "c1ccccc1"])
def test_molecules_without_a_telling_ring_are_split_by_their_skeleton(site, core):
    smiles = [f"{end}{'C' * size}{core}" for size in range(1, 100) for end in ("O", "Cl", "[Na].N")]
    table = pl.DataFrame({"smiles": [*smiles, "C1CC1"], "y": 1})
    rows = site.rows(table, study='holdout = 0.3\n[model]\nkind = "multitask"\ntargets = ["y"]')
    assert rows.test.height == pytest.approx(90, abs=30)
    sides = np.isin(smiles, rows.test["smiles"]).reshape(-1, 3)
    assert (sides == sides[:, :1]).all()


def test_a_warm_start_is_not_tested_on_its_parents_training_rows(site):
    old, toml = site.rows(TABLE, study=study("x")), study("x", 0.5)
    past = Trained.of(methods_of(study_of(toml))["s"], old, KEY)
    warm = (
        toml.replace('"linear"', '"mlp"\ntask = "regression"')
        + '[training]\nwarm_start = "champion"'
    )
    new = against(site, warm, study("x"), past)
    assert new.test[ROW].equals(old.test[ROW]) and new.train[ROW].equals(old.train[ROW])


@pytest.mark.parametrize("hashed", [True, False])
def test_a_parent_of_any_study_keeps_its_training_rows(site, hashed):
    config, first = site.config(TABLE), study_of(study("x"))
    old = read_rows(config, Plan(first, ALONE))["s"]
    parent = Model(first.parts()["s"], {"weights": np.ones(2)})
    proposal = Proposal(study=first.model_dump_json(), members={})
    record = RunRecord(
        run="r1",
        id="i",
        proposal=proposal,
        terms="",
        tables="",
        started=0,
        audit_offset=0,
        rehearsal=True,
    )
    record.write(run_folder(config.home, "r1") / "run.json")
    models.keep(config, record, "s", parent, {})
    if hashed:
        trained = Trained.of(parent.method, old, row_key(config))
        models.note_training(config, "r1", "s", trained)
    warm = study_of('name = "t"\n' + study("x", 0.5) + '[training]\nwarm_start = "models:/s/1"')
    new = read_rows(config, Plan(warm, ALONE, {PARENT.format("t"): parent}))["t"]
    assert new.test[ROW].equals(old.test[ROW]) and new.train[ROW].equals(old.train[ROW])
    assert new.unused[0].arg_true().to_list() == new.test[ROW].to_list()
    assert read_rows(config, Plan(warm, ALONE))["t"].test.height > 400

    models.note_training(config, "r2", "s", trained := Trained.of(parent.method, old, KEY))
    for file in config.home.glob("runs/*/trained-*"):
        os.utime(file, (0, 0))
    models.note_training(config, "r3", "s", trained)
    kept = {file.parent.name for file in config.home.glob("runs/*/trained-*")}
    assert kept == ({"r1", "r3"} if hashed else {"r3"})


def test_a_check_does_not_settle_the_split(site):
    config, plan = site.config(TABLE), Plan(study_of(study("x")), ALONE)
    first = read_rows(config, plan)["s"]
    forget_the_split(site)
    read_rows(config, Plan(study_of(study("coarse")), ALONE), only_checks=True)
    assert read_rows(config, plan)["s"].test.equals(first.test)


def test_a_champion_loses_no_test_rows_or_at_least_min_cell(site):
    old, toml = site.rows(TABLE, study=study("z")), study_of(study("z"))
    gap = TABLE.with_columns(TABLE["x"].clone().scatter(old.test[ROW][:9], None))
    method = method_for(toml.parts()["s"], Agreement(3, 3, min_cell=20))
    method.champion = methods_of(study_of(study("x")))["s"], {}
    new = load_rows(site.config(gap), toml, {"s": method}, KEY)["s"]
    assert new.test["z"].len() - new.champion.height == 20


def test_under_privacy_one_row_moves_no_other(site):
    site.rows(
        TABLE, study=study("coarse").replace('"y"', '"coarse"').replace("features.coarse", "#")
    )
    cost = "[privacy]\nepsilon = 1\ndelta = 1e-6\nbounds = { x = [-5, 5], y = [-5, 5] }"
    whole, less = (site.rows(t, study=study("x") + cost) for t in (TABLE, TABLE.tail(999)))
    assert set(whole.test["x"]) ^ set(less.test["x"]) <= {TABLE["x"][0]}
