"""A query: some roots of a logical plan, to be planned and run together, and what came of running them."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cascade_dagster.columns.frames import Schema, Size
from cascade_dagster.columns.keys import Keys
from cascade_dagster.common.errors import Origin
from cascade_dagster.connectors.sinks import TaskWriter
from cascade_dagster.connectors.sources import Snapshot
from cascade_dagster.logical.graph import Roots
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.meters import TaskReport
from cascade_dagster.shuffle.blocks import Blocks

FileGroup = tuple[tuple[Node, str | None], ...]
"""Some files, each as its source and its identity. A table in memory has no identity, and counts as one file."""


class StoredFiles(Protocol):
    """Reads back the files that an output's writer gave records of, in this run or an earlier one."""

    def snapshot(self, records: Sequence[Any]) -> Snapshot: ...

    def identity(self, record: Any) -> str:
        """Returns the file's identity in a snapshot."""

    def size(self, record: Any) -> Size: ...

    def partition(self, record: Any) -> Hashable:
        """Returns a value that is equal for files whose rows one file could hold."""


@dataclass(frozen=True)
class Target:
    """Where a root's rows go: to a sink's `writer`, or with `to_blocks`, to scratch files.

    A plan that is only explained needs no writer. The objects in the columns `as_text` are written as their `repr`.
    """

    origin: Origin
    writer: TaskWriter | None = None
    hashes_rows: bool = False
    allows_pickles: bool = False
    as_text: Keys = ()
    to_blocks: bool = False
    partition_by: Keys = ()
    """What the sink was told to partition by. It stands in for a writer's keys in a plan that is only explained."""
    stored_files: StoredFiles | None = None
    """Only for an output whose files give back exactly the rows that were written."""
    foldable_files: StoredFiles | None = None
    """The same, also for an output whose rows come back in the order of its folders and buckets."""


@dataclass(frozen=True, eq=False)
class Query:
    """A root without a target runs only for its traps."""

    roots: Roots
    targets: Mapping[str, Target]
    by_file: Collection[Node] = ()
    """Sources whose files should get tasks of their own in the last stage, so that their rows can be cached apart."""
    groups_small_files: bool = True
    """Whether small files of those sources may share their tasks, where they are many."""
    is_volatile: bool = False
    """Whether it must run in every run. Only a run that resumes this one may then take over its finished tasks."""

    @classmethod
    def to_blocks(cls, roots: Roots) -> Query:
        return cls(roots, {name: Target(root.origin, to_blocks=True) for name, root in roots.items()})


@dataclass(frozen=True)
class Written:
    """The reports of the tasks that wrote one root. If they went by file, `file_groups` has each task's files."""

    reports: Sequence[TaskReport]
    file_groups: Sequence[FileGroup] | None
    schema: Schema
    expected_size: Size
    has_distinct_keys: bool
    """Whether the rows are those of a final aggregate."""

    @property
    def blocks(self) -> Blocks:
        return Blocks.joined([report.blocks for report in self.reports])

    @property
    def records(self) -> list[Any]:
        return [record for report in self.reports for record in report.records]


@dataclass(frozen=True)
class QueryResult:
    written: Mapping[str, Written]
    reports: Sequence[TaskReport]
    """The reports of all its tasks but samples."""
