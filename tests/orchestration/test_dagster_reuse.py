"""A flow does the same work under Dagster as under `engine.run`, and `vacuum` spares what a live run needs."""

import os
import shutil
import time
import uuid
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from kits import mock_s3
from kits.dagster_kit import DAY, DAYS, QUIET, backfill, resources, steps

import cascade_dagster as cd

x = pl.col("x")


def double(value):
    with open("calls", "a") as log:
        log.write(".")
    return 2 * value


def doubled(pipe):
    return pipe.each(double, ["x"], {"y": int}, reuse=True)


class Project:
    """A folder of daily files, and a count of the calls that each run makes."""

    def __init__(self, folder):
        self.folder, self.rows, self.instance = folder, 0, dg.DagsterInstance.ephemeral()
        self.storage, self.source = str(folder / "storage"), cd.read_parquet(folder / "in").filter(x >= 0)
        (folder / "in").mkdir()
        self.add(5)

    def add(self, rows):
        pl.DataFrame({"x": range(self.rows, self.rows + rows)}).write_parquet(self.folder / f"in/{self.rows}.parquet")
        self.rows += rows

    def calls(self, *assets, **options):
        (self.folder / "calls").write_text("")
        given = resources(self.storage, workers=0)
        dg.materialize(assets, resources=given, instance=self.instance, run_config=QUIET, **options)
        return len((self.folder / "calls").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


def test_the_asset_page_gives_the_reasons_that_the_plan_foretold(project):
    flow = cd.Flow("f", {"totals": doubled(project.source).aggregate(total=cd.sum("y"))})
    assets = cd.flow_assets(flow)
    project.calls(assets)
    project.add(2)
    foretold = str(cd.Engine(project.storage, workers=0).plan(flow))
    assert project.calls(assets) == 2
    event = project.instance.get_latest_materialization_event(dg.AssetKey("totals"))
    share, *results = (line.strip("-` ") for line in event.asset_materialization.metadata["reuse"].value.splitlines())
    assert share.startswith("reused ") and "partly reused, and partly ran: 1 new file (5.parquet)" in results[0]
    stage = results[0].partition(": ")[0]
    (forecast,) = (line for line in foretold.splitlines() if f"{stage}: will be partly reused" in line)
    assert forecast.endswith(": 1 new file (5.parquet)")


def below_a_checkpoint(source):
    return [cd.Flow("f", {"mart": doubled(source.checkpoint("staged"))})]


def below_two_outputs(source):
    cleaned = source.filter(x < 100)
    return [cd.Flow("f", {"staged": source, "cleaned": cleaned, "mart": doubled(cleaned)})]


def in_another_flow(source):
    return [cd.Flow("f", {"staged": source}), cd.Flow("g", {"mart": doubled(cd.from_asset("staged"))})]


def below_a_delta_table(source):
    return [cd.Flow("f", {"staged": source.write_delta("table")}), in_another_flow(source)[1]]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "flows", [below_a_checkpoint, slow(below_two_outputs), slow(in_another_flow), slow(below_a_delta_table)]
)
def test_each_row_is_paid_for_once_through_quiet_runs_and_subsets(project, flows):
    assets = [cd.flow_assets(flow) for flow in flows(project.source)]
    assert [project.calls(*assets), project.calls(*assets)] == [5, 0]
    project.add(2)
    assert [project.calls(*assets), project.calls(*assets, selection=["mart"])] == [2, 0]
    project.add(1)
    assert [project.calls(*assets, selection=["staged"]), project.calls(*assets)] == [0, 1]


@pytest.mark.slow
def test_two_assets_of_one_op_share_its_calls_whichever_is_selected(project):
    paid = doubled(project.source)
    assets = cd.flow_assets(cd.Flow("f", {"rows": paid.select("y"), "total": paid.aggregate(n=cd.sum("x"))}))
    assert [project.calls(assets, selection=chosen) for chosen in (None, ["rows"], ["total"], None)] == [5, 0, 0, 0]
    project.add(1)
    assert [project.calls(assets, selection=chosen) for chosen in (["rows"], ["total"], None)] == [1, 0, 0]
    assert pl.read_parquet("storage/total").item() == sum(range(6))


