"""Aggregates over files that are large enough for the kernels, against DuckDB."""

import os
import signal
import threading
from decimal import Decimal

import polars as pl
import pytest
from oracles.rows import bag, in_order, sql

import cascade_dagster as cd

ROWS = 2_200_000


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, n = tmp_path_factory.mktemp("tables"), pl.int_range(ROWS)
    pl.select(
        k=pl.when(n % 101 > 0).then(n % 1000),
        v=pl.when(n % 7 > 0).then(n % 13),
        x=pl.when(n == 5).then(float("nan")).when(n % 2 == 0).then(-0.0).otherwise(0.0),
        price=(n % 500 / 4).cast(pl.Decimal(15, 2)),
    ).write_parquet(folder / "facts.parquet")
    keys = [None, 1, 1, *range(500, 1100)]
    pl.DataFrame({"k": keys, "name": [f"n{(k or 0) % 5}" for k in keys]}).write_parquet(folder / "names.parquet")
    return folder


def chosen(result):
    return [choice.chosen for choice in result.metrics.choices]


@pytest.mark.parametrize("nulls_equal", [False, True])
@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
def test_joins_and_aggregators(run, files, how, nulls_equal):
    facts, names = (cd.read_parquet(files / f"{name}.parquet") for name in ("facts", "names"))
    joined = facts.filter(pl.col("v").is_null() | (pl.col("v") != 3)).join(
        names, on="k", how=how, nulls_equal=nulls_equal
    )
    result = run(
        joined.group_by("k").aggregate(
            n=cd.count(), total=cd.sum("price"), mean=cd.mean("price"), kinds=cd.n_unique("v"), most=cd.max("x")
        )
    )
    key = "f.k" if how in ("semi", "anti") else "coalesce(f.k, n.k)"
    expected = sql(f"""select {key}, count(*), sum(price), avg(price), count(distinct v), max(x)
        from (from '{files}/facts.parquet' where v is distinct from 3) f {how} join '{files}/names.parquet' n
        on f.k {"is not distinct from" if nulls_equal else "="} n.k group by 1""")
    assert bag(result) == bag(expected)


def test_nan_is_not_skipped_by_statistics_and_zero_has_one_sign(run, files):
    facts = cd.read_parquet(files / "facts.parquet")
    assert in_order(run(facts.filter(pl.col("x") > 1).aggregate(n=cd.count()))) == [(1,)]
    groups = run(facts.group_by("x").aggregate(n=cd.count())).table("out")
    assert sorted(map(str, groups["x"].to_pylist())) == ["0.0", "nan"]


def test_errors_name_their_stage(run, files):
    facts = cd.read_parquet(files / "facts.parquet")
    with pytest.raises(cd.CascadeError, match=r"Stage 'narrow'.*conversion"):
        run(facts.with_columns(pl.col("k").cast(pl.Int8)).named("narrow").aggregate(n=cd.max("k")))
    for huge in (pl.lit(2**62), pl.lit(Decimal(9 * 10**37), pl.Decimal(38, 0))):
        with pytest.raises(cd.CascadeError, match="overflow"):
            run(facts.with_columns(huge=huge).group_by("k").aggregate(total=cd.sum("huge")))


@pytest.mark.slow
def test_keys_that_take_far_more_memory_than_the_file_shows(run, tmp_path):
    """The file holds the long text once, but a hash table would hold it for each key."""
    n = pl.int_range(1_100_000)
    text = pl.when(n < 40_000).then(pl.lit("x" * 10_000)).otherwise(pl.lit(""))
    pl.select(k=n, text=text.cast(pl.Categorical)).cast({"text": pl.String}).write_parquet(tmp_path / "a.parquet")
    groups = cd.read_parquet(tmp_path / "a.parquet").group_by("k", "text").aggregate(n=cd.count())
    result = run(groups.aggregate(n=cd.sum("n")), memory="800MB")
    assert in_order(result) == [(1_100_000,)]


def test_an_interruption_stops_a_join_whose_rows_are_all_dropped(run, files):
    facts = cd.read_parquet(files / "facts.parquet")
    pairs = facts.select("v", a="k").join(facts.select("v", b="k"), on="v")
    (interruption := threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT))).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run(pairs.filter(pl.col("a") + pl.col("b") == -1).aggregate(n=cd.count()), memory="8GB")
    finally:
        interruption.cancel()


@pytest.mark.parametrize("nulls_equal", [False, True])
@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
def test_an_aggregate_that_is_joined_to_filtered_rows(run, files, how, nulls_equal):
    facts, names = (cd.read_parquet(files / f"{name}.parquet") for name in ("facts", "names"))
    totals = facts.group_by("k", "v").aggregate(n=cd.count()).filter(pl.col("n") > 144)
    joined = names.filter(pl.col("name") < "n2").join(totals, on="k", how=how, nulls_equal=nulls_equal)
    result = run(joined.group_by("name").aggregate(rows=cd.count(), keys=cd.sum("k")))
    key = "n.k" if how in ("semi", "anti") else "coalesce(n.k, t.k)"
    expected = sql(f"""select name, count(*), sum({key}) from (from '{files}/names.parquet' where name < 'n2') n
        {how} join (select k, v from '{files}/facts.parquet' group by all having count(*) > 144) t
        on n.k {"is not distinct from" if nulls_equal else "="} t.k group by 1""")
    assert bag(result) == bag(expected)


@pytest.mark.parametrize("memory", ["256MB", "400MB"])
def test_rows_that_do_not_fit_are_aggregated_as_they_are_read(run, files, memory):
    facts = cd.read_parquet(files / "facts.parquet")
    result = run(
        facts.filter(pl.col("v") > 2).group_by("k").aggregate(n=cd.count(), total=cd.sum("price")), memory=memory
    )
    expected = sql(f"select k, count(*), sum(price) from '{files}/facts.parquet' where v > 2 group by all")
    assert bag(result) == bag(expected) and "partly aggregated first" in chosen(result)
    with pytest.raises(cd.CascadeError, match=r"Stage 'narrow'.*conversion"):
        run(
            facts.with_columns(pl.col("k").cast(pl.Int8)).named("narrow").aggregate(a=cd.max("k"), b=cd.sum("price")),
            memory=memory,
        )
