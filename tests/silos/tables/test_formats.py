import gzip
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import psycopg
import pytest
import statsmodels.api as sm
import xlsxwriter
from postgres import postgres
from table_sites import LOGISTIC, linear, methods_of, study_of

from cosilo.core.errors import CosiloError
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import method_for
from cosilo.silos.tables.request import TableRequest
from cosilo.silos.tables.rows import inspect_table
from cosilo.silos.tables.sql import read_queries

STUDY = "holdout = 0.25\n" + LOGISTIC


@pytest.fixture(scope="module")
def server():
    with postgres() as url:
        yield url


@pytest.fixture
def database(server, monkeypatch):
    """The silo's keys for the server."""
    password = urlsplit(server).password
    monkeypatch.setenv("WARD_PASSWORD", password)
    return f'database = "{server.replace(f":{password}", "")}"\npassword_env = "WARD_PASSWORD"\n'


def patients(n=400):
    rng = np.random.default_rng(0)
    age = [float(f"{x:.15g}") for x in rng.normal(0, 1, n)]
    frame = pl.DataFrame({"age": age, "sex": rng.choice(["m", "f"], n), "y": rng.random(n) < 0.4})
    return frame.with_columns(frame["age"].scatter([3, 7], None))


def estimates(rows):
    analysis = methods_of(study_of(STUDY))["s"].analysis
    method = method_for(analysis, Agreement(1, 1, 1, min_cell=1))
    result, _ = fit_here(method, [rows])
    return [found["estimate"] for found in result.outcome.coefficients.values()]


def test_every_format_gives_identical_rows_and_coefficients(site, server, database):
    frame = patients()
    text = frame.write_csv()
    (site.folder / "parts").mkdir()
    (site.folder / "parts/_SUCCESS").touch()
    for i, part in enumerate(frame.iter_slices(150)):
        part.write_parquet(site.folder / f"parts/{i}.parquet")
    with closing(sqlite3.connect(site.folder / "t.db")) as lite, lite:
        lite.execute("CREATE TABLE p (age, sex, y)")
        lite.executemany("INSERT INTO p VALUES (?, ?, ?)", frame.rows())
    with psycopg.connect(server) as pg:
        pg.execute("CREATE TABLE p (age float8, exact numeric, sex char(3), y boolean)")
        rows = [(age, age and repr(age), sex, y) for age, sex, y in frame.rows()]
        pg.cursor().executemany("INSERT INTO p VALUES (%s, %s, %s, %s)", rows)
    german = "Station 3\n\n" + text.replace(",", ";").replace(".", ",")
    forms = [
        ("\ufeff" + german.replace("\n", "\r\n"), "", "t.csv"),
        (gzip.compress(text.replace(",", "\t").encode()), "", "t.tsv.gz"),
        (frame, "", "t.parquet"),
        (frame.with_columns(pl.col("sex").cast(pl.Categorical)), "", "t.parquet"),
        (None, "", "parts"),
        (frame, "", "t.xlsx"),
        (None, 'database = "t.db"\nquery = "SELECT * FROM p"', None),
        (None, database + "query = \"SELECT * FROM p WHERE sex LIKE '%';\"", None),
        (None, database + 'query = "SELECT exact AS age, sex, y FROM p"', None),
    ]
    clean = site.rows(text, study=STUDY)
    design = sm.add_constant(clean.train.select("age", "sex").to_numpy())
    pooled = sm.Logit(clean.train["y"].to_numpy(), design).fit(disp=0)
    expected = estimates(clean)
    assert expected == pytest.approx(pooled.params, abs=1e-8)
    for table, keys, name in forms:
        rows = site.rows(table, keys, STUDY, name)
        assert rows.train.equals(clean.train) and rows.test.equals(clean.test), (name, keys)
        assert rows.dropped == clean.dropped and estimates(rows) == expected
        assert inspect_table(site.config(None, keys, name), "t")[1] == 400


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM kept RETURNING *",
        "SELECT * FROM kept; COMMIT; DELETE FROM kept",
        "WITH gone AS (DELETE FROM kept RETURNING *) SELECT * FROM gone",
        "SELECT x, 'Smith'::text::int AS y FROM kept",
    ],
)
def test_postgres_is_only_read_and_its_messages_stay_here(site, server, database, query):
    with psycopg.connect(server, autocommit=True) as pg:
        pg.execute("CREATE TABLE IF NOT EXISTS kept AS SELECT 1 AS x, 2 AS y")
        fault = site.fault(None, f'{database}query = "{query}"', linear(), None)
        assert pg.execute("SELECT * FROM kept").fetchall() == [(1, 2)]
    assert "query failed" in str(fault) and "kept" not in str(fault) and "Smith" not in str(fault)


