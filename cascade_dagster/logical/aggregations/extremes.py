"""The least and greatest values. NaN is greater than every number, as it is in a sort."""

import polars as pl

from cascade_dagster.columns.frames import Schema, has_objects
from cascade_dagster.columns.keys import Order, SortKey
from cascade_dagster.common.errors import check_count
from cascade_dagster.logical.aggregations.base import Aggregation, Contest, Input, StateName, Steps


class Min(Aggregation):
    def pick(self, values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        return values.drop_nulls().sort().first() if dtype.is_nested() else values.min()

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        dtype, best = schema[str(self.column)], state("best")
        if has_objects(dtype):
            raise self._wrong_type(dtype)
        return Steps([self.pick(self.value, dtype).alias(best)], [self.pick(pl.col(best), dtype)], pl.col(best))


class Max(Min):
    def pick(self, values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if dtype.is_nested():
            return values.drop_nulls().sort().last()
        return values.nan_max() if dtype.is_float() else values.max()


class TopK(Aggregation):
    def __init__(self, column: Input, k: int) -> None:
        super().__init__(column)
        check_count("k", k, 1)
        self.k = k

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        def greatest(values: pl.Expr) -> pl.Expr:
            return values.drop_nulls().sort(descending=True).head(self.k).implode().alias(state("best"))

        dtype = schema[str(self.column)]
        if has_objects(dtype):
            raise self._wrong_type(dtype)
        best = pl.col(state("best"))
        contest = Contest(SortKey(str(self.column), descending=True, nulls_last=True), self.k)
        finish = pl.when(best.list.len() > 0).then(best)
        return Steps([greatest(self.value)], [greatest(best.explode())], finish, contest=contest)


def min(column: Input) -> Aggregation:
    """The least value."""
    return Min(column)


def max(column: Input) -> Aggregation:
    """The greatest value."""
    return Max(column)


def top_k(column: Input, k: int) -> Aggregation:
    """A list of the `k` greatest values, greatest first."""
    return TopK(column, k)
