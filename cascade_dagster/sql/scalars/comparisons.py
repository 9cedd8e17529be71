"""Comparisons, in forms that the planner can turn into join keys and push down to sources."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.casts import cast, unified
from cascade_dagster.sql.scalars.values import Value

_OPERATORS: dict[str, Callable[[pl.Expr, pl.Expr], pl.Expr]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "IS NOT DISTINCT FROM": pl.Expr.eq_missing,
    "IS DISTINCT FROM": pl.Expr.ne_missing,
}


def compare(sign: str, left: Value, right: Value) -> Value:
    left, right = comparable(left, right)
    if sign in ("<", "<=", ">", ">="):
        check_ordered(left)
    if left.dtype == v.NULL:
        left, right = cast(left, v.BOOLEAN), cast(right, v.BOOLEAN)
    return Value(_OPERATORS[sign](left.expr, right.expr), v.BOOLEAN)


def check_ordered(value: Value) -> None:
    """Polars puts the nulls inside a list or struct first, and DuckDB last."""
    if value.dtype.is_nested():
        raise CascadeError("lists and structs cannot be ordered; order by their elements or fields")


def comparable(left: Value, right: Value) -> tuple[Value, Value]:
    """Returns the values in types that compare as SQL's would. A column is converted only if it must be."""
    for column, constant in ((left, right), (right, left)):
        if column.reads and (converted := _in_type_of(column, constant)) is not None:
            return (column, converted) if column is left else (converted, column)
    if all(side.dtype.is_signed_integer() for side in (left, right)):
        return left, right
    if left.dtype.is_decimal() and right.dtype.is_decimal():
        return left, right
    left, right = unified([left, right])
    return left, right


def _in_type_of(column: Value, constant: Value) -> Value | None:
    """Returns a constant in the column's type, if that type holds it exactly."""
    both = (column.dtype, constant.dtype)
    are_exact_numbers = all(dtype.is_integer() or dtype.is_decimal() for dtype in both)
    if constant.reads or not (are_exact_numbers or all(map(types.is_moment, both))):
        return None
    converted = constant.expr.cast(column.dtype)
    is_exact = v.evaluated(converted.cast(constant.dtype) == constant.expr)
    return Value(converted, column.dtype).folded() if is_exact is not None and pl.select(is_exact).item() else None


def is_among(value: Value, candidates: Sequence[Value]) -> Value:
    """`value IN (candidates)`, which is null and not false if one of them is null."""
    converted = [_in_type_of(value, candidate) for candidate in candidates]
    candidates = [same or candidate for same, candidate in zip(converted, candidates, strict=True)]
    value, *candidates = unified([value, *candidates])
    literals = [v.evaluated(candidate.expr) for candidate in candidates]
    if value.dtype.is_nested() or value.dtype == v.NULL or any(literal is None for literal in literals):
        return Value(pl.any_horizontal(compare("=", value, candidate).expr for candidate in candidates), v.BOOLEAN)
    members = pl.select(pl.concat_list(literals).explode()).to_series()
    is_member = value.expr.is_in(members.drop_nulls().implode())
    return Value(is_member | pl.lit(None, v.BOOLEAN) if members.has_nulls() else is_member, v.BOOLEAN)
