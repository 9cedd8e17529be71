"""Turns a flow's sinks and sources into those of a branch. Every write of a branch begins in `begin`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from cascade_dagster.columns.frames import Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.databases.sinks import DatabaseSink, TableRows
from cascade_dagster.connectors.databases.sources import DatabaseQuery
from cascade_dagster.connectors.files.datasets import note_output_read, open_versions
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.lakes.sinks import LakeSink
from cascade_dagster.connectors.lakes.sources import LakeSource
from cascade_dagster.connectors.manifests import Version
from cascade_dagster.connectors.partition_values import PartitionKey
from cascade_dagster.connectors.sinks import FOLDER, Destination, Sink, Transaction
from cascade_dagster.connectors.sources import ReadContext, Snapshot, Source
from cascade_dagster.driver.branches import files, lakes, servers
from cascade_dagster.driver.branches.layout import Branch
from cascade_dagster.driver.branches.sqlite import SqliteCopy
from cascade_dagster.driver.storage import Storage
from cascade_dagster.pipes.params import as_template


@dataclass(frozen=True)
class BranchDestination(Destination):
    """Where production would write. Only `begin` turns it into a place that is written."""

    branch: Branch = field(kw_only=True)


@dataclass(frozen=True, eq=False)
class VersionSource(Source):
    """One version of a stored output."""

    version: Version
    types: Schema = field(default_factory=dict)
    paths = ()

    def snapshot(self, reader: ReadContext) -> Snapshot:
        note_output_read(reader, self.version.path, self.version.manifest)
        return open_versions([self.version], self.types)


def begin(sink: Sink, schema: Schema, destination: BranchDestination, cleanup: ExitStack) -> Transaction:
    branch = destination.branch
    if isinstance(sink, FileSink):
        return _begin_files(branch, sink, schema, files.destination_of_copy(branch, sink, destination), cleanup)
    if isinstance(sink, LakeSink):
        lake, name = lakes.copy_of(branch, sink.lake, destination.path).for_writing(cleanup)
        return replace(sink, lake=lake).begin(schema, replace(destination, path=name), cleanup)
    if not isinstance(sink, DatabaseSink):
        raise CascadeError(f"a branch cannot keep a copy of a {sink.kind} table")
    if copy := SqliteCopy.of(branch, sink.uri):
        return _begin_sqlite(copy, replace(sink, uri=copy.uri), schema, destination, cleanup)
    columns, parquet = servers.prepare(branch, sink, schema, destination)
    transaction = _begin_files(branch, replace(sink, evolve=True).at_path(), columns, parquet, cleanup)
    transaction.can_reuse_committed_files = False
    return transaction


def _begin_files(branch: Branch, sink: Sink, schema: Schema, copy: Destination, cleanup: ExitStack) -> Transaction:
    Storage(branch.root).remember(copy.path, copy.root)
    return sink.begin(schema, copy, cleanup)


def _begin_sqlite(
    copy: SqliteCopy, sink: DatabaseSink, schema: Schema, destination: Destination, cleanup: ExitStack
) -> Transaction:
    copy.update()
    with sink.uri.connect() as database:
        claim_id = copy.claim(database.resolve(destination.path)[-1])
    transaction: Transaction | None = None

    def withdraw_unless_committed() -> None:
        if transaction is None or transaction.outcome() is None:
            copy.withdraw(claim_id)

    cleanup.callback(withdraw_unless_committed)
    transaction = sink.begin(schema, destination, cleanup)
    return transaction


def place(sink: Sink, destination: BranchDestination) -> str:
    """Stands for `Sink.place`, which may make a database's file or a catalog's namespace."""
    branch, path = destination.branch, destination.path
    if isinstance(sink, LakeSink) and sink.place_kind(path) != FOLDER:
        return lakes.copy_of(branch, sink.lake, path).identity
    if not isinstance(sink, DatabaseSink):
        return branch.copy_of(path)
    if copy := SqliteCopy.of(branch, sink.uri):
        copy.update()
        return replace(sink, uri=copy.uri).place(path)
    return servers.identity(sink.uri, path)


def source_in(branch: Branch, source: Source, reader: ReadContext) -> Source:
    """Returns the source that reads the branch's copy of a table, if it has one. Files are found by `files.find`."""
    if isinstance(source, LakeSource) and source.version is None:
        name = source.located(reader.filled(source.paths[0]))
        if lakes.is_copy(branch, source.lake, name):
            return source
        lake, name = lakes.copy_of(branch, source.lake, name).for_reading()
        return replace(source, lake=lake, paths=(as_template(name),))
    if not isinstance(source, DatabaseQuery):
        return source
    copy = SqliteCopy.of(branch, source.uri)
    if copy is None:
        if isinstance(source, TableRows):  # `table_in` has found that the branch did not write these.
            return source
        version = servers.copy_read_by(branch, source, reader.writer)
        return VersionSource(version, source.declared) if version else source
    if not copy.exists:
        return source
    copy.update()
    return replace(source, uri=copy.uri)


def table_in(branch: Branch, sink: Sink, path: str, partition_key: str | None) -> tuple[Sink, str] | Version:
    """Returns where the branch reads a partition of a sink's table: in a table, or in a copy as Parquet."""
    if isinstance(sink, LakeSink):
        lake, name = lakes.copy_of(branch, sink.lake, path).for_reading()
        return replace(sink, lake=lake), name
    assert isinstance(sink, DatabaseSink)
    if copy := SqliteCopy.of(branch, sink.uri):
        if not copy.exists:
            return sink, path
        copy.update()
        return replace(sink, uri=copy.uri), path
    version = servers.made_version(branch, sink.uri, path)
    version = version and version.for_keys(None if partition_key is None else [partition_key])
    return version if version and version.manifest.writes else (sink, path)


def original_rows(branch: Branch, sink: Sink, path: str, partition: PartitionKey | None) -> Source | None:
    """Returns a source of the original of a sink's table, or of one partition of it, if that exists."""
    if isinstance(sink, LakeSink):
        copy = lakes.copy_of(branch, sink.lake, path)
        if copy.original_version() is None:
            return None
        path = copy.name
    return sink.source(path, partition and [partition]) if sink.exists(path, partition) else None


def note_version_read(
    sink: Sink, source: Source, destination: BranchDestination, reader: ReadContext, *, feeds_other_outputs: bool
) -> None:
    """Does `Sink.note_version_read` on the copy. It is made first, so that the run reads what it then writes to."""
    branch, path = destination.branch, destination.path
    if isinstance(sink, LakeSink) and isinstance(source, LakeSource):
        copy, name = lakes.copy_of(branch, sink.lake, path), source.located(reader.filled(source.paths[0]))
        is_of_copy = lakes.is_copy(branch, source.lake, name)
        if not is_of_copy and lakes.copy_of(branch, source.lake, name).identity != copy.identity:
            return
        with ExitStack() as lease:
            lake, path = copy.for_writing(lease)
        sink = replace(sink, lake=lake)
    elif isinstance(sink, DatabaseSink) and isinstance(source, DatabaseQuery):
        database = SqliteCopy.of(branch, sink.uri)
        if database:
            database.update()
            sink = replace(sink, uri=database.uri)
    else:
        return
    source = source_in(branch, source, reader)
    sink.note_version_read(source, replace(destination, path=path), reader, feeds_other_outputs=feeds_other_outputs)
