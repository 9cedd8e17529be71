"""Flows that Dagster runs more than once: its record matches the storage."""

import datetime as dt
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from kits.dagster_kit import DAY, DAYS, YESTERDAY, backfill, made, resources, rows
from oracles.rows import table

import cascade_dagster as cd

pytestmark = pytest.mark.slow

ONE_RUN = {"partitions_def": DAYS, "backfill_policy": dg.BackfillPolicy.single_run()}


def today():
    return table(one=[1]).select(day=cd.param("partition_key"))


def events(instance, key):
    records = instance.fetch_materializations(dg.AssetKey(key), 100, ascending=True).records
    return [record.asset_materialization for record in records]


def column(path, name="x"):
    return sorted(pl.read_parquet(path)[name])


@pytest.mark.parametrize("passes_context", [True, False])
def test_a_retried_plain_asset_appends_once_and_reads_the_rows_from_before(
    materialize, engine, tmp_path, passes_context
):
    ledger = tmp_path / "ledger"
    engine().run(cd.Flow("first", {"out": table(x=[1]).write_parquet(ledger)}))

    @dg.asset(retry_policy=dg.RetryPolicy(max_retries=2))
    def load(context: dg.AssetExecutionContext, cascade: cd.CascadeResource) -> None:
        for values in ([1, 2], [2, 3]):
            new = table(x=values).exclude("x", among=cd.read_parquet(ledger))
            cascade.run(cd.Flow("f", {"out": new.write_parquet(ledger, "append")}), context if passes_context else None)
        assert context.retry_number == 2

    materialize(load)
    assert column(ledger) == [1, 2, 3]


def test_a_retry_after_a_replace_does_not_count_twice(materialize, engine, tmp_path):
    engine().run(cd.Flow("first", {"out": table(x=[0]).write_parquet(tmp_path / "n")}))
    flow = cd.Flow("f", {"out": cd.read_parquet(tmp_path / "n").select(pl.col("x") + 1).write_parquet(tmp_path / "n")})

    @dg.asset(retry_policy=dg.RetryPolicy(max_retries=1))
    def count(context: dg.AssetExecutionContext, cascade: cd.CascadeResource) -> None:
        cascade.run(flow, context)
        assert context.retry_number

    for expected in (1, 2):
        materialize(count)
        assert column(tmp_path / "n") == [expected]


def test_a_plain_asset_gives_a_flow_its_partitions_window(materialize):
    @dg.asset(partitions_def=dg.WeeklyPartitionsDefinition("2025-01-05"))
    def week(context: dg.AssetExecutionContext, cascade: cd.CascadeResource) -> None:
        flow = cd.Flow("f", {"out": table(x=[1]).select(cd.param("partition_end"))})
        assert cascade.run(flow, context).table("out").to_pylist() == [{"partition_end": dt.datetime(2025, 1, 12)}]

    materialize(week, partition_key="2025-01-05")


def meddling_job():
    folder = Path(os.environ["TEST_FOLDER"])

    def meddle(batch):
        pl.DataFrame({"x": [7]}).write_parquet(folder / "in/late.parquet")
        cd.Engine(folder / "other", workers=0).run(cd.Flow("g", {"out": table(x=[8]).write_parquet(folder / "stored")}))
        return batch

    source = cd.merge(cd.read_parquet(folder / "in"), cd.read_parquet(folder / "stored"))
    both = [cd.read_parquet(folder / "in"), cd.read_parquet(folder / "stored")]
    total = source.aggregate(x=cd.sum("x")).each_batch(meddle).checkpoint("total")
    assets = cd.flow_assets(cd.Flow("f", {"out": cd.merge(*both, total)}))
    return dg.Definitions(
        [assets], jobs=[dg.define_asset_job("all")], resources=resources(folder / "storage", workers=0)
    ).resolve_job_def("all")