def test_a_wrong_or_absent_password(site, database, monkeypatch):
    keys = database + 'query = "SELECT 1"'
    monkeypatch.setenv("WARD_PASSWORD", "hunter2")
    fault = site.fault(None, keys, name=None)
    assert "authentication failed" in fault.detail and "hunter2" not in f"{fault}{fault.detail}"
    monkeypatch.delenv("WARD_PASSWORD")
    assert "WARD_PASSWORD" in site.fault(None, keys, name=None).detail


def test_sqlite_is_only_read_and_may_mix_types(site):
    with closing(sqlite3.connect(site.folder / "t.db")) as lite, lite:
        lite.execute("CREATE TABLE p (x, y)")
        lite.execute("INSERT INTO p VALUES (1.234, 1), ('2,5', 2), ('NA', 3), (7, 4)")
    for query in ("DELETE FROM p", f"VACUUM INTO '{site.folder}/copy.db'", ""):
        with pytest.raises(CosiloError, match="query"):
            site.rows(None, f'database = "t.db"\nquery = "{query}"', linear(), None)
    assert not (site.folder / "copy.db").exists()
    keys = """database = "t.db"
        query = "SELECT * FROM p WHERE y < 4"
        test_query = "SELECT * FROM p WHERE y = 4"
    """
    rows = site.rows(None, keys, linear(), None)
    assert (rows.train["x"].to_list(), rows.test["x"].to_list()) == ([1.234, 2.5], [7])
    site.fault(None, keys.replace("t.db", "absent.db"), name=None)
    assert not (site.folder / "absent.db").exists()


@pytest.mark.parametrize("end", ["", ";", "; -- all", " -- all"])
def test_postgres_settings_and_unused_columns_do_not_matter(site, database, end):
    options = "?options=-cDateStyle%3DGerman%20-cIntervalStyle%3Diso_8601"
    keys = database.replace('/postgres"', f'/postgres{options}"') + (
        "query = \"SELECT now(), interval '1 day', 'infinity'::timestamp, ARRAY[now()], "
        "'24:00'::time, '0044-03-15 BC'::date, x::timestamp(0), y FROM (VALUES "
        f"('2026-01-02', 1), ('infinity', 2)) AS v (x, y) ORDER BY y DESC{end}\""
    )
    assert site.train(None, keys, linear('["2026-01-02", "infinity"]'), None) == [(1, 2), (0, 1)]


def test_sqlite_table_functions_and_text_that_is_not_utf8(site):
    sqlite3.connect(site.folder / "t.db").close()
    query = "SELECT value AS x, key AS y, CAST(x'fc' AS TEXT) AS name FROM json_each('[5, 7]')"
    keys = f'database = "t.db"\nquery = "{query}"\n'
    assert site.train(None, keys, linear(), None) == [(5, 0), (7, 1)]
    assert "not UTF-8" in str(site.fault(None, keys + 'unit = "name"', linear(), None))


@contextmanager
def unable_to_write(folder):
    user = os.geteuid()
    folder.chmod(0o555)
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o755)


