"""The aggregate functions that are known to agree with DuckDB."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import polars as pl

from cascade_dagster.columns.frames import Schema
from cascade_dagster.columns.keys import Order, SortKey
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.aggregations.base import Aggregation, StateName, Steps
from cascade_dagster.logical.aggregations.counts import Count, CountDistinct
from cascade_dagster.logical.aggregations.expressions import Expression
from cascade_dagster.logical.aggregations.extremes import Max, Min
from cascade_dagster.logical.aggregations.quantiles import Quantile
from cascade_dagster.logical.aggregations.sums import Mean, Sum
from cascade_dagster.logical.expressions.formulas import Formula
from cascade_dagster.sql.functions import table
from cascade_dagster.sql.relations.binder import Binder
from cascade_dagster.sql.relations.calls import Call
from cascade_dagster.sql.scalars import values as v
from cascade_dagster.sql.scalars.casts import as_condition, cast
from cascade_dagster.sql.scalars.comparisons import check_ordered
from cascade_dagster.sql.scalars.failures import only_where
from cascade_dagster.sql.scalars.values import Value


class Aggregate(NamedTuple):
    aggregation: Aggregation
    finish: Callable[[Value], Value] = lambda result: result
    """Gives SQL's value from the aggregation's column."""


class HugeSum(Sum):
    """A sum of integers that stays in 128 bits, as DuckDB's does."""

    def steps(self, schema: Schema, state: StateName, order: Order) -> Steps:
        dtype = schema[str(self.column)]
        return self._steps(*self._total(dtype, state), state, self._shortcut(dtype, state))


class Arguments:
    """A call's arguments, as columns that are null in the rows that its FILTER rules out."""

    def __init__(self, binder: Binder, call: Call) -> None:
        self.binder, self.call = binder, call
        self.is_kept: pl.Expr | None = None
        if call.condition is not None:
            self.is_kept = binder.as_columns([Value(binder.condition(call.condition), v.BOOLEAN)])[0].expr

    def column(self, place: int = 0, convert: Callable[[Value], Value] = table.anything) -> Value:
        with only_where(self.is_kept):
            return self.masked(convert(self.binder.bind(self.call.arguments[place])))

    def masked(self, value: Value) -> Value:
        if value.dtype == v.NULL:
            value = cast(value, v.INTEGER)
        if self.is_kept is not None:
            value = Value(pl.when(self.is_kept).then(value.expr), value.dtype)
        return self.binder.as_columns([value])[0]

    def only(self, convert: Callable[[Value], Value] = table.anything) -> Value:
        self.call.expect_arguments(1)
        return self.column(0, convert)

    def constant(self, place: int) -> Any:
        return self.binder.bind(self.call.arguments[place]).constant(f"argument {place + 1} of {self.call.name}")

    def in_order(self, value: Value) -> pl.Expr:
        """Returns the group's values in the call's order. Without one they are sorted, so that runs agree."""
        order = self.binder.sort_keys(self.call.order) or (SortKey(str(value.column), nulls_last=True),)
        if not self.call.is_distinct:
            return _sorted(value.expr, order, self.is_kept)
        if any(
            self.binder.signature(term.this) != self.binder.signature(self.call.arguments[0])
            for term in self.call.order
        ):
            raise CascadeError("with DISTINCT, an aggregate can be ordered only by its argument")
        values = value.expr if self.is_kept is None else value.expr.filter(self.is_kept)
        return values.unique().sort(descending=order[0].descending, nulls_last=order[0].nulls_last)


def _sorted(values: pl.Expr, order: Order, is_kept: pl.Expr | None) -> pl.Expr:
    def kept(column: pl.Expr) -> pl.Expr:
        return column if is_kept is None else column.filter(is_kept)

    descending, nulls_last = [key.descending for key in order], [key.nulls_last for key in order]
    return kept(values).sort_by(
        [kept(pl.col(key.column)) for key in order], descending=descending, nulls_last=nulls_last
    )


