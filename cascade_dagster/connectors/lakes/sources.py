"""A Delta or Iceberg table as a source."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import polars as pl

from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files.datasets import Dataset
from cascade_dagster.connectors.files.file_splits import FileSplit, naming_errors
from cascade_dagster.connectors.files.members import Member
from cascade_dagster.connectors.files.retention import overtaken
from cascade_dagster.connectors.files.source_files import Listing, MissingError, SourceFile
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import Bounds
from cascade_dagster.connectors.formats.parquet import spark_calendar
from cascade_dagster.connectors.lakes import owners
from cascade_dagster.connectors.lakes.base import DataFile, Lake, Table
from cascade_dagster.connectors.lakes.compactions import Compactions, FilesRead
from cascade_dagster.connectors.lakes.data_files import TableFiles
from cascade_dagster.connectors.listing import Tree
from cascade_dagster.connectors.manifests import Writer
from cascade_dagster.connectors.partition_values import PartitionKey
from cascade_dagster.connectors.sources import MayMatch, ReadContext, Snapshot, Source, listing_key


@dataclass(frozen=True)
class LakeSource(Source):
    """A table's rows or, with `partitions`, only those that were written under them."""

    paths: tuple[str, ...]
    lake: Lake
    version: int | None = None
    partitions: tuple[PartitionKey, ...] | None = None

    @property
    def library_bytes(self) -> int:
        return self.lake.library_bytes

    def located(self, path: str) -> str:
        return self.lake.located(path)

    def listing(self, path: str, tree: Tree) -> list[tuple[FileInfo, str]]:
        return _as_listing(self.lake.open(path, self.version))

    def snapshot(self, reader: ReadContext) -> Snapshot:
        name = self.located(reader.filled(self.paths[0]))
        table = self._version_for_run(name, reader)
        if table and self.version is None and reader.writer.attempt:
            table = self._before_earlier_attempts(table, reader.writer)
        if table is None or table.version is None:
            raise MissingError(f"there is no {self.lake.kind.title()} table {name}")
        if self.partitions is None:
            files = table.files
        elif self.version is None:
            files = owners.files_of_partitions(table, self.partitions)
        else:  # The version that a write made has that write's files as it named them.
            files = owners.tagged(table, self.partitions[0].key)
        appended_earlier = owners.appended_earlier(table, owners.tag_of_run(reader.writer), reader.writer)
        hidden_paths = {file.path for file in appended_earlier}
        files = [file for file in files if file.path not in hidden_paths]
        if reader.memo is None:
            return LakeSnapshot.of(table, files)
        memo_key = f"read of {self.lake.kind} {table.location} {self.partitions}"
        last_run = reader.memo.recall(memo_key) or FilesRead(None, frozenset())
        snapshot, version = Compactions(table, partial(LakeSnapshot.of, table)).since(last_run, files)
        this_run = FilesRead(version, frozenset(snapshot.files or ()))
        reader.memo.note(memo_key, this_run, is_new=this_run != last_run)
        return snapshot

    def _version_for_run(self, name: str, reader: ReadContext) -> Table | None:
        """Opens the version that the run's first op saw. Returns None if the table did not exist then."""
        table = self.lake.open(name, self.version)
        if self.version is not None:
            return table
        listed = reader.once(self.key(name), lambda: Listing((), _as_listing(table))).plain
        return self._at_version(table, listed[0][0].size if listed else None)

    def _at_version(self, table: Table, version: int | None) -> Table | None:
        if version is None:
            return None
        return table if version == table.version else self.lake.open(table.name, version)

    def key(self, path: str) -> str:
        return listing_key(f"{path} in {self.lake}")

    def _before_earlier_attempts(self, table: Table, writer: Writer) -> Table | None:
        """A retry reads what its first attempt read. What that appended is left out by its files' names."""
        version, is_overtaken = table.version, False
        for previous, note in table.commits():
            if note and note.writer.attempt == writer.attempt:
                break
            if not (note and writer.must_not_see(note.writer)):
                is_overtaken = True
            elif note.mode != "append" or note.tag != owners.tag_of_run(writer):
                if is_overtaken:
                    raise overtaken(table.name)
                version = previous
        return self._at_version(table, version)


def _as_listing(table: Table) -> list[tuple[FileInfo, str]]:
    """Returns what a sensor watches, which is one entry whose size is the table's version."""
    if table.version is None:
        return []
    return [(FileInfo(table.name, size=table.version, modified_ns=int(table.seconds * 1e9)), "version")]