@pytest.mark.parametrize("files", [[""], ["", "-wal"], ["", "-wal", "-shm"]])
def test_sqlite_in_wal_mode_in_a_folder_that_cannot_be_written(site, files):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        with closing(sqlite3.connect(site.folder / "t.db")) as lite:
            lite.executescript("PRAGMA journal_mode = WAL; CREATE TABLE p AS SELECT 1 x, 2 y")
            lite.executescript("PRAGMA wal_checkpoint; INSERT INTO p VALUES (3, 4)")
            for ending in files:
                shutil.copy(site.folder / f"t.db{ending}", name)
        config = site.config(None, f'database = "{name}/t.db"\nquery = "SELECT * FROM p"', None)
        request = TableRequest(config.tables["t"], ["x"], ["x"])
        with unable_to_write(Path(name)):
            (table,) = read_queries(Path(name), request)
    assert table.columns["x"].to_list() == ([1, 3] if "-wal" in files else [1])


def workbook(site, **sheets):
    with xlsxwriter.Workbook(site.folder / "t.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
                if "fails" in row:
                    sheet.write_formula(number, 1, "=1/0", None, "#DIV/0!")
        chart = book.add_chart({"type": "line"})
        chart.add_series({"values": f"={name}!$B$1:$B$2"})
        book.add_chartsheet().set_chart(chart)


def test_excel_numbers_keep_their_digits_beside_text(site):
    rows = [[], ["Ward 3"], ["x", "y"], [1.234, 1], [], ["2,5", 2], [1e-12, 3], ["n/a", 4]]
    workbook(site, Notes=[["About", "this"]], Data=rows)
    for keys in ("", 'thousands = "."'):
        assert site.train(None, keys, linear(), "t.xlsx") == [(1.234, 1), (2.5, 2), (1e-12, 3)]


def test_a_failed_formula_is_a_fault(site):
    workbook(site, Data=[[], ["x", "y"], [1, 1], ["fails", 2]])
    assert "row 4, column 'x': '#DIV/0!'" in site.fault(None, "", linear(), "t.xlsx").detail


def test_two_sheets_that_fit_need_a_key(site):
    workbook(site, Old=[["x", "y"], [1, 1]], New=[["x", "y"], [2, 2]])
    assert "`sheet`" in str(site.fault(None, "", linear(), "t.xlsx"))
    assert site.train(None, 'sheet = "new"', linear(), "t.xlsx") == [(2, 2)]


def test_a_partitioned_folder_has_its_folders_columns(site):
    frame = patients().drop_nulls()
    frame.write_parquet(site.folder / "parts", partition_by="sex")
    assert sorted(site.train(None, name="parts")) == sorted(site.train(frame))


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz", "t.sav"])
def test_a_file_that_is_not_what_its_name_says(site, name):
    assert "Smith" not in str(site.fault("Smith,Jones,Brown\n", name=name))


@pytest.mark.parametrize("cells", [[[1]], [b"\xffSmith"]])
def test_cells_that_are_neither_numbers_nor_text(site, cells):
    fault = site.fault(pl.DataFrame({"x": cells, "y": [1]}), "", linear(), "t.parquet")
    assert "numbers" in str(fault) and "Smith" not in str(fault)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "either path"),
        ('path = "t.csv"\nsheet = "a"', "sheet does not apply"),
        ('path = "t.parquet"\nseparator = ";"', "separator does not apply"),
        ('path = "t.csv"\ntest_path = "t.csv"', "are the training rows"),
        ('path = "t.csv"\nencoding = "hex"', "unknown"),
        ('database = "t.db"', "needs a query"),
        ('database = "postgresql://me:hunter2@127.0.0.1/db"\nquery = "SELECT 1"', "password_env"),
    ],
)
def test_keys_that_do_not_go_together(site, keys, message):
    with pytest.raises(CosiloError, match=message) as caught:
        site.config(None, keys, None)
    assert "hunter2" not in str(caught.value)
