"""Random flows over db-benchmark's tables, each with its SQL, to find work that the fixed suites miss."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

import cascade_dagster as cd
from benchmarks.workloads import Workload

_DISTINCT = {"id1": 100, "id2": 100, "id3": 200_000, "id4": 100, "id5": 100, "id6": 200_000, "v1": 5, "v2": 15}
_TEXT = ("id1", "id2", "id3", "label")


@dataclass(frozen=True)
class _Drawn:
    """Every step keeps `ts`, which is unique and so settles every order, until an aggregate ends the flow."""

    pipe: Callable[[cd.Pipe, cd.Pipe], cd.Pipe]
    sql: str
    columns: tuple[str, ...]

    def then(self, step: Callable[[cd.Pipe], Any], sql: str, *added: str) -> _Drawn:
        return _Drawn(lambda *tables: step(self.pipe(*tables)), sql.format(f"({self.sql})"), (*self.columns, *added))

    def keys(self, draw: random.Random) -> list[str]:
        return draw.sample([name for name in self.columns if name in _DISTINCT], draw.choice([1, 1, 2]))

    def number(self, draw: random.Random) -> str:
        return draw.choice([name for name in self.columns if name not in _TEXT])

    def fresh(self) -> str:
        return f"c{len(self.columns)}"


def _condition(draw: random.Random) -> tuple[pl.Expr, str]:
    share = draw.choice([1, 10, 50, 90])
    return draw.choice(
        [
            (pl.col("v3") < share, f"v3 < {share}"),
            (pl.col("id4") <= share, f"id4 <= {share}"),
            (pl.col("id1") <= f"id{share:03}", f"id1 <= 'id{share:03}'"),
            (pl.col("id3").str.ends_with(str(share)), f"id3 like '%{share}'"),
            (pl.col("id6") % 100 < share, f"id6 % 100 < {share}"),
        ]
    )


def _filter(rows: _Drawn, draw: random.Random) -> _Drawn:
    condition, sql = _condition(draw)
    return rows.then(lambda pipe: pipe.filter(condition), f"from {{}} where {sql}")


def _compute(rows: _Drawn, draw: random.Random) -> _Drawn:
    a, b, name = rows.number(draw), rows.number(draw), rows.fresh()
    value, sql = draw.choice(
        [
            (pl.col(a) * 2 + pl.col(b), f"{a} * 2 + {b}"),
            (pl.when(pl.col(a) > 7).then(b).otherwise(0), f"case when {a} > 7 then {b} else 0 end"),
            (pl.col("id3").str.slice(8).cast(pl.Int64), "id3[9:]::bigint"),
            ((pl.col("id1") + pl.col("id2")).str.len_bytes().cast(pl.Int64), "strlen(id1 || id2)"),
        ]
    )
    return rows.then(lambda pipe: pipe.with_columns(value.alias(name)), f"select *, {sql} as {name} from {{}}", name)


def _label(rows: _Drawn, draw: random.Random) -> _Drawn:
    how: Any = draw.choice(["inner", "left", "semi", "anti"])
    start = draw.choice(["", "1", "12", "123"])
    if "label" in rows.columns:
        return rows

    def joined(measures: cd.Pipe, labels: cd.Pipe) -> cd.Pipe:
        return rows.pipe(measures, labels).join(labels.filter(pl.col("label").str.starts_with(start)), "id3", how)

    sql = f"from ({rows.sql}) {how} join (from labels where label like '{start}%') using (id3)"
    return _Drawn(joined, sql, (*rows.columns, *["label"] * (how in ("inner", "left"))))


def _totals_joined(rows: _Drawn, draw: random.Random) -> _Drawn:
    keys, name, (condition, test) = rows.keys(draw), rows.fresh(), _condition(draw)

    def joined(measures: cd.Pipe, labels: cd.Pipe) -> cd.Pipe:
        totals = measures.filter(condition).group_by(keys).aggregate(**{name: cd.sum("v2")})
        return rows.pipe(measures, labels).join(totals, keys)

    totals = f"select {', '.join(keys)}, sum(v2)::bigint as {name} from measures where {test} group by all"
    return _Drawn(joined, f"from ({rows.sql}) join ({totals}) using ({', '.join(keys)})", (*rows.columns, name))


def _self_join(rows: _Drawn, draw: random.Random) -> _Drawn:
    name, (condition, test) = rows.fresh(), _condition(draw)

    def joined(measures: cd.Pipe, labels: cd.Pipe) -> cd.Pipe:
        other = measures.filter(condition).select(pl.col("ts") + 1, pl.col("v2").alias(name))
        return rows.pipe(measures, labels).join(other, "ts")

    other = f"select ts + 1 as ts, v2 as {name} from measures where {test}"
    return _Drawn(joined, f"from ({rows.sql}) join ({other}) using (ts)", (*rows.columns, name))


def _unique(rows: _Drawn, draw: random.Random) -> _Drawn:
    keys = rows.keys(draw)
    sql = f"from {{}} qualify row_number() over (partition by {', '.join(keys)} order by ts) = 1"
    return rows.then(lambda pipe: pipe.unique(keys, sort_by="ts"), sql)


def _window(rows: _Drawn, draw: random.Random) -> _Drawn:
    keys, name = rows.keys(draw), rows.fresh()
    value, sql = draw.choice(
        [(pl.col("v1").shift(), "lag(v1)"), (pl.col("v2").cum_sum(), "sum(v2)"), (pl.col("ts").rank("min"), "rank()")]
    )
    sql = f"select *, ({sql} over (partition by {', '.join(keys)} order by ts))::bigint as {name} from {{}}"
    value = value.cast(pl.Int64).alias(name)
    return rows.then(lambda pipe: pipe.group_by(keys, sort_by="ts").with_columns(value), sql, name)


def _aggregate(rows: _Drawn, draw: random.Random) -> _Drawn:
    def one() -> tuple[Any, str]:
        number, any_column = rows.number(draw), draw.choice([name for name in rows.columns if name != "v3"])
        return draw.choice(
            [
                *((cd.count(), "count(*)"), (cd.sum("v2"), "sum(v2)::bigint"), (cd.mean(number), f"avg({number})")),
                *((cd.max(any_column), f"max({any_column})"), (pl.min(number), f"min({number})")),
                (cd.n_unique(any_column), f"count(distinct {any_column})"),
                (cd.std("v3"), "stddev(v3)"),
                (pl.median(number), f"median({number})"),
                (cd.last(any_column), f"arg_max_null({any_column}, ts)"),
            ]
        )

    keys = rows.keys(draw) if draw.random() < 0.9 else []
    totals = {f"t{place}": one() for place in range(draw.randint(1, 3))}
    named = (f"{sql} as {name}" for name, (_, sql) in totals.items())
    sql = f"select {', '.join([*keys, *named])} from {{}} group by all"
    order = "ts" if "arg_max" in sql else None
    return rows.then(
        lambda pipe: pipe.group_by(keys, sort_by=order).aggregate(**{n: t for n, (t, _) in totals.items()}), sql
    )


def _select(rows: _Drawn, draw: random.Random) -> _Drawn:
    names = list(dict.fromkeys(["ts", rows.columns[-1], *draw.sample(rows.columns, 2)]))
    return replace(
        rows.then(lambda pipe: pipe.select(names), f"select {', '.join(names)} from {{}}"), columns=tuple(names)
    )


def _sort(rows: _Drawn, draw: random.Random) -> _Drawn:
    rows, limit = _select(rows, draw), draw.choice([None, None, 10, 100_000])
    by = [draw.choice(rows.columns), "ts"]
    rows = rows.then(lambda pipe: pipe.sort(by, nulls_last=True), f"from {{}} order by {', '.join(by)}")
    return replace(rows.then(lambda pipe: pipe.limit(limit), ""), sql=f"{rows.sql} limit {limit}") if limit else rows


def drawn(seed: int) -> Workload:
    draw, rows = random.Random(seed), _Drawn(lambda measures, _: measures, "from measures", (*_DISTINCT, "v3", "ts"))
    steps = [_filter, _filter, _compute, _label, _totals_joined, _self_join, _unique, _window]
    for step in [*draw.choices(steps, k=draw.randint(0, 3)), draw.choice([_aggregate, _aggregate, _select, _sort])]:
        rows = step(rows, draw)
    return Workload(("measures", "labels"), rows.pipe, rows.sql, row_share=1 / 6, peers=("duckdb",))
