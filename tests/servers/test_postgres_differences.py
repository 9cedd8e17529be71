"""A replaced PostgreSQL table gets only the rows that differ."""

import datetime as dt
from decimal import Decimal

import pytest
from generators.sink_days import SinkDays
from kits.postgres_kit import Postgres
from oracles.difference_laws import *  # noqa: F403
from oracles.rows import bag, table

import cascade_dagster as cd

pytestmark = pytest.mark.servers


class WatchedPostgres(Postgres):
    def marks(self):
        """A row that is written gets the id of its transaction."""
        return {version for (version,) in self.query("select xmin::text from t")}

    def rows_written_since(self, marks):
        return sum(version not in marks for (version,) in self.query("select xmin::text from t"))


@pytest.fixture
def target(postgres_uri):
    return WatchedPostgres(postgres_uri)


@pytest.mark.parametrize("seed", [0, 4])
def test_days_of_changes(seed, target, tmp_path):
    assert SinkDays(seed, tmp_path, target).live()


@pytest.mark.parametrize(
    ("declared", "values", "rival"),
    [
        ("float8", [0.0, float("nan")], "'-0'"),
        ("numeric", [Decimal("1.50"), Decimal("2.25")], "1.501"),
        ("numeric", [0.5, 0.1], "0.5000000000000000000001"),
        ("timestamp", [dt.datetime(2025, 1, 1), None], "'infinity'"),
        ("int8[]", [[], [None]], "null"),
        ("int8", [3188347919, None], "null"),
    ],
)
def test_a_value_that_is_nearly_the_same_is_put_back(run, target, declared, values, rival):
    target.run(f"create table t (k int8, v {declared})")
    sink = target.sink(table(k=[1, 2], v=values))
    run(sink)
    expected, marks = target.query("select k, v::text from t order by k"), target.marks()
    run(sink)
    assert not target.rows_written_since(marks)
    target.run(f"update t set v = {rival} where k = 1")
    run(sink)
    assert target.query("select k, v::text from t order by k") == expected


def test_partitions_of_a_table_share_the_addresses_of_their_rows(run, target):
    target.run(
        "create table t (k int8, v text) partition by list (k);"
        "create table t1 partition of t for values in (1); create table t2 partition of t for values in (2)"
    )
    run(target.sink(table(k=[1, 2], v=["a", "b"])))
    marks = target.marks()
    run(target.sink(table(k=[1, 2], v=["a", "c"])))
    assert bag(target.rows()) == bag([(1, "a"), (2, "c")]) and target.rows_written_since(marks) == 1


def test_a_merge_does_not_take_a_text_that_is_too_long_for_the_stored_one(run, target):
    target.run("create table t (k int8, v varchar(3)); insert into t values (1, 'abc')")
    with pytest.raises(cd.CascadeError, match="too long"):
        run(target.sink(table(k=[1], v=["abcd"]), "merge", on="k"))
