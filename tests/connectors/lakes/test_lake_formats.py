"""Tables that other programs made or share, against the specifications of Delta and Iceberg."""

import datetime as dt
import json
import math
import uuid
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.types import LongType

import cascade_dagster as cd

slow = pytest.mark.slow


@pytest.fixture
def write(run):
    return lambda target, rows, mode, **options: run(target.sink(cd.from_table(rows), mode, **options), workers=0)


@pytest.fixture
def read(run):
    return lambda pipe: by_id(run(pipe, workers=0).table("out"))


def by_id(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def added_files(delta):
    lines = (line for log in Path(delta.path).glob("_delta_log/*.json") for line in log.read_text().splitlines())
    return list(filter(None, (json.loads(line).get("add") for line in lines)))


def test_added_files_are_read_by_the_name_mapping_at_any_depth(read, iceberg, tmp_path):
    point = pa.struct({"x": pa.int32(), "y": pa.string()})
    schema = pa.schema({"id": pa.int64(), "one": point, "many": pa.list_(point), "named": pa.map_(pa.string(), point)})
    value = {"x": 1, "y": "a"}
    rows = [{"id": 1, "one": value, "many": [value, None], "named": [("k", value), ("l", None)]}, {"id": 2}]
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "old.parquet")
    iceberg.catalog.create_table("shop.t", schema).add_files([f"file://{tmp_path}/old.parquet"])
    assert read(iceberg.read()) == pq.read_table(tmp_path / "old.parquet").to_pylist()
    with iceberg.table.update_schema() as update:
        for parent in (("one",), ("many", "element"), ("named", "value")):
            update.rename_column((*parent, "x"), "east").update_column((*parent, "x"), LongType())
            update.delete_column((*parent, "y"))
            update.add_column((parent[0], "z"), LongType())
    value = {"east": 1, "z": None}
    first = {"id": 1, "one": value, "many": [value, None], "named": [("k", value), ("l", None)]}
    assert read(iceberg.read()) == [first, {"id": 2, "one": None, "many": None, "named": None}]


def test_a_pandas_index_in_a_tables_file_is_a_column_like_any_other(read, iceberg, tmp_path):
    pd.DataFrame({"id": [1, 2]}, index=[7, 3]).to_parquet(tmp_path / "old.parquet", index=True)
    table = iceberg.catalog.create_table("shop.t", pq.read_schema(tmp_path / "old.parquet"))
    table.add_files([f"file://{tmp_path}/old.parquet"])
    assert read(iceberg.read()) == [{"id": 1, "__index_level_0__": 7}, {"id": 2, "__index_level_0__": 3}]


def test_the_latest_snapshot_has_its_own_columns_only_when_it_is_asked_for(read, iceberg):
    iceberg.append(pa.table({"id": [1], "score": [5]}))
    iceberg.table.update_schema().rename_column("score", "points").commit()
    snapshot_id = iceberg.table.current_snapshot().snapshot_id
    assert read(cd.read_iceberg("shop.t", iceberg.properties, snapshot_id=snapshot_id)) == [{"id": 1, "score": 5}]
    assert read(iceberg.read()) == [{"id": 1, "points": 5}]


@pytest.mark.parametrize("mode", ["append", pytest.param("merge", marks=slow)])
def test_structs_gain_fields_and_keep_their_constraints(write, read, lake, mode):
    address = pa.struct([pa.field("city", pa.string(), nullable=False)])
    schema = pa.schema({"id": pa.int64(), "home": address, "past": pa.list_(address)})
    lake.append(pa.Table.from_pylist([{"id": 1, "home": {"city": "Oslo"}, "past": [{"city": "Bern"}]}], schema))
    options = {"on": "id"} if mode == "merge" else {}
    new = {"id": 2, "home": {"zip": 7, "city": "Rome"}, "past": [{"city": "Lima", "since": dt.datetime(2020, 1, 1)}]}
    with pytest.raises(cd.CascadeError, match="home"):
        write(lake, pl.DataFrame([new]), mode, **options)
    write(lake, pl.DataFrame([new]), mode, evolve=True, **options)
    old = {"id": 1, "home": {"city": "Oslo", "zip": None}, "past": [{"city": "Bern", "since": None}]}
    assert read(lake.read()) == by_id(lake.rows()) == [old, new]
    with pytest.raises(cd.CascadeError, match="no null in field 'city'"):
        write(lake, pl.DataFrame([new | {"home": {"zip": 8}}]), mode, evolve=True, **options)


