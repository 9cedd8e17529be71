"""A compacted source table is no change."""

import polars as pl
import pyarrow as pa
import pytest
from oracles.rows import bag

import cascade_dagster as cd


@pytest.fixture
def rows_read(engine):
    def run(lake):
        doubled = lake.read().select(k=pl.col("k") * 2)
        result = engine().run(cd.Flow("f", {"out": doubled, "total": lake.read().aggregate(k=cd.sum("k"))}))
        keys = lake.rows()["k"].to_pylist()
        assert bag(result) == bag([(2 * key,) for key in keys]) and bag(result.table("total")) == bag([(sum(keys),)])
        return result.metrics.source_rows // 2

    return run


def append(lake, *keys):
    lake.append(pa.table({"k": keys}))


@pytest.mark.slow
def test_only_appended_files_are_read(lake, rows_read):
    append(lake, 1, 2)
    append(lake, 3, 4)
    assert rows_read(lake) == 4
    lake.compact()
    lake.vacuum()
    append(lake, 5)
    assert rows_read(lake) == 1
    for key in (6, 8):
        append(lake, key)
        lake.compact()
        append(lake, key + 1)
        lake.compact()
        assert rows_read(lake) == 2
    assert rows_read(lake) == 0
    lake.vacuum()
    assert rows_read(lake) == 0
    lake.delete("k = 3")
    lake.compact()
    assert rows_read(lake) == 8


def test_rows_that_were_appended_and_vacuumed_unseen_are_not_lost(delta, rows_read):
    append(delta, 1, 2)
    rows_read(delta)
    append(delta, 3)
    delta.compact()
    delta.vacuum()
    assert rows_read(delta) == 3


def test_an_iceberg_overwrite_is_no_change_only_with_the_same_rows(iceberg, rows_read):
    append(iceberg, 1, 2)
    append(iceberg, 3)
    rows_read(iceberg)
    iceberg.table.overwrite(iceberg.rows())
    assert rows_read(iceberg) == 0
    iceberg.table.overwrite(pa.table({"k": [1, 2, 4]}))
    assert rows_read(iceberg) == 3
