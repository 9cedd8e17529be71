"""Seeded input files, made once and kept under data/. The seed also draws each table's writer and layout."""

from __future__ import annotations

import math
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

FOLDER = Path(__file__).resolve().parents[1] / "data" / "bench"
ROWS = 30_000_000
_ROW_GROUPS = (65_536, 122_880, 250_000, 500_000, 1 << 20)
_FILE_COUNTS = (1, 3, 8, 24)
_EVERYDAY_FILE_COUNT = 8  # In a folder, a first run also pays for keeping each file's results.


def _text(numbers: pl.Expr, width: int) -> pl.Expr:
    """Digits that look random, so that they compress about as real text does."""
    return pl.format("{}{}{}", *(numbers.hash(seed) for seed in range(3))).str.slice(0, width)


def _key(numbers: pl.Expr) -> pl.Expr:
    return pl.format("user-{}", numbers.cast(pl.String).str.zfill(9))


def _label(numbers: pl.Expr, width: int) -> pl.Expr:
    return "id" + numbers.cast(pl.String).str.zfill(width)


def _sparse(frame: pl.LazyFrame) -> pl.LazyFrame:
    """With keys that are far apart, as hashed ids are."""
    types = frame.collect_schema()
    if types.get("key") == pl.String:
        return frame.with_columns(key=_key(pl.col("key").str.slice(5).cast(pl.Int64) * 31))
    return frame.with_columns(pl.col(name) * 7919 for name in ("id", "key") if name in types)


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
        texts = {name: _label(pl.col(name), width) for name, width in (("id1", 3), ("id2", 3), ("id3", 10))}
        return frame.with_columns(**texts, v3=(rng.random(rows) * 100).round(6), ts=rng.permutation(rows))

    def levels(rng: np.random.Generator, count: int, value: str, *sizes: int) -> pl.LazyFrame:
        """For db-benchmark's joins. The last key is unique if it has a value for each row. Nine in ten keys match."""

        def keys(size: int) -> np.ndarray:
            numbers = rng.permutation(size) if size == count else rng.integers(size, size=count)
            return numbers + (value != "v1") * (size // 10)

        frame = pl.LazyFrame({f"id{place}": keys(size) for place, size in enumerate(sizes, 1)})
        texts = {f"id{place + 3}": _label(pl.col(f"id{place}"), 1) for place in range(1, len(sizes) + 1)}
        return frame.with_columns(**texts, **{value: (rng.random(count) * 100).round(6)})

    def clicks(rng: np.random.Generator, hot_share: int) -> pl.LazyFrame:
        is_hot = pl.col("coin") < hot_share
        return drawn(rng, rows // 100, site=1000, address=2**32, coin=100).select(
            user=pl.when(is_hot).then(7).otherwise(number),
            site=pl.when(is_hot).then(7).otherwise("site"),
            ts=rng.permutation(rows) * 5,
            address="address",
            value=rng.lognormal(size=rows).round(4),
        )

    def networks(rng: np.random.Generator) -> pl.LazyFrame:
        """Ranges that do not overlap, and hold nine addresses in ten."""
        edges = np.unique(rng.integers(2**32, size=rows // 100))
        frame = pl.DataFrame({"low": edges[:-1], "high": edges[:-1] + np.diff(edges) * 9 // 10})
        return frame.sample(fraction=1, shuffle=True, seed=0).lazy().with_columns(name=_text(pl.col("low"), 10))

    small, medium = max(10, rows // 10**6), max(10, rows // 1000)
    return {
        "measures": measures,
        "clicks": lambda rng: clicks(rng, 0),
        "hot_clicks": lambda rng: clicks(rng, 90),
        "offers": lambda rng: clicks(rng, 0).head(rows // 10).select("user", ts=pl.col("ts") + 1, price="value"),
        "networks": networks,
        "labels": lambda rng: pl.LazyFrame({"n": rng.permutation(200_000) + 1}).select(
            id3=_label(number, 10), label=_text(number, 12)
        ),
        "x": lambda rng: levels(rng, rows, "v1", small, medium, rows),
        "small": lambda rng: levels(rng, small, "v2", small),
        "medium": lambda rng: levels(rng, medium, "v2", small, medium),
        "big": lambda rng: levels(rng, rows, "v2", small, medium, rows),
        "rare": lambda rng: pl.LazyFrame({"key": rng.permutation(rows // 5) * 100 + 3}).with_columns(
            b=_text(-pl.col("key"), 37)
        ),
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


def _by_duckdb(frame: pl.DataFrame, path: Path, rows: int) -> None:
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.from_arrow(frame.to_arrow()).write_parquet(str(path), compression="snappy", row_group_size=rows)


_WRITERS: list[Callable[[pl.DataFrame, Path, int], None]] = [
    lambda frame, path, rows: frame.write_parquet(path, compression="snappy", row_group_size=rows),
    lambda frame, path, rows: pq.write_table(frame.to_arrow(), path, row_group_size=rows),
    _by_duckdb,
]


def table(name: str, rows: int, seed: int) -> str:
    """The folder of a table's Parquet files. `rows` is the size of the large tables."""

    def write(folder: Path) -> None:
        plain = name.removeprefix("sparse_")
        made = _tables(rows)[plain](np.random.default_rng([seed, *plain.encode()]))
        frame, draw = (
            (made if plain == name else _sparse(made)).collect(),
            np.random.default_rng([seed, *name.encode()]),
        )
        writer, group_rows = _WRITERS[draw.integers(len(_WRITERS))], int(draw.choice(_ROW_GROUPS))
        file_count = _EVERYDAY_FILE_COUNT if name == "measures" else draw.choice(_FILE_COUNTS)
        file_rows = max(math.ceil(frame.height / file_count), group_rows)
        for number, part in enumerate(frame.iter_slices(file_rows)):
            writer(part, folder / f"{number:03}.parquet", group_rows)

    return written(f"{rows}-{seed}/{name}", write)


def text_file(name: str, rows: int, seed: int) -> str:
    """A table as one file, in the format that the name's suffix gives."""
    path = FOLDER / f"{rows}-{seed}" / name
    if not path.exists():
        frame, unfinished = pl.scan_parquet(table(path.stem, rows, seed)), path.with_name(f"{name}.tmp")
        frame.sink_csv(unfinished) if path.suffix == ".csv" else frame.sink_ndjson(unfinished)
        unfinished.rename(path)
    return str(path)


def written(name: str, write: Callable[[Path], None]) -> str:
    folder = FOLDER / name
    if not folder.exists():
        shutil.rmtree(unfinished := folder.with_suffix(".tmp"), ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return str(folder)


def tpch(scale: float) -> Path:
    def write(folder: Path) -> None:
        generator = shutil.which("tpchgen-cli", path=Path(sys.executable).parent) or "tpchgen-cli"
        subprocess.run([generator, "parquet", "-s", f"{scale:g}", "--output-dir", folder], check=True)

    return Path(written(f"tpch-{scale:g}", write))
