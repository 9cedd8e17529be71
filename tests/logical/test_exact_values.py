"""Totals, quantiles and comparisons that Polars would wrap or round, against Python's own integers and fractions."""

import datetime as dt
import operator
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate, product

import pandas as pd
import polars as pl
import pytest
from generators.random_flows import scaled_down

import cascade_dagster as cd

a, b, v = pl.col("a"), pl.col("b"), pl.col("v")
NOON = dt.datetime(2025, 3, 1, 12)
NOON_NS = 1_740_830_400 * 10**9
TICKS = {"ms": 10**6, "us": 10**3, "ns": 1}
ORDERS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def stored_as(numbers, dtype):
    """A column whose values are stored as these integers."""
    if dtype.is_decimal():
        return pl.Series([None if n is None else Decimal(f"{n}e-{dtype.scale}") for n in numbers], dtype=dtype)
    return pl.Series(numbers, dtype=pl.Int64 if dtype.is_temporal() else dtype).cast(dtype)


@pytest.fixture(params=["in memory", "as if large", "on disk"])
def computed(request, engine, tmp_path):
    """Gives the rows of a flow over these `v`. They are one group, in the order of `t`, and followed by nulls."""

    def compute(values, flow):
        values = values.extend_constant(None, 400) if request.param == "on disk" else values
        pl.DataFrame({"v": values}).with_row_index("t").with_columns(k=1).write_parquet(tmp_path / "in.parquet")
        pipe = flow(cd.read_parquet(tmp_path / "in.parquet"))
        with scaled_down(hold=4000 if request.param == "on disk" else None, is_large=request.param == "as if large"):
            rows = pipe.collect(engine=engine(workers=0))
        return rows.sort("t") if "t" in rows else rows

    return compute


LARGEST = {
    pl.Int32(): 2**31 - 1,
    pl.UInt32(): 2**32 - 1,
    pl.Int64(): 2**63 - 1,
    pl.UInt64(): 2**64 - 1,
    pl.Duration("ns"): 2**63 - 1,
    pl.Decimal(38, 2): 10**38 - 1,
}
TOTALS = {
    "aggregate": lambda rows: rows.group_by("k").aggregate(total=v.sum()),
    "beside a whole group": lambda rows: rows.aggregate(total=v.filter(v.is_not_null()).sum(), m=cd.median("t")),
    "pivot": lambda rows: rows.group_by().pivot("k", v.sum(), [1]).rename({"1": "total"}),
    "over": lambda rows: rows.with_columns(total=v.sum().over("k")),
    "cum_sum": lambda rows: rows.group_by("k", sort_by="t").with_columns(total=v.cum_sum(reverse=True)),
    "rolling": lambda rows: rows.with_columns(total=v.sum().rolling("t", period="4i").over("k", order_by="t")),
}


def a_few_quick(cases, every):
    return [pytest.param(*case, marks=pytest.mark.slow if place % every else ()) for place, case in enumerate(cases)]


@pytest.mark.parametrize(("kind", "dtype"), a_few_quick(product(TOTALS, LARGEST), 13), ids=str)
def test_a_total_is_right_or_an_error(computed, kind, dtype):
    most = LARGEST[dtype]
    totals = computed(stored_as([most - 3, None, 3], dtype), TOTALS[kind])["total"]
    assert (totals.dtype, totals.to_physical().max()) == (dtype, most)
    for too_large in ([most, 1], [most] * 4):
        with pytest.raises(cd.CascadeError, match="overflow"):
            computed(stored_as(too_large, dtype), TOTALS[kind])


def test_only_the_whole_total_must_fit(computed):
    values = pl.Series([2**62, 2**62, 2**62, -(2**62), -(2**62)])
    assert computed(values, TOTALS["aggregate"])["total"].to_list() == [2**62]


def test_running_sums_of_narrow_integers_and_booleans(computed):
    def flow(rows):
        return rows.group_by(sort_by="t").with_columns(sums=v.cum_sum(), counts=(v > 0).cum_sum(), n=(v > 0).sum())

    rows = computed(pl.Series([127] * 5, dtype=pl.Int8), flow).head(5)
    assert rows["sums"].to_list() == list(accumulate([127] * 5))
    assert rows.select("counts", "n").row(4) == (5, 5)
    assert rows.select("sums", "counts", "n").dtypes == [pl.Int64, pl.UInt32, pl.UInt32]


PAIR = pl.concat_list(a, b)


