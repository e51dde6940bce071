"""Derived columns have the values that Polars' SQL gives, and bad ones are refused without data."""

import math
import time
from datetime import date, datetime

import polars as pl
import pytest

from cosilo.core.errors import CosiloError, DataError
from cosilo.learning.cells.columns import Condition, Feature
from cosilo.learning.cells.derived.derivation import Derivation
from cosilo.learning.cells.reader import Cells, Notation
from cosilo.studies import load_study

FRAME = pl.DataFrame(
    {
        "a": [1.5, 70.0, 3.0, 2.25],
        "b": [2.0, 10.0, 3.0, 0.5],
        "ph.ecog": [0, 1, 2, 1],
        "sex": ["f", "m", "f", "m"],
        "icd": ["i21.0", "i50", "k21", "i21"],
        "start": [date(2020, 2, 28), date(1950, 12, 31), date(2024, 1, 1), date(2021, 6, 1)],
        "stop": [date(2020, 3, 1), date(1951, 1, 1), date(2024, 1, 1), date(2023, 6, 1)],
    }
)
DECLARED = {"sex": Feature(levels=("f", "m")), "icd": Feature(type="text"), "day": "date"}


def derived(text, frame=FRAME, **notation):
    derivation = Derivation({"x": text}, DECLARED, [], {"x": Condition(known=True)})
    frame = pl.DataFrame(frame, strict=False)
    cells = Cells(frame.to_dict(), frame.height, notation=Notation(**notation))
    return derivation.applied(cells)[0].derived.raw["x"].to_list()


@pytest.mark.parametrize(
    "text",
    [
        "ln(a) + log10(b) - log2(a) * log1p(b) / log(a, 3)",
        "-a + 2 * -b - -1 + +3",
        "a / POWER(b / 100, 2) + pow(a, -1) + sqrt(a) + exp(b) + abs(b - a)",
        "floor(a / 10) + ceil(b) + round(a / 7, 2) + round(a) + CAST(a AS INT) + b::float",
        "greatest(a, b, 2.5) - least(a, b) + coalesce(nullif(a, 3), 1e1)",
        "CASE WHEN a < 2 THEN 'low' WHEN a BETWEEN 2 AND 3 THEN 'mid' ELSE 'high' END",
        'case "ph.ecog" when 0 then 5 when 1 then 7 end',
        "sex = 'f' AND NOT a > 2 OR \"ph.ecog\" IN (2, -3)",
        "if(sex <> 'f', a, b) + CAST(a NOT BETWEEN 2 AND 4 AS INTEGER)",
        "icd LIKE 'i21%' OR icd NOT IN ('k21', 'it''s') AND icd NOT LIKE '_5_'",
        "a IS NOT NULL AND b != 3 AND start >= DATE '2020-01-01'",
        "DATEDIFF('day', start, stop) / 365.25e0",
        "EXTRACT(YEAR FROM start) * 100 + month(stop)",
    ],
    ids=range(13),
)
def test_values_are_those_of_polars(text):
    expected = FRAME.select(pl.sql_expr(text)).to_series()
    if expected.dtype == pl.String:
        assert derived(text) == expected.to_list()
    else:
        assert derived(text) == pytest.approx(expected.cast(float).to_list())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CASE WHEN a < 65 THEN 'young' ELSE 'old' END", [None, "young", "young"]),
        ("a > 0 OR b", [1, 0, 1]),
        ("a > 0 AND b", [None, 0, None]),
        ("greatest(a, b)", [None, 0, None]),
        ("power(a, 0)", [None, 1, 1]),
        ("ln(a)", [None, None, math.log(2)]),
        ("1 / (1 / a)", [None, None, 2]),
        ("sqrt(a - 1) + power(1e9, a - 2)", [None, None, 2]),
        ("power(1e9, a)", [None, 1, None]),
    ],
)
def test_what_is_unknown_or_undefined_is_missing(text, expected):
    assert derived(text, {"a": [None, 0, 2], "b": [1, 0, None]}) == expected


def test_inputs_are_read_in_the_sites_notation_and_derived_values_are_not():
    frame = {"a": ["98,5", "99", "1"], "sex": ["1", " F ", "M"], "b": ["Yes", "no", "1"]}
    notation = {"missing": ("99",), "recode": {"sex": {"1": "f"}}}
    assert derived("a + 0.5", frame, **notation) == [99, None, 1.5]
    assert derived("sex = 'F' AND b", frame, **notation) == [1, 0, 0]
    with pytest.raises(DataError, match="'sex' has a level that the study does not declare"):
        derived("sex = 'f'", frame)


DAY = "day - DATE '2024-03-01'"


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-03-25", "2024/3/25", "20240325", "25.03.2024", "3/25/2024", "25MAR2024:08:00:00"],
        ["2024-03-25T23:59:59.5+01:00", "2024-03-25 00:00", "25-Mar-2024", "March 25, 2024"],
        ["3/25/2024 11:05 PM", "2024-03-25T08:00:00Z"],
        [20240325],
        [date(2024, 3, 25)],
        [datetime(2024, 3, 25, 23, 1, 2, 3)],
    ],
    ids=range(6),
)
def test_dates_as_they_are_exported(cells):
    assert derived(DAY, {"day": [*cells, None]}) == [24] * len(cells) + [None]


