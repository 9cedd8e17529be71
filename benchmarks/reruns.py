"""Second runs: of 100 files of 500,000 rows with one added, and of 10,000 files with nothing changed."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import data
from benchmarks.measure import check, timed
from benchmarks.one_run import Job

_FILES = {"enrich": (100, 500_000), "totals": (100, 500_000), "many_files": (10_000, 100)}
_USERS = 20_000


def _events(files: int, rows: int, seed: int) -> Path:
    def write(folder: Path) -> None:
        rng = np.random.default_rng(seed)
        for number in range(files + 1):
            columns = {"user": rng.integers(_USERS, size=rows), "cents": rng.integers(10_000, size=rows)}
            frame = pl.DataFrame(columns | {"at": np.arange(rows) + number * rows})
            frame = frame.with_columns(user=pl.format("user-{}", "user"))
            frame.write_parquet(folder / f"{number:05}.parquet", compression="snappy")

    return Path(data.written(f"events-{files}-{seed}", write))


def _round(name: str, seed: int, folder: Path) -> Iterator[tuple[str, float]]:
    *first, last = sorted(_events(*_FILES[name], seed).iterdir())
    (events := folder / "events").mkdir()
    for file in first:
        os.link(file, events / file.name)
    users = pl.select(user=pl.format("user-{}", pl.int_range(_USERS)), country=pl.int_range(_USERS) % 50)
    users.write_parquet(folder / "users.parquet")
    tables = {"events": str(events), "users": str(folder / "users.parquet")}

    def job(engine: str, place: str) -> Job:
        (folder / place).mkdir(exist_ok=True)
        return Job(engine, name, tables, str(folder / place))

    timed(job("polars", "warm"))
    yield "reuse disabled", timed(replace(job("cascade", "plain"), disable=("reuse",)))
    yield "first run", timed(job("cascade", "kept"))
    os.link(last, events / last.name)
    yield "one file added", timed(job("cascade", "kept"))
    check(job("cascade", "kept"))
    yield "nothing changed", timed(job("cascade", "kept"))
    yield from ((peer, timed(job(peer, peer))) for peer in ("duckdb", "polars"))


def measure_reruns(names: Sequence[str], repeats: int, seed: int) -> Iterator[Sequence[object]]:
    for number, name in enumerate(names or _FILES):
        times = defaultdict(list)
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
                for step, seconds in _round(name, seed, Path(folder)):
                    times[step].append(seconds)
        found = {step: statistics.median(own) for step, own in times.items()}
        if not number:
            yield ["workload", *found, "first over disabled", "added over the faster peer"]
        ratios = (
            found["first run"] / found["reuse disabled"],
            found["one file added"] / min(found["duckdb"], found["polars"]),
        )
        yield [name, *(f"{seconds:.2f} s" for seconds in found.values()), *(f"{ratio:.2f}" for ratio in ratios)]
