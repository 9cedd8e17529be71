"""Finds integer keys that lie close together, as most ids do, with one array access and no hashing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.kernels import hash_table
from cascade_dagster.kernels.columns import Flags, Groups, Lane, in_chunks
from cascade_dagster.kernels.memory import mapped_zeros

_MAX_SLOTS_PER_ROW = 8  # Up to here it takes no more memory than a hash table.
_SLOTS_THAT_ALWAYS_PAY = 1 << 17
_MAX_BITS_PER_ROW = 128
_BITS_THAT_ALWAYS_PAY = 1 << 23


class DirectTable:
    """Stands in for a `KeyTable` without states. It marks no rows, and takes only the keys that it was made for."""

    def __init__(self, key_range: range) -> None:
        self._min_key = key_range.start
        self._slots = mapped_zeros(len(key_range) + hash_table.FIRST_KEY_SLOT, np.uint32)
        self._count = 0

    @classmethod
    def suited_to(cls, keys: pl.DataFrame) -> DirectTable | None:
        """Returns an empty table, if the keys are one column of integers or times with few gaps."""
        key_range = _range_of(keys, max(_MAX_SLOTS_PER_ROW * keys.height, _SLOTS_THAT_ALWAYS_PAY))
        return cls(key_range) if key_range else None

    def __len__(self) -> int:
        return self._count

    def insert(self, columns: Sequence[pl.Series]) -> Groups:
        return self._find(hash_table.INSERT, columns)

    def look_up(self, columns: Sequence[pl.Series], *, nulls_equal: bool = True) -> Groups:
        return self._find(hash_table.LOOK_UP if nulls_equal else hash_table.LOOK_UP_WITHOUT_NULLS, columns)

    def _find(self, mode: int, columns: Sequence[pl.Series]) -> Groups:
        numbers, words = np.empty(len(columns[0]), np.uint32), np.empty(hash_table.BLOCK_ROWS, np.int64)
        for run, lane in in_chunks(columns, [Lane(0)]):
            table = self._slots, self._min_key, self._count
            count = hash_table.find_directly(mode, *table, lane, words, numbers[run])
            if mode == hash_table.INSERT:
                self._count = count
        return Groups(numbers, np.zeros(0, bool))


class KeyBitmap:
    """A bit for each integer in a range. It tells which keys are present where a table would miss the caches."""

    def __init__(self, keys: pl.Series, key_range: range) -> None:
        self._min_key, self._bits = key_range.start, mapped_zeros(len(key_range) // 8 + 1, np.uint8)
        self._visit(hash_table.INSERT, keys.drop_nulls())

    @classmethod
    def of(cls, keys: pl.DataFrame) -> KeyBitmap | None:
        """Returns None unless the keys are one column of integers or times within a modest range."""
        key_range = _range_of(keys, max(_MAX_BITS_PER_ROW * keys.height, _BITS_THAT_ALWAYS_PAY))
        return cls(keys.to_series(), key_range) if key_range else None

    def contains(self, keys: pl.Series) -> Flags:
        """Null is never present."""
        return self._visit(hash_table.LOOK_UP, keys)

    def _visit(self, mode: int, keys: pl.Series) -> Flags:
        flags, words = np.empty(len(keys), np.uint8), np.empty(hash_table.BLOCK_ROWS, np.int64)
        for run, lane in in_chunks([keys], [Lane(0)]):
            hash_table.find_bits(mode, self._bits, self._min_key, lane, words, flags[run])
        return flags.view(np.bool_)


def _range_of(keys: pl.DataFrame, max_length: int) -> range | None:
    dtype = keys.dtypes[0]
    is_narrow = dtype.is_temporal() or (dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128))
    if keys.width != 1 or not is_narrow or not keys.to_series().count():
        return None
    values: Any = keys.to_series().to_physical()
    low, high = values.min(), values.max()
    return range(low, high + 1) if high - low < max_length else None
