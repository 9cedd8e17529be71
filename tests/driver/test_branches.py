"""A branch gives the rows that production would after the same writes, and changes no byte outside itself."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from kits import mock_s3, table_kit
from kits.branch_kit import untouched
from oracles.rows import table

import cascade_dagster as cd

KINDS = [table_kit.Parquet, table_kit.Delta, table_kit.Sqlite, pytest.param(table_kit.Iceberg, marks=pytest.mark.slow)]


@pytest.fixture
def world(tmp_path):
    """The folder of all that is not the branch's."""
    (tmp_path / "world/production").mkdir(parents=True)
    return tmp_path / "world"


@pytest.fixture
def production(world):
    return cd.Engine(world / "production", workers=0)


@pytest.fixture
def branch(tmp_path, world):
    return cd.Engine(tmp_path / "branch", branch_of=world / "production", workers=0)


def write(engine, sink, **options):
    return engine.run(cd.Flow("f", {"out": sink}), **options)


def rows(engine, pipe, *columns):
    return sorted(pipe.select(*columns or ("k", "v")).collect(engine=engine).rows())


def replacing(target):
    return target.sink(table(k=[2, 3], v=[21, 30]))


def appending(target):
    return target.sink(table(k=[2, 3], v=[21, 30]), "append")


def merging(target):
    return target.sink(table(k=[1, 2, 3], v=[0, 21, 30]), "merge", on="k", delete=pl.col("v") == 0)


def appending_what_is_lacking(target):
    return target.sink(table(k=[2, 3], v=[21, 30]).join(target.read(), on="k", how="anti"), "append")


WRITES = {
    replacing: [(2, 21), (3, 30)],
    appending: [(1, 10), (2, 20), (2, 21), (3, 30)],
    merging: [(2, 21), (3, 30)],
    appending_what_is_lacking: [(1, 10), (2, 20), (3, 30)],
}


