"""Hands the tasks of all ready stages to the runner, as many at once as the budget allows, and retries lost ones."""

from __future__ import annotations

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from cascade_dagster.columns.frames import Size
from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.driver.stages.worker_pools import WorkerPool, limited_stage
from cascade_dagster.logical.descriptions import the
from cascade_dagster.operators import cache
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.heartbeats import last_progress
from cascade_dagster.operators.meters import TaskReport
from cascade_dagster.operators.scan.reading import Read
from cascade_dagster.operators.tasks import Assignment, Operator, RunContext, run_task
from cascade_dagster.reporting.progress import Progress, Status
from cascade_dagster.runners import code
from cascade_dagster.runners.base import ReservedWorker, Runner, WorkerLostError

_MAX_ATTEMPTS = 4
_POLL_SECONDS = 0.25
_MAX_WATCHED_TASKS = 16  # Of one stage at once. Their heartbeats stand for those of all its running tasks.
_MEMORY_PER_INPUT_BYTE = 8  # No operator reserves more than this for the rows that it holds.


@dataclass(eq=False)
class TaskSet:
    """The tasks of one stage. `reports` has those that have finished, by number, and may start with restored ones."""

    name: Callable[[], str]
    origin: Origin
    tasks: Sequence[Operator]
    reports: dict[int, TaskReport] = field(default_factory=dict)
    on_finished_task: Callable[[int, TaskReport], None] = lambda number, report: None
    attempts: dict[int, int] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    @property
    def is_finished(self) -> bool:
        return len(self.reports) == len(self.tasks)

    @cached_property
    def input_sizes(self) -> list[Size]:
        return list(map(_input_size, self.tasks))

    def operators(self) -> Iterator[Operator]:
        for task in self.tasks:
            yield from task.tree()

    @cached_property
    def calls_python(self) -> bool:
        return any(operator.calls_python for operator in self.operators())


def _input_size(task: Operator) -> Size:
    return sum((operator.size for operator in task.tree() if isinstance(operator, Read)), Size())


@dataclass
class _Attempt:
    """One try at a task. It plans with the memory of one among `peers`, and keeps `spare` times that from others."""

    task_set: TaskSet
    set_number: int
    number: int
    count: int = 1
    peers: int = 1
    spare: int = 1
    heartbeat_path: str | None = None
    pool: WorkerPool[_Attempt] | None = None
    reserved: ReservedWorker | None = None

    @property
    def task(self) -> Operator:
        return self.task_set.tasks[self.number]

    @property
    def share(self) -> Fraction:
        return min(Fraction(self.spare, self.peers), Fraction(1))