@pytest.mark.parametrize("dtype", [pl.Int32(), pl.UInt64()], ids=str)
@pytest.mark.parametrize(
    "total",
    [
        pl.sum_horizontal(pl.all()),
        pl.cum_sum_horizontal(pl.all()).struct["b"],
        PAIR.list.sum(),
        pl.concat_arr(a, b).arr.sum(),
        PAIR.list.eval(pl.element().cum_sum()).list.last(),
        pl.struct(x=PAIR).struct.with_fields(y=pl.field("x").list.agg(pl.element().sum())).struct["y"],
        PAIR.list.eval(pl.element().rolling_sum(2)).list.last(),
        PAIR.list.eval(pl.element().rolling_sum_by(pl.int_range(pl.len()), "2i")).list.last(),
    ],
)
def test_totals_within_a_row(total, dtype):
    def computed(last):
        rows = pl.DataFrame({"a": [LARGEST[dtype] - 1], "b": [last]}, {"a": dtype, "b": dtype})
        return cd.from_table(rows).select(total).collect(), rows.select(total)

    ours, by_polars = computed(1)
    assert (ours.schema, ours.item()) == (by_polars.schema, LARGEST[dtype])
    with pytest.raises(cd.CascadeError, match=f"Stage 'select' .*: overflow: a total does not fit in {dtype}"):
        computed(2)


def test_means_products_and_selectors():
    rows = cd.from_table(pl.DataFrame({"a": pl.Series([2**31 - 1] * 3, dtype=pl.Int32), "b": [2**20, 2**42, 0]}))
    assert rows.select(pl.mean_horizontal(a, a)).collect()["a"].to_list() == [2**31 - 1] * 3
    assert rows.aggregate(b.product()).collect().item() == 0
    for too_large in (a.product(), a.sort().cum_prod(), a.cast(pl.Decimal(38, 20)).product(), pl.all().sum()):
        with pytest.raises(cd.CascadeError, match="overflow"):
            rows.aggregate(too_large).collect()
    one = rows.filter(b == 0).with_columns(pl.all().sum().over("b").name.suffix("_sum")).collect()
    assert one.to_dicts() == [{"a": 2**31 - 1, "b": 0, "a_sum": 2**31 - 1, "b_sum": 0}]
    with pytest.raises(cd.CascadeError, match="overflow"):
        rows.group_by().with_columns(pl.all().sum()).collect()


def quantile(numbers, share):
    ordered = sorted(number for number in numbers if number is not None)
    rank, weight = divmod(Fraction(str(share)) * (len(ordered) - 1), 1)
    return ordered[rank] + (weight and weight * (ordered[rank + 1] - ordered[rank]))


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (pl.Decimal(38, 2), [10**33 + 7, -(10**33), 11, None, 10**33 + 2]),
        (pl.Datetime("ns", "Asia/Tokyo"), [NOON_NS + 1, -(2**63) + 1, NOON_NS + 401, None, 2**63 - 3]),
        (pl.Datetime("us"), [253_402_300_799_999_999] * 2 + [99]),
        (pl.Duration("ns"), [2**60 + 1]),
    ],
    ids=str,
)
def test_quantiles_keep_every_digit(computed, dtype, numbers):
    shares = [0, 0.25, 0.5, 0.99, 1]
    named = {str(share): cd.quantile("v", share) for share in shares}
    rows = computed(stored_as(numbers, dtype), lambda rows: rows.group_by("k").aggregate(**named))
    for share in shares:
        result, expected = rows[str(share)], quantile(numbers, share)
        if dtype.is_decimal():
            assert Fraction(result.item()) == Fraction(expected, 100)
        else:
            assert result.dtype == dtype
            assert abs(result.to_physical().item() - expected) <= Fraction(1, 2)
    nulls = computed(stored_as([None], dtype), lambda rows: rows.aggregate(m=cd.median("v")))
    assert nulls.rows() == [(None,)]


def test_polars_own_quantiles_of_times(computed):
    methods = ["nearest", "lower", "higher", "midpoint", "linear", "equiprobable"]
    offsets = pl.Series([70, 10, 30, 150, 110, None])
    quantiles = {method: v.quantile(0.4, method) for method in methods} | {"median": v.median()}
    rows = computed(
        (offsets + NOON_NS).cast(pl.Datetime("ns")), lambda rows: rows.group_by("k").with_columns(**quantiles)
    )
    expected = offsets.to_frame("v").select(**quantiles).row(0)
    assert rows.select(pl.col(list(quantiles)).to_physical() - NOON_NS).row(0) == pytest.approx(expected)


