"""Files as a sink: applies the write policy to an output's manifest, and checks that old and new rows fit."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial

import msgspec
import polars as pl

from cascade_dagster.columns.frames import MIB, Schema, Size, contains, require_columns
from cascade_dagster.columns.widening import unite
from cascade_dagster.common.concurrency import both
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem, names, write_policy
from cascade_dagster.connectors.files import buckets, commits, folders, retention
from cascade_dagster.connectors.files.commits import Change
from cascade_dagster.connectors.files.datasets import open_versions
from cascade_dagster.connectors.files.history import History, State, is_output, real_path
from cascade_dagster.connectors.files.staging import FileWriter, StagedFile, Staging, staged_version
from cascade_dagster.connectors.formats.base import WritableFormat
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.manifests import Buckets, Manifest, StoredFile, Version, Write, encode_schema
from cascade_dagster.connectors.partition_values import PartitionKey
from cascade_dagster.connectors.shared_rows import count_shared_rows
from cascade_dagster.connectors.sinks import ChangedFiles, Destination, MergeSpec, Sink, Summary, Transaction
from cascade_dagster.connectors.sources import Snapshot
from cascade_dagster.connectors.write_policy import UNKNOWN_SINK, EarlierWrite, OtherSinks, Scope, VersionRead

MODES = ("replace", "keep", "append", "replace_partitions", "merge")
_REWRITE_BATCH_BYTES = 8 * MIB


@dataclass(frozen=True)
class FileSink(Sink):
    path: str | None = None
    format: WritableFormat = field(default_factory=Parquet)
    mode: str = "replace"
    partition_by: tuple[str, ...] = ()
    buckets: Buckets | None = None
    evolve: bool = False
    merging: MergeSpec | None = field(default=None, repr=False)
    other_sinks: OtherSinks = field(default=OtherSinks(), repr=False)

    @property
    def folder_columns(self) -> tuple[str, ...]:
        return self.partition_by

    @property
    def kind(self) -> str:
        return self.format.name

    @property
    def reads_back(self) -> bool:
        return self == FileSink(self.path)

    def place(self, path: str) -> str:
        return real_path(path)

    def exists(self, path: str, partition: PartitionKey | None = None) -> bool:
        return is_output(path)

    def check(self, schema: Schema) -> None:
        require_columns(schema, self.partition_by)
        if len(self.partition_by) == len(schema):
            raise CascadeError("partition_by takes every column, which leaves none for the files")
        for name in self.partition_by:
            folders.check_type(name, schema[name])
        if self.buckets:
            require_columns(schema, [self.buckets.column])
            buckets.check_type(self.buckets.column, schema[self.buckets.column])
        for name, dtype in schema.items():
            if contains(dtype, lambda leaf: leaf in (pl.Int128, pl.UInt128)):
                raise CascadeError(f"few readers can open 128-bit integers; cast column {name!r} to pl.Decimal(38, 0)")
        self.format.check({name: dtype for name, dtype in schema.items() if name not in self.partition_by})

    def layout(self, schema: Schema, destination: Destination) -> Manifest:
        is_plain = self.mode == "replace" and not self.partition_by and not self.buckets
        has_suffix = destination.path.lower().endswith(self.format.suffixes)
        return Manifest(
            file_format=self.format.name,
            format_options=self.format.options,
            arrow_schema=encode_schema(schema),
            partition_by=self.partition_by,
            buckets=self.buckets,
            is_single_file=is_plain and has_suffix and destination.may_be_one_file,
        )

    def begin(self, schema: Schema, destination: Destination, cleanup: ExitStack) -> Transaction:
        if self.merging:  # Its rows belong to their keys, and to no partition.
            return _MergeTransaction(self, schema, replace(destination, partition=None), cleanup)
        return _FileTransaction(self, schema, destination, cleanup)


class HandOff(FileSink):
    """Rows on their way to a later op. They stay where the tasks wrote them, and no commit makes them an output."""

    def begin(self, schema: Schema, destination: Destination, cleanup: ExitStack) -> Transaction:
        return Staging(self.open_writer(schema, destination))

    def open_writer(self, schema: Schema, destination: Destination) -> FileWriter:
        filesystem.make_folder(destination.path, private=True)
        return FileWriter(destination.path, self.format, self.layout(schema, destination), schema)


class _FileTransaction(Staging):
    """Commits the staged files to an output, beside the old writes that the write policy leaves."""

    def __init__(self, sink: FileSink, schema: Schema, destination: Destination, cleanup: ExitStack) -> None:
        self._sink = sink
        self._destination = destination
        self._commit_id = commits.new_commit_id()
        self._history = History.of(destination.path, destination.root)
        staging = cache(lambda: cleanup.enter_context(commits.staging_folder(self._history)))
        if self._history.is_remote:  # On a disk, a write that is refused must leave no folder behind.
            state, _ = both(lambda: commits.read_state(self._history), staging)
        else:
            state = commits.read_state(self._history)
        self._initial_state = state
        if sink.merging:
            schema = sink.merging.columns(schema, state.version.schema if state.version else None)
        self._new_schema = schema
        self._layout = sink.layout(schema, destination)
        self._staged = []
        self._committed: dict[str, StagedFile] = {}
        """After the commit: each file's record in the output, by the path that it was staged under."""
        self._replaced_version: Version | None = None
        self._shared_rows: dict[tuple[StoredFile, ...], int] = {}
        if state.version is None:
            _check_not_nested(destination)
        stored_schema = self._schema_after(state, self._surviving_writes(state), may_have_rows=True)
        layout = self._layout
        if list(stored_schema.items()) != list(schema.items()):
            layout = layout.but(arrow_schema=encode_schema(stored_schema))
        folder = staging()
        # Among other partitions' folders, a file without any would break a reader of them all.
        omits_empty_file = bool(sink.partition_by) and destination.root != destination.path
        super().__init__(FileWriter(folder, sink.format, layout, stored_schema, omits_empty_file))

    @property
    def version_read(self) -> VersionRead | None:
        return self._destination.version_read(self._history.path)

    @property
    def _merged_version(self) -> str | None:
        return None

    def check(self) -> None:
        state = commits.read_state(self._history)
        self._schema_after(state, self._surviving_writes(state))

    def commit(self) -> Version:
        version = self._replaced_version = self._version_if_unchanged()
        if version is None:
            version = commits.commit(self._history, self._commit_id, self._destination.writer, self._change)
        # Given no listing, the history names the places to which the commit has moved the files that it replaced.
        replaced = self._replaced_version and self._history.version(self._replaced_version.manifest, {})
        self.changed_files = _changed_files(replaced or version.with_writes([]), version)
        write = self._last_write_of_sink(version.manifest)
        # Files that were rewritten with other columns are no longer what the tasks would write.
        if write and len(write.files) == len(self._staged) and version.schema == self._new_schema:
            for record, file in zip(self._staged, write.files, strict=True):
                etag = version.etags.get(file.path, "")
                self._committed[record.file.path] = replace(record, file=file, etag=etag, is_committed=True)
        return replace(version, path=self._destination.path)

    def outcome(self) -> Version | None:
        version = commits.outcome(self._history, self._commit_id)
        return version and replace(version, path=self._destination.path)

    def tidy(self, retention_seconds: float) -> None:
        commits.import_neighbours(self._history, self._destination.pattern)
        retention.remove_superseded(self._history, retention_seconds)

    def committed_files(self, records: Sequence[StagedFile]) -> list[StagedFile] | None:
        if not self._committed:
            return None
        # `stage` has left out files without rows.
        return [self._committed[record.file.path] for record in records if record.file.path in self._committed]

    @property
    def committed_identities(self) -> Mapping[str, str]:
        if not self._committed:
            return {}
        return {record.identity: self._committed[record.file.path].identity for record in self._staged}

    def _reuse_committed(self, record: StagedFile) -> StagedFile | None:
        version, file = self._reusable_version, record.file
        if version is None or file.path not in version.entries or version.etags.get(file.path) != record.etag:
            return None
        location = version.entries[file.path].path
        if self._sink.mode == "append":  # It adds the same rows under a new name.
            file = msgspec.structs.replace(file, path=f"{file.folder}_{os.urandom(16).hex()}.staged")
        return replace(record, location=location, file=file)

    @cached_property
    def _reusable_version(self) -> Version | None:
        version = self._initial_state.version
        return version if version and version.schema == self._new_schema else None

    def _last_write_of_sink(self, manifest: Manifest) -> Write | None:
        for write in reversed(manifest.writes):
            if write.sink == self._destination.sink and write.partition_key == self._destination.partition_key:
                return write
        return None

    def _version_if_unchanged(self) -> Version | None:
        """Returns the current version, if the commit would only put its own files back."""
        if not self._staged or not all(record.is_committed for record in self._staged) or self._sink.mode == "append":
            return None
        state = commits.read_state(self._history)
        surviving, version = self._surviving_writes(state), state.version
        if version is None or version.lost:
            return None
        last_write = self._last_write_of_sink(version.manifest)
        if last_write is None or list(last_write.files) != [record.file for record in self._staged]:
            return None
        return version if surviving == [write for write in version.manifest.writes if write is not last_write] else None

    def _as_earlier_write(self, version: Version, write: Write) -> EarlierWrite:
        sink, step = write.sink, self._destination.writer.step
        if not sink:  # An imported write does not name its sink, but its step tells flows apart.
            is_same_flow = write.writer.step in ("", step) or not step
            sink = self._destination.sink if is_same_flow else UNKNOWN_SINK
        return EarlierWrite(
            writer=write.writer,
            sink=sink,
            logic=write.logic,
            partition_key=write.partition_key,
            rows=write.rows,
            count_shared_rows=partial(self._count_shared_rows, version, write),
        )

    def _count_shared_rows(self, version: Version, write: Write) -> int:
        if not (write.rows and self._new_rows):
            return 0
        if write.files not in self._shared_rows:
            stored = open_versions([version.only(lambda other: other is write)])
            new = open_versions([staged_version(self._destination.path, self._writer.layout, self._staged)])
            self._shared_rows[write.files] = count_shared_rows(stored, new, write.rows, self._new_rows)
        return self._shared_rows[write.files]

    def _decide(self, state: State) -> tuple[Scope, list[Write]]:
        """Asks the write policy. Returns the commit's scope, and the old writes that it does not replace whole."""
        writer, old, version_read = self._destination.writer, state.version, self.version_read
        writes = {self._as_earlier_write(old, write): write for write in old.manifest.writes} if old else {}
        earlier = list(writes)
        if old and self._sink.mode == "append" and writer.is_retry and writer.run_tag in old.manifest.applied_runs:
            earlier.append(write_policy.rewritten_attempt(writer))
        current_names = [retention.version_name(old.manifest if old else None)]
        if version_read and writer.is_retry:
            visible = retention.visible_to(writer, self._history, state)
            current_names.append(retention.version_name(visible.manifest if visible else None))
        new = self._destination.new_write(self._sink, self._destination.path, self._new_rows)
        new = replace(new, merged_version=self._merged_version)
        decision = write_policy.decide(new, earlier, version_read, current_names)
        if decision.stored_by:
            self._staged = []
        replaced = set(decision.replaced)
        return decision.scope, [write for facts, write in writes.items() if facts not in replaced]

    def _surviving_writes(self, state: State) -> list[Write]:
        """Returns the old writes, with the files that the commit leaves. Raises if the output refuses the new rows."""
        retention.check_no_foreign_files(self._history, state)
        scope, writes = self._decide(state)
        path, old, key = self._destination.path, state.version, self._destination.partition_key
        if old is None:
            return []
        is_removed = self._removal_test(scope)
        surviving = []
        for write in writes:
            is_in_scope = key in (None, write.partition_key)
            files = [file for file in write.files if file.rows and not (is_in_scope and is_removed(file))]
            # Without files, a write matters only as the record that its partition was written.
            if files or write.partition_key is not None:
                surviving.append(write.with_files(files))
        if key is not None and any(write.partition_key is None for write in surviving):
            raise CascadeError(f"{path} holds rows that belong to no partition; remove it, or choose another path")

        lost = old.with_writes(surviving).lost
        # Beside files that the manifest does not list, a lost one may only have been moved, and would be deleted.
        if not lost and not state.is_unrecorded and not state.engine_files.keys() <= old.manifest.files_by_name.keys():
            lost = old.lost
        may_replace_them = scope is Scope.TABLE or (scope is Scope.FOLDERS and not self._staged)
        if lost and not may_replace_them:
            raise CascadeError(f"{lost[0]} is missing from a stored output, or was changed; restore or replace it")
        return surviving

    def _removal_test(self, scope: Scope) -> Callable[[StoredFile], bool]:
        """Returns a test of whether the commit removes a file, for the writes that it does not replace whole."""
        new_folders = {record.file.folder for record in self._staged if record.file.rows}
        return lambda file: scope is Scope.FOLDERS and file.folder in new_folders

    def _applied_runs(self, old: Manifest, surviving: Sequence[Write]) -> tuple[str, ...]:
        """Adds the appends that lose files in this commit, and this run if it rewrites what it has read."""
        writer, tags = self._destination.writer, list(old.applied_runs)
        surviving_paths = {file.path for write in surviving for file in write.files}
        for write in old.writes:
            is_others_append = write.is_append and write.partition_key is None and not writer.repeats(write.writer)
            if is_others_append and any(file.rows and file.path not in surviving_paths for file in write.files):
                tags.append(write.writer.run_tag)
        if self.version_read and self._sink.mode != "append":
            tags.append(writer.run_tag)
        return tuple(dict.fromkeys(tags))

    def _schema_after(self, state: State, surviving: Sequence[Write], *, may_have_rows: bool = False) -> Schema:
        """Returns the output's columns after the commit. Raises if the new rows do not fit the surviving ones."""
        new = self._new_schema
        if state.version is None or not any(write.files for write in surviving):
            return new
        old, path = state.version.manifest, self._destination.path
        if old.is_single_file or self._layout.is_single_file:
            raise CascadeError(f"{path} would be one file, and yet keep rows of another write; choose another path")
        for setting in ("file_format", "format_options", "partition_by", "buckets"):
            if getattr(old, setting) != getattr(self._layout, setting):
                raise CascadeError(
                    f"the rows that stay in {path} have the {setting.replace('_', ' ')} {getattr(old, setting)}, and "
                    f"the new ones {getattr(self._layout, setting)}; write to another path, or remove the old output"
                )
        stored = old.schema
        has_rows = may_have_rows or any(record.file.rows for record in self._staged)
        schema, conflicts = unite([("the stored rows", stored, True), ("the new ones", new, has_rows)], {})
        if conflicts:
            advice = "cast the column, or write to another path"
        elif not self._sink.evolve and (schema != stored or schema.keys() != new.keys()):
            advice = "pass evolve=True to add or widen columns"
        else:
            self._sink.check(schema)
            return schema
        raise CascadeError(f"the rows that stay in {path} have the schema {stored}, and the new ones {new}; {advice}")

    def _tokens_after(self, surviving: Mapping[int, str], new: Mapping[int, str]) -> dict[int, str]:
        for token, meaning in new.items():
            if surviving.get(token, meaning) != meaning:
                raise CascadeError(
                    f"token {token} means {surviving[token]} in the rows that stay in {self._destination.path}"
                )
        return {**surviving, **new}

    def _check_reused_files_exist(self, state: State) -> None:
        present = state.version.entries if state.version else {}
        for record in self._staged:
            if not record.is_committed or record.file.path in present:
                continue
            if not (filesystem.stat(record.location) or filesystem.stat(self._history.kept(record.file))):
                raise CascadeError(
                    f"another run has replaced {self._destination.path}, whose files this one meant to keep; run again"
                )

    def _change(self, state: State) -> Change:
        """Returns what a commit on top of this state does. Raises if there can be none."""
        destination, old = self._destination, state.version
        self._replaced_version = old
        surviving = self._surviving_writes(state)
        has_old_files = any(write.files for write in surviving)
        schema = self._schema_after(state, surviving)
        new = staged_version(destination.path, self._writer.layout, self._staged)
        tokens = self._tokens_after(old.manifest.tokens if old and has_old_files else {}, new.manifest.tokens)
        self._check_reused_files_exist(state)
        new_write = Write(
            sink=destination.sink,
            writer=destination.writer,
            partition_key=destination.partition_key,
            is_append=self._sink.mode == "append",
            logic=destination.logic,
            files=tuple(file for file in new.manifest.files if file.rows or not has_old_files),
        )
        locations = {file.path: new.entries[file.path].path for file in new_write.files}

        def in_schema(version: Version, write: Write) -> Write:
            if not write.files or list(version.schema.items()) == list(schema.items()):
                return write
            records = [self._rewritten(version, file, schema, tokens) for file in write.files]
            locations.update({record.file.path: record.location for record in records})
            return write.with_files(record.file for record in records)

        old_writes = surviving
        if old and has_old_files and list(old.schema.items()) != list(schema.items()):
            old_writes = [in_schema(old, write) for write in surviving]
        manifest = self._layout.but(
            arrow_schema=encode_schema(schema),
            tokens=tokens,
            writes=(*old_writes, in_schema(new, new_write)),
            applied_runs=self._applied_runs(old.manifest, surviving) if old else (),
        )
        return Change(manifest, locations)

    def _rewritten(self, version: Version, file: StoredFile, schema: Schema, tokens: dict[int, str]) -> StagedFile:
        """Other readers take a folder's columns from one of its files, and would drop or round what that lacks."""
        only_this_file = version.with_writes([version.manifest.writes[0].with_files([file])])
        batches = open_versions([only_this_file], schema).batches(list(schema), _REWRITE_BATCH_BYTES)
        frames = batches if file.rows else iter([pl.DataFrame(schema=schema)])
        record = self._writer.write_file(frames, lambda _: Summary(tokens, None), file.folder, file.bucket)
        return replace(record, file=msgspec.structs.replace(record.file, row_hash=file.row_hash))


