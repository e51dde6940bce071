import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import polars as pl
import pytest
from private_cases import people

from cosilo.core.errors import CosiloError
from cosilo.privacy.accounting import Release, calibrated, epsilon
from cosilo.silos.config import SiloConfig
from cosilo.silos.records.ledger import Ledger

CHARGER = """
import os, signal, sys
from pathlib import Path
from cosilo.privacy.accounting import Release
from cosilo.silos.config import SiloConfig
from cosilo.silos.records.ledger import Ledger

ledger = Ledger(SiloConfig.load(Path(sys.argv[1])), "t")
ledger.check([Release(40.0)])
print(flush=True)
input()
for run in range(int(sys.argv[3])):
    ledger.charge(f"{os.getpid()}-{run}", "study", [Release(float(sys.argv[2]))])
    print("charged", flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def ledger_of(folder, budget="budget = { epsilon = 1.2, delta = 1e-5 }", table="t"):
    file = folder / "silo.toml"
    other = '[tables.u]\npath = "u.csv"\nother_patients = true'
    file.write_text(f'name = "a"\n[tables.t]\npath = "t.csv"\n{budget}\n{other}')
    return Ledger(SiloConfig.load(file), table)


def plan(stated=1.0, delta=1e-6, reads="train"):
    parts = [(0.1, 1), (0.2, 7), (0.7, 40)]
    return [replace(calibrated(stated, delta, s, n, reads), count=n) for s, n in parts]


def race(folder, processes, multiplier, runs):
    """How many charges succeed when processes start together, and then are killed."""
    command = [sys.executable, "-c", CHARGER, str(folder / "silo.toml"), str(multiplier), str(runs)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    chargers = [subprocess.Popen(command, text=True, **pipes) for _ in range(processes)]
    for charger in chargers:
        charger.stdout.readline()
    for charger in chargers:
        print(file=charger.stdin, flush=True)
    return sum(charger.communicate()[0].count("charged") for charger in chargers)


@pytest.mark.parametrize("delta", [1e-6, 1e-5])
def test_a_budget_allows_one_run_and_refuses_the_next_under_any_name(tmp_path, delta):
    ledger, run = ledger_of(tmp_path), plan(1, delta)
    assert ledger.runs_left(run) == 1
    ledger.charge("first", "study", run)
    assert ledger.runs_left(run) == 0
    with pytest.raises(CosiloError, match="budget"):
        ledger_of(tmp_path).check(run)
    with pytest.raises(CosiloError, match="budget"):
        ledger_of(tmp_path).charge("second", "renamed", run)
    assert [entry.run for entry in ledger.statement().entries] == ["first"]


@pytest.mark.parametrize("stated", [0.1, 1, 3, 8])
def test_a_budget_equal_to_the_study_allows_it(tmp_path, stated):
    ledger = ledger_of(tmp_path, f"budget = {{ epsilon = {stated}, delta = 1e-6 }}")
    ledger.charge("run", "study", plan(stated))
    assert stated * 0.9999 < ledger.statement().spent <= stated


def test_of_two_runs_at_once_one_is_paid_and_stays_paid_after_a_kill(tmp_path):
    ledger = ledger_of(tmp_path)
    assert race(tmp_path, 2, calibrated(1, 1e-6, 1, 1, "train").noise_multiplier, 1) == 1
    with pytest.raises(CosiloError, match="budget"):
        ledger.check(plan())


def test_racing_charges_are_all_recorded_and_stop_at_the_budget(tmp_path):
    ledger = ledger_of(tmp_path)
    allowed = ledger.runs_left([Release(20.0)])
    assert race(tmp_path, 2, 20.0, allowed) == len(ledger.statement().entries) == allowed > 30


def test_a_budget_refuses_a_study_without_privacy(tmp_path):
    with pytest.raises(CosiloError, match=r"\[privacy\]"):
        ledger_of(tmp_path).check([])
    ledger_of(tmp_path, table="u").check([])


def test_what_was_spent_before_there_was_a_budget_counts(tmp_path):
    unlimited = ledger_of(tmp_path, "")
    unlimited.charge("run", "study", plan())
    assert unlimited.runs_left(plan()) is None
    assert ledger_of(tmp_path).runs_left(plan()) == 0
    assert ledger_of(tmp_path, table="u").statement().spent == 0


def test_a_recomputed_sum_joins_its_run_in_the_statement(tmp_path):
    ledger = ledger_of(tmp_path)
    ledger.charge("run", "study", plan())
    ledger.charge("run", "study", [Release(30.0)])
    (entry,) = ledger.statement().entries
    assert entry.epsilon == pytest.approx(epsilon([*plan(), Release(30.0)], 1e-5))


def test_protecting_whole_silos_costs_a_patient_more(tmp_path):
    ledger = ledger_of(tmp_path)
    assert ledger.runs_left(plan(1, reads="silo")) == 0
    assert ledger.runs_left(plan(0.5, reads="silo")) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-20],
        lambda text: "{}",
        lambda text: text.replace('"format": 2', '"format": 3'),
        lambda text: text.replace('"cost": ', '"cost": -'),
    ],
)
def test_a_damaged_ledger_refuses_and_is_left_alone(tmp_path, damage):
    ledger = ledger_of(tmp_path)
    ledger.charge("run", "study", plan(0.1))
    damaged = damage(ledger.file.read_text())
    ledger.file.write_text(damaged)
    with pytest.raises(CosiloError, match="damaged"):
        ledger.charge("next", "study", plan(0.1))
    assert ledger.file.read_text() == damaged


BUDGET = "budget = { epsilon = 1.2, delta = 1e-5 }"
SECOND = {
    "the same file": ('path = "./t.csv"', True),
    "a link": ('path = "link.csv"', True),
    "a copy": ('path = "copy.csv"\nrename = { age = "years" }', True),
    "some rows and columns": ('path = "some.parquet"', True),
    "a column that changed": ('path = "later.csv"', True),
    "a query": ('database = "t.db"\nquery = "SELECT age, cost FROM t WHERE died = 1"', True),
    "only coarse columns": ('path = "coarse.csv"', True),
    "their visits": ('path = "visits.csv"\nunit = "id"', True),
    "new pseudonyms": ('path = "coded.csv"\nunit = "id"', True),
    "a file that cannot be read": ('path = "absent.csv"', True),
    "others, with the same columns": ('path = "others.csv"', False),
    "others, with a broken row": ('path = "broken.csv"', False),
    "others, with one column in common": ('path = "wards.csv"', False),
    "a copy, on the operator's word": ('path = "copy.csv"\nother_patients = true', False),
}


@pytest.fixture
def folder(tmp_path):
    table = people(300, 0).with_row_index("id")
    files = {
        "t": table,
        "copy": table.reverse(),
        "later": table.with_columns(days=pl.col("days") + 1),
        "coded": table.with_columns(pl.col("id") + 1000),
        "coarse": table.select("smoker", "ward", "died"),
        "visits": pl.concat([table.select("id", pulse=70)] * 3),
        "others": people(300, 1).with_row_index("id"),
        "wards": people(300, 1).select("ward", beds="days", staff="cost"),
    }
    for name, frame in files.items():
        frame.write_csv(tmp_path / f"{name}.csv")
    text = (tmp_path / "others.csv").read_text()
    (tmp_path / "broken.csv").write_text(text.replace("\n150,", "\n150,1,"))
    (tmp_path / "link.csv").symlink_to("t.csv")
    table[::9].select("age", ward=pl.lit([1, 2])).write_parquet(tmp_path / "some.parquet")
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        table.to_pandas().to_sql("t", database)
    return tmp_path


def silo(folder, name="a", file="silo.toml", **tables):
    text = "".join(f"[tables.{table}]\n{source}\n" for table, source in tables.items())
    (folder / file).write_text(f'name = "{name}"\n{text}')
    return {table: Ledger(SiloConfig.load(folder / file), table) for table in tables}


def budgeted(file):
    return f'path = "{file}.csv"\n{BUDGET}'


@pytest.mark.parametrize(("second", "same"), SECOND.values(), ids=SECOND)
def test_a_second_table_shares_the_budget_if_it_holds_the_same_patients(folder, second, same):
    t, u = silo(folder, t=budgeted("t"), u=second).values()
    if same:
        with pytest.raises(CosiloError, match=r"\[privacy\].*same patients"):
            u.check([])
    else:
        u.check([])
    u.charge("run", "study", plan())
    assert (t.runs_left(plan()), u.runs_left(plan())) == ((0, 0) if same else (1, None))


@pytest.mark.parametrize("name", ["a", "renamed"])
def test_what_was_spent_follows_the_patients_to_other_names_and_files(folder, name):
    silo(folder, t=budgeted("t"), u=budgeted("others"))["t"].charge("run", "study", plan())
    ledgers = silo(folder, name, v=budgeted("copy"), u=budgeted("others"))
    assert [each.runs_left(plan()) for each in ledgers.values()] == [0, 1]
    (folder / "t.csv").unlink()
    assert ledgers["v"].runs_left(plan()) == 0


def test_silos_in_one_folder_share_only_what_was_spent_on_the_same_file(folder):
    silo(folder, t=budgeted("t"))["t"].charge("run", "study", plan())
    ledgers = silo(folder, "b", "b.toml", t=budgeted("others"), u=budgeted("link"))
    assert [each.runs_left(plan()) for each in ledgers.values()] == [1, 0]


@pytest.mark.parametrize(("name", "table"), [("a", "t"), ("a", "v"), ("b", "t"), ("b", "v")])
def test_a_ledger_of_the_first_format_counts_under_any_name(folder, name, table):
    charge = {"time": "2026-01-01T00:00:00Z", "table": "t", "run": "r", "study": "s", "cost": 0.048}
    (home := folder / ".cosilo" / "a").mkdir(parents=True)
    (home / "ledger.json").write_text(json.dumps({"format": 1, "charges": [charge]}))
    ledger = silo(folder, name, **{table: budgeted("t")})[table]
    assert ledger.runs_left(plan()) == 0
    ledger.charge("next", "study", plan(0.1))
    assert [entry.run for entry in ledger.statement().entries] == ["r", "next"]
