import os

import dagster as dg
import mock_s3
import polars as pl
import pytest
from dagster_kit import DAY, DAYS, QUIET, YESTERDAY, resources
from oracle import table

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
