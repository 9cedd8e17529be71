import datetime as dt
import random
import subprocess
import sys
from collections import defaultdict, namedtuple
from itertools import pairwise

import dagster as dg
import numba
import numpy as np
import polars as pl
import pytest
from oracles.rows import table

import cascade_dagster as cd
from cascade_dagster.kernels import key_table

slow = pytest.mark.slow
Pair = namedtuple("Pair", ["second", "first"])
FACTOR = 2


@numba.njit
def score(key, person, visits):
    if key == 7:
        raise ValueError("unlucky")
    gap = None
    for index in range(1, len(visits.at)):
        gap = visits.at[index] - visits.at[index - 1]
    return key + person.age[0], gap


@numba.njit
def scaled(value):
    return FACTOR * value


@numba.njit
def through_a_helper(value):
    return scaled(value) + 1


def rows_of(result, name="out"):
    return sorted(pl.DataFrame(result.table(name)).rows(), key=repr)


@pytest.mark.parametrize("settings", [{}, {"partitions": 3}, {"spill_threshold": 8}])
def test_a_buffer_gets_each_inputs_arrays_in_order_and_traps_only_the_groups_that_fail(tmp_path, settings):
    draw = random.Random(1)
    ages = {key: draw.randrange(90) for key in range(-5, 300) if key % 50}
    visits = [(draw.randrange(-5, 300), draw.randrange(1000)) for _ in range(900)]
    people = cd.from_table(pl.DataFrame({"id": list(ages), "age": pl.Series(list(ages.values()), dtype=pl.Int8)}))
    seen = cd.from_table(pl.DataFrame(visits, ["id", "at"], orient="row"))
    grouped = cd.multi_group_by([people, seen], on="id", sort_by=[None, "at"])
    flow = cd.Flow("f", {"out": grouped.buffer(score, {"sum": pl.Int32, "gap": pl.Float64}, trap="bad")})
    result = cd.Engine(tmp_path, **settings).run(flow)

    times = defaultdict(list)
    for key, at in sorted(visits):
        times[key].append(at)
    gaps = {key: float(b - a) for key, ordered in times.items() for a, b in pairwise(ordered)}
    assert rows_of(result) == sorted(
        ((key, key + age, gaps.get(key)) for key, age in ages.items() if key != 7), key=repr
    )
    errors = dict(pl.DataFrame(result.trap("bad")).select("id", "trap_error").rows())
    assert errors.pop(7) == "ValueError: unlucky"
    assert errors == dict.fromkeys(times.keys() - ages.keys(), "IndexError: index is out of bounds")


@pytest.mark.parametrize("min_rows", [0, 10**6], ids=["by kernels", "by sorting"])
@pytest.mark.parametrize("keys", [[0.0, -0.0, 1.5, None], ["", "a", "a text too long to be inline", None], [1, 2, 3]])
def test_both_ways_of_grouping_give_every_inputs_rows_in_order(run, monkeypatch, min_rows, keys):
    monkeypatch.setattr(key_table, "MIN_ROWS", min_rows)
    draw, schema = random.Random(2), {"k": pl.Series(keys).dtype, "v": pl.Int64}
    inputs = [[(draw.choice(keys), draw.randrange(99)) for _ in range(count)] for count in (2, 0, 60)]
    pipes = [cd.from_table(pl.DataFrame(rows, schema, orient="row")) for rows in inputs]
    grouped = cd.multi_group_by(pipes, on="k", sort_by=["v", "v", "v"])
    result = run(
        grouped.buffer(lambda key, *groups: str([group.column("v") for group in groups]), {"all": str}), workers=0
    )
    expected = {key: str([sorted(value for other, value in rows if other == key) for rows in inputs]) for key in keys}
    assert dict(rows_of(result)) == expected and len(result.table("out")) == len(expected)


