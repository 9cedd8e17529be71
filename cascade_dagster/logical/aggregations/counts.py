"""Counts of rows, values and distinct values."""

import polars as pl

from cascade_dagster.frames import Schema
from cascade_dagster.logical.aggregations.base import Aggregation, StateName, Steps
from cascade_dagster.logical.keys import Order


class Count(Aggregation):
    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        counted, total = pl.len() if self.column is None else self.value.count(), state("count")
        return Steps([counted.cast(pl.Int64).alias(total)], [pl.col(total).sum()], pl.col(total))


class CountDistinct(Aggregation):
    """These steps serve where groups are whole anyway. Otherwise the engine groups by the value too, then counts."""

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        total = state("count")
        # Polars streams these two, but not a count after `drop_nulls`.
        partial = [self.value.n_unique().alias(total), self.value.null_count().alias(nulls := state("nulls"))]
        return Steps(partial, None, pl.col(total).cast(pl.Int64) - (pl.col(nulls) > 0))


def count(column: str | None = None) -> Aggregation:
    """The number of rows, or of values in `column` that are not null."""
    return Count(column)


def n_unique(column: str) -> Aggregation:
    """The exact number of distinct values, nulls aside."""
    return CountDistinct(column)
