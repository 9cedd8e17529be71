"""The one routine behind every kind of join, with either side as the build side.

It pairs the row numbers of the build side with those of a chunk of the probe side, and then gathers the columns.
The left side is 0 and the right side is 1, so `1 - side` is the other one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, Size, copied_bytes, runs_of
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors.formats.parquet.row_filters import RowFilter
from cascade_dagster.operators.join.hash_index import HashIndex
from cascade_dagster.operators.join.searches import Finder, Search, SortedBlock
from cascade_dagster.operators.spill import InMemory, chunks, load
from cascade_dagster.operators.tasks import Operator, Part, Task
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

T = TypeVar("T")

Matched = np.ndarray[Any, np.dtype[np.bool_]]
"""For each row of one side, whether it has found a match so far."""

PROBE_BYTES_PER_BUILD_BYTE = 8
"""Polars builds its hash table anew for each chunk of the probe side, so a chunk is this many times as large."""

_ROW = (hidden("left_row"), hidden("right_row"))
_PASSES = hidden("passes")
_MIN_RUN_ROWS = 1024
_POLARS_BUILD_SIDE: tuple[Literal["force_left", "force_right"], ...] = ("force_left", "force_right")


def left_and_right(build_side: int, build: T, probe: T) -> tuple[T, T]:
    return (build, probe) if build_side == 0 else (probe, build)


@dataclass(frozen=True)
class JoinSpec:
    """What a join matches, and which rows it gives."""

    schemas: tuple[Schema, ...]
    keys: tuple[Keys, ...]
    output: Schema
    pairs: bool
    """Whether it gives a row for each matching pair, as all but semi and anti joins do."""
    keeps_unmatched: tuple[bool, ...]
    """For each side, whether it gives the rows that match nothing."""
    is_semi: bool
    nulls_equal: bool
    where: pl.Expr | None
    where_columns: frozenset[str]
    where_calls_python: bool = False
    counted_side: int | None = None
    """The side whose matched rows are counted, to tell how many false positives a Bloom filter let through."""
    search: Search | None = None
    stops_early: bool = False
    """Whether it takes few rows at a time, since a limit after it may soon have enough."""
    uses_kernels: bool = field(default=False, metadata=DECIDES_NO_ROWS)
    """Whether the build side goes into the compiled hash table, and not into Polars'."""

    def finder(self, build_side: int, build: pl.DataFrame, block: SortedBlock | None = None) -> Finder | None:
        """Returns a faster way to the pairs than Polars' hash table, or for an as-of join the only right one."""
        if self.search and (by_order := self.search.finder(build_side, build, block)):
            return by_order
        if not self.uses_kernels:
            return None
        keys = build.select(self.keys[build_side])
        needs_rows = self.pairs or self.where is not None or self.tracks_matches(build_side)
        return HashIndex(keys, self.keys[1 - build_side], nulls_equal=self.nulls_equal, needs_rows=needs_rows)

    def row_filters(self, probe_side: int, finder: Finder | None) -> list[RowFilter]:
        """Returns filters for the probe rows that would give nothing. The `finder` must have all the build side."""
        if not isinstance(finder, HashIndex):
            return []
        if not self.keeps_unmatched[probe_side]:
            return [RowFilter(self.keys[probe_side], finder.contains)]
        is_plain_anti_join = not self.pairs and self.where is None
        return [RowFilter(self.keys[probe_side], lambda keys: ~finder.contains(keys))] if is_plain_anti_join else []

    def tracks_matches(self, side: int) -> bool:
        """Returns whether the join must know which of this side's rows matched."""
        return self.keeps_unmatched[side] or (self.is_semi and side == 0) or side == self.counted_side

    def padded(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Returns one side's unmatched rows with nulls in the other side's columns."""
        nulls = [pl.lit(None, dtype).alias(name) for name, dtype in self.output.items() if name not in rows]
        return rows.with_columns(nulls).select(list(self.output))

    def join_frames(
        self,
        sides: Sequence[pl.DataFrame],
        build_side: int,
        finder: Finder | None,
        matched: Sequence[Matched | None],
        batch_bytes: int,
    ) -> Batches:
        """Yields the joined rows of two frames, and sets `matched` for the rows that are in any pair."""
        if not self.pairs and self.where is None:
            if isinstance(finder, HashIndex):
                finder.mark_matches(sides[1 - build_side], matched[1 - build_side], matched[build_side])
                return
            if not finder:
                self._mark_equal_keys(sides, matched)
                return
        # With coalesced keys, a pair takes the left's.
        columns = [(0, column.rechunk()) for column in sides[0]]
        columns += ((1, column.rechunk()) for column in sides[1] if column.name not in self.schemas[0])
        tested = _Gatherer(
            [(side, column) for side, column in columns if column.name in self.where_columns], batch_bytes
        )
        output = _Gatherer(columns if self.pairs else [], batch_bytes)
        for pairs in self._candidate_pairs(sides, build_side, finder):
            if self.where is not None:
                condition = self.where.cast(pl.Boolean).alias(_PASSES)
                passes = pl.concat(
                    part.hstack(values).with_columns(condition)[_PASSES] for part, values in tested.gather(pairs)
                )
                pairs = pairs if passes.all(ignore_nulls=False) else pairs.filter(passes)
            for side, flags in enumerate(matched):
                if flags is not None:
                    flags[pairs[_ROW[side]].to_numpy()] = True
            if self.pairs:
                yield from (pl.DataFrame(values) for _, values in output.gather(pairs))

    @property
    def _key_aliases(self) -> list[str]:
        return [str(position) for position in range(len(self.keys[0]))]

    def _numbered_keys(self, side: int, rows: pl.DataFrame) -> pl.LazyFrame:
        keys = (pl.col(key).alias(alias) for key, alias in zip(self.keys[side], self._key_aliases, strict=True))
        return rows.lazy().select(pl.int_range(pl.len(), dtype=pl.UInt32).alias(_ROW[side]), *keys)

    def _mark_equal_keys(self, sides: Sequence[pl.DataFrame], matched: Sequence[Matched | None]) -> None:
        """Sets `matched` without listing the pairs, of which repeated keys would make many."""
        for side, flags in enumerate(matched):
            if flags is not None:
                keys, other_keys = (
                    self._numbered_keys(side, sides[side]),
                    self._numbered_keys(1 - side, sides[1 - side]),
                )
                matches = keys.join(other_keys, self._key_aliases, how="semi", nulls_equal=self.nulls_equal)
                flags[matches.select(_ROW[side]).collect().to_series().to_numpy()] = True

    def _candidate_pairs(self, sides: Sequence[pl.DataFrame], build_side: int, finder: Finder | None) -> Batches:
        """Returns the row numbers of pairs with equal keys, in bounded batches however much the join multiplies."""
        probe_side = 1 - build_side
        if finder:
            return (
                pl.DataFrame({_ROW[probe_side]: probe_rows, _ROW[build_side]: build_rows})
                for probe_rows, build_rows in finder(sides[probe_side])
            )
        left, right = (self._numbered_keys(side, rows) for side, rows in enumerate(sides))
        if self._key_aliases:
            hashed_side = build_side if sides[build_side].height < 2 * sides[probe_side].height else probe_side
            query = left.join(
                right, self._key_aliases, nulls_equal=self.nulls_equal, build_side=_POLARS_BUILD_SIDE[hashed_side]
            )
        else:
            query = left.join(right, how="cross")
        return query.select(_ROW).collect_batches(maintain_order=False)


class _Gatherer:
    """Gathers some columns, each given with its side, for pairs of row numbers."""

    def __init__(self, columns: Sequence[tuple[int, pl.Series]], batch_bytes: int) -> None:
        self._columns = columns
        self._batch_bytes = batch_bytes
        # Gathering text copies only a view of it, but lists are copied whole, and one may dwarf the others.
        self._nested_bytes = [
            (side, copied_bytes(column).to_numpy()) for side, column in columns if column.dtype.is_nested()
        ]
        self._flat_width = 1 + sum(
            Size.of(column.to_frame()).width for _, column in columns if not column.dtype.is_nested()
        )

    def gather(self, pairs: pl.DataFrame) -> Iterator[tuple[pl.DataFrame, list[pl.Series]]]:
        """Yields slices of the pairs, each with its values, which take about one batch. No pairs give one slice."""
        parts: Iterable[pl.DataFrame] = pairs.iter_slices(max(1, int(self._batch_bytes / self._flat_width)))
        if self._nested_bytes or not pairs.height:
            pair_bytes = np.full(pairs.height, self._flat_width)
            for side, row_bytes in self._nested_bytes:
                pair_bytes = pair_bytes + row_bytes[pairs[_ROW[side]].to_numpy()]
            parts = (pairs[run] for run in runs_of(pair_bytes, self._batch_bytes))
        for part in parts:
            rows = {side: part.get_column(_ROW[side]) for side, _ in self._columns}
            places = {side: _as_run(row_numbers) or row_numbers for side, row_numbers in rows.items()}
            yield part, [column[places[side]] for side, column in self._columns]


def _as_run(row_numbers: pl.Series) -> slice | None:
    """Returns the slice of consecutive rows. A probe side has those when each of its rows matches once."""
    if len(row_numbers) < _MIN_RUN_ROWS or row_numbers[-1] - row_numbers[0] != len(row_numbers) - 1:
        return None
    is_run = (np.diff(row_numbers.to_numpy()) == 1).all()
    return slice(row_numbers[0], row_numbers[-1] + 1) if is_run else None


class _BuildChunk(NamedTuple):
    """As much of the build side as fits in memory."""

    rows: pl.DataFrame
    matched: Matched | None
    finder: Finder | None


def join(
    task: Task,
    operator: Operator,
    spec: JoinSpec,
    build_side: int,
    build: Part,
    read_probe: Callable[[Sequence[RowFilter]], Batches],
    finder: Finder | None = None,
) -> Batches:
    """Streams the probe side past the build side. If that does not fit, it is read again for each probe chunk.

    `read_probe` may leave out the rows that fail a filter. A `finder` is one that was made earlier for this build side.
    """
    probe_side, build_size, build_schema = 1 - build_side, build.size, spec.schemas[build_side]
    if build_size.working <= task.memory_limit and not isinstance(build, InMemory):
        build = InMemory(load(task, build, build_schema))
    sorted_blocks = list[SortedBlock]()
    if isinstance(build, InMemory):
        build = InMemory(build.frame.rechunk())
        finder = finder or spec.finder(build_side, build.frame)
    probe = read_probe(spec.row_filters(probe_side, finder))
    if spec.search and not isinstance(build, InMemory):
        sorted_blocks = spec.search.sorted_blocks(task, operator, build_side, build, build_schema)
        probe = spec.search.sorted_by_start(task, operator, probe_side, probe, spec.schemas[probe_side])
    build_matched = np.zeros(int(build_size.rows), bool) if spec.tracks_matches(build_side) else None

    def matched_from(start: int, rows: pl.DataFrame) -> Matched | None:
        return None if build_matched is None else build_matched[start : start + rows.height]

    def build_chunks(probe_chunk: pl.DataFrame | None) -> Iterator[_BuildChunk]:
        """Yields those that the probe chunk may match, or without one, all of them."""
        start = 0
        if isinstance(build, InMemory):
            yield _BuildChunk(build.frame, build_matched, finder)
        elif spec.search:
            span = None if probe_chunk is None else spec.search.span(probe_side, probe_chunk)
            for block in sorted_blocks:
                if span is None or block.overlaps(*span):
                    rows = load(task, block.rows, build_schema).rechunk()
                    block_finder = None if span is None else spec.finder(build_side, rows, block)
                    yield _BuildChunk(rows, matched_from(start, rows), block_finder)
                start += int(block.rows.size.rows)
        else:
            for rows, _ in chunks(task, task.read(build), task.memory_limit):
                yield _BuildChunk(rows.rechunk(), matched_from(start, rows), None)
                start += rows.height

    def unpaired_output(side: int, rows: pl.DataFrame, matched: Matched | None) -> Batches:
        """Yields what an outer, semi or anti join gives of rows that have met all the other side."""
        if matched is None:
            return
        if side == spec.counted_side:
            task.meter(operator).matched_rows += int(matched.sum())
        if spec.keeps_unmatched[side] and not matched.all():
            yield spec.padded(rows.filter(~matched))
        elif spec.is_semi and side == 0:
            yield rows.filter(matched)

    takes_single_batches = spec.stops_early and isinstance(build, InMemory)
    chunk_bytes = 0 if takes_single_batches else _probe_chunk_bytes(task, spec, build_schema, build_size, finder)
    for probe_chunk, _ in chunks(task, probe, chunk_bytes):
        probe_matched = np.zeros(probe_chunk.height, bool) if spec.tracks_matches(probe_side) else None
        for build_chunk in build_chunks(probe_chunk) if build_size.rows else ():
            yield from spec.join_frames(
                left_and_right(build_side, build_chunk.rows, probe_chunk),
                build_side,
                build_chunk.finder,
                left_and_right(build_side, build_chunk.matched, probe_matched),
                task.batch_bytes,
            )
        yield from unpaired_output(probe_side, probe_chunk, probe_matched)
        del probe_chunk  # Otherwise it would stay in memory while the next is gathered.
    if build_matched is not None:
        for build_chunk in build_chunks(None):
            yield from unpaired_output(build_side, build_chunk.rows, build_chunk.matched)


def _probe_chunk_bytes(
    task: Task, spec: JoinSpec, build_schema: Schema, build_size: Size, finder: Finder | None
) -> float:
    """Large chunks spread what each pays anew: a hash table, or weighing the build side's lists."""
    pays_nothing = finder and not any(dtype.is_nested() for dtype in build_schema.values())
    if pays_nothing and not spec.search:
        return min(task.memory_limit, task.batch_bytes / 8)  # This only joins small batches, since that copies them.
    chunk_bytes = task.batch_bytes if pays_nothing else max(MIB, PROBE_BYTES_PER_BUILD_BYTE * build_size.working)
    if spec.search:  # A search pays for a table of the build side's keys.
        chunk_bytes = max(chunk_bytes, task.batch_bytes, build_size.working)
    return min(task.memory_limit, chunk_bytes)
