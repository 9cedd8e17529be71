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

from cascade_dagster.errors import CascadeError, Origin
from cascade_dagster.objects.tokens import TokenRegistry
from cascade_dagster.plan.aggregations.custom import Aggregator
from cascade_dagster.plan.nodes import Aggregate, Node, PythonStage
from cascade_dagster.runners.base import user_modules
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
    """Pickles by value what workers cannot import."""

    def __init__(self, file: io.BytesIO, workers_see_files: bool) -> None:
        super().__init__(file)
        self.workers_see_files = workers_see_files
        self.unchecked = user_modules()
        self.by_value: list[types.ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            module = self.unchecked.pop(name, None)
            is_new = module and name not in cloudpickle.list_registry_pickle_by_value()
            if module and is_new and not (self.workers_see_files and _is_importable(name)):
                with suppress(ValueError):  # a module that is known under another name
                    cloudpickle.register_pickle_by_value(module)
                    self.by_value.append(module)
        return super().reducer_override(value)


def _dumps(value: Any, workers_see_files: bool) -> bytes:
    pickler = _Pickler(buffer := io.BytesIO(), workers_see_files)
    with _registering:
        try:
            pickler.dump(value)
        finally:
            for module in pickler.by_value:
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def pickled_size(origin: Origin, function: Any, workers_see_files: bool) -> int:
    try:
        return len(_dumps(function, workers_see_files))
    except Exception as error:
        name = getattr(function, "__qualname__", type(function).__qualname__)
        raise origin.error(
            f"{name} cannot be pickled for the workers: {error}. Open connections, locks and files in a setup() hook, "
            "and do not close over a Dagster context"
        ) from None


class _Shipment(msgspec.Struct):
    pickled: bytes
    sources: dict[str, bytes]


def ship(code: Code, path: str, workers_see_files: bool) -> None:
    try:
        pickled = _dumps(code, workers_see_files)
    except Exception as error:
        raise CascadeError(f"the token registry's classes or codecs cannot be pickled: {error}") from None
    files.write_bytes(path, msgspec.msgpack.encode(_Shipment(pickled, _sources(workers_see_files))))


def _sources(workers_see_files: bool) -> dict[str, bytes]:
    """The Python files of the user's imported packages that workers lack, for imports made inside functions."""
    sources: dict[str, bytes] = {}
    for name, module in user_modules().items():
        file = str(module.__file__)
        if name.startswith("__") or not file.endswith(".py") or (workers_see_files and _is_importable(name)):
            continue
        is_package, folder = hasattr(module, "__path__"), name.replace(".", "/")
        paths = {f"{folder}.py": file}
        if is_package:
            siblings = (each for each in os.listdir(os.path.dirname(file)) if each.endswith(".py"))
            paths = {f"{folder}/{each}": os.path.join(os.path.dirname(file), each) for each in siblings}
        with suppress(OSError):
            sources |= {relative: files.read_bytes(path) for relative, path in paths.items()}
    return sources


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
