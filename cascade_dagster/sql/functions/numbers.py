"""Functions of numbers, and those that choose among values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.logical.expressions.exact.checks import computed_once
from cascade_dagster.sql.functions.table import anything, constant_integer, double, function, number
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.arithmetic import calculate, quotient
from cascade_dagster.sql.scalars.casts import cast, unified
from cascade_dagster.sql.scalars.comparisons import check_ordered, compare
from cascade_dagster.sql.scalars.failures import checked_cast
from cascade_dagster.sql.scalars.values import Value

function("sqrt", double, returns=v.DOUBLE)(pl.Expr.sqrt)
function("cbrt", double, returns=v.DOUBLE)(pl.Expr.cbrt)
function("exp", double, returns=v.DOUBLE)(pl.Expr.exp)
function("ln", double, returns=v.DOUBLE)(lambda value: value.log())
function("log log10", double, returns=v.DOUBLE)(pl.Expr.log10)
function("sin", double, returns=v.DOUBLE)(pl.Expr.sin)
function("cos", double, returns=v.DOUBLE)(pl.Expr.cos)
function("tan", double, returns=v.DOUBLE)(pl.Expr.tan)
function("asin", double, returns=v.DOUBLE)(pl.Expr.arcsin)
function("acos", double, returns=v.DOUBLE)(pl.Expr.arccos)
function("atan", double, returns=v.DOUBLE)(pl.Expr.arctan)
function("atan2", double, returns=v.DOUBLE)(lambda rise, run: pl.arctan2(rise, run))
function("degrees", double, returns=v.DOUBLE)(pl.Expr.degrees)
function("radians", double, returns=v.DOUBLE)(pl.Expr.radians)
function("pi", returns=v.DOUBLE)(lambda: pl.lit(math.pi))
function("isnan", double, returns=v.BOOLEAN)(pl.Expr.is_nan)
function("isinf", double, returns=v.BOOLEAN)(pl.Expr.is_infinite)
function("isfinite", double, returns=v.BOOLEAN)(pl.Expr.is_finite)
function("sign", double, returns=pl.Int8())(lambda value: value.fill_nan(0).sign())
function("mod", number)(lambda left, right: calculate("%", left, right))


@function("pow power", double, returns=v.DOUBLE)
def _power(base: pl.Expr, exponent: pl.Expr) -> pl.Expr:
    # Polars takes short cuts for a constant exponent, which differ at the infinities, and refuses a null one.
    return (base - exponent.is_null().cast(v.DOUBLE)).pow(exponent - base.is_null().cast(v.DOUBLE))


@function("log2", double, returns=v.DOUBLE)
def _log2(value: pl.Expr) -> pl.Expr:
    logarithm = value.log(2)
    return pl.when(pl.lit(2.0).pow(logarithm.round()) == value).then(logarithm.round()).otherwise(logarithm)


@function("abs", number)
def _abs(value: Value) -> Value:
    if not value.dtype.is_signed_integer():
        return Value(value.expr.abs(), value.dtype)
    reason = f"overflow: a result of abs does not fit in {types.type_name(value.dtype)}"
    return Value(checked_cast(value.expr.cast(v.HUGEINT).abs(), value.dtype, reason), value.dtype)


def _whole(value: Value, rounded: pl.Expr) -> Value:
    dtype = pl.Decimal(value.dtype.precision, 0) if value.dtype.is_decimal() else value.dtype
    return Value(rounded.cast(dtype), dtype)


@function("floor", number)
def _floor(value: Value) -> Value:
    return cast(value, v.DOUBLE) if value.dtype.is_integer() else _whole(value, value.expr.floor())


@function("ceil ceiling", number)
def _ceil(value: Value) -> Value:
    return cast(value, v.DOUBLE) if value.dtype.is_integer() else _whole(value, value.expr.ceil())


@function("trunc", number)
def _trunc(value: Value) -> Value:
    if value.dtype.is_integer():
        return value
    return _whole(value, pl.when(value.expr < 0).then(value.expr.ceil()).otherwise(value.expr.floor()))


def _halves(number: Any) -> tuple[Any, Any]:
    """Splits a double into two whose products with other such halves are exact (Veltkamp's method)."""
    spread = number * (2.0**27 + 1)
    high = spread - (spread - number)
    return high, number - high


def _rounded_product(values: pl.Expr, factor: float) -> pl.Expr:
    """0.15 is a little less than it reads, but ten times it rounds to exactly 1.5. The product's error tells that."""
    size = values.abs()
    product, (high, low), (factor_high, factor_low) = size * factor, _halves(size), _halves(factor)
    error = high * factor_high - product + high * factor_low + low * factor_high + low * factor_low
    is_below_half = (product - product.floor() == 0.5) & (error < 0)
    rounded = product.round(mode="half_away_from_zero") - is_below_half.cast(v.DOUBLE)
    return pl.when(values < 0).then(rounded * -1.0).otherwise(rounded)


def _rounded_double(digits: int, values: pl.Expr) -> pl.Expr:
    factor = pl.lit(10.0 ** abs(digits), v.DOUBLE)
    if digits < 0:
        rounded = quotient(values, factor).round(mode="half_away_from_zero") * factor
    else:
        rounded = quotient(_rounded_product(values, 10.0**digits), factor)
    return pl.when(~rounded.is_finite()).then(0.0 if digits < 0 else values).otherwise(rounded)


@function("round", number, constant_integer)
def _round(value: Value, digits: int = 0) -> Value:
    dtype = value.dtype
    if abs(digits) > 18:
        raise CascadeError("round takes from -18 to 18 digits")
    if dtype.is_float():
        if digits == 0:
            return Value(value.expr.round(mode="half_away_from_zero"), dtype)
        return Value(computed_once([value.expr.cast(v.DOUBLE)], partial(_rounded_double, digits)).cast(dtype), dtype)
    if digits >= types.as_decimal(dtype).scale:
        return value
    result_type = pl.Decimal(dtype.precision, max(digits, 0)) if dtype.is_decimal() else dtype
    if digits >= 0:
        return Value(value.expr.round(digits, mode="half_away_from_zero").cast(result_type), result_type)
    whole, step = _trunc(value).expr.cast(v.HUGEINT), pl.lit(10**-digits, v.HUGEINT)
    return cast(Value((whole.abs() + step // 2) // step * step * whole.sign(), v.HUGEINT), result_type)


@function("nullif", anything)
def _nullif(value: Value, unwanted: Value) -> Value:
    return Value(pl.when(compare("=", value, unwanted).expr).then(None).otherwise(value.expr), value.dtype)


@function("least", anything)
def _least(first: Value, *rest: Value) -> Value:
    values = unified([first, *rest])
    check_ordered(values[0])
    return Value(pl.min_horizontal(value.expr for value in values), values[0].dtype)


@function("greatest", anything)
def _greatest(first: Value, *rest: Value) -> Value:
    values = unified([first, *rest])
    check_ordered(values[0])
    greatest, dtype = pl.max_horizontal(value.expr for value in values), values[0].dtype
    if dtype.is_float():  # In SQL, NaN is the greatest number.
        has_nan = pl.any_horizontal(value.expr.is_nan() for value in values)
        greatest = pl.when(has_nan).then(pl.lit(math.nan, dtype)).otherwise(greatest)
    return Value(greatest, dtype)