def test_delta_column_mapping_inside_a_map_and_for_a_partition(read, tmp_path):
    def field(number, name, kind):
        notes = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"c{number}"}
        return {"name": name, "type": kind, "nullable": True, "metadata": notes}

    counts = {"type": "struct", "fields": [field(4, "sold", "long"), field(5, "new", "string")]}
    stock = {"type": "map", "keyType": "string", "valueType": counts, "valueContainsNull": True}
    schema = {
        "type": "struct",
        "fields": [field(1, "id", "long"), field(2, "shop", "string"), field(3, "stock", stock)],
    }
    stored = pa.map_(pa.string(), pa.struct({"dropped": pa.bool_(), "c4": pa.int64()}))
    maps = pa.array([[("pen", {"dropped": True, "c4": 3})], [], None], stored)
    (tmp_path / "t/_delta_log").mkdir(parents=True)
    pq.write_table(pa.table({"c1": [1, 2, 3], "c2": ["stale"] * 3, "c3": maps}), file := tmp_path / "t/a.parquet")
    metadata = {"id": "t", "format": {"provider": "parquet", "options": {}}, "schemaString": json.dumps(schema)}
    metadata |= {"partitionColumns": ["shop"], "configuration": {"delta.columnMapping.mode": "name"}}
    added = {"path": file.name, "size": file.stat().st_size, "modificationTime": 0, "dataChange": True}
    actions = [
        {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}},
        {"metaData": metadata},
        {"add": added | {"partitionValues": {"c2": "north"}}},
    ]
    (tmp_path / f"t/_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)))
    rows = read(cd.read_delta(tmp_path / "t").filter(pl.col("shop") == "north"))
    assert [row["stock"] for row in rows] == [[("pen", {"sold": 3, "new": None})], [], None]
    assert {row["shop"] for row in rows} == {"north"}


def test_delta_partitions_by_a_zoned_time_in_folders_that_are_not_hidden(write, read, delta):
    moment = dt.datetime(2025, 3, 30, 1, 30, 0, 7, dt.UTC)
    times = pl.Series([moment]).dt.convert_time_zone("Asia/Tokyo")
    for id in (1, 2):
        write(delta, pl.DataFrame({"id": [id], "été": times}), "replace_partitions", partition_by="été")
    assert {file["partitionValues"]["été"] for file in added_files(delta)} == {"2025-03-30T01:30:00.000007Z"}
    assert read(delta.read()) == by_id(delta.rows()) == [{"id": 2, "été": moment}]
    assert not any(file["path"].startswith(("_", ".")) for file in added_files(delta))


@pytest.mark.parametrize("day", [3_000_000, 2**31 - 1])
def test_a_partition_after_the_year_9999_is_refused(write, delta, day):
    rows = pa.table({"id": [1], "day": pa.array([day], pa.date32())})
    with pytest.raises(cd.CascadeError, match="'day' has a value outside the years 1 to 9999"):
        write(delta, rows, "replace", partition_by="day")


def test_a_missing_data_file_is_named_as_such(read, lake):
    lake.append(pa.table({"id": [1]}))
    (uri,) = lake.files()
    Path(uri.removeprefix("file://")).unlink()
    with pytest.raises(cd.CascadeError, match=r"the table lists the data file \S+parquet, which is missing"):
        read(lake.read())


IDENTITY, BUCKET, TRUNCATE = (
    transforms.IdentityTransform(),
    transforms.BucketTransform(99),
    transforms.TruncateTransform(2),
)
BY_TIME = [transforms.YearTransform(), transforms.MonthTransform(), transforms.DayTransform()]
BEFORE_1970 = dt.datetime(1969, 12, 31, 23, 59, 59, 999_999)
PARTITIONED = {
    "uuid": (pa.uuid(), uuid.UUID(int=2**127 + 1).bytes, [IDENTITY, BUCKET]),
    "time": (pa.time64("us"), dt.time(1, 2, 3, 4), [IDENTITY, BUCKET]),
    "binary": (pa.binary(), b"\xffbc", [IDENTITY, BUCKET, TRUNCATE]),
    "fixed": (pa.binary(3), b"\xffbc", [IDENTITY, BUCKET]),
    "text": (pa.string(), "é😀z", [IDENTITY, BUCKET, TRUNCATE, transforms.VoidTransform()]),
    "int": (pa.int32(), -3, [IDENTITY, BUCKET, TRUNCATE]),
    "long": (pa.int64(), -(2**40) - 1, [IDENTITY, BUCKET, TRUNCATE]),
    "decimal": (pa.decimal128(9, 2), Decimal("-1.29"), [IDENTITY, BUCKET, TRUNCATE]),
    "nan": (pa.float64(), math.nan, [IDENTITY]),
    "bool": (pa.bool_(), False, [IDENTITY]),
    "date": (pa.date32(), BEFORE_1970.date(), [IDENTITY, BUCKET, *BY_TIME]),
    "local": (pa.timestamp("us"), BEFORE_1970, [IDENTITY, BUCKET, *BY_TIME, transforms.HourTransform()]),
    "zoned": (pa.timestamp("us", "UTC"), BEFORE_1970, [IDENTITY, BUCKET, *BY_TIME, transforms.HourTransform()]),
}


@pytest.mark.parametrize("name", [name if name == "uuid" else pytest.param(name, marks=slow) for name in PARTITIONED])
def test_iceberg_replaces_the_partitions_of_every_transform(write, read, iceberg, name):
    kind, value, chosen = PARTITIONED[name]
    columns = {f"v{number}": pa.array([value, None], kind) for number in range(len(chosen))}
    table = iceberg.catalog.create_table("shop.t", pa.table({"id": [0, 0], **columns}).schema)
    with table.update_spec() as spec:
        for column, transform in zip(columns, chosen, strict=True):
            spec.add_field(column, transform, f"{column}_part")
    write(iceberg, pa.table({"id": [1, 2], **columns}), "replace_partitions")
    write(iceberg, pa.table({"id": [3, 4], **columns}).slice(0, 1), "replace_partitions")
    assert [(row["id"], row["v0"] is None) for row in read(iceberg.read())] == [(2, True), (3, False)]

    source_type = table.schema().find_type("v0")
    stored = pl.Series(columns["v0"]).to_physical()[0] if pa.types.is_temporal(kind) else value
    stored = stored // 1000 if name == "time" else uuid.UUID(bytes=stored) if name == "uuid" else stored
    wanted = [[transform.transform(source_type)(given) for transform in chosen] for given in (stored, None)]
    partitions = (task.file.partition for task in iceberg.table.scan().plan_files())
    recorded = [[partition[place] for place in range(len(chosen))] for partition in partitions]
    assert sorted(map(repr, recorded)) == sorted(map(repr, wanted))


@pytest.mark.parametrize("isolation", ["snapshot", pytest.param("serializable", marks=slow)])
def test_an_iceberg_merge_is_not_put_on_top_of_a_commit_that_it_never_saw(write, iceberg, monkeypatch, isolation):
    rows = pa.table({"id": [1]})
    iceberg.catalog.create_table("shop.t", rows.schema, properties={"write.delete.isolation-level": isolation})
    iceberg.append(rows)
    commit = SqlCatalog.commit_table

    def after_a_rival(*arguments):
        monkeypatch.setattr(SqlCatalog, "commit_table", commit)
        iceberg.append(pa.table({"id": [2]}))
        return commit(*arguments)

    monkeypatch.setattr(SqlCatalog, "commit_table", after_a_rival)
    with pytest.raises(cd.CascadeError, match="another writer"):
        write(iceberg, {"id": [1, 2]}, "merge", on="id")
    assert by_id(iceberg.rows()) == [{"id": 1}, {"id": 2}]
