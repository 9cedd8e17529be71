"""A Delta or Iceberg table as a sink: applies the write policy to its files, and commits."""

from __future__ import annotations

import hashlib
import math
import random
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import Schema, contains, require_columns
from cascade_dagster.columns.widening import unite
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem, names, write_policy
from cascade_dagster.connectors.columns import as_in_sql, check_fit, check_no_objects
from cascade_dagster.connectors.files.history import real_path
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.lakes import owners
from cascade_dagster.connectors.lakes.base import ConflictError, DataFile, Lake, Note, Table, WrittenFile, types_of
from cascade_dagster.connectors.lakes.earlier_writes import EarlierWrites, rows_in
from cascade_dagster.connectors.lakes.owners import NOBODY, Names
from cascade_dagster.connectors.lakes.sources import LakeSnapshot, LakeSource
from cascade_dagster.connectors.lakes.writing import LakeWriter
from cascade_dagster.connectors.partition_values import PartitionKey
from cascade_dagster.connectors.shared_rows import count_shared_rows
from cascade_dagster.connectors.sinks import (
    FOLDER,
    ChangedFiles,
    Destination,
    MergeSpec,
    Sink,
    TableVersion,
    Transaction,
    content_of,
    version_key,
)
from cascade_dagster.connectors.sources import ReadContext, Snapshot, Source
from cascade_dagster.connectors.write_policy import EarlierWrite, OtherSinks, Scope, VersionRead

_MAX_COMMIT_ATTEMPTS = 15


@dataclass(frozen=True)
class LakeSink(Sink):
    lake: Lake
    path: str | None = None
    mode: str = "replace"
    partition_by: tuple[str, ...] = ()
    evolve: bool = False
    merging: MergeSpec | None = None
    other_sinks: OtherSinks = field(default=OtherSinks(), repr=False)
    key_columns: tuple[str, ...] = field(default=(), repr=False)
    """The columns that are known to say a row's partition. Other programs' files can be replaced by their values."""

    @property
    def folder_columns(self) -> tuple[str, ...]:
        return self.partition_by

    @property
    def kind(self) -> str:
        return self.lake.kind

    def located(self, path: str) -> str:
        return self.lake.located(path)

    @property
    def library_bytes(self) -> int:
        return self.lake.library_bytes

    @property
    def _has_catalog(self) -> bool:
        return self.kind != "delta"

    def place_kind(self, path: str) -> str:
        return f"{self.kind} {path.lower()}" if self._has_catalog else FOLDER

    def place(self, path: str) -> str:
        """Returns the table's folder, or the one that its catalog would give it."""
        if not self._has_catalog:
            return real_path(path)
        table = self.lake.open(path)
        return real_path(table.location or table.layout({"any": pl.Int64()}, (), "replace").folder)

    def at_path(self) -> Sink:
        if not self._has_catalog:
            return self
        if self.mode == "replace_partitions" and not self.partition_by:
            raise CascadeError(
                "at a path, mode='replace_partitions' needs partition_by=, since there is no table to ask"
            )
        return FileSink(
            mode=self.mode,
            partition_by=self.partition_by if self.mode == "replace_partitions" else (),
            evolve=self.evolve,
            merging=self.merging,
            other_sinks=self.other_sinks,
        )

    def note_version_read(
        self, source: Source, destination: Destination, reader: ReadContext, *, feeds_other_outputs: bool
    ) -> None:
        if not isinstance(source, LakeSource) or source.version is not None:
            return
        if source.partitions is not None and not destination.is_among(source.partitions):
            return
        path, other = destination.path, replace(self, lake=source.lake)
        other_path = other.located(reader.filled(source.paths[0]))
        is_spelled_alike = (other.lake, other_path) == (self.lake, path)
        if is_spelled_alike or (
            other.place_kind(other_path) == self.place_kind(path) and other.place(other_path) == self.place(path)
        ):
            reader.once(version_key(destination.sink), lambda: VersionRead(_version_name(self.lake.open(path))))

    def exists(self, path: str, partition: PartitionKey | None = None) -> bool:
        table = self.lake.open(path)
        if partition is None or self.merging or table.version is None:
            return table.version is not None
        return bool(owners.files_of_partitions(table, [partition]))

    def source(self, path: str, partitions: Sequence[PartitionKey] | None, version: int | None = None) -> Source:
        keys = None if self.merging or partitions is None else tuple(partitions)
        return LakeSource((path.replace("{", "{{").replace("}", "}}"),), self.lake, version, keys)

    def check(self, schema: Schema) -> None:
        require_columns(schema, self.partition_by)
        check_no_objects(schema, self.kind.title())
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: isinstance(leaf, self.lake.unstorable)):
                raise CascadeError(f"{self.kind.title()} has no type for column {name!r}, which is {dtype}; convert it")

    def begin(self, schema: Schema, destination: Destination, cleanup: ExitStack) -> Transaction:
        transaction = _LakeTransaction(self, schema, destination)
        cleanup.callback(transaction.abort)
        return transaction


