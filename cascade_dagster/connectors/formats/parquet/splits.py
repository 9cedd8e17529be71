"""A run of a Parquet file's row groups that one task reads, and the choice of the kernels, Polars or pyarrow for it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, groupby, islice
from typing import IO, Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from polars.io.plugins import register_io_source

from cascade_dagster.columns.frames import MIB, Batches, Schema, Size, empty
from cascade_dagster.columns.tables import with_ranges
from cascade_dagster.common.concurrency import one_ahead
from cascade_dagster.common.errors import LIBRARY_ERRORS, CascadeError
from cascade_dagster.common.hidden import hidden
from cascade_dagster.connectors import archives, filesystem
from cascade_dagster.connectors.formats.base import Reject
from cascade_dagster.connectors.formats.parquet import local_copies, pages
from cascade_dagster.connectors.formats.parquet.chunks import LeafChunks
from cascade_dagster.connectors.formats.parquet.columns import StoredColumn
from cascade_dagster.connectors.formats.parquet.decoding import MAX_BATCH_ROWS, decode
from cascade_dagster.connectors.formats.parquet.encoded_columns import ColumnChunks
from cascade_dagster.connectors.formats.parquet.local_copies import RemoteFile
from cascade_dagster.connectors.formats.parquet.opening import DAMAGED, naming_file
from cascade_dagster.connectors.formats.parquet.row_filters import RowFilter, read_filtered
from cascade_dagster.connectors.formats.parquet.text_codes import TextCodes
from cascade_dagster.kernels.memory import row_numbers

_MIN_BYTES_FOR_POLARS = 1 << 16  # Below this, speed does not matter, and pyarrow is the stricter reader.
_MAX_REMOTE_PAGES_CHECKED = 2  # Each costs a request, and a writer fills its later pages as it did the first.

# Remote splits wait on the disk between being fetched and being decoded.
_WAVE_BYTES = 64 * MIB
_MAX_BYTES_FETCHED_AT_ONCE = 256 * MIB  # Up to here Polars gets plain files, whose statistics improve its plan.
_BYTES_DECODED_AT_ONCE = 16 * MIB
_TINY_FILES_AT_ONCE = 256

# These three are in batches.
_MAX_SMALL_SPLIT = 4
_MAX_SLICE = 3
_MAX_SLICE_OVERHEAD = 5


class LargeChunk(NamedTuple):
    """A column chunk that may hold a page too large to decode."""

    column: str
    span: range
    max_page_bytes: int
    """What decoding takes at worst, which is if the whole chunk is one dictionary page."""

    @classmethod
    def of(cls, leaf: LeafChunks, group: int) -> LargeChunk:
        span = leaf.span(group)
        return cls(
            leaf.path, span, pages.decoding_bytes(len(span), leaf.uncompressed_bytes.item(group), is_dictionary=True)
        )


class Pushdown(NamedTuple):
    """What a scan asks of a split. If it `uses_kernels`, it may leave out the rows that fail one of the `filters`."""

    uses_kernels: bool = False
    filters: Sequence[RowFilter] = ()
    text_codes: Mapping[str, TextCodes] = {}
    """It may yield these columns as codes."""
    max_rows: float = math.inf
    """How many of its first rows will do."""


@dataclass(frozen=True, slots=True)
class RowGroupSplit:
    path: str
    file_rows: float
    columns: dict[str, StoredColumn]
    suits_polars: bool
    groups: range = range(0)
    group_rows: tuple[int, ...] = ()
    first_row: int = 0
    size: Size = field(default_factory=Size)
    slice_overhead_bytes: float = 0
    """What Polars may hold to read any slice of a large row group."""
    large_chunks: tuple[LargeChunk, ...] = ()
    spans: tuple[range, ...] = ()
    """Where its column chunks lie, column after column."""
    codecs: tuple[str | None, ...] = ()
    prefetched_spans: tuple[range, ...] = ()
    """Those of the file's next split."""
    has_checksums: bool = False
    is_tiny_file: bool = False
    """Whether it is all of a file so small that Polars decodes its bytes sooner than it opens it."""
    remote: RemoteFile | None = None
    local_copy: IO[bytes] | None = None
    """The part of the `remote` file that it needs, once that has been fetched."""
    pushdown: Pushdown = Pushdown()  # noqa: RUF009

    @property
    def schema(self) -> Schema:
        return {name: column.dtype for name, column in self.columns.items()}

    @property
    def _local_path(self) -> str:
        return f"/dev/fd/{self.local_copy.fileno()}" if self.local_copy else self.path

    def _open(self) -> pa.NativeFile:
        if self.remote and not self.local_copy:
            return filesystem.open_listed(self.remote.entry)
        return archives.open_input(self._local_path)

    def _is_small(self, batch_bytes: int) -> bool:
        return self.size.bytes <= _MAX_SMALL_SPLIT * batch_bytes

    def _is_streamed(self, batch_bytes: int) -> bool:
        """Polars holds all the stored bytes, even for a slice, so a split that has too many is streamed by pyarrow."""
        return not self._is_small(batch_bytes) and self.slice_overhead_bytes > _MAX_SLICE_OVERHEAD * batch_bytes

    def extended_by(self, following: RowGroupSplit, batch_bytes: int) -> RowGroupSplit | None:
        """Returns the two as one split, if they are neighbours that can be read in one piece."""
        size = self.size + following.size
        is_next = self.path == following.path and self.groups.stop == following.groups.start
        if not (is_next and self.suits_polars and self.local_copy is following.local_copy):
            return None
        if size.bytes > _MAX_SMALL_SPLIT * batch_bytes or self.large_chunks or following.large_chunks:
            return None
        spans: list[range] = []
        for leaf in range(len(self.codecs)):
            spans += (*self._spans_of(leaf), *following._spans_of(leaf))
        return replace(
            self,
            groups=range(self.groups.start, following.groups.stop),
            group_rows=self.group_rows + following.group_rows,
            size=size,
            spans=tuple(spans),
            prefetched_spans=following.prefetched_spans,
        )

    def _spans_of(self, leaf: int) -> tuple[range, ...]:
        return self.spans[leaf * len(self.groups) : (leaf + 1) * len(self.groups)]

    def check_pages_fit(self, memory_limit: float) -> None:
        """Raises if a page would take more than `memory_limit` bytes. No reader can decode a part of one."""
        max_pages = _MAX_REMOTE_PAGES_CHECKED if filesystem.is_remote(self.path) else None
        for chunk in self.large_chunks:
            if chunk.max_page_bytes <= memory_limit:
                continue
            with self._open() as file:
                needed = max(islice(pages.decoding_bytes_by_page(file, chunk.span), max_pages), default=0)
            if needed > memory_limit:
                raise CascadeError(
                    f"{self.path}: column {chunk.column!r} has a page that takes {needed / MIB:,.0f} MiB to decode, "
                    f"and a task may use {memory_limit / MIB:,.0f} MiB. Raise memory=, or write the file with fewer "
                    "rows in a page (write_batch_size= in pyarrow) or in a row group"
                )

    def read(self, batch_bytes: int, reject: Reject | None) -> Batches:
        is_small, fits_polars = self._is_small(batch_bytes), not self._is_streamed(batch_bytes)
        if self.remote and self.spans and fits_polars and not self.local_copy:
            (fetched,) = _with_local_copies([self])
            yield from fetched.read(batch_bytes, reject)
            return
        with naming_file(self.path):
            filesystem.will_read(self.path, [(span.start, len(span)) for span in self.prefetched_spans])
            rows_read = 0
            if self.suits_polars and fits_polars and self.size.bytes > _MIN_BYTES_FOR_POLARS:
                slice_count = 1 if is_small else math.ceil(self.size.bytes / (_MAX_SLICE * batch_bytes))
                rows_read = yield from self._read_in_slices(slice_count)
            if rows_read < self.size.rows:
                yield from self._read_by_pyarrow(batch_bytes, rows_to_skip=rows_read, is_small=is_small)

    def _read_in_slices(self, slice_count: int) -> Generator[pl.DataFrame, None, int]:
        """Returns how many rows it has read. It stops at any fault, which pyarrow then explains or gets past."""
        self._verify_checksums()
        total_rows = int(self.size.rows)
        slice_rows = math.ceil(total_rows / slice_count)
        wanted_rows = int(min(total_rows, self.pushdown.max_rows))
        for start in range(0, wanted_rows, slice_rows):
            try:
                frame = self._read_slice(range(start, min(start + slice_rows, wanted_rows)))
            except (OSError, CascadeError, *LIBRARY_ERRORS):
                return start
            yield frame
            del frame  # Otherwise it would be held while the next one is read.
        return total_rows

    def _read_slice(self, rows: range) -> pl.DataFrame:
        """Polars reads the columns that the kernels cannot."""
        decodable = self._decodable_columns() if self.pushdown.uses_kernels else {}
        if not decodable:
            return self._read_by_polars(self.schema, rows)
        filters = [row_filter for row_filter in self.pushdown.filters if decodable.keys() >= set(row_filter.columns)]
        columns: dict[str, pl.Series] = {}
        with self._open() as stream:
            chosen, encoded_columns = read_filtered(stream, decodable, row_numbers(rows), filters)
            for name, encoded in encoded_columns:
                codes = self.pushdown.text_codes.get(name)
                columns[name] = codes.of_encoded(encoded) if codes else encoded.decoded()
        if not len(chosen):
            return empty(self.schema)
        if others := {name: dtype for name, dtype in self.schema.items() if name not in decodable}:
            rest = self._read_by_polars(others, rows)
            columns |= (rest if len(chosen) == len(rows) else rest[chosen - np.uint32(rows.start)]).to_dict()
        return pl.DataFrame([columns[name].alias(name) for name in self.columns])

    def _decodable_columns(self) -> dict[str, ColumnChunks]:
        decodable, leaf = {}, 0
        for name, column in self.columns.items() if self.spans else ():
            if column.layout and (codec := self.codecs[leaf]) is not None:
                decodable[name] = ColumnChunks(
                    column.dtype, column.layout, codec, self._spans_of(leaf), self.group_rows
                )
            leaf += len(column.leaves)
        return decodable

    def _read_by_polars(self, schema: Schema, rows: range) -> pl.DataFrame:
        frame = _scan([self], schema).slice(self.first_row + rows.start, len(rows)).collect(engine="in-memory")
        if frame.height != len(rows):
            raise CascadeError(DAMAGED)
        return frame

    def _read_by_pyarrow(self, batch_bytes: int, *, rows_to_skip: int, is_small: bool) -> Batches:
        start = 0
        for frame in self._decode(batch_bytes, is_small=is_small):
            stop = start + frame.height
            if stop > self.size.rows:
                raise CascadeError(DAMAGED)
            positions = range(self.first_row + start, self.first_row + stop)
            yield with_ranges(frame, self.columns, positions).slice(max(0, rows_to_skip - start))
            start = stop
        if start != self.size.rows:
            raise CascadeError(DAMAGED)

    def _decode(self, batch_bytes: int, *, is_small: bool) -> Batches:
        if stored := {name: column for name, column in self.columns.items() if column.leaves}:
            with self._open() as stream:
                yield from decode(stream, stored, self.groups, batch_bytes, is_small=is_small)
        else:
            blank_rows = pl.DataFrame(schema={hidden("row"): pl.Null}).clear(int(self.size.rows))
            yield from blank_rows.iter_slices(MAX_BATCH_ROWS)

    def can_scan(self, schema: Schema) -> bool:
        """Returns whether it holds these columns in these types, and Polars gives the rows that `read` does."""
        return self.suits_polars and schema == self.schema

    def scan(self, splits: Sequence[RowGroupSplit], schema: Schema) -> pl.LazyFrame:
        """Returns one query that reads the splits in order."""
        if self.remote and len(_waves(splits, _MAX_BYTES_FETCHED_AT_ONCE)) == 1:
            return _scan_local(_with_local_copies(splits), schema)
        # Polars would hold every tiny file's footer, and pass on its few rows as a batch of their own.
        if not self.remote and sum(split.is_tiny_file for split in splits) <= _TINY_FILES_AT_ONCE:
            return _scan_local(splits, schema)
        return register_io_source(partial(_scan_in_waves, splits, schema), schema=schema, is_pure=True)

    def _verify_checksums(self) -> None:
        if self.has_checksums or (self.remote and pages.has_checksums(self._local_path, self.spans)):
            pages.verify_checksums(self._local_path, self.spans)