def test_ops_in_separate_processes_read_one_version_of_each_source(instance, run, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    (tmp_path / "in").mkdir()
    pl.DataFrame({"x": [1]}).write_parquet(tmp_path / "in/a.parquet")
    cd.Engine(tmp_path / "other").run(cd.Flow("g", {"out": table(x=[2]).write_parquet(tmp_path / "stored")}))
    job = dg.build_reconstructable_job(__name__, "meddling_job", None, None, os.path.dirname(__file__))
    with dg.execute_job(job, instance) as result:
        assert len(result.get_step_success_events()) == 2
    assert column(tmp_path / "storage/out") == [1, 2, 3]


@pytest.mark.parametrize("path", ["seen", None])
def test_ops_read_the_old_rows_of_what_their_flow_writes(materialize, engine, tmp_path, path):
    path = path and tmp_path / path
    engine().run(cd.Flow("first", {"a_seen": table(x=[1]).write_parquet(path)}))
    seen = cd.read_parquet(path or tmp_path / "storage/a_seen")
    sinks = {"a_seen": table(x=[1, 2]).write_parquet(path), "fresh": table(x=[1, 2]).exclude("x", among=seen)}
    assert rows(made(materialize(cd.flow_assets(cd.Flow("f", sinks))))["fresh"]) == [(2,)]


def running_total(**options):
    before = cd.from_asset("total", partition_mapping=YESTERDAY, schema={"day": str}, missing="empty")
    return cd.flow_assets(cd.Flow("f", {"total": cd.merge(before, today())}), **ONE_RUN, **options)


@pytest.mark.parametrize("forgets", [False, True])
def test_only_the_time_before_a_flows_first_partition_is_empty(materialize, instance, forgets):
    first = made(materialize(running_total(), partition_key=DAY[1]))["total"]
    assert first["missing_partitions"] == f"total ({DAY[0]})"
    if forgets:
        instance.wipe_assets([dg.AssetKey("total")])
    with pytest.raises(cd.CascadeError, match=rf"\({DAY[2]}\) is missing"):
        materialize(running_total(), partition_key=DAY[3])
    materialize(running_total(), tags=backfill(DAY[2], DAY[3]))
    assert events(instance, "total")[-1].metadata["dagster/partition_row_count"].value == 3


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("prefix", [None, "p"])
def test_a_window_over_an_own_output_waits_for_today(materialize, tmp_path, optimize, prefix):
    window = dg.TimeWindowPartitionMapping(start_offset=-1)
    recent = cd.from_asset("events", partition_mapping=window, schema={"day": str}, missing="empty")
    flow = cd.Flow("f", {"active": recent.aggregate(x=cd.count()), "events": today()}, optimize=optimize)
    assets, top = cd.flow_assets(flow, key_prefix=prefix, **ONE_RUN), tmp_path / "storage" / ("p.assets" * bool(prefix))
    active, source = (dg.AssetKey([*filter(None, [prefix]), name]) for name in ("active", "events"))
    materialize(assets, tags=backfill(DAY[0], DAY[1]))
    materialize(assets, partition_key=DAY[2], selection=[source])
    materialize(assets, partition_key=DAY[2], selection=[active])
    assert column(top / "active") == [1, 2, 2] and assets.asset_deps[active] == {source}


def test_an_output_cannot_be_made_from_its_own_present():
    itself = cd.from_asset("out", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1))
    with pytest.raises(cd.CascadeError, match="end_offset"):
        cd.flow_assets(cd.Flow("f", {"out": itself.unique()}), partitions_def=DAYS)


