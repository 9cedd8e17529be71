"""What `engine.plan` says of the next run, against what that run then does."""

from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from oracles.rows import bag, sql

import cascade_dagster as cd

k, v = pl.col("k"), pl.col("v")


@pytest.fixture
def days(tmp_path):
    """Adds or rewrites one day's file of 1,000 rows."""
    (tmp_path / "days").mkdir()

    def write(day, shift=0):
        n = pl.int_range(1000)
        pl.select(k=n % 10, v=n + 1000 * day + shift).write_parquet(tmp_path / f"days/{day:03}.parquet")

    write.path = tmp_path / "days"
    for day in range(3):
        write(day)
    return write


def never_called(value):
    raise AssertionError("planning called a function")


def double(value):
    return 2 * value


def test_the_plan_names_the_files_and_counts_the_rows_that_the_run_will_read(engine, days):
    flow = cd.Flow("f", {"out": cd.read_parquet(days.path).each(double, ["v"], {"w": int}, reuse=True)})
    assert engine().plan(flow).source_rows == engine(workers=0).run(flow).metrics.source_rows == 3000

    unchanged = engine(workers=0).plan(flow)
    assert unchanged.source_rows == 0 and "will run" not in str(unchanged) and "stage" not in str(unchanged)

    days(3)
    days(1, shift=1)
    (days.path / "000.parquet").unlink()
    plan = engine(workers=0).plan(flow)
    assert "with 1,000 calls: 1 new file, 1 changed file, 1 removed file" in str(plan)
    assert "(new: 003.parquet; changed: 001.parquet; removed: 000.parquet)" in str(plan)
    assert str(engine(workers=0).plan(flow)) == str(plan)
    result = engine(workers=0).run(flow)
    assert plan.source_rows == result.plan.source_rows == result.metrics.source_rows == 2000


def test_planning_calls_no_function_and_leaves_nothing(engine, days, tmp_path):
    rows = cd.read_parquet(days.path).each(never_called, ["v"], {"w": int}, reuse=True)
    plan = engine().plan(cd.Flow("f", {"out": rows.group_by("k").aggregate(total=cd.sum("w"))}))
    assert "will run whole, with 3,000 calls: nothing of it was kept" in str(plan)
    assert [path.name for path in (tmp_path / "storage").rglob("*") if path.is_file()] == ["lock"]


def test_the_plan_follows_a_change_through_the_flows_own_outputs(engine, days):
    staged = cd.read_parquet(days.path).with_columns(u=v + 1).checkpoint("staged")
    flow = cd.Flow("f", {"out": staged.each(double, ["u"], {"w": int}, reuse=True)})
    engine(workers=0).run(flow)
    assert engine(workers=0).plan(flow).source_rows == 0
    days(3)
    plan = engine(workers=0).plan(flow)
    assert "will be partly reused, and partly run, for about 1,000 rows" in str(plan)
    assert plan.source_rows == engine(workers=0).run(flow).metrics.source_rows == 2000


