import base64
import datetime as dt
import os
import re
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path

import dagster as dg
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from kits.dagster_kit import DAY, DAYS, QUIET, backfill, checks, made, resources, rows, steps
from oracles.rows import table

import cascade_dagster as cd

x = pl.col("x")


def test_people_and_their_counts_are_one_op_or_two_unoptimised(materialize):
    people, friends = table(id=[1, 2], age=[30, 40]), table(id=[1, 1, 2])
    profiles = people.join(friends.group_by("id").aggregate(friends=cd.count()), on="id")
    for optimize, ops in (
        (True, ["social.profiles"]),
        (False, ["social.aggregate_by_id", "social.profiles"]),
    ):
        result = materialize(
            cd.flow_assets(cd.Flow("social", {"profiles": profiles}, optimize=optimize)), settings={"partitions": 2}
        )
        metadata = made(result)["profiles"]
        assert (steps(result), rows(metadata)) == (ops, [(1, 30, 2), (2, 40, 1)])
        assert (metadata["dagster/row_count"], metadata["shuffles"]) == (2, len(ops)) and metadata["shuffle_mib"] > 0
        assert [column.name for column in metadata["dagster/column_schema"].columns] == ["id", "age", "friends"]


def test_downstream_assets_get_what_they_annotate(materialize, tmp_path):
    seen = {}

    @dg.asset(ins={"narrow": dg.AssetIn("copy", metadata={"columns": ["y"]})})
    def reader(out: pd.DataFrame, narrow: pl.LazyFrame):
        seen.update(pandas=out.to_dict("list"), lazy=narrow.collect().to_dict(as_series=False))

    @dg.asset
    def others(out: pa.Table, text: pl.DataFrame):
        seen.update(arrow=out.to_pydict(), polars=text.to_dict(as_series=False))

    pipe = table(x=[1], y=["a"])
    materialize(
        cd.flow_assets(cd.Flow("f", {"out": pipe, "copy": pipe, "text": pipe.write_csv(tmp_path / "text")})),
        reader,
        others,
    )
    assert seen == dict.fromkeys(["pandas", "arrow", "polars"], {"x": [1], "y": ["a"]}) | {"lazy": {"y": ["a"]}}  # noqa: RUF024


def test_flows_chain_and_read_any_asset(materialize):
    @dg.asset
    def pickled() -> pd.DataFrame:
        return pd.DataFrame({"x": [1, 2]})

    @dg.asset(io_manager_key="cascade_io")
    def ours() -> pl.DataFrame:
        return pl.DataFrame({"x": [2, 3]})

    first = cd.flow_assets(
        cd.Flow("first", {"both": cd.merge(cd.from_asset(pickled), cd.from_asset("ours"))}), key_prefix="p"
    )
    second = cd.flow_assets(cd.Flow("second", {"total": cd.from_asset("p/both").aggregate(total=cd.sum("x"))}))
    total = made(materialize(pickled, ours, first, second))["total"]
    assert rows(total) == [(8,)] and "read_parquet" not in total["plan"] and "from_table" not in total["plan"]
    assert total["dagster/column_lineage"].deps_by_column == {
        "total": [dg.TableColumnDep(dg.AssetKey(["p", "both"]), "x")]
    }
    assert rows(made(materialize(pickled, ours, first, second, selection=["total"]))["total"]) == [(8,)]


def test_an_asset_that_is_missing_is_an_error_or_empty(materialize):
    upstream = cd.flow_assets(cd.Flow("up", {"up": table(x=[1])}))

    def reading(**options):
        return materialize(
            upstream, cd.flow_assets(cd.Flow("f", {"out": cd.from_asset("up", **options)})), selection=["out"]
        )

    with pytest.raises(cd.CascadeError, match="no stored output"):
        reading()
    assert rows(made(reading(missing="empty", schema={"x": int}))["out"]) == []


