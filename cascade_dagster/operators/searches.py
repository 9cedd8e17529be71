"""Finds a join's pairs by order rather than by equality: rows whose ranges meet, or the nearest row."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cascade_dagster.frames import Batches, Schema, compacted, contains, hidden, runs_of
from cascade_dagster.logical.keys import Keys, SortKey, sort
from cascade_dagster.logical.nodes import Nearest
from cascade_dagster.logical.ranges import Ends
from cascade_dagster.operators.pieces import in_order
from cascade_dagster.operators.spill import chunks, spilled, spool
from cascade_dagster.operators.tasks import Operator, Part, Task

Finder = Callable[[pl.DataFrame], Iterator[tuple[Any, Any]]]
"""For streamed rows: the numbers of some of them, and of the held row that each may match."""

_START, _END, _ROW, _HELD, _GROUP = map(hidden, ("start", "end", "row", "held", "group"))
_MOST_PAIRS = 1 << 17
_FEW_FOR_A_KEY = 32  # up to here, testing each pair with equal keys is the faster


class Block(NamedTuple):
    """Held rows, which can match only rows whose ranges meet this one. An end that is None is open."""

    rows: Part
    start: pl.Series | None = None
    end: pl.Series | None = None


@dataclass(frozen=True)
class Search(ABC):
    keys: tuple[Keys, ...]
    nulls_equal: bool
    ranges: Ends

    @abstractmethod
    def finder(self, side: int, held: pl.DataFrame, block: Block | None = None) -> Finder | None: ...

    def _with_ends(self, side: int, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns(self.ranges.starts[side].alias(_START), self.ranges.ends[side].alias(_END))

    def _narrow(self, side: int, rows: pl.DataFrame, number: str) -> pl.DataFrame:
        """Just the numbers, keys and ends of the rows that can match."""
        keys = [pl.col(key).alias(str(place)) for place, key in enumerate(self.keys[side])]
        narrow = self._with_ends(side, rows).select(*keys, _START, _END).with_row_index(number)
        return narrow.drop_nulls([_START, _END] if self.nulls_equal else None)

    @property
    def _on(self) -> list[str]:
        return [str(place) for place in range(len(self.keys[0]))]

    def in_order(
        self, task: Task, operator: Operator, side: int, rows: Batches, schema: Schema, ties: Sequence[str] = ()
    ) -> Batches:
        schema = dict(self._with_ends(side, pl.DataFrame(schema=schema)).schema)
        part = spool(task, operator, schema, (self._with_ends(side, each) for each in rows), 0)
        ordered = in_order(task, operator, part, schema, tuple(map(SortKey, [_START, *ties])))
        return (each.drop(_START, _END) for each in ordered)

    def blocks(self, task: Task, operator: Operator, side: int, held: Part, schema: Schema) -> list[Block]:
        """For held rows that do not fit. They and the streamed ones are sorted, so that each chunk needs few blocks."""
        writer, ends = task.block_writer(task.own_disk), []
        for number, (rows, start, end) in enumerate(self._spans(task, operator, side, held, schema)):
            writer.write(rows, number)
            ends.append((start, end))
        parts = spilled(task, operator, writer).by_partition(len(ends))
        return [Block(part, *own) for part, own in zip(parts, ends, strict=True)]

    def _spans(
        self, task: Task, operator: Operator, side: int, held: Part, schema: Schema
    ) -> Iterator[tuple[pl.DataFrame, pl.Series | None, pl.Series | None]]:
        for rows, _ in chunks(task, self.in_order(task, operator, side, task.read(held), schema), task.hold / 2):
            yield rows, *self._span(side, rows)

    def _span(self, side: int, rows: pl.DataFrame) -> tuple[pl.Series, pl.Series]:
        ends = self._with_ends(side, rows)
        return ends[_START].bottom_k(1), ends[_END].top_k(1)

    def meeting(self, side: int, rows: pl.DataFrame) -> Callable[[Block], bool]:
        """Whether a block of the other side may match these rows."""
        start, end = self._span(side, rows)
        return lambda block: bool(
            (block.start is None or (block.start <= end).any()) and (block.end is None or (block.end >= start).any())
        )


@dataclass(frozen=True)
class Overlaps(Search):
    """Held ranges in the order of their starts have a run of candidates for any range, if their ends rise with them.

    A long range among short ones would lengthen every run. So they go in classes, by how far out of order each end is.
    """

    def finder(self, side: int, held: pl.DataFrame, block: Block | None = None) -> Finder | None:
        own, on = self._narrow(side, held, _HELD), self._on
        groups = own.group_by(on).len(_ROW).with_row_index(_GROUP) if on else None
        if groups is not None and (groups[_ROW] <= _FEW_FOR_A_KEY).all():
            return None

        def grouped(rows: pl.DataFrame) -> tuple[pl.DataFrame, Any]:
            """With the first of the ranks that each row's key has to itself."""
            if groups is None:
                return rows, 0
            rows = rows.join(groups.drop(_ROW), on, nulls_equal=self.nulls_equal, maintain_order="left")
            return rows, rows[_GROUP].to_numpy().astype(np.int64) * (own.height + 1)

        def ranks(among: pl.Series, values: pl.Series, side: Any = "left") -> Any:
            return among.search_sorted(values, side).to_numpy().astype(np.int64)

        own, first = grouped(own.sort(_START))
        starts, ends = own[_START], own[_END].sort()
        low, high = first + ranks(starts, starts), first + ranks(ends, own[_END])
        order = np.lexsort((high, low))
        low, high, numbers = low[order], high[order], own[_HELD].to_numpy()[order]
        displaced = np.empty(len(order), np.int64)
        displaced[np.argsort(high, kind="stable")] = np.arange(len(order))
        displaced -= np.arange(len(order))
        sizes = np.sign(displaced) * (np.log2(np.abs(displaced) + 1) // 2).astype(np.int64)
        classes = [
            (low[at], np.maximum.accumulate(high[at]), numbers[at]) for at in (sizes == s for s in np.unique(sizes))
        ]

        def find(streamed: pl.DataFrame) -> Iterator[tuple[Any, Any]]:
            rows, first = grouped(self._narrow(1 - side, streamed, _ROW).sort(_START))  # sorted, it stays in the caches
            least, beyond = first + ranks(ends, rows[_START]), first + ranks(starts, rows[_END], "right")
            for lows, highs, held_rows in classes:
                begins = highs.searchsorted(least)
                counts = lows.searchsorted(beyond) - begins
                found = np.flatnonzero(counts > 0)
                begins, counts, own_rows = begins[found], counts[found], rows[_ROW].to_numpy()[found]
                for run in runs_of(counts, _MOST_PAIRS) if len(found) else ():
                    offsets = np.repeat(begins[run] - np.cumsum(counts[run]) + counts[run], counts[run])
                    yield np.repeat(own_rows[run], counts[run]), held_rows[offsets + np.arange(len(offsets))]

        return find


@dataclass(frozen=True)
class NearestRow(Search):
    """The right side is held. Of its rows with one key and value, the last by their other columns counts."""

    nearest: Nearest

    @classmethod
    def of(cls, keys: tuple[Keys, ...], nearest: Nearest) -> NearestRow:
        columns = (pl.col(nearest.columns[0]), pl.col(nearest.columns[1]))
        return cls(keys, False, Ends(columns, columns), nearest)

    def _ties(self, schema: Any) -> list[str]:
        own = (self.nearest.columns[1], *self.keys[1])
        return [
            name for name, dtype in schema.items() if name not in own and not contains(dtype, lambda t: t == pl.Map)
        ]

    def finder(self, side: int, held: pl.DataFrame, block: Block | None = None) -> Finder:
        own, on = self._narrow(1, held, _HELD).drop(_END), [*self._on, _START]
        if (hashes := own.select(on).hash_rows()).n_unique() < own.height:
            is_tied = hashes.is_duplicated()
            tied = own.filter(is_tied)
            others = held.select(self._ties(held.schema) or self.nearest.columns[1])[tied[_HELD]]
            order = sort(others.with_row_index(_ROW), tuple(map(SortKey, others.columns)))[_ROW]
            own = pl.concat([own.filter(~is_tied), tied[order].unique(on, keep="last")])
        own = own.sort(_START)

        def find(streamed: pl.DataFrame) -> Iterator[tuple[Any, Any]]:
            rows = self._narrow(0, streamed, _ROW).drop(_END)
            if block and block.start is not None:
                rows = rows.filter(pl.col(_START) > block.start)
            if block and block.end is not None:
                rows = rows.filter(pl.col(_START) <= block.end)
            pairs = self.nearest.joined(rows.sort(_START).lazy(), own.lazy(), _START, self._on).select(_ROW, _HELD)
            # In the streamed rows' own order, their columns are fetched at little cost.
            found, numbers = pairs.drop_nulls().collect(engine="in-memory"), np.full(streamed.height, -1, np.int64)
            numbers[found[_ROW].to_numpy()] = found[_HELD].to_numpy()
            yield (matched := np.flatnonzero(numbers >= 0).astype(np.uint32)), numbers[matched].astype(np.uint32)

        return find

    def _spans(
        self, task: Task, operator: Operator, side: int, held: Part, schema: Schema
    ) -> Iterator[tuple[pl.DataFrame, pl.Series | None, pl.Series | None]]:
        """A block starts with the last row of the one before, and answers for the values between that and its own last.

        The rows have one key. The last value of a chunk waits for the next, which may have more of it.
        """
        column, carried, start = self.nearest.columns[1], pl.DataFrame(schema=schema), None
        filled = (rows.drop_nulls(column) for rows in task.read(held))
        for rows, is_last in chunks(
            task, self.in_order(task, operator, 1, filled, schema, self._ties(schema)), task.hold / 2
        ):
            rows = pl.concat([carried, rows])
            rows = rows.filter(pl.col(column).ne_missing(pl.col(column).shift(-1)))
            if is_last or rows.height > 1:
                end = None if is_last else rows[column].slice(-2, 1)
                yield rows if is_last else rows.head(-1), start, end
                start = end
            carried = compacted(rows.tail(2))
