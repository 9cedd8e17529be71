"""The methods that are as in Polars, against Polars itself."""

import copy
import pickle
import subprocess
import sys
from datetime import date, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import cascade_dagster as cd

ROWS = pl.DataFrame(
    {
        "k": ["a", "a", "b", None, None],
        "point": [{"x": 1, "y": "p"}, {"x": 1, "y": "p"}, None, {"x": None, "y": "q"}, {"x": 2, "y": None}],
        "n": [1, 1, None, 4, 7],
        "small": pl.Series([1, 1, 2, None, 5], dtype=pl.Int8),
        "f": [0.5, 0.5, None, float("nan"), 2.0],
        "ok": [True, True, None, False, True],
        "day": [date(2025, 1, 1), date(2025, 1, 1), None, None, date(2025, 1, 2)],
        "at": [datetime(2025, 1, 1), datetime(2025, 1, 1), None, None, None],
        "wait": [timedelta(1), timedelta(1), None, None, None],
        "kind": pl.Series(["u", "u", None, "v", "v"], dtype=pl.Categorical),
    }
)

CALLS = [
    "",
    'group_by("k").agg(pl.col("n").sum(), top=pl.max("f"))',
    'group_by("k").agg([pl.len(), pl.col("n", "small").max()])',
    'unique("k", keep="none").group_by("k").agg("n", again="n")',
    'group_by("k").len()',
    'group_by("k", "ok").len(name="rows")',
    "drop_nulls()",
    'drop_nulls("n")',
    'drop_nulls(subset=["k", "f"])',
    "drop_nulls(cs.integer())",
    'drop_nulls([cs.boolean(), "k"])',
    "drop_nulls(cs.binary())",
    "drop_nulls([])",
    'select("k").fill_null(0)',
    'select("k").unnest()',
    "fill_null(0)",
    "fill_null(1000)",
    "fill_null(0.5)",
    "fill_null(0, matches_supertype=False)",
    'fill_null("none")',
    "fill_null(False)",
    "fill_null(date(2000, 1, 1))",
    "fill_null(datetime(2000, 1, 1))",
    "fill_null(timedelta(0))",
    'select("n", "small").fill_null(pl.lit(3))',
    'select("n", "small").fill_null(pl.col("n"))',
    'select("n", "k", "f").fill_null(strategy="zero")',
    'select("n", "f").fill_null(strategy="one")',
    'select("n", "k", "day", "f").fill_null(strategy="min")',
    'select("n", "k", "day", "f").fill_null(strategy="max")',
    'select("n", "small", "f", "wait").fill_null(strategy="mean")',
    'select("n", "small").cast(pl.String)',
    'select("n", "small").cast(float)',
    'cast({"n": pl.Float32, "ok": int})',
    'cast({cs.integer(): pl.UInt16, pl.Date: pl.Datetime("ms")})',
    "cast({pl.Datetime: pl.Date})",
    "cast({(pl.Int8, pl.Int64): str})",
    'cast({"k": pl.Int64}, strict=False)',
    'cast(pl.Schema({"n": pl.Int16}))',
    'unnest("point")',
    'unnest(["point"], separator="_")',
    "unnest(cs.struct())",
    "unnest()",
    'with_columns(pair=pl.struct(a="n", b="f")).unnest("pair", "point")',
    'select("k", "ok").unique()',
    'unique(subset="n")',
    'unique(subset=["k", "n"], keep="any")',
    'unique(subset=cs.integer(), keep="last")',
    'unique(subset=pl.col("n") + 1)',
    'unique(keep="none")',
    'unique(["k"], keep="none")',
    "",
][1:-1]


def assert_same(rows, expected):
    def ordered(frame):
        return frame[sorted(range(frame.height), key=lambda row: repr(frame.row(row)))]

    assert_frame_equal(ordered(rows), ordered(expected))


@pytest.fixture
def collect(engine):
    return lambda pipe, **settings: pipe.collect(engine=engine(workers=0, **settings))


@pytest.fixture
def stored(tmp_path):
    """A pipe whose columns are known only once it runs."""

    def read(frame, name="rows"):
        frame.write_parquet(tmp_path / f"{name}.parquet")
        return cd.read_parquet(tmp_path / f"{name}.parquet")

    return read


@pytest.mark.parametrize("call", CALLS)
def test_a_method_gives_polars_rows(call, collect, stored):
    pipe, expected = (
        eval(f"rows.{call}", globals() | {"rows": rows, "cs": pl.selectors}) for rows in (stored(ROWS), ROWS)
    )
    assert_same(collect(pipe), expected)


@pytest.mark.parametrize(
    "call", ["drop_nulls('no')", "cast({'no': int})", "cast(3)", "unnest('n')", "unnest('no')", "fill_null()"]
)
def test_a_mistake_is_refused_at_once(call):
    with pytest.raises(cd.CascadeError, match="Stage"):
        eval(f"rows.{call}", {"rows": cd.from_table(ROWS)})


@pytest.mark.parametrize("how", ["inner", "left", "full", "semi"])
def test_suffix(how, collect, stored):
    left, right = ROWS.select("k", "n", "f"), ROWS.select("k", "n", "ok")
    joined = stored(left).join(stored(right, "right"), on="k", how=how, suffix="_r")
    assert_same(collect(joined), left.join(right, on="k", how=how, suffix="_r", coalesce=True))


