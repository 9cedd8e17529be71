"""Each workload as a user of each engine would write it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import polars as pl

import cascade_dagster as cd


@dataclass(frozen=True)
class Workload:
    """`cascade` gets a pipe for each table, and `polars` a lazy frame. `sql` runs in DuckDB, and in Spark."""

    tables: tuple[str, ...]
    cascade: Callable[..., cd.Pipe]
    sql: str
    polars: Callable[..., pl.LazyFrame] | None = None
    row_share: float = 1
    sorted_by: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    peers: tuple[str, ...] = ("duckdb", "polars", "spark")
    read: Callable[[str], cd.Pipe] = cd.read_parquet
    scan: Callable[[str], pl.LazyFrame] = pl.scan_parquet
    sql_reader: str = "read_parquet('{}')"
    prefix: str = ""
    """Of the tables' names on disk."""


def longest_gap(ordered: Iterable[int]) -> int:
    return max((b - a for a, b in pairwise(ordered)), default=0)


def gap_plus_age(friend_ids: list[int] | None, age: int) -> int:
    return longest_gap(friend_ids or ()) + age


def _buffer(people: cd.Pipe, friends: cd.Pipe) -> cd.Pipe:
    def score(key: int, person: cd.Group, friendships: cd.Group) -> int:
        return longest_gap(friendships.column("friend_id")) + int(person.column("age")[0])

    grouped = cd.multi_group_by([people.select("id", "age"), friends], on="id", sort_by=[None, "friend_id"])
    return grouped.buffer(score, declares={"score": pl.Int64})


def _compiled_buffer(people: cd.Pipe, friends: cd.Pipe) -> cd.Pipe:
    """Importing Numba and compiling the function are part of the time."""
    import numba

    def score(key: int, person: Any, friendships: Any) -> Any:
        ids, longest = friendships.friend_id, 0
        for index in range(1, len(ids)):
            longest = max(longest, ids[index] - ids[index - 1])
        return longest + person.age[0]

    grouped = cd.multi_group_by([people.select("id", "age"), friends], on="id", sort_by=[None, "friend_id"])
    return grouped.buffer(numba.njit(score), declares={"score": pl.Int64})


def _map_groups(people: pl.LazyFrame, friends: pl.LazyFrame) -> pl.LazyFrame:
    def score(group: pl.DataFrame) -> pl.DataFrame:
        value = gap_plus_age(group["friend_id"].drop_nulls().to_list(), group["age"][0])
        return pl.DataFrame({"id": [group["id"][0]], "score": [value]})

    joined = people.select("id", "age").join(friends, on="id", how="left").sort("friend_id")
    return joined.collect().group_by("id").map_groups(score).lazy()


def _hot_buffer(people: cd.Pipe, follows: cd.Pipe) -> cd.Pipe:
    def score(key: int, person: cd.Group, own: cd.Group) -> int:
        return longest_gap(own.column("ts")) + int(person.column("age")[0])

    return cd.multi_group_by([people, follows], on="id", sort_by=[None, "ts"]).buffer(score, {"score": pl.Int64})


@dataclass
class Visit:
    user: int
    page: str
    seconds: float


def _objects(people: cd.Pipe) -> cd.Pipe:
    visits = people.each(
        lambda id, age: (id % 1000, Visit(id, f"/p/{age}", age / 2)),
        args=["id", "age"],
        declares={"shard": pl.Int64, "visit": cd.Object},
        output="results",
    )
    return visits.group_by("shard").buffer(
        lambda key, group: sum(visit.seconds for visit in group.column("visit")), {"seconds": pl.Float64}
    )


def _forced(table: str, how: str) -> Workload:
    return Workload(
        (table, "people"),
        lambda follows, people: follows.join(people.select("id", "name"), on="id", how=how, strategy="cogroup"),
        f"select id, ts, note, name from {table} {how} join people using (id)",
        peers=(),
    )


