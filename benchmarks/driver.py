"""The driver's cost for a shuffle of 10 TB on a simulated cluster: whole, failing after the maps, and resumed.

The engine is the real one, from planning to the commit. The tasks are not run: each takes some seconds, and returns
the report that it would have. The storage is a folder in which the driver's reads and writes wait as they do on S3.
"""

from __future__ import annotations

import heapq
import pickle
import random
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import polars as pl
import psutil

import cascade_dagster as cd
from cascade_dagster.columns.frames import Size
from cascade_dagster.common.errors import Origin
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.sinks import Summary
from cascade_dagster.connectors.sources import ReadContext, Snapshot, Source
from cascade_dagster.logical.nodes import ExternalSource
from cascade_dagster.operators.meters import TaskReport
from cascade_dagster.operators.scan.reading import first_read
from cascade_dagster.operators.tasks import Assignment, Operator
from cascade_dagster.operators.write.writing import WriteOutput, WriteShuffle
from cascade_dagster.runners.base import Ask, Cluster, ReservedWorker
from cascade_dagster.shuffle.blocks import INDEX, Blocks

_TASK_ROWS = 195_000_000
_ROW_BYTES = 16
_MEMORY_PER_SLOT = 4 * 10**9
_STORAGE_OPERATIONS = (
    "read_bytes",
    "write_bytes",
    "read_range",
    "read_ranges",
    "stat",
    "stat_file",
    "duplicate",
    "remove",
)


@dataclass(frozen=True)
class _Split:
    name: str
    size = Size(_TASK_ROWS, _TASK_ROWS * _ROW_BYTES)
    first_row = bucket = None
    tokens = frozenset[int]()
    can_scan = False

    @property
    def identity(self) -> str:
        return self.name

    file_identity = identity


@dataclass(frozen=True, eq=False, kw_only=True)
class _Snapshot(Snapshot):
    count: int

    @property
    def files(self) -> dict[str, int]:
        return {f"part-{number}": _TASK_ROWS * _ROW_BYTES for number in range(self.count)}

    def splits(self, *_: Any, **__: Any) -> tuple[Sequence[Any], int]:
        return list(map(_Split, self.files)), 0


@dataclass(frozen=True)
class _Source(Source):
    count: int
    paths = ("simulated",)

    def snapshot(self, reader: ReadContext) -> Snapshot:
        schema: dict[str, pl.DataType] = {"k": pl.Int64(), "v": pl.Int64()}
        return _Snapshot(schema=schema, name="simulated", unreadable={}, partly_absent={}, count=self.count)


@dataclass(frozen=True)
class Scenario:
    """By default, that of the calculation in docs/clusters.md. `latency` is the seconds that a request waits."""

    slots: int = 1600
    maps: int = 3200
    partitions: int = 3200
    task_seconds: float = 10
    latency: float = 0.02
    fails_after_maps: bool = False


class _SimulatedError(Exception):
    pass


@dataclass
class DriverCost:
    tasks: int = 0
    most_at_once: int = 0
    heartbeat_writers: int = 0
    """The most tasks that were writing heartbeats at one time."""
    requests: Counter[str] = field(default_factory=Counter)
    blocking_requests: int = 0
    """Those made on the thread that starts the tasks."""
    processor_seconds: float = 0
    peak_bytes: int = 0


@dataclass(eq=False)
class _Handle:
    due: float
    assignment: Assignment
    pickled: bytes

    def __lt__(self, other: _Handle) -> bool:
        return self.due < other.due


