import os
import zipfile

import dagster as dg
import polars as pl
import pytest
from generators import sensor_histories
from kits import mock_s3
from kits.dagster_kit import DAY, DAYS, QUIET, YESTERDAY, backfill, resources
from oracles.rows import table

import cascade_dagster as cd

pytestmark = pytest.mark.slow


class Ticks:
    """Evaluates a sensor as the daemon would, rebuilding it each time as after a restart, and runs what it requests."""

    def __init__(self, instance, storage, flow, settings=None, **options):
        self.instance, self.flow, self.options = instance, flow, options
        self.resources, self.cursor, self.run_keys = resources(storage, workers=0, **(settings or {})), None, []

    def run(self, key=None, **options):
        assets = [cd.flow_assets(self.flow, **self.options)]
        return dg.materialize(
            assets, QUIET, self.instance, self.resources, key, raise_on_error=False, **options
        ).success

    def __call__(self, times=3, settle_seconds=0, launches=True):
        requested = []
        for _ in range(times):
            assets = cd.flow_assets(self.flow, **self.options)
            sensor = cd.flow_sensor(assets, settle_seconds=settle_seconds)
            defs = dg.Definitions([assets], sensors=[sensor], resources=self.resources)
            with dg.build_sensor_context(
                self.instance, self.cursor, definitions=defs, resources=self.resources
            ) as context:
                tick = sensor.evaluate_tick(context)
            self.cursor, self.reason = tick.cursor, tick.skip_message
            for request in tick.run_requests:
                self.run_keys.append(request.run_key)
                requested.append(request.partition_key)
                launches and self.run(request.partition_key)
        assert len(set(self.run_keys)) == len(self.run_keys)
        return requested


@pytest.fixture
def watch(instance, tmp_path):
    return lambda pipe, **options: Ticks(instance, tmp_path / "storage", cd.Flow("f", {"out": pipe}), **options)


@pytest.fixture
def arrive(tmp_path):
    def write(name, text="x\n1\n"):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return write


def days(tmp_path, builds_on_itself=False):
    pipe = cd.read_csv(f"{tmp_path}/in/{{partition_start:%d}}", {"x": int})
    before = cd.from_asset("out", partition_mapping=YESTERDAY, schema={"x": int}, missing="empty")
    return cd.merge(pipe, before) if builds_on_itself else pipe


@pytest.mark.parametrize("launches", [True, False])
def test_one_run_for_each_finished_change(watch, tmp_path, launches):
    (folder := tmp_path / "in").mkdir()
    (keys := tmp_path / "keys.txt").write_text("1\n")
    blocked, key_sets = cd.KeySet("blocked"), cd.KeySetResource(paths={"blocked": keys})
    watcher = watch(cd.read_parquet(folder).filter(lambda x: x in blocked), settings={"key_sets": key_sets})

    def ticks(**options):
        return watcher(launches=launches, **options)

    assert ticks() == [] and str(folder) in watcher.reason
    pl.DataFrame({"x": [1]}).write_parquet(folder / "a.parquet")
    assert (ticks(settle_seconds=60), ticks(), ticks()) == ([], [None], [])
    (folder / "b.parquet").write_bytes((folder / "a.parquet").read_bytes()[:-5])
    assert ticks() == [] and "b.parquet is incomplete" in watcher.reason
    pl.DataFrame({"x": [2]}).write_parquet(folder / "b.parquet")
    assert ticks() == [None]
    for growing in range(2, 6):
        keys.write_text("1\n" * growing)
        assert ticks(times=1) == [] and "keys.txt" in watcher.reason
    assert ticks() == [None]
    (folder / "b.parquet").unlink()
    assert ticks() == [None]


def test_an_archive_is_awaited_and_a_path_that_may_be_missing_is_not(watch, arrive, tmp_path):
    corrections = cd.read_csv(tmp_path / "in", {"x": str}, missing="empty")
    ticks = watch(cd.merge(cd.read_csv(tmp_path / "a.zip/orders.csv"), corrections))
    assert ticks() == [] and "a.zip" in ticks.reason
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("orders.csv", "x\n1\n")
    assert (ticks(), ticks()) == ([None], [])
    arrive("a.csv")
    assert (ticks(), ticks()) == ([None], [])
    (tmp_path / "in/a.csv").unlink()
    assert (ticks(), ticks()) == ([None], [])


