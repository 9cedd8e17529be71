"""Where a task's rows come from: files, tables, blocks, or other tasks' pipelines."""

from __future__ import annotations

import math
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, ClassVar

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Size, has_objects
from cascade_dagster.columns.keys import Keys, with_keys
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files.file_splits import fetched_ahead, joined_splits, with_pushdown
from cascade_dagster.connectors.formats.base import Reject
from cascade_dagster.connectors.formats.parquet.row_filters import RowFilter
from cascade_dagster.connectors.formats.parquet.splits import Pushdown
from cascade_dagster.connectors.formats.parquet.text_codes import CODE_TYPE, TextCodes
from cascade_dagster.connectors.sources import Split
from cascade_dagster.kernels import native
from cascade_dagster.logical.nodes import Trap, node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.spill import coalesced, spool
from cascade_dagster.operators.tasks import Operator, Part, StoppedError, Task, substituted
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS, digest
from cascade_dagster.user_code.objects.tokens import census

_MAX_HEAD_BYTES = 4 * MIB
_MAX_SHARE_FOR_JOINED_SPLITS = 0.4
_MAX_HEAD_ROWS = 16_384
_MAX_SMALL_SPLIT_BYTES = 1 << 16
_MIN_SPLITS_SCANNED_TOGETHER = 16
_BYTES_PER_SCANNED_FILE = 4096  # Polars holds each file's footer.


@dataclass(frozen=True, eq=False)
class KeyFiltered:
    """The rows of some blocks whose key is, or is not, among a few."""

    blocks: Blocks
    keys: Keys
    among: pl.DataFrame
    present: bool

    @property
    def size(self) -> Size:
        """An upper bound, except for the rows of a hot key that strayed into ordinary blocks, which are very few."""
        return Size() if self.present else self.blocks.size

    @property
    def identity(self) -> object:
        return self.blocks.identity, self.keys, self.among, self.present

    def read(self, batch_bytes: int) -> Batches:
        return (
            with_keys(batch, self.keys, self.among, present=self.present) for batch in self.blocks.read(batch_bytes)
        )


@node
class Read(Operator):
    """Reads its `parts` in order. For a sample, it reads `only_heads`: the first batch of each.

    `first_row` is the number of its first row in the source table, for errors. Its rows count as read from the
    `shuffle` of that number, and also as copied if it `is_replica`, which means that another task reads them too.
    """

    parts: tuple[Part, ...] = ()
    first_row: int | None = None
    shuffle: int | None = None
    is_replica: bool = False
    only_heads: bool = False
    is_source: bool = False

    keeps_rows = True

    @cached_property
    def size(self) -> Size:
        sizes = [part.size for part in self.parts]
        return Size(sum(size.rows for size in sizes), sum(size.bytes for size in sizes))

    @property
    def is_repeatable(self) -> bool:
        return True

    def deciding_values(self) -> dict[str, Any]:
        """Blocks are named by their files, so a task is never paired with another run's version of its input."""
        return super().deciding_values() | {"parts": self._identity_of_parts()}

    def _identity_of_parts(self) -> object:
        return [part.identity for part in self.parts]

    def batches(self, task: Task) -> Batches:
        task.reading.append((0, "the stage's input", self.first_row))
        self.count(task, 0)
        for part in self.parts if self.only_heads else _fetched_together(self.parts):
            for batch in self._batches_of(task, task.with_local_copies(part).read):
                self.count(task, batch.height)
                yield batch

    def _batches_of(self, task: Task, read: Callable[[int], Batches]) -> Batches:
        if self.only_heads:
            return islice(read(min(task.batch_bytes, _MAX_HEAD_BYTES)), 1)
        return read(task.batch_bytes)

    def count(self, task: Task, rows: int) -> None:
        if self.shuffle is not None:
            task.report.shuffle_rows_read[self.shuffle] += rows
            task.report.shuffle_rows_copied[self.shuffle] += rows if self.is_replica else 0


def _fetched_together(parts: Sequence[Part]) -> Sequence[Part]:
    """Joins blocks that lie in an object store, so that the requests for small ones do not wait for each other."""
    blocks = [part for part in parts if isinstance(part, Blocks) and any(map(filesystem.is_remote, part.paths))]
    can_join = len(blocks) == len(parts) and len({part.header for part in blocks}) == 1
    return [Blocks.joined(blocks)] if can_join else parts


def first_read(pipeline: Operator) -> Read:
    return next(operator for operator in pipeline.tree() if isinstance(operator, Read))