@pytest.mark.parametrize("optimize", [True, False])
def test_a_subset_runs_only_what_it_needs(materialize, optimize):
    shared = table(x=[1, 2]).filter(lambda x: not cd.counter("calls").add())
    sinks = {"a": shared.select(x + 1), "c": shared.select(x * 2).checkpoint("b").filter(x > 2), "apart": table(x=[0])}
    assets = cd.flow_assets(cd.Flow("f", sinks, optimize=optimize))
    assert {key.path[0]: {dep.path[0] for dep in deps} for key, deps in assets.asset_deps.items()} == {
        "a": set(), "b": set(), "c": {"b"}, "apart": set()
    }  # fmt: skip
    assert set(made(materialize(assets, selection=["b"]))) == {"b"}
    only_last = materialize(assets, selection=["c"])
    assert (len(steps(only_last)), rows(made(only_last)["c"])) == (1, [(4,)])
    assert set(made(materialize(assets, selection=["a", "c"]))) == {"a", "c"}


def test_a_retry_redoes_one_op_and_appends_once(materialize, tmp_path):
    def flaky(x):
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise ValueError
        return True

    first = table(x=[1]).select("x").checkpoint("first")
    flow = cd.Flow("f", {"log": first.filter(flaky).write_parquet(tmp_path / "log", "append")})
    result = materialize(cd.flow_assets(flow, retry_policy=dg.RetryPolicy(max_retries=1)))
    assert [event.step_key for event in result.all_events if event.is_step_restarted] == ["f.log"]
    assert rows(made(result)["log"]) == [(1,)]


def failing_once_job():
    folder = Path(os.environ["TEST_FOLDER"])
    slow = table(x=[1, 2]).filter(lambda x: (folder / "calls").open("a").write("."))
    checked = slow.filter(lambda x: (folder / "fixed").stat())
    assets = cd.flow_assets(cd.Flow("f", {"out": checked.write_parquet(folder / "out", "append")}, optimize=False))
    return dg.Definitions(
        [assets], jobs=[dg.define_asset_job("all")], resources=resources(folder / "storage")
    ).resolve_job_def("all")