def test_the_median_of_large_integers_is_never_rounded(computed):
    def median(numbers, values=v):
        return computed(pl.Series(numbers), lambda rows: rows.aggregate(m=cd.median(values))).item()

    assert median([1, 4, 3, 2**62 + 1]) == 3.5
    assert median([2**62] * 3) == 2**62
    with pytest.raises(cd.CascadeError, match=r"cast them to pl.Decimal\(38, 0\)"):
        median([1, 2**53 + 1, 2**62])
    assert median([2**62, 2**62 + 1], v.cast(pl.Decimal(38, 0))) == Fraction(2**63 + 1, 2)


def times(kind, unit):
    """A column around noon, with the ends of its range, and its values in nanoseconds."""
    noon = NOON_NS // TICKS[unit]
    last = 2**63 - 1 if unit == "ns" else 253_402_300_799 * 10**9 // TICKS[unit]
    ticks = [-noon - 1, noon - 1, noon, noon + 1, noon + 1000, last]
    return stored_as(ticks, kind(unit)), [tick * TICKS[unit] for tick in ticks]


def numbers(values, dtype):
    return pl.Series(values, dtype=dtype), values


DATES = [NOON.date(), dt.date.max, dt.date.min]
LONG = [-(2**63), -(2**53) - 1, 0, 2**53, 2**53 + 1, 2**63 - 1]
FLOATS = [-(2.0**63), -(2.0**53), 0.5, 2.0**53, 2.0**63, float("inf")]
MIXED = {
    "ms us": (times(pl.Datetime, "ms"), times(pl.Datetime, "us")),
    "ns us": (times(pl.Datetime, "ns"), times(pl.Datetime, "us")),
    "durations": (times(pl.Duration, "ms"), times(pl.Duration, "ns")),
    "ns date": (
        times(pl.Datetime, "ns"),
        (pl.Series(DATES), [(d - dt.date(1970, 1, 1)).days * 86_400 * 10**9 for d in DATES]),
    ),
    "integer float": (numbers(LONG, pl.Int64), numbers(FLOATS, pl.Float64)),
    "float integer": (numbers(FLOATS, pl.Float32), numbers(LONG, pl.Int64)),
    "scales": (
        numbers([Decimal("0.5"), Decimal("1"), Decimal("1.000000000000000000000000000001")], pl.Decimal(38, 30)),
        numbers([Decimal(0), Decimal(1), Decimal(10**30)], pl.Decimal(38, 0)),
    ),
}


@pytest.mark.parametrize("types", MIXED)
def test_columns_of_two_types_are_compared_exactly(types):
    (left, xs), (right, ys) = MIXED[types]
    pairs = (
        left.extend_constant(None, 1).to_frame("a").join(right.to_frame("b"), how="cross", maintain_order="left_right")
    )
    tests = [test(a, b) for test in ORDERS] + [a.is_between(b, b), a.ne_missing(b)]
    rows = cd.from_table(pairs).select(test.alias(str(n)) for n, test in enumerate(tests)).collect().rows()
    expected = [(*(test(x, y) for test in ORDERS), x == y, x != y) for x in xs for y in ys]
    assert rows == expected + [(*[None] * 7, True)] * len(ys)


@pytest.mark.parametrize("types", MIXED)
@pytest.mark.parametrize(
    "test", [pytest.param(test, marks=[pytest.mark.slow] * (test != operator.lt)) for test in ORDERS]
)
def test_filters_by_constants_of_another_type(tmp_path, types, test):
    """Each row is a row group, which its bounds may rule out."""
    (left, xs), (right, ys) = MIXED[types]
    left.to_frame("a").with_row_index("n").write_parquet(tmp_path / "a.parquet", row_group_size=1)
    for place, y in enumerate(ys):
        constant = pl.lit(y).cast(right.dtype) if types == "durations" else pl.lit(right[place])
        rows = cd.read_parquet(tmp_path / "a.parquet").filter(test(a, constant)).collect()
        assert sorted(rows["n"]) == [n for n, x in enumerate(xs) if test(x, y)], y


def test_a_constant_of_another_unit_still_skips_row_groups(run, tmp_path):
    times(pl.Datetime, "ns")[0].to_frame("a").write_parquet(tmp_path / "a.parquet", row_group_size=1)
    since = cd.param("since", pl.Datetime("us"))
    result = run(cd.read_parquet(tmp_path / "a.parquet").filter(a > since), params={"since": NOON})
    assert result.table("out").num_rows == result.metrics.source_rows - 1 == 3


