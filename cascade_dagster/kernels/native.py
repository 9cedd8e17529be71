"""Calls kernels as machine code, which is compiled once for each machine and then kept in a cache.

Numba takes a third of a second and 100 MB just to start. So it runs in a process of its own, and only to compile. The
code that it gives depends on nothing of Numba's, and LLVM's linker alone loads it.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])

Bytes = np.ndarray[Any, np.dtype[np.uint8]]
RowNumbers = np.ndarray[Any, np.dtype[np.uint32]]
Integers = np.ndarray[Any, np.dtype[np.int64]]

ELEMENT_TYPES = {"Bytes": np.uint8, "RowNumbers": np.uint32, "Integers": np.int64}
INLINED: list[Callable[..., Any]] = []

_FOLDER = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_loading = threading.Lock()

# The first takes about as long to compile as the next three together, so with two compilers those cost no more time.
_MODULES = [
    f"{__package__}.{name}" for name in ("hash_table", "parquet_pages", "scatter", "buckets", "sorting", "json_lines")
]
_STARTING_MODULES = _MODULES[:2]  # Most flows that need one of these soon need all the `_COMMON_MODULES`.
_COMMON_MODULES = _MODULES[:4]
_MAX_COMPILERS = 2

# The package's own `__init__` is skipped, since it imports libraries that the compiler has no use for.
_RUN_COMPILER = """
import gc, sys, types
gc.disable()
package_folder, module, code_descriptor, *search_path = sys.argv[1:]
sys.path += search_path
sys.modules["cascade_dagster"] = package = types.ModuleType("cascade_dagster")
package.__path__ = [package_folder]
from cascade_dagster.kernels.compiler import object_code
with open(int(code_descriptor), "wb") as output:
    output.write(object_code(module))
"""


def inlined(function: Function) -> Function:
    """Marks a function that kernels call. It cannot return an array."""
    INLINED.append(function)
    return function


class Kernel(Generic[Arguments]):
    """Decorates a function of integers and flat arrays that returns an integer. A call releases the GIL.

    Its arguments are annotated as `int` or with a name in `ELEMENT_TYPES`. It can neither allocate nor raise. The
    kernels of one module are compiled together, when the first of them is called.
    """

    _entry_type = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)

    def __init__(self, function: Callable[Arguments, int]) -> None:
        self.function = function
        annotations = [name for argument, name in function.__annotations__.items() if argument != "return"]
        self.element_types = [None if name == "int" else np.dtype(ELEMENT_TYPES[name]) for name in annotations]
        self._entry: Callable[[Any], int] | None = None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> int:
        if self._entry is None:
            with _loading:
                address = linked(self.function.__module__).get_function_address(self.function.__name__)
                self._entry = self._entry_type(address)
        words: list[Any] = []
        arguments: tuple[Any, ...] = args
        for argument, element_type in zip(arguments, self.element_types, strict=True):
            if element_type is None:
                words.append(argument)
            elif argument.dtype == element_type and argument.flags.c_contiguous:
                words += argument.ctypes.data, argument.size
            else:
                raise TypeError(f"{self.function.__name__} takes a contiguous array of {element_type}")
        return self._entry((ctypes.c_int64 * len(words))(*words))


class BriefKernel(Kernel[Arguments]):
    """A kernel that keeps the GIL, since it is done before another thread could wake up."""

    _entry_type = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


def is_any_loaded() -> bool:
    """Returns whether this process has paid for starting LLVM, which takes far longer than loading further kernels."""
    return bool(linked.cache_info().currsize)


def host_machine() -> Any:
    """Returns LLVM's description of this processor."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, jit=True)


def _processor() -> tuple[str, str]:
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def linked(module: str) -> Any:
    """Returns the LLVM engine that holds the module's kernels. Their code lives for as long as it does."""
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_cached_code(module)))
    engine.finalize_object()
    return engine


def _cached_code(module: str) -> bytes:
    if code := _read_cached(module):
        return code
    if module in _STARTING_MODULES and _cache_path(module):
        fill_cache(_COMMON_MODULES)
    return _read_cached(module) or _compile_into_cache(module)


def fill_cache(modules: Sequence[str] = _MODULES) -> None:
    with ThreadPoolExecutor(_MAX_COMPILERS) as pool:
        list(pool.map(_compile_into_cache, [module for module in modules if not _read_cached(module)]))


def _read_cached(module: str) -> bytes | None:
    """A cached file starts with its checksum, since damaged code would crash the process or give wrong rows."""
    if path := _cache_path(module):
        with suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(content[_CHECKSUM_BYTES:]).digest() == content[:_CHECKSUM_BYTES]:
                return content[_CHECKSUM_BYTES:]
    return None


def _compile_into_cache(module: str) -> bytes:
    code = _compiled(module)
    if path := _cache_path(module):
        with suppress(OSError):
            unfinished = path.with_suffix(f".{os.getpid()}")
            unfinished.write_bytes(hashlib.sha256(code).digest() + code)
            unfinished.replace(path)
    return code


def _cache_path(module: str) -> Path | None:
    folder = cache_folder()
    return folder / f"{module.rpartition('.')[2]}-{_version()}.o" if folder else None


@cache
def _version() -> str:
    sources = [path.read_bytes() for path in sorted(_FOLDER.glob("*.py"))]
    return hashlib.sha256(repr((sys.platform, _processor(), sources)).encode()).hexdigest()[:32]


def cache_folder() -> Path | None:
    """Returns the first usable folder that nobody else can write to, because its files are run as code."""
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for folder in (Path(home, "cascade_dagster"), Path(tempfile.gettempdir(), f"cascade_dagster-{os.getuid()}")):
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o022 and os.access(folder, os.W_OK):
                return folder
    return None


def _compiled(module: str) -> bytes:
    """The code comes back in a file, since a library or a start-up script may print to the compiler's output.

    The user's settings for Numba, in variables or in a file of the working folder, are not meant for the kernels.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    with tempfile.TemporaryFile() as code:
        arguments = [str(_FOLDER.parent), module, str(code.fileno()), *map(os.path.abspath, sys.path)]
        compiler = subprocess.run(
            [sys.executable, "-P", "-c", _RUN_COMPILER, *arguments],
            capture_output=True,
            check=False,
            cwd=_FOLDER,
            env=environment,
            pass_fds=[code.fileno()],
        )
        if compiler.returncode:
            raise RuntimeError(f"Numba could not compile {module}: {compiler.stderr.decode(errors='replace')[-2000:]}")
        code.seek(0)
        return code.read()