class _MergeTransaction(_FileTransaction):
    """The tasks write the new rows, and the surviving rows of the files that it rewrites."""

    _rewritten_paths: Collection[str] = ()

    def __init__(self, sink: FileSink, schema: Schema, destination: Destination, cleanup: ExitStack) -> None:
        # An import gives the files new names, so it must come before they are chosen by name.
        commits.import_unrecorded(History.of(destination.path, destination.root))
        super().__init__(sink, schema, destination, cleanup)
        self._new_schema = self.schema
        stored = self._initial_state.version
        self._stored_rows = open_versions([stored], self.schema) if stored else None

    def merged_into(self) -> Snapshot | None:
        return self._stored_rows

    def rewrites(self, identities: Collection[str]) -> None:
        assert self._stored_rows is not None
        self._rewritten_paths = {member.file.relative for member in self._stored_rows.only(identities).members}

    def _removal_test(self, scope: Scope) -> Callable[[StoredFile], bool]:
        return lambda file: file.path in self._rewritten_paths

    @property
    def _merged_version(self) -> str | None:
        stored = self._initial_state.version
        return retention.version_name(stored.manifest if stored else None)

    def _version_if_unchanged(self) -> Version | None:
        has_changes = self._rewritten_paths or any(record.file.rows for record in self._staged)
        stored = self._initial_state.version
        return None if has_changes or not stored or stored.schema != self.schema else stored


