"""Splits an aggregation in two, so that coarse groups can be computed from the states of finer ones."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.keys import Order
from cascade_dagster.common.hidden import hidden
from cascade_dagster.logical.aggregations.base import Aggregation, StateName, Steps


class States(Aggregation):
    """Gives the unfinished state of `inner`, as a struct. Its fields are named for the aggregation's `number`."""

    def __init__(self, inner: Aggregation, number: int) -> None:
        super().__init__(None)
        self.inner = inner
        self.number = number

    @property
    def reads(self) -> frozenset[str]:
        return self.inner.reads

    def field_name(self, part: str) -> str:
        return hidden(f"finest {self.number} {part}")

    def merge_of_fields(self, schema: Schema, order: Order) -> list[pl.Expr]:
        """Returns the merge step of `inner`, over columns that are named as the struct's fields."""
        return self.inner.steps(schema, self.field_name, order).merge or []

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        steps = self.inner.steps(schema, state, order)
        pairs = zip(steps.merge or (), self.merge_of_fields(schema, order), strict=True)
        fields = (pl.col(part.meta.output_name()).alias(field.meta.output_name()) for part, field in pairs)
        return replace(steps, finish=pl.struct(fields), whole=None)


class FromStates(Aggregation):
    """Finishes an aggregation from the fields of its `States`. `row_schema` and `row_order` are the original rows'."""

    def __init__(self, states: States, row_schema: Schema, row_order: Order) -> None:
        super().__init__(None)
        self.states = states
        self.row_schema = row_schema
        self.row_order = row_order

    @property
    def reads(self) -> frozenset[str]:
        fields = self.states.merge_of_fields(self.row_schema, self.row_order)
        return frozenset(field.meta.output_name() for field in fields)

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        steps = self.states.inner.steps(self.row_schema, state, self.row_order)
        pairs = zip(steps.merge or (), self.states.merge_of_fields(self.row_schema, self.row_order), strict=True)
        return Steps([field.alias(part.meta.output_name()) for part, field in pairs], steps.merge, steps.finish)
