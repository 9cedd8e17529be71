"""Digests of what stages do, equal in every process and wherever in a file the stage is written."""

from __future__ import annotations

import dataclasses
import functools
import sys
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import mmh3
import numpy as np
import polars as pl

from cascade_dagster.frames import serialized
from cascade_dagster.logical.formulas import Formula
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.nodes import Node
from cascade_dagster.modules import is_installed, is_ours

T = TypeVar("T")

_NOT_LOGIC = ("origin", "inputs", "known_schema", "deps")


def digest(*parts: str | bytes) -> str:
    hasher = mmh3.mmh3_x64_128()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8))
        hasher.update(data)
    return hasher.digest().hex()


def code_versions(roots: Iterable[Node], known: Mapping[Node, str] | None = None) -> dict[Node, str]:
    """For each node, a digest of its logic, unless that is `known`, and of all that is upstream of it."""
    versions: dict[Node, str] = {}
    for node in inputs_first(roots):
        settings = (getattr(node, field.name) for field in dataclasses.fields(node) if field.name not in _NOT_LOGIC)
        own = (known or {}).get(node) or describe(list(settings))
        versions[node] = digest(type(node).__name__, own, *(versions[n] for n in node.inputs))
    return versions


def describe(value: Any, seen: tuple[int, ...] = ()) -> str:
    """A digest of a setting. Functions count by their code, and by the values and functions that they refer to."""
    if value is None or isinstance(value, str | bytes | int | float | pl.DataType):
        return repr(value)
    if id(value) in seen or len(seen) > 12:
        return type(value).__name__
    return digest(type(value).__name__, *(describe(part, (*seen, id(value))) for part in _parts(value)))


def _parts(value: Any) -> Iterable[Any]:
    match value:
        case Formula():
            return [value.serialized]
        case pl.DataFrame():
            return [serialized(value.rechunk())]
        case Mapping():
            return [part for item in value.items() for part in item]
        case list():
            return value
        case tuple():
            return tuple.__iter__(value)  # Dagster's records are tuples that refuse to be iterated
        case set() | frozenset():
            return sorted(map(describe, value))
        case types.FunctionType() if not is_installed(value.__code__.co_filename):
            used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
            cells = list(map(_filled, value.__closure__ or ()))
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
        case types.CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case types.MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case type() if not _is_from_library(value):
            methods = (
                vars(base).values() for base in value.__mro__ if not base.__module__.startswith("cascade_dagster")
            )
            return [value.__qualname__, *(m for found in methods for m in found if isinstance(m, types.FunctionType))]
        case type() | types.ModuleType() | types.FunctionType() | types.BuiltinFunctionType():
            return [value.__name__]
    if hasattr(value, "__dict__") and not _is_from_library(type(value)):
        return [type(value), {name: part for name, part in vars(value).items() if not name.startswith("__")}]
    text = value.tobytes() if isinstance(value, np.ndarray) and value.dtype != object else repr(value)
    return [] if isinstance(text, str) and " at 0x" in text else [text]


def _is_from_library(cls: type) -> bool:
    """A library's objects, such as loggers and clients, hold state that is no part of the flow's logic."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return is_installed(file) and not is_ours(file)


def _filled(cell: types.CellType) -> Any:
    with suppress(ValueError):
        return cell.cell_contents


def reachable(values: Iterable[Any], kind: type[T]) -> set[T]:
    """The instances of `kind` that functions can reach through their closures, globals and attributes."""
    found, seen, pending = set(), {}, list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, kind):
            found.add(value)
        elif not isinstance(value, str | bytes | int | float | pl.DataFrame) and id(value) not in seen:
            seen[id(value)] = value
            pending += _parts(value)
    return found


def _names(code: types.CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant))
    return [*code.co_names, *inner]
