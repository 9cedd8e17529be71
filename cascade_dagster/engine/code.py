"""Ships the user's functions and classes to workers: in one file for each op, loaded once by each worker."""

from __future__ import annotations

import io
import marshal
import os
import pickle
import sys
import threading
import types
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import msgspec

from cascade_dagster.engine import imports
from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.modules import user_modules
from cascade_dagster.objects.tokens import TokenRegistry
from cascade_dagster.plan.aggregations.custom import Aggregator
from cascade_dagster.plan.nodes import Aggregate, Node, PythonStage
from cascade_dagster.storage import files

_registering = threading.Lock()


@dataclass(frozen=True)
class Code:
    """Functions and aggregators under their `id` in the driver, which is how operators refer to them."""

    functions: dict[int, Any]
    tokens: TokenRegistry


def functions_of(nodes: Iterable[Node]) -> list[tuple[Origin, Any]]:
    found: list[tuple[Origin, Any]] = []
    for node in nodes:
        if isinstance(node, PythonStage):
            found.append((node.origin, node.function))
        elif isinstance(node, Aggregate):
            found += ((node.origin, each) for each in node.aggregations.values() if isinstance(each, Aggregator))
    return found


def _is_importable(name: str) -> bool:
    """Whether a new process with this import path would find the module. It would not find a code location's file."""
    top = name.partition(".")[0]
    specs = (finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, specs), None)
    return spec is not None and spec.origin == getattr(sys.modules.get(top), "__file__", None)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by value what workers cannot import, and notes the modules that they will have to."""

    def __init__(self, file: io.BytesIO, workers_see_files: bool) -> None:
        super().__init__(file)
        self.unchecked = user_modules()
        self.by_value: list[types.ModuleType] = []
        self.modules: set[str] = set()
        # Polars pickles the functions inside expressions by itself, so none would be seen in time.
        for name in () if workers_see_files else list(self.unchecked):
            self._pickle_by_value(self.unchecked.pop(name))

    def _pickle_by_value(self, module: types.ModuleType) -> None:
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            with suppress(ValueError):  # a module that is known under another name
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if (module := self.unchecked.pop(name, None)) and not _is_importable(name):
                self._pickle_by_value(module)
            if name not in (*cloudpickle.list_registry_pickle_by_value(), "__main__", None):
                self.modules.add(name)
            elif isinstance(value, types.FunctionType):
                self.modules |= imports.named_in(value.__code__, value.__globals__.get("__package__"))
        return super().reducer_override(value)


def _dumps(value: Any, workers_see_files: bool) -> tuple[bytes, set[str]]:
    """The pickle, and the modules that it refers to."""
    with _registering:
        pickler = _Pickler(buffer := io.BytesIO(), workers_see_files)
        try:
            pickler.dump(value)
        finally:
            for module in pickler.by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue(), pickler.modules


class Sealed:
    """Unpickles as the value itself, on a machine that lacks the user's modules."""

    def __init__(self, value: Any) -> None:
        self._pickled, _ = _dumps(value, workers_see_files=False)

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._pickled,)


def pickled_size(origin: Origin, function: Any, workers_see_files: bool) -> int:
    try:
        return len(_dumps(function, workers_see_files)[0])
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__qualname__)
        raise origin.error(
            f"{name} cannot be pickled for the workers: {error}. Open connections, locks and files in a setup() hook, "
            "and do not close over a Dagster context"
        ) from None


class _Shipment(msgspec.Struct):
    pickled: bytes
    sources: dict[str, bytes]


def ship(code: Code, path: str, workers_see_files: bool) -> set[str]:
    """Gives the packages that the code refers to."""
    try:
        pickled, modules = _dumps(code, workers_see_files)
    except Exception as error:
        raise CascadeError(f"the token registry's classes or codecs cannot be pickled: {error}") from None
    own = imports.user_files(name for name in modules if not (workers_see_files and _is_importable(name)))
    files.write_bytes(path, msgspec.msgpack.encode(_Shipment(pickled, own)))
    return {name.partition(".")[0] for name in modules}


def receive(path: str, source_folder: str) -> Code:
    shipment = msgspec.msgpack.decode(files.read_bytes(path), type=_Shipment)
    for name, module in user_modules().items():
        if f"{os.sep}cascade-code{os.sep}" in str(module.__file__):  # an earlier run's
            del sys.modules[name]
    for relative, text in shipment.sources.items():
        files.make_folder(os.path.dirname(f"{source_folder}/{relative}"))
        files.write_bytes(f"{source_folder}/{relative}", text)
    if source_folder not in sys.path:
        sys.path.append(source_folder)
    try:
        code: Code = pickle.loads(shipment.pickled)
    except Exception as error:
        raise CascadeError(f"a worker cannot load the flow's Python code: {type(error).__name__}: {error}") from None
    return code