@pytest.mark.slow
def test_partitions_with_equal_rows_pay_once_whether_they_run_alone_or_in_a_backfill(project):
    assets = cd.flow_assets(*below_a_checkpoint(project.source), partitions_def=DAYS)
    assert project.calls(assets, tags=backfill(DAY[0], DAY[1])) == 5
    assert project.calls(assets, partition_key=DAY[1]) == 0
    project.add(1)
    assert project.calls(assets, tags=backfill(DAY[0], DAY[1])) == 1


@pytest.mark.slow
def test_a_quiet_run_pays_nothing_in_an_object_store(project, s3):
    project.storage, assets = "s3://data/storage", cd.flow_assets(*below_a_checkpoint(project.source))
    assert [project.calls(assets), project.calls(assets)] == [5, 0]
    project.add(2)
    assert project.calls(assets) == 2


def pass_days_until_pins_are_renewed(storage):
    pins, days_ago = list(storage.glob("_cascade/hand_offs/**/pin")), time.time() - 4 * 86_400
    for pin in pins:
        os.utime(pin, (days_ago, days_ago))
    deadline = time.monotonic() + 20
    while any(pin.stat().st_mtime < days_ago + 1 for pin in pins) and time.monotonic() < deadline:
        time.sleep(0.01)


def job_with_hand_offs(storage, executor="in_process", retries=0):
    """Its second op fails or dies while FAULT says so. With VACUUM, a vacuum follows each op."""

    def check(value):
        fault = os.environ.get("FAULT")
        if fault == "once":
            del os.environ["FAULT"]
            cd.Engine(storage).vacuum()
        if fault == "long":
            del os.environ["FAULT"]
            pass_days_until_pins_are_renewed(Path(storage))
            cd.Engine(storage).vacuum()
        if fault == "die":
            os._exit(1)
        return 1 / (fault is None)

    @dg.success_hook
    def vacuum(_):
        if "VACUUM" in os.environ:
            cd.Engine(storage).vacuum()

    distinct = cd.from_table({"x": [1, 2, 2, 3]}).unique("x")
    counts = distinct.group_by(odd=x % 2).aggregate(n=cd.count()).filter(check, args=["n"])
    flow = cd.Flow("f", {"out": counts.sort("n"), "other": distinct.aggregate(n=cd.count())}, ops="groupings")
    assets = cd.flow_assets(flow, retry_policy=dg.RetryPolicy(max_retries=retries))
    executor_def = getattr(dg, f"{executor}_executor")
    if executor == "multiprocess":
        executor_def = executor_def.configured({"max_concurrent": 1})
    job = dg.define_asset_job("job", selection=["out"], hooks={vacuum}, executor_def=executor_def)
    return dg.Definitions([assets], jobs=[job], resources=resources(storage, workers=0)).resolve_job_def("job")


def job_for(storage, *options):
    folder = os.path.dirname(__file__)
    return dg.build_reconstructable_job(__name__, "job_with_hand_offs", (str(storage), *options), None, folder)


def execute(instance, storage, *options, after=None):
    again = after and dg.ReexecutionOptions.from_failure(after.run_id, instance)
    return dg.execute_job(job_for(storage, *options), instance, run_config=QUIET, reexecution_options=again)


def is_record_of_the_storage(path):
    """Its outputs, the places where it has lain, and the time of its last sweep outlast a vacuum."""
    return any(f"/_cascade/{name}" in path for name in ("outputs/", "locations/", "swept"))


def left_after_vacuum(storage):
    cd.Engine(storage).vacuum()
    paths = (path for path in storage.glob("_cascade/**/*") if not is_record_of_the_storage(str(path)))
    return [path for path in paths if path.is_file() and path.stat().st_size]


@pytest.mark.parametrize("executor", ["in_process", slow("multiprocess")])
def test_a_vacuum_between_ops_spares_their_rows_until_the_run_ends(instance, tmp_path, monkeypatch, executor):
    monkeypatch.setenv("VACUUM", "1")
    result = execute(instance, tmp_path / "storage", executor)
    assert result.success and len(steps(result)) == 3
    assert pl.read_parquet(tmp_path / "storage/out").rows() == [(0, 1), (1, 2)]
    assert not left_after_vacuum(tmp_path / "storage")


