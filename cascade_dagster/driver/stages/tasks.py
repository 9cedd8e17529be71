"""Makes a stage's tasks: its pipelines, each with a share of the splits and blocks that they read."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from cascade_dagster.columns.frames import MIB, shares_of
from cascade_dagster.connectors.files.file_splits import FileSplit
from cascade_dagster.driver.stages.results import StageResult
from cascade_dagster.driver.stages.shuffle_readers import ShuffleReaders, range_readers
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.aggregate.reducing import Combine
from cascade_dagster.operators.budget import Budget
from cascade_dagster.operators.pieces import key_text
from cascade_dagster.operators.rowwise import Filter, NumberRows
from cascade_dagster.operators.scan.reading import Gather, Read, first_read, with_parts
from cascade_dagster.operators.scan.sampling import TakeSample
from cascade_dagster.operators.tasks import Operator, Part, WithSideInput, substituted
from cascade_dagster.operators.write.writing import WriteBlocks
from cascade_dagster.physical.nodes import (
    Divided,
    ForEachPartition,
    KeyRange,
    ReadStage,
    Union,
    keeps_files_apart,
    undivided,
)
from cascade_dagster.physical.query import FileGroup
from cascade_dagster.reporting.metrics import HotKey
from cascade_dagster.shuffle.blocks import Blocks

T = TypeVar("T")
FilesOfParts = Mapping[int, tuple[Node, str | None]]
"""For the `id` of each of some sources' parts: its source, and the identity of its file."""

# Each group of files has tasks of its own, so it must be worth their cost. A few cost little whatever their size.
_MAX_GROUPS_OF_ANY_SIZE = 16
_MAX_REMOTE_GROUPS_OF_STATES = 4  # Each waits for an object store twice, and costs every later run a request.
_MIN_GROUP_BYTES = 8 * MIB
_MIN_GROUP_BYTES_FOR_STATES = 128 * MIB


@dataclass(frozen=True)
class TaskMaker:
    """`results` has those of the finished stages, by id."""

    results: Mapping[str, StageResult]
    budget: Budget
    show_keys: bool

    def tasks(self, pipeline: Operator) -> list[Operator]:
        """Returns the pipeline's tasks, in the order of their rows."""
        return self._expanded(substituted(pipeline, self._with_side_input))

    def by_file(
        self, pipeline: Operator, files: FilesOfParts, *, may_group: bool
    ) -> list[tuple[Operator, FileGroup]] | None:
        """Returns tasks that each read one group of files, with that group, or None if the pipeline mixes files."""
        _, *operators = pipeline.tree()
        reads = [operator for operator in operators if isinstance(operator, Read)]
        parts = list(chain.from_iterable(read.parts for read in reads))
        if not (parts and all(map(keeps_files_apart, operators)) and all(id(part) in files for part in parts)):
            return None
        groups: list[FileGroup] = [(file,) for file in dict.fromkeys(files[id(part)] for part in parts)]
        if may_group:
            groups = _file_groups(parts, files, operators)
        group_of_file: dict[tuple[Node, str | None], int] = {}
        for number, group in enumerate(groups):
            group_of_file |= dict.fromkeys(group, number)
        parts_by_group = defaultdict[tuple[Operator, int], list[Part]](list)
        for read in reads:
            for part in read.parts:
                parts_by_group[read, group_of_file[files[id(part)]]].append(part)

        def only_group(number: int, operator: Operator) -> Operator | None:
            if not isinstance(operator, Divided):
                return None
            group_read = replace(operator.read, parts=tuple(parts_by_group[operator.read, number]))
            task_count = math.ceil(operator.tasks * group_read.size.bytes / max(operator.read.size.bytes, 1) - 0.5)
            return replace(operator, inputs=(group_read,), tasks=max(1, task_count))

        pipeline = substituted(pipeline, self._with_side_input)
        tasks: list[tuple[Operator, FileGroup]] = []
        for number, group in enumerate(groups):
            group_tasks = self._expanded(substituted(pipeline, partial(only_group, number)))
            tasks += ((task, group) for task in group_tasks if first_read(task).parts)
        return tasks

    def source_rows(self, pipeline: Operator) -> float:
        """Returns how many rows the pipeline's leaves would read in full."""
        reads = (operator for operator in pipeline.tree() if isinstance(operator, Read))
        return sum(part.size.rows for part in chain.from_iterable(map(self._parts, reads)))

    def _with_side_input(self, operator: Operator) -> Operator | None:
        if not (isinstance(operator, WithSideInput) and operator.side_input.source):
            return None
        side_input = replace(operator.side_input, blocks=self.results[operator.side_input.source].blocks)
        inputs = tuple(substituted(child, self._with_side_input) for child in operator.inputs)
        return replace(operator, inputs=inputs, side_input=side_input)

    def _expanded(self, operator: Operator) -> list[Operator]:
        """Returns a copy of the operator for each task, with real reads in place of what only plans have."""
        match operator:
            case Divided():
                return self._reads(operator)
            case ForEachPartition():
                return self._shuffle_readers(operator)
            case TakeSample():
                whole = self._expanded(undivided(operator.inputs[0]))
                return [replace(operator, inputs=(task,)) for task in _sampling(whole, operator.places)]
        inputs = list(map(self._expanded, operator.inputs))
        match operator:
            case Union():
                return list(chain.from_iterable(inputs))
            case Gather():
                return [replace(operator, inputs=tuple(inputs[0]), threads=min(operator.threads, len(inputs[0])))]
            case NumberRows():
                return [replace(operator, inputs=(task,), pipeline=number) for number, task in enumerate(inputs[0])]
            case WriteBlocks():  # The partial results of hot keys can differ in their columns.
                return [replace(operator, inputs=(task,), schema=task.schema) for task in inputs[0]]
        return [replace(operator, inputs=tasks) for tasks in zip(*inputs, strict=True)] if inputs else [operator]

    def _parts(self, read: Read) -> Sequence[Any]:
        return [self.results[read.source].blocks] if isinstance(read, ReadStage) else read.parts

    def _reads(self, divided: Divided) -> list[Operator]:
        read = divided.read
        parts = self._parts(read)
        if divided.ranges:
            return [_read_of_range(read, key_range) for key_range in divided.ranges]
        if divided.by_bucket:
            by_bucket = defaultdict[int, list[Any]](list)
            for split in parts:
                by_bucket[split.bucket].append(split)
            groups = [by_bucket[bucket] for bucket in range(divided.tasks)]
        elif len(parts) == 1 and isinstance(parts[0], Blocks):
            groups = [[share] for share in parts[0].divided(divided.tasks)]
        else:
            groups = _in_runs(parts, [part.size.bytes + 1 for part in parts], divided.tasks)
        if isinstance(read, ReadStage):
            read = Read(tag=read.tag, schema=read.schema)
        tasks, rows_before = list[Operator](), 0.0
        for group in groups or [[]]:
            task = replace(read, parts=tuple(group), first_row=int(rows_before))
            tasks.append(task)
            rows_before += task.size.rows
        return tasks

    def _shuffle_readers(self, operator: ForEachPartition) -> list[Operator]:
        shuffled = self.results[operator.source].shuffled
        assert shuffled is not None
        if shuffled.shuffle.by_range:
            return range_readers(operator.inputs[0], shuffled)
        readers, metrics = ShuffleReaders(operator.inputs[0], shuffled, self.budget), shuffled.metrics
        if operator.only_partial:
            return readers.partial_tasks()
        partials = self.results[operator.partials].parts if operator.partials else []
        tasks, treatments = readers.tasks(iter(partials))
        for key, treatment in zip(shuffled.hot_keys, treatments, strict=True):
            text = key_text(key.value)
            metrics.hot_keys.append(
                HotKey.of(text, metrics.keys, key.rows, metrics.rows, treatment, show_keys=self.show_keys)
            )
        return tasks


