"""The format of shuffles, spills and cached key sets: a file of blocks, and an index of them.

A block is in Arrow's IPC format, unless it is of a large shuffle, and packed. The index is a NumPy array with a row for
each block. A task returns it, so nothing is ever found by listing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress, groupby, pairwise
from typing import Any, NamedTuple, cast

import mmh3
import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import (
    MIB,
    Batches,
    Size,
    is_flat,
    serialized,
    shares_of,
    slices,
    without_masked_values,
)
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.kernels.native import RowNumbers
from cascade_dagster.shuffle import packing
from cascade_dagster.user_code.digests import digest

_WRITE_BYTES = 2 * MIB  # the system caches, writes back and frees a file in pieces of the size that it was given
_WITH_32_BIT_OFFSETS = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}  # 4 bytes less for a value
_MAX_CONVERTED_BYTES = 256 * MIB  # at once; those types hold at most 2 GiB
_CHECK_BATCH_BYTES = 4 * MIB
_SMALL_COLUMN_SHARE = 0.4
INDEX = np.dtype(
    [
        ("file", "<u4"),
        ("partition", "<u4"),
        ("hot_key", "<u8"),  # the hash of the one key that the block holds, or 0
        ("offset", "<u8"),
        ("length", "<u8"),
        ("rows", "<u4"),
        ("bytes", "<u8"),
        ("checksum", "<u8"),
    ]
)


class Range(NamedTuple):
    """Bounds on a column of integers or times, in the units that it is stored in. They are infinite if all are null."""

    dtype: pl.DataType
    low: float
    high: float
    has_nulls: bool


Ranges = Mapping[str, Range]


def ranges_of(rows: pl.DataFrame) -> Ranges:
    ranges = {}
    for column in rows:
        if column.dtype.is_integer() or column.dtype.is_temporal():
            values: Any = column.to_physical()
            low, high = (values.min(), values.max()) if column.count() else (math.inf, -math.inf)
            ranges[column.name] = Range(column.dtype, low, high, column.has_nulls())
    return ranges


def united_ranges(parts: Sequence[Ranges]) -> Ranges:
    """Returns bounds that hold for the rows of all the parts."""
    united: dict[str, Range] = {}
    for ranges in parts:
        for name, new in ranges.items():
            old = united.get(name, new)
            united[name] = Range(
                new.dtype, min(old.low, new.low), max(old.high, new.high), old.has_nulls or new.has_nulls
            )
    return united


def _checksum(data: Any) -> int:
    return mmh3.mmh3_x64_128_utupledigest(data)[0]


def _checksums(blocks: Sequence[pa.Buffer]) -> np.ndarray[Any, Any]:
    are_packed = list(map(packing.is_packed, blocks))
    pairs = zip(blocks, are_packed, strict=True)
    found = np.array([0 if is_packed else _checksum(block) for block, is_packed in pairs], np.uint64)
    if places := [(block.address, block.size) for block in compress(blocks, are_packed)]:
        found[are_packed] = packing.checksums(*np.array(places).T.copy())
    return found


@dataclass(frozen=True, eq=False)
class Blocks:
    """Some blocks of some files, in order.

    With a `header`, which is their schema, blocks are bare record batches: small ones then cost little to read.
    Otherwise each is a whole stream, as Polars writes the types that pyarrow would change.
    """

    paths: tuple[str, ...] = ()
    index: np.ndarray[Any, Any] = field(default_factory=lambda: np.empty(0, INDEX))
    header: bytes = b""
    ranges: Ranges | None = None
    """None unless the writer recorded them."""

    @classmethod
    def joined(cls, parts: Sequence[Blocks]) -> Blocks:
        index = np.concatenate([cls().index, *(part.index for part in parts)])
        firsts = np.cumsum([0, *(len(part.paths) for part in parts)], dtype=np.uint32)[:-1]
        index["file"] += np.repeat(firsts, [len(part.index) for part in parts])
        (header,) = {part.header for part in parts if part.paths} or {b""}
        ranges = [part.ranges for part in parts if part.paths]
        known_ranges = None if None in ranges else united_ranges(list(filter(None, ranges)))
        return cls(tuple(path for part in parts for path in part.paths), index, header, known_ranges)

    def __getitem__(self, which: Any) -> Blocks:
        return replace(self, index=self.index[which])

    @property
    def size(self) -> Size:
        return Size(int(self.index["rows"].sum()), int(self.index["bytes"].sum()))

    @property
    def identity(self) -> str:
        """No two files of blocks ever have the same name, so equal identities mean equal rows."""
        return digest("\0".join(self.paths), self.index.tobytes())

    def may_overlap(self, columns: Sequence[str], other: Blocks, other_columns: Sequence[str]) -> bool:
        """Returns False only if their bounds show that no row has the same values as one of the other's."""
        if self.ranges is None or other.ranges is None:
            return True
        for column, other_column in zip(columns, other_columns, strict=True):
            ours, theirs = self.ranges.get(column), other.ranges.get(other_column)
            if ours is None or theirs is None or ours.dtype != theirs.dtype or (ours.has_nulls and theirs.has_nulls):
                continue
            if ours.high < theirs.low or theirs.high < ours.low:
                return False
        return True

    def file_ends(self) -> dict[str, int]:
        """Returns how long each of its files must be to hold its blocks."""
        ends = np.zeros(len(self.paths), np.uint64)
        np.maximum.at(ends, self.index["file"], self.index["offset"] + self.index["length"])
        return dict(sorted(zip(self.paths, ends.tolist(), strict=True)))

    def is_intact(self) -> bool:
        """Reads every block, and compares its checksum."""
        try:
            for _ in self.read(_CHECK_BATCH_BYTES):
                pass
        except CascadeError:
            return False
        return True

    def by_partition(self, count: int) -> list[Blocks]:
        ordered = self[np.argsort(self.index["partition"], kind="stable")]
        ends = np.searchsorted(ordered.index["partition"], np.arange(count + 1))
        return [ordered[ends[number] : ends[number + 1]] for number in range(count)]

    def divided(self, count: int) -> list[Blocks]:
        """Returns at most `count` runs of blocks with about equal rows, none of them empty."""
        shares = shares_of(self.index["rows"], count)
        return [self[shares == share] for share in dict.fromkeys(shares.tolist())]

    def read(self, batch_bytes: int) -> Batches:
        """Yields the rows, having checked each block's checksum. Small blocks are joined into one batch."""
        index = self.index
        if not len(index):
            return
        schema = pa.ipc.read_schema(pa.py_buffer(self.header)) if self.header else None
        batch_numbers = (np.cumsum(index["bytes"]) - index["bytes"]) // max(batch_bytes // 2, 1)
        for entries in np.split(index, np.flatnonzero(np.diff(batch_numbers)) + 1):
            if schema:
                frame = _as_frame(self._fetch(entries), entries["rows"].tolist(), schema)
            else:
                frame = pl.concat(pl.read_ipc_stream(block.to_pybytes()) for block in self._fetch(entries)).rechunk()
            if frame.height != entries["rows"].sum():
                raise _damaged(self.paths[entries["file"][0]], "rows are missing")
            yield frame

    def _fetch(self, entries: np.ndarray[Any, Any]) -> list[pa.Buffer]:
        """Returns the blocks' bytes. Neighbouring blocks are fetched in one read."""
        ends = entries["offset"] + entries["length"]
        apart = (entries["file"][1:] != entries["file"][:-1]) | (entries["offset"][1:] != ends[:-1])
        blocks = entries[["file", "offset", "length"]].tolist()
        runs = [blocks[start:stop] for start, stop in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(blocks)])]
        ranges = []
        for run in runs:
            file, start, _ = run[0]
            _, last_offset, last_length = run[-1]
            ranges.append((self.paths[file], start, last_offset + last_length - start))
        fetched, contents = filesystem.read_ranges(ranges), list[pa.Buffer]()
        for run, (path, start, total) in zip(runs, ranges, strict=True):
            try:
                data = next(fetched)
            except OSError as error:
                raise _damaged(path, str(error)) from None
            if len(data) < total:
                raise _damaged(path, "it is too short")
            contents += (data.slice(offset - start, length) for _, offset, length in run)
        damaged_files = entries["file"][_checksums(contents) != entries["checksum"]]
        if len(damaged_files):
            raise _damaged(self.paths[damaged_files[0]], "a checksum differs")
        return contents


