"""The window functions that are known to agree with DuckDB, as expressions over one partition in its order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.functions import table
from cascade_dagster.sql.relations.aggregates import SPREADS, Arguments, as_boolean, as_double, orderable, summable
from cascade_dagster.sql.relations.frames import ROW_NUMBER, Frame, Total, ends_peers, starts_peers
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.arithmetic import quotient
from cascade_dagster.sql.scalars.casts import cast
from cascade_dagster.sql.scalars.values import Value

_ROWS = pl.len().cast(v.BIGINT)


def _rank(frame: Frame) -> pl.Expr:
    return pl.when(starts_peers(frame.order)).then(ROW_NUMBER).forward_fill()


def _share(part: pl.Expr, whole: pl.Expr) -> Value:
    return Value(quotient(part.cast(v.DOUBLE), whole.clip(1).cast(v.DOUBLE)), v.DOUBLE)


_RANKINGS: dict[str, Callable[[Frame], Value]] = {
    "row_number": lambda frame: Value(ROW_NUMBER, v.BIGINT),
    "rank": lambda frame: Value(_rank(frame), v.BIGINT),
    "dense_rank": lambda frame: Value(starts_peers(frame.order).cast(v.BIGINT).cum_sum(), v.BIGINT),
    "percent_rank": lambda frame: _share(_rank(frame) - 1, _ROWS - 1),
    "cume_dist": lambda frame: _share(pl.when(ends_peers(frame.order)).then(ROW_NUMBER).backward_fill(), _ROWS),
}


def _ranking(arguments: Arguments, frame: Frame) -> Value:
    arguments.call.expect_arguments(0)
    return _RANKINGS[arguments.call.name](frame)


def _positive(arguments: Arguments, place: int) -> int:
    number = table.constant_integer(arguments.binder.bind(arguments.call.arguments[place]))
    if number < 1:
        raise CascadeError(f"{arguments.call.name} takes a number of at least 1")
    return number


def _ntile(arguments: Arguments, frame: Frame) -> Value:
    """The first tiles each take one of the rows that are left over."""
    arguments.call.expect_arguments(1)
    tiles, place = _positive(arguments, 0), ROW_NUMBER - 1
    size, larger = _ROWS // tiles, _ROWS % tiles
    tile = pl.when(place < larger * (size + 1)).then(place // (size + 1)).otherwise((place - larger) // size.clip(1))
    return Value(tile + 1, v.BIGINT)


def _neighbour(arguments: Arguments, frame: Frame) -> Value:
    call = arguments.call
    call.expect_arguments(1, 2, 3)
    value = arguments.column(0)
    distance = table.constant_integer(arguments.binder.bind(call.arguments[1])) if call.arguments[1:] else 1
    distance = distance if call.name == "lag" else -distance
    result, is_missing = value.expr.shift(distance), ~(ROW_NUMBER - distance).is_between(1, _ROWS)
    if call.ignores_nulls:
        if abs(distance) != 1:
            raise CascadeError(f"with IGNORE NULLS, {call.name} goes only one row")
        result = result.forward_fill() if distance > 0 else result.backward_fill()
        is_missing = result.is_null()
    if call.arguments[2:]:
        default = arguments.column(2, lambda default: cast(default, value.dtype))
        result = pl.when(is_missing).then(default.expr).otherwise(result)
    return Value(result, value.dtype)


def _running_sum(values: pl.Expr) -> Total:
    return Total(values.sum(), values.cum_sum(), values.cum_sum(reverse=True))


def _counted(is_counted: pl.Expr, frame: Frame) -> pl.Expr:
    return frame.apply(_running_sum(is_counted.cast(v.BIGINT))).fill_null(0)


def _if_any(value: Value, frame: Frame, result: pl.Expr) -> pl.Expr:
    return pl.when(_counted(value.expr.is_not_null(), frame) > 0).then(result)


def _count(arguments: Arguments, frame: Frame) -> Value:
    values = (arguments.only() if arguments.call.arguments else arguments.masked(v.integer_literal(1))).expr
    if not arguments.call.is_distinct:
        return Value(_counted(values.is_not_null(), frame), v.BIGINT)
    so_far = (values.is_first_distinct() & values.is_not_null()).cast(v.BIGINT).cum_sum()
    return Value(frame.apply(Total(values.drop_nulls().n_unique().cast(v.BIGINT), so_far)).fill_null(0), v.BIGINT)


def _summed(value: Value, frame: Frame) -> Value:
    dtype: Any = v.HUGEINT if value.dtype.is_integer() else value.dtype
    if dtype.is_decimal():
        dtype = pl.Decimal(types.MAX_DIGITS, dtype.scale)
    values = value.expr.cast(dtype).fill_null(pl.lit(0).cast(dtype))
    return Value(_if_any(value, frame, frame.apply(_running_sum(values))), dtype)


def _average(arguments: Arguments, frame: Frame) -> Value:
    value = arguments.only(summable)
    return _share(_summed(value, frame).expr, _counted(value.expr.is_not_null(), frame))


def _count_if(arguments: Arguments, frame: Frame) -> Value:
    return _summed(arguments.only(lambda value: cast(as_boolean(value), v.INTEGER)), frame)


def _extreme(arguments: Arguments, frame: Frame) -> Value:
    name = arguments.call.name
    value = arguments.only(as_boolean if name.startswith("bool") else orderable)
    is_least, values = name in ("min", "bool_and"), value.expr
    # Polars has no running extremes of text, and passes over NaN, which in SQL is the greatest number.
    if value.dtype == v.TEXT:
        values = values.rank("min")
    elif value.dtype.is_float():
        values = values.fill_nan(None)
    whole, running = (values.min(), values.cum_min) if is_least else (values.max(), values.cum_max)
    if value.dtype == v.TEXT and (frame.start is None) == (frame.end is None):
        return Value(frame.apply(Total(value.expr.min() if is_least else value.expr.max())), v.TEXT)
    result = frame.apply(Total(whole, running().forward_fill(), running(reverse=True).backward_fill()))
    if value.dtype == v.TEXT:
        result = value.expr.sort(nulls_last=True).gather(result - 1)
    elif value.dtype.is_float():
        has_nan = _counted(value.expr.is_nan().fill_null(False), frame) > 0
        is_nan = has_nan & result.is_null() if is_least else has_nan
        result = pl.when(is_nan).then(pl.lit(math.nan, value.dtype)).otherwise(result)
    return Value(result, value.dtype)


def _end_value(arguments: Arguments, frame: Frame) -> Value:
    value, is_first = arguments.only(), arguments.call.name.startswith("first")
    values, skips_nulls = value.expr, arguments.call.ignores_nulls
    end = values.first(ignore_nulls=skips_nulls) if is_first else values.last(ignore_nulls=skips_nulls)
    nearest = (values.backward_fill() if is_first else values.forward_fill()) if skips_nulls else values
    has_end = pl.when(ROW_NUMBER > 0)
    if skips_nulls:
        has_end = pl.when((values.forward_fill() if is_first else values.backward_fill()).is_not_null())
    fixed = has_end.then(end)
    return Value(frame.apply(Total(end, fixed, nearest) if is_first else Total(end, nearest, fixed)), value.dtype)


def _nth_value(arguments: Arguments, frame: Frame) -> Value:
    arguments.call.expect_arguments(2)
    value, position = arguments.column(0), _positive(arguments, 1)
    nth = value.expr.slice(position - 1, 1).first()
    total = Total(nth, pl.when(position <= ROW_NUMBER).then(nth), value.expr.shift(1 - position))
    return Value(frame.apply(total), value.dtype)


def _statistic(arguments: Arguments, frame: Frame) -> Value:
    statistic = SPREADS.get(arguments.call.name, pl.Expr.median)
    if arguments.call.name == "median" and any(
        arguments.binder.bind(part).dtype in (pl.Decimal, pl.Float32) for part in arguments.call.arguments
    ):
        raise CascadeError("over a window, median takes integers or doubles; add a cast")
    return Value(frame.apply(Total(statistic(arguments.only(as_double).expr))), v.DOUBLE)


WindowFunction = Callable[[Arguments, Frame], Value]

FRAMELESS: dict[str, WindowFunction] = {
    **dict.fromkeys(_RANKINGS, _ranking),
    "ntile": _ntile,
    "lag": _neighbour,
    "lead": _neighbour,
}
_POSITIONAL: dict[str, WindowFunction] = {
    **dict.fromkeys(["first_value", "last_value", "first", "last"], _end_value),
    "nth_value": _nth_value,
}
WINDOW_FUNCTIONS: dict[str, WindowFunction] = {
    **FRAMELESS,
    **_POSITIONAL,
    "count": _count,
    "sum": lambda arguments, frame: _summed(arguments.only(summable), frame),
    **dict.fromkeys(["avg", "mean"], _average),
    **dict.fromkeys(["count_if", "countif"], _count_if),
    **dict.fromkeys(["min", "max", "bool_and", "bool_or"], _extreme),
    **dict.fromkeys([*SPREADS, "median"], _statistic),
}


def bind_window_function(arguments: Arguments, frame: Frame) -> Value:
    call = arguments.call
    if call.name not in WINDOW_FUNCTIONS:
        raise CascadeError(f"{call.name} is not supported over a window")
    function = WINDOW_FUNCTIONS[call.name]
    refused = {
        "ORDER BY among its arguments": bool(call.order),
        "DISTINCT": call.is_distinct and function is not _count,
        "IGNORE NULLS": call.ignores_nulls and function not in (_neighbour, _end_value),
        "FILTER": call.condition is not None and call.name in FRAMELESS | _POSITIONAL,
    }
    for clause, is_used in refused.items():
        if is_used:
            raise CascadeError(f"over a window, {call.name} does not support {clause}")
    return function(arguments, frame)
