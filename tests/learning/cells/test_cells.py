from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pytest

from cosilo.core.errors import DataError
from cosilo.learning.cells.columns import Column, Condition
from cosilo.learning.cells.filters import passing
from cosilo.learning.cells.reader import Cells, Notation

NUMBER, BINARY = Column("x", "number"), Column("x", "binary")


def levels(*names, **merge):
    return Column("x", "level", names, merge)


def positive(name, *negative):
    return Column("x", "binary", positive=name, negative=negative)


def typed(cells, column, **notation):
    table = Cells({"x": pl.Series(cells)}, len(cells), notation=Notation(**notation))
    return table.typed([column])[0].to_list()


def kept(cells, condition, column=NUMBER):
    table = Cells({"x": pl.Series(cells)}, len(cells))
    where = {"x": Condition.model_validate(condition)}
    return passing(table, where, [column])[0].arg_true().to_list()


@pytest.mark.parametrize(
    ("cells", "column", "expected"),
    [
        (
            [" 1 ", "+2.5", "\u22123", "1e-3", "1 234,5", "TRUE"],
            NUMBER,
            [1, 2.5, -3, 1e-3, 1234.5, 1],
        ),
        (["", " ", "NA", "null", "NaN", "#N/A", None], NUMBER, [None] * 7),
        ([1.0, float("nan")], NUMBER, [1, None]),
        ([Decimal("0.3")], NUMBER, [0.3]),
        ([None], NUMBER, [None]),
        (["1", "1.0", " 1 ", "1,0", "02", "NA"], levels("2", "1"), [1, 1, 1, 1, 0, None]),
        ([1.0, 2.0, float("nan"), None], levels("2", "1"), [1, 0, None, None]),
        (["MALE ", "Fe\u0301male"], levels("male", "fémale"), [0, 1]),
        (["NA", "EU", "", "NULL"], levels("EU", "NA"), [1, 0, None, None]),
        (["None", "none"], levels("Some", "None"), [1, 1]),
        (["AA", "Aa", " aa"], levels("aa", "Aa", "AA"), [2, 1, 0]),
        ([0, 2, 3], levels("0", "more", more=("2", "3")), [0, 1, 1]),
        ([True, False], levels("0", "1"), [1, 0]),
        ([date(2020, 1, 2)], levels("2020-01-02"), [0]),
        ([datetime(2020, 1, 2)], levels("2020-01-02"), [0]),
        (["Yes", "no", "TRUE", "f", "1.0", "0", "NA"], BINARY, [1, 0, 1, 0, 1, 0, None]),
        (["Dead", "alive", "lost", ""], positive("dead", "Alive", "lost"), [1, 0, 0, None]),
        ([1.0, 2.0], positive("2"), [0, 1]),
        (["Y", "no", "1", "maybe"], positive("yes", "no", "maybe"), [1, 0, 1, 0]),
        (["Null", "NULL", " a "], Column("x", "text"), ["Null", None, "a"]),
    ],
)
def test_cells_are_read_as_the_study_asks(cells, column, expected):
    assert typed(cells, column) == expected


@pytest.mark.parametrize(
    ("cell", "column", "kind"),
    [
        ("<5", NUMBER, "not a number"),
        ("1,2,3", NUMBER, "not a number"),
        ("12 34", NUMBER, "not a number"),
        ("1,234", NUMBER, "decimals or thousands"),
        ("-inf", NUMBER, "infinite"),
        ("1e999", NUMBER, "infinite"),
        (float("inf"), NUMBER, "infinite"),
        (date(2020, 1, 2), NUMBER, "not a number"),
        (-1, Column("x", "number", minimum=0), "below 0"),
        ("Smith", levels("a"), "does not declare"),
        ("1,000", levels("1", "1000"), "does not declare"),
        ("aA", levels("aa", "AA"), "either"),
        ("NA", levels("Na", "K"), "either"),
        (2, BINARY, "not 0 or 1"),
        ("?", positive("dead"), "not coded like"),
        (1, positive("dead"), "not coded like"),
        ("dead", positive("2"), "not coded like"),
        (2, positive("yes"), "not coded like"),
    ],
)
def test_a_fault_names_its_kind_and_keeps_the_value_for_the_operator(cell, column, kind):
    with pytest.raises(DataError, match=kind) as caught:
        typed([None, cell], column)
    assert caught.value.detail == f"Row 2, column 'x': '{cell}'."
    assert cell in (1, 2) or str(cell) not in str(caught.value).replace("infinite", "")


@pytest.mark.parametrize("cells", [["-99.9", "-99.90", "1"], [-99.9, -99.9, 1.0]])
@pytest.mark.parametrize("column", [NUMBER, BINARY, levels("0", "1")])
def test_a_missing_code_matches_by_value(cells, column):
    assert typed(cells, column, missing=("-99.9",)) == [None, None, 1]


def test_a_stated_decimal_mark_is_the_only_one():
    assert typed(["1,234", "1 000"], NUMBER, decimal=",") == [1.234, 1000]
    for cell, mark in (("1.234", ","), ("1,5", "."), ("1,234", ".")):
        with pytest.raises(DataError):
            typed([cell], NUMBER, decimal=mark)


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ({"min": 2}, [1, 2]),
        ({"above": 1, "below": 3}, [1]),
        ({"max": 2, "none_of": [1]}, [1]),
        ([1, 3], [0, 2]),
        ({"none_of": [2]}, [0, 2, 3]),
        ([], []),
    ],
)
@pytest.mark.parametrize("cells", [[1, 2, 3, None], ["1.0", " 2", "3", "NA"]])
def test_filters(cells, condition, rows):
    assert kept(cells, condition) == rows


def test_filters_know_the_declared_levels():
    assert kept([0, 2, 3], "more", levels("0", "more", more=("2", "3"))) == [1, 2]
    assert kept([0, 2, 3], 3, levels("0", "more", more=("2", "3"))) == [2]
    assert kept(["AA", "Aa"], "Aa", levels("Aa", "AA")) == [1]
    assert kept(["yes", "no"], True, levels("no", "yes")) == [0]
    assert kept(["NA", "EU"], "NA", Column("x", "text")) == [0]


def test_a_filter_is_not_code_or_a_pattern():
    assert kept(["a", "^.*$"], ["^.*$", "a' OR 1=1"]) == [1]


def test_a_32_bit_number_meets_its_own_limit():
    assert kept(pl.Series([0.1, 0.2], dtype=pl.Float32), {"max": 0.1}) == [0]


def test_only_rows_that_pass_must_be_readable():
    assert kept(["5", "unknown"], {"min": 1, "none_of": ["Unknown"]}) == [0]
    with pytest.raises(DataError, match="not a number"):
        kept(["5", "unknown"], {"min": 1})
    table, column = Cells({"x": pl.Series([0, 3])}, 2), levels("0", "1")
    rows, _ = passing(table, {"x": Condition(none_of=("3",))}, [column])
    assert table.typed([column], rows)[0].filter(rows).to_list() == [0]
