"""Files as a source: found once, united into one table, and cut into splits."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, groupby, repeat
from typing import cast

import polars as pl

from cascade_dagster.columns.frames import MIB, Batches, Schema, Size, check_schema, concat
from cascade_dagster.columns.widening import in_schema, unite, where_absent
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError, explain
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors import archives, filesystem, names
from cascade_dagster.connectors.files import archive_members, folders, source_files
from cascade_dagster.connectors.files.constants import with_constants
from cascade_dagster.connectors.files.history import plain_listing, real_path
from cascade_dagster.connectors.files.retention import version_name
from cascade_dagster.connectors.files.source_files import Listing, MissingError, SourceFile
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import (
    Bounds,
    Format,
    FormatSplit,
    Inspected,
    Reject,
    WritableFormat,
)
from cascade_dagster.connectors.formats.parquet import splits as row_group_splits
from cascade_dagster.connectors.formats.parquet.format import Parquet
from cascade_dagster.connectors.formats.parquet.splits import Pushdown, RowGroupSplit
from cascade_dagster.connectors.formats.spellings import Spelling, convert
from cascade_dagster.connectors.listing import Tree
from cascade_dagster.connectors.manifests import Manifest, Version
from cascade_dagster.connectors.sinks import version_key
from cascade_dagster.connectors.sources import (
    MayMatch,
    MetadataCache,
    ReadContext,
    Snapshot,
    Source,
    Split,
    listing_key,
    memory_of,
)
from cascade_dagster.connectors.write_policy import VersionRead
from cascade_dagster.user_code.digests import digest

_BATCH_BYTES = 16 * MIB
_NO_TOKENS = frozenset[int]()
_NO_CONSTANTS = pl.DataFrame()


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


def check_unchanged(file: SourceFile) -> None:
    if not file.may_change:
        return
    present = filesystem.stat_file(file.container.path)
    if present is None or present.state != file.container.state:
        raise CascadeError(f"{file.display_path} was changed or removed during the run; run again once it is complete")


@contextmanager
def naming_errors(file: SourceFile) -> Iterator[None]:
    """Names the file in any error, and blames a change to it first."""
    try:
        yield
    except (*LIBRARY_ERRORS, OSError, CascadeError) as error:
        if getattr(error, "origin", None):
            raise
        check_unchanged(file)
        if not file.may_change and isinstance(error, FileNotFoundError):
            raise CascadeError(f"{file.display_path} was replaced, and is no longer retained; run again") from None
        raise CascadeError(_naming(file, explain(error))) from None


def _naming(file: SourceFile, cause: str) -> str:
    cause = cause.replace(file.entry.path, file.display_path)
    return cause if file.display_path in cause else f"cannot read {file.display_path}: {cause}"


@dataclass(frozen=True, slots=True)
class Member:
    """A dataset's file. `constants` is one row: its folders' values, and its name if a column is to hold that."""

    file: SourceFile
    format: Format
    inspected: Inspected
    constants: pl.DataFrame
    ignored_columns: Collection[str] = ()
    """Columns that the file holds, but that take its folders' values."""
    identity: str = field(init=False)

    def __post_init__(self) -> None:
        identity = self.file.identity
        object.__setattr__(
            self, "identity", f"{identity}\0{self.constants.rows()}" if self.constants.width else identity
        )

    @property
    def stored_schema(self) -> Schema:
        """The columns that are read from the file."""
        return _without(self.inspected.schema, self.ignored_columns)

    @property
    def schema(self) -> Schema:
        stored = self.stored_schema
        if not self.constants.width:
            return stored
        return stored | {name: dtype for name, dtype in self.constants.schema.items() if name not in stored}


def _without(schema: Schema, columns: Collection[str]) -> Schema:
    return {name: dtype for name, dtype in schema.items() if name not in columns} if columns else schema