def test_the_order_of_day_and_month_is_never_guessed():
    frame = {"day": ["25/03/2024", "03/04/2024"]}
    with pytest.raises(DataError, match="date_order"):
        derived(DAY, frame)
    assert derived(DAY, frame, date_order="dmy") == [24, 33]
    with pytest.raises(DataError, match="not a date"):
        derived(DAY, frame, date_order="mdy")


@pytest.mark.parametrize("cell", ["45376", "25/03/24", "2023-02-29", "9999-12-31", "2024-03"])
def test_what_is_no_whole_date_is_a_fault_unless_it_means_missing(cell):
    with pytest.raises(DataError, match="'day' has a cell that is not a date"):
        derived(DAY, {"day": [cell]})
    assert derived(DAY, {"day": [cell]}, missing=(cell,)) == [None]


def load(folder, derive, feature='"number"', model='kind = "linear"\ntarget = "y"', more=""):
    (file := folder / "study.toml").write_text(
        f'name = "s"\ntable = "t"\n[derive]\n{derive}\n[features]\nx = {feature}\n'
        f'sex = ["f", "m"]\n[model]\n{model}\n{more}'
    )
    return load_study(file)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a - avg(a)", "AVG is no function"),
        ("row_number() OVER ()", "ROW_NUMBER is no function"),
        ("ln(a) OVER (PARTITION BY b)", "OVER is no function"),
        ("(SELECT max FROM t)", "no row-by-row expression"),
        ("a IN (SELECT b FROM read_csv('own.csv'))", "constants after IN"),
        ("a + (FROM 'own.csv')", "no row-by-row expression"),
        ("random() * a", "RANDOM is no function"),
        ("now() - a", "NOW is no function"),
        ("COLUMNS('^a.*$')", "COLUMNS is no function"),
        ("*", "no row-by-row expression"),
        ("a b", "no row-by-row expression"),
        ("", "no row-by-row expression"),
        ("a -- b", "cannot read"),
        ("a ^ 2", "POWER"),
        ("a ** 2", "POWER"),
        ("log(a) + 1", r"LN\(x\) for the natural"),
        ("a == 1", "= in place of =="),
        ("ph.ecog + 1", "double"),
        ("lnn(a)", "did you mean 'LN'"),
        ("x + 1", "name that no input has"),
        ("1 + 2", "same in every row"),
        ("a = NULL", "IS NULL"),
        ("arm = 'drug'", r"\('arm'\).*\[inputs\]"),
        ("sex = 'female'", "levels that lack it"),
        ("sex IN ('f', 'x')", "levels that lack it"),
        ("a - DATE '2024-02-30'", "no date"),
        ("DATE(a) + 1", "it is a date"),
        ("IF(a > 1, 'big', 'small')", "list its levels"),
        ("a" + " BETWEEN a AND b" * 50, "split it"),
        ("nullif(" * 40 + "a" + ", b)" * 40, "split it"),
        ("nullif(" * 10 + "a" + ", b)" * 10, "simplify it"),
        ("CASE " * 9 + "a" + " WHEN 1 THEN 1 WHEN 2 THEN 2 END" * 9, "one column's name"),
        ("a" + " + a" * 140, "split it"),
        ("- " * 290 + "a", "row-by-row|split it"),
        ("(" * 100_000, "split it"),
    ],
    ids=range(35),
)
def test_a_bad_expression_is_refused_at_once_by_name_and_cause(tmp_path, text, cause):
    start = time.process_time()
    with pytest.raises(CosiloError, match=f"derive.x: .*({cause})"):
        load(tmp_path, f'x = """{text} """')
    assert time.process_time() - start < 3


def test_columns_that_double_each_other_are_refused(tmp_path):
    chain = "\n".join(f'c{i + 1} = "c{i} * c{i}"' for i in range(90))
    with pytest.raises(CosiloError, match=r"derive\.c9: .*1000 terms"):
        load(tmp_path, f'{chain}\nx = "c90"')


LOGISTIC = 'kind = "logistic"\ntarget = "y"'


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("x = \"IF(a > 1, 'big', 'smal')\"", '["big", "small"]'), "can be 'big', 'smal'"),
        (('x = "a"\ny = "died + mi"', '"number"', LOGISTIC), "derive.y: it need not be 0 or 1"),
        (('x = "a"\ny = "IF(a, 2, 0)"', '"number"', LOGISTIC), "derive.y: it can be '0', '2'"),
        (('x = "a"\nz = "a"',), "derive.z: no analysis uses it"),
        (('x = "z"\nz = "a"',), "move that up"),
        (('x = "a"\n[inputs]\nb = "date"',), "inputs.b: no derived column uses it"),
        (('x = "a"\n[inputs]\na = "day"',), 'write "date"'),
        (('x = "a"\nz = "a > 1"\n[where]\nz = "big"',), "derive.z: it is never 'big'"),
    ],
    ids=range(8),
)
def test_what_would_be_a_fault_or_idle_is_found_without_data(tmp_path, arguments, cause):
    with pytest.raises(CosiloError, match=cause):
        load(tmp_path, *arguments)
