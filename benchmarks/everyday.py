"""Everyday jobs on 20 million rows, and joins of 10 million, both shaped as in db-benchmark."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import polars as pl

import cascade_dagster as cd
from benchmarks.text import TEXT
from benchmarks.workloads import Workload

_SQL = {"sum": "sum({})", "mean": "avg({})", "max": "max({})", "min": "min({})", "count": "count({})"}
_SQL["n_unique"] = "count(distinct {})"


def _grouping(keys: str, *totals: str) -> Workload:
    """Each total is an aggregator and its column, as in "sum v1"."""
    by, named = keys.split(), {total.replace(" ", "_"): total.split() for total in totals}

    def ours(rows: cd.Pipe) -> Any:
        return rows.group_by(by).aggregate(**{name: getattr(cd, how)(column) for name, (how, column) in named.items()})

    def by_polars(rows: pl.LazyFrame) -> Any:
        return rows.group_by(by).agg(**{name: getattr(pl.col(column), how)() for name, (how, column) in named.items()})

    columns = (
        f"{_SQL[how].format(column)}{'::bigint' * (how == 'sum' and column != 'v3')}" for how, column in named.values()
    )
    sql = f"select {', '.join([*by, *columns])} from measures group by all"
    return _job(ours, by_polars, sql)


def _job(ours: Callable[..., Any], by_polars: Callable[..., Any], sql: str, *others: str) -> Workload:
    return Workload(("measures", *others), ours, sql, by_polars, row_share=2 / 3, peers=("duckdb", "polars"))


def _join(table: str, key: str, how: str = "inner") -> Workload:
    keys = {"small": "14", "medium": "1245", "big": "123456"}[table]
    renamed = {f"id{place}": f"{table}_id{place}" for place in sorted(keys) if f"id{place}" != key}

    def joined(x: Any, other: Any) -> Any:
        return x.join(other.rename(renamed), on=key, how=how).select(pl.nth(range(7)), *renamed.values(), "v2")

    columns = "".join(f"y.{old} as {new}, " for old, new in renamed.items())
    sql = f"select x.*, {columns}v2 from x {how} join {table} y using ({key})"
    return Workload(("x", table), joined, sql, joined, row_share=1 / 3, peers=("duckdb", "polars"))


_V3, _GAP = pl.col("v3"), pl.col("ts").diff()

EVERYDAY = {
    "sum_by_id1": _grouping("id1", "sum v1"),
    "sum_by_id1_id2": _grouping("id1 id2", "sum v1"),
    "sum_mean_by_id3": _grouping("id3", "sum v1", "mean v3"),
    "means_by_id4": _grouping("id4", "mean v1", "mean v2", "mean v3"),
    "sums_by_id6": _grouping("id6", "sum v1", "sum v2", "sum v3"),
    "median_by_id4_id5": _job(
        lambda rows: rows.group_by("id4", "id5").aggregate(median=_V3.median(), deviation=cd.std("v3")),
        lambda rows: rows.group_by("id4", "id5").agg(median=_V3.median(), deviation=_V3.std()),
        "select id4, id5, median(v3), stddev(v3) from measures group by all",
    ),
    "range_by_id3": _job(
        lambda rows: rows.group_by("id3").aggregate(range=pl.max("v1") - pl.min("v2")),
        lambda rows: rows.group_by("id3").agg(range=pl.max("v1") - pl.min("v2")),
        "select id3, max(v1) - min(v2) from measures group by all",
    ),
    "top_two_by_id6": _job(
        lambda rows: rows.group_by("id6").aggregate(v3=cd.top_k("v3", 2)).explode("v3"),
        lambda rows: rows.group_by("id6").agg(_V3.top_k(2)).explode("v3"),
        "select id6, unnest(max(v3, 2)) from measures group by id6",
    ),
    "correlation_by_id2_id4": _job(
        lambda rows: rows.group_by("id2", "id4").aggregate(r2=pl.corr("v1", "v2") ** 2),
        lambda rows: rows.group_by("id2", "id4").agg(r2=pl.corr("v1", "v2") ** 2),
        "select id2, id4, corr(v1, v2) ** 2 from measures group by all",
    ),
    "sum_count_by_all": _grouping("id1 id2 id3 id4 id5 id6", "sum v3", "count v1"),
    "distinct_by_id1": _grouping("id1", "n_unique id6"),
    "latest_by_id3_v1": _job(
        lambda rows: rows.unique(["id3", "v1"], keep="last", sort_by="ts"),
        lambda rows: rows.filter(pl.col("ts") == pl.max("ts").over("id3", "v1")),
        "from measures qualify row_number() over (partition by id3, v1 order by ts desc) = 1",
    ),
    "gap_by_id6": _job(
        lambda rows: rows.select("id6", "ts").group_by("id6", sort_by="ts").with_columns(gap=_GAP),
        lambda rows: rows.select("id6", "ts", gap=_GAP.over("id6", order_by="ts")),
        "select id6, ts, ts - lag(ts) over (partition by id6 order by ts) from measures",
    ),
    "labels_on_id3": _job(
        lambda rows, labels: rows.select("id3", "v3", "ts").join(labels, on="id3"),
        lambda rows, labels: rows.select("id3", "v3", "ts").join(labels, on="id3"),
        "select id3, v3, ts, label from measures join labels using (id3)",
        "labels",
    ),
    **{name: TEXT[name] for name in ("csv_to_parquet", "json_sum")},
}

JOINS = {
    "small_on_int": _join("small", "id1"),
    "medium_on_int": _join("medium", "id2"),
    "medium_left": _join("medium", "id2", "left"),
    "medium_on_text": _join("medium", "id5"),
    "big_on_int": _join("big", "id3"),
}