_OBJECTS_SQL = "select id % 1000 as shard, sum(age / 2) as seconds from people group by 1"

RELATIONAL = {
    "keyset": Workload(
        ("pairs", "blocked"),
        lambda pairs, blocked: pairs.exclude("key", among=blocked),
        "select * from pairs anti join blocked using (key)",
        lambda pairs, blocked: pairs.join(blocked, on="key", how="anti"),
    ),
    "multigroup": Workload(
        ("people", "friends"),
        lambda people, friends: people.join(friends.group_by("id").aggregate(friends=cd.count()), on="id"),
        "select * from people join (select id, count(*) as friends from friends group by id) using (id)",
        lambda people, friends: people.join(friends.group_by("id").agg(friends=pl.len()), on="id"),
    ),
    "batchquery": Workload(
        ("pairs", "wanted"),
        lambda pairs, wanted: pairs.join(wanted, on="key"),
        "select * from pairs join wanted using (key)",
        lambda pairs, wanted: pairs.join(wanted, on="key"),
    ),
    "skewjoin": Workload(
        ("follows", "people"),
        lambda follows, people: follows.join(people.select("id", "name"), on="id"),
        "select id, ts, note, name from follows join people using (id)",
        lambda follows, people: follows.join(people.select("id", "name"), on="id"),
    ),
    "bigjoin": Workload(
        ("left", "right"),
        lambda left, right: left.join(right, on="key"),
        'select * from "left" join "right" using (key)',
        lambda left, right: left.join(right, on="key"),
    ),
    "sortgroup": Workload(
        ("follows",),
        lambda follows: follows.sort(["id", "ts"]),
        "select * from follows order by id, ts",
        lambda follows: follows.sort("id", "ts"),
        sorted_by=("id", "ts"),
    ),
}

_TOTALS = Workload(
    ("events", "users"),
    lambda events, _: events.group_by("user").aggregate(cents=cd.sum("cents"), latest=cd.max("at")),
    'select "user", sum(cents)::bigint as cents, max("at") as latest from events group by all',
    lambda events, _: events.group_by("user").agg(pl.sum("cents"), pl.max("at")),
)
RERUNS = {
    "enrich": Workload(
        ("events", "users"),
        lambda events, users: events.join(users, on="user"),
        'from events join users using ("user")',
        lambda events, users: events.join(users, on="user"),
    ),
    "totals": _TOTALS,
    "many_files": _TOTALS,
}

SPARSE = {f"sparse_{name}": replace(each, prefix="sparse_") for name, each in RELATIONAL.items()}

_BUFFER_SQL = """select id, gap_plus_age(ids, age) as score from people
    left join (select id, list(friend_id order by friend_id) as ids from friends group by id) using (id)"""

PYTHON = {
    "buffer": Workload(("people", "friends"), _buffer, _BUFFER_SQL, _map_groups, 0.1, peers=("duckdb", "polars")),
    "buffer10x": Workload(("people", "friends"), _buffer, _BUFFER_SQL, peers=("duckdb",)),
    "compiled_buffer10x": Workload(("people", "friends"), _compiled_buffer, _BUFFER_SQL, peers=("duckdb",)),
    "hotbuffer": Workload(
        ("people", "follows"),
        _hot_buffer,
        """select id, coalesce(gap, 0) + age as score from people left join (select id, max(step) as gap from
        (select id, ts - lag(ts) over (partition by id order by ts) as step from follows) group by id) using (id)""",
        peers=(),
    ),
    "objects": Workload(
        ("people",), _objects, _OBJECTS_SQL, row_share=1 / 6, settings={"tokens": {130: Visit}}, peers=()
    ),
    "objects_pickled": Workload(("people",), _objects, _OBJECTS_SQL, row_share=1 / 6, peers=()),
}

SKEW = {
    f"{name}_{how}": _forced(table, how)
    for how in ("inner", "full")
    for name, table in (("even", "even_follows"), ("skewed", "follows"))
}


