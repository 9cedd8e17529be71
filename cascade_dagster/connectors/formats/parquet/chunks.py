"""What a footer says of each column's chunks. Planning asks many times, and pyarrow takes long to answer."""

from __future__ import annotations

import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cascade_dagster.connectors.formats.parquet.bounds import row_group_bounds
from cascade_dagster.connectors.formats.parquet.columns import COMMON_ENCODINGS, StoredColumn
from cascade_dagster.connectors.formats.parquet.encoded_columns import CODECS
from cascade_dagster.connectors.formats.parquet.opening import check_chunks, parse_footer, row_groups
from cascade_dagster.connectors.formats.parquet.pages import byte_span
from cascade_dagster.kernels.native import Integers

_KEPT_FOOTERS = 6
_MAX_KEPT_FOOTER_BYTES = 1 << 17  # Parsed, a footer takes about thirty times its compressed bytes.
_KEPT_COLUMNS = 128
_VIEW_BYTES = 16  # Polars takes this for each text, beside its characters.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


class LeafChunks(NamedTuple):
    """One Parquet column, with an element of each array for each row group."""

    path: str
    starts: Integers
    stored_bytes: Integers
    uncompressed_bytes: Integers
    decoded_bytes: Integers
    """What Polars needs for the whole chunk. It holds repeated text once, so the footer bounds this."""
    slice_overhead_bytes: Integers
    """What a reader may hold to read any slice of the chunk: its stored bytes, and all its text or items."""
    is_commonly_encoded: bool
    codec: str | None
    """One of `CODECS`, if all the chunks have that."""

    def span(self, group: int) -> range:
        start = self.starts.item(group)
        return range(start, start + self.stored_bytes.item(group))


class GroupBounds(NamedTuple):
    """Each row group's least and greatest value of one column, and whether it may have nulls."""

    pairs: list[tuple[Any, Any]]
    has_nulls: list[bool]


class ParsedFooter:
    """Parses a compressed footer if it must. The answers for the last few columns are kept, for all files together."""

    def __init__(self, compressed: bytes) -> None:
        self._compressed = compressed
        self._parsed: tuple[Any, list[Any]] | None = None

    @property
    def metadata(self) -> Any:
        return self._metadata_and_groups()[0]

    @property
    def groups(self) -> list[Any]:
        return self._metadata_and_groups()[1]

    def _metadata_and_groups(self) -> tuple[Any, list[Any]]:
        if self._parsed is None:
            is_small = len(self._compressed) <= _MAX_KEPT_FOOTER_BYTES
            self._parsed = (_parse if is_small else _parse.__wrapped__)(self._compressed)
        return self._parsed

    def leaf(self, position: int) -> LeafChunks:
        kept = _kept(self._compressed, position)
        if not kept:
            kept.append(self._read_leaf(position))
        chunks: LeafChunks = kept[0]
        return chunks

    def bounds(self, column: StoredColumn) -> GroupBounds | None:
        """Returns None unless every row group has trusted ones."""
        kept = _kept(self._compressed, column)
        if not kept:
            kept.append(self._read_bounds(column))
        bounds: GroupBounds | None = kept[0]
        return bounds

    def _read_bounds(self, column: StoredColumn) -> GroupBounds | None:
        if not column.leaves or column.dtype.is_nested():
            return None
        statistics = [group.column(column.leaves[0]).statistics for group in self.groups]
        pairs = row_group_bounds(column, statistics, self.metadata.created_by or "")
        return GroupBounds(pairs, [recorded.null_count != 0 for recorded in statistics]) if pairs else None

    def _read_leaf(self, position: int) -> LeafChunks:
        leaf, chunks = self.metadata.schema.column(position), [group.column(position) for group in self.groups]
        check_chunks(leaf, chunks, self.groups)
        figures = [
            (byte_span(chunk).start, chunk.total_compressed_size, chunk.total_uncompressed_size, chunk.num_values)
            for chunk in chunks
        ]
        starts, stored, uncompressed, values = np.array(figures, np.int64).reshape(-1, 4).T
        decoded = values * _VALUE_BYTES.get(leaf.physical_type, 8)
        if leaf.physical_type.endswith("BYTE_ARRAY"):
            decoded = values * _VIEW_BYTES + uncompressed
        held = np.maximum(decoded * ("." in leaf.path), uncompressed * (leaf.physical_type == "BYTE_ARRAY"))
        is_common = all(COMMON_ENCODINGS.issuperset(chunk.encodings) for chunk in chunks)
        codecs = {chunk.compression for chunk in chunks}
        codec = CODECS.get(codecs.pop()) if len(codecs) == 1 else None
        return LeafChunks(leaf.path, starts, stored, uncompressed, decoded, stored + held, is_common, codec)


@lru_cache(_KEPT_FOOTERS)
def _parse(compressed: bytes) -> tuple[Any, list[Any]]:
    metadata = parse_footer(zlib.decompress(compressed))
    return metadata, row_groups(metadata)


@lru_cache(_KEPT_COLUMNS)
def _kept(compressed: bytes, question: object) -> list[Any]:
    """Returns the list that has the answer, or is to get it."""
    return []