@pytest.mark.slow
def test_re_execution_under_the_multiprocess_executor_resumes_and_appends_once(instance, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    job = dg.build_reconstructable_job(__name__, "failing_once_job", None, None, os.path.dirname(__file__))
    with dg.execute_job(job, instance) as failed:
        assert not failed.success
    (tmp_path / "fixed").touch()
    for _ in range(2):
        with dg.execute_job(
            job, instance, reexecution_options=dg.ReexecutionOptions.from_failure(failed.run_id, instance)
        ) as again:
            assert steps(again) == ["f.out"]
    assert ((tmp_path / "calls").read_text(), sorted(pl.read_parquet(tmp_path / "out")["x"])) == ("..", [1, 2])


@pytest.mark.parametrize("key", ["<img src=x>", "a|b", '"];```'])
def test_the_asset_page_explains_a_skewed_run_and_keeps_keys_as_text(materialize, key):
    skewed = table(**{key: [key] * 30_000 + list(map(str, range(10_000)))})
    pipe = skewed.group_by(key).buffer(lambda _, group: cd.counter("groups").add() or len(group), {"n": int})
    result = materialize(
        cd.flow_assets(cd.Flow("f", {"out": pipe}), thresholds=cd.Thresholds(spill_mib=0)),
        settings={"partitions": 8, "spill_threshold": 1000},
    )
    metadata = made(result)["out"]
    figures = (
        "shuffle_mib",
        "skew_ratio",
        "straggler_ratio",
        "spill_mib",
        "spill_files",
        "peak_memory_mib",
        "trapped_rows",
    )
    assert all(type(metadata[name]) in (int, float) for name in figures) and metadata["groups"] == 10_001
    assert metadata["hot_keys"].records[0].data == {
        "key": key,
        "of": key,
        "rows": 30_000,
        "share": "75.0%",
        "treatment": "a task of its own",
    }
    assert f"the hot key {key}" in metadata["advice"]
    assert {"rows in": 40_000, "rows out": 10_001}.items() <= next(
        r.data for r in metadata["stages"].records if r.data["stage"].startswith("buffer (")
    ).items()
    chart = ET.fromstring(base64.b64decode(metadata["partition_sizes"].split(",")[1].rstrip(")")))
    assert any(text.startswith(f"Shuffle on {key}, for buffer") for text in chart.itertext())
    spans = [re.fullmatch(r" *- (`+)(.*[^`])\1", line) for line in metadata["plan"].rstrip().splitlines()]
    assert all(span and span[1] not in span[2] for span in spans) and "digraph" in metadata["plan_dot"]
    drawing = ET.fromstring(base64.b64decode(metadata["plan_drawing"].split(",")[1].rstrip(")")))
    assert key in " ".join(drawing.itertext())
    assert checks(result) == {"out:skew": False, "out:spill": False}


@pytest.mark.slow
def test_metadata_stays_small_at_10000_partitions(materialize):
    flow = cd.Flow("f", {"out": table(x=range(300)).unique()})
    assert len(str(made(materialize(cd.flow_assets(flow), settings={"partitions": 10_000})))) < 40_000


def test_traps_are_assets_and_expectations_are_checks(materialize):
    pipe = table(x=range(10)).expect(x > 0, trap="bad").named("positive").expect(x < 10).unique()
    assets = cd.flow_assets(cd.Flow("f", {"out": pipe}), thresholds=cd.Thresholds(skew_ratio=None, trap_share=0.05))
    result = materialize(assets)
    assert (made(result)["f/bad"]["dagster/row_count"], made(result)["out"]["trapped_rows"]) == (1, 1)
    expected = {"out:positive": False, "out:expect_x": True, "out:spill": True, "f/bad:trap_share": False}
    assert checks(result) == expected
    alone = materialize(assets, selection=dg.AssetSelection.all_asset_checks())
    assert (checks(alone), made(alone)) == (expected, {})
    assert set(made(materialize(assets, selection=[dg.AssetKey(["f", "bad"])]))) == {"f/bad"}


def test_a_failed_expectation_publishes_nothing(materialize, tmp_path):
    result = materialize(cd.flow_assets(cd.Flow("f", {"out": table(x=[0]).expect(x > 0)})), raise_on_error=False)
    assert (result.success, made(result), checks(result)) == (False, {}, {"out:expect_x": False})
    assert not (tmp_path / "storage/out").exists()


def test_versions_follow_the_logic_and_the_rows(materialize):
    def assets(factor=2, values=(1, 2, 3)):
        return cd.flow_assets(
            cd.Flow("f", {"out": table(x=values).each(lambda x: x * factor, "x", {"y": int}).unique()})
        )

    def data_version(defined, partitions):
        (event,) = materialize(defined, settings={"partitions": partitions}).get_asset_materialization_events()
        return event.materialization.tags["dagster/data_version"]

    assert assets().code_versions_by_key == assets().code_versions_by_key != assets(3).code_versions_by_key
    assert data_version(assets(), 1) == data_version(assets(values=(3, 2, 1, 1)), 3) != data_version(assets(3), 1)


def test_partitions_have_their_own_paths_and_mappings_choose_neighbours(materialize, instance, tmp_path):
    days = (
        table(one=[1])
        .select(day=cd.param("partition_start", dt.date))
        .write_parquet(f"{tmp_path}/{{partition_start:%Y/%m/%d}}")
    )
    around = cd.from_asset("days", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=1))
    options = {"partitions_def": DAYS, "backfill_policy": dg.BackfillPolicy.single_run()}
    first = cd.flow_assets(cd.Flow("first", {"days": days}), **options)
    second = cd.flow_assets(
        cd.Flow("second", {"near": cd.merge(around, cd.from_asset("days")).aggregate(n=cd.count())}), **options
    )
    seen = []

    @dg.asset
    def every_day(near: pl.DataFrame):
        seen.extend(near["n"])

    result = materialize(first, second, tags=backfill("2025-01-01", "2025-01-05"))
    paths = [event.materialization.metadata["path"].value for event in result.get_asset_materialization_events()]
    assert len(set(paths)) == 10 and pl.read_parquet(tmp_path / "2025/01/03").item() == dt.date(2025, 1, 3)
    materialize(first, second, every_day, selection=["every_day"])
    assert seen == [3, 4, 4, 4, 3]


