import datetime as dt
import importlib
import os
import subprocess
import sys
import termios
import threading
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles.rows import bag, in_order, table

import cascade_dagster as cd


@pytest.mark.parametrize(
    ("output", "declares", "expected"),
    [
        ("all", "n", {"s": ["ab"], "x": [1], "n": [2]}),
        ("results", "n", {"n": [2]}),
        ("replace", "s", {"s": [2], "x": [1]}),
        ("swap", "n", {"x": [1], "n": [2]}),
    ],
)
def test_output_selectors(run, output, declares, expected):
    rows = table(s=["ab"], x=[1])
    by_row = rows.each(len, args=["s"], declares={declares: pl.Int64}, output=output)
    by_batch = rows.each_batch(
        lambda b: b.select(pl.col("s").str.len_chars().alias(declares)), {declares: int}, args="s", output=output
    )
    for pipe in (by_row, by_batch):
        assert list(run(pipe).table("out").to_pydict().items()) == list(expected.items())


def test_a_function_returns_one_row_or_yields_any_number(run):
    def rows(n):
        reused = {"tags": []}
        for index in range(n):
            reused["tags"].append(index)
            reused["index"] = index
            yield reused if index % 2 else (index, reused["tags"])

    pipe = table(n=[0, 3]).each(rows, "n", {"index": int, "tags": pl.List(pl.Int64)})
    assert in_order(run(pipe)) == [(3, 0, (0,)), (3, 1, (0, 1)), (3, 2, (0, 1, 2))]


@pytest.mark.parametrize("format", ["polars", "pandas", "arrow"])
def test_batches_come_in_each_format_without_losing_digits(run, format):
    def same(batch):
        assert type(batch).__module__.startswith(format.replace("arrow", "pyarrow"))
        yield batch

    rows = [(2**62 + 1, "a", dt.date(2020, 1, 1)), (None, None, None)]
    assert (
        in_order(run(cd.from_table(pl.DataFrame(rows, ["x", "s", "d"], orient="row")).each_batch(same, format=format)))
        == rows
    )


@pytest.mark.parametrize("given", [[1.5], ["1"], [2**40], [True]])
def test_a_batch_is_not_cast_to_its_declared_types(run, given):
    with pytest.raises(cd.CascadeError, match="do not fit Int32"):
        run(table(x=[1]).each_batch(lambda batch: pl.DataFrame({"y": given}), {"y": pl.Int32}), workers=0)


def test_workers_are_processes_that_are_reused(run):
    pipe = table(x=range(4000)).each(lambda: os.getpid(), [], {"pid": int}, output="results").unique()
    first, second = (set(run(pipe, workers=2).table("out")["pid"].to_pylist()) for _ in range(2))
    assert len(first) == 2 and os.getpid() not in first and first == second
    assert in_order(run(pipe, workers=0)) == [(os.getpid(),)]


@pytest.mark.slow
def test_an_unguarded_script_runs_its_own_functions_and_classes(tmp_path):
    (tmp_path / "script.py").write_text(
        "import dataclasses, polars as pl, cascade_dagster as cd\n"
        "pl.DataFrame({'x': range(3000)}).write_parquet('a.parquet'); pl.read_parquet('a.parquet')\n"
        "Box = dataclasses.make_dataclass('Box', ['x']); Box.__module__ = '__main__'\n"
        "def box(x): return Box(x)\n"
        "boxes = cd.read_parquet('a.parquet').each(box, 'x', {'box': cd.Object}).with_columns(pl.col('x') % 2)\n"
        "sums = boxes.group_by('x').buffer(lambda k, g: sum(b.x for b in g.column('box') if type(b) is Box), {'s': int})\n"
        "for workers in (1, 2):\n"
        "    flow = cd.Flow('f', {'out': sums.aggregate(s=cd.sum('s'))}, optimize=workers == 1)\n"
        "    print(cd.Engine(workers=workers, partitions=2).run(flow).table('out')['s'][0])\n"
    )
    printed = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert printed.stdout.split() == [str(sum(range(3000)))] * 2, printed.stderr


