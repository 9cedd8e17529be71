"""Saves the reports of finished tasks, so that the run after a failure need not repeat them."""

from __future__ import annotations

import os
import threading
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.sinks import TaskWriter, Transaction
from cascade_dagster.incremental.digests import Digests
from cascade_dagster.logical.identity import describe
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.meters import Meter, TaskReport
from cascade_dagster.operators.tasks import Operator
from cascade_dagster.operators.write.writing import WriteOutput
from cascade_dagster.physical.query import Query
from cascade_dagster.physical.stages import Stage
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.store import manifests
from cascade_dagster.user_code.digests import digest

SUFFIX = f".tasks{manifests.SUFFIX}"

_MAX_UNSAVED_SECONDS = 0.5  # Of the tasks' work, which a killed driver would lose.
_MAX_TASKS_PER_CHECKPOINT = 256  # A map's report can take 200 kB, and a checkpoint is pickled in memory.
_PAUSE_SECONDS_ON_A_CLUSTER = 1  # Between two writes, so that the many tasks which finish meanwhile share one.


@dataclass(frozen=True)
class _SavedTask:
    """The report's meters are kept apart, by their tag's position and role, since tags differ from run to run."""

    report: TaskReport
    meters: Mapping[tuple[tuple[int, int], str], Meter]

    @property
    def blocks(self) -> list[Blocks]:
        return [self.report.blocks, *self.report.events, *(blocks for _, blocks in self.report.trapped)]


@dataclass(frozen=True)
class _QueuedTask:
    """For a task that wrote an output's files, `keep_files` makes them outlast the run and returns their records."""

    name: str
    task: _SavedTask
    keep_files: Callable[[], Sequence[object] | None] | None

    def with_files_kept(self) -> _SavedTask | None:
        if self.keep_files is None:
            return self.task
        with suppress(OSError, CascadeError):
            if (records := self.keep_files()) is not None:
                return replace(self.task, report=replace(self.task.report, records=list(records)))
        return None


@dataclass(frozen=True)
class _Checkpoint:
    written_ns: int
    lineage: str
    budget: Budget
    tasks: Mapping[str, _SavedTask]


class Checkpoints:
    """Of one op. A run that succeeds quickly writes none: tasks are saved once they amount to much, or on a failure.

    They are written on a thread, so that the scheduler never waits for the storage. `file_sizes` has the files that
    earlier runs left. A `lineage` is a run and those that resume it. Work that must be done in every run is restored
    only within one.
    """

    def __init__(
        self, folder: str, file_sizes: Mapping[str, int], digests: Digests, budget: Budget, *, resumes: bool
    ) -> None:
        earlier_paths = [path for path in file_sizes if path.endswith(SUFFIX)]
        earlier: list[_Checkpoint] = list(filter(None, filesystem.in_parallel(manifests.read, earlier_paths)))
        latest = max(earlier, key=lambda checkpoint: checkpoint.written_ns) if earlier and resumes else None
        self.folder = folder
        self.transactions: list[Transaction] = []
        """Those that the op has begun. They keep and restore the files that its tasks write."""
        self._digests = digests
        self._node_digests: dict[Query, Mapping[Node, str]] = {}
        self.lineage = latest.lineage if latest else uuid.uuid4().hex
        self.budget_for_plans = latest.budget if latest and budget.covers(latest.budget) else budget
        """That of the failed run if this one has as much, since another would cut the input into other tasks."""
        self.earlier_tasks = defaultdict[str, list[_SavedTask]](list)
        for checkpoint in earlier:
            for name, task in checkpoint.tasks.items():
                self.earlier_tasks[name].append(task)
        self.restored_blocks: list[Blocks] = []
        self._file_sizes = file_sizes
        self._queue = deque[_QueuedTask]()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="cascade-checkpoints")
        self._writes: list[Future[None]] = []
        self._is_awaited = threading.Event()
        self._pause_seconds = 0 if budget.is_one_machine else _PAUSE_SECONDS_ON_A_CLUSTER
        self._unsaved: list[tuple[StageCheckpoints, int, TaskReport]] = []
        self._unsaved_seconds = 0.0
        if earlier and not latest:  # From now on this is the run to resume, even if it finishes no task.
            self._write(f"{os.path.dirname(folder)}/latest", {})

    def stage_digest(self, query: Query, stage: Stage) -> str:
        """Covers the logic and the sources of the node for which the stage was planned."""
        if query not in self._node_digests:
            self._node_digests[query] = self._digests.with_rows(query.roots)
        return digest(self.lineage if query.is_volatile else "", self._node_digests[query][stage.node], stage.id)

    def transaction_of(self, writer: TaskWriter) -> Transaction:
        return next(transaction for transaction in self.transactions if transaction.task_writer is writer)

    def add(self, stage: StageCheckpoints, number: int, report: TaskReport) -> None:
        self._unsaved.append((stage, number, report))
        self._unsaved_seconds += report.seconds
        if self._unsaved_seconds > _MAX_UNSAVED_SECONDS or _calls_python(stage.tasks[number]):
            self._queue_unsaved()

    def flush(self) -> None:
        """Saves every task that has finished, and returns once that is done."""
        self._queue_unsaved()
        self.wait_for_writes()

    def wait_for_writes(self) -> None:
        self._is_awaited.set()
        writes, self._writes = self._writes, []
        for write in writes:
            write.result()
        self._is_awaited.clear()

    def has_files_of(self, saved: _SavedTask) -> bool:
        """Only their sizes are compared. Whoever reads a block checks its checksum, and damage runs the op again."""
        ends = (end for blocks in saved.blocks for end in blocks.file_ends().items())
        return all(self._file_sizes.get(path, -1) >= end for path, end in ends)

    def _queue_unsaved(self) -> None:
        unsaved, self._unsaved, self._unsaved_seconds = self._unsaved, [], 0
        for stage, number, report in unsaved:
            with suppress(OSError, CascadeError):
                if queued := stage.queued(number, report):
                    self._queue.append(queued)
        if self._queue:
            self._writes.append(self._writer.submit(self._write_queued))

    def _write_queued(self) -> None:
        """A failure here costs only time, and only if the run fails too."""
        while self._queue:
            batch = [self._queue.popleft() for _ in range(min(len(self._queue), _MAX_TASKS_PER_CHECKPOINT))]
            kept = filesystem.in_parallel(_QueuedTask.with_files_kept, batch)
            if tasks := {queued.name: task for queued, task in zip(batch, kept, strict=True) if task}:
                self._write(f"{self.folder}/{uuid.uuid4().hex[:12]}", tasks)
            if len(batch) < _MAX_TASKS_PER_CHECKPOINT:
                self._is_awaited.wait(self._pause_seconds)

    def _write(self, path: str, tasks: Mapping[str, _SavedTask]) -> None:
        checkpoint = _Checkpoint(time.time_ns(), self.lineage, self.budget_for_plans, tasks)
        seconds = sum(task.report.seconds for task in tasks.values())
        with suppress(OSError, CascadeError):
            manifests.write(path + SUFFIX, checkpoint, seconds)


