"""`incremental="required"` fails a later run that would read unchanged rows again for want of a way."""

import polars as pl
import pytest

import cascade_dagster as cd

v = pl.col("v")


@pytest.fixture
def add_day(tmp_path):
    (tmp_path / "in").mkdir()

    def add(day):
        pl.DataFrame({"k": [day, day, -1], "v": [1, 2, day]}).write_parquet(tmp_path / f"in/{day}.parquet")

    add(0)
    add(1)
    return add


def required(out):
    return cd.Flow("f", {"out": out}, incremental="required")


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda rows: rows.sort("v"), "'sort'.*needs all its rows at once"),
        (lambda rows: rows.aggregate(middle=cd.median("v")), "'aggregate'.*needs all its rows at once"),
        (lambda rows: rows.each(abs, ["v"], {"w": int}), "'each'.*not marked `reuse`"),
    ],
)
def test_a_later_run_names_the_stage_and_keeps_the_output(stages, message, engine, add_day, tmp_path):
    flow = required(stages(cd.read_parquet(tmp_path / "in")))
    before = engine(workers=0).run(flow).table("out")
    add_day(2)
    with pytest.raises(cd.CascadeError, match=message):
        engine(workers=0).run(flow)
    assert pl.read_parquet(tmp_path / "storage/out").height == before.num_rows
    assert engine(workers=0).run(flow, refresh=True).metrics.source_rows == 9


@pytest.mark.parametrize("last_stage", [lambda rows: rows.sort("v"), lambda rows: rows.each(abs, ["v"], {"w": int})])
def test_an_edit_is_exempt(last_stage, engine, add_day, tmp_path):
    for least in (0, 1):
        flow = required(last_stage(cd.read_parquet(tmp_path / "in").filter(v >= least)))
        rows = engine(workers=0).run(flow).table("out").num_rows
    assert rows == 5


@pytest.mark.parametrize(
    "stages",
    [
        lambda rows: rows.filter(v > 0),
        lambda rows: rows.group_by("k").aggregate(total=cd.sum("v")).sort("total"),
        lambda rows: rows.group_by("k").aggregate(middle=cd.median("v")),
        lambda rows: rows.group_by("v").aggregate(middle=cd.median("k")),
        lambda rows: rows.sort("k", descending=True).limit(2),
    ],
)
def test_a_stage_that_has_a_way_runs_even_where_a_whole_run_is_cheaper(stages, engine, add_day, tmp_path):
    out = stages(cd.read_parquet(tmp_path / "in"))
    engine(workers=0).run(required(out))
    add_day(2)
    rows = pl.DataFrame(engine(workers=0).run(required(out)).table("out"))
    assert sorted(rows.rows()) == sorted(out.collect().rows())


def test_a_shared_result_is_compared_before_small_files_are_joined_to_it(engine, add_day, tmp_path):
    prices = tmp_path / "prices.parquet"
    pl.DataFrame({"k": [0, 1], "price": [5, 6]}).write_parquet(prices)
    usual = cd.read_parquet(prices).group_by("k").aggregate(n=cd.median("price"))
    counts = cd.read_parquet(tmp_path / "in").join(usual, on="k").group_by("v").aggregate(n=cd.count())
    flow = required(cd.merge(usual.select("n"), counts.select(pl.col("n").cast(pl.Float64))))
    engine(workers=0).run(flow)
    pl.DataFrame({"k": [0, 1], "price": [5, 7]}).write_parquet(prices)
    result = engine(workers=0).run(flow)
    assert sorted(result.table("out")["n"].to_pylist()) == [2, 2, 5, 7]
    assert result.metrics.source_rows == 2
