"""Decides each row's partition, by hash or by range, and writes rows out by partition."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, Size, compacted
from cascade_dagster.columns.keys import Keys, Order, SortKey, columns_of, hash_keys, sort
from cascade_dagster.common.hidden import hidden
from cascade_dagster.kernels.columns import can_read
from cascade_dagster.kernels.hash_table import ABSENT
from cascade_dagster.kernels.key_table import KeyTable
from cascade_dagster.shuffle.blocks import BlockWriter, Target
from cascade_dagster.shuffle.packing import can_pack

Numbers = np.ndarray[Any, Any]

_SLICES_PER_FRAME = 3
_MIN_SLICE_BYTES = MIB
_SAMPLE_ROWS = 16_384
_MIN_SAMPLED_ROWS_PER_HOT_KEY = 8
_MAX_HOT_KEYS = 64
_HEAVY_SHARE = 0.2  # of an even partition


def scaled(hashes: Any, count: int) -> Any:
    """Maps one hash, or an array of them, to numbers below `count`, without the cost of a division."""
    numbers = hashes >> 32
    numbers *= count
    numbers >>= 32
    return numbers


@dataclass
class Routes:
    """Each row's partition number. The numbers from `partitions` up stand for the `heavy` keys, in their order."""

    numbers: Numbers
    partitions: int
    heavy: dict[int, pl.DataFrame] = field(default_factory=dict)
    """Each hot key as one row, by its hash."""

    def write(self, frame: pl.DataFrame, writer: BlockWriter, *, uses_kernels: bool = False) -> None:
        """Writes the rows by partition, and keeps their order within each."""
        if uses_kernels and can_pack(frame, self.partitions + len(self.heavy)):
            writer.write_packed(frame, self.numbers.astype(np.uint32), self._targets(frame.height))
        else:
            self._write_in_slices(frame, writer)

    def _write_in_slices(self, frame: pl.DataFrame, writer: BlockWriter) -> None:
        """Reorders a slice of the rows at a time, so that they are never held twice."""
        count = self.partitions + len(self.heavy)
        numbers = self.numbers.astype(np.min_scalar_type(count))  # NumPy radix-sorts up to 16 bits
        slice_rows = 1 + int(max(frame.height / _SLICES_PER_FRAME, _MIN_SLICE_BYTES / max(Size.of(frame).width, 1)))
        runs = self._runs(np.bincount(numbers, minlength=count).tolist(), slice_rows)
        frame, order, start = frame.rechunk(), np.argsort(numbers, kind="stable"), 0
        slice_numbers = np.cumsum([rows for _, _, rows in runs]) // slice_rows
        for _, numbered in groupby(zip(slice_numbers.tolist(), runs, strict=True), key=lambda pair: pair[0]):
            slice_runs = [run for _, run in numbered]
            stop = start + sum(rows for _, _, rows in slice_runs)
            writer.write_runs(frame[order[start:stop]], slice_runs)
            start = stop

    def _targets(self, max_rows: int) -> list[Target]:
        """Returns what each number stands for. Small blocks let a hot key be shared out evenly."""
        max_hot_rows = min(max_rows, max(1, len(self.numbers) // (4 * self.partitions)))
        targets = [Target(partition, 0, max_rows) for partition in range(self.partitions)]
        return targets + [Target(scaled(hot_key, self.partitions), hot_key, max_hot_rows) for hot_key in self.heavy]

    def _runs(self, rows_by_number: list[int], max_rows: int) -> list[tuple[int, int, int]]:
        """Returns the partition, hot key and rows of each block."""
        runs = []
        for (partition, hot_key, step), total in zip(self._targets(max_rows), rows_by_number, strict=True):
            for done in range(0, total, step):
                runs.append((partition, hot_key, min(step, total - done)))
        return runs


class Router(Protocol):
    @property
    def keys(self) -> Keys: ...

    @property
    def partitions(self) -> int: ...

    def route(self, frame: pl.DataFrame) -> Routes: ...


@dataclass(frozen=True)
class ByHash:
    """Partitions by the keys' hash. If it `finds_heavy`, it sets apart the keys that are hot in each batch.

    Every batch is sampled, so sorted input hides no hot key.
    """

    keys: Keys
    partitions: int
    finds_heavy: bool
    seed: int = 0
    uses_kernels: bool = False

    def route(self, frame: pl.DataFrame) -> Routes:
        if not self.keys:
            return Routes(np.zeros(frame.height, np.uint16), self.partitions)
        hashes = hash_keys(frame, self.keys, self.seed).to_numpy()
        routes = Routes(scaled(hashes, self.partitions), self.partitions)
        if self.finds_heavy and (candidates := self._candidates(hashes)):
            keys = frame.select(self.keys)
            hot_keys = compacted(keys[list(candidates.values())])
            if self.uses_kernels and all(map(can_read, keys.dtypes)):
                table = KeyTable(keys.dtypes)
                table.insert(hot_keys.get_columns())
                found = table.look_up(keys.get_columns()).numbers
                routes.numbers = np.where(found == ABSENT, routes.numbers, found + self.partitions)
            else:
                self._set_apart(routes, keys, hot_keys, hashes, candidates)
            routes.heavy = {candidate: hot_keys.slice(index, 1) for index, candidate in enumerate(candidates)}
        return routes

    def _set_apart(
        self, routes: Routes, keys: pl.DataFrame, hot_keys: pl.DataFrame, hashes: Numbers, candidates: dict[int, int]
    ) -> None:
        # A table of the hashes' low bits finds each row's candidate. Of two that share those, the heavier stays.
        candidate_hashes = np.array(list(candidates), np.uint64)
        table = np.zeros(1 << 16, np.uint8)
        table[candidate_hashes.astype(np.uint16)[::-1]] = np.arange(len(candidates))[::-1]
        candidate_of_row = table.take(hashes.astype(np.uint16))
        rows = np.flatnonzero(candidate_hashes.take(candidate_of_row) == hashes)
        candidate_of_row = candidate_of_row[rows]
        columns = zip(keys[rows], hot_keys[candidate_of_row], strict=True)  # Two keys may share a hash.
        is_hot = np.logical_and.reduce([actual.eq_missing(hot).to_numpy() for actual, hot in columns])
        routes.numbers[rows[is_hot]] = candidate_of_row[is_hot].astype(np.uint64) + self.partitions

    def _candidates(self, hashes: Numbers) -> dict[int, int]:
        """Returns the hashes that seem hot, heaviest first, each with one of its rows."""
        if len(hashes) <= _SAMPLE_ROWS:
            sample = np.arange(len(hashes))
        else:
            sample = np.random.default_rng(0).integers(len(hashes), size=_SAMPLE_ROWS)
        values, firsts, counts = np.unique(hashes[sample], return_index=True, return_counts=True)
        heaviest = np.argsort(-counts, kind="stable")[:_MAX_HOT_KEYS]
        min_count = max(_MIN_SAMPLED_ROWS_PER_HOT_KEY, _HEAVY_SHARE * len(sample) / max(self.partitions, 4))
        # The hash 0 is left out, since it marks ordinary blocks.
        hot = (index for index in heaviest if counts[index] >= min_count and values[index])
        return {int(values[index]): int(sample[firsts[index]]) for index in hot}


@dataclass(frozen=True)
class AroundPivots:
    """Splits a partition again: each pivot key alone, then the rest by a hash with a new seed."""

    keys: Keys
    pivots: pl.DataFrame
    ways: int
    seed: int

    @property
    def partitions(self) -> int:
        return self.pivots.height + self.ways

    def route(self, frame: pl.DataFrame) -> Routes:
        numbers = scaled(hash_keys(frame, self.keys, self.seed).to_numpy(), self.ways) + self.pivots.height
        rows = frame.select(self.keys).with_row_index(hidden("routed"))
        pivots = self.pivots.with_row_index(hidden("pivot"))
        matches = rows.join(pivots, left_on=self.keys, right_on=self.pivots.columns, nulls_equal=True)
        numbers[matches[hidden("routed")].to_numpy()] = matches[hidden("pivot")].to_numpy()
        return Routes(numbers, self.partitions)


@dataclass(frozen=True)
class ByRange:
    """Partitions in sort order. Each odd one holds the rows equal to a bound, so it needs no sorting at any size."""

    order: Order
    bounds: pl.DataFrame

    @classmethod
    def from_sample(cls, order: Order, sample: pl.DataFrame, ranges: int) -> ByRange:
        keys = sort(sample.select(columns_of(order)), order)
        positions = np.arange(1, ranges) * keys.height // ranges if keys.height else np.arange(0)
        return cls(order, compacted(keys[positions].unique(maintain_order=True)))

    @property
    def keys(self) -> Keys:
        return columns_of(self.order)

    @property
    def partitions(self) -> int:
        return 2 * self.bounds.height + 1

    def route(self, frame: pl.DataFrame) -> Routes:
        """Column by column, a row's place among the bounds is refined where it still ties with some."""
        rows, bounds = np.zeros(frame.height, np.int64), np.zeros(self.bounds.height, np.int64)
        for column in columns_of(self.order):
            key = next(key for key in self.order if key.column == column)
            ranks = _ranks(pl.concat([self.bounds[column], frame[column]]), self.bounds[column], key)
            span = 2 * self.bounds.height + 3
            bounds = bounds * span + ranks[: len(bounds)]
            distinct = pl.Series(np.unique(bounds))
            rows = _positions(pl.Series(rows * span + ranks[len(bounds) :]), distinct)
            bounds = _positions(pl.Series(bounds), distinct)
        return Routes(rows, self.partitions)


def _positions(values: pl.Series, ordered: pl.Series) -> Numbers:
    """Returns 2i for a value that sorts just before the i-th of the distinct `ordered`, and 2i + 1 for that one."""
    left, right = (ordered.search_sorted(values, side).to_numpy() for side in ("left", "right"))
    return np.asarray(left.astype(np.int64) + right)


def _ranks(values: pl.Series, bounds: pl.Series, key: SortKey) -> Numbers:
    """Returns integers up to 2 * len(bounds) + 2 that compare with the bounds' as the values do under the key."""
    if values.dtype.is_nested() or values.dtype in (pl.Null, pl.Boolean, pl.Categorical):
        ordered = sort(values.to_frame().with_row_index(hidden("row")), (key,))
        ranks = np.empty(len(values), np.int64)
        ranks[ordered[hidden("row")].to_numpy()] = ordered[key.column].rle_id().to_numpy()
        return _positions(pl.Series(ranks), pl.Series(np.unique(ranks[: len(bounds)])))
    distinct = bounds.to_physical().drop_nulls().unique().sort()
    positions = _positions(values.to_physical(), distinct)
    ranks = 1 + (2 * len(distinct) - positions if key.descending else positions)
    ranks[values.is_null().to_numpy()] = 2 * len(distinct) + 2 if key.nulls_last else 0
    return ranks
