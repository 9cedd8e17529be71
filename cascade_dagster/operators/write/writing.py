"""The last operator of each task: it writes blocks for a later stage, or an output's files."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, TEXT, Batches, Size, empty, has_objects, typical_width
from cascade_dagster.columns.keys import hash_keys
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.sinks import Summary, TaskWriter
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.spill import chunks
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.shuffle.blocks import Blocks, BlockWriter, ranges_of, united_ranges
from cascade_dagster.shuffle.routing import Router
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS
from cascade_dagster.user_code.objects.tokens import census

# A shuffle's buffer is as small as gives blocks of a useful size, since a small one is reordered sooner.
_MIN_SHUFFLE_BUFFER_BYTES, _MAX_SHUFFLE_BUFFER_BYTES = 32 * MIB, 96 * MIB
_USEFUL_BLOCK_BYTES = MIB // 2
_PACKING_FACTOR = 2.6
_MAX_FILE_BYTES = 96 * MIB
_HUGE_ROW_SHARE = 0.125  # of a batch
_HUGE_ROW_WEIGHT = 4
WRITER = Reservation(factor=3, most=_MAX_FILE_BYTES)


@node
class Writing(Operator):
    """Yields no rows. What it wrote is in the task's report."""

    runs_per_partition: ClassVar[bool] = False

    @property
    def is_repeatable(self) -> bool:
        """Each attempt writes files of its own."""
        return True


@node
class Drain(Writing):
    """Runs its input only for its traps."""

    def batches(self, task: Task) -> Batches:
        return (batch.clear() for batch in task.input(self))


@node
class WriteBlocks(Writing):
    """Stores rows in their order, in blocks of at most `block_rows`."""

    block_rows: int | None = None

    def batches(self, task: Task) -> Batches:
        path = task.new_path("arrows")
        writer, ranges = None, []
        for chunk, is_last in chunks(task, task.input(self), task.batch_bytes):
            if writer is None:
                # A small result goes to the bucket by way of the disk, where the next stage finds it without a request.
                first_path = task.run.local_copy_path(path) if is_last and task.run.is_only_scratch_local else path
                writer = task.cleanup.enter_context(BlockWriter(first_path, task.batch_bytes))
            ranges.append(ranges_of(chunk))
            for block in chunk.iter_slices(self.block_rows or chunk.height):
                writer.write(block)
        blocks = writer.finish() if writer else Blocks()
        if blocks.paths and blocks.paths != (path,):
            filesystem.write_bytes(path, filesystem.read_bytes(blocks.paths[0]))
            blocks = replace(blocks, paths=(path,))
        task.report.blocks = replace(blocks, ranges=united_ranges(ranges))
        task.meter(self).rows_out += int(task.report.blocks.size.rows)
        yield from ()


@node
class WriteShuffle(Writing):
    """The map side of a shuffle: it writes one file, with blocks for each partition."""

    router: Router
    uses_kernels: bool = field(default=False, metadata=DECIDES_NO_ROWS)

    def reservation(self, budget: Budget) -> Reservation:
        """Putting the rows in order copies all their columns, but of text only the views. Packing copies it all."""
        copied = typical_width({name: dtype for name, dtype in self.schema.items() if dtype not in TEXT})
        factor = max(2 + 1.5 * copied / typical_width(self.schema), _PACKING_FACTOR if self.uses_kernels else 0)
        return Reservation(factor=factor, most=self._max_buffer_bytes)

    @property
    def _max_buffer_bytes(self) -> int:
        return min(
            max(self.router.partitions * _USEFUL_BLOCK_BYTES, _MIN_SHUFFLE_BUFFER_BYTES), _MAX_SHUFFLE_BUFFER_BYTES
        )

    def _folder(self, task: Task) -> str:
        """On one machine a shuffle stays off the bucket, unless Python made its rows: a resumed run must find those."""
        is_cheap_to_repeat = not any(operator.calls_python for operator in self.tree())
        return task.run.scratch if task.run.is_only_scratch_local and is_cheap_to_repeat else task.run.results

    def batches(self, task: Task) -> Batches:
        writer, regroups, folder = None, False, self._folder(task)
        for chunk, is_last in chunks(task, task.input(self), min(task.memory_limit, self._max_buffer_bytes)):
            if writer is None:
                # Each chunk has a block of each partition, and on S3 each block would cost its reader a request.
                regroups = filesystem.is_remote(folder) and not is_last
                writer = task.block_writer(task.spill_folder if regroups else folder)
            routes = self.router.route(chunk)
            routes.write(chunk, writer, uses_kernels=self.uses_kernels)
            task.report.heavy |= routes.heavy
            del chunk, routes
        blocks = writer.finish() if writer else Blocks()
        task.report.blocks = _regrouped(task, blocks) if regroups else blocks
        task.meter(self).rows_out += int(task.report.blocks.size.rows)
        yield from ()