@dataclass(frozen=True, slots=True)
class FileSplit:
    """Part of a file, as rows of the dataset. A constant fills its column where the file has no value for it."""

    file: SourceFile
    file_identity: str
    split: FormatSplit
    place: str
    schema: Schema
    constants: pl.DataFrame
    bucket: int | None
    tokens: frozenset[int]

    @property
    def name(self) -> str:
        return self.file.display_path

    @property
    def identity(self) -> str:
        return f"{self.file_identity} {self.place}"

    @property
    def size(self) -> Size:
        return self.split.size

    @property
    def first_row(self) -> int | None:
        return self.split.first_row

    @property
    def is_remote(self) -> bool:
        return self.file.archive is None and filesystem.is_remote(self.file.entry.path)

    @property
    def can_scan(self) -> bool:
        if not isinstance(self.split, RowGroupSplit):
            return False
        if not self.constants.width:
            return self.split.can_scan(self.schema)
        # If only constants are wanted, the split still reads a column, which tells the number of rows.
        stored = self.split.schema
        has_all = self.schema.items() <= (stored | dict(self.constants.schema)).items()
        return has_all and self.split.can_scan(stored)

    def scan(self, splits: Sequence[FileSplit]) -> pl.LazyFrame:
        scans = []
        for _, alike in groupby(splits, _scanned_together):
            run = list(alike)
            parts = cast(list[RowGroupSplit], [file_split.split for file_split in run])
            first = parts[0]
            if run[0].constants.width:
                constants = [(file_split.constants, file_split.size.rows) for file_split in run]
                scans.append(with_constants(first.scan(parts, first.schema), constants).select(list(self.schema)))
            else:
                scans.append(first.scan(parts, self.schema))
        return pl.concat(scans)

    def read(self, batch_bytes: int, reject: Reject | None = None) -> Batches:
        def rejected(lines: pl.DataFrame, faults: pl.Series) -> None:
            assert reject is not None
            reject(lines.with_columns(file=pl.lit(self.name)), faults)

        with naming_errors(self.file):
            for frame in self.split.read(batch_bytes, reject and rejected):
                if self.constants.width:
                    values = ((column.name, pl.lit(column).first()) for column in self.constants)
                    fills_blanks = not isinstance(self.split, RowGroupSplit)
                    frame = frame.with_columns(
                        pl.coalesce(name, value) if fills_blanks and name in frame else value for name, value in values
                    )
                yield in_schema(frame, self.schema)
        if not (isinstance(self.split, RowGroupSplit) and self.is_remote):  # There each request names the version.
            check_unchanged(self.file)


def _scanned_together(split: FileSplit) -> object:
    """Returns a value that is equal for neighbouring splits which one scan can read."""
    if not split.constants.width:
        return split.is_remote
    return split.is_remote, split.constants.columns, cast(RowGroupSplit, split.split).schema


def with_pushdown(split: Split, pushdown: Pushdown) -> Split:
    """Only Parquet takes any. A filter cannot judge a column that has yet to be widened, or replaced by a constant."""
    if not (isinstance(split, FileSplit) and isinstance(split.split, RowGroupSplit)):
        return split
    as_stored = {name for name, dtype in split.split.schema.items() if split.schema.get(name) == dtype}
    as_stored.difference_update(split.constants.columns)
    filters = [row_filter for row_filter in pushdown.filters if as_stored.issuperset(row_filter.columns)]
    return replace(split, split=replace(split.split, pushdown=pushdown._replace(filters=filters)))


def joined_splits(splits: Iterator[Split], batch_bytes: int, may_join: Callable[[], bool]) -> Iterator[Split]:
    """Yields the splits, with neighbours in a Parquet file as one for as long as `may_join` says so."""
    pending: Split | None = None
    for split in splits:
        if isinstance(pending, FileSplit) and isinstance(split, FileSplit) and may_join():
            first, second = pending.split, split.split
            are_parquet = isinstance(first, RowGroupSplit) and isinstance(second, RowGroupSplit)
            joined = (
                cast(RowGroupSplit, first).extended_by(cast(RowGroupSplit, second), batch_bytes)
                if are_parquet
                else None
            )
            if joined:
                pending = replace(pending, split=joined)
                continue
        if pending:
            yield pending
        pending = split
    if pending:
        yield pending


