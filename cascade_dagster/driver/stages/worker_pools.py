"""Keeps the tasks of a Python stage with `workers=` or `gpus=` on a few workers of its own."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

from cascade_dagster.operators.python.buffers import Buffer
from cascade_dagster.operators.python.functions import Calling
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.runners.base import ReservedWorker, Runner

Work = TypeVar("Work")


def limited_stage(task: Operator) -> Calling | Buffer | None:
    """Each such stage has its own tasks, except in a preview. There the most demanding one decides."""
    stages = (operator for operator in task.tree() if isinstance(operator, Calling | Buffer))
    limited = (stage for stage in stages if stage.call_policy.has_own_workers)
    return max(limited, key=lambda stage: stage.call_policy.gpus, default=None)


class WorkerPool(Generic[Work]):
    """A worker stays reserved for as long as tasks are `waiting`, so that it loads its model once."""

    def __init__(self, runner: Runner, stage: Calling | Buffer) -> None:
        self.waiting = deque[Work]()
        self.idle: list[ReservedWorker] = []
        self._runner = runner
        self._stage = stage
        self._busy_count = 0

    @property
    def has_room(self) -> bool:
        policy = self._stage.call_policy
        with self._stage.tag.origin.blame():
            limit = self._runner.max_workers(policy.workers, policy.gpus)
        return bool(self.idle) or self._busy_count < limit

    def take(self) -> ReservedWorker:
        self._busy_count += 1
        return self.idle.pop() if self.idle else ReservedWorker(self._stage.call_policy.gpus)

    def give_back(self, worker: ReservedWorker) -> None:
        self._busy_count -= 1
        self.idle.append(worker)

    def release_unneeded(self) -> None:
        """On a cluster, other tasks may be waiting for an idle worker's core or GPU."""
        while len(self.idle) > len(self.waiting):
            self._runner.release(self.idle.pop())
