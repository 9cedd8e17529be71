"""The format of shuffles, spills and cached key sets: a file of Arrow IPC streams, and an index of them.

The index is a NumPy array with a row for each block. A task returns it, so nothing is ever found by listing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import mmh3
import numpy as np
import polars as pl
import pyarrow as pa

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Batches, Size, slices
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
        pending, size = [], 0
        for frame, block_bytes in self._frames(batch_bytes):
            pending.append(frame)
            if (size := size + block_bytes) >= batch_bytes / 2:
                yield pl.concat(pending, rechunk=len(pending) > 1)
                pending, size = [], 0
        if pending:
            yield pl.concat(pending, rechunk=len(pending) > 1)

    def _frames(self, batch_bytes: int) -> Iterator[tuple[pl.DataFrame, int]]:
        """Neighbouring blocks are fetched in one read."""
        index = self.index
        apart = (index["file"][1:] != index["file"][:-1]) | (
            index["offset"][1:] != (index["offset"] + index["length"])[:-1]
        )
        apart |= np.diff(np.cumsum(index["length"]) // batch_bytes) > 0
        for run in np.split(index, np.flatnonzero(apart) + 1) if len(index) else ():
            path, start = self.paths[run["file"][0]], int(run["offset"][0])
            try:
                data = memoryview(files.read_range(path, start, int(run["length"].sum())))
            except OSError as error:
                raise _damaged(path, str(error)) from None
            for _, _, _, offset, length, rows, block_bytes, checksum in run.tolist():
                block = data[offset - start : offset - start + length]
                if _checksum(block) != checksum or (frame := pl.read_ipc_stream(block.tobytes())).height != rows:
                    raise _damaged(path, "a checksum differs")
                yield frame, block_bytes


def _damaged(path: str, how: str) -> CascadeError:
    return CascadeError(f"the scratch file {path} is damaged or missing ({how}); no output has changed, so run again")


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
            self.write_runs(block, [(0, 0, block.height)])

    def write_runs(self, frame: pl.DataFrame, runs: Sequence[tuple[int, int, int]]) -> None:
        """Write consecutive rows as blocks: for each run its partition, its hot key and its number of rows."""
        entries, start = [], 0
        for partition, hot_key, rows in runs:
            for block in slices(frame.slice(start, rows), self._block_bytes):
                data = block.write_ipc_stream(None).getbuffer()
                self._stream = self._stream or files.open_output(self.path)
                self._stream.write(data)
                size = Size.of(block).bytes
                entries.append((0, partition, hot_key, self._offset, len(data), block.height, size, _checksum(data)))
                self._offset += len(data)
            start += rows
        self._entries.append(np.array(entries, INDEX))

    def finish(self) -> Blocks:
        if not self._stream:
            return Blocks()
        self._stream.close()
        return Blocks((self.path,), np.concatenate(self._entries))
