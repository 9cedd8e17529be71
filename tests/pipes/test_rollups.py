"""Rollups and other grouping sets, against DuckDB."""

import random
from dataclasses import replace
from decimal import Decimal

import duckdb
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cascade_dagster as cd

v = pl.col("v")
AGGREGATES = {
    "from the finest groups": {
        "count(*)": cd.count(),
        "count(v)": cd.count("v"),
        "sum(v)": cd.sum("v"),
        "sum(price)": cd.sum("price"),
        "sum(b)": cd.sum("b"),
        "avg(v * 2)": cd.mean(v * 2),
        "stddev(v)": cd.std("v"),
        "min(a)": cd.min("a"),
        "max(v, 2)": cd.top_k("v", 2),
        "first(v order by id)": cd.first("v"),
        "last(v order by id)": cd.last("v"),
        "max(v) - avg(v) + 3": v.max() - v.mean() + cd.param("more", int, default=3),
        "count(*) filter (v > 4)": (v > 4).sum(),
    },
    "from the rows": {"median(v)": cd.median("v"), "sum(v)": cd.sum("v")},
    "distinct": {"count(distinct v)": cd.n_unique("v"), "sum(v)": cd.sum("v")},
    "none": {},
}


def table(rows, start=0):
    draw = random.Random(start).choice
    columns = {"a": ["x", "y", None], "b": [1, 2, None], "v": [None, *range(9)], "price": [Decimal("1.25"), None]}
    schema = {"a": pl.String, "b": pl.Int64, "v": pl.Int64, "price": pl.Decimal(10, 2)}
    values = {name: [draw(choices) for _ in range(rows)] for name, choices in columns.items()}
    return pl.DataFrame(values, schema).with_row_index("id", start)


def assert_as_in_duckdb(result, rows, aggregates, grouping):
    columns = ", ".join(["a", "b", *aggregates, "grouping(a, b)"])
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    expected = connection.from_arrow(rows.to_arrow()).query("t", f"select {columns} from t group by {grouping}").pl()
    expected.columns = result.columns
    assert_frame_equal(result.sort("g", "a", "b"), expected.cast(result.schema).sort("g", "a", "b"))


def named(aggregates):
    return {f"c{number}": aggregate for number, aggregate in enumerate(aggregates.values())}


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        pytest.param(0, {}, marks=pytest.mark.slow),
        (12, {}),
        pytest.param(300, {"partitions": 3, "spill_threshold": 20}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("kind", AGGREGATES)
def test_rollup(engine, kind, count, settings):
    rows = table(count)
    totals = cd.from_table(rows).rollup("a", "b", sort_by="id", grouping="g").aggregate(**named(AGGREGATES[kind]))
    result = totals.collect(engine=engine(workers=0, **settings))
    assert_as_in_duckdb(result, rows, AGGREGATES[kind], "rollup (a, b)")


def test_any_grouping_sets(engine):
    rows, aggregates = table(50), {"sum(v)": cd.sum("v")}
    sets = replace(cd.from_table(rows).rollup("a", "b", grouping="g"), sets=(("a",), ("b",), ("b",), ()))
    result = sets.aggregate(**named(aggregates)).collect(engine=engine(workers=0))
    assert_as_in_duckdb(result, rows, aggregates, "grouping sets ((a), (b), (b), ())")


def test_computed_keys_and_a_filter_on_the_subtotals(engine):
    totals = cd.from_table({"n": [1, 2, 3]}).rollup(odd=pl.col("n") % 2).agg(pl.all().sum())
    assert totals.filter(pl.col("odd").is_null()).collect(engine=engine(workers=0)).rows() == [(None, 6)]


@pytest.mark.slow
def test_the_rows_are_read_once_and_only_the_new_ones_again(engine, tmp_path):
    aggregates = AGGREGATES["from the finest groups"]
    rollup = cd.read_parquet(tmp_path / "in").rollup("a", "b", sort_by="id", grouping="g")
    flow = cd.Flow("f", {"totals": rollup.aggregate(**named(aggregates))})
    (tmp_path / "in").mkdir()
    for day in range(3):
        table(200, 200 * day).write_parquet(tmp_path / f"in/{day}.parquet")
        result = engine(workers=0).run(flow)
        assert result.metrics.source_rows == 200
        rows = pl.read_parquet(tmp_path / "in")
        assert_as_in_duckdb(pl.from_arrow(result.table("totals")), rows, aggregates, "rollup (a, b)")
