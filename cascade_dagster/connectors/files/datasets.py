"""Files as a source: found once, and united into one table."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, repeat
from typing import cast

import polars as pl

from cascade_dagster.columns.frames import MIB, Schema, check_schema, concat
from cascade_dagster.columns.widening import unite, where_absent
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import archives, filesystem, names
from cascade_dagster.connectors.files import archive_members, source_files
from cascade_dagster.connectors.files.file_splits import FileSplit, check_unchanged, naming_errors, with_file_name
from cascade_dagster.connectors.files.history import plain_listing, real_path
from cascade_dagster.connectors.files.members import Member, as_in_file, open_members
from cascade_dagster.connectors.files.retention import version_name
from cascade_dagster.connectors.files.source_files import Listing, MissingError, SourceFile
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import (
    Bounds,
    Format,
    WritableFormat,
)
from cascade_dagster.connectors.listing import Tree
from cascade_dagster.connectors.manifests import Manifest, Version
from cascade_dagster.connectors.sinks import version_key
from cascade_dagster.connectors.sources import (
    MayMatch,
    MetadataCache,
    ReadContext,
    Snapshot,
    Source,
    listing_key,
    memory_of,
)
from cascade_dagster.connectors.write_policy import VersionRead

_BATCH_BYTES = 16 * MIB
_NO_TOKENS = frozenset[int]()


@dataclass(frozen=True)
class Files(Source):
    """`types` are for a format whose files have types of their own."""

    paths: tuple[str, ...]
    format: Format
    types: tuple[tuple[str, pl.DataType], ...] = ()
    file_column: str | None = None
    may_be_missing: bool = False

    @property
    def declared(self) -> Schema:
        return self.format.declared | dict(self.types)

    def listing(self, path: str, tree: Tree) -> list[tuple[FileInfo, str]]:
        archive_path, member_pattern = archives.split_at_archive(path)
        return plain_listing(path, tree) or (plain_listing(archive_path, tree) if member_pattern else [])

    def snapshot(self, reader: ReadContext) -> Dataset:
        paths = list(map(reader.path, self.paths))
        listed = [files_at(reader, path, self.format, may_be_missing=self.may_be_missing) for path in paths]
        if files := [file for files_at_path, _ in listed for file in files_at_path]:
            format = self.format.limited_to(memory_of(reader))
            dataset = open_dataset(files, format, self.declared, self.file_column, reader.memo)
            return replace(dataset, may_grow=len(files) > 1 or files[0].display_path != paths[0])
        file_column: Schema = {self.file_column: pl.String()} if self.file_column else {}
        if versions := [empty_output for _, empty_output in listed if empty_output]:
            return open_versions(versions, self.declared | file_column)
        return empty_dataset(paths[0], self.declared | file_column)


def empty_dataset(name: str, schema: Schema) -> Dataset:
    """Returns what stands in for files or a table that do not exist yet."""
    return Dataset(schema=schema, name=name, unreadable={}, partly_absent={}, may_grow=True, members=())


def check_absent(path: str) -> None:
    """Raises if a path only seems not to exist, because it is forbidden or a link on the way to it is broken."""
    if not filesystem.is_remote(path):
        for ancestor in names.upwards(path):
            if filesystem.stat(ancestor) is None and os.path.islink(ancestor):
                raise CascadeError(f"{path} cannot be reached: {ancestor} is a link that leads nowhere")


def files_at(
    reader: ReadContext, path: str, format: Format, *, may_be_missing: bool = False
) -> tuple[Sequence[SourceFile], Version | None]:
    """Returns the files and archives' members at a path, and the output there if it has neither rows nor files."""
    listing = list_once(reader, path, may_be_missing=may_be_missing)
    files = archive_members.with_members(listing, format, reader)
    if not (files or listing.empty or may_be_missing):
        raise MissingError(f"{path} does not exist, or holds no data files")
    return files, listing.empty


def list_once(reader: ReadContext, path: str, *, may_be_missing: bool = False) -> Listing:
    def find() -> Listing:
        try:
            return cast(Listing, reader.list_files(path))
        except MissingError:
            if not may_be_missing:
                raise
        check_absent(path)
        return Listing((), [])

    listing = reader.once(listing_key(path), find)
    if not (listing.files or listing.empty):
        note_output_read(reader, path, None)
    outputs = {_output_path(file): file.manifest for file in listing.files if file.manifest}
    if listing.empty:
        outputs[listing.empty.path] = listing.empty.manifest
    for output, manifest in outputs.items():
        note_output_read(reader, output, manifest)
    return listing


def _output_path(file: SourceFile) -> str:
    assert file.stored is not None
    return file.display_path.removesuffix(f"/{file.stored.path}")


