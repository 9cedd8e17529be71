"""A replaced SQLite table gets only the rows that differ."""

from pathlib import Path

import polars as pl
import pytest
from kits import table_kit
from oracles.difference_laws import *  # noqa: F403
from oracles.rows import bag, table

import cascade_dagster as cd


@pytest.fixture
def target(tmp_path):
    return table_kit.Sqlite(tmp_path)


def test_a_run_with_nothing_changed_reads_no_source_and_leaves_the_file(run, target, tmp_path):
    pl.DataFrame({"k": [1, 2]}).write_parquet(tmp_path / "in.parquet")
    sink = target.sink(cd.read_parquet(tmp_path / "in.parquet"))
    run(sink)
    before = Path(target.path).read_bytes()
    assert run(sink).metrics.source_rows == 0 and Path(target.path).read_bytes() == before


@pytest.mark.parametrize(
    ("declared", "rival"),
    [
        ("(k integer, v text collate nocase)", "'A'"),
        ("(k integer primary key, v text) without rowid", "'other'"),
        ("(k integer, v text)", "x'61'"),
        ("(k, v)", "1"),
    ],
)
def test_a_rivals_update_is_undone(run, target, declared, rival):
    target.run(f"create table t {declared}")
    sink = target.sink(table(k=[1, 2, 3], v=["a", "1", "c"]))
    run(sink)
    target.run(f"update t set v = {rival} where k < 3")
    marks = target.marks()
    run(sink)
    assert bag(target.rows()) == bag([(1, "a"), (2, "1"), (3, "c")]) and target.rows_written_since(marks) == 2


def test_a_table_that_cannot_be_read_or_whose_trigger_meddles_is_replaced_whole(run, target):
    run(target.sink(table(k=[1, 2, 3])))
    target.run("update t set k = 'text' where k = 1")
    run(target.sink(table(k=[1, 2, 3])))
    target.run("create trigger g after delete on t begin update t set k = k + 10; end")
    run(target.sink(table(k=[2, 3, 4])))
    assert bag(target.rows()) == bag([(2,), (3,), (4,)])
