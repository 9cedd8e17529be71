"""The arithmetic operators. Integers and decimals are exact, or else an error."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.scalars import times, types, values as v
from cascade_dagster.sql.scalars.casts import cast
from cascade_dagster.sql.scalars.failures import checked_cast, fail_where, guarded
from cascade_dagster.sql.scalars.types import MAX_DIGITS, type_name
from cascade_dagster.sql.scalars.values import Value

_OPERATORS: dict[str, Callable[[pl.Expr, pl.Expr], pl.Expr]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_DIGITS_IN_64_BITS = 18


def calculate(sign: str, left: Value, right: Value) -> Value:
    """Applies one of `+ - * / // %`."""
    if left.dtype.is_temporal() or right.dtype.is_temporal():
        result = times.calculate(sign, left, right)
    elif all(side.dtype.is_numeric() or side.dtype == v.NULL for side in (left, right)):
        result = _on_numbers(sign, left, right)
    else:
        result = None
    if result is None:
        raise CascadeError(f"{type_name(left.dtype)} {sign} {type_name(right.dtype)} is not supported; add a cast")
    return result


def negated(value: Value) -> Value:
    if value.dtype == v.INTERVAL:
        return times.scaled(value, v.integer_literal(-1))
    if value.dtype.is_float() or value.dtype.is_decimal():
        return Value(-value.expr, value.dtype)
    return calculate("-", v.integer_literal(0), value)


def quotient(dividend: pl.Expr, divisor: pl.Expr, dtype: Any = v.DOUBLE) -> pl.Expr:
    """Divides floats. Polars would multiply by the inverse of a constant divisor, which makes 49 / 49 less than 1."""
    return dividend / (divisor - dividend.is_null().cast(dtype))


def _on_numbers(sign: str, left: Value, right: Value) -> Value:
    dtype = types.common_type([left, right])
    if dtype == v.NULL:
        return v.null(v.DOUBLE if sign == "/" else v.BIGINT)
    if sign == "//" and pl.Decimal(MAX_DIGITS, 0) in (left.dtype, right.dtype):
        raise CascadeError("// does not round a DECIMAL(38, 0), such as a stored sum; cast it to HUGEINT or DOUBLE")
    if dtype.is_float() or sign == "/" or (sign == "//" and dtype.is_decimal()):
        dtype = dtype if dtype.is_float() else v.DOUBLE
        return Value(_on_floats(sign, cast(left, dtype).expr, cast(right, dtype).expr, dtype), dtype)
    if v.NULL in (left.dtype, right.dtype):
        return v.null(dtype)
    if dtype.is_decimal():
        return _on_decimals(sign, left, right)
    return Value(_on_integers(sign, left.expr, right.expr, dtype), dtype)


def _on_floats(sign: str, left: pl.Expr, right: pl.Expr, dtype: Any) -> pl.Expr:
    if sign == "%":
        raise CascadeError("% of floats is not supported; cast them to an integer or a DECIMAL")
    if sign in _OPERATORS:
        return _OPERATORS[sign](left, right)
    return quotient(left, _not_zero(left, right) if sign == "//" else right, dtype)


def _not_zero(dividend: pl.Expr, divisor: pl.Expr) -> pl.Expr:
    constant = v.evaluated(divisor)
    if constant is not None and pl.select(constant).item():
        return divisor
    is_wrong = (divisor == 0) & dividend.is_not_null()
    return fail_where(is_wrong, pl.when(divisor != 0).then(divisor), "division by zero")


def _overflow(sign: str, dtype: Any) -> str:
    return f"overflow: a result of {sign} does not fit in {type_name(dtype)}; cast an operand to a wider type"


def _on_integers(sign: str, left: pl.Expr, right: pl.Expr, dtype: Any) -> pl.Expr:
    wide = v.BIGINT if types.holds_all(v.INTEGER, dtype) else v.HUGEINT
    left, right = left.cast(wide), right.cast(wide)
    if sign == "%":
        return _remainder(left, right).cast(dtype)
    if sign == "//":
        return checked_cast(left.truncdiv(_not_zero(left, right)), dtype, _overflow(sign, dtype))
    result = _OPERATORS[sign](left, right)
    if dtype != v.HUGEINT:
        return checked_cast(result, dtype, _overflow(sign, dtype))
    rough = _OPERATORS[sign](left.cast(v.DOUBLE), right.cast(v.DOUBLE))
    return fail_where(rough.abs() >= 2.0**127, result, _overflow(sign, dtype))


def _remainder(left: pl.Expr, right: pl.Expr) -> pl.Expr:
    """It has the sign of the dividend, where Polars' has that of the divisor."""
    return left.abs() % _not_zero(left, right).abs() * left.sign()


def _on_decimals(sign: str, left: Value, right: Value) -> Value:
    first, second = types.as_decimal(left.dtype), types.as_decimal(right.dtype)
    if sign == "*":
        scale, digits = first.scale + second.scale, first.precision + second.precision
    else:
        scale = max(first.scale, second.scale)
        digits = max(types.whole_digits(first), types.whole_digits(second)) + scale + (sign != "%")
    if scale > MAX_DIGITS or (sign == "%" and digits > MAX_DIGITS):
        raise CascadeError(f"the result of {sign} would need over {MAX_DIGITS} digits; cast an operand")
    are_short = max(first.precision, second.precision) <= _DIGITS_IN_64_BITS and scale < _DIGITS_IN_64_BITS
    dtype = pl.Decimal(min(digits, _DIGITS_IN_64_BITS if are_short and sign != "%" else MAX_DIGITS), scale)
    # Polars rounds a product to the larger scale of its factors, so one gets the product's scale first.
    operand = left.expr if first.scale == scale and left.dtype.is_decimal() else _with_scale(left, scale)
    other = right.expr if right.dtype.is_decimal() else _with_scale(right, 0)
    if sign == "%":
        return Value(_remainder(operand, other).cast(dtype), dtype)
    if digits <= dtype.precision:
        return Value(_OPERATORS[sign](operand, other).cast(dtype), dtype)
    if dtype.precision == MAX_DIGITS:
        return Value(_OPERATORS[sign](guarded(operand), other), dtype)
    return Value(checked_cast(_OPERATORS[sign](operand, other), dtype, _overflow(sign, dtype)), dtype)


def _with_scale(value: Value, scale: int) -> pl.Expr:
    return cast(value, pl.Decimal(MAX_DIGITS, scale)).expr
