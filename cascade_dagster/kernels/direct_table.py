"""Finds integer keys that lie close together, as most ids do, with one array access and no hashing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.kernels import hash_table
from cascade_dagster.kernels.columns import Flags, Groups, Lane, in_chunks
from cascade_dagster.kernels.memory import mapped_zeros, pooled
from cascade_dagster.kernels.native import RowNumbers

NO_CODES = np.empty(0, np.uint32)

_MAX_SLOTS_PER_ROW = 8  # Up to here it takes no more memory than a hash table.
_SLOTS_THAT_ALWAYS_PAY = 1 << 17
_MAX_BITS_PER_ROW = 128
_BITS_THAT_ALWAYS_PAY = 1 << 23
_MAX_CODES = 1 << 18  # A larger index would miss the caches as often as the table's tags do.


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
        numbers, words = pooled(len(columns[0]), np.uint32), np.empty(hash_table.BLOCK_ROWS, np.int64)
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
        flags, words = pooled(len(keys), np.uint8), np.empty(hash_table.BLOCK_ROWS, np.int64)
        for run, lane in in_chunks([keys], [Lane(0)]):
            hash_table.find_bits(mode, self._bits, self._min_key, lane, words, flags[run])
        return flags.view(np.bool_)


class CodeIndex:
    """Has the place of each key in a `KeyTable`, or 0, by a code whose digits are some columns of small integers."""

    def __init__(self) -> None:
        self.places = np.zeros(0, np.uint32)
        self._ranges: list[range] = []
        self._has_given_up = False

    def codes_of(self, columns: Sequence[pl.Series]) -> RowNumbers:
        """Returns none if the codes would be too many, now or before. Values outside its ranges make it start anew."""
        if self._has_given_up or not columns or columns[0].is_empty():
            return NO_CODES
        if self._ranges and len(codes := self._codes_within_ranges(columns)):
            return codes
        if all(_is_narrow(column.dtype) for column in columns):
            earlier = self._ranges or [range(0)] * len(columns)
            self._ranges = list(map(_covering, earlier, columns))
            code_count = math.prod(values.stop - values.start + 1 for values in self._ranges)
            if code_count <= _MAX_CODES:
                self.places = np.zeros(code_count, np.uint32)
                return self._codes_within_ranges(columns)
        self.places, self._has_given_up = np.zeros(0, np.uint32), True
        return NO_CODES

    def _codes_within_ranges(self, columns: Sequence[pl.Series]) -> RowNumbers:
        codes, words = pooled(len(columns[0]), np.uint32), np.empty(hash_table.BLOCK_ROWS, np.int64)
        codes.fill(0)
        for column, values in zip(columns, self._ranges, strict=True):
            for run, lane in in_chunks([column], [Lane(0)]):
                if not hash_table.add_digit(lane, values.start, len(values) + 1, words, codes[run]):
                    return NO_CODES
        return codes


def _is_narrow(dtype: pl.DataType) -> bool:
    is_integer = dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128)
    return is_integer or dtype.is_temporal() or dtype == pl.Boolean


def _covering(known: range, column: pl.Series) -> range:
    """Returns the least range that has the known one and the column's values. It is never empty."""
    values: Any = column.to_physical()
    bounds = [int(bound) for bound in (values.min(), values.max()) if bound is not None]
    if known:
        bounds += known.start, known.stop - 1
    return range(min(bounds, default=0), max(bounds, default=0) + 1)


def _range_of(keys: pl.DataFrame, max_length: int) -> range | None:
    if keys.width != 1 or not _is_narrow(keys.dtypes[0]) or not keys.to_series().count():
        return None
    values = _covering(range(0), keys.to_series())
    return values if values.stop - values.start <= max_length else None
