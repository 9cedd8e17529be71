"""Times jobs in their own processes, watches their memory, and checks their outputs against DuckDB's answer."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl
import psutil

from benchmarks import data
from benchmarks.one_run import Job, connect_duckdb, workload_named
from benchmarks.shapes import WRITERS
from benchmarks.sql_workloads import TPCDS, TPCH_FROM_SQL, tpcds_folder
from benchmarks.text import TEXT
from benchmarks.tpch import TPCH
from benchmarks.workloads import gap_plus_age

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Measured:
    """The median time, and the highest peak of the process tree's private memory."""

    seconds: float
    peak_mb: float
    figures: dict[str, Any]
    process_seconds: float
    """The median time of the whole process, with Python's start and the imports."""

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mb:,.0f} MB"


def job(engine: str, workload: str, rows: int, seed: int, **options: Any) -> Job:
    """For TPC-H and TPC-DS, 30 million `rows` stand for scale factor 1."""
    own = workload_named(workload)
    if workload in TPCDS:
        tables = {name: str(tpcds_folder(rows / data.ROWS) / name) for name in own.tables}
    elif workload in TPCH or workload in TPCH_FROM_SQL:
        tables = {name: str(data.tpch(rows / data.ROWS) / f"{name}.parquet") for name in own.tables}
    elif workload in WRITERS:
        tables = {"rows": data.written(f"shapes/{workload}", WRITERS[workload])}
    else:
        make = data.text_file if workload in TEXT else data.table
        tables = {name: make(own.prefix + name, round(rows * own.row_share), seed) for name in own.tables}
    return Job(engine, workload, tables, "", **options)


def _private_bytes(processes: Sequence[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def _run(each: Job) -> tuple[dict[str, Any], int]:
    return in_own_process("benchmarks.one_run", json.dumps(asdict(each)))


def in_own_process(module: str, *arguments: str) -> tuple[dict[str, Any], int]:
    """The figures that it prints last, and its peak memory."""
    started = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", module, *arguments], stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    )
    tree, peak, polls = [psutil.Process(child.pid)], 0, 0
    while child.poll() is None:
        if (polls := polls + 1) % 10 == 0:  # finding children costs far more than reading their memory
            with suppress(psutil.Error):
                tree[1:] = tree[0].children(recursive=True)
        peak = max(peak, _private_bytes(tree))
        time.sleep(_POLL_SECONDS)
    printed = child.communicate()[0]
    if child.returncode:
        raise SystemExit(f"{module} failed on {' '.join(arguments)}")
    return json.loads(printed.splitlines()[-1]) | {"process_seconds": time.perf_counter() - started}, peak


def timed(each: Job) -> float:
    return float(_run(each)[0]["seconds"])


def _summary(connection: Any, query: str) -> list[Any]:
    """The row count, a sum of hashes of each row's exact columns, and the total of each other column."""
    relation = connection.sql(query)
    # Columns go by position, since names may repeat. Parquet stores a sum of integers as a DECIMAL(38,0).
    kinds = (str(kind).replace("DECIMAL(38,0)", "HUGEINT") for kind in relation.types)
    columns = {f"#{place}": kind for place, kind in enumerate(kinds, 1)}
    rounded = [name for name, kind in columns.items() if kind.startswith(("DOUBLE", "DECIMAL"))]
    exact = [f"{name}::bigint" if "INT" in kind else name for name, kind in columns.items() if name not in rounded]
    totals = ["count(*)", f"sum(hash({', '.join(exact) or 0}))", *(f"sum({name}::double)" for name in rounded)]
    return list(connection.sql(f"select {', '.join(totals)} from ({query})").fetchall()[0])


def _expected(each: Job) -> list[Any]:
    """Kept beside the input, since it takes as long as a run."""
    sql = workload_named(each.workload).sql
    kept = Path(next(iter(each.tables.values()))).parent / f"{each.workload}.expected.json"
    if not kept.exists() or json.loads(kept.read_text())[0] != sql:
        with connect_duckdb(replace(each, memory=None)) as connection:
            connection.create_function(
                "gap_plus_age", gap_plus_age, ["BIGINT[]", "BIGINT"], "BIGINT", null_handling="special"
            )
            kept.write_text(json.dumps([sql, _summary(connection, sql)]))
    return list(json.loads(kept.read_text())[1])


def check(each: Job) -> None:
    out = f"{each.folder}/out"
    pattern = f"{out}/*.parquet" if os.path.isdir(out) else out
    with connect_duckdb(replace(each, memory=None)) as connection:
        found, expected = _summary(connection, f"from read_parquet('{pattern}')"), _expected(each)
    # Polars rounds each product of decimals to the scale of its factors, and DuckDB does not.
    close = all(math.isclose(a or 0, b or 0, rel_tol=1e-5) for a, b in zip(found[2:], expected[2:], strict=True))
    order = workload_named(each.workload).sorted_by
    keys = pl.read_parquet(pattern, columns=list(order)) if order else pl.DataFrame()
    if found[:2] != expected[:2] or not close or (order and not keys.equals(keys.sort(order))):
        raise SystemExit(f"{each.engine} gave wrong rows for {each.workload}: {found}, not {expected}")


def measure(jobs: Sequence[Job], repeats: int) -> list[Measured]:
    """The jobs take turns, so that a slow spell of the machine touches them all alike."""
    runs_by_job: list[list[tuple[dict[str, Any], int]]] = [[] for _ in jobs]
    for repeat in range(repeats):
        for runs, unplaced in zip(runs_by_job, jobs, strict=True):
            with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
                placed = replace(unplaced, folder=folder)
                runs.append(_run(placed))
                if repeat == 0 and placed.engine != "duckdb":  # Its SQL is what gives the expected answer.
                    check(placed)
    return list(map(summarized, runs_by_job))


def summarized(runs: Sequence[tuple[dict[str, Any], int]]) -> Measured:
    all_figures, peaks = zip(*runs, strict=True)
    return Measured(
        seconds=statistics.median(figures["seconds"] for figures in all_figures),
        peak_mb=max(peaks) / 1e6,
        figures=all_figures[0],
        process_seconds=statistics.median(figures["process_seconds"] for figures in all_figures),
    )
