"""Runs operators as one Polars streaming query. If that errs or outgrows its memory, they run one by one instead.

So an error is always raised by its own operator, with its pipe stage, and whatever does not fit is spilled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import polars as pl

from cascade_dagster.errors import LIBRARY_ERRORS
from cascade_dagster.frames import MIB, TEXT, Batches, Schema, Size, hidden
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.joins import CoGroup, Joining
from cascade_dagster.operators.reading import Read
from cascade_dagster.operators.reducers import Reduce, Reducing
from cascade_dagster.operators.rowwise import Evaluating, Filter, Pick
from cascade_dagster.operators.tasks import Operator, Task, substituted

LONG_TEXT = 256
_ROW = hidden("row")
_CHECKED_EVERY = 1 << 16
_MOST_AT_ONCE = 128 * MIB
_ROOM_PER_HOLD = 3


class _TooLargeError(Exception):
    pass


@node
class Fused(Operator):
    """With `room`, its input is one query, during which the process may grow by that much.

    Otherwise its input is row-wise, and is run on as many of its splits at a time as the task's memory allows.
    """

    room: float | None = None

    def reservations(self, budget: Budget) -> list[Reservation]:
        below = self.inputs[0].reservations(budget)
        if self.room:
            return below
        factor = max(_ROOM_PER_HOLD + 1, sum(each.factor for each in below))  # it runs either the query or them
        return [Reservation(factor, _MOST_AT_ONCE, sum(each.fixed for each in below))]

    def batches(self, task: Task) -> Batches:
        if self.room:
            return self._run(task, self.inputs[0], self.room)
        return self._split_by_split(task, next(each for each in self.tree() if isinstance(each, Read)))

    def _split_by_split(self, task: Task, read: Read) -> Batches:
        hold, added = min(task.hold, _MOST_AT_ONCE), sum(each.added_bytes for each in self.tree())
        pending, limit = list(read.parts), 2.0 * hold
        while pending:
            count, total = 0, 0.0
            while count < len(pending) and (total := total + _cost(pending[count].size, added)) <= limit:
                count += 1
            some = replace(read, parts=tuple(pending[: max(count, 1)]))
            pipeline = substituted(self.inputs[0], {cast(Operator, read): cast(Operator, some)}.get)
            del pending[: len(some.parts)]
            given_up = task.meter(self).unfused
            yield from self._run(task, pipeline, _ROOM_PER_HOLD * hold) if count else task.pull(pipeline)
            limit /= 2 if task.meter(self).unfused > given_up else 1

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


def _cost(size: Size, added_bytes: int) -> float:
    return size.bytes + size.rows * added_bytes


class _Query:
    """Sources' sizes bound neither repeated text nor a join's rows, so the query is watched as it runs."""

    def __init__(self, task: Task, top: Operator, room: float, *, is_alone: bool) -> None:
        self.task, self.top, self.room, self.is_alone = task, top, room, is_alone
        self.arrivals, self.built = list[Size](), dict[Operator, pl.LazyFrame]()
        self.sieves = {found[0]: (each, found[1]) for each in top.tree() if (found := _partly_wanted(each))}

    def _check(self, operator: Operator, rows: float, text_bytes: float, held: float = 0) -> None:
        """Polars builds a join's table and an aggregate's result after the last row, so they are counted ahead."""
        ahead = rows * operator.added_bytes + held if isinstance(operator, CoGroup | Reducing) else 0
        grown = self.task.memory_growth() if self.is_alone else 0
        if self.task.state.stopped or max(grown + text_bytes * pl.thread_pool_size(), ahead) > self.room:
            raise _TooLargeError

    def _arrive(self, batch: pl.DataFrame) -> pl.DataFrame:
        self.arrivals.append(size := Size.of(batch))
        total = sum(self.arrivals, Size())
        self._check(self.top, total.rows, size.bytes, total.bytes if self.top.added_bytes and not self.is_alone else 0)
        return batch

    def build(self, operator: Operator | None = None) -> pl.LazyFrame:
        operator = operator or self.top
        inputs = []
        for child in operator.inputs:  # in turn: a sieve on the right needs the left, and changes it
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
    """A filter could drop a join's rows unseen for hours."""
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
