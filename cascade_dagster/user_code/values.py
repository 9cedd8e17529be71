"""Takes a value apart into the values that make up its whole state, or refuses where some of that is hidden."""

from __future__ import annotations

import copyreg
import dataclasses
import datetime
import decimal
import functools
import gc
import inspect
import os
import pathlib
import struct
import sys
import threading
import typing
import weakref
from contextvars import ContextVar
from types import (
    ClassMethodDescriptorType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any, cast

import numpy as np
import polars as pl

from cascade_dagster.columns.frames import serialized
from cascade_dagster.user_code.digests import deciding_fields, digest
from cascade_dagster.user_code.jitted import declared_signatures, is_jitted
from cascade_dagster.user_code.modules import is_users_class

# These decide when a function runs or what it reports, or only serve an object whose own state counts.
_HOLDS_NO_DATA = frozenset(
    """
    _thread.lock _thread.RLock threading.Condition threading.Semaphore asyncio.locks.Lock asyncio.locks.Semaphore
    asyncio.locks.Condition multiprocessing.synchronize.SemLock concurrent.futures._base.Executor
    logging.Logger logging.Handler loguru._logger.Logger structlog._config.BoundLoggerLazyProxy
    structlog._base.BoundLoggerBase ssl.SSLContext _json.Scanner pydantic._internal._namespace_utils.NsResolver
    """.split()  # noqa: SIM905
)


class HiddenStateError(Exception):
    """The value has state that cannot be read."""

    def __init__(self, value: object) -> None:
        self.type_name = type_name(type(value))


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def holds_no_data(value: object) -> bool:
    """What a function reads from the environment while it runs is fetched, like a file."""
    if any(value is stream for stream in (os.environ, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        return True
    cls: Any = type(value)
    return _is_handle(cls)


@functools.lru_cache(4096)
def _is_handle(cls: type) -> bool:
    return not is_users_class(cls) and any(type_name(base) in _HOLDS_NO_DATA for base in cls.__mro__)


@functools.singledispatch
def state_of(value: Any) -> list[Any]:
    """What a pickle of the value would hold. A class that cannot be pickled has state that it does not show."""
    if package_of(type(value)) == "cascade_dagster":
        return _engine_state(value)
    if package_of(type(value)) == "numba" and hasattr(value, "py_func"):  # its pickle has a random name
        declared_types = [*declared_signatures(value), *value.locals.items()] if is_jitted(value) else []
        return [value.py_func, value.targetoptions, *map(str, declared_types)]
    if package_of(type(value)) == "msgspec" and type(value).__name__ in ("Decoder", "Encoder", "Factory"):
        options = (name for name, member in vars(type(value)).items() if inspect.isdatadescriptor(member))
        return [{name: getattr(value, name, None) for name in options}]
    if type(value).__name__ == "TypeAliasType":
        return [value.__name__, value.__value__]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = cast(Any, reducer(value) if reducer else value.__reduce_ex__(4))
    except Exception:
        raise HiddenStateError(value) from None
    if isinstance(reduced, str):  # it is pickled by name
        return [reduced, getattr(value, "__wrapped__", None)]
    maker, arguments, state, items, pairs = [*reduced, None, None, None][:5]
    # A class with slots, or a compiled one, gives its `__dict__` as one part of a tuple.
    parts = state if type(state) is tuple else (state,)
    state = [_without_cached_properties(type(value), part) if type(part) is dict else part for part in parts]
    state = [part for part in state if type(part) is not dict or part]
    return [maker, arguments, state, list(items or ()), list(pairs or ())]


def _engine_state(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value):
        return [deciding_fields(value)]
    contents = list(tuple.__iter__(value)) if isinstance(value, tuple) else []
    if isinstance(value, dict | list | set | frozenset | str | int | float):
        return users_state(value)
    return [contents, _without_cached_properties(type(value), attributes_of(value))]


def _without_cached_properties(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    cached = _cached_properties(cls)
    return {name: value for name, value in attributes.items() if name not in cached} if cached else attributes


@functools.lru_cache(4096)
def _cached_properties(cls: type) -> set[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    names = {name for name, member in members if isinstance(member, functools.cached_property)}
    return names | {"_cache"} if package_of(cls) == "pandas" else names


def attributes_of(value: object) -> dict[str, Any]:
    """From its `__dict__` and its slots, without running its `__getattr__`."""
    attributes: dict[str, Any] = {}
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            is_slot = isinstance(member, MemberDescriptorType) and "__slots__" in vars(base)
            if is_slot or name == "__dict__":
                try:
                    held = member.__get__(value)
                except AttributeError:  # an empty slot
                    continue
                attributes.update({name: held} if is_slot else held)
    return attributes


def users_state(value: Any) -> list[Any]:
    """Of an instance of one of the user's classes. Its own way to be pickled may leave things out, so is not asked."""
    attributes = attributes_of(value)
    bases: tuple[Any, ...] = type(value).__mro__[1:-1]
    for base in bases:
        if base in (str, bytes, int, float, complex):
            return [attributes, base.__getnewargs__(value)]
        if base in (list, tuple, set, frozenset):
            return [attributes, base(base.__iter__(value))]
    is_compiled = any(_is_compiled(base) for base in type(value).__mro__[:-1])
    return [attributes, state_of(value)] if is_compiled else [attributes]


def _is_compiled(cls: type) -> bool:
    """Whether the class can keep state that is neither in a `__dict__` nor in slots."""
    if not cls.__flags__ & (1 << 9):  # Py_TPFLAGS_HEAPTYPE
        return True
    methods = (
        member for member in vars(cls).values() if isinstance(member, MethodDescriptorType | WrapperDescriptorType)
    )
    is_made_in_c = getattr(vars(cls).get("__new__"), "__self__", None) is cls
    return is_made_in_c or any(method.__objclass__ is cls for method in methods)


@state_of.register
def _array(value: np.ndarray) -> list[Any]:
    if type(value) not in (np.ndarray, np.memmap):
        return state_of.dispatch(object)(value)
    has_pointers = value.dtype.hasobject or value.dtype.kind == "T"
    return [value.dtype, value.shape, value.tolist() if has_pointers else digest(value.tobytes())]


@state_of.register
def _numpy_type(value: np.dtype) -> list[Any]:
    return [repr(value)]


@state_of.register
def _table(value: pl.DataFrame | pl.Series) -> list[Any]:
    frame = pl.DataFrame(value)
    if pl.Object in frame.dtypes:
        return [repr(frame.schema), frame.to_dict(as_series=False)]
    return [serialized(frame.rechunk())]


@state_of.register
def _polars_type(value: pl.DataType) -> list[Any]:
    return [repr(value)]


@state_of.register
def _decimal_context(value: decimal.Context) -> list[Any]:
    """Its flags only record what has happened."""
    traps = sorted(signal.__name__ for signal, is_set in value.traps.items() if is_set)
    return [value.prec, value.rounding, value.Emin, value.Emax, value.capitals, value.clamp, traps]


@state_of.register
def _path(value: pathlib.PurePath) -> list[Any]:
    return [str(value)]


@state_of.register
def _time_zone(value: datetime.tzinfo) -> list[Any]:
    key = getattr(value, "key", None)
    return [key] if isinstance(key, str) else state_of.dispatch(object)(value)


@state_of.register
def _mapping_view(value: MappingProxyType) -> list[Any]:  # type: ignore[type-arg]
    return [dict(value)]


@state_of.register(type({}.keys()))
@state_of.register(type({}.values()))
@state_of.register(type({}.items()))
def _view(value: Any) -> list[Any]:
    return [list(value)]


@state_of.register
def _memory(value: memoryview) -> list[Any]:
    return [value.format, value.shape, value.tobytes()]


@state_of.register
def _layout(value: struct.Struct) -> list[Any]:
    return [value.format]


@state_of.register
def _reference(value: weakref.ref) -> list[Any]:  # type: ignore[type-arg]
    return [value()]


@state_of.register
def _thread_local(value: threading.local) -> list[Any]:
    return [vars(value)]


@state_of.register
def _context_variable(value: ContextVar) -> list[Any]:  # type: ignore[type-arg]
    try:
        return [value.name, value.get()]
    except LookupError:
        return [value.name]


@state_of.register
def _property(value: property) -> list[Any]:
    return [value.fget, value.fset, value.fdel, value.__doc__]


@state_of.register(classmethod)
@state_of.register(staticmethod)
def _method(value: Any) -> list[Any]:
    return [value.__func__]


@state_of.register(functools.cached_property)
def _cached_property(value: Any) -> list[Any]:
    return [value.func]


@state_of.register(functools.singledispatchmethod)
def _dispatching_method(value: Any) -> list[Any]:
    return [value.dispatcher]


@state_of.register(type(functools.cache(abs)))
def _cached_function(value: Any) -> list[Any]:
    """What it has remembered follows from the function."""
    attributes = {name: part for name, part in vars(value).items() if not name.startswith(("__", "cache_parameters"))}
    return [value.__wrapped__, value.cache_parameters(), attributes]


@state_of.register(MethodDescriptorType)
@state_of.register(WrapperDescriptorType)
@state_of.register(ClassMethodDescriptorType)
@state_of.register(MemberDescriptorType)
@state_of.register(GetSetDescriptorType)
def _compiled_member(value: Any) -> list[Any]:
    return [value.__objclass__, value.__name__]


@state_of.register
def _vectorized(value: np.vectorize) -> list[Any]:
    return [value.pyfunc, value.otypes, value.signature, value.excluded]


@state_of.register
def _universal_function(value: np.ufunc) -> list[Any]:
    """One that `frompyfunc` has made shows its function only to the garbage collector."""
    return [value.__name__, value.nin, value.nout, [part for part in gc.get_referents(value) if callable(part)]]


@state_of.register
def _forward_reference(value: typing.ForwardRef) -> list[Any]:
    return [value.__forward_arg__]


@state_of.register(typing.TypeVar)
def _type_variable(value: Any) -> list[Any]:
    return [value.__name__, value.__bound__, value.__constraints__]


@state_of.register(typing.NewType)
def _new_type(value: Any) -> list[Any]:
    return [value.__name__, value.__supertype__]
