"""`partition_by` gives about one file for each value, and the right rows in each, however they are spread."""

from collections import Counter
from datetime import datetime
from pathlib import Path

import deltalake
import polars as pl
import pyarrow as pa
import pytest
from generators.random_flows import scaled_down
from kits.table_kit import Iceberg
from oracles.rows import bag, sql
from pyiceberg import transforms

import cascade_dagster as cd

ROW = pl.int_range(6000)
SPREADS = {
    "scattered": ROW % 7,
    "hot": pl.when(ROW % 10 > 0).then(0).otherwise(ROW % 7),
    "sorted in each file": pl.when(ROW >= 500).then(ROW // 1000),
}


@pytest.fixture(params=["fits", *(pytest.param(name, marks=pytest.mark.slow) for name in ("spills", "shuffles"))])
def sizes(request, monkeypatch):
    if request.param == "shuffles":
        monkeypatch.setattr("cascade_dagster.physical.builder._MIN_BYTES_FOR_SEVERAL_TASKS", 1)
        monkeypatch.setattr("cascade_dagster.physical.strategies.partitioned_writes._MAX_GATHERED_BYTES", 1)
    with scaled_down(hold=None if request.param == "fits" else 100_000):
        yield request.param


def add_file(tmp_path, number, key):
    (tmp_path / "in").mkdir(exist_ok=True)
    rows = pl.select(k=key, id=ROW + 6000 * number, text=pl.format("row {}", ROW))
    rows.write_parquet(tmp_path / f"in/{number}.parquet", row_group_size=1000)
    return cd.read_parquet(tmp_path / "in")


def files_by_folder(folder, suffix="parquet"):
    return Counter(path.parent.name for path in Path(folder).glob(f"k=*/*.{suffix}"))


@pytest.mark.parametrize(
    ("kind", "spread"), [("parquet", "sorted in each file"), ("csv", "hot"), ("ndjson", "scattered"), ("delta", "hot")]
)
def test_each_value_gets_one_file(run, tmp_path, sizes, kind, spread):
    for number in range(3):
        rows = add_file(tmp_path, number, SPREADS[spread])
    result = run(getattr(rows, f"write_{kind}")(tmp_path / "out", partition_by="k"), workers=2)

    suffix = {"delta": "parquet", "ndjson": "jsonl"}.get(kind, kind)
    assert set(files_by_folder(tmp_path / "out", suffix).values()) == {1}
    stored = sql(f"select try_cast(k as int), id, text from '{tmp_path}/out/*/*.{suffix}'")
    assert bag(stored) == bag(sql(f"from '{tmp_path}/in/*.parquet'"))
    assert bool(result.metrics.spill_rows) == (sizes != "fits")
    assert bool(result.metrics.shuffle_bytes) == (sizes == "shuffles")


def test_the_plan_foresees_how_the_rows_meet(engine, tmp_path, sizes):
    flow = cd.Flow("f", {"out": add_file(tmp_path, 0, SPREADS["hot"]).write_parquet(partition_by="k")})
    assert ("1 op, 1 shuffle" in str(engine(workers=2).plan(flow))) == (sizes == "shuffles")


def test_a_sort_holds_within_each_folder_even_without_its_column(run, tmp_path, sizes):
    rows = add_file(tmp_path, 0, SPREADS["hot"]).with_columns(rank=-pl.col("id")).sort("rank").drop("rank")
    run(rows.write_parquet(tmp_path / "out", partition_by="k"), workers=2, partitions=3)
    files = list((tmp_path / "out").glob("*/*.parquet"))
    assert len(files) == 7 and all(pl.read_parquet(file)["id"].is_sorted(descending=True) for file in files)


def test_a_huge_value_is_shared_among_tasks(run, tmp_path, monkeypatch):
    monkeypatch.setattr("cascade_dagster.physical.builder._MIN_BYTES_FOR_SEVERAL_TASKS", 1)
    monkeypatch.setattr("cascade_dagster.physical.strategies.partitioned_writes._MAX_GATHERED_BYTES", 1)
    monkeypatch.setattr("cascade_dagster.physical.strategies.partitioned_writes.MAX_FILE_BYTES", 100_000)
    with scaled_down(hold=100_000):
        result = run(add_file(tmp_path, 0, pl.lit(1)).write_parquet(tmp_path / "out", partition_by="k"), workers=2)
    assert 2 <= files_by_folder(tmp_path / "out")["k=1"] <= 4
    assert result.table("out")["id"].to_pylist() == list(range(6000))


def test_buckets_and_a_lakes_transforms_get_one_file_each(run, tmp_path, sizes):
    rows = add_file(tmp_path, 0, SPREADS["scattered"])
    result = run(rows.write_parquet(tmp_path / "out", partition_by="k", bucket_by=("id", 3)), workers=2)
    assert set(files_by_folder(tmp_path / "out").values()) == {3} and result.table("out").num_rows == 6000

    lake = Iceberg(tmp_path)
    lake.catalog.create_namespace("shop")
    schema = pa.schema({"id": pa.int64(), "at": pa.timestamp("us")})
    with lake.catalog.create_table("shop.t", schema).update_spec() as spec:
        spec.add_field("at", transforms.DayTransform())
    timed = rows.select("id", at=datetime(2025, 1, 1) + pl.duration(days="k", seconds="id"))
    run(lake.sink(timed, "append"), workers=2)
    assert len(list(lake.table.scan().plan_files())) == 7
    assert lake.table.scan(row_filter="at >= '2025-01-07T00:00:00'").to_arrow().num_rows == 857


def test_the_statistics_of_a_streamed_file_cover_all_its_rows(run, tmp_path):
    rows = add_file(tmp_path, 0, pl.lit(1)).with_columns(
        late=pl.when(pl.col("id") > 4000).then(-pl.col("id")),
        real=pl.when(pl.col("id") == 3000).then(float("nan")).otherwise(pl.col("id")),
    )
    with scaled_down(hold=50_000):
        assert run(rows.write_delta(tmp_path / "out", partition_by="k")).metrics.spill_rows
    (file,) = pa.table(deltalake.DeltaTable(tmp_path / "out").get_add_actions(flatten=True)).to_pylist()
    assert (file["num_records"], file["min.id"], file["max.id"], file["max.text"]) == (6000, 0, 5999, "row 999")
    assert (file["min.late"], file["max.late"], file["null_count.late"]) == (-5999, -4001, 4001)
    assert file.get("max.real") is None


@pytest.mark.parametrize("kind", ["parquet", "delta"])
def test_a_new_day_adds_a_file_for_each_value_and_rewrites_nothing(run, tmp_path, sizes, kind):
    for number in range(3):
        sink = getattr(add_file(tmp_path, number, SPREADS["scattered"]), f"write_{kind}")
    run(sink(tmp_path / "out", partition_by="k"), workers=2)
    before = set((tmp_path / "out").glob("*/*.parquet"))
    add_file(tmp_path, 3, SPREADS["scattered"])
    result = run(sink(tmp_path / "out", partition_by="k"), workers=2)
    after = set((tmp_path / "out").glob("*/*.parquet"))
    assert result.metrics.source_rows == 6000 and before < after and len(after) == 14
    assert bag(result.table("out").select(["k", "id", "text"])) == bag(sql(f"from '{tmp_path}/in/*.parquet'"))


def test_a_corrected_day_rewrites_only_its_own_partition(run, tmp_path, sizes):
    for day in range(5):
        rows = add_file(tmp_path, day, pl.lit(day, pl.Int64)).filter(pl.col("id") % 2 == 0)
    run(rows.write_parquet(tmp_path / "out", partition_by="k"), workers=2)
    add_file(tmp_path, 2, pl.lit(20, pl.Int64))
    result = run(rows.write_parquet(tmp_path / "out", partition_by="k"), workers=2)
    assert result.metrics.source_rows == 6000
    assert set(files_by_folder(tmp_path / "out")) == {"k=0", "k=1", "k=20", "k=3", "k=4"}
    assert bag(result.table("out").select(["k", "id", "text"])) == bag(
        sql(f"from '{tmp_path}/in/*.parquet' where id % 2 = 0")
    )
