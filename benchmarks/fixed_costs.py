"""What a run costs beside its rows: planning, bookkeeping and committing. The small runs share one warm process."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import polars as pl

import cascade_dagster as cd
from benchmarks import data
from benchmarks.measure import job, timed

_ROWS_A_FILE = 5000
_KEYS = 1000
_REPEATS = 9
_SETTLING_SECONDS = 0.03  # A run waits out the clock's tick after a file's last change, which is no cost of its own.


def _seconds(action: Callable[[], object]) -> float:
    time.sleep(_SETTLING_SECONDS)
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _add_day(folder: Path, day: int) -> None:
    folder.mkdir(exist_ok=True)
    numbers = pl.int_range(_ROWS_A_FILE)
    pl.select(k=numbers % _KEYS, v=numbers + day).write_parquet(folder / f"{day:04}.parquet")


def _totals(rows: Path) -> cd.Flow:
    return cd.Flow("totals", {"out": cd.read_parquet(rows).group_by("k").aggregate(total=cd.sum("v"), n=cd.count())})


def _first_run(folder: Path) -> float:
    _add_day(folder / "rows", 0)
    flow = _totals(folder / "rows")
    runs = (partial(cd.Engine(folder / f"storage-{number}").run, flow) for number in range(_REPEATS))
    return statistics.median(map(_seconds, runs))


def _a_year(folder: Path) -> tuple[float, float, int]:
    """Returns the seconds of a run around the 10th day and around the 365th, and the bytes that are cached by then."""
    engine, flow, times = cd.Engine(folder / "storage"), _totals(folder / "rows"), []
    for day in range(365):
        _add_day(folder / "rows", day)
        times.append(_seconds(lambda: engine.run(flow)))
    cached = sum(path.stat().st_size for path in (folder / "storage/_cascade/kept").rglob("*") if path.is_file())
    return statistics.median(times[5:14]), statistics.median(times[-_REPEATS:]), cached


def _chained_joins(folder: Path, count: int) -> float:
    """Returns the seconds of a run with one new file, of a flow that checks its rows against `count` small tables."""
    _add_day(folder / "rows", 0)
    _add_day(folder / "rows", 1)
    pipe = cd.read_parquet(folder / "rows")
    for number in range(count):
        pl.select(k=pl.int_range(_KEYS), flag=number).write_parquet(table := folder / f"table-{number}.parquet")
        pipe = pipe.join(cd.read_parquet(table), on="k").select("k", v=pl.col("v") + pl.col("flag"))
    engine, flow, times = cd.Engine(folder / "storage"), cd.Flow("joins", {"out": pipe}), []
    engine.run(flow)
    for day in range(2, 5):
        _add_day(folder / "rows", day)
        times.append(_seconds(lambda: engine.run(flow)))
    return statistics.median(times)


def _compiling_seconds(workload: str, folder: Path) -> float:
    """Returns how much longer a large job takes with an empty cache of kernels. It runs in processes of its own."""
    large = job("cascade", workload, data.ROWS, seed=0)
    with patch.dict(os.environ, NUMBA_CACHE_DIR=str(folder)):
        without_cache, with_cache = (timed(replace(large, folder=str(folder / name))) for name in ("first", "second"))
    return without_cache - with_cache


def measure_fixed_costs() -> Iterator[Sequence[object]]:
    data.FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as parent:

        def new_folder() -> Path:
            return Path(tempfile.mkdtemp(dir=parent))

        yield ["run", "measured"]
        yield [f"A first run on {_ROWS_A_FILE:,} rows", f"{_first_run(new_folder()) * 1000:.0f} ms"]
        tenth, last, cached = _a_year(new_folder())
        yield ["One more file, on the 10th day", f"{tenth * 1000:.0f} ms"]
        yield ["One more file, on the 365th day", f"{last * 1000:.0f} ms, with {cached / 1e6:.1f} MB cached"]
        few, many = (_chained_joins(new_folder(), count) for count in (20, 200))
        yield ["One more file through 20 joins", f"{few * 1000:.0f} ms"]
        yield ["One more file through 200 joins", f"{many * 1000:.0f} ms, {many / few:.1f} times as long"]
        for workload in ("sums_by_id6", "gap_by_id6", "json_sum"):
            yield [f"Compiling the kernels for {workload}", f"{_compiling_seconds(workload, new_folder()):.1f} s"]
