"""Flows that take the compiled path, as large ones do, against what plain Polars gives for the same expressions."""

import datetime as dt
import math
import random
from decimal import Decimal

import polars as pl
import polars.testing
import pytest
from generators.random_flows import scaled_down
from oracles.rows import bag, in_order

import cascade_dagster as cd
from cascade_dagster.kernels import key_table
from cascade_dagster.kernels.native import Kernel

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


def assert_same(actual, expected):
    assert actual.schema == expected.schema
    assert bag(actual.to_arrow()) == bag(expected.to_arrow())


def test_totals_of_every_type(compiled):
    ours, theirs = {"rows": cd.count()}, {"rows": pl.len().cast(pl.Int64)}
    for name, (dtype, _) in VALUES.items():
        column = pl.col(name)
        ours[f"count {name}"], theirs[f"count {name}"] = cd.count(name), column.count().cast(pl.Int64)
        if name not in ("text", "wide"):
            ours[f"min {name}"], theirs[f"min {name}"] = cd.min(name), column.min()
            ours[f"max {name}"], theirs[f"max {name}"] = cd.max(name), column.nan_max()
            ours[f"plain max {name}"] = theirs[f"plain max {name}"] = column.max()
        if dtype.is_numeric() and name != "extreme":
            ours[f"sum {name}"], theirs[f"sum {name}"] = cd.sum(name), pl.when(column.count() > 0).then(column.sum())
            ours[f"some {name}"] = theirs[f"some {name}"] = column.filter(pl.col("flag")).sum()
    for name in ("small", "float"):
        ours[f"mean {name}"], theirs[f"mean {name}"] = cd.mean(name), pl.mean(name)
        ours[f"std {name}"], theirs[f"std {name}"] = cd.std(name), pl.std(name)
    ours["covariance"] = theirs["covariance"] = pl.cov("float", pl.col("small").cast(pl.Float64))
    actual = compiled(cd.from_table(ROWS).group_by("k").aggregate(**ours), room=8)
    expected = ROWS.group_by("k").agg(**theirs)
    pl.testing.assert_frame_equal(actual.sort("k"), expected.sort("k"), abs_tol=1e-9)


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
        ordered = ROWS.sort(column, "id", descending=descending)
        kept = rows.unique(["k", "text"], keep=keep, sort_by=by([column, "id"], descending))
        assert_same(compiled(kept, room=6), ordered.unique(["k", "text"], keep=keep))
    last = rows.group_by("k", sort_by=[column, "id"]).aggregate(last=cd.last("text"))
    assert_same(compiled(last, room=4), ROWS.sort(column, "id").group_by("k").agg(last=pl.last("text")))
    best = pl.col(column).drop_nulls().sort(descending=True).head(3)
    expected = ROWS.group_by("k").agg(best=best).with_columns(pl.when(pl.col("best").list.len() > 0).then("best"))
    assert_same(compiled(rows.group_by("k").aggregate(best=cd.top_k(column, 3)), room=2), expected)


def test_distinct_rows_and_counts(compiled):
    rows = cd.from_table(ROWS)
    assert_same(compiled(rows.select("k", "text", "odd").unique()), ROWS.select("k", "text", "odd").unique())
    any_row = compiled(rows.unique(["k", "wide"]), room=6)
    assert_same(any_row.select("k", "wide"), ROWS.select("k", "wide").unique())
    assert_same(any_row, ROWS.join(any_row.select("id"), on="id"))
    counted = rows.group_by("text").aggregate(keys=cd.n_unique("k"), rows=cd.count())
    expected = ROWS.group_by("text").agg(keys=pl.col("k").drop_nulls().n_unique(), rows=pl.len())
    assert_same(compiled(counted), expected.cast({"keys": pl.Int64, "rows": pl.Int64}))


@pytest.mark.parametrize("how", ["inner", "left", "right", "full", "semi", "anti"])
def test_joins(compiled, how):
    left = ROWS.select("k", "text", "id").head(500)
    repeating = drawn(1, 60).select("k", "text", other="id")
    for right, nulls_equal in ((repeating, False), (repeating.unique(["k", "text"], maintain_order=True), True)):
        options = {"on": ["k", "text"], "how": how, "nulls_equal": nulls_equal}
        for first, second in ((left, right), (right, left)):
            actual = compiled(cd.from_table(first).join(cd.from_table(second), **options))
            expected = first.join(second, coalesce=None if how in ("semi", "anti") else True, **options)
            assert_same(actual, expected.select(actual.columns))


def test_windows_and_whole_groups(compiled):
    value = pl.col("int")
    windows = {
        "gap": value.diff(),
        "next": pl.col("text").shift(-2),
        "days": pl.col("day").diff(-1),
        "running": value.cum_sum(),
        "flags": (value.diff() > 0).cum_sum(),
        "seen": pl.col("odd").cum_count(),
        "from the end": pl.len() - pl.int_range(pl.len()),
        "number": pl.int_range(1, pl.len() + 1),
        "above least": value - value.min(),
        "filled": value.forward_fill(),
        "first": pl.col("text").first(),
    }
    rows = ROWS.with_columns(pl.col("id").mod(97).alias("k"))
    for order, descending in ((["extreme", "odd", "id"], False), (["day", "id"], True)):
        grouped = cd.from_table(rows).group_by("k", sort_by=by(order, descending))
        ordered = rows.sort(order, descending=descending)
        expected = ordered.with_columns(**{name: window.over("k") for name, window in windows.items()})
        assert_same(compiled(grouped.with_columns(**windows)), expected)
        actual = compiled(grouped.aggregate(middle=cd.median("float"), all=cd.collect("text")))
        assert_same(actual, ordered.group_by("k").agg(middle=pl.median("float"), all=pl.col("text").drop_nulls()))


@pytest.mark.parametrize("order", [["extreme", "odd", "id"], ["flag", "money", "unsigned", "float", "id"], ["id"]])
def test_sorts(kernels, run, monkeypatch, order):
    monkeypatch.setattr(key_table, "MIN_ROWS", 0)
    rows = drawn(2, 6000).with_columns(id=pl.col("id") ** 4)
    for descending, nulls_last in ((False, False), (True, False), (False, True)):
        result = run(cd.from_table(rows).sort(order, descending=descending, nulls_last=nulls_last))
        expected = rows.sort(order, descending=descending, nulls_last=nulls_last)
        assert in_order(result.table("out").select(["id"])) == in_order(expected.select("id").to_arrow())
