"""Flows that take the compiled path, as large ones do, against DuckDB and plain Python."""

import datetime as dt
import math
import random
from decimal import Decimal

import polars as pl
import pytest
from generators.random_flows import scaled_down
from oracles.rows import bag, in_order, sql

import cascade_dagster as cd
from cascade_dagster.kernels import key_table
from cascade_dagster.kernels.native import Kernel
from cascade_dagster.physical.strategies import aggregates

VALUES = {
    "int": (pl.Int64, [-(2**55), -3, 0, 1, 7, 2**55]),
    "extreme": (pl.Int64, [-(2**63), 2**63 - 1, 0]),
    "small": (pl.Int16, [-300, 0, 9]),
    "unsigned": (pl.UInt64, [0, 5, 2**55]),
    "float": (pl.Float64, [-1.5, -0.0, 0.0, 0.25, 8.0]),
    "odd": (pl.Float64, [math.nan, math.inf, -math.inf, 1.0]),
    "money": (pl.Decimal(12, 2), [Decimal("-9.99"), Decimal("0.10"), Decimal("1234567890.12")]),
    "wide": (pl.Decimal(38, 4), [Decimal(-(10**28)), Decimal("0.0001"), Decimal(10**29)]),
    "flag": (pl.Boolean, [False, True]),
    "day": (pl.Date, [dt.date(1900, 1, 1), dt.date(2030, 5, 6)]),
    "text": (pl.String, ["", "b", "a text of more than twelve bytes", "a text of more than twelve bytez"]),
}


def drawn(seed, rows=1500):
    draw = random.Random(seed)
    columns = {
        name: pl.Series([draw.choice([*values, None]) for _ in range(rows)], dtype=dtype)
        for name, (dtype, values) in VALUES.items()
    }
    keys = [None if draw.random() < 0.02 else int(draw.paretovariate(0.4)) % 400 for _ in range(rows)]
    return pl.DataFrame({"k": keys, "id": draw.sample(range(rows), rows), **columns})


ROWS = drawn(0)


@pytest.fixture(params=[None, pytest.param(20_000, marks=pytest.mark.slow)], ids=["in memory", "spilled"])
def compiled(request, kernels, run, monkeypatch):
    """Runs a pipe, and checks that it called a kernel."""
    calls, call = [], Kernel.__call__
    monkeypatch.setattr(key_table, "MIN_ROWS", 0)
    for least in ("SMALL", "_MIN_ROWS_PER_TABLE_GROUP"):
        monkeypatch.setattr(aggregates, least, 0)
    monkeypatch.setattr(Kernel, "__call__", lambda *args: calls.append(1) or call(*args))

    def run_compiled(pipe, room=1):
        calls.clear()
        with scaled_down(hold=request.param and room * request.param):
            result = run(pipe, workers=0, partitions=request.param and 1, flow={"disable": ["reuse"]})
        assert calls
        return pl.from_arrow(result.table("out"))

    return run_compiled


def by(columns, descending):
    return [cd.desc(column) if descending else column for column in columns]


def ordered_by(columns, descending, nulls_last=False):
    direction = f"{'desc' if descending else 'asc'} nulls {'last' if nulls_last else 'first'}"
    return "order by " + ", ".join(f"{column} {direction}" for column in columns)


def assert_same(actual, query, rows=ROWS, **others):
    """The query calls the `rows` t."""
    tables = {name: frame.to_arrow() for name, frame in {"t": rows, **others}.items()}
    assert bag(actual.to_arrow()) == bag(sql(query, **tables))