def fetched_ahead(splits: Sequence[Split], batch_bytes: int) -> Iterator[Split]:
    """Yields the splits, ready to be read. Those in an object store are fetched together, and ahead of their turn."""

    def can_fetch(split: Split) -> bool:
        return isinstance(split, FileSplit) and split.is_remote and isinstance(split.split, RowGroupSplit)

    for are_fetched, alike in groupby(splits, can_fetch):
        if not are_fetched:
            yield from alike
            continue
        run = cast(list[FileSplit], list(alike))
        parts = row_group_splits.fetched_ahead(
            [cast(RowGroupSplit, file_split.split) for file_split in run], batch_bytes
        )
        for file_split, part in zip(run, parts, strict=True):
            yield replace(file_split, split=part)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dataset(Snapshot):
    members: tuple[Member, ...]
    unopened_rows: int = 0
    """About how many rows lie in the folders that a filter ruled out before their files were opened."""

    @cached_property
    def files(self) -> Mapping[str, int] | None:
        sizes = {member.identity: member.file.entry.size for member in self.members}
        return sizes if len(sizes) == len(self.members) else None  # A file that is named twice is read twice.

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
        all_rows = self.unopened_rows + sum(member.inspected.rows for member in self.members)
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
    members = _members(files, format, declared, file_column, memo)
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
                unreadable[name] = _naming(member.file, cause)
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
        partly_absent=where_absent(list(map(_as_in_file, members)), schema, "files"),
        buckets=buckets,
        members=tuple(members),
    )


def _as_in_file(member: Member) -> tuple[str, Schema, bool]:
    """Returns the file's path, the columns that it really has, and whether it has rows."""
    absent = member.format.absent(member.inspected)
    return member.file.display_path, _without(member.schema, absent), bool(member.inspected.rows)


def _members(
    files: Sequence[SourceFile],
    format: Format,
    declared: Schema,
    file_column: str | None,
    memo: MetadataCache | None = None,
) -> list[Member]:
    texts_by_folder = cache(lambda folder: folders.values_in(f"{folder}/"))
    folder_texts = [texts_by_folder(file.relative.rpartition("/")[0]) for file in files]
    inspections = _inspect(files, folder_texts, format, memo)
    # Files that have the same folder and the same columns share one row of constants.
    runs = [list(run) for _, run in groupby(range(len(files)), lambda at: (folder_texts[at], inspections[at].schema))]
    run_texts, run_schemas = [folder_texts[run[0]] for run in runs], [inspections[run[0]].schema for run in runs]
    run_ignored: list[Collection[str]] = [()] * len(runs)
    if format.keeps_types:  # A column that is read from the file needs nothing of its folder.
        run_ignored = _ignored_columns(run_texts, run_schemas)
        run_schemas = list(map(_without, run_schemas, run_ignored))
        run_texts = [
            {name: text for name, text in texts.items() if name not in schema}
            for texts, schema in zip(run_texts, run_schemas, strict=True)
        ]
    types: Schema = {}
    if any(run_texts):
        for schema in run_schemas:
            types |= {name: dtype for name, dtype in schema.items() if dtype != pl.Null}
        types |= (files[0].manifest.schema if files[0].manifest else {}) | declared
    folder_values = _folder_values([files[run[0]] for run in runs], run_texts, types, format)

    members = []
    for run, schema, values, ignored in zip(runs, run_schemas, folder_values, run_ignored, strict=True):
        if file_column in (*schema, *(column.name for column in values)):
            raise CascadeError(f"the files have a column {file_column!r} of their own; choose another file_column")
        constants = pl.DataFrame(values) if values else _NO_CONSTANTS
        for position in run:
            if file_column:
                constants = pl.DataFrame([*values, pl.Series(file_column, [files[position].display_path])])
            members.append(Member(files[position], format, inspections[position], constants, ignored))
    return members