def test_a_file_that_stays_truncated_leads_to_one_failed_run(watch, arrive, instance, tmp_path):
    arrive("a.parquet", "PAR1 and no more")
    ticks = watch(cd.read_parquet(tmp_path / "in"))
    assert ticks(12) == [None] and [run.is_failure for run in instance.get_runs()] == [True]
    assert "a.parquet" in ticks.reason


@pytest.mark.parametrize("builds_on_itself", [False, True])
def test_a_late_file_runs_its_own_partition(watch, arrive, tmp_path, builds_on_itself):
    ticks = watch(days(tmp_path, builds_on_itself), partitions_def=DAYS)
    for day in ("02", "03"):
        arrive(f"{day}/a.csv")
    assert ticks(5) == DAY[1:3]
    arrive("02/late.csv")
    assert ticks(5) == DAY[1 : 2 + builds_on_itself]


@pytest.mark.parametrize("builds_on_itself", [False, True])
def test_what_other_runs_have_read_is_not_run_again(watch, arrive, tmp_path, builds_on_itself):
    ticks = watch(days(tmp_path, builds_on_itself), partitions_def=DAYS)
    for day in (1, 2, 3):
        arrive(f"0{day}/a.csv")
    assert ticks.run(DAY[0]) and ticks.run(DAY[1]) and ticks() == [DAY[2]]
    arrive("04/a.csv")
    assert ticks(1) == [] and ticks.run(DAY[3]) and ticks.run(DAY[0]) and ticks() == []
    arrive("04/a.csv", "x\n22\n")
    os.utime(tmp_path / "in/04/a.csv", (0, 0))
    ticks.cursor = None
    assert ticks() == [DAY[3]]


def test_a_flow_that_reads_its_past_waits_behind_a_late_or_failed_day(watch, arrive, tmp_path):
    ticks = watch(days(tmp_path, builds_on_itself=True), partitions_def=DAYS)
    for day in ("01", "03"):
        arrive(f"{day}/a.csv")
    assert ticks(5) == DAY[:1] and ticks.reason == f"{DAY[1]} waits for {tmp_path}/in/02"
    arrive("02/a.csv", "x\nbroken\n")
    assert ticks(5) == DAY[1:2] and ticks.reason.startswith(f"{DAY[1]} has not succeeded with {tmp_path}/in/02/a.csv")
    arrive("02/a.csv")
    assert ticks(5) == DAY[1:3] and pl.read_parquet(tmp_path / "storage/out" / DAY[2]).height == 3


@pytest.mark.parametrize("partitions", [None, DAYS])
def test_a_run_in_progress_is_waited_for(watch, arrive, tmp_path, partitions):
    seen = []
    arrive("01/a.csv")
    source = days(tmp_path) if partitions else cd.read_csv(tmp_path / "in")
    ticks = watch(
        source.filter(lambda x: seen.append((ticks(launches=False), ticks.reason)) or True),
        partitions_def=partitions,
    )
    assert ticks.run(DAY[0] if partitions else None)
    assert seen == [([], f"{DAY[0] if partitions else 'The flow'} is running")] and ticks() == []


def test_a_commit_to_one_partition_upstream_runs_only_that_partition(watch, engine, tmp_path):
    source = cd.read_parquet(f"{tmp_path}/rows/k={{partition_key}}")
    ticks = watch(source, partitions_def=dg.StaticPartitionsDefinition(["a", "b"]))
    for key in "aba":
        sink = table(k=[key], x=[1]).write_parquet(tmp_path / "rows", partition_by="k")
        engine().run(cd.Flow("upstream", {"rows": sink}), partition_key=key)
        assert ticks() == [key]


