"""Hands Polars columns to kernels without a copy, and makes columns of the words that kernels leave."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.kernels import lanes, scatter
from cascade_dagster.kernels.memory import pooled
from cascade_dagster.kernels.native import Integers, RowNumbers

Flags = np.ndarray[Any, np.dtype[np.bool_]]

_TEXT = (pl.String, pl.Binary, pl.Categorical, pl.Enum)
_NARROW = (pl.Boolean, pl.Null, pl.Int8, pl.Int16, pl.UInt8, pl.UInt16)
_READ_AS: dict[Any, Any] = {
    **dict.fromkeys([pl.Categorical, pl.Enum], pl.String),
    **dict.fromkeys(_NARROW, pl.Int32),
    **dict.fromkeys([pl.Float16, pl.Float32], pl.Float64),
    pl.UInt32: pl.Int64,
}
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_WITH_VIEWS = pl.CompatLevel.newest()
_MIN_CHUNK_ROWS = 4096
_MAX_DIGITS_IN_A_WORD = 18


class Groups(NamedTuple):
    """Each row's group, and whether the row is marked, as `find_groups` describes."""

    numbers: RowNumbers
    marks: Flags


@dataclass(frozen=True)
class Lane:
    """How a kernel reads the column at a position, and what it does with it. `lanes.py` describes the fields."""

    column: int
    encoding: int = lanes.LOW_WORD
    flip: int = 0
    filler: int = 0
    operation: int = 0
    word: int = 0
    word_count: int = 1


def is_text(dtype: pl.DataType) -> bool:
    """Categories count as text, since their codes depend on what a process has seen."""
    return dtype in _TEXT


def is_wide(dtype: pl.DataType) -> bool:
    """Returns whether the type's values may need more than one word."""
    return dtype == pl.Int128 or (isinstance(dtype, pl.Decimal) and dtype.precision > _MAX_DIGITS_IN_A_WORD)


def can_read(dtype: pl.DataType) -> bool:
    is_number = dtype.is_numeric() and dtype != pl.UInt128
    return is_number or dtype.is_temporal() or dtype in _TEXT or dtype in _NARROW


def sort_lane(column: int, dtype: pl.DataType, *, descending: bool, nulls_last: bool) -> Lane | None:
    """Returns a lane whose words rise in sort order, if the type has one. A null ties with the most extreme integer."""
    if not can_read(dtype) or is_text(dtype) or is_wide(dtype):
        return None
    flip = (lanes.MIN_WORD if dtype == pl.UInt64 else 0) ^ (-1 if descending else 0)
    encoding = lanes.FLOAT_KEY if dtype.is_float() else lanes.LOW_WORD
    return Lane(column, encoding, flip, filler=lanes.MAX_WORD if nulls_last else lanes.MIN_WORD)


def _readable(column: pl.Series) -> pl.Series:
    """Returns the column in one of the few layouts that kernels read."""
    kind = type(column.dtype)  # Types themselves take long to compare.
    if kind in _READ_AS:
        return column.cast(_READ_AS[kind])
    return _as_decimal(column) if kind is pl.Int128 else column


