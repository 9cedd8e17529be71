"""Recognises the functions that the user has decorated with `numba.njit`, without importing Numba."""

from __future__ import annotations

import dis
import sys
import uuid
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.user_code.modules import is_users_class, is_users_function, is_users_module


def is_jitted(value: Any) -> bool:
    """A function with `forceobj=True` does not count, since it still works on Python's objects."""
    registry = sys.modules.get("numba.core.registry")
    if registry is None or not issubclass(type(value), registry.CPUDispatcher):
        return False
    return not value.targetoptions.get("forceobj")


def declared_signatures(function: Any) -> list[Any]:
    """Returns the signatures that were given to the decorator. Calls convert their arguments to one of these."""
    signatures: list[Any] = function._reduce_states()["sigs"]
    return signatures


def reads_first_argument(function: Any) -> bool:
    code = function.py_func.__code__
    if not code.co_argcount:
        return True
    # From Python 3.13 on, one instruction may name two variables.
    operands = (instruction.argval for instruction in dis.get_instructions(code))
    return any(code.co_varnames[0] in (operand if type(operand) is tuple else [operand]) for operand in operands)


def reduced(function: Any) -> tuple[Any, ...]:
    """Returns how to pickle it. With Numba's own way, a worker would keep the version that it had received first."""
    return _rebuilt, (type(function), function._reduce_states() | {"uuid": None})


def _rebuilt(cls: Any, state: dict[str, Any]) -> Any:
    return cls._rebuild(**state | {"uuid": str(uuid.uuid4())})


class Copier:
    """Copies a function, and those that it calls, so that they are compiled anew and with bounds checks.

    Numba freezes globals into the code that it compiles or caches. A digest has their present values, so old code could
    put wrong rows under it.
    """

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, function: Any) -> Any:
        import numba

        if id(function) in self._copies:
            return self._copies[id(function)]
        source = function.py_func
        cells = tuple(CellType() for _ in source.__code__.co_freevars)
        names = set(_names_in(source.__code__))
        defaults = self._replaced(source.__defaults__, names, ())
        plain = FunctionType(source.__code__, dict(source.__globals__), None, defaults, cells)
        plain.__qualname__, plain.__kwdefaults__ = source.__qualname__, source.__kwdefaults__
        options = dict(function.targetoptions)
        options["boundscheck"] = options.get("boundscheck") is not False
        options["parallel"] = False  # Tasks fill the cores already, and Numba's pool may abort if two threads use it.
        options["no_cpython_wrapper"] = True  # Only compiled code calls it, and the wrapper is slow to compile.
        copy = self._copies[id(function)] = numba.jit(locals=function.locals, **options)(plain)

        self._replace_within(plain.__globals__, names, ())
        for cell, original in zip(cells, source.__closure__ or (), strict=True):
            cell.cell_contents = self._replaced(original.cell_contents, names, ())
        if signatures := declared_signatures(function):
            for signature in signatures:
                copy.compile(signature)
            copy.disable_compile()
        return copy

    def _replace_within(self, namespace: dict[str, Any], names: set[str], outer: tuple[ModuleType, ...]) -> None:
        for name in names & namespace.keys():
            namespace[name] = self._replaced(namespace[name], names, outer)

    def _replaced(self, value: Any, names: set[str], outer: tuple[ModuleType, ...]) -> Any:
        """Of a module, only the `names` can be used. The `outer` modules lead to the value, which may lead back."""
        if is_jitted(value):
            return self.copy(value)
        if _is_users_helper(value):
            return _Refused(value)
        if type(value) is tuple:
            return tuple(self._replaced(item, names, outer) for item in value)
        if type(value) is ModuleType and value not in outer and is_users_module(value):
            module = ModuleType(value.__name__)
            vars(module).update(vars(value))
            self._replace_within(vars(module), names, (*outer, value))
            return module
        return value


def _is_users_helper(value: Any) -> bool:
    """Returns whether it is the user's code, in one of the forms other than `njit` that Numba may be able to call."""
    kind = type(value)
    if kind is FunctionType:  # `register_jitable` and `overload` leave a function as it is.
        return is_users_function(value)
    if not str(kind.__module__).startswith("numba."):
        return False
    if kind.__name__ == "JitClassType":
        return is_users_class(value.__base__)
    return _is_users_helper(getattr(value, "__wrapped__", None))


class _Refused:
    """Stands for a helper that cannot be compiled anew. It raises only if compiled code uses it."""

    def __init__(self, helper: Any) -> None:
        self._helper = helper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Python may still call it, from a block of `numba.objmode`."""
        return self._helper(*args, **kwargs)

    @property
    def _numba_type_(self) -> Any:
        raise CascadeError(
            f"a compiled function cannot use {self._helper.__name__}; make it a numba.njit function, since with "
            "vectorize, register_jitable, jitclass and the like, Numba keeps old values of its globals"
        )


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