def test_static_partitions_and_launchpad_parameters(materialize):
    pipe = table(x=[1]).select(
        region=cd.param("partition_key"), n=cd.param("n", int), since=cd.param("since", dt.date, dt.date(2020, 1, 1))
    )
    assets = cd.flow_assets(
        cd.Flow("f", {"out": pipe.unique()}), partitions_def=dg.StaticPartitionsDefinition(["eu/west", "us"])
    )
    paths = []
    for region, n in (("eu/west", 1), ("us", 2)):
        paths.append(
            made(materialize(assets, partition_key=region, run_config={"ops": {"f": {"config": {"n": n}}}}))["out"]
        )
    assert list(map(rows, paths)) == [[("eu/west", 1, dt.date(2020, 1, 1))], [("us", 2, dt.date(2020, 1, 1))]]


def test_a_flow_of_several_ops_builds_on_its_own_yesterday_in_one_backfill(materialize):
    mapping = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
    before = cd.from_asset("total", partition_mapping=mapping, schema={"x": int}, missing="empty")
    flow = cd.Flow("f", {"total": cd.merge(before, table(x=[1])).checkpoint("parts").aggregate(x=cd.sum("x"))})
    assets = cd.flow_assets(flow, key_prefix="p", partitions_def=DAYS, backfill_policy=dg.BackfillPolicy.single_run())
    assert rows(made(materialize(assets, tags=backfill("2025-01-01", "2025-01-03")))["p/total"]) == [(3,)]


def test_engine_settings_change_in_the_launchpad(instance, tmp_path):
    @dg.asset
    def reader(out: pl.DataFrame):
        assert out.height == 1

    assets = cd.flow_assets(cd.Flow("f", {"out": table(x=[1]).unique()}))
    defs = dg.Definitions([assets, reader], jobs=[dg.define_asset_job("f")], resources=resources(tmp_path / "a"))
    config = {"resources": {"cascade": {"config": {"partitions": 3, "storage": str(tmp_path / "b")}}}}
    metadata = made(defs.resolve_job_def("f").execute_in_process(config, instance))["out"]
    assert (metadata["shuffles"], metadata["path"]) == (1, str(tmp_path / "b/out"))


def test_dagsters_options_pass_through_and_a_translator_does_the_rest():
    class Renamed(cd.CascadeTranslator):
        def get_asset_spec(self, output):
            return output.spec.replace_attributes(key=output.spec.key.with_prefix(output.kind))

    flow = cd.Flow("f", {"out": cd.read_csv("absent.csv", deps=["raw"]).checkpoint("mid").unique()})
    eager, options = dg.AutomationCondition.eager(), {"group_name": "g", "owners": ["team:data"], "tags": {"tier": "1"}}
    assets = cd.flow_assets(
        flow, key_prefix="p", automation_condition=eager, pool="engine", translator=Renamed(), **options
    )
    mid, out = (assets.get_asset_spec(dg.AssetKey.from_user_string(key)) for key in ("checkpoint/p/mid", "sink/p/out"))
    assert ([dep.asset_key for dep in out.deps], [dep.asset_key.path for dep in mid.deps]) == ([mid.key], [["raw"]])
    assert (out.group_name, out.owners, out.tags["tier"], out.automation_condition) == ("g", ["team:data"], "1", eager)
    assert "parquet" in out.kinds and "unique" in out.description
    assert [(op.pool, "Runs these stages" in op.description) for op in assets.node_def.node_defs] == [
        ("engine", True)
    ] * 2


@dataclass
class Badge:
    level: int


def test_plain_assets_use_key_sets_and_tokens(materialize, tmp_path):
    (tmp_path / "keys.txt").write_text("2\n")
    key_sets, tokens = (
        cd.KeySetResource(paths={"blocked": tmp_path / "keys.txt"}),
        cd.TokenRegistryResource({130: Badge}),
    )
    pipe = table(x=[1, 2]).exclude("x", among=cd.KeySet("blocked")).each(Badge, "x", {"badge": cd.Object})

    @dg.asset
    def reader(out: pd.DataFrame, key_sets: cd.KeySetResource, tokens: cd.TokenRegistryResource):
        assert (tokens.decode(out["badge"]), key_sets.load("blocked", int)) == ([Badge(1)], {2})

    both = {"key_sets": key_sets, "tokens": tokens}
    metadata = made(materialize(cd.flow_assets(cd.Flow("f", {"out": pipe})), reader, settings=both, more=both))["out"]
    assert (metadata["key_set_removed_rows"], metadata["tokens"].records[0].data["token"]) == (1, "130")