def test_totals_of_every_type(compiled):
    totals = {"count(*)": cd.count()}
    for name, (dtype, _) in VALUES.items():
        column = pl.col(name)
        totals[f"count({name})"] = cd.count(name)
        if name not in ("text", "wide"):
            totals[f"min({name})"], totals[f"max({name})"] = cd.min(name), cd.max(name)
            totals[f"coalesce(max({name}) filter ({name}::text != 'nan'), max({name}))"] = column.max()
        if dtype.is_numeric() and name != "extreme":
            totals[f"sum({name})"] = cd.sum(name)
            totals[f"coalesce(sum({name}) filter (flag), 0)"] = column.filter(pl.col("flag")).sum()
    for name in ("small", "float"):
        totals[f"avg({name})"], totals[f"stddev({name})"] = cd.mean(name), cd.std(name)
    totals["covar_samp(float, small)"] = pl.cov("float", pl.col("small").cast(pl.Float64))
    actual = compiled(cd.from_table(ROWS).group_by("k").aggregate(**totals), room=8)
    assert_same(actual, f"select k, {', '.join(totals)} from t group by k")
    assert all(actual.schema[f"max({name})"] == VALUES[name][0] for name in ("small", "unsigned", "money", "day"))


@pytest.mark.parametrize(("large", "dtype"), [(2**63 - 1, pl.Int64), (Decimal("9" * 36 + ".99"), pl.Decimal(38, 2))])
def test_a_sum_overflows_only_if_its_total_does(compiled, large, dtype):
    def total(signs):
        values = pl.Series([large if sign > 0 else type(large)(f"-{large}") for sign in signs], dtype=dtype)
        rows = cd.from_table(pl.DataFrame({"k": 1, "x": values}))
        return compiled(rows.group_by("k").aggregate(total=cd.sum("x")))["total"].item()

    assert total([1] * 5 + [-1] * 4) == large
    for count in (2, 3, 4):
        with pytest.raises(cd.CascadeError, match=r"overflow.*'total'"):
            total([1] * count)


@pytest.mark.parametrize("column", ["extreme", "odd", "float"])
def test_only_the_rows_that_cannot_win_are_dropped(compiled, column):
    rows = cd.from_table(ROWS)
    for descending, keep in ((False, "first"), (True, "first"), (False, "last")):
        kept = rows.unique(["k", "text"], keep=keep, sort_by=by([column, "id"], descending))
        is_last = keep == "last"
        order = ordered_by([column, "id"], descending != is_last, nulls_last=is_last)
        assert_same(compiled(kept, room=6), f"from t qualify row_number() over (partition by k, text {order}) = 1")
    last = rows.group_by("k", sort_by=[column, "id"]).aggregate(last=cd.last("text"))
    assert_same(compiled(last, room=4), f"select k, last(text {ordered_by([column, 'id'], False)}) from t group by k")
    best = compiled(rows.group_by("k").aggregate(best=cd.top_k(column, 3)), room=2)
    assert_same(best, f"select k, max({column}, 3) from t group by k")


def test_distinct_rows_and_counts(compiled):
    rows = cd.from_table(ROWS)
    for columns in (["k", "text", "odd"], ["k", "text", "money"]):
        assert_same(compiled(rows.select(*columns).unique()), f"select distinct {', '.join(columns)} from t")
    any_row = compiled(rows.unique(["k", "wide"]), room=6)
    assert_same(any_row.select("k", "wide"), "select distinct k, wide from t")
    assert_same(any_row, "from t semi join kept using (id)", kept=any_row)
    counted = rows.group_by("text").aggregate(keys=cd.n_unique("k"), rows=cd.count())
    assert_same(compiled(counted), "select text, count(distinct k), count(*) from t group by text")


def test_a_distinct_row_keeps_the_sign_of_its_zero(compiled):
    distinct = compiled(cd.from_table(pl.DataFrame({"x": [-0.0, -0.0]})).unique())
    assert [math.copysign(1, value) for value in distinct["x"]] == [-1]