@pytest.mark.slow
def test_a_vacuum_in_an_object_store_spares_an_op_that_is_retried(instance, s3, monkeypatch):
    monkeypatch.setenv("VACUUM", "1")
    monkeypatch.setenv("FAULT", "once")
    assert execute(instance, "s3://data/storage", "in_process", 1).success
    assert mock_s3.query(s3, "storage/out", "n")["n"].to_pylist() == [1, 2]
    assert all(map(is_record_of_the_storage, mock_s3.keys(s3, "storage/_cascade")))


@pytest.mark.slow
def test_a_re_execution_goes_on_from_what_is_left_or_says_what_to_do(instance, tmp_path, monkeypatch):
    def error_of_re_execution():
        (failure,) = execute(instance, storage, after=failed).get_step_failure_events()
        return str(failure.event_specific_data.error)

    storage = tmp_path / "storage"
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "always")
        failed = execute(instance, storage)
    shutil.copytree(storage, tmp_path / "copy")
    for rows in storage.glob("_cascade/hand_offs/**/*.staged"):
        rows.unlink()
    assert "run the whole flow again" in error_of_re_execution()
    assert not left_after_vacuum(storage)
    assert "run the whole flow again" in error_of_re_execution()
    shutil.copytree(tmp_path / "copy", storage, dirs_exist_ok=True)
    monkeypatch.setenv("VACUUM", "1")
    result = execute(instance, storage, after=failed)
    assert len(steps(result)) == 2
    assert pl.read_parquet(storage / "out").rows() == [(0, 1), (1, 2)]


@pytest.mark.slow
def test_an_op_that_takes_days_keeps_what_was_handed_to_it(instance, tmp_path, monkeypatch):
    monkeypatch.setattr("cascade_dagster.orchestration.steps.pins._RENEWAL_SECONDS", 0.02)
    monkeypatch.setenv("FAULT", "long")
    assert execute(instance, tmp_path / "storage", "in_process", 1).success  # The retry needs the first op's rows.
    assert pl.read_parquet(tmp_path / "storage/out").rows() == [(0, 1), (1, 2)]


@pytest.mark.slow
def test_a_re_execution_after_an_upgrade_says_what_to_do(instance, tmp_path, monkeypatch):
    storage = tmp_path / "storage"
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "always")
        patch.setattr("cascade_dagster.store.manifests.engine_release", lambda: "an earlier release")
        failed = execute(instance, storage)
    (failure,) = execute(instance, storage, after=failed).get_step_failure_events()
    assert "another release; run the whole flow again" in str(failure.event_specific_data.error)
    all_steps = dg.ReexecutionOptions(failed.run_id)
    assert dg.execute_job(job_for(storage), instance, run_config=QUIET, reexecution_options=all_steps).success
    assert pl.read_parquet(storage / "out").rows() == [(0, 1), (1, 2)]


@pytest.mark.slow
def test_an_upgrade_between_two_ops_of_a_run_says_what_to_do(instance, tmp_path, monkeypatch):
    def upgrade(entry):
        if entry.dagster_event and entry.dagster_event.is_step_success:
            monkeypatch.setattr("cascade_dagster.store.manifests.engine_release", lambda: "a later release")

    instance.add_event_listener(run_id := str(uuid.uuid4()), upgrade)
    job = job_with_hand_offs(str(tmp_path / "storage"))
    result = job.execute_in_process(QUIET, instance, run_id=run_id, raise_on_error=False)
    (failure,) = result.get_step_failure_events()
    assert "of this run had another release" in str(failure.event_specific_data.error)


@pytest.mark.slow
def test_what_a_killed_run_left_goes_after_the_next_run_or_after_days(instance, tmp_path, monkeypatch):
    storage, copy = tmp_path / "storage", tmp_path / "copy"
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", "die")
        assert not execute(instance, storage, "multiprocess").success
    assert left_after_vacuum(storage)
    for path in shutil.copytree(storage, copy).rglob("*"):
        os.utime(path, (time.time() - 4 * 86_400,) * 2)
    assert not left_after_vacuum(copy)
    assert execute(instance, storage).success
    assert not left_after_vacuum(storage)
