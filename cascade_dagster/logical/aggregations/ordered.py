"""Aggregators that follow the grouping's `sort_by`."""

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema
from cascade_dagster.logical.aggregations.base import Aggregation, StateName, Steps
from cascade_dagster.logical.keys import Order


class First(Aggregation):
    """The state is the value with its sort keys, so that states can be ordered like the rows they came from."""

    def pick(self, values: pl.Expr) -> pl.Expr:
        return values.first()

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        if not order:
            raise CascadeError("first and last need an order: write group_by(keys, sort_by=...)")
        keys = {state(f"key{index}"): pl.col(key.column) for index, key in enumerate(order)}
        parts = {state("absent"): pl.lit(False), **keys, state("value"): self.value}

        def best(name: str) -> pl.Expr:
            # A null state sorts where it cannot be picked.
            return self.pick(
                pl.col(name).sort_by(
                    [state("absent"), *keys],
                    descending=[False, *(key.descending for key in order)],
                    nulls_last=[type(self) is First, *(key.nulls_last for key in order)],
                    maintain_order=True,
                )
            )

        partial = [self.pick(part).alias(name) for name, part in parts.items()]
        return Steps(partial, [best(name) for name in parts], pl.col(state("value")), ordered=True)


class Last(First):
    def pick(self, values: pl.Expr) -> pl.Expr:
        return values.last()


class Collect(Aggregation):
    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        values = state("values")
        return Steps([self.value.drop_nulls().implode().alias(values)], None, pl.col(values), ordered=True)


def first(column: str) -> Aggregation:
    """The value in the group's first row by `sort_by`, even if it is null."""
    return First(column)


def last(column: str) -> Aggregation:
    """The value in the group's last row by `sort_by`, even if it is null."""
    return Last(column)


def collect(column: str) -> Aggregation:
    """A list of the values that are not null, in `sort_by` order. Each group's list must fit in memory."""
    return Collect(column)
