"""Checks the arguments that every Python stage takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from cascade_dagster.columns.frames import Schema, as_schema
from cascade_dagster.common.errors import CascadeError, check_count
from cascade_dagster.logical.nodes import CallPolicy, Trap
from cascade_dagster.pipes.arguments import as_trap
from cascade_dagster.user_code.jitted import is_jitted

Declares = Mapping[str, Any]

_DEFAULT_CONCURRENCY = 8
_MIN_GPU_SHARE = 0.0001  # Ray counts no finer.


class FunctionFields(TypedDict):
    """The fields of `PythonStage`."""

    function: Callable[..., Any]
    trap: Trap | None
    reuse: bool | str
    call_policy: CallPolicy


def function_fields(
    function: Any,
    trap: Trap | str | None,
    reuse: object,
    retries: int,
    concurrency: int | None,
    workers: int | None,
    gpus: float,
) -> FunctionFields:
    if not callable(function):
        raise CascadeError(f"expected a function, not {type(function).__name__}")
    if not isinstance(reuse, bool | str) or reuse == "":
        raise CascadeError(f"reuse must be True, or a label such as 'model 3', not {reuse!r}")
    check_count("retries", retries, 0)
    if _is_async(function):
        concurrency = _DEFAULT_CONCURRENCY if concurrency is None else concurrency
        check_count("concurrency", concurrency, 1)
    elif concurrency is not None:
        raise CascadeError(
            "concurrency goes with an async function; any other runs once at a time in each worker. "
            "A decorator around an async function must use functools.wraps, or be async itself"
        )
    if workers is not None:
        check_count("workers", workers, 1)
    is_number = isinstance(gpus, int | float) and not isinstance(gpus, bool)
    if not (is_number and (gpus == 0 or _MIN_GPU_SHARE <= gpus <= 1 or (gpus > 1 and gpus % 1 == 0))):
        raise CascadeError(f"gpus must be a whole number, or a share of one GPU such as 0.5, not {gpus!r}")
    policy = CallPolicy(retries, concurrency, workers, gpus, is_compiled=is_jitted(function))
    if policy.is_compiled and retries:
        raise CascadeError("retries does not go with a compiled function, which would only fail in the same way again")
    return FunctionFields(function=function, trap=as_trap(trap), reuse=reuse, call_policy=policy)


def declared_schema(declares: Declares | None) -> Schema:
    if not declares:
        raise CascadeError("say what the function gives, as in declares={'word': pl.String}")
    return as_schema(declares)


def _is_async(function: Any) -> bool:
    """It also sees through `functools.partial`, a callable object, and a decorator that uses `functools.wraps`."""
    if isinstance(function, functools.partial):
        return _is_async(function.func)
    forms = [function, type(function).__call__]
    forms += [inspect.unwrap(form) for form in forms]
    return any(inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form) for form in forms)
