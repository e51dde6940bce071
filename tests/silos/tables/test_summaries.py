import csv
import io

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from table_sites import linear

X = [61, 48, 75, 52, 69, 57, 80, 44, 63]  # mean 61, SD 12.1, median 61
Y = [2.5, 1.5, 4.0, 3.5, 2.0, 5.5, 1.0, 3.0, 4.5]  # mean 3.06, SD 1.47, median 3
NAMES = ["Ann", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ida"]
ROWS = "".join(f"{i + 1},{NAMES[i]},{X[i]},{Y[i]}\n" for i in range(9))
TABLE = "id,name,x,y\n" + ROWS
BY_NAME = "".join(line.partition(",")[2] for line in TABLE.splitlines(keepends=True))
BARE = "".join(line.partition(",")[2] for line in BY_NAME.splitlines(keepends=True))

FOOTERS = {
    "a block": TABLE + "\nMean,,61,3.06\nSD,,12.1,1.47\nMin,,44,1\nMax,,80,5.5\n",
    "no gap": TABLE + "N,,9,9\nMedian,,61,3\nQ1,,52,2\nQ3,,69,4\nRange,,36,4.5\n",
    "one row": TABLE + "Std. Dev.,,12.1,1.47\n",
    "labels in an unused column": TABLE + ",Min,44,1\n,Max,80,5.5\n",
    "another language": TABLE + "\nKeskiarvo,,61,3.06\nHajonta,,12.1,1.47\n",
    "no label": TABLE + ",,61,3.06\n",
    "a note below": TABLE + ",Median,61,3\nChecked,,,\n",
    "under names": BY_NAME + "Min,44,1\nMax,80,5.5\n",
    "one row under names": BY_NAME + "SD,12.1,1.47\n",
    "overall": BY_NAME + "Overall,61,3\n",
    "a count": BY_NAME + "No. of patients,9,9\n",
    "a count of missing values": TABLE + "Missing,,0,0\n",
    "no label under a gap": BARE + "\n61,3.06\n12.1,1.47\n",
    "no label and no gap": BARE + "61,3.0555555556\n",
}


@pytest.fixture(params=["t.csv", "t.xlsx"])
def saved(request, site):
    """Saves CSV text in each format, and gives the file's name."""

    def save(text):
        if request.param == "t.csv":
            (site.folder / "t.csv").write_text(text)
        else:
            with xlsxwriter.Workbook(site.folder / "t.xlsx", {"strings_to_numbers": True}) as book:
                sheet = book.add_worksheet()
                for number, row in enumerate(csv.reader(io.StringIO(text))):
                    sheet.write_row(number, 0, row)
        return request.param

    return save


@pytest.mark.parametrize("form", FOOTERS)
def test_statistics_under_the_rows_are_refused_until_declared(site, saved, form):
    name = saved(FOOTERS[form])
    assert "`footer_rows`" in str(site.fault(None, "", linear(), name))
    keys = f"footer_rows = {len(list(filter(None, FOOTERS[form].splitlines()))) - 10}"
    assert site.train(None, keys, linear(), name) == list(zip(X, Y, strict=True))


@pytest.mark.parametrize(
    "row", ["A Average,61,2.7", "A Total,305,13.5", "Subtotal,305,13.5", "A Count,5,5", ",305,13.5"]
)
def test_a_subtotal_in_the_middle_is_refused(site, saved, row):
    lines = [f"{'AB'[i > 4]},{X[i]},{Y[i]}\n" for i in range(9)]
    name = saved("".join(["arm,x,y\n", *lines[:5], f"{row}\n", *lines[5:]]))
    assert " 7: " in site.fault(None, "", linear(), name).detail


def test_a_footer_that_has_grown_is_refused(site, saved):
    assert "totals" in str(site.fault(None, "footer_rows = 2", linear(), saved(FOOTERS["a block"])))


def test_statistics_above_the_rows_are_refused(site, saved):
    name = saved("id,name,x,y\nMedian,,61,3\n" + ROWS)
    assert "2: 'Median'" in site.fault(None, "", linear(), name).detail


@pytest.mark.parametrize(
    "table",
    [
        BY_NAME + "Max,50,2\n",
        BY_NAME.replace("Di,", "Total hip,").replace("Flo,", "Subtotal,") + "Min Li,44,2\n",
        BARE + "61,3\n",
        TABLE + "10,Max,50,2\n",
        TABLE + "\n10,Jo,50,2\n",
        TABLE + ",Jo,50,2\n",
        TABLE + "NA,Jo,61,3\n",
        "id,name,x,y\n" + "".join(f"P{16 + i},Jo,{i % 7},{i % 4}\n" for i in range(10)),
    ],
)
def test_a_last_patient_who_is_a_little_like_a_summary(site, saved, table):
    assert len(site.train(None, "", linear(), saved(table))) == 10


def test_ordinary_tables_are_not_taken_for_summaries(site):
    rng = np.random.default_rng(0)
    for _ in range(60):
        n = rng.integers(8, 40)
        frame = pl.DataFrame(
            {
                "weight": np.where(rng.random(n) < 0.1, np.nan, rng.integers(50, 99, n)),
                "response": rng.choice(["CR", "PR", "SD", "PD"], n),
                "smoker": rng.choice(["Y", "N"], n),
                "x": rng.integers(0, 20, n),
                "y": rng.normal(size=n).round(1),
            }
        )
        assert len(site.train(frame.fill_nan(None), "", linear())) == n


@pytest.mark.parametrize("units", [",,years,mmol/L", ",,(kg),", "Number,Name,Age,Serum level"])
def test_a_row_of_units_is_named(site, saved, units):
    name = saved(f"id,name,x,y\n{units}\n{ROWS}")
    fault = site.fault(None, 'unit = "id"', linear(), name)
    assert "row of units" in str(fault) and " 2: " in fault.detail


def test_units_over_unused_columns_are_not_a_patient(site, saved):
    name = saved("kg,x,y\n[kg],,\n70,1,2\n80,2,1\n")
    assert "row of units" in str(site.fault(None, "", linear(), name))
