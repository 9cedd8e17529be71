"""Aggregators that follow the grouping's `sort_by`."""

from collections.abc import Mapping

import polars as pl

from cascade_dagster.columns.frames import Schema, is_flat
from cascade_dagster.columns.keys import Order
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.aggregations.base import Aggregation, Contest, Input, Shortcut, StateName, Steps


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
        return Steps(
            partial,
            [best(name) for name in parts],
            pl.col(state("value")),
            ordered=True,
            shortcuts=self._without_sorting(schema, order, parts),
            contest=Contest(order[0] if type(self) is First else order[0].reversed()),
        )

    def _without_sorting(self, schema: Schema, order: Order, parts: Mapping[str, pl.Expr]) -> list[Shortcut]:
        """If the order is by one column without nulls or NaN, the row is the one with its least or greatest value."""
        key, dtype = pl.col(order[0].column), schema[order[0].column]
        is_plain = (dtype.is_integer() or dtype.is_temporal()) and is_flat({"": schema[str(self.column)]})
        if len(order) > 1 or not is_plain:
            return []
        (absent, _), *others = parts.items()
        is_greatest = order[0].descending == (type(self) is First)
        picked = {name: part.max_by(key) if is_greatest else part.min_by(key) for name, part in others}
        return [Shortcut(order[0].column, {absent: pl.when(pl.len() > 0).then(False), **picked})]


class Last(First):
    def pick(self, values: pl.Expr) -> pl.Expr:
        return values.last()


class Collect(Aggregation):
    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        values = state("values")
        return Steps([self.value.drop_nulls().implode().alias(values)], None, pl.col(values), ordered=True)


def first(column: Input) -> Aggregation:
    """The value in the group's first row by `sort_by`, even if it is null."""
    return First(column)


def last(column: Input) -> Aggregation:
    """The value in the group's last row by `sort_by`, even if it is null."""
    return Last(column)


def collect(column: Input) -> Aggregation:
    """A list of the values that are not null, in `sort_by` order. Each group's list must fit in memory."""
    return Collect(column)