def _as_frame(blocks: Iterable[pa.Buffer], row_counts: Sequence[int], schema: pa.Schema) -> pl.DataFrame:
    frames = []
    for are_packed, alike in groupby(zip(blocks, row_counts, strict=True), lambda pair: packing.is_packed(pair[0])):
        run, rows = zip(*alike, strict=True)
        if are_packed:
            frames.append(cast(pl.DataFrame, pl.from_arrow(packing.unpack(run, np.array(rows), schema))))
        else:
            frames.append(_with_separate_columns([pa.ipc.read_record_batch(block, schema) for block in run]))
    return frames[0] if len(frames) == 1 else pl.concat(frames, rechunk=True)


def _with_separate_columns(blocks: Sequence[pa.RecordBatch]) -> pl.DataFrame:
    """Returns the blocks' rows, such that an operator that holds only a key column does not keep the others alive.

    No size would count those. So small columns are copied out of their block's one buffer, and `from_arrow` imports
    each column by itself, whereas in `pl.DataFrame(batch)` they would share one owner.
    """
    if len(blocks) > 1:
        return cast(pl.DataFrame, pl.from_arrow(pa.concat_batches(blocks)))
    (block,) = blocks
    limit = block.nbytes * _SMALL_COLUMN_SHARE
    columns = [pa.concat_arrays([column]) if column.nbytes < limit else column for column in block.columns]
    return cast(pl.DataFrame, pl.from_arrow(pa.RecordBatch.from_arrays(columns, schema=block.schema)))


