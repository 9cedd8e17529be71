"""What the planner may assume of an expression: only what is known to be safe."""

import functools
import operator

import numpy as np
import polars as pl
import pytest
from oracles.rows import bag, in_order, table

import cascade_dagster as cd

v, w = pl.col("v"), pl.col("w")
GROUPS = table(k=[1, 1, 1], v=[3.0, 1.0, 2.0], w=[1, 2, 3]).group_by("k")


@pytest.mark.parametrize(
    "expression",
    [
        *(v.ewm_mean(alpha=0.5), v.interpolate(), pl.int_range(pl.len()), v.rank("ordinal"), v.reverse(), v.arg_max()),
        *(v.cum_count(), v.forward_fill(), v.is_first_distinct(), v.head(1).sum(), v.get(0), v.rle_id()),
        *(v.shift() + v.sort().first(), v.first().abs().name.suffix("s"), v.cast(str).str.join(), v.shuffle(seed=1)),
        *(v.top_k(2).first(), v.sort().unique().first(), (v.sort() * w).sum(), v.implode().list.first()),
        v.map_batches(lambda values: values, pl.Float64),
    ],
    ids=str,
)
def test_what_may_depend_on_order_needs_sort_by(expression):
    for stage in (GROUPS.with_columns, GROUPS.aggregate):
        with pytest.raises(cd.CascadeError, match="sort_by"):
            stage(x=expression)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ((v - v.mean()).abs().sum().round(1), 2),
        (v.filter(w > 1).max() + pl.len(), 5),
        (v.sort_by(w).diff().last(), 1),
        (v.sort().cum_sum().cast(int).last(), 6),
        (v.rank().max(), 3),
        (v.get(w.arg_max()) + v.is_in(w.cast(float).implode()).sum() + v.append(v).n_unique(), 8),
        (v.unique().implode().list.len(), 3),
        (pl.when(v.is_duplicated()).then(1).otherwise(v.quantile(0.5)).std(), 0),
        (v.fill_null(strategy="mean").top_k(2).sum(), 5),
        (pl.corr(v, w).round(1), -0.5),
        (v.map_elements(abs, pl.Float64).n_unique(), 3),
        (pl.struct(v, w).struct.field("w").min_by(v), 2),
    ],
    ids=str,
)
def test_what_is_known_not_to_needs_none(run, expression, expected):
    assert in_order(run(GROUPS.aggregate(x=expression))) == [(1, expected)]


def test_a_window_cannot_hand_sorted_values_to_unsorted_rows():
    with pytest.raises(cd.CascadeError, match="sort_by"):
        GROUPS.with_columns(x=v.sort().cum_sum())


def test_a_seeded_sample_of_each_group(run):
    groups = table(k=[1, 1], v=[5, 5]).group_by("k", sort_by="v")
    assert in_order(run(groups.aggregate(x=v.sample(1, seed=1).first()))) == [(1, 5)]
    with pytest.raises(cd.CascadeError, match="random"):
        groups.aggregate(x=v.sample(1))


@pytest.mark.parametrize("join", [operator.or_, operator.and_, operator.add])
@pytest.mark.slow
def test_a_thousand_terms(run, tmp_path, join):
    pl.DataFrame({"v": [1, 2000]}).write_parquet(tmp_path / "in.parquet")
    terms = (v < cd.param("most", int, 2) + number for number in range(1000))
    condition = functools.reduce(join, terms).cast(bool)
    assert in_order(run(cd.read_parquet(tmp_path / "in.parquet").unique().filter(condition))) == [(1,)]


def test_an_enums_order_skips_no_row_group(run, tmp_path):
    pl.DataFrame({"v": ["high", "low", "medium"]}).write_parquet(tmp_path / "in.parquet")
    source, levels = cd.read_parquet(tmp_path / "in.parquet"), pl.Enum(["low", "medium", "high"])
    for condition in (v.is_in(pl.Series(["low", "medium"], dtype=levels).implode()), v <= pl.lit("medium", levels)):
        assert bag(run(source.filter(condition))) == bag([("low",), ("medium",)])


def counted(value):
    cd.counter("seen").add()
    return value in cd.KeySet("few") and np.int64(value) in cd.KeySet("few")


@pytest.mark.parametrize("workers", [0, 2])
def test_counters_and_key_sets_work_inside_an_expression(run, tmp_path, workers):
    (keys := tmp_path / "keys.txt").write_text("1\n2\n")
    pipe = table(v=range(5000)).filter(v.map_elements(counted, pl.Boolean))
    result = run(pipe, workers=workers, key_sets={"few": keys})
    assert bag(result) == bag([(1,), (2,)]) and result.metrics.counters["seen"] == 5000


def test_values_that_grow_are_made_in_runs(run):
    rows = table(n=[1, None, 300_000, 2, 300_000])
    sizes = rows.select(a=pl.int_ranges("n").list.len(), b=pl.lit("x").str.pad_end(pl.col("n")).str.len_bytes())
    assert in_order(run(sizes, memory="128MB")) == [(n, n) for n in (1, None, 300_000, 2, 300_000)]


@pytest.mark.parametrize("path", [None, "one.parquet"])
def test_text_that_is_cast_to_categories_is_stored_as_them(run, tmp_path, path):
    names = table(k=[1, 1, 2], v=["b", "a", "b"]).with_columns(v.cast(pl.Categorical))
    pipe = names.group_by("v", sort_by="k").aggregate(all=cd.collect("v")).sort("v")
    result = run(pipe.write_parquet(path and tmp_path / path))
    expected = pl.DataFrame(
        {"v": ["a", "b"], "all": [["a"], ["b", "b"]]}, {"v": pl.Categorical, "all": pl.List(pl.Categorical)}
    )
    assert "becomes Categorical" in str(result.plan)
    for found in (pl.read_parquet(result.path("out")), pl.DataFrame(result.table("out"))):
        assert found.schema == expected.schema and found.equals(expected)
    assert "becomes Categorical" not in str(run(names.each_batch(lambda batch: batch)).plan)
