"""What one run has found at its sources, so that all its ops read the same version of each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

import polars as pl

from cascade_dagster.columns.frames import require_columns
from cascade_dagster.connectors import filesystem, leases
from cascade_dagster.connectors.files import archive_members, retention
from cascade_dagster.connectors.files.datasets import read_whole
from cascade_dagster.connectors.files.source_files import Listing
from cascade_dagster.connectors.manifests import Version, Writer
from cascade_dagster.connectors.partition_values import PartitionKey
from cascade_dagster.connectors.sources import MetadataCache, Snapshot, Source, Workspace
from cascade_dagster.driver.branches import files as branch_files, redirects
from cascade_dagster.driver.branches.layout import Branch
from cascade_dagster.pipes.params import fill

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshots:
    """The `ReadContext` of one run of a flow, under one partition key."""

    params: Mapping[str, Any]
    writer: Writer
    partition: PartitionKey | None = None
    lookups: dict[str, Any] = field(default_factory=dict)
    """The result of each look-up, by its key. Under Dagster it starts with those of the run's earlier ops."""
    asked: set[str] = field(default_factory=set)
    """The keys that this process has asked for."""
    memo: MetadataCache | None = None
    workspace: Workspace | None = None
    branch: Branch | None = None

    def __post_init__(self) -> None:
        if self.branch:
            self.branch.check_parent()

    def list_files(self, path: str) -> Listing:
        if self.branch:
            return branch_files.find(self.branch, path, self.writer)
        return archive_members.find(path, self.writer)

    def output_at(self, path: str) -> Version | None:
        if self.branch:
            return branch_files.current(self.branch, path, self.writer)
        return retention.current(path, self.writer)

    def snapshot_of(self, source: Source) -> Snapshot:
        return (redirects.source_in(self.branch, source, self) if self.branch else source).snapshot(self)

    @property
    def partition_key(self) -> str | None:
        return self.partition.key if self.partition else None

    def filled(self, template: str) -> str:
        return fill(template, self.params)

    def path(self, template: str) -> str:
        return filesystem.absolute(self.filled(template))

    def once(self, key: str, find: Callable[[], T]) -> T:
        """Returns what the run first found under this key, and calls `find` only if that is now."""
        if key not in self.lookups:
            self.lookups[key] = find()
        self.asked.add(key)
        value: T = self.lookups[key]
        return value


def read_source(source: Source, scratch: str, columns: Sequence[str] | None = None) -> pl.DataFrame:
    """Returns all the rows of a source, read in this process and outside any run."""
    with ExitStack() as cleanup:
        workspace = Workspace(cleanup.enter_context(leases.working_folder(scratch)), cleanup)
        snapshot = source.snapshot(Snapshots({}, Writer(), workspace=workspace))
        require_columns(snapshot.schema, columns or ())
        return read_whole(snapshot, columns)
