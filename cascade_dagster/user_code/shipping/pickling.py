"""Pickles functions and classes for workers: by name where a worker's import gives the same, else by value."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Collection
from contextlib import ExitStack, suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from cascade_dagster.user_code import imports, jitted
from cascade_dagster.user_code.modules import find_by_name, is_users_function, user_modules
from cascade_dagster.user_code.syntax import definition_of

CachedFunction: Any = type(functools.cache(abs))

_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())
_FUNCTION_STATE = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)
_registering = threading.Lock()


class Packer:
    """Pickles for workers. Modules that they have `imported` anyway are never copied."""

    def __init__(self, workers_see_files: bool, imported: Collection[str] = ()) -> None:
        self._imported = imported
        with _registering:
            settled = {*imported, *cloudpickle.list_registry_pickle_by_value()}
        self._copied = [
            module
            for name, module in user_modules().items()
            if name == module.__name__ and name not in settled and must_go_by_value(name, module, workers_see_files)
        ]

    def dumps(self, value: Any, *, is_module_state: bool = False) -> tuple[bytes, set[str]]:
        """The pickle, and the modules that it refers to."""
        with _registering, ExitStack() as registered:
            for module in self._copied:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
            pickler = _Pickler(buffer := io.BytesIO(), self._imported, is_module_state)
            pickler.dump(value)
        return buffer.getvalue(), pickler.modules

    def attempt(self, value: Any, *, is_module_state: bool = False) -> tuple[bytes, set[str]] | None:
        """As `dumps`, but None for a value that cannot be pickled."""
        with suppress(Exception):
            return self.dumps(value, is_module_state=is_module_state)
        return None


def must_go_by_value(name: str, module: ModuleType, workers_see_files: bool) -> bool:
    """Workers import the user's modules, so that each class and global exists once, as it does here.

    The exceptions have no file to send, or define Dagster objects: importing those would load the whole project.
    """
    file, folder = str(module.__file__), name.replace(".", "/")
    has_file = file.endswith((f"/{folder}.py", f"/{folder}/__init__.py"))
    homes = (value.__name__ if type(value) is ModuleType else type(value).__module__ for value in vars(module).values())
    is_exception = not has_file or any(str(home).partition(".")[0] == "dagster" for home in homes)
    return file.endswith(".py") and is_exception and not (workers_see_files and _is_importable(name))


def _is_importable(name: str) -> bool:
    """Whether a new process with this import path would find the module. It would not find a code location's file."""
    top = name.partition(".")[0]
    specs = (finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, specs), None)
    return spec is not None and spec.origin == getattr(sys.modules.get(top), "__file__", spec.origin)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the modules that a worker will have to import."""

    def __init__(self, file: io.BytesIO, imported: Collection[str], is_module_state: bool) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self._imported, self._is_module_state = imported, is_module_state

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if self._is_module_state and type(value) in (_LOCK, _REENTRANT_LOCK):
            return _new_lock, (type(value) is _REENTRANT_LOCK,)
        if self._is_module_state and isinstance(value, threading.Thread):
            raise pickle.PicklingError("a copy of a thread would not run")
        if isinstance(value, ModuleType):  # by value it would bring all its globals, secrets too
            self.modules.add(value.__name__)
        elif isinstance(value, CachedFunction) and (not _has_name(value) or differs_from_import(value)):
            return _cached, (value.__wrapped__, value.cache_parameters())  # pickle knows these only by name
        elif jitted.is_jitted(value):
            return jitted.reduced(value)
        elif isinstance(value, FunctionType):
            return self._function(value)
        elif callable(value) and isinstance(getattr(value, "__module__", None), str) and _has_name(value):
            self.modules.add(value.__module__)
        return super().reducer_override(value)

    def _function(self, function: FunctionType) -> Any:
        is_findable = is_found_by_name(function)
        if is_findable and _has_name(function) and not differs_from_import(function):
            self.modules.add(function.__module__)
            return super().reducer_override(function)
        home = function.__globals__.get("__name__", "")
        self.modules |= imports.named_in(function.__code__, function.__globals__.get("__package__"))
        if _has_name(function) and function.__module__ is not None:
            self.modules.add(function.__module__)
        is_at_home = home in self._imported and getattr(sys.modules.get(home), "__dict__", None) is function.__globals__
        if is_at_home and (self._is_module_state or is_findable):
            state = {name: getattr(function, name) for name in _FUNCTION_STATE}
            cells = {
                place: cell.cell_contents for place, cell in enumerate(function.__closure__ or ()) if _is_filled(cell)
            }
            return _function_in, (home, function.__code__), (state, cells), None, None, _fill_function
        if is_findable and _has_name(function):  # cloudpickle would send the name, but it cannot find a copy
            return _unchanged, (_copy(function),)
        return super().reducer_override(function)


def is_found_by_name(value: Any) -> bool:
    return find_by_name(sys.modules.get(value.__module__), getattr(value, "__qualname__", "")) is value


def _has_name(value: Any) -> bool:
    """Whether it has a name in a module that workers import."""
    is_nameless = "<" in str(getattr(value, "__qualname__", ""))  # a lambda, or made inside a function
    return not is_nameless and value.__module__ not in (*cloudpickle.list_registry_pickle_by_value(), "__main__")


def differs_from_import(function: Any) -> bool:
    """Whether its file has been edited since the import, or a script has wrapped it, so that its name would mislead."""
    pending, seen = [function], set[int]()
    while pending:
        if id(part := pending.pop()) in seen or not isinstance(part, FunctionType | CachedFunction):
            continue
        seen.add(id(part))
        if isinstance(part, FunctionType) and is_users_function(part) and _is_foreign(part, function.__module__):
            return True
        pending.append(vars(part).get("__wrapped__"))
        pending += (cell.cell_contents for cell in getattr(part, "__closure__", None) or () if _is_filled(cell))
    return False


def _is_foreign(function: FunctionType, module: str) -> bool:
    """Whether importing the module could not give this function's code."""
    namespace = function.__globals__
    home = namespace.get("__name__")
    is_users_module = module in sys.modules and imports.file_of(sys.modules[module]) is not None
    is_from_elsewhere = is_users_module and "__file__" in namespace and home != module
    if home == "__main__" or (is_from_elsewhere and home not in imports.user_files([module])):
        return True
    # Another loader, such as pytest's, may compile the same text to other code.
    is_compiled_plainly = type(namespace.get("__loader__")) is SourceFileLoader
    is_from_file = function.__code__.co_filename == namespace.get("__file__")
    return is_compiled_plainly and is_from_file and definition_of(function) is None


def _is_filled(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is cell.cell_contents
    return False


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in _FUNCTION_STATE:
        setattr(copy, name, getattr(function, name))
    return copy


# Workers call these as they unpickle.


def _function_in(module: str, code: CodeType) -> FunctionType:
    return FunctionType(code, vars(import_module(module)), closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, contents: tuple[dict[str, Any], dict[int, Any]]) -> None:
    state, cells = contents
    for name, value in state.items():
        setattr(function, name, value)
    for place, value in cells.items():
        (function.__closure__ or ())[place].cell_contents = value


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _unchanged(value: Any) -> Any:
    return value
