"""The operators that run a reducer: the partial aggregate before a shuffle, and the final one."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import field, replace
from typing import ClassVar

import polars as pl

from cascade_dagster.columns.frames import TEXT, Batches, Schema, Size, empty
from cascade_dagster.connectors.formats.parquet.text_codes import TextCodes
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.aggregate.group_tables import (
    GroupTable,
    Room,
    TableLayout,
    TotalsLayout,
    filled_tables,
)
from cascade_dagster.operators.aggregate.heavy_keys import HeavyKeys
from cascade_dagster.operators.aggregate.reducers import Reducer
from cascade_dagster.operators.aggregate.spilled_states import SpilledStates
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.pieces import Piece
from cascade_dagster.operators.scan.pushdown import with_text_codes
from cascade_dagster.operators.scan.reading import Read
from cascade_dagster.operators.spill import InMemory, chunks, load
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

_TABLE_FACTOR = 2  # A table that grows is copied.


@node
class Reducing(Operator):
    """Runs a reducer. `is_opaque` means that one of its expressions calls the user's Python.

    With a `layout`, its input streams into the compiled hash table. Otherwise Polars reduces it chunk by chunk.
    """

    reducer: Reducer
    is_opaque: bool = False
    layout: TableLayout | None = field(default=None, metadata=DECIDES_NO_ROWS)
    expected_groups: float = field(default=0, metadata=DECIDES_NO_ROWS)
    """How many groups a task's table should have room for from the start."""
    groups_per_row: float = field(default=0, metadata=DECIDES_NO_ROWS)
    """The same for a task that reads a shuffle, for each of its rows."""
    takes_text_codes: bool = field(default=False, metadata=DECIDES_NO_ROWS)

    @property
    def breaks_ties_freely(self) -> bool:
        return self.reducer.is_ordered or self.reducer.picks_arbitrary_row(self.schema)

    @property
    def calls_python(self) -> bool:
        return self.reducer.calls_python

    @property
    def is_repeatable(self) -> bool:
        return not (self.calls_python or self.is_opaque)

    @property
    def _shuffled_rows(self) -> float:
        return sum(operator.size.rows for operator in self.tree() if isinstance(operator, Read) and operator.shuffle)

    def _heavy_keys(self) -> HeavyKeys:
        """Returns a counter of the heavy keys in its rows, which is idle if a shuffle has found those already."""
        return HeavyKeys(self, () if self._shuffled_rows else self.reducer.keys)

    def rows(self, task: Task) -> Batches:
        heavy = self._heavy_keys()
        yield from map(heavy.see, task.input(self))
        heavy.report(task)

    def tables(self, task: Task, limit: float, *, are_states: bool) -> Iterator[tuple[GroupTable, bool]]:
        """Yields a table of the input's groups each time that one fills `limit`, and whether it is the last."""
        assert self.layout is not None
        heavy = HeavyKeys(self, ()) if are_states else self._heavy_keys()
        to_states = functools.partial(self.reducer.merge if are_states else self.reducer.partial, task=task)
        groups = self.expected_groups
        if self._shuffled_rows:
            groups = min(groups, self.groups_per_row * self._shuffled_rows)
        rows, layout = self._with_text_codes(self.layout)
        for table, is_last in filled_tables(layout, task.pull(rows, self), limit, groups, to_states):
            heavy.see_table(table)
            yield table, is_last
            del table
        heavy.report(task)

    def _with_text_codes(self, layout: TableLayout) -> tuple[Operator, TableLayout]:
        """Returns its input and layout with codes in place of the keys that are text, if all of those can have them."""
        plain = rows = self.inputs[0]
        if not (self.takes_text_codes and isinstance(layout, TotalsLayout)):
            return plain, layout
        all_codes = {name: TextCodes(plain.schema[name]) for name in layout.keys.values() if plain.schema[name] in TEXT}
        for name, codes in all_codes.items():
            coded = None if name in layout.totals.reads else with_text_codes(rows, name, codes)
            if coded is None:
                return plain, layout
            rows = coded
        return rows, replace(layout, text_codes=all_codes)

    def chunks(self, task: Task, rows: Batches, most_bytes: float = math.inf) -> Iterator[tuple[pl.DataFrame, bool]]:
        """Yields the rows in chunks whose states fit in memory, each with whether it is the last."""
        # Python values take several times the room of columns.
        limit = min(task.memory_limit / 4, 2 * task.batch_bytes) if self.calls_python else task.memory_limit
        # Any row may be a group, and many aggregators make its state far wider than the row.
        max_rows = 1 + task.memory_limit // max(1, self.reducer.state_bytes)
        for chunk, is_last in chunks(task, rows, min(limit, most_bytes)):
            parts = deque(chunk.iter_slices(max_rows))
            del chunk
            while parts:
                yield parts.popleft(), is_last and not parts