def test_an_edited_module_is_not_served_from_an_old_worker(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for version in (1, 22):
        (tmp_path / "edited.py").write_text(f"def version(): return {version}")
        sys.modules.pop("edited", None)
        assert in_order(run(table(x=[0]).each(__import__("edited").version, [], {"v": int}))) == [(0, version)]


def test_a_function_that_cannot_be_pickled_is_named_before_anything_is_written(engine, tmp_path):
    lock = threading.Lock()

    def guarded(x):
        return lock.locked()

    flow = cd.Flow("f", {"out": table(x=[1]).select("x").checkpoint("first").filter(guarded)})
    with pytest.raises(cd.CascadeError, match="guarded cannot be pickled"):
        engine().run(flow)
    assert not (tmp_path / "storage/first").exists()


def test_hooks_get_the_runs_parameters(run, tmp_path):
    class Scale:
        def setup(self, params):
            self.factor, self.lock = params["factor"], threading.Lock()

        def __call__(self, x):
            return x * self.factor

        def cleanup(self, params):
            (tmp_path / "cleaned").touch()

    assert in_order(run(table(x=[2]).each(Scale(), "x", {"y": int}), params={"factor": 5})) == [(2, 10)]
    assert (tmp_path / "cleaned").exists()


def test_an_exception_gives_the_stage_the_traceback_and_the_row(run, tmp_path):
    def invert(x):
        return 1 / (x - 4321)

    pl.DataFrame({"x": range(5000)}).write_parquet(tmp_path / "in.parquet", row_group_size=1000)
    for source in (cd.read_parquet(tmp_path / "in.parquet"), table(x=range(5000))):
        with pytest.raises(cd.CascadeError, match=r"(?s)'inverse'.*row 4321 .*1 / \(x - 4321\).*ZeroDivisionError"):
            run(source.each(invert, "x", {"y": float}).named("inverse"), workers=2)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ("1", pl.Int64),
        (1.0, pl.Int64),
        (True, pl.Int64),
        (300, pl.Int8),
        (-1, pl.UInt64),
        (2**64, pl.Int64),
        (2**53 + 1, pl.Float64),
        (1e300, pl.Float32),
        (1, pl.String),
        ("\ud800", pl.String),
        (1, pl.Boolean),
        (dt.datetime(2020, 1, 1, 5), pl.Date),
        (dt.date(2020, 1, 1), pl.Datetime),
        (dt.datetime(2020, 1, 1, tzinfo=dt.UTC), pl.Datetime),
        (dt.datetime(2020, 1, 1, 0, 0, 0, 1), pl.Datetime("ms")),
        (Decimal("1.239"), pl.Decimal(5, 2)),
        (Decimal("1000"), pl.Decimal(5, 2)),
        ("c", pl.Enum(["a"])),
        ([1, "a"], pl.List(pl.Int64)),
        ("ab", pl.List(pl.String)),
        ({"a": 1, "b": 2}, pl.Struct({"a": pl.Int64})),
    ],
    ids=ascii,
)
def test_a_value_that_does_not_fit_is_an_error(run, value, dtype):
    with pytest.raises(cd.CascadeError, match=r"(?s)row 1 .*does not fit"):
        run(table(x=[0, 1]).each(lambda x: value if x else None, "x", {"y": dtype}), workers=0)


def test_values_that_fit_exactly_are_taken(run):
    given = (
        np.int16(3),
        4,
        np.float32(0.5),
        np.bool_(True),
        Decimal("1.50"),
        7,
        dt.datetime(2020, 1, 1, tzinfo=dt.UTC),
        (1, "a"),
    )
    types = [
        int,
        float,
        float,
        bool,
        pl.Decimal(4, 1),
        pl.Decimal(4, 1),
        pl.Datetime("ms", "Asia/Tokyo"),
        pl.Struct({"a": int, "b": str}),
    ]
    pipe = table(x=[0]).each(lambda: given, [], {str(n): dtype for n, dtype in enumerate(types)}, output="results")
    assert in_order(run(pipe, workers=0)) == [given]


def test_a_function_sees_only_the_rows_that_reach_it(run):
    pipe = table(s=["foo", None]).filter(pl.col("s").is_not_null()).each(str.upper, "s", {"upper": str}, trap="bad")
    result = run(pipe.select("upper"))
    assert (in_order(result), result.trap("bad").num_rows) == ([("FOO",)], 0)


def test_no_filter_limit_or_join_thins_a_functions_input(run):
    seen = table(x=range(5000)).filter(lambda x: cd.counter("seen").add() is None)
    for pipe in (
        seen.filter(pl.col("x") < 5),
        seen.limit(0),
        seen.limit(3),
        seen.join(table(x=[1]), on="x", strategy="bloom"),
    ):
        assert run(pipe, workers=2).metrics.counters == {"seen": 5000}