def _expression(expr: pl.Expr) -> Aggregate:
    return Aggregate(Expression(Formula(expr)))


def summable(value: Value) -> Value:
    if value.dtype == v.BOOLEAN:
        return cast(value, v.INTEGER)
    return cast(value, v.DOUBLE) if value.dtype.is_float() else table.number(value)


def as_double(value: Value) -> Value:
    return Value(table.double(value), v.DOUBLE)


def as_boolean(value: Value) -> Value:
    return Value(as_condition(value), v.BOOLEAN)


def orderable(value: Value) -> Value:
    check_ordered(value)
    return value


def _count(arguments: Arguments) -> Aggregate:
    if arguments.call.arguments:
        column = arguments.only().column
    else:
        column = None if arguments.is_kept is None else arguments.masked(v.integer_literal(1)).column
    return Aggregate(CountDistinct(column) if arguments.call.is_distinct else Count(column))


def _sum(arguments: Arguments) -> Aggregate:
    value = arguments.only(summable)
    if arguments.call.is_distinct:
        values = value.expr.cast(v.HUGEINT) if value.dtype.is_integer() else value.expr
        return _expression(pl.when(value.expr.count() > 0).then(values.unique().sum()))
    return Aggregate(HugeSum(value.column) if value.dtype.is_integer() else Sum(value.column))


def _average(arguments: Arguments) -> Aggregate:
    value = arguments.only(lambda value: value if value.dtype == v.INTERVAL else summable(value))
    if arguments.call.is_distinct:
        return _expression(value.expr.unique().cast(v.DOUBLE).mean())
    return Aggregate(Mean(value.column))


def _count_if(arguments: Arguments) -> Aggregate:
    return Aggregate(HugeSum(arguments.only(lambda value: cast(as_boolean(value), v.INTEGER)).column))


SPREADS: dict[str, Callable[[pl.Expr], pl.Expr]] = {
    "stddev": lambda values: values.std(),
    "stddev_samp": lambda values: values.std(),
    "stddev_pop": lambda values: values.std(ddof=0),
    "variance": lambda values: values.var(),
    "var_samp": lambda values: values.var(),
    "var_pop": lambda values: values.var(ddof=0),
}


def _of_pairs(arguments: Arguments) -> Aggregate:
    arguments.call.expect_arguments(2)
    first, second = (arguments.column(place, as_double).expr for place in range(2))
    name, pairs = arguments.call.name, (first + second).count()
    ddof = 1 if name == "covar_samp" else 0
    result = pl.corr(first, second) if name == "corr" else pl.cov(first, second, ddof=ddof)
    return _expression(pl.when(pairs > ddof).then(result))


def _share(arguments: Arguments) -> float:
    is_median = arguments.call.name == "median"
    arguments.call.expect_arguments(1 if is_median else 2)
    share = 0.5 if is_median else arguments.constant(1)
    if share is None or isinstance(share, list | str) or not 0 <= share <= 1:
        raise CascadeError("a quantile takes one share, from 0 to 1")
    return float(share)


def _continuous_quantile(arguments: Arguments) -> Aggregate:
    def interpolable(value: Value) -> Value:
        if value.dtype.is_temporal():
            return cast(value, v.TIMESTAMP) if value.dtype == v.DATE else value
        return as_double(value) if value.dtype.is_integer() else table.number(value)

    share = _share(arguments)
    value = arguments.column(0, interpolable)

    def in_same_type(result: Value) -> Value:
        if value.dtype.is_decimal():  # DuckDB cuts the further digits off.
            return Value(result.expr.truncate(value.dtype.scale).cast(value.dtype), value.dtype)
        return Value(result.expr.cast(value.dtype), value.dtype)

    return Aggregate(Quantile(str(value.column), share), in_same_type)