def test_the_plan_does_not_take_keys_for_unchanged_while_their_rows_are_yet_to_be_written(engine, days):
    staged = cd.read_parquet(days.path).with_columns(u=v // 10)
    flow = cd.Flow("f", {"staged": staged, "out": staged.group_by("u", sort_by="v").with_columns(n=pl.len())})
    engine(workers=0).run(flow)
    days(3)
    plan = engine(workers=0).plan(flow)
    assert "will be reused" not in str(plan)
    assert plan.source_rows >= engine(workers=0).run(flow).metrics.source_rows == 2000


def test_the_plan_says_what_always_runs(engine, days):
    flow = cd.Flow("f", {"out": cd.read_parquet(days.path).each(double, ["v"], {"w": int})})
    engine(workers=0).run(flow)
    plan = engine(workers=0).plan(flow)
    assert "will run whole: `double` is Python and not marked `reuse`" in str(plan) and plan.source_rows == 3000


@pytest.mark.slow
def test_states_are_folded_as_they_gather_and_stay_right(run, days, tmp_path):
    totals = (
        cd.read_parquet(days.path)
        .with_columns(kind=v % 3)
        .group_by("k", sort_by="v")
        .aggregate(total=cd.sum("v"), mean=v.mean(), last=cd.last("v"), kinds=cd.n_unique("kind"))
    )
    query = f"select k, sum(v), avg(v), max(v), count(distinct v % 3) from '{days.path}/*.parquet' group by k"
    run(totals, workers=0)
    for day in range(3, 36):
        days(day)
        result = run(totals, workers=0)
        assert result.metrics.source_rows == 1000
    assert bag(result) == bag(sql(query))
    assert len(list((tmp_path / "storage/_cascade/kept").rglob("*.arrows"))) <= 16

    days(2, shift=5)
    (days.path / "020.parquet").unlink()
    result = run(totals, workers=0)
    assert bag(result) == bag(sql(query)) and result.metrics.source_rows <= 16_000


def test_a_result_too_large_to_keep_is_computed_only_for_new_files(engine, days):
    shared = cd.read_parquet(days.path).join(cd.from_table({"k": range(10), "name": list("abcdefghij")}), on="k")
    flow = cd.Flow("f", {"even": shared.filter(v % 2 == 0), "odd": shared.filter(v % 2 == 1)})
    engine(reuse_limit="400kB").run(flow)
    days(3)
    result = engine(reuse_limit="400kB").run(flow)
    assert result.metrics.source_rows <= 1020
    assert sorted(result.table("odd")["v"].to_pylist()) == list(range(1, 4000, 2))


def fails_on_junk(value):
    if value % 1000 == 7 or (value == 1500 and Path("outage").exists()):
        raise ValueError("no answer")
    return value


def test_calls_that_fail_again_change_nothing_above_them(engine, days, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    answers = cd.read_parquet(days.path).each(fails_on_junk, ["v"], {"w": int}, reuse=True, trap="junk")
    flow = cd.Flow("f", {"answers": answers})

    def run():
        result = engine(workers=0).run(flow)
        files = {path.name for path in (tmp_path / "storage/answers").glob("*.parquet")}
        return files, result.table("answers").num_rows, result.metrics.trapped["junk"]

    Path("outage").touch()
    first = run()
    assert first[1:] == (2996, 4) and run() == first

    Path("outage").unlink()
    days(3)
    files, rows, trapped = run()
    assert (rows, trapped) == (3996, 4) and len(files & first[0]) == 2


def test_the_names_of_files_follow_their_count(engine, days, tmp_path):
    def export(label):
        pl.select(k=pl.int_range(10), label=pl.lit(label)).write_parquet(tmp_path / "labels.parquet")

    flow = cd.Flow("f", {"out": cd.read_parquet(days.path).join(cd.read_parquet(tmp_path / "labels.parquet"), on="k")})
    export("old")
    engine(workers=0).run(flow)
    export("new")
    days(3)
    assert "1 new file (003.parquet), the rows of" in str(engine(workers=0).run(flow).plan)


def test_starting_to_compare_a_table_is_not_told_as_a_change_of_its_columns(engine, tmp_path):
    def export(first_value):
        n = pl.int_range(10_000)
        pl.select(k=n // 10, v=pl.when(n == 0).then(first_value).otherwise(n)).write_parquet(tmp_path / "all.parquet")

    ranks = cd.sql(
        "select k, rank() over (partition by k // 2 order by v) as r from t",
        t=cd.read_parquet(tmp_path / "all.parquet"),
    )
    flow = cd.Flow("f", {"out": ranks})
    export(0)
    engine(workers=0).run(flow)
    export(5)
    plan = str(engine(workers=0).run(flow).plan)
    assert "cached in another way" in plan and "the columns of" not in plan


def test_a_further_source_is_told_as_an_edit(engine, days):
    rows = cd.read_parquet(days.path)
    engine(workers=0).run(cd.Flow("f", {"out": rows}))
    with_more = cd.merge(rows, cd.read_parquet(days.path / "000.parquet"))
    assert "will run whole: the flow changed" in str(engine(workers=0).plan(cd.Flow("f", {"out": with_more})))


def test_dagster_says_why_it_writes_anew_what_the_engine_wrote(days, tmp_path):
    flow, storage = cd.Flow("f", {"out": cd.read_parquet(days.path).filter(v > 5)}), str(tmp_path / "storage")
    cd.Engine(storage, workers=0).run(flow)
    cascade = cd.CascadeResource(storage=storage, workers=0)
    resources = {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}
    (event,) = dg.materialize([cd.flow_assets(flow)], resources=resources).get_asset_materialization_events()
    assert "engine.run" in event.materialization.metadata["reuse"].value