def test_dynamic_and_multi_dimensional_partitions(watch, arrive, instance, tmp_path):
    instance.add_dynamic_partitions("shops", ["x", "y"])
    both = dg.MultiPartitionsDefinition({"day": DAYS, "shop": dg.DynamicPartitionsDefinition(name="shops")})
    ticks = watch(cd.read_csv(f"{tmp_path}/in/{{shop}}/{{partition_start:%d}}.csv"), partitions_def=both)
    for name in ("x/01.csv", "y/02.csv", "z/02.csv"):
        arrive(name)
    assert sorted(ticks()) == [f"{DAY[0]}|x", f"{DAY[1]}|y"]
    instance.add_dynamic_partitions("shops", ["z"])
    assert ticks() == [f"{DAY[1]}|z"]


def test_a_tick_lists_all_partitions_on_s3_at_once(watch, s3):
    hours = dg.HourlyPartitionsDefinition("2025-01-01-00:00", "2025-01-11-00:00")
    for key in hours.get_partition_keys()[::2]:
        s3.put_object(Bucket="data", Key=f"in/{key}/a.parquet", Body=b"rows")
    ticks = watch(cd.read_parquet("s3://data/in/{partition_key}/*.parquet"), partitions_def=hours)
    mock_s3.requests.clear()
    assert (len(ticks(2, launches=False)), len(mock_s3.requests)) == (120, 2)


@pytest.mark.parametrize("own", ["in/out/*.parquet", "in/**/*.parquet"])
def test_a_flow_that_reads_its_own_output_does_not_start_itself(watch, run, tmp_path, own):
    run(table(x=[1]).write_parquet(tmp_path / "in/out"))
    watcher = watch(cd.read_parquet(tmp_path / own).write_parquet(tmp_path / "in/out", "append"))
    assert watcher(times=6) == [None]


def total(tmp_path, day):
    return sorted(pl.read_parquet(tmp_path / "storage/out" / day)["x"])


@pytest.fixture
def three_days(watch, arrive, tmp_path):
    """A flow that builds on its past, after a backfill."""
    ticks = watch(days(tmp_path, builds_on_itself=True), partitions_def=DAYS)
    for day in (1, 2, 3):
        arrive(f"0{day}/a.csv", f"x\n{day}\n")
    assert ticks.run(tags=backfill(DAY[0], DAY[2]))
    return ticks


def test_a_day_without_its_file_holds_up_later_ones_only_once_it_is_outdated(three_days, arrive, tmp_path):
    ticks = three_days
    (tmp_path / "in/02/a.csv").rename(tmp_path / "away.csv")
    arrive("03/a.csv", "x\n30\n")
    assert ticks() == [DAY[2]] and f"{DAY[1]} waits for {tmp_path}/in/02, and keeps its rows" in ticks.reason
    arrive("01/a.csv", "x\n10\n")
    arrive("03/a.csv", "x\n300\n")
    assert ticks(5) == [DAY[0]] and ticks.reason == f"{DAY[1]} waits for {tmp_path}/in/02"
    (tmp_path / "away.csv").rename(tmp_path / "in/02/a.csv")
    assert ticks(5) == DAY[1:3] and total(tmp_path, DAY[2]) == [2, 10, 300]


def test_a_day_that_shows_as_failed_is_not_passed(three_days, arrive, tmp_path):
    ticks = three_days
    (tmp_path / "in/02/a.csv").rename(tmp_path / "away.csv")
    arrive("03/a.csv", "x\n30\n")
    assert not ticks.run(DAY[1]) and ticks() == [] and ticks.reason == f"{DAY[1]} waits for {tmp_path}/in/02"
    (tmp_path / "away.csv").rename(tmp_path / "in/02/a.csv")
    assert ticks(5) == DAY[1:3]


@pytest.mark.parametrize("damaged", ["", "x\nbroken\n"])
def test_a_failed_day_keeps_its_rows_and_names_its_run_and_file(three_days, arrive, instance, tmp_path, damaged):
    ticks = three_days
    arrive("02/a.csv", damaged)
    arrive("02/newer.csv")
    assert ticks(5) == [DAY[1]] and total(tmp_path, DAY[1]) == [1, 2]
    assert f"with {tmp_path}/in/02/a.csv in run {instance.get_runs(limit=1)[0].run_id}" in ticks.reason