def note_output_read(reader: ReadContext, path: str, manifest: Manifest | None) -> None:
    """Makes a write to the same output, by any spelling of its path, commit only on top of this version."""
    has_earlier_attempts = bool(manifest and any(reader.writer.repeats(write.writer) for write in manifest.writes))
    reader.once(version_key(real_path(path)), lambda: VersionRead(version_name(manifest), not has_earlier_attempts))


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset(Snapshot):
    members: tuple[Member, ...]
    unopened_rows: int = 0
    """About how many rows lie in the folders that a filter ruled out before their files were opened."""

    @cached_property
    def files(self) -> Mapping[str, int] | None:
        sizes = {member.identity: member.file.entry.size for member in self.members}
        return sizes if len(sizes) == len(self.members) else None  # A file that is named twice is read twice.

    @cached_property
    def known_rows(self) -> float:
        return sum(member.inspected.rows for member in self.members)

    @property
    def reading(self) -> object:
        """How text is read may depend on the other files."""
        return [(member.format, member.format.spelling_of(member.inspected)) for member in self.members[:1]]

    def only(self, identities: Collection[str]) -> Dataset:
        return replace(self, members=tuple(member for member in self.members if member.identity in identities))

    def numbered(self, column: str) -> Dataset:
        members = (
            replace(member, constants=pl.DataFrame([*member.constants, pl.Series(column, [number], pl.UInt32)]))
            for number, member in enumerate(self.members)
        )
        return replace(self, schema=self.schema | {column: pl.UInt32()}, members=tuple(members))

    def splits(
        self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None = None
    ) -> tuple[list[FileSplit], int]:
        schema = {name: self.schema[name] for name in columns}
        splits: list[FileSplit] = []
        # Files of one folder share their constants, and nearly always their columns.
        for _, alike in groupby(self.members, lambda member: (id(member.constants), member.inspected.schema)):
            splits += self._splits_of(list(alike), schema, split_bytes, may_match)
        if may_match is None:
            return splits, self.unopened_rows
        all_rows = self.unopened_rows + self.known_rows
        return splits, max(0, round(all_rows - sum(split.size.rows for split in splits)))

    def _splits_of(
        self, members: Sequence[Member], schema: Schema, split_bytes: int, may_match: MayMatch | None
    ) -> list[FileSplit]:
        """The members have the same constants and the same columns."""
        member = members[0]
        stored = member.stored_schema
        constants = [column for column in member.constants if column.name not in stored]
        if may_match and constants and not may_match(pl.DataFrame(constants), "folder").item():
            return []
        if not member.format.keeps_types:  # In a text file, a constant also fills the blanks of a stored column.
            constants = list(member.constants)
        columns = [name for name in schema if name in stored]

        def is_as_stored(name: str) -> bool:
            return name not in stored or stored[name] == self.schema[name]

        def may_match_bounds(bounds: pl.DataFrame) -> pl.Series:
            assert may_match is not None
            return may_match(pl.DataFrame([column for column in bounds if is_as_stored(column.name)]), "bounds")

        wanted_constants = pl.DataFrame([column for column in constants if column.name in schema])
        splits = []
        files, read = [member.inspected for member in members], columns or _any_column(member)
        parts_by_file = member.format.splits_by_file(files, read, split_bytes, may_match and may_match_bounds)
        for member in members:
            file, inspected = member.file, member.inspected
            try:
                parts = next(parts_by_file)
            except BaseException:  # Entering the context for every file would cost as much as a small file's split.
                with naming_errors(file):
                    raise
            bucket = file.stored.bucket if self.buckets and file.stored else None
            tokens = frozenset(inspected.tokens) if inspected.tokens else _NO_TOKENS
            cuts = hash(tuple([(part.first_row, part.size) for part in parts]))  # It is equal in any process.
            for index, part in enumerate(parts):
                place = sys.intern(f"{index} of {cuts}")  # Many small files have the same.
                splits.append(FileSplit(file, member.identity, part, place, schema, wanted_constants, bucket, tokens))
        return splits

    def bounds(self, splits: Sequence[FileSplit], column: str) -> list[Bounds | None]:
        members = {member.file.display_path: member for member in self.members}
        bounds: list[Bounds | None] = []
        for name, splits_of_file in groupby(splits, lambda split: split.name):
            member, parts = members[name], [split.split for split in splits_of_file]
            is_as_stored = member.stored_schema.get(column) == self.schema[column] and member.format.keeps_types
            with naming_errors(member.file):
                recorded = member.format.bounds(member.inspected, column, parts) if is_as_stored else None
            bounds.extend(recorded or repeat(None, len(parts)))
        return bounds

    def check_fits(self, splits: Sequence[FileSplit], memory_limit: float) -> None:
        formats = {member.file.display_path: member.format for member in self.members}
        for split in splits:
            try:
                formats[split.name].check_fits(split.split, memory_limit)
            except BaseException:
                with naming_errors(split.file):
                    raise

    def lazy(self, columns: Sequence[str]) -> pl.LazyFrame | None:
        """Returns a scan of the columns by Polars' own reader, if that gives the same rows."""
        splits = self.splits(columns, 1 << 60)[0]
        # The caller may keep the scan for long, or give the same files to pyarrow, which knows nothing of constants.
        if splits and all(split.can_scan and not (split.is_remote or split.constants.width) for split in splits):
            with suppress(*LIBRARY_ERRORS):
                return splits[0].scan(splits)
        return None

    def tokens(self) -> Iterable[tuple[str, Mapping[int, str]]]:
        return ((member.file.display_path, member.inspected.tokens) for member in self.members)

    def paths(self) -> Sequence[str]:
        return [member.file.container.path for member in self.members[:1] if member.file.may_change]

    def check_unchanged(self) -> None:
        for member in self.members:
            if not filesystem.is_remote(member.file.entry.path):  # There, each split has checked as it read.
                check_unchanged(member.file)


