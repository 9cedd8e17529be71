"""A text source that many outputs read is parsed once."""

import polars as pl
import pytest
from oracles.rows import bag

import cascade_dagster as cd

k = pl.col("k")
SHAPES = {
    "one source": lambda read: [read()] * 6,
    "a source for each": lambda read: [read() for _ in range(6)],
    "a shared stage": lambda read: [read().with_columns(double=k * 2).filter(k >= 0).drop("double")] * 6,
}


def by_remainder(pipes):
    return cd.Flow("f", {f"out{number}": pipe.filter(k % 6 == number) for number, pipe in enumerate(pipes)})


@pytest.mark.parametrize(("kind", "shape"), [("ndjson", "one source"), *(("csv", shape) for shape in SHAPES)])
def test_many_outputs_parse_each_file_once(engine, tmp_path, kind, shape):
    (tmp_path / "in").mkdir()
    flow = by_remainder(SHAPES[shape](lambda: getattr(cd, f"read_{kind}")(tmp_path / "in", {"k": int})))
    for day in range(2):
        getattr(pl.DataFrame({"k": range(60 * day, 60 * day + 60)}), f"write_{kind}")(tmp_path / f"in/{day}.{kind}")
        result = engine().run(flow)
        assert result.metrics.source_rows == 60
    for number in range(6):
        assert bag(result.table(f"out{number}")) == bag([(value,) for value in range(number, 120, 6)])


def test_under_dagster_they_are_one_step_and_any_can_be_selected(materialize, tmp_path):
    pl.DataFrame({"k": range(60)}).write_csv(tmp_path / "in.csv")
    assets = cd.flow_assets(by_remainder([cd.read_csv(tmp_path / "in.csv", {"k": int})] * 6))
    result = materialize(assets)
    pages = [event.materialization.metadata for event in result.get_asset_materialization_events()]
    assert [(page["source_rows"].value, page["dagster/row_count"].value) for page in pages] == [(60, 10)] * 6
    assert len({event.step_key for event in result.get_asset_materialization_events()}) == 1
    assert len(materialize(assets, selection=["out3"]).get_asset_materialization_events()) == 1


def test_filters_on_folders_still_skip_them(engine, tmp_path):
    for value in range(12):
        (tmp_path / f"in/k={value}").mkdir(parents=True)
        pl.DataFrame({"v": range(10)}).write_csv(tmp_path / f"in/k={value}/part.csv")
    rows = cd.read_csv(tmp_path / "in", {"k": int, "v": int})
    flow = cd.Flow("f", {f"out{value}": rows.filter(k == value) for value in range(5)})
    assert engine().run(flow).metrics.source_rows == 50
