"""The worker's end of the distributed cache: what many tasks need is loaded once for each process."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psutil

T = TypeVar("T")


def private_memory() -> int:
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


@dataclass
class RunState:
    """What one process keeps of one run."""

    stopped: bool = False
    phase: int = -1
    memory_at_start: int = field(default_factory=private_memory)
    _lock: threading.RLock = field(default_factory=threading.RLock)
    _entries: dict[object, tuple[Any, float]] = field(default_factory=dict)

    def load(self, key: object, read: Callable[[], T], size: float = 0) -> tuple[T, bool]:
        """The value, and whether this call had to read it."""
        with self._lock:
            is_new = key not in self._entries
            if is_new:
                self._entries[key] = (read(), size)
            return self._entries[key][0], is_new

    def enter_phase(self, phase: int, room: float) -> None:
        """No operator of a new phase has reserved memory for an earlier one's entries, so only small ones stay."""
        with self._lock:
            if phase != self.phase:
                self.phase = phase
                for key, (_, size) in sorted(self._entries.items(), key=lambda entry: entry[1][1]):
                    if (room := room - size) < 0:
                        del self._entries[key]


_runs: dict[str, RunState] = {}


def state_of(run: str, *, is_worker: bool = False) -> RunState:
    """A worker serves one run at a time, so a new run ends its memory of the last."""
    if run not in _runs:
        if is_worker:
            _runs.clear()
        _runs.setdefault(run, RunState())
    return _runs[run]


def forget(run: str) -> None:
    _runs.pop(run, None)