def with_parts(pipeline: Operator, parts: Sequence[Part], **changes: Any) -> Operator:
    """Returns the pipeline with these parts in place of those of its first `Read`."""
    read = first_read(pipeline)
    changed = replace(read, parts=tuple(parts), **changes)
    return substituted(pipeline, lambda operator: changed if operator is read else None)


@node
class ReadFiles(Read):
    """Reads splits of a source. Unless it `may_hold_pickles`, it refuses objects that have no recorded token."""

    parts: tuple[Split, ...] = ()
    trap: Trap | None
    may_hold_pickles: bool
    uses_kernels: bool = field(default=False, metadata=DECIDES_NO_ROWS)
    filters: tuple[RowFilter, ...] = field(default=(), metadata=DECIDES_NO_ROWS)
    """Later operators add these while the task runs."""
    text_codes: Mapping[str, TextCodes] = field(default_factory=dict, metadata=DECIDES_NO_ROWS)
    """A later operator may likewise ask for some columns of text as codes."""

    @property
    def is_repeatable(self) -> bool:
        return self.trap is None

    def _identity_of_parts(self) -> object:
        """There may be very many, and one text is far quicker to describe than a list."""
        return digest(repr([part.identity for part in self.parts]))

    def batches(self, task: Task) -> Batches:
        batches = self._batches(task)
        while True:
            run = self._coded_until_full(batches) if self.text_codes else batches
            yield from coalesced(task, run) if self.filters else run
            # Later operators have now asked for more rows, so they hold no codes that clearing would orphan.
            full = [codes for codes in self.text_codes.values() if codes.is_full]
            if not full:
                return
            for codes in full:
                codes.clear()

    def _coded_until_full(self, batches: Batches) -> Batches:
        for batch in batches:
            as_text = [batch.get_column(name) for name in self.text_codes if batch.schema[name] != CODE_TYPE]
            coded = [self.text_codes[column.name].of_texts(column) for column in as_text]
            yield batch.with_columns(coded) if coded else batch
            if any(codes.is_full for codes in self.text_codes.values()):
                return

    def _batches(self, task: Task) -> Batches:
        reject = partial(task.trap, self, self.trap) if self.trap else None
        objects = [] if self.may_hold_pickles else [name for name, dtype in self.schema.items() if has_objects(dtype)]
        rows = 0
        runs = [self.parts] if objects or self.only_heads else _runs_of_small_splits(self.parts, task.batch_bytes)
        for run in runs:
            if not (objects or self.only_heads) and (together := _scanned_together(run)) is not None:
                for part in run:
                    task.reading.append((rows, part.name, part.first_row))
                    rows += int(part.size.rows)
                yield together
                continue
            splits = fetched_ahead(run, task.batch_bytes)
            # Each split costs a fixed time. Where filters drop most rows, a larger one takes no more memory.
            for part in joined_splits(splits, task.batch_bytes, self._drops_most_rows) if self.filters else splits:
                task.reading.append((rows, part.name, part.first_row))
                for batch in self._head(task, part, reject) if self.only_heads else self._read(task, part, reject):
                    _check_tokens(batch, objects, part)
                    rows += batch.height
                    yield batch

    def _read(self, task: Task, part: Split, reject: Reject | None) -> Batches:
        """The rows that its filters drop count as read."""
        dropped_before = self._dropped_rows
        pushdown = Pushdown(self.uses_kernels, self.filters, self.text_codes)
        yield from with_pushdown(part, pushdown).read(task.batch_bytes, reject)
        task.meter(self).rows_out += self._dropped_rows - dropped_before
        task.heartbeat.rows_read += self._dropped_rows - dropped_before

    def _drops_most_rows(self) -> bool:
        return math.prod(row_filter.passed_share for row_filter in self.filters) < _MAX_SHARE_FOR_JOINED_SPLITS

    @property
    def _dropped_rows(self) -> int:
        return sum(row_filter.dropped_rows for row_filter in self.filters)

    def _head(self, task: Task, part: Split, reject: Reject | None) -> list[pl.DataFrame]:
        rows = min(_MAX_HEAD_ROWS, 1 + int(task.batch_bytes / max(part.size.width, 1)))
        uses_kernels = self.uses_kernels and native.is_any_loaded()  # The plan that follows may need none.
        read = partial(with_pushdown(part, Pushdown(uses_kernels, max_rows=rows)).read, reject=reject)
        if not part.can_scan:
            return list(self._batches_of(task, read))
        # No memory is reserved for it, so it stays for later samples only while it is among the smallest.
        key, size = (self.tag, part.identity), rows * part.size.width
        head, _ = task.state.load(key, lambda: [batch.head(rows) for batch in self._batches_of(task, read)], size)
        return [batch.clone() for batch in head]


