"""All the TPC-H and TPC-DS queries against DuckDB, at a tiny scale: in 256 MB, and again after files are added."""

import os
import re
import shutil

import polars as pl
import pytest
from oracles.sql import answer, assert_same_rows, assert_same_types, connect

import cascade_dagster as cd
from benchmarks import tpc_packages

pytestmark = [
    pytest.mark.tpc,
    pytest.mark.skipif(not tpc_packages.are_installed(), reason="`make test-tpc` installs the queries and generator"),
]

SCALE = float(os.environ.get("TPC_SCALE", "0.02"))
GROWING = {"tpch": ["lineitem", "orders"], "tpcds": ["store_sales", "catalog_sales", "web_sales", "store_returns"]}
QUERIES = [("tpch", number) for number in range(1, 23)] + [("tpcds", number) for number in range(1, 100)]


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """A folder for each benchmark. A tenth of each growing table's rows waits beside the table."""
    root = tmp_path_factory.mktemp("tpc")
    for benchmark, growing in GROWING.items():
        tpc_packages.generate(benchmark, SCALE, root / benchmark)
        for name in growing:
            file = root / benchmark / name / "first.parquet"
            rows = pl.read_parquet(file)
            rows.tail(len(rows) // 10).write_parquet(root / benchmark / f"{name}.later")
            rows.head(-(len(rows) // 10)).write_parquet(file)
    return root


def check(ours, connection, text):
    theirs = answer(connection, text)
    assert_same_types(ours, theirs, text)
    assert_same_rows(ours, theirs, text)


@pytest.mark.parametrize(("benchmark", "number"), QUERIES)
def test_a_query_gives_duckdbs_rows_before_and_after_files_are_added(generated, tmp_path, engine, benchmark, number):
    text, folder = tpc_packages.query_texts(benchmark)[number], tmp_path / "tables"
    shutil.copytree(generated / benchmark, folder, copy_function=os.link)
    words = set(re.findall(r"\w+", text.lower()))
    tables = {table.name: table for table in folder.iterdir() if table.name in words}
    flow = cd.Flow("tpc", {"out": cd.sql(text, **{name: cd.read_parquet(table) for name, table in tables.items()})})
    connection, small = connect(tables), engine(memory="256MB")
    check(pl.DataFrame(small.run(flow).table("out")), connection, text)
    for later in folder.glob("*.later"):
        later.rename(later.with_suffix("") / "later.parquet")
    check(pl.DataFrame(small.run(flow).table("out")), connection, text)