@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
def test_joins(compiled, how):
    left = ROWS.select("k", "text", "id").head(500)
    repeating = drawn(1, 60).select("k", "text", other="id")
    for right, nulls_equal in ((repeating, False), (repeating.unique(["k", "text"], maintain_order=True), True)):
        options = {"on": ["k", "text"], "how": how, "nulls_equal": nulls_equal}
        for first, second in ((left, right), (right, left)):
            actual = compiled(cd.from_table(first).join(cd.from_table(second), **options))
            equals = "is not distinct from" if nulls_equal else "="
            keys = "coalesce(t.k, u.k) k, coalesce(t.text, u.text) as text, * exclude (k, text)"
            joined = f"t {how} join u on t.k {equals} u.k and t.text {equals} u.text"
            assert_same(actual, f"select {'*' if how in ('semi', 'anti') else keys} from {joined}", first, u=second)


def test_windows_and_whole_groups(compiled):
    value = pl.col("int")
    windows = {
        "int - lag(int) over so_far": value.diff(),
        "lead(text, 2) over so_far": pl.col("text").shift(-2),
        "day - lead(day) over so_far": pl.col("day").diff(-1).dt.total_days(),
        "if(int is null, null, sum(int) over so_far)": value.cum_sum(),
        "if(rises is null, null, sum(rises::int) over so_far)": (value.diff() > 0).cum_sum(),
        "count(odd) over so_far": pl.col("odd").cum_count(),
        "count(*) over whole - row_number() over so_far + 1": pl.len() - pl.int_range(pl.len()),
        "row_number() over so_far": pl.int_range(1, pl.len() + 1),
        "int - min(int) over whole": value - value.min(),
        "last_value(int ignore nulls) over so_far": value.forward_fill(),
        "first_value(text) over so_far": pl.col("text").first(),
    }
    rows = ROWS.with_columns(pl.col("id").mod(97).alias("k"))
    for order, descending in ((["extreme", "odd", "id"], False), (["day", "id"], True)):
        grouped = cd.from_table(rows).group_by("k", sort_by=by(order, descending))
        in_sql = ordered_by(order, descending)
        frames = f"window whole as (partition by k), so_far as (partition by k {in_sql})"
        with_rises = f"select *, int > lag(int) over so_far as rises from t {frames}"
        query = f"select * exclude rises, {', '.join(windows)} from ({with_rises}) {frames}"
        assert_same(compiled(grouped.with_columns(**windows)), query, rows)
        actual = compiled(grouped.aggregate(middle=cd.median("float"), all=cd.collect("text")))
        query = f"select k, median(float), list(text {in_sql}) filter (text is not null) from t group by k"
        assert_same(actual, query, rows)


def test_a_total_is_one_value_to_the_window_function_around_it(compiled):
    value = pl.col("x")
    grouped = cd.from_table(pl.DataFrame({"k": [1, 1, 2], "x": [1, 2, 4]})).group_by("k", sort_by="x")
    windows = grouped.with_columns(a=value.sum().shift(), b=pl.len().cum_sum(), c=value.max().cum_count())
    assert sorted(compiled(windows).rows()) == [(1, 1, None, 2, 1), (1, 2, None, 2, 1), (2, 4, None, 1, 1)]


def test_a_window_over_rows_that_take_no_bytes(compiled):
    grouped = cd.from_table(pl.DataFrame({"k": [None, None]})).group_by("k")
    assert compiled(grouped.with_columns(rows=pl.len())).rows() == [(None, 2), (None, 2)]


@pytest.mark.parametrize("order", [["extreme", "odd", "id"], ["flag", "money", "unsigned", "float", "id"], ["id"]])
def test_sorts(kernels, run, monkeypatch, order):
    monkeypatch.setattr(key_table, "MIN_ROWS", 0)
    rows = drawn(2, 6000).with_columns(id=pl.col("id") ** 4)
    for descending, nulls_last in ((False, False), (True, False), (False, True)):
        result = run(cd.from_table(rows).sort(order, descending=descending, nulls_last=nulls_last))
        expected = sql(f"select id from t {ordered_by(order, descending, nulls_last)}", t=rows.to_arrow())
        assert in_order(result.table("out").select(["id"])) == in_order(expected)
