"""Seeded input files, made once and kept under data/."""

from __future__ import annotations

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

FOLDER = Path(__file__).resolve().parents[1] / "data" / "bench"
ROWS = 30_000_000
_FILE_ROWS = 10_000_000


def _text(numbers: pl.Expr, width: int) -> pl.Expr:
    """Digits that look random, so that they compress about as real text does."""
    return pl.format("{}{}{}", *(numbers.hash(seed) for seed in range(3))).str.slice(0, width)


def _key(numbers: pl.Expr) -> pl.Expr:
    return pl.format("user-{}", numbers.cast(pl.String).str.zfill(9))


def _tables(rows: int) -> dict[str, Callable[[np.random.Generator], pl.LazyFrame]]:
    people, number = rows // 10, pl.col("n")

    def drawn(rng: np.random.Generator, below: int, **more: int) -> pl.LazyFrame:
        return pl.LazyFrame({name: rng.integers(limit, size=rows) for name, limit in {"n": below, **more}.items()})

    def listed(rng: np.random.Generator, count: int) -> pl.LazyFrame:
        return pl.LazyFrame({"n": rng.choice(people, count, replace=False)})

    def follows(rng: np.random.Generator, hot_share: int) -> pl.LazyFrame:
        return drawn(rng, people, ts=2**40, coin=100).select(
            id=pl.when(pl.col("coin") < hot_share).then(7).otherwise(number), ts="ts", note=_text(pl.col("ts"), 40)
        )

    def measures(rng: np.random.Generator) -> pl.LazyFrame:
        """Shaped as in db-benchmark."""
        sizes = {"id1": 100, "id2": 100, "id3": 200_000, "id4": 100, "id5": 100, "id6": 200_000, "v1": 5, "v2": 15}
        frame = pl.LazyFrame({name: rng.integers(size, size=rows) + 1 for name, size in sizes.items()})
        texts = {n: "id" + pl.col(n).cast(pl.String).str.zfill(w) for n, w in (("id1", 3), ("id2", 3), ("id3", 10))}
        return frame.with_columns(**texts, v3=(rng.random(rows) * 100).round(6), ts=rng.permutation(rows))

    return {
        "measures": measures,
        "pairs": lambda rng: drawn(rng, people, value=10**6).select(key=_key(number), value="value"),
        "blocked": lambda rng: listed(rng, people // 100).select(key=_key(number)),
        "wanted": lambda rng: listed(rng, people // 10).select(key=_key(number), payload=_text(number, 20)),
        "people": lambda rng: pl.LazyFrame({"id": np.arange(people), "age": rng.integers(13, 90, people)}).with_columns(
            name=pl.format("person {}", "id")
        ),
        "friends": lambda rng: drawn(rng, people, friend_id=people).rename({"n": "id"}),
        "follows": lambda rng: follows(rng, 50),
        "even_follows": lambda rng: follows(rng, 0),
        "left": lambda rng: pl.LazyFrame({"key": np.arange(rows)}).with_columns(a=_text(pl.col("key"), 37)),
        "right": lambda rng: pl.LazyFrame({"key": rng.permutation(rows)}).with_columns(b=_text(-pl.col("key"), 37)),
    }


def table(name: str, rows: int) -> str:
    """The folder of a table's Parquet files. `rows` is the size of the large tables."""
    folder = FOLDER / str(rows) / name
    if not folder.exists():
        frame, unfinished = _tables(rows)[name](np.random.default_rng(list(name.encode()))), folder.with_suffix(".tmp")
        unfinished.mkdir(parents=True, exist_ok=True)
        for start in range(0, frame.select(pl.len()).collect().item(), _FILE_ROWS):
            part = frame.slice(start, _FILE_ROWS).collect()
            part.write_parquet(unfinished / f"{start:012}.parquet", compression="snappy", row_group_size=122_880)
        unfinished.rename(folder)
    return str(folder)


def text_file(name: str, rows: int) -> str:
    """A table as one file, in the format that the name's suffix gives."""
    path = FOLDER / str(rows) / name
    if not path.exists():
        frame, unfinished = pl.scan_parquet(table(path.stem, rows)), path.with_name(f"{name}.tmp")
        frame.sink_csv(unfinished) if path.suffix == ".csv" else frame.sink_ndjson(unfinished)
        unfinished.rename(path)
    return str(path)


def written(name: str, write: Callable[[Path], None]) -> str:
    folder = FOLDER / "shapes" / name
    if not folder.exists():
        shutil.rmtree(unfinished := folder.with_suffix(".tmp"), ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return str(folder)


def tpch(scale: float) -> Path:
    folder = FOLDER / f"tpch-{scale:g}"
    if not folder.exists():
        generator = shutil.which("tpchgen-cli", path=Path(sys.executable).parent) or "tpchgen-cli"
        unfinished = folder.with_name("tpch.tmp")
        shutil.rmtree(unfinished, ignore_errors=True)
        subprocess.run([generator, "parquet", "-s", f"{scale:g}", "--output-dir", unfinished], check=True)
        unfinished.rename(folder)
    return folder
