"""Under `ops="groupings"`, a day's run reads and writes only the change, also between its ops."""

import os
import shutil
from fractions import Fraction
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from generators.keyed_days import Days, sessions
from kits.dagster_kit import QUIET, resources, steps
from oracles.rows import bag, sql

import cascade_dagster as cd

ROWS_A_DAY, FIRST_DAYS = 100, 12
EXPECTED = """select day, median(n) from (select *, count(*) over (partition by user) n from (
    from events qualify row_number() over (partition by id order by cents desc) = 1)) group by day"""


def add_day(folder, day, rows=ROWS_A_DAY):
    (folder / "in").mkdir(exist_ok=True)
    number = pl.int_range(rows)
    events = pl.select(id=1000 * day + number % 90, user=1000 * day + number % 90 % (day + 2), cents=number, day=day)
    events.write_parquet(folder / f"in/{day:02}.parquet")


def add_late_rows(folder):
    """They supersede rows of the first run and of the day after it, whose files between the ops are then replaced."""
    late = events_in(folder).filter(pl.col("day").is_in([3, FIRST_DAYS])).with_columns(cents=pl.col("cents") + 500)
    late.with_columns(user=pl.col("day").cast(pl.Int64)).write_parquet(folder / "in/late.parquet")


def events_in(folder):
    return pl.read_parquet(folder / "in")


def assert_rows(folder, events):
    assert bag(pl.read_parquet(folder / "storage/out").to_arrow()) == bag(sql(EXPECTED, events=events.to_arrow()))


def flow_in(folder, **options):
    latest = cd.read_parquet(folder / "in").unique("id", sort_by="cents", keep="last")
    counted = latest.group_by("user").with_columns(n=pl.len())
    return cd.Flow("f", {"out": counted.group_by("day").aggregate(n=cd.median("n"))}, ops="groupings", **options)


def handed_over(folder, kind="*"):
    """Returns the rows of each file between two ops, by its name."""
    return {path.name: pl.read_parquet(path).height for path in folder.glob(f"storage/_cascade/{kind}/**/*.staged")}


def rows_written_since(before, folder):
    return sum(rows for name, rows in handed_over(folder).items() if name not in before)


def rows_read(result):
    return sum(task.rows_in for task in result.metrics.tasks)


@pytest.fixture
def folder(tmp_path):
    for day in range(FIRST_DAYS):
        add_day(tmp_path, day)
    return tmp_path


@pytest.fixture
def engine(folder):
    return cd.Engine(folder / "storage", workers=0)


def test_a_day_costs_its_own_rows_in_every_op(folder, engine):
    flow = flow_in(folder)
    engine.run(flow)
    assert len(flow.ops) == 3 and "will run" not in str(engine.plan(flow))
    assert rows_read(engine.run(flow)) == 0
    costs = []
    for day in range(FIRST_DAYS, FIRST_DAYS + 2):
        before = handed_over(folder)
        add_day(folder, day)
        plan = engine.plan(flow)
        assert handed_over(folder) == before and "will run whole" not in str(plan)
        assert "will be partly reused, and partly run: the rows that an earlier op hands to it changed" in str(plan)
        result = engine.run(flow)
        assert result.metrics.source_rows == plan.source_rows == ROWS_A_DAY
        assert 0 < rows_written_since(before, folder) <= 2 * ROWS_A_DAY
        assert_rows(folder, events_in(folder))
        costs.append(rows_read(result))
    assert max(costs) < FIRST_DAYS * ROWS_A_DAY and costs[-1] <= costs[0] + 10


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_a_lost_or_damaged_file_is_made_again(folder, engine, harm):
    engine.run(flow_in(folder))
    for path in folder.glob("storage/_cascade/kept/**/*.staged"):
        harm(path)
    add_day(folder, FIRST_DAYS)
    engine.run(flow_in(folder))
    assert_rows(folder, events_in(folder))


@pytest.mark.slow
def test_only_the_last_runs_files_are_kept_and_only_if_that_is_wanted(folder, engine):
    engine.run(flow_in(folder, disable=["reuse"]))
    cd.Engine(folder / "storage", workers=0, reuse_limit="1KB").run(flow_in(folder))
    assert not handed_over(folder)
    engine.run(flow_in(folder))
    (folder / "in/03.parquet").unlink()
    engine.run(flow_in(folder))
    assert_rows(folder, events_in(folder))
    engine.vacuum(keep_in_use=True)
    assert sum(handed_over(folder).values()) == 2 * events_in(folder)["id"].n_unique()
    engine.vacuum()
    assert not handed_over(folder)


