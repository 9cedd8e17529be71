"""Runs operators as one Polars streaming query. If that errs or outgrows its memory, they run one by one instead.

So an error is always raised by its own operator, with its pipe stage, and whatever does not fit is spilled.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, takewhile
from typing import cast

import polars as pl

from cascade_dagster.errors import LIBRARY_ERRORS
from cascade_dagster.frames import MIB, TEXT, Batches, Schema, Size, hidden, typical_width
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.joins import CoGroup, Joining
from cascade_dagster.operators.reading import Read, first_read, with_parts
from cascade_dagster.operators.reducers import Combine, Reduce, Reducing
from cascade_dagster.operators.rowwise import Evaluating, Filter, Pick
from cascade_dagster.operators.tasks import Operator, Task

LONG_TEXT = 256
_ROW = hidden("row")
_CHECKED_EVERY = 1 << 16
_KEY_BYTES = 32  # Polars holds a key in its buffer, its table and its result
_MOST_HELD = 48 * MIB
_FILTERING_FACTOR, _AGGREGATING_FACTOR = 3, 12
QUERY_SHARE, STATE_SHARE = 0.8, 0.15
"""The parts of an operator's memory that one query may take, and that the states of earlier queries may."""


class _TooLargeError(Exception):
    pass


@node
class Fused(Operator):
    """With `room`, its input is one query, during which the process may grow by that much.

    Otherwise its input is row-wise, and is run on as many of its splits at a time as the task's memory allows.
    """

    room: float | None = None

    @property
    def _factor(self) -> int:
        """The more rows a partial aggregate gets at once, the fewer it leaves."""
        return _AGGREGATING_FACTOR if isinstance(self.inputs[0], Combine) else _FILTERING_FACTOR

    def reservations(self, budget: Budget) -> list[Reservation]:
        below = self.inputs[0].reservations(budget)
        if self.room:
            return below
        factor = max(self._factor, sum(each.factor for each in below))  # it runs either the query or them
        return [Reservation(factor, _MOST_HELD, sum(each.fixed for each in below))]

    def cost(self, size: Size) -> float:
        """The most memory that a query of these source rows takes, if it repeats neither text nor rows."""
        return 2 * size.bytes if not isinstance(self.inputs[0], Combine) else size.bytes + size.rows * self._added_bytes

    @cached_property
    def _added_bytes(self) -> int:
        keys = self.inputs[0].reducer.keys if isinstance(self.inputs[0], Combine) else ()
        return sum(each.added_bytes for each in self.tree()) + _KEY_BYTES * len(keys)

    def room_with(self, hold: float) -> float:
        return self._factor * min(hold, _MOST_HELD)

    def batches(self, task: Task) -> Batches:
        top = self.inputs[0]
        if self.room:
            return self._run(task, top, self.room)
        results = self._split_by_split(task)
        return (
            _merged(task, top, results, self.room_with(task.hold) * STATE_SHARE)
            if isinstance(top, Combine)
            else results
        )

    def _split_by_split(self, task: Task) -> Batches:
        pending, room = list(first_read(self).parts), self.room_with(task.hold)
        limit = room * QUERY_SHARE
        while pending:
            count = sum(1 for _ in takewhile(limit.__ge__, accumulate(self.cost(part.size) for part in pending)))
            pipeline, failures = with_parts(self.inputs[0], pending[: count or 1]), task.meter(self).unfused
            del pending[: count or 1]
            yield from self._run(task, pipeline, room) if count else task.pull(pipeline)
            limit /= 2 if task.meter(self).unfused > failures else 1

    def _run(self, task: Task, top: Operator, room: float) -> Batches:
        query, rows = _Query(task, top, room, is_alone=self.room is not None), None
        with suppress(_TooLargeError, OSError, *LIBRARY_ERRORS):
            rows = query.build().collect(engine="streaming")
        task.memory_growth()
        if rows is None:
            task.meter(self).unfused += 1
            yield from task.pull(top)
            return
        for read in (each for each in top.tree() if isinstance(each, Read)):
            task.meter(self).rows_in += int(read.size.rows)
            task.meter(read).rows_out += int(read.size.rows)
        yield rows


def _merged(task: Task, combine: Combine, states: Batches, limit: float) -> Batches:
    """Between two queries their memory is free, so the states are merged then, for as long as they stay few."""
    kept, size, merged = list[pl.DataFrame](), 0.0, 0.0
    for state in states:
        kept.append(state)
        if (size := size + Size.of(state).working) > 1.5 * merged:
            kept = [combine.reducer.merge(pl.concat(kept), task)] if len(kept) > 1 else kept
            size = merged = Size.of(kept[0]).working
        if size > limit:
            yield from kept
            kept, size, merged = [], 0, 0
    yield from kept


