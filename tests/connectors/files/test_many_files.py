"""Sources of many files, on a disk and in a bucket: their rows, and what reading them costs."""

import io
import sys

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kits import mock_s3
from oracles.rows import bag, sql

import cascade_dagster as cd
from cascade_dagster.connectors.formats.parquet import splits
from cascade_dagster.connectors.formats.parquet.footer import Footer
from cascade_dagster.connectors.formats.parquet.format import Parquet

FILES = 300


def small_rows(number):
    values = np.arange(1 + number % 150) * number
    return pa.table({"k": values % 7, "v": values, "t": ["x" * (value % 70) or None for value in values]})


def write_small_files(folder, count=FILES):
    for number in range(count):
        (day := folder / f"day={number // 20}").mkdir(parents=True, exist_ok=True)
        pq.write_table(small_rows(number), day / f"{number}.parquet")


@pytest.mark.slow
def test_small_files_that_differ_from_the_rest(tmp_path, run):
    write_small_files(folder := tmp_path / "in")
    rows = small_rows(149)
    unusual = {
        "groups": (rows, {"row_group_size": 40}),
        "empty": (rows[:0], {}),
        "narrow": (rows.set_column(1, "v", rows["v"].cast(pa.int32())), {}),
        "more": (rows.append_column("extra", rows["k"]), {}),
        "renamed": (rows.rename_columns(["v", "k", "t"]), {}),
        "delta": (rows, {"use_dictionary": False, "column_encoding": {"v": "DELTA_BINARY_PACKED"}}),
    }
    for name, (table, options) in unusual.items():
        pq.write_table(table, folder / f"day=14/{name}.parquet", **options)
    source = f"read_parquet('{folder}/*/*.parquet', union_by_name=true)"
    pipe = (
        cd.read_parquet(folder).filter((pl.col("day") != 3) & (pl.col("v") > 20)).select("day", "k", "v", "t", "extra")
    )
    assert bag(run(pipe)) == bag(sql(f"select day, k, v, t, extra from {source} where day != 3 and v > 20"))
    assert bag(run(cd.read_parquet(folder).select("day"))) == bag(sql(f"select day from {source}"))


@pytest.mark.parametrize("damage", ["checksum", "footer"])
def test_one_damaged_file_among_many_is_named(tmp_path, run, damage):
    write_small_files(folder := tmp_path / "in")
    path = folder / "day=14/299.parquet"
    pq.write_table(small_rows(299), path, write_page_checksum=damage == "checksum")
    data = bytearray(path.read_bytes())
    chunk = pq.read_metadata(path).row_group(0).column(1)
    data[chunk.data_page_offset - 3 if damage == "checksum" else -6] ^= 1
    path.write_bytes(data)
    with pytest.raises(cd.CascadeError, match=r"299\.parquet"):
        run(cd.read_parquet(folder))


