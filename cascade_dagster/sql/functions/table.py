"""The table of functions, and the kinds of argument that they take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import polars as pl

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.sql.scalars import types, values as v
from cascade_dagster.sql.scalars.casts import cast
from cascade_dagster.sql.scalars.values import Value

Kind = Callable[[Value], Any]
"""Checks an argument, and returns it in the form that the function takes."""
Body = TypeVar("Body", bound=Callable[..., Any])


@dataclass(frozen=True)
class Function:
    body: Callable[..., Any]
    kinds: Sequence[Kind]
    """The last also serves for any further arguments."""
    returns: Any
    """The type of the expression that the body returns, or None if the body returns a `Value`."""


FUNCTIONS: dict[str, Function] = {}


def function(names: str, *kinds: Kind, returns: Any = None) -> Callable[[Body], Body]:
    """Adds the decorated function to the table, under each of the names."""

    def register(body: Body) -> Body:
        FUNCTIONS.update(dict.fromkeys(names.split(), Function(body, kinds, returns)))
        return body

    return register


def call(name: str, arguments: Sequence[Value]) -> Value:
    entry = FUNCTIONS[name]
    try:
        inspect.signature(entry.body).bind(*arguments)
    except TypeError:
        raise CascadeError(f"{name} with {len(arguments)} arguments is not supported") from None
    last = len(entry.kinds) - 1
    result = entry.body(*(entry.kinds[min(place, last)](argument) for place, argument in enumerate(arguments)))
    return result if isinstance(result, Value) else Value(result.cast(entry.returns), entry.returns)


def expect(value: Value, is_right: bool, wanted: str) -> None:
    if not is_right and value.dtype != v.NULL:
        raise CascadeError(f"expected {wanted}, not {types.type_name(value.dtype)}; add a cast")


def anything(value: Value) -> Value:
    return value.without_months()


def text(value: Value) -> pl.Expr:
    expect(value, value.dtype == v.TEXT, "text")
    return cast(value, v.TEXT).expr


def as_text(value: Value) -> pl.Expr:
    return cast(value, v.TEXT).expr


def integer(value: Value) -> pl.Expr:
    expect(value, value.dtype.is_integer(), "an integer")
    return cast(value, v.BIGINT).expr


def number(value: Value) -> Value:
    expect(value, value.dtype.is_numeric(), "a number")
    return cast(value, v.BIGINT if value.dtype == v.NULL else value.dtype)


def double(value: Value) -> pl.Expr:
    return cast(number(value), v.DOUBLE).expr


def moment(value: Value) -> Value:
    expect(value, types.is_moment(value.dtype), "a date or a timestamp")
    return cast(value, v.TIMESTAMP) if value.dtype == v.NULL else value


def a_list(value: Value) -> Value:
    expect(value, value.dtype == pl.List, "a list")
    return cast(value, pl.List(v.INTEGER)) if value.dtype == v.NULL else value


def constant_text(value: Value) -> str:
    return str(_constant(Value(text(value), v.TEXT)))


def constant_integer(value: Value) -> int:
    return int(_constant(Value(integer(value), v.BIGINT)))


def _constant(value: Value) -> Any:
    constant = value.constant("a pattern, format, unit or count")
    if constant is None:
        raise CascadeError("a pattern, format, unit or count must not be NULL")
    return constant
