"""The distributed cache: what many tasks need is fetched once for each machine, and loaded once for each process."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

import psutil
import pyarrow as pa

from cascade_dagster.columns.frames import MIB
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.shuffle.blocks import Blocks

T = TypeVar("T")


_process = cache(psutil.Process)


def private_memory() -> int:
    """Returns this process's resident bytes, without mapped files where the system counts those apart."""
    memory = _process(os.getpid()).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def node_folder() -> str:
    """Returns a private folder on this machine's own disk."""
    folder = f"{tempfile.gettempdir()}/cascade-{os.getuid()}"
    filesystem.make_folder(folder, private=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise CascadeError(f"{folder} belongs to another user; remove it, or set TMPDIR")
    return folder


@dataclass
class _Entry:
    """A cached value, its size in bytes, and the operators that reserve that much for it."""

    value: Any
    size: float
    users: set[Hashable] = field(default_factory=set)


@dataclass
class RunState:
    """What one process keeps of one run. Tasks of several stages may use it at once, on threads."""

    run: str
    held: ExitStack = field(default_factory=ExitStack)
    stopped: bool = False
    memory_at_start: int = field(default_factory=private_memory)
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _entries: dict[object, _Entry] = field(default_factory=dict)
    _running: Counter[Hashable] = field(default_factory=Counter)

    def load(self, key: object, read: Callable[[], T], size: float = 0, user: Hashable = None) -> tuple[T, bool]:
        """Returns the cached value, and whether this call had to read it.

        One without a `size` is never evicted. One with a size is safe while a task with its `user` runs.
        """
        with self._lock:
            is_new = key not in self._entries
            if is_new:
                self._entries[key] = _Entry(read(), size)
            entry = self._entries[key]
            entry.users.add(user)
            return entry.value, is_new

    @property
    def folder(self) -> str:
        """The run's folder on this machine's own disk, which its workers there share."""

        def claim() -> str:
            return self.held.enter_context(leases.shared_folder(leases.path_for(node_folder(), self.run)))

        return self.load("folder", claim)[0]

    def fetch(self, blocks: Blocks) -> tuple[Blocks, int]:
        """Returns the blocks in files on this machine, and how many of those files this call had to copy."""
        paths, copied = list(blocks.paths), 0
        for number in set(blocks.index["file"].tolist()):
            paths[number] = copy = f"{self.folder}/cached-{os.path.basename(paths[number])}"
            with leases.locked(f"{copy}.lock"):
                if not os.path.exists(copy):
                    with (
                        filesystem.open_input(blocks.paths[number]) as source,
                        open(f"{copy}.part", "wb") as destination,
                    ):
                        shutil.copyfileobj(source, destination, 8 * MIB)
                    os.replace(f"{copy}.part", copy)
                    copied += 1
        return replace(blocks, paths=tuple(paths)), copied

    @contextmanager
    def running_task(self, users: Collection[Hashable], spare_bytes: float) -> Iterator[None]:
        """Keeps the entries of a task's operators while it runs, and first makes room for it.

        Nothing is evicted when it ends, since the next task, or the stage after a sample, would have to load it again.
        """
        with self._lock:
            self._running.update(users)
            self.evict_unreserved(spare_bytes)
        try:
            yield
        finally:
            with self._lock:
                self._running.subtract(users)

    def evict_unreserved(self, spare_bytes: float) -> None:
        """Of the entries that no running task has reserved memory for, keeps only the smallest `spare_bytes`."""
        with self._lock:
            for key, entry in sorted(self._entries.items(), key=lambda item: item[1].size):
                if entry.size and not any(self._running[user] for user in entry.users):
                    spare_bytes -= entry.size
                    if spare_bytes < 0:
                        del self._entries[key]


_runs: dict[str, RunState] = {}


def state_of(run: str, *, is_worker: bool = False) -> RunState:
    """Returns this process's state for the run. A worker serves one run at a time, so it forgets any earlier one."""
    if run not in _runs:
        if is_worker:
            for earlier in list(_runs):
                forget(earlier)
        _runs.setdefault(run, RunState(run))
    return _runs[run]


def forget(run: str) -> None:
    if state := _runs.pop(run, None):
        state.held.close()
        del state
        pa.default_memory_pool().release_unused()


def clear_machine(run: str) -> None:
    """Removes the finished run's copies and spills from this machine, whichever workers made them."""
    forget(run)
    filesystem.remove_tree(leases.path_for(node_folder(), run))