@pytest.mark.parametrize("change", WRITES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_write_goes_to_a_copy_that_the_branch_then_reads(production, branch, world, kind, change):
    target = kind(world)
    write(production, target.sink(table(k=[1, 2], v=[10, 20])))
    with untouched(world):
        assert rows(branch, target.read()) == [(1, 10), (2, 20)]
        branch.plan(cd.Flow("f", {"out": change(target)}))
        result = write(branch, change(target))
        assert sorted(pl.DataFrame(result.table("out")).rows()) == WRITES[change]
        branch.vacuum()
        assert rows(branch, target.read()) == WRITES[change]
    write(production, target.sink(table(k=[9], v=[90])))
    production.vacuum()
    getattr(target, "vacuum", lambda: None)()
    with untouched(world):
        write(branch, target.sink(table(k=[4], v=[40]), "append"))
        assert rows(branch, target.read()) == [*WRITES[change], (4, 40)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["replace", "append"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_partition_replaces_only_its_own_rows(production, branch, world, kind, mode):
    target = kind(world)
    for key, value in (("a", 1), ("b", 2), ("c", 3)):
        write(production, target.sink(table(k=[value], v=[value]), mode), partition_key=key)
    with untouched(world):
        for key, value in (("b", 5), ("d", 6), ("b", 7), ("a", 8)):
            write(branch, target.sink(table(k=[value], v=[value]), mode), partition_key=key)
        assert rows(branch, target.read(), "k") == [(3,), (6,), (7,), (8,)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_table_that_production_lacks_is_made_only_in_the_branch(branch, world, kind):
    target = kind(world)
    with untouched(world):
        with pytest.raises(cd.CascadeError):
            rows(branch, target.read())
        write(branch, appending(target))
        write(branch, appending_what_is_lacking(target))
        assert rows(branch, target.read()) == [(2, 21), (3, 30)]
        with pytest.raises(cd.CascadeError, match="both be stored"):
            branch.run(cd.Flow("f", {"one": replacing(target), "two": appending(target)}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_after_a_failed_write_the_branch_still_follows_production(production, branch, world, kind):
    target = kind(world)
    write(production, target.sink(table(k=[1], v=[10])))
    with pytest.raises(cd.CascadeError, match="already written"):
        write(branch, target.sink(table(k=[2], v=[20]), "keep"))
    with pytest.raises(cd.CascadeError, match="division"):
        write(branch, target.sink(table(k=[2], v=[20]).filter(lambda key: key / 0, args=["k"]), "append"))
    write(production, target.sink(table(k=[5], v=[50])))
    assert rows(branch, target.read()) == [(5, 50)]
    write(branch, appending(target))
    assert rows(branch, target.read()) == [(2, 21), (3, 30), (5, 50)]


def test_assets_partitions_folders_and_globs_mix_both_storages(production, branch, world):
    def day(value):
        return cd.Flow(
            "f", {"out": table(k=[value]), "other": table(k=[value]).write_parquet(world / "d/{partition_key}")}
        )

    for key, value in (("a", 1), ("b", 2)):
        production.run(day(value), partition_key=key)
    (world / "link").symlink_to(world / "d")
    with untouched(world):
        for key, value in (("b", 3), ("c", 4)):
            branch.run(day(value), partition_key=key)
        paths = ("production/out", "production/out/*/*.parquet", "d", "d/**/*.parquet", "link", "../branch/out")
        for path in paths:
            assert rows(branch, cd.read_parquet(world / path), "k") == [(1,), (3,), (4,)], path
        assert rows(branch, cd.read_parquet(world / "d/[ab]"), "k") == [(1,), (3,)]
        assert rows(branch, cd.read_parquet(world / "**/*.parquet"), "k") == sorted([(1,), (3,), (4,)] * 3)
        for key, value in (("a", 1), ("b", 3)):
            copied = branch.run(cd.Flow("g", {"copy": cd.from_asset("out")}), partition_key=key)
            assert copied.table("copy")["k"].to_pylist() == [value]


def test_an_append_in_the_storage_one_file_and_a_key_set(production, tmp_path, world):
    def flow(value):
        keys = table(k=[value])
        return cd.Flow("f", {"log": keys.write_parquet(mode="append"), "keys": keys.write_csv(world / "keys.csv")})

    production.run(flow(1))
    settings = {"branch_of": world / "production", "workers": 0, "key_sets": {"chosen": world / "keys.csv"}}
    branch, chosen = cd.Engine(tmp_path / "branch", **settings), table(k=[1, 2]).keep("k", among=cd.KeySet("chosen"))
    with untouched(world):
        assert rows(branch, chosen, "k") == [(1,)]
        branch.run(flow(2))
        assert rows(branch, chosen, "k") == [(2,)]
        assert rows(branch, cd.from_asset("log"), "k") == [(1,), (2,)]


def doubled(key, log):
    with Path(log).open("a") as calls:
        calls.write(f"{key} ")
    return 2 * key


def test_calls_that_production_paid_for_are_not_made_again(production, branch, world, tmp_path):
    def flow(keys):
        return table(k=keys, log=[str(tmp_path / "log")] * len(keys)).each(
            doubled, ["k", "log"], {"v": int}, reuse=True
        )

    write(production, flow([1, 2]))
    with untouched(world):
        assert sorted(write(branch, flow([1, 2, 3])).table("out")["v"].to_pylist()) == [2, 4, 6]
        branch.vacuum(keep_in_use=True)
    write(production, flow([3]))
    assert (tmp_path / "log").read_text().split() == ["1", "2", "3", "3"]


@pytest.mark.parametrize("has_path", [False, True])
def test_restore_and_vacuum_stay_within_the_branch(production, branch, world, has_path):
    path = world / "t" if has_path else None
    for value in (1, 2):
        write(production, table(k=[value]).write_parquet(path))
    stored = cd.read_parquet(path or world / "production/out")
    with untouched(world):
        assert [version.id for version in branch.history("out")] == [2, 1]
        branch.restore(path or "out", 1)
        assert rows(branch, stored, "k") == [(1,)]
        write(branch, table(k=[3]).write_parquet(path))
        branch.restore("out", branch.history(path or "out")[1].id)
        branch.vacuum()
        assert rows(branch, stored, "k") == [(1,)]


def test_a_copy_of_production_used_as_a_branch_does_not_vacuum_its_sinks(production, branch, world, tmp_path):
    for value in (1, 2):
        write(production, table(k=[value]).write_parquet(world / "t"))
    shutil.copytree(world / "production", tmp_path / "branch")
    with untouched(world):
        branch.vacuum()


def test_a_commit_that_production_left_unfinished_stays_so(production, branch, world):
    write(production, table(k=[1]))
    head = world / "production/.out.versions/_head.manifest"
    head.write_text(head.read_text().replace('"pending":null', '"pending":{}'))
    assert '"pending":{}' in head.read_text()
    with untouched(world):
        assert rows(branch, cd.from_asset("out"), "k") == rows(branch, cd.read_parquet(world / "production/out"), "k")
        assert write(branch, table(k=[2]).write_parquet(mode="append")).table("out").num_rows == 2


def test_sqlite_queries_join_the_branchs_tables_with_productions_present_ones(branch, world):
    target = table_kit.Sqlite(world)
    target.run(
        "create table t (k integer primary key, v integer, note text default 'new'); insert into t values (1, 10, 'old');"
        "create table names (k integer, name text); insert into names values (1, 'a'), (2, 'b');"
        "create view named as select name, v, note from t join names using (k)"
    )
    with untouched(world):
        write(branch, target.sink(table(k=[1, 2], v=[11, 20]), "merge", on="k"))
    target.run("update names set name = upper(name); update t set v = 0")
    with untouched(world):
        named = rows(branch, cd.read_database("named", target.uri), "name", "v", "note")
    assert named == [("A", 11, "old"), ("B", 20, "new")]


def test_what_an_sqlite_trigger_wrote_in_the_branch_stays(branch, world):
    target = table_kit.Sqlite(world)
    target.run(
        "create table t (k integer, v integer); create table audit (k integer); create table other (k integer);"
        "create trigger noted after insert on t begin insert into audit values (new.k); end"
    )
    write(branch, appending(target))
    target.run("insert into other values (7)")
    both = cd.read_database("select k from audit union all select k from other", target.uri)
    assert rows(branch, both, "k") == [(2,), (3,), (7,)]


@pytest.mark.slow
def test_a_branch_runs_day_after_day_on_workers(production, world, tmp_path):
    def flow(factor):
        orders = cd.read_parquet(world / "in").with_columns(v=pl.col("v") * factor)
        medians = orders.group_by("k").aggregate(v=cd.median("v"))
        return cd.Flow("f", {"orders": orders.write_parquet(world / "t"), "medians": medians})

    (world / "in").mkdir()
    branch = cd.Engine(tmp_path / "branch", branch_of=world / "production", workers=2)
    for day in range(4):
        pl.select(k=pl.int_range(3000) // 3 + 900 * day, v=pl.int_range(3000)).write_parquet(
            world / f"in/{day}.parquet"
        )
        production.run(flow(1))
        with untouched(world):
            branch.plan(flow(2))
            result = branch.run(flow(2))
        expected = pl.read_parquet(world / "in").with_columns(v=pl.col("v") * 2)
        assert rows(branch, cd.read_parquet(world / "t")) == sorted(expected.rows())
        assert rows(branch, cd.from_asset("medians")) == sorted(expected.group_by("k").median().rows())
    assert result.metrics.reused_share > 0


def test_a_parent_that_is_no_other_plain_storage_is_refused(branch, tmp_path):
    for parent in (tmp_path / "a", tmp_path / "a/b", tmp_path):
        with pytest.raises(cd.CascadeError, match="storage of its own"):
            cd.Engine(tmp_path / "a", branch_of=parent)
    with pytest.raises(cd.CascadeError, match="branch_of must be"):
        cd.Engine(tmp_path / "a", branch_of="")
    mistyped = cd.Engine(tmp_path / "a", branch_of=tmp_path / "world/prodution")
    with pytest.raises(cd.CascadeError, match=r"no storage at .*prodution"):
        write(mistyped, table(k=[1]).write_parquet(mode="append"))
    with pytest.raises(cd.CascadeError, match=r"no storage at .*prodution"):
        cd.from_asset("out").collect(engine=mistyped)
    write(branch, table(k=[1]))
    with pytest.raises(cd.CascadeError, match="is a branch itself"):
        write(cd.Engine(tmp_path / "a", branch_of=tmp_path / "branch"), table(k=[1]))


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [True, False])
def test_no_write_request_reaches_a_parent_on_s3(s3, tmp_path, is_remote):
    def flow(keys):
        new = table(k=keys, log=[str(tmp_path / "log")] * len(keys)).each(doubled, ["k", "log"], {"v": int}, reuse=True)
        sinks = {
            "log": new.write_parquet(mode="append"),
            "merged": new.write_parquet("s3://data/lake/merged", "merge", on="k"),
            "delta": new.write_delta("s3://data/lake/delta", "merge", on="k"),
            "database": new.write_database("t", f"sqlite:///{tmp_path}/world/t.db", "merge", on="k"),
        }
        return cd.Flow("f", sinks)

    cd.Engine("s3://data/production", workers=0).run(flow([1, 2]))
    mock_s3.requests.clear()
    s3.create_bucket(Bucket="branch")
    branch = cd.Engine("s3://branch/b" if is_remote else tmp_path / "b", branch_of="s3://data/production", workers=0)
    with untouched(tmp_path / "world"):
        branch.run(flow([2, 3]))
        branch.restore("log", branch.history("log")[0].id)
        branch.vacuum()
        assert rows(branch, cd.from_asset("log"), "k") == [(1,), (2,), (2,), (3,)]
        database = cd.read_database("t", f"sqlite:///{tmp_path}/world/t.db")
        for stored in (cd.read_parquet("s3://data/lake/merged"), cd.read_delta("s3://data/lake/delta"), database):
            assert rows(branch, stored) == [(1, 2), (2, 4), (3, 6)]
    assert {method for method, path, _ in mock_s3.requests if path.startswith("/data")} <= {"GET", "HEAD"}
    assert (tmp_path / "log").read_text().split() == ["1", "2", "3"]
