"""What a Parquet file says about itself: its pages' checksums, its calendar, and bounds that may be wrong."""

import datetime as dt
import io
import random
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kits import table_kit
from kits.parquet_footers import BINARY, chunks, edited

import cascade_dagster as cd

LEGACY = {
    "org.apache.spark.version": "3.5.1",
    "org.apache.spark.legacyDateTime": "",
    "org.apache.spark.legacyINT96": "",
    "org.apache.spark.timeZone": "UTC",
}


@pytest.fixture
def rows(run):
    return lambda pipe, **settings: pl.DataFrame(run(pipe, **{"workers": 0, **settings}).table("out"))


@pytest.fixture
def source(tmp_path):
    def read(data):
        (tmp_path / "in.parquet").write_bytes(data)
        return cd.read_parquet(tmp_path / "in.parquet")

    return read


def written(columns, notes=None, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(columns).replace_schema_metadata(notes), file, **options)
    return file.getvalue()


def with_a_flipped_bit(data, group, column):
    """In the last page of that column chunk."""
    chunk = pq.read_metadata(io.BytesIO(data)).row_group(group).column(column)
    damaged = bytearray(data)
    damaged[(chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size - 9] ^= 1
    return damaged


@pytest.mark.parametrize(
    ("height", "options"),
    [
        (1000, {}),
        (60_000, {"data_page_version": "2.0", "use_dictionary": False}),
        (2_200_000, {"use_dictionary": False}),
    ],
    ids=["by pyarrow", "by Polars", "by the kernels"],
)
def test_a_page_must_match_its_checksum(run, rows, source, height, options):
    numbers = np.arange(height)
    options = {"write_page_checksum": True, "compression": None, "row_group_size": height // 3 + 1, **options}
    data = written({"a": numbers, "b": numbers}, **options)
    total = [(int(numbers.sum()),)]
    result = run(source(data).aggregate(total=cd.sum("b")), workers=2)
    assert pl.DataFrame(result.table("out")).rows() == total
    damaged = source(with_a_flipped_bit(data, 1, 1))
    with pytest.raises(cd.CascadeError, match=r"in\.parquet.*checksum"):
        rows(damaged.aggregate(total=cd.sum("b")), workers=2)
    assert rows(damaged.aggregate(total=cd.sum("a")), workers=2).rows() == total


def test_a_tables_page_must_match_its_checksum(rows, tmp_path):
    iceberg, table = table_kit.Iceberg(tmp_path), pa.table({"text": [f"row {n}" for n in range(20_000)]})
    data = written(table, write_page_checksum=True, compression=None, use_dictionary=False)
    (tmp_path / "a.parquet").write_bytes(data)
    iceberg.catalog.create_namespace("shop")
    iceberg.catalog.create_table("shop.t", table.schema).add_files([f"file://{tmp_path}/a.parquet"])
    assert rows(iceberg.read()).height == 20_000
    (tmp_path / "a.parquet").write_bytes(data.replace(b"row 777", b"row 776"))
    with pytest.raises(cd.CascadeError, match=r"a\.parquet.*checksum"):
        rows(iceberg.read().filter(pl.col("text") != ""))


@pytest.mark.parametrize(("data", "kind"), [(b"", "empty"), (b"<!DOCTYPE html><html>Sign in</html>", "a web page")])
def test_a_file_that_is_no_parquet_is_named_for_what_it_is(rows, source, data, kind):
    with pytest.raises(cd.CascadeError, match=f"in.parquet is no Parquet file: it is {kind}"):
        rows(source(data))


def julian_day(date):
    """The number, from 1970, of the day that the Julian calendar calls by this date."""
    months = [31, 29 if date.year % 4 == 0 else 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]
    return -719_164 + 365 * (date.year - 1) + (date.year - 1) // 4 + sum(months[: date.month - 1]) + date.day - 1


@pytest.mark.parametrize("as_int96", [False, True])
def test_sparks_old_calendar_gives_the_dates_that_spark_shows(rows, source, as_int96):
    draw = random.Random(0)
    old = [dt.date.fromordinal(draw.randint(1, dt.date(1582, 10, 4).toordinal())) for _ in range(200)]
    old += [dt.date(year, *day) for year in range(100, 1600, 100) for day in ((2, 28), (3, 1))]
    old += [dt.date.min, dt.date(1582, 10, 4)]
    new = [dt.date(1582, 10, 15), dt.date(2025, 1, 1)]
    numbers = [*map(julian_day, old), *((date - dt.date(1970, 1, 1)).days for date in new), None]
    days = pa.array(numbers, pa.date32())
    times = pa.array([number and (number + 1) * 86_400_000_000 - 1 for number in numbers], pa.timestamp("us", "UTC"))
    pairs = pa.StructArray.from_arrays([pa.array(range(len(days))), days, times], ["n", "day", "at"])
    columns = {"day": days, "at": times, "nested": pa.ListArray.from_arrays(range(len(days) + 1), pairs)}
    pipe = source(written(columns, LEGACY, use_deprecated_int96_timestamps=as_int96, row_group_size=50))

    read = rows(pipe).sort(pl.col("nested").list.first().struct["n"])
    for part in (read, read["nested"].list.first().struct.unnest()):
        assert part["day"].to_list() == [*old, *new, None]
        wanted = [dt.datetime.combine(date, dt.time.max) for date in old + new]
        assert part["at"].dt.replace_time_zone(None).to_list() == [*wanted, None]


@pytest.mark.parametrize(
    ("notes", "is_legacy"),
    [({"org.apache.spark.version": "2.4.8"}, True), ({"org.apache.spark.version": "3.0.0"}, False), ({}, False)],
)
def test_a_filter_sees_the_date_that_the_writers_calendar_means(rows, source, notes, is_legacy):
    date = dt.date(1500, 6, 1)
    pipe = source(written({"day": pa.array([julian_day(date)] * 30_000, pa.date32())}, notes))
    assert rows(pipe.filter(pl.col("day") == date)).height == (30_000 if is_legacy else 0)


def test_a_tables_log_does_not_hide_a_date_of_the_old_calendar(rows, tmp_path):
    iceberg, date = table_kit.Iceberg(tmp_path), dt.date(1500, 6, 1)
    table = pa.table({"day": pa.array([julian_day(date)], pa.date32())})
    (tmp_path / "a.parquet").write_bytes(written(table, LEGACY))
    iceberg.catalog.create_namespace("shop")
    iceberg.catalog.create_table("shop.t", table.schema).add_files([f"file://{tmp_path}/a.parquet"])
    assert rows(iceberg.read().filter(pl.col("day") <= date)).rows() == [(date,)]


def test_an_ancient_time_of_an_unknown_zone_is_refused(rows, source):
    moments = [dt.datetime(1899, 12, 31), dt.datetime(1900, 1, 1)]
    zoned = pa.array(moments, pa.timestamp("us", "UTC"))
    columns = {"old": zoned, "new": zoned.take([1, 1]), "local": moments}
    pipe = source(written(columns, LEGACY | {"org.apache.spark.timeZone": "Europe/Oslo"}))
    assert rows(pipe.select("new", "local")).rows() == [(zoned[1].as_py(), moment) for moment in moments]
    with pytest.raises(cd.CascadeError, match="'old' has a time before 1900 in Spark's legacy calendar"):
        rows(pipe)


@pytest.mark.parametrize("writer", ["parquet-mr version 1.8.2 (build 0)", "parquet-cpp version 1.5.1", "homemade 1"])
def test_bounds_in_a_signed_order_skip_nothing(rows, source, writer):
    """These writers may compare bytes as signed, which puts 2.00 (00 c8) below 1.00 (00 64), and 'é' below 'a'."""
    prices = pa.array([Decimal(number) for number in "123"], pa.decimal128(4, 2))
    data = written({"price": prices, "name": ["a", "é", "ü"]}, compression=None)
    wrong_bounds = [(b"\x00\xc8", b"\x01\x2c"), ("é".encode(), "ü".encode())]

    def as_by_that_writer(footer):
        footer[6] = BINARY, writer.encode()
        for chunk, bounds in zip(chunks(footer), wrong_bounds, strict=True):
            lower, upper = ((BINARY, bound) for bound in bounds)
            chunk[12][1].update({1: upper, 2: lower, 5: upper, 6: lower})

    pipe = source(edited(data, as_by_that_writer))
    assert rows(pipe.filter(pl.col("price") < Decimal("1.50"))).height == 1
    assert rows(pipe.filter(pl.col("name") == "a")).height == 1


@pytest.mark.slow
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_a_page_too_large_for_the_budget_is_an_error_that_names_its_file_and_column(tmp_path, use_dictionary):
    texts = pa.table({"id": range(40), "body": [str(number).ljust(4_000_000, "x") for number in range(40)]})
    pq.write_table(texts, tmp_path / "one_page.parquet", use_dictionary=use_dictionary)
    pq.write_table(texts, tmp_path / "many_pages.parquet", use_dictionary=False, write_batch_size=1)

    def longest(file, value, memory):
        rows = cd.read_parquet(tmp_path / file).select(value=value).aggregate(longest=cd.max("value"))
        engine = cd.Engine(tmp_path / "storage", memory=memory, workers=1)
        return rows.collect(engine=engine).item()

    length = pl.col("body").str.len_bytes()
    with pytest.raises(cd.CascadeError, match=r"one_page\.parquet: column 'body' has a page that takes"):
        longest("one_page.parquet", length, "256MB")
    assert longest("one_page.parquet", pl.col("id"), "256MB") == 39
    assert longest("one_page.parquet", length, "2GB") == 4_000_000
    assert longest("many_pages.parquet", length, "256MB") == 4_000_000