def _discrete_quantile(arguments: Arguments) -> Aggregate:
    share = _share(arguments)
    values = arguments.column(0, orderable).expr
    count = values.count().cast(v.BIGINT)
    rank = ((count * share).round(9).ceil().cast(v.BIGINT) - 1).clip(0)
    return _expression(values.drop_nulls().sort().slice(rank, 1).first())


def _list(arguments: Arguments) -> Aggregate:
    values = _expression(arguments.in_order(arguments.only()).implode()).aggregation
    return Aggregate(values, lambda lists: Value(pl.when(lists.expr.list.len() > 0).then(lists.expr), lists.dtype))


def _string_agg(arguments: Arguments) -> Aggregate:
    arguments.call.expect_arguments(1, 2)
    separator = (
        table.constant_text(arguments.binder.bind(arguments.call.arguments[1])) if arguments.call.arguments[1:] else ","
    )
    value = arguments.column(0, lambda value: cast(value, v.TEXT))
    return _expression(pl.when(value.expr.count() > 0).then(arguments.in_order(value).str.join(separator)))


def _first_or_last(arguments: Arguments) -> Aggregate:
    name, value = arguments.call.name, arguments.only()
    if not arguments.call.order:
        if name == "any_value":
            return Aggregate(Min(value.column))
        raise CascadeError(f"rows have no order, so write {name}(value ORDER BY ...), or use any_value")
    values = arguments.in_order(value)
    return _expression(
        values.last() if name == "last" else (values.drop_nulls() if name == "any_value" else values).first()
    )


def _at_extreme(arguments: Arguments) -> Aggregate:
    arguments.call.expect_arguments(2)
    value, key = arguments.column(0), arguments.column(1, orderable)
    order = (SortKey(str(key.column), descending="max" in arguments.call.name),)
    return _expression(_sorted(value.expr, order, value.expr.is_not_null() & key.expr.is_not_null()).first())


AGGREGATES: dict[str, Callable[[Arguments], Aggregate]] = {
    "count": _count,
    "sum": _sum,
    "min": lambda arguments: Aggregate(Min(arguments.only(orderable).column)),
    "max": lambda arguments: Aggregate(Max(arguments.only(orderable).column)),
    "bool_and": lambda arguments: Aggregate(Min(arguments.only(as_boolean).column)),
    "bool_or": lambda arguments: Aggregate(Max(arguments.only(as_boolean).column)),
    **dict.fromkeys(["avg", "mean"], _average),
    **dict.fromkeys(["count_if", "countif"], _count_if),
    **dict.fromkeys(
        SPREADS, lambda arguments: _expression(SPREADS[arguments.call.name](arguments.only(as_double).expr))
    ),
    **dict.fromkeys(["corr", "covar_pop", "covar_samp"], _of_pairs),
    **dict.fromkeys(["median", "quantile_cont", "percentile_cont"], _continuous_quantile),
    **dict.fromkeys(["quantile", "quantile_disc", "percentile_disc"], _discrete_quantile),
    **dict.fromkeys(["list", "array_agg"], _list),
    **dict.fromkeys(["string_agg", "listagg", "group_concat"], _string_agg),
    **dict.fromkeys(["first", "last", "any_value"], _first_or_last),
    **dict.fromkeys(["arg_max", "argmax", "max_by", "arg_min", "argmin", "min_by"], _at_extreme),
}
_TAKE_DISTINCT = {
    "count",
    "sum",
    "avg",
    "mean",
    "min",
    "max",
    "list",
    "array_agg",
    "string_agg",
    "listagg",
    "group_concat",
}


def bind_aggregate(binder: Binder, call: Call) -> Aggregate:
    if call.ignores_nulls or (call.is_distinct and call.name not in _TAKE_DISTINCT):
        raise CascadeError(f"{call.name} does not support {'IGNORE NULLS' if call.ignores_nulls else 'DISTINCT'}")
    if call.order and AGGREGATES[call.name] is _at_extreme:
        raise CascadeError(f"{call.name} does not support ORDER BY")
    return AGGREGATES[call.name](Arguments(binder, call))
