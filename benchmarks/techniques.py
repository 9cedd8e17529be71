"""For each of the planner's techniques, a flow that it helps, to be timed with it off and on."""

from __future__ import annotations

from dataclasses import dataclass, replace

import polars as pl

import cascade_dagster as cd
from benchmarks.workloads import PYTHON, RELATIONAL, SKEW, Workload


@dataclass(frozen=True)
class Case:
    """Both runs get `memory`, and have `always_off` switched off, so that no other technique hides this one."""

    workload: Workload
    switches: tuple[str, ...]
    always_off: tuple[str, ...] = ()
    memory: str = "512MB"


def _three_counts(people: cd.Pipe, friends: cd.Pipe, follows: cd.Pipe) -> cd.Pipe:
    counts = friends.group_by("id").aggregate(friends=cd.count())
    return people.join(counts, on="id").join(follows.group_by("id").aggregate(last=cd.max("ts")), on="id")


TECHNIQUES = {
    "early filters": Case(
        Workload(
            ("left", "right"),
            lambda left, right: left.join(right, on="key").filter(pl.col("key") < 300_000),
            'select * from "left" join "right" using (key) where key < 300000',
        ),
        ("filter_early",),
    ),
    "key sets": Case(RELATIONAL["keyset"], ("key_sets",)),
    "Bloom": Case(RELATIONAL["batchquery"], ("bloom",), always_off=("hash_join",)),
    "collapse": Case(
        Workload(
            ("people", "friends", "even_follows"),
            _three_counts,
            """select * from people join (select id, count(*) as friends from friends group by id) using (id)
            join (select id, max(ts) as last from even_follows group by id) using (id)""",
        ),
        ("collapse",),
    ),
    "tokens": Case(PYTHON["objects"], ("tokens",)),
    "side choice": Case(
        replace(
            RELATIONAL["batchquery"],
            cascade=lambda pairs, wanted: wanted.join(pairs, on="key").select("key", "value", "payload"),
        ),
        ("side_choice",),
        always_off=("bloom",),
    ),
    "hot keys": Case(SKEW["skewed_full"], ("hot_keys",)),
}