def test_a_flow_runs_inside_a_plain_op(instance):
    @dg.op
    def count(context, cascade: cd.CascadeResource):
        return cascade.run(cd.Flow("f", {"out": table(x=[1, 1]).unique()}), context).path("out")

    @dg.job(resource_defs={"cascade": cd.CascadeResource()})
    def job():
        count()

    path = job.execute_in_process(instance=instance).output_for_node("count")
    assert path.startswith(instance.storage_directory()) and pl.read_parquet(path).height == 1


def test_a_component_loads_a_flow_by_its_import_path(tmp_path, monkeypatch, instance):
    (tmp_path / "shop/defs/orders").mkdir(parents=True)
    for name in ("shop/__init__.py", "shop/defs/__init__.py"):
        (tmp_path / name).touch()
    (tmp_path / "shop/flows.py").write_text(
        "import cascade_dagster as cd\nflow = cd.Flow('f', {'out': cd.from_table({'x': [1]})})"
    )
    (tmp_path / "shop/defs/orders/defs.yaml").write_text(
        "type: cascade_dagster.FlowComponent\nattributes:\n  flow: shop.flows.flow\n  key_prefix: shop\n  sensor: true\n"
    )
    (tmp_path / "pyproject.toml").write_text(
        '[tool.dg]\ndirectory_type = "project"\n[tool.dg.project]\nroot_module = "shop"\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    loaded = dg.load_from_defs_folder(path_within_project=tmp_path)
    defs = dg.Definitions.merge(loaded, dg.Definitions(resources=resources(tmp_path / "storage")))
    assert rows(
        made(defs.resolve_implicit_global_asset_job_def().execute_in_process(instance=instance))["shop/out"]
    ) == [(1,)]
    assert [sensor.name for sensor in defs.sensors] == ["shop__f_files"]


def test_two_flows_of_one_run_append_to_one_path(materialize, tmp_path):
    sinks = {f"out{n}": table(x=[n]).write_parquet(tmp_path / "log", "append") for n in (1, 2)}
    materialize(*(cd.flow_assets(cd.Flow(f"to_{name}", {name: sink})) for name, sink in sinks.items()))
    assert sorted(pl.read_parquet(tmp_path / "log")["x"]) == [1, 2]


def test_defaults_of_any_type_pass_through_the_launchpad(materialize):
    span, days = dt.timedelta(1), [dt.date(2020, 1, 1)]
    pipe = table(x=[1]).select(cd.param("span", pl.Duration, span), cd.param("days", pl.List(pl.Date), days))
    assert rows(made(materialize(cd.flow_assets(cd.Flow("f", {"out": pipe}))))["out"]) == [(span, days)]


def test_a_job_of_one_plain_flow_runs_as_the_ui_and_sensors_launch_it(instance, tmp_path):
    assets = [cd.flow_assets(cd.Flow(f"to_{name}", {name: table(x=[1])})) for name in "ab"]
    job = dg.Definitions(assets, resources=resources(tmp_path)).resolve_implicit_global_asset_job_def()
    subset = job.get_subset(asset_selection={dg.AssetKey("a")})
    assert subset.run_config_schema and set(made(subset.execute_in_process(instance=instance))) == {"a"}


def test_a_path_never_stands_for_other_partitions_rows_and_bytes_survive_the_config(materialize, tmp_path):
    rows = cd.from_table({"b": [b"ab"]}).filter(pl.col("b") == cd.param("wanted", pl.Binary, default=b"ab"))
    shared = cd.flow_assets(cd.Flow("f", {"shared": rows.write_parquet(tmp_path / "shared")}), partitions_def=DAYS)

    @dg.asset(partitions_def=DAYS)
    def counted(shared: Path):
        assert pl.read_parquet(shared).height == 1

    materialize(shared, counted, partition_key=DAY[0], run_config=QUIET)
    with pytest.raises(cd.CascadeError, match="other partitions' rows"):
        materialize(shared, counted, partition_key=DAY[1], run_config=QUIET)
