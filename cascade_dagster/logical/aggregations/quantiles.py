"""Exact quantiles. A group is held whole while it fits, and searched on disk if it does not."""

from __future__ import annotations

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import Schema
from cascade_dagster.logical.aggregations.base import Aggregation, Input, StateName, Steps
from cascade_dagster.logical.keys import Order


class Quantile(Aggregation):
    def __init__(self, column: Input, share: float) -> None:
        super().__init__(column)
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
            raise CascadeError(f"q must be from 0 to 1, not {share!r}")
        self.share = float(share)

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        if not ((dtype := schema[str(self.column)]).is_numeric() or dtype.is_temporal() or dtype == pl.Null):
            raise self.refuse(dtype)
        values, name = self.value if dtype.is_temporal() else self.value.cast(pl.Float64), state("value")
        return Steps([values.quantile(self.share, "linear").alias(name)], None, pl.col(name))


def quantile(column: Input, q: float) -> Aggregation:
    """The value below which a share `q` of the values lie, nulls aside. Between two values it is interpolated."""
    return Quantile(column, q)


def median(column: Input) -> Aggregation:
    """The middle value, or the mean of the middle two."""
    return Quantile(column, 0.5)
