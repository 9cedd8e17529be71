"""An asset's page and checks tell of all that led to the asset, and of nothing else, on every run."""

import sqlite3
from contextlib import closing

import dagster as dg
import polars as pl
import pytest
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus  # noqa: PLC2701
from dagster._core.loader import LoadingContextForTest  # noqa: PLC2701
from kits.dagster_kit import DAY, DAYS, QUIET, YESTERDAY, checks, made, resources
from kits.table_kit import Delta, Iceberg, Parquet, Sqlite
from oracles.drawings import boxes, check_counts
from oracles.page_laws import check_pages_of_a_merge
from oracles.rows import table

import cascade_dagster as cd

k, v = pl.col("k"), pl.col("v")
ANY_SPILL = cd.Thresholds(spill_mib=0)
SPILLING = {"partitions": 8, "spill_threshold": 5000, "workers": 0}


def line_of(pipe):
    return f"test_whole_asset.py:{pipe.node.origin.line}"


def evaluation(result, asset, name):
    (wanted,) = (
        check
        for check in result.get_asset_check_evaluations()
        if (check.asset_key.path[-1], check.check_name) == (asset, name)
    )
    return wanted


@pytest.fixture
def orders(tmp_path):
    """Key 7 has four fifths of the 15,000 rows."""
    keys = [7] * 12_000 + list(range(100, 3100))
    pl.DataFrame({"k": keys, "v": range(len(keys))}).write_parquet(tmp_path / "orders.parquet")
    return cd.read_parquet(tmp_path / "orders.parquet")


def test_the_page_and_the_checks_name_the_stage_of_an_earlier_op(materialize, orders):
    running = orders.unique("v").with_columns(w=v.cum_sum().over("k", order_by="v"))
    flow = cd.Flow("f", {"out": running.group_by("w").aggregate(n=cd.count())}, ops="groupings")
    result = materialize(cd.flow_assets(flow, thresholds=ANY_SPILL), settings=SPILLING, run_config=QUIET)
    page = made(result)["out"]
    for name, figure in (("skew", "skew_ratio_after"), ("spill", "spill_mib")):
        check = evaluation(result, "out", name)
        assert not check.passed and check.metadata[figure].value == page[figure]
        assert check.description == page[name] and page[name] in page["summary"]
        assert f"{line_of(running)} (op window_over_k)" in page[name] and "the hot key 7 of k had 80%" in page[name]
    assert "3 ops, reading 15,000 source rows" in page["summary"] and "No advice" not in page["summary"]
    kinds = ["orders.parquet", "unique", "hand-off", "with_columns", "hand-off", "aggregate", "out"]
    assert [box.kind for box in boxes(page["plan_drawing"])] == kinds and check_counts(page["plan_drawing"]) == 6
    assert page["plan"].startswith("- `Flow f: 3 ops, 3 shuffles`")


def test_an_asset_is_judged_only_by_the_stages_that_lead_to_it(materialize, orders):
    shared = orders.with_columns(w=v % 100)
    sinks = {"calm": shared.unique("v"), "hot": shared.group_by("k").buffer(lambda key, rows: len(rows), {"n": int})}
    flow = cd.Flow("f", sinks | {"plain": shared.select("w")})
    assert len(flow.ops) == 1
    result = materialize(cd.flow_assets(flow, thresholds=ANY_SPILL), settings=SPILLING, run_config=QUIET)
    assert checks(result) == {"calm:skew": True, "calm:spill": True, "hot:skew": False, "hot:spill": False}
    page = made(result)["calm"]
    assert (page["source_rows"], page["shuffles"], page["spill_mib"]) == (15_000, 1, 0)
    assert "buffer" not in str([page["summary"], page["planner"], page["stages"], boxes(page["plan_drawing"])])