def test_a_backfill_reports_each_day_as_it_is_committed(materialize, instance, tmp_path):
    def assets(broken):
        pipe = cd.from_asset("raw").filter(lambda day: 1 / (day != broken)).checkpoint("mid").unique()
        raw = cd.flow_assets(cd.Flow("r", {"raw": today()}), **ONE_RUN)
        return raw, cd.flow_assets(cd.Flow("f", {"out": pipe}), **ONE_RUN)

    options = {"settings": {"workers": 0}, "tags": backfill(DAY[0], DAY[3])}
    assert not materialize(*assets(DAY[2]), raise_on_error=False, **options).success
    assert [each.partition for each in events(instance, "mid")] == column(tmp_path / "storage/mid", "day") == DAY[:2]
    materialize(*assets(None), **options)
    materialize(*assets(None), partition_key=DAY[0], settings={"workers": 0})
    *days, again = events(instance, "out")
    assert [each.partition for each in days] == DAY[:4] and len(
        {each.tags["dagster/data_version"] for each in days}
    ) == 4
    assert (
        days[0].tags.keys() == again.tags.keys()
        and days[0].tags["dagster/data_version"] == again.tags["dagster/data_version"]
    )


def test_a_trap_that_a_subset_replaces_gets_its_event(materialize):
    assets = cd.flow_assets(cd.Flow("f", {"out": table(x=[0, 1, 2]).expect(pl.col("x") > 0, trap="bad")}))
    assert made(materialize(assets, selection=["out"]))["f/bad"]["dagster/row_count"] == 1


def test_a_run_keeps_the_settings_that_it_does_not_name(materialize, tmp_path, monkeypatch):
    @dg.asset(io_manager_key="cascade_io")
    def plain():
        return pl.DataFrame({"x": [1]})

    def run(**config):
        cascade = cd.CascadeResource(storage=dg.EnvVar("STORAGE"), partitions=3)
        given = {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}
        found = made(materialize(plain, flow, more=given, run_config={"resources": {"cascade": {"config": config}}}))
        return [str(Path(found[name]["path"]).parent.name) for name in ("plain", "out")], found["out"]["shuffles"]

    monkeypatch.setenv("STORAGE", str(tmp_path / "usual"))
    flow = cd.flow_assets(cd.Flow("f", {"out": cd.from_asset("plain").unique()}))
    assert run(memory="1GB") == (["usual"] * 2, 1)
    assert run(storage=str(tmp_path / "trial"), partitions=None) == (["trial"] * 2, 0)


def test_an_input_is_never_read_from_another_storage(materialize, tmp_path):
    def upstream(value, storage):
        assets = cd.flow_assets(cd.Flow("u", {"up": table(x=[value])}))
        materialize(assets, more=resources(tmp_path / storage))
        return assets

    def copy(storage):
        down = cd.flow_assets(cd.Flow("d", {"down": cd.from_asset("up")}))
        return rows(made(materialize(assets, down, selection=["down"], more=resources(tmp_path / storage)))["down"])

    upstream(1, "usual")
    assets = upstream(2, "trial")
    assert copy("usual") == [(1,)]
    shutil.move(tmp_path / "trial", tmp_path / "moved")
    assert copy("moved") == [(2,)]
    assert copy("usual") == [(1,)]
    shutil.rmtree(tmp_path / "usual/up")
    with pytest.raises(cd.CascadeError, match=r"materialized at .*usual"):
        copy("usual")


class Folder(dg.ConfigurableIOManager):
    folder: str

    def handle_output(self, context, frame):
        frame.write_parquet(f"{self.folder}.parquet")

    def load_input(self, context):
        return pl.read_parquet(f"{self.folder}.parquet")


def test_an_upstream_asset_loads_through_this_runs_io_manager(materialize, tmp_path):
    @dg.asset(io_manager_key="db")
    def upstream():
        return pl.DataFrame({"x": [1]})

    pl.DataFrame({"x": [0]}).write_parquet(tmp_path / "prod.parquet")
    assets = (upstream, cd.flow_assets(cd.Flow("f", {"copy": cd.from_asset("upstream")})))
    config = {"resources": {"db": {"config": {"folder": str(tmp_path / "staging")}}}}
    for selection in (None, ["copy"]):
        result = materialize(
            *assets, more={"db": Folder(folder=str(tmp_path / "prod"))}, run_config=config, selection=selection
        )
        assert rows(made(result)["copy"]) == [(1,)]
    assert rows(made(materialize(*assets, more={"db": dg.InMemoryIOManager()}))["copy"]) == [(1,)]


