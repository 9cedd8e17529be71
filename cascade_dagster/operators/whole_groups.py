"""Operators that need all of their rows in order: windows, aggregates of whole groups, and sorts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import polars as pl

from cascade_dagster.frames import Batches, copied_bytes, hidden, runs_of
from cascade_dagster.logical.aggregations.base import STATE_BYTES
from cascade_dagster.logical.keys import Keys, Order, sort
from cascade_dagster.logical.nodes import node
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.pieces import in_order, pieces
from cascade_dagster.operators.reading import collect
from cascade_dagster.operators.reducers import Aggregating
from cascade_dagster.operators.spill import load
from cascade_dagster.operators.tasks import Operator, Task


@node
class Holding(Operator):
    expected: float

    def reservation(self, budget: Budget) -> Reservation:
        return Reservation(factor=4, expected=self.expected)


@node
class Sort(Holding):
    order: Order

    def batches(self, task: Task) -> Batches:
        return in_order(task, self, collect(task, self, 0, task.hold), self.schema, self.order)


@node
class WholeGroups(Holding):
    keys: Keys
    is_opaque: bool

    @property
    def is_repeatable(self) -> bool:
        return not (self.is_opaque or self.calls_python)

    @abstractmethod
    def apply(self, groups: pl.DataFrame, task: Task) -> Batches: ...

    def batches(self, task: Task) -> Batches:
        for piece in pieces(task, self, [collect(task, self, 0, task.hold)], [self.keys]):
            if piece.parts[0].size.working > task.hold:
                raise piece.too_large(task, "this stage")
            for rows in self.apply(load(task, piece.parts[0], self.inputs[0].schema), task):
                yield rows.select(list(self.schema)).cast(pl.Schema(self.schema))


@node
class Window(WholeGroups):
    """`lists` give one nested value for a group, of which each row gets a copy. So they are copied batch by batch."""

    order: Order
    exprs: tuple[pl.Expr, ...]
    lists: tuple[pl.Expr, ...]

    def apply(self, groups: pl.DataFrame, task: Task) -> Batches:
        # The streaming engine is the faster, but for a sort by several columns.
        is_one_query = len(self.order) == 1 and not self.lists
        groups = groups if is_one_query else sort(groups, self.order)
        query = sort(groups.lazy(), self.order if is_one_query else ()).with_columns(self.exprs)
        rows = query.collect(engine="in-memory" if self.is_opaque else "streaming")
        if not self.lists:
            yield rows
            return
        number = hidden("group")
        first_row = pl.col(number).min().over(self.keys) if self.keys else pl.lit(0)
        groups = groups.with_row_index(number).with_columns((first_row.rank("dense") - 1).alias(number))
        values = groups.group_by(number).agg(self.lists).sort(number).drop(number).rechunk()
        sizes = np.sum([copied_bytes(column).to_numpy() for column in values], axis=0)[groups[number].to_numpy()]
        for run in runs_of(sizes + 1, task.batch_bytes):
            yield rows[run].with_columns(values[groups[number][run]])


@node
class AggregateWhole(WholeGroups):
    reducer: Aggregating

    @property
    def calls_python(self) -> bool:
        return self.reducer.calls_python

    @property
    def added_bytes(self) -> int:
        return self.reducer.state_bytes + STATE_BYTES

    def query(self, task: Task, inputs: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
        return self.reducer.query(inputs[0], finishes=True)

    def apply(self, groups: pl.DataFrame, task: Task) -> Batches:
        yield self.reducer.finish(self.reducer.partial(groups, task), task)
