"""Compares two collections of rows by their hashes, in bounded memory. A row counts as often as it occurs."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator
from contextlib import closing

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, map_leaves
from cascade_dagster.columns.keys import hash_keys
from cascade_dagster.columns.widening import in_schema
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors.sources import Snapshot

BATCH_BYTES = 4 * MIB
ROW_ID = hidden("row id")
"""A column that tells the caller which row is meant. It is not compared."""

_HASH = ["hash 0", "hash 1"]
_MAX_HASHES_IN_MEMORY = 131_072


class RowComparison:
    """Takes the stored rows and the new ones, in the same columns and types, and tells which have no counterpart.

    The hashes are divided into buckets, which wait in a temporary file and are compared one at a time.
    """

    def __init__(self, expected_rows: float) -> None:
        self._file = tempfile.SpooledTemporaryFile(BATCH_BYTES)  # noqa: SIM115
        bucket_count = int(expected_rows) // _MAX_HASHES_IN_MEMORY + 1
        self._buckets: list[list[tuple[int, int, int]]] = [[] for _ in range(bucket_count)]
        """Each part of a bucket has a sign, which is 1 for new rows and -1 for stored ones, an offset and a length."""

    def close(self) -> None:
        self._file.close()

    def take(self, stored: Batches, new: Batches) -> None:
        for sign, batches in ((-1, stored), (1, new)):
            for hashes in _gathered(map(_hashed, batches)):
                numbered = hashes.with_columns(bucket=pl.col(_HASH[0]) % len(self._buckets))
                for (bucket,), part in numbered.partition_by("bucket", as_dict=True, include_key=False).items():
                    encoded = part.write_ipc_stream(None).getvalue()
                    self._buckets[bucket].append((sign, self._file.tell(), len(encoded)))
                    self._file.write(encoded)

    def counts(self) -> tuple[int, int]:
        """Returns how many rows only the new side has, and how many only the stored side has."""
        added = removed = 0
        for bucket in range(len(self._buckets)):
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
        for bucket in range(len(self._buckets)):
            wanted = self._surplus(bucket).with_columns(pl.col("surplus") * sign).filter(is_wanted)
            for hashes in self._read(bucket, sign):
                chosen = hashes.join(wanted, on=_HASH).filter(pl.int_range(pl.len()).over(_HASH) < pl.col("surplus"))
                yield chosen[ROW_ID]
                wanted = _summed(wanted, chosen, -1).filter(is_wanted)

    def _surplus(self, bucket: int) -> pl.DataFrame:
        """Returns each hash that the sides have unequally often, with how many more of it the new side has."""
        surplus = pl.DataFrame(schema=dict.fromkeys(_HASH, pl.UInt64) | {"surplus": pl.Int64})
        for sign in (-1, 1):
            for hashes in self._read(bucket, sign):
                surplus = _summed(surplus, hashes, sign)
        return surplus.filter(pl.col("surplus") != 0)

    def _read(self, bucket: int, sign: int) -> Batches:
        """A row with very many copies makes its bucket large, so even a bucket is read in batches."""

        def parts() -> Batches:
            for part_sign, offset, length in self._buckets[bucket]:
                if part_sign == sign:
                    self._file.seek(offset)
                    yield pl.read_ipc_stream(io.BytesIO(self._file.read(length)))

        return _gathered(parts())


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
    """Polars hashes -0.0 as 0.0, and a null as one particular integer, so further columns tell those apart."""
    columns = []
    for column in rows.drop(ROW_ID, strict=False):
        if column.dtype.is_nested():
            as_text = map_leaves(column.dtype, lambda leaf: pl.String() if leaf.is_float() else leaf)
            columns.append(column.cast(as_text))
        elif column.dtype == pl.Categorical:
            columns.append(column.cast(pl.String))
        else:
            columns.append(column)
        if column.dtype.is_float():
            columns.append(1 / column < 0)
        else:
            columns.append(column.is_null())
    values = pl.DataFrame({str(position): column for position, column in enumerate(columns)})
    hashes = pl.DataFrame({name: hash_keys(values, tuple(values.columns), seed) for seed, name in enumerate(_HASH)})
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
