"""Delta, Iceberg, SQLite and merges, against those tables' own libraries."""

import datetime as dt
import json
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from decimal import Decimal
from pathlib import Path

import dagster as dg
import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kits import table_kit
from kits.dagster_kit import DAY, DAYS, QUIET, made, resources
from oracles.rows import bag, table
from oracles.table_laws import *  # noqa: F403
from pyiceberg import manifest, transforms
from pyiceberg.typedef import Record
from pyroaring import BitMap

import cascade_dagster as cd

TYPED = pl.DataFrame(
    {
        "small": pl.Series([1, None], dtype=pl.UInt8),
        "money": pl.Series([Decimal("-12345678901234567.89"), None], dtype=pl.Decimal(30, 2)),
        "cents": pl.Series([Decimal("0.10"), None], dtype=pl.Decimal(5, 2)),
        "day": [dt.date(1, 1, 1), None],
        "zoned": pl.Series([dt.datetime(2025, 3, 30, 1, 0, 0, 7), None]).dt.replace_time_zone("Europe/Berlin"),
        "local": pl.Series([dt.datetime(2025, 1, 1, 2), None], dtype=pl.Datetime("ns")),
        "a text": pl.Series(["é'", None], dtype=pl.Categorical),
        "bytes": [b"\0\xff", None],
        "flag": [True, None],
        "real": [0.1, float("inf")],
    }
)
NESTED = {"list": [[1, None], None], "struct": [{"a": ["x"]}, None]}


@pytest.fixture(params=["Parquet", "Delta", pytest.param("Iceberg", marks=pytest.mark.slow), "Sqlite"])
def target(request, tmp_path):
    return getattr(table_kit, request.param)(tmp_path)


@pytest.fixture
def sqlite(tmp_path):
    return table_kit.Sqlite(tmp_path)


def by_polars(lake):
    return (pl.scan_delta(lake.path) if hasattr(lake, "path") else pl.scan_iceberg(lake.table)).collect().to_arrow()


@pytest.mark.parametrize("rows", [TYPED, TYPED.hstack(pl.DataFrame(NESTED))], ids=["flat", "nested"])
def test_types_read_back_in_the_library_and_in_polars(run, lake, rows):
    run(lake.sink(cd.from_table(rows)))
    assert bag(lake.rows()) == bag(by_polars(lake)) == bag(run(lake.read())) == bag(rows.to_arrow())
    with pytest.raises(cd.CascadeError, match="no type for column 'wait'"):
        lake.sink(table(wait=[dt.timedelta(1)]))
    with pytest.raises(cd.CascadeError, match="'at'"):
        run(lake.sink(table(at=pl.Series([1], dtype=pl.Datetime("ns")))))
    run(lake.sink(table(small=["now text"], new=[dt.datetime(2025, 1, 1)])))
    assert lake.rows().to_pylist() == [{"small": "now text", "new": dt.datetime(2025, 1, 1)}]


def test_partitions_and_statistics_spare_files(run, lake):
    texts, days = ["a b/%c", "é=:+", None], [dt.date(2025, 1, day) for day in (1, 2, 3)]
    run(lake.sink(table(s=texts, day=days, k=[1, 2, 3]), partition_by=["s", "day"]))
    run(lake.sink(table(s=texts[:1], day=days[:1], k=[7]), "replace_partitions"))
    run(lake.sink(table(s=texts[1:2], day=days[1:2], k=[2]), "merge", on="k"))
    expected = list(zip(texts, days, [7, 2, 3], strict=True))
    assert bag(lake.rows()) == bag(by_polars(lake)) == bag(run(lake.read())) == bag(expected)
    for file in (Path(each.removeprefix("file://")) for each in lake.files() if "01-01" not in each):
        file.unlink()
    for test in (pl.col("k") > 5, pl.col("day").dt.day() == 1, pl.col("s") == texts[0]):
        assert bag(result := run(lake.read().filter(test))) == bag(expected[:1]) and result.metrics.skipped_rows == 2


