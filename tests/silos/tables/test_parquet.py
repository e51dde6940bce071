import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_sites import linear


def write(file, **columns):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), file)


def test_partitions_are_text(site):
    for y, code in enumerate(["250.1", "250.10", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"]):
        write(site.folder / f"t/x={code}/0.parquet", y=[y])
    study = linear('["250.1", "250.10", "a/b"]')
    assert site.train(None, "", study, "t") == [(0, 0), (1, 1), (2, 2)]


def test_a_partition_may_be_a_number(site):
    write(site.folder / "t/x=1.250/0.parquet", y=[1])
    assert site.train(None, 'decimal = ","', linear(), "t") == [(1.25, 1)]


@pytest.mark.parametrize("name", ["x=65/t", "x=65"])
def test_folders_above_the_parts_are_not_columns(site, name):
    write(site.folder / name / "0.parquet", x=[40], y=[1])
    assert site.train(None, "", linear(), name) == [(40, 1)]
    write(site.folder / name / "0.parquet", y=[1])
    assert "'x' is not in the table" in str(site.fault(None, "", linear(), name))


def test_parts_may_differ_in_unused_columns_and_in_types(site):
    write(site.folder / "t/0.parquet", x=[None], y=[0])
    write(site.folder / "t/1.parquet", note=["a"], x=[1], y=[1])
    write(site.folder / "t/2.parquet", y=[2], x=[2.5], note=[7])
    assert site.train(None, "", linear(), "t") == [(1, 1), (2.5, 2)]


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([1], pa.timestamp("us", "+05:30")),
        pa.array([2**63 - 1], pa.timestamp("us")),
        pa.array([{"a": 1}], pa.struct([("a", pa.timestamp("us", "+05:30"))])),
        pa.array([Decimal(1)], pa.decimal256(50, 2)),
        pa.array([b"\xff"]),
    ],
)
def test_an_unused_column_is_not_read(site, cells):
    write(site.folder / "t.parquet", other=cells, x=[3], y=[1])
    assert site.train(None, "", linear(), "t.parquet") == [(3, 1)]


def test_a_time_with_an_offset_and_a_wide_decimal_can_be_used(site):
    y = pa.array([Decimal("1.250")], pa.decimal256(50, 3))
    write(site.folder / "t.parquet", at=pa.array([1], pa.timestamp("s", "+05:30")), x=[3], y=y)
    assert site.train(None, 'unit = "at"', linear(), "t.parquet") == [(3, 1.25)]


@pytest.mark.parametrize("kind", [pa.uuid(), pa.binary(16), pa.binary()])
def test_a_uuid_is_the_unit_that_its_text_is(site, kind):
    units = [uuid.uuid5(uuid.NAMESPACE_OID, str(row // 2)) for row in range(40)]
    columns, study = {"x": range(40), "y": [1, 2] * 20}, "holdout = 0.5\n" + linear()
    write(site.folder / "a.parquet", id=pa.array([unit.bytes for unit in units], kind), **columns)
    write(site.folder / "b.parquet", id=list(map(str, units)), **columns)
    a, b = (site.rows(None, 'unit = "id"', study, name) for name in ("a.parquet", "b.parquet"))
    assert a.test.height and a.test.equals(b.test)
