"""Reads some rows of a flat column with the compiled kernels, as a table of values and a code for each row."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import empty
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.kernels import parquet_pages as kernels
from cascade_dagster.kernels.memory import pooled, row_numbers
from cascade_dagster.kernels.native import Integers, RowNumbers

CODECS = {"UNCOMPRESSED": "", "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip", "BROTLI": "brotli"}
"""Arrow's name for each codec that it decompresses as Parquet means it. LZ4 has two framings under one name."""

_KNOWN_TO_KERNELS = {"": kernels.UNCOMPRESSED, "snappy": kernels.SNAPPY}
_STORED_BYTES = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "BYTE_ARRAY": kernels.TEXT}
_PHYSICAL_TYPES: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys([pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16, pl.UInt32, pl.Date], ("INT32",)),
    **dict.fromkeys([pl.Int64, pl.UInt64, pl.Datetime, pl.Duration], ("INT64",)),
    **dict.fromkeys([pl.String, pl.Binary], ("BYTE_ARRAY",)),
    pl.Float32: ("FLOAT",),
    pl.Float64: ("DOUBLE",),
    pl.Decimal: ("INT32", "INT64", "FIXED_LEN_BYTE_ARRAY"),
}
TIME_UNITS = {"ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_NARROW = (pl.Int8, pl.Int16, pl.UInt8, pl.UInt16)
_VIEW_BYTES = 16
_EXPECTED_ROWS_PER_PAGE = 1000
_HIGH_BITS = np.uint64(0x8080808080808080)
_MAX_VALUES = 2**31 - 1
_UNREADABLE = "a page is damaged, or of a kind that the kernels do not read"


class ValueLayout(NamedTuple):
    """How a column's values lie in its pages."""

    stored_bytes: int
    is_big_endian: bool
    is_optional: bool

    @classmethod
    def of(cls, dtype: pl.DataType, leaf: Any) -> ValueLayout | None:
        """Returns None unless the kernels can read this Parquet column as that type."""
        if leaf.max_repetition_level or leaf.physical_type not in _PHYSICAL_TYPES.get(dtype.base_type(), ()):
            return None
        if isinstance(dtype, pl.Datetime) and TIME_UNITS[dtype.time_unit] not in str(leaf.logical_type):
            return None
        is_optional = bool(leaf.max_definition_level)
        if leaf.physical_type in _STORED_BYTES:
            return cls(_STORED_BYTES[leaf.physical_type], False, is_optional)
        return cls(leaf.length, True, is_optional) if 0 < leaf.length <= 8 else None

    @property
    def table_bytes(self) -> int:
        """What a value takes once it is out of its page."""
        return 8 if self.is_big_endian else self.stored_bytes or _VIEW_BYTES


class ColumnChunks(NamedTuple):
    """One column of consecutive row groups."""

    dtype: pl.DataType
    layout: ValueLayout
    codec: str
    spans: Sequence[range]
    group_rows: Sequence[int]


@dataclass(frozen=True)
class EncodedColumn:
    """Each of the `codes` is a place among the `value_count` in the `table`. The place after those stands for null."""

    dtype: pl.DataType
    table: Integers
    table_bytes: int
    value_count: int
    codes: RowNumbers
    may_have_nulls: bool
    long_texts: Sequence[pa.Buffer]
    is_in_order: bool
    """Whether the table has just the value of each row, in turn."""

    @property
    def repeats_values(self) -> bool:
        return self.value_count < len(self.codes)

    def take(self, positions: Integers) -> EncodedColumn:
        return replace(self, codes=taken(self.codes, positions), is_in_order=False)

    def values(self) -> pl.Series:
        """Returns the table, and a null after it if a row may have that."""
        codes = row_numbers(range(self.value_count + self.may_have_nulls))
        return replace(self, codes=codes, is_in_order=True).decoded()

    def decoded(self) -> pl.Series:
        arrow_type, count = _arrow_type(self.dtype), len(self.codes)
        is_text = self.table_bytes == _VIEW_BYTES
        value_bytes, values = _VIEW_BYTES if is_text else arrow_type.byte_width, self.table
        if not (self.is_in_order and value_bytes == self.table_bytes):
            values = _new_words(count * value_bytes)
            kernels.take_values(self.table, self.table_bytes, self.codes, value_bytes, values)
        if isinstance(self.dtype, pl.String):
            self._check_text(*((self.table, self.value_count) if self.repeats_values else (values, count)))
        is_valid = np.packbits(self.codes != self.value_count, bitorder="little") if self.may_have_nulls else None
        column = self._imported(arrow_type, values, count, is_valid)
        return column.cast(self.dtype) if isinstance(self.dtype, _NARROW) else column

    def _check_text(self, views: Integers, count: int) -> None:
        """Raises unless the text is UTF-8. Short ASCII text has no high bit, which saves it the slow cast."""
        if self.long_texts or np.bitwise_or.reduce(views[: 2 * count].view(np.uint64)) & _HIGH_BITS:
            self._imported(pa.binary_view(), views, count).cast(pl.String)

    def _imported(self, arrow_type: pa.DataType, values: Integers, count: int, is_valid: Any = None) -> pl.Series:
        validity = None if is_valid is None else pa.py_buffer(is_valid)
        return pl.Series(pa.Array.from_buffers(arrow_type, count, [validity, pa.py_buffer(values), *self.long_texts]))


def taken(numbers: RowNumbers, positions: Integers) -> RowNumbers:
    return numbers.take(positions, out=pooled(len(positions), np.uint32), mode="wrap")  # The default would buffer.


def read_column(stream: pa.NativeFile, column: ColumnChunks, rows: RowNumbers) -> EncodedColumn:
    """Reads these rows, which are in order and not none. It decompresses only the pages that have one of them."""
    layout, codec = column.layout, _KNOWN_TO_KERNELS.get(column.codec, kernels.OTHER_CODEC)
    settings = np.array([codec, layout.is_optional, layout.stored_bytes, layout.is_big_endian, 0, 0], np.int64)
    chunks, places = _chunks_with_rows(stream, column, rows)
    pages = _listed_pages(settings, places, rows, 4 * len(chunks) + sum(column.group_rows) // _EXPECTED_ROWS_PER_PAGE)
    listed = pages.tolist()
    contents = {
        number: _decompressed(chunks, page, column.codec)
        for number, page in enumerate(listed)
        if not page[kernels.ADDRESS]
    }
    for number, content in contents.items():
        pages[number, kernels.ADDRESS] = content.address

    capacity = sum(page[kernels.MAX_VALUES] for page in listed)
    if capacity >= _MAX_VALUES:
        raise CascadeError(_UNREADABLE)
    table, codes = _new_words((capacity + 1) * layout.table_bytes), pooled(len(rows), np.uint32)
    _checked(kernels.read_column(settings, pages, rows, table, codes))
    count, nulls = settings[[kernels.VALUE_COUNT, kernels.NULL_COUNT]].tolist()
    has_long_text = pages[:, kernels.HAS_LONG_TEXT].tolist()
    return EncodedColumn(
        dtype=column.dtype,
        table=table,
        table_bytes=layout.table_bytes,
        value_count=count,
        codes=codes,
        may_have_nulls=nulls > 0,
        long_texts=[
            contents.get(number) or _in_place(chunks, page)
            for number, page in enumerate(listed)
            if has_long_text[number]
        ],
        is_in_order=not nulls and count == len(rows) and all(page[kernels.KIND] == kernels.PLAIN for page in listed),
    )


def _chunks_with_rows(
    stream: pa.NativeFile, column: ColumnChunks, rows: RowNumbers
) -> tuple[list[pa.Buffer], Integers]:
    """Returns the stored bytes of the chunks that have one of the rows, and what `list_pages` must know of each."""
    chunks, places, numbers = [], [], rows.data
    for span, (start, stop) in zip(column.spans, pairwise(accumulate(column.group_rows, initial=0)), strict=True):
        if bisect_left(numbers, start) < bisect_left(numbers, stop):
            stream.seek(span.start)
            chunks.append(stream.read_buffer(len(span)))
            places.append((chunks[-1].address, chunks[-1].size, start, stop))
    return chunks, np.array(places, np.int64)


def _listed_pages(settings: Integers, chunks: Integers, rows: RowNumbers, capacity: int) -> Integers:
    pages, fields = np.empty((capacity, kernels.PAGE_FIELDS), np.int64), np.empty(kernels.HEADER_FIELDS, np.int64)
    count = _checked(kernels.list_pages(settings, chunks, rows, fields, pages))
    return pages[:count] if count <= capacity else _listed_pages(settings, chunks, rows, count)


def _decompressed(chunks: Sequence[pa.Buffer], page: Sequence[int], codec: str) -> pa.Buffer:
    size = page[kernels.BYTES]
    content = chunks[page[kernels.CHUNK]].slice(page[kernels.OFFSET], page[kernels.STORED_BYTES])
    if page[kernels.IS_COMPRESSED] and size:
        content = pa.decompress(content, size, codec)
    if content.size < size:
        raise CascadeError(_UNREADABLE)
    is_short = size < kernels.MIN_PAGE_BYTES
    return pa.py_buffer(content.to_pybytes() + bytes(kernels.MIN_PAGE_BYTES)) if is_short else content


def _in_place(chunks: Sequence[pa.Buffer], page: Sequence[int]) -> pa.Buffer:
    chunk = chunks[page[kernels.CHUNK]]
    return chunk.slice(page[kernels.ADDRESS] - chunk.address, page[kernels.BYTES])


def _checked(result: int) -> int:
    if result == kernels.UNREADABLE:
        raise CascadeError(_UNREADABLE)
    return result


def _new_words(size: int) -> Integers:
    return pooled(size // 8 + 1, np.int64)


@cache
def _arrow_type(dtype: pl.DataType) -> pa.DataType:
    """Parquet stores narrow integers in 32 bits."""
    if isinstance(dtype, _NARROW):
        return pa.int32()
    return empty({"values": dtype}).to_arrow(compat_level=pl.CompatLevel.newest()).schema.types[0]
