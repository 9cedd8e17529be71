from collections import Counter

import polars as pl
import pytest
from generators.random_flows import compare
from oracles.rows import bag, table

import cascade_dagster as cd

QUICK_SEEDS = [*range(13), 25, 28]  # The last two are the first to split again and to trap rows.


@pytest.mark.parametrize(
    "seeds", [QUICK_SEEDS, pytest.param(range(13, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_flows_give_duckdbs_rows_by_every_means(tmp_path_factory, seeds):
    seen = sum((compare(seed, tmp_path_factory.mktemp("flow")) for seed in seeds), Counter())
    assert all(seen[what] for what in ("shuffled", "split", "spilled", "split_again", "trapped")), seen


@pytest.fixture(params=[{"workers": 2}, {"workers": 2, "partitions": 2, "spill_threshold": 4}])
def settings(request):
    return request.param


def test_a_join_that_is_crossed_with_a_filter_of_itself(run, settings):
    rows = table(k=[1, 2, 2, None])
    counted = rows.join(rows.group_by("k").aggregate(n=cd.count()), on="k", how="left")
    crossed = counted.filter(pl.col("n") == 1).join(counted.select(other="k"), how="cross")
    assert bag(run(crossed, **settings)) == bag([(1, 1, other) for other in (1, 2, 2, None)])


def test_a_join_on_floats_that_is_joined_to_itself(run, settings):
    floats = [0.0, -0.0, float("nan")] * 3
    pairs = table(k=floats).join(table(r=floats), left_on="k", right_on="r")
    groups = pairs.join(pairs.select("k", s="r"), on="k").group_by("s").aggregate(n=cd.count())
    assert bag(run(groups.select("n"), **settings)) == bag([(36 * 36,), (9 * 9,)])


def test_threads_that_share_one_table(run, settings):
    rows = table(k=[1, None])
    assert bag(run(cd.merge(rows, rows.filter(pl.col("k").is_not_null())), **settings)) == bag([(1,), (1,), (None,)])
