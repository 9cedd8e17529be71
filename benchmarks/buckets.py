"""Runs whose sources, storage and outputs are all in a bucket 20 ms away, beside Polars."""

from __future__ import annotations

import io
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

import cascade_dagster as cd
from benchmarks import data, slow_s3
from benchmarks.measure import check, job, timed
from benchmarks.one_run import Job
from benchmarks.slow_s3 import BUCKET

_FILES = 50
_KEYS = 1000
_TOP = f"s3://{BUCKET}"
_POLARS = "Polars' whole run"


def _put_file(client: Any, folder: str, number: int, rows: int) -> None:
    values, stream = pl.int_range(number * rows, (number + 1) * rows).hash(), io.BytesIO()
    pl.select(k=(values % _KEYS).cast(pl.Int64), v=(values // _KEYS % 1000).cast(pl.Int64)).write_parquet(stream)
    client.put_object(Bucket=BUCKET, Key=f"{folder}/in/{number:04}.parquet", Body=stream.getvalue())


def _measured(action: Callable[[], object]) -> tuple[float, int, int]:
    slow_s3.take_counts()
    started = time.perf_counter()
    action()
    return time.perf_counter() - started, *slow_s3.take_counts()


def _three_runs(client: Any, files: int, rows: int) -> dict[str, tuple[float, int, int]]:
    folder = uuid.uuid4().hex
    top = f"{_TOP}/{folder}"
    for number in range(files):
        _put_file(client, folder, number, rows)
    engine = cd.Engine(f"{top}/storage")
    flow = cd.Flow("sums", {"out": cd.read_parquet(f"{top}/in").group_by("k").aggregate(total=cd.sum("v"))})

    def with_polars() -> None:
        totals = pl.scan_parquet(f"{top}/in/*.parquet").group_by("k").agg(total=pl.col("v").sum())
        totals.sink_parquet(f"{top}/polars.parquet")

    runs = {f"A first run over {_FILES} files": _measured(lambda: engine.run(flow))}
    runs["Nothing changed"] = _measured(lambda: engine.run(flow))
    _put_file(client, folder, files, rows)
    runs["One more file"] = _measured(lambda: engine.run(flow))
    runs[_POLARS] = _measured(with_polars)
    ours, theirs = (pl.read_parquet(f"{top}/{path}").sort("k") for path in ("storage/out/*.parquet", "polars.parquet"))
    if ours.rows() != theirs.rows():
        raise SystemExit("cascade gave wrong rows from the bucket")
    return runs


def measure_bucket(rows: int, repeats: int) -> Iterator[Sequence[object]]:
    """A sum by 1,000 keys, over a third of `rows`. All runs share one process, in which both have made a client."""
    by_run = defaultdict(list)
    with slow_s3.running() as client:
        _three_runs(client, 1, 10)
        for _ in range(repeats):
            for name, figures in _three_runs(client, _FILES, rows // 3 // _FILES).items():
                by_run[name].append(figures)
    medians = {name: [statistics.median(values) for values in zip(*runs, strict=True)] for name, runs in by_run.items()}
    yield ["run", "seconds", "over Polars' whole run", "requests", "in a row"]
    for name, (seconds, requests, chain) in medians.items():
        yield [name, f"{seconds:.2f}", f"{seconds / medians[_POLARS][0]:.2f}", round(requests), round(chain)]


def _in_bucket(client: Any, local: Job, uploaded: set[str]) -> float:
    """Runs the job in a process of its own, checks its rows, and returns its seconds."""
    keys = {name: f"{slow_s3.LARGE_OBJECTS}/{Path(path).name}" for name, path in local.tables.items()}
    for name, key in keys.items():
        if key not in uploaded:
            client.upload_file(local.tables[name], BUCKET, key)
            client.get_object(Bucket=BUCKET, Key=key, Range="bytes=0-0")  # The relay now has it at hand.
            uploaded.add(key)
    folder = uuid.uuid4().hex
    seconds = timed(
        replace(local, tables={name: f"{_TOP}/{key}" for name, key in keys.items()}, folder=f"{_TOP}/{folder}")
    )
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as copy:
        for listed in client.list_objects_v2(Bucket=BUCKET, Prefix=f"{folder}/out")["Contents"]:
            path = Path(copy, listed["Key"].removeprefix(f"{folder}/"))
            path.parent.mkdir(exist_ok=True)
            client.download_file(BUCKET, listed["Key"], path)
        check(replace(local, folder=copy))
    return seconds


def measure_tpch_in_bucket(names: Sequence[str], rows: int, repeats: int, seed: int) -> Iterator[Sequence[object]]:
    yield ["query", "cascade", "polars", "time over Polars'"]
    ratios, uploaded = [], set[str]()
    with slow_s3.running() as client:
        for name in names:
            jobs = [job(engine, name, rows, seed) for engine in ("cascade", "polars")]
            turns = [[_in_bucket(client, local, uploaded) for local in jobs] for _ in range(repeats)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            ratios.append(ours / theirs)
            yield [name, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ratios[-1]:.2f}"]
    yield ["geometric mean", "", "", f"{statistics.geometric_mean(ratios or [1]):.2f}"]
