import struct
from zipfile import ZipFile

import pytest
import xlsxwriter
import xlwt
from table_sites import linear


def xlsx(site, fill=lambda sheet, book: None, replace=()):
    """x, y and an unused column in C2:E5, changed by `fill`, and then in the XML."""
    file = site.folder / "t.xlsx"
    with xlsxwriter.Workbook(file) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([("x", "y", "other"), (55, 1, 7), (60, 2, 8), (65, 4, 9)], 1):
            sheet.write_row(row, 2, cells)
        fill(sheet, book)
    with ZipFile(file) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in replace:
        assert old in "".join(parts.values())
        parts = {name: part.replace(old, new) for name, part in parts.items()}
    zipped(file, parts)


def zipped(file, parts):
    with ZipFile(file, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)


def xs(site, keys="", name="t.xlsx", study=None):
    return [x for x, _ in site.train(None, keys, study or linear(), name)]


def fault(site, keys="", name="t.xlsx"):
    found = site.fault(None, keys, linear(), name)
    return f"{found} {found.detail}"


CALCULATED = (' fullCalcOnLoad="1"', "")


@pytest.mark.parametrize(
    "replace",
    [[], [CALCULATED, ("</f><v>0</v>", "</f><v />")], [CALCULATED, ("</f><v>0</v>", "</f>")]],
    ids=["XlsxWriter", "openpyxl", "no value"],
)
def test_a_formula_without_its_result_is_a_fault_where_it_is_used(site, replace):
    for cell in ("C4", "C6"):
        xlsx(site, lambda sheet, _, cell=cell: sheet.write_formula(cell, "=D4*30"), replace)
        assert "result is not stored" in fault(site) and f"cell {cell}" in fault(site)
    assert xs(site, "footer_rows = 1") == [55, 60, 65]
    xlsx(site, lambda sheet, _: sheet.write_formula("E4", "=D4*30"), replace)
    assert xs(site) == [55, 60, 65]


def test_an_array_formula_from_another_column(site):
    xlsx(site, lambda sheet, _: sheet.write_array_formula("B3:C3", "{=D3:E3}"))
    assert "cell C3" in fault(site)


def test_stored_results_are_read(site):
    xlsx(site, lambda sheet, _: sheet.write_formula("C4", "=D4*35", None, 70))
    assert xs(site) == [55, 70, 65]
    xlsx(site, lambda sheet, _: sheet.write_formula("C4", "=D4*0"), [CALCULATED])
    assert xs(site) == [55, 0, 65]
    empty = [CALCULATED, ("<v>blank</v>", "<v></v>")]
    xlsx(site, lambda sheet, _: sheet.write_formula("C4", '=""', None, "blank"), empty)
    assert xs(site) == [55, 65]


@pytest.mark.parametrize("error", ["#SPILL!", "#CALC!", "#BLOCKED!"])
def test_a_newer_error_matters_only_where_it_is_used(site, error):
    xlsx(
        site, lambda sheet, _: sheet.write_formula("E4", "=A:A", None, "#REF!"), [("#REF!", error)]
    )
    assert xs(site) == [55, 60, 65]
    xlsx(
        site, lambda sheet, _: sheet.write_formula("C4", "=A:A", None, "#REF!"), [("#REF!", error)]
    )
    assert f"row 4, column 'x': '{error}'" in fault(site)


@pytest.mark.parametrize("shown", ["yyyy-mm-dd", "[h]:mm", "0%"])
def test_an_unused_cell_may_be_out_of_range(site, shown):
    xlsx(site, lambda sheet, book: sheet.write("E4", 1e200, book.add_format({"num_format": shown})))
    assert xs(site) == [55, 60, 65]


def showing(shown, *values):
    return lambda sheet, book: sheet.write_column(
        "C3", values, book.add_format({"num_format": shown})
    )


@pytest.mark.parametrize("shown", [9, 10, "0.0%;[Red]-0.0%"])
def test_a_percentage_beside_plain_numbers_is_a_fault(site, shown):
    xlsx(site, showing(shown, 0.55))
    for keys in ("", "scale = { x = 100 }"):
        assert "percentage" in fault(site, keys) and "cell C3" in fault(site, keys)


def test_cells_that_do_not_state_their_place(site):
    replace = [(f' r="{column}3"', "") for column in "DE"]
    xlsx(
        site, lambda sheet, book: sheet.write("D3", 1, book.add_format({"num_format": 9})), replace
    )
    assert "cell D3" in fault(site)


def test_a_column_of_percentages_needs_a_scale_or_levels(site):
    xlsx(site, showing("0%", 0.25, 0.5, 0.07))
    assert "percentage" in fault(site)
    assert xs(site, "scale = { x = 100 }") == pytest.approx([25, 50, 7])
    assert xs(site, study=linear('["7%", "25%", "50%"]')) == [1, 2, 0]


@pytest.mark.parametrize("shown", ['0"%"', r"0\%", "0_%"])
def test_a_percent_sign_that_is_only_a_suffix(site, shown):
    xlsx(site, showing(shown, 55))
    assert xs(site) == [55, 60, 65]