@slow
def test_a_compiled_stage_runs_under_dagster(tmp_path):
    flow = cd.Flow("f", {"out": table(x=[1, 2]).each(scaled, ["x"], {"y": int}, workers=1)})
    cascade = cd.CascadeResource(storage=str(tmp_path))
    dg.materialize(
        [cd.flow_assets(flow)], resources={"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}
    )
    assert sorted(pl.read_parquet(tmp_path / "out").rows()) == [(1, 2), (2, 4)]


def test_reuse_follows_the_globals_of_a_helper_that_was_compiled_before(tmp_path, monkeypatch):
    def run():
        values = table(x=[1, 2, 2]).each(through_a_helper, ["x"], {"y": int}, reuse=True)
        return rows_of(cd.Engine(tmp_path).run(cd.Flow("f", {"out": values})))

    assert scaled(1) == 2
    assert run() == run() == [(1, 3), (2, 5), (2, 5)]
    monkeypatch.setitem(globals(), "FACTOR", 10)
    assert run() == [(1, 11), (2, 21), (2, 21)]


@slow
def test_a_helper_that_is_a_default_argument_follows_its_globals(run, monkeypatch):
    helper = numba.njit(lambda value: FACTOR * value)
    assert helper(1) == 2
    monkeypatch.setitem(globals(), "FACTOR", 10)
    function = numba.njit(lambda value, scale=helper: scale(value))
    assert rows_of(run(table(x=[1]).each(function, ["x"], {"y": int}), workers=0)) == [(1, 10)]


@slow
def test_helpers_that_would_keep_old_globals_are_refused(run):
    class Scaler:
        def __init__(self):
            pass

        def scale(self, value):
            return FACTOR * value

    def scale(value):
        return FACTOR * value

    def calling(helper):
        return numba.njit(lambda value: helper(value))

    compiled_class = numba.experimental.jitclass([])(Scaler)
    decorators = numba.vectorize, numba.extending.register_jitable, numba.cfunc("int64(int64)")
    functions = [calling(decorator(scale)) for decorator in decorators]
    for function in (*functions, numba.njit(lambda value: compiled_class().scale(value))):
        with pytest.raises(cd.CascadeError, match=r"cannot use (scale|Scaler); make it a numba.njit function"):
            run(table(x=[1]).each(function, ["x"], {"y": int}), workers=0)


@slow
def test_a_column_may_have_the_name_of_a_plain_function(run):
    total = numba.njit(lambda key, group: group.rows_of.sum())
    assert rows_of(run(table(k=[1, 1], rows_of=[2, 3]).group_by("k").buffer(total, {"t": int}))) == [(1, 5)]


@pytest.mark.parametrize(
    ("values", "message"), [([1, None], "nulls in the column 'x'"), (["a"], "column 'x', since Numba has no String")]
)
def test_a_column_that_numba_cannot_take_is_an_error_even_with_a_trap(run, values, message):
    with pytest.raises(cd.CascadeError, match=message):
        run(table(x=values).each(scaled, ["x"], {"y": int}, trap="bad"))


@slow
def test_a_buffer_with_reuse_follows_changed_rows(tmp_path):
    total = numba.njit(lambda key, group: key[0] + key[1] + group.v.sum())
    for values in ([1, 2, 3], [1, 2, 4]):
        pl.DataFrame({"a": [1, 1, 2], "b": [0.5, 0.5, 1], "v": values}).write_parquet(tmp_path / "in.parquet")
        totals = cd.read_parquet(tmp_path / "in.parquet").group_by("a", "b").buffer(total, {"t": float}, reuse=True)
        result = cd.Engine(tmp_path / "storage").run(cd.Flow("f", {"out": totals}))
        assert rows_of(result) == [(1, 0.5, 4.5), (2, 1.0, 3.0 + values[2])]


@slow
def test_keys_of_any_type_serve_a_function_that_ignores_them(run):
    rows, total = table(k=["a", None, "a"], v=[1, 2, 3]), numba.njit(lambda key, group: group.v.sum())
    assert rows_of(run(rows.group_by("k").buffer(total, {"t": int}))) == [("a", 4), (None, 2)]
    assert rows_of(run(rows.select("v").group_by().buffer(total, {"t": int}))) == [(6,)]
    with pytest.raises(cd.CascadeError, match="'k', since Numba has no String"):
        run(rows.group_by("k").buffer(numba.njit(lambda key, group: len(key)), {"t": int}))


@slow
def test_filters_named_tuples_times_defaults_and_signatures(run):
    rows = table(x=[1, 2], day=[dt.date(2020, 1, 1), dt.date(1960, 1, 2)], flag=[True, False])
    assert run(rows.filter(numba.njit(lambda x: x % 2), args="x")).table("out")["x"].to_pylist() == [1]
    one_day = np.timedelta64(1, "D")
    later = numba.njit(lambda day, flag, step=one_day: Pair(not flag, day + step))
    result = run(rows.each(later, ["day", "flag"], {"first": pl.Date, "second": bool}, output="results"))
    assert rows_of(result) == [(dt.date(1960, 1, 3), True), (dt.date(2020, 1, 2), False)]
    halved = numba.njit("float64(float64)")(lambda x: x / 2)
    assert rows_of(run(rows.each(halved, ["x"], {"y": pl.Float32}, output="results"))) == [(0.5,), (1.0,)]


@slow
def test_results_are_never_cast(run):
    rows = table(x=[1, 2, 100])
    result = run(rows.each(scaled, ["x"], {"y": pl.Int8}, trap="bad"))
    assert rows_of(result) == [(1, 2), (2, 4)] and result.trap("bad")["x"].to_pylist() == [100]
    with pytest.raises(cd.CascadeError, match=r"(?s)scaled failed on row 2.*cannot be held exactly"):
        run(rows.each(scaled, ["x"], {"y": pl.Int8}))
    with pytest.raises(cd.CascadeError, match="gives float64, which does not fit Int64"):
        run(table(x=[1.0]).each(scaled, ["x"], {"y": int}))
    with pytest.raises(cd.CascadeError, match="Numba cannot compile"):
        run(rows.each(numba.njit(lambda x: x.missing), ["x"], {"y": int}))


@slow
def test_a_group_too_large_to_hold_is_an_error(tmp_path):
    pl.select(k=0, v=pl.int_range(6_000_000)).write_parquet(tmp_path / "in.parquet")
    counted = (
        cd.read_parquet(tmp_path / "in.parquet").group_by("k").buffer(numba.njit(lambda k, g: len(g.v)), {"n": int})
    )
    with pytest.raises(cd.CascadeError, match="compiled buffer needs the key 0 in memory at once: 6,000,000 rows"):
        cd.Engine(tmp_path / "storage", memory="128MB", workers=1).run(cd.Flow("f", {"out": counted}))


@slow
def test_a_compiled_stage_starts_no_worker_and_a_plain_one_imports_no_numba():
    script = """
import sys, cascade_dagster as cd
def run(function, **settings):
    return cd.Engine(**settings).run(cd.Flow("f", {"out": cd.from_table({"x": [1]}).each(function, ["x"], {"y": int})}))
run(abs, workers=0)
assert "numba" not in sys.modules
import numba
assert run(numba.njit(lambda x: x + 1)).table("out")["y"].to_pylist() == [2]
assert "loky" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
