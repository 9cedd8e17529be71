"""A database table as a sink. Tasks stage the rows in files, and the commit sends them in one transaction."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cache

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, require_columns
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import leases, write_policy
from cascade_dagster.connectors.columns import as_in_sql, check_fit, check_no_objects
from cascade_dagster.connectors.databases import partitions
from cascade_dagster.connectors.databases.base import Database, StoredColumn
from cascade_dagster.connectors.databases.differences import DifferenceFailedError, Replacement
from cascade_dagster.connectors.databases.earlier_writes import EarlierWrites
from cascade_dagster.connectors.databases.names import in_sql, listed
from cascade_dagster.connectors.databases.sources import DatabaseQuery
from cascade_dagster.connectors.databases.statements import Writing
from cascade_dagster.connectors.databases.uri import Uri
from cascade_dagster.connectors.files.datasets import open_versions
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.files.staging import FileWriter, Staging
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.manifests import Manifest, encode_schema
from cascade_dagster.connectors.partition_values import PartitionKey, inside
from cascade_dagster.connectors.sinks import (
    DELETED,
    Destination,
    MergeSpec,
    RowChanges,
    Sink,
    TableVersion,
    content_of,
    version_key,
)
from cascade_dagster.connectors.sources import ReadContext, Source
from cascade_dagster.connectors.write_policy import Decision, OtherSinks, Scope, VersionRead

MODES = ("replace", "keep", "append", "merge")
_BATCH_BYTES = 4 * MIB


@dataclass(frozen=True)
class DatabaseSink(Sink):
    """Its `path` is the table's name."""

    uri: Uri
    path: str | None = None
    mode: str = "replace"
    partition_by: str | None = None
    evolve: bool = False
    merging: MergeSpec | None = None
    other_sinks: OtherSinks = field(default=OtherSinks(), repr=False)
    is_database = True

    @property
    def kind(self) -> str:
        return self.uri.kind

    def located(self, path: str) -> str:
        return path

    def label(self, path: str) -> str:
        return f"{path} in {self.uri.name}"

    def place_kind(self, path: str) -> str:
        return "database"

    def place(self, path: str) -> str:
        with self.uri.connect(writes=True, may_create=True) as database:
            return database.identity(database.resolve(path))

    def at_path(self) -> Sink:
        return FileSink(mode=self.mode, evolve=self.evolve, merging=self.merging, other_sinks=self.other_sinks)

    def note_version_read(
        self, source: Source, destination: Destination, reader: ReadContext, *, feeds_other_outputs: bool
    ) -> None:
        """A table has no versions, so a checksum of its rows stands for one."""
        if not isinstance(source, DatabaseQuery) or destination.version_read(destination.sink):
            return
        if (
            isinstance(source, TableRows)
            and source.partitions is not None
            and not destination.is_among(source.partitions)
        ):
            return
        # An SQLite file that does not exist yet is none that the flow can read.
        with suppress(FileNotFoundError), source.uri.connect() as queried, self.uri.connect() as written:
            table = written.resolve(destination.path)
            if queried.location == written.location and source.may_read(queried, table):
                read = VersionRead(
                    written.checksum(table), hides_earlier_attempts=False, feeds_other_outputs=feeds_other_outputs
                )
                reader.once(version_key(destination.sink), lambda: read)

    def exists(self, path: str, partition: PartitionKey | None = None) -> bool:
        with suppress(FileNotFoundError), self.uri.connect() as database:
            table = database.resolve(path)
            columns = database.columns_of(table)
            if not columns or partition is None or self.merging:
                return bool(columns)
            return bool(Writing(database, table).count_in(partition, self.partition_by))
        return False

    def source(self, path: str, partitions: Sequence[PartitionKey] | None) -> Source:
        keys = None if self.merging or partitions is None else tuple(partitions)
        return TableRows(path, self.uri, None, keys, self.partition_by)

    def check(self, schema: Schema) -> None:
        require_columns(schema, filter(None, [self.partition_by]))
        check_no_objects(schema, "a database")

    def begin(self, schema: Schema, destination: Destination, cleanup: ExitStack) -> _DatabaseTransaction:
        return _DatabaseTransaction(
            self, schema, destination, cleanup.enter_context(leases.working_folder(destination.scratch))
        )