def _damaged(path: str, how: str) -> CascadeError:
    return CascadeError(f"the scratch file {path} is damaged or missing ({how}); no output has changed, so run again")


def _as_record_batch(frame: pl.DataFrame) -> pa.RecordBatch:
    """pyarrow cuts and writes converted rows at half Polars' cost."""
    (batch,) = without_masked_values(frame).to_arrow().to_batches()
    columns = [
        column.cast(_WITH_32_BIT_OFFSETS[column.type]) if column.type in _WITH_32_BIT_OFFSETS else column
        for column in batch.columns
    ]
    return pa.record_batch(columns, batch.column_names)


def _slice_sizer(frame: pl.DataFrame, batch: pa.RecordBatch | None, row_bytes: float) -> Callable[[int, int], float]:
    """Returns a function of a slice's start and length that gives its bytes. A record batch's offsets tell quickly."""
    if batch is None:
        return lambda start, rows: Size.of(frame.slice(start, rows)).bytes
    texts = [column for column in batch.columns if column.type in _WITH_32_BIT_OFFSETS.values()]
    offsets = [np.frombuffer(column.buffers()[1], np.int32)[column.offset :] for column in texts]

    def text_bytes(start: int, rows: int) -> int:
        return sum(column.item(start + rows) - column.item(start) for column in offsets)

    fixed_bytes = max(row_bytes - text_bytes(0, frame.height) / frame.height, 0)
    return lambda start, rows: rows * fixed_bytes + text_bytes(start, rows)


class Target(NamedTuple):
    """Where some rows of a shuffle go, and how many of them a block may have."""

    partition: int
    hot_key: int
    max_rows: int


