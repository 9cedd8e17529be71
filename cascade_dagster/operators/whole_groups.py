"""Operators that need all of their rows in order: windows, aggregates of whole groups, and sorts."""

from __future__ import annotations

from abc import abstractmethod

import polars as pl

from cascade_dagster.frames import Batches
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
    def apply(self, groups: pl.DataFrame, task: Task) -> pl.DataFrame: ...

    def batches(self, task: Task) -> Batches:
        for piece in pieces(task, self, [collect(task, self, 0, task.hold)], [self.keys]):
            if piece.parts[0].size.working > task.hold:
                raise piece.too_large(task, "this stage")
            yield self.apply(load(task, piece.parts[0], self.inputs[0].schema), task).cast(pl.Schema(self.schema))


@node
class Window(WholeGroups):
    order: Order
    exprs: tuple[pl.Expr, ...]

    def apply(self, groups: pl.DataFrame, task: Task) -> pl.DataFrame:
        return sort(groups, self.order).with_columns(self.exprs)


@node
class AggregateWhole(WholeGroups):
    reducer: Aggregating

    @property
    def calls_python(self) -> bool:
        return self.reducer.calls_python

    def apply(self, groups: pl.DataFrame, task: Task) -> pl.DataFrame:
        return self.reducer.finish(self.reducer.partial(groups, task), task)