class _SimulatedCluster(Cluster):
    """The time that it spends on making up reports is taken off the driver's."""

    def __init__(self, scenario: Scenario, cost: DriverCost) -> None:
        self.slots, self.memory = scenario.slots, 2 * scenario.slots * _MEMORY_PER_SLOT
        self._scenario, self._cost = scenario, cost
        self._running: list[_Handle] = []
        self._heartbeat_writers = 0
        self._random = random.Random(0)
        self._process = psutil.Process()

    def submit(
        self,
        function: Callable[[Any], Any],
        task: Any,
        *,
        isolated: bool,
        memory: int,
        reserved: ReservedWorker | None = None,
    ) -> _Handle:
        seconds = self._scenario.task_seconds * self._random.uniform(0.5, 1.5)
        handle = _Handle(time.monotonic() + seconds, *task)
        heapq.heappush(self._running, handle)
        self._heartbeat_writers += bool(handle.assignment.heartbeat_path)
        self._cost.heartbeat_writers = max(self._cost.heartbeat_writers, self._heartbeat_writers)
        self._cost.most_at_once = max(self._cost.most_at_once, len(self._running))
        return handle

    def wait(self, handles: Collection[Any], timeout: float) -> list[Any]:
        time.sleep(max(0, min(timeout, self._running[0].due - time.monotonic())) if self._running else 0)
        finished = []
        while self._running and self._running[0].due <= time.monotonic():
            finished.append(heapq.heappop(self._running))
        return finished

    def result(self, handle: _Handle) -> TaskReport:
        self._cost.tasks += 1
        self._heartbeat_writers -= bool(handle.assignment.heartbeat_path)
        if self._scenario.fails_after_maps and self._cost.tasks > self._scenario.maps:
            raise _SimulatedError
        started = time.thread_time()
        report = self._report(handle.assignment, pickle.loads(handle.pickled))
        handle.pickled = b""
        self._cost.peak_bytes = max(self._cost.peak_bytes, self._process.memory_info().rss)
        self._cost.processor_seconds -= time.thread_time() - started
        return report

    def _report(self, assignment: Assignment, task: Operator) -> TaskReport:
        report, read = TaskReport(seconds=self._scenario.task_seconds), first_read(task)
        rows = int(read.size.rows)
        for operator in task.tree():
            report.meters[operator.tag].rows_in = report.meters[operator.tag].rows_out = rows
        if read.shuffle:
            report.shuffle_rows_read[read.shuffle] = rows
        if isinstance(task, WriteShuffle):
            report.blocks = _map_output(assignment, rows, self._scenario.partitions)
        elif isinstance(task, WriteOutput) and task.writer and assignment.number == 0:
            # Committing many files is the sink's cost, and so only one task writes a file.
            report.records = list(task.writer.write([pl.DataFrame(schema=task.schema)], lambda _: Summary({}, None)))
        return report

    def cancel(self, handles: Collection[Any]) -> None:
        self._running.clear()

    def on_each_machine(self, function: Callable[[Any], Any], argument: Any, timeout: float) -> dict[str, Any]:
        return {}

    def require(self, probe: Callable[[Ask], None]) -> None:
        pass

    def check_room(self, memory: int) -> None:
        pass


def _map_output(assignment: Assignment, rows: int, partitions: int) -> Blocks:
    """In the file, one byte stands for each block. A driver that read it would find it damaged."""
    index = np.zeros(partitions, INDEX)
    index["partition"] = index["offset"] = np.arange(partitions)
    index["length"] = 1
    index["rows"] = np.diff(np.linspace(0, rows, partitions + 1).astype(int))
    index["bytes"] = index["rows"] * _ROW_BYTES
    path = f"{assignment.run.results}/{assignment.stage}-{assignment.number}-{uuid.uuid4().hex[:12]}.arrows"
    Path(path).write_bytes(bytes(partitions))
    return Blocks((path,), index)


@contextmanager
def _as_slow_as_a_store(cost: DriverCost, latency: float) -> Iterator[None]:
    driver_thread, counting = threading.current_thread(), threading.Lock()

    def delayed(name: str, operation: Callable[..., Any]) -> Callable[..., Any]:
        def request(*arguments: Any, **options: Any) -> Any:
            with counting:
                cost.requests[name] += 1
                cost.blocking_requests += threading.current_thread() is driver_thread
            time.sleep(latency)
            return operation(*arguments, **options)

        return request

    with ExitStack() as patches:
        for name in _STORAGE_OPERATIONS:
            patches.enter_context(mock.patch.object(filesystem, name, delayed(name, getattr(filesystem, name))))
        yield


def simulate(storage: Path, scenario: Scenario) -> DriverCost:
    """Runs the shuffle, or what a failed run in this storage left of it."""
    rows = cd.Pipe(ExternalSource(origin=Origin.here("read"), source=_Source(scenario.maps), deps=(), trap=None))
    flow = cd.Flow("shuffle", {"out": rows.group_by("k").aggregate(middle=cd.median("v"))})
    cost = DriverCost(processor_seconds=-time.process_time())
    with (
        mock.patch("cascade_dagster.driver.ops.executor._new_runner", return_value=_SimulatedCluster(scenario, cost)),
        _as_slow_as_a_store(cost, scenario.latency),
        suppress(_SimulatedError),
    ):
        cd.Engine(storage, partitions=scenario.partitions).run(flow, resume=True)
    cost.processor_seconds += time.process_time()
    return cost


def measure_driver() -> Iterator[Sequence[object]]:
    yield ["run", "tasks", "at once", "processor seconds", "requests", "on the scheduler's thread", "MB above idle"]
    idle_bytes = psutil.Process().memory_info().rss
    runs = (
        ("whole", "first", Scenario()),
        ("failing after the maps", "second", Scenario(fails_after_maps=True)),
        ("resuming", "second", Scenario()),
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, storage, scenario in runs:
            cost = simulate(Path(folder, storage), scenario)
            seconds, megabytes = f"{cost.processor_seconds:.1f}", round((cost.peak_bytes - idle_bytes) / 1e6)
            requests = cost.requests.total(), cost.blocking_requests
            yield [name, cost.tasks, cost.most_at_once, seconds, *requests, megabytes]
