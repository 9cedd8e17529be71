"""A task: a tree of operators over some splits or a partition, and what those operators can use while they run."""

from __future__ import annotations

import copy
import os
import pickle
import socket
import time
import uuid
from abc import abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache as cache_result
from typing import Any, ClassVar, Protocol, TypeVar, cast

import polars as pl
import pyarrow as pa

from cascade_dagster.columns.frames import Batches, Schema, Size, slices
from cascade_dagster.columns.keys import hash_keys
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import archives, filesystem
from cascade_dagster.logical.nodes import Trap, node
from cascade_dagster.logical.nodes.base import Decorated
from cascade_dagster.operators import cache
from cascade_dagster.operators.budget import Budget, Reservation
from cascade_dagster.operators.heartbeats import Heartbeat
from cascade_dagster.operators.meters import Meter, Tag, TaskReport
from cascade_dagster.pipes.running import running
from cascade_dagster.runners import code
from cascade_dagster.shuffle.blocks import Blocks, BlockWriter
from cascade_dagster.store.calls import CallTable
from cascade_dagster.store.key_sets import PublishedKeySet
from cascade_dagster.user_code.digests import DECIDES_NO_ROWS, deciding_fields

T = TypeVar("T")

_MAX_UNTRIMMED_BATCHES = 48  # Past this growth, about three quarters of a small budget, freed pages are given back.
_MAX_BATCHES_KEPT_FOR_NEXT_TASK = 24  # Below this growth, it gets the freed pages without faulting them in again.
_MEMORY_SAMPLE_SECONDS = 0.05


class StoppedError(BaseException):
    """The run has failed or been cancelled elsewhere."""


class Part(Protocol):
    """Rows that can be read any number of times."""

    @property
    def size(self) -> Size: ...

    @property
    def identity(self) -> object:
        """Stands for the rows in a task's digest."""

    def read(self, batch_bytes: int) -> Batches: ...


@node
class Operator(Decorated):
    """A node of a task's plan. It pulls batches from its `inputs`, and yields batches with its `schema`.

    The planner and the driver know an operator only by the properties that it declares here.
    """

    tag: Tag = field(metadata=DECIDES_NO_ROWS)
    schema: Schema
    inputs: tuple[Operator, ...] = ()

    is_row_wise: ClassVar[bool] = False
    """Whether running it on each slice of its input gives the same rows as running it on the whole."""
    keeps_rows: ClassVar[bool] = False
    """Whether it yields exactly one row for each input row, in the same order."""
    runs_per_partition: ClassVar[bool] = True
    """Whether it may run in the task that reads a shuffle's partition, on that partition alone."""

    @property
    @abstractmethod
    def is_repeatable(self) -> bool:
        """Whether running it again gives the same rows, and has no other effect that the user could notice."""

    @property
    def calls_python(self) -> bool:
        """Whether it calls the user's functions, and so needs a worker process."""
        return False

    @property
    def breaks_ties_freely(self) -> bool:
        """Whether two runs on the same rows may keep or order tied rows differently."""
        return False

    @property
    def needs_small_partitions(self) -> bool:
        """Whether it reaches all over its rows on one thread, and so is fast only if they fit the CPU's caches."""
        return False

    def batches(self, task: Task) -> Batches:
        raise NotImplementedError(f"the operator {type(self).__name__} must define `batches`")

    def source_of(self, column: str) -> str | None:
        """Returns the input's column that this output column passes on unchanged, if there is one."""
        return None

    def unread_source_of(self, column: str) -> str | None:
        """Returns the `source_of` a column if nothing else depends on its values, and no rows wait in the operator."""
        return None

    def deciding_values(self) -> dict[str, Any]:
        """Returns the fields that decide its rows, for a task's digest. Data counts by its identity."""
        return deciding_fields(self) | {"inputs": len(self.inputs)}

    def reservation(self, budget: Budget) -> Reservation | None:
        """Returns the memory that it needs beyond the batches that pass through it."""
        return None

    def reservations(self, budget: Budget) -> list[Reservation]:
        """Returns its reservation and those of all the operators below it."""
        reservation = self.reservation(budget)
        reservations = [reservation] if reservation else []
        for child in self.inputs:
            reservations += child.reservations(budget)
        return reservations

    def tree(self) -> Iterator[Operator]:
        """Yields it and all the operators below it, each before its inputs."""
        pending = [self]
        while pending:
            operator = pending.pop()
            yield operator
            pending += reversed(operator.inputs)


