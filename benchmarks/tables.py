"""Delta and Iceberg beside plain Parquet, merges beside rewrites, and PostgreSQL beside plain ADBC."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

import cascade_dagster as cd
from benchmarks import data, postgres_server
from benchmarks.measure import in_own_process, summarized

_KINDS = ("parquet", "delta", "iceberg")
_CHANGES = 5000


def _changes(rows: int, *, are_scattered: bool) -> pl.DataFrame:
    """A fifth are new keys. Clustered ones are among the latest hundredth."""
    among = rows if are_scattered else rows // 100
    updated = rows - 1 - np.random.default_rng(0).choice(among, min(_CHANGES * 4 // 5, among), replace=False)
    return pl.DataFrame({"key": [*updated.tolist(), *range(rows, rows + _CHANGES // 5)], "a": "changed"})


class _Table:
    def __init__(self, kind: str, folder: str) -> None:
        self.kind, self.folder = kind, folder
        self.catalog = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}

    def read(self) -> cd.Pipe:
        if self.kind == "iceberg":
            return cd.read_iceberg("bench.t", self.catalog)
        return (cd.read_delta if self.kind == "delta" else cd.read_parquet)(f"{self.folder}/t")

    def sink(self, rows: cd.Pipe, **options: Any) -> cd.Sink:
        if self.kind == "iceberg":
            return rows.write_iceberg("bench.t", self.catalog, **options)
        return (rows.write_delta if self.kind == "delta" else rows.write_parquet)(f"{self.folder}/t", **options)

    def check(self, rows: int, changed: int) -> None:
        """By the table's own library, through Polars."""
        from pyiceberg.catalog import load_catalog

        if self.kind == "iceberg":
            stored = pl.scan_iceberg(load_catalog(**self.catalog).load_table("bench.t"))
        else:
            stored = (pl.scan_delta if self.kind == "delta" else pl.scan_parquet)(f"{self.folder}/t")
        found = stored.select(pl.len(), pl.sum("key"), (pl.col("a") == "changed").sum()).collect().row(0)
        if found != (rows, rows * (rows - 1) // 2, changed):
            raise SystemExit(f"wrong rows in the {self.kind} table: {found}")


def _step(step: str, kind: str, folder: str, source: str, rows: str, uri: str) -> None:
    table, engine = _Table(kind, folder), cd.Engine(f"{folder}/storage", memory="512MB")

    def run(sink: cd.Pipe | cd.Sink) -> None:
        engine.run(cd.Flow("bench", {"out": sink}), refresh=True)

    changes = _changes(int(rows), are_scattered=step.endswith("scattered"))
    match step:
        case "write":
            run(table.sink(cd.read_parquet(source)))
        case "read":
            run(table.read().aggregate(total=cd.sum("key"), last=cd.max("a")))
        case "merge" | "merge scattered":
            run(table.sink(cd.from_table(changes), mode="merge", on="key"))
        case "deltalake, scattered":
            merger = deltalake.DeltaTable(f"{folder}/t").merge(changes.to_arrow(), "t.key = s.key", "s", "t")
            merger.when_matched_update_all().when_not_matched_insert_all().execute()
        case "to PostgreSQL":
            run(cd.read_parquet(source).write_database("ours", uri))
        case "from PostgreSQL":
            run(cd.read_database("ours", uri))
        case "to PostgreSQL by ADBC":
            with dbapi.connect(uri) as connection, connection.cursor() as cursor:
                cursor.adbc_ingest("theirs", pa.dataset.dataset(source).scanner().to_reader())
                connection.commit()
        case "from PostgreSQL by ADBC":
            with dbapi.connect(uri) as connection, connection.cursor() as cursor:
                batches = cursor.execute("select * from theirs").fetch_record_batch()
                with pq.ParquetWriter(f"{folder}/theirs.parquet", batches.schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)


def measure_tables(rows: int, repeats: int, seed: int, only: Sequence[str]) -> Iterator[Sequence[object]]:
    runs: dict[tuple[str, str], list[tuple[dict[str, Any], int]]] = {}

    def timed(step: str, kind: str, folder: str, source: str, uri: str = "") -> None:
        found = in_own_process("benchmarks.tables", step, kind, folder, source, str(rows), uri)
        runs.setdefault((step, kind), []).append(found)

    for _ in range(repeats):
        for kind in (kind for kind in _KINDS if not only or kind in only):
            with (
                tempfile.TemporaryDirectory(dir=data.FOLDER) as folder,
                tempfile.TemporaryDirectory(dir=data.FOLDER) as copy,
            ):
                for step in ("write", "read", "merge"):
                    timed(step, kind, folder, data.table("left", rows, seed))
                _Table(kind, folder).check(rows + _CHANGES // 5, len(_changes(rows, are_scattered=False)))
                if kind == "delta":
                    shutil.copytree(f"{folder}/t", f"{copy}/t")
                    timed("merge scattered", kind, folder, "")
                    timed("deltalake, scattered", kind, copy, "")
        if postgres_server.programs() and (not only or "postgres" in only):
            with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder, postgres_server.running() as uri:
                for step in (f"{way} PostgreSQL{by}" for way in ("to", "from") for by in (" by ADBC", "")):
                    timed(step, "", folder, data.table("pairs", rows // 3, seed), uri)
                if pl.scan_parquet(f"{folder}/storage/out").select(pl.len()).collect().item() != rows // 3:
                    raise SystemExit("wrong rows from PostgreSQL")
    found = {key: summarized(repeats) for key, repeats in runs.items()}
    pairs = [((step, kind), (step, "parquet")) for step in ("write", "read") for kind in _KINDS[1:]]
    pairs += [(("merge", kind), ("write", kind)) for kind in _KINDS]
    pairs += [(("merge scattered", "delta"), ("deltalake, scattered", "delta"))]
    pairs += [((f"{way} PostgreSQL", ""), (f"{way} PostgreSQL by ADBC", "")) for way in ("to", "from")]
    yield ["work", "cascade, 512MB", "beside", "which takes", "our time over that"]
    for ours, other in (pair for pair in pairs if set(pair) <= found.keys()):
        ratio = found[ours].seconds / found[other].seconds
        yield [" ".join(ours), found[ours], " ".join(other), found[other], f"{ratio:.2f}"]


if __name__ == "__main__":
    import deltalake
    import pyiceberg.io.pyarrow  # noqa: F401
    from adbc_driver_postgresql import dbapi

    started = time.perf_counter()
    _step(*sys.argv[1:])
    print(json.dumps({"seconds": time.perf_counter() - started}))
