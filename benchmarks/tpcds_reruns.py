"""Each TPC-DS query again after 1% more sales, beside DuckDB's whole run."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import polars as pl

from benchmarks import data
from benchmarks.measure import check, timed
from benchmarks.one_run import Job, workload_named
from benchmarks.sql_workloads import tpcds_folder

_SALES = ("store_sales", "catalog_sales", "web_sales")
_LATER = "later.parquet"


def _with_later_sales(scale: float) -> Path:
    """Returns the tables, with the last 1% of each kind of sales in a file of its own."""

    def write(folder: Path) -> None:
        shutil.copytree(tpcds_folder(scale), folder, copy_function=os.link, dirs_exist_ok=True)
        for name in _SALES:
            rows = pl.scan_parquet(tpcds_folder(scale) / name)
            earlier = rows.select(pl.len()).collect().item() * 100 // 101
            (folder / name / "first.parquet").unlink()
            rows.head(earlier).sink_parquet(folder / name / "first.parquet", compression="snappy")
            rows.slice(earlier).sink_parquet(folder / name / _LATER, compression="snappy")

    return Path(data.written(f"tpcds-later-{scale:g}", write))


def measure_tpcds_reruns(names: Sequence[str], scale: float, memory: str) -> Iterator[Sequence[object]]:
    yield ["query", "first run", "after 1% more sales", "duckdb", "our second run over theirs"]
    source, ratios = _with_later_sales(scale), []
    for name in names:
        with tempfile.TemporaryDirectory(dir=data.FOLDER) as scratch:
            folder = Path(scratch)
            shutil.copytree(source, folder / "tables", copy_function=os.link, ignore=shutil.ignore_patterns(_LATER))
            tables = {table: str(folder / "tables" / table) for table in workload_named(name).tables}
            ours = Job("cascade", name, tables, str(folder / "ours"), memory)
            first = timed(ours)
            for table in _SALES:
                os.link(source / table / _LATER, folder / "tables" / table / _LATER)
            second, theirs = timed(ours), timed(replace(ours, engine="duckdb", folder=scratch))
            check(ours)
        ratios.append(second / theirs)
        yield [name, *(f"{seconds:.2f} s" for seconds in (first, second, theirs)), f"{ratios[-1]:.2f}"]
    yield ["geometric mean", "", "", "", f"{geometric_mean(ratios or [1]):.2f}"]
