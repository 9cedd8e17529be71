"""For each of the planner's techniques, a flow that it helps, to be timed with it off and on."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

import polars as pl

import cascade_dagster as cd
from benchmarks.workloads import PYTHON, RELATIONAL, Workload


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


def _score(ts: int | None) -> int:
    """Takes about five microseconds."""
    return min((ts or 0) % 97 + extra for extra in range(50))


def _ask(batch: pl.DataFrame) -> pl.DataFrame:
    """Waits as for a service, five microseconds for each row."""
    time.sleep(5e-6 * batch.height)
    return batch


def _scored(follows: cd.Pipe, people: cd.Pipe) -> cd.Pipe:
    scores = follows.join(people, on="id", how="full").each(_score, args=["ts"], declares={"score": pl.Int64})
    return scores.aggregate(rows=cd.count(), total=cd.sum("score"))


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
    # The 6M rows of `rare` do not fit, and 1% of the 30M have a match among them.
    "Bloom": Case(
        Workload(
            ("left", "rare"),
            lambda left, rare: left.join(rare, on="key"),
            'select * from "left" join rare using (key)',
        ),
        ("bloom",),
    ),
    "passed keys": Case(
        Workload(
            ("left", "right", "people"),
            lambda left, right, people: left.join(right, on="key").join(
                people.filter(pl.col("age") == 30), left_on="key", right_on="id"
            ),
            'select * from "left" join "right" using (key) join people on key = id where age = 30',
        ),
        ("pass_keys",),
    ),
    "stored order": Case(
        Workload(("left",), lambda left: left.sort("key"), 'from "left"', sorted_by=("key",)), ("stored_order",)
    ),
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
    # One key has half the rows, and a full join cannot be held. `partitions` makes it a shuffle at this size.
    "hot keys": Case(
        Workload(
            ("follows", "people"),
            _scored,
            "select count(*), sum(coalesce(ts, 0) % 97)::bigint from follows full join people using (id)",
            row_share=1 / 10,
            settings={"partitions": 8},
        ),
        ("hot_keys",),
    ),
    # Two cores are kept busy by that key and by all the others. More workers show what the key would hold up.
    "hot keys, 4 workers": Case(
        Workload(
            ("follows", "people"),
            lambda follows, people: follows.join(people, on="id", how="full").each_batch(_ask).aggregate(n=cd.count()),
            "select count(*) from follows full join people using (id)",
            row_share=1 / 10,
            settings={"workers": 4, "partitions": 8},
        ),
        ("hot_keys",),
    ),
}
