"""What a user's function can reach while a task runs it: counters and key sets."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from operator import index
from typing import Any, Protocol

from cascade_dagster.errors import CascadeError


class RunningTask(Protocol):
    def count(self, name: str, amount: int) -> None: ...

    def has_key(self, key_set: str, value: Any) -> bool: ...


CURRENT_TASK: ContextVar[RunningTask | None] = ContextVar("current_task", default=None)


@dataclass(frozen=True)
class Counter:
    """A named total over all of an op's tasks."""

    name: str

    def add(self, n: int = 1) -> None:
        """Add to the total. Outside a run this does nothing, so that a function can be tested by itself."""
        if task := CURRENT_TASK.get():
            task.count(self.name, index(n))


def counter(name: str) -> Counter:
    """A counter for use inside a function. Totals are in the run's metrics and on the asset."""
    return Counter(name)


@dataclass(frozen=True)
class KeySet:
    """A set of keys that the engine's `key_sets` supply. Use it in `keep` and `exclude`, or as `value in key_set`."""

    name: str

    def __contains__(self, value: Any) -> bool:
        task = CURRENT_TASK.get()
        if task is None:
            raise CascadeError(f"the key set {self.name!r} has members only inside a function that a flow is running")
        return task.has_key(self.name, value)