class BlockWriter:
    """Appends blocks to one file, which is created with the first of them."""

    def __init__(self, path: str, block_bytes: int) -> None:
        self.path, self._block_bytes = path, block_bytes
        self._stream: pa.NativeFile | None = None
        self._entries: list[np.ndarray[Any, Any]] = []
        self._offset, self._header = 0, b""
        self._packing_memory = pa.allocate_buffer(0, resizable=True)

    def __enter__(self) -> BlockWriter:
        return self

    def __exit__(self, *details: object) -> None:
        if self._stream:
            self._stream.close()

    def write(self, frame: pl.DataFrame, partition: int = 0, hot_key: int = 0) -> None:
        for block in slices(frame, self._block_bytes):  # converted one by one, so that the frame is never held twice
            self.write_runs(block, [(partition, hot_key, block.height)])

    def write_runs(self, frame: pl.DataFrame, runs: Sequence[tuple[int, int, int]]) -> None:
        """Writes consecutive rows as blocks. A run is a partition, a hot key and a number of rows."""
        frame, whole = frame.rechunk(), Size.of(frame)
        if whole.bytes > _MAX_CONVERTED_BYTES and frame.height > 1:
            for (partition, hot_key, rows), stop in zip(runs, accumulate(run[2] for run in runs), strict=True):
                self.write(frame[stop - rows : stop], partition, hot_key)
            return
        batch = _as_record_batch(frame) if is_flat(frame.schema) else None
        stream = self._open_for(batch)
        size_of_slice = _slice_sizer(frame, batch, whole.width)
        entries, start, pending = [], 0, list(reversed(runs))
        while pending:
            partition, hot_key, rows = pending.pop()
            size = size_of_slice(start, rows)
            if size > 1.5 * self._block_bytes and rows > 1:
                pending += [(partition, hot_key, rows - rows // 2), (partition, hot_key, rows // 2)]
                continue
            data = serialized(frame.slice(start, rows)) if batch is None else batch.slice(start, rows).serialize()
            stream.write(data)
            entries.append((0, partition, hot_key, self._offset, len(data), rows, round(size), _checksum(data)))
            self._offset += len(data)
            start += rows
        self._entries.append(np.array(entries, INDEX))

    def write_packed(self, frame: pl.DataFrame, target_of_row: RowNumbers, targets: Sequence[Target]) -> None:
        """Writes rows in any order as the blocks of their targets. The frame must pass `packing.can_pack`."""
        partitions, hot_keys, max_rows = np.array(targets, np.uint64).T
        packed = packing.pack(frame, target_of_row, max_rows.astype(np.int64), self._block_bytes, self._packing_memory)
        entries = np.zeros(len(packed.targets), INDEX)
        entries["partition"], entries["hot_key"] = partitions[packed.targets], hot_keys[packed.targets]
        entries["offset"], entries["length"] = self._offset + packed.offsets, packed.lengths
        entries["rows"], entries["bytes"] = packed.rows, packed.bytes
        content, stream = packed.content.data, self._open_for(_as_record_batch(frame.head(1)))
        entries["checksum"] = packing.checksums(packed.content.ctypes.data + packed.offsets, packed.lengths)
        stream.write(content)
        self._offset += len(content)
        self._entries.append(entries)

    def _open_for(self, batch: pa.RecordBatch | None) -> pa.NativeFile:
        self._header = b"" if batch is None else batch.schema.serialize().to_pybytes()
        self._stream = self._stream or pa.BufferedOutputStream(filesystem.open_output(self.path), _WRITE_BYTES)
        return self._stream

    def finish(self) -> Blocks:
        if not self._stream:
            return Blocks()
        self._stream.close()
        self._stream = None  # with its buffer, since the task keeps the writer until it ends
        self._packing_memory.resize(0, shrink_to_fit=True)
        return Blocks((self.path,), np.concatenate(self._entries), self._header)
