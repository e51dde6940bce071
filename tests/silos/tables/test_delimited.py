import csv
import gzip
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from table_sites import linear

from cosilo.silos.tables import delimited
from cosilo.silos.tables.rows import inspect_table

CLEAN = "id,age,sex,y,note\n1,61.5,m,1,a\n2,45,f,0,b\n3,1070.25,f,1,\n"
ROWS = [(61.5, 0, 1.0), (45.0, 1, 0.0), (1070.25, 1, 1.0)]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)

SAME = {
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "semicolons and points": CLEAN.replace(",", ";"),
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": CLEAN.replace("61.5", '"61,5"').replace("1070.25", '"1070,25"'),
    "thousands": CLEAN.replace("1070.25", '"1,070.25"'),
    "german thousands": SEMICOLONS.replace("1070", "1.070"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "separators alone": CLEAN + ",,,,\n",
    "title": "Patients, by age\nExported 2026-01-01\n\n" + CLEAN,
    "padded title": "age;;;;\n;;;;\n" + SEMICOLONS,
    "hint": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , "),
    "full-width letters": CLEAN.replace(",m,", ",\uff4d,"),
    "capitals": CLEAN.upper(),
    "repeated header": CLEAN.replace("\n2,", f"\n\ufeff{HEADER}\n2,"),
    "separator after each row": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "separator after the header": HEADER + ",\n" + BODY,
    "lines within a cell": CLEAN.replace(",a\n", ',"a,\n9,9,m,1,""b"""\n'),
    "inches": CLEAN.replace(",a\n", ',5" long\n').replace(",b\n", ',6" long\n'),
    "unneeded column twice": CLEAN.replace("note", "id"),
    "NUL": CLEAN.replace(",a\n", ",a\0\n"),
}


@pytest.fixture(params=[1 << 23, 16], ids=["one block", "many blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", request.param)


@pytest.mark.parametrize("form", SAME)
def test_saved_another_way_gives_the_same_rows(site, form, blocks):
    assert site.train(SAME[form]) == ROWS


def test_gzip(site):
    packed = gzip.compress(SAME["tabs"].encode())
    assert site.train(packed, name="t.tsv.gz") == ROWS
    assert "damaged" in str(site.fault(packed[:-12], name="t.tsv.gz"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_then_read(site, encoding):
    table, keys = CLEAN.replace(",m,", ",mâle,").encode(encoding), 'recode.sex."mâle" = "m"\n'
    assert "`encoding`" in str(site.fault(table, keys))
    assert site.train(table, f'{keys}encoding = "{encoding}"') == ROWS


def test_the_encoding_of_an_unused_column_does_not_matter(site, blocks):
    table = CLEAN.replace(",b\n", ",é\n").replace("note", "Größe").encode("cp1252")
    assert site.train(table) == ROWS
    assert "`encoding`" in str(site.fault(table, 'rename."Größe" = "size"'))
    assert "line 4:" in site.fault(table.replace(b"1070", b"1\xa0070")).detail


@pytest.mark.parametrize(
    "row", ["2,45,f,0", "2,45,5,f,0,", "2,45,f,0,b,c", '2,45,f,0,"b', '2,45,f,0,"b\n4,1,f,0,"c']
)
def test_a_broken_row_is_refused_with_its_line(site, row, blocks):
    assert "line 3:" in site.fault(CLEAN.replace("2,45,f,0,b", row)).detail


def test_a_long_and_a_short_row_do_not_cancel(site):
    table = CLEAN.replace(",a\n", ",a,a\n").replace(",b\n", "\n")
    assert "more or fewer cells" in str(site.fault(table))


def test_the_operator_gets_the_true_line_and_the_coordinator_no_value(site, blocks):
    table = 'Title\n\nid,age,sex,y\n"1\n1",3,m,1\n\n2,4,f,0\n3,Smith,f,0\n'
    fault = site.fault(table)
    assert fault.detail.endswith("t.csv, line 8, column 'age': 'Smith'.")
    assert str(fault).startswith("Column 'age' has a cell that is not a number")
    assert not any(map(str.isdigit, str(fault))) and "Smith" not in str(fault)


@pytest.mark.parametrize("footer", ["Total,1176.75,,2,", "Mean,392,,1,", "Source: the ward,,,,"])
def test_a_footer_is_refused_until_it_is_declared(site, footer, blocks):
    table = f"{CLEAN}{footer}\n"
    assert "`footer_rows`" in str(site.fault(table))
    assert site.train(table, "footer_rows = 1") == ROWS


def test_totals_without_a_label_and_subtotals_are_refused(site):
    rows = [f"{i},{i},{2 * i}" for i in range(1, 9)]
    table = "\n".join(["id,x,y", *rows, ",36,72"])
    assert "totals" in str(site.fault(table, study=linear()))
    assert len(site.train(table, "footer_rows = 0", linear())) == 9
    table = "\n".join(["id,x,y", *rows[:2], "Subtotal,3,6", *rows[2:]])
    assert "line 4" in site.fault(table, study=linear()).detail


def test_total_can_be_a_level(site):
    table = "x,y\ntotal,1\npartial,2\ntotal,4\n"
    assert site.train(table, study=linear('["partial", "total"]')) == [(1, 1), (0, 2), (1, 4)]


def test_a_needed_column_twice_is_refused(site):
    assert "more than once" in str(site.fault(CLEAN.replace("note", "age")))
    assert "more than once" in str(site.fault(CLEAN, 'rename = { note = "age" }'))
    assert site.train(CLEAN.replace("note", "AGE")) == ROWS


def test_a_missing_column_does_not_show_the_header(site):
    fault = site.fault(CLEAN.replace("age", "agee"))
    assert "agee" in fault.detail and "agee" not in str(fault)


def test_a_file_without_a_header_or_rows(site):
    assert "61.5" not in str(site.fault(BODY))
    assert "empty" in str(site.fault(""))
    assert site.train(HEADER) == []
    assert "cannot be opened" in str(site.fault(None, name="absent.csv"))


def test_one_column_of_prose_needs_no_study_to_be_read(site):
    table = 'text\nsee you\nlate; sorry\n"yes, soon"\non my way\nhome | work\nok then\n'
    assert inspect_table(site.config(table), "t") == (["text"], 6)


def test_header_row_and_separator_can_be_stated(site):
    table = "0:1:2:3:4\n" + CLEAN.replace(",", ":")
    assert site.train(table, 'separator = ":"\nheader_row = 2') == ROWS


@pytest.mark.parametrize(
    ("table", "keys", "expected"),
    [
        ('x,y\n"1,234",1\n5,2\n', 'thousands = ","', 1234),
        ("x;y\n1,234;1\n5;2\n", 'decimal = ","', 1.234),
        ("x;y\n1.234;1\n5;2\n", 'decimal = "."', 1.234),
        ("x;y\n1.000;1,5\n5;2\n", 'thousands = "."', 1000),
        ("x\ty\n1.000\t1,5\n5\t2\n", 'thousands = "."', 1000),
        ("x;y\n1.234;1\n5,5;2\n", 'thousands = "."', 1234),
    ],
)
def test_a_number_with_two_readings_needs_a_key(site, table, keys, expected):
    assert "`decimal`" in str(site.fault(table, study=linear()))
    assert site.train(table, keys, linear())[0][0] == expected


def test_other_numbers_settle_the_decimal_mark(site):
    assert site.train("x;y\n1,234;1,5\n", study=linear()) == [(1.234, 1.5)]
    assert site.train("x;y\n1.234;0.5\n", study=linear()) == [(1.234, 0.5)]
    assert site.train('x,y\n"1,234",1\n"1,234,567",2\n', study=linear())[0] == (1234, 1)


def test_the_first_rows_do_not_decide_for_a_later_one(site):
    table = "x;y\n" + "1,5;1\n" * 100
    assert "line 102" in site.fault(table + "1.000;1\n", study=linear()).detail
    table = table.replace(",", ".")
    assert site.train(table + "2,25;1\n", study=linear())[-2:] == [(1.5, 1), (2.25, 1)]


def test_text_beside_decimal_commas_is_unchanged(site):
    study = linear('["a.b", "a,b"]')
    assert site.train("x;y\na,b;1,5\na.b;.\na.b;2\n", 'missing = ["."]', study) == [
        (1, 1.5),
        (0, 2),
    ]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(
        st.tuples(
            st.floats(allow_nan=False, allow_infinity=False), st.text(',;"\n\t ab', max_size=6)
        ),
        min_size=1,
        max_size=8,
    ),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    separator=st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_is_read_back(site, blocks, rows, quoting, separator):
    text = io.StringIO()
    writer = csv.writer(text, quoting=quoting, delimiter=separator)
    writer.writerows([("x", "note", "y"), *((x, note, 0.5) for x, note in rows)])
    assert site.train(text.getvalue(), study=linear()) == [(x, 0.5) for x, _ in rows]