class _Query:
    """Sources' sizes bound neither repeated text nor a join's rows, so the query is watched as it runs."""

    def __init__(self, task: Task, top: Operator, room: float, *, is_alone: bool) -> None:
        self.task, self.top, self.room, self.is_alone = task, top, room, is_alone
        self.arrived, self.built = Size(), dict[Operator, pl.LazyFrame]()
        self.counting = threading.Lock()  # batches arrive on Polars' threads
        # A sieve drops, before an aggregate, the rows whose groups the join above it would not want.
        self.sieves = {found[0]: (each, found[1]) for each in top.tree() if (found := _partly_wanted(each))}

    def _check(self, operator: Operator, rows: float, text_bytes: float, held: float = 0) -> None:
        """Polars builds a join's table and an aggregate's result after the last row, so they are counted ahead."""
        ahead = rows * operator.added_bytes + held if isinstance(operator, CoGroup | Reducing) else 0
        grown = self.task.memory_growth() if self.is_alone else 0
        if self.task.state.stopped or max(grown + text_bytes * pl.thread_pool_size(), ahead) > self.room:
            raise _TooLargeError

    def _arrive(self, batch: pl.DataFrame) -> pl.DataFrame:
        size = Size.of(batch)
        with self.counting:
            total = self.arrived = self.arrived + size
        # Text beyond the usual length may be in keys, which are held three times.
        held = total.bytes + 2 * max(0, total.bytes - total.rows * typical_width(batch.schema))
        self._check(self.top, total.rows, size.bytes, held if self.top.added_bytes and not self.is_alone else 0)
        return batch

    def build(self, operator: Operator | None = None) -> pl.LazyFrame:
        operator = operator or self.top
        for child in operator.inputs:  # in turn, since a sieve on the right changes the left
            self.built[child] = self.build(child)
        inputs = [self.built[child] for child in operator.inputs]
        if operator in self.sieves:
            join, keys = self.sieves[operator]
            left = join.inputs[0]
            self.built[left] = _watched(self.built[left], left.schema, partial(self._check, join)).cache()
            wanted = self.built[left].select(pl.col(theirs).alias(own) for own, theirs in keys.items())
            inputs[0] = inputs[0].join(wanted, list(keys), how="semi", nulls_equal=True)
        for side, child in enumerate(operator.inputs):
            if operator is self.top and isinstance(operator, Reducing):
                inputs[side] = inputs[side].map_batches(self._arrive, streamable=True, validate_output_schema=False)
            elif _needs_watching(operator, child):
                inputs[side] = _watched(inputs[side], child.schema, partial(self._check, operator))
        rows = operator.query(self.task, inputs)
        found = rows.collect_schema()  # a needless cast would keep filters from the scan
        if list(found.items()) == list(operator.schema.items()):
            return rows
        columns = operator.schema.items()
        return rows.select(
            pl.col(name) if found[name] == dtype else pl.col(name).cast(dtype) for name, dtype in columns
        )


def _partly_wanted(join: Operator) -> tuple[Operator, dict[str, str]] | None:
    """An aggregate that is joined on its keys to filtered rows need only make their groups.

    Gives its first step, and for each of its keys the left side's.
    """
    if not isinstance(join, CoGroup) or join.spec.unmatched[1]:
        return None
    below, keys = join.inputs[1], dict(zip(join.spec.keys[1], join.spec.keys[0], strict=True))
    while isinstance(below, Filter) or (isinstance(below, Pick) and all(below.passes[key] == key for key in keys)):
        below = below.inputs[0]
    is_filtered = any(isinstance(each, Filter) for each in join.inputs[0].tree())
    if not (is_filtered and isinstance(below, Reduce) and keys.keys() <= set(below.reducer.keys)):
        return None
    is_second_step = isinstance(below.inputs[0], Reduce) and below.inputs[0].tag.origin == below.tag.origin
    return below.inputs[0] if is_second_step else below, keys


def _needs_watching(operator: Operator, child: Operator) -> bool:
    """Where memory can grow. Also above a join whose rows a filter drops, so that it can be interrupted."""
    has_joins = any(isinstance(each, Joining) for each in child.tree())
    if isinstance(operator, CoGroup | Reducing):
        return has_joins or any(dtype in TEXT for dtype in child.schema.values())
    return isinstance(operator, Evaluating) and (operator.works_on_text or (has_joins and isinstance(operator, Filter)))


def _watched(rows: pl.LazyFrame, schema: Schema, check: Callable[[int, float], None]) -> pl.LazyFrame:
    """Checks now and then, and at any long text. A map would hide Polars' estimates from the joins above it.

    So it is a filter that keeps every row, held in place by the row's number.
    """

    def passes(columns: Sequence[pl.Series]) -> pl.Series:
        numbers, *lengths = columns
        check(cast(int, numbers.max() or 0), sum(float(each.cast(pl.Int64).sum()) for each in lengths))
        return numbers.is_not_null()

    lengths = [pl.col(name).cast(pl.Binary).bin.size() for name, dtype in schema.items() if dtype in TEXT]
    is_due = pl.any_horizontal(pl.col(_ROW) % _CHECKED_EVERY == 0, *(length > LONG_TEXT for length in lengths))
    checked = pl.map_batches([_ROW, *lengths], passes, pl.Boolean, is_elementwise=True)
    return rows.with_row_index(_ROW, 1).filter(pl.when(is_due).then(checked).otherwise(True)).drop(_ROW)
