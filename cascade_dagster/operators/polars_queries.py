"""Builds one Polars streaming query from a partial aggregate and the operators below it, and watches it as it runs.

A source's size bounds neither its groups nor its repeated text, so a query about to outgrow its room is abandoned.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Schema, Size, typical_width, weigher
from cascade_dagster.common.errors import LIBRARY_ERRORS
from cascade_dagster.operators.aggregate.heavy_keys import HeavyKeys, drawn
from cascade_dagster.operators.aggregate.reducing import Reducing
from cascade_dagster.operators.scan.reading import first_read
from cascade_dagster.operators.tasks import Operator, Task

_MAX_STREAMED_GROUPS = 16_000  # Up to here Polars aggregates rows as they come. It keeps the others until the end.
_SAMPLE_ROWS = 400
_ROWS_BETWEEN_SAMPLES = 200_000
_MIN_SECONDS_BETWEEN_MEASUREMENTS = 0.004
_MAX_SECONDS_BETWEEN_MEASUREMENTS = 0.05
_MAX_BYTES_PER_THREAD_SECOND = 4 << 30  # More than a thread can fill of fresh pages.

Hashes = np.ndarray[Any, Any]


class _AbandonedError(Exception):
    """Raised from a callback, to end the query."""


@dataclass
class AdaptiveState:
    """What the earlier queries of a stage have shown, in this process."""

    ruled_out: set[str] = field(default_factory=set)
    """The columns whose values allow no shortcut."""
    groups: Hashes | None = None
    """The sorted hashes of the last query's keys."""
    limit: float = 0
    """The worst-case cost of the input that the next query may take."""


@dataclass
class _Arrivals:
    """The rows that have reached the top of a query, and an estimate of the groups that they add to `known_groups`."""

    known_groups: Hashes | None
    size: Size = field(default_factory=Size)
    long_text_bytes: float = 0
    unseen_groups: float = 0
    _sampled_rows: float = 0
    _sampled_groups: set[int] = field(default_factory=set)

    def count_unseen_groups(self, batch: pl.DataFrame, keys: list[str], *, is_long: bool) -> None:
        """Now and then, samples the batch on behalf of all the rows since the last sample."""
        rows = self.size.rows - self._sampled_rows
        if self.known_groups is None:  # Any row may be a group of its own.
            self.unseen_groups += rows
        elif rows > _ROWS_BETWEEN_SAMPLES * (4 if is_long and not self.unseen_groups else 1):
            unseen = _unknown_keys(batch[keys], self.known_groups) - self._sampled_groups
            self.unseen_groups += rows * len(unseen) / _SAMPLE_ROWS
            self._sampled_groups |= unseen
        else:
            return
        self._sampled_rows = self.size.rows


