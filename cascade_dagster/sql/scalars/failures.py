"""Errors at run time, which only the rows that reach an expression may raise.

Polars computes both branches of a CASE for every row. So whatever can fail goes through this module, and sees null in
the rows that the enclosing conditions rule out.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import polars as pl

from cascade_dagster.logical.expressions.exact import checks
from cascade_dagster.sql.scalars.values import evaluated

_GUARD: ContextVar[pl.Expr | None] = ContextVar("guard", default=None)
_GIVES_NULL: ContextVar[bool] = ContextVar("failures_give_null", default=False)


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def only_where(condition: pl.Expr | None) -> Iterator[None]:
    """Expressions that are built in the block fail only in rows for which the condition is true."""
    guard = _GUARD.get()
    if condition is not None:
        guard = condition if guard is None else guard & condition
    with _set(_GUARD, guard):
        yield


@contextmanager
def on_other_rows() -> Iterator[None]:
    """Sets the conditions aside while a subquery is built, since its rows lack their columns."""
    with _set(_GUARD, None):
        yield


@contextmanager
def failing_as_null() -> Iterator[None]:
    with _set(_GIVES_NULL, True):
        yield


def guarded(values: pl.Expr) -> pl.Expr:
    """Returns the values for an operation in which Polars itself may raise."""
    guard = _GUARD.get()
    return values if guard is None else pl.when(guard).then(values)


def checked_cast(values: pl.Expr, dtype: Any, reason: str) -> pl.Expr:
    if _GIVES_NULL.get():
        return values.cast(dtype, strict=False)
    constant = evaluated(values.cast(dtype))
    return checks.cast_or_fail(guarded(values), dtype, reason) if constant is None else constant


def fail_where(is_wrong: pl.Expr, values: pl.Expr, reason: str) -> pl.Expr:
    """Returns the values, which must not raise by themselves where they are wrong."""
    if _GIVES_NULL.get():
        return pl.when(~is_wrong.fill_null(False)).then(values)
    return checks.fail_where(guarded(is_wrong), values, reason) if may_be_true(is_wrong) else values


def may_be_true(condition: pl.Expr) -> bool:
    constant = evaluated(condition)
    return constant is None or bool(pl.select(constant).item())
