"""CAST, and the conversions that SQL makes unasked. A pair of types that is not listed here is refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.scalars import parsing, types, values as v
from cascade_dagster.sql.scalars.failures import checked_cast, fail_where
from cascade_dagster.sql.scalars.types import MAX_DIGITS, type_name
from cascade_dagster.sql.scalars.values import Value


def cast(value: Value, dtype: Any) -> Value:
    value = value.without_months()
    if value.dtype == dtype:
        return Value(value.expr, dtype)
    if value.dtype == v.NULL:
        return Value(value.expr.cast(dtype), dtype)
    converted = _converted(value.expr, value.dtype, dtype)
    if converted is None:
        raise CascadeError(f"a cast from {type_name(value.dtype)} to {type_name(dtype)} is not supported")
    return Value(converted, dtype).folded()


def unified(values: Sequence[Value]) -> list[Value]:
    dtype = types.common_type(values)
    return [cast(value, dtype) for value in values]


def as_condition(value: Value) -> pl.Expr:
    return cast(value, v.BOOLEAN).expr


def _converted(values: pl.Expr, source: Any, target: Any) -> pl.Expr | None:
    if source == v.TEXT:
        return parsing.parsed(values, target)
    if target == v.TEXT:
        return _as_text(values, source)
    if source.is_numeric() and target == v.BOOLEAN:
        return values != 0
    if source == v.BOOLEAN and target.is_numeric():
        return cast(Value(values.cast(pl.Int8), pl.Int8()), target).expr
    if source.is_numeric() and target.is_numeric():
        return _as_number(values, source, target)
    if types.has_nanoseconds(source) and not types.has_nanoseconds(target):
        nanoseconds = values.to_physical().cast(v.HUGEINT)
        rounded = (nanoseconds + nanoseconds.sign() * 500).truncdiv(1000).cast(v.BIGINT)
        return cast(Value(rounded.cast(v.TIMESTAMP), v.TIMESTAMP), target).expr
    if types.is_moment(source) and types.is_moment(target):
        return checked_cast(values, target, "a date is out of range") if source == v.DATE else values.cast(target)
    if source == pl.Datetime and target == pl.Time:
        return values.dt.time()
    if source.is_nested() and _is_widening(source, target):
        return values.cast(target)
    return None


def _is_widening(source: Any, target: Any) -> bool:
    """Inside lists and structs Polars converts, so only the conversions that neither round nor fail are allowed."""
    if source == pl.List and target == pl.List:
        return _is_widening(source.inner, target.inner)
    if source == pl.Struct and target == pl.Struct and list(source.to_schema()) == list(target.to_schema()):
        return all(map(_is_widening, source.to_schema().values(), target.to_schema().values()))
    if source.is_numeric() and target.is_numeric():
        return target == v.DOUBLE or _always_fits(source, target)
    return source in (target, v.NULL)


def _always_fits(source: Any, target: Any) -> bool:
    if source.is_float() or target.is_float():
        return bool(source == target)
    if target.is_integer():
        return source.is_integer() and types.holds_all(target, source)
    has_room = types.whole_digits(target) >= types.whole_digits(source) and source != v.HUGEINT
    return has_room and target.scale >= types.as_decimal(source).scale


def _as_number(values: pl.Expr, source: Any, target: Any) -> pl.Expr:
    reason = f"overflow: a value does not fit in {type_name(target)}"
    if target == pl.Float32 and source == v.DOUBLE:
        return fail_where(values.is_finite() & values.cast(target).is_infinite(), values.cast(target), reason)
    if target.is_float() or _always_fits(source, target):
        return values.cast(target)
    scale = types.as_decimal(target).scale
    if source.is_float() and target.is_integer():
        values = values.round(mode="half_to_even")
    elif source.is_float():
        digits = (values.cast(v.DOUBLE) * 10.0**scale).round(mode="half_away_from_zero")
        whole = checked_cast(checked_cast(digits, v.HUGEINT, reason), pl.Decimal(MAX_DIGITS, 0), reason)
        values = whole * parsing.decimal_unit(scale)
    elif types.as_decimal(source).scale > scale:
        values = values.round(scale, mode="half_away_from_zero")
    return checked_cast(values, target, reason)


def _as_text(values: pl.Expr, source: Any) -> pl.Expr | None:
    if source == v.DOUBLE:
        return _double_as_text(values)
    if source.is_decimal() and source.precision == source.scale:
        return values.cast(v.TEXT).str.replace(r"^(-?)0\.", "${1}.")
    if source.is_integer() or source.is_decimal() or source == v.BOOLEAN:
        return values.cast(v.TEXT)
    if source == v.DATE:
        return with_plain_year(values, values.cast(v.TEXT))
    if source == pl.Datetime:
        text = values.dt.to_string("%Y-%m-%d %H:%M:%S%.9f").str.replace(r"\.?0*$", "")
        return with_plain_year(values, text + "+00" if source.time_zone else text)
    return None


def with_plain_year(moments: pl.Expr, text: pl.Expr) -> pl.Expr:
    """DuckDB and Polars spell the other years differently."""
    return fail_where(~moments.dt.year().is_between(1, 9999), text, "only the years 1 to 9999 can be written as text")


def _double_as_text(values: pl.Expr) -> pl.Expr:
    """Both give the shortest digits. DuckDB starts to use an exponent sooner, and gives it two digits."""
    text = values.cast(v.TEXT).str.replace(r"^(-?)0\.0000([1-9])(\d*)$", "${1}${2}.${3}e-5")
    return text.str.replace(".e", "e", literal=True).str.replace(r"e-(\d)$", "e-0${1}").str.to_lowercase()
