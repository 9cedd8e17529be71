"""Compares two collections of rows by their hashes, in bounded memory. A row counts as often as it occurs."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema
from cascade_dagster.columns.keys import telling_values
from cascade_dagster.columns.widening import in_schema
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors.sources import Snapshot

BATCH_BYTES = 4 * MIB
ROW_ID = hidden("row id")
"""A column that tells the caller which row is meant. It is not compared."""

_HASH = ["hash 0", "hash 1"]
_MAX_HASHES_IN_MEMORY = 262_144
_MAX_CHECKSUMS = 1 << 20


class _Part(NamedTuple):
    """Some hashes in the temporary file. `sign` is 1 for those of new rows, and -1 for those of stored ones."""

    sign: int
    offset: int
    length: int


class RowComparison:
    """Takes the stored rows and the new ones, in the same columns and types, and tells which have no counterpart.

    Each row's hash goes to a temporary file, and counts in one of many checksums. Where few rows differ, most of those
    cancel out. The hashes of the others are divided into buckets, which are compared one at a time.
    """

    def __init__(self, expected_rows: float) -> None:
        self._file = tempfile.SpooledTemporaryFile(BATCH_BYTES)  # noqa: SIM115
        self._expected_rows = expected_rows
        self._checksums = np.zeros(min(int(expected_rows) + 1, _MAX_CHECKSUMS), np.uint64)
        self._buckets: list[list[_Part]] = []

    def close(self) -> None:
        self._file.close()

    def take(self, stored: Batches, new: Batches) -> None:
        parts = []
        for sign, batches in ((-1, stored), (1, new)):
            for hashes in _gathered(map(_hashed, batches)):
                self._add_to_checksums(hashes, sign)
                parts.append(self._write(hashes, sign))
        differs = self._checksums != 0
        if not differs.any():
            return
        bucket_count = int(self._expected_rows * differs.mean()) // _MAX_HASHES_IN_MEMORY + 1
        self._buckets = [[] for _ in range(bucket_count)]
        for sign in (-1, 1):
            candidates = (hashes.filter(differs[self._checksum_numbers(hashes)]) for hashes in self._read(parts, sign))
            for hashes in _gathered(candidates):
                numbered = hashes.with_columns(bucket=pl.col(_HASH[0]) % bucket_count)
                for (bucket,), rows in numbered.partition_by("bucket", as_dict=True, include_key=False).items():
                    self._buckets[bucket].append(self._write(rows, sign))

    def _add_to_checksums(self, hashes: pl.DataFrame, sign: int) -> None:
        """A sum of products changes when two rows swap a value, however Polars combines the columns' hashes."""
        first, second = (hashes[name].to_numpy() for name in _HASH)
        terms = (first ^ (second >> 32)) * (second | 1)
        (np.add if sign > 0 else np.subtract).at(self._checksums, self._checksum_numbers(hashes), terms)

    def _checksum_numbers(self, hashes: pl.DataFrame) -> Any:
        return (hashes[_HASH[1]] % len(self._checksums)).cast(pl.Int64).to_numpy()

    def counts(self) -> tuple[int, int]:
        """Returns how many rows only the new side has, and how many only the stored side has."""
        added = removed = 0
        for bucket in self._buckets:
            surplus = self._surplus(bucket)["surplus"]
            added += int(surplus.clip(lower_bound=0).sum())
            removed -= int(surplus.clip(upper_bound=0).sum())
        return added, removed

    def added_ids(self) -> Iterator[pl.Series]:
        return self._unmatched_ids(1)

    def removed_ids(self) -> Iterator[pl.Series]:
        return self._unmatched_ids(-1)

    def _unmatched_ids(self, sign: int) -> Iterator[pl.Series]:
        is_wanted = pl.col("surplus") > 0
        for bucket in self._buckets:
            wanted = self._surplus(bucket).with_columns(pl.col("surplus") * sign).filter(is_wanted)
            for hashes in self._read(bucket, sign):
                chosen = hashes.join(wanted, on=_HASH).filter(pl.int_range(pl.len()).over(_HASH) < pl.col("surplus"))
                yield chosen[ROW_ID]
                wanted = _summed(wanted, chosen, -1).filter(is_wanted)

    def _surplus(self, bucket: Sequence[_Part]) -> pl.DataFrame:
        """Returns each hash that the sides have unequally often, with how many more of it the new side has."""
        surplus = pl.DataFrame(schema=dict.fromkeys(_HASH, pl.UInt64) | {"surplus": pl.Int64})
        for sign in (-1, 1):
            for hashes in self._read(bucket, sign):
                surplus = _summed(surplus, hashes, sign)
        return surplus.filter(pl.col("surplus") != 0)

    def _write(self, hashes: pl.DataFrame, sign: int) -> _Part:
        offset = self._file.seek(0, io.SEEK_END)
        return _Part(sign, offset, self._file.write(hashes.write_ipc_stream(None).getvalue()))

    def _read(self, parts: Sequence[_Part], sign: int) -> Batches:
        """A row with very many copies makes its bucket large, so even a bucket is read in batches."""

        def read_part(part: _Part) -> pl.DataFrame:
            self._file.seek(part.offset)
            return pl.read_ipc_stream(self._file.read(part.length))

        return _gathered(read_part(part) for part in parts if part.sign == sign)


def _summed(surplus: pl.DataFrame, hashes: pl.DataFrame, sign: int) -> pl.DataFrame:
    signed = hashes.select(*_HASH, surplus=pl.lit(sign, pl.Int64))
    return pl.concat([surplus, signed]).group_by(_HASH).agg(pl.col("surplus").sum())


def _gathered(frames: Batches) -> Batches:
    pending, rows = [], 0
    for frame in frames:
        pending.append(frame)
        rows += frame.height
        if rows >= _MAX_HASHES_IN_MEMORY:
            yield pl.concat(pending)
            pending, rows = [], 0
    if rows:
        yield pl.concat(pending)


def _hashed(rows: pl.DataFrame) -> pl.DataFrame:
    """`hash_rows` takes a null for one particular integer, so further columns tell those apart."""
    compared = rows.drop(ROW_ID, strict=False)
    nulls = (pl.nth(position).is_null().alias(f"null {position}") for position in range(compared.width))
    values = compared.select(*telling_values(compared.schema), *nulls)
    hashes = pl.DataFrame({name: values.hash_rows(seed) for seed, name in enumerate(_HASH)})
    return hashes.with_columns(rows[ROW_ID]) if ROW_ID in rows else hashes


def count_unmatched_rows(stored: Batches, new: Batches, total_rows: float) -> tuple[int, int]:
    """Returns how many of the new rows are not stored, and how many of the stored rows are not among the new."""
    with closing(RowComparison(total_rows)) as comparison:
        comparison.take(stored, new)
        return comparison.counts()


def rows_of(table: Snapshot, schema: Schema) -> Batches:
    """Yields the table's rows in these columns and types."""
    columns = [name for name in schema if name in table.schema]
    for batch in table.batches(columns, BATCH_BYTES) if columns else ():
        yield in_schema(batch, schema)


def count_shared_rows(stored: Snapshot, new: Snapshot, stored_rows: int, new_rows: int) -> int:
    """Compares the rows in the columns of `new`."""
    added, _ = count_unmatched_rows(rows_of(stored, new.schema), rows_of(new, new.schema), stored_rows + new_rows)
    return new_rows - added
