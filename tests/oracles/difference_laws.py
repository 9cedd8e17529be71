"""A replaced database table gets only the rows that differ. Each test takes the database as `target`."""

import polars as pl
import pytest

import cascade_dagster as cd
from cascade_dagster.connectors import shared_rows
from oracles.rows import bag, table


def counts(result):
    changes = result.changes["out"]
    return changes.rows_added, changes.rows_updated, changes.rows_removed


def test_equal_rows_are_counted_across_buckets(run, target, monkeypatch):
    monkeypatch.setattr(shared_rows, "_MAX_HASHES_IN_MEMORY", 16)
    monkeypatch.setattr("cascade_dagster.connectors.databases.sinks._BATCH_BYTES", 100)
    run(target.sink(table(k=[1] * 50 + [None] * 30 + list(range(100)))))
    marks, keys = target.marks(), [1] * 20 + [None] * 41 + list(range(5, 103))
    assert counts(run(target.sink(table(k=keys)))) == (14, None, 35)
    assert bag(target.rows()) == bag([(key,) for key in keys]) and target.rows_written_since(marks) == 14


def test_a_difference_follows_changed_columns(run, target):
    run(target.sink(table(k=[1, 2], a=["x", None])))
    assert counts(run(target.sink(table(k=[1, 2], b=[None, 5]), evolve=True))) == (2, None, 2)
    assert counts(run(target.sink(table(b=[None, 5], k=[1, 2])))) == (0, None, 0)
    assert bag(target.rows()) == bag([(1, None, None), (2, None, 5)])


def test_a_column_that_is_not_written_gets_its_default_again(run, target):
    target.run("create table t (k bigint, v text default 'x'); insert into t values (1, null), (2, 'y')")
    run(target.sink(table(k=[1, 2])))
    assert bag(target.rows()) == bag([(1, "x"), (2, "x")])


@pytest.mark.parametrize("action", ["cascade", "no action"])
def test_rows_that_refer_to_a_changed_one_stay(run, target, action):
    target.run(f"create table t (k bigint primary key, v text, up bigint references t on delete {action})")
    for value in "ab":
        run(target.sink(table(k=[1, 2, 3], v=[value, "", ""], up=[None, 1, 1])))
    assert bag(target.rows()) == bag([(1, "b", None), (2, "", 1), (3, "", 1)])


def test_a_merge_counts_the_further_copies_of_a_key_as_removed(run, target):
    run(target.sink(table(k=[1, 1, 2, 2, 3], v=["a", "b", "a", "a", "a"])))
    assert counts(run(target.sink(table(k=[1, 2, 4], v=["b", "b", "b"]), "merge", on="k"))) == (1, 1, 2)
    assert bag(target.rows()) == bag([(1, "b"), (2, "b"), (3, "a"), (4, "b")])


@pytest.mark.parametrize("options", [{}, {"partition_by": "day"}])
def test_a_partition_is_compared_alone_and_can_then_be_appended(engine, target, options):
    def write(day, keys, mode):
        rows = table(k=keys).with_columns(day=pl.lit(day))
        return counts_or_none(
            engine().run(cd.Flow("f", {"out": target.sink(rows, mode, **options)}), partition_key=day)
        )

    def counts_or_none(result):
        return counts(result) if result.changes else None

    write("a", [1, 2], "replace")
    assert write("b", [1, 2], "replace") == (2, None, 0)
    assert write("a", [2, 3], "replace") == (1, None, 1)
    assert write("a", [3, 4, 5], "append") == (2, None, 1)
    assert bag(target.rows()) == bag([(3, "a"), (4, "a"), (5, "a"), (1, "b"), (2, "b")])