@dataclass
class StageCheckpoints:
    checkpoints: Checkpoints
    query: Query
    stage: Stage
    tasks: Sequence[Operator]
    _names: dict[int, str] = field(default_factory=dict)

    def name(self, number: int) -> str:
        """A digest of all that decides a task's rows: its stage, every field of its operators, and its input."""
        if number not in self._names:
            stage = self.checkpoints.stage_digest(self.query, self.stage)
            operators = [
                (type(operator).__name__, operator.deciding_values()) for operator in self.tasks[number].tree()
            ]
            self._names[number] = digest(stage, f"{number} of {len(self.tasks)}", describe(operators, is_exact=True))
        return self._names[number]

    def add(self, number: int, report: TaskReport) -> None:
        self.checkpoints.add(self, number, report)

    def queued(self, number: int, report: TaskReport) -> _QueuedTask | None:
        """Returns the task in the form in which it is saved, or None if it must run again in any case."""
        task = self.tasks[number]
        python_meters = (report.meters.get(operator.tag) for operator in task.tree() if operator.calls_python)
        if not self.query.is_volatile and any(meter and meter.failed_rows for meter in python_meters):
            return None  # Its failed calls must be tried again. The others are remembered, and cost nothing twice.
        keep_files = None
        if isinstance(task, WriteOutput) and task.writer:
            transaction, folder = self.checkpoints.transaction_of(task.writer), self.checkpoints.folder
            keep_files = partial(transaction.checkpoint, report.records, folder, may_copy=_calls_python(task))
        meters = {(tag.position, tag.role): replace(meter, seconds=0) for tag, meter in report.meters.items()}
        # Two threads that use one handle of a frame can deadlock between its lock and the GIL.
        heavy = {key: value.clone() for key, value in report.heavy.items()}
        bare_report = replace(report, meters=defaultdict(Meter), heavy_rows=Counter(), heavy=heavy)
        return _QueuedTask(self.name(number), _SavedTask(bare_report, meters), keep_files)

    def restore(self) -> dict[int, TaskReport]:
        """Returns the reports of the tasks that an earlier run finished, by number."""
        earlier_tasks = self.checkpoints.earlier_tasks
        if not earlier_tasks:  # This spares naming the tasks.
            return {}
        numbers = [number for number in range(len(self.tasks)) if self.name(number) in earlier_tasks]
        reports = filesystem.in_parallel(self._first_restored, numbers)
        return {number: report for number, report in zip(numbers, reports, strict=True) if report}

    def _first_restored(self, number: int) -> TaskReport | None:
        for saved in self.checkpoints.earlier_tasks[self.name(number)]:
            if report := self._restored(saved, self.tasks[number]):
                self.checkpoints.restored_blocks.extend(saved.blocks)
                return report
        return None

    def _restored(self, saved: _SavedTask, task: Operator) -> TaskReport | None:
        """Returns None if any of the task's files has gone."""
        report = saved.report
        if not self.checkpoints.has_files_of(saved):
            return None
        records: Sequence[object] | None = report.records
        if isinstance(task, WriteOutput) and task.writer:
            records = self.checkpoints.transaction_of(task.writer).reuse_files(report.records)
        if records is None:
            return None
        tags = {operator.tag.position: operator.tag for operator in task.tree()}
        meters = {tags[position].but(role): replace(meter) for (position, role), meter in saved.meters.items()}
        return replace(
            report,
            meters=defaultdict(Meter, meters),
            records=list(records),
            memory_growth={},
            key_set_loads=0,
            cache_fetches=0,
        )


def _calls_python(task: Operator) -> bool:
    return any(operator.calls_python for operator in task.tree())
