"""Intervals, and arithmetic on dates and times."""

from __future__ import annotations

import re

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.casts import cast
from cascade_dagster.sql.scalars.failures import checked_cast, guarded
from cascade_dagster.sql.scalars.values import Value

MONTHS = {"month": 1, "quarter": 3, "year": 12, "decade": 120}
MICROSECONDS = {
    "microsecond": 1,
    "millisecond": 10**3,
    "second": 10**6,
    "minute": 60 * 10**6,
    "hour": 3600 * 10**6,
    "day": 86400 * 10**6,
    "week": 7 * 86400 * 10**6,
}
_OUT_OF_RANGE = "overflow: a date, time or interval is out of range"


def unit_named(name: str) -> str:
    unit = name.lower().removesuffix("s")
    if unit not in MONTHS | MICROSECONDS:
        raise CascadeError(f"the unit {name!r} is not supported; use one of {', '.join(MICROSECONDS | MONTHS)}")
    return unit


def ticks(value: Value) -> pl.Expr:
    """Returns the days of a date or the units of a time, in a type in which sums cannot wrap."""
    return value.expr.to_physical().cast(v.HUGEINT)


def _from_ticks(count: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return checked_cast(count, v.INTEGER if dtype == v.DATE else v.BIGINT, _OUT_OF_RANGE).cast(dtype)


def interval(count: Value, unit: str) -> Value:
    if not (count.dtype.is_integer() or count.dtype == v.NULL):
        raise CascadeError("an interval takes a whole number of its unit")
    number = cast(count, v.BIGINT).expr.cast(v.HUGEINT)
    length = _from_ticks(number * MICROSECONDS.get(unit, 0), v.INTERVAL)
    return Value(length, v.INTERVAL, months=number * MONTHS[unit] if unit in MONTHS else None)


def parsed_interval(text: str) -> Value:
    if not re.fullmatch(r"\s*(-?[0-9]+\s*[A-Za-z]+\s*)+", text):
        raise CascadeError("an interval must be whole numbers with their units, as in '1 day 12 hours'")
    parts = re.findall(r"(-?[0-9]+)\s*([A-Za-z]+)", text)
    total, *rest = (interval(v.integer_literal(int(count)), unit_named(unit)) for count, unit in parts)
    for part in rest:
        total = _sum_of_intervals(total, part)
    return total


def scaled(length: Value, factor: Value) -> Value:
    number = cast(factor, v.BIGINT).expr.cast(v.HUGEINT)
    months = None if length.months is None else length.months * number
    return Value(_from_ticks(ticks(length) * number, v.INTERVAL), v.INTERVAL, months=months)


def calculate(sign: str, left: Value, right: Value) -> Value | None:
    """Returns None if the operator does not apply to these types."""
    if sign in ("+", "*") and (types.is_moment(right.dtype) or left.dtype.is_integer()):
        left, right = right, left
    if sign == "*" and left.dtype == v.INTERVAL and right.dtype.is_integer():
        return scaled(left, right)
    if sign not in ("+", "-"):
        return None
    if right.dtype == v.NULL:
        return v.null(left.dtype)
    if right.dtype == v.INTERVAL:
        length = right if sign == "+" else scaled(right, v.integer_literal(-1))
        if left.dtype == v.INTERVAL:
            return _sum_of_intervals(left, length)
        return _shifted(left, length) if types.is_moment(left.dtype) else None
    if left.dtype == v.DATE and right.dtype.is_integer():
        days = right.expr.cast(v.HUGEINT)
        return Value(_from_ticks(ticks(left) + days if sign == "+" else ticks(left) - days, v.DATE), v.DATE)
    if sign == "-" and left.dtype == v.DATE and right.dtype == v.DATE:
        return Value(left.expr.cast(v.BIGINT) - right.expr.cast(v.BIGINT), v.BIGINT)
    if sign == "-" and types.is_moment(left.dtype) and types.is_moment(right.dtype):
        difference = ticks(cast(left, v.TIMESTAMP)) - ticks(cast(right, v.TIMESTAMP))
        return Value(_from_ticks(difference, v.INTERVAL), v.INTERVAL)
    return None


def _sum_of_intervals(left: Value, right: Value) -> Value:
    months = [part.months for part in (left, right) if part.months is not None]
    length = _from_ticks(ticks(left) + ticks(right), v.INTERVAL)
    return Value(length, v.INTERVAL, months=sum(months[1:], months[0]) if months else None)


def _shifted(moment: Value, length: Value) -> Value:
    dtype = v.TIMESTAMP if moment.dtype == v.DATE else moment.dtype
    ticks_per_microsecond = 1000 if types.has_nanoseconds(dtype) else 1
    moment = cast(moment, dtype)
    if length.months is not None:
        months = Value(length.months.cast(v.TEXT) + "mo", v.TEXT).folded()
        # Polars would wrap around beyond the years that nanoseconds can hold, so the day moves in microseconds.
        start = moment.expr.cast(v.TIMESTAMP)
        end = (guarded(start) if moment.reads else start).dt.offset_by(months.expr)
        length = Value(length.expr + (end - start), v.INTERVAL)
    return Value(_from_ticks(ticks(moment) + ticks(length) * ticks_per_microsecond, dtype), dtype)
