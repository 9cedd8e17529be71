"""Packed blocks, which kernels write and read for many partitions at once. Arrow's would each cost calls in Python.

A block is a run of words: `MARK`, the bytes of each of its streams, and then those streams, each padded. A column has
three. The first has a byte for each row that is 0 at a null, or is empty if there are none. The second has the values,
or for text their lengths. The third has the text.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import MIB, TEXT, Size, is_flat
from cascade_dagster.kernels import scatter
from cascade_dagster.kernels.columns import Lane, in_chunks
from cascade_dagster.kernels.memory import pooled
from cascade_dagster.kernels.native import Integers, RowNumbers

MARK = b"packed01"
"""An Arrow message starts otherwise."""

_VALIDITY, _VALUES, _TEXT = range(3)
_STREAMS_PER_COLUMN = 3
_WORD_BYTES = 8
_MAX_PADDING_WORDS = 1 + scatter.TEXT_SLACK_BYTES // _WORD_BYTES
_MAX_PACKED_BYTES = 1024 * MIB  # Cursors have 32 bits, and the offsets in views 31.
_MAX_ADDED_SHARE = 0.25
_NEGLIGIBLE_BYTES = MIB
_BOOKKEEPING_BYTES = 56
_MEMORY_HEADROOM = 1.05
_MAX_CHUNKS = 32  # More are joined first, since each costs a call.
_VIEW_TYPES = {pa.string(): pa.string_view(), pa.binary(): pa.binary_view()}


class Packed(NamedTuple):
    """Blocks in order of their targets. The arrays after the `content` have an element for each."""

    content: np.ndarray
    targets: Integers
    offsets: Integers
    lengths: Integers
    rows: Integers
    bytes: Integers
    """What its rows take in memory."""


def is_packed(block: pa.Buffer) -> bool:
    return memoryview(block)[: len(MARK)].tobytes() == MARK


def checksums(addresses: Integers, lengths: Integers) -> np.ndarray:
    results = np.empty(len(lengths), np.int64)
    scatter.compute_checksums(addresses, lengths, results)
    return results.view(np.uint64)


def can_pack(frame: pl.DataFrame, target_count: int) -> bool:
    """Returns whether the types can be packed, in not much more memory than the rows take.

    A flag takes a byte here, but only a bit in memory. Each stream of each block also has its own bookkeeping.
    """
    size = Size.of(frame)
    flags = sum((column.dtype == pl.Boolean) + column.has_nulls() for column in frame)
    streams = min(target_count, frame.height) * _STREAMS_PER_COLUMN * frame.width
    added_bytes = flags * size.rows + streams * _BOOKKEEPING_BYTES
    is_compact = added_bytes <= max(_MAX_ADDED_SHARE * size.bytes, _NEGLIGIBLE_BYTES)
    return is_compact and 0 < size.bytes <= _MAX_PACKED_BYTES and is_flat(frame.schema)


def pack(
    frame: pl.DataFrame, targets: RowNumbers, max_rows: Integers, max_bytes: int, memory: pa.ResizableBuffer
) -> Packed:
    """Each row goes to its target's blocks, in order. Those have at most the target's `max_rows`, and `max_bytes`.

    The content is put into the `memory`, whose pages then need not be faulted in again for the next frame.
    """
    lengths = {column.name: _lengths_of(column) for column in frame if column.dtype in TEXT}
    blocks, block_of_row = _cut_into_blocks(frame, list(lengths.values()), targets, max_rows, max_bytes)
    rows = blocks[:, scatter.ROWS]

    fixed_streams: dict[int, pl.Series] = {}
    sizes = np.zeros((len(blocks), _STREAMS_PER_COLUMN * frame.width), np.int64)
    for first, column in zip(range(0, sizes.shape[1], _STREAMS_PER_COLUMN), frame, strict=True):
        if column.has_nulls():
            fixed_streams[first + _VALIDITY] = column.is_not_null()
        fixed_streams[first + _VALUES] = pl.Series(lengths[column.name]) if column.name in lengths else column
        if column.name in lengths:
            text_bytes = np.zeros(len(blocks), np.int64)
            scatter.add_up_lengths(block_of_row, lengths[column.name], text_bytes)
            sizes[:, first + _TEXT] = text_bytes
    for stream, values in fixed_streams.items():
        sizes[:, stream] = rows * _as_array(values.clear()).type.byte_width

    order = np.argsort(blocks[:, scatter.TARGET], kind="stable")
    starts, ends = _stream_places(sizes)
    block_bytes, offsets = ends[:, -1], np.empty(len(blocks), np.int64)
    offsets[order] = np.cumsum(block_bytes[order]) - block_bytes[order]
    if memory.size < block_bytes.sum():
        memory.resize(0, shrink_to_fit=True)  # Otherwise the old content would be held and copied.
        memory.resize(int(_MEMORY_HEADROOM * block_bytes.sum()))
    words = np.frombuffer(memory, np.int64, block_bytes.sum() // _WORD_BYTES)
    _write_headers(sizes, offsets, ends, words)
    starts = starts + offsets[:, None]
    for stream, values in fixed_streams.items():
        _scatter_values(values, block_of_row, starts[:, stream], words)
    content = words.view(np.uint8)
    for name, text_lengths in lengths.items():
        cursors = starts[:, _STREAMS_PER_COLUMN * frame.get_column_index(name) + _TEXT].copy()
        for run, lane in in_chunks([frame.get_column(name)], [Lane(0)]):
            scatter.scatter_text(lane, text_lengths[run], block_of_row[run], cursors, content)
    fields = blocks[:, scatter.TARGET], offsets, block_bytes, rows, blocks[:, scatter.BYTES]
    return Packed(content, *(field[order] for field in fields))


def _lengths_of(texts: pl.Series) -> RowNumbers:
    lengths = texts.str.len_bytes() if texts.dtype == pl.String else texts.bin.size()
    return lengths.fill_null(0).to_numpy()


def _as_array(column: pl.Series) -> pa.Array:
    return (column.cast(pl.UInt8) if column.dtype == pl.Boolean else column).to_arrow()


def _scatter_values(column: pl.Series, block_of_row: RowNumbers, starts: Integers, words: Integers) -> None:
    width = _as_array(column.clear()).type.byte_width
    cursors, done = (starts // min(width, _WORD_BYTES)).astype(np.uint32), 0
    for chunk in column.get_chunks() if column.n_chunks() <= _MAX_CHUNKS else [column]:
        values = _as_array(chunk)
        if len(values):
            address = values.buffers()[1].address + values.offset * width
            scatter.scatter_values(address, width, block_of_row[done : done + len(values)], cursors, words)
        done += len(values)


def _cut_into_blocks(
    frame: pl.DataFrame, lengths: Sequence[RowNumbers], targets: RowNumbers, max_rows: Integers, max_bytes: int
) -> tuple[Integers, RowNumbers]:
    """Returns the fields of each block, and the block of each row."""
    text_bytes = pooled(frame.height if lengths else 0, np.int64)
    text_bytes.fill(0)
    for text_lengths in lengths:
        text_bytes += text_lengths
    all_text_bytes = int(text_bytes.sum())
    fixed_bytes = max(1, round((Size.of(frame).bytes - all_text_bytes) / frame.height))
    # Two blocks of a target that follow each other have more than `max_bytes`, unless the first has `max_rows`.
    full_blocks = 2 * (all_text_bytes + fixed_bytes * frame.height) // max_bytes + frame.height // int(max_rows.min())
    blocks = np.zeros((min(len(max_rows) + full_blocks + 1, frame.height), scatter.BLOCK_FIELDS), np.int64)
    open_blocks, block_of_row = np.full(len(max_rows), -1), pooled(frame.height, np.uint32)
    limits = fixed_bytes, max_bytes, max_rows
    count = scatter.fill_blocks(targets, text_bytes, *limits, open_blocks, blocks, block_of_row)
    return blocks[:count], block_of_row


def _stream_places(sizes: Integers) -> tuple[Integers, Integers]:
    """Returns where each stream starts in its block, and where its padding ends."""
    padded = (sizes + _WORD_BYTES - 1) // _WORD_BYTES * _WORD_BYTES
    padded[:, _TEXT::_STREAMS_PER_COLUMN] += scatter.TEXT_SLACK_BYTES * (padded[:, _TEXT::_STREAMS_PER_COLUMN] > 0)
    ends = _WORD_BYTES * (1 + sizes.shape[1]) + np.cumsum(padded, axis=1)
    return ends - padded, ends


def _write_headers(sizes: Integers, offsets: Integers, ends: Integers, words: Integers) -> None:
    """Writes all of the blocks but their streams. No stale memory may be left in the padding."""
    firsts = offsets[:, None] // _WORD_BYTES
    for distance in range(1, 1 + _MAX_PADDING_WORDS):
        words[firsts + ends // _WORD_BYTES - distance] = 0
    words[firsts] = int.from_bytes(MARK, "little")
    words[firsts + 1 + np.arange(sizes.shape[1])] = sizes


def unpack(blocks: Sequence[pa.Buffer], rows: Integers, schema: pa.Schema) -> pa.RecordBatch:
    """Joins blocks that have so many rows each. They must have passed their checksums. No two columns share memory."""
    addresses, stream_count = np.array([block.address for block in blocks]), _STREAMS_PER_COLUMN * len(schema)
    headers = _joined(addresses + len(MARK), np.full(len(blocks), _WORD_BYTES * stream_count))
    sizes = headers.view(np.int64).reshape(len(blocks), stream_count)
    starts, _ = _stream_places(sizes)
    starts, sizes = (starts + addresses[:, None]).T.copy(), sizes.T.copy()
    columns, row_count = [], int(rows.sum())
    for first, dtype in zip(range(0, stream_count, _STREAMS_PER_COLUMN), schema.types, strict=True):
        validity = None
        if sizes[first + _VALIDITY].any():
            flags = _joined(np.where(sizes[first + _VALIDITY], starts[first + _VALIDITY], 0), rows)
            validity = pa.py_buffer(np.packbits(flags, bitorder="little"))
        values = [_joined(starts[first + _VALUES], sizes[first + _VALUES])]
        if dtype in _VIEW_TYPES:
            text = _joined(starts[first + _TEXT], sizes[first + _TEXT], scatter.TEXT_SLACK_BYTES)
            views = pooled(2 * row_count, np.int64)
            has_long_text = scatter.list_views(values[0].view(np.uint32), text, views)
            values = [views, text] if has_long_text else [views]
        elif dtype == pa.bool_():
            values = [np.packbits(values[0], bitorder="little")]
        buffers = [validity, *map(pa.py_buffer, values)]
        columns.append(pa.Array.from_buffers(_VIEW_TYPES.get(dtype, dtype), row_count, buffers))
    return pa.record_batch(columns, schema.names)


def _joined(addresses: Integers, sizes: Integers, slack_bytes: int = 0) -> np.ndarray:
    content = pooled(int(sizes.sum()) + slack_bytes, np.uint8)
    scatter.concatenate(addresses, sizes, content)
    return content