@pytest.mark.parametrize("kind", ["Parquet", "Delta", "Iceberg"])
def test_a_merge_rewrites_only_the_files_with_its_keys(run, tmp_path, kind):
    target = getattr(table_kit, kind)(tmp_path)
    for start in (0, 100, 200, 300):
        run(target.sink(table(k=range(start, start + 100, 2), v=[0] * 50), "append"))
    before = target.files()
    run(target.sink(table(k=[2, 101, 999], v=[1, 1, 1]), "merge", on="k"))
    assert len(before - target.files()) == 1
    assert bag(target.rows()) == bag([(k, int(k in (2, 101, 999))) for k in (*range(0, 400, 2), 101, 999)])


@pytest.mark.parametrize("kind", ["Parquet", "Delta", "Iceberg"])
def test_a_merge_that_another_writer_overtakes_loses_nothing(run, tmp_path, kind):
    target = getattr(table_kit, kind)(tmp_path)
    run(target.sink(table(k=[1], v=[0])))
    meddling = table(k=[2], v=[1]).filter(lambda *_: bool(run(target.sink(table(k=[2], v=[0]), "append"))))
    with pytest.raises(cd.CascadeError, match="run again"):
        run(target.sink(meddling, "merge", on="k"), workers=0)
    assert bag(target.rows()) == bag([(1, 0), (2, 0)])


def test_appends_side_by_side_all_land(run, target):
    run(target.sink(table(k=[0])))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: run(target.sink(table(k=[k]), "append")), range(1, 5)))
    assert bag(target.rows()) == bag([(k,) for k in range(5)])


def test_only_a_tables_new_files_are_read(engine, lake, tmp_path):
    lake.append(pa.table({"k": [1, 2]}))
    flow = cd.Flow("f", {"out": lake.read().with_columns(pl.col("k") * 2).write_delta(tmp_path / "out")})
    assert [engine().run(flow).metrics.source_rows for _ in range(2)] == [2, 0]
    lake.append(pa.table({"k": [3]}))
    assert (result := engine().run(flow)).metrics.source_rows == 1 and bag(result) == bag([(2,), (4,), (6,)])
    assert deltalake.DeltaTable(tmp_path / "out").version() == 1


@pytest.mark.slow
def test_a_sensor_fires_on_a_new_version_and_the_page_names_it(lake, instance, materialize, tmp_path):
    lake.append(pa.table({"k": [1]}))
    assets = cd.flow_assets(cd.Flow("f", {"out": lake.read().write_delta(tmp_path / "out")}))
    sensor, cursor = cd.flow_sensor(assets, settle_seconds=0), [None]
    definitions = dg.Definitions([assets], sensors=[sensor], resources=resources(tmp_path / "storage"))

    def requests():
        tick = sensor.evaluate_tick(dg.build_sensor_context(instance, cursor[0], definitions=definitions))
        cursor[0] = tick.cursor
        return len(tick.run_requests)

    page = made(materialize(assets, run_config=QUIET))["out"]
    assert (page["dagster/table_name"], page["table_version"]) == (str(tmp_path / "out"), "0")
    assert requests() + requests() == 0
    lake.append(pa.table({"k": [2]}))
    assert requests() + requests() == 1


@pytest.mark.slow
def test_a_partition_of_a_compacted_delta_table(materialize, delta):
    def run(day, **options):
        sink = delta.sink(table(v=[1]).with_columns(day=cd.param("partition_key")), **options)
        materialize(
            cd.flow_assets(cd.Flow("f", {"out": sink}), partitions_def=DAYS), partition_key=day, run_config=QUIET
        )

    deltalake.write_deltalake(delta.path, pa.table({"v": [8, 9], "day": DAY[:2]}), partition_by="day")
    run(DAY[0])
    assert bag(delta.rows()) == bag([(1, DAY[0]), (9, DAY[1])])
    delta.path += "2"
    for day in DAY[:2]:
        run(day, mode="append")
    deltalake.DeltaTable(delta.path).optimize.compact()
    for mode, cause in (("append", "since been rewritten"), ("replace", "no known partition")):
        with pytest.raises(cd.CascadeError, match=cause):
            run(DAY[0], mode=mode)
    assert bag(delta.rows()) == bag([(1, DAY[0]), (1, DAY[1])])