def test_what_is_reused_keeps_its_verdict_until_it_runs_again(materialize, orders, tmp_path):
    ranked = orders.with_columns(w=v.cum_sum().over("k", order_by="v"))
    assets = cd.flow_assets(cd.Flow("f", {"out": ranked}), thresholds=ANY_SPILL)

    def run(**settings):
        result = materialize(assets, settings=SPILLING | settings, run_config=QUIET)
        return made(result)["out"], set(checks(result).values())

    first, _ = run()
    for show_keys in (True, False):
        page, passed = run(show_keys=show_keys)
        assert page["reused_share"] == 1 and passed == {False} and "when its reused rows were made" in page["skew"]
        assert all(page[name] == first[name] for name in ("skew_ratio", "skew_ratio_after", "spill_mib", "spill_share"))
        assert ("hot key 7" in str(page)) == show_keys
    pl.DataFrame({"k": range(15_000), "v": 1}).write_parquet(tmp_path / "orders.parquet")
    page, passed = run()
    assert passed == {True} and page["skew_ratio_after"] < 2 and not page["spill_mib"]


def test_by_default_only_a_spill_that_cost_time_warns(materialize, orders, monkeypatch):
    flow = cd.Flow("f", {"out": orders.group_by("k").buffer(lambda key, rows: len(rows), {"n": int})})
    monkeypatch.setattr("cascade_dagster.reporting.summary.Summary.spill_share", 0.5)
    result = materialize(cd.flow_assets(flow), settings=SPILLING, run_config=QUIET)
    assert made(result)["out"]["spill_mib"] and checks(result)["out:spill"] == (
        made(result)["out"]["spill_seconds"] < 1
    )
    monkeypatch.setitem(cd.orchestration.pages.checks._JUDGED_FROM, "spill_share", ("spill_seconds", 0))
    for limit in (0.1, 0.6):
        assets = cd.flow_assets(flow, thresholds=cd.Thresholds(spill_share=limit))
        alone = materialize(assets, selection=dg.AssetSelection.all_asset_checks(), run_config=QUIET)
        assert checks(alone)["out:spill"] == (limit > 0.5)


def test_a_database_source_is_named_by_its_table(materialize, tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as shop:
        shop.executescript("create table people (city text); insert into people values ('Oslo')")
    uri = f"sqlite:///{tmp_path}/shop.db"
    pipe = cd.merge(cd.read_database("people", uri), cd.read_database("select 'a secret' as city", uri))
    page = made(materialize(cd.flow_assets(cd.Flow("f", {"out": pipe})), run_config=QUIET))["out"]
    titles = [box.text.split(" test_")[0] for box in boxes(page["plan_drawing"])]
    assert titles[:2] == ["people", "query of shop.db"] and "secret" not in str(page)
    assert "`people.city`" in page["dagster/column_schema"].columns[0].description


def test_parameters_are_shown_but_for_secrets_and_a_setting_may_be_a_number(materialize, monkeypatch):
    for name in ("FIRST", "SECOND"):
        monkeypatch.setenv(name, "hunter2")
    texts = {name: cd.param(name) for name in ("given", "default", "api_key", "uri", "url")}
    pipe = table(k=[1, 1, 1]).filter(k >= cd.param("least", int, default=0)).with_columns(**texts).unique()
    assets = cd.flow_assets(cd.Flow("f", {"out": pipe}), params={"default": dg.EnvVar("SECOND")})
    values = {"least": 1, "given": {"env": "FIRST"}, "api_key": "hunter2", "uri": "postgresql://me:hunter2@host"}
    values["url"] = "a.csv?day=1&access_token=hunter2&sig=hunter2"
    config = {"ops": {"f": {"config": values}}, "resources": {"cascade": {"config": {"spill_threshold": 200}}}}
    page = made(materialize(assets, run_config=QUIET | config))["out"]
    assert set(page["parameters"].split(";\n")) == {
        *("least = 1", "given = $FIRST", "default = $SECOND"),
        *("api_key = (not shown)", "uri = postgresql://me:***@host"),
        "url = a.csv?day=1&access_token=***&sig=***",
    }
    assert "hunter2" not in str(page)


def test_definitions_read_as_plain_text_and_each_check_can_be_executed(tmp_path):
    pipe = cd.read_csv(tmp_path / "daily_*.csv").expect(k > "0").unique("k")
    assets = cd.flow_assets(cd.Flow("my_flow", {"out": pipe})).map_asset_specs(lambda spec: spec)
    graph = dg.Definitions([assets], resources=resources(tmp_path)).resolve_asset_graph()
    (spec,) = assets.specs
    assert (
        spec.description
        == "A sink of the flow my_flow.\n\nIt reads daily\\_\\*.csv. Its stages: expect on k; unique by k."
    )
    assert all(spec.metadata.values())
    assert [graph.get_execution_set_identifier(key) for key in assets.check_keys] == [None] * 3


@pytest.mark.slow
@pytest.mark.parametrize("days", [DAYS, dg.DailyPartitionsDefinition("2025-01-01", end_date="2026-01-01")])
def test_a_day_that_was_made_before_its_predecessor_is_stale(materialize, instance, tmp_path, days):
    earlier = cd.from_asset("total", partition_mapping=YESTERDAY, schema={"k": int}, missing="empty")
    flow = cd.Flow("f", {"total": cd.merge(earlier, table(k=[1]))})
    assets = cd.flow_assets(flow, partitions_def=days)

    def run(day):
        return made(materialize(assets, partition_key=day, run_config=QUIET))["total"]

    def dagster_says():
        graph = dg.Definitions([assets], resources=resources(tmp_path)).resolve_asset_graph()
        resolver = CachingStaleStatusResolver(instance, graph, LoadingContextForTest(instance))
        return resolver.get_status(dg.AssetKey("total"), DAY[1])

    page = run(DAY[1])
    assert page["dagster/partition_row_count"] == 1 and not {"dagster/row_count", "stale_partitions"} & page.keys()
    page = run(DAY[0])
    assert page["stale_partitions"] == DAY[1] and f"{DAY[1]} is now stale" in page["summary"]
    assert days is not DAYS or dagster_says() == StaleStatus.STALE
    assert run(DAY[1])["dagster/partition_row_count"] == 2 and "stale_partitions" not in run(DAY[0])
    assert dagster_says() == StaleStatus.FRESH


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Parquet, Delta, Iceberg, Sqlite])
def test_the_pages_of_a_merge(materialize, tmp_path, kind):
    check_pages_of_a_merge(materialize, tmp_path / "orders", kind(tmp_path), {"workers": 0})


