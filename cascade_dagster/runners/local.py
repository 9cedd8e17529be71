"""One machine: expressions run on threads, which Polars frees of the GIL, and Python code in reused processes."""

from __future__ import annotations

import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from cascade_dagster.runners.base import WORKER_ENVIRONMENT, ReservedWorker, Runner, WorkerLostError
from cascade_dagster.user_code.modules import user_modules
from cascade_dagster.user_code.shipping import loading

_MAX_IDLE_SECONDS = 300


@dataclass
class _Worker:
    """Each process has an executor of its own, because in a shared one a death fails the others' tasks too."""

    executor: Any
    driver: int
    """The id of the process that started it."""
    imported: dict[str, tuple[str, int]]
    """The file and modification time of each of the user's modules that it may have imported."""
    reserved: ReservedWorker | None = None

    def kill(self) -> None:
        self.executor.shutdown(kill_workers=True)
        if self.reserved:
            self.reserved.process = None


_idle: list[_Worker] = []
_idle_lock = threading.Lock()


@cache
def _stop_idle_at_exit(driver: int) -> None:
    """A process that multiprocessing started, such as a Dagster step, waits for its children before any atexit hook."""

    def stop() -> None:
        for worker in _idle:
            if worker.driver == driver:
                worker.executor.shutdown(kill_workers=True)

    multiprocessing.util.Finalize(None, stop, exitpriority=100)


def _end_with(driver: int) -> None:
    """Makes a new worker exit once its driver has died."""

    def watch() -> None:
        while os.getppid() == driver:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C stops
    threading.Thread(target=watch, daemon=True).start()


def _call_as_driver(
    driver_context: tuple[str, list[str], dict[str, str]], function: Callable[[Any], Any], task: Any
) -> Any:
    """A reused worker follows the driver's folder, import path and environment."""
    folder, sys.path[:], environment = driver_context
    os.chdir(folder)
    if os.environ != environment:
        os.environ.clear()
        os.environ.update(environment)
    return function(task)


def _user_code_versions() -> dict[str, tuple[str, int]]:
    versions = {}
    for name, module in user_modules().items():
        with suppress(OSError):
            versions[name] = (str(module.__file__), os.stat(str(module.__file__)).st_mtime_ns)
    return versions


class LocalRunner(Runner):
    def __init__(self, slots: int) -> None:
        loading.forget_edited_imports()
        self.slots = slots
        self._threads = futures.ThreadPoolExecutor(slots, thread_name_prefix="cascade")
        self._busy: dict[futures.Future[Any], _Worker] = {}
        self._code: dict[str, tuple[str, int]] | None = None

    def _take_worker(self) -> _Worker:
        from loky import ProcessPoolExecutor

        code = self._code = self._code or _user_code_versions()
        with _idle_lock:
            while _idle:
                worker = _idle.pop()
                if worker.driver != os.getpid():  # inherited through a fork
                    continue
                if all(code.get(name, version) == version for name, version in worker.imported.items()):
                    worker.imported |= code
                    return worker
                worker.executor.shutdown()  # it may have imported code that has since been edited
        _stop_idle_at_exit(os.getpid())
        options = {"timeout": _MAX_IDLE_SECONDS, "env": WORKER_ENVIRONMENT, "initializer": _end_with}
        return _Worker(ProcessPoolExecutor(1, initargs=(os.getpid(),), **options), os.getpid(), dict(code))

    def submit(
        self,
        function: Callable[[Any], Any],
        task: Any,
        *,
        isolated: bool,
        memory: int,
        reserved: ReservedWorker | None = None,
    ) -> Any:
        if not isolated:
            return self._threads.submit(function, task)
        driver_context = (os.getcwd(), sys.path, {**os.environ, **WORKER_ENVIRONMENT})
        while True:
            worker = reserved.process if reserved and reserved.process else self._take_worker()
            if reserved:
                reserved.process, worker.reserved = worker, reserved
            with suppress(futures.BrokenExecutor):  # it died while idle
                future = worker.executor.submit(_call_as_driver, driver_context, function, task)
                self._busy[future] = worker
                return future
            worker.kill()

    def release(self, reserved: ReservedWorker) -> None:
        worker = reserved.process
        if worker and reserved.gpus:  # Only the end of its process is sure to free the GPU's memory.
            worker.kill()
        elif worker:
            worker.reserved = None
            with _idle_lock:
                _idle.append(worker)

    def wait(self, handles: Collection[Any], timeout: float) -> list[Any]:
        return list(futures.wait(handles, timeout, futures.FIRST_COMPLETED).done)

    def result(self, handle: Any) -> Any:
        worker, error = self._busy.pop(handle, None), handle.exception()
        if worker and isinstance(error, futures.BrokenExecutor):
            worker.kill()
            codes = str(error).partition("exit codes of the workers are {")[2].partition("}")[0]
            raise WorkerLostError(f"its worker died ({codes or error})", maybe_for_memory="SIGKILL" in codes)
        if worker and not worker.reserved:
            with _idle_lock:
                _idle.append(worker)
        return handle.result()

    def cancel(self, handles: Collection[Any]) -> None:
        """A thread cannot be killed: it ends at its next batch, once the engine has marked the run as stopped."""
        on_threads = [handle for handle in handles if handle not in self._busy]
        for handle in handles:
            if worker := self._busy.pop(handle, None):
                worker.kill()
        futures.wait(on_threads)

    def close(self) -> None:
        self.cancel(list(self._busy))
        self._threads.shutdown()


class InlineRunner(LocalRunner):
    """`workers=0`: every task runs in the caller's thread, for debuggers and mocks."""

    runs_in_caller = True

    def __init__(self) -> None:
        super().__init__(1)

    def submit(
        self,
        function: Callable[[Any], Any],
        task: Any,
        *,
        isolated: bool,
        memory: int,
        reserved: ReservedWorker | None = None,
    ) -> Any:
        future = futures.Future[Any]()
        with loading.importing_from_text():
            future.set_result(function(task))
        return future