class PolarsQuery:
    """The operators up to `top`, as one query that may hold `room` bytes.

    One that `is_long` has more input than its room could hold at worst. After a success, `needed_bytes` is the memory
    that a query of as many similar rows would take.
    """

    def __init__(
        self,
        task: Task,
        fused: Operator,
        top: Reducing,
        room: float,
        adaptive: AdaptiveState,
        *,
        is_long: bool,
    ) -> None:
        self.is_long = is_long
        self.is_too_large = False
        self.needed_bytes = 0.0
        self._task = task
        self._fused = fused
        self._top = top
        self._room = room
        self._adaptive = adaptive
        arriving, keys = top.inputs[0].schema, top.reducer.keys
        self._keys = list(keys) if set(keys) <= arriving.keys() else []
        self._typical_width = typical_width(arriving)
        self._size_of = weigher(arriving)
        self._lock = threading.Lock()  # Batches arrive on Polars' threads.
        self._growth = 0
        self._next_measurement = 0.0

    def result(self) -> pl.DataFrame | None:
        """Returns None if the query failed. It starts again if it meets rows that rule out one of its shortcuts."""
        task, ruled_out = self._task, self._adaptive.ruled_out
        rows: pl.DataFrame | None = None
        while rows is None:
            ruled_out_before = len(ruled_out)
            with suppress(_AbandonedError, OSError, *LIBRARY_ERRORS):
                rows = self._new_attempt().collect(engine="streaming")
            if len(ruled_out) == ruled_out_before:
                break
        task.memory_growth()
        if rows is None:
            return None
        self._heavy_keys.report(task)
        read = first_read(self._top)
        task.meter(self._fused).rows_in += int(read.size.rows)
        task.meter(read).rows_out += int(read.size.rows)
        task.heartbeat.rows_read += int(read.size.rows)
        self.needed_bytes = self._held_bytes(rows.height, 0)
        if self._keys:
            self._adaptive.groups = np.sort(rows[self._keys].hash_rows().to_numpy())
        return rows

    def _new_attempt(self) -> pl.LazyFrame:
        self._arrivals = _Arrivals(self._adaptive.groups)
        self._heavy_keys = HeavyKeys(self._top, tuple(self._keys))
        reducer, taken = self._top.reducer.with_shortcuts(self._adaptive.ruled_out)
        self._shortcuts = list({(shortcut.column, shortcut.limit): shortcut for shortcut in taken}.values())
        self._shortcut_loads = [0.0] * len(self._shortcuts)
        rows = _query_of(self._top.inputs[0]).map_batches(self._on_batch, streamable=True, validate_output_schema=False)
        return _in_schema(reducer.query(rows), self._top.schema)

    def _process_growth(self, limit: float) -> int:
        """Returns the process's growth, which is measured the more often the sooner it could reach the limit."""
        now = time.monotonic()
        if now > self._next_measurement:
            self._growth = self._task.memory_growth()
            seconds = (limit - self._growth) / (_MAX_BYTES_PER_THREAD_SECOND * pl.thread_pool_size())
            pause = min(max(seconds, _MIN_SECONDS_BETWEEN_MEASUREMENTS), _MAX_SECONDS_BETWEEN_MEASUREMENTS)
            self._next_measurement = now + pause
        return self._growth

    def _abandon_if(self, is_too_large: bool) -> None:
        if is_too_large or self._task.state.stopped:
            self.is_too_large = True
            raise _AbandonedError

    def _on_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Sees each batch that reaches the aggregate. Polars waits meanwhile, so it is quick."""
        arrivals, size = self._arrivals, self._size_of(batch)
        loads = [shortcut.load(batch) for shortcut in self._shortcuts]
        with self._lock:
            arrivals.size += size
            self._heavy_keys.see(batch)
            arrivals.long_text_bytes += max(0, size.bytes - size.rows * self._typical_width)
            arrivals.count_unseen_groups(batch, self._keys, is_long=self.is_long)
            self._check_shortcuts(loads)
        self._abandon_if(size.bytes * pl.thread_pool_size() > self._room)
        groups = 0 if arrivals.known_groups is None else len(arrivals.known_groups)
        self._abandon_if(self._held_bytes(groups, arrivals.unseen_groups) > self._room)
        if not self.is_long:
            return batch
        limit = self._task.assignment.process_bytes - (groups + arrivals.unseen_groups) * self._top.added_bytes
        self._abandon_if(self._process_growth(limit) > limit)
        return batch

    def _check_shortcuts(self, loads: Sequence[float]) -> None:
        """Adds a batch's loads, and abandons the query if a shortcut no longer holds."""
        failed = []
        for index, load in enumerate(loads):
            self._shortcut_loads[index] += load
            if self._shortcut_loads[index] > 1:
                failed.append(self._shortcuts[index].column)
        if failed:
            self._adaptive.ruled_out.update(failed)
            raise _AbandonedError

    def _held_bytes(self, groups: float, unseen_groups: float) -> float:
        """Estimates what Polars holds for the rows so far, if they fall in so many known and unseen groups."""
        arrived, group_bytes = self._arrivals.size, self._top.added_bytes
        if not group_bytes:  # An aggregate without keys holds no rows.
            return 0
        share_held = unseen_groups / max(arrived.rows, 1) if groups <= _MAX_STREAMED_GROUPS else 1
        # Text beyond the usual length may be in keys, which are held three times.
        row_bytes = share_held * (arrived.working + 2 * self._arrivals.long_text_bytes)
        return row_bytes + (groups + unseen_groups) * group_bytes


def _unknown_keys(keys: pl.DataFrame, known: Hashes) -> set[int]:
    """Returns those hashes of a sample of the keys that are not among the sorted `known`."""
    if keys.is_empty():
        return set()
    hashes = drawn(keys, _SAMPLE_ROWS).hash_rows().to_numpy()
    if len(known):
        hashes = hashes[known.take(known.searchsorted(hashes), mode="clip") != hashes]
    return set(hashes.tolist())


def _query_of(operator: Operator) -> pl.LazyFrame:
    return _in_schema(operator.query(list(map(_query_of, operator.inputs))), operator.schema)


def _in_schema(rows: pl.LazyFrame, schema: Schema) -> pl.LazyFrame:
    actual, columns = rows.collect_schema(), list(schema.items())
    if list(actual.items()) == columns:  # A needless cast would keep filters from the scan.
        return rows
    return rows.select(pl.col(name) if actual[name] == dtype else pl.col(name).cast(dtype) for name, dtype in columns)