@pytest.mark.parametrize("validate", ["1:1", "1:m", "m:1"])
@pytest.mark.parametrize("nulls_equal", [False, True])
@pytest.mark.parametrize("keys", [([1, 1], [1, 2]), ([1], [1, 2, 2]), ([1, None, None], [1, None, None])])
@pytest.mark.slow
def test_validate(validate, nulls_equal, keys, collect):
    left, right = pl.DataFrame({"k": keys[0], "a": 1}), pl.DataFrame({"k": keys[1], "b": 2})
    options = {"on": "k", "how": "left", "validate": validate, "nulls_equal": nulls_equal}
    joined = cd.from_table(left).join(cd.from_table(right), **options)
    try:
        expected = left.join(right, **options)
    except pl.exceptions.ComputeError:
        with pytest.raises(cd.CascadeError, match=f"one row for each k on the .* validate='{validate}'"):
            collect(joined)
    else:
        assert_same(collect(joined), expected)


@pytest.mark.parametrize("how", ["vertical", "vertical_relaxed", "diagonal", "diagonal_relaxed"])
@pytest.mark.parametrize("second", [{"a": [2], "b": ["y"]}, {"a": [2.5], "b": [1]}, {"c": [True], "a": [2]}])
@pytest.mark.slow
def test_concat(how, second, collect, stored):
    frames = [pl.DataFrame({"a": [1], "b": ["x"]}), pl.DataFrame(second)]
    pipe = cd.concat((stored(frame, str(number)) for number, frame in enumerate(frames)), how=how)
    try:
        expected = pl.concat(frames, how=how)
    except pl.exceptions.PolarsError:
        with pytest.raises(cd.CascadeError, match="concat"):
            collect(pipe)
    else:
        assert_same(collect(pipe), expected)


def test_an_aggregator_is_named_as_in_polars(collect):
    totals = cd.from_table(ROWS).group_by("k").aggregate(cd.sum("n"), cd.count(), cd.max(pl.col("small") * 2))
    assert collect(totals).columns == ROWS.group_by("k").agg(pl.sum("n"), pl.len(), (pl.col("small") * 2).max()).columns


def test_every_other_method_says_how_to_write_it():
    pipe = cd.from_table(ROWS)
    for ours, theirs in [(pipe, pl.DataFrame), (pipe, pl.LazyFrame), (pipe.group_by("k"), type(ROWS.group_by("k")))]:
        for name in (name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)):
            with pytest.raises(cd.CascadeError, match=f"has no '{name}'; write "):
                getattr(ours, name)
    for operation in (len, lambda rows: rows["k"]):
        with pytest.raises(cd.CascadeError, match="write"):
            operation(pipe)


@pytest.mark.parametrize(
    ("habit", "remedy"),
    [
        (lambda rows: rows.join(rows, on="k", how="full", coalesce=True), "on= gives one set"),
        (lambda rows: rows.join_asof(rows, on="n", strategy="forward"), "direction="),
        (lambda rows: rows.filter(k="a"), r"pl.col\('k'\) =="),
        (lambda rows: rows.select(pl.len()), r"aggregate\("),
        (lambda rows: rows.write_parquet("out", compression="zstd"), "it takes path, mode"),
        (lambda rows: cd.read_excel("book.xlsx", sheet_name="April"), "sheet="),
    ],
)
def test_an_option_that_only_polars_has_says_what_to_write(habit, remedy):
    with pytest.raises(cd.CascadeError, match=remedy):
        habit(cd.from_table(ROWS))


def test_rows_are_counted_as_in_polars(collect):
    rows = cd.from_table(ROWS)
    assert_frame_equal(
        collect(rows.group_by("k", maintain_order=False).len()), ROWS.group_by("k").len(), check_row_order=False
    )
    assert sorted(collect(rows.rollup("k").len("rows"))["rows"]) == [1, 2, 2, 5]


def test_a_pipe_is_still_an_ordinary_object(collect):
    pipe = cd.from_table(ROWS).filter(pl.col("n") > 1)
    assert pipe
    assert not hasattr(pipe, "tail")
    for twin in (copy.copy(pipe), copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))):
        assert collect(twin).height == 2
    assert collect(pickle.loads(pickle.dumps(pipe.group_by("n"))).len()).height == 2


@pytest.mark.slow
def test_a_type_checker_catches_mistakes(tmp_path):
    mistakes = [
        'rows.join(rows, on="k", how="outer")',
        'rows.write_parquet(mode="overwrite")',
        'rows.drop_nulls().expect_unique("k").tail()',
        'cd.Engine().run(cd.Flow("f", {"o": rows})).table("o").num_rows.upper()',
    ]
    program = ["import cascade_dagster as cd", 'rows = cd.from_table({"k": [1]})', *mistakes]
    (tmp_path / "program.py").write_text("\n".join(program))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "program.py")]
    report = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert [line for line in range(1, len(program) + 1) if f"program.py:{line}: error" in report] == [3, 4, 5, 6]
