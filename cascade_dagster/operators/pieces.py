"""Splits rows that do not fit, on disk and again if need be, into whole groups or sorted ranges that do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, Size, compacted, slices
from cascade_dagster.columns.keys import Keys, Order, columns_of, sort
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden, shown
from cascade_dagster.connectors import filesystem
from cascade_dagster.operators.spill import chunks, load, spill_time, spilled
from cascade_dagster.operators.tasks import Operator, Part, Task
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.shuffle.routing import AroundPivots, ByRange, Router

NAMED_FROM_ROWS = 10_000
"""A key with fewer rows may identify someone, so no message names it."""

_MAX_FAN_OUT = 128
_SAMPLE_ROWS = 4096


def _split(task: Task, operator: Operator, part: Part, router: Router, count: int) -> list[Blocks]:
    writer = task.block_writer(task.spill_folder)
    for chunk, _ in chunks(task, task.read(part), task.memory_limit):
        with spill_time(task.meter(operator)):
            router.route(chunk).write(chunk, writer)
    return spilled(task, operator, writer).by_partition(count)


def _fan_out(working: float, memory_limit: int) -> int:
    return min(_MAX_FAN_OUT, math.ceil(1.5 * working / memory_limit))


@dataclass(frozen=True)
class Piece:
    """Some whole groups, with a part for each input. With a `key`, it is just that group, which may not fit."""

    parts: Sequence[Part]
    key: pl.DataFrame | None = None

    def too_large(self, task: Task, what: str) -> CascadeError:
        size = sum((part.size for part in self.parts), Size())
        group = describe_key(self.key, size.rows, task.run.show_keys)
        return CascadeError(
            f"{what} needs {group} in memory at once: {size.rows:,.0f} rows, which take {size.working / MIB:,.1f} MiB "
            f"to work on. Its share of the budget holds {task.memory_limit / MIB:,.1f} MiB; "
            "raise memory, or use a buffer, or "
            "the aggregators and windows that the manual lists for groups of any size"
        )


def describe_key(key: pl.DataFrame | None, rows: float, show_keys: bool) -> str:
    """Describes a group for a message, by its key's value only where that may be shown."""
    if key is None or not key.width:
        return "the whole input"
    if show_keys and rows >= NAMED_FROM_ROWS:
        return f"the key {key_text(key)}"
    return f"one key of {list(map(shown, key.columns))}"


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
    """Partitions the inputs by their keys, recursively, as a grace hash join does.

    It stops when the inputs whose indexes `held` returns fit in memory together, or have only one key left. Each round
    gives its commonest key a piece of its own, so it ends even when no hash could divide the rows.
    """
    sides = held(parts)
    working = sum(parts[side].size.working for side in sides)
    if not keys[0]:
        yield Piece(parts, pl.DataFrame() if working > task.memory_limit else None)
        return
    if working > task.memory_limit:
        largest = max(sides, key=lambda side: parts[side].size.working)
        first = next(task.read(parts[largest])).select(keys[largest])
        pivots = first.group_by(keys[largest]).len(hidden("rows")).top_k(1, by=hidden("rows")).drop(hidden("rows"))
    else:
        pivots = large_groups(task, [parts[side] for side in sides], [keys[side] for side in sides])
        if pivots.is_empty():
            yield Piece(parts)
            return
    pivots = compacted(pivots.rename(dict(zip(pivots.columns, keys[0], strict=True))))
    fan_out = _fan_out(working, task.memory_limit)
    partitioned = [
        _split(task, operator, part, AroundPivots(part_keys, pivots, fan_out, depth), pivots.height + fan_out)
        for part, part_keys in zip(parts, keys, strict=True)
    ]
    for number, piece in enumerate(zip(*partitioned, strict=True)):
        if number < pivots.height:
            yield Piece(piece, pivots.slice(number, 1))
        elif any(part.size.rows for part in piece):
            yield from pieces(task, operator, piece, keys, held, depth + 1)
    for partitions in partitioned:
        for path in partitions[0].paths:  # All of an input's partitions are in the same file.
            filesystem.remove(path)


def is_past_threshold(task: Task, size: Size) -> bool:
    return size.rows > (task.run.spill_rows or math.inf) or size.bytes > (task.run.spill_bytes or math.inf)


def large_groups(task: Task, parts: Sequence[Part], keys: Sequence[Keys]) -> pl.DataFrame:
    """Returns the keys whose groups are past the user's `spill_threshold`, under the first input's names."""
    large_keys = []
    for part, part_keys in zip(parts, keys, strict=True):
        if part_keys and is_past_threshold(task, part.size):
            max_rows = task.run.spill_rows or (task.run.spill_bytes or 0) / part.size.width
            rows = pl.concat(batch.select(part_keys) for batch in task.read(part))
            large = rows.group_by(part_keys).len(hidden("rows")).filter(pl.col(hidden("rows")) > max_rows)
            renamed = (pl.col(name).alias(alias) for name, alias in zip(part_keys, keys[0], strict=True))
            large_keys.append(large.select(renamed))
    return pl.concat(large_keys).unique() if large_keys else pl.DataFrame()


def in_order(task: Task, operator: Operator, part: Part, schema: Schema, order: Order) -> Batches:
    """Sorts rows of any size, by splitting them into ranges that fit."""
    size = part.size
    if size.working <= task.memory_limit or size.rows <= 1:
        yield from slices(sort(load(task, part, schema), order), task.batch_bytes)
        return
    step = max(1, int(size.rows // _SAMPLE_ROWS), int(8 * size.bytes // task.memory_limit))
    sample = pl.concat(compacted(batch.select(columns_of(order)).gather_every(step)) for batch in task.read(part))
    router = ByRange.from_sample(order, sample, max(2, _fan_out(size.working, task.memory_limit)))
    ranges = _split(task, operator, part, router, router.partitions)
    for number, rows in enumerate(ranges):
        is_one_value = number % 2 == 1  # These rows all equal a bound, so they are in order.
        yield from task.read(rows) if is_one_value else in_order(task, operator, rows, schema, order)
    for path in ranges[0].paths:
        filesystem.remove(path)
