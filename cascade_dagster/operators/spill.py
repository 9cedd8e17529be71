"""Holds rows within a limit: in memory while they fit, else on disk."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import polars as pl

from cascade_dagster.columns.frames import MIB, TEXT, Batches, Schema, Size, compacted, concat, serialized, slices
from cascade_dagster.connectors import filesystem
from cascade_dagster.operators.meters import Meter
from cascade_dagster.operators.tasks import Operator, Part, Task
from cascade_dagster.shuffle.blocks import Blocks, BlockWriter

_COLUMN_BYTES = 1024  # what a column takes however few its rows
_COALESCING_GROWTH = 8


@dataclass(frozen=True, eq=False)
class InMemory:
    """A `Part` whose rows are in one frame."""

    _frame: pl.DataFrame

    @property
    def frame(self) -> pl.DataFrame:
        """A handle of the caller's own. Two threads that use one can deadlock between its lock and the GIL."""
        return self._frame.clone()

    @property
    def size(self) -> Size:
        return Size.of(self.frame)

    @property
    def identity(self) -> int:
        """Only a table that the user passed in is part of a task, and the stage's digest covers its contents."""
        return self._frame.height

    def read(self, batch_bytes: int) -> Batches:
        return slices(self.frame, batch_bytes)

    def __reduce__(self) -> tuple[object, ...]:
        return _in_memory, (serialized(self.frame),)


def _in_memory(data: bytes) -> InMemory:
    return InMemory(pl.read_ipc_stream(data))


def unpinned(frame: pl.DataFrame, size: Size) -> pl.DataFrame:
    """Returns the batch, as a copy if it would keep much more alive: a few rows of text pin all their source."""
    texts = (column for column in frame if column.dtype in TEXT)
    pinned = sum(column.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size() for column in texts)
    is_wasteful = pinned > 2 * size.bytes + MIB / 16 or any(dtype.is_nested() for dtype in frame.dtypes)
    return compacted(frame) if is_wasteful else frame


def _retained(frame: pl.DataFrame, batch_bytes: int) -> tuple[pl.DataFrame, float]:
    """Returns the batch in the form in which to keep it, and the bytes that it takes to work on."""
    size = Size.of(frame)
    if size.bytes < batch_bytes / 4:
        frame = unpinned(frame, size)
    return frame, size.working + _COLUMN_BYTES * frame.width


def chunks(
    task: Task, batches: Batches, limit: float, weight: Callable[[pl.DataFrame], float] = lambda batch: 1
) -> Iterator[tuple[pl.DataFrame, bool]]:
    """Joins the batches into chunks of up to `limit` working bytes, and yields each with whether it is the last.

    A batch counts `weight` times its bytes.
    """
    pending: list[pl.DataFrame] = []
    total = 0.0

    def take() -> pl.DataFrame:
        chunk = pl.concat(pending, rechunk=False)
        pending.clear()
        return chunk

    for batch in batches:
        batch, cost = _retained(batch, task.batch_bytes)
        cost *= weight(batch)
        if pending and total + cost > limit:
            yield take(), False
            total = 0
        pending.append(batch)
        total += cost
    if pending:
        yield take(), True


def coalesced(task: Task, batches: Batches) -> Batches:
    """Joins small batches, since each costs later operators a fixed time. A limit above them should not wait long."""
    pending: list[pl.DataFrame] = []
    pending_bytes, max_batches = 0.0, 1
    for batch in batches:
        size = Size.of(batch)
        pending.append(unpinned(batch, size))
        pending_bytes += size.bytes
        if len(pending) == max_batches or pending_bytes > task.batch_bytes / 4:
            yield pl.concat(pending, rechunk=True)
            pending, pending_bytes, max_batches = [], 0, _COALESCING_GROWTH * max_batches
    if pending:
        yield pl.concat(pending, rechunk=True)


class Spool:
    """Collects rows to be read again: in memory up to `limit` working bytes, and past that all on disk."""

    def __init__(self, task: Task, operator: Operator, schema: Schema, limit: float) -> None:
        self._task, self._operator, self._schema, self._room = task, operator, schema, limit
        self._frames: list[pl.DataFrame] = []
        self._writer: BlockWriter | None = None

    def add(self, frame: pl.DataFrame) -> None:
        frame, cost = _retained(frame, self._task.batch_bytes)
        self._frames.append(frame)
        self._room -= cost
        if self._room < 0:
            self._writer = self._writer or self._task.block_writer(self._task.spill_folder)
            self._flush(self._writer)
            self._room = self._task.batch_bytes / 2

    def _flush(self, writer: BlockWriter) -> None:
        with spill_time(self._task.meter(self._operator)):
            writer.write(concat(self._frames, self._schema))
        self._frames.clear()

    def finish(self) -> Part:
        if self._writer is None:
            return InMemory(concat(self._frames, self._schema))
        self._flush(self._writer)
        return spilled(self._task, self._operator, self._writer)


@contextmanager
def spill_time(meter: Meter) -> Iterator[None]:
    """Counts the block's duration as a cost of spilling."""
    started = time.perf_counter()
    yield
    meter.spill_seconds += time.perf_counter() - started


@dataclass(frozen=True, eq=False)
class _SpilledBlocks(Blocks):
    """Blocks that count the time of reading them back as a cost of spilling."""

    meter: Meter = field(default_factory=Meter)

    def read(self, batch_bytes: int) -> Batches:
        batches = super().read(batch_bytes)
        while True:
            with spill_time(self.meter):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


def spilled(task: Task, operator: Operator, writer: BlockWriter) -> Blocks:
    """Finishes a spill file, counts it for the operator, and has it removed when the task ends."""
    meter = task.meter(operator)
    with spill_time(meter):
        blocks = writer.finish()
    meter.spill_rows += int(blocks.size.rows)
    meter.spill_bytes += int(blocks.size.bytes)
    meter.spill_files += len(blocks.paths)
    task.cleanup.callback(filesystem.remove, writer.path)
    return _SpilledBlocks(blocks.paths, blocks.index, blocks.header, blocks.ranges, meter)


def on_disk(task: Task, operator: Operator, batches: Iterable[pl.DataFrame]) -> Blocks:
    writer = task.block_writer(task.spill_folder)
    for batch in batches:
        with spill_time(task.meter(operator)):
            writer.write(batch)
    return spilled(task, operator, writer)


def spool(task: Task, operator: Operator, schema: Schema, batches: Iterable[pl.DataFrame], limit: float) -> Part:
    collected = Spool(task, operator, schema, limit)
    for batch in batches:
        collected.add(batch)
    return collected.finish()


def load(task: Task, part: Part, schema: Schema) -> pl.DataFrame:
    """Returns all the part's rows in one frame."""
    return part.frame if isinstance(part, InMemory) else concat(list(task.read(part)), schema)
