"""As-of and range joins, sessions and quantiles, on 20 million rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import polars as pl

import cascade_dagster as cd
from benchmarks.workloads import Workload

_TS, _VALUE = pl.col("ts"), pl.col("value")
_PAUSE = 1_500_000
_SESSION = (_TS.diff() > _PAUSE).fill_null(True).cum_sum().over("user", order_by="ts")
_SESSIONS = f"""
    select "user", ts, value, sum(starts) over (partition by "user" order by ts rows unbounded preceding)::int as n
    from (select *, coalesce(ts - lag(ts) over (partition by "user" order by ts) > {_PAUSE}, true)::int as starts
    from {{}})"""


def _job(tables: str, ours: Callable[..., Any], by_polars: Callable[..., Any], sql: str) -> Workload:
    return Workload(tuple(tables.split()), ours, sql, by_polars, row_share=2 / 3, peers=("duckdb", "polars"))


def _on(clicks: str) -> dict[str, Workload]:
    def sessions(rows: Any) -> Any:
        return rows.select("user", "ts", "value").with_columns(session=_SESSION)

    return {
        "as_of": _job(
            f"{clicks} offers",
            lambda rows, offers: rows.join_asof(offers, on="ts", by="user"),
            lambda rows, offers: rows.sort("ts").join_asof(
                offers.sort("ts"), on="ts", by="user", check_sortedness=False
            ),
            f'select a.*, price from {clicks} a asof left join offers b on a."user" = b."user" and a.ts >= b.ts',
        ),
        "sessions": _job(clicks, sessions, sessions, _SESSIONS.format(clicks)),
        "quantiles": _job(
            clicks,
            lambda rows: rows.group_by("site").aggregate(usual=cd.median("value"), high=cd.quantile("value", 0.95)),
            lambda rows: rows.group_by("site").agg(usual=_VALUE.median(), high=_VALUE.quantile(0.95, "linear")),
            f"select site, median(value) a, quantile_cont(value, 0.95) b from {clicks} group by site",
        ),
    }


_WITHIN = pl.col("address").is_between("low", "high")
ANALYTICS = _on("clicks") | {
    "in_range": _job(
        "clicks networks",
        lambda rows, networks: rows.join(networks, where=_WITHIN),
        lambda rows, networks: rows.join_where(networks, _WITHIN),
        "from clicks join networks on address between low and high",
    )
}
ON_ONE_KEY = {f"hot_{name}": each for name, each in _on("hot_clicks").items()}
"""Nine rows in ten have one user and one site."""