def test_a_backfill_of_several_ops_leaves_nothing_to_run(instance, arrive, tmp_path):
    sinks = {
        name: cd.merge(
            days(tmp_path), cd.from_asset(name, partition_mapping=YESTERDAY, schema={"x": int}, missing="empty")
        )
        for name in ("left", "right")
    }
    ticks = Ticks(instance, tmp_path / "storage", cd.Flow("f", sinks), partitions_def=DAYS)
    for day in (1, 2):
        arrive(f"0{day}/a.csv")
    assert ticks.run(tags=backfill(DAY[0], DAY[1])) and ticks() == []


def test_a_wipe_right_after_the_sensors_run_leads_to_another(watch, arrive, instance, tmp_path):
    arrive("a.csv")
    ticks = watch(cd.read_csv(tmp_path / "in"))
    assert ticks(2) == [None]
    instance.wipe_assets([dg.AssetKey("out")])
    assert ticks() == [None]
    (tmp_path / "in/a.csv").unlink()
    assert ticks() == [] and ticks.reason.startswith(f"The flow waits for {tmp_path}/in")


@pytest.mark.parametrize(("partitions", "again"), [(dg.StaticPartitionsDefinition(DAY[:2]), DAY[:2]), (DAYS, DAY[1:2])])
def test_a_file_of_all_partitions_runs_the_latest_day_or_every_static_one(watch, arrive, tmp_path, partitions, again):
    for name in (DAY[0], DAY[1], "shared"):
        arrive(f"{name}.csv")
    sources = [cd.read_csv(f"{tmp_path}/in/{name}.csv") for name in ("{partition_key}", "shared")]
    ticks = watch(cd.merge(*sources), partitions_def=partitions)
    assert ticks() == DAY[:2]
    arrive("shared.csv", "x\n22\n")
    assert ticks() == again and (DAY[0] in ticks.reason) == (DAY[0] not in again)


def test_the_cursor_does_not_grow_with_the_days(watch, arrive, instance, tmp_path):
    year = dg.DailyPartitionsDefinition("2025-01-01", end_date="2026-01-01")
    ticks, lengths = watch(cd.read_csv(f"{tmp_path}/in/{{partition_key}}.csv"), partitions_def=year), []
    for keys in (year.get_partition_keys()[:60], year.get_partition_keys()[60:240]):
        for key in keys:
            arrive(f"{key}.csv")
            instance.report_runless_asset_event(dg.AssetMaterialization("out", partition=key))
        assert ticks(2) == [] and ticks.reason == "No change"
        lengths.append(len(ticks.cursor))
    assert lengths[1] <= lengths[0] + 20


def test_a_preview_shows_the_run_for_files_that_are_at_rest(watch, arrive, tmp_path):
    arrive("a.csv")
    os.utime(tmp_path / "in/a.csv", (1e9, 1e9))
    assert watch(cd.read_csv(tmp_path / "in"))(1, launches=False) == [None]


@pytest.mark.parametrize("job_makes_upstream", [False, True])
def test_an_upstream_asset_is_followed_unless_the_sensors_job_makes_it(instance, tmp_path, job_makes_upstream):
    @dg.asset
    def upstream():
        return pl.DataFrame({"x": [1]})

    assets = cd.flow_assets(cd.Flow("f", {"out": cd.from_asset("upstream")}))
    job = dg.define_asset_job("job", ["upstream", "out"] if job_makes_upstream else ["out"])
    sensor, given = cd.flow_sensor(assets, job=job), resources(tmp_path / "storage", workers=0)
    definitions = dg.Definitions([upstream, assets], sensors=[sensor], resources=given)

    def requests_after_running(*selection):
        dg.materialize([upstream, assets], QUIET, instance, given, selection=selection)
        return len(sensor.evaluate_tick(dg.build_sensor_context(instance, definitions=definitions)).run_requests)

    assert requests_after_running("upstream", "out") == 0
    assert requests_after_running("upstream") == (0 if job_makes_upstream else 1)


@pytest.mark.parametrize("seed", [0, 1])
def test_after_any_history_each_day_is_a_rebuild_or_has_a_reason(seed):
    assert sensor_histories.live(seed, steps=8)["partitions compared"]
