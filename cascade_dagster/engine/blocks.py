"""The format of shuffles, spills and cached key sets: a file of Arrow IPC streams, and an index of them.

The index is a NumPy array with a row for each block. A task returns it, so nothing is ever found by listing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

import mmh3
import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Batches, Size, is_flat, serialized, slices
from cascade_dagster.storage import files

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
        ("is_flat", "?"),
    ]
)


def _checksum(data: Any) -> int:
    return mmh3.mmh3_x64_128_utupledigest(data)[0]


@dataclass(frozen=True, eq=False)
class Blocks:
    """Some blocks of some files, in order."""

    paths: tuple[str, ...] = ()
    index: np.ndarray[Any, Any] = field(default_factory=lambda: np.empty(0, INDEX))

    @classmethod
    def joined(cls, parts: Sequence[Blocks]) -> Blocks:
        index = np.concatenate([cls().index, *(part.index for part in parts)])
        firsts = np.cumsum([0, *(len(part.paths) for part in parts)], dtype=np.uint32)[:-1]
        index["file"] += np.repeat(firsts, [len(part.index) for part in parts])
        return cls(tuple(path for part in parts for path in part.paths), index)

    def __getitem__(self, which: Any) -> Blocks:
        return Blocks(self.paths, self.index[which])

    @property
    def size(self) -> Size:
        return Size(int(self.index["rows"].sum()), int(self.index["bytes"].sum()))

    def by_partition(self, count: int) -> list[Blocks]:
        ordered = self[np.argsort(self.index["partition"], kind="stable")]
        ends = np.searchsorted(ordered.index["partition"], np.arange(count + 1))
        return [ordered[ends[number] : ends[number + 1]] for number in range(count)]

    def divided(self, count: int) -> list[Blocks]:
        """At most `count` runs of blocks with about equal rows, none of them empty."""
        rows = self.index["rows"].astype(np.int64)
        shares = (np.cumsum(rows) - rows / 2) * count // max(rows.sum(), 1)
        return [self[shares == share] for share in np.unique(shares)]

    def read(self, batch_bytes: int) -> Batches:
        """Small blocks are joined into one batch."""
        index = self.index
        batches = (np.cumsum(index["bytes"]) - index["bytes"]) // max(batch_bytes // 2, 1)
        for entries in np.split(index, np.flatnonzero(np.diff(batches)) + 1) if len(index) else ():
            blocks = list(self._fetch(entries))
            if entries["is_flat"].all():
                frame = pl.DataFrame(pa.concat_tables(pa.ipc.open_stream(block).read_all() for block in blocks))
            else:
                frame = pl.concat(pl.read_ipc_stream(block.to_pybytes()) for block in blocks)
            if frame.height != entries["rows"].sum():
                raise _damaged(self.paths[entries["file"][0]], "rows are missing")
            yield frame.rechunk()

    def _fetch(self, entries: np.ndarray[Any, Any]) -> Iterator[pa.Buffer]:
        """Each file is opened once, and neighbouring blocks are fetched in one read."""
        ends = entries["offset"] + entries["length"]
        apart = (entries["file"][1:] != entries["file"][:-1]) | (entries["offset"][1:] != ends[:-1])
        blocks = entries[["file", "offset", "length", "checksum"]].tolist()
        runs = (blocks[start:stop] for start, stop in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(blocks)]))
        for file, own in groupby(runs, key=lambda run: run[0][0]):
            try:
                with files.open_input(self.paths[file]) as stream:
                    for run in own:
                        start, total = stream.seek(run[0][1]), run[-1][1] + run[-1][2] - run[0][1]
                        data = stream.read_buffer(total)
                        for _, offset, length, checksum in run:
                            if len(data) < total or _checksum(block := data.slice(offset - start, length)) != checksum:
                                raise _damaged(self.paths[file], "a checksum differs")
                            yield block
            except OSError as error:
                raise _damaged(self.paths[file], str(error)) from None


def _damaged(path: str, how: str) -> CascadeError:
    return CascadeError(f"the scratch file {path} is damaged or missing ({how}); no output has changed, so run again")


def _serialized_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


class BlockWriter:
    """Appends blocks to one file, which exists only once there is one."""

    def __init__(self, path: str, block_bytes: int) -> None:
        self.path, self._block_bytes = path, block_bytes
        self._stream: pa.NativeFile | None = None
        self._entries: list[np.ndarray[Any, Any]] = []
        self._offset = 0

    def __enter__(self) -> BlockWriter:
        return self

    def __exit__(self, *details: object) -> None:
        if self._stream:
            self._stream.close()

    def write(self, frame: pl.DataFrame) -> None:
        for block in slices(frame, self._block_bytes):
            self.write_runs(block.rechunk(), [(0, 0, block.height)])

    def write_runs(self, frame: pl.DataFrame, runs: Sequence[tuple[int, int, int]]) -> None:
        """Write consecutive rows as blocks: for each run its partition, its hot key and its number of rows."""
        # pyarrow cuts and writes a converted table at half Polars' cost.
        flat = is_flat(frame)
        table = frame.to_arrow() if flat else None
        # Arrow has an 8-byte offset for each text, where Polars has a 16-byte view.
        view_bytes = 8 * sum(dtype in (pl.String, pl.Binary) for dtype in frame.dtypes)
        framing = 0 if table is None else len(_serialized_table(table.slice(0, 0)))
        entries, start = [], 0
        pending = list(reversed(runs))
        while pending:
            partition, hot_key, rows = pending.pop()
            block: Any = (frame if table is None else table).slice(start, rows)
            data = serialized(block) if table is None else _serialized_table(block)
            size = Size.of(block).bytes if table is None else max(len(data) - framing, 0) + view_bytes * rows
            if size > 1.5 * self._block_bytes and rows > 1:
                pending += [(partition, hot_key, rows - rows // 2), (partition, hot_key, rows // 2)]
                continue
            self._stream = self._stream or files.open_output(self.path)
            self._stream.write(data)
            entries.append((0, partition, hot_key, self._offset, len(data), rows, size, _checksum(data), flat))
            self._offset += len(data)
            start += rows
        self._entries.append(np.array(entries, INDEX))

    def finish(self) -> Blocks:
        if not self._stream:
            return Blocks()
        self._stream.close()
        return Blocks((self.path,), np.concatenate(self._entries))
