"""As-of and range joins, windows and quantiles on groups of any size, pivots, and expressions as keys."""

import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest
from generators.random_flows import scaled_down
from oracles.rows import bag, in_order, sql, table

import cascade_dagster as cd

k, t, v = pl.col("k"), pl.col("t"), pl.col("v")
MIDNIGHT = dt.datetime(2025, 3, 29)


def skewed(rows, seed=0):
    """Nine in ten have one key. `t` is unique, and a fifth of `v` are null."""
    random = np.random.default_rng(seed)
    keys = np.where(random.random(rows) < 0.9, 7, random.integers(20, size=rows))
    frame = pl.DataFrame({"k": keys, "t": random.permutation(rows) * 3, "v": random.integers(-50, 50, rows)})
    return frame.with_columns(k=pl.when(k != 3).then(k), v=pl.when(t % 5 != 0).then(v))


@pytest.fixture(params=["fits", pytest.param("does not fit", marks=pytest.mark.slow)])
def sized(request, run):
    def run_sized(pipe):
        is_large = request.param == "does not fit"
        with scaled_down(hold=30_000 if is_large else None):
            result = run(
                pipe, workers=0, **{"partitions": 2, "flow": {"disable": ["hash_join", "key_sets"]}} if is_large else {}
            )
        assert bool(result.metrics.spill_rows) == is_large
        return result

    return run_sized


@pytest.mark.parametrize(("direction", "sign"), [("backward", ">="), ("forward", "<=")])
@pytest.mark.parametrize("by", [(), "k"])
def test_as_of_joins(sized, direction, sign, by):
    a, b = skewed(4000), skewed(3000, 1).select("k", t=t + 1, w="v").drop(*["k"] * (not by))
    found = sized(cd.from_table(a).join_asof(cd.from_table(b), on="t", by=by, direction=direction))
    on = f"{'a.k = b.k and' if by else ''} a.t {sign} b.t"
    assert bag(found) == bag(sql(f"select a.*, w from a asof left join b on {on}", a=a, b=b))


@pytest.mark.parametrize("how", ["left", "inner", "semi", "anti"])
def test_as_of_joins_by_expressions(run, how):
    a, b = skewed(400), skewed(300, 1).select(j=k, u=t, w="v")
    options = {"left_on": t - 20, "right_on": pl.col("u") * 2, "by": [[k % 3], [pl.col("j") % 3]], "how": how}
    matched = "a asof left join b on k % 3 = j % 3 and t - 20 >= u * 2"
    where = {"left": "true", "anti": "u is null"}.get(how, "u is not null")
    expected = sql(f"select {'*' if how in ('left', 'inner') else 'a.*'} from {matched} where {where}", a=a, b=b)
    assert bag(run(cd.from_table(a).join_asof(cd.from_table(b), **options))) == bag(expected)


@pytest.mark.parametrize("tolerance", ["5m", dt.timedelta(minutes=5)])
def test_the_nearest_row_within_a_tolerance(run, tolerance):
    def at(*minutes):
        return [None if each is None else MIDNIGHT + dt.timedelta(minutes=each) for each in minutes]

    quotes = cd.from_table(
        pl.DataFrame({"since": at(20, None, 0), "price": [2, 9, 1]}).cast({"since": pl.Datetime("ms")})
    )
    trades = table(n=range(5), at=at(4, 10, 16, None, 26))
    pipe = trades.join_asof(quotes, left_on="at", right_on="since", direction="nearest", tolerance=tolerance)
    assert in_order(run(pipe.sort("n").select("price"))) == [(1,), (None,), (2,), (None,), (None,)]