def _ignored_columns(folder_texts: Sequence[Collection[str]], schemas: Sequence[Schema]) -> list[Collection[str]]:
    """Returns, for each file, its columns for which the folders' values count instead.

    Files have their own say on a folder's column only if the first or the last of them holds it. So those two tell
    whether a filter can judge the others by their folders, and it makes no difference whether these are opened.
    """
    is_in_first: dict[str, bool] = {}
    is_in_last: dict[str, bool] = {}
    for texts, schema in zip(folder_texts, schemas, strict=True):
        for name in texts:
            is_in_first.setdefault(name, name in schema)
            is_in_last[name] = name in schema
    return [
        [name for name in texts if name in schema and not (is_in_first[name] or is_in_last[name])]
        for texts, schema in zip(folder_texts, schemas, strict=True)
    ]


def _inspect(
    files: Sequence[SourceFile], folder_texts: Sequence[Collection[str]], format: Format, memo: MetadataCache | None
) -> Sequence[Inspected]:
    """Returns each file's footer or header, as the format settles them all together. Only new files are opened."""
    memo_key = f"{format} {files[0].display_path.removesuffix(files[0].relative)}"
    file_keys = [f"{file.identity} {file.entry.path}" if file.stored else file.identity for file in files]
    cached = memo.recall_footers(memo_key) if memo else {}
    new = [index for index, key in enumerate(file_keys) if key not in cached]
    inspect_file = format.inspector(len(new)) if isinstance(format, Parquet) else format.inspect

    def inspect(index: int) -> Inspected:
        file, entry = files[index], files[index].entry
        if not format.keeps_types:
            entry = replace(entry, folder_columns=tuple(folder_texts[index]))
        try:
            return inspect_file(entry, file.manifest)
        except BaseException:
            with naming_errors(file):
                raise

    # A footer on a disk takes less time to read than threads lose to each other over it.
    mostly_waits = filesystem.is_remote(files[0].entry.path) or not format.keeps_types
    new_inspections = filesystem.in_parallel(inspect, new) if mostly_waits else map(inspect, new)
    by_key = {key: cached.get(key) for key in file_keys}
    by_key.update(zip((file_keys[index] for index in new), new_inspections, strict=True))
    inspections = cast(list[Inspected], [by_key[key] for key in file_keys])
    settled_key = digest("\n".join(file_keys))
    settled: Sequence[Inspected] = cached.get(settled_key) or format.settled(inspections)
    if settled is not inspections:
        by_key[settled_key] = settled
    if memo:
        memo.note_footers(memo_key, by_key)
    return settled


def _folder_values(
    files: Sequence[SourceFile], folder_texts: Sequence[Mapping[str, str | None]], types: Schema, format: Format
) -> list[list[pl.Series]]:
    """Returns, for each file, a series with the typed value of each of its `column=value` folders."""
    by_column: dict[str, list[str | None]] = defaultdict(lambda: [None] * len(files))
    for index, texts in enumerate(folder_texts):
        for name, text in texts.items():
            by_column[name][index] = text
    spelling = Spelling() if files[0].manifest else format.spelling
    typed = {}
    for name, column in by_column.items():
        dtype = types.get(name, folders.plain_type(column) if format.keeps_types else pl.String())
        typed[name], faults = convert(pl.Series(name, column, pl.String), dtype, spelling)
        if faults is not None:
            file = files[faults.is_not_null().arg_true()[0]]
            raise CascadeError(f"{file.display_path}: the folder's {name!r} is no {dtype}")
    return [[typed[name].slice(index, 1) for name in texts] for index, texts in enumerate(folder_texts)]


def open_versions(versions: Sequence[Version], declared: Schema | None = None) -> Dataset:
    """Returns stored outputs, such as an asset's partitions, as one table. Their manifests give the types."""
    # The partitions of a merged output are all the same rows.
    by_files = {(version.path, *(file.path for file in version.manifest.files)): version for version in versions}
    versions = list(by_files.values())

    def members_of(version: Version) -> list[Member]:
        files = source_files.files_of(version)
        source_files.check_none_lost(files)
        format = WritableFormat.by_name[version.manifest.file_format].for_stored(version.manifest)
        return _members(files, format, version.schema, None) if files else []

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