@pytest.mark.parametrize("settings", [{}, {"partitions": 3}, {"partitions": 2, "spill_threshold": 1}], ids=str)
def test_a_buffer_gets_every_input_in_its_own_order(run, settings):
    a, b = (
        table(k=[1, 1, None, 2], x=[2, 1, 9, 5]),
        table(y=["a", "c", "b", "z"], id=pl.Series([1, 1, 1, 3], dtype=pl.Int8)),
    )

    def describe(key, first, second, third):
        assert [row.x for row in first] == list(first.column("x")) == first.to_pandas()["x"].tolist()
        assert sum(batch.num_rows for batch in second.batches()) == len(second)
        return str(list(first.column("x"))), "".join(row.y for row in second), len(third)

    grouped = cd.multi_group_by([a, b, a], on=[["k"], ["id"], ["k"]], sort_by=["x", cd.desc("y"), None])
    result = run(grouped.buffer(describe, {"xs": str, "ys": str, "n": int}), **settings)
    assert bag(result) == bag([(1, "[1, 2]", "cba", 2), (None, "[9]", "", 1), (2, "[5]", "", 1), (3, "[]", "z", 0)])
    assert result.metrics.shuffles == (1 if settings else 0)


def test_a_buffers_key_is_a_tuple_for_several_columns(run):
    rows = table(a=[1, 1], b=["x", "x"])
    assert in_order(run(rows.group_by("b", "a").buffer(lambda key, _: repr(key), {"key": str}))) == [
        ("x", 1, "('x', 1)")
    ]
    assert in_order(run(rows.group_by().buffer(lambda key, group: len(group), {"n": int}))) == [(2,)]


def test_a_large_groups_column_acts_as_a_list(run):
    def probe(key, group):
        xs = group.column("x")
        steps = {b - a for a, b in zip(xs[:-1], xs[1:][:], strict=True)} | {b - a for a, b in pairwise(xs)}
        return len(xs), xs[-1], xs[0], xs[300_001], list(xs[-3:][::-1]), list(steps)

    declares = {"n": int, "last": int, "first": int, "middle": int, "end": pl.List(int), "steps": pl.List(int)}
    pipe = table(k=[0] * 400_000, x=range(400_000, 0, -1)).group_by("k", sort_by="x").buffer(probe, declares)
    assert in_order(run(pipe)) == [(0, 400_000, 400_000, 1, 300_002, (400_000, 399_999, 399_998), (1,))]


def test_a_sub_assembly_has_several_inputs_and_tails_and_prefixes_its_stages(engine):
    class Split(cd.SubAssembly):
        def assemble(self, rows, wanted):
            return rows.keep("x", among=wanted), rows.exclude("x", among=wanted).named("rest")

    kept, rest = table(x=[1, 2]).apply(Split(), table(x=[1]))
    result = engine().run(cd.Flow("f", {"kept": kept, "rest": rest}))
    assert (in_order(result.table("kept")), in_order(result.table("rest"))) == ([(1,)], [(2,)])
    assert {"Split/keep", "Split/rest"} <= {stage.origin.label for stage in result.metrics.stages}


def test_a_flow_switches_expectations_off_by_level(run):
    pipe = table(x=[1, 2, None]).expect(pl.col("x").is_not_null(), trap="bad").expect(pl.col("x") < 2, level="strict")
    with pytest.raises(cd.CascadeError, match=r"expected.*not true of row 1"):
        run(pipe)
    for level, rows, trapped in (("valid", 2, 1), ("none", 3, 0)):
        result = run(pipe, flow={"assertions": level})
        assert (result.table("out").num_rows, result.trap("bad").num_rows) == (rows, trapped)


def test_debug_prints_rows_and_drops_none(run, capsys):
    assert in_order(run(table(x=[7, 8]).debug(1))) == [(7,), (8,)]
    printed = capsys.readouterr().err
    assert "{'x': 7}" in printed and "{'x': 8}" not in printed and "2 rows" in printed


@pytest.mark.parametrize(
    ("value", "inner"), [("a", pl.String), (True, pl.Boolean), (dt.datetime(2020, 1, 1), pl.Datetime)]
)
def test_nested_types_take_their_inner_types_as_classes(run, value, inner):
    declares = {"list": pl.List(inner), "struct": pl.Struct({"a": pl.Array(inner, 1)})}
    pipe = table(x=[0]).each(lambda: ([value], {"a": [value]}), [], declares, output="results")
    assert in_order(run(pipe, workers=0)) == [((value,), ((value,),))]