@pytest.mark.parametrize("missing", ["error", "empty"])
def test_partitions_that_cannot_exist_fail_as_for_a_plain_asset(materialize, missing):
    days = cd.flow_assets(cd.Flow("u", {"days": today()}), partitions_def=DAYS)
    source = cd.from_asset("days", schema={"day": str}, missing=missing)
    weeks = cd.flow_assets(cd.Flow("d", {"weeks": source}), partitions_def=dg.WeeklyPartitionsDefinition("2024-12-29"))
    with pytest.raises(dg.DagsterInvariantViolationError, match="invalid partitions"):
        materialize(days, weeks, selection=["weeks"], partition_key="2024-12-29")


def test_missing_partitions_are_left_out_where_that_is_allowed(materialize):
    days, seen = cd.flow_assets(cd.Flow("u", {"days": today()}), partitions_def=DAYS), []

    @dg.asset(ins={name: dg.AssetIn("days", metadata={"allow_missing_partitions": True}) for name in ["by_day"]})
    def lenient(by_day: dict[str, pl.DataFrame]):
        seen.extend(by_day)

    @dg.asset
    def strict(days: pl.DataFrame): ...

    everything = cd.flow_assets(cd.Flow("d", {"out": cd.from_asset("days", schema={"day": str}, missing="empty")}))
    for day in DAY[1:4]:
        materialize(days, partition_key=day)
    metadata = made(materialize(days, lenient, everything, selection=["lenient", "out"]))["out"]
    assert (seen, metadata["missing_partitions"]) == (DAY[1:4], f"days ({DAY[0]})\ndays ({DAY[4]})")
    with pytest.raises(Exception, match=DAY[0]):
        materialize(days, strict, selection=["strict"])


def test_dynamic_and_multi_dimensional_partitions(materialize, instance, tmp_path):
    instance.add_dynamic_partitions("shops", ["x", "y"])
    shops = dg.DynamicPartitionsDefinition(name="shops")
    both = dg.MultiPartitionsDefinition({"day": DAYS, "shop": shops})
    mapping = dg.MultiPartitionMapping(
        {
            "day": dg.DimensionPartitionMapping("day", YESTERDAY),
            "shop": dg.DimensionPartitionMapping("shop", dg.IdentityPartitionMapping()),
        }
    )
    before = cd.from_asset("sales", partition_mapping=mapping, schema={"shop": str}, missing="empty")
    sale = table(x=[1]).select(shop=cd.param("shop"), at=cd.param("partition_start"))
    sales = cd.flow_assets(cd.Flow("u", {"sales": cd.merge(before, sale, missing="null")}), partitions_def=both)
    by_shop = cd.flow_assets(
        cd.Flow("d", {"by_shop": cd.from_asset("sales", schema={"shop": str}, missing="empty")}), partitions_def=shops
    )
    every = cd.flow_assets(cd.Flow("e", {"every": cd.from_asset("by_shop")}))
    for day, shop in ((0, "x"), (1, "x"), (2, "y")):
        materialize(sales, partition_key=dg.MultiPartitionKey({"day": DAY[day], "shop": shop}))
    for shop in "xy":
        materialize(sales, by_shop, selection=["by_shop"], partition_key=shop)
    found = rows(made(materialize(sales, by_shop, every, selection=["every"]))["every"])
    assert [(shop, at.day) for shop, at in found] == [("x", 1), ("x", 1), ("x", 2), ("y", 3)]
    with pytest.raises(cd.CascadeError, match="is missing"):
        materialize(sales, partition_key=dg.MultiPartitionKey({"day": DAY[3], "shop": "x"}))


