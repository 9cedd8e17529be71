"""A database table as a sink. Tasks stage the rows in files, and the commit sends them in one transaction."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import polars as pl

from cascade_dagster.errors import CascadeError
from cascade_dagster.frames import MIB, Batches, Schema, require_columns
from cascade_dagster.storage import leases
from cascade_dagster.storage.base import (
    DELETED,
    Destination,
    Merging,
    PartitionKey,
    Sink,
    Source,
    TableVersion,
    content_of,
)
from cascade_dagster.storage.columns import as_in_sql, check_fit, check_no_objects
from cascade_dagster.storage.databases import partitions
from cascade_dagster.storage.databases.base import Database, StoredColumn, Uri, in_sql, listed, mentions
from cascade_dagster.storage.databases.sources import Query
from cascade_dagster.storage.databases.statements import Writing
from cascade_dagster.storage.datasets import open_versions
from cascade_dagster.storage.file_sinks import Staging
from cascade_dagster.storage.formats.parquet import Parquet
from cascade_dagster.storage.manifests import Manifest, encode_schema
from cascade_dagster.storage.partition_values import inside
from cascade_dagster.storage.staging import FileWriter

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
    merging: Merging | None = None
    is_database = True

    @property
    def kind(self) -> str:
        return self.uri.kind

    def located(self, path: str) -> str:
        return path

    def place(self, path: str) -> str:
        return f"{path.removeprefix('public.')} in {self.uri.name}"

    def exists(self, path: str, partition: PartitionKey | None = None) -> bool:
        with suppress(FileNotFoundError), self.uri.connect() as database:
            columns = database.columns_of(table := database.parts_of(path))
            if not columns or partition is None or self.merging:
                return bool(columns)
            return bool(Writing(database, table).count_in(partition, self.partition_by))
        return False

    def source(self, path: str, partitions: Sequence[PartitionKey] | None) -> Source:
        own = None if self.merging or partitions is None else tuple(partitions)
        return _Table(path, self.uri, None, own, self.partition_by)

    def check(self, schema: Schema) -> None:
        require_columns(schema, filter(None, [self.partition_by]))
        check_no_objects(schema, "a database")

    def begin(self, schema: Schema, destination: Destination, cleanup: ExitStack) -> _Commit:
        return _Commit(self, schema, destination, cleanup.enter_context(leases.working_folder(destination.scratch)))


@dataclass(frozen=True)
class _Table(Query):
    """The rows of some partitions, or all."""

    partitions: tuple[PartitionKey, ...] | None = None
    partition_by: str | None = None

    def statement(self, database: Database) -> tuple[str, list[str]]:
        if (columns := database.columns_of(table := database.parts_of(self.sql))) is None:
            raise CascadeError(f"{database.name} has no table {self.sql!r}")
        whole = f"SELECT {listed(name for name in columns if name != partitions.COLUMN)} FROM {in_sql(table)}"
        if self.partitions is None:
            return whole, []
        test, values = Writing(database, table).within(self.partitions, self.partition_by, database.bound)
        return f"{whole} WHERE {test}", values


class _Commit(Staging):
    keeps_files = False

    def __init__(self, sink: DatabaseSink, schema: Schema, to: Destination, folder: str) -> None:
        self._sink, self._to, self._landed = sink, to, list[TableVersion]()
        self._partition = None if sink.merging else to.partition
        with sink.uri.connect(writes=True, may_create=True) as database:
            stored = database.columns_of(table := database.parts_of(to.path)) or {}
            shared = {name: dtype for name, dtype in schema.items() if name in stored}
            if sink.merging and sink.merging.only_deletes:  # a database needs no whole rows
                shared = {key: shared[key] for key in sink.merging.on if key in shared}
            new = sink.merging.columns(schema, shared) if sink.merging else schema
            self._check(Writing(database, table), stored, new)
        types = {name: (name in stored and stored[name].dtype) or as_in_sql(dtype) for name, dtype in new.items()}
        types |= {DELETED: pl.Boolean()} if sink.merging else {}
        layout = Manifest(file_format=Parquet.name, arrow_schema=encode_schema(types))
        super().__init__(FileWriter(folder, Parquet(), layout, types))

    def _check(self, writing: Writing, stored: Mapping[str, StoredColumn], new: Schema) -> None:
        name, mode = self._sink.place(self._to.path), self._sink.mode
        for column, dtype in new.items():
            if not (column in stored and stored[column].dtype):
                writing.database.declared(column, dtype)
        if not stored:
            return
        types = {column: own.dtype or as_in_sql(new.get(column, pl.Null())) for column, own in stored.items()}
        check_fit(name, types, new, evolve=self._sink.evolve, optional=stored)
        if self._partition and mode != "append" and not partitions.column_of(self._sink.partition_by, stored):
            raise partitions.unknown_rows(name)
        if (
            mode == "keep"
            and not writing.was_written(self._to)
            and (self._partition is None or writing.count_in(self._partition, self._sink.partition_by))
        ):
            raise CascadeError(f"{name} is already written, and mode='keep' leaves it; remove it to write anew")
        for other in writing.dependants(of_all_rows=self._partition is None) if mode == "replace" else ():
            raise CascadeError(f"replacing its rows would change those of {other}, by a foreign key; use mode='merge'")

    @property
    def _columns(self) -> Schema:
        return {name: dtype for name, dtype in self.schema.items() if name != DELETED}

    def check(self) -> None:
        with self._sink.uri.connect(writes=True, may_create=True) as database:
            table = database.parts_of(self._to.path)
            self._check(Writing(database, table), database.columns_of(table) or {}, self._columns)

    def _frames(self, *, adds_key: bool) -> Batches:
        column, partition = self._sink.partition_by, self._partition
        for rows in open_versions([self.stage(self._staged)]).batches(list(self.schema), _BATCH_BYTES):
            if partition and column and not inside(partition, rows, column).all():
                raise CascadeError(
                    f"by its {column!r}, a new row is outside the partition {partition.key}, so nothing is written"
                )
            yield rows.with_columns(pl.lit(partition.key).alias(partitions.COLUMN)) if adds_key and partition else rows

    def commit(self) -> TableVersion:
        sink, to, partition = self._sink, self._to, self._partition
        rows, hashes = sum(each.file.rows for each in self._staged), [each.file.row_hash for each in self._staged]
        content = content_of(rows, hashes)
        with sink.uri.connect(writes=True, may_create=True) as database:
            writing = Writing(database, database.parts_of(to.path))
            database.lock(writing.table, keeps_writers_out=sink.mode != "append")
            self._check(writing, stored := database.columns_of(writing.table) or {}, self._columns)
            adds_key = bool(partition) and not sink.partition_by and (not stored or partitions.COLUMN in stored)
            own: Schema = {partitions.COLUMN: pl.String()} if adds_key else {}
            writing.make_columns(self._columns | own)
            frames, schema = self._frames(adds_key=adds_key), self.schema | own
            are_read = (mentions(database.with_views(each), writing.table[-1]) for each in to.queries)
            if (
                sink.mode != "append"
                and to.writer.attempt
                and any(are_read)
                and writing.repeats(frames, schema, rows, to)
            ):
                pass
            elif sink.merging:
                writing.merge(frames, schema, sink.merging.on)
            elif sink.mode == "append":
                writing.append(frames, schema, rows, to, sink.partition_by, is_new=not stored)
            else:
                writing.delete(partition, sink.partition_by)
                writing.insert(frames, schema)
                if sink.mode == "keep" and to.writer.attempt:
                    writing.note(to, rows)
            is_whole = sink.mode in ("replace", "keep")
            counted = rows if is_whole or partition else writing.count() if to.writer.attempt else None
            source = sink.source(to.path, [partition] if partition else None)
            content = (is_whole and content) or uuid.uuid4().hex
            version = TableVersion(
                to.path, sink.place(to.path), database.version(), self._columns, counted, content, source
            )
            database.commit()
            self._landed.append(version)
        return version

    def outcome(self) -> TableVersion | None:
        return next(iter(self._landed), None)