def test_a_merged_cell_is_a_fault_where_it_is_used(site):
    xlsx(site, lambda sheet, _: sheet.merge_range("C4:C5", 60))
    assert "merged" in fault(site) and "cell C5" in fault(site)
    xlsx(site, lambda sheet, _: (sheet.merge_range("E4:E5", 8), sheet.merge_range("C1:E1", "Ward")))
    assert xs(site) == [55, 60, 65]


def test_excel_97(site):
    def save(style):
        book = xlwt.Workbook()
        sheet = book.add_sheet("Data")
        for row, (x, y) in enumerate([("x", "y"), (55, 1), (0.6, 2)], 1):
            sheet.write(row, 1, x, xlwt.easyxf(num_format_str=style if row == 3 else "0"))
            sheet.write(row, 2, y)
        book.save(site.folder / "t.xls")

    save("0.0")
    assert xs(site, name="t.xls") == [55, 0.6]
    save("0%")
    assert "percentage" in fault(site, name="t.xls") and "cell B4" in fault(site, name="t.xls")


def test_a_formula_that_xlwt_never_calculated_is_not_a_missing_value(site):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Data")
    for row, (x, y) in enumerate([("x", "y"), (55, 1), ("", 2), (xlwt.Formula("B2*2"), 3)]):
        sheet.write(row, 0, x)
        sheet.write(row, 1, y)
    book.save(site.folder / "t.xls")
    assert "not stored" in fault(site, name="t.xls") and "cell A4" in fault(site, name="t.xls")


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ('office:value-type="float" office:value="0.6"', None),
        ('office:value-type="percentage" office:value="0.6"', "percentage"),
        ('table:formula="of:=1+1"', "not stored"),
        ('office:value-type="string" office:string-value="" calcext:value-type="error"', "error"),
    ],
)
def test_opendocument(site, cell, cause):
    def row(*cells):
        cells = ['table:number-columns-repeated="2"', *cells]
        inner = "".join(f"<table:table-cell {cell}/>" for cell in cells)
        return f"<table:table-row>{inner}</table:table-row>"

    text = 'office:value-type="string" office:string-value="{}"'.format
    number = 'office:value-type="float" office:value="{}"'.format
    rows = row() + row(text("x"), text("y")) + row(number(55), number(1)) + row(cell, number(2))
    parts = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<body><table:table table:name="a">{rows}</table:table></body>',
    }
    zipped(site.folder / "t.ods", parts)
    if cause is None:
        assert xs(site, name="t.ods") == [55, 0.6]
    else:
        assert cause in fault(site, name="t.ods") and "cell C4" in fault(site, name="t.ods")


def test_excel_binary(site):
    def record(kind, fields=b""):
        return (
            bytes([kind] if kind < 128 else [kind & 127 | 128, kind >> 7])
            + bytes([len(fields)])
            + fields
        )

    def text(word):
        return struct.pack("<I", len(word)) + word.encode("utf-16-le")

    def save(number_format):
        cells = record(0, bytes(17))
        cells += b"".join(record(6, struct.pack("<II", at, 0) + text("xy"[at])) for at in (0, 1))
        for row, x in enumerate([55, 0.6], 1):
            cells += record(0, struct.pack("<I13x", row))
            cells += record(5, struct.pack("<IId", 0, row - 1, x))
            cells += record(5, struct.pack("<IId", 1, 0, row))
        size = record(148, struct.pack("<4I", 0, 2, 0, 1))
        styles = b"".join(record(47, struct.pack("<2xH12x", kind)) for kind in (0, number_format))
        sheet = record(156, bytes(8) + text("r") + text("Data"))
        link = '<Relationship Id="r" Target="worksheets/sheet1.bin"/>'
        parts = {
            "xl/workbook.bin": sheet + record(144) + record(132),
            "xl/_rels/workbook.bin.rels": f"<Relationships>{link}</Relationships>",
            "xl/styles.bin": record(617, struct.pack("<I", 2)) + styles,
            "xl/worksheets/sheet1.bin": size + record(145) + cells + record(146) + record(130),
        }
        zipped(site.folder / "t.xlsb", parts)

    save(2)
    assert xs(site, name="t.xlsb") == [55, 0.6]
    save(9)
    assert "percentage" in fault(site, name="t.xlsb") and "cell A3" in fault(site, name="t.xlsb")


def test_a_name_that_gives_another_format_is_named_as_the_cause(site):
    for table, cause in [("x\ty\n1\t2\n", "plain text"), ("<html><table>", "web page")]:
        for name in ("t.xls", "t.xlsx", "t.parquet"):
            assert cause in str(site.fault(table, "", linear(), name))
    assert "plain text" in str(site.fault("x\ty\n".encode("utf-16"), "", linear(), "t.xls"))
    xlsx(site)
    content = (site.folder / "t.xlsx").read_bytes()
    assert "workbook" in str(site.fault(content, "", linear(), "t.csv"))
    assert "damaged" in str(site.fault(content[:-99], "", linear(), "t.xlsx"))
