"""What the next run costs: of each daily pipeline after a day's change or a large one, and of random flows."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from benchmarks import data
from benchmarks.daily_pipelines import DAILY, write_day, write_users
from benchmarks.measure import check, job, timed
from benchmarks.one_run import Job, workload_named

_HISTORY_DAYS = 100
_TIMED_DAYS = 3
_FILES_OF_A_RANDOM_FLOW = 100
_WORST = 10
_WITH_LOCAL_KEYS = ("daily_latest", "daily_medians")
_KEYS = {"daily_latest": "id", "daily_orders": "order", "daily_medians": "day", "daily_by_million": "cents"}
"""The key of each pipeline that does not go by user."""


def _all_days(seed: int) -> Path:
    def write(folder: Path) -> None:
        for day in range(_HISTORY_DAYS + _TIMED_DAYS):
            write_day(folder, day, seed)

    return Path(data.written(f"daily-{seed}", write))


@dataclass(frozen=True)
class _Pipeline:
    """A daily pipeline with a `folder` of its own, into which days arrive."""

    name: str
    seed: int
    folder: Path

    @property
    def tables(self) -> dict[str, str]:
        names = DAILY[self.name].tables
        return {table: str(self.folder / ("users.parquet" if table == "users" else table)) for table in names}

    def receive(self, days: range) -> None:
        for table, path in self.tables.items():
            if table == "users":
                write_users(Path(path), days[-1], self.seed)
                continue
            os.makedirs(path, exist_ok=True)
            for day in days:
                os.link(_all_days(self.seed) / table / f"{day:04}.parquet", f"{path}/{day:04}.parquet")

    def change_half_the_keys(self) -> None:
        """Every other user moves, or else one more row arrives for every other key."""
        key = pl.col(_KEYS.get(self.name, "user"))
        table, path = list(self.tables.items())[-1]
        if table == "users":
            pl.read_parquet(path).with_columns(pl.col("country") + key % 2).write_parquet(path)
            return
        late = pl.scan_parquet(f"{path}/*.parquet").filter(key % 2 == 0).unique(key.meta.output_name())
        late.with_columns(pl.col("^time$") + 1).collect().write_parquet(f"{path}/late.parquet", compression="snappy")

    def job(self, engine: str, place: str) -> Job:
        (self.folder / place).mkdir(exist_ok=True)
        return Job(engine, self.name, self.tables, str(self.folder / place))

    def time_without_reuse(self) -> float:
        return timed(replace(self.job("cascade", "plain"), disable=("reuse",)))

    def time_with_reuse(self) -> float:
        return timed(self.job("cascade", "kept"))

    def time_days(self) -> float:
        """Returns the median time of the days after the history."""
        times = []
        for day in range(_HISTORY_DAYS, _HISTORY_DAYS + _TIMED_DAYS):
            self.receive(range(day, day + 1))
            times.append(self.time_with_reuse())
        check(self.job("cascade", "kept"))
        return statistics.median(times)


@contextmanager
def _with_history(name: str, seed: int, days: int) -> Iterator[_Pipeline]:
    _all_days(seed)
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        pipeline = _Pipeline(name, seed, Path(folder))
        pipeline.receive(range(_HISTORY_DAYS - days, _HISTORY_DAYS))
        yield pipeline


def measure_daily(names: Sequence[str], seed: int) -> Iterator[Sequence[object]]:
    yield ["pipeline", "reuse disabled", "first run", "a day's run", "duckdb", "first over disabled", "day over duckdb"]
    first_ratios, day_ratios = [], []
    for name in names or DAILY:
        with _with_history(name, seed, _HISTORY_DAYS) as pipeline:
            without_reuse, first, day = pipeline.time_without_reuse(), pipeline.time_with_reuse(), pipeline.time_days()
            duckdb = timed(pipeline.job("duckdb", "duckdb"))
        times = without_reuse, first, day, duckdb
        first_ratios.append(first / without_reuse)
        day_ratios.append(day / duckdb)
        yield [name, *(f"{seconds:.2f} s" for seconds in times), f"{first_ratios[-1]:.2f}", f"{day_ratios[-1]:.2f}"]
    means = (statistics.geometric_mean(ratios) for ratios in (first_ratios, day_ratios))
    yield ["geometric mean", "", "", "", "", *(f"{mean:.2f}" for mean in means)]


def measure_half_the_keys(names: Sequence[str], seed: int) -> Iterator[Sequence[object]]:
    yield ["pipeline", "half the keys changed", "reuse disabled", "ratio"]
    for name in names or DAILY:
        with _with_history(name, seed, _HISTORY_DAYS) as pipeline:
            pipeline.time_with_reuse()
            pipeline.change_half_the_keys()
            changed, whole = pipeline.time_with_reuse(), pipeline.time_without_reuse()
            check(pipeline.job("cascade", "kept"))
        yield [name, f"{changed:.2f} s", f"{whole:.2f} s", f"{changed / whole:.2f}"]


def measure_longer_history(names: Sequence[str], seed: int) -> Iterator[Sequence[object]]:
    histories = _HISTORY_DAYS // 10, _HISTORY_DAYS
    yield ["pipeline", *(f"a day's run after {days} days" for days in histories), "ratio"]
    for name in names or _WITH_LOCAL_KEYS:
        times = []
        for days in histories:
            with _with_history(name, seed, days) as pipeline:
                pipeline.time_with_reuse()
                times.append(pipeline.time_days())
        yield [name, *(f"{seconds:.2f} s" for seconds in times), f"{times[1] / times[0]:.2f}"]


def _times_after_a_small_change(name: str, rows: int, seed: int, folder: Path) -> tuple[float, float, float]:
    """Returns the seconds of a run after the last of a hundred files has arrived, of a whole run, and of DuckDB's."""
    tables = job("cascade", name, rows, seed).tables

    def write(parts: Path) -> None:
        measures = pl.read_parquet(f"{tables['measures']}/*.parquet")
        for number, part in enumerate(measures.iter_slices(-(-measures.height // _FILES_OF_A_RANDOM_FLOW))):
            part.write_parquet(parts / f"{number:03}.parquet", compression="snappy")

    *history, last = sorted(Path(data.written(f"{rows}-{seed}/measures_in_parts", write)).iterdir())
    for place in ("measures", "kept", "plain", "duckdb"):
        (folder / place).mkdir()
    kept = Job("cascade", name, {**tables, "measures": str(folder / "measures")}, str(folder / "kept"))
    for files in (history, [last]):
        for file in files:
            os.link(file, folder / "measures" / file.name)
        changed = timed(kept)
    check(kept)
    whole = timed(replace(kept, folder=str(folder / "plain"), disable=("reuse",)))
    return changed, whole, timed(replace(kept, engine="duckdb", folder=str(folder / "duckdb")))


def measure_random_changes(names: Sequence[str], rows: int, seed: int) -> Iterator[Sequence[object]]:
    yield ["flow", "after a 1% change", "reuse disabled", "duckdb", "over disabled", "over duckdb", "as SQL"]
    times = {}
    data.FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
            times[name] = _times_after_a_small_change(name, rows, seed, Path(folder))
    ratios = {name: (changed / whole, changed / duckdb) for name, (changed, whole, duckdb) in times.items()}
    for name in sorted(ratios, key=ratios.__getitem__, reverse=True)[:_WORST]:
        cells = [*(f"{seconds:.2f} s" for seconds in times[name]), *(f"{ratio:.2f}" for ratio in ratios[name])]
        yield [name, *cells, workload_named(name).sql.replace("|", r"\|")]
    means = map(statistics.geometric_mean, zip(*ratios.values(), strict=True))
    yield [f"geometric mean of {len(times)}", "", "", "", *(f"{mean:.2f}" for mean in means), ""]
