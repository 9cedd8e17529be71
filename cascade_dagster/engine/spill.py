"""Holding rows within a limit: in memory while they fit, else on disk, split again until the pieces do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from cascade_dagster.engine.blocks import Blocks, BlockWriter
from cascade_dagster.engine.routing import AroundPivots, ByRange, Router
from cascade_dagster.engine.tasks import Operator, Part, Task
from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, TEXT, Batches, Schema, Size, compacted, concat, hidden, serialized, slices
from cascade_dagster.plan.keys import Keys, Order, columns_of, sort
from cascade_dagster.storage import files

NAMED_FROM_ROWS = 10_000
_COLUMN_BYTES = 1024  # what a column takes however few its rows
_MOST_WAYS = 128
_SAMPLE_ROWS = 4096


@dataclass(frozen=True, eq=False)
class InMemory:
    _frame: pl.DataFrame

    @property
    def frame(self) -> pl.DataFrame:
        """A handle of the caller's own. Two threads that use one can deadlock between its lock and the GIL."""
        return self._frame.clone()

    @property
    def size(self) -> Size:
        return Size.of(self.frame)

    def read(self, batch_bytes: int) -> Batches:
        return slices(self.frame, batch_bytes)

    def __reduce__(self) -> tuple[object, ...]:
        return _in_memory, (serialized(self.frame),)


def _in_memory(data: bytes) -> InMemory:
    return InMemory(pl.read_ipc_stream(data))


def _retained(frame: pl.DataFrame, batch_bytes: int) -> tuple[pl.DataFrame, float]:
    """The batch in a form worth keeping, and its working bytes. A few rows of text can pin all that they came from."""
    size = Size.of(frame)
    if size.bytes < batch_bytes / 4:
        texts = (column for column in frame if column.dtype in TEXT)
        pinned = sum(column.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size() for column in texts)
        if pinned > 2 * size.bytes + MIB / 16 or any(dtype.is_nested() for dtype in frame.dtypes):
            frame = compacted(frame)
    return frame, size.working + _COLUMN_BYTES * frame.width


def chunks(task: Task, batches: Batches, limit: float) -> Iterator[tuple[pl.DataFrame, bool]]:
    """The batches joined into chunks of up to `limit` working bytes, each with whether it is the last."""
    pending: list[pl.DataFrame] = []
    total = 0.0

    def take() -> pl.DataFrame:
        chunk = pl.concat(pending, rechunk=False)
        pending.clear()
        return chunk

    for batch in batches:
        batch, cost = _retained(batch, task.batch_bytes)
        if pending and total + cost > limit:
            yield take(), False
            total = 0
        pending.append(batch)
        total += cost
    if pending:
        yield take(), True


class Spool:
    """Collects rows to be read again."""

    def __init__(self, task: Task, operator: Operator, schema: Schema, limit: float) -> None:
        self._task, self._operator, self._schema, self._room = task, operator, schema, limit
        self._frames: list[pl.DataFrame] = []
        self._writer: BlockWriter | None = None

    def add(self, frame: pl.DataFrame) -> None:
        frame, cost = _retained(frame, self._task.batch_bytes)
        self._frames.append(frame)
        self._room -= cost
        if self._room < 0:
            self._writer = self._writer or self._task.block_writer(self._task.own_disk)
            self._flush(self._writer)
            self._room = self._task.batch_bytes / 2

    def _flush(self, writer: BlockWriter) -> None:
        writer.write(concat(self._frames, self._schema))
        self._frames.clear()

    def finish(self) -> Part:
        if self._writer is None:
            return InMemory(concat(self._frames, self._schema))
        self._flush(self._writer)
        return _spilled(self._task, self._operator, self._writer)


def _spilled(task: Task, operator: Operator, writer: BlockWriter) -> Blocks:
    blocks, meter = writer.finish(), task.meter(operator)
    meter.spill_rows += int(blocks.size.rows)
    meter.spill_bytes += int(blocks.size.bytes)
    meter.spill_files += len(blocks.paths)
    task.cleanup.callback(files.remove, writer.path)
    return blocks


def spool(task: Task, operator: Operator, schema: Schema, batches: Iterable[pl.DataFrame], limit: float) -> Part:
    collected = Spool(task, operator, schema, limit)
    for batch in batches:
        collected.add(batch)
    return collected.finish()


def load(task: Task, part: Part, schema: Schema) -> pl.DataFrame:
    return part.frame if isinstance(part, InMemory) else concat(list(task.read(part)), schema)


def _split(task: Task, operator: Operator, part: Part, router: Router, count: int) -> list[Blocks]:
    writer = task.block_writer(task.own_disk)
    for chunk, _ in chunks(task, task.read(part), task.hold):
        router.route(chunk).write(chunk, writer)
    return _spilled(task, operator, writer).by_partition(count)