@node
class Combine(Reducing):
    """The partial aggregate before a shuffle: it turns each chunk of up to `most_bytes` into states.

    In more than `most_tasks` tasks, it would reduce too little.
    """

    most_bytes: float
    most_tasks: int | None = None

    is_row_wise: ClassVar[bool] = True

    def source_of(self, column: str) -> str | None:
        return column if column in self.reducer.keys and column in self.inputs[0].schema else None

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(factor=_TABLE_FACTOR if self.layout else 4, most=self.most_bytes)

    def batches(self, task: Task) -> Batches:
        if self.layout:
            for table, _ in self.tables(task, min(task.memory_limit, self.most_bytes), are_states=False):
                yield from table.states(task.batch_bytes)
                del table
            return
        for chunk, _ in self.chunks(task, self.rows(task), self.most_bytes):
            yield self.reducer.partial(chunk, task)


@node
class Finish(Operator):
    """Makes the results of states that are merged already, so that each key has one."""

    reducer: Reducer

    is_row_wise: ClassVar[bool] = True

    @property
    def is_repeatable(self) -> bool:
        return True

    def batches(self, task: Task) -> Batches:
        return (self.reducer.finish(states, task) for states in task.input(self))


@node
class Reduce(Reducing):
    """The final aggregate: it finishes each key, from rows or else from states, and spills states that do not fit."""

    from_rows: bool
    expected: float
    always_one_row: bool = False

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(factor=_TABLE_FACTOR if self.layout else 5, expected=self.expected)

    def after_combining(self, budget: Budget) -> Reduce:
        """Returns the same aggregate in two steps, the first of which can be divided among tasks."""
        schema = self.reducer.state_schema(self.inputs[0].schema)
        tag = self.tag.but("partial")
        combine = Combine(
            tag=tag,
            schema=schema,
            inputs=self.inputs,
            reducer=self.reducer,
            layout=self.layout,
            most_bytes=budget.usable,
        )
        layout = self.layout and self.reducer.table_layout(schema, are_states=True)
        return replace(self, inputs=(combine,), from_rows=False, layout=layout)

    def batches(self, task: Task) -> Batches:
        return self._in_tables(task) if self.layout else self._in_chunks(task)

    def _in_tables(self, task: Task) -> Batches:
        spill = SpilledStates(task, self, self.reducer.keys)
        for table, is_last in self.tables(task, task.memory_limit, are_states=not self.from_rows):
            if is_last and spill.is_empty:
                yield from (self.reducer.finish(states, task) for states in table.states(task.batch_bytes))
            else:
                for states in table.states(task.batch_bytes):
                    spill.write(states)
            del table
        if not spill.is_empty:
            schema = self.reducer.state_schema(self.inputs[0].schema) if self.from_rows else self.inputs[0].schema
            yield from self._from_spill(task, spill, schema)

    def _from_spill(self, task: Task, spill: SpilledStates, schema: Schema) -> Batches:
        """Merges spilled states a few keys at a time."""
        layout = self.layout and self.reducer.table_layout(schema, are_states=True)
        merge = functools.partial(self.reducer.merge, task=task)
        # A table takes more room than its states do, and Polars needs a larger multiple of the limit.
        task = task.with_memory_limit(task.memory_limit // 2) if self.layout else task
        for piece in spill.pieces(task):
            if layout is None or piece.key is not None:
                yield self.reducer.finish(self._merged(task, piece, schema), task)
                continue
            table = layout.start(Room(), merge)
            for states in task.read(piece.parts[0]):
                table.add(states)
            yield from (self.reducer.finish(states, task) for states in table.states(task.batch_bytes))

    def _in_chunks(self, task: Task) -> Batches:
        rows = self.rows(task) if self.from_rows else task.input(self)
        reducer = self.reducer
        step = reducer.partial if self.from_rows else reducer.merge
        incoming, state = self.chunks(task, rows), None
        for chunk, is_last in incoming:
            if is_last and state is None:
                yield reducer.at_once(chunk, task, are_states=not self.from_rows)
                return
            reduced = step(chunk, task)
            del chunk
            state = reduced if state is None else reducer.merge(pl.concat([state, reduced]), task)
            del reduced
            if reducer.calls_python and not reducer.keys and Size.of(state).working > task.memory_limit:
                raise Piece([InMemory(state)]).too_large(task, "the aggregator")
            if not is_last and Size.of(state).working > task.memory_limit / 2 and reducer.keys:
                schema, spill = dict(state.schema), SpilledStates(task, self, reducer.keys)
                spill.write(state)
                del state
                for rest, _ in incoming:
                    spill.write(step(rest, task))
                    del rest  # Otherwise it would stay in memory while the next is gathered.
                yield from self._from_spill(task, spill, schema)
                return
        if state is None and self.always_one_row:
            state = step(empty(self.inputs[0].schema), task)
        if state is not None:
            yield reducer.finish(state, task)

    def _merged(self, task: Task, piece: Piece, schema: Schema) -> pl.DataFrame:
        if piece.key is None:
            return self.reducer.merge(load(task, piece.parts[0], schema), task)
        state = empty(schema)
        for chunk, _ in chunks(task, task.read(piece.parts[0]), task.memory_limit / 2):
            state = self.reducer.merge(pl.concat([state, chunk]), task)
            if Size.of(state).working > task.memory_limit:
                raise piece.too_large(task, "the aggregator")
        return state
