"""Work that can be done in parts and merged: aggregates, `unique` and top-N."""

from __future__ import annotations

import functools
import math
import pickle
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import cloudpickle
import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size, empty, is_flat
from cascade_dagster.columns.keys import Keys, Order, canonical, sort
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.aggregations.base import STATE_BYTES, Contest, Shortcut
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.aggregate.group_tables import (
    ContestLayout,
    GroupTable,
    Room,
    TableLayout,
    TotalsLayout,
    filled_tables,
)
from cascade_dagster.operators.aggregate.heavy_keys import HeavyKeys
from cascade_dagster.operators.aggregate.spilled_states import SpilledStates
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.pieces import Piece
from cascade_dagster.operators.python.calls import Values, user_error
from cascade_dagster.operators.scan.reading import Read
from cascade_dagster.operators.spill import InMemory, chunks, load
from cascade_dagster.operators.tasks import Operator, Task
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS

_TABLE_FACTOR = 2  # A table that grows is copied.


@dataclass(frozen=True)
class Reducer(ABC):
    """Reduces groups in three steps: `partial` makes a state for each key, `merge` combines states, `finish` ends.

    `task` is None only when a step is called on no rows, to find its schema.
    """

    keys: Keys

    @abstractmethod
    def partial(self, rows: pl.DataFrame, task: Task | None) -> pl.DataFrame: ...

    def merge(self, states: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        return self.partial(states, task)

    def finish(self, states: pl.DataFrame, task: Task) -> pl.DataFrame:
        return states

    def at_once(self, rows: pl.DataFrame, task: Task, *, are_states: bool) -> pl.DataFrame:
        """Returns the results, where these are all the rows or states of their keys."""
        states = self.merge(rows, task) if are_states else self.partial(rows, task)
        return self.finish(states, task)

    def query(self, rows: pl.LazyFrame, *, finishes: bool) -> pl.LazyFrame:
        """Returns a Polars query for the states, or the results if it `finishes`. The reducer must call no Python."""
        raise NotImplementedError

    def table_layout(self, schema: Schema, *, are_states: bool) -> TableLayout | None:
        """Returns how the compiled hash table makes states of these rows, or merges these states, if it can."""
        return None

    def with_shortcuts(self, ruled_out: Collection[str] = ()) -> tuple[Reducer, Sequence[Shortcut]]:
        """Returns a faster reducer, and the assumptions that the rows must meet. None is about `ruled_out` columns."""
        return self, ()

    @property
    def key_columns(self) -> Keys:
        """The columns of its input that tell its groups apart."""
        return self.keys

    @property
    def calls_python(self) -> bool:
        return False

    @property
    def state_bytes(self) -> int:
        """What a group's state takes beyond the row that began it."""
        return 0

    @property
    def is_ordered(self) -> bool:
        """Whether it sorts each group's rows."""
        return False

    @property
    def rows_per_group(self) -> int:
        """The most rows that it gives for one key."""
        return 1

    def picks_arbitrary_row(self, schema: Schema) -> bool:
        """Returns whether it keeps one of a key's rows, which may differ in the other columns of the schema."""
        return False

    def state_schema(self, rows: Schema) -> Schema:
        return dict(self.partial(empty(rows), None).schema)


@dataclass(frozen=True)
class Merging(Reducer):
    """Reduces rows that are already the states of `inner`."""

    inner: Reducer

    def partial(self, rows: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        return self.inner.merge(rows, task)

    def finish(self, states: pl.DataFrame, task: Task) -> pl.DataFrame:
        return self.inner.finish(states, task)

    def at_once(self, rows: pl.DataFrame, task: Task, *, are_states: bool) -> pl.DataFrame:
        return self.inner.at_once(rows, task, are_states=True)

    def query(self, rows: pl.LazyFrame, *, finishes: bool) -> pl.LazyFrame:
        """This is right only if the `partial` of `inner` is the same step as its `merge`."""
        return self.inner.query(rows, finishes=finishes)

    def table_layout(self, schema: Schema, *, are_states: bool) -> TableLayout | None:
        return self.inner.table_layout(schema, are_states=True)

    @property
    def calls_python(self) -> bool:
        return self.inner.calls_python

    @property
    def state_bytes(self) -> int:
        return self.inner.state_bytes

    def picks_arbitrary_row(self, schema: Schema) -> bool:
        return self.inner.picks_arbitrary_row(schema)


@dataclass(frozen=True)
class KeepOne(Reducer):
    """Keeps one row for each key, for `unique`: the first or last in `order`, or without one, any."""

    order: Order = ()
    keep: Any = "first"

    @property
    def is_ordered(self) -> bool:
        return bool(self.order)

    def picks_arbitrary_row(self, schema: Schema) -> bool:
        return len(self.keys) < len(schema)

    def partial(self, rows: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        if not self.order:
            return self.query(rows.lazy(), finishes=False).collect()
        return sort(self._contenders(rows.lazy()).collect(), self.order).unique(self.keys, keep=self.keep)

    def table_layout(self, schema: Schema, *, are_states: bool) -> TableLayout | None:
        # The table's own keys have lost the sign of a zero, so rows with floats are kept as they came.
        if list(self.keys) == list(schema) and not any(dtype.is_float() for dtype in schema.values()):
            return TotalsLayout.of({key: key for key in self.keys}, (), schema)
        contest = None
        if self.order:
            contest = Contest(self.order[0] if self.keep == "first" else self.order[0].reversed())
        return ContestLayout.of(self.keys, contest, schema, states_are_rows=True)

    def _contenders(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Only the rows at a key's extreme of the first sort column, or with a null there, are worth sorting."""
        first = self.order[0]
        value, dtype = pl.col(first.column), rows.collect_schema()[first.column]
        greatest = value.nan_max() if dtype.is_float() else value.max()
        best = greatest if first.descending == (self.keep == "first") else value.min()
        return rows.filter((value == best.over(self.keys)).fill_null(True)) if is_flat({"": dtype}) else rows

    def query(self, rows: pl.LazyFrame, *, finishes: bool) -> pl.LazyFrame:
        if not self.order:
            return rows.unique(self.keys)
        return sort(self._contenders(rows), self.order).unique(self.keys, keep=self.keep)


@dataclass(frozen=True)
class KeepBest(Reducer):
    """Keeps the first `rows` in `order`, for top-N."""

    order: Order
    rows: int

    @property
    def is_ordered(self) -> bool:
        return bool(self.order)

    @property
    def rows_per_group(self) -> int:
        return self.rows

    def partial(self, rows: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        first = self.order[0]
        if len(self.order) > 1 and rows.height > 2 * self.rows > 0 and is_flat({"": rows[first.column].dtype}):
            # One column rules most rows out, and is far faster to rank than several.
            values = rows[first.column]
            if first.descending:
                is_near = values >= values.top_k(self.rows).sort(nulls_last=True).head(1)
            else:
                is_near = values <= values.bottom_k(self.rows).sort(descending=True, nulls_last=True).head(1)
            rows = rows.filter(is_near.fill_null(True))
        return sort(rows.lazy(), self.order).head(self.rows).collect(engine="in-memory")


@dataclass(frozen=True)
class InPython:
    """The key of a user's aggregator in the shipped code, the state column that it works on, and its result's type."""

    aggregator: str = field(metadata=DECIDES_NO_ROWS)  # The stage's digest covers the aggregator itself.
    state: str
    returns: pl.DataType


@dataclass(frozen=True)
class Aggregating(Reducer):
    """Computes aggregations with Polars expressions: `partials` make the state columns, and `merges` combine them."""

    partials: tuple[pl.Expr, ...]
    merges: tuple[pl.Expr, ...]
    results: Mapping[str, pl.Expr] | None
    """Each result as an expression of the states. With None, it finishes with the states themselves."""
    order: Order = ()
    in_python: tuple[InPython, ...] = ()
    exact: frozenset[str] = frozenset()
    """The results that can fail only by overflowing."""
    whole: Aggregating | None = None
    """A faster reducer, for when all of a key's rows are at hand."""
    shortcuts: tuple[Shortcut, ...] = ()
    ordered_states: frozenset[str] = frozenset()
    """The states that need the rows in `order`."""
    contest: Contest | None = None

    @property
    def is_ordered(self) -> bool:
        return bool(self.order)

    @property
    def calls_python(self) -> bool:
        return bool(self.in_python)

    @property
    def state_bytes(self) -> int:
        return STATE_BYTES * len(self.partials) if self.keys else 0

    def with_shortcuts(self, ruled_out: Collection[str] = ()) -> tuple[Aggregating, Sequence[Shortcut]]:
        taken = [shortcut for shortcut in self.shortcuts if shortcut.column not in ruled_out]
        faster = {name: expr.alias(name) for shortcut in taken for name, expr in shortcut.partial.items()}
        partials = tuple(faster.get(expr.meta.output_name(), expr) for expr in self.partials)
        whole = self.whole and self.whole.with_shortcuts(ruled_out)[0]
        order = self.order if self.ordered_states - faster.keys() else ()
        return replace(self, partials=partials, whole=whole, shortcuts=(), order=order), taken

    def partial(self, rows: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        reducer, _ = self.with_shortcuts([shortcut.column for shortcut in self.shortcuts if shortcut.load(rows) > 1])
        states = reducer.query(sort(rows, reducer.order).lazy(), finishes=False).collect()
        return self._call_aggregators(states, task, is_partial=True)

    def merge(self, states: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        merged = _grouped(states.lazy(), self.keys, self.merges).collect()
        return self._call_aggregators(merged, task, is_partial=False).select(states.columns)

    def query(self, rows: pl.LazyFrame, *, finishes: bool) -> pl.LazyFrame:
        if finishes and self.whole:
            return self.whole.query(rows, finishes=True)
        states = _grouped(rows, self.keys, self.partials)
        if not finishes or self.results is None:
            return states
        schema = rows.collect_schema()
        return states.select(*(canonical(pl.col(key), schema[key]) for key in self.keys), **self.results)

    def table_layout(self, schema: Schema, *, are_states: bool) -> TableLayout | None:
        if self.contest and not are_states:
            return ContestLayout.of(self.keys, self.contest, schema, states_are_rows=False)
        return TotalsLayout.of({key: key for key in self.keys}, self.merges if are_states else self.partials, schema)

    def at_once(self, rows: pl.DataFrame, task: Task, *, are_states: bool) -> pl.DataFrame:
        reducer = self if are_states else self.whole or self
        return Reducer.at_once(reducer, rows, task, are_states=are_states)

    def _call_aggregators(self, groups: pl.DataFrame, task: Task | None, is_partial: bool) -> pl.DataFrame:
        """Replaces each list of values, or of states, that Polars has collected for a user's aggregator by a state."""
        for call in self.in_python:
            states: list[bytes | None] = [None] * groups.height
            if task:
                aggregator = task.code.functions[call.aggregator]
                step = aggregator.partial if is_partial else _state_merger(aggregator)
                states = _pickled_states(aggregator, step, Values(task).of(groups[call.state]))
            groups = groups.with_columns(pl.Series(call.state, states, pl.Binary))
        return groups

    def finish(self, states: pl.DataFrame, task: Task) -> pl.DataFrame:
        if self.results is None:
            return states
        for call in self.in_python:
            states = states.with_columns(_finished(call, states[call.state], task))
        columns = [states.select(canonical(pl.col(key), states[key].dtype)).to_series() for key in self.keys]
        for name, result in self.results.items():
            try:
                columns.append(states.select(result.alias(name)).to_series())
            except (pl.exceptions.InvalidOperationError, pl.exceptions.ComputeError):
                if name not in self.exact:
                    raise
                raise CascadeError(
                    f"overflow: a total of {name!r} does not fit in 64 bits (38 digits for decimals)"
                ) from None
        return pl.DataFrame(columns)


def _grouped(rows: pl.LazyFrame, keys: Keys, exprs: tuple[pl.Expr, ...]) -> pl.LazyFrame:
    return rows.group_by(keys).agg(exprs) if keys else rows.select(exprs)


def _state_merger(aggregator: Any) -> Callable[[list[bytes]], Any]:
    return lambda states: (
        functools.reduce(aggregator.merge, map(pickle.loads, states)) if states else aggregator.partial([])
    )


def _pickled_states(aggregator: Any, step: Callable[[Any], Any], groups: Any) -> list[Any]:
    return _apply(aggregator, lambda values: bytes(cloudpickle.dumps(step(values))), groups)


def _finished(call: InPython, states: pl.Series, task: Task) -> pl.Series:
    aggregator, values = task.code.functions[call.aggregator], Values(task)
    fit = values.fitter(call.returns)
    results = _apply(aggregator, lambda state: fit(aggregator.finish(pickle.loads(state))), states)
    return values.series(call.state, results, call.returns)


def _apply(aggregator: Any, step: Callable[[Any], Any], values: Any) -> list[Any]:
    try:
        return [step(value) for value in values]
    except Exception as error:
        raise user_error(aggregator, error, "a group") from error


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

    @property
    def breaks_ties_freely(self) -> bool:
        return self.reducer.is_ordered or self.reducer.picks_arbitrary_row(self.schema)

    @property
    def accumulates(self) -> bool:
        return True

    @property
    def calls_python(self) -> bool:
        return self.reducer.calls_python

    @property
    def is_repeatable(self) -> bool:
        return not (self.calls_python or self.is_opaque)

    @property
    def added_bytes(self) -> int:
        """Any row may be a group of its own."""
        return self.reducer.state_bytes + STATE_BYTES if self.reducer.keys else 0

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
        for table, is_last in filled_tables(self.layout, task.input(self), limit, groups, to_states):
            heavy.see_table(table)
            yield table, is_last
            del table
        heavy.report(task)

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
    gains_from_fusion: ClassVar[bool] = True

    def query(self, task: Task, inputs: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
        return self.reducer.query(inputs[0], finishes=False)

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
class Reduce(Reducing):
    """The final aggregate: it finishes each key, from rows or else from states, and spills states that do not fit.

    Above a query it has several `shares` of memory, since it works only while the query's own is free.
    """

    from_rows: bool
    expected: float
    always_one_row: bool = False
    shares: int = 1

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(factor=_TABLE_FACTOR if self.layout else 5, expected=self.expected / self.shares)

    def query(self, task: Task, inputs: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
        return self.reducer.query(inputs[0], finishes=True)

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
                spill.write(table.states(task.batch_bytes))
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
        reducer, task = self.reducer, task.with_memory_limit(task.memory_limit * self.shares)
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
                spill.write([state])
                del state
                spill.write(step(rest, task) for rest, _ in incoming)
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
