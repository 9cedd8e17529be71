"""Running part of a flow: `select=`, and `sources=` for its own outputs."""

import polars as pl
import pytest

import cascade_dagster as cd

n = pl.col("n")


@pytest.fixture(
    params=[{}, *(pytest.param(cut, marks=pytest.mark.slow) for cut in ({"ops": "groupings"}, {"optimize": False}))],
    ids=str,
)
def flow(request, tmp_path):
    pl.DataFrame({"n": [1, 2, 3]}).write_parquet(tmp_path / "raw.parquet")
    staged = cd.read_parquet(tmp_path / "raw.parquet", name="raw").filter(n > 1)
    mart = staged.unique("n").aggregate(cd.sum("n"))
    other = cd.read_parquet(tmp_path / "absent", name="absent").filter(n > cd.param("least", int))
    sinks = {"staged": staged, "mart": mart, "report": mart.select(n * 2), "other": other}
    return cd.Flow("f", sinks, **request.param)


def test_only_the_selected_outputs_and_what_they_need_are_made(flow, engine):
    result = engine(workers=0).run(flow, select=["mart"])
    assert set(result.outputs) == {"staged", "mart"}
    assert result.table("mart").to_pylist() == [{"n": 5}]
    plan = str(engine(workers=0).plan(flow, select="mart"))
    assert "mart" in plan
    assert "report" not in plan


def test_what_is_meant_for_the_rest_of_the_flow_is_accepted(flow, engine, tmp_path):
    given = {"params": {"least": 1}, "sources": {"absent": {"n": [1]}}, "sinks": {"other": tmp_path / "other"}}
    assert list(engine(workers=0).run(flow, select="staged", **given).outputs) == ["staged"]


def test_a_stand_in_is_neither_stored_nor_reused(flow, engine, tmp_path):
    run = engine(workers=0).run
    run(flow, select="report")
    versions = engine().history("staged")
    for value in (10, 20):
        tested = run(flow, select="report", sources={"staged": {"n": [value]}})
        assert set(tested.outputs) == {"mart", "report"}
        assert tested.table("report").to_pylist() == [{"n": 2 * value}]
    assert engine().history("staged") == versions
    assert run(flow, select="report").table("report").to_pylist() == [{"n": 10}]


def test_a_selected_run_shares_its_cache_with_a_whole_one(engine, tmp_path):
    pl.DataFrame({"n": [1, 2]}).write_parquet(tmp_path / "raw.parquet")
    shared = cd.read_parquet(tmp_path / "raw.parquet").filter(n > 0)
    flow = cd.Flow("f", {"a": shared.select(n + 1), "b": shared.select(n + 2)})
    engine(workers=0).run(flow)
    assert list(engine(workers=0).run(flow, select="a").outputs) == ["a"]
    assert engine(workers=0).run(flow, select="a").metrics.source_rows == 0
    assert sorted(engine(workers=0).run(flow).table("b")["n"].to_pylist()) == [3, 4]


def test_a_shared_trap_keeps_the_rows_of_all_its_stages(engine):
    sinks = {name: cd.from_table({"n": [1, 2, bad]}).expect(n > 0, trap="bad") for name, bad in [("a", -1), ("b", -2)]}
    result = engine(workers=0).run(cd.Flow("f", sinks), select="a")
    assert list(result.outputs) == ["a"]
    assert sorted(result.trap("bad")["n"].to_pylist()) == [-2, -1]


def test_a_stand_in_adds_nothing_to_a_real_history(engine):
    staged = cd.from_table({"n": [1]}).filter(n > 0)
    flow = cd.Flow("f", {"staged": staged, "log": staged.select(n + 1).write_parquet(mode="append")})
    engine(workers=0).run(flow)
    with pytest.raises(cd.CascadeError, match="pass sinks="):
        engine(workers=0).run(flow, sources={"staged": {"n": [9]}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": ["nothing"]}, "no output 'nothing'"),
        ({"select": []}, "at least one"),
        ({"select": "mart", "sources": {"mart": {"n": [1]}}}, "stands in for it"),
        ({"select": "mart", "sources": {"nothing": {"n": [1]}}}, "no source 'nothing'"),
    ],
)
def test_mistakes(flow, engine, options, message):
    with pytest.raises(cd.CascadeError, match=message):
        engine(workers=0).run(flow, **options)