def _file_groups(parts: Sequence[Part], files: FilesOfParts, operators: Sequence[Operator]) -> list[FileGroup]:
    sizes = Counter[tuple[Node, str | None]]()
    for part in parts:
        sizes[files[id(part)]] += int(part.size.bytes) + 1
    combines = [operator for operator in operators if isinstance(operator, Combine) and operator.tag.role == "partial"]
    min_group_bytes = _MIN_GROUP_BYTES_FOR_STATES if combines else _MIN_GROUP_BYTES
    is_remote = any(isinstance(part, FileSplit) and part.is_remote for part in parts[:1])
    mostly_waits = is_remote and combines and not any(operator.calls_python for operator in operators)
    count = max(
        _MAX_REMOTE_GROUPS_OF_STATES if mostly_waits else _MAX_GROUPS_OF_ANY_SIZE, sizes.total() // min_group_bytes
    )
    count = min([count, *(combine.most_tasks for combine in combines if combine.most_tasks)])
    if len(sizes) <= count:
        return [(file,) for file in sizes]
    return list(map(tuple, _in_runs(list(sizes), list(sizes.values()), count)))


def _read_of_range(read: Read, key_range: KeyRange) -> Operator:
    read = replace(read, parts=tuple(read.parts[position] for position in key_range.splits))
    if key_range.condition is None:
        return read
    return Filter(tag=read.tag.but("range of keys"), schema=read.schema, inputs=(read,), condition=key_range.condition)


def _in_runs(items: Sequence[T], sizes: Sequence[float], count: int) -> list[list[T]]:
    """Returns at most so many runs of the items, of about equal size."""
    runs = defaultdict[int, list[T]](list)
    for number, item in zip(shares_of(sizes, count).tolist(), items, strict=True):
        runs[number].append(item)
    return list(runs.values())


def _sampling(tasks: Sequence[Operator], count: int) -> list[Operator]:
    """Returns tasks that read a little at so many evenly spaced places of what the given tasks read."""
    places: list[tuple[Operator, Part]] = []
    for task in tasks:
        for part in first_read(task).parts:
            shares: Sequence[Part] = part.divided(count) if isinstance(part, Blocks) else [part]
            places += ((task, share) for share in shares)
    if not places:
        return []
    chosen = defaultdict[Operator, list[Part]](list)
    for position in sorted({int((number + 0.5) * len(places) / count) for number in range(count)}):
        task, part = places[position]
        chosen[task].append(part)
    return [with_parts(task, parts, only_heads=True) for task, parts in chosen.items()]