@pytest.mark.slow
def test_a_small_file_costs_few_calls(tmp_path, run):
    def calls_for(count):
        folder, calls = tmp_path / str(count), [0]
        folder.mkdir()
        for number in range(count):
            pl.DataFrame({"k": [number % 5], "v": [number]}).write_parquet(folder / f"{number}.parquet")

        def count_call(frame, event, argument):
            calls[0] += event == "call"

        sys.setprofile(count_call)
        try:
            result = run(cd.read_parquet(folder).group_by("k").aggregate(n=cd.count()), workers=0)
        finally:
            sys.setprofile(None)
        assert bag(result) == bag([(k, count // 5) for k in range(5)])
        return calls[0]

    calls_for(5)
    assert (calls_for(1000) - calls_for(400)) / 600 < 150


def put_rows(s3, key, rows, **options):
    pq.write_table(rows, stream := io.BytesIO(), **options)
    s3.put_object(Bucket="data", Key=key, Body=stream.getvalue())


def large_rows(number, count=300_000):
    values = np.arange(count) + number * count
    return pa.table({"k": values % 7, "unused": np.random.default_rng(0).random(count), "v": values})


@pytest.mark.parametrize("is_fetched_at_once", [True, False])
@pytest.mark.parametrize("is_grouped", [True, False])
def test_remote_files_and_their_folders_take_the_fast_readers(
    s3, run, tmp_path, monkeypatch, is_fetched_at_once, is_grouped
):
    if not is_fetched_at_once:
        monkeypatch.setattr(splits, "_MAX_BYTES_FETCHED_AT_ONCE", 1)
        monkeypatch.setattr(splits, "_WAVE_BYTES", 1 << 20)
    for number in range(5):
        options = {"row_group_size": 200_000, "write_page_index": True, "write_page_checksum": number == 1}
        put_rows(s3, f"in/day={number // 2}/{number}.parquet", large_rows(number), **options)
    mock_s3.download(s3, "in/", tmp_path)
    monkeypatch.delattr(splits.RowGroupSplit, "_read_by_pyarrow")
    mock_s3.requests.clear()
    rows = cd.read_parquet("s3://data/in").filter(pl.col("k") == 3)
    kept = f"'{tmp_path}/in/*/*.parquet' where k = 3"
    if is_grouped:
        rows = rows.group_by("day").aggregate(total=cd.sum("v"))
        expected = sql(f"select day, sum(v)::bigint from {kept} group by day")
    else:
        rows = rows.aggregate(last=cd.max("day"), total=cd.sum("v"))
        expected = sql(f"select max(day), sum(v)::bigint from {kept}")
    result = run(rows, memory="2GB")
    monkeypatch.undo()
    assert bag(result) == bag(expected)
    reads = [request for _, _, request in mock_s3.requests if "HTTP_RANGE" in request]
    assert all("HTTP_IF_MATCH" in request for request in reads) and len(reads) <= 45


def test_a_remote_file_is_read_only_where_it_is_needed(s3, run, tmp_path):
    """The rest is not fetched, and that includes the Bloom filters which DuckDB writes."""
    rows = "select range // 130000 as k, range % 11 as v, hash(range) as unused from range(400000)"
    duckdb.sql(f"copy ({rows}) to '{tmp_path}/a.parquet'")
    s3.upload_file(tmp_path / "a.parquet", "data", "a.parquet")
    mock_s3.requests.clear()
    pipe = cd.read_parquet("s3://data/a.parquet").filter((pl.col("k") == 1) & (pl.col("v") == 3)).select("k", "v")
    assert bag(run(pipe)) == bag(sql(f"select k, v from ({rows}) where k = 1 and v = 3"))
    spans = [request["HTTP_RANGE"][6:].split("-") for _, _, request in mock_s3.requests if "HTTP_RANGE" in request]
    assert sum(int(last) - int(first) for first, last in spans) < (tmp_path / "a.parquet").stat().st_size / 4


def test_a_remote_file_that_changes_or_is_damaged_fails_the_run(s3, run, monkeypatch):
    pq.write_table(large_rows(0, 20_000), stream := io.BytesIO(), write_page_checksum=True, compression="none")
    data = bytearray(stream.getvalue())
    data[len(data) // 4] ^= 1
    s3.put_object(Bucket="data", Key="in/a.parquet", Body=bytes(data))
    with pytest.raises(cd.CascadeError, match=r"in/a\.parquet.*checksum"):
        run(cd.read_parquet("s3://data/in"))

    put_rows(s3, "in/a.parquet", large_rows(0, 20_000), compression="none")
    cut_into_splits = Footer.splits_of_groups

    def change_first(*arguments):
        put_rows(s3, "in/a.parquet", large_rows(1, 20_000), compression="none")
        return cut_into_splits(*arguments)

    monkeypatch.setattr(Footer, "splits_of_groups", change_first)
    with pytest.raises(cd.CascadeError, match=r"in/a\.parquet was changed"):
        run(cd.read_parquet("s3://data/in"))


def test_folders_that_a_filter_rules_out_are_not_opened(tmp_path, run):
    write_small_files(folder := tmp_path / "in", 100)
    pq.write_table(small_rows(1), folder / "day=0/0.parquet")  # Its text was all null, and so had no type.
    day_two = cd.read_parquet(folder).filter((pl.col("day") == 2) & (pl.col("v") > 9))
    expected = sql(f"select k, v, t, 2 from '{folder}/day=2/*.parquet' where v > 9")
    (folder / "day=1/25.parquet").write_bytes(b"never opened")
    result = run(day_two.select("k", "v", "t", "day"))
    assert bag(result) == bag(expected) and result.metrics.skipped_rows
    assert not bag(run(cd.read_parquet(folder).filter(pl.col("day") == 9).group_by("k").aggregate(n=cd.count())))
    with pytest.raises(cd.CascadeError, match=r"25\.parquet"):  # Another branch needs every file.
        run(cd.merge(rows := cd.read_parquet(folder), rows.filter(pl.col("day") == 2)))


@pytest.mark.parametrize(
    ("unusual", "finish"),
    [
        ({"once": [1]}, lambda rows: rows),
        ({"once": [1]}, lambda rows: rows.select("once")),
        ({"once": [1]}, lambda rows: rows.select(pl.col("^.*e$"))),
        ({"once": [1]}, lambda rows: rows.group_by("day").aggregate(pl.all().max())),
        ({"once": [1]}, lambda rows: rows.select(pl.selectors.by_name("value", "once", require_all=False))),
        ({"narrow": [1]}, lambda rows: rows.select("narrow")),
        ({"day": [20]}, lambda rows: rows.select("day", "value")),
        ({"day": ["text"]}, lambda rows: rows.select("day")),
    ],
)
def test_unopened_folders_change_no_row_or_column(tmp_path, run, unusual, finish):
    for day in range(22):
        columns = {"value": [day], "narrow": pl.Series([day], dtype=pl.Int32)} | (unusual if day == 5 else {})
        pl.DataFrame(columns).write_parquet(tmp_path / f"in/day={day}/0.parquet", mkdir=True)
    for day in (20, 5):
        pipe = finish(cd.read_parquet(tmp_path / "in").filter(pl.col("day") == day))
        unpruned = finish(cd.read_parquet(tmp_path / "in").limit(99).filter(pl.col("day") == day))
        table = run(pipe, workers=0).table("out")
        assert table.num_rows == 1 and table.equals(run(unpruned, workers=0).table("out"))


def test_an_outputs_other_folders_are_not_opened_whatever_columns_are_used(tmp_path, run, monkeypatch):
    run(cd.from_table({"day": range(22), "value": range(22)}).write_parquet(tmp_path / "in", partition_by="day"))
    opened, inspect = [], Parquet.inspect
    monkeypatch.setattr(Parquet, "inspect", lambda *arguments: opened.append(1) or inspect(*arguments))
    result = run(cd.read_parquet(tmp_path / "in").filter(pl.col("day") == 5), workers=0)
    assert 0 < len(opened) <= 4 and bag(result) == bag([(5, 5)])


def test_a_new_file_leaves_the_stored_footers_as_they_are(tmp_path, run):
    write_small_files(folder := tmp_path / "in", 40)
    pipe = cd.read_parquet(folder).group_by("day").aggregate(n=cd.count())
    run(pipe)
    (stored,) = tmp_path.glob("storage/**/footers.manifest")
    before = stored.stat().st_ino, stored.read_bytes()
    for number in (40, 41):
        pq.write_table(small_rows(number), folder / f"day=1/{number}.parquet")
        assert bag(run(pipe)) == bag(sql(f"select day, count(*) from '{folder}/*/*.parquet' group by day"))
    assert (stored.stat().st_ino, stored.read_bytes()) == before


@pytest.mark.slow
def test_the_requests_of_a_first_run_a_quiet_run_and_one_more_file(s3):
    def requests_of_a_run(file_count):
        mock_s3.requests.clear()
        result = engine.run(flow)
        paths = [path for _, path, _ in mock_s3.requests]
        assert bag(result) == bag([(key, file_count) for key in range(7)])
        return len(paths), sum("/in/" in path and "?" not in path for path in paths)

    for number in range(50):
        put_rows(s3, f"in/{number}.parquet", large_rows(number, 7))
    engine = cd.Engine("s3://data/storage", workers=2)
    flow = cd.Flow("f", {"out": cd.read_parquet("s3://data/in").group_by("k").aggregate(n=cd.count())})
    first, quiet = requests_of_a_run(50), requests_of_a_run(50)
    put_rows(s3, "in/50.parquet", large_rows(50, 7))
    one_more = requests_of_a_run(51)
    assert first[0] <= 190 and first[1] <= 110
    assert quiet[0] <= 35 and quiet[1] == 0
    assert one_more[0] <= 70 and one_more[1] <= 3


def test_a_shuffle_on_one_machine_stays_off_the_bucket(s3):
    rows = cd.from_table(large_rows(0, 700)).group_by("k").aggregate(middle=cd.median("v"))
    result = cd.Engine("s3://data/storage", partitions=3).run(cd.Flow("f", {"out": rows}))
    assert result.metrics["shuffles"] and not any(".arrows" in path for _, path, _ in mock_s3.requests)
    assert bag(result) == bag([(key, 346.5 + key) for key in range(7)])


def test_a_run_does_not_fetch_the_small_results_that_it_has_stored(s3, tmp_path):
    engine = cd.Engine("s3://data/storage", workers=0)
    flow = cd.Flow("f", {"out": cd.read_parquet(tmp_path).group_by("k").aggregate(n=cd.count())})
    for number in range(2):
        pq.write_table(large_rows(number, 700), tmp_path / f"{number}.parquet")
        mock_s3.requests.clear()
        result = engine.run(flow)
        stored, fetched = ({path for verb, path, _ in mock_s3.requests if verb == wanted} for wanted in ("PUT", "GET"))
        results = {path for path in stored if path.endswith(".arrows")}
        assert results and results.isdisjoint(fetched) and result.metrics.source_rows == 700
    assert bag(result) == bag([(key, 200) for key in range(7)])


def test_reading_an_output_writes_nothing(s3, run):
    run(cd.from_table({"x": [1]}).write_parquet("s3://data/out"))
    mock_s3.requests.clear()
    assert bag(run(cd.read_parquet("s3://data/out"))) == bag([(1,)])
    assert {method for method, _, _ in mock_s3.requests} <= {"GET", "HEAD"}
