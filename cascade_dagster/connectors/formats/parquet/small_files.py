"""Inspects very many small files on a disk, in a few microseconds each.

One program has usually written them all, so their footers differ only in numbers and statistics. The first of each
layout is inspected in full, and its footer becomes a pattern. A file whose footer matches has the same columns, types,
encodings and writer. It is then one split, and is not pruned, since reading it costs less than judging its statistics.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cascade_dagster.columns.frames import MIB, TEXT, Schema, Size, typical_width
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.filesystem import FileInfo
from cascade_dagster.connectors.formats.base import MayMatch
from cascade_dagster.connectors.formats.parquet import thrift
from cascade_dagster.connectors.formats.parquet.columns import StoredColumn
from cascade_dagster.connectors.formats.parquet.footer import Footer
from cascade_dagster.connectors.formats.parquet.splits import RowGroupSplit

MIN_FILES = 256
_MAX_FILE_BYTES = 1 << 16
_MAX_ROWS = 1 << 16
_MAX_TEXT_BYTES = MIB
_ONE_GROUP = range(1)
_MAX_LAYOUTS = 16
_MAX_COLUMNS = 200  # The pattern of a wider file takes too long to compile.

# Each field of a footer goes by the numbers of the Thrift fields that lead to it.
_ROWS, _ROW_GROUPS, _GROUP_ROWS, _CHUNK = (3,), (4,), (4, 3), (4, 1)
_TYPE, _VALUES, _UNCOMPRESSED_BYTES, _STATISTICS = (4, 1, 3, 1), (4, 1, 3, 5), (4, 1, 3, 6), (4, 1, 3, 12)
_TEXT_TYPES = (6, 7)  # BYTE_ARRAY and FIXED_LEN_BYTE_ARRAY
_NUMBER = rb"[\x80-\xff]*[\x00-\x7f]"
_SHORT_TEXT = b"(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(65))
_PAGE_WITHOUT_CHECKSUM = re.compile(rb"PAR1(?:\x15%b){3}[^\x15]" % _NUMBER)


@dataclass(frozen=True, eq=False)
class Layout:
    """What the files that match one pattern have in common."""

    columns: dict[str, StoredColumn]
    schema: Schema
    tokens: dict[int, str]
    _projections: dict[tuple[str, ...], tuple[dict[str, StoredColumn], int, bool]] = field(default_factory=dict)

    def projection(self, names: tuple[str, ...]) -> tuple[dict[str, StoredColumn], int, bool]:
        """Returns these columns, the bytes of a row of them, and whether any holds text."""
        if names not in self._projections:
            schema = {name: self.schema[name] for name in names}
            has_text = any(dtype in TEXT for dtype in schema.values())
            self._projections[names] = {name: self.columns[name] for name in names}, typical_width(schema), has_text
        return self._projections[names]


class SmallFile(NamedTuple):
    path: str
    rows: int
    text_bytes: int
    layout: Layout

    @property
    def columns(self) -> dict[str, StoredColumn]:
        return self.layout.columns

    @property
    def schema(self) -> Schema:
        return self.layout.schema

    @property
    def tokens(self) -> dict[int, str]:
        return self.layout.tokens

    def bounds(self, name: str, splits: Sequence[RowGroupSplit]) -> None:
        return None

    def splits(self, columns: Sequence[str], split_bytes: int, may_match: MayMatch | None) -> list[RowGroupSplit]:
        projected, width, has_text = self.layout.projection(tuple(columns))
        size = Size(self.rows, self.rows * width + (self.text_bytes if has_text else 0))
        return [
            RowGroupSplit(self.path, self.rows, projected, bool(projected), _ONE_GROUP, size=size, is_tiny_file=True)
        ]


class Layouts:
    """The layouts that have been met among one source's files."""

    def __init__(self) -> None:
        self._patterns: list[tuple[re.Pattern[bytes], Layout]] = []

    def recognize(self, file: FileInfo) -> SmallFile | None:
        """Returns None unless the file is small, and has the layout of an earlier one."""
        if file.size > _MAX_FILE_BYTES or not self._patterns:
            return None
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            data = os.read(descriptor, file.size)
        finally:
            os.close(descriptor)
        start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
        if start < 0 or not (data.endswith(b"PAR1") and _PAGE_WITHOUT_CHECKSUM.match(data)):
            return None
        for pattern, layout in self._patterns:
            if match := pattern.fullmatch(data, start, len(data) - 8):
                rows, *text_sizes = map(thrift.integer, match.groups())
                text_bytes = sum(text_sizes)
                is_small = 0 < rows <= _MAX_ROWS and 0 <= text_bytes <= _MAX_TEXT_BYTES
                return SmallFile(file.path, rows, text_bytes, layout) if is_small else None
        return None

    def learn(self, file: FileInfo, footer: Footer) -> None:
        """Notes the layout of a file that was inspected in full, if it is one plain row group that suits Polars."""
        if file.size > _MAX_FILE_BYTES or len(self._patterns) >= _MAX_LAYOUTS or len(footer.columns) > _MAX_COLUMNS:
            return
        if footer.is_one_plain_row_group():
            with suppress(CascadeError):
                pattern = re.compile(_pattern_of(footer.thrift_bytes()), re.DOTALL)
                if all(pattern != known for known, _ in self._patterns):
                    self._patterns.append((pattern, Layout(footer.columns, footer.schema, footer.tokens)))


def _pattern_of(footer: bytes) -> bytes:
    """Returns a pattern for footers like this one. Its groups are the rows, and the bytes of each column of text."""
    pieces: list[bytes] = []
    position, is_text = 0, False
    for place, kind, span in thrift.values(io.BytesIO(footer)):
        if place == _TYPE:
            is_text = thrift.integer(footer[span.start : span.stop]) in _TEXT_TYPES
        if place == _ROWS:
            piece = b"(?P<rows>%b)" % _NUMBER
        elif place in (_GROUP_ROWS, _VALUES):
            piece = b"(?P=rows)"
        elif place == _UNCOMPRESSED_BYTES and is_text:
            piece = b"(%b)" % _NUMBER
        elif place[:-1] == _STATISTICS and kind == thrift.BINARY:
            piece = _SHORT_TEXT if is_text else rb"\x%02x.{%d}" % (footer[span.start], len(span) - 1)
        elif place[:1] == _ROW_GROUPS and (kind == thrift.I64 or (kind == thrift.I32 and place[:-1] == _CHUNK)):
            piece = _NUMBER
        else:
            continue
        pieces += (re.escape(footer[position : span.start]), piece)
        position = span.stop
    return b"".join([*pieces, re.escape(footer[position:])])