@pytest.mark.parametrize("types", MIXED)
@pytest.mark.parametrize("on", [None, "k"])
def test_range_joins_of_two_types(types, on):
    (left, xs), (right, ys) = MIXED[types]
    points = left.to_frame("a").with_row_index("i").with_columns(k=1)
    ranges = (
        right.to_frame("b").join(right.to_frame("end"), how="cross", maintain_order="left_right").with_row_index("j")
    )
    others = cd.from_table(ranges.with_columns(k=1) if on else ranges)
    rows = cd.from_table(points).join(others, on=on, where=a.is_between("b", "end", closed="left")).collect()
    spans = list(product(ys, ys))
    expected = [(i, j) for i, x in enumerate(xs) for j, (start, end) in enumerate(spans) if start <= x < end]
    assert sorted(rows.select("i", "j").rows()) == expected


def test_times_that_are_computed_within_a_comparison():
    moments = stored_as([NOON_NS + 1, NOON_NS + 1002], pl.Datetime("ns"))
    rows = cd.from_table(
        pl.DataFrame({"a": moments, "b": moments[[0, 0]], "open": pl.Series([None, None], dtype=moments.dtype)})
    )
    step = dt.timedelta(microseconds=1)
    tests = rows.select(
        later=a > b + step,
        gap=a - b > step,
        filled=pl.coalesce("open", a, dt.datetime.max) > NOON,
        chosen=pl.when(a > b).then(NOON).otherwise(a) == NOON,
        listed=a.is_in([NOON, NOON + step]),
        nested=pl.concat_list(a) == pl.concat_list(a.dt.cast_time_unit("us")),
    )
    assert tests.collect().rows() == [(False, False, True, False, False, False), (True, True, True, True, False, False)]


def test_comparisons_of_several_columns_at_once():
    rows = cd.from_table({"a": [2**53 + 1], "b": [0.5], "v": [2.0**53]})
    both = pl.col("a", "b")
    tests = rows.select(any=pl.any_horizontal(v < both), listed=pl.concat_list(both > v))
    assert tests.collect().rows() == [(True, [True, False])]
    assert rows.select((both > v).name.prefix("is_")).collect().to_dicts() == [{"is_a": True, "is_b": False}]


def test_keys_and_tolerances_in_two_units(engine):
    fine = cd.from_table(pl.DataFrame({"a": stored_as([NOON_NS, NOON_NS + 5, NOON_NS + 6], pl.Datetime("ns"))}))
    coarse = cd.from_table({"a": [NOON], "w": [1]})
    assert fine.join(coarse, on="a").collect().height == 1
    assert fine.keep("a", among=cd.KeySet("s")).collect(engine=engine(key_sets={"s": [NOON]})).height == 1
    assert fine.join_asof(coarse, on="a", tolerance=pd.Timedelta(5, "ns"), how="inner").collect().height == 2


WIDE = pl.Decimal(38, 0)


@pytest.mark.parametrize(
    ("dtype", "expression", "expected"),
    [
        (WIDE, lambda values: values.sum(), [5, 5, 4]),
        (WIDE, lambda values: values.filter(a > 2).sum(), [3, 3, 4]),
        (WIDE, lambda values: values.product(), [6, 6, 4]),
        (pl.Int64, lambda values: values.product(), [6, 6, 4]),
        (pl.Int64, lambda values: values.cum_prod(), [2, 6, 4]),
        (pl.Int64, lambda values: values.cum_prod().max(), [6, 6, 4]),
        (pl.Int128, lambda values: values.cum_sum(), [2, 5, 4]),
        (pl.Int128, lambda values: pl.sum_horizontal(values, a), [4, 6, 8]),
        (WIDE, lambda values: pl.concat_list(values).list.sum(), [2, 3, 4]),
        (pl.Int64, lambda values: values.cast(pl.Duration("ns")).median().to_physical(), [2, 2, 4]),
        (pl.Int64, lambda values: values.cast(pl.Duration("ns")).rolling_median(2).to_physical(), [None, 2, None]),
        (pl.Int64, lambda values: values < a.cast(pl.Float64) + 0.5, [True] * 3),
        (pl.Int64, lambda values: values.is_between(a - 0.5, 3), [True, True, False]),
    ],
)
def test_a_function_within_an_exact_expression_is_called_once_for_a_row(run, dtype, expression, expected):
    def counted(value):
        cd.counter("calls").add()
        return value

    values = a.cast(dtype).map_elements(counted, dtype)
    rows = cd.from_table({"k": [1, 1, 2], "a": [2, 3, 4]}).group_by("k", sort_by="a")
    result = run(rows.with_columns(result=expression(values).cast(pl.Int64)).sort("a"), workers=0)
    assert result.table("out")["result"].to_pylist() == expected
    assert result.metrics.counters["calls"] == 3