@pytest.mark.slow
def test_objects_without_a_token_are_handed_over_from_day_to_day(folder, engine):
    rows = cd.read_parquet(folder / "in").each(Fraction, ["cents"], {"exact": cd.Object}, reuse=True)
    counted = rows.unique("id", sort_by="cents", keep="last").group_by("user").with_columns(n=pl.len())
    whole = counted.each(int, ["exact"], {"whole": int}, reuse=True).select("id", "whole")
    flow = cd.Flow("f", {"out": whole}, ops="groupings")
    for day, row_count in [(FIRST_DAYS, 100), (FIRST_DAYS + 1, 100), (FIRST_DAYS + 1, 95), (2, 95)]:
        add_day(folder, day, row_count)
        expected = sql("select id, max(cents) from events group by id", events=events_in(folder).to_arrow())
        assert bag(engine.run(flow)) == bag(expected)


@pytest.mark.slow
def test_a_history_gives_duckdbs_rows(tmp_path):
    assert Days(3, tmp_path, sessions).live("groupings")["in_part"]


def job_in(folder, executor):
    assets = cd.flow_assets(flow_in(Path(folder)))
    executor_def = getattr(dg, f"{executor}_executor")
    job = dg.define_asset_job("job", executor_def=executor_def)
    definitions = dg.Definitions([assets], jobs=[job], resources=resources(f"{folder}/storage", workers=0))
    return definitions.resolve_job_def("job")


def execute(instance, folder, executor="in_process", after=None):
    job = dg.build_reconstructable_job(__name__, "job_in", (str(folder), executor), None, os.path.dirname(__file__))
    again = after and dg.ReexecutionOptions.from_failure(after.run_id, instance)
    return dg.execute_job(job, instance, run_config=QUIET, reexecution_options=again)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["in_process", "multiprocess"])
def test_a_day_under_dagster_writes_its_own_rows(instance, folder, executor):
    assert execute(instance, folder).success
    before, outputs = handed_over(folder), set(os.listdir(folder / "storage/out"))
    add_day(folder, FIRST_DAYS)
    assert execute(instance, folder, executor).success
    assert 0 < rows_written_since(before, folder) <= 2 * ROWS_A_DAY
    assert outputs < set(os.listdir(folder / "storage/out"))
    assert_rows(folder, events_in(folder))


@pytest.mark.slow
def test_a_re_execution_reads_its_parents_rows_although_another_run_came_between(instance, folder):
    assert execute(instance, folder).success
    add_day(folder, FIRST_DAYS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cascade_dagster.connectors.files.commits.commit", lambda *_: 1 / 0)
        failed = execute(instance, folder)
    assert len(steps(failed)) == 2 and not failed.success
    parents_events = events_in(folder)
    add_late_rows(folder)
    for removes_cache in (False, True):
        assert execute(instance, folder).success
        assert_rows(folder, events_in(folder))
        if removes_cache:
            shutil.rmtree(folder / "storage/_cascade/kept")
        assert len(steps(execute(instance, folder, after=failed))) == 1
        assert_rows(folder, parents_events)


@pytest.mark.slow
def test_another_run_and_a_vacuum_between_two_ops_disturb_nothing(instance, folder, engine):
    def come_between(entry):
        if entry.dagster_event and entry.dagster_event.is_step_success and not (folder / "in/late.parquet").exists():
            add_late_rows(folder)
            assert job.execute_in_process(QUIET).success
            assert_rows(folder, events_in(folder))
            engine.vacuum()

    job = job_in(folder, "in_process")
    assert job.execute_in_process(QUIET, instance).success
    add_day(folder, FIRST_DAYS)
    events, run_id = events_in(folder), "0b9f5c1e-6f0a-4f43-9a55-3d1c2b7e8a10"
    instance.add_event_listener(run_id, come_between)
    assert job.execute_in_process(QUIET, instance, run_id=run_id).success
    assert (folder / "in/late.parquet").exists()
    assert_rows(folder, events)


@pytest.mark.slow
def test_a_day_in_an_object_store_reads_its_own_rows(folder, s3):
    engine, flow = cd.Engine("s3://data/storage", workers=0), flow_in(folder)
    engine.run(flow)
    add_day(folder, FIRST_DAYS)
    result = engine.run(flow)
    assert rows_read(result) < FIRST_DAYS * ROWS_A_DAY
    assert bag(result) == bag(sql(EXPECTED, events=events_in(folder).to_arrow()))


def test_a_sink_that_is_no_pipe_is_named(folder):
    events = cd.read_parquet(folder / "in")
    with pytest.raises(cd.CascadeError, match="the sink 'first' is of type DataFrame"):
        cd.Flow("f", {"all": events, "first": events.head(5)})
