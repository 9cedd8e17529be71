"""One engine on one workload, in a process of its own. Prints the seconds from after the imports to the output."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cascade_dagster as cd
from benchmarks import offline_ray
from benchmarks.analytics import ANALYTICS, ON_ONE_KEY
from benchmarks.daily_pipelines import DAILY
from benchmarks.everyday import EVERYDAY, JOINS
from benchmarks.random_flows import drawn
from benchmarks.shapes import SHAPES
from benchmarks.sql_workloads import TPCDS, TPCH_FROM_SQL, sql_workload
from benchmarks.techniques import TECHNIQUES
from benchmarks.text import TEXT
from benchmarks.tpch import TPCH
from benchmarks.workloads import PYTHON, RELATIONAL, RERUNS, SKEW, SPARSE, STRESS, THOUSAND, Workload, gap_plus_age
from cascade_dagster.kernels import native

WORKLOADS = {
    **RELATIONAL,
    **PYTHON,
    **SKEW,
    **STRESS,
    **TPCH,
    **TEXT,
    **SHAPES,
    **EVERYDAY,
    **ANALYTICS,
    **ON_ONE_KEY,
    **JOINS,
    **SPARSE,
    **RERUNS,
    **DAILY,
    "thousand": THOUSAND,
    **{name: case.workload for name, case in TECHNIQUES.items()},
}


def workload_named(name: str) -> Workload:
    if name in TPCDS or name in TPCH_FROM_SQL:
        return sql_workload(name)
    return drawn(int(name.removeprefix("random_"))) if name.startswith("random_") else WORKLOADS[name]


@dataclass(frozen=True)
class Job:
    engine: str
    workload: str
    tables: Mapping[str, str]
    folder: str
    memory: str | None = None
    disable: tuple[str, ...] = ()


def connect_duckdb(job: Job) -> Any:
    import duckdb

    config: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": f"{job.folder}/spill"}
    connection = duckdb.connect(config=config | ({"memory_limit": job.memory} if job.memory else {}))
    connection.execute("set enable_progress_bar = false")
    for name, path in job.tables.items():
        source = workload_named(job.workload).sql_reader.format(f"{path}/*.*" if os.path.isdir(path) else path)
        connection.execute(f'create view "{name}" as from {source}')
    return connection


def _cascade(job: Job, workload: Workload, ray_address: str | None = None) -> Callable[[], Any]:
    settings = {key: value for key, value in workload.settings.items() if key not in job.disable}
    engine = cd.Engine(f"{job.folder}/storage", memory=job.memory, ray_address=ray_address, **settings)

    def run() -> dict[str, Any]:
        started, idle = time.process_time(), _peak_mb()
        pipe = workload.cascade(*map(workload.read, job.tables.values()))
        disable = [name for name in job.disable if name != "tokens"]
        flow = cd.Flow("bench", {"out": pipe.write_parquet(f"{job.folder}/out")}, disable=disable)
        metrics = engine.run(flow).metrics
        figures = {name: metrics[name] for name in ("shuffles", "shuffle_bytes", "spill_bytes", "skew_ratio_after")}
        return figures | {"driver_seconds": time.process_time() - started, "driver_mb": _peak_mb() - idle}

    return run


def _through_dagster(job: Job, workload: Workload) -> Callable[[], Any]:
    """Materializes the flow's asset in this process. Making the instance, with its SQLite files, is not timed."""
    import dagster as dg

    os.mkdir(home := f"{job.folder}/dagster")
    instance = dg.DagsterInstance.local_temp(home, overrides={"telemetry": {"enabled": False}})
    cascade = cd.CascadeResource(storage=f"{job.folder}/storage", memory=job.memory, **workload.settings)
    resources = {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}
    quiet = {"loggers": {"console": {"config": {"log_level": "WARNING"}}}}

    def run() -> None:
        pipe = workload.cascade(*map(workload.read, job.tables.values()))
        assets = cd.flow_assets(cd.Flow("bench", {"out": pipe.write_parquet(f"{job.folder}/out")}))
        dg.materialize([assets], instance=instance, resources=resources, run_config=quiet)

    return run


def _peak_mb() -> float:
    """`getrusage` would count the peak of the process that started this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _on_ray(job: Job, workload: Workload) -> Callable[[], Any]:
    """A Ray on this machine's cores. Starting it and its workers is not timed."""
    if kernels := native.cache_folder():  # Ray gets another home, where the kernels would be compiled again.
        os.environ["NUMBA_CACHE_DIR"] = str(kernels.parent)
    os.environ.update(offline_ray.environment(Path(job.folder)))
    import ray

    ray.init("local", include_dashboard=False, object_store_memory=200 << 20, log_to_driver=False)
    waiting = (cd.from_table({"seconds": [2]}).filter(time.sleep) for _ in range(os.cpu_count() or 1))
    warm_up = cd.Flow("warm", {"warm": cd.merge(*waiting)})
    cd.Engine(f"{job.folder}/warm", ray_address="local").run(warm_up)
    return _cascade(job, workload, "local")


def _duckdb(job: Job, workload: Workload) -> Callable[[], Any]:
    import duckdb  # noqa: F401

    def run() -> None:
        connection = connect_duckdb(job)
        if "gap_plus_age" in workload.sql:
            connection.create_function(
                "gap_plus_age", gap_plus_age, ["BIGINT[]", "BIGINT"], "BIGINT", null_handling="special"
            )
        connection.execute(f"copy ({workload.sql}) to '{job.folder}/out' (format parquet, compression snappy)")

    return run


def _polars(job: Job, workload: Workload) -> Callable[[], Any]:
    def run() -> None:
        assert workload.polars
        workload.polars(*map(workload.scan, job.tables.values())).sink_parquet(
            f"{job.folder}/out", compression="snappy"
        )

    return run


def _spark(job: Job, workload: Workload) -> Callable[[], Any]:
    from pyspark.sql import SparkSession

    def run() -> None:
        options = {
            "spark.driver.memory": job.memory or "4g",
            "spark.ui.enabled": "false",
            "spark.local.dir": job.folder,
        }
        options |= {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1"}
        spark = SparkSession.builder.master("local[*]").config(map=options).getOrCreate()
        for name, path in job.tables.items():
            spark.read.parquet(path).createTempView(f"`{name}`")
        spark.sql(workload.sql.replace('"', "`")).write.parquet(f"{job.folder}/out")

    return run


if __name__ == "__main__":
    given = Job(**json.loads(sys.argv[1]))
    engines: dict[str, Any] = {
        "cascade": _cascade,
        "dagster": _through_dagster,
        "ray": _on_ray,
        "duckdb": _duckdb,
        "polars": _polars,
        "spark": _spark,
    }
    timed = engines[given.engine](given, workload_named(given.workload))
    started, busy = time.perf_counter(), time.process_time()
    figures = timed() or {}
    print(json.dumps({"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - busy, **figures}))