def _ways(working: float, hold: int) -> int:
    return min(_MOST_WAYS, math.ceil(1.5 * working / hold))


@dataclass(frozen=True)
class Piece:
    """Whole groups, with a part for each input. With a `key`, it is that one group, and may not fit in memory."""

    parts: Sequence[Part]
    key: pl.DataFrame | None = None

    def too_large(self, task: Task, what: str) -> CascadeError:
        size = sum((part.size for part in self.parts), Size())
        group = describe_key(self.key, size.rows, task.run.show_keys)
        return CascadeError(
            f"{what} needs {group} in memory at once ({size}), and its share of the budget holds "
            f"{task.hold / MIB:,.0f} MiB; raise memory, or use cd's other aggregators or a buffer, which take any size"
        )


def describe_key(key: pl.DataFrame | None, rows: float, show_keys: bool) -> str:
    """A key with few rows may identify someone, so it is never named."""
    if key is None or not key.width:
        return "the whole input"
    return f"the key {key_text(key)}" if show_keys and rows >= NAMED_FROM_ROWS else f"one key of {key.columns}"


def key_text(key: pl.DataFrame) -> str:
    text = ", ".join("null" if value is None else str(value) for value in key.row(0))
    return text if len(text) <= 200 else f"{text[:200]}..."


def pieces(
    task: Task,
    operator: Operator,
    parts: Sequence[Part],
    keys: Sequence[Keys],
    held: Callable[[Sequence[Part]], Sequence[int]] = lambda parts: range(len(parts)),
    depth: int = 1,
) -> Iterator[Piece]:
    """Splits inputs alike, until those that are `held` fit in memory together or have only one key left.

    Each round takes its commonest key out, so it ends even when no hash could divide the rows.
    """
    sides = held(parts)
    working = sum(parts[side].size.working for side in sides)
    if not keys[0]:
        yield Piece(parts, pl.DataFrame() if working > task.hold else None)
        return
    if working > task.hold:
        largest = max(sides, key=lambda side: parts[side].size.working)
        first = next(task.read(parts[largest])).select(keys[largest])
        pivots = first.group_by(keys[largest]).len(hidden("rows")).top_k(1, by=hidden("rows")).drop(hidden("rows"))
    elif (pivots := large_groups(task, [parts[side] for side in sides], [keys[side] for side in sides])).is_empty():
        yield Piece(parts)
        return
    pivots, ways = compacted(pivots.rename(dict(zip(pivots.columns, keys[0], strict=True)))), _ways(working, task.hold)
    count = pivots.height + ways
    split = [
        _split(task, operator, part, AroundPivots(own, pivots, ways, depth), count)
        for part, own in zip(parts, keys, strict=True)
    ]
    for number, piece in enumerate(zip(*split, strict=True)):
        if number < pivots.height:
            yield Piece(piece, pivots.slice(number, 1))
        elif any(part.size.rows for part in piece):
            yield from pieces(task, operator, piece, keys, held, depth + 1)
    for path in (path for part in split for path in part[0].paths):
        files.remove(path)


def is_past_threshold(task: Task, size: Size) -> bool:
    return size.rows > (task.run.spill_rows or math.inf) or size.bytes > (task.run.spill_bytes or math.inf)


def large_groups(task: Task, parts: Sequence[Part], keys: Sequence[Keys]) -> pl.DataFrame:
    """The keys whose groups are past the user's `spill_threshold`."""
    found = []
    for part, own in zip(parts, keys, strict=True):
        if own and is_past_threshold(task, part.size):
            most = task.run.spill_rows or (task.run.spill_bytes or 0) / part.size.width
            rows = pl.concat(batch.select(own) for batch in task.read(part))
            large = rows.group_by(own).len(hidden("rows")).filter(pl.col(hidden("rows")) > most)
            found.append(large.select(pl.col(name).alias(alias) for name, alias in zip(own, keys[0], strict=True)))
    return pl.concat(found).unique() if found else pl.DataFrame()


def in_order(task: Task, operator: Operator, part: Part, schema: Schema, order: Order) -> Batches:
    """Sorts rows of any size, by splitting them into ranges that fit."""
    size = part.size
    if size.working <= task.hold or size.rows <= 1:
        yield from slices(sort(load(task, part, schema), order), task.batch_bytes)
        return
    step = max(1, int(size.rows // _SAMPLE_ROWS), int(8 * size.bytes // task.hold))
    sample = pl.concat(compacted(batch.select(columns_of(order)).gather_every(step)) for batch in task.read(part))
    router = ByRange.from_sample(order, sample, max(2, _ways(size.working, task.hold)))
    ranges = _split(task, operator, part, router, router.partitions)
    for number, rows in enumerate(ranges):
        yield from task.read(rows) if number % 2 else in_order(task, operator, rows, schema, order)
    for path in ranges[0].paths:
        files.remove(path)
