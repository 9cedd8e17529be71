"""The first new file beside a large one is all that a warehouse's aggregates read of that table."""

import shutil

import polars as pl
import pytest
from oracles.rows import connect

import cascade_dagster as cd

ROWS, NEW_ROWS, RETURNS = 1_200_000, 1000, 1_100_000

QUERIES = {
    "select region, sum(cents) from sales join shops using (shop) where region > 0 group by all": NEW_ROWS,
    "select id % 7 as kind, sum(cents), count(reason) from sales left join returns using (id) group by all": (
        NEW_ROWS + RETURNS
    ),
    """select * from (select count(*) as early from sales join shops using (shop) where region = 1),
        (select count(*) as late from sales join shops using (shop) where region = 2)""": 2 * NEW_ROWS,
    "select shop, id % 2 as half, max(cents) from sales group by rollup (shop, half)": NEW_ROWS,
}


def sales_of(numbers):
    return pl.select(id=numbers.hash(1) // 2, shop=numbers % 20, cents=numbers % 997, note=numbers.hash(2))


@pytest.fixture(scope="module")
def first_day(tmp_path_factory):
    """Both the sales and the returns take over 16 MB, which is the most for a small table."""
    folder = tmp_path_factory.mktemp("first_day")
    returned = pl.int_range(RETURNS)
    tables = {
        "sales": sales_of(pl.int_range(ROWS)),
        "returns": pl.select(id=returned.hash(1) // 2, reason=returned.hash(3)),
        "shops": pl.select(shop=pl.int_range(20), region=pl.int_range(20) % 3),
    }
    for name, rows in tables.items():
        (folder / name).mkdir()
        rows.write_parquet(folder / name / "first.parquet", compression="uncompressed")
    return folder


@pytest.mark.parametrize("query", QUERIES, ids=range(len(QUERIES)))
def test_the_large_file_is_not_read_again(query, first_day, engine, tmp_path):
    folder = shutil.copytree(first_day, tmp_path / "tables")
    tables = {path.name: cd.read_parquet(path) for path in folder.iterdir()}
    flow = cd.Flow("warehouse", {"out": cd.sql(query, **tables)})
    engine().run(flow)
    sales_of(pl.int_range(ROWS, ROWS + NEW_ROWS)).write_parquet(folder / "sales" / "second.parquet")

    result = engine().run(flow)

    with connect() as oracle:
        for name in tables:
            oracle.execute(f"create view {name} as from '{folder / name}/*.parquet'")
        expected = oracle.sql(query).fetchall()
    assert set(pl.DataFrame(result.table("out")).rows()) == set(expected)
    assert result.metrics.source_rows <= QUERIES[query]
