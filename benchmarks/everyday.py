"""Groupings of 20 million rows, shaped as in db-benchmark."""

from __future__ import annotations

from typing import Any

import polars as pl

import cascade_dagster as cd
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
    return Workload(("measures",), ours, sql, by_polars, row_share=2 / 3)


GROUPINGS = {
    "sum_by_id1": _grouping("id1", "sum v1"),
    "sum_by_id1_id2": _grouping("id1 id2", "sum v1"),
    "sum_mean_by_id3": _grouping("id3", "sum v1", "mean v3"),
    "means_by_id4": _grouping("id4", "mean v1", "mean v2", "mean v3"),
    "sums_by_id6": _grouping("id6", "sum v1", "sum v2", "sum v3"),
    "extremes_by_id3": _grouping("id3", "max v1", "min v2"),
    "distinct_by_id1": _grouping("id1", "n_unique id6"),
    "sum_count_by_all": _grouping("id1 id2 id3 id4 id5 id6", "sum v3", "count v1"),
}