def test_a_function_that_exits_fails_the_run(run):
    with pytest.raises(cd.CascadeError, match=r"'quitter'.*sys\.exit"):
        run(table(x=[0]).filter(sys.exit).named("quitter"))


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    script = (
        "import time, cascade_dagster as cd\n"
        "cd.Engine().run(cd.Flow('f', {'out': cd.from_table({'x': [1]}).filter(time.sleep)}))"
    )
    reader, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stderr=terminal, check=True)
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        assert b"stage 1 (filter" in screen.read(65536)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (pl.List(pl.UInt64), [[2**64 - 1, None], [], None]),
        (pl.List(pl.List(pl.String)), [[["é", None], None, []], None]),
        (pl.List(pl.Float32), [[0.5, float("inf"), 3], None]),
        (
            pl.Struct({"a": pl.List(pl.Binary), "b": pl.Boolean}),
            [{"a": [b"\0"], "b": None}, None, {"a": None, "b": None}],
        ),
        (pl.List(pl.Struct({"day": pl.Date})), [[{"day": dt.date(1, 1, 1)}, None, {"day": None}], []]),
    ],
)
def test_nested_results_keep_their_values_and_nulls(run, dtype, values):
    result = run(table(n=range(len(values))).each(values.__getitem__, ["n"], {"v": dtype}).sort("n"), workers=0)
    assert result.table("out")["v"].to_pylist() == values
    assert pl.read_parquet(result.path("out")).schema["v"] == dtype


def test_a_function_may_fill_its_buffer_again(run):
    def counted(buffer, wrap):
        for value in range(3):
            buffer[0] = value
            yield wrap(buffer)

    one = table(n=[1])
    rows = one.each(lambda n: (yield from counted(bytearray(1), memoryview)), ["n"], {"v": bytes}, output="results")
    assert in_order(run(rows)) == [(b"\0",), (b"\1",), (b"\2",)]
    batches = one.each_batch(lambda _: counted(np.zeros(1, int), lambda v: pl.DataFrame({"v": v})), {"v": int})
    assert in_order(run(batches)) == [(0,), (1,), (2,)]


@pytest.mark.parametrize("dtype", [pl.Datetime("ns"), pl.Datetime("ns", "Asia/Tokyo"), pl.Duration("ns")], ids=str)
def test_pandas_times_keep_their_nanoseconds_and_its_null_is_null(run, dtype):
    def made(n):
        return pd.NaT if n is None else pd.Timedelta(n) if dtype == pl.Duration else pd.Timestamp(n, tz=dtype.time_zone)

    numbers = table(n=[1_000_000_123, None])
    times = numbers.each(made, ["n"], {"t": dtype})
    assert in_order(run(times.select(pl.col("t").to_physical()))) == [(1_000_000_123,), (None,)]
    coarser = pl.Duration("us") if dtype == pl.Duration else pl.Datetime("us", dtype.time_zone)
    with pytest.raises(cd.CascadeError, match="cannot be held exactly"):
        run(numbers.each(made, ["n"], {"t": coarser}))


def test_workers_see_a_modules_data_as_the_driver_has_changed_it(run, tmp_path, monkeypatch):
    (tmp_path / "tariff_settings.py").write_text("SURCHARGE = 0\n")
    (tmp_path / "tariffs.py").write_text(
        "import threading, tariff_settings\n"
        "RATE, NAMES, MISSING, LOCK = 1, {}, object(), threading.Lock()\n"
        "class Limits:\n    least = 0\n"
        "def price(n, given=MISSING):\n"
        "    with LOCK:\n"
        "        return max(Limits.least, n * RATE + tariff_settings.SURCHARGE), NAMES.get(n), given is MISSING\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tariffs = importlib.import_module("tariffs")
    pipe = table(n=[1, 5]).each(tariffs.price, declares={"price": int, "name": str, "same": bool}, output="results")
    assert bag(run(pipe)) == bag([(1, None, True), (5, None, True)])
    tariffs.RATE, tariffs.NAMES[5], tariffs.Limits.least, tariffs.tariff_settings.SURCHARGE = 2, "five", 104, 100
    assert bag(run(pipe)) == bag([(104, None, True), (110, "five", True)])


@pytest.mark.parametrize("dtype", [pl.Datetime("ns"), pl.Datetime("ns", "Asia/Tokyo"), pl.Duration("ns")], ids=str)
def test_a_function_gets_times_with_their_nanoseconds(run, dtype):
    times = (
        pl.DataFrame({"t": [1_000_000_001, 2000, None]}).cast(dtype).with_columns(all=pl.concat_list(pl.struct("t")))
    )
    pipe = cd.from_table(times).each(lambda t, all: (t, all), declares=dict(times.schema), output="results")
    assert pl.DataFrame(run(pipe).table("out")).equals(times)