@dataclass(frozen=True)
class TableRows(DatabaseQuery):
    """The rows of some partitions, or all."""

    partitions: tuple[PartitionKey, ...] | None = None
    partition_by: str | None = None

    def statement(self, database: Database) -> tuple[str, list[str]]:
        table = database.resolve(self.sql)
        if (columns := database.columns_of(table)) is None:
            raise CascadeError(f"{database.name} has no table {self.sql!r}")
        whole = f"SELECT {listed(name for name in columns if name != partitions.COLUMN)} FROM {in_sql(table)}"
        if self.partitions is None:
            return whole, []
        test, values = Writing(database, table).within(self.partitions, self.partition_by, database.bound)
        return f"{whole} WHERE {test}", values


class _DatabaseTransaction(Staging):
    can_reuse_committed_files = False

    def __init__(self, sink: DatabaseSink, schema: Schema, destination: Destination, folder: str) -> None:
        if sink.merging:  # Its rows belong to their keys, and to no partition.
            destination = replace(destination, partition=None)
        self._sink = sink
        self._destination = destination
        self._committed: TableVersion | None = None
        with sink.uri.connect(writes=True, may_create=True) as database:
            writing = Writing(database, database.resolve(destination.path))
            stored = database.columns_of(writing.table) or {}
            shared = {name: dtype for name, dtype in schema.items() if name in stored}
            if sink.merging and sink.merging.only_deletes:  # A database needs no whole rows.
                shared = {key: shared[key] for key in sink.merging.on if key in shared}
            new = sink.merging.columns(schema, shared) if sink.merging else schema
            self._check_table(writing, stored, new)
            self._decide(writing, stored)
        types = {name: (name in stored and stored[name].dtype) or as_in_sql(dtype) for name, dtype in new.items()}
        types |= {DELETED: pl.Boolean()} if sink.merging else {}
        layout = Manifest(file_format=Parquet.name, arrow_schema=encode_schema(types))
        super().__init__(FileWriter(folder, Parquet(), layout, types))

    @property
    def version_read(self) -> VersionRead | None:
        return self._destination.version_read(self._destination.sink)

    def _check_table(self, writing: Writing, stored: Mapping[str, StoredColumn], new: Schema) -> None:
        """Raises if the table cannot take rows with these columns in the sink's mode."""
        name, mode, partition = self._sink.label(self._destination.path), self._sink.mode, self._destination.partition
        for column, dtype in new.items():
            if not (column in stored and stored[column].dtype):
                writing.database.declared(column, dtype)
        if not stored:
            return
        types = {column: kind.dtype or as_in_sql(new.get(column, pl.Null())) for column, kind in stored.items()}
        check_fit(name, types, new, evolve=self._sink.evolve, optional=stored)
        if partition and mode != "append" and not partitions.column_of(self._sink.partition_by, stored):
            raise partitions.unknown_rows(name)
        if mode == "replace" and (dependants := writing.dependants(of_all_rows=partition is None)):
            raise CascadeError(
                f"replacing its rows would change those of {dependants[0]}, by a foreign key or by inheritance; use "
                "mode='merge'"
            )

    def _decide(self, writing: Writing, stored: Mapping[str, StoredColumn]) -> tuple[Decision, EarlierWrites]:
        """Asks the write policy. The version read is compared only once there are rows, since that scans the table."""
        new = self._destination.new_write(self._sink, self._sink.label(self._destination.path), self._new_rows)
        read = self.version_read

        def are_stored() -> bool:
            schema = self._schema_for(stored)
            return schema.keys() <= stored.keys() and writing.has_all(self._frames(schema), schema)

        earlier = EarlierWrites(
            writing=writing,
            columns=list(stored),
            partition_by=self._sink.partition_by,
            to=self._destination,
            new=new,
            reads_table=read is not None,
            content=lambda: self._checksum,
            are_stored=cache(are_stored),
        )
        current = []
        if read:
            current.append(read.version if new.rows is None else writing.database.checksum(writing.table))
        return write_policy.decide(new, earlier.writes(), read, current), earlier

    @property
    def _columns(self) -> Schema:
        return {name: dtype for name, dtype in self.schema.items() if name != DELETED}

    def _schema_for(self, stored: Mapping[str, StoredColumn]) -> Schema:
        """Returns the columns that are sent. The partition key is one, unless the user's own column says it."""
        has_key_column = not self._sink.partition_by and (not stored or partitions.COLUMN in stored)
        return (
            self.schema | {partitions.COLUMN: pl.String()}
            if self._destination.partition and has_key_column
            else self.schema
        )

    def _staged_rows(self) -> Batches:
        return open_versions([self.stage(self._staged)]).batches(list(self.schema), _BATCH_BYTES)

    @cached_property
    def _checksum(self) -> str:
        """A checksum of the new rows, which does not depend on their order."""
        return str(sum(int(rows.hash_rows().sum()) for rows in self._staged_rows()) % 2**64)

    def _frames(self, schema: Schema) -> Batches:
        column, partition = self._sink.partition_by, self._destination.partition
        for rows in self._staged_rows():
            if partition and column and not inside(partition, rows, column).all():
                raise CascadeError(
                    f"by its {column!r}, a new row is outside the partition {partition.key}, so nothing is written"
                )
            adds_key = partitions.COLUMN in schema and not column
            yield rows.with_columns(pl.lit(partition.key).alias(partitions.COLUMN)) if partition and adds_key else rows

    def check(self) -> None:
        with self._sink.uri.connect(writes=True, may_create=True) as database:
            writing = Writing(database, database.resolve(self._destination.path))
            stored = database.columns_of(writing.table) or {}
            self._check_table(writing, stored, self._columns)
            self._decide(writing, stored)

    def commit(self) -> TableVersion:
        with suppress(DifferenceFailedError):
            return self._commit(sends_difference=True)
        return self._commit(sends_difference=False)

    def _commit(self, *, sends_difference: bool) -> TableVersion:
        sink = self._sink
        with sink.uri.connect(writes=True, may_create=True) as database:
            writing = Writing(database, database.resolve(self._destination.path))
            database.lock(writing.table, keeps_writers_out=sink.mode != "append" or self.version_read is not None)
            stored = database.columns_of(writing.table) or {}
            self._check_table(writing, stored, self._columns)
            decision, earlier = self._decide(writing, stored)
            changes = self._apply(
                decision, writing, self._schema_for(stored), sends_difference=sends_difference and bool(stored)
            )
            version = self._version(writing)
            with earlier.recording(decision):
                database.commit()
                self._committed, self.row_changes = version, changes
        return version

    def _apply(
        self, decision: Decision, writing: Writing, schema: Schema, *, sends_difference: bool
    ) -> RowChanges | None:
        if decision.stored_by:
            return RowChanges(rows_added=0, rows_removed=0)
        writing.make_columns({name: dtype for name, dtype in schema.items() if name != DELETED})
        if decision.scope is Scope.KEYS:
            assert self._sink.merging is not None
            return writing.merge(self._frames(schema), schema, self._sink.merging.on)
        partition, rows = self._destination.partition, self._new_rows or 0
        # Earlier writes are separable only if they are all that their partition holds.
        if decision.scope is Scope.WRITES and not any(write.rows for write in decision.replaced):
            writing.insert(self._frames(schema), schema)
            return RowChanges(rows_added=rows, rows_removed=0)
        replacement = Replacement(
            writing, partition, self._sink.partition_by, schema, lambda: self._frames(schema), rows
        )
        if sends_difference:
            return replacement.apply_difference()
        replacement.apply_whole()
        return None

    def _version(self, writing: Writing) -> TableVersion:
        sink, destination, rows = self._sink, self._destination, self._new_rows or 0
        is_whole = sink.mode in ("replace", "keep")
        content = content_of(rows, [staged.file.row_hash for staged in self._staged]) if is_whole else ""
        counted: int | None = rows
        if not (is_whole or destination.partition):
            counted = writing.count() if destination.writer.attempt else None  # Only Dagster shows it, so only it pays.
        return TableVersion(
            path=destination.path,
            label=sink.label(destination.path),
            version=writing.database.version(),
            schema=self._columns,
            rows=counted,
            content=content or uuid.uuid4().hex,
            source=sink.source(destination.path, [destination.partition] if destination.partition else None),
        )

    def outcome(self) -> TableVersion | None:
        return self._committed