@pytest.mark.parametrize("how", ["inner", "left", "semi", "anti"])
@pytest.mark.parametrize(
    ("where", "on"),
    [
        (t.is_between("low", "high"), "t between low and high"),
        ((t < pl.col("high")) & (t + 9 > pl.col("low")), "t < high and t + 9 > low"),
    ],
    ids=["within", "overlapping"],
)
def test_range_joins_with_a_few_long_ranges(sized, how, where, on):
    a = skewed(3000)
    b = skewed(2500, 1).select(low=t * 2 - 500, high=t * 2 - 500 + pl.when(t % 997 == 0).then(3000).otherwise(v // 8))
    found = sized(cd.from_table(a).join(cd.from_table(b), where=where, how=how))
    assert bag(found) == bag(sql(f"from a {how} join b on {on}", a=a, b=b))


def test_a_range_join_does_not_try_every_pair(run):
    """Which would be 90 billion."""
    points, ranges = table(x=range(300_000)), cd.from_table(pl.select(low=pl.int_range(300_000) * 2))
    ranges = ranges.with_columns(high=pl.col("low") + 2)
    pipe = points.join(ranges, where=pl.col("x").is_between("low", "high")).aggregate(n=cd.count())
    assert in_order(run(pipe)) == [(449_999,)]


def test_a_condition_that_bounds_nothing_is_refused():
    with pytest.raises(cd.CascadeError, match="how='cross'"):
        table(a=[1]).join(table(b=[1]), where=pl.col("a") != pl.col("b"))


SO_FAR = "(w rows unbounded preceding)"
WINDOWS = {
    "shifted": (v.shift(2), "lag(v, 2) over w"),
    "next": (v.shift(-1, fill_value=0), "lead(v, 1, 0) over w"),
    "gap": (t.diff(), "t - lag(t) over w"),
    "total": (v.cum_sum(), f"case when v is not null then sum(v) over {SO_FAR} end"),
    "least": (v.fill_null(99).cum_min(), f"min(coalesce(v, 99)) over {SO_FAR}"),
    "number": (pl.int_range(pl.len()), "row_number() over w - 1"),
    "rank": (
        v.rank("min", descending=True),
        "case when v is not null then rank() over (g order by v desc nulls last) end",
    ),
    "before": (v.forward_fill(), f"last(v ignore nulls) over {SO_FAR}"),
    "after": (v.backward_fill(), "first(v ignore nulls) over (w rows between current row and unbounded following)"),
    "by_rows": (v.rolling_mean(7, min_samples=1), "avg(v) over (w rows 6 preceding)"),
    "by_time": (
        v.fill_null(0).rolling_sum_by(pl.from_epoch(t), "1m"),
        "sum(coalesce(v, 0)) over (w range 59 preceding)",
    ),
    "share": (t / t.sum(), "t / sum(t) over g"),
    "above": (v - v.median(), "v - median(v) over g"),
    "session": ((t.diff() > 3).fill_null(True).cum_sum(), f"sum(coalesce(gap > 3, true)::int) over {SO_FAR}"),
}


@pytest.mark.parametrize("keys", [["k"], []])
@pytest.mark.parametrize("form", ["group_by", "over"])
def test_windows(sized, keys, form):
    rows, exprs = skewed(4000), {name: expr for name, (expr, _) in WINDOWS.items()}
    pipe = cd.from_table(rows).group_by(keys, sort_by="t").with_columns(**exprs)
    if form == "over":
        pipe = cd.from_table(rows).with_columns(**{n: e.over(keys or None, order_by="t") for n, e in exprs.items()})
    frames = f"window g as ({'partition by k' * bool(keys)}), w as ({'partition by k' * bool(keys)} order by t)"
    with_gaps = f"select *, t - lag(t) over w as gap from r {frames}"
    expected = f"select k, t, v, {', '.join(text for _, text in WINDOWS.values())} from ({with_gaps}) {frames}"
    assert bag(sized(pipe)) == bag(sql(expected, r=rows).rename_columns(["k", "t", "v", *WINDOWS]))


def test_over_in_a_filter_and_with_several_groupings(run):
    rows = skewed(500)
    pipe = cd.from_table(rows).filter(t == t.max().over("k"), pl.len().over(v % 2) > 1)
    expected = "from r qualify t = max(t) over (partition by k) and count(*) over (partition by abs(v % 2)) > 1"
    assert bag(run(pipe)) == bag(sql(expected, r=rows))
    with pytest.raises(cd.CascadeError, match="order_by"):
        cd.from_table(rows).with_columns(v.shift().over("k"))


@pytest.mark.parametrize("keys", [["k"], []])
def test_quantiles(sized, keys):
    rows = skewed(9000).with_columns(f=(t - 999).sqrt().fill_nan(None))
    made = {"a": cd.quantile("f", 0.95), "b": cd.median("v"), "c": cd.quantile(t * 2, 0), "n": cd.count()}
    columns = "quantile_cont(f, 0.95), median(v), min(t * 2), count(*), quantile_disc(v, 1)"
    found = sized(cd.from_table(rows).group_by(keys).aggregate(**made, d=v.quantile(1)))
    assert bag(found) == bag(sql(f"select {'k, ' * bool(keys)}{columns} from r group by all", r=rows))


def test_a_pivot_takes_the_values_in_the_data_or_those_given(run):
    sales = table(shop=["a", "a", "b", "c"], year=[2025, 2024, 2025, None], total=[1, 2, 3, 4])
    found = run(sales.group_by("shop").pivot("year", cd.sum("total")).sort("shop")).table("out")
    assert found.to_pydict() == {
        "shop": ["a", "b", "c"],
        "null": [None, None, 4],
        "2024": [2, None, None],
        "2025": [1, 3, None],
    }
    counted = sales.group_by("shop").pivot("year", cd.count(), [2025, 1999])
    assert counted.schema == {"shop": pl.String, "2025": pl.Int64, "1999": pl.Int64}
    assert bag(run(counted)) == bag([("a", 1, 0), ("b", 1, 0), ("c", 0, 0)])
    assert bag(run(counted.unpivot(index="shop").filter(pl.col("value") > 0))) == bag(
        [("a", "2025", 1), ("b", "2025", 1)]
    )


def test_a_pivot_of_too_many_values_is_refused(run):
    with pytest.raises(cd.CascadeError, match="1,000"):
        run(table(k=[1] * 1001, c=range(1001)).group_by("k").pivot("c", cd.count()))


def test_a_pivot_follows_its_data_from_run_to_run(run, tmp_path):
    (tmp_path / "in").mkdir()
    pipe = cd.read_parquet(tmp_path / "in").group_by("k").pivot("c", cd.count())
    for values, expected in [("a", {"a": [1]}), ("ab", {"a": [2], "b": [1]})]:
        pl.DataFrame({"k": 1, "c": list(values)}).write_parquet(tmp_path / "in" / f"{values}.parquet")
        assert run(pipe).table("out").to_pydict() == {"k": [1], **expected}


def test_expressions_as_keys_and_inputs(run):
    rows = skewed(500).with_columns(at=pl.from_epoch(t * 600))
    daily = cd.from_table(rows).group_by(pl.col("at").dt.date(), odd=t % 2).aggregate(total=cd.sum(v * t))
    assert list(daily.schema) == ["at", "odd", "total"]
    assert bag(run(daily)) == bag(sql('select "at"::date, t % 2, sum(v * t) from r group by all', r=rows))
    joined = cd.from_table(rows).join(table(rest=[0, 1], name=["even", "odd"]), left_on=t % 2, right_on="rest")
    assert bag(run(joined)) == bag(sql("select *, t % 2, ['even', 'odd'][t % 2 + 1] from r", r=rows))
    assert in_order(run(table(x=[-3, 1, -2]).sort(cd.desc(pl.col("x").abs())))) == [(-3,), (-2,), (1,)]


def test_pivots_by_empty_text_and_nan(run):
    for values, names in ((["", "a"], ["empty", "a"]), ([1.5, float("nan")], ["1.5", "NaN"])):
        found = run(table(k=[1, 1], c=values, v=[10, 20]).group_by("k").pivot("c", cd.sum("v"))).table("out")
        assert found.to_pylist() == [{"k": 1, names[0]: 10, names[1]: 20}]


def test_a_pivot_that_is_joined_to_its_own_input_with_an_op_for_each_grouping(run):
    rows = table(k=[1, 1, 2], c=["a", "b", "a"]).unique()
    pipe = rows.group_by("k").pivot("c", cd.count()).join(rows.group_by("k").aggregate(n=cd.count()), on="k")
    assert bag(run(pipe, flow={"ops": "groupings"})) == bag([(1, 1, 1, 2), (2, 1, 0, 1)])


def test_a_pivot_calls_a_function_before_it_once(run):
    calls = []
    rows = table(k=[1, 1, 2], v=[1, 2, 3]).each(lambda v: calls.append(v) or v % 2, "v", {"c": int})
    found = run(rows.join(rows.group_by("k").pivot("c", cd.count()), on="k").select("v", "0", "1"), workers=0)
    assert bag(found) == bag([(1, 1, 1), (2, 1, 1), (3, 0, 1)]) and len(calls) == 3


def test_each_side_of_a_join_may_have_its_own_expression(run):
    rows = table(a=[1, 2], b=[3, 9])
    assert in_order(run(rows.join(rows, on=[[pl.col("a") + 2], ["b"]], how="semi"))) == [(1, 3)]


def test_windows_as_keys_and_inputs(run):
    rows = table(k=[1, 1, 2], v=[1, 2, 9])
    assert bag(run(rows.group_by(n=pl.len().over("k")).aggregate(most=cd.max(v.sum().over("k"))))) == bag(
        [(2, 3), (1, 9)]
    )
    with pytest.raises(cd.CascadeError):
        rows.with_columns(v.sum().over(pl.int_range(pl.len()) // 2))


@pytest.mark.parametrize("others", [10, 40])
def test_is_between_is_exact_however_pairs_are_found(run, others):
    a = pl.DataFrame({"k": [1] * 100, "t": 1500}).cast({"t": pl.Datetime("us")})
    b = pl.DataFrame({"k": [1] + [2] * others, "low": 1700, "high": 5}).cast(
        {"low": pl.Datetime("us"), "high": pl.Datetime("ms")}
    )
    found = run(cd.from_table(a).join(cd.from_table(b), on="k", where=t.is_between("low", "high")))
    assert found.table("out").num_rows == 0  # in milliseconds, `t` and `low` would be equal


def test_a_keys_literals_are_not_shown(run):
    grouped = table(email=["a"]).group_by(id=(pl.col("email") + "s3cr3t").hash()).aggregate(n=cd.count()).sort("n")
    plan = run(grouped, flow={"ops": "groupings"}, partitions=2).plan
    assert "s3cr3t" not in str(plan) + plan.to_dot() + plan.to_svg()


def test_a_selector_sees_the_columns_that_polars_would(run):
    frame, row = pl.DataFrame({"k": [1, 1], "x": [1, 2], "y": [10, 20]}), pl.sum_horizontal(cs.integer())
    rows, x = cd.from_table(frame), pl.col("x")
    totals = [
        pl.all().max(),
        pl.nth(1).sum().alias("nth"),
        row.sum().alias("row"),
        pl.col("k", "y").min().name.prefix("_"),
    ]
    expected = frame.group_by("k").agg(*totals, more=(x * 100).sum())
    assert pl.DataFrame(run(rows.group_by("k").aggregate(*totals, more=cd.sum(x * 100))).table("out")).equals(expected)
    assert bag(run(rows.group_by(z=x * 0 + 1000).aggregate(s=cd.sum(row)))) == bag([(1000, 35)])
    in_window = rows.group_by(x % 1, sort_by=-x).with_columns(pl.all().max().name.prefix("max_"), s=row)
    assert in_order(run(in_window.sort(pl.col("k", "x")))) == [(1, 1, 10, 1, 2, 20, 12), (1, 2, 20, 1, 2, 20, 23)]
    assert bag(run(rows.select(row.max().over(cs.starts_with("k"))))) == bag([(23,), (23,)])
    with pytest.raises(cd.CascadeError, match="must choose one column"):
        rows.sort(cs.integer())
    assert in_order(run(rows.sort(cd.desc(pl.nth(1))).select("x"))) == [(2,), (1,)]
    assert bag(run(rows.group_by(k % 2).aggregate(pl.all().max()))) == bag([(1, 2, 20)])
    has_nulls = pl.any_horizontal(pl.all().is_null()).sum().over("k")
    assert bag(run(rows.select(n=has_nulls))) == bag([(0,), (0,)])


def test_an_expression_is_not_refused_for_what_it_would_make_of_no_rows(run):
    frame, n = pl.DataFrame({"k": [1, 1], "price": [Decimal("1.50"), Decimal("2.50")], "n": [1, 3]}), pl.col("n")
    values = {"a": (pl.col("price") * n).sum() / n.sum(), "b": n.get(0), "c": (n.sum() / pl.len()).cast(pl.Int64)}
    for keys in (["k"], []):
        groups, expected = cd.from_table(frame).group_by(keys, sort_by="n"), (Decimal("2.25"), 1, 2)
        assert in_order(run(groups.aggregate(**values).select(*values))) == [expected]
        assert in_order(run(groups.with_columns(**values).select(*values))) == [expected] * 2
    assert in_order(run(cd.from_table(frame).select(values["a"].over("k")))) == [expected[:1]] * 2


def test_more_totals_of_a_large_group(sized):
    frame = skewed(4000).with_columns(e=(t % 3).cast(str).cast(pl.Enum(["2", "0", "1"])), d=v.cast(pl.Duration("ms")))
    totals = {
        "gap": pl.col("d").diff().mean(),
        "some": v.filter(t > 3000).n_unique(),
        "filled": v.drop_nulls().n_unique(),
        "last": v.drop_nulls().last(),
        "most": pl.col("e").max().cast(str),
        "spread": (v > 5).std().round(6),
        "across": pl.sum_horizontal(pl.col("t", "v")).sum(),
    }
    rows, in_time = cd.from_table(frame).group_by("k", sort_by="t"), frame.sort("t")
    assert bag(sized(rows.aggregate(**totals))) == bag(in_time.group_by("k").agg(**totals).to_arrow())
    beside = in_time.select("t", **{name: each.over("k") for name, each in totals.items()})
    assert bag(sized(rows.with_columns(**totals).select("t", *totals))) == bag(beside.to_arrow())


def test_rolling_windows_that_polars_copies_are_taken_a_few_groups_at_a_time(run):
    frame = pl.select(t=pl.int_range(3000)).with_columns(k=t % 30, v=t % 97)
    value = (v - v.mean()).abs().max().round(6).rolling("t", period="900i")
    with scaled_down(hold=200_000):
        found = run(cd.from_table(frame).select("t", value.over("k", order_by="t")), workers=0)
        assert bag(found) == bag(frame.select("t", value.over("k")).to_arrow()) and found.metrics.spill_rows
        with pytest.raises(cd.CascadeError, match="a window this wide"):
            run(cd.from_table(frame).group_by(sort_by="t").with_columns(value), workers=0)
        tied, value = frame.with_columns(u=t // 2), v.filter(v > 5).sum().rolling("u", period="30i")
        found = run(cd.from_table(tied).group_by(sort_by="t").with_columns(value), workers=0)
        assert bag(found) == bag(tied.with_columns(value).to_arrow()) and found.metrics.spill_rows


def test_text_behind_nulls_is_not_shuffled(run):
    frame = pl.select(t=pl.int_range(3000)).with_columns(
        k=t % 10, v=pl.when(t % 10 == 0).then(pl.lit("x" * 999)).otherwise(pl.lit(""))
    )
    blanked = cd.from_table(frame).with_columns(pl.when(t == 0).then(v).alias("v"))
    found = run(blanked.with_columns(t.shift().over("k", order_by="t").alias("before")), partitions=3)
    assert bag(found) == bag([(n, n % 10, None if n else "x" * 999, n - 10 if n > 9 else None) for n in range(3000)])
    assert found.metrics.shuffle_bytes < 200_000