def _regrouped(task: Task, local: Blocks) -> Blocks:
    """Moves a map's blocks to the scratch storage, with each partition's rows together."""
    writer, ordered = task.block_writer(), local[np.lexsort((local.index["hot_key"], local.index["partition"]))]
    groups, starts = np.unique(ordered.index[["partition", "hot_key"]], return_index=True)
    for (partition, hot_key), start, stop in zip(groups.tolist(), starts, [*starts[1:], None], strict=True):
        for batch in task.read(ordered[start:stop]):
            writer.write(batch, partition, hot_key)
    filesystem.remove(local.paths[0])
    return writer.finish()


class WriterCall(NamedTuple):
    """The rows for one call of a sink's writer. If it `runs_alone`, no more are made until it has ended."""

    frames: Iterable[pl.DataFrame]
    runs_alone: bool


@node
class WriteOutput(Writing):
    """Hands chunks of rows to a sink's writer, which encodes them on other threads while the next are made.

    There are several `threads` if the task has the machine to itself.
    """

    threads: int
    writer: TaskWriter | None
    hashes_rows: bool
    allows_pickles: bool = False
    even_if_empty: bool = False

    def reservation(self, budget: Budget) -> Reservation:
        return WRITER

    def deciding_values(self) -> dict[str, Any]:
        return super().deciding_values() | {"writer": self.writer and self.writer.deciding_settings}

    def batches(self, task: Task) -> Batches:
        assert self.writer is not None
        write = partial(self.writer.write, summarize=partial(self._summary, task))
        if self.writer.is_serial:
            task.report.records = list(write(self._chunks(task, min(task.memory_limit, 2 * task.batch_bytes))))
            return
        limit = min(task.memory_limit, _MAX_FILE_BYTES) / self.threads
        self._write_on_threads(task, map(partial(self._as_call, task), self._chunks(task, limit)))
        yield from ()

    def _as_call(self, task: Task, rows: pl.DataFrame) -> WriterCall:
        return WriterCall([rows], _has_huge_rows(task, rows))

    def _write_on_threads(self, task: Task, calls: Iterable[WriterCall]) -> None:
        assert self.writer is not None
        write = partial(self.writer.write, summarize=partial(self._summary, task))
        written, pending = list[Any](), deque[Future[Sequence[Any]]]()
        with ThreadPoolExecutor(self.threads) as pool:
            for call in calls:
                if len(pending) == self.threads:
                    written += pending.popleft().result()
                pending.append(pool.submit(write, call.frames))
                if call.runs_alone:
                    wait(pending)
                del call
        task.report.records = [*written, *(record for future in pending for record in future.result())]

    def _chunks(self, task: Task, limit: float) -> Batches:
        meter = task.meter(self)
        for chunk, _ in chunks(task, task.input(self), limit, partial(weight_of, task)):
            meter.rows_out += chunk.height
            yield chunk
            del chunk
        if self.even_if_empty and not meter.rows_out:  # so that any reader finds the columns
            yield empty(self.schema)

    def _summary(self, task: Task, rows: pl.DataFrame) -> Summary:
        all_tokens = set()
        for name in (name for name, dtype in rows.schema.items() if has_objects(dtype)):
            tokens, unregistered = census(rows[name])
            if unregistered and not self.allows_pickles:
                raise CascadeError(
                    f"column {name!r} holds a {unregistered}, which has no token, and stored outputs hold no pickles; "
                    "register the class in a cd.TokenRegistry, or drop the column"
                )
            all_tokens |= tokens
        row_hash = int(hash_keys(rows, tuple(rows.columns), 0).to_numpy().sum()) if self.hashes_rows else None
        return Summary({token: task.run.token_meanings[token] for token in all_tokens}, row_hash)


def weight_of(task: Task, batch: pl.DataFrame) -> float:
    """Returns how many times its bytes a batch counts in a chunk that is to be written."""
    return _HUGE_ROW_WEIGHT if _has_huge_rows(task, batch) else 1


def _has_huge_rows(task: Task, rows: pl.DataFrame) -> bool:
    """Such rows are written in smaller chunks, one at a time, while nothing is read.

    Readers and encoders hold several copies of a value, and each thread's allocator keeps those for a while.
    """
    return Size.of(rows).width > task.batch_bytes * _HUGE_ROW_SHARE
