"""Work that can be done in parts and merged: aggregates, `unique` and top-N."""

from __future__ import annotations

import functools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import polars as pl

from cascade_dagster.columns.frames import Schema, empty, is_flat
from cascade_dagster.columns.keys import Keys, Order, canonical, sort
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.aggregations.base import STATE_BYTES, Contest, Shortcut
from cascade_dagster.operators.aggregate.group_tables import (
    ContestLayout,
    TableLayout,
    TotalsLayout,
)
from cascade_dagster.operators.python.calls import Values, user_error
from cascade_dagster.operators.tasks import Task
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS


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

    def table_layout(self, schema: Schema, *, are_states: bool) -> TableLayout | None:
        """Returns how the compiled hash table makes states of these rows, or merges these states, if it can."""
        return None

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
            return rows.lazy().unique(self.keys).collect()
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

    def partial(self, rows: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        taken = [shortcut for shortcut in self.shortcuts if shortcut.holds_for(rows)]
        faster = {name: expr.alias(name) for shortcut in taken for name, expr in shortcut.partial.items()}
        partials = tuple(faster.get(expr.meta.output_name(), expr) for expr in self.partials)
        order = self.order if self.ordered_states - faster.keys() else ()
        states = _grouped(sort(rows, order).lazy(), self.keys, partials).collect()
        return self._call_aggregators(states, task, is_partial=True)

    def merge(self, states: pl.DataFrame, task: Task | None) -> pl.DataFrame:
        merged = _grouped(states.lazy(), self.keys, self.merges).collect()
        return self._call_aggregators(merged, task, is_partial=False).select(states.columns)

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
        with suppress(pl.exceptions.InvalidOperationError, pl.exceptions.ComputeError):
            return pl.DataFrame([*columns, *states.select(result.alias(name) for name, result in self.results.items())])
        for name, result in self.results.items():  # One by one, the result that fails can be named.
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
