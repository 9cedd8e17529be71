"""A branch's copy, as Parquet, of a table in a database that it cannot copy whole, such as PostgreSQL."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import leases
from cascade_dagster.connectors.columns import as_in_sql, check_fit
from cascade_dagster.connectors.databases import ledger, partitions
from cascade_dagster.connectors.databases.base import Database, StoredColumn
from cascade_dagster.connectors.databases.names import TableName, identifiers_in, in_sql
from cascade_dagster.connectors.databases.sinks import DatabaseSink
from cascade_dagster.connectors.databases.sources import DatabaseQuery
from cascade_dagster.connectors.databases.uri import Uri
from cascade_dagster.connectors.files import commits
from cascade_dagster.connectors.files.commits import Change
from cascade_dagster.connectors.files.datasets import open_versions
from cascade_dagster.connectors.files.history import History
from cascade_dagster.connectors.files.staging import FileWriter, StagedFile
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.manifests import Manifest, Version, Write, Writer, encode_schema
from cascade_dagster.connectors.partition_values import inside
from cascade_dagster.connectors.sinks import Destination, Summary
from cascade_dagster.connectors.sources import Snapshot, Workspace
from cascade_dagster.connectors.write_policy import UNKNOWN_SINK
from cascade_dagster.driver.branches import files
from cascade_dagster.driver.branches.layout import Branch, Record, add_record
from cascade_dagster.user_code.digests import digest

_KIND = "database"
_BATCH_BYTES = 8 * MIB
_OTHER_PARTITIONS = ""
"""The partition key of the original's rows that no write of the branch has yet told apart."""


class _TableRecord(Record, frozen=True):
    location: str
    table: TableName
    key: str


@contextmanager
def _reading(uri: Uri) -> Iterator[Database]:
    try:
        database = uri.connect()
    except FileNotFoundError as error:
        raise CascadeError(f"{error}. A branch in an object store needs the original database") from None
    with database:
        yield database


def made_version(branch: Branch, uri: Uri, name: str, writer: Writer | None = None) -> Version | None:
    """Returns the branch's copy of the table, if it has written one."""
    if not branch.records(_KIND, _TableRecord):
        return None
    return files.made_version(branch.table_folder(_KIND, digest(identity(uri, name))), writer)


def identity(uri: Uri, name: str) -> str:
    with _reading(uri) as database:
        return database.identity(database.resolve(name))


def copy_read_by(branch: Branch, query: DatabaseQuery, writer: Writer) -> Version | None:
    """Returns the copy that stands for the query. Raises if only the server could run it, on the original's rows."""
    if identifiers_in(query.sql) and (version := made_version(branch, query.uri, query.sql, writer)):
        return version
    for record in branch.records(_KIND, _TableRecord):
        if not files.made_version(branch.table_folder(_KIND, record.key), writer):
            continue
        with _reading(query.uri) as database:
            if database.location == record.location and query.may_read(database, record.table):
                raise CascadeError(
                    f"this may read {'.'.join(record.table)}, which the branch keeps as Parquet, out of the database's "
                    "reach; read that table by its name alone, and filter or join it with pipes"
                )
    return None


def prepare(branch: Branch, sink: DatabaseSink, schema: Schema, destination: Destination) -> tuple[Schema, Destination]:
    """Copies the rows that the write may leave. Returns the columns to write, and the destination in the branch."""
    with ExitStack() as cleanup:
        database = cleanup.enter_context(_reading(sink.uri))
        table = database.resolve(destination.path)
        key = digest(database.identity(table))
        add_record(branch.record_path(_KIND, key), _TableRecord(database.location, table, key))
        path = branch.table_folder(_KIND, key)
        history, made = History.of(path), files.made_version(path)
        columns = database.columns_of(table) or {}
        original = None
        if columns:
            workspace = Workspace(cleanup.enter_context(leases.working_folder(destination.scratch)), cleanup)
            original = database.snapshot(f"SELECT * FROM {in_sql(table)}", [], None, workspace)
        stored = made.schema if made else _without_key(original.schema if original else {})
        if columns and not database.stores_as_told(table, ["insert", "update", "delete"]):
            raise CascadeError(
                f"a branch cannot tell what {destination.path} would hold: it is a view, or has triggers"
            )
        written = _columns_after(sink, destination.path, schema, stored, columns)

        partition = None if sink.merging else destination.partition
        seed = _Seed(sink, replace(destination, partition=partition), history, database, table)
        if made:
            seed.split_off_partition(made)
        elif original and not (sink.mode == "replace" and partition is None):
            seed.copy(original)
        else:
            files.remove_seed(history)
    copy = replace(destination, path=path, root=path, may_be_one_file=False)
    return written, files.as_read_from(copy, history) if destination.version_read(destination.sink) else copy