def test_a_declared_json_field_that_a_file_lacks_is_named(materialize, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/late.jsonl").write_text('{"k": 1}\n' * 50_000 + '{"k": 1, "tag": "a"}\n')
    (tmp_path / "in/null.jsonl").write_text('{"k": 1, "Tag": null}\n')
    assets = cd.flow_assets(cd.Flow("f", {"out": cd.read_ndjson(tmp_path / "in", {"k": int, "tag": str})}))
    assert "missing_columns" not in made(materialize(assets, run_config=QUIET))["out"]
    (tmp_path / "in/without.jsonl").write_text('{"k": 2, "text": "tag"}\n')
    entry = made(materialize(assets, run_config=QUIET))["out"]["missing_columns"]
    assert entry.startswith("tag: null in 1 of 3 files") and entry.endswith("without.jsonl")


def test_the_reasons_for_a_rerun_name_only_what_the_asset_uses(materialize, orders):
    sinks = {
        "large": orders.filter(v > cd.param("least", int)),
        "doubled": orders.limit(3).each(lambda v: 2 * v, "v", {"w": int}, reuse=True),
        "sorted": orders.unique("v").sort("k"),
    }
    assets = cd.flow_assets(cd.Flow("f", sinks, ops="groupings"))

    def reasons(least, **settings):
        config = QUIET | {"ops": {"f": {"config": {"least": least}}}}
        pages = made(materialize(assets, settings={"workers": 0, **settings}, run_config=config))
        return {name: page["reuse"] for name, page in pages.items()}

    reasons(1)
    told = reasons(2)
    assert "the parameter `least` changed" in told["large"] and "least" not in told["doubled"] + told["sorted"]
    assert "reused" in told["sorted"] and "ran" not in told["sorted"]
    told = reasons(3, spill_threshold=100)
    assert "the setting `spill_threshold` changed" in told["sorted"] and "least" not in told["sorted"]
