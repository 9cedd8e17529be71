"""Writes rows as the files of an output, under names that no reader takes for data."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import polars as pl

from cascade_dagster.columns.frames import MIB, Schema, contains, map_leaves
from cascade_dagster.columns.keys import Keys
from cascade_dagster.columns.widening import in_schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors import filesystem
from cascade_dagster.connectors.files import buckets, folders
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import PASSING_CATEGORIES, WritableFormat
from cascade_dagster.connectors.manifests import Manifest, StoredFile, Version, Write, Writer, etag_of, stored_identity
from cascade_dagster.connectors.partitioned import COMPUTED_KEY, PartitioningWriter, peeked
from cascade_dagster.connectors.sinks import Stored, Summary, Transaction

_MIN_EARLY_SYNC_BYTES = MIB  # For a smaller file, the thread would cost more than the commit saves.


@dataclass(frozen=True)
class StagedFile:
    """The record of a file at `location`. `file.path` has the folders that it belongs in; the commit names it."""

    location: str
    file: StoredFile
    tokens: dict[int, str]
    etag: str = ""
    """For a file that outlives its run: what shows that it has not been touched since."""
    is_committed: bool = False

    @property
    def identity(self) -> str:
        return stored_identity(self.file, self.etag)


@dataclass(frozen=True)
class FileWriter(PartitioningWriter):
    """`schema` is the output's, which may be wider than that of the rows."""

    folder: str
    format: WritableFormat
    layout: Manifest
    schema: Schema
    omits_empty_file: bool = False

    @property
    def is_serial(self) -> bool:
        return self.layout.is_single_file

    @property
    def deciding_settings(self) -> object:
        return self.format, repr(self.layout.but(arrow_schema=b"")), self.schema, self.omits_empty_file

    @property
    def file_keys(self) -> Keys:
        return (*self.layout.partition_by, COMPUTED_KEY) if self.layout.buckets else self.layout.partition_by

    def computed_key(self, rows: pl.DataFrame) -> pl.Series:
        assert self.layout.buckets is not None
        column, count = self.layout.buckets.column, self.layout.buckets.count
        return buckets.bucket_numbers(in_schema(rows, {column: self.schema[column]})[column], count).cast(pl.UInt64)

    def write(self, frames: Iterable[pl.DataFrame], summarize: Callable[[pl.DataFrame], Summary]) -> list[StagedFile]:
        frames = map(self._in_schema, frames)
        if self.is_serial:
            return [self.write_file(frames, summarize)]
        parts = chain.from_iterable(map(self._by_file, frames))
        if not self.format.suffixes:  # Such a format cannot append to a file.
            return [self.write_file([rows], summarize, *place) for place, rows in parts]
        records = []
        for place, of_file in groupby(parts, key=itemgetter(0)):
            records.append(self.write_file(peeked(rows for _, rows in of_file), summarize, *place))
        return records

    def _in_schema(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Text that becomes categorical gets categories of its own, which Polars forgets with the frame."""

        def with_new_categories(leaf: Any) -> Any:
            return pl.Categorical(pl.Categories.random(PASSING_CATEGORIES)) if leaf == pl.Categorical else leaf

        schema = dict(self.schema)
        for name, dtype in frame.schema.items():
            if name in schema and dtype != schema[name] and contains(dtype, lambda leaf: leaf == pl.String):
                schema[name] = map_leaves(schema[name], with_new_categories)
        return in_schema(frame, schema)

    def _by_file(self, frame: pl.DataFrame) -> list[tuple[tuple[str, int | None], pl.DataFrame]]:
        """Returns the folder, the bucket and the rows of each file that the frame goes into."""
        partition_by, bucketing = self.layout.partition_by, self.layout.buckets
        if frame.is_empty() or not (partition_by or bucketing):
            return [] if self.omits_empty_file else [(("", 0 if bucketing else None), frame)]
        numbers: pl.Series | pl.Expr = pl.lit(None, pl.Int64)
        if bucketing:
            numbers = buckets.bucket_numbers(frame[bucketing.column], bucketing.count)
        texts = {hidden(name): pl.col(name).cast(pl.String) for name in partition_by}
        labelled = frame.with_columns(numbers.alias(hidden("")), **texts)
        parts = labelled.partition_by(hidden(""), *texts, as_dict=True, include_key=False)
        return [
            ((folders.folder_for(dict(zip(partition_by, values, strict=True))), bucket), rows)
            for (bucket, *values), rows in parts.items()
        ]

    def write_file(
        self,
        frames: Iterable[pl.DataFrame],
        summarize: Callable[[pl.DataFrame], Summary],
        folder: str = "",
        bucket: int | None = None,
    ) -> StagedFile:
        tokens: dict[int, str] = {}
        heights: list[int] = []
        hashes: list[int | None] = []

        def summarized() -> Iterator[pl.DataFrame]:
            for frame in frames:
                summary = summarize(frame)
                tokens.update(summary.tokens)
                heights.append(frame.height)
                hashes.append(summary.row_hash)
                yield frame.drop(self.layout.partition_by) if folder else frame

        name = f"_{uuid.uuid4().hex}.staged"
        location = f"{self.folder}/{name}"
        if isinstance(frames, Sequence) or not self.format.suffixes:
            whole = pl.concat(summarized())
            with filesystem.written_through(location) as destination:
                self.format.write(whole, destination, tokens)
        else:
            with filesystem.open_output(location) as destination:
                self.format.write_all(summarized(), destination, tokens)
        if (entry := filesystem.stat_file(location)) is None:
            raise CascadeError(f"{location} was removed while it was being written")
        if entry.size >= _MIN_EARLY_SYNC_BYTES:
            filesystem.start_sync(location)
        row_hash = None if None in hashes else sum(filter(None, hashes)) % 2**64
        return StagedFile(location, StoredFile(folder + name, sum(heights), entry.size, bucket, row_hash), tokens)


class Staging(Transaction):
    """A transaction whose tasks write files into one folder. Its own commit leaves them there."""

    _new_rows: int | None = None
    """None until the tasks' files are staged."""

    def __init__(self, writer: FileWriter) -> None:
        self.schema = writer.schema
        self._writer = writer
        self._staged: list[StagedFile] = []

    @property
    def task_writer(self) -> FileWriter:
        return self._writer

    def stage(self, records: Sequence[StagedFile]) -> Version:
        # A file without rows is there only so that readers of an empty output find its columns.
        self._staged = [record for record in records if record.file.rows] or list(records[:1])
        self._new_rows = sum(record.file.rows for record in self._staged)
        return staged_version(self._writer.folder, self._writer.layout, self._staged)

    def check(self) -> None:
        pass

    def commit(self) -> Stored:
        return self.stage(self._staged)

    def outcome(self) -> Stored | None:
        return None

    def paths(self) -> Sequence[str]:
        return [] if filesystem.is_remote(self._writer.folder) else [self._writer.folder]

    def checkpoint(self, records: Sequence[StagedFile], folder: str, *, may_copy: bool) -> list[StagedFile] | None:
        is_remote = filesystem.is_remote(folder)
        if is_remote != filesystem.is_remote(self._writer.folder):
            return None
        can_link = not is_remote and os.stat(folder).st_dev == os.stat(self._writer.folder).st_dev
        if not (can_link or may_copy):
            return None
        copies = (_duplicated(record, folder) for record in records)
        return [replace(copy, etag=etag_of(filesystem.stat_file(copy.location))) for copy in copies]

    def reuse_files(self, records: Sequence[StagedFile]) -> list[StagedFile] | None:
        reused = []
        for record in records:
            staged = self._reuse_committed(record) if record.is_committed else self._restore(record)
            if staged is None:
                return None
            reused.append(staged)
        return reused

    def _restore(self, checkpointed: StagedFile) -> StagedFile | None:
        with suppress(OSError, CascadeError):
            if etag_of(filesystem.stat_file(checkpointed.location)) == checkpointed.etag:
                return _duplicated(checkpointed, self._writer.folder)
        return None

    def _reuse_committed(self, record: StagedFile) -> StagedFile | None:
        return None


def _duplicated(record: StagedFile, folder: str) -> StagedFile:
    copy = f"{folder}/{os.path.basename(record.location)}"
    filesystem.duplicate(record.location, copy, record.file.size)
    return replace(record, location=copy, etag="")


def staged_version(path: str, layout: Manifest, records: Sequence[StagedFile]) -> Version:
    """Returns the files as a table that can be read where they are."""
    write = Write(sink="", writer=Writer(), partition_key=None, files=tuple(record.file for record in records))
    tokens = {token: meaning for record in records for token, meaning in record.tokens.items()}
    entries = {record.file.path: FileInfo(record.location, size=record.file.size) for record in records}
    etags = {record.file.path: record.etag for record in records}
    return Version(path, layout.but(writes=(write,), tokens=tokens), entries, etags=etags)