def commit(delta, *actions):
    version = deltalake.DeltaTable(delta.path).version() + 1
    Path(f"{delta.path}/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def logged(delta, kind):
    lines = Path(f"{delta.path}/_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def delete_by_vector(delta, add, gone):
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(gone).serialize()
    Path(f"{delta.path}/v.bin").write_bytes(
        struct.pack(">BI", 1, len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    vector = {"storageType": "p", "pathOrInlineDv": f"file://{delta.path}/v.bin", "offset": 1}
    add = add | {"deletionVector": vector | {"sizeInBytes": len(bitmap), "cardinality": len(gone)}}
    commit(delta, {"remove": {"path": add["path"], "dataChange": True}}, {"add": add})


def test_delta_deletion_vectors(run, delta):
    rows, gone = pa.table({"k": range(100)}), [0, 13, 14, 99]
    options = {"configuration": {"delta.enableDeletionVectors": "true"}}
    deltalake.write_deltalake(
        delta.path, rows, writer_properties=deltalake.WriterProperties(max_row_group_size=11), **options
    )
    assert len(bag(run(delta.read().filter(pl.col("k") > 11)))) == 88
    delete_by_vector(delta, logged(delta, "add"), gone)
    assert bag(run(delta.read().filter(pl.col("k") > 11))) == bag([(k,) for k in range(12, 100) if k not in gone])
    assert bag(run(delta.read())) == bag(delta.rows()) and bag(run(cd.read_delta(delta.path, version=0))) == bag(rows)
    with pytest.raises(cd.CascadeError, match="deletionVectors"):
        run(delta.sink(table(k=[5]), "merge", on="k", delete=True))
    run(delta.sink(table(k=[5])))
    assert bag(delta.rows()) == bag([(5,)])


def test_a_replacement_undoes_another_writers_deletion_vector(run, delta, tmp_path):
    options = {"configuration": {"delta.enableDeletionVectors": "true"}}
    deltalake.write_deltalake(delta.path, pa.table({"k": [-1]}), **options)
    for day in range(4):
        pl.DataFrame({"k": range(day * 10, day * 10 + 10)}).write_parquet(tmp_path / f"in/{day}.parquet", mkdir=True)
        if day == 2:
            lines = Path(f"{delta.path}/_delta_log/{2:020}.json").read_text().splitlines()
            delete_by_vector(delta, next(action["add"] for action in map(json.loads, lines) if "add" in action), [3])
            assert delta.rows().num_rows == 19
        result = run(delta.sink(cd.read_parquet(tmp_path / "in")), workers=0)
        assert bag(delta.rows()) == bag([(k,) for k in range(day * 10 + 10)])
    assert result.metrics.source_rows == 10


def test_delta_column_mapping_and_sparks_times(run, delta):
    rows = pa.table({"p": ["a"], "x": [1], "s": [[{"q": 2}]], "at": pa.array([5], pa.timestamp("us", "UTC"))})
    deltalake.write_deltalake(delta.path, rows, partition_by="p", configuration={"delta.columnMapping.mode": "name"})
    (file,) = delta.files()
    pq.write_table(pq.ParquetFile(file).read(), file, use_deprecated_int96_timestamps=True, store_schema=False)
    metadata = logged(delta, "metaData")
    commit(
        delta,
        {"metaData": metadata | {"schemaString": metadata["schemaString"].replace('"x"', '"y"').replace('"q"', '"r"')}},
    )
    found = run(delta.read().filter(pl.col("y") == 1)).table("out").to_pylist()
    assert found == [{"p": "a", "y": 1, "s": [{"r": 2}], "at": rows["at"][0].as_py()}]
    with pytest.raises(cd.CascadeError, match="column mapping"):
        run(delta.sink(delta.read(), "append"))


def test_delta_constraints_are_honoured_or_refused(run, delta, tmp_path):
    deltalake.write_deltalake(delta.path, pa.table({"k": [1]}, pa.schema([pa.field("k", pa.int32(), False)])))
    for values, cause in (([None, 1], "allows no null"), ([2**40], "Int32 cannot hold")):
        with pytest.raises(cd.CascadeError, match=cause):
            run(delta.sink(table(k=values), "append"))
    deltalake.DeltaTable(delta.path).alter.add_constraint({"positive": "k > 0"})
    with pytest.raises(cd.CascadeError, match="check constraints"):
        run(delta.sink(table(k=[-1]), "append"))
    assert len(list(Path(delta.path).glob("*.parquet"))) == 1
    with pytest.raises(cd.CascadeError, match="holds other files"):
        run(table(k=[1]).write_delta(tmp_path))


def test_iceberg_evolution_and_hidden_partitions(run, iceberg):
    times = [dt.datetime(2025, 1, day) for day in (1, 2)]
    iceberg.append(pa.table({"k": pa.array([1, 2], pa.int32()), "a": [3, 4], "s": [{"q": 1, "z": 2}] * 2, "at": times}))
    iceberg.table.update_schema().rename_column("s.q", "r").delete_column("s.z").delete_column("a").commit()
    iceberg.table.update_schema().rename_column("k", "a").commit()
    iceberg.table.update_spec().add_field("at", transforms.DayTransform()).add_field(
        "a", transforms.BucketTransform(4)
    ).commit()
    for value in (7, 8):
        run(iceberg.sink(table(a=[2, 2**40], s=[{"r": value}] * 2, at=times), "merge", on="a", evolve=True))
    expected = [(1, (1,), times[0]), (2, (8,), times[0]), (2**40, (8,), times[1])]
    assert bag(iceberg.rows()) == bag(run(iceberg.read())) == bag(expected)
    assert bag(iceberg.table.scan("a == 2").to_arrow()) == bag(expected[1:2])


@pytest.mark.parametrize("content", ["POSITION_DELETES", "EQUALITY_DELETES"])
def test_iceberg_delete_files(run, iceberg, tmp_path, content, monkeypatch):
    iceberg.append(pa.table({"k": range(20)}))
    pq.write_table(pa.table({"file_path": [*iceberg.files()] * 2, "pos": [0, 9]}), path := tmp_path / "deletes.parquet")
    own = {"file_format": manifest.FileFormat.PARQUET, "partition": Record(), "record_count": 2, "spec_id": 0}
    deletes = manifest.DataFile.from_args(
        content=manifest.DataFileContent[content], file_path=str(path), file_size_in_bytes=path.stat().st_size, **own
    )
    with monkeypatch.context() as patch, iceberg.table.transaction() as transaction:
        patch.setattr(manifest.ManifestWriterV2, "content", lambda _: manifest.ManifestContent.DELETES)
        transaction.update_snapshot().fast_append().append_data_file(deletes).commit()
    if content == "EQUALITY_DELETES":
        with pytest.raises(cd.CascadeError, match="equality deletes"):
            run(iceberg.read())
        return
    assert bag(run(iceberg.read())) == bag(iceberg.rows()) == bag([(k,) for k in range(1, 20) if k != 9])
    run(iceberg.sink(table(k=[9, 10]), "merge", on="k"))
    assert bag(iceberg.rows()) == bag([(k,) for k in range(1, 20)])


def test_sqlite_types_and_names(run, sqlite):
    name, rows = 't"; drop table t; --', TYPED.rename({"flag": 'a"; --'}).with_columns(time=dt.time(1, 2, 3, 4))
    assert bag(run(cd.from_table(rows).write_database(name, uri=sqlite.uri))) == bag(rows.to_arrow())
    assert sqlite.query("select name from sqlite_master") == [(name,)]
    for column, cause in (([[1]], "no type for column 'x'"), ([float("nan")], "NaN")):
        with pytest.raises(cd.CascadeError, match=cause):
            run(sqlite.sink(table(x=column)))


def test_sqlite_values_of_any_type_in_any_row(run, sqlite):
    sqlite.run("create table t (k integer, late, price decimal(8, 2))")
    sqlite.run(
        "with recursive n(k) as (select 1 union all select k + 1 from n limit 20000) insert into t select k, null, 1.5 from n"
    )
    sqlite.run("update t set late = 'x', price = 2 where k = 20000")
    last = cd.read_database("select *, k / 2.0 as half from t;", uri=sqlite.uri).filter(pl.col("k") > 19998)
    assert bag(result := run(last)) == bag([(19999, None, Decimal("1.5"), 9999.5), (20000, "x", 2, 10000.0)])
    assert result.metrics.source_rows == 2
    for row in (1, 19000):
        sqlite.run(f"update t set k = rowid; update t set k = 'odd' where rowid = {row}")
        with pytest.raises(cd.CascadeError, match=r"declared as Int64|Type mismatch"):
            run(sqlite.read())


def test_sqlite_keeps_indexes_and_views_and_undoes_a_refused_write(run, sqlite):
    sqlite.run(
        "create table t (k integer, v text default 'd'); create unique index i on t (k); create view w as select k from t"
    )
    run(sqlite.sink(table(k=[1, 2])))
    with pytest.raises(cd.CascadeError, match="UNIQUE"):
        run(sqlite.sink(table(k=[3, 3])))
    assert sqlite.query("select * from w") == [(1,), (2,)] and sqlite.rows() == [(1, "d"), (2, "d")]
    with pytest.raises(cd.CascadeError, match="partition_by="):
        cd.Engine(Path(sqlite.path).parent / "s").run(
            cd.Flow("f", {"out": sqlite.sink(table(k=[3]))}), partition_key="a"
        )


@pytest.mark.parametrize(
    ("library", "ours", "extra", "pipe"),
    [
        ("deltalake", "lakes.delta", "delta", cd.read_delta("t")),
        ("pyiceberg", "lakes.iceberg", "iceberg", cd.read_iceberg("a.b")),
        ("adbc_driver_sqlite", "databases.sqlite", "sqlite", cd.read_database("t", "sqlite:///t")),
        ("adbc_driver_postgresql", "databases.postgres", "postgres", cd.read_database("t", "postgresql://127.0.0.1:1")),
        ("obstore", "", "azure", cd.read_parquet("az://a/b")),
    ],
)
def test_a_missing_extra_says_what_to_install(run, monkeypatch, library, ours, extra, pipe):
    monkeypatch.setitem(sys.modules, library, None)
    for module in [name for name in sys.modules if ours and name.startswith(f"cascade_dagster.connectors.{ours}")]:
        monkeypatch.delitem(sys.modules, module)
    with pytest.raises(cd.CascadeError, match=rf"install cascade_dagster\[{extra}\]"):
        run(pipe)


@pytest.mark.slow
def test_a_compaction_neither_loses_nor_hides_a_partitions_rows(engine, materialize, tmp_path):
    def compacted(path):
        deltalake.DeltaTable(path).optimize.z_order(["v"])

    by_region = table(region=["north"], v=[1]).write_delta(tmp_path / "a", "replace_partitions", partition_by="region")
    flow = cd.Flow("f", {"out": by_region})
    engine().run(flow, partition_key=DAY[0])
    compacted(tmp_path / "a")
    with pytest.raises(cd.CascadeError, match="no known partition"):
        engine().run(flow, partition_key=DAY[1])

    days = table(day=[dt.date(2024, 1, each) for each in (1, 2, 31)], v=[1, 2, 3])
    months = {"partitions_def": dg.MonthlyPartitionsDefinition("2024-01-01")}
    first = cd.flow_assets(cd.Flow("f", {"days": days.write_delta(tmp_path / "b", partition_by="day")}), **months)
    later = cd.flow_assets(cd.Flow("g", {"later": cd.from_asset("days")}), **months)
    for selection in ("days", "later", "days"):
        found = made(materialize(first, later, selection=[selection], partition_key="2024-01-01"))
        assert (
            found[selection]["dagster/partition_row_count"]
            == pa.table(deltalake.DeltaTable(tmp_path / "b").scan()).num_rows
            == 3
        )
        compacted(tmp_path / "b")


@pytest.mark.parametrize("spelling", ["2025-01-01T{}:00:00", "2025-01-01 {}:00:00.000000", "2025-01-01T{}:00Z"])
def test_sqlite_compares_times_however_they_are_spelled(engine, run, tmp_path, spelling):
    target, stored = table_kit.Sqlite(tmp_path), [spelling.format(hour) for hour in ("08", "23")]
    target.run(
        f"create table t (at timestamp{'tz' * ('Z' in spelling)}, v int); insert into t values ('{stored[0]}', 1), ('{stored[1]}', 1)"
    )
    run(target.sink(target.read().with_columns(v=2), "merge", on="at"))
    assert bag(target.rows()) == bag([(each, 2) for each in stored])
    late = target.sink(target.read().filter(pl.col("at").dt.hour() == 23).with_columns(v=3), partition_by="at")
    engine().run(cd.Flow("f", {"out": late}), partition_key="2025-01-01-23:00")
    assert bag(target.query("select v from t")) == bag([(2,), (3,)])
    target.run("insert into t values ('2025-01-01T10:00:00+05:30', 1)")
    with pytest.raises(cd.CascadeError):
        run(target.sink(table(at=[dt.datetime(2025, 1, 1)], v=[4]), "merge", on="at"))


@pytest.mark.parametrize(
    ("declared", "safe", "changed"),
    [("string", "7a", "007"), ("json", "12", "1.10"), ("numeric", Decimal("1.25"), Decimal("12345678901234567.89"))],
)
def test_sqlite_refuses_a_value_that_its_column_would_change(run, tmp_path, declared, safe, changed):
    (target := table_kit.Sqlite(tmp_path)).run(f"create table t (v {declared})")
    run(target.sink(table(v=[safe]), "append"))
    with pytest.raises(cd.CascadeError, match="would change a new value"):
        run(target.sink(table(v=[changed]), "append"))
    assert target.query("select cast(v as text) from t") == [(str(safe),)]


def test_an_append_never_takes_another_sinks_rows_for_its_own(engine, tmp_path):
    target = table_kit.Sqlite(tmp_path)

    def append(name, value):
        sink = target.sink(table(v=[value]), "append", beside=["a/out", "b/out"])
        engine().run(cd.Flow(name, {"out": sink}), partition_key="p")

    append("a", 1), append("b", 2), target.run("delete from t where v = 1")
    with pytest.raises(cd.CascadeError, match="cannot be told from the rest"):
        append("a", 1)
    assert target.rows() == [(2,)]


def test_iceberg_keeps_narrow_types_and_an_old_snapshots_columns(run, tmp_path):
    target, rows = table_kit.Iceberg(tmp_path), pl.DataFrame({"v": pl.Series([1], dtype=pl.Int8), "t": [dt.time(1, 2)]})
    for _ in range(2):
        run(target.sink(cd.from_table(rows)))
    old = target.table.current_snapshot().snapshot_id
    run(target.sink(table(v=["text"])))
    assert bag(run(cd.read_iceberg("shop.t", target.properties, snapshot_id=old))) == bag(rows.to_arrow())


def test_delta_removes_files_under_any_partition_value_or_refuses(run, tmp_path):
    target, values = table_kit.Delta(tmp_path), ["Zürich", "a b", "50%", "a+b:c", "x=y/z", "(~*')", None]
    deltalake.write_deltalake(target.path, pa.table({"c": values, "v": [0] * 7}), partition_by="c")
    for v in (1, 2):
        run(target.sink(table(c=values, v=[v] * 7), "merge", on="c"))
        assert bag(target.rows().select(["c", "v"])) == bag([(each, v) for each in values])


@pytest.mark.parametrize("uri", ["postgresql://me@server:hunter2@host/db", "postgresql://host/db?password=a hunter2"])
def test_a_uri_that_would_show_its_password_is_refused(uri):
    with pytest.raises(cd.CascadeError, match="percent-encoded") as error:
        cd.read_database("t", uri)
    assert "hunter2" not in str(error.value)


def rewritten(target):
    """By its own library, after which its files' names say nothing."""
    if isinstance(target, table_kit.Delta):
        deltalake.DeltaTable(target.path).optimize.z_order(["v"])
    elif isinstance(target, table_kit.Iceberg):
        target.table.overwrite(target.rows())


@pytest.mark.parametrize("kind", ["Delta", "Iceberg", "Sqlite"])
@pytest.mark.parametrize("name", ["region", "other"])
@pytest.mark.slow
def test_a_day_of_one_region_leaves_the_other_regions(materialize, tmp_path, kind, name):
    target, day = getattr(table_kit, kind)(tmp_path), cd.param("partition_start", pl.Date)
    both = dg.MultiPartitionsDefinition({"date": DAYS, "region": dg.StaticPartitionsDefinition(["eu", "us"])})

    def run(region, value):
        rows = table(v=[value]).with_columns(day.alias("day"), cd.param("region").alias(name))
        sink = target.sink(rows, partition_by="day" if kind == "Sqlite" else ["day", name])
        key = dg.MultiPartitionKey({"date": DAY[0], "region": region})
        materialize(
            cd.flow_assets(cd.Flow("f", {"out": sink}), partitions_def=both), partition_key=key, run_config=QUIET
        )

    with nullcontext() if name == "region" else pytest.raises(cd.CascadeError, match="dimension"):
        run("eu", 1), run("us", 2), rewritten(target), run("eu", 3)
    expected = [2, 3] if name == "region" else [] if kind == "Sqlite" else [1, 2]
    assert sorted(target.read().collect()["v"] if expected else target.query("select * from sqlite_master")) == expected


@pytest.mark.slow
def test_a_partitions_times_keep_their_zone_whatever_type_the_flow_wants(materialize, tmp_path):
    target, zone = table_kit.Sqlite(tmp_path), "America/New_York"
    times = pl.Series([dt.datetime(2025, 1, 1, 21), dt.datetime(2025, 1, 2, 10)]).dt.replace_time_zone(zone)
    rows = cd.from_table({"v": [1, 2], "at": times})
    rows = rows.filter(pl.col("at").dt.replace_time_zone(None).dt.truncate("1d") == cd.param("partition_start"))
    days = dg.DailyPartitionsDefinition("2025-01-01", timezone=zone)
    assets = cd.flow_assets(cd.Flow("f", {"out": target.sink(rows, partition_by="at")}), partitions_def=days)
    for key in ("2025-01-01", "2025-01-02"):
        materialize(assets, partition_key=key, run_config=QUIET)
    assert target.query("select v from t order by v") == [(1,), (2,)]


def test_a_column_that_once_strayed_from_its_partition_is_not_taken_for_the_key(engine, lake):
    def run(day):
        rows = table(v=[day], shipped=[dt.date(2025, 1, 3)])
        engine().run(cd.Flow("f", {"out": lake.sink(rows, partition_by="shipped")}), partition_key=f"2025-01-0{day}")

    run(1), run(2), rewritten(lake)
    with pytest.raises(cd.CascadeError, match="no known partition"):
        run(3)
    assert sorted(lake.rows()["v"].to_pylist()) == [1, 2]


def test_unchanged_partitions_of_a_table_are_not_written_again(run, lake, tmp_path):
    (tmp_path / "in").mkdir()
    sink, read = lake.sink(cd.read_parquet(tmp_path / "in"), "replace_partitions", partition_by="k"), []
    lake_rows = []
    for step, keys in enumerate([[1, 2], None, [2, 3]]):
        if keys:
            pl.DataFrame({"k": keys, "v": step}).write_parquet(tmp_path / f"in/{step}.parquet")
            lake_rows += ((key, step) for key in keys)
        read.append(run(sink).metrics.source_rows)
        assert bag(lake.rows().select(["k", "v"])) == bag(lake_rows)
    (tmp_path / "in/0.parquet").unlink()
    run(sink)
    assert read == [2, 0, 2] and bag(lake.rows().select(["k", "v"])) == bag([(1, 0), (2, 2), (3, 2)])


def test_iceberg_partitions_by_the_time_of_day_and_takes_a_new_order_of_columns(run, tmp_path):
    target, nine = table_kit.Iceberg(tmp_path), dt.time(9)
    run(target.sink(table(slot=[nine], v=[0]), partition_by="slot"))
    run(target.sink(table(slot=[nine], v=[1]), "merge", on="slot"))
    assert bag(run(target.read().filter(pl.col("slot") == nine))) == bag([(nine, 1)])
    run(target.sink(table(new=["a"], v=[2], slot=[nine])))
    assert target.rows().to_pylist() == [{"new": "a", "v": 2, "slot": nine}]
    assert target.rows().column_names == ["new", "v", "slot"]


def test_a_null_struct_may_have_required_fields(run, lake):
    inner = pa.struct([pa.field("a", pa.int64(), nullable=False)])
    schema = pa.schema({"k": pa.int64(), "s": pa.struct({"inner": inner}), "l": pa.list_(inner)})
    stored = [{"k": 1, "s": None, "l": [None, {"a": 1}]}, {"k": 2, "s": {"inner": None}, "l": None}]
    lake.append(pa.Table.from_pylist([*stored, {"k": 3}], schema))
    stored = lake.rows().to_pylist()[:2]  # PyIceberg makes a null list of structs empty
    run(
        lake.sink(
            cd.from_table(pl.DataFrame([new := {"k": 3, "s": {"inner": {"a": 5}}, "l": [{"a": 6}]}])), "merge", on="k"
        )
    )
    assert lake.rows().sort_by("k").to_pylist() == [*stored, new]
    with pytest.raises(cd.CascadeError, match="no null in field 'a'"):
        run(lake.sink(lake.read().with_columns(l=pl.concat_list(pl.struct(a=pl.lit(None, pl.Int64)))), "append"))


@pytest.mark.parametrize(
    ("declared", "stored", "keys", "cause"),
    [("text collate nocase", "a", ["a", "A"], "takes for one"), ("boolean", "true", [True, False], "not 0 or 1")],
)
def test_sqlite_refuses_keys_that_it_would_compare_otherwise(run, tmp_path, declared, stored, keys, cause):
    (target := table_kit.Sqlite(tmp_path)).run(
        f"create table t (k {declared}, v int); insert into t values ('{stored}', 0)"
    )
    with pytest.raises(cd.CascadeError, match=cause):
        run(target.sink(table(k=keys, v=[1, 2]), "merge", on="k"))
    assert target.rows() == [(stored, 0)]


@pytest.mark.slow
def test_a_table_for_each_region_needs_no_column_for_it(materialize, tmp_path):
    target, rows = table_kit.Sqlite(tmp_path), table(v=[1]).with_columns(day=cd.param("partition_start", pl.Date))
    both = dg.MultiPartitionsDefinition({"date": DAYS, "region": dg.StaticPartitionsDefinition(["eu", "us"])})
    flow = cd.Flow("f", {"out": rows.write_database("t_{region}", target.uri, partition_by="day")})
    assets = [
        cd.flow_assets(each, partitions_def=both) for each in (flow, cd.Flow("g", {"copy": cd.from_asset("out")}))
    ]
    for region in ("eu", "us", "eu"):
        key = dg.MultiPartitionKey({"date": DAY[0], "region": region})
        assert (
            made(materialize(*assets, partition_key=key, run_config=QUIET))["copy"]["dagster/partition_row_count"] == 1
        )
    assert target.query("select * from t_eu union all select * from t_us") == [(1, DAY[0])] * 2


def test_without_dagster_a_window_may_be_text_and_other_dimensions_are_not_guessed(engine, tmp_path):
    target, rows = table_kit.Sqlite(tmp_path), table(v=[1]).with_columns(at=cd.param("partition_start"))
    flow = cd.Flow("f", {"out": target.sink(rows.filter(pl.col("at") < cd.param("partition_end")), partition_by="at")})
    window = {"partition_start": "2025-01-01T00:00:00", "partition_end": "2025-01-02T00:00:00"}
    for _ in range(2):
        engine().run(flow, partition_key="new year", params=window)
    with pytest.raises(cd.CascadeError, match="cannot hold the partition key"):
        engine().run(flow, partition_key="2025-01-01|eu", params=window)
    assert len(target.rows()) == 1


def test_partition_keys_that_differ_in_case_stay_apart_in_sqlite(engine, tmp_path):
    (target := table_kit.Sqlite(tmp_path)).run("create table t (p text collate nocase)")
    flow = cd.Flow("f", {"out": target.sink(table(v=[1]).select(p=cd.param("partition_key")), partition_by="p")})
    for key in "aAa":
        engine().run(flow, partition_key=key)
    assert sorted(target.rows()) == [("A",), ("a",)]


def test_keys_alone_delete_from_partitioned_parquet(run, tmp_path):
    target = table_kit.Parquet(tmp_path)
    run(target.sink(table(k=[1, 2], p=["a", "b"]), partition_by="p"))
    run(target.sink(table(k=[1]), "merge", on="k", delete=True, partition_by="p"))
    assert bag(target.rows()) == bag([(2, "b")])
