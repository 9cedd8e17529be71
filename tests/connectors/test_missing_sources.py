"""`missing="empty"`, for paths and tables that do not exist yet."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest
from kits import mock_s3

import cascade_dagster as cd

EMPTY = {"schema": {"id": pl.Int32}, "missing": "empty"}
ROWS = pl.DataFrame({"id": [1, 2]})


@pytest.mark.parametrize("reader", [cd.read_parquet, cd.read_csv, cd.read_ndjson, cd.read_json, cd.read_excel])
def test_a_path_that_does_not_exist(tmp_path, reader):
    assert reader(tmp_path / "absent", **EMPTY).collect().schema == EMPTY["schema"]
    with pytest.raises(cd.CascadeError, match="needs schema="):
        reader(tmp_path, missing="empty")
    (tmp_path / "mount").symlink_to(tmp_path / "absent")
    with pytest.raises(cd.CascadeError, match="cannot be reached"):
        reader(tmp_path / "mount" / "orders", **EMPTY).collect()


def test_files_come_and_go(tmp_path, run):
    total = cd.read_csv([tmp_path / "a.csv", tmp_path / "b.csv"], **EMPTY).aggregate(rows=cd.count())
    assert run(total).table("out").to_pylist() == [{"rows": 0}]
    ROWS.write_csv(tmp_path / "b.csv")
    assert run(total).table("out").to_pylist() == [{"rows": 2}]
    (tmp_path / "b.csv").unlink()
    assert run(total).table("out").to_pylist() == [{"rows": 0}]


@pytest.mark.parametrize(
    "kind", ["parquet", "sqlite", *(pytest.param(lake, marks=pytest.mark.slow) for lake in ("delta", "iceberg"))]
)
def test_a_flow_that_reads_the_table_that_it_makes(tmp_path, run, kind):
    catalog = {"type": "sql", "uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}/lake"}
    function, place = {
        "parquet": ("parquet", [tmp_path / "ids"]),
        "delta": ("delta", [tmp_path / "ids"]),
        "iceberg": ("iceberg", ["shop.ids", catalog]),
        "sqlite": ("database", ["ids", f"sqlite:///{tmp_path}/shop.db"]),
    }[kind]
    stored = getattr(cd, f"read_{function}")(*place, **EMPTY)
    grown = cd.merge(stored.select(pl.col("id").cast(pl.Int64) + 2), cd.from_table(ROWS))
    for ids in ([1, 2], [1, 2, 3, 4]):
        run(getattr(grown, f"write_{function}")(*place, mode="replace"))
        assert stored.collect().sort("id").equals(pl.DataFrame({"id": ids}, EMPTY["schema"]))
    assert stored.filter(pl.col("id") > 3).collect().schema == EMPTY["schema"]


def test_only_what_does_not_exist_is_empty(tmp_path):
    uri = f"sqlite:///{tmp_path}/shop.db"
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("create table other (id)")
    assert cd.read_database("ids", uri, **EMPTY).collect().is_empty()
    with pytest.raises(cd.CascadeError, match="table's name"):
        cd.read_database("select * from ids", uri, **EMPTY)
    (tmp_path / "shop.db").write_text("no database" * 100)
    with pytest.raises(cd.CascadeError, match="not a database"):
        cd.read_database("ids", uri, **EMPTY).collect()


@pytest.mark.slow
def test_other_files_are_no_missing_delta_table(tmp_path):
    ROWS.write_parquet(tmp_path / "a.parquet")
    with pytest.raises(cd.CascadeError, match="no Delta table"):
        cd.read_delta(tmp_path, **EMPTY).collect()


@pytest.mark.slow
@pytest.mark.parametrize("reader", [cd.read_csv, cd.read_delta])
def test_a_bucket_that_is_absent_or_forbidden(s3, reader):
    assert reader("s3://data/absent", **EMPTY).collect().is_empty()
    with pytest.raises(cd.CascadeError):
        reader("s3://misspelled/absent", **EMPTY).collect()
    mock_s3.overrides.append(lambda request: ("403 Forbidden", b"<Error><Code>AccessDenied</Code></Error>"))
    with pytest.raises(cd.CascadeError):
        reader("s3://data/absent", **EMPTY).collect()