def _check_tokens(batch: pl.DataFrame, objects: Sequence[str], part: Split) -> None:
    for name in objects:
        tokens, unregistered = census(batch[name])
        if unregistered is not None or not tokens <= part.tokens:
            raise CascadeError(f"{part.name} holds objects without a recorded token in {name!r}")


def _is_small(split: Split) -> bool:
    return split.size.bytes <= _MAX_SMALL_SPLIT_BYTES and split.can_scan


def _runs_of_small_splits(splits: Sequence[Split], batch_bytes: int) -> Iterator[Sequence[Split]]:
    """Cuts the splits into runs: small ones that fill a batch together, and all the others that lie between those."""
    for are_small, alike in groupby(splits, _is_small):
        run: list[Split] = []
        run_bytes = 0.0
        for split in alike:
            if are_small and run_bytes > batch_bytes:
                yield run
                run, run_bytes = [], 0
            run.append(split)
            run_bytes += split.size.bytes + _BYTES_PER_SCANNED_FILE
        yield run


def _scanned_together(run: Sequence[Split]) -> pl.DataFrame | None:
    """Returns many small splits as one batch. At a fault it returns None, so that the split at fault can be named."""
    if len(run) >= _MIN_SPLITS_SCANNED_TOGETHER and _is_small(run[0]):
        with suppress(OSError, CascadeError, *LIBRARY_ERRORS):
            batch = run[0].scan(run).collect().rechunk()
            return batch if batch.height == sum(split.size.rows for split in run) else None
    return None


def collect(task: Task, operator: Operator, index: int, limit: float) -> Part:
    """Returns all the rows of an operator's input, in memory if they fit in `limit`, and otherwise on disk."""
    source = operator.inputs[index]
    if isinstance(source, Read) and source.size.working > limit:
        stored = [part for part in source.parts if isinstance(part, Blocks)]
        if len(stored) == len(source.parts):  # They are in files already, and need no copy to be read again.
            rows = int(source.size.rows)
            source.count(task, rows)
            task.meter(source).rows_out += rows
            task.meter(operator).rows_in += rows
            return Blocks.joined(stored)
    return spool(task, operator, source.schema, task.input(operator, index), limit)


def largest_reservations(pipelines: Sequence[Operator], budget: Budget) -> list[Reservation]:
    """Returns the reservations of the pipeline that needs the most memory."""

    def total(reservations: Sequence[Reservation]) -> float:
        return sum(reservation.cost(budget.usable) for reservation in reservations)

    return max((pipeline.reservations(budget) for pipeline in pipelines), key=total)


@node
class Gather(Operator):
    """Yields the rows of several pipelines in one task: in order, or with several `threads`, as they come."""

    threads: int

    runs_per_partition: ClassVar[bool] = False

    @property
    def is_repeatable(self) -> bool:
        return True

    def reservations(self, budget: Budget) -> list[Reservation]:
        return [*largest_reservations(self.inputs, budget), budget.streaming] * self.threads

    def batches(self, task: Task) -> Batches:
        if self.threads == 1:
            for index in range(len(self.inputs)):
                yield from task.input(self, index)
        else:
            yield from self._on_threads(task)

    def _on_threads(self, task: Task) -> Batches:
        """Each thread queues its batches, and last of all None, or the error that ended it."""
        waiting = iter(self.inputs)
        arrived = queue.Queue[pl.DataFrame | BaseException | None](self.threads)
        abandoned = threading.Event()

        def work(helper: Task) -> None:
            try:
                with helper:
                    for child in waiting:
                        for batch in helper.pull(child, self):
                            arrived.put(batch)
                            if abandoned.is_set():
                                raise StoppedError
                arrived.put(None)
            except BaseException as error:
                arrived.put(error)

        helpers = [Task(task.assignment, task.heartbeat) for _ in range(self.threads)]
        for helper in helpers:
            threading.Thread(target=work, args=(helper,), name="cascade-gather", daemon=True).start()
        running = len(helpers)
        try:
            while running:
                item = arrived.get()
                if isinstance(item, pl.DataFrame):
                    yield item
                    continue
                running -= 1
                if item is not None:
                    raise item
        finally:
            abandoned.set()
            while running:  # A thread may be blocked on the full queue.
                if not isinstance(arrived.get(), pl.DataFrame):
                    running -= 1
        for helper in helpers:
            task.report.add(helper.report)