def fetched_ahead(splits: Sequence[RowGroupSplit], batch_bytes: int) -> Iterator[RowGroupSplit]:
    """Yields the splits with their local copies, a wave of which arrives while the one before is read."""

    def fetched(wave: Sequence[RowGroupSplit]) -> Sequence[RowGroupSplit]:
        with suppress(OSError, CascadeError):  # The split that is at fault raises this again as it is read.
            return _with_local_copies(wave)
        return wave

    for is_left, alike in groupby(splits, lambda split: not split.remote or split._is_streamed(batch_bytes)):
        run = list(alike)
        yield from run if is_left else chain.from_iterable(one_ahead(fetched, _waves(run, _WAVE_BYTES)))


def _waves(splits: Iterable[RowGroupSplit], max_bytes: int) -> list[list[RowGroupSplit]]:
    """Returns runs of the splits that can be fetched together."""
    waves: list[list[RowGroupSplit]] = []
    max_remote_files, paths, wave_bytes = local_copies.max_files_at_once(), set[str](), 0
    for split in splits:
        split_bytes = sum(map(len, split.spans))
        paths.add(split.path)
        wave_bytes += split_bytes
        if (
            not waves
            or wave_bytes > max_bytes
            or len(paths) > (max_remote_files if split.remote else _TINY_FILES_AT_ONCE)
        ):
            waves.append([])
            paths, wave_bytes = {split.path}, split_bytes
        waves[-1].append(split)
    return waves