def _as_decimal(integers: pl.Series) -> pl.Series:
    """Arrow has no 128-bit integers. Polars relabels them only if they have 38 digits at most, but imports any."""
    try:
        return integers.reinterpret(dtype=pl.Decimal(38, 0))
    except pl.exceptions.ComputeError:
        values = integers.fill_null(0)
        low = values.cast(pl.Int64, wrap_numerical=True)
        high = (values // pl.Series([2**64], dtype=pl.Int128)).cast(pl.Int64)
        return _imported(pa.decimal128(38, 0), np.stack([low, high], axis=1), integers.is_not_null().to_numpy())


def in_chunks(columns: Sequence[pl.Series], chosen: Sequence[Lane]) -> Iterator[tuple[slice, Integers]]:
    """Yields each run of rows that is contiguous in all the columns, with the lanes' records for it.

    The records hold addresses, which are valid until the next run is asked for.
    """
    readable, row_count = list(map(_readable, columns)), len(columns[0])
    ends = sorted({0}.union(*(accumulate(column.chunk_lengths()) for column in readable)))
    if len(ends) > 2 + row_count / _MIN_CHUNK_ROWS:
        ends = [0, row_count]
    for start, stop in pairwise(ends):
        parts = readable if stop - start == row_count else [column.slice(start, stop - start) for column in readable]
        arrays = [column.to_arrow(compat_level=_WITH_VIEWS) for column in parts]
        text_buffers: list[Integers] = []
        places = [_place_of(array, text_buffers) for array in arrays]
        records = [
            (*places[lane.column], lane.encoding, lane.flip, lane.filler, lane.operation, lane.word, lane.word_count)
            for lane in chosen
        ]
        yield slice(start, stop), np.array(records, np.int64).ravel()


def _place_of(array: pa.Array, text_buffers: list[Integers]) -> tuple[int, ...]:
    """Returns the first fields of a lane. It adds the list of the array's buffers of text to those kept alive."""
    validity, values, *texts = array.buffers()
    is_view = array.type in _VIEW_TYPES
    value_bytes = 16 if is_view else array.type.byte_width
    if texts:
        text_buffers.append(np.array([(text.address, text.size) if text else (0, 0) for text in texts], np.int64))
    return (
        values.address + array.offset * value_bytes,
        value_bytes,
        len(array),
        validity.address if array.null_count else 0,
        array.offset,
        text_buffers[-1].ctypes.data if texts else 0,
        len(texts),
    )


def scattered(column: pl.Series, blocks: RowNumbers, starts: RowNumbers) -> pl.Series:
    """Returns the column as kernels read it, with its rows in stable order of their blocks, which have these starts."""

    def moved(address: int, width: int) -> pa.Buffer:
        words, words_per_value = pooled(len(blocks) * width // 8 + 1, np.int64), max(1, width // 8)
        scatter.scatter_values(address, width, blocks, starts * words_per_value, words)
        return pa.py_buffer(words)

    array = _readable(column).to_arrow(compat_level=_WITH_VIEWS)
    (address, width, *_), validity = _place_of(array, []), None
    if array.null_count:
        is_valid = column.is_not_null().to_numpy()
        flags = np.frombuffer(moved(is_valid.ctypes.data, 1), np.uint8, len(blocks))
        validity = pa.py_buffer(np.packbits(flags, bitorder="little"))
    buffers = [validity, moved(address, width), *array.buffers()[2:]]
    return pl.Series(pa.Array.from_buffers(array.type, len(array), buffers))


def column_of(words: Integers, dtype: pl.DataType, is_valid: Flags | None = None, arena: Any = None) -> pl.Series:
    """Returns the column for a copy of some words, two for each row if they are wide or text.

    Floats are in their ordered encoding. Views of long text point into the `arena`.
    """
    if dtype == pl.Null:
        return pl.Series(dtype=pl.Null).clear(len(words))
    if dtype.is_float():
        stored, words = pa.float64(), words ^ ((words >> 63) & lanes.MAX_WORD)
        floats = words.view(np.float64)
        floats[np.isnan(floats)] = np.nan
    elif is_text(dtype):
        stored = pa.binary_view() if dtype == pl.Binary else pa.string_view()
    elif is_wide(dtype) or dtype.is_decimal():
        stored = pa.decimal128(dtype.precision, dtype.scale) if isinstance(dtype, pl.Decimal) else pa.decimal128(38, 0)
        words = words if words.ndim == 2 else np.stack([words, words >> 63], axis=1)
    else:
        stored = pa.uint64() if dtype == pl.UInt64 else pa.int64()
    column = _imported(stored, words, is_valid, arena)
    return column.to_physical() if dtype == pl.Int128 else column.cast(dtype)


def _imported(stored: pa.DataType, words: Integers, is_valid: Flags | None, arena: Any = None) -> pl.Series:
    validity = None if is_valid is None or is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(np.ascontiguousarray(words)), *([] if arena is None else [pa.py_buffer(arena)])]
    return pl.Series(pa.Array.from_buffers(stored, len(words), buffers))