def substituted(tree: Operator, replacement: Callable[[Operator], Operator | None]) -> Operator:
    """Rewrites the tree from the top down. It does not descend below an operator that has a replacement."""
    if replaced := replacement(tree):
        return replaced
    inputs = tuple(substituted(child, replacement) for child in tree.inputs)
    return tree if inputs == tree.inputs else replace(tree, inputs=inputs)


@dataclass(frozen=True)
class SideInput:
    """Rows that are broadcast to every task.

    If a stage makes them, `source` is that stage's digest, and the driver fills in the `blocks` once it has run.
    """

    size: Size
    source: str | None = None
    blocks: Blocks = field(default_factory=Blocks)


@node
class WithSideInput(Operator):
    """An operator that needs all of a side input in every task."""

    side_input: SideInput

    def deciding_values(self) -> dict[str, Any]:
        return super().deciding_values() | {"side_input": self.side_input.blocks.identity}


@cache_result
def hash_proof() -> int:
    """Returns the hash of a fixed row, which differs between Polars builds that would route rows differently."""
    probe = pl.DataFrame({"n": [7], "x": [-0.5], "s": ["a key of some length"], "l": [[1, None]], "t": [{"a": True}]})
    return int(hash_keys(probe, tuple(probe.columns), 0).item())


@dataclass(frozen=True)
class RunContext:
    """What every task of one op's run is told. It holds paths, never data."""

    id: str
    driver: str
    scratch: str
    results: str  # the folder for what tasks leave to later stages
    is_scratch_local: bool  # else spills and the cache go to each machine's own disk
    batch_bytes: int
    params: Mapping[str, Any]
    key_sets: Mapping[str, PublishedKeySet | str]  # or why a set cannot be read
    trap_schemas: Mapping[str, Schema]
    token_meanings: Mapping[int, str]
    spill_rows: int | None
    spill_bytes: int | None
    canonical_tokens: frozenset[int]
    show_keys: bool
    call_tables: Mapping[str, CallTable] = field(default_factory=dict)
    """The remembered calls of each stage that has `reuse`, by its function's key."""
    hash_proof: int = field(default_factory=hash_proof)

    @property
    def code_path(self) -> str:
        return f"{self.scratch}/code"

    @property
    def is_only_scratch_local(self) -> bool:
        """Whether the run is on one machine, and has its storage in a bucket."""
        return filesystem.is_remote(self.results) and not filesystem.is_remote(self.scratch)

    def local_copy_path(self, result: str) -> str:
        return f"{self.scratch}/copy-{os.path.basename(result)}"

    def heartbeat_path(self, stage: int, task: int) -> str:
        return f"{self.scratch}/{stage}-{task}.heartbeat"

    def check_hashing(self) -> None:
        if hash_proof() != self.hash_proof:
            raise CascadeError(f"the worker {process_name()} hashes differently; install the same Polars everywhere")


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def as_trapped(present: Collection[str], schema: Schema, stage: str, errors: pl.Expr | pl.Series) -> list[pl.Expr]:
    """Returns the expressions for a trap's columns. Those that are not `present` in the failed rows are null."""
    columns = {name: pl.col(name) for name in present}
    columns["trap_stage"] = pl.lit(stage)
    columns["trap_error"] = pl.lit(errors) if isinstance(errors, pl.Series) else errors
    return [columns.get(name, pl.lit(None)).cast(dtype).alias(name) for name, dtype in schema.items()]


@dataclass(frozen=True)
class Assignment:
    """Which attempt this is, and its memory. With the operator, it is all that travels to a worker."""

    run: RunContext
    stage: int
    number: int
    memory_limit: int
    heartbeat_path: str | None = None