def _with_local_copies(splits: Sequence[RowGroupSplit]) -> list[RowGroupSplit]:
    wanted = defaultdict[RemoteFile, list[range]](list)
    for split in splits:
        if split.remote and not split.local_copy:
            wanted[split.remote] += split.spans
    copies = local_copies.fetch(wanted)
    return [replace(split, local_copy=copies[split.remote]) if split.remote in copies else split for split in splits]


def _scan_in_waves(
    splits: Sequence[RowGroupSplit],
    schema: Schema,
    columns: list[str] | None,
    predicate: pl.Expr | None,
    max_rows: int | None,
    batch_rows: int | None,
) -> Batches:
    """Is a Polars source of remote or tiny files. It decodes a part of one wave while the next wave arrives."""
    for wave in one_ahead(_with_local_copies, _waves(splits, _WAVE_BYTES)):
        ends = accumulate(split.size.bytes for split in wave)
        for _, numbered in groupby(zip(ends, wave, strict=True), lambda pair: pair[0] // _BYTES_DECODED_AT_ONCE):
            part = [split for _, split in numbered]
            rows = _scan_local(part, schema)
            if max_rows is not None:
                rows = rows.head(max_rows)
                max_rows -= int(sum(split.size.rows for split in part))
            rows = rows if predicate is None else rows.filter(predicate)
            yield (rows if columns is None else rows.select(columns)).collect().rechunk()
            if max_rows is not None and max_rows <= 0:
                return


def _scan_local(splits: Sequence[RowGroupSplit], schema: Schema) -> pl.LazyFrame:
    """Neighbouring splits are read as one, and whole files by one scan."""
    runs: list[RowGroupSplit] = []
    for split in splits:
        if split.spans:
            with naming_file(split.path):
                split._verify_checksums()
        last = runs[-1] if runs else None
        if last and last.path == split.path and last.first_row + last.size.rows == split.first_row:
            runs[-1] = replace(last, size=last.size + split.size)
        else:
            runs.append(split)
    scans = []
    for (are_whole_files, _), alike in groupby(runs, lambda run: (run.size.rows == run.file_rows, run.is_tiny_file)):
        if are_whole_files:
            scans.append(_scan(list(alike), schema))
            continue
        for run in alike:
            scans.append(_scan([run], schema).slice(run.first_row, int(run.size.rows)))
    return pl.concat(scans)


def _scan(splits: Sequence[RowGroupSplit], schema: Schema) -> pl.LazyFrame:
    """Scans the splits' whole files, whatever their names look like."""
    files: list[Any] = [
        filesystem.read_bytes(split.path) if split.is_tiny_file else split.local_copy or split.path for split in splits
    ]
    rows = pl.scan_parquet(
        files, use_statistics=False, glob=False, hive_partitioning=False, extra_columns="ignore"
    ).select(list(schema))
    # The schema is compared and not passed, since Polars would then have no estimate of the rows.
    if rows.collect_schema() != pl.Schema(schema):
        raise pl.exceptions.SchemaError(f"Polars finds other types in {splits[0].path}")
    return rows
