"""Finds a join's pairs by order rather than by equality: rows whose ranges overlap, or the nearest row.

Values are replaced by their ranks among the build side's. Each key's ranks are then moved to an interval of their own
by adding the key's offset, so one search over integers serves all keys and all types.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, compacted, contains, runs_of
from cascade_dagster.columns.keys import Keys, SortKey, sort
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical.expressions.join_ranges import RowRanges
from cascade_dagster.logical.nodes import Nearest
from cascade_dagster.operators.join.sorted_index import SortedIndex
from cascade_dagster.operators.pieces import in_order
from cascade_dagster.operators.spill import chunks, spill_time, spilled, spool
from cascade_dagster.operators.tasks import Operator, Part, Task

Finder = Callable[[pl.DataFrame], Iterator[tuple[Any, Any]]]
"""Given probe rows, yields candidate pairs as two arrays: of probe row numbers, and of build row numbers."""

_SpannedRows = tuple[pl.DataFrame, pl.Series | None, pl.Series | None]

_START, _END = hidden("start"), hidden("end")
_PROBE_ROW, _BUILD_ROW = hidden("probe_row"), hidden("build_row")
_OFFSET, _RANK, _COUNT = hidden("offset"), hidden("rank"), hidden("count")
_MAX_PAIRS_AT_ONCE = 1 << 17
_MAX_ROWS_PER_KEY_WITHOUT_SEARCH = 32  # Up to here, testing each pair with equal keys is the faster.


class SortedBlock(NamedTuple):
    """Build rows on disk, which can match only rows whose ranges overlap this one. An end that is None is open."""

    rows: Part
    start: pl.Series | None = None
    end: pl.Series | None = None

    def overlaps(self, start: pl.Series, end: pl.Series) -> bool:
        starts_in_time = self.start is None or (self.start <= end).any()
        return bool(starts_in_time and (self.end is None or (self.end >= start).any()))


@dataclass(frozen=True)
class Search(ABC):
    keys: tuple[Keys, ...]
    nulls_equal: bool
    ranges: RowRanges

    @abstractmethod
    def finder(self, build_side: int, build: pl.DataFrame, block: SortedBlock | None = None) -> Finder | None:
        """Indexes the build rows, which may be one `block` of many. Returns None if a hash table is the faster."""

    def sorted_by_start(
        self, task: Task, operator: Operator, side: int, rows: Batches, schema: Schema, ties: Sequence[str] = ()
    ) -> Batches:
        """Sorts one side on disk, by the starts of its ranges and then by the columns `ties`."""
        schema = dict(self._with_ends(side, pl.DataFrame(schema=schema)).schema)
        part = spool(task, operator, schema, (self._with_ends(side, batch) for batch in rows), 0)
        ordered = in_order(task, operator, part, schema, tuple(map(SortKey, [_START, *ties])))
        return (batch.drop(_START, _END) for batch in ordered)

    def sorted_blocks(
        self, task: Task, operator: Operator, side: int, build: Part, schema: Schema
    ) -> list[SortedBlock]:
        """Cuts a build side that does not fit. With the probe side sorted too, each of its chunks needs few blocks."""
        writer, spans = task.block_writer(task.spill_folder), []
        for number, (rows, start, end) in enumerate(self._sorted_chunks(task, operator, side, build, schema)):
            with spill_time(task.meter(operator)):
                writer.write(rows, number)
            spans.append((start, end))
        parts = spilled(task, operator, writer).by_partition(len(spans))
        return [SortedBlock(part, start, end) for part, (start, end) in zip(parts, spans, strict=True)]

    def span(self, side: int, rows: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
        """Returns the least start and the greatest end of the rows' ranges."""
        ends = self._with_ends(side, rows)
        return ends[_START].bottom_k(1), ends[_END].top_k(1)

    def _sorted_chunks(
        self, task: Task, operator: Operator, side: int, build: Part, schema: Schema
    ) -> Iterator[_SpannedRows]:
        ordered = self.sorted_by_start(task, operator, side, task.read(build), schema)
        for rows, _ in chunks(task, ordered, task.memory_limit / 2):
            yield rows, *self.span(side, rows)

    @property
    def _key_aliases(self) -> list[str]:
        return [str(position) for position in range(len(self.keys[0]))]

    def _with_ends(self, side: int, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(self.ranges.starts[side].alias(_START), self.ranges.ends[side].alias(_END))

    def _keys_and_ends(self, side: int, rows: pl.DataFrame, number_column: str) -> pl.DataFrame:
        """Returns just the numbers, keys and ends of the rows that can match."""
        keys = [pl.col(key).alias(alias) for key, alias in zip(self.keys[side], self._key_aliases, strict=True)]
        narrow = self._with_ends(side, rows).select(*keys, _START, _END).with_row_index(number_column)
        return narrow.drop_nulls([_START, _END] if self.nulls_equal else None)

    def _key_offsets(self, build: pl.DataFrame) -> pl.DataFrame | None:
        """Returns each key with its count of rows and its offset, or None for a join without keys."""
        if not self._key_aliases:
            return None
        offset = pl.int_range(pl.len(), dtype=pl.Int64) * (build.height + 1)
        return build.group_by(self._key_aliases).len(_COUNT).with_columns(offset.alias(_OFFSET))

    def _with_offsets(self, rows: pl.DataFrame, key_offsets: pl.DataFrame | None) -> tuple[pl.DataFrame, Any]:
        """Returns the rows whose key the build side has, and the offset of each."""
        if key_offsets is None:
            return rows, np.zeros(rows.height, np.int64)
        offsets = key_offsets.drop(_COUNT)
        rows = rows.join(offsets, self._key_aliases, nulls_equal=self.nulls_equal, maintain_order="left")
        return rows, rows[_OFFSET].to_numpy()


class _RangeClass(NamedTuple):
    """Build ranges in the order of their starts, each with the greatest end so far."""

    starts: SortedIndex
    greatest_ends: SortedIndex
    row_numbers: Any


@dataclass(frozen=True)
class Overlaps(Search):
    """A range join.

    If the build ranges' ends rise with their starts, the candidates for any probe range are one run of them. Of 1-3,
    4-6 and 7-9, those for 5-8 run from the first that ends at 5 or later to the last that starts by 8. A range 0-99
    would begin every run, so ranges go in classes, by how far out of order each one's end is.
    """

    def finder(self, build_side: int, build: pl.DataFrame, block: SortedBlock | None = None) -> Finder | None:
        ranges = self._keys_and_ends(build_side, build, _BUILD_ROW)
        key_offsets = self._key_offsets(ranges)
        if key_offsets is not None and (key_offsets[_COUNT] <= _MAX_ROWS_PER_KEY_WITHOUT_SEARCH).all():
            return None
        ranges, build_offsets = self._with_offsets(ranges, key_offsets)
        starts, ends = SortedIndex(ranges[_START].sort()), SortedIndex(ranges[_END].sort())
        classes = _range_classes(
            build_offsets + starts.ranks(ranges[_START]),
            build_offsets + ends.ranks(ranges[_END]),
            ranges[_BUILD_ROW].to_numpy(),
        )

        def find(probe: pl.DataFrame) -> Iterator[tuple[Any, Any]]:
            rows, offsets = self._with_offsets(self._keys_and_ends(1 - build_side, probe, _PROBE_ROW), key_offsets)
            least_ends = pl.Series(offsets + ends.ranks(rows[_START]))
            too_late_starts = pl.Series(offsets + starts.ranks(rows[_END], "right"))
            for range_class in classes:
                firsts = range_class.greatest_ends.ranks(least_ends)
                counts = range_class.starts.ranks(too_late_starts) - firsts
                yield from _pairs_of_runs(rows[_PROBE_ROW].to_numpy(), firsts, counts, range_class.row_numbers)

        return find


def _range_classes(starts: Any, ends: Any, row_numbers: Any) -> list[_RangeClass]:
    order = np.lexsort((ends, starts))
    starts, ends, row_numbers = starts[order], ends[order], row_numbers[order]
    displacements = np.empty(len(order), np.int64)
    displacements[np.argsort(ends, kind="stable")] = np.arange(len(order))
    displacements -= np.arange(len(order))
    class_numbers = np.sign(displacements) * (np.log2(np.abs(displacements) + 1) // 2).astype(np.int64)
    classes = []
    for number in np.unique(class_numbers):
        is_member = class_numbers == number
        greatest_ends = SortedIndex(pl.Series(ends[is_member]).cum_max())
        classes.append(_RangeClass(SortedIndex(pl.Series(starts[is_member])), greatest_ends, row_numbers[is_member]))
    return classes


def _pairs_of_runs(probe_rows: Any, firsts: Any, counts: Any, build_rows: Any) -> Iterator[tuple[Any, Any]]:
    """Pairs each probe row with its run of `build_rows`, which begins at its `firsts` and is `counts` long."""
    with_runs = np.flatnonzero(counts > 0)
    if not len(with_runs):
        return
    probe_rows, firsts, counts = probe_rows[with_runs], firsts[with_runs], counts[with_runs]
    for step in runs_of(counts, _MAX_PAIRS_AT_ONCE):
        pairs_before = np.cumsum(counts[step]) - counts[step]
        shifts = np.repeat(firsts[step] - pairs_before, counts[step])
        yield np.repeat(probe_rows[step], counts[step]), build_rows[shifts + np.arange(len(shifts))]


@dataclass(frozen=True)
class NearestRow(Search):
    """An as-of join, which builds on the right side.

    Of the right rows with one key and one value, only the last in the order of their other columns counts.
    """

    nearest: Nearest

    @classmethod
    def of(cls, keys: tuple[Keys, ...], nearest: Nearest) -> NearestRow:
        columns = (pl.col(nearest.columns[0]), pl.col(nearest.columns[1]))
        return cls(keys, False, RowRanges(columns, columns), nearest)

    def finder(self, build_side: int, build: pl.DataFrame, block: SortedBlock | None = None) -> Finder:
        candidates = self._without_ties(build)
        key_offsets = self._key_offsets(candidates)
        candidates, build_offsets = self._with_offsets(candidates, key_offsets)
        values = SortedIndex(candidates[_START].sort())
        rank_column = pl.Series(_RANK, build_offsets + values.ranks(candidates[_START]))
        candidates = candidates.select(_BUILD_ROW, _START, rank_column).sort(_RANK)
        by_rank, ranks = SortedIndex(candidates[_RANK]), np.concatenate([candidates[_RANK].to_numpy(), [-1]])
        direction, tolerance = self.nearest.direction, self.nearest.reach(candidates[_START].dtype)

        def neighbours(rows: pl.DataFrame, offsets: Any, *, backward: bool) -> pl.Series:
            """Returns the position among the candidates of each row's neighbour, or null if it has none."""
            wanted = offsets + values.ranks(rows[_START], "right" if backward else "left")
            positions = by_rank.ranks(pl.Series(wanted)) - backward
            # A rank of an earlier key, or the -1 beyond either end, is negative here, and so huge without its sign.
            has_same_key = (ranks.take(positions) - offsets).view(np.uint64) <= candidates.height
            return pl.select(pl.when(pl.Series(has_same_key)).then(pl.Series(positions.astype(np.uint32)))).to_series()

        def distances(rows: pl.DataFrame, positions: pl.Series) -> pl.Series:
            return _distances(rows[_START], candidates[_START].gather(positions))

        def find(probe: pl.DataFrame) -> Iterator[tuple[Any, Any]]:
            rows = self._keys_and_ends(0, probe, _PROBE_ROW).drop(_END)
            if block and block.start is not None:
                rows = rows.filter(pl.col(_START) > block.start)
            if block and block.end is not None:
                rows = rows.filter(pl.col(_START) <= block.end)
            rows, offsets = self._with_offsets(rows, key_offsets)
            positions = neighbours(rows, offsets, backward=direction == "backward")
            if direction == "nearest":
                earlier = neighbours(rows, offsets, backward=True)
                earlier_is_nearer = (distances(rows, earlier) < distances(rows, positions)).fill_null(False)
                positions = earlier.zip_with(earlier_is_nearer | positions.is_null(), positions)
            has_match = positions.is_not_null()
            if tolerance is not None:
                has_match &= distances(rows, positions) <= tolerance
            build_rows = candidates[_BUILD_ROW].gather(positions.filter(has_match))
            yield rows[_PROBE_ROW].filter(has_match).to_numpy(), build_rows.to_numpy()

        return find

    def _tie_breakers(self, schema: Schema) -> list[str]:
        compared = (self.nearest.columns[1], *self.keys[1])
        sortable = (name for name, dtype in schema.items() if not contains(dtype, lambda inner: inner == pl.Map))
        return [name for name in sortable if name not in compared]

    def _without_ties(self, build: pl.DataFrame) -> pl.DataFrame:
        """Returns the numbers, keys and values of the build rows that count."""
        candidates = self._keys_and_ends(1, build, _BUILD_ROW).drop(_END)
        compared = [*self._key_aliases, _START]
        hashes = candidates.select(compared).hash_rows()
        if hashes.n_unique() == candidates.height:
            return candidates
        is_tied = hashes.is_duplicated()
        tied = candidates.filter(is_tied)
        breakers = build.select(self._tie_breakers(build.schema) or self.nearest.columns[1])[tied[_BUILD_ROW]]
        order = sort(breakers.with_row_index(_RANK), tuple(map(SortKey, breakers.columns)))[_RANK]
        return pl.concat([candidates.filter(~is_tied), tied[order].unique(compared, keep="last")])

    def _sorted_chunks(
        self, task: Task, operator: Operator, side: int, build: Part, schema: Schema
    ) -> Iterator[_SpannedRows]:
        """A block starts with the last row of the one before, and answers for the values between that and its own last.

        The rows have one key. The last value of a chunk waits for the next, which may have more of it.
        """
        column, carried, start = self.nearest.columns[1], pl.DataFrame(schema=schema), None
        with_values = (rows.drop_nulls(column) for rows in task.read(build))
        ordered = self.sorted_by_start(task, operator, 1, with_values, schema, self._tie_breakers(schema))
        for rows, is_last in chunks(task, ordered, task.memory_limit / 2):
            rows = pl.concat([carried, rows])
            rows = rows.filter(pl.col(column).ne_missing(pl.col(column).shift(-1)))
            if is_last:
                yield rows, start, None
            elif rows.height > 1:
                end = rows[column].slice(-2, 1)
                yield rows.head(-1), start, end
                start = end
            carried = compacted(rows.tail(2))


def _distances(values: pl.Series, others: pl.Series) -> pl.Series:
    if values.dtype.is_integer() or values.dtype.is_temporal():
        values, others = values.to_physical().cast(pl.Int128), others.to_physical().cast(pl.Int128)
    return (values - others).abs().set(values == others, 0)  # Equal infinities would otherwise give NaN.