class Task:
    """A running attempt, or one thread of it. `memory_limit` is the bytes of rows that each operator may hold."""

    def __init__(self, assignment: Assignment, heartbeat: Heartbeat | None = None) -> None:
        self.heartbeat = heartbeat or Heartbeat()
        self.assignment, self.run, self.memory_limit = assignment, assignment.run, assignment.memory_limit
        self.batch_bytes, self.run_id = self.run.batch_bytes, self.run.id
        self.state = cache.state_of(self.run.id, is_worker=process_name() != self.run.driver)
        self.report = TaskReport()
        self.cleanup = ExitStack()
        self.reading: list[tuple[int, str, int | None]] = []
        """For each part read so far: the task's rows before it, its name, and its first row's number in its source."""
        self.running: Any = None  # the tag of the operator whose code is running
        self._traps: dict[str, BlockWriter] = {}
        self._key_sets: dict[tuple[str, type], frozenset[Any]] = {}
        self._seconds_in_inputs = 0.0
        self._next_sample = 0.0

    def __enter__(self) -> Task:
        return self

    def __exit__(self, failed: object, *details: object) -> None:
        with self.cleanup:
            if not failed:
                self.report.trapped += ((name, writer.finish()) for name, writer in self._traps.items())

    def with_memory_limit(self, memory_limit: int, batch_bytes: int | None = None) -> Task:
        """Returns a view of this attempt, for an operator that has another share of the memory."""
        view = copy.copy(self)
        view.memory_limit = memory_limit
        view.batch_bytes = batch_bytes or self.batch_bytes
        return view

    def cached(self, operator: Operator, key: object, read: Callable[[], T], size: float) -> tuple[T, bool]:
        """Returns a value that this process shares among the operator's tasks, and whether this call had to read it.

        The operator must have reserved its `size` in bytes.
        """
        return self.state.load(key, read, size, operator.tag)

    def meter(self, operator: Operator) -> Meter:
        return self.report.meters[operator.tag]

    def pull(self, operator: Operator, into: Operator | None = None) -> Batches:
        """Runs the operator, and yields its rows in batches of a bounded size. It meters their count and time."""
        meter = self.meter(operator)
        consumer = self.meter(into) if into else Meter()
        batches = self._batches_of(operator)
        self.cleanup.callback(batches.close)
        while True:
            started = time.perf_counter()
            self._check_in(started)
            caller, callers_input_seconds = self.running, self._seconds_in_inputs
            self._seconds_in_inputs = 0
            self.running = self.heartbeat.running = operator.tag
            with operator.tag.origin.blame():
                frame = next(batches, None)
            self.running = self.heartbeat.running = caller
            elapsed = time.perf_counter() - started
            meter.seconds += elapsed - self._seconds_in_inputs
            self._seconds_in_inputs = callers_input_seconds + elapsed
            if frame is None:
                return
            meter.rows_out += frame.height
            consumer.rows_in += frame.height
            if not operator.inputs:
                self.heartbeat.rows_read += frame.height
            pending = slices(frame, self.batch_bytes)
            del frame  # or it would outlive its last slice
            yield from pending

    def _batches_of(self, operator: Operator) -> Generator[pl.DataFrame]:
        """Being a generator, it makes what the operator does before its first batch count as the operator's time."""
        yield from operator.batches(self)

    def input(self, operator: Operator, index: int = 0) -> Batches:
        return self.pull(operator.inputs[index], operator)

    def read(self, part: Part) -> Batches:
        for frame in self.with_local_copies(part).read(self.batch_bytes):
            self._check_in(time.perf_counter())
            yield frame

    def with_local_copies(self, part: Part) -> Part:
        """Returns the part, reading from the copies that this run has left of its small results in the bucket."""
        if not (self.run.is_only_scratch_local and isinstance(part, Blocks)):
            return part
        copies = {path: self.run.local_copy_path(path) for path in part.paths}
        return replace(part, paths=tuple(copies[path] if os.path.exists(copies[path]) else path for path in part.paths))

    def _check_in(self, now: float) -> None:
        """Ends the task if the run has stopped, and now and then gives freed pages back to the system."""
        if self.state.stopped:
            raise StoppedError
        if now > self._next_sample:
            self._next_sample = now + _MEMORY_SAMPLE_SECONDS
            if self.memory_growth() > _MAX_UNTRIMMED_BATCHES * self.batch_bytes:
                pa.default_memory_pool().release_unused()
                pa.system_memory_pool().release_unused()  # This trims the C heap, where NumPy's arrays were.

    def memory_growth(self) -> int:
        """Returns how many bytes the process has grown in this run. The report keeps the highest figure."""
        growth, name = cache.private_memory() - self.state.memory_at_start, process_name()
        self.report.memory_growth[name] = max(growth, self.report.memory_growth.get(name, 0))
        return growth

    def new_path(self, kind: str, folder: str | None = None) -> str:
        """Returns a file's path that no other attempt has."""
        attempt = f"{self.assignment.stage}-{self.assignment.number}-{uuid.uuid4().hex[:12]}"
        return f"{folder or self.run.results}/{attempt}.{kind}"

    def block_writer(self, folder: str | None = None) -> BlockWriter:
        return self.cleanup.enter_context(BlockWriter(self.new_path("arrows", folder), self.batch_bytes))

    @property
    def spill_folder(self) -> str:
        """The folder for spills, which is on this machine."""
        return self.run.scratch if self.run.is_scratch_local else self.state.folder

    def fetch_locally(self, blocks: Blocks) -> Blocks:
        """Returns a side input's blocks in files on this machine, which fetches them once for all its tasks."""
        if self.run.is_scratch_local:
            return blocks
        blocks, copied = self.state.fetch(cast(Blocks, self.with_local_copies(blocks)))
        self.report.cache_fetches += copied
        return blocks

    @cached_property
    def code(self) -> code.Code:
        folder = f"{self.spill_folder}/{code.FOLDER}/{self.run.id}-{os.getpid()}"
        loaded, _ = self.state.load("code", lambda: code.receive(self.run.code_path, folder))
        return loaded

    def unpickle(self, pickled: bytes) -> Operator:
        _ = self.code  # the functions in its expressions may need the user's modules
        operator: Operator = pickle.loads(pickled)
        return operator

    def trap(self, operator: Operator, trap: Trap, rows: pl.DataFrame, errors: Sequence[str] | pl.Series) -> None:
        """Writes rows that failed in the operator to its trap, each with its error."""
        self.meter(operator).failed_rows += rows.height
        if trap.name not in self._traps:
            self._traps[trap.name] = self.block_writer()
        schema = self.run.trap_schemas[trap.name]
        columns = as_trapped(rows.columns, schema, operator.tag.origin.label, pl.Series(errors))
        self._traps[trap.name].write(rows.with_columns(columns).select(list(schema)))

    def count(self, name: str, amount: int) -> None:
        self.report.counters[name] += amount

    def has_key(self, key_set: str, value: Any) -> bool:
        members = self._key_sets.get((key_set, type(value)))
        if members is None:
            if value is None:
                return False
            members = self._key_sets[key_set, type(value)] = self._load_key_set(key_set, type(value))
        return value in members

    def _load_key_set(self, name: str, value_type: type) -> frozenset[Any]:
        published = self.run.key_sets.get(name, f"there is no key set {name!r} among {list(self.run.key_sets)}")
        if isinstance(published, str):
            raise CascadeError(published)

        def read() -> frozenset[Any]:
            return replace(published, blocks=self.fetch_locally(published.blocks)).members(
                value_type, self.memory_limit
            )

        members, was_read = self.state.load((published.digest, value_type), read)
        self.report.key_set_loads += was_read
        return members


def run_task(work: tuple[Assignment, Operator | bytes]) -> TaskReport:
    """The entry point of a task in a worker. On a cluster, the operator arrives pickled."""
    started = time.perf_counter()
    assignment, plan = work
    run, task = assignment.run, Task(assignment)
    operator = task.unpickle(plan) if isinstance(plan, bytes) else plan
    tags = {below.tag for below in operator.tree()}
    with task.state.running_task(tags, spare_bytes=run.batch_bytes), operator.tag.origin.blame(), task:
        run.check_hashing()
        if process_name() != run.driver:
            task.cleanup.callback(archives.release_unpacked_soon)
        try:
            with running(task), task.heartbeat.beating(assignment.heartbeat_path):
                for _ in task.pull(operator):
                    pass
        except SystemExit:  # passed on, it would end the driver as if the run had succeeded
            raise task.running.origin.error("its function called sys.exit()") from None
    if process_name() != run.driver or task.memory_growth() > _MAX_BATCHES_KEPT_FOR_NEXT_TASK * run.batch_bytes:
        pa.default_memory_pool().release_unused()
    task.report.seconds = time.perf_counter() - started
    return task.report
