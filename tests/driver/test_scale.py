"""What the driver asks of the storage must not grow with the tasks, and must not be paid for with a wrong row."""

import os
import time
from dataclasses import replace

import polars as pl
import pytest
from oracles.rows import bag, sql

import cascade_dagster as cd
from benchmarks.driver import Scenario, simulate
from cascade_dagster.shuffle.blocks import Blocks


@pytest.mark.slow
def test_1600_tasks_at_once_cost_the_driver_few_requests(tmp_path, monkeypatch):
    monkeypatch.setattr("cascade_dagster.reporting.progress._LOG_EVERY_SECONDS", 1)
    scenario, started = Scenario(partitions=40, task_seconds=1, latency=0.001), time.monotonic()
    failed = simulate(tmp_path, replace(scenario, fails_after_maps=True))
    resumed = simulate(tmp_path, scenario)
    seconds = time.monotonic() - started

    assert (failed.most_at_once, failed.heartbeat_writers) == (1600, 16) and failed.tasks > 3200
    assert resumed.tasks <= 40 and not resumed.requests["read_ranges"]
    # Each second has a round of 16 heartbeats, and a checkpoint that is written and then read. The rest is fixed.
    assert failed.requests.total() + resumed.requests.total() < 150 + 18 * seconds
    assert failed.blocking_requests + resumed.blocking_requests < 120


@pytest.fixture
def failed_run(tmp_path):
    """Gives a function that resumes a run whose maps all finished, the files of those, and the right rows."""
    (tmp_path / "rows").mkdir()
    for number in range(4):
        numbers = pl.int_range(1000)
        pl.select(k=numbers % 7, v=numbers * number).write_parquet(tmp_path / f"rows/{number}.parquet")
    parts = [cd.read_parquet(path) for path in sorted((tmp_path / "rows").iterdir())]

    def total(key, group):
        if os.path.exists(tmp_path / "broken"):
            raise RuntimeError("the service is down")
        return sum(group.column("v"))

    def run():
        flow = cd.Flow("f", {"out": cd.merge(*parts).group_by("k").buffer(total, {"total": int})})
        return cd.Engine(tmp_path / "storage", workers=0, partitions=2).run(flow, resume=True)

    (tmp_path / "broken").touch()
    with pytest.raises(cd.CascadeError, match="service is down"):
        run()
    (tmp_path / "broken").unlink()
    files = sorted((tmp_path / "storage").rglob("*.arrows"))
    assert len(files) == 4
    return run, files, bag(sql(f"select k, sum(v) from '{tmp_path}/rows/*.parquet' group by k"))


DAMAGES = {
    "changed": lambda path: path.write_bytes(path.read_bytes()[:-20] + b"\xff" * 20),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "gone": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_resumed_run_repeats_only_the_tasks_whose_files_are_damaged(failed_run, caplog, damage):
    resume, files, expected = failed_run
    for path in files[:3]:
        DAMAGES[damage](path)
    result = resume()
    assert bag(result) == expected and result.metrics.source_rows == 3000
    assert caplog.text.count("is damaged or gone") == (damage == "changed")


def test_a_resumed_run_that_fails_again_reads_no_block_to_look_for_damage(failed_run, tmp_path, monkeypatch):
    resume, _, _ = failed_run
    monkeypatch.setattr(Blocks, "is_intact", lambda blocks: pytest.fail(f"{blocks.paths} were checked"))
    (tmp_path / "broken").touch()
    with pytest.raises(cd.CascadeError, match="service is down"):
        resume()
