"""Made-up silos fit their study, and pass the default policy's checks."""

import shlex

import polars as pl
import pytest
from consortium import Archives
from imaging import loaded
from typer.testing import CliRunner

from cosilo.cli import app
from cosilo.cli.study import EXAMPLES
from cosilo.core.errors import CosiloError
from cosilo.made_up.files import write_silos
from cosilo.silos.approval.policy import allowed_plan
from cosilo.silos.config import SiloConfig
from cosilo.silos.run.reading import read_rows
from cosilo.studies import load_study

TOP = 'name = "s"\ntable = "our \\"patients\\""\n'
STUDIES = {
    "terms": """holdout = 0.1\nsilos = ["a", "b", "c"]
[features]
dose = "number"
age = { knots = [40, 41, 60, 95], missing = "impute" }
ecog = { levels = [0, 1, "2+"], merge = { "2+" = [2, 3] }, missing = "level" }
"sex, at birth" = ["f", "m"]
[where]
ward = { none_of = ["icu"] }
year = { min = 2019, max = 2019 }
[model]
kind = "logistic"\ntarget = "status"\npositive = "dead"\nnegative = ["alive", "lost"]
interactions = [["ecog", "sex, at birth"]]""",
    "effect": """[features]\ndose = "number"\ntreated = "number"\ndiabetes = "number"
[model]\nkind = "linear"\ntarget = "y"\ntreatment = "treated"\nsubgroups = ["diabetes"]""",
    "counts": """[features]\ndose = "number"\n[where]\ndose = { above = 1e6 }
[model]\nkind = "poisson"\ntarget = "falls"\nexposure = "years"\noffset = "known" """,
    "paper": """[features]\ndose = "number"\narm = ["a", "b"]\nstage = [1, 2, 3]
[analyses.table.model]\nkind = "describe"\nby = "arm"
[analyses.curves]\nfeatures = ["arm"]\nwhere = { stage = [2, 3] }
model = { kind = "survival", time = "day", event = "e", positive = 2, by = "arm", grid = [90, 365] }
[analyses.old]\nwhere = { age = { min = 65 } }
model = { kind = "cox", time = "day", event = "e", positive = 2 }""",
    "cohort": """[features]\ndose = "number"\n[where]\nage = { below = 65 }
[model]\nkind = "linear"\ntarget = "y"
[protocol]\nname = "p"\ncolumns = ["dose", "y"]\nkinds = ["linear"]\nruns = 2\nexpires = 2200-01-01
filters.age = [{ below = 65 }]\nwhere.age = { min = 18 }\nknown = ["dose", "weight"]""",
}


def study_in(folder, text):
    (file := folder / "my study.toml").write_text(TOP + text)
    return file


@pytest.mark.parametrize("name", STUDIES)
def test_the_study_runs_and_finds_a_signal(tmp_path, name):
    write_silos(load_study(study_in(tmp_path, STUDIES[name])), tmp_path / "silos")
    silos = Archives(tmp_path, {})
    silos.configs = {c.name: c for c in map(SiloConfig.load, tmp_path.glob("silos/*.toml"))}
    fits = silos.run(TOP + STUDIES[name])
    outcome = (fits["old"] if name == "paper" else fits).outcome
    assert outcome.rows > 1000
    dose = outcome.coefficients["dose"]
    assert dose["estimate"] > 5 * dose["std_error"]


@pytest.mark.parametrize("example", ["mlp", "multitask", "next_word", "private", "trees"])
def test_every_silo_can_read_its_table(tmp_path, example):
    if example == "multitask":
        pytest.importorskip("rdkit")
    study = load_study(EXAMPLES / example / "study.toml")
    count, _ = write_silos(study, tmp_path)
    configs = map(SiloConfig.load, tmp_path.glob("*.toml"))
    silos = [read_rows(config, allowed_plan(config, study, count)) for config in configs]
    assert all(rows[study.name].train.height > 50 for rows in silos)
    assert not any(rows[study.name].dropped for rows in silos)


def test_the_command_marks_repeats_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = study_in(tmp_path, STUDIES["counts"]).name
    said = CliRunner().invoke(app, ["init", "--from", file]).output
    assert shlex.split(said.splitlines()[-1]) == ["cosilo", "run", file, "--silos", "silos"]
    table = tmp_path / "silos" / "made_up_1.made-up.csv"
    assert pl.read_csv(table)["made_up"].all()
    CliRunner().invoke(app, ["init", "again", "--from", file])
    assert (tmp_path / "again" / "silos" / table.name).read_bytes() == table.read_bytes()
    table.write_text("mine")
    assert "already exists" in str(CliRunner().invoke(app, ["init", "--from", file]).exception)
    assert table.read_text() == "mine"


def test_a_filter_that_no_level_meets_is_an_error_and_nothing_is_written(tmp_path):
    text = '[features]\nsex = ["f", "m"]\n[where]\nsex = "x"\n[model]\nkind = "describe"'
    with pytest.raises(CosiloError, match="No value of 'sex'"):
        write_silos(load_study(study_in(tmp_path, text)), tmp_path / "silos")
    assert not (tmp_path / "silos").exists()


def test_a_column_of_images_gets_files(tmp_path):
    text = '[features]\nscan = "image"\n[model]\nkind = "image"\ntarget = "y"'
    (tmp_path / "study.toml").write_text(f'name = "s"\ntable = "patients"\n{text}')
    write_silos(load_study(tmp_path / "study.toml"), tmp_path / "silos")
    (rows,) = loaded([SiloConfig.load(tmp_path / "silos/made_up_1.toml")], text)[1]
    assert rows.train["scan"].n_unique() == 10
