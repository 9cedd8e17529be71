"""Parts of the product by themselves: codecs, the CSV reader, small flows, planning and loading definitions."""

from __future__ import annotations

import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import dagster as dg
import polars as pl

import cascade_dagster as cd
from benchmarks.workloads import Visit


def _seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    work()
    return clock() - started


def _codecs() -> Iterator[tuple[str, str]]:
    visits, tokens = [Visit(n, f"/p/{n % 77}", n % 77 / 2) for n in range(500_000)], cd.TokenRegistry({130: Visit})

    def round_trip(encode: Callable[[Visit], bytes], decode: Callable[[bytes], object]) -> str:
        seconds = _seconds(lambda: sum(decode(encode(visit)) is None for visit in visits))
        return f"{seconds:.2f} s, {sum(map(len, map(encode, visits))) / len(visits):.1f} bytes a value"

    yield "500,000 objects encoded and decoded, with a token", round_trip(tokens.encode, tokens.decode)
    yield "the same, by plain pickle", round_trip(pickle.dumps, pickle.loads)


def _csv(engine: cd.Engine, folder: Path) -> tuple[str, str]:
    n = pl.int_range(1_500_000)
    note = pl.when(n % 10 == 0).then(pl.format('line "{}",\nand another', n)).otherwise(pl.format("note {}", n.hash()))
    day = (n % 9000).cast(pl.Date)
    pl.select(id=n, price=n / 8, day=day, code=pl.format("00{}", n % 97), city=pl.lit("Lisbon"), note=note).write_csv(
        folder / "in.csv"
    )
    rows = cd.read_csv(folder / "in.csv", {"id": pl.Int64, "price": pl.Float64, "day": pl.Date})
    flow = cd.Flow("csv", {"counted": rows.aggregate(**{name: cd.count(name) for name in ("id", "code", "note")})})
    speed = (folder / "in.csv").stat().st_size / 1e6 / _seconds(lambda: engine.run(flow), time.process_time)
    return "CSV of six columns, three typed, with quoted newlines", f"{speed:.0f} MB a second of processor time"


def measure_parts() -> Iterator[tuple[str, str]]:
    yield from _codecs()
    with tempfile.TemporaryDirectory() as folder:
        engine, rows, k = cd.Engine(folder), cd.from_table(pl.select(k=pl.int_range(1000) % 10)), pl.col("k")

        def counted(pipe: cd.Pipe, name: str = "out") -> cd.Flow:
            return cd.Flow(name, {name: pipe.join(pipe.group_by("k").aggregate(n=cd.count()), on="k")})

        yield "a flow of 1,000 rows", f"{_seconds(lambda: engine.run(counted(rows))):.2f} s"
        yield "with a Python stage", f"{_seconds(lambda: engine.run(counted(rows.filter(bool)))):.2f} s"
        yield _csv(engine, Path(folder))
        for number in range(500):
            rows = rows.with_columns((k + number).alias(f"c{number}")) if number % 2 else rows.filter(k != number)
        yield "planning 500 stages", f"{_seconds(lambda: engine.plan(cd.Flow('long', {'long': rows}))):.2f} s"

        def load() -> None:
            assets = [cd.flow_assets(counted(cd.read_parquet(f"absent/{n}"), f"flow{n}")) for n in range(50)]
            dg.Definitions.validate_loadable(dg.Definitions(assets, resources=resources))

        cascade = cd.CascadeResource()
        resources = {"cascade": cascade, "cascade_io": cd.CascadeIOManager(cascade=cascade)}
        yield "loading definitions with 50 flows", f"{_seconds(load):.2f} s"
