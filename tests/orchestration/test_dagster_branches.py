"""Branches in Dagster, with an instance of their own or a shared one."""

import shutil

import dagster as dg
import polars as pl
import pytest
from kits import table_kit
from kits.branch_kit import untouched
from kits.dagster_kit import DAY, DAYS, QUIET, made, resources, rows
from oracles.rows import table

import cascade_dagster as cd
from cascade_dagster.orchestration.storages import StorageEvents


@pytest.fixture
def world(tmp_path):
    (tmp_path / "world/production").mkdir(parents=True)
    return tmp_path / "world"


@pytest.fixture
def production(world):
    return resources(world / "production", workers=0)


@pytest.fixture
def branch(tmp_path, world):
    return resources(tmp_path / "branch", branch_of=world / "production", workers=0)


def pages(assets, given, instance=None, **options):
    return made(dg.materialize(assets, QUIET, instance, given, **options))


def test_a_branch_reads_assets_that_its_instance_has_never_seen(production, branch, world):
    @dg.asset(io_manager_key="cascade_io")
    def plain():
        return pl.DataFrame({"k": [1, 2, 3]})

    @dg.asset(io_manager_key="cascade_io")
    def report(out: pl.DataFrame, plain: pl.DataFrame):
        return pl.DataFrame({"rows": [out.height + plain.height]})

    def assets(out):
        up = cd.flow_assets(cd.Flow("u", {"up": cd.from_asset("plain").with_columns(v=pl.col("k") * 10)}))
        return [plain, up, cd.flow_assets(cd.Flow("d", {"out": out})), report]

    assert "parent_diff" not in pages(assets(cd.from_asset("up")), production)["out"]
    edited = cd.from_asset("up").filter(pl.col("k") > 1).with_columns(extra=1, v=pl.col("v").cast(pl.Float64))
    with untouched(world):
        page = pages(assets(edited), branch, selection=["out", "report"])
    assert rows(page["report"]) == [(5,)]
    assert (page["out"]["parent_rows_added"], page["out"]["parent_rows_removed"]) == (0, 1)
    assert "Columns added: `extra`" in page["out"]["parent_diff"]
    assert "`v` from `Int64` to `Float64`" in page["out"]["parent_diff"]
    assert (page["report"]["parent_rows_added"], page["report"]["parent_rows_removed"]) == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [table_kit.Parquet, table_kit.Delta, table_kit.Iceberg, table_kit.Sqlite])
def test_a_merged_table_is_compared_by_its_key_and_read_downstream(production, branch, world, instance, kind):
    target = kind(world)

    def assets(new):
        merged = cd.flow_assets(cd.Flow("u", {"up": target.sink(new, "merge", on="k")}))
        return [merged, cd.flow_assets(cd.Flow("d", {"down": cd.from_asset("up")}))]

    old, new = assets(table(k=[1, 2], v=[1, 2], w=[0, 0])), assets(table(k=[2, 3], v=[5, 3], w=[0, 0]))
    pages(old, production, instance)
    with untouched(world):
        assert "The same rows" in pages(new, branch, selection=["down"])["down"]["parent_diff"]
        page = pages(new, branch, instance)
    assert [page["up"][f"parent_rows_{change}"] for change in ("added", "removed", "changed")] == [1, 0, 1]
    assert "Values changed: `v` in 1 row." in page["up"]["parent_diff"]
    assert rows(page["down"]) == [(1, 1, 0), (2, 5, 0), (3, 3, 0)]
    assert rows(pages(old, production, instance, selection=["down"])["down"]) == [(1, 1, 0), (2, 2, 0)]


@pytest.mark.slow
def test_a_window_of_partitions_mixes_both_storages(production, branch, world):
    def assets(value):
        window = cd.from_asset("up", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1))
        flows = (cd.Flow("u", {"up": table(k=[value])}), cd.Flow("d", {"down": window}))
        return [cd.flow_assets(flow, partitions_def=DAYS) for flow in flows]

    for day in DAY[:2]:
        pages(assets(1), production, partition_key=day)
    with untouched(world):
        page = pages(assets(2), branch, partition_key=DAY[1])
        assert rows(page["down"]) == [(1,), (2,)] and page["down"]["parent_rows_added"] == 1
        assert "New" in pages(assets(3), branch, partition_key=DAY[2], selection=["up"])["up"]["parent_diff"]


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, DAY[0]])
def test_a_sensor_goes_by_its_own_storages_events(production, branch, world, instance, key):
    def deliver(value):
        pl.DataFrame({"k": [value]}).write_parquet(world / f"{value}.parquet")

    partitions = key and dg.StaticPartitionsDefinition([key])
    assets = cd.flow_assets(cd.Flow("f", {"out": cd.read_parquet(world / "*.parquet")}), partitions_def=partitions)
    sensor = cd.flow_sensor(assets, settle_seconds=0)

    def requests():
        definitions, cursor, count = dg.Definitions([assets], sensors=[sensor], resources=production), None, 0
        for _ in range(3):
            tick = sensor.evaluate_tick(dg.build_sensor_context(instance, cursor, definitions=definitions))
            cursor, count = tick.cursor, count + len(tick.run_requests)
        return count

    for value in (1, 2):
        deliver(value)
        pages([assets], branch, instance, partition_key=key)
        assert requests() > 0
        pages([assets], production, instance, partition_key=key)
        pages([assets], branch, instance, partition_key=key)
        assert requests() == 0


def test_a_branch_prefers_its_parents_last_event_to_an_earlier_one_without_a_storage(
    production, branch, world, instance
):
    def upstream(folder, value):
        return cd.Flow("u", {"up": table(k=[value]).write_parquet(world / folder)})

    path = cd.Engine(world / "production", workers=0).run(upstream("old", 1)).path("up")
    instance.report_runless_asset_event(dg.AssetMaterialization("up", metadata={"cascade/output": str(path)}))
    flows = (upstream("new", 2), cd.Flow("d", {"down": cd.from_asset("up")}))
    assets = [cd.flow_assets(flow) for flow in flows]
    assert rows(pages(assets, branch, instance, selection=["down"])["down"]) == [(1,)]
    pages(assets, production, instance, selection=["up"])
    assert rows(pages(assets, branch, instance, selection=["down"])["down"]) == [(2,)]


def test_a_storage_knows_its_events_by_any_path_and_a_copy_does_not(production, world, instance, monkeypatch):
    def has_event(storage):
        root = cd.Engine(storage).storage.root
        return StorageEvents(instance, root).last(dg.AssetKey("out"), None) is not None

    pages([cd.flow_assets(cd.Flow("f", {"out": table(k=[1])}))], production, instance)
    monkeypatch.chdir(world)
    (world / "link").symlink_to("production")
    assert all(map(has_event, ["production", f"{world}/production/", "../world/production", "link"]))
    assert not has_event(shutil.copytree("production", "copy"))
    shutil.move("production", "moved")
    cd.Engine("moved").vacuum()
    assert has_event("moved") and not has_event("other")