class _LakeTransaction(Transaction):
    def __init__(self, sink: LakeSink, schema: Schema, destination: Destination) -> None:
        if sink.merging:  # Its rows belong to their keys, and to no partition.
            destination = replace(destination, partition=None)
        self._sink = sink
        self._destination = destination
        self._initial_table = table = sink.lake.open(destination.path)
        self._key = key = destination.partition_key
        self._partitions = [destination.partition] if destination.partition else []
        self._replaces_all = sink.mode in ("replace", "keep") and key is None
        self.can_reuse_committed_files = sink.mode in ("replace", "replace_partitions")
        self._mode = sink.mode
        """What the commit does in the table's own terms, which know no partition keys."""
        if self._replaces_all:
            self._mode = "replace"
        elif sink.mode == "replace":
            self._mode = "replace_partitions"
        columns = self._columns_after(sink.merging.columns(schema, table.schema) if sink.merging else schema)
        layout = table.layout(columns, sink.partition_by, self._mode)
        if sink.mode == "replace_partitions" and not layout.partition_by:
            raise CascadeError("mode='replace_partitions' needs partition_by=, to say which folders it replaces")
        self._tag = owners.tag_of_run(destination.writer) if key is None else owners.tag(destination.sink, key)
        file_tags = Names(
            partition=NOBODY if key is None else owners.tag(key),
            append=self._tag if sink.mode == "append" else NOBODY,
            attempt=Names.attempt_of(destination.writer),
            transaction=uuid.uuid4().hex[:12],
        )
        self.schema = types_of(layout.schema)
        self._writer = LakeWriter(layout, self.schema, file_tags)
        self._written: list[WrittenFile] = []
        self._rewritten: Collection[str] = ()
        self._may_have_committed = False
        self._new_rows: int | None = None
        self._shared_rows: dict[tuple[str, ...], int] = {}
        self._decide(self._initial_table)
        filesystem.make_folder(layout.folder)

    def _columns_after(self, new: Schema) -> Schema:
        """Returns the table's columns after the write. Raises if the new rows do not fit it."""
        table, stored = self._initial_table, self._initial_table.schema
        as_stored = {name: as_in_sql(dtype) for name, dtype in new.items()}
        if self._replaces_all or not stored:
            columns = {
                name: stored.get(name, dtype) if dtype == pl.Null else dtype for name, dtype in as_stored.items()
            }
        else:
            for name, column in table.columns.items():
                if cause := column.unreadable or table.refused.get(name):
                    raise CascadeError(f"cannot write to {table.name}: {cause}")
            check_fit(table.name, stored, new, evolve=self._sink.evolve)
            united, conflicts = unite([("", stored, True), ("", as_stored, True)], {})
            columns = united | {name: stored[name] for name in conflicts} if self._sink.evolve else stored
        for name, dtype in columns.items():
            if contains(dtype, lambda leaf: leaf == pl.Null):
                raise CascadeError(f"column {name!r} has only nulls, and so no type for the table; cast it")
        return columns

    @property
    def task_writer(self) -> LakeWriter:
        return self._writer

    def paths(self) -> Sequence[str]:
        folder = self._writer.layout.folder
        return [] if filesystem.is_remote(folder) else [folder]

    def merged_into(self) -> Snapshot | None:
        return (
            None
            if self._initial_table.version is None
            else LakeSnapshot.of(self._initial_table, self._initial_table.files)
        )

    def rewrites(self, identities: Collection[str]) -> None:
        chosen = LakeSnapshot.of(self._initial_table, self._initial_table.files).only(identities).chosen
        self._rewritten = {file.path for file in chosen.values()}

    def stage(self, records: Sequence[Any]) -> None:
        self._written = list(records)
        self._new_rows = sum(file.rows for file in self._written)

    def committed_files(self, records: Sequence[WrittenFile]) -> list[WrittenFile]:
        return [record.as_receipt() for record in records]

    def reuse_files(self, records: Sequence[WrittenFile]) -> Sequence[WrittenFile] | None:
        return records if all(record.path in self._reusable_paths for record in records) else None

    @cached_property
    def _reusable_paths(self) -> set[str]:
        """Delta removes a file with deleted rows only along with all the others."""
        table = self._initial_table
        if table.schema != self.schema or (self._sink.kind == "delta" and any(file.deleted for file in table.files)):
            return set()
        return {file.path for file in table.files if not file.deleted}

    @property
    def version_read(self) -> VersionRead | None:
        return self._destination.version_read(self._destination.sink)

    def check(self) -> None:
        self._change(self._sink.lake.open(self._destination.path))

    def _note(self, written: Sequence[WrittenFile]) -> Note:
        rows = sum(file.rows for file in written)
        return Note(
            writer=self._destination.writer,
            sink=self._destination.sink,
            mode=self._mode,
            tag=self._tag,
            rows=rows,
            content=content_of(rows, [file.row_hash for file in written]),
            id=self._writer.names.transaction,
            logic=self._destination.logic,
        )

    def commit(self) -> TableVersion:
        layout = self._writer.layout
        paths = (path for file in self._written if file.is_new for path in names.upwards(file.path))
        filesystem.sync_all({path for path in paths if path.startswith(layout.folder)})
        for attempt in range(_MAX_COMMIT_ATTEMPTS):
            table = self._sink.lake.open(self._destination.path)
            if self._has_committed(table):
                return self._version(table)
            change = self._change(table)
            added = [file for file in change.written if file.is_new]
            self.changed_files = self._changed_files(table, change.removed, added)
            if not (added or change.removed or table.schema != self.schema):
                return self._version(table)
            try:
                self._may_have_committed = True
                table.commit(layout, added, change.removed, self._note(change.written), change.lasting_notes)
                break
            except ConflictError:
                if attempt == _MAX_COMMIT_ATTEMPTS - 1:
                    raise
                time.sleep(random.uniform(0, 0.02 * 1.5**attempt))
        committed = self.outcome()
        assert committed is not None
        return committed

    def _changed_files(
        self, table: Table, removed: Sequence[DataFile], added: Sequence[WrittenFile]
    ) -> ChangedFiles | None:
        if any(file.rows is None for file in removed) or (removed and table.schema != self.schema):
            return None
        return ChangedFiles(
            removed_rows=sum(file.live_rows or 0 for file in removed),
            added_rows=sum(file.rows for file in added),
            open_removed=lambda: LakeSnapshot.of(table, removed),
            open_added=lambda: LakeSnapshot.of(table, map(self._as_data_file, added)),
        )

    def _has_committed(self, table: Table) -> bool:
        return self._may_have_committed and self._committed_version(table) is not None

    def _committed_version(self, table: Table) -> int | None:
        version = table.version
        for previous, note in table.commits():
            if version == self._initial_table.version:
                break
            if note and note.id == self._writer.names.transaction:
                return version
            version = previous
        return None

    def outcome(self) -> TableVersion | None:
        table = self._sink.lake.open(self._destination.path)
        if (version := self._committed_version(table)) is None:
            return None
        return self._version(
            table if version == table.version else self._sink.lake.open(self._destination.path, version)
        )

    def _version(self, table: Table) -> TableVersion:
        self._may_have_committed = True
        files = table.files if self._key is None else owners.tagged(table, self._key)
        is_whole = self._sink.mode in ("replace", "keep")
        counts = [file.live_rows for file in files]
        return TableVersion(
            path=self._destination.path,
            label=table.name,
            version=str(table.version),
            schema=table.schema,
            rows=None if None in counts else sum(filter(None, counts)),
            content=(is_whole and self._note(self._written).content)
            or repr(sorted((file.path, file.live_rows) for file in files)),
            source=self._sink.source(self._destination.path, self._partitions or None, table.version),
        )

    def abort(self) -> None:
        """Files that a commit may list are left to the table's own clean-up."""
        with suppress(OSError, CascadeError):
            if not self._may_have_committed:
                paths = (entry.path for entry in filesystem.files_below(self._writer.layout.folder))
                filesystem.remove(*(path for path in paths if Names.of(path) == self._writer.names))
                if self._initial_table.version is None:
                    filesystem.remove_empty_folders(self._writer.layout.folder)

    def _decide(self, table: Table) -> tuple[write_policy.Decision, EarlierWrites]:
        """Asks the write policy about a commit on top of this version."""
        new = self._destination.new_write(self._sink, table.name, self._new_rows)
        if self._sink.merging:
            new = replace(new, merged_version=_version_name(self._initial_table))
        earlier = EarlierWrites(table, new, lambda stored: self._count_shared_rows(table, stored))
        read = self.version_read
        current = [_version_name(table)] if read or self._sink.merging else []
        return write_policy.decide(new, self._writes_in(table, earlier), read, current), earlier

    def _writes_in(self, table: Table, earlier: EarlierWrites) -> list[EarlierWrite]:
        """Only an append and `keep` depend on who wrote the stored rows."""
        if table.version is None:
            return []
        if self._sink.mode == "append":
            return earlier.appends_of_run() if self._key is None else earlier.of_partition()
        if self._sink.mode == "keep" and self._key is None:
            return earlier.holding(table.files) or [earlier.last_commit()]
        if self._sink.mode == "keep":
            return earlier.holding(owners.files_of_partitions(table, self._partitions))
        return []

    def _count_shared_rows(self, table: Table, stored: Sequence[DataFile]) -> int:
        if not self._new_rows or any(file.deleted for file in stored):
            return 0
        paths = tuple(file.path for file in stored)
        if paths not in self._shared_rows:
            both = LakeSnapshot.of(table, stored), LakeSnapshot.of(table, map(self._as_data_file, self._written))
            self._shared_rows[paths] = count_shared_rows(*both, rows_in(stored), self._new_rows)
        return self._shared_rows[paths]

    def _as_data_file(self, file: WrittenFile) -> DataFile:
        layout = self._writer.layout
        values = zip(layout.partition_by, file.partition, strict=True)
        constants = {field.column: value for field, value in values if field.column in layout.omitted}
        return DataFile(file.path, file.size, file.rows, constants=constants)

    def _change(self, table: Table) -> _Change:
        """Returns what a commit on top of this version does. Raises if there can be none."""
        decision, earlier = self._decide(table)
        written = [] if decision.stored_by else self._written
        reused = {file.path for file in written if not file.is_new}
        self._check_files_fit(table, reused)
        match decision.scope:
            case Scope.TABLE:
                replaced = list(table.files)
            case Scope.PARTITION:
                replaced = self._in_partition(table, earlier)
            case Scope.FOLDERS:
                replaced = self._in_new_folders(table, earlier)
            case Scope.KEYS:
                replaced = [file for file in table.files if file.path in self._rewritten]
            case Scope.WRITES:
                replaced = [file for write in decision.replaced for file in earlier.files_of[write]]
        removed = [file for file in replaced if file.path not in reused]
        notes = self._notes_of_foreign_values(table)
        if self._key is not None:
            notes |= self._row_counts(table, written, replaced, earlier, decision.scope)
        elif self._sink.mode == "append":
            notes |= owners.notes_of_append(
                self._destination.sink, self._destination.writer, sum(file.rows for file in written)
            )
        return _Change(written, removed, notes)

    def _check_files_fit(self, table: Table, reused: set[str]) -> None:
        """The tasks wrote for the table as it was at the start."""
        fits = reused <= {file.path for file in table.files if not file.deleted}
        if table.version not in (self._initial_table.version, None):
            layout = table.layout(self.schema, self._sink.partition_by, self._mode)
            fits &= table.schema in (self._initial_table.schema, self.schema)
            fits &= replace(self._writer, layout=layout).deciding_settings == self._writer.deciding_settings
        if not fits:
            raise CascadeError(f"another writer changed {table.name} during the run, which wrote nothing; run again")

    @property
    def _holds_partition_key(self) -> dict[str, bool]:
        """For each partition column, whether every new row has the partition key in it."""
        values = pl.DataFrame(
            [
                pl.Series(field.column, [file.partition[position] for file in self._written], self.schema[field.column])
                for position, field in enumerate(self._writer.layout.partition_by)
                if not field.transform
            ]
        )
        return {name: owners.in_partitions(self._partitions, values, name).all() for name in values.columns}

    def _key_columns(self, table: Table) -> list[str] | None:
        """Returns the partition columns that may say a row's partition, or None if no new rows can tell."""
        possible = [
            name for name, has_key in self._holds_partition_key.items() if has_key and owners.may_hold_keys(table, name)
        ]
        known = [name for name in possible if name in self._sink.key_columns]
        return known or (possible if self._written else None)

    def _notes_of_foreign_values(self, table: Table) -> dict[str, int]:
        """Returns metadata to store, which names the columns in which a partition's rows differ from its key."""
        if self._key is None:
            columns = (field.column for field in self._writer.layout.partition_by if self._replaces_all)
            return {owners.tag_of_strays(name): 0 for name in columns if not owners.may_hold_keys(table, name)}
        strays = (
            name
            for name, has_key in self._holds_partition_key.items()
            if not has_key and owners.may_hold_keys(table, name)
        )
        return dict.fromkeys(map(owners.tag_of_strays, strays), 1)

    def _row_counts(
        self,
        table: Table,
        written: Sequence[WrittenFile],
        replaced: Sequence[DataFile],
        earlier: EarlierWrites,
        scope: Scope,
    ) -> dict[str, int]:
        """Returns lasting notes of the rows that the partition, and each append to it, has after the commit."""
        assert self._key is not None
        gone = {file.path for file in replaced} | {file.path for file in written}
        staying = [file for file in owners.tagged(table, self._key) if file.path not in gone]
        new_rows, rewritten_rows = sum(file.rows for file in written), 0
        if scope is not Scope.PARTITION:
            unnamed = (file for file in replaced if not owners.is_of_a_partition(file))
            rewritten_rows = max(0, earlier.rewritten_rows - rows_in(unnamed))
        counts = {owners.tag_of_partition_rows(self._key): rows_in(staying) + new_rows + rewritten_rows}
        if self._sink.mode == "append":
            for sink in (*self._sink.other_sinks.formerly, self._destination.sink):
                tag = owners.tag(sink, self._key)
                counts[tag] = rows_in(owners.appended(staying, tag))
            counts[self._tag] += new_rows
        return counts

    def _in_partition(self, table: Table, earlier: EarlierWrites) -> list[DataFile]:
        """Returns the partition's files.

        A column may match the key by chance, so a match alone never replaces another program's file.
        """
        assert self._key is not None
        columns = self._key_columns(table)
        inside = owners.files_of_partitions(table, self._partitions, columns)
        unnamed = [file for file in inside if not owners.is_of_a_partition(file)]
        is_column_known = bool(columns) and set(columns or ()) <= set(self._sink.key_columns)
        if unnamed and not is_column_known and not earlier.are_rewritten_rows(unnamed):
            raise owners.unproven_partition_error(
                table, unnamed[0], self._key, next(iter(columns or unnamed[0].constants))
            )
        return inside

    def _in_new_folders(self, table: Table, earlier: EarlierWrites) -> list[DataFile]:
        if any(file.partition is None for file in table.files):
            raise CascadeError(f"{table.name} has files of an earlier partitioning, whose rows cannot be told apart")
        new_folders = {_comparable(table.partition_of(file)) for file in self._written}
        inside = [file for file in table.files if _comparable(file.partition) in new_folders]
        if self._key is None:
            return inside
        are_all_named = all(map(owners.is_of_a_partition, inside))
        of_partition = owners.tagged(table, self._key) if are_all_named else self._in_partition(table, earlier)
        paths = {file.path for file in of_partition}
        return [file for file in inside if file.path in paths]


@dataclass(frozen=True)
class _Change:
    written: Sequence[WrittenFile]
    removed: Sequence[DataFile]
    lasting_notes: dict[str, int]


def _version_name(table: Table) -> str:
    """Returns a digest of its files, so that a commit which only adds a column or a property changes nothing."""
    digest = hashlib.sha256()
    for file in sorted(table.files, key=lambda file: file.path):
        digest.update(f"{file.path}\0{len(file.deleted)}\0".encode() + file.deleted)
    return digest.hexdigest()


def _comparable(partition: Any) -> tuple[Any, ...]:
    return tuple("NaN" if isinstance(value, float) and math.isnan(value) else value for value in partition)