def _without_key(schema: Schema) -> Schema:
    return {name: dtype for name, dtype in schema.items() if name != partitions.COLUMN}


def _columns_after(
    sink: DatabaseSink, table: str, schema: Schema, stored: Schema, columns: Mapping[str, StoredColumn]
) -> Schema:
    new = sink.merging.columns(schema, stored) if sink.merging else schema
    if stored:
        check_fit(table, stored, new, evolve=sink.evolve, optional=stored)
    for name in stored.keys() - new.keys():
        if sink.merging or (name in columns and (columns[name].has_default or columns[name].is_generated)):
            raise CascadeError(
                f"only the database knows what column {name!r} of {table} would hold; in a branch, write it too"
            )
    return stored | {name: as_in_sql(dtype) for name, dtype in new.items() if name not in stored}


@dataclass(frozen=True)
class _Seed:
    """Stores the original's rows under their partition keys, so that the write policy replaces the right ones."""

    sink: DatabaseSink
    destination: Destination
    history: History
    database: Database
    table: TableName

    def copy(self, original: Snapshot) -> None:
        for cause in original.unreadable.values():
            raise CascadeError(f"a branch cannot copy {self.destination.path}: {cause}")
        shown = commits.read_state(self.history).version
        layout = Manifest(file_format=Parquet.name, arrow_schema=encode_schema(_without_key(original.schema)))
        batches = original.batches(list(original.schema), _BATCH_BYTES)
        self._commit(layout, batches, Writer(files.SEED), shown.manifest if shown else None)

    def split_off_partition(self, made: Version) -> None:
        key, manifest = self.destination.partition_key, made.manifest
        others = made.only(lambda write: write.partition_key == _OTHER_PARTITIONS)
        if key is None or not others.rows or any(write.partition_key == key for write in manifest.writes):
            return
        known = made.only(lambda write: write.partition_key != _OTHER_PARTITIONS)
        batches = open_versions([others]).batches(list(made.schema), _BATCH_BYTES)
        self._commit(known.manifest, batches, Writer("split"), manifest)

    def _commit(self, base: Manifest, batches: Batches, writer: Writer, expected: Manifest | None) -> None:
        def stage(folder: str) -> Change:
            file_writer = FileWriter(folder, Parquet(), base, base.schema)
            by_key = defaultdict[str | None, list[StagedFile]](list)
            for batch in batches:
                for key, rows in self._by_partition(batch):
                    by_key[key] += file_writer.write([rows], lambda _: Summary({}, None))
            writes = [self._write_of(key, records) for key, records in by_key.items()]
            staged = {record.file.path: record.location for records in by_key.values() for record in records}
            return Change(base.but(writes=(*writes, *base.writes)), staged)

        files.commit_unless_overtaken(self.history, writer, expected, stage)

    def _by_partition(self, rows: pl.DataFrame) -> list[tuple[str | None, pl.DataFrame]]:
        partition = self.destination.partition
        column = partitions.column_of(self.sink.partition_by, rows.columns)
        if partition is None:
            return [(None, rows)]
        if column is None and self.sink.mode != "append" and not files.made_version(self.history.path):
            raise partitions.unknown_rows(self.destination.path)
        if column is None:
            return [(_OTHER_PARTITIONS, rows)]
        if column == partitions.COLUMN:
            groups = rows.partition_by(column, as_dict=True).items()
            return [(key or _OTHER_PARTITIONS, group) for (key,), group in groups]
        is_inside = inside(partition, rows, column)
        parts = ((partition.key, rows.filter(is_inside)), (_OTHER_PARTITIONS, rows.filter(~is_inside)))
        return [(key, part) for key, part in parts if part.height]

    def _write_of(self, key: str | None, records: list[StagedFile]) -> Write:
        """The rows count as one sink's only if the database's ledger says that it wrote them all."""
        rows = sum(record.file.rows for record in records)
        entries = ledger.TableLedger(self.database, self.table).entries(ledger.partition_prefix(key)) if key else []
        sink = entries[0].sink if len(entries) == 1 and entries[0].rows == rows else UNKNOWN_SINK
        stored_files = tuple(record.file for record in records)
        return Write(sink=sink or UNKNOWN_SINK, writer=Writer(files.SEED), partition_key=key, files=stored_files)