def _any_column(member: Member) -> list[str]:
    """Any one column says how many rows there are."""
    unreadable = member.format.unreadable(member.inspected)
    return [name for name in member.inspected.schema if name not in unreadable][:1]


def open_dataset(
    files: Sequence[SourceFile],
    format: Format,
    declared: Schema | None = None,
    file_column: str | None = None,
    memo: MetadataCache | None = None,
) -> Dataset:
    """Returns the files as one table, whose schema unites theirs."""
    declared = format.declared if declared is None else declared
    members = open_members(files, format, declared, file_column, memo)
    first = files[0]
    tables: list[tuple[str, Schema, bool]] = []
    distinct_tables = []
    for _, alike in groupby(
        members, lambda member: (id(member.constants), member.inspected.schema, not member.inspected.rows)
    ):
        run = list(alike)
        columns, has_rows = run[0].schema, bool(run[0].inspected.rows)
        distinct_tables.append((run[0].file.display_path, columns, has_rows))
        tables += [(member.file.display_path, columns, has_rows) for member in run]
    schema, unreadable = unite(distinct_tables, declared)
    if not schema.keys() - {file_column}:
        raise CascadeError(f"{first.display_path} is empty, so its columns are unknown; declare them with schema=")
    stored = first.manifest.schema if first.manifest else {}
    if stored.keys() <= schema.keys():  # The manifest says where the folders' columns stood among the others.
        schema = {name: schema[name] for name in (*stored, *schema)}
    for member in reversed(members):
        for name, cause in format.unreadable(member.inspected).items():
            if name not in member.ignored_columns:
                unreadable[name] = with_file_name(member.file, cause)
    with_rows = [(path, columns) for path, columns, has_rows in distinct_tables if has_rows]
    for name, dtype in schema.items():
        if with_rows and not any(name in columns for _, columns, _ in distinct_tables):
            path, columns = with_rows[0]
            unreadable[name] = f"no file has the declared column {name!r}; {path} has {list(columns)}"
        try:
            check_schema({name: dtype})
        except CascadeError as error:
            unreadable[name] = f"{first.display_path}: {error}"
    bucketings = {file.manifest.buckets if file.manifest else None for file in files}
    buckets = bucketings.pop() if len(bucketings) == 1 and format.keeps_types else None
    if buckets and any(columns.get(buckets.column) != schema.get(buckets.column) for _, columns in with_rows):
        buckets = None  # Another type has other hashes.
    return Dataset(
        schema=schema | dict.fromkeys(unreadable, pl.Null()),
        name=first.display_path,
        unreadable=unreadable,
        partly_absent=where_absent(list(map(as_in_file, members)), schema, "files"),
        buckets=buckets,
        members=tuple(members),
    )


def open_versions(versions: Sequence[Version], declared: Schema | None = None) -> Dataset:
    """Returns stored outputs, such as an asset's partitions, as one table. Their manifests give the types."""
    # The partitions of a merged output are all the same rows.
    by_files = {(version.path, *(file.path for file in version.manifest.files)): version for version in versions}
    versions = list(by_files.values())

    def members_of(version: Version) -> list[Member]:
        files = source_files.files_of(version)
        source_files.check_none_lost(files)
        format = WritableFormat.by_name[version.manifest.file_format].for_stored(version.manifest)
        return open_members(files, format, version.schema, None) if files else []

    tables = [(version.path, version.schema, bool(version.rows)) for version in versions]
    schema, unreadable = unite(tables, declared or {})
    buckets = versions[0].manifest.buckets
    for version, (_, columns, _) in zip(versions, tables, strict=True):
        if buckets and (version.manifest.buckets != buckets or columns[buckets.column] != schema[buckets.column]):
            buckets = None
    return Dataset(
        schema=schema,
        name=versions[0].path,
        unreadable=unreadable,
        partly_absent=where_absent(tables, schema, "partitions"),
        buckets=buckets,
        may_grow=True,
        members=tuple(chain.from_iterable(filesystem.in_parallel(members_of, versions))),
    )


def read_whole(snapshot: Snapshot, columns: Sequence[str] | None = None) -> pl.DataFrame:
    schema = {name: snapshot.schema[name] for name in columns or snapshot.schema}
    for name in schema.keys() & snapshot.unreadable.keys():
        raise CascadeError(snapshot.unreadable[name])
    return concat(list(snapshot.batches(list(schema), _BATCH_BYTES)), schema)
