"""What all text formats share: blocks of whole records, the splits of a large file, and the handling of bad lines."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import polars as pl

from cascade_dagster.columns.frames import Batches, Schema, Size
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors import archives
from cascade_dagster.connectors.formats.base import BAD_LINE, MayMatch, Reject
from cascade_dagster.connectors.formats.spellings import Evidence, Spelling
from cascade_dagster.connectors.formats.text import MAX_RECORD_BYTES, Text
from cascade_dagster.connectors.manifests import Manifest

_TYPICAL_COMPRESSION_RATIO = 6
_TYPICAL_MAX_LINE_BYTES = 4096
_VIEW_BYTES = 16  # Polars takes this for each text, beside its characters.

Parsed = Iterator[tuple[pl.DataFrame, pl.DataFrame | None]]
"""Runs of good rows, each with any bad lines as `line_number` (from 0 in the block), `line` and `fault`."""


@dataclass(frozen=True, kw_only=True)
class TextTable(ABC):
    """An inspected text file, and any split of it. A format says where records end and how to parse them."""

    text: Text
    schema: Schema
    start: int
    stop: int | None = None
    """Set for a split that is read as one block. Otherwise the file is streamed to its end."""
    first_line: int = 1
    bytes_per_row: float = 64
    columns: tuple[str, ...] = ()
    """Those that the split reads."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    evidence: Evidence = frozenset()
    spelling: Spelling = field(default_factory=Spelling)
    is_validated: bool = False
    """Whether an earlier pass found the text well formed, so that parsing need not check it again."""
    first_row: int | None = None

    def whole_records(self, data: bytes) -> tuple[int, bool]:
        """Returns how many bytes at the start are whole records, whatever follows, and whether those are validated."""
        return data.rfind(self.text.newline) + 1, self.is_validated

    @abstractmethod
    def parse(self, block: bytes) -> Parsed: ...

    @property
    def tokens(self) -> dict[int, str]:
        return {}

    @property
    def rows(self) -> float:
        return self.size.rows

    @property
    def size(self) -> Size:
        stop = self.stop or self.text.file.size * (_TYPICAL_COMPRESSION_RATIO if self.text.codec else 1)
        rows = max(0, stop - self.start) / self.bytes_per_row
        bytes_per_value = self.bytes_per_row / max(len(self.schema), 1) + _VIEW_BYTES
        return Size(rows, rows * bytes_per_value * len(self.columns))

    def blocks(self, size: int) -> Iterator[tuple[bytes, Self]]:
        """Yields blocks of whole records, each with a table that has the block's `first_line` and `is_validated`."""
        if self.stop is not None:
            data = self.text.read(self.start, self.stop - self.start)
            if not self.is_validated:
                self.text.check_utf_8(data, self.start)
            yield data, self
            return
        pending, line, newline = b"", self.first_line, self.text.newline
        for chunk in self.text.chunks(size, self.start):
            pending += chunk
            end, is_validated = self.whole_records(pending)
            if not end and len(pending) > MAX_RECORD_BYTES:  # A quote is never closed, so its line is a bad one.
                end = pending.find(newline) + 1
                if not end:
                    raise self.text.long_line_error(line)
            if end:
                block, pending = pending[:end], pending[end:]
                self.text.check_utf_8(block, first_line=line)
                yield block, replace(self, first_line=line, is_validated=is_validated)
                line += block.count(newline)
        if pending:
            self.text.check_utf_8(pending, first_line=line)
            yield pending, replace(self, first_line=line)

    def split_ends(self, size: int) -> Iterator[tuple[int, bool]]:
        """Yields where each split ends and whether it is validated, for a file whose records are lines."""
        file_size = self.text.file.size
        end = self._end_of_line(self.start + size)
        while end < file_size:
            yield end, self.is_validated
            end = self._end_of_line(end + size)
        yield file_size, self.is_validated

    def _end_of_line(self, offset: int) -> int:
        file_size = self.text.file.size
        if offset >= file_size:
            return file_size
        for length in (_TYPICAL_MAX_LINE_BYTES, MAX_RECORD_BYTES):
            position = self.text.read(offset, length).find(self.text.newline)
            if position >= 0:
                return offset + position + 1
        if offset + MAX_RECORD_BYTES < file_size:
            raise self.text.long_line_error(self.text.line_at(offset))
        return file_size

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> Sequence[Self]:
        whole, file = replace(self, columns=tuple(columns)), self.text.file
        for name in columns:
            if name in self.unreadable:
                raise CascadeError(f"{file.path}: {self.unreadable[name]}")
        if not self.schema:
            return []
        if not self.text.is_seekable or not archives.is_on_disk(file.path) or file.size < 2 * split_bytes:
            return [whole]
        splits, start = [], self.start
        for stop, is_validated in self.split_ends(split_bytes // 2):
            splits.append(replace(whole, start=start, stop=stop, is_validated=is_validated))
            start = stop
        return splits

    def read(self, batch_bytes: int, reject: Reject | None) -> Batches:
        for block, table in self.blocks(batch_bytes // 2):
            for rows, bad_lines in table.parse(block):
                if bad_lines is not None and bad_lines.height:
                    first_line = table.first_line if self.stop is None else self.text.line_at(self.start)
                    self._report(bad_lines, first_line, reject)
                yield rows

    def _report(self, bad_lines: pl.DataFrame, first_line: int, reject: Reject | None) -> None:
        line_numbers = pl.col("line_number").cast(pl.Int64) + first_line
        bad_lines = bad_lines.sort("line_number").with_columns(line_numbers, file=pl.lit(self.text.file.path))
        if reject is None:
            first = bad_lines.row(0, named=True)
            raise CascadeError(f"{first['file']}, {self.text.line_noun} {first['line_number']}: {first['fault']}")
        reject(bad_lines.select(list(BAD_LINE)), bad_lines["fault"])

    def lines(self, block: bytes) -> pl.DataFrame:
        """Returns the block's `line_number` and `line`, without line ends."""
        newline = self.text.newline.decode()
        lines = pl.Series("line", [block.decode().removesuffix(newline)]).str.split(newline).explode()
        return lines.str.strip_suffix("\r").to_frame().with_row_index("line_number")


def with_one_spelling(tables: Sequence[Any], options: Spelling) -> list[Any]:
    """Returns a source's tables with the spelling that the user's options and all their evidence settle."""
    spelling = options.settled(table.evidence for table in tables)
    return [replace(table, spelling=spelling) for table in tables]


def with_exact_offsets(frame: pl.DataFrame) -> pl.DataFrame:
    """Converts to UTC each column of times whose offsets text cannot hold.

    An offset is written in minutes, but some had seconds too, as late as 1972.
    """

    def has_seconds_in_offset(column: pl.Series) -> bool:
        if not (isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone):
            return False
        return (column.dt.base_utc_offset().dt.total_seconds() % 60 != 0).any()

    return frame.with_columns(column.dt.convert_time_zone("UTC") for column in frame if has_seconds_in_offset(column))


def stored_types(manifest: Manifest) -> tuple[tuple[str, pl.DataType], ...]:
    """Returns the types in which the files of a text output are read back."""
    return tuple(
        (name, pl.String() if dtype == pl.Null else dtype)
        for name, dtype in manifest.schema.items()
        if name not in manifest.partition_by
    )