def _changed_files(old: Version, new: Version) -> ChangedFiles:
    def files_only_in(version: Version, other: Version) -> Version:
        shared = {file.path for file in other.manifest.files}
        writes = version.manifest.writes
        return version.with_writes(
            write.with_files(file for file in write.files if file.path not in shared) for write in writes
        )

    removed, added = files_only_in(old, new), files_only_in(new, old)
    opened = cache(lambda: filesystem.for_each(new.path, open_versions, [[removed], [added]]))
    return ChangedFiles(removed.rows, added.rows, lambda: opened()[0], lambda: opened()[1])


def _check_not_nested(destination: Destination) -> None:
    outers = list(names.upwards(destination.path))[1:]
    for outer, is_an_output in zip(outers, filesystem.for_each(destination.path, is_output, outers), strict=True):
        if is_an_output:
            hint = ", which has no partitions; move that away" if outer == destination.root else "; choose another path"
            raise CascadeError(f"{destination.path} lies inside another output, {outer}{hint}")


@dataclass(frozen=True)
class OutputFiles:
    """Reads back some files of a folder of Parquet, by the records of the tasks that wrote them."""

    path: str
    layout: Manifest
    may_hold_pickles: bool = False

    def snapshot(self, records: Sequence[StagedFile]) -> Snapshot:
        files = open_versions([staged_version(self.path, self.layout, records)])
        return replace(files, may_hold_pickles=self.may_hold_pickles)

    def identity(self, record: StagedFile) -> str:
        return record.identity

    def size(self, record: StagedFile) -> Size:
        return Size(record.file.rows, record.file.size)

    def partition(self, record: StagedFile) -> tuple[str, int | None]:
        return record.file.folder, record.file.bucket
