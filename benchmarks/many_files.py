"""A first run over very many small files on a disk, beside DuckDB and Polars, each in a process of its own."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb
import polars as pl

import cascade_dagster as cd
from benchmarks import data
from benchmarks.measure import in_own_process

_MEMORY_MB = 256
_ROWS_A_FILE = 100
_FILES_A_FOLDER = 1000
_ENGINES = ("cascade", "duckdb", "polars")


def _write_files(folder: Path, count: int) -> None:
    values = pl.int_range(count * _ROWS_A_FILE).hash()
    rows = pl.select(k=(values % 1000).cast(pl.Int64), v=(values // 1000 % 1000).cast(pl.Int64))
    for number, part in enumerate(rows.iter_slices(_ROWS_A_FILE)):
        part.write_parquet(folder / str(number // _FILES_A_FOLDER) / f"{number}.parquet", mkdir=True)


def _run(engine: str, source: str, folder: str) -> None:
    files, out = f"{source}/*/*.parquet", f"{folder}/out.parquet"
    if engine == "cascade":
        totals = cd.read_parquet(source).group_by("k").aggregate(total=cd.sum("v")).write_parquet(out)
        cd.Engine(f"{folder}/storage", memory=f"{_MEMORY_MB}MB").run(cd.Flow("sums", {"out": totals}))
    elif engine == "polars":
        pl.scan_parquet(files).group_by("k").agg(total=pl.col("v").sum()).sink_parquet(out)
    else:
        connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        connection.execute("set enable_progress_bar = false")
        connection.execute(f"copy (select k, sum(v)::bigint as total from '{files}' group by k) to '{out}'")


def _measured(engine: str, source: Path) -> tuple[float, float, list[tuple[int, ...]]]:
    """Returns the seconds, the peak in MB and the rows."""
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        figures, peak = in_own_process("benchmarks.many_files", engine, str(source), folder)
        return figures["seconds"], peak / 1e6, sorted(pl.read_parquet(f"{folder}/out.parquet").rows())


def measure_many_files(counts: Sequence[int], repeats: int) -> Iterator[Sequence[object]]:
    """Fails if we are over the budget."""
    yield ["files", *_ENGINES, "time over the faster peer's", "MB above idle"]
    data.FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as parent:
        _write_files(Path(parent, "idle"), 2)
        _, idle_mb, _ = _measured("cascade", Path(parent, "idle"))
        for count in counts:
            source = Path(parent, str(count))
            _write_files(source, count)
            turns = [[_measured(engine, source) for engine in _ENGINES] for _ in range(repeats)]
            if any(rows != turns[0][1][2] for turn in turns for _, _, rows in turn):
                raise SystemExit(f"the engines disagree on {count:,} files")
            seconds = [statistics.median(run[0] for run in runs) for runs in zip(*turns, strict=True)]
            peaks = [max(run[1] for run in runs) for runs in zip(*turns, strict=True)]
            shown = (f"{taken:.2f} s, {peak:,.0f} MB" for taken, peak in zip(seconds, peaks, strict=True))
            yield [f"{count:,}", *shown, f"{seconds[0] / min(seconds[1:]):.2f}", round(peaks[0] - idle_mb)]
            if peaks[0] - idle_mb > _MEMORY_MB:
                raise SystemExit(f"over the budget: {count:,} files")


if __name__ == "__main__":
    started = time.perf_counter()
    _run(*sys.argv[1:])
    print(json.dumps({"seconds": time.perf_counter() - started}))