def _wide(people: cd.Pipe, count: int, width: int) -> cd.Pipe:
    return people.filter(pl.col("id") < count).select("id", text=pl.col("name").str.pad_end(width, "x"))


def _lengths(pipe: cd.Pipe) -> cd.Pipe:
    return pipe.select(size=pl.col("text").str.len_bytes()).aggregate(size=cd.sum("size"))


def _long_list(people: cd.Pipe) -> cd.Pipe:
    lists = people.filter(pl.col("id") < 20_000).select(key="id", items=pl.int_ranges((pl.col("id") == 0) * 40_000))
    joined = people.filter(pl.col("id") < 2500).select(key=0).join(lists, on="key")
    return joined.select(size=pl.col("items").list.len()).aggregate(size=cd.sum("size"))


def _six_columns(people: cd.Pipe) -> cd.Pipe:
    few, id = people.filter(pl.col("id") < 10_000), pl.col("id")
    left, right = (few.select((id // 22**n % 22).alias(f"{side}{n}") for n in range(3)) for side in "ab")
    groups = left.join(right, how="cross").group_by("a0", "a1", "a2", "b0", "b1", "b2").aggregate(rows=cd.count())
    return groups.aggregate(groups=cd.count(), largest=cd.max("rows"))


def _many_sums(people: cd.Pipe) -> cd.Pipe:
    flags = {f"is_{age}": pl.col("age") == age for age in range(20, 32)}
    sums = people.select("id", **flags).group_by("id").aggregate(**{name: cd.sum(name) for name in flags})
    return sums.select(any=pl.sum_horizontal(*flags)).aggregate(people=cd.sum("any"))


def _many_columns(people: cd.Pipe) -> cd.Pipe:
    left, right = (people.select("id", **{f"{side}{n}": pl.col("age") + n for n in range(60)}) for side in "ab")
    return left.join(right, on="id").select(all=pl.sum_horizontal(pl.exclude("id"))).aggregate(total=cd.sum("all"))


STRESS = {
    # Rows that grow far wider than their source: twelve states for each of 3M keys, and 120 computed columns.
    "many_sums": Workload(("people",), _many_sums, "select count(*) from people where age between 20 and 31", peers=()),
    "many_columns": Workload(("people",), _many_columns, "select sum(120 * age + 3540)::bigint from people", peers=()),
    # 130,000 keys with 10 KB of text each: 2.5 times a budget of 512 MB.
    "wide_max": Workload(
        ("people",),
        lambda people: _lengths(_wide(people, 130_000, 10_000).group_by("id").aggregate(text=cd.max("text"))),
        "select count(*) * 10000 from people where id < 130000",
        peers=(),
    ),
    "wide_collect": Workload(
        ("people",),
        lambda people: _lengths(
            _wide(people, 130_000, 10_000)
            .group_by("id", sort_by="id")
            .aggregate(text=cd.collect("text"))
            .explode("text")
        ),
        "select count(*) * 10000 from people where id < 130000",
        peers=(),
    ),
    # Over 2 GiB of text in one partition.
    "one_partition": Workload(
        ("people",),
        lambda people: _lengths(_wide(people, 2_400_000, 1000).unique("text")),
        "select count(*) * 1000 from people where id < 2400000",
        settings={"partitions": 1},
        peers=(),
    ),
    "one_long_list": Workload(("people",), _long_list, "select count(*) * 40000 from people where id < 2500", peers=()),
    # 100 million distinct keys of six columns.
    "six_columns": Workload(
        ("people",), _six_columns, "select count(*) * count(*), 1 from people where id < 10000", peers=()
    ),
}

# 1,000 maps of 10,000 rows, each with rows for all of 1,000 partitions.
THOUSAND = Workload(
    ("people",),
    lambda people: cd.merge(*[people] * 1000).group_by("id").aggregate(rows=cd.count()),
    "select id, 1000 from people",
    row_share=1 / 300,
    settings={"partitions": 1000},
    peers=(),
)