def test_a_total_of_a_functions_values_needs_no_order_and_still_overflows():
    total = a.map_elements(lambda value: value, WIDE).sum()
    assert cd.from_table({"a": stored_as([1, 2], WIDE)}).aggregate(total).collect().item() == 3
    with pytest.raises(cd.CascadeError, match="overflow"):
        cd.from_table({"a": stored_as([10**38 - 1] * 4, WIDE)}).aggregate(total).collect()


@pytest.mark.parametrize("dtype", [pl.Datetime("ns", "UTC"), pl.Duration("ns")], ids=str)
def test_rolling_medians_of_times_are_exact(computed, dtype):
    windows = {"by_rows": v.rolling_median(2), "by_time": v.rolling_median_by("t", "2i")}
    values = stored_as([NOON_NS + 1, NOON_NS + 3, NOON_NS + 8], dtype)
    rows = computed(values, lambda rows: rows.group_by("k", sort_by="t").with_columns(**windows)).head(3)
    assert rows["by_rows"].equals(stored_as([None, NOON_NS + 2, NOON_NS + 5], dtype))
    assert rows["by_time"].equals(stored_as([NOON_NS + 1, NOON_NS + 2, NOON_NS + 5], dtype))


@pytest.mark.parametrize("dtype", [pl.Datetime("ns"), pl.Duration("ns")], ids=str)
def test_medians_of_lists_of_times_are_exact(dtype):
    lists = pl.Series([[1, NOON_NS + 1, NOON_NS + 3, 2**63 - 1], [None] * 4, None]).cast(pl.List(dtype))
    rows, expected = (
        cd.from_table({"a": lists, "b": lists.list.to_array(4)}),
        stored_as([NOON_NS + 2, None, None], dtype),
    )
    assert rows.select(a.list.median()).collect()["a"].equals(expected, check_dtypes=True)
    if dtype == pl.Duration:
        assert rows.select(b.arr.median()).collect()["b"].equals(expected, check_dtypes=True)
    else:
        with pytest.raises(cd.CascadeError, match="as a float"):
            rows.select(b.arr.median()).collect()


@pytest.mark.parametrize("median", [v.rolling_median(1), pl.concat_list(v).list.median()], ids=["rolling", "list"])
def test_a_median_that_a_float_would_round_is_an_error(median):
    def medians(values):
        return cd.from_table({"v": values}).group_by(sort_by="v").with_columns(median).collect()["v"].to_list()

    assert medians(stored_as([-125 * 10**16], pl.Decimal(38, 18))) == [-1.25]
    with pytest.raises(cd.CascadeError, match="over 15 digits"):
        medians(stored_as([10**18 + 1], pl.Decimal(38, 2)))


def test_a_rolling_median_of_times_too_far_apart_is_an_error():
    rows = cd.from_table({"v": stored_as([1, NOON_NS + 1], pl.Datetime("ns"))}).group_by(sort_by="v")
    with pytest.raises(cd.CascadeError, match="coarser unit"):
        rows.with_columns(v.rolling_median(2)).collect()


def test_name_keep_gives_the_first_columns_name():
    rows = cd.from_table({"a": [0.5], "b": [2], "v": [3]})
    assert rows.group_by("b").aggregate(pl.sum("v").name.keep()).collect().to_dicts() == [{"b": 2, "v": 3}]
    assert rows.group_by((1 + b).name.keep()).aggregate(pl.len()).collect().to_dicts() == [{"b": 3, "len": 1}]
    assert rows.select((a < b).name.keep()).collect().to_dicts() == [{"a": True}]


@pytest.mark.parametrize("option", [{"maintain_order": True}, {"order_by": "b"}, {"dropna": False}])
def test_an_option_of_another_library_becomes_no_key(option):
    rows = cd.from_table({"a": [1], "b": [2]})
    with pytest.raises(cd.CascadeError, match=f"{next(iter(option))} is no option here"):
        rows.group_by("a", **option)
    with pytest.raises(cd.CascadeError, match="order_by is no option here"):
        rows.group_by("a").with_columns(b.sum(), order_by="b")