def _source_file(file: DataFile) -> SourceFile:
    entry, deleted = FileInfo(file.path, size=file.size), f"{len(file.deleted)} {zlib.crc32(file.deleted)}"
    return SourceFile(entry, file.path, file.path, version_salt=f" {file.stamp} {file.rows} {file.live_rows} {deleted}")


@dataclass(frozen=True, eq=False, kw_only=True)
class LakeSnapshot(Snapshot):
    """One version of a table. A file is opened only if the log cannot rule it out."""

    table: Table
    chosen: Mapping[str, DataFile]
    """The files to read, by their identities."""
    _members: dict[str, Member] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, chosen: Iterable[DataFile]) -> LakeSnapshot:
        unreadable = {name: column.unreadable for name, column in table.columns.items() if column.unreadable}
        unreadable |= table.refused
        return cls(
            schema=table.schema | dict.fromkeys(unreadable, pl.Null()),
            name=table.name,
            unreadable=unreadable,
            partly_absent={},
            may_grow=True,
            table=table,
            chosen={_source_file(file).identity: file for file in chosen},
        )

    @cached_property
    def files(self) -> Mapping[str, int]:
        return {identity: file.size for identity, file in self.chosen.items()}

    @property
    def reading(self) -> object:
        return self.table.fields

    def only(self, identities: Collection[str]) -> LakeSnapshot:
        return replace(self, chosen={name: file for name, file in self.chosen.items() if name in identities})

    def numbered(self, column: str) -> Snapshot:
        return self._dataset(self.chosen.values()).numbered(column)

    def _dataset(self, chosen: Iterable[DataFile]) -> Dataset:
        by_path = {file.path: file for file in chosen}
        format = TableFiles(self.table.fields, self.schema, by_path)

        def member(file: DataFile) -> Member:
            source_file = _source_file(file)
            with naming_errors(source_file):
                inspected = format.inspect(source_file.entry, None)
            absent = [name for name in file.constants if name not in inspected.columns]
            constants = pl.DataFrame([self.table.constants([file], name) for name in absent])
            return Member(source_file, format, inspected, constants)

        new = [file for path, file in by_path.items() if path not in self._members]
        made = filesystem.in_parallel(member, new) if new and filesystem.is_remote(new[0].path) else map(member, new)
        self._members.update(zip((file.path for file in new), made, strict=True))
        members = tuple(self._members[path] for path in by_path)
        return Dataset(
            schema=self.schema, name=self.name, unreadable=self.unreadable, partly_absent={}, members=members
        )

    def _bounds_in_log(self, column: str) -> tuple[pl.Series, ...] | None:
        """A log may have copied its bounds from a file in Spark's old calendar, so ancient ones do not count."""
        bounds = self.table.bounds(column)
        return bounds and tuple(map(spark_calendar.without_ancient, bounds))

    def _pruned(self, columns: Sequence[str], may_match: MayMatch) -> list[DataFile]:
        """Returns the chosen files that the log's partition values and bounds do not rule out."""
        files = self.table.files
        constant_columns = [name for name in columns if all(name in file.constants for file in files)]
        constants = pl.DataFrame([self.table.constants(files, name) for name in constant_columns])
        structs = []
        for name in columns:
            bounds = (constants[name], constants[name]) if name in constant_columns else self._bounds_in_log(name)
            if bounds:
                structs.append(pl.DataFrame({"low": bounds[0], "high": bounds[1]}).to_struct(name))
        passes = may_match(pl.DataFrame(structs), "bounds") if structs else pl.repeat(True, len(files), eager=True)
        if constant_columns:
            passes &= may_match(constants, "folder")
        ruled_out = {file.path for file, is_possible in zip(files, passes, strict=True) if not is_possible}
        return [file for file in self.chosen.values() if file.path not in ruled_out]

    def splits(
        self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None = None
    ) -> tuple[list[FileSplit], int]:
        chosen = list(self.chosen.values())
        possible = self._pruned(columns, may_match) if may_match and chosen else chosen
        splits, skipped = self._dataset(possible).splits(columns, split_bytes, may_match)
        skipped += sum(file.rows or 0 for file in chosen) - sum(file.rows or 0 for file in possible)
        return [replace(split, file_identity=split.file.identity) for split in splits], skipped

    def bounds(self, splits: Sequence[FileSplit], column: str) -> Sequence[Bounds | None]:
        return self._dataset(self.chosen[split.file_identity] for split in splits).bounds(splits, column)

    def check_fits(self, splits: Sequence[FileSplit], memory_limit: float) -> None:
        for split in splits:
            self._members[self.chosen[split.file_identity].path].format.check_fits(split.split, memory_limit)

    def paths(self) -> Sequence[str]:
        return [file.path for file in list(self.chosen.values())[:1]]
