"""The interface between the engine and whatever runs its tasks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

WORKER_ENVIRONMENT = {
    "POLARS_MAX_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:100,muzzy_decay_ms:0",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # a worker that grows is using its budget, and restarting it loses its cache
}

Ask = Callable[[Callable[[Any], Any], Any, float], dict[str, Any]]
"""Like `Cluster.on_each_machine`, but for only some of the machines."""


class WorkerLostError(Exception):
    """A task ended without an answer, so it may run again."""

    def __init__(self, how: str, *, maybe_for_memory: bool = False, had_started: bool = True) -> None:
        super().__init__(how)
        self.maybe_for_memory, self.had_started = maybe_for_memory, had_started


@dataclass(eq=False)
class ReservedWorker:
    """Stands for one process that runs only one stage's tasks, one at a time, until it is released."""

    gpus: float
    process: Any = None
    """The runner's own handle. It sets this at the first task, and again if the process has been lost."""


class Runner(ABC):
    slots: int
    """How many tasks can run at once."""

    is_one_machine = True
    """Whether one task may use all the cores and all the memory, and workers see this process's files."""

    runs_in_caller = False

    @abstractmethod
    def submit(
        self,
        function: Callable[[Any], Any],
        task: Any,
        *,
        isolated: bool,
        memory: int,
        reserved: ReservedWorker | None = None,
    ) -> Any:
        """Starts `function(task)`, in a process of its own if `isolated`, and returns a handle."""

    def max_workers(self, workers: int | None, gpus: float) -> int:
        """Returns how many workers a stage may reserve. One machine is taken to have the GPUs for one of them."""
        return workers or (1 if gpus else self.slots)

    def release(self, reserved: ReservedWorker) -> None:  # noqa: B027
        """Ends the reservation of a worker that has no task."""

    @abstractmethod
    def wait(self, handles: Collection[Any], timeout: float) -> list[Any]:
        """Returns the handles that have finished, as soon as there is one or the time is up."""

    @abstractmethod
    def result(self, handle: Any) -> Any:
        """Returns the function's value. Raises its exception, or `WorkerLostError`."""

    @abstractmethod
    def cancel(self, handles: Collection[Any]) -> None:
        """Stops these tasks, and returns once they can write no more."""

    def close(self) -> None:  # noqa: B027
        """Releases the runner's threads and busy workers."""


class Cluster(Runner):
    """Workers on several machines, which have neither this process's files nor, perhaps, its packages."""

    is_one_machine = False

    memory: int
    """The bytes that the workers have together."""

    @abstractmethod
    def on_each_machine(self, function: Callable[[Any], Any], argument: Any, timeout: float) -> dict[str, Any]:
        """Returns the function's value or exception by machine, without those that do not answer in time."""

    @abstractmethod
    def require(self, probe: Callable[[Ask], None]) -> None:
        """Runs the probe on the present machines, and on any that joins later before that runs its first task."""

    @abstractmethod
    def check_room(self, memory: int) -> None:
        """Raises unless some machine could run a task that needs this many bytes."""