def test_environment_variables_are_paths(materialize, tmp_path, monkeypatch):
    allowed = cd.read_csv(dg.EnvVar("IN"), {"x": int}).exclude("x", among=cd.KeySet("blocked"))
    assets = cd.flow_assets(cd.Flow("f", {"out": allowed.write_csv(dg.EnvVar("OUT"))}))
    settings = {"key_sets": cd.KeySetResource(paths={"blocked": dg.EnvVar("KEYS")})}
    for name, text in (("IN", "x\n1\n2\n"), ("KEYS", "2\n")):
        monkeypatch.setenv(name, str(tmp_path / f"{name}.txt"))
        (tmp_path / f"{name}.txt").write_text(text)
    with pytest.raises(cd.CascadeError, match="variable OUT"):
        materialize(assets, settings=settings)
    monkeypatch.setenv("OUT", str(tmp_path / "{out}.csv"))
    materialize(assets, settings=settings)
    assert (tmp_path / "{out}.csv").read_text() == "x\n1\n"


def test_clean_up_spares_running_jobs_and_clears_finished_ones(materialize, tmp_path):
    assets = cd.flow_assets(cd.Flow("f", {"out": table(x=[1]).unique().select("x").unique()}, optimize=False))
    last = [materialize(assets, settings={"retention_hours": 0}).run_id for _ in range(2)][-1]
    assert os.listdir(tmp_path / "storage/_cascade/hand_offs") == [last]
    assert column(f"{tmp_path}/storage/**/*.parquet") == [1]


@pytest.mark.parametrize("finds_by", ["a flow", "Polars", "a flow in a thread"])
def test_a_retried_asset_that_appends_what_is_lacking_loses_nothing(materialize, run, tmp_path, finds_by):
    run(table(x=[1]).write_parquet(ledger := tmp_path / "ledger"))

    def top_up(context, cascade):
        stored = cd.from_table(pl.read_parquet(ledger)) if finds_by == "Polars" else cd.read_parquet(ledger)
        new = cascade.run(cd.Flow("find", {"new": table(x=[1, 2]).exclude("x", among=stored)}), context).table("new")
        cascade.run(cd.Flow("add", {"out": cd.from_table(new).write_parquet(ledger, "append")}), context)

    @dg.asset(retry_policy=dg.RetryPolicy(max_retries=1))
    def load(context: dg.AssetExecutionContext, cascade: cd.CascadeResource) -> None:
        with ThreadPoolExecutor() as pool:
            pool.submit(top_up, context, cascade).result() if "thread" in finds_by else top_up(context, cascade)
        assert context.retry_number

    assert materialize(load).success and column(ledger) == [1, 2]


@pytest.mark.parametrize("mode", ["append", "replace_partitions"])
def test_a_retry_whose_source_has_moved_on_removes_no_other_rows(materialize, tmp_path, mode):
    def flow(*days):
        return cd.Flow("f", {"out": table(day=days, x=days).write_parquet(tmp_path / "out", mode, partition_by="day")})

    @dg.asset(name="load")
    def later(cascade: cd.CascadeResource) -> None:
        cascade.run(flow(2, 3))

    @dg.asset(retry_policy=dg.RetryPolicy(max_retries=1))
    def load(context: dg.AssetExecutionContext, cascade: cd.CascadeResource) -> None:
        cascade.run(flow(2, 3) if context.retry_number else flow(1))
        assert context.retry_number or not materialize(later)

    assert materialize(load, raise_on_error=False).success == (mode != "append")
    assert column(tmp_path / "out") == [1, 2, 3]


def test_a_window_may_end_today_over_an_output_that_builds_on_its_past(materialize, tmp_path):
    def read(mapping):
        return cd.from_asset("total", partition_mapping=mapping, schema={"day": str}, missing="empty")

    recent = read(dg.TimeWindowPartitionMapping(start_offset=-1)).aggregate(x=cd.count())
    flow = cd.Flow("f", {"recent": recent, "total": cd.merge(read(YESTERDAY), today())})
    materialize(cd.flow_assets(flow, **ONE_RUN), tags=backfill(DAY[0], DAY[2]), settings={"workers": 0})
    assert column(tmp_path / "storage/recent") == [1, 3, 5]