class Scheduler:
    """Tasks start in the order in which their sets were added, but those with workers of their own go first."""

    def __init__(
        self, context: RunContext, budget: Budget, runner: Runner, log: logging.Logger, progress: Progress
    ) -> None:
        self._context = context
        self._budget = budget
        self._runner = runner
        self._log = log
        self._progress = progress
        self._set_count = 0
        self._sets: dict[TaskSet, None] = {}
        self._finished: list[TaskSet] = []
        self._waiting = deque[_Attempt]()
        self._pools: dict[str, WorkerPool[_Attempt]] = {}
        self._running: dict[Any, _Attempt] = {}
        # These totals of the running tasks spare each turn of the loop a pass over thousands of them.
        self._share_taken = Fraction()
        self._watched_counts = Counter[TaskSet]()
        # Another machine can unpickle a task only once it has received the code.
        self._packer = None if runner.is_one_machine else code.Packer(workers_see_files=False)

    def add(self, task_set: TaskSet) -> None:
        self._set_count += 1
        if task_set.is_finished:
            self._finished.append(task_set)
            return
        self._sets[task_set] = None
        # The largest go first, so that no long task starts last. Tasks of about one size keep their order.
        numbers = [number for number in range(len(task_set.tasks)) if number not in task_set.reports]
        numbers.sort(key=lambda number: -int(task_set.input_sizes[number].bytes).bit_length())
        for number in numbers:
            attempt = _Attempt(task_set, self._set_count, number)
            if stage := limited_stage(attempt.task):
                attempt.pool = self._pools.setdefault(stage.function, WorkerPool(self._runner, stage))
            self._queue_of(attempt).append(attempt)

    def _queue_of(self, attempt: _Attempt) -> deque[_Attempt]:
        return attempt.pool.waiting if attempt.pool else self._waiting

    def _release_unneeded_workers(self) -> None:
        for pool in self._pools.values():
            pool.release_unneeded()

    def wait(self) -> list[TaskSet]:
        """Runs tasks until some set has finished, and returns the sets that have."""
        while not self._finished:
            assert self._sets, "no task is left to wait for"
            self._start_tasks()
            self._progress(self._status)
            for handle in self._runner.wait(list(self._running), _POLL_SECONDS):
                attempt = self._note_ended(handle)
                with attempt.task_set.origin.blame():
                    try:
                        self._finish(attempt, self._runner.result(handle))
                    except WorkerLostError as lost:
                        if attempt.reserved:
                            self._runner.release(attempt.reserved)
                        self._queue_of(attempt).appendleft(self._retried(attempt, lost))
            self._release_unneeded_workers()
        finished, self._finished = self._finished, []
        return finished

    def cancel(self) -> list[TaskSet]:
        """Stops every task, after recording those that have just finished. Returns the sets that had not ended."""
        state = cache.state_of(self._context.id)
        state.stopped = True
        unfinished = list(self._sets)
        for handle in self._runner.wait(list(self._running), 0) if self._running else ():
            attempt = self._note_ended(handle)
            with suppress(BaseException):
                self._finish(attempt, self._runner.result(handle))
        self._runner.cancel(list(self._running))
        state.stopped = False
        for handle in list(self._running):
            self._note_ended(handle)
        self._waiting.clear()
        for pool in self._pools.values():
            pool.waiting.clear()
        self._release_unneeded_workers()
        self._sets.clear()
        self._finished.clear()
        return unfinished

    def _start_tasks(self) -> None:
        while queue := self._next_queue():
            attempt = queue[0]
            task_set = attempt.task_set
            attempt.peers = self._peers(attempt)
            if self._share_taken + attempt.share > 1:
                return
            queue.popleft()
            with task_set.origin.blame():
                self._start(attempt)

    def _next_queue(self) -> deque[_Attempt]:
        """An idle reserved worker is served first, since tasks that have started may be waiting for it to finish."""
        pools = [pool for pool in self._pools.values() if pool.waiting and pool.has_room]
        return max(pools, key=lambda pool: len(pool.idle)).waiting if pools else self._waiting

    def _start(self, attempt: _Attempt) -> None:
        task_set = attempt.task_set
        is_watched = self._watched_counts[task_set] < _MAX_WATCHED_TASKS
        attempt.heartbeat_path = (
            self._context.heartbeat_path(attempt.set_number, attempt.number) if is_watched else None
        )
        attempt.reserved = attempt.pool.take() if attempt.pool else None
        self._running[self._submit(attempt)] = attempt
        self._share_taken += attempt.share
        if is_watched:
            self._watched_counts[task_set] += 1

    def _note_ended(self, handle: Any) -> _Attempt:
        attempt = self._running.pop(handle)
        if attempt.pool and attempt.reserved:
            attempt.pool.give_back(attempt.reserved)
        self._share_taken -= attempt.share
        if attempt.heartbeat_path:
            self._watched_counts -= Counter([attempt.task_set])  # Unlike a decrement, this drops a count of zero.
        return attempt

    def _peers(self, attempt: _Attempt) -> int:
        """Returns among how many tasks the memory is divided for this one.

        The planner lets a stage of few tasks count on all the memory. Such a task makes do with less only if other
        stages have work for the slots, and its input is so small that the rest would lie idle.
        """
        budget, task_set = self._budget, attempt.task_set
        planned = min(len(task_set.tasks), budget.slots) if budget.is_one_machine else budget.slots
        if planned == budget.slots or len(self._sets) == 1:
            return planned
        reservations = attempt.task.reservations(budget)
        needed = _MEMORY_PER_INPUT_BYTE * task_set.input_sizes[attempt.number].working + budget.streaming.fixed
        needed += sum(reservation.cost(reservation.expected) for reservation in reservations)
        contenders = len(self._waiting) + len(self._running) + sum(len(pool.waiting) for pool in self._pools.values())
        return max(planned, min(budget.slots, contenders, int(budget.usable // needed)))

    def _submit(self, attempt: _Attempt) -> Any:
        budget, task = self._budget, attempt.task
        memory = int(budget.usable * attempt.share)
        assignment = Assignment(
            run=self._context,
            stage=attempt.set_number,
            number=attempt.number,
            memory_limit=budget.memory_limit(task.reservations(budget), attempt.peers),
            heartbeat_path=attempt.heartbeat_path,
        )
        work = (assignment, self._packer.dumps(task)[0] if self._packer else task)
        isolated = any(operator.calls_python for operator in task.tree())
        if isolated:  # Python's workers get the whole budget, so this process must drop finished stages' build sides.
            cache.state_of(self._context.id).evict_unreserved(budget.batch_bytes)
        return self._runner.submit(run_task, work, isolated=isolated, memory=memory, reserved=attempt.reserved)

    def _finish(self, attempt: _Attempt, report: TaskReport) -> None:
        task_set = attempt.task_set
        task_set.reports[attempt.number] = report
        task_set.attempts[attempt.number] = attempt.count
        task_set.on_finished_task(attempt.number, report)
        if task_set.is_finished:
            del self._sets[task_set]
            self._finished.append(task_set)

    def _retried(self, attempt: _Attempt, lost: WorkerLostError) -> _Attempt:
        if not lost.had_started:
            return attempt
        task = attempt.task
        origin = next((operator for operator in task.tree() if operator.calls_python), task).tag.origin
        if attempt.count == _MAX_ATTEMPTS:
            hint = "; it may have run out of memory" if lost.maybe_for_memory else ""
            raise origin.error(f"task {attempt.number} was lost {_MAX_ATTEMPTS} times; the last time, {lost}{hint}")
        needs_room = lost.maybe_for_memory and attempt.share < 1
        beside = ", with less beside it" if needs_room else ""
        self._log.warning(f"{origin}: task {attempt.number} runs again{beside}: {lost}")
        attempt.count += 1
        attempt.spare *= 2 if needs_room else 1
        return attempt

    def _status(self) -> Status:
        """Returns the progress of the oldest stage that is still running."""
        task_set = next(iter(self._sets))
        sizes = [size.rows for size in task_set.input_sizes]
        rows = sum(sizes[number] for number in task_set.reports)
        seconds = defaultdict[str, float](float)
        for report in task_set.reports.values():
            for tag, meter in report.meters.items():
                seconds[the(tag.origin)] += meter.seconds
        running = [attempt for attempt in self._running.values() if attempt.task_set is task_set]
        watched = {attempt.heartbeat_path: sizes[attempt.number] for attempt in running if attempt.heartbeat_path}
        for size, progress in zip(watched.values(), filesystem.in_parallel(last_progress, watched), strict=True):
            tasks_represented = len(running) / len(watched)
            rows += min(progress.rows, size) * tasks_represented
            for stage, stage_seconds in progress.seconds.items():
                seconds[stage] += stage_seconds * tasks_represented
        slowest = max(seconds, key=seconds.__getitem__, default=None)
        return Status(task_set.name(), min(rows, sum(sizes)), sum(sizes), time.monotonic() - task_set.started, slowest)
